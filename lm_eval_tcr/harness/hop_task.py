"""The lm-eval task for one family at one hop count."""

from dataclasses import asdict
from typing import Any

from lm_eval_tcr.alignment import align
from lm_eval_tcr.alignment.restarts import restart
from lm_eval_tcr.alignment.scores import HOPS_RIGHT, STATUS_METRICS, scores_of, task_version
from lm_eval_tcr.harness.base_task import Doc, ReasoningTask
from lm_eval_tcr.harness.completions import Completion
from lm_eval_tcr.harness.metrics import EXACT_MATCH, Metric, nanmean, out_of_tokens
from lm_eval_tcr.harness.task_settings import DataSettings, at_difficulty, reader_of
from lm_eval_tcr.problems import Problem, parse_task

DEFAULT_DEMONSTRATIONS = 2

_EXACT_MATCH_VALID = Metric("exact_match_valid", higher_is_better=True, aggregation=nanmean)
_HOPS_RIGHT = Metric(HOPS_RIGHT, higher_is_better=True, aggregation=nanmean)


class HopTask(ReasoningTask):
    def __init__(self, name: str, options: dict[str, Any], metadata: dict[str, Any]) -> None:
        family, hops = parse_task(name)
        self.family = at_difficulty(family, metadata)
        data = DataSettings.from_metadata(metadata)
        self._reader = reader_of(metadata)
        version = task_version(self.family.version, self.family, self._reader)
        problems = self.family.problems(hops, data.num_problems, data.split, data.data_seed)
        self._problems = {problem.id: problem for problem in problems}
        shares = [*STATUS_METRICS.values(), *(kind.metric for kind in self.family.error_types)]
        metrics = [Metric(share, share == STATUS_METRICS["correct"]) for share in shares]
        super().__init__(
            f"{self.family.name}_{hops}",
            options,
            metadata | asdict(data) | {**self.family.difficulty, "version": version},
            rows=[problem.row() for problem in problems],
            metrics=[EXACT_MATCH, _EXACT_MATCH_VALID, *metrics, _HOPS_RIGHT],
            token_budget=self.family.token_budget(hops),
            num_fewshot=DEFAULT_DEMONSTRATIONS,
        )

    def demonstrations(self, count: int) -> list[Problem]:
        return self.family.demonstrations(count)

    def score(self, doc: Doc, response: str) -> dict[str, float]:
        problem = self._problems[doc["id"]]
        alignment = align(problem, response, self._reader)
        answered = alignment.answer is not None and alignment.status != "incomplete"
        return scores_of(problem, alignment) | out_of_tokens(response, answered)

    def scored_part(self, response: str) -> str:
        """`tcr-hf` stops at a restart, and other back ends are cut there, as at a stop string."""
        return Completion.of(response[: restart(self.family.grammar, response)], response)
