"""Labels the tokens of a prompt and its response for focus, from the template alone."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from lm_eval_tcr.alignment.progress import Progress
from lm_eval_tcr.alignment.thinking import left_open
from lm_eval_tcr.decoding.request import Request
from lm_eval_tcr.decoding.vocabulary import Vocabulary
from lm_eval_tcr.problems import get_family
from lm_eval_tcr.problems.items import Item, find_items, stepwise_lists
from lm_eval_tcr.runtime.focus import Part, label

NO_TEMPLATE = "the prompt is not one of a family's problems"
NOT_STEPWISE = "step k does not use item k in this family"
OTHER_WORDS = "the question is not in the template's words"
NO_ITEMS = "the question has no items"
THINKS = "the model thinks first"
LEFT_TEMPLATE = "the response left the template"
TOO_MANY_STEPS = "the response has more steps than the question has items"


@dataclass(frozen=True)
class ResponseLabeller:
    """Immutable: `feed` gives a new one. Once focus stands aside, it does so to the end."""

    progress: Progress | None
    items: int = 0
    aside: str | None = None

    def feed(self, text: str) -> "ResponseLabeller":
        if self.progress is None:
            return self
        progress = self.progress.feed(text)
        if progress.left_template or progress.steps > self.items:
            reason = LEFT_TEMPLATE if progress.left_template else TOO_MANY_STEPS
            return replace(self, progress=None, aside=reason)
        return ResponseLabeller(None if progress.concluded else progress, self.items)

    @property
    def aside_at_the_end(self) -> str | None:
        """A response that ends in an opening of its own has never found the template."""
        return LEFT_TEMPLATE if self.progress and self.progress.prose else self.aside

    @property
    def label(self) -> int:
        """Of the token that was fed last. A line break belongs to the step that it opens."""
        if self.progress is None:
            return label(Part.NONE)
        if not self.progress.reached_loop:
            return label(Part.OPENING)
        step = self.progress.steps + 1
        return label(Part.STEP if step <= self.items else Part.CLOSING, step)


def label_prompt(request: Request, vocabulary: Vocabulary) -> tuple[list[int], ResponseLabeller]:
    """The last token writes the response's first, so it has the response's label."""
    unlabelled = [label(Part.NONE)] * len(request.tokens)
    if request.family is None or request.question is None:
        return unlabelled, ResponseLabeller(None, aside=NO_TEMPLATE)
    family = get_family(request.family)
    if not stepwise_lists(family):
        return unlabelled, ResponseLabeller(None, aside=NOT_STEPWISE)
    items, start = find_items(family, request.question), request.prompt.rfind(request.question)
    if items is None or start < 0:
        return unlabelled, ResponseLabeller(None, aside=OTHER_WORDS)
    if not items:
        return unlabelled, ResponseLabeller(None, aside=NO_ITEMS)
    if request.think_end or left_open(request.prompt):
        return unlabelled, ResponseLabeller(None, aside=THINKS)
    labeller = ResponseLabeller(Progress(family.grammar), max(item.number for item in items))
    ends = vocabulary.token_ends(request.prompt, request.tokens)
    starts = [item.start for item in items]
    labels = [_label_at(end - 1 - start, items, starts, labeller.items) for end in ends]
    labels[0], labels[-1] = label(Part.NONE), labeller.label
    return labels, labeller


def _label_at(at: int, items: list[Item], starts: list[int], count: int) -> int:
    """`at` counts characters from the question's first."""
    if at < 0:
        return label(Part.CONTEXT)
    if at >= items[-1].stop:
        return label(Part.TAIL, count + 1)
    index = bisect_right(starts, at) - 1
    if index < 0 or at >= items[index].stop:
        return label(Part.QUESTION)
    return label(Part.ITEM, items[index].number)
