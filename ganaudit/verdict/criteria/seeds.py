"""Criterion: enough independent training runs were audited."""

from collections.abc import Iterator

from pydantic import PositiveInt

from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.schema.card import CheckValue, Policy
from ganaudit.schema.evidence import Estimate, Evidence
from ganaudit.verdict.checks import CheckResult
from ganaudit.verdict.criteria.base import CriterionDefinition, LikelyCause, LimitDefinition


def check_seeds(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of the distinct run count against `limits.seeds`, and of selection bias."""
    run_count = len(evidence.distinct_runs)
    required_count = policy.limits.seeds
    duplicate_runs = [run.name for run in evidence.runs if run.duplicate_of]
    unverified_runs = [run.name for run in evidence.distinct_runs if run.is_seed_declared]

    message = (
        f"{format_count(run_count, 'distinct run')}, where the policy asks for {required_count}"
    )
    if duplicate_runs:
        message += (
            f". The samples of {format_list(duplicate_runs)} largely coincide with another run's"
        )
    if unverified_runs:
        message += f". Seeds are declared, not verified, for {format_list(unverified_runs)}"
    yield CheckResult(
        message=message,
        passed=run_count >= required_count,
        value=CheckValue(
            subject="runs",
            estimate=Estimate.from_standard_error(run_count, 0),
            limit=required_count,
            holds="at least",
            unit="count",
        ),
        required_counts={"seeds": required_count},
    )

    if unverified_runs and 1 < required_count <= run_count and evidence.measurement_version < 2:
        message = (
            "This card does not show whether its runs' samples coincide. Evaluate again with the "
            "same options, which costs no trial"
        )
        yield CheckResult(message=message, margin=-1)

    tried_count = evidence.recipe.seeds_tried if evidence.recipe else None
    if tried_count and tried_count > run_count:
        message = (
            f"The recipe declares {tried_count} seeds tried, so the {run_count} selected from them "
            "are a biased sample"
        )
        yield CheckResult(message=message, margin=-1, required_counts={"seeds": tried_count})


def describe_limits(policy: Policy) -> dict[str, str]:
    return {"Runs": f"at least {policy.limits.seeds}"}


CRITERION = CriterionDefinition(
    name="seeds",
    question="Are there enough training runs?",
    failure_summary="too few runs were trained",
    likely_causes=[
        LikelyCause(
            description="Too few runs were trained to show that the result is reproducible.",
            diagnostic="Count the runs under Provenance. Train more with new seeds, and keep all "
            "of them. To judge a single checkpoint, use `--policy checkpoint`.",
        ),
        LikelyCause(
            description="Several files belong to one run: snapshots of one training, identical "
            "weights, or nearly identical weights or samples.",
            diagnostic="The notes under Provenance list the files that were found and skipped.",
        ),
    ],
    check=check_seeds,
    limits=[
        LimitDefinition(
            name="seeds",
            description="Minimum number of distinct runs.",
            default=5,
            value_type=PositiveInt,
        )
    ],
    describe_limits=describe_limits,
    policies=["release", "augmentation"],
    applies_to_single_run=False,
    supports_power_analysis=True,
    is_value_charted=False,  # only the message tells whether the seeds are verified
)
