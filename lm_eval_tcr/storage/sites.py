"""Sites: the places in a response at which one token keeps it right or makes it wrong."""

from dataclasses import dataclass, replace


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
        """A slip of sampling past a right likeliest token is not trained on: any vote mends it."""
        return self.wrong and self.likeliest not in self.right


@dataclass(frozen=True)
class Trajectory:
    """A prompt, a response that is right up to its last site, and the sites in order.

    `source` is `gold` for the solver's text, on which the model was teacher-forced, and `sampled`
    for a response that the model wrote. `pieces` holds the text of each of `tokens`.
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
    def task(self) -> str:
        return f"{self.family}_{self.hops}"

    @property
    def first_error(self) -> Site | None:
        return next((site for site in self.sites if site.wrong), None)

    @property
    def positions(self) -> list[int]:
        """Where in `context` each site's token is predicted."""
        return [len(self.prompt) + site.index - 1 for site in self.sites]

    @property
    def context(self) -> list[int]:
        """The tokens before the last site."""
        return self.prompt + self.tokens[: self.sites[-1].index]

    def with_sites(self, sites: list[Site]) -> "Trajectory":
        return replace(self, sites=sites)


@dataclass(frozen=True)
class Outcome:
    """What a head scan stores of one knockout, or of the intact model, at each of its sites."""

    written: list[float]  # the probability of the written token
    right: list[float]  # that of the right tokens
    vote: list[int]  # the likeliest token
