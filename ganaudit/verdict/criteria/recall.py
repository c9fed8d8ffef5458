"""Criterion: the samples cover the real distribution, as measured by recall and coverage."""

from collections.abc import Iterator

from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import Evidence
from ganaudit.verdict.checks import (
    CheckResult,
    check_baseline_regression,
    check_relative_metrics,
    describe_relative_limits,
)
from ganaudit.verdict.criteria.base import (
    ALL_POLICIES,
    MODE_COLLAPSE_CAUSE,
    CriterionDefinition,
    LikelyCause,
    LimitDefinition,
)


def check_recall(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of recall and coverage against the real reference and `evidence.baseline`."""
    fractions = {"recall": policy.limits.recall, "coverage": policy.limits.coverage}
    yield from check_relative_metrics(evidence, fractions)
    yield from check_baseline_regression(evidence, list(fractions), policy.limits.baseline_loss)


def describe_limits(policy: Policy) -> dict[str, str]:
    return describe_relative_limits(policy, ["recall", "coverage"])


CRITERION = CriterionDefinition(
    name="recall",
    question="Do samples cover the real distribution?",
    failure_summary="it misses much of the real data's diversity",
    likely_causes=[
        MODE_COLLAPSE_CAUSE,
        LikelyCause(
            description="Whole classes were dropped.",
            diagnostic="Under Classes, a few bars are short and the rest are long. If all are "
            "equal, diversity was lost within classes.",
        ),
        LikelyCause(
            description="The samples are of too low quality, or too truncated, to cover the real "
            "images.",
            diagnostic="If precision is also low, the generator underfits. If it is high, sample "
            "again without truncation or filtering.",
        ),
    ],
    check=check_recall,
    limits=[  # fractions of the real reference's values
        LimitDefinition(
            name="recall",
            description="Minimum recall, as a fraction of the real reference's.",
            default=1 / 2,
        ),
        LimitDefinition(
            name="coverage",
            description="Minimum coverage, as a fraction of the real reference's.",
            default=1 / 2,
        ),
    ],
    describe_limits=describe_limits,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
