"""Sites with each candidate head's vote, which selectors learn from and are judged on."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lm_eval_tcr.analysis.prompted_model import Passes
from lm_eval_tcr.analysis.scans import texts_of
from lm_eval_tcr.analysis.sites import Passage
from lm_eval_tcr.runtime.gates import Gate, Head

_SHUFFLE_BUFFER = 1024


@dataclass(frozen=True)
class Example:
    """`hidden` is [sites, width]; `votes` and a selector's `scores` are [sites, heads]."""

    passage: Passage
    hidden: torch.Tensor
    votes: torch.Tensor
    scores: torch.Tensor

    @cached_property
    def labels(self) -> torch.Tensor:
        """[sites, heads]: whether that knockout votes for a right token."""
        pairs = zip(self.passage.sites, self.votes.tolist(), strict=True)
        rows = [[vote in site.right for vote in votes] for site, votes in pairs]
        return torch.tensor(rows, dtype=torch.bool).view(self.votes.shape)

    def only(self, keep: Sequence[bool]) -> "Example":
        sites = [site for site, kept in zip(self.passage.sites, keep, strict=True) if kept]
        mask = torch.tensor(keep, dtype=torch.bool)
        columns = (self.hidden, self.votes, self.scores)
        return Example(self.passage.with_sites(sites), *(column[mask] for column in columns))

    def errors(self) -> "Example":
        return self.only([site.needs_repair for site in self.passage.sites])

    def repairable(self) -> "Example":
        """The errors that some head repairs. The paper drops the others (G.2)."""
        errors = self.errors()
        return errors.only(errors.labels.any(1).tolist())

    def __len__(self) -> int:
        return len(self.passage.sites)


def label(
    passes: Passes, passages: Sequence[Passage], heads: Sequence[Head]
) -> dict[str, torch.Tensor]:
    """`hidden` and `votes` for the sites of all the passages, end to end."""
    texts = texts_of(passages)
    hidden, *gated = passes.states(texts, [None, *map(Gate, heads)])
    votes = [
        [token for scores in passes.prompted.scores(texts, states) for token in scores.likeliest]
        for states in gated
    ]
    return {"hidden": hidden.float().cpu(), "votes": torch.tensor(votes).T.contiguous()}


def examples_of(passages: Sequence[Passage], tensors: dict[str, torch.Tensor]) -> list[Example]:
    sizes = [len(passage.sites) for passage in passages]
    tensors = {"scores": torch.zeros(tensors["votes"].shape)} | tensors
    columns = (
        [tensors[name].split(sizes) for name in ("hidden", "votes", "scores")] if sizes else []
    )
    return [Example(*parts) for parts in zip(passages, *columns, strict=True)]


def shuffled(examples: Iterable[Example], rng: random.Random) -> Iterator[Example]:
    """Through a buffer, so that memory does not grow with their number."""
    buffer: list[Example] = []
    for example in examples:
        buffer.append(example)
        if len(buffer) == _SHUFFLE_BUFFER:
            yield buffer.pop(rng.randrange(len(buffer)))
    rng.shuffle(buffer)
    yield from buffer


def batches(examples: Iterable[Example], sites: int) -> Iterator[list[Example]]:
    """Whole passages, since one pass serves all the sites of one, until there are enough sites."""
    batch: list[Example] = []
    for example in examples:
        batch.append(example)
        if sum(map(len, batch)) >= sites:
            yield batch
            batch = []
    if batch:
        yield batch
