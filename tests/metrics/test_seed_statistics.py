import pytest
from scipy import stats

from ganaudit.metrics.seeds import summarize_metric


def test_interval_across_seeds_is_students_t():
    values = {"a": 1.0, "b": 2.0, "c": 4.0}
    expected = stats.ttest_1samp(list(values.values()), 0).confidence_interval()
    summary = summarize_metric("kid", values)
    assert (summary.low, summary.high) == pytest.approx(tuple(expected))
    assert (summary.worst, summarize_metric("recall", values).worst) == ("c", "a")


def test_interval_across_seeds_is_clipped_to_metric_range():
    values = {"a": 0.0, "b": 0.1, "c": 0.9}
    recall, fid = summarize_metric("recall", values), summarize_metric("fid", values)
    assert (recall.low, recall.high, fid.low) == (0, 1, 0)
    assert fid.high == summarize_metric("kid", values).high > 1
