"""The sentences that open `tcr report`: the horizons, the verdict, and the leading error."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from lm_eval_tcr import stats
from lm_eval_tcr.problems.discovery import family_name
from lm_eval_tcr.reporting.comparison_view import direction, in_numbers, overall, scope
from lm_eval_tcr.reporting.sections import (
    METRIC_TITLES,
    Block,
    Finding,
    Notice,
    Rows,
    Section,
    Table,
    counted,
    listed,
    type_title,
)
from lm_eval_tcr.runs import estimates
from lm_eval_tcr.runs.comparison import Comparison
from lm_eval_tcr.runs.horizons import Horizon
from lm_eval_tcr.runs.logs.settings import own_rule
from lm_eval_tcr.runs.run import CHAIN, UNJUDGED, Run, by_family, tasks_of
from lm_eval_tcr.stats import Estimate

# More runs or families than this are summed up, where fewer are each spelled out.
_FEW = 3
_NOTABLE_SHARE = 0.1


def summary_section(
    runs: list[Run], horizons: Sequence[Horizon], pairs: Sequence[list[Comparison]]
) -> Section:
    """`pairs` has each run's comparisons with the first, where there are any."""
    blocks: list[Block] = [_what_was_run(runs), *_horizons(runs, horizons)]
    blocks += [*_verdicts(pairs), *_leading_errors(runs[0])]
    if len(horizons) > _FEW + 1:
        blocks.append(_horizon_table(horizons))
    compared = [runs[0], *(comparisons[0].second for comparisons in pairs)]
    if others := [run.name for run in runs if not any(run is known for known in compared)]:
        blocks.append(Notice(f"{listed(others)} can't be compared with {runs[0].name}."))
    return Section("Summary", [*blocks, *map(Notice, _cautions(runs))])


def _what_was_run(runs: list[Run]) -> str:
    def name(run: Run) -> str:
        rules = {own_rule(t.settings, family_name(task)) for task, t in run.tasks.items()}
        ours = listed(sorted(filter(None, rules)))
        return f"{run.name} (with {ours}, which is not the paper's rule)" if ours else run.name

    task_runs = [(task, t) for run in runs for task, t in run.tasks.items()]
    problems = {(task, sample.problem) for task, t in task_runs for sample in t.samples}
    models = dict.fromkeys(t.settings.get("pretrained") for _, t in task_runs)
    model = f" of {listed([*map(str, models)])}" if None not in models else ""
    return (
        f"{counted(len(runs), 'run')}{model} on {counted(len(problems), 'problem')} in "
        f"{counted(len(tasks_of(runs)), 'task')}: {listed([*map(name, runs)])}. Brackets hold 95% "
        "intervals."
    )


def _horizons(runs: list[Run], horizons: Sequence[Horizon]) -> Iterator[Finding]:
    if not horizons:
        if by_family(runs):
            text = "One hop count can't place a horizon, which takes two or more of a family."
            yield Finding(_only_score(runs) + text, "Accuracy", "#accuracy")
        return
    shown = horizons
    if len(horizons) > _FEW + 1:  # The table has them all.
        shown = [horizon for horizon in horizons if horizon.run == horizons[0].run]
    sentences = (
        f"The horizon of {run} is "
        + listed([f"{_in_hops(h)} in {h.family}" for h in shown if h.run == run])
        for run in dict.fromkeys(horizon.run for horizon in shown)
    )
    meaning = "A horizon is the length of problem at which half of the chains are wholly right."
    text = ". ".join([*sentences, meaning])
    if doubtful := [h for h in horizons if h.h50_extremes[0].value < h.h50.low]:
        names = listed([f"{horizon.run} in {horizon.family}" for horizon in doubtful])
        text += f" That of {names} is clearly shorter if what can't be judged counts as wrong."
    yield Finding(text, "Horizons", "#horizons")


def _in_hops(horizon: Horizon) -> str:
    value, bracket, rest = horizon.text(horizon.h50).partition(" (")
    return value if math.isnan(horizon.h50.value) else f"{value} hops{bracket}{rest}"


def _only_score(runs: list[Run]) -> str:
    """A lone run has no comparison to state its accuracy."""
    if len(runs) > 1 or len(runs[0].tasks) > _FEW:
        return ""
    shares = ((task, estimates.estimate(t, CHAIN)) for task, t in runs[0].tasks.items())
    parts = [f"{_percent(share)} in {task}" for task, share in shares if share]
    return f"The share of wholly right chains is {listed(parts)}. " if parts else ""


def _percent(share: Estimate) -> str:
    return str(share).replace(" (", "% (", 1)


def _horizon_table(horizons: Sequence[Horizon]) -> Table:
    cells = {(h.family, h.run): h.text(h.h50) for h in horizons}
    families, runs = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    rows: Rows = [[run, *(cells.get((family, run)) for family in families)] for run in runs]
    return Table("summary-horizons", "Each run's horizon, in hops.", ["run", *families], rows)


