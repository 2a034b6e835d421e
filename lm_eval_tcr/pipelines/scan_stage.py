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
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.storage.sites import Outcome, Trajectory
from lm_eval_tcr.storage.work_folders import WorkFolder

T = TypeVar("T")
SITES_FROM_ONE_TRAJECTORY = 3
# By type of error, one number for each head, layer by layer.
_Gains = dict[int, list[list[float]]]


class ScanSize(NamedTuple):
    """Error sites of each type; and the share of heads and the first layers that a screen keeps."""

    sites: int
    screened_share: float
    first_layers: int


def scan_sample(
    trajectories: Iterable[Trajectory], types: list[int], size: int
) -> list[Trajectory]:
    """Trajectories with `size` error sites of each type, and the correct sites before them.

    These are the paper's S_err and S_corr. Sites that share a trajectory cost no more than one.
    """
    missing, sample = Counter(dict.fromkeys(types, size)), []
    for trajectory in trajectories:
        sites = [s for s in trajectory.sites if s.type in types and (s.needs_repair or not s.wrong)]
        counted = [
            site
            for kind in +missing
            for site in [s for s in sites if s.wrong and s.type == kind][:SITES_FROM_ONE_TRAJECTORY]
        ]
        if counted:
            end = max(site.index for site in counted)
            sample.append(trajectory.with_sites([site for site in sites if site.index <= end]))
            missing.subtract(site.type or 0 for site in counted)
        if not +missing:
            break
    return sample


def sample_name(name: str) -> str:
    return f"scans/{name}/sample"


@dataclass(frozen=True)
class ScanStage:
    """The scan of `trajectories`, stored under `name`. What `fit` holds of it is copied."""

    prompted: PromptedModel
    work: StageRunner
    name: str
    trajectories: list[Trajectory]
    fit: WorkFolder | None = None

    def gains(self) -> dict[int, torch.Tensor]:
        """The sums of `estimated_gains`."""

        def estimate(trajectory: Trajectory) -> _Gains:
            gains = scans.estimated_gains(self.prompted, trajectory)
            return {kind: gain.tolist() for kind, gain in gains.items()}

        units = {
            f"gradients/{self.name}-{number}": partial(estimate, trajectory)
            for number, trajectory in enumerate(self.trajectories)
        }
        sums: dict[int, Any] = defaultdict(int)
        for gains in self._results("Screening", units, _Gains):
            for kind, gain in gains.items():
                sums[kind] += torch.tensor(gain)
        return dict(sums)

    def roles(self, heads: Sequence[Head], types: Iterable[int]) -> dict[int, HeadRoles]:
        """Knocks out each of `heads`, and says what they do in each type of error."""
        self.work.write_once(sample_name(self.name), lambda: self.trajectories)
        scan = cache(lambda: scans.Scan(self.prompted, self.trajectories))
        units = {
            self._unit(head): partial(lambda head: scan().outcome(head), head)
            for head in (None, *heads)
        }
        intact, *knocked_out = self._results("Scanning", units, Outcome)
        outcomes = dict(zip(map(str, heads), knocked_out, strict=True))
        sites, head_count = scans.sites_of(self.trajectories), len(self.prompted.heads)
        return {kind: head_roles(kind, sites, intact, outcomes, head_count) for kind in types}

    def outcome(self, head: Head) -> Outcome:
        """Of a head that `roles` has scanned."""
        return self.work.read(self._unit(head), Outcome)

    def heads_in_fit(self) -> list[Head]:
        return [head for head in self.prompted.heads if self.fit and self.fit.has(self._unit(head))]

    def _unit(self, head: Head | None) -> str:
        return f"scans/{self.name}/" + (f"{head.layer}-{head.head}" if head else "intact")

    def _results(self, title: str, units: Mapping[str, Callable[[], T]], shape: type[T]) -> list[T]:
        fit = self.fit
        copies = {name: partial(fit.read, name, shape) for name in units if fit and fit.has(name)}
        return self.work.compute_all(f"{title} {self.name}", {**units, **copies}, shape)
