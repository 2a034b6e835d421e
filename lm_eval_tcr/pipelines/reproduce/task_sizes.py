"""How many problems a task has and how long they are. One that is too long is refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.harness import big_gsm
from lm_eval_tcr.pipelines.hop_search import FEWEST_DISTINCT
from lm_eval_tcr.pipelines.reproduce import protocols
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.problems import Family, Problem, parse_task
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.runtime.caches import common_length

# Where there is no solution to go by, a response is taken to use this much of its budget.
_SHARE_OF_BUDGET = 0.2


@dataclass(frozen=True)
class TaskSize:
    """`read` and `written` are mean tokens of a problem, without those that all prompts share."""

    problems: int
    read: float
    written: float
    version: str


class TaskSizes:
    def __init__(self, settings: ReproduceSettings, prompted: PromptedModel, context: int) -> None:
        self._settings, self._prompted, self._context = settings, prompted, context
        self._sizes: dict[str, TaskSize] = {}

    def knows(self, task: str) -> bool:
        return task in self._sizes

    def of(self, task: str) -> TaskSize:
        if task not in self._sizes:
            self._sizes[task] = self._of_big_gsm() if task == BIG_GSM else self._of_hops(task)
        return self._sizes[task]

    def is_usable(self, family: Family, hops: int) -> bool:
        """Whether the family has enough problems of that length, which fit the context."""
        if hops > family.max_hops or not family.has_problems(hops, FEWEST_DISTINCT, "validation"):
            return False
        try:
            # With more hops, since some problems are longer than others.
            self._lengths([family.draw(min(family.max_hops, hops + 1 + hops // 8), 0)])
        except TcrError:
            return False
        return True

    def _of_hops(self, task: str) -> TaskSize:
        (family, hops), settings = parse_task(task), self._settings
        count = settings.problems or protocols.PROBLEMS
        problems = family.problems(hops, count, settings.split, settings.data_seed)
        return TaskSize(len(problems), *self._lengths(problems), str(family.version))

    def _of_big_gsm(self) -> TaskSize:
        rows = big_gsm.load_rows(self._settings.metadata)
        prompts = [f"{row['question']}\n{big_gsm.INSTRUCTION}" for row in rows]
        prompts = prompts[: self._settings.problems]
        version = digest(big_gsm.VERSION, [(row["question"], row["answer"]) for row in rows])
        return TaskSize(len(prompts), *self._lengths(prompts, big_gsm.TOKEN_BUDGET), version)

    def _lengths(
        self, prompts: Sequence[Problem | str], budget: int | None = None
    ) -> tuple[float, float]:
        prompted, settings = self._prompted, self._settings
        budget = settings.gen_kwargs.get("max_gen_toks", budget)
        tokenizer = prompted.vocabulary.tokenizer
        requests = [prompted.style.request(tokenizer, prompt, budget) for prompt in prompts]
        prompted.decoder.check(requests, self._context)
        first, last = (list(requests[end].tokens) for end in (0, -1))
        shared = common_length(first, last) if requests[1:] else 0
        written = (
            _SHARE_OF_BUDGET * request.max_new_tokens
            if settings.thinks or isinstance(prompt, str)
            else min(request.max_new_tokens, len(prompted.vocabulary.encode(prompt.solution)))
            for prompt, request in zip(prompts, requests, strict=True)
        )
        return fmean(len(request.tokens) for request in requests) - shared, fmean(written)
