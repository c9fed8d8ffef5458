"""Criterion: every training run's metrics are within `seed_gap` of the median run's."""

from collections.abc import Iterator
from itertools import product
from math import hypot
from statistics import median

from ganaudit.runtime.formatting import format_number
from ganaudit.schema.card import CheckValue, Policy
from ganaudit.schema.evidence import Evidence, RealReference, RunEvidence
from ganaudit.verdict.checks import (
    CheckResult,
    check_each_run,
    check_locked_evaluators,
    compare_with_limit,
    get_limiting_sample_sizes,
)
from ganaudit.verdict.criteria.base import CriterionDefinition, LikelyCause, LimitDefinition

_COMPARED_METRICS = ("precision", "recall", "coverage")


def check_seed_variance(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Check that each run's metrics are at most `seed_gap` below the distinct runs' median."""
    if len(evidence.distinct_runs) < 2:
        yield CheckResult(
            message="One run cannot show the variance across seeds",
            required_counts={"seeds": max(policy.limits.seeds, 2)},
        )
        return
    measured_runs = [run for run in evidence.distinct_runs if run.metrics]

    def check_run_seed_variance(
        run: RunEvidence, real_reference: RealReference
    ) -> Iterator[CheckResult]:
        for evaluator, metric in product(run.metrics, _COMPARED_METRICS):
            estimate = run.metrics[evaluator][metric]
            peers = [peer_run.metrics[evaluator][metric] for peer_run in measured_runs]
            median_value = median(peer.value for peer in peers)
            limit = median_value - policy.limits.seed_gap
            subject = f"{metric} ({evaluator})"
            yield compare_with_limit(
                message=f"{run.name}: {subject} {format_number(estimate.value)}, where the median "
                f"seed has {format_number(median_value)} and the limit is {format_number(limit)}",
                value=CheckValue(
                    subject=f"{subject} of {run.name}",
                    estimate=estimate,
                    limit=limit,
                    holds="at least",
                ),
                standard_error=hypot(estimate.se, median(peer.se for peer in peers)),
                sample_sizes=get_limiting_sample_sizes(evidence),
                run_name=run.name,
            )

    yield from check_each_run(evidence, check_run_seed_variance)
    yield from check_locked_evaluators(evidence)


def describe_limits(policy: Policy) -> dict[str, str]:
    return {"Worst run": f"at most {format_number(policy.limits.seed_gap)} below the median run"}


CRITERION = CriterionDefinition(
    name="seed_variance",
    question="Is quality consistent across seeds?",
    failure_summary="its quality depends on the training seed",
    likely_causes=[
        LikelyCause(
            description="Training is unstable, and converges only for some seeds.",
            diagnostic="Train the worst seed again with a lower learning rate or a regularised "
            "discriminator. Dropping that seed would only hide the instability.",
        ),
        LikelyCause(
            description="The runs are not comparable: one stopped early or had other settings.",
            diagnostic="Compare the runs' snapshots and notes under Provenance.",
        ),
    ],
    check=check_seed_variance,
    limits=[
        LimitDefinition(
            name="seed_gap",
            description="Maximum drop in precision, recall or coverage from the median run.",
            default=0.15,
        )
    ],
    describe_limits=describe_limits,
    policies=["release", "augmentation"],
    applies_to_single_run=False,
    supports_power_analysis=True,
)
