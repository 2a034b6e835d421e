"""The stage that reads the logit lens at an inspection's sites."""

import random
from dataclasses import dataclass
from functools import partial

from lm_eval_tcr.analysis.lens import Lens
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.runtime.residuals import Residuals, knocked_out, residuals_at
from lm_eval_tcr.storage.inspections import DecodedHead, HeadTokens, LensSite

# The lens costs an unembedding for each head and site, so it reads this many of either kind.
LENS_SITES = 10


@dataclass(frozen=True)
class LensStage:
    lens: Lens
    work: StageRunner
    passages: list[Passage]
    seed: int

    def sites(self, kind: int) -> list[LensSite]:
        """A sample of the error sites and the correct sites of one type."""
        folder = "lens" if self.lens.final_norm else "lens-without-norm"
        units = [
            (f"{folder}/{number}", partial(self._read, passage))
            for number, passage in enumerate(self._sample(kind))
        ]
        names = self.work.compute_shared("Reading the lens", units, len(units))
        return [site for name in names for site in self.work.read(name, list[LensSite])]

    def decode(self, writer: Head, head: Head, repaired: Passage) -> DecodedHead:
        """What `writer` writes at the first site of `repaired`, with `head` and without it."""
        index, right = repaired.sites[0].index, repaired.sites[0].written
        text = repaired.prompt, repaired.tokens
        passage = next(p for p in self.passages if (p.prompt, p.tokens) == text)
        (site,) = [site for site in passage.sites if site.index == index]

        def tokens_without(missing: Head | None) -> HeadTokens:
            with knocked_out(self.lens.prompted.backbone, missing):
                (parts,) = self._residuals(passage.with_sites([site]))
            tokens = self.lens.decode(parts.heads[writer], right, site.written)
            return HeadTokens.model_validate(tokens)

        return DecodedHead(
            head=str(writer),
            text="".join(passage.pieces[:index]),
            before=tokens_without(None),
            after=tokens_without(head),
        )

    def _sample(self, kind: int) -> list[Passage]:
        places = [
            (number, site)
            for number, passage in enumerate(self.passages)
            for site in passage.sites
            if site.type == kind
        ]
        random.Random(self.seed).shuffle(places)
        chosen = [(number, site) for number, site in places if site.wrong][:LENS_SITES]
        chosen += [(number, site) for number, site in places if not site.wrong][:LENS_SITES]
        passages = (
            passage.with_sites([site for site in passage.sites if (number, site) in chosen])
            for number, passage in enumerate(self.passages)
        )
        return [passage for passage in passages if passage.sites]

    def _read(self, passage: Passage) -> list[LensSite]:
        rng = random.Random(f"{self.seed}/{passage.question}")
        return [
            LensSite.model_validate(
                {
                    "wrong": site.wrong,
                    "measures": self.lens.head_measures(parts, site, rng),
                    "by_layer": self.lens.by_layer(parts, site),
                }
            )
            for site, parts in zip(passage.sites, self._residuals(passage), strict=True)
        ]

    def _residuals(self, passage: Passage) -> list[Residuals]:
        prompted = self.lens.prompted
        with prompted.decoder.evaluating():
            return residuals_at(prompted.backbone, passage.context, passage.positions)
