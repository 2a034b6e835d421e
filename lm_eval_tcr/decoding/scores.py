"""Next-token decisions for many positions at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from lm_eval_tcr.decoding.randomness import gumbel_noise, keyed_integer
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.errors import TcrError
from lm_eval_tcr.runtime.memory import upload

# A CPU is quicker with a few rows of logits at a time, whose temporaries stay in its cache.
_ROWS_IN_CACHE = 8


@dataclass(frozen=True)
class TokenChoice:
    """A position to decide: the text before it, the tokens allowed there, and its random key."""

    history: Callable[[], Sequence[int] | np.ndarray]
    allowed: torch.Tensor | None
    key: tuple[object, ...]


class Scores:
    """Each result is computed for all positions when one first needs it.

    That way a GPU is waited for once for each result, and never once for each row.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        choices: list[TokenChoice],
        sampling: Sampling,
        contrast: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        self.logits = logits
        self._choices = choices
        self._sampling = sampling
        self._contrast = contrast

    def fetch_with_entropy(self, processed: bool) -> None:
        """Reads `proposed` and one kind of entropy from the device together."""
        both = torch.stack([self._proposed.float(), self._entropy(processed)])
        tokens, entropies = both.tolist()
        self.proposed = _checked(list(map(int, tokens)))
        setattr(self, "processed_entropy" if processed else "entropy", entropies)

    @cached_property
    def entropy(self) -> list[float]:
        return self._entropy(processed=False).tolist()

    @cached_property
    def processed_entropy(self) -> list[float]:
        return self._entropy(processed=True).tolist()

    @cached_property
    def likeliest(self) -> list[int]:
        return _checked(_best(self._scores).tolist()) if self._sampling.do_sample else self.proposed

    @cached_property
    def proposed(self) -> list[int]:
        return _checked(self._proposed.tolist())

    @cached_property
    def redrawn(self) -> list[int]:
        """Chosen with the proposed token removed first, unless it is the only one allowed."""
        proposed = upload(self.proposed, self.logits.device)[:, None]
        rest = self._scores.scatter(1, proposed, -torch.inf)
        rest = torch.where(rest.amax(1, keepdim=True) > -torch.inf, rest, self._scores)
        return _checked(self._chosen(rest, "redraw").tolist())

    @cached_property
    def _proposed(self) -> torch.Tensor:
        return self._chosen(self._scores, "draw")

    @cached_property
    def _scores(self) -> torch.Tensor:
        scores = self.logits
        masks = [choice.allowed for choice in self._choices if choice.allowed is not None]
        if masks:
            scores = scores.masked_fill(~torch.stack(masks), -torch.inf)
        if self._contrast:
            scores = self._contrast(self.logits, scores)
        return self._penalised(scores)

    def _penalised(self, scores: torch.Tensor) -> torch.Tensor:
        penalty = self._sampling.repetition_penalty
        if penalty == 1:
            return scores
        seen = [choice.history() for choice in self._choices]
        padded = np.empty((len(seen), max(map(len, seen))), dtype=np.int64)
        for row, tokens in zip(padded, seen, strict=True):
            # Short rows are padded with a token of their own, which is penalised anyway.
            row[: len(tokens)], row[len(tokens) :] = tokens, tokens[0]
        index = upload(padded, scores.device)
        values = scores.gather(1, index)
        return scores.scatter(1, index, torch.where(values < 0, values * penalty, values / penalty))

    def _entropy(self, processed: bool) -> torch.Tensor:
        scores = self.logits
        if processed:
            scores, _ = self._sampling.shortlist(self._penalised(scores))
        if scores.device.type != "cpu":
            return _entropies(scores)
        return torch.cat(list(map(_entropies, scores.split(_ROWS_IN_CACHE))))

    def _chosen(self, scores: torch.Tensor, purpose: str) -> torch.Tensor:
        if not self._sampling.do_sample:
            return _best(scores)
        scores, tokens = self._sampling.shortlist(scores)
        noise = gumbel_noise(
            [keyed_integer(purpose, *choice.key) for choice in self._choices], tokens
        )
        return _best(scores + noise, tokens)


def _entropies(scores: torch.Tensor) -> torch.Tensor:
    logs = scores.log_softmax(1).clamp_(min=torch.finfo(scores.dtype).min)
    return logs.exp().mul_(logs).sum(1).neg_()


def _best(scores: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
    """-1 where the best score is not finite."""
    top, index = scores.max(1, keepdim=True)
    chosen = index if tokens is None else tokens.gather(1, index)
    return chosen.masked_fill(~top.isfinite(), -1)[:, 0]


def _checked(tokens: list[int]) -> list[int]:
    if -1 in tokens:
        raise TcrError("The model's logits are not finite. Try dtype=bfloat16 or dtype=float32.")
    return tokens
