import math
import random
from dataclasses import replace

import pytest
import torch

from lm_eval_tcr.storage.fits import Calibration
from lm_eval_tcr.storage.sites import Site, Trajectory
from lm_eval_tcr.training import measures, trainer
from lm_eval_tcr.training.examples import Example
from lm_eval_tcr.training.losses import LOSSES
from lm_eval_tcr.training.selectors import SelectorTrainer, TrainableProbe
from tests.training.checkpoints import Checkpoints

RIGHT, WRONG = 1, 2


def example(name, votes, hidden=None, written=WRONG, entropy=1.0):
    sites = [Site(n, 1, [RIGHT], written, written, entropy) for n in range(len(votes))]
    trajectory = Trajectory("f", 1, "gold", str(name), [], [], [], sites)
    hidden = torch.zeros(len(votes), 2) if hidden is None else hidden
    votes = torch.tensor(votes)
    return Example(trajectory, hidden, votes, torch.zeros(votes.shape))


def separable(part, rng=None):
    """The sign of the first number says which of two heads repairs."""
    generator = torch.Generator().manual_seed(len(part))
    for n in range(40):
        hidden = torch.randn(2, 6, generator=generator) * 30 + 5
        votes = [[RIGHT, WRONG] if row[0] > 5 else [WRONG, RIGHT] for row in hidden]
        yield example(n, votes, hidden)


def test_the_losses_are_their_formulas():
    a, b, c = 1.0, -0.5, 0.25
    e, log = math.exp, math.log
    expected = {
        "softmax": -log((e(a) + e(b)) / (e(a) + e(b) + e(c))),
        "bce": (log(1 + e(-a)) + log(1 + e(-b)) + log(1 + e(c))) / 3,
        "bpr": (log(1 + e(c - a)) + log(1 + e(c - b))) / 2,
        "zlpr": log(1 + e(-a) + e(-b)) + log(1 + e(c)),
    }
    for name, loss in LOSSES.items():
        scores = torch.tensor([[a, b, c]] * 2, requires_grad=True)
        values = loss(scores, torch.tensor([[True, True, False], [True, True, True]]))
        assert values[0].item() == pytest.approx(expected[name])
        assert torch.autograd.grad(values.sum(), scores)[0].isfinite().all()


def trained(work, loss="softmax"):
    probe = TrainableProbe(6, 2)
    probe.epochs = 12
    probe.standardise(separable("train"))
    selector_trainer = SelectorTrainer(probe, separable, 80, loss, 0)
    selector_trainer.run(work, "probe", "Training")
    return selector_trainer


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_a_probe_learns_what_can_be_learnt(loss):
    score = trained(Checkpoints(), loss).selector.site_scores
    hits = measures.hit_rates(replace(e, scores=score(e).detach()) for e in separable("unseen"))
    assert hits.argmax.value > 0.85 > 0.7 > hits.best_fixed.value


def test_training_goes_on_from_a_checkpoint_as_if_it_had_not_stopped(monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    work = Checkpoints()
    whole = trained(work)
    resumed = trained(Checkpoints(work.written[37]))
    assert (resumed.step, resumed.curve) == (whole.step, whole.curve)
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)


def test_hit_rates():
    examples = [example("p", [[RIGHT, WRONG], [WRONG, RIGHT]]), example("q", [[WRONG, RIGHT]] * 2)]
    hits = measures.hit_rates(
        replace(e, scores=torch.tensor([[3.0, 1.0]] * 2).log()) for e in examples
    )
    values = [getattr(hits, name).value for name in ("sampled", "argmax", "random", "best_fixed")]
    assert values == pytest.approx([0.375, 0.25, 0.5, 0.75])
    assert (hits.sites, hits.problems) == (4, 2)


def test_the_interval_covers_when_a_problems_sites_go_together():
    rng, covered = random.Random(0), 0
    for _ in range(200):
        counts = (rng.randint(1, 9) for _ in range(30))
        low, high = measures.ratio([(n * (rng.random() < 0.4), n) for n in counts]).ci
        covered += low <= 0.4 <= high
    assert 180 <= covered <= 197


def test_tau_keeps_the_fixes_and_avoids_the_breaks():
    examples = [
        example("fixed", [[RIGHT, RIGHT, WRONG]], entropy=0.8),
        example("outvoted", [[RIGHT, WRONG, WRONG]], entropy=0.8),
        example("broken", [[WRONG, 3, RIGHT]] * 2, written=RIGHT, entropy=0.4),
    ]
    effects = measures.effects_by_tau(examples)
    by_tau = {row.tau: (row.fixed, row.broken) for row in effects}
    assert (by_tau[0.3], by_tau[0.5], by_tau[1.0]) == ((1, 2), (1, 0), (0, 0))
    assert measures.best_tau(effects) == 0.75


def test_tau_is_chosen_by_right_chains_before_tokens():
    examples = [
        example("right until broken", [[WRONG] * 3], written=RIGHT, entropy=0.4),
        example("only half mended", [[RIGHT] * 3] * 2 + [[WRONG] * 3], entropy=0.4),
    ]
    effects = measures.effects_by_tau(examples)
    by_tau = {row.tau: (row.net, row.plain_chains, row.right_chains) for row in effects}
    assert (by_tau[0.3], by_tau[0.5]) == ((1, 1, 0), (0, 1, 1))
    assert measures.best_tau(effects) == 2.0
    for tau, merit in ((2.0, (1, 0)), (0.3, (0, 1))):
        assert measures.merit(Calibration(tau=tau, by_tau={"validation": effects})) == merit
