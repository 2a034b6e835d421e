"""The paper's section 4 and appendix F, for one model, task and type of error."""

import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.lens import Lens
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.repairs import fresh_solutions
from lm_eval_tcr.analysis.roles import strongest, top_count
from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing
from lm_eval_tcr.correction.bundle_choice import choose_bundle
from lm_eval_tcr.correction.bundles import Bundle
from lm_eval_tcr.correction.settings import Settings
from lm_eval_tcr.decoding.randomness import digest
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.pipelines.inspect import focus_stage, measures
from lm_eval_tcr.pipelines.inspect.lens_stage import LensStage
from lm_eval_tcr.pipelines.inspect.plan import UNIT, PlanWithSample, describe, make_plan
from lm_eval_tcr.pipelines.inspect.settings import InspectSettings
from lm_eval_tcr.pipelines.scan_stage import ScanStage
from lm_eval_tcr.pipelines.settings import PromptOptions
from lm_eval_tcr.pipelines.stage_runner import StageRunner
from lm_eval_tcr.problems.items import stepwise_lists
from lm_eval_tcr.reporting import inspection_view
from lm_eval_tcr.runtime.gates import Head, check_heads, parse_heads
from lm_eval_tcr.runtime.hooks import knocked_out
from lm_eval_tcr.runtime.residuals import residuals_at
from lm_eval_tcr.storage.inspections import (
    AfterRepair,
    AnswerWriting,
    FocusedAttention,
    FreshSolution,
    InspectionFile,
)
from lm_eval_tcr.storage.measurements import HeadRoles
from lm_eval_tcr.storage.sites import Outcome, Trajectory

# What a fit's scans depend on, besides the task's version.
_SHARED_WITH_A_FIT = ("weights", "tokenizer", *PromptOptions.names())
# The two kinds of site, by their names in `inspection.json`, and whether their token is wrong.
_SITE_KINDS = {"errors": True, "correct": False}


def inspect_model(
    model: Any, tokenizer: Any, task: str, out: str | os.PathLike[str], **options: Any
) -> dict[str, Any]:
    """Takes the options of `tcr inspect`, writes its files, and returns `inspection.json`."""
    settings, work = InspectSettings.of(options | {"task": task}), StageRunner(out, "inspect")
    work.check_out()
    report = _Inspection(model, tokenizer, settings, work).run()
    if work.leads:
        work.write_results({report.NAME: report.to_bytes()})
        inspection_view.write_views(report, work.out)
    return report.to_json()


