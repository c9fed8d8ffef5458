"""The statistical tests that decide a criterion."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ganaudit.verdict.checks import (
    compute_beta_binomial_tail,
    compute_wilson_bound,
    find_significant_tests,
)


@given(st.integers(0, 50), st.integers(50, 5000), st.integers(1, 30))
def test_tail_probability_and_wilson_bound_match_scipy(count, trials, a):
    expected = stats.betabinom(trials, a, 2001 - a).sf(count - 1)
    interval = stats.binomtest(count, trials).proportion_ci(method="wilson")
    assert compute_beta_binomial_tail(count, trials, a, 2001 - a) == pytest.approx(
        expected, abs=1e-9
    )
    assert compute_wilson_bound(count, trials, 1.959964) == pytest.approx(interval.high, abs=1e-6)


def test_correction_equals_holms_when_z_scores_are_zero():
    assert find_significant_tests([0.5, 0.0004, 0.0002], [0, 0, 0]) == [2, 1]
    assert find_significant_tests([0.5, 0.0004, 0.0004], [0, 0, 0]) == []


def test_only_clearly_passing_tests_are_excluded_from_the_correction():
    p_values = [0.0005] + [0.99] * 19
    assert find_significant_tests(p_values, [-3.3] + [8] * 19) == [0]
    assert find_significant_tests(p_values, [-3.3] + [2.3] * 19) == []


@pytest.mark.parametrize("margins", [[0] * 6, [0, 0, 3, 5, 6, 9], [0, 8, 8, 8, 8, 8]])
def test_family_wise_false_failure_rate_is_at_most_one_in_a_thousand(margins):
    z_scores = np.random.default_rng(0).normal(margins, 1, (30_000, len(margins)))
    pairs = zip(stats.norm.cdf(z_scores).tolist(), z_scores.tolist(), strict=True)
    failure_count = sum(bool(find_significant_tests(*pair)) for pair in pairs)
    assert 0 < failure_count <= stats.binom(len(z_scores), 0.001).ppf(0.99)
