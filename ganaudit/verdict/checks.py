"""The result type and the statistical tests from which criteria are built.

A criterion yields one check for each run, class or evaluator. `judgement.py` combines them into a
finding with the worst check's outcome. The tests use only the standard library, to minimize the
import time of `gate`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from math import exp, hypot, inf, lgamma, sqrt
from statistics import NormalDist

from ganaudit.metrics.registry import METRICS
from ganaudit.runtime.formatting import format_list, format_number, format_percent
from ganaudit.schema.card import CheckValue, DataKind, Policy
from ganaudit.schema.evidence import Estimate, Evidence, RealReference, RunEvidence

SIGNIFICANCE = 0.001  # the family-wise false-failure rate of each criterion
_STANDARD_NORMAL = NormalDist()
Z_PASS = _STANDARD_NORMAL.inv_cdf(0.95)
Z_FAIL = _STANDARD_NORMAL.inv_cdf(1 - SIGNIFICANCE)

_MIN_SPLIT_AGREEMENT = 2 / 3
_MAX_SIZE_FACTOR = 10_000
_SIZE_SAFETY_FACTOR = 1.25


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """The result of one comparison in a criterion. With only `message` set, it is inconclusive.

    Attributes:
        message: A sentence without a final period, which states the value and its limit.
        passed: Whether the evidence shows that the requirement holds.
        p_value: Under the null hypothesis that the requirement only just holds. The check fails if
            this is significant after the correction for multiple tests, as 0 always is.
        margin: The sort key of a criterion's checks. The lowest is the worst.
        z_score: The standard errors by which the requirement holds, if the error is normal.
        run_name: The run that was checked, if any.
        class_name: The class that was checked, if any.
        value: The value and limit that the card charts.
        required_counts: The sample sizes required for a conclusive result, by data kind.
    """

    message: str
    passed: bool = False
    p_value: float = 1.0
    margin: float = 0.0
    z_score: float = 0.0
    run_name: str | None = None
    class_name: str | None = None
    value: CheckValue | None = None
    required_counts: Mapping[DataKind, float] = field(default_factory=dict)


def check_each_run(
    evidence: Evidence, check_run: Callable[[RunEvidence, RealReference], Iterable[CheckResult]]
) -> Iterator[CheckResult]:
    """Yield the checks of `check_run(run, real_reference)` for each run in `evidence`.

    If `check_run` yields no check, the run was not measured, and an inconclusive check is yielded.
    """
    real_reference = evidence.yardstick
    for run in evidence.runs:
        checks = list(check_run(run, real_reference)) if real_reference else []
        yield from checks or [
            CheckResult(message=f"{run.name} was not measured", run_name=run.name)
        ]


def compare_with_limit(
    *,
    message: str,
    value: CheckValue,
    standard_error: float,
    sample_sizes: Mapping[DataKind, int],
    run_name: str | None,
    class_name: str | None = None,
) -> CheckResult:
    """Compare `value.estimate` with `value.limit` by a one-sided z-test.

    Args:
        message: See `CheckResult`, as for `run_name` and `class_name`.
        value: The estimate, its limit, and the side of the limit that passes.
        standard_error: The standard error of the estimate minus the limit.
        sample_sizes: The current sizes n for which `standard_error` is proportional to 1 / sqrt(n).
            They are extrapolated to the sizes that would decide the check.

    Returns:
        A check that passes if the estimate is on the passing side with 95% confidence.
    """
    difference = value.estimate.value - value.limit
    if value.holds == "at most":
        difference = -difference
    z_score = difference / (standard_error or 1e-12)

    required_z = Z_PASS if difference > 0 else Z_FAIL
    size_factor = min((required_z * standard_error / (difference or 1e-12)) ** 2, _MAX_SIZE_FACTOR)
    size_factor = _SIZE_SAFETY_FACTOR * max(size_factor, 1)
    return CheckResult(
        message=message,
        passed=difference > Z_PASS * standard_error,
        p_value=compute_normal_cdf(difference, standard_error),
        margin=z_score,
        z_score=z_score,
        run_name=run_name,
        class_name=class_name,
        value=value,
        required_counts={kind: size_factor * size for kind, size in sample_sizes.items()},
    )


def get_limiting_sample_sizes(evidence: Evidence) -> dict[DataKind, int]:
    """Return the sample sizes in `evidence` that dominate the standard error, by data kind.

    The holdout size is also an upper bound on the real reference size and on the compared sample
    count.
    """
    if evidence.protocol is None:
        return {}
    holdout_count = evidence.protocol.holdout
    compared_count = evidence.protocol.compared
    sample_count = min((run.samples for run in evidence.runs if run.samples), default=0)

    sizes: dict[DataKind, int] = {}
    if sample_count < 2 * compared_count:
        sizes["samples"] = max(sample_count, compared_count)
    if holdout_count < 2 * compared_count or not sizes:
        sizes["real images"] = holdout_count
    return sizes


def check_locked_evaluators(evidence: Evidence) -> Iterator[CheckResult]:
    """Yield an inconclusive check if an evaluator in `evidence.lock` has no measurements."""
    if not evidence.yardstick:
        return
    used_evaluators = evidence.yardstick.metrics
    if missing := [name for name in evidence.lock.evaluators if name not in used_evaluators]:
        message = (
            f"Nothing was measured with {format_list(missing)}, which the project's lock was made "
            "with. Evaluate again with the same --evaluator as before, which costs no trial"
        )
        yield CheckResult(message=message, margin=-inf)


def check_relative_metrics(
    evidence: Evidence, fractions: dict[str, float]
) -> Iterator[CheckResult]:
    """Yield checks that each run's metrics are at least `fractions` of the real reference's.

    Args:
        evidence: The measurements.
        fractions: The required fraction of the real reference's value, by metric key.
    """

    def check_run(run: RunEvidence, real_reference: RealReference) -> Iterator[CheckResult]:
        for evaluator, metrics in run.metrics.items():
            for metric, fraction in fractions.items():
                yield compare_with_real_reference(
                    evidence,
                    run,
                    subject=f"{METRICS[metric].label.lower()} ({evaluator})",
                    estimate=metrics[metric],
                    real_estimate=real_reference.metrics[evaluator][metric],
                    fraction=fraction,
                )

    yield from check_each_run(evidence, check_run)
    yield from check_locked_evaluators(evidence)
    yield from _check_split_agreement(evidence)


def describe_relative_limits(policy: Policy, metrics: Iterable[str]) -> dict[str, str]:
    """Return {label: description} for the relative limit of each of `metrics` in `policy`."""
    descriptions = {}
    for metric in metrics:
        fraction = format_percent(getattr(policy.limits, metric))
        descriptions[METRICS[metric].label] = f"at least {fraction} of real data's"
    return descriptions


def compare_with_real_reference(
    evidence: Evidence,
    run: RunEvidence,
    *,
    subject: str,
    estimate: Estimate,
    real_estimate: Estimate,
    fraction: float,
    class_name: str | None = None,
) -> CheckResult:
    """Check that `estimate` is at least `fraction` of `real_estimate`, by a one-sided z-test."""
    limit = fraction * real_estimate.value
    return compare_with_limit(
        message=f"{run.name}: {subject} {format_number(estimate.value)}, where real data reaches "
        f"{format_number(real_estimate.value)} and the limit is {format_number(limit)}",
        value=CheckValue(
            subject=f"{subject} of {run.name}",
            estimate=estimate,
            limit=limit,
            holds="at least",
            yardstick=real_estimate.value,
        ),
        standard_error=hypot(estimate.se, fraction * real_estimate.se),
        sample_sizes=get_limiting_sample_sizes(evidence),
        run_name=run.name,
        class_name=class_name,
    )


def check_baseline_regression(
    evidence: Evidence, metrics: Iterable[str], max_loss: float
) -> Iterator[CheckResult]:
    """Yield checks that `metrics` are at most `max_loss` below those of `evidence.baseline`.

    Each run is compared with the baseline's worst run, and the mean with the baseline's mean, so a
    release never regresses against itself.
    """
    baseline = evidence.baseline
    runs = evidence.measured_runs
    if not baseline or not runs:
        return

    def compare_with_baseline(
        subject: str, run_name: str | None, estimate: Estimate, label: str, previous: Estimate
    ) -> CheckResult:
        limit = previous.value - max_loss
        return compare_with_limit(
            message=f"{run_name or 'Across runs'}: {subject} {format_number(estimate.value)}, "
            f"where {label} has {format_number(previous.value)} and the limit is "
            f"{format_number(limit)}",
            value=CheckValue(
                subject=f"{subject} of {run_name or 'the mean run'}, against the baseline",
                estimate=estimate,
                limit=limit,
                holds="at least",
            ),
            standard_error=hypot(estimate.se, previous.se),
            sample_sizes=get_limiting_sample_sizes(evidence),
            run_name=run_name,
        )

    worst_label = "the baseline's worst run" if len(baseline.runs) > 1 else "the baseline"
    for evaluator, metric in product(runs[0].metrics, metrics):
        subject = f"{metric} ({evaluator})"
        estimates = {run.name: run.metrics[evaluator][metric] for run in runs}
        previous = [run_metrics[evaluator][metric] for run_metrics in baseline.runs.values()]
        previous_worst = min(previous, key=lambda estimate: estimate.value)
        for run_name, estimate in estimates.items():
            yield compare_with_baseline(subject, run_name, estimate, worst_label, previous_worst)
        if len(previous) > 1 and len(estimates) > 1:
            mean = Estimate.from_correlated_estimates(list(estimates.values()))
            previous_mean = Estimate.from_correlated_estimates(previous)
            yield compare_with_baseline(subject, None, mean, "the baseline", previous_mean)


def _check_split_agreement(evidence: Evidence) -> Iterator[CheckResult]:
    """Yield an inconclusive check for each split agreement below `_MIN_SPLIT_AGREEMENT`."""
    if not evidence.yardstick:
        return
    for evaluator, agreement in evidence.yardstick.agreement.items():
        if agreement < _MIN_SPLIT_AGREEMENT:
            message = (
                f"The training set and the holdout differ: under {evaluator} they overlap only "
                f"{agreement:.0%} as much as two halves of one set, so the real reference is too "
                "low to pass against. Draw both splits at random from the same data"
            )
            yield CheckResult(message=message, margin=-inf)


def find_significant_tests(p_values: list[float], z_scores: list[float]) -> list[int]:
    """Select the tests that are significant at a family-wise error rate of `SIGNIFICANCE`.

    This is Holm's step-down method (1979) with moment selection (Romano, Shaikh and Wolf, 2014): a
    test with a large z-score uses almost none of the error rate, so that passing classes do not
    reduce the power to detect a failing one. Selection uses 10% of the error rate.

    Args:
        p_values: One p-value for each test.
        z_scores: The number of standard errors by which each test holds, or 0 if unknown.

    Returns:
        The indices of the significant tests, in ascending order of p-value.
    """
    alpha = 0.9 * SIGNIFICANCE
    selection_z = -_STANDARD_NORMAL.inv_cdf(0.1 * SIGNIFICANCE / len(p_values))
    order = sorted(range(len(p_values)), key=p_values.__getitem__)
    lower_bounds = [max(z_scores[index] - selection_z, 0) for index in order]
    for rank, index in enumerate(order):
        p_value = p_values[index]
        if p_value * (len(order) - rank) <= alpha:
            continue
        if p_value > alpha:
            return order[:rank]
        critical_z = _STANDARD_NORMAL.inv_cdf(p_value)
        if sum(_STANDARD_NORMAL.cdf(critical_z - bound) for bound in lower_bounds[rank:]) > alpha:
            return order[:rank]
    return order


def compute_normal_cdf(margin: float, se: float) -> float:
    """Return P(X <= `margin`) for X ~ Normal(0, `se`). If `se` is 0, return 1 for `margin` >= 0."""
    return NormalDist(0, se).cdf(margin) if se else float(margin >= 0)


def compute_beta_binomial_tail(count: int, trials: int, a: float, b: float) -> float:
    """Return P(X >= `count`) for X ~ Binomial(`trials`, rate), where rate ~ Beta(`a`, `b`)."""
    if a == 0:
        return float(count == 0)

    def compute_probability(k: int) -> float:
        log_weight = -_compute_log_beta(k + 1, trials - k + 1) - _compute_log_beta(a, b)
        return exp(log_weight + _compute_log_beta(k + a, trials - k + b)) / (trials + 1)

    return max(0.0, 1 - sum(map(compute_probability, range(count))))


def compute_rate_difference_bound(
    count: int, trials: int, other_count: float, other_trials: float
) -> float:
    """Return a one-sided 95% upper bound on `count / trials - other_count / other_trials`.

    This is Newcombe's hybrid score interval (1998), which combines two Wilson bounds.
    """
    rate = count / trials
    other_rate = other_count / other_trials
    upper_distance = compute_wilson_bound(count, trials, Z_PASS) - rate
    lower_distance = other_rate - compute_wilson_bound(other_count, other_trials, -Z_PASS)
    return rate - other_rate + hypot(upper_distance, lower_distance)


def compute_wilson_bound(count: float, trials: float, z: float) -> float:
    """Return the Wilson score bound on `count / trials`: upper if `z` > 0, lower if `z` < 0."""
    half_width = z * sqrt(count * (trials - count) / trials + z * z / 4)
    return (count + z * z / 2 + half_width) / (trials + z * z)


def _compute_log_beta(x: float, y: float) -> float:
    return lgamma(x) + lgamma(y) - lgamma(x + y)
