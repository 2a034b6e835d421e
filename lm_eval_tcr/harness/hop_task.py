"""The lm-eval task for one family at one hop count."""

import math
from dataclasses import asdict
from typing import Any

from lm_eval_tcr.alignment import align
from lm_eval_tcr.harness.base_task import ReasoningTask
from lm_eval_tcr.harness.metrics import EXACT_MATCH, Metric, nanmean
from lm_eval_tcr.harness.task_settings import DataSettings
from lm_eval_tcr.problems import Problem, parse_task

DEFAULT_DEMONSTRATIONS = 2

_STATUS_METRICS = {
    "correct": Metric("chain_correct", higher_is_better=True),
    "off_template": Metric("off_template", higher_is_better=False),
    "incomplete": Metric("incomplete", higher_is_better=False),
}
_EXACT_MATCH_VALID = Metric("exact_match_valid", higher_is_better=True, aggregation=nanmean)


class HopTask(ReasoningTask):
    def __init__(self, name: str, options: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.family, hops = parse_task(name)
        data = DataSettings.from_metadata(metadata)
        problems = self.family.problems(hops, data.num_problems, data.split, data.data_seed)
        self._problems = {problem.id: problem for problem in problems}
        self._error_metrics = {kind.number: kind.metric for kind in self.family.error_types}
        errors = [Metric(name, higher_is_better=False) for name in self._error_metrics.values()]
        self._shares = [*_STATUS_METRICS.values(), *errors]
        super().__init__(
            name,
            options,
            metadata | asdict(data) | {"version": self.family.version},
            rows=[problem.row() for problem in problems],
            metrics=[EXACT_MATCH, _EXACT_MATCH_VALID, *self._shares],
            token_budget=self.family.token_budget(hops),
            num_fewshot=DEFAULT_DEMONSTRATIONS,
        )

    def demonstrations(self, count: int) -> list[Problem]:
        return self.family.demonstrations(count)

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        alignment = align(self._problems[doc["id"]], response)
        if alignment.error is None:
            outcome = _STATUS_METRICS[alignment.status].name
        else:
            outcome = self._error_metrics[alignment.error.type]
        right = float(alignment.answer_correct)
        return {
            EXACT_MATCH.name: right,
            _EXACT_MATCH_VALID.name: right if alignment.has_steps else math.nan,
            **{share.name: float(share.name == outcome) for share in self._shares},
        }
