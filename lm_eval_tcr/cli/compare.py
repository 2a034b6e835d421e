"""`tcr compare`: two runs, paired by problem."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

Filter = Annotated[
    str | None, typer.Option("--filter", help="For a task that has several, as GSM8K does.")
]
AnyPrompt = Annotated[
    bool, typer.Option("--any-prompt", help="Pair problems even where their prompts differ.")
]
Reader = Annotated[
    str | None, typer.Option(metavar="any|template", help="To score by; each run's own by default.")
]
_RUN = "An --output_path written with --log_samples, or one results file."
_METRIC = (
    "Any that lm-eval averages over problems, such as chain_correct, but not perplexity or BLEU. "
    "By default exact_match, or else the task's first."
)


def command(
    run_a: Annotated[Path, typer.Argument(help=_RUN, readable=False)],
    run_b: Annotated[Path, typer.Argument(help="The run to hold against it.", readable=False)],
    metric: Annotated[str | None, typer.Option(help=_METRIC)] = None,
    filter_name: Filter = None,
    any_prompt: AnyPrompt = False,
    as_json: Annotated[bool, typer.Option("--json", help="An object by task name.")] = False,
    reader: Reader = None,
) -> None:
    """Say whether two runs differ, in each task and over all: the change, and its interval."""
    from lm_eval_tcr.reporting.comparison_view import comparison_section
    from lm_eval_tcr.reporting.terminal import printable
    from lm_eval_tcr.reporting.terminal_view import print_section
    from lm_eval_tcr.runs.comparison import compare
    from lm_eval_tcr.runs.reading import read_runs

    first, second = read_runs([run_a, run_b], filter_name, reader)
    result = compare(first, second, metric, any_prompt)
    for notice in (*first.notices, *second.notices, *(result.notices if as_json else ())):
        print(printable(notice), file=sys.stderr)
    if as_json:
        print(json.dumps(result.to_json(), indent=1))
    else:
        print_section(comparison_section([result]))
    sys.stdout.flush()
