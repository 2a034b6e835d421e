"""How a property fails."""


def require(holds: object, fault: str) -> None:
    if not holds:  # not `assert`, which python -O would remove
        raise AssertionError(fault)


def line_at(response: str, at: int) -> str:
    return repr(response[response.rfind("\n", 0, at) + 1 :].partition("\n")[0])
