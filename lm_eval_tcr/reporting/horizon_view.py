"""Horizons as a short table, and as the figures and data that `tcr horizon --out` writes."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lm_eval_tcr import stats
from lm_eval_tcr.reporting.sections import (
    Block,
    Cell,
    Chart,
    Rows,
    Section,
    Table,
    folded_if_many,
    type_title,
)
from lm_eval_tcr.runs.horizons import Horizon, ratios, to_json
from lm_eval_tcr.runs.lengths import CENSORED
from lm_eval_tcr.runs.run import ANSWER, CHAIN
from lm_eval_tcr.stats import Estimate
from lm_eval_tcr.storage.text_files import write_whole
from lm_eval_tcr.survival import Bounded, is_measured

TITLE = "Horizons"
_FEW_ROWS = 6


def horizon_section(horizons: Sequence[Horizon], on_page: bool = False) -> Section:
    notes = _notes(horizons)
    blocks = [replace(_summary(horizons), notes=notes)]
    if rows := [
        [pair.first.family, pair.second.run, pair.first.run, _factor(pair.h50), _factor(pair.h80)]
        for pair in ratios(horizons)
    ]:
        caption = "One run's horizons over another's. One outside the measured range gives a bound."
        header = ["family", "run", "over", "H50", "H80"]
        blocks.append(Table("horizon-ratios", caption, header, [[*row] for row in rows]))
    if not on_page:
        return Section(TITLE, [*blocks, *notes])
    tables = [replace(table, folded=len(horizons) > _FEW_ROWS) for table in blocks]
    return Section(TITLE, [_charts(horizons)[0], *tables, *folded_if_many(notes, "the horizons")])


def _notes(horizons: Sequence[Horizon]) -> list[str]:
    subjects = defaultdict(list)
    for horizon in horizons:
        for note in horizon.notes():
            subjects[note].append(f"{horizon.family} in {horizon.run}")
    return [f"{', '.join(names)}: {note}" for note, names in subjects.items()]


def write_horizons(horizons: Sequence[Horizon], folder: Path) -> None:
    from lm_eval_tcr.reporting.exports import export

    blocks = [*horizon_section(horizons).blocks, _numbers(horizons), _points(horizons)]
    blocks += [_by_hop(horizons), *_charts(horizons)]
    export([Section(TITLE, blocks)], folder)
    write_whole(folder / "horizons.json", json.dumps(to_json(horizons), indent=1).encode())


def _summary(horizons: Sequence[Horizon]) -> Table:
    def leading_error(horizon: Horizon) -> str | None:
        shares = horizon.error_shares.items()
        return next((f"{type_title(name)}, {share:.0%}" for name, share in shares), None)

    rows: Rows = [
        [
            *(h.family, h.run, _hop_range(h), h.problems, h.censored),
            *(h.text(h.h50), h.text(h.h80), leading_error(h), _factor(h.length_effect)),
        ]
        for h in horizons
    ]
    header = ["family", "run", "hops", "problems", "censored", "H50", "H80"]
    header += ["leading error", "length effect"]
    caption = "The hops at which 50% and 80% of chains are wholly right, with 95% intervals."
    if others := sorted({f"{h.family} by {h.metric}" for h in horizons if h.metric != CHAIN}):
        caption = (
            f"The hops at which 50% and 80% are right ({', '.join(others)}), with 95% intervals."
        )
    if any(horizon.metric == CHAIN for horizon in horizons):
        caption += "\nThe length effect multiplies a hop's error rate in a problem twice as long."
    return Table("horizon-summary", caption, header, rows)


def _hop_range(horizon: Horizon) -> str:
    first, last = horizon.lengths[0].hops, horizon.lengths[-1].hops
    return f"{first} to {last}" if first < last else str(first)


def _factor(factor: Bounded) -> str | None:
    value, low, high = (f"{number:.2f}" if is_measured(number) else None for number in factor)
    if low and high:
        ends = f"{low} to {high}"
    else:
        ends = f"over {low}" if low else f"under {high}" if high else "unbounded"
    return f"{value} ({ends})" if value else ends if low or high else None


def _numbers(horizons: Sequence[Horizon]) -> Table:
    def cells(*numbers: float) -> list[Cell]:
        return [number if is_measured(number) else None for number in numbers]

    rows: Rows = [
        [
            *(h.family, h.run, h.metric, h.problems, h.censored),
            *cells(*h.h50, *h.h80, *(extreme.value for extreme in h.h50_extremes)),
        ]
        for h in horizons
    ]
    header = ["family", "run", "metric", "problems", "censored"]
    header += [name + end for name in ("H50", "H80") for end in ("", " low", " high")]
    header += ["H50 if censored wrong", "H50 if censored right"]
    caption = "Horizons in hops. A value outside the measured range is left empty."
    return Table("horizons", caption, header, rows)


def _points(horizons: Sequence[Horizon]) -> Table:
    rows: Rows = [
        [
            *(horizon.family, horizon.run, length.hops, length.problems, length.right),
            *(length.chains, length.answers),
            None if length.chance is None else Estimate(length.chance),
            *(length.responses[cause] for cause in CENSORED),
        ]
        for horizon in horizons
        for length in horizon.lengths
    ]
    header = ["family", "run", "hops", "problems", "right", CHAIN, ANSWER, "chance", *CENSORED]
    caption = 'Shares in %, with 95% intervals. Only "right" allows for censoring.'
    return Table("horizon-points", caption, header, rows)


def _by_hop(horizons: Sequence[Horizon]) -> Table:
    types = sorted({name for horizon in horizons for name in horizon.error_shares})
    rows: Rows = [
        [
            *(horizon.family, horizon.run, length.hops, row["hop"], row["at_risk"]),
            Estimate(row["still_right"]),
            Estimate(row["error_rate"], stats.wilson(row["error_rate"], row["at_risk"])),
            *(Estimate(row["by_type"].get(name, 0)) for name in types),
        ]
        for horizon in horizons
        for length in horizon.lengths
        for row in length.by_hop()
    ]
    header = ["family", "run", "hops", "hop", "at risk", "still right", "error rate", *types]
    caption = "Shares in % at each hop. The opening is hop 0, and the conclusion follows the last."
    return Table("horizon-by-hop", caption, header, rows)


def _charts(horizons: Sequence[Horizon]) -> list[Block]:
    from lm_eval_tcr.reporting.figures import of_horizons

    charts: list[Block] = [
        Chart(
            "horizons",
            "The share right at each length, and H50 below, with 95% intervals. A dotted line "
            "there is how far the censored responses could move H50. Over ten lengths are "
            "shown as dots, sized by their problems, with the fitted curve.",
            partial(of_horizons.horizons, horizons),
        )
    ]
    if any(horizon.metric == CHAIN for horizon in horizons):
        draw = partial(of_horizons.horizons, horizons, answers=True)
        charts.append(Chart("horizon-answers", "Right final answers, and chance.", draw))
    if placed := [h for h in horizons if any(length.has_places for length in h.lengths)]:
        draw = partial(of_horizons.survival, placed)
        charts.append(Chart("horizon-by-hop", "The chains still right after each hop.", draw))
    return charts
