"""Criterion: no weight or sample contains NaN or infinity."""

from collections.abc import Iterator

from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import Evidence
from ganaudit.verdict.checks import CheckResult
from ganaudit.verdict.criteria.base import ALL_POLICIES, CriterionDefinition, LikelyCause


def check_finite_values(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield a check that the weights and samples are finite, for each run in `evidence`."""
    for run in evidence.runs:
        if run.non_finite:
            message = f"{run.name}: {run.non_finite} hold NaN or infinity"
            yield CheckResult(message=message, p_value=0, run_name=run.name)
        elif not run.samples:
            yield CheckResult(message=f"{run.name} was not sampled", run_name=run.name)
        else:
            yield CheckResult(
                message="No NaN or infinity in weights or samples", passed=True, margin=1
            )


CRITERION = CriterionDefinition(
    name="finite",
    question="Are weights and samples finite?",
    failure_summary="its weights or samples contain NaN or infinity",
    likely_causes=[
        LikelyCause(
            description="Training diverged.",
            diagnostic="The weights contain NaN, and the losses in the training log spike. Audit "
            "an earlier snapshot with `--snapshot`, or lower the learning rate.",
        ),
        LikelyCause(
            description="The weights are finite, but sampling overflows.",
            diagnostic="Only the samples contain NaN. Check the architecture, the latent "
            "distribution and any use of half precision.",
        ),
    ],
    check=check_finite_values,
    policies=ALL_POLICIES,
)
