import pytest
import torch

from lm_eval_tcr.serving.entropy import Bounds


@pytest.mark.parametrize("top", [1, 2, 20, 299, 300])
def test_the_bounds_hold_the_entropy(top):
    generator = torch.Generator().manual_seed(top)
    for spread in torch.logspace(-2, 3, 60):
        logprobs = (spread * torch.randn(300, generator=generator).double()).log_softmax(0)
        entropy = float(torch.special.entr(logprobs.exp()).sum())
        bounds = Bounds.of(logprobs.topk(top).values.tolist(), 300)
        assert abs(bounds.middle - entropy) <= bounds.error + 1e-9
        assert top < 299 or bounds.error < 1e-9


def test_each_bound_is_reached():
    known = torch.tensor([0.7, 0.1], dtype=torch.float64)
    tails = torch.full([2], 0.1), torch.full([100], 0.002)
    reached = [float(torch.special.entr(torch.cat([known, tail])).sum()) for tail in tails]
    assert list(Bounds.of(known.log().tolist(), 102)) == pytest.approx(reached)
