"""Criterion: a holdout exists, the generator was not trained on it, and its budget is respected."""

from collections.abc import Iterator

from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import Evidence, RealReference, RunEvidence
from ganaudit.verdict.checks import CheckResult, check_each_run
from ganaudit.verdict.criteria.base import ALL_POLICIES, CriterionDefinition, LikelyCause
from ganaudit.verdict.criteria.memorisation import check_copy_rate, check_near_exact_copies


def check_holdout_integrity(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks for holdout copies, an exceeded trial budget and an oversized training set.

    Copies of the tuning and audit splits are included, under the `copy_excess` limit of
    `memorisation`. Duplicates of training images were excluded from the holdout when it was locked.
    """

    def check_run_holdout_integrity(
        run: RunEvidence, real_reference: RealReference
    ) -> Iterator[CheckResult]:
        copies = run.holdout_copies
        baseline = real_reference.holdout_copies
        if copies and baseline:
            yield check_copy_rate(run, copies, baseline, "held-out", policy.limits.copy_excess)
            yield check_near_exact_copies(run, copies, baseline, "held-out", is_forbidden=False)

    if evidence.lock.holdout:
        yield from check_each_run(evidence, check_run_holdout_integrity)
    else:
        yield CheckResult(
            message="There is no holdout, so training images were used instead and the verdict "
            "cannot be pass. Train again with images held out"
        )

    trial = evidence.trial
    if trial and trial.number > trial.budget:
        message = f"This is trial {trial.number} of a budget of {trial.budget}"
        yield CheckResult(message=message, p_value=0)

    locked_count = evidence.lock.train.images
    for run in evidence.runs:
        if (run.training_images or 0) > locked_count:
            message = (
                f"{run.name}: its own records show {run.training_images:,} training images, and "
                f"the training split has {locked_count:,}, so it may have seen the holdout. Train "
                "again on the training split alone, or lock all of its training data"
            )
            yield CheckResult(message=message, margin=-1, run_name=run.name)


CRITERION = CriterionDefinition(
    name="holdout_integrity",
    question="Was the holdout kept out of training?",
    failure_summary="it has seen images that were held out",
    likely_causes=[
        LikelyCause(
            description="The generator was also trained on the holdout, tuning or audit split.",
            diagnostic="Compare the training job's data with the split given as `--train`. A "
            "split made after training is not a holdout.",
        ),
        LikelyCause(
            description="The holdout contains near-duplicates of training images, such as frames "
            "of one video.",
            diagnostic="Samples are then flagged as training copies too. Split by source and "
            "train again.",
        ),
    ],
    check=check_holdout_integrity,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
