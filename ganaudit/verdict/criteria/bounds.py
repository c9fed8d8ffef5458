"""Criterion: metrics are within the absolute bounds of the policy's `[bounds]` tables."""

from collections.abc import Iterator
from typing import Literal

from ganaudit.metrics.registry import METRICS
from ganaudit.runtime.formatting import format_number
from ganaudit.schema.card import CheckValue, MetricBounds, Policy
from ganaudit.schema.evidence import Evidence, RealReference, RunEvidence
from ganaudit.verdict.checks import (
    CheckResult,
    check_each_run,
    compare_with_limit,
    get_limiting_sample_sizes,
)
from ganaudit.verdict.criteria.base import CriterionDefinition, LikelyCause

_Direction = Literal["at least", "at most"]


def check_bounds(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield a check for each run and bound in `policy`. An unmeasured metric is inconclusive."""

    def check_run_bounds(run: RunEvidence, real_reference: RealReference) -> Iterator[CheckResult]:
        for evaluator, metric, bound in _list_bounds(policy):
            subject = f"{METRICS[metric].label} ({evaluator})"
            estimate = run.metrics.get(evaluator, {}).get(metric)
            if estimate is None:
                yield CheckResult(
                    message=f"{run.name}: {subject} was not measured", run_name=run.name
                )
                continue
            real_estimate = real_reference.metrics[evaluator].get(metric)
            for direction, limit in _get_limits(bound).items():
                yield compare_with_limit(
                    message=f"{run.name}: {subject} {format_number(estimate.value)} must be "
                    f"{direction} {limit:g}",
                    value=CheckValue(
                        subject=f"{subject} of {run.name}",
                        estimate=estimate,
                        limit=limit,
                        holds=direction,
                        yardstick=real_estimate.value if real_estimate else None,
                    ),
                    standard_error=estimate.se,
                    sample_sizes=get_limiting_sample_sizes(evidence),
                    run_name=run.name,
                )

    return check_each_run(evidence, check_run_bounds)


def _list_bounds(policy: Policy) -> list[tuple[str, str, MetricBounds]]:
    """Return each bound of `policy` as a tuple (evaluator, metric, bound)."""
    return [
        (evaluator, metric, bound)
        for evaluator, bounds in policy.bounds.items()
        for metric, bound in bounds.items()
    ]


def _get_limits(bound: MetricBounds) -> dict[_Direction, float]:
    limits: dict[_Direction, float | None] = {"at least": bound.min, "at most": bound.max}
    return {direction: limit for direction, limit in limits.items() if limit is not None}


def describe_limits(policy: Policy) -> dict[str, str]:
    descriptions = {}
    for evaluator, metric, bound in _list_bounds(policy):
        limits = [f"{direction} {limit:g}" for direction, limit in _get_limits(bound).items()]
        descriptions[f"{METRICS[metric].label} ({evaluator})"] = ", ".join(limits)
    return descriptions


CRITERION = CriterionDefinition(
    name="bounds",
    question="Are metrics within the policy's bounds?",
    failure_summary="a metric is outside the policy's bounds",
    likely_causes=[
        LikelyCause(
            description="The bound was set for another evaluator or sample size.",
            diagnostic="Real data is also outside the bound, or close to it. Set the bound from a "
            "card with the same protocol.",
        ),
        LikelyCause(
            description="The generator does not meet the bound.",
            diagnostic="Real data is well within the bound. Precision and recall show whether "
            "fidelity or diversity is too low.",
        ),
    ],
    check=check_bounds,
    describe_limits=describe_limits,
    is_omission_reported=False,  # without bounds, there is nothing to assess
)
