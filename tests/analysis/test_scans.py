from types import SimpleNamespace

import pytest
import torch

from lm_eval_tcr.analysis import scans
from lm_eval_tcr.analysis.cover import cover
from lm_eval_tcr.analysis.prompted_model import PromptedModel
from lm_eval_tcr.analysis.roles import head_roles
from lm_eval_tcr.runtime.gates import Head
from lm_eval_tcr.storage.sites import Outcome, Site, Trajectory
from tests import oracles


def site(index, kind=1, right=(5, 6), written=7):
    return Site(index, kind, list(right), written, written, 1.0)


def trajectory(start):
    sites = [site(0), site(4, written=5), site(9, kind=2)]
    prompt = [*range(10, 80), start]
    return Trajectory("f", 1, "gold", "", prompt, list(range(start, start + 12)), [], sites)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, 1])
def test_the_scan_equals_one_pass_for_each_head_and_site(any_model, tokenizer, memory):
    trajectories = [trajectory(100), trajectory(200)]
    scan = scans.Scan(PromptedModel(any_model, tokenizer), trajectories)
    scan._forcing._memory = memory or scan._forcing._memory
    for head in (Head(0, 1), Head(2, 0), Head(3, 3)):
        with oracles.columns_zeroed(any_model, head):
            texts = [p.prompt + p.tokens[: s.index] for p in trajectories for s in p.sites]
            plain = torch.stack([oracles.next_logits(any_model, text) for text in texts]).softmax(1)
        outcome, sites = scan.outcome(head), scans.sites_of(trajectories)
        assert outcome.vote == plain.argmax(1).tolist()
        assert outcome.right == pytest.approx(plain[:, [5, 6]].sum(1).tolist(), rel=1e-3)
        written = [float(row[site.written]) for row, site in zip(plain, sites, strict=True)]
        assert outcome.written == pytest.approx(written, rel=1e-3)


def test_the_gradient_is_the_slope_of_a_small_scaling(llama, tokenizer):
    gold, head, step = trajectory(100), Head(1, 2), 1e-2
    gains = scans.estimated_gains(PromptedModel(llama, tokenizer), gold)
    assert sorted(gains) == [0, 1, 2]

    def right(scale):
        with oracles.output_replaced(llama, head, lambda z: z * scale):
            return float(oracles.next_logits(llama, gold.context).softmax(0)[[5, 6]].sum())

    slope = (right(1 - step) - right(1 + step)) / (2 * step)
    assert float(gains[2][head]) == pytest.approx(slope, rel=0.02)
    assert all(weight.grad is None for weight in llama.parameters())


def test_the_screen_serves_each_type_and_adds_the_first_layers():
    gains = {kind: torch.zeros(10, 2) for kind in (0, 1, 2)}
    gains[0][9, 0], gains[1][4, 1], gains[1][5, 1], gains[2][7, 0] = -1, 100, 99, 0.01
    assert scans.screen(gains, 0.1, 1) == [(0, 0), (0, 1), (4, 1), (7, 0), (9, 0)]


def test_roles():
    sites = [site(0), site(1), site(2, written=5)]
    intact = Outcome([0.8, 0.8, 0.9], [0.1, 0.1, 0.9], [7, 7, 5])
    scan = {
        "basic": Outcome([0.0, 0.0, 0.0], [0.0, 0.3, 0.0], [9, 5, 9]),
        "erroneous": Outcome([0.2, 0.6, 0.9], [0.7, 0.3, 0.9], [6, 7, 5]),
        "correct": Outcome([0.9, 0.9, 0.3], [0.0, 0.0, 0.3], [7, 7, 7]),
    }
    roles = head_roles(1, sites, intact, scan, 50)
    assert [getattr(roles, name) for name in scan] == [[name] for name in scan]
    assert roles.repairing == ["erroneous"]
    effects = roles.effects["erroneous"]
    assert (effects.on_wrong, effects.on_right) == pytest.approx((0.4, -0.4))
    assert (effects.repairs, roles.effects["correct"].breaks) == ([0], 1)


def test_the_cover_serves_every_type_and_then_adds_the_most_helpful():
    def role(**repairs):
        effects = {
            head: SimpleNamespace(repairs=sites, on_right=-len(sites))
            for head, sites in repairs.items()
        }
        return SimpleNamespace(error_sites=4, repairing=list(repairs), effects=effects)

    roles = {"x": role(a=[0], b=[0, 1, 2], d=[1]), "y": role(a=[0]), "z": role(c=[3]), "w": role()}
    assert cover(roles, 1) == ["a", "c"]
    assert cover(roles, 3) == ["a", "c", "b"]
    assert cover({"w": role()}, 8) == []
