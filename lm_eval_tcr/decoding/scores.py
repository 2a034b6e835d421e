"""Next-token decisions for many positions at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from lm_eval_tcr.decoding.randomness import gumbel_noise, keyed_integer
from lm_eval_tcr.decoding.sampling import Sampling
from lm_eval_tcr.errors import TcrError


@dataclass(frozen=True)
class TokenChoice:
    """A position to decide: the text before it, the tokens allowed there, and its random key."""

    history: Callable[[], set[int]]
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

    @cached_property
    def entropy(self) -> list[float]:
        return _entropy(self.logits)

    @cached_property
    def processed_entropy(self) -> list[float]:
        return _entropy(self._sampling.shortlist(self._penalised(self.logits))[0])

    @cached_property
    def likeliest(self) -> list[int]:
        return _best(self._scores)

    @cached_property
    def proposed(self) -> list[int]:
        return self._draw(self._scores, "draw") if self._sampling.do_sample else self.likeliest

    @cached_property
    def redrawn(self) -> list[int]:
        """Chosen with the proposed token removed first, unless it is the only one allowed."""
        proposed = torch.tensor(self.proposed, device=self.logits.device)[:, None]
        rest = self._scores.scatter(1, proposed, -torch.inf)
        rest = torch.where(rest.amax(1, keepdim=True) > -torch.inf, rest, self._scores)
        return self._draw(rest, "redraw") if self._sampling.do_sample else _best(rest)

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
        seen = [list(choice.history()) for choice in self._choices]
        width = max(map(len, seen))
        # Short rows are padded with a token of their own, which is penalised anyway.
        padded = [tokens + tokens[:1] * (width - len(tokens)) for tokens in seen]
        index = torch.tensor(padded, device=scores.device)
        values = scores.gather(1, index)
        return scores.scatter(1, index, torch.where(values < 0, values * penalty, values / penalty))

    def _draw(self, scores: torch.Tensor, purpose: str) -> list[int]:
        scores, tokens = self._sampling.shortlist(scores)
        noise = gumbel_noise(
            [keyed_integer(purpose, *choice.key) for choice in self._choices], tokens
        )
        return _best(scores + noise, tokens)


def _best(scores: torch.Tensor, tokens: torch.Tensor | None = None) -> list[int]:
    top, index = scores.max(1, keepdim=True)
    chosen = index if tokens is None else tokens.gather(1, index)
    best = chosen.masked_fill(~top.isfinite(), -1)[:, 0].tolist()
    if -1 in best:
        raise TcrError("The model's logits are not finite. Try dtype=bfloat16 or dtype=float32.")
    return best


def _entropy(scores: torch.Tensor) -> list[float]:
    logs = scores.log_softmax(1).clamp_(min=torch.finfo(scores.dtype).min)
    return logs.exp().mul_(logs).sum(1).neg_().tolist()