class _Inspection:
    def __init__(
        self, model: Any, tokenizer: Any, settings: InspectSettings, work: StageRunner
    ) -> None:
        self.settings, self.work, self.family = settings, work, settings.family
        self.fit = fit = StageRunner(settings.fit, "fit") if settings.fit else None
        # A penalty would make errors of tokens that the model itself finds likeliest.
        penalty = fit.record().settings["sampling"]["repetition_penalty"] if fit else 1.0
        style, sampling = settings.prompt_style(), {"repetition_penalty": penalty}
        self.prompted = prompted = PromptedModel(model, tokenizer, style, sampling, settings.seed)
        self.given_head, self.given_writer = map(self._head, (settings.knock_out, settings.decode))
        self.attending, self.bundle = self._head(settings.attend), self._bundle_with_focus()
        request = prompted.request(self.family.draw(settings.hops or 1, 0))
        with prompted.decoder.evaluating():
            # A model that the lens can't read is refused now, and not after the scans.
            opening = list(request.tokens[:8])
            residuals_at(prompted.backbone, opening, [len(opening) - 1])
        self.identity = settings.identity() | prompted.identity()
        self.identity["fit"] = self._checked_digest(fit) if fit else None
        work.start_or_resume(self.identity, model)
        work.warn_of_older_errors(prompted.vocabulary)
        planning = partial(make_plan, prompted, settings, work, fit)
        self.plan = work.compute_once("plan", planning, PlanWithSample)
        work.announce(describe(self.plan, settings))

    def run(self) -> InspectionFile:
        backbone, kind, sample = self.prompted.backbone, self.plan.type, self.plan.sample
        scan = ScanStage(self.prompted, self.work, self.family.name, sample, self.fit)
        focus = self._focused_attention()
        moved = parse_heads(focus.top) if focus and focus.top else ()
        roles = self._roles(scan, [self.given_head, *moved])
        head = self.given_head or self._head(next(iter(roles.repairing), None))
        lens = Lens(self.prompted, self.settings.final_norm)
        lens_stage = LensStage(lens, self.work, sample, self.settings.seed)
        lens_sites, fresh = lens_stage.sites(kind), self._fresh_solutions(head)
        writing = {
            name: measures.answer_writing(lens_sites, wrong) for name, wrong in _SITE_KINDS.items()
        }
        fresh_sites = {
            name: measures.knockout_effect(fresh, kind, wrong)
            for name, wrong in _SITE_KINDS.items()
        }
        after_repair = decoded = None
        if head and (repaired := self._repaired(scan.outcome(head))):
            after_repair = self._after_repair(head, repaired, roles)
            if writer := self._writer(head, writing["errors"]):
                decoded = lens_stage.decode(writer, head, repaired[0])
        type_names = {error.number: error.name for error in self.family.error_types}
        report = {
            "model": backbone.model.name_or_path,
            "layers": backbone.layer_count,
            "heads": backbone.head_count,
            "family": self.family.name,
            "type_name": type_names[kind],
            "settings": self.identity | {"final_norm": self.settings.final_norm},
            "plan": self.plan.model_dump(exclude={"sample"}),
            "problems": {name: self._problems_with(wrong) for name, wrong in _SITE_KINDS.items()},
            "knocked_out": str(head) if head else None,
            "roles": roles,
            "after_repair": after_repair,
            "answer_writing": writing,
            "by_layer": dict(measures.by_layer(lens_sites)),
            "decoded": decoded,
            "entropy": measures.entropies(fresh, kind),
            "detector": measures.detector(fresh),
            "fresh_sites": fresh_sites if head else None,
        }
        return InspectionFile.model_validate(report | ({"focus": focus} if focus else {}))

    def _focused_attention(self) -> FocusedAttention | None:
        if not self.bundle:
            return None
        hops, seed = max(self.plan.hops), self.settings.seed
        problems = self.family.problems(hops, focus_stage.PROBLEMS, "validation", seed)
        followed = [p for p in problems if not self.prompted.why_focus_stands_aside(p)]
        given = self.prompted, self.work, self.bundle, followed, self.attending
        return focus_stage.focused_attention(*given) if followed else None

    def _bundle_with_focus(self) -> Bundle | None:
        """The one that is named, or else the one that ships for this model."""
        settings, bundle = self.settings, None
        is_wanted = settings.bundle is not None or settings.attend is not None
        with nullcontext() if is_wanted else suppress(TcrError):
            bundle = choose_bundle(Settings(bundle=settings.bundle), self.prompted.backbone)
        if is_wanted:
            self.prompted.backbone.require_fast_engine("Focus", "Leave `bundle` and `attend` out.")
        if bundle and bundle.focus and stepwise_lists(self.family):
            return bundle
        if is_wanted:
            raise TcrError(
                "`bundle` and `attend` show what focus does. They need a bundle that has it, and "
                "a family whose step k uses item k of the question."
            )
        return None

    def _head(self, text: str | None) -> Head | None:
        if text is None:
            return None
        heads, backbone = parse_heads(text), self.prompted.backbone
        check_heads(heads, backbone.layer_count, backbone.head_count)
        if len(heads) > 1:
            raise TcrError(f"{text} names {len(heads)} heads. Give one, as in 0:7.")
        return heads[0]

    def _checked_digest(self, fit: StageRunner) -> str:
        """Of the fit's settings and plan. A fit whose scans don't apply here is refused."""
        fit.warn_of_older_errors(self.prompted.vocabulary)
        shared = {name: self.identity.get(name) for name in _SHARED_WITH_A_FIT}
        difference = fit.difference(shared, self.prompted.backbone.model)
        fit_settings = fit.record().settings
        version = fit_settings.get("task versions", {}).get(self.family.name)
        if not difference and version != self.family.version:
            difference = f"task version: {version!r}, not {self.family.version!r}"
        if difference:
            raise TcrError(
                f"The scans in {fit.out} don't apply ({difference}). Use the fit's model, "
                "family and prompt, or leave --fit out."
            )
        # The plan is read as plain JSON, so that its digest is the same in every release.
        return digest(fit_settings, fit.read("plan", object))

    def _problems_with(self, wrong: bool) -> int:
        return sum(
            any(site.type == self.plan.type and site.wrong == wrong for site in trajectory.sites)
            for trajectory in self.plan.sample
        )

    def _roles(self, scan: ScanStage, also: Iterable[Head | None] = ()) -> HeadRoles:
        plan, heads = self.plan, self.prompted.heads
        if self.settings.scan == "screened":
            gains = {kind: gain for kind, gain in scan.gains().items() if kind in (0, plan.type)}
            screened = scans.screen(gains, plan.screened_share, plan.first_layers, for_correct=1)
            heads = sorted({*screened, *scan.heads_in_fit(), *filter(None, also)})
        return scan.roles(heads, [plan.type])[plan.type]

    def _repaired(self, outcome: Outcome) -> list[Trajectory]:
        """The error sites that the knockout repairs, each with the token that it writes."""
        votes, trajectories = iter(outcome.vote), []
        for trajectory in self.plan.sample:
            sites = [
                replace(site, written=vote, likeliest=vote)
                for site, vote in zip(trajectory.sites, votes, strict=False)
                if site.type == self.plan.type and site.wrong and vote in site.right
            ]
            if sites:
                trajectories.append(trajectory.with_sites(sites))
        return trajectories

    def _after_repair(
        self, head: Head, repaired: list[Trajectory], before: HeadRoles
    ) -> AfterRepair:
        name = f"{self.family.name}-without-{head.layer}-{head.head}"
        with knocked_out(self.prompted.backbone, head):
            roles = self._roles(ScanStage(self.prompted, self.work, name, repaired))
        falls = {other: effect.on_correct or 0.0 for other, effect in roles.effects.items()}
        not_basic = {other: fall for other, fall in falls.items() if other not in before.basic}
        top = strongest(not_basic, top_count(len(self.prompted.heads)))
        return AfterRepair(sites=roles.correct_sites, correct=top, effects=falls)

    def _writer(self, head: Head, at_errors: AnswerWriting | None) -> Head | None:
        """The head whose top tokens are shown. Only a later layer feels the knockout of `head`."""
        later = [other for other in self.prompted.heads if other.layer > head.layer]
        if self.given_writer or not at_errors:
            return self.given_writer if self.given_writer in later else None
        strength = at_errors.maps.eq4
        return max(later, key=lambda other: strength[other.layer][other.head], default=None)

    def _fresh_solutions(self, head: Head | None) -> list[FreshSolution]:
        """Of validation problems, which neither the scan nor the choice of the head has seen."""
        forcing = TeacherForcing(self.prompted, [head] if head else [])
        folder = f"fresh-{head.layer}-{head.head}" if head else "fresh"
        units = {}
        for hops, count in zip(self.plan.hops, self.plan.fresh_problems, strict=True):
            problems = self.family.problems(hops, count, "validation", self.settings.seed)
            for start in range(0, len(problems), UNIT):
                read = partial(fresh_solutions, forcing, problems[start : start + UNIT], head)
                units[f"{folder}/{hops}-{start}"] = read
        solutions = self.work.compute_all("Trying fresh problems", units, list[FreshSolution])
        return list(chain(*solutions))
