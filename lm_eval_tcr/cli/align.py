"""`tcr align`: the first error of each response in a file."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from lm_eval_tcr.errors import TcrError

_PATH_HELP = (
    "An lm-eval sample log or --output_path folder; an Inspect log; OpenAI batch output; or JSONL, "
    "a JSON array or CSV with task, question, response and optionally target and prompt. "
    "- reads standard input."
)
TASK = typer.Option(metavar="NAME", help="The family or task of every row.")
FIELD = typer.Option(metavar="OURS=THEIRS", help="Another name for a field. It may be repeated.")
_READER = typer.Option(metavar="any|template", help="With template, other wordings are not read.")
REQUESTS = typer.Option(metavar="FILE", help="The input file of an OpenAI batch.", readable=False)


def command(
    path: Annotated[Path, typer.Argument(help=_PATH_HELP, readable=False)],
    as_json: Annotated[bool, typer.Option("--json", help="One JSON line a response.")] = False,
    summary: Annotated[bool, typer.Option("--summary", help="Only the counts.")] = False,
    task: Annotated[str | None, TASK] = None,
    field: Annotated[list[str] | None, FIELD] = None,
    requests: Annotated[Path | None, REQUESTS] = None,
    reader: Annotated[str, _READER] = "any",
) -> None:
    """Find the first error in each response, and count the errors by type."""
    from lm_eval_tcr.reporting.error_view import marked_error, task_summary, type_table
    from lm_eval_tcr.reporting.terminal import console, printable
    from lm_eval_tcr.runs.columns import Columns
    from lm_eval_tcr.runs.judging import Tally
    from lm_eval_tcr.runs.reading import read_verdicts
    from lm_eval_tcr.storage.records import BadRow

    if as_json and summary:
        raise TcrError("--json prints rows and --summary prints counts; choose one")
    columns = Columns.from_options(task, field or ())
    out = console()
    tallies: dict[str, Tally] = {}
    bad_rows = 0
    notices: list[str] = []
    verdicts = read_verdicts(
        path, notices.append, columns=columns, requests=requests, reader=reader
    )
    for verdict in verdicts:
        if isinstance(verdict, BadRow):
            bad_rows += 1
            print(printable(str(verdict)), file=sys.stderr)
            continue
        tallies.setdefault(verdict.task, Tally(verdict.response.task.family)).add(verdict)
        if as_json:
            print(json.dumps(verdict.to_json()))
        elif verdict.error is not None and not summary:
            out.print(marked_error(verdict, verdict.error, out.width), soft_wrap=True)
    for name, tally in tallies.items():
        if not as_json:
            out.print(task_summary(name, tally), soft_wrap=True)
            if table := type_table(tally):
                out.print(table)
            out.print()
        elif tally.family and tally.answer_only:
            count = tally.answer_only
            notices.append(f"{name}: {count} scored on the answer alone (question not readable)")
    # A closed pipe must show here, where typer ends quietly, and not at interpreter exit.
    sys.stdout.flush()
    for notice in notices:
        print(printable(notice), file=sys.stderr)
    scored = sum(tally.responses for tally in tallies.values())
    if bad_rows:
        raise TcrError(f"{scored} scored, {bad_rows} left out; each is named above")
    if not scored:
        raise TcrError(f"{path} has no rows")
