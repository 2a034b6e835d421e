"""The plan that a reproduction prints before it works."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lm_eval_tcr.pipelines.costs import duration
from lm_eval_tcr.pipelines.fit.settings import FitSettings
from lm_eval_tcr.pipelines.reproduce import hop_choice
from lm_eval_tcr.pipelines.reproduce.grid import Grid
from lm_eval_tcr.pipelines.reproduce.methods import Methods
from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings
from lm_eval_tcr.pipelines.reproduce.sharing import Piece

# A search that has to go both ways makes about this many trials.
TRIALS_A_SEARCH = 3
# Seconds of one process, and the line that says what they are for.
Step = tuple[float, str]


def opening(methods: Methods, grid: Grid) -> list[str]:
    settings, bundle = methods.settings, methods.bundle
    protocol = (
        f"the paper's for {settings.paper.model}" if settings.paper else "none of the paper's"
    )
    if departures := settings.departures():
        protocol += f", except for {', '.join(departures)}"
    decoding = ", ".join(f"{name}={value}" for name, value in settings.generation.items())
    lines = [
        f"protocol: {protocol}",
        f"decoding: {'guided, ' * settings.guided}{decoding}",
        f"problems: the {settings.split} split, data seed {settings.data_seed}",
        f"methods: {', '.join(methods.names)}",
        *(f"left out: {name}, which {why}" for name, why in methods.left_out.items()),
    ]
    if bundle:
        selector = bundle.selector or "none, so heads are drawn at random"
        lines.append(f"bundle: {bundle.name}; selector: {selector}")
    extra = [task for task in grid.error_tasks if task not in grid.tasks]
    parts = {"tasks": grid.tasks + grid.other_tasks, "for Table 4": extra}
    parts["for Figure 8"] = grid.sweep_tasks
    return lines + [f"{title}: {', '.join(tasks)}" for title, tasks in parts.items() if tasks]


def search_step(settings: ReproduceSettings, families: list[str], seconds: float) -> Step:
    """`seconds` is for one response in each family."""
    return TRIALS_A_SEARCH * settings.trial_problems * seconds, (
        f"search {', '.join(families)} for hop counts with {hop_choice.LOWEST_PERCENT}% to "
        f"{hop_choice.HIGHEST_PERCENT}% of chains right, on {settings.trial_problems} validation "
        "problems a trial. Their hop counts above are only where the search starts"
    )


def fit_step(
    settings: ReproduceSettings, tasks: list[str], seconds: Callable[[str], float], processes: int
) -> Step:
    """`seconds` gives the time of one plain response to a task."""
    fit = FitSettings.of(settings.of_the_fit(tasks))
    size = f"{fit.problems:,} {fit.source} problems" if fit.problems else "as many problems as fit"
    fitted = [name for name in fit.hops if name not in fit.held_out]
    line = f"fit a bundle: {size} in each of {', '.join(fitted)}; the {fit.scan} scan; "
    line += f"selector {fit.selector}"
    if fit.budget:
        return 60 * fit.budget * processes, line
    line += ". The time is for one pass over those problems, so the fit takes longer, as its own "
    line += "plan will say. --budget MINUTES makes a smaller one"
    if settings.paper:
        line += f", and --bundle {settings.protocol} takes the paper's heads with no selector"
    each = (seconds(f"{name}_{hops}") for name in fitted for hops in fit.hops[name][:1])
    return (fit.problems or 0) * sum(each), line


def cell_steps(pieces: list[Piece]) -> list[Step]:
    by_method: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_method[piece.cell.method].append(piece)
    return [
        (
            sum(len(piece.problems) * piece.seconds for piece in own),
            f"{method}: {sum(len(piece.problems) for piece in own):,} responses in "
            f"{len(own)} cell{'s' * (len(own) > 1)}",
        )
        for method, own in by_method.items()
    ]


def describe(model: Any, lines: list[str], steps: list[Step], processes: int) -> str:
    lines = lines + [f"{duration(seconds / processes)}: {line}" for seconds, line in steps]
    total = duration(sum(seconds for seconds, _ in steps) / processes)
    team = f"{processes} process{'es' * (processes > 1)}"
    ending = f"Roughly {total} in all, on {team}." if steps else "Every cell is finished."
    return "\n".join([f"Plan for {model}:", *(f"  {line}" for line in lines), ending])
