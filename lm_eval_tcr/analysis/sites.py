"""Sites: the places in a response at which one token keeps it right or makes it wrong."""

from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Site:
    index: int  # of the token in the response
    type: int | None  # the error that was, or could have been, made; None in fixed text
    right: list[int]  # every token that spells the right text on from here
    written: int
    likeliest: int
    entropy: float

    @property
    def wrong(self) -> bool:
        return self.written not in self.right

    @property
    def needs_repair(self) -> bool:
        """Not so where sampling slipped past a right likeliest token, which any vote restores."""
        return self.wrong and self.likeliest not in self.right


@dataclass(frozen=True)
class Passage:
    """A prompt, a text after it that is right up to the last site, and its sites in order.

    `source` is `gold` for the solver's text, on which the model predicted each token in turn, and
    `sampled` for the model's own.
    """

    family: str
    hops: int
    source: str
    question: str
    prompt: list[int]
    tokens: list[int]
    pieces: list[str]
    sites: list[Site]

    @property
    def first_error(self) -> Site | None:
        return next((site for site in self.sites if site.wrong), None)

    @property
    def positions(self) -> list[int]:
        """Where in `context` each site's token is predicted."""
        return [len(self.prompt) + site.index - 1 for site in self.sites]

    @property
    def context(self) -> list[int]:
        return self.prompt + self.tokens[: self.sites[-1].index]

    def with_sites(self, sites: list[Site]) -> "Passage":
        return replace(self, sites=sites)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Passage":
        return cls(**data).with_sites([Site(**site) for site in data["sites"]])
