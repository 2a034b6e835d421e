import math

import numpy as np
import pytest
from scipy import stats

from lm_eval_tcr import survival
from lm_eval_tcr.stats import wilson
from lm_eval_tcr.survival import ABOVE, BELOW, Bounded, LifeTable, Share, horizon


def table(hops, errors=(), censored=(), right=0):
    counts = (
        np.bincount(np.array(places, int), minlength=hops + 2) for places in (errors, censored)
    )
    return LifeTable(*(count.astype(float) for count in counts), float(right))


def expected(hops, rate, problems=1000):
    """The table of a model that errs at that rate, with no noise."""
    alive = problems * (1 - rate) ** np.arange(hops + 1)
    return LifeTable(np.array([0, *-np.diff(alive), 0]), np.zeros(hops + 2), alive[-1])


def test_a_life_table_agrees_with_scipy():
    errors, censored = [0, 1, 1, 3, 4, 6, 6], [1, 2, 2, 5]
    ours = table(5, errors, censored, right=9)
    seen_until = [place - 1 for place in censored] + [6] * 9
    theirs = stats.ecdf(stats.CensoredData(errors, right=seen_until)).sf
    assert ours.still_right == pytest.approx(theirs.evaluate(np.arange(7)))
    _, right, problems = ours.share(5)
    margin = theirs.confidence_interval(0.5).high.evaluate(6) - right
    assert margin == pytest.approx(stats.norm.ppf(0.75) * (right * (1 - right) / problems) ** 0.5)


def test_a_token_limit_leaves_the_share_unknown_unless_few_chains_were_left():
    # The errors in the hop of the cut are the only chains at risk there, and are not all chains.
    assert table(40, [5] * 30 + [30] * 8, [30] * 62).share(40) is None
    assert table(40, [5] * 95, [30] * 5).share(40) == (40, 0, 95)
    assert table(40, [1] * 50, [0] * 50).share(40) == (40, 0, 50)


@pytest.mark.parametrize("level", [0.5, 0.8])
@pytest.mark.parametrize("chance", [0, 0.5])
def test_a_constant_rate_gives_its_horizon(level, chance):
    shares = [Share(n, chance + (1 - chance) * 0.97**n, 400) for n in (3, 10, 40, 80)]
    found = horizon(shares, level, chance)
    assert found.value == pytest.approx(math.log(level, 0.97), rel=0.002)
    assert found.low < found.value < found.high


def test_at_a_lone_length_the_test_is_wilsons():
    for right in np.arange(101) / 100:
        low, high = wilson(right, 100)
        _, *ends = horizon([Share(20, right, 100)], 0.5)
        assert ends == [ABOVE if low > 0.5 else BELOW, ABOVE if high > 0.5 else BELOW]


def test_nothing_is_extrapolated():
    assert horizon([Share(n, 0.97**n, 500) for n in (2, 4, 8)], 0.5) == (ABOVE,) * 3
    assert horizon([Share(n, 0.97**n, 500) for n in (40, 80)], 0.5) == (BELOW,) * 3
    assert horizon([Share(n, 0.97**n, 50) for n in (10, 20)], 0.5).high == ABOVE


def test_a_fall_from_all_to_none_may_lie_anywhere_between():
    _, low, high = horizon([Share(10, 1, 100), Share(20, 1, 100), Share(40, 0, 100)], 0.5)
    assert 20 <= low < 20.5 and 39.5 < high <= 40


def test_a_ratio_joins_the_far_ends_of_both_intervals():
    value, low, high = survival.ratio(
        Bounded(40, 40 / math.exp(0.3), ABOVE), Bounded(20, 19, 20 * math.exp(0.4))
    )
    assert (value, low, high) == (2, pytest.approx(2 / math.exp(0.5)), ABOVE)
    assert math.isnan(survival.ratio(Bounded(ABOVE, 40, ABOVE), Bounded(20, 19, 21)).value)


@pytest.mark.parametrize("factor", [1, 2])
def test_the_length_effect_is_per_doubling(factor):
    tables = {n: expected(n, 0.002 * factor ** math.log2(n)) for n in (4, 16, 32)}
    found = survival.length_effect(tables)
    assert found.value == pytest.approx(factor, abs=0.02)
    assert found.low < factor < found.high < 1.5 * factor
