"""The loop itself, on a thing that is given by its parameters and its loss alone."""

import pytest
import torch
import torch.nn.functional as F

from lm_eval_tcr import TcrError
from lm_eval_tcr.training import trainer
from tests.training.checkpoints import Checkpoints

TARGETS = [torch.full((8,), 3.0 + step) for step in range(10)]


class Follower(trainer.Trainer):
    remedy = "other targets"

    def __init__(self, targets=TARGETS, dropout=0.0):
        self.point, self.dropout = torch.zeros(8, requires_grad=True), dropout
        group = trainer.ParameterGroup([self.point], 0.5, 0.1)
        super().__init__([group], targets, len(targets), dropout_seed=0)

    def backward(self, target):
        loss = F.dropout(self.point - target, self.dropout).square().sum()
        loss.backward()
        return [loss.item()]


def trained(work, **options):
    follower = Follower(**options)
    follower.run(work, "follower", "Following")
    return follower


def test_the_steps_are_those_of_a_plain_loop_with_a_cosine_schedule():
    point, losses = torch.zeros(8, requires_grad=True), []
    optimizer = torch.optim.AdamW([point], 0.5, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(TARGETS))
    for target in TARGETS:
        optimizer.zero_grad()
        loss = (point - target).square().sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([point], 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    follower = trained(Checkpoints())
    assert follower.losses == pytest.approx(losses)
    torch.testing.assert_close(follower.point, point)


def test_a_run_resumes_from_any_checkpoint_to_the_same_end(monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    work, random_state = Checkpoints(), torch.get_rng_state()
    whole = trained(work, dropout=0.5)
    assert len(work.written) > len(TARGETS)
    assert torch.equal(torch.get_rng_state(), random_state)
    for checkpoint in work.written:
        torch.rand(1)  # Another process has another random state.
        resumed = trained(Checkpoints(checkpoint), dropout=0.5)
        assert resumed.losses == whole.losses
        assert torch.equal(resumed.point, whole.point)


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_spoils_a_checkpoint(monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    work = Checkpoints()
    with pytest.raises(TcrError, match=r"broke down at step 3.*or other targets"):
        trained(work, targets=[*TARGETS[:2], torch.full((8,), torch.nan)])
    assert all(tensor.isfinite().all() for tensor in work.written[-1].values())
