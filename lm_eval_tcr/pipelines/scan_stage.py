"""Head scans that are stored piece by piece, for `tcr fit` and `tcr inspect` alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import torch

from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.pipelines.fit.budget import SITES_FROM_ONE_PASSAGE
from lm_eval_tcr.pipelines.work_folder import WorkFolder
from lm_eval_tcr.runtime.gates import Head


def scan_sample(passages: Iterable[Passage], types: list[int], size: int) -> list[Passage]:
    """S_err and S_corr. Sites that share a passage cost no more than one."""
    owed, sample = Counter(dict.fromkeys(types, size)), []
    for passage in passages:
        sites = [s for s in passage.sites if s.type in types and (s.needs_repair or not s.wrong)]
        counted = [
            site
            for kind in +owed
            for site in [s for s in sites if s.wrong and s.type == kind][:SITES_FROM_ONE_PASSAGE]
        ]
        if counted:
            end = max(site.index for site in counted)
            sample.append(passage.with_sites([site for site in sites if site.index <= end]))
            owed.subtract(site.type or 0 for site in counted)
        if not +owed:
            break
    return sample


def sample_name(name: str) -> str:
    return f"scans/{name}/sample"


@dataclass(frozen=True)
class ScanStage:
    """The scan of `passages`, kept under `name`. What `lender` holds is not computed again."""

    prompted: PromptedModel
    work: WorkFolder
    name: str
    passages: list[Passage]
    lender: WorkFolder | None = None

    def gains(self) -> dict[int, torch.Tensor]:
        """The sums of `estimated_gains`."""

        def estimate(passage: Passage) -> dict[int, Any]:
            gains = scans.estimated_gains(self.prompted, passage)
            return {kind: gain.tolist() for kind, gain in gains.items()}

        units = {
            f"gradients/{self.name}-{number}": partial(estimate, passage)
            for number, passage in enumerate(self.passages)
        }
        sums: dict[int, Any] = defaultdict(int)
        for gains in self._shared("Screening", units):
            for kind, gain in gains.items():
                sums[int(kind)] += torch.tensor(gain)
        return dict(sums)

    def outcomes(self, heads: Sequence[Head]) -> tuple[scans.Outcome, dict[str, scans.Outcome]]:
        """The intact model's, and each knockout's."""
        self.work.once(sample_name(self.name), lambda: [p.to_json() for p in self.passages])
        scan = cache(lambda: scans.Scan(self.prompted, self.passages))
        units = {
            self._file(head): partial(lambda head: asdict(scan().outcome(head)), head)
            for head in (None, *heads)
        }
        intact, *others = (scans.Outcome(**own) for own in self._shared("Scanning", units))
        return intact, dict(zip(map(str, heads), others, strict=True))

    def lent_heads(self) -> list[Head]:
        return [h for h in self.prompted.heads if self.lender and self.lender.has(self._file(h))]

    def _file(self, head: Head | None) -> str:
        return f"scans/{self.name}/" + (f"{head.layer}-{head.head}" if head else "intact")

    def _shared(self, title: str, units: Mapping[str, Callable[[], Any]]) -> list[Any]:
        lender = self.lender
        work = [
            (file, partial(lender.read, file) if lender and lender.has(file) else compute)
            for file, compute in units.items()
        ]
        return list(map(self.work.read, self.work.share(f"{title} {self.name}", work, len(work))))
