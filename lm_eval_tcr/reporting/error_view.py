"""Draws first errors in their context, and the table of error types."""

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from lm_eval_tcr.alignment import FirstError
from lm_eval_tcr.reporting.terminal import printable
from lm_eval_tcr.runs.judging import KEY_TYPE_PERCENT, Tally, Verdict

_INDENT = "    "
_LONGEST_VALUE = 60
_STATUSES = ("correct", "error", "off_template", "incomplete")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _start_of(text: str, width: int) -> str:
    text = _one_line(text[: width + 1])
    return text if len(text) <= width else text[: width - 3] + "..."


def _end_of(text: str, width: int) -> str:
    text = _one_line(text[-width - 1 :])
    return text if len(text) <= width else "..." + text[3 - width :]


def error_title(error: FirstError, reader: str | None) -> str:
    kind = error.name if error.type is None else f"type {error.type}, {error.name}"
    return f"{kind} (by its claims)" if reader == "claims" else kind


def marked_error(verdict: Verdict, error: FirstError, width: int) -> Text:
    response = verdict.response
    repeat = f", repeat {response.repeat}" if response.repeat else ""
    text = Text().append(f"{_one_line(str(response.place))}{repeat}\n", "dim")
    hop = "" if error.hop is None else f", hop {error.hop}"
    text.append(f"{verdict.task}{hop}: {error_title(error, verdict.reader)}\n", "bold")
    return text.append(error_in_context(response.text, error, width))


def error_in_context(response: str, error: FirstError, width: int) -> Text:
    """The error's line and the one above it. Carets mark the span where there is no colour."""
    room = max(width - len(_INDENT), 40)
    above, _, before = response[: error.start].rpartition("\n")
    above = above.rstrip().rpartition("\n")[2]
    wrong = _start_of(response[error.start : error.end], room // 2)
    before = _end_of(before, room - len(wrong) - 10)
    after = response[error.end :].partition("\n")[0].rstrip()
    after = _start_of(after, room - len(wrong) - len(before))

    text = Text()
    if above:
        text.append(f"{_INDENT}{_start_of(above, room)}\n", "dim")
    text.append(_INDENT + before).append(wrong, "bold red").append(f"{after}\n")
    text.append(_INDENT + " " * cell_len(before)).append("^" * (cell_len(wrong) or 1), "red")
    expected, found = _differing_parts(error.expected or "nothing", error.found)
    text.append(f"\n{_INDENT}expected ").append(expected, "bold green")
    text.append(", found ").append(found, "bold red")
    if error.element is not None:
        text.append(f" at element {_start_of(str(error.element), _LONGEST_VALUE)}")
    return text.append(f" (source: {error.source})\n" if error.source else "\n")


def _differing_parts(expected: str, found: str) -> tuple[str, str]:
    """Shortens two long values, keeping the place where they part."""
    pairs = enumerate(zip(expected, found, strict=False))
    shared = next((i for i, (a, b) in pairs if a != b), min(len(expected), len(found)))
    if shared > _LONGEST_VALUE - 10:
        expected, found = "..." + expected[shared - 10 :], "..." + found[shared - 10 :]
    return _start_of(expected, _LONGEST_VALUE), _start_of(found, _LONGEST_VALUE)


def _share(count: int, total: int) -> str:
    return f"{count / total:.1%}"


def task_summary(task: str, tally: Tally) -> Text:
    total, right = tally.responses, tally.right_answers
    text = Text().append(task, "bold")
    text.append(f": {right} of {total} answers right ({_share(right, total)})")
    if tally.statuses:
        text.append("\nchains: " + ", ".join(f"{tally.statuses[s]} {s}" for s in _STATUSES))
    if tally.readers["claims"]:
        template, claims = tally.readers["template"], tally.readers["claims"]
        text.append(f"\nread by the template: {template}; by their claims: {claims}")
    if tally.sources:
        counts = (f"{count} {source}" for source, count in tally.sources.most_common())
        text.append(f"\nsources of wrong values: {', '.join(counts)}")
    if tally.retractions:
        text.append(f"\nwith an error that was taken back: {tally.retractions}")
    if tally.out_of_tokens:
        text.append(f"\nout of tokens before an answer: {tally.out_of_tokens}")
    if tally.answer_only:
        text.append(f"\nanswer only, with no problem to check steps against: {tally.answer_only}")
    return text


def type_table(tally: Tally) -> Table | None:
    errors = tally.error_types.total()
    if tally.family is None or not errors:
        return None
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for heading in ("type", "name", "errors", "share", f"{KEY_TYPE_PERCENT}% or more"):
        is_number = heading in ("type", "errors", "share")
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    for kind in tally.family.error_types:
        count, is_key = tally.error_types[kind.number], tally.is_key(kind.number)
        table.add_row(
            *(str(kind.number), kind.name, str(count), _share(count, errors)),
            "key" if is_key else "",
            style="bold yellow" if is_key else None if count else "dim",
        )
    return table
