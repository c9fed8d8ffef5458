"""Criterion: the samples are realistic, as measured by k-nearest-neighbour precision."""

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
    CriterionDefinition,
    LikelyCause,
    LimitDefinition,
)


def check_precision(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of precision against the real reference and `evidence.baseline`, if set."""
    yield from check_relative_metrics(evidence, {"precision": policy.limits.precision})
    yield from check_baseline_regression(evidence, ["precision"], policy.limits.baseline_loss)


def describe_limits(policy: Policy) -> dict[str, str]:
    return describe_relative_limits(policy, ["precision"])


CRITERION = CriterionDefinition(
    name="precision",
    question="Do samples look real?",
    failure_summary="too many samples look unrealistic",
    likely_causes=[
        LikelyCause(
            description="The generator is too small, or undertrained.",
            diagnostic="Audit an earlier snapshot with `--snapshot`. If precision was still "
            "rising, train longer and average the weights.",
        ),
        LikelyCause(
            description="It is sampled with other settings than it was trained with.",
            diagnostic="Compare the samples of `--dry-run` with some saved during training. If "
            "they differ, check the latent, pixel range and mode in each run's notes.",
        ),
        LikelyCause(
            description="The evaluator is sensitive to a feature that is irrelevant in this "
            "domain.",
            diagnostic="Measure with a second `--evaluator`. A real defect appears under both.",
        ),
    ],
    check=check_precision,
    limits=[
        LimitDefinition(
            name="precision",
            description="Minimum precision, as a fraction of the real reference's.",
            default=2 / 3,
        )
    ],
    describe_limits=describe_limits,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
