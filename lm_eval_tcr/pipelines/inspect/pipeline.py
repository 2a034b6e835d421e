"""The paper's section 4 and appendix F, for one model, task and type of error."""

import json
import os
import random
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.lens import Lens
from lm_eval_tcr.analysis.prompted_model import Passes, PromptedModel
from lm_eval_tcr.analysis.repairs import fresh_records
from lm_eval_tcr.analysis.roles import head_roles, top_count
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.decoding.prompting import PromptStyle
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.inspect import measures
from lm_eval_tcr.pipelines.inspect.plan import UNIT, InspectPlan, describe, make_plan
from lm_eval_tcr.pipelines.inspect.settings import InspectSettings
from lm_eval_tcr.pipelines.scan_stage import ScanStage
from lm_eval_tcr.pipelines.work_folder import WorkFolder, check_out
from lm_eval_tcr.reporting import inspections
from lm_eval_tcr.runtime.gates import Head, check_heads, parse_heads
from lm_eval_tcr.runtime.residuals import knocked_out, residuals_at
from lm_eval_tcr.storage.text_files import write_whole

# The lens costs an unembedding for each head and site, so it reads this many of either set.
LENS_SITES = 10
_SHARED_WITH_A_FIT = (
    "weights",
    "tokenizer",
    "chat",
    "system",
    "demonstrations",
    "chat_template_args",
    "multiturn",
)


def inspect_model(
    model: Any, tokenizer: Any, task: str, out: str | os.PathLike[str], **options: Any
) -> dict[str, Any]:
    """Takes the options of `tcr inspect`, writes its files, and returns `inspection.json`."""
    folder, settings = Path(out).expanduser(), InspectSettings.of(options | {"task": task})
    check_out(folder, "inspect")
    inspection = _Inspection(model, tokenizer, settings, WorkFolder(folder / "work"))
    result = inspection.run()
    if inspection.work.leads:
        write_whole(folder / inspections.FILE, json.dumps(result).encode() + b"\n")
        inspections.write_views(result, folder)
    return result


