"""A bundle's card: what it was fitted to, and what was measured, in Markdown."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from lm_eval_tcr.pipelines import cards
from lm_eval_tcr.stats import Estimate, paired_interval
from lm_eval_tcr.storage.fits import (
    AbstainingFile,
    FamilySites,
    FitFile,
    FocusFile,
    HitRates,
    ScalesResult,
    TauEffect,
)
from lm_eval_tcr.storage.measurements import Measured

_HITS = {
    "sampled": "selector, sampled",
    "argmax": "selector, argmax",
    "random": "random guessing",
    "best_fixed": "best fixed head",
    "argmax_less_random": "argmax less random",
    "argmax_less_best_fixed": "argmax less best fixed",
}


def card(report: FitFile) -> str:
    paragraphs = [*cards.opening("TCR bundle", "fit", report), "## Data", *_data(report)]
    for kind, selector in report.selectors.items():
        effect = _effect(selector.by_tau["check"], selector.tau)
        paragraphs += [f"## Selector: {kind}", _hits(selector.hit_at_1)]
        paragraphs.append(f"With a `tau` of {selector.tau}, {effect}")
    if report.scales:
        paragraphs += ["## Scales", *_scales(report.scales, report.combine)]
    return cards.document(paragraphs)


def with_focus(card: str, focus: FocusFile) -> str:
    training, checks = focus.training, focus.validation
    changes = [
        change
        for check in checks
        for change in [1] * check.fixed + [-1] * check.broken + [0] * check.unchanged
    ]
    gain = Estimate(fmean(changes), paired_interval(changes), signed=True)
    rows = [[c.task, c.problems, c.right - c.fixed + c.broken, c.right] for c in checks]
    return _with_section(
        card,
        "Focus",
        [
            f"Trained on {training.problems} problems of up to {', '.join(training.tasks)}. "
            f"`{focus.NAME}` has every figure. The table counts right chains among validation "
            "problems, decoded greedily.",
            cards.table(["task", "problems", f"`{focus.rival}`", "`focus`"], rows),
            f"Focus changes the share of right chains by {gain} points, with a 95% interval."
            f"{_verdict(gain.interval)} The default is `combine={focus.combine}`.",
        ],
    )


def with_abstaining(card: str, trained: AbstainingFile) -> str:
    return _with_section(
        card,
        "Abstaining selector",
        [
            f"Trained on {trained.sites} sites, in {trained.problems} problems each of "
            f"{', '.join(trained.tasks)}. `{trained.NAME}` has every figure. To use it, pass "
            "`combine=abstaining`.",
            f"With a `tau` of {trained.tau}, {_effect(trained.by_tau['check'], trained.tau)}",
        ],
    )


def _with_section(card: str, title: str, paragraphs: list[str]) -> str:
    """It replaces any earlier section of that title."""
    others = re.sub(rf"(?ms)^## {title}$.*?(?=^## |\Z)", "", card).strip()
    return cards.document([others or "# TCR bundle", f"## {title}", *paragraphs])


def out_of_tokens_notice(sites: dict[str, FamilySites]) -> str | None:
    counts = [
        f"{cut_off.count} of {cut_off.of} in {name}"
        for name, family in sites.items()
        if (cut_off := family.out_of_tokens)
    ]
    if not counts:
        return None
    return (
        f"Sampled responses ran out of tokens before an answer or an error ({', '.join(counts)}), "
        "and are left out. For a model that thinks, fit anew with `--max-new-tokens 8192`, or with "
        "`--model-args enable_thinking=false`."
    )


def _data(report: FitFile) -> Iterator[str]:
    rows = [
        [
            name + " (held out)" * (name in report.settings["held_out"]),
            ", ".join(str(trial.hops) for trial in report.plan.trials.get(name, ())),
            sum(sites.texts.values()),
            sites.error_sites,
            ", ".join(f"{kind} {sites.types[str(kind)].name}" for kind in sites.key_types),
        ]
        for name, sites in report.sites.items()
    ]
    yield cards.table(["family", "hops", "texts", "error sites", "key types"], rows)
    errors, dropped = report.labels["train"].errors, report.labels["train"].dropped
    note = (
        f"The bundle's heads leave {dropped} of the {errors} training errors "
        f"({dropped / errors:.0%}) unrepaired. Training and Hit@1 leave such errors out."
    )
    if report.settings["run"] and report.settings["source"] != "sampled":
        note += " Training used a run's errors, while Hit@1 also counts errors in gold solutions."
    yield note
    if notice := out_of_tokens_notice(report.sites):
        yield notice


def _hits(parts: dict[str, HitRates | None]) -> str:
    columns = {name.replace("_", " "): hits for name, hits in parts.items() if hits}
    if not columns:
        return "Hit@1 is not measured: no unseen problem had an error that a head repairs."
    rows = [
        [title, *(_with_interval(getattr(hits, name), 100, 1) for hits in columns.values())]
        for name, title in _HITS.items()
    ]
    sizes = [f"{hits.sites} in {hits.problems}" for hits in columns.values()]
    rows.append(["sites in problems", *sizes])
    return cards.table(["Hit@1 in % (95% interval)", *columns], rows)


def _scales(scales: ScalesResult, combine: str | None) -> Iterator[str]:
    verdict = "no better than" if combine == "majority" else "better than"
    yield (
        f"Trained on {scales.problems} problems of {', '.join(scales.tasks)}, and judged on "
        f"the fit's tasks of those families. They validated {verdict} the vote there, so a "
        f"run with a trigger gets `combine={combine}`."
    )
    yield f"With a `tau` of {scales.tau}, {_effect(scales.by_tau['check'], scales.tau)}"
    if scales.elsewhere:
        effect = _effect(scales.elsewhere, scales.tau)
        yield f"On the other families, under `combine=rescale`, {effect}"


def _effect(by_tau: list[TauEffect], tau: float) -> str:
    effect = next((effect for effect in by_tau if effect.tau == tau), None)
    if effect is None:
        return "there were too few validation problems to check it."
    net = effect.net_per_problem
    chains = f" Right chains go from {effect.plain_chains} to {effect.right_chains}."
    return (
        f"in the gold solutions of {effect.problems} unseen problems, with {effect.errors} wrong "
        f"tokens, it fixes {effect.fixed} tokens and breaks {effect.broken}: a net "
        f"{_with_interval(net, 1, 2)} for each problem.{_verdict(net.ci)}"
        f"{'' if effect.right_chains is None else chains}"
    )


def _verdict(interval: Sequence[float] | None) -> str:
    if interval and interval[1] < 0:
        return " **That shows harm.**"
    return "" if interval and interval[0] > 0 else " **That does not show a gain.**"


def _with_interval(measured: Measured, scale: int, digits: int) -> str:
    estimate = Estimate(measured.value, measured.ci, scale, digits)
    return str(estimate) if measured.ci else f"{estimate} (no interval)"
