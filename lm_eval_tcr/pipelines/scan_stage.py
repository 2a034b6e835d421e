"""Head scans that are stored piece by piece, for `tcr fit` and `tcr inspect` alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch

from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.roles import head_roles
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.storage.work_folders import WorkFolder

T = TypeVar("T")
SITES_FROM_ONE_PASSAGE = 3
# By type of error, one number for each head, layer by layer.
_Gains = dict[int, list[list[float]]]


class ScanSize(NamedTuple):
    """Error sites of each type; and the share of heads and the first layers that a screen keeps."""

    sites: int
    screened_share: float
    first_layers: int


def scan_sample(passages: Iterable[Passage], types: list[int], size: int) -> list[Passage]:
    """Passages with `size` error sites of each type, and the correct sites that come before them.

    These are the paper's S_err and S_corr. Sites that share a passage cost no more than one.
    """
    missing, sample = Counter(dict.fromkeys(types, size)), []
    for passage in passages:
        sites = [s for s in passage.sites if s.type in types and (s.needs_repair or not s.wrong)]
        counted = [
            site
            for kind in +missing
            for site in [s for s in sites if s.wrong and s.type == kind][:SITES_FROM_ONE_PASSAGE]
        ]
        if counted:
            end = max(site.index for site in counted)
            sample.append(passage.with_sites([site for site in sites if site.index <= end]))
            missing.subtract(site.type or 0 for site in counted)
        if not +missing:
            break
    return sample


def sample_name(name: str) -> str:
    return f"scans/{name}/sample"


@dataclass(frozen=True)
class ScanStage:
    """The scan of `passages`, stored under `name`. What `fit` holds of it is copied from there."""

    prompted: PromptedModel
    work: StageRunner
    name: str
    passages: list[Passage]
    fit: WorkFolder | None = None

    def gains(self) -> dict[int, torch.Tensor]:
        """The sums of `estimated_gains`."""

        def estimate(passage: Passage) -> _Gains:
            gains = scans.estimated_gains(self.prompted, passage)
            return {kind: gain.tolist() for kind, gain in gains.items()}

        units = {
            f"gradients/{self.name}-{number}": partial(estimate, passage)
            for number, passage in enumerate(self.passages)
        }
        sums: dict[int, Any] = defaultdict(int)
        for gains in self._results("Screening", units, _Gains):
            for kind, gain in gains.items():
                sums[kind] += torch.tensor(gain)
        return dict(sums)

    def roles(self, heads: Sequence[Head], types: Iterable[int]) -> dict[int, HeadRoles]:
        """Knocks out each of `heads`, and says what they do in each type of error."""
        self.work.compute_once(sample_name(self.name), lambda: self.passages)
        scan = cache(lambda: scans.Scan(self.prompted, self.passages))
        units = {
            self._unit(head): partial(lambda head: scan().outcome(head), head)
            for head in (None, *heads)
        }
        intact, *knocked_out = self._results("Scanning", units, scans.Outcome)
        outcomes = dict(zip(map(str, heads), knocked_out, strict=True))
        sites, head_count = scans.sites_of(self.passages), len(self.prompted.heads)
        return {
            kind: HeadRoles.model_validate(head_roles(kind, sites, intact, outcomes, head_count))
            for kind in types
        }

    def outcome(self, head: Head) -> scans.Outcome:
        """Of a head that `roles` has scanned."""
        return self.work.read(self._unit(head), scans.Outcome)

    def heads_in_fit(self) -> list[Head]:
        return [head for head in self.prompted.heads if self.fit and self.fit.has(self._unit(head))]

    def _unit(self, head: Head | None) -> str:
        return f"scans/{self.name}/" + (f"{head.layer}-{head.head}" if head else "intact")

    def _results(self, title: str, units: Mapping[str, Callable[[], T]], shape: type[T]) -> list[T]:
        fit = self.fit
        jobs = [
            (name, partial(fit.read, name, shape) if fit and fit.has(name) else compute)
            for name, compute in units.items()
        ]
        names = self.work.compute_shared(f"{title} {self.name}", jobs, len(jobs))
        return [self.work.read(name, shape) for name in names]
