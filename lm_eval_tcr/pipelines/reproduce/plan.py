"""The plan that a reproduction prints before it works."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lm_eval_tcr.pipelines.costs import duration
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.reproduce.grid import Grid
from lm_eval_tcr.pipelines.reproduce.hop_counts import WANTED_RANGE
from lm_eval_tcr.pipelines.reproduce.methods import Methods
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.work_queue import Piece

# A search that has to go both ways makes about this many trials.
_TRIALS_IN_A_SEARCH = 3


class Step(NamedTuple):
    """`seconds` is what one process alone would take."""

    seconds: float
    text: str


def describe(
    methods: Methods, grid: Grid, untrained: list[str], steps: list[Step], processes: int
) -> str:
    lines = list(_conditions(methods, grid))
    if untrained:
        lines.append(f"to train, in time that is not counted here: {', '.join(untrained)}")
    lines += [f"{duration(step.seconds / processes)}: {step.text}" for step in steps]
    total = duration(sum(step.seconds for step in steps) / processes)
    workers = "1 process" if processes == 1 else f"{processes} processes"
    ending = f"Roughly {total} in all, on {workers}." if steps else "Every cell is finished."
    title = f"Plan for {methods.settings.model}:"
    return "\n".join([title, *(f"  {line}" for line in lines), ending])


def search_step(settings: ReproduceSettings, families: list[str], seconds: float) -> Step:
    """`seconds` is for one response in each family."""
    count = settings.trial_problems
    text = (
        f"search {', '.join(families)} for hop counts with {WANTED_RANGE} of chains right, on "
        f"{count} validation problems a trial. Their hop counts above are only where the search "
        "starts"
    )
    return Step(_TRIALS_IN_A_SEARCH * count * seconds, text)


def fit_step(
    settings: ReproduceSettings, tasks: list[str], seconds: Callable[[str], float], processes: int
) -> Step:
    """`seconds` gives the time of one plain response to a task."""
    fit = FitSettings.of(settings.fit_options(tasks))
    size = f"{fit.problems:,} {fit.source} problems" if fit.problems else "as many problems as fit"
    fitted = [name for name in fit.hops if name not in fit.held_out]
    text = (
        f"fit a bundle: {size} in each of {', '.join(fitted)}; the {fit.scan} scan; "
        f"selector {fit.selector}"
    )
    if fit.budget:
        return Step(60 * fit.budget * processes, text)
    text += (
        ". The time is for one pass over those problems, so the fit takes longer, as its own plan "
        "will say. --budget MINUTES makes a smaller one"
    )
    if settings.paper:
        text += f", and --bundle {settings.protocol} takes the paper's heads with no selector"
    each = (seconds(f"{name}_{hops}") for name in fitted for hops in fit.hops[name][:1])
    return Step((fit.problems or 0) * sum(each), text)


def cell_steps(pieces: list[Piece]) -> Iterator[Step]:
    """One for each method, from a piece for each unfinished cell."""
    by_method: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_method[piece.cell.method].append(piece)
    for method, group in by_method.items():
        responses = sum(len(piece.problems) for piece in group)
        cells = "1 cell" if len(group) == 1 else f"{len(group)} cells"
        seconds = sum(piece.seconds for piece in group)
        yield Step(seconds, f"{method}: {responses:,} responses in {cells}")


def _conditions(methods: Methods, grid: Grid) -> Iterator[str]:
    settings = methods.settings
    protocol = "none of the paper's"
    if settings.paper:
        protocol = f"the paper's for {settings.paper.model}"
    if departures := settings.departures():
        protocol += f", except for {', '.join(departures)}"
    yield f"protocol: {protocol}"
    decoding = ", ".join(f"{name}={value}" for name, value in settings.gen_kwargs.items())
    yield f"decoding: guided, {decoding}" if settings.guided else f"decoding: {decoding}"
    yield f"problems: the {settings.split} split, data seed {settings.data_seed}"
    yield f"methods: {', '.join(methods.names)}"
    for method, reason in methods.left_out.items():
        yield f"left out: {method}, which {reason}"
    if bundle := methods.bundle:
        selector = bundle.selector or "none, so heads are drawn at random"
        yield f"bundle: {bundle.name}; selector: {selector}"
    for title, tasks in (
        ("tasks", grid.tasks + grid.other_tasks),
        ("for Table 4", [task for task in grid.error_tasks if task not in grid.tasks]),
        ("for Figure 8", grid.sweep_tasks),
    ):
        if tasks:
            yield f"{title}: {', '.join(tasks)}"
