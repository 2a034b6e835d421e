"""Big-GSM (the paper's G.8): word problems with no template, scored on the final answer.

The share of responses with a false equation is ours, and `reader=template` leaves it out.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets

from lm_eval_tcr.alignment.answers import normalise_answer, read_answer
from lm_eval_tcr.alignment.claims.reader import FALSE_EQUATION, read_claims
from lm_eval_tcr.alignment.scores import task_version
from lm_eval_tcr.errors import TcrError, first_line
from lm_eval_tcr.harness.base_task import Doc, ReasoningTask
from lm_eval_tcr.harness.metrics import EXACT_MATCH, Metric, out_of_tokens
from lm_eval_tcr.harness.task_settings import BIG_GSM_FILE, reader_of
from lm_eval_tcr.problems import Problem
from lm_eval_tcr.problems.loading import BIG_GSM
from lm_eval_tcr.storage.records import BadRow, read_records

HUB_NAME = "LightChen2333/BigGSM"
VERSION = 1
TOKEN_BUDGET = 2048
INSTRUCTION = 'Reason step by step, and end with "The answer is N."'

_NUMBER = re.compile(r"[-\u2212]?\$?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?")

_Source = Iterator[tuple[str, Mapping[str, Any]]]  # where each record is, and its fields


class _Row(Doc):
    index: str  # The data set's number for the problem.


class BigGsmTask(ReasoningTask):
    def __init__(self, name: str, options: dict[str, Any], metadata: dict[str, Any]) -> None:
        rows = load_rows(metadata)
        content = json.dumps([[row["question"], row["answer"]] for row in rows])
        reader = reader_of(metadata)
        self._checks_equations = reader == "any"
        version = task_version(VERSION, None, reader)
        faults = [Metric(FALSE_EQUATION, higher_is_better=False)] if self._checks_equations else []
        super().__init__(
            name,
            options,
            metadata | {"version": version, "data_sha256": _digest(content)},
            rows=rows,
            metrics=[EXACT_MATCH, *faults],
            token_budget=TOKEN_BUDGET,
            num_fewshot=None,  # lm-eval would ignore --num_fewshot after an explicit 0
        )

    def demonstrations(self, count: int) -> list[Problem]:
        refuse_demonstrations(count)
        return []

    def doc_to_text(self, doc: Doc, *_: Any) -> str:
        return f"{doc['question']}\n{INSTRUCTION}"

    def score(self, doc: Doc, response: str) -> dict[str, float]:
        answer = read_answer(response, "integer", question=doc["question"])
        scores = {EXACT_MATCH.name: float(answer == doc["answer"])}
        if self._checks_equations:
            reading = read_claims(None, doc["question"], {}, doc["answer"], response, answer)
            scores[FALSE_EQUATION] = float(reading.error is not None)
        return scores | out_of_tokens(response, answered=answer is not None)


def refuse_demonstrations(count: int) -> None:
    if count:
        raise TcrError(f"{BIG_GSM} has no demonstrations. Run it without --num_fewshot.")


def load_rows(metadata: dict[str, Any]) -> list[_Row]:
    """The problems, from the file that the metadata names or else from the hub."""
    if BIG_GSM_FILE not in metadata:
        origin, source = HUB_NAME, _from_hub()
    elif isinstance(origin := metadata[BIG_GSM_FILE], str | Path) and str(origin).strip():
        source = _from_file(Path(origin).expanduser())
    else:
        raise TcrError(f"{BIG_GSM_FILE} is {origin!r}; it must be the path of a file.")
    rows = [_row(position, place, fields) for position, (place, fields) in enumerate(source)]
    if not rows:
        raise TcrError(f"{origin} holds no problems.")
    return rows


def _from_hub() -> _Source:
    try:
        records = datasets.load_dataset(HUB_NAME, split="test")
    except Exception as error:  # the hub's clients share no base class of error
        reason = first_line(error)
        raise TcrError(
            f"Cannot load {HUB_NAME} ({type(error).__name__}: {reason:.200}).\n"
            f"To read a local copy, pass --metadata {BIG_GSM_FILE}=PATH."
        ) from error
    for number, fields in enumerate(records, 1):
        yield f"{HUB_NAME}, row {number}", fields


def _from_file(path: Path) -> _Source:
    for record in read_records(path, ("question", "answer")):
        # A score on part of the set would mislead, so one bad row stops the run.
        if isinstance(record, BadRow):
            raise TcrError(str(record))
        yield str(record.place), record.fields


def _row(position: int, place: str, fields: Mapping[str, Any]) -> _Row:
    question, worked = (_text(place, fields, name) for name in ("question", "answer"))
    _, mark, ending = worked.rpartition("####")
    number = ending.strip().removesuffix(".")
    answer = normalise_answer(number, "integer") if mark and _NUMBER.fullmatch(number) else None
    if answer is None:
        raise TcrError(f"{place}: the answer must end in '#### N', but ends in {worked[-30:]!r}.")
    return {
        # Runs are paired by id, so it must differ between files that hold other problems.
        "id": f"{BIG_GSM}/{position}/{_digest(question)[:8]}",
        "task": BIG_GSM,
        "index": str(fields.get("index", position)).strip(),
        "question": question,
        "answer": answer,
    }


def _text(place: str, fields: Mapping[str, Any], name: str) -> str:
    text = fields.get(name)
    if not isinstance(text, str) or not text.strip():
        raise TcrError(f"{place}: the {name} is missing or is not text; fill it in.")
    if re.search("[\ud800-\udfff]", text):
        raise TcrError(f"{place}: the {name} holds half of a surrogate pair; remove it.")
    return re.sub(r"\r\n?", "\n", text).strip()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8")).hexdigest()