def _verdicts(pairs: Sequence[list[Comparison]]) -> Iterator[Finding]:
    # The chain leads, since an answer can be right by chance.
    if len(pairs) < _FEW:
        texts = [_verdict(*reversed(comparisons)) for comparisons in pairs]
    else:
        texts = [_many_verdicts([comparisons[-1] for comparisons in pairs])]
    if unlike := [
        comparisons[0].second.name for comparisons in pairs if _format_moved(comparisons)
    ]:
        texts[-1] += (
            f" In {listed(unlike)}, the share of responses that can be judged differs too, so "
            "part of a change may be one of format."
        )
    return (Finding(text, "Comparisons", "#comparisons") for text in texts)


def _verdict(comparison: Comparison, further: Comparison | None = None) -> str:
    first, second, where = comparison.first.name, comparison.second.name, scope(comparison)
    if (change := overall(comparison)) is None:
        return f"The scores of {second} and {first} can only be compared task by task."
    verdict = direction(change)
    words = f"is {verdict} than" if verdict else "can't be told apart from"
    text = (
        f'{where[0].upper()}{where[1:]}, {second} {words} {first}: "{_title(change.metric)}" goes '
        f"{in_numbers(change)}."
    )
    if further and (other := overall(further)):
        elsewhere = f" {scope(further)}" * (scope(further) != where)
        text += (
            f' By "{_title(other.metric)}"{elsewhere} it is {direction(other) or "unclear"}: '
            f"{in_numbers(other)}."
        )
    return text


def _many_verdicts(comparisons: list[Comparison]) -> str:
    groups: dict[str | None, list[str]] = {"better": [], "worse": [], None: []}
    metrics: dict[str, None] = {}
    for comparison in comparisons:
        name = comparison.second.name
        if change := overall(comparison):
            metrics[f'"{_title(change.metric)}"'] = None
            delta = str(Estimate(change.delta, change.interval, signed=True))
            size = (
                f" ({delta.replace(' (', ' points, ')}"
                if change.is_share and change.significant
                else ""
            )
            groups[direction(change)].append(name + size)
    if not metrics:
        return "The runs' scores can only be compared task by task."
    parts = [
        f"{listed(names)} {f'did {word}' if word else 'made no clear difference'}"
        for word, names in groups.items()
        if names
    ]
    return (
        f"Against {comparisons[0].first.name}, over all the tasks that they share and by "
        f"{' or '.join(metrics)}: {'; '.join(parts)}."
    )


def _title(metric: str) -> str:
    return METRIC_TITLES.get(metric, metric)


def _format_moved(comparisons: list[Comparison]) -> bool:
    """Whether the responses that can't be judged differ by half as much as a clear change."""
    rows = comparisons[-1].tasks.values()
    moved = sum(row.errors[name].delta for row in rows for name in UNJUDGED if name in row.errors)
    change = overall(comparisons[-1])
    return bool(change and change.significant and abs(moved / len(rows)) > abs(change.delta) / 2)


def _leading_errors(run: Run) -> Iterator[Finding]:
    """In the families with the most errors. A type is one family's own."""
    found = []
    for family in by_family([run]):
        samples = [sample for t in family.by_hops(run).values() for sample in t.samples]
        if wrong := [sample for sample in samples if sample.error_metric]:
            ((name, count),) = Counter(str(s.error_metric) for s in wrong).most_common(1)
            share, problems = count / len(wrong), len({sample.problem for sample in wrong})
            estimate = Estimate(share, stats.wilson(share, problems), digits=0)
            found.append((len(wrong), family.name, type_title(name), estimate))
    if not found:
        return
    found.sort(key=lambda entry: -entry[0])
    parts = [
        f"{title.partition(' ')[2]} in {family}, with {_percent(share)} of "
        + counted(errors, "first error")
        for errors, family, title, share in found[:_FEW]
    ]
    text = f"The leading error of {run.name} is {'; and '.join(parts)}."
    if len(found) > _FEW:
        text += " The other families have fewer errors."
    query = urlencode({"task": found[0][1], "type": found[0][2], "side": "left"})
    yield Finding(text, "Examples", f"#transcripts?{query}")


def _cautions(runs: list[Run]) -> Iterator[str]:
    unjudged, aside = [], []
    for run in runs:
        samples = [sample for task_run in run.tasks.values() for sample in task_run.samples]
        share = sum(sample.status in UNJUDGED for sample in samples) / max(len(samples), 1)
        if share >= _NOTABLE_SHARE:
            unjudged.append(f"{share:.0%} of the responses of {run.name}")
        uses = (sample.trace.focus for sample in samples if sample.trace)
        if count := sum(bool(use and use.stood_aside) for use in uses):
            aside.append(f"{count:,} of the {len(samples):,} responses of {run.name}")
    if unjudged:
        yield (
            f"{listed(unjudged)} are empty, stop early or can't be followed. They count as wrong "
            "chains in a comparison, and mostly as censored in a horizon."
        )
    if aside:
        yield f"Focus stood aside in {listed(aside)}."
