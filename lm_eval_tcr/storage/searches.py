"""The work folder of `tcr horizon --model`: the rounds that it planned, and their responses."""

from collections.abc import Iterator
from pathlib import Path

from lm_eval_tcr.storage.formats import Stored
from lm_eval_tcr.storage.work_folders import WorkFolder

COMMAND = "horizon"


class Round(Stored):
    """It is stored before it is asked. `tokens` is the most that it can spend."""

    version: str  # of the family
    hops: int
    first: int  # the index of its first problem
    count: int
    tokens: int


class SearchResponse(Stored):
    task: str
    id: str
    question: str
    response: str
    reached_limit: bool | None


def rounds_unit(family: str) -> str:
    return f"rounds/{family}"


def response_unit(task: str, index: int) -> str:
    return f"responses/{task}/{index:06}"


def stored_responses(work: WorkFolder) -> Iterator[tuple[Path, SearchResponse]]:
    work.record()  # It refuses a format that this release doesn't know.
    for path in sorted(work.path.glob("responses/*/[0-9][0-9][0-9][0-9][0-9][0-9].json")):
        yield path, work.read(response_unit(path.parent.name, int(path.stem)), SearchResponse)
