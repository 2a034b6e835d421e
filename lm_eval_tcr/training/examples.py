"""Sites with each candidate head's vote, which selectors learn from and are judged on."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lm_eval_tcr.analysis.teacher_forcing import TeacherForcing, texts_of
from lm_eval_tcr.runtime.gates import Gate, Head
from lm_eval_tcr.storage.sites import Trajectory

_SHUFFLE_BUFFER = 1024


@dataclass(frozen=True)
class Example:
    """`hidden` is [sites, width]; `votes` and a selector's `scores` are [sites, heads]."""

    trajectory: Trajectory
    hidden: torch.Tensor
    votes: torch.Tensor
    scores: torch.Tensor

    @cached_property
    def labels(self) -> torch.Tensor:
        """[sites, heads]: whether that knockout votes for a right token."""
        pairs = zip(self.trajectory.sites, self.votes.tolist(), strict=True)
        rows = [[vote in site.right for vote in votes] for site, votes in pairs]
        return torch.tensor(rows, dtype=torch.bool).view(self.votes.shape)

    def only(self, keep: Sequence[bool]) -> "Example":
        sites = [site for site, kept in zip(self.trajectory.sites, keep, strict=True) if kept]
        mask = torch.tensor(keep, dtype=torch.bool)
        columns = (self.hidden, self.votes, self.scores)
        return Example(self.trajectory.with_sites(sites), *(column[mask] for column in columns))

    def repairable(self) -> "Example":
        """The errors that some head repairs. The paper drops the others (G.2)."""
        pairs = zip(self.trajectory.sites, self.labels.any(1).tolist(), strict=True)
        return self.only([site.needs_repair and is_repaired for site, is_repaired in pairs])

    def __len__(self) -> int:
        return len(self.trajectory.sites)


def label(
    forcing: TeacherForcing, trajectories: Sequence[Trajectory], heads: Sequence[Head]
) -> dict[str, torch.Tensor]:
    """`hidden` and `votes` for the sites of all the trajectories, end to end."""
    texts = texts_of(trajectories)
    hidden, *gated = forcing.states(texts, [None, *map(Gate, heads)])
    votes = [forcing.likeliest(texts, states) for states in gated]
    return {"hidden": hidden.float().cpu(), "votes": torch.tensor(votes).T.contiguous()}


def examples_of(
    trajectories: Sequence[Trajectory], tensors: dict[str, torch.Tensor]
) -> list[Example]:
    sizes = [len(trajectory.sites) for trajectory in trajectories]
    tensors = {"scores": torch.zeros(tensors["votes"].shape)} | tensors
    columns = (
        [tensors[name].split(sizes) for name in ("hidden", "votes", "scores")] if sizes else []
    )
    return [Example(*parts) for parts in zip(trajectories, *columns, strict=True)]


def shuffled(examples: Iterable[Example], rng: random.Random) -> Iterator[Example]:
    """Through a buffer, so that memory does not grow with their number."""
    buffer: list[Example] = []
    for example in examples:
        buffer.append(example)
        if len(buffer) == _SHUFFLE_BUFFER:
            yield buffer.pop(rng.randrange(len(buffer)))
    rng.shuffle(buffer)
    yield from buffer
