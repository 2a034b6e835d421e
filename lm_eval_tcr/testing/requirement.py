"""How a property fails."""

from collections.abc import Iterable
from typing import NamedTuple


class Finding(NamedTuple):
    """Of a check that goes by words and names. Unless it is plain, a right family may have it."""

    fault: str
    is_plain: bool


def refuse_plain(findings: Iterable[Finding]) -> None:
    for finding in findings:
        require(not finding.is_plain, finding.fault)


def require(holds: object, fault: str) -> None:
    if not holds:  # not `assert`, which python -O would remove
        raise AssertionError(fault)


def line_at(response: str, at: int) -> str:
    return repr(response[response.rfind("\n", 0, at) + 1 :].partition("\n")[0])
