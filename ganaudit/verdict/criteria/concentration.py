"""Criterion: the samples are not concentrated around a few real images."""

from collections.abc import Iterator

from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import Evidence
from ganaudit.verdict.checks import CheckResult, check_relative_metrics, describe_relative_limits
from ganaudit.verdict.criteria.base import (
    ALL_POLICIES,
    MODE_COLLAPSE_CAUSE,
    CriterionDefinition,
    LikelyCause,
    LimitDefinition,
)


def check_concentration(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of each run's effective neighbour count against `limits.concentration`."""
    return check_relative_metrics(evidence, {"concentration": policy.limits.concentration})


def describe_limits(policy: Policy) -> dict[str, str]:
    return describe_relative_limits(policy, ["concentration"])


CRITERION = CriterionDefinition(
    name="concentration",
    question="Does it avoid mode collapse?",
    failure_summary="its samples collapse onto a few images",
    likely_causes=[
        MODE_COLLAPSE_CAUSE,
        LikelyCause(
            description="The samples were generated from duplicate latents, or saved more than "
            "once.",
            diagnostic="Duplicates in the sample grid are then identical, not just similar. Check "
            "how the sampling script seeds each batch.",
        ),
    ],
    check=check_concentration,
    limits=[
        LimitDefinition(
            name="concentration",
            description="Minimum effective neighbour count, as a fraction of the real reference's.",
            default=1 / 3,
        )
    ],
    describe_limits=describe_limits,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
