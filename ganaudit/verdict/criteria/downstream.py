"""Criterion: training with the samples improves a classifier's accuracy on the holdout."""

from collections.abc import Iterator

from ganaudit.runtime.formatting import format_percent
from ganaudit.schema.card import CheckValue, Policy
from ganaudit.schema.evidence import Evidence, RealReference, RunEvidence
from ganaudit.verdict.checks import CheckResult, check_each_run, compare_with_limit
from ganaudit.verdict.criteria.base import CriterionDefinition, LikelyCause


def check_downstream_utility(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield a check that the accuracy gain is above 0, for each run in `evidence`."""
    if not any(run.downstream for run in evidence.runs):
        yield CheckResult(
            message="Downstream utility was not measured. Evaluate again under this policy"
        )
        return

    def check_run_downstream(
        run: RunEvidence, real_reference: RealReference
    ) -> Iterator[CheckResult]:
        if not (run.downstream and evidence.protocol):
            return
        gain = run.downstream.gain
        yield compare_with_limit(
            message=f"{run.name}: its samples change a classifier's accuracy by "
            f"{100 * gain.value:+.1f} points, from {format_percent(run.downstream.baseline)} "
            "without them",
            value=CheckValue(
                subject=f"points of accuracy gained from {run.name}",
                estimate=gain,
                limit=0,
                holds="at least",
                unit="points",
            ),
            standard_error=gain.se,
            sample_sizes={"real images": evidence.protocol.holdout},
            run_name=run.name,
        )

    yield from check_each_run(evidence, check_run_downstream)


def describe_limits(policy: Policy) -> dict[str, str]:
    return {"Accuracy gained": "above 0"}


CRITERION = CriterionDefinition(
    name="downstream",
    question="Do samples improve a classifier?",
    failure_summary="its samples make a classifier worse",
    likely_causes=[
        LikelyCause(
            description="The samples add no information beyond the training set.",
            diagnostic="The gain is near zero in every class, even if the other criteria pass.",
        ),
        LikelyCause(
            description="The samples are mislabelled, or some classes are of low quality.",
            diagnostic="A few classes lose accuracy while the rest do not, or few samples show the "
            "requested class.",
        ),
    ],
    check=check_downstream_utility,
    describe_limits=describe_limits,
    policies=["augmentation"],
    applies_to_single_run=False,
    omission_note=("downstream utility", "whether the samples help to train a model"),
)