class _Inspection:
    def __init__(
        self, model: Any, tokenizer: Any, settings: InspectSettings, work: WorkFolder
    ) -> None:
        self.settings, self.work, self.name = settings, work, settings.family.name
        style = PromptStyle.of(settings)
        self.fit = WorkFolder(settings.fit / "work") if settings.fit else None
        # A penalty would make errors of tokens that the model itself finds likeliest.
        penalty = self.fit.settings("fit")["sampling"]["repetition_penalty"] if self.fit else 1.0
        self.prompted = prompted = PromptedModel(
            model, tokenizer, style, {"repetition_penalty": penalty}, settings.seed
        )
        self.lens = Lens(prompted, settings.final_norm)
        self.given_head, self.given_writer = map(self._head, (settings.knock_out, settings.decode))
        request = prompted.request(settings.family.draw(settings.hops or 1, 0))
        with prompted.decoder.evaluating():
            # A model that the lens can't read is refused now, and not after the scans.
            opening = list(request.tokens[:8])
            residuals_at(prompted.backbone, opening, [len(opening) - 1])
        self.identity = settings.of_the_data() | prompted.identity()
        self.identity["fit"] = self.fit and self._checked(self.fit)
        work.claim("inspect", self.identity, model)
        work.warn_of_older_errors("inspect", prompted.vocabulary)
        planning = lambda: asdict(make_plan(prompted, settings, work, self.fit))  # noqa: E731
        self.plan = InspectPlan(**work.once("plan", planning))
        self.passages = self.plan.passages

    def run(self) -> dict[str, Any]:
        backbone, kind = self.prompted.backbone, self.plan.type
        if self.work.leads:
            print(describe(self.plan, self.settings), file=sys.stderr)
        stage = ScanStage(self.prompted, self.work, self.name, self.passages, self.fit)
        roles, outcomes = self._roles(stage, self.given_head)
        head = self.given_head or self._head(next(iter(roles["repairing"]), None))
        repaired = self._repaired(outcomes[str(head)]) if head else []
        lensed = self._lensed()
        writing, fresh = measures.answer_writing(lensed), self._fresh(head)
        names = {own.number: own.name for own in self.settings.family.error_types}
        return {
            "format": inspections.FORMAT,
            "model": backbone.model.name_or_path,
            "layers": backbone.layer_count,
            "heads": backbone.head_count,
            "family": self.name,
            "type_name": names[kind],
            "settings": self.identity | {"final_norm": self.settings.final_norm},
            "plan": {key: value for key, value in asdict(self.plan).items() if key != "sample"},
            "problems": {
                name: sum(
                    any(site.type == kind and site.wrong == wrong for site in passage.sites)
                    for passage in self.passages
                )
                for name, wrong in (("errors", True), ("correct", False))
            },
            "knocked_out": head and str(head),
            "roles": roles,
            "after_repair": self._after_repair(head, repaired, roles) if head else None,
            "answer_writing": writing,
            "by_layer": measures.by_layer(lensed),
            "decoded": self._decoded(head, repaired, writing) if head else None,
            "entropy": measures.entropies(fresh, kind),
            "detector": measures.detector(fresh),
            "fresh_sites": measures.fresh_sites(fresh, kind) if head else None,
        }

    def _head(self, text: str | None) -> Head | None:
        if text is None:
            return None
        heads, backbone = parse_heads(text), self.prompted.backbone
        check_heads(heads, backbone.layer_count, backbone.head_count)
        if len(heads) > 1:
            raise TcrError(f"{text} names {len(heads)} heads. Give one, as in 0:7.")
        return heads[0]

    def _checked(self, fit: WorkFolder) -> str:
        """A digest of the fit's settings, which must be ours wherever its scans depend on them."""
        theirs, ours = fit.settings("fit"), json.loads(json.dumps(self.identity))
        fit.warn_of_older_errors("fit", self.prompted.vocabulary)
        shared = {key: ours.get(key) for key in _SHARED_WITH_A_FIT}
        found = fit.difference("fit", shared, self.prompted.backbone.model)
        if (version := theirs.get("task versions", {}).get(self.name)) != ours["task version"]:
            found = found or f"task version: {version!r}, not {ours['task version']!r}"
        if found:
            raise TcrError(
                f"The scans in {self.settings.fit} don't apply ({found}). Use the fit's model, "
                "family and prompt, or leave --fit out."
            )
        return digest(theirs, fit.read("plan"))

    def _roles(
        self, stage: ScanStage, also: Head | None = None
    ) -> tuple[dict[str, Any], dict[str, scans.Outcome]]:
        plan, heads = self.plan, self.prompted.heads
        if self.settings.scan == "screened":
            gains = {kind: own for kind, own in stage.gains().items() if kind in (0, plan.type)}
            screened = scans.screen(gains, plan.screened_share, plan.first_layers, for_correct=1)
            heads = sorted({*screened, *stage.lent_heads(), *filter(None, [also])})
        intact, outcomes = stage.outcomes(heads)
        sites = scans.sites_of(stage.passages)
        return head_roles(plan.type, sites, intact, outcomes, len(self.prompted.heads)), outcomes

    def _repaired(self, outcome: scans.Outcome) -> list[Passage]:
        """The error sites that the knockout repairs, each with the token that it writes."""
        votes, passages = iter(outcome.vote), []
        for passage in self.passages:
            sites = [
                replace(site, written=vote, likeliest=vote)
                for site, vote in zip(passage.sites, votes, strict=False)
                if site.type == self.plan.type and site.wrong and vote in site.right
            ]
            passages += [passage.with_sites(sites)] if sites else []
        return passages

    def _after_repair(
        self, head: Head, repaired: list[Passage], before: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Figure 6d: the heads that the repaired predictions rest on."""
        if not repaired:
            return None
        name = f"{self.name}-without-{head.layer}-{head.head}"
        with knocked_out(self.prompted.backbone, head):
            roles, _ = self._roles(ScanStage(self.prompted, self.work, name, repaired))
        effects = {own: effect["on_correct"] for own, effect in roles["effects"].items()}
        rising = [h for h in effects if h not in before["basic"] and effects[h] > 0]
        top = sorted(rising, key=lambda own: -effects[own])[: top_count(len(self.prompted.heads))]
        return {"sites": roles["correct_sites"], "correct": top, "effects": effects}

    def _lens_passages(self) -> list[Passage]:
        places = [
            (number, site)
            for number, passage in enumerate(self.passages)
            for site in passage.sites
            if site.type == self.plan.type
        ]
        random.Random(self.settings.seed).shuffle(places)
        chosen = [
            place
            for wrong in (True, False)
            for place in [own for own in places if own[1].wrong == wrong][:LENS_SITES]
        ]
        passages = (
            passage.with_sites([site for site in passage.sites if (number, site) in chosen])
            for number, passage in enumerate(self.passages)
        )
        return [passage for passage in passages if passage.sites]

    def _lensed(self) -> list[dict[str, Any]]:
        def read(passage: Passage) -> list[dict[str, Any]]:
            rng = random.Random(f"{self.settings.seed}/{passage.question}")
            return [
                {
                    "wrong": site.wrong,
                    "measures": self.lens.head_measures(parts, site, rng),
                    "by_layer": self.lens.by_layer(parts, site),
                }
                for site, parts in zip(passage.sites, self._residuals(passage), strict=True)
            ]

        folder = "lens" if self.settings.final_norm else "lens-without-norm"
        units = [(f"{folder}/{n}", partial(read, p)) for n, p in enumerate(self._lens_passages())]
        files = self.work.share("Reading the lens", units, len(units))
        return [site for file in files for site in self.work.read(file)]

    def _decoded(
        self, head: Head, repaired: list[Passage], writing: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Figure 5, on the first error that is repaired. Only a later layer feels a knockout."""
        strength = writing["errors"]["maps"]["eq4"]
        later = (own for own in self.prompted.heads if own.layer > head.layer)
        best = max(later, key=lambda own: strength[own.layer][own.head], default=None)
        writer = self.given_writer or best
        if writer is None or writer.layer <= head.layer or not repaired:
            return None
        mended, index = repaired[0], repaired[0].sites[0].index
        passage = next(
            own
            for own in self.passages
            if (own.prompt, own.tokens) == (mended.prompt, mended.tokens)
        )
        (site,) = [own for own in passage.sites if own.index == index]
        decoded: dict[str, Any] = {"head": str(writer), "text": "".join(passage.pieces[:index])}
        for name, missing in (("before", None), ("after", head)):
            with knocked_out(self.prompted.backbone, missing):
                (parts,) = self._residuals(passage.with_sites([site]))
            decoded[name] = self.lens.decode(
                parts.heads[writer], mended.sites[0].written, site.written
            )
        return decoded

    def _residuals(self, passage: Passage) -> list[Any]:
        with self.prompted.decoder.evaluating():
            return residuals_at(self.prompted.backbone, passage.context, passage.positions)

    def _fresh(self, head: Head | None) -> list[dict[str, Any]]:
        """Validation problems, which neither the scan nor the choice of the head has seen."""
        passes, plan = Passes(self.prompted, [head] if head else []), self.plan
        folder = f"fresh-{head.layer}-{head.head}" if head else "fresh"
        units = [
            (f"{folder}/{hops}-{n}", partial(fresh_records, passes, problems[n : n + UNIT], head))
            for hops, count in zip(plan.hops, plan.fresh_problems, strict=True)
            for problems in [
                self.settings.family.problems(hops, count, "validation", self.settings.seed)
            ]
            for n in range(0, len(problems), UNIT)
        ]
        files = self.work.share("Trying fresh problems", units, len(units))
        return [record for file in files for record in self.work.read(file)]
