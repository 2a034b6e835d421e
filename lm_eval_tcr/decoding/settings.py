"""The arguments that `tcr-hf` and `CorrectedModel` share, checked before a model is loaded."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from lm_eval_tcr.decoding.generation import as_whole
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.gates import SCOPES, parse_heads

TRAINED_SELECTORS = ("probe", "lora")
WITH_SCALES = ("rescale", "by-family")
CHOICES = {
    "mode": ("base", "tcr", "tcr-gold", "sham", "rr", "dola"),
    "selector": ("ranked", "random", *TRAINED_SELECTORS),
    "entropy": ("raw", "processed"),
    "combine": ("majority", *WITH_SCALES),
    "scope": SCOPES,
}
DEFAULT_TAU, DEFAULT_VOTES, DEFAULT_SCOPE = 0.3, 3, "context"
# These say how knockouts vote, and `combine=rescale` has no use for them.
_OF_THE_VOTE = ("heads", "selector", "votes", "scope", "corrector")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Settings:
    """None stands for "the bundle's, else the default"."""

    mode: str = "tcr"
    bundle: Any = None
    transfer: bool = False
    heads: Any = None
    selector: str | None = None
    skip_basic: bool = True
    tau: float | None = None
    entropy: str = "raw"
    votes: int | None = None
    combine: str | None = None
    detector: Any = None
    corrector: Any = None
    seed: int | None = None
    scope: str | None = None
    guided: bool = False
    dola_layers: Any = None
    drafts: bool = True
    fast_linear: bool = True
    branch_memory: Any = None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Settings":
        for name in arguments:
            if name not in cls.names():
                raise unknown_argument(name, cls.names())
        return cls(**arguments)

    def __post_init__(self) -> None:
        for name in ("votes", "seed"):
            object.__setattr__(self, name, as_whole(getattr(self, name)))
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in choices and value != getattr(Settings, name):
                raise TcrError(f"{name}={value!r} is unknown. Choose from: {', '.join(choices)}.")
        for name in ("transfer", "skip_basic", "guided", "drafts", "fast_linear"):
            if getattr(self, name) not in (True, False):
                raise TcrError(f"{name}={getattr(self, name)!r} is neither true nor false.")
        if self.tau is not None and not (_is(self.tau, int | float) and not math.isnan(self.tau)):
            raise TcrError(f"tau={self.tau!r} must be a number, in nats.")
        if self.tau is not None and self.tau < 0:
            raise TcrError(f"tau={self.tau!r} must be 0 or more: an entropy is never negative.")
        if self.votes is not None and (not _is(self.votes, int) or self.votes < 1):
            raise TcrError(f"votes={self.votes!r} must be a whole number from 1 up.")
        if self.seed is not None and not _is(self.seed, int):
            raise TcrError(f"seed={self.seed!r} must be a whole number.")
        if self.mode in ("base", "dola") and (self.detector, self.corrector) != (None, None):
            raise TcrError(f"mode={self.mode} has no detector or corrector. Use mode=tcr.")
        if self.combine == "rescale" and (given := self.vote_settings):
            raise TcrError(
                f"combine=rescale takes no `{given[0]}`: it asks one model, with every head "
                f"scaled. Leave out `{given[0]}`, or use combine=majority."
            )
        if self.combine in WITH_SCALES and self.corrector is not None:
            raise TcrError(
                f"combine={self.combine} and `corrector` both choose the token. Keep one."
            )
        if self.heads is not None:
            object.__setattr__(self, "heads", parse_heads(self.heads))
        if self.branch_memory is not None:
            object.__setattr__(self, "branch_memory", _parse_bytes(self.branch_memory))

    @property
    def vote_settings(self) -> list[str]:
        return [name for name in _OF_THE_VOTE if getattr(self, name) is not None]

    @property
    def needs_heads(self) -> bool:
        return self.mode in ("tcr", "tcr-gold") and self.corrector is None


def unknown_argument(name: str, known: Iterable[str]) -> TcrError:
    close = difflib.get_close_matches(name, list(known), n=1)
    fix = f"Did you mean `{close[0]}`?" if close else f"TCR's are: {', '.join(Settings.names())}."
    return TcrError(f"The model argument `{name}` is unknown. {fix}")


def _is(value: object, kinds: Any) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool)


def _parse_bytes(size: object) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?((?:[kmg]i?)?)b?", str(size).strip().lower())
    if not match or float(match[1]) * _UNITS[match[2]] < 1:
        raise TcrError(f"branch_memory={size!r} is not a size. Write it like 2GiB or 500MB.")
    return int(float(match[1]) * _UNITS[match[2]])
