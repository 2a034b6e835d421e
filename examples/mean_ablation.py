"""A corrector that sets a head to its mean output instead of zero."""

from collections import Counter

from lm_eval_tcr import Gate
from lm_eval_tcr.problems import get_family


class MeanAblation:
    stateless = True

    def prepare(self, model):
        problems = get_family("objc").problems(4, count=2, split="train")
        text = "\n".join(problem.question + "\n" + problem.solution for problem in problems)
        self.by_head = {
            head: Gate(head, offset=model.head_outputs(head, text).mean(0))
            for head in model.settings["heads"].split("+")
        }

    def gates(self, step):
        return [self.by_head[str(head)] for head in step.heads]

    def choose(self, step, votes):
        return Counter(vote.token for vote in votes).most_common(1)[0][0]
