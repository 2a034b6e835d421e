"""`tcr reproduce`: the paper's tables for one model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer import Option

from lm_eval_tcr.cli import model_options as options
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.distributed import process_rank
from lm_eval_tcr.storage.paths import check_writable

if TYPE_CHECKING:
    from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings

_WHAT, _HOW, _TRAINING, _PARTS = "What to run", "How to decode", "Training", "Doing a part"


def _in(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False)


_SEEDS = "For sampling and random heads, with the same problems; 0,1,2 under a protocol, else 0."
_SWEEP = "Figure 8's other hop counts; on. Without a protocol, 0.5, 1.5 and 2 times the hops."
_BIG_GSM = "Add Big-GSM, for base, tcr and ours; all of it unless you give --problems."
_TAU = "For the paper's rule, its ablations and exp1; 0.3 under a protocol, else the selector's."
_BUDGET = "Minutes to size the fit to. It fits even where a bundle ships."
_BASELINE_ARGS = (
    "Options of tcr baseline: epochs=1,... problems, epochs, batch_size and seed go to all three "
    "baselines, and the rest to LoFiT. Join tasks with spaces."
)
_REPORT = "Only write the report of the finished cells. It reads no other option, nor the model."


def command(
    model: options.Model,
    out: Annotated[Path, Option(help="A new folder, or one to resume or add to.")],
    protocol: Annotated[
        str | None, _in(_WHAT, "The paper's for a model, as qwen2.5-7b; or none. By MODEL's name.")
    ] = None,
    tasks: Annotated[list[str] | None, _in(_WHAT, "Tasks or families, with commas.")] = None,
    methods: Annotated[list[str] | None, _in(_WHAT, "Such as base,dola,tcr,ours.")] = None,
    problems: Annotated[int | None, _in(_WHAT, "In each task; 100.")] = None,
    seeds: Annotated[list[str] | None, _in(_WHAT, _SEEDS)] = None,
    data_seed: Annotated[int, _in(_WHAT, "Which draw of problems; 0.")] = 0,
    split: Annotated[str, _in(_WHAT, "test, or validation for trials.")] = "test",
    sweep: Annotated[bool, _in(_WHAT, _SWEEP)] = True,
    trial_problems: Annotated[int, _in(_WHAT, "In each trial of the hop search; 40.")] = 40,
    baselines: Annotated[bool, _in(_WHAT, "Add LoFiT and Exp1 to 3.", "--baselines")] = False,
    big_gsm: Annotated[bool, _in(_WHAT, _BIG_GSM, "--big-gsm")] = False,
    big_gsm_file: Annotated[Path | None, _in(_WHAT, "Add a local copy of Big-GSM.")] = None,
    guided: Annotated[bool, _in(_HOW, "Write the template's fixed text for the model.")] = False,
    sampled: Annotated[
        bool | None, _in(_HOW, "The paper's protocols sample.", "--sampled/--greedy")
    ] = None,
    tau: Annotated[float | None, _in(_HOW, _TAU)] = None,
    batch_size: Annotated[
        str, _in(_HOW, "A number; auto.", "--batch-size", "--batch_size")
    ] = "auto",
    bundle: Annotated[str | None, _in(_TRAINING, "A bundle to use, in place of a fit.")] = None,
    budget: Annotated[float | None, _in(_TRAINING, _BUDGET)] = None,
    fit_args: Annotated[str, _in(_TRAINING, "Options of tcr fit: selector=probe,...")] = "",
    baseline_args: Annotated[str, _in(_TRAINING, _BASELINE_ARGS)] = "",
    plan: Annotated[bool, _in(_PARTS, "Only print the plan.", "--plan")] = False,
    prepare: Annotated[
        bool, _in(_PARTS, "Only search and train, and list the cells.", "--prepare")
    ] = False,
    cell: Annotated[str | None, _in(_PARTS, "Run one: its number, or METHOD/TASK/SEED.")] = None,
    report: Annotated[bool, _in(_PARTS, _REPORT, "--report")] = False,
    model_args: options.ModelArgs = "",
    gen_kwargs: options.GenKwargs = "",
    chat: options.Chat = None,
    system: Annotated[str | None, Option(help="A system prompt, if not the protocol's.")] = None,
    demonstrations: options.Demonstrations = 2,
    multiturn: options.Multiturn = None,
) -> None:
    """Run the paper's experiments on a model, and write its tables with intervals.

    The exit status is 1 if no family has a usable hop count, or no head repairs an error.
    """
    given, out = dict(locals()), out.expanduser()
    for name in ("out", "plan", "prepare", "cell", "report"):
        del given[name]
    if sum(map(bool, (plan, prepare, cell, report))) > 1 or cell == "":
        raise TcrError("Give only one of --plan, --prepare, --report and --cell with its cell.")
    if not report:
        _run(_settings(given), out, plan, prepare, cell)
    if process_rank() == 0 and not (plan or prepare or cell):
        _report(out)


def _settings(given: dict[str, Any]) -> "ReproduceSettings":
    from lm_eval_tcr.pipelines.reproduce.settings import ReproduceSettings

    given["gen_kwargs"] = options.checked_generation(given["gen_kwargs"])
    for name in ("model_args", "fit_args", "baseline_args"):
        given[name] = options.parse_arguments(f"--{name.replace('_', '-')}", given[name])
    return ReproduceSettings.of(given)


def _run(
    settings: "ReproduceSettings", out: Path, plan: bool, prepare: bool, cell: str | None
) -> None:
    from lm_eval_tcr.pipelines.fit.pipeline import NothingToFitError
    from lm_eval_tcr.pipelines.reproduce.hop_counts import NoTasksError
    from lm_eval_tcr.pipelines.reproduce.pipeline import Reproduction, cell_named

    if not plan:
        check_writable(out, "--out", folder=True)
    reproduction = Reproduction(settings, out)
    was_prepared = reproduction.is_prepared
    if cell and not was_prepared:
        raise TcrError(
            "The cells share a hop search or training that is not done. Run the command once with "
            "--prepare in place of --cell."
        )
    try:
        if not cell:
            _print_once(reproduction.plan(), sys.stdout if plan else sys.stderr)
        if plan:
            return
        cells = reproduction.prepare()
    except (NoTasksError, NothingToFitError) as finding:
        _print_once(f"No cell was run. {finding}", sys.stdout)
        raise typer.Exit(1 if process_rank() == 0 else 0) from None
    if not was_prepared:  # The tasks and the methods are known only now.
        _print_once(reproduction.plan(), sys.stderr)
    if prepare:
        _print_once("\n".join(map(str, cells)), sys.stdout)
    else:
        reproduction.run([cell_named(cell, cells)] if cell else cells)


def _report(out: Path) -> None:
    from lm_eval_tcr.reporting.reproduction_view import write_report
    from lm_eval_tcr.reporting.terminal_view import print_section
    from lm_eval_tcr.runs.reproduction import compute_report

    for section in write_report(compute_report(out), out):
        print_section(section)
        print()
    print(f"Open {(out / 'report.html').resolve().as_uri()}", file=sys.stderr)


def _print_once(text: str, stream: TextIO) -> None:
    if process_rank() == 0:
        print(text, file=stream, flush=True)
