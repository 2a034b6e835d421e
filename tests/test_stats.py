import itertools

import numpy as np
import pytest
import scipy.stats

from lm_eval_tcr import stats
from lm_eval_tcr.runs.comparison import problems_needed


def changes(fixed, broken, n):
    return [1.0] * fixed + [-1.0] * broken + [0.0] * (n - fixed - broken)


def test_mcnemar_and_wilson_equal_scipys():
    for fixed, broken in itertools.product([0, 1, 2, 7, 30], repeat=2):
        expected = scipy.stats.binomtest(fixed, fixed + broken).pvalue if fixed + broken else 1
        assert stats.paired_test(changes(fixed, broken, 80)) == (
            pytest.approx(expected),
            "McNemar",
        )
        wilson = scipy.stats.binomtest(fixed, 30 + broken).proportion_ci(method="wilson")
        assert stats.wilson(fixed / (30 + broken), 30 + broken) == pytest.approx(tuple(wilson))


@pytest.mark.parametrize("seed", range(8))
def test_clusters_get_scipys_exact_permutation_test(seed):
    rng = np.random.default_rng(seed)
    values = rng.binomial(3, 0.7, 11) / 3 - rng.binomial(2, 0.4, 11) / 2
    exact = scipy.stats.permutation_test(
        (values,), np.sum, permutation_type="samples", n_resamples=np.inf
    )
    assert stats.sign_flip(list(values)) == pytest.approx(exact.pvalue)
    assert stats.paired_test(list(values))[0] >= exact.pvalue - 1e-9


@pytest.mark.parametrize(("n", "accuracy"), [(100, 0.02), (100, 0.05), (30, 0.05), (100, 0.5)])
def test_one_response_against_many_is_no_gain(n, accuracy):
    rng = np.random.default_rng(0)
    draws = rng.binomial(10, accuracy, (600, n)) / 10 - rng.binomial(1, accuracy, (600, n))
    assert np.mean([stats.paired_test(list(values))[0] < 0.05 for values in draws]) <= 0.06


def test_other_numbers_get_students_test_and_interval():
    values = list(np.random.default_rng(0).normal(0.3, 2, 40))
    expected = scipy.stats.ttest_1samp(values, 0)
    assert stats.paired_test(values, of_shares=False) == (
        pytest.approx(expected.pvalue),
        "paired t",
    )
    assert stats.student(values) == pytest.approx(tuple(expected.confidence_interval()))


def test_the_interval_is_bonett_and_prices():
    fixed, broken, n = 13 / 102, 5 / 102, 102
    margin = 1.959964 * ((fixed + broken - (fixed - broken) ** 2) / n) ** 0.5
    expected = (fixed - broken - margin, fixed - broken + margin)
    assert stats.paired_interval(changes(12, 4, 100)) == pytest.approx(expected)


def test_holm():
    assert stats.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize("n", [20, 100, 500])
@pytest.mark.parametrize("chances", [(0.02, 0.0), (0.1, 0.04), (0.25, 0.25), (0.5, 0.05)])
def test_coverage(n, chances):
    draws = np.random.default_rng(n).multinomial(n, [*chances, 1 - sum(chances)], 2000)
    ends = np.array([stats.paired_interval(changes(up, dvalues, n)) for up, dvalues, _ in draws])
    truth = chances[0] - chances[1]
    covered = ((ends[:, 0] <= truth) & (truth <= ends[:, 1])).mean()
    assert 0.935 <= covered <= (0.97 if n * chances[1] >= 20 else 1)


def test_repeats_of_a_problem_are_not_independent_draws():
    """Each run has its own easy and hard problems, so repeats mostly say the same thing again."""
    rng, clustered, naive, rejected = np.random.default_rng(0), [], [], []
    for _ in range(1500):
        first, second = (rng.random((60, 5)) < rng.beta(0.3, 0.3, (60, 1)) for _ in range(2))
        gaps = second.astype(float) - first
        for values, hits in ((gaps.mean(1), clustered), (gaps.ravel(), naive)):
            low, high = stats.paired_interval(list(values))
            hits.append(low <= 0 <= high)
        rejected.append(stats.paired_test(list(gaps.mean(1)))[0] < 0.05)
    assert np.mean(naive) < 0.8 < 0.935 <= np.mean(clustered) <= 0.975
    assert np.mean(rejected) <= 0.06


@pytest.mark.parametrize("counts", [(8, 4), (20, 10), (3, 0)])
def test_the_problems_needed_give_the_stated_power(counts):
    n = problems_needed(changes(*counts, 100), of_shares=True, tests=1).problems
    chances = [count / 100 for count in counts]
    up, dvalues, _ = np.random.default_rng(0).multinomial(n, [*chances, 1 - sum(chances)], 4000).T
    power = (2 * scipy.stats.binom.cdf(np.minimum(up, dvalues), up + dvalues, 0.5) < 0.05).mean()
    assert 0.77 <= power <= 0.94


@pytest.mark.parametrize("sizes", [[1] * 35, [3] * 14, [20] * 7, [8, 40, 200]])
@pytest.mark.parametrize("gain", [0, 0.2])
def test_a_pooled_change_covers_the_truth_however_small_its_tasks(sizes, gain):
    rng, draws, covered, significant = np.random.default_rng(0), 300, 0, 0
    accuracies = np.linspace(0.1, 0.7, len(sizes))
    for _ in range(draws):
        tasks = [
            (rng.binomial(1, share + gain, n) - rng.binomial(1, share, n)).tolist()
            for n, share in zip(sizes, accuracies, strict=True)
        ]
        (low, high), p_value = stats.pooled_change(tasks)
        covered, significant = covered + (low <= gain <= high), significant + (p_value < 0.05)
    assert covered / draws >= 0.92
    assert significant / draws > 0.2 if gain else significant / draws < 0.06
