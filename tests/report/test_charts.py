"""The geometry of axes and histograms."""

from ganaudit.report.charts import ChartAxis, build_histogram_axis, build_histogram_paths
from ganaudit.schema.evidence import Estimate, Histogram


def make_histogram(*counts):
    return Histogram(counts=list(counts), median=0.1)


def test_axis_includes_zero_and_whole_intervals():
    axis = ChartAxis.from_values([Estimate(value=5, low=4, high=8, se=1), None, 6], margin=0)
    assert (axis.format_position(0), axis.format_position(4), axis.format_position(8)) == (
        "0.0%",
        "50.0%",
        "100.0%",
    )


def test_axis_of_zeros_has_a_nonzero_width():
    assert ChartAxis.from_values([0.0]).format_position(0) == "50.0%"


def test_ticks_are_round_numbers_within_the_axis():
    assert ChartAxis(-0.03, 0.83).compute_ticks() == [0, 0.2, 0.4, 0.6, 0.8]


def test_histogram_axis_spans_zero_and_the_nonempty_bins():
    assert build_histogram_axis([make_histogram(0, 0, 7, 0, 0, 0, 0, 0, 0, 0)]) == ChartAxis(0, 0.4)


def test_histograms_with_equal_densities_have_equal_paths():
    small_set_path, large_set_path = build_histogram_paths(
        ChartAxis(0, 1), make_histogram(1, 3), make_histogram(100, 300)
    )
    assert small_set_path == large_set_path
