"""Statistics across training seeds: summaries of each metric, and differences between candidates.

`card` and `compare` import this module, so it must not import torch.
"""

from collections.abc import Collection, Sequence
from math import sqrt
from statistics import fmean, stdev

from scipy.special import stdtrit

from ganaudit.metrics.base import estimate_variance_of_mean
from ganaudit.metrics.registry import METRICS
from ganaudit.runtime.arrays import Array
from ganaudit.schema.evidence import Z95, Estimate, RunEvidence, SeedSummary
from ganaudit.schema.results import MetricDifference


def summarize_across_seeds(runs: Sequence[RunEvidence]) -> dict[str, dict[str, SeedSummary]]:
    """Return a summary of each metric over the measured `runs`, by evaluator and metric key.

    A stored card may contain metrics that are not registered or that some runs lack. These are
    skipped.
    """
    measured_runs = [run for run in runs if run.metrics]
    if not measured_runs:
        return {}
    duplicates = [run.name for run in measured_runs if run.duplicate_of]
    summaries: dict[str, dict[str, SeedSummary]] = {}
    for evaluator, metrics in measured_runs[0].metrics.items():
        summaries[evaluator] = {}
        for metric in metrics:
            if metric in METRICS and all(metric in run.metrics[evaluator] for run in measured_runs):
                values = {run.name: run.metrics[evaluator][metric].value for run in measured_runs}
                summaries[evaluator][metric] = summarize_metric(metric, values, duplicates)
    return summaries


def summarize_metric(
    metric: str, values: dict[str, float], duplicates: Collection[str] = ()
) -> SeedSummary:
    """Return the mean of one metric, its 95% Student's t interval, and the worst run.

    Args:
        metric: A key of `METRICS`.
        values: The metric's value by run name.
        duplicates: The names of runs that duplicate another run. They can be the worst run, but
            are excluded from the mean and the interval, which they would make too narrow.
    """
    info = METRICS[metric]
    distinct_values = [value for name, value in values.items() if name not in duplicates]
    count = len(distinct_values)
    mean = fmean(distinct_values)
    worst = (min if info.better == "higher" else max)(values, key=values.__getitem__)
    if count == 1:
        return SeedSummary(values=values, mean=mean, low=None, high=None, worst=worst)
    half_width = compute_t_quantile(count) * stdev(distinct_values) / sqrt(count)
    return SeedSummary(
        values=values,
        mean=mean,
        low=max(mean - half_width, info.floor),
        high=min(mean + half_width, info.ceiling),
        worst=worst,
    )


def compute_mean_difference(
    first: Sequence[Estimate], second: Sequence[Estimate]
) -> MetricDifference:
    """Return `mean(first) - mean(second)` with Welch's 95% interval. Each estimate is one run."""
    difference = fmean(run.value for run in first) - fmean(run.value for run in second)
    variance = _estimate_seed_variance(first) + _estimate_seed_variance(second)
    # The denominator of the Welch-Satterthwaite degrees of freedom.
    denominator = sum(
        _estimate_seed_variance(runs) ** 2 / (len(runs) - 1)
        for runs in (first, second)
        if len(runs) > 1
    )
    quantile = compute_t_quantile(1 + variance**2 / denominator) if denominator else Z95
    half_width = quantile * sqrt(variance)
    return MetricDifference(
        value=difference, low=difference - half_width, high=difference + half_width
    )


def _estimate_seed_variance(runs: Sequence[Estimate]) -> float:
    """Return the variance of the mean of `runs`, or the sampling variance of a single run."""
    if len(runs) == 1:
        return runs[0].se ** 2
    return stdev([run.value for run in runs]) ** 2 / len(runs)


def estimate_paired_gain(gains: Array, groups: Array | None) -> Estimate:
    """Return the mean of the paired accuracy `gains`, with the variance of seeds and of images.

    There are few seeds, so their term is scaled from the normal to Student's t quantile.

    Args:
        gains: Differences in [-1, 1], shape (seed_count, image_count).
        groups: Each image's group ID, or None if the images are independent.
    """
    seed_count, image_count = gains.shape
    t_correction = (compute_t_quantile(seed_count) / Z95) ** 2
    seed_variance = estimate_variance_of_mean(gains.mean(axis=1)) * t_correction
    image_variance = estimate_variance_of_mean(gains.mean(axis=0), groups) + 1 / image_count**2
    return Estimate.from_standard_error(
        float(gains.mean()), sqrt(seed_variance + image_variance), -1, 1
    )


def compute_t_quantile(count: float) -> float:
    """Return the 97.5% quantile of Student's t distribution for a mean of `count` values."""
    return float(stdtrit(count - 1, 0.975))
