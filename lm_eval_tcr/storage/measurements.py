"""What both a fit and an inspection measure and store. Heads are written as `layer:head`."""

from pydantic import ConfigDict, Field

from lm_eval_tcr.storage.formats import Stored


class Measured(Stored):
    """A mean or a share, with its 95% interval if there were enough problems for one."""

    value: float
    ci: list[float] | None


class Trial(Stored):
    """A few gold solutions at one hop count: how many have every slot right, and what one costs."""

    model_config = ConfigDict(populate_by_name=True)

    hops: int
    problems: int
    right: int
    # The mean number of wrong tokens in a solution.
    errors: float
    # Tokens at the start of every prompt, which are read once; and the mean of all other tokens.
    shared_tokens: int
    distinct_tokens: float = Field(alias="own_tokens")
    tokens_read: float
    seconds: float


class HeadEffect(Stored):
    """The mean fall in a token's probability when the head is knocked out (Eq. 3).

    The token is the wrong one at error sites, the written one at correct sites, and the right one
    at error sites. A fall is None where there is no such site.
    """

    on_wrong: float | None
    on_correct: float | None
    on_right: float | None
    # The numbers of the error sites that it repairs, and how many correct sites it breaks.
    repairs: list[int]
    breaks: int


class HeadRoles(Stored):
    """What a scan says of one type of error. But for `basic`, the strongest head comes first."""

    error_sites: int
    correct_sites: int
    basic: list[str]
    erroneous: list[str]
    correct: list[str]
    repairing: list[str]
    effects: dict[str, HeadEffect]
