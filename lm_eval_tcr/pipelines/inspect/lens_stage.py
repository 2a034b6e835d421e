"""The stage that reads the logit lens at an inspection's sites."""

import random
from dataclasses import dataclass
from functools import partial
from itertools import chain

from lm_eval_tcr.analysis.lens import Lens
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.hooks import knocked_out
from lm_eval_tcr.runtime.residuals import Residuals, residuals_at
from lm_eval_tcr.storage.inspections import DecodedHead, HeadTokens, LensSite
from lm_eval_tcr.storage.sites import Trajectory

# The lens costs an unembedding for each head and site, so it reads this many of either kind.
LENS_SITES = 10


@dataclass(frozen=True)
class LensStage:
    lens: Lens
    work: StageRunner
    trajectories: list[Trajectory]
    seed: int

    def sites(self, kind: int) -> list[LensSite]:
        """A sample of the error sites and the correct sites of one type."""
        folder = "lens" if self.lens.final_norm else "lens-without-norm"
        units = {
            f"{folder}/{number}": partial(self._read, trajectory)
            for number, trajectory in enumerate(self._sample(kind))
        }
        return list(chain(*self.work.compute_all("Reading the lens", units, list[LensSite])))

    def decode(self, writer: Head, head: Head, repaired: Trajectory) -> DecodedHead:
        """What `writer` writes at the first site of `repaired`, with `head` and without it."""
        index, right = repaired.sites[0].index, repaired.sites[0].written
        text = repaired.prompt, repaired.tokens
        trajectory = next(t for t in self.trajectories if (t.prompt, t.tokens) == text)
        (site,) = [site for site in trajectory.sites if site.index == index]

        def tokens_without(missing: Head | None) -> HeadTokens:
            with knocked_out(self.lens.prompted.backbone, missing):
                (parts,) = self._residuals(trajectory.with_sites([site]))
            return self.lens.decode(parts.heads[writer], right, site.written)

        return DecodedHead(
            head=str(writer),
            text="".join(trajectory.pieces[:index]),
            before=tokens_without(None),
            after=tokens_without(head),
        )

    def _sample(self, kind: int) -> list[Trajectory]:
        places = [
            (number, site)
            for number, trajectory in enumerate(self.trajectories)
            for site in trajectory.sites
            if site.type == kind
        ]
        random.Random(self.seed).shuffle(places)
        chosen = [(number, site) for number, site in places if site.wrong][:LENS_SITES]
        chosen += [(number, site) for number, site in places if not site.wrong][:LENS_SITES]
        trajectories = (
            trajectory.with_sites([site for site in trajectory.sites if (number, site) in chosen])
            for number, trajectory in enumerate(self.trajectories)
        )
        return [trajectory for trajectory in trajectories if trajectory.sites]

    def _read(self, trajectory: Trajectory) -> list[LensSite]:
        rng = random.Random(f"{self.seed}/{trajectory.question}")
        return [
            LensSite(
                wrong=site.wrong,
                measures=self.lens.head_measures(parts, site, rng),
                by_layer=self.lens.by_layer(parts, site),
            )
            for site, parts in zip(trajectory.sites, self._residuals(trajectory), strict=True)
        ]

    def _residuals(self, trajectory: Trajectory) -> list[Residuals]:
        prompted = self.lens.prompted
        with prompted.decoder.evaluating():
            return residuals_at(prompted.backbone, trajectory.context, trajectory.positions)
