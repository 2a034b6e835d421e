"""Multi-label losses. Each maps scores and labels, both [sites, heads], to a loss for each site."""

import torch
import torch.nn.functional as F


def softmax(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The paper's: minus the log of the softmax's mass on the positive heads."""
    return scores.logsumexp(1) - scores.masked_fill(~labels, -torch.inf).logsumexp(1)


def bce(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.binary_cross_entropy_with_logits(scores, labels.float(), reduction="none").mean(1)


def bpr(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Rendle et al., 2012: the mean over pairs of a positive and a negative head."""
    pairs = labels[:, :, None] & ~labels[:, None, :]
    losses = F.softplus(scores[:, None, :] - scores[:, :, None]) * pairs
    return losses.sum((1, 2)) / pairs.sum((1, 2)).clamp(min=1)


def zlpr(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Su et al., 2022. The padded zero is the 1 inside each logarithm."""
    sides = (-scores).masked_fill(~labels, -torch.inf), scores.masked_fill(labels, -torch.inf)
    return F.pad(torch.stack(sides), (0, 1)).logsumexp(2).sum(0)


LOSSES = {loss.__name__: loss for loss in (softmax, bce, bpr, zlpr)}
