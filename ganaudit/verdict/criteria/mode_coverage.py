"""Criterion: every class has a sufficient proportion of the samples, and sufficient recall."""

from collections.abc import Iterator
from math import sqrt

from ganaudit.runtime.formatting import format_percent
from ganaudit.schema.card import CheckValue, DataKind, Policy
from ganaudit.schema.evidence import (
    ClassMeasurements,
    Estimate,
    Evidence,
    RealReference,
    RunEvidence,
)
from ganaudit.verdict.checks import (
    CheckResult,
    check_each_run,
    check_locked_evaluators,
    compare_with_limit,
    compare_with_real_reference,
)
from ganaudit.verdict.criteria.base import (
    ALL_POLICIES,
    CriterionDefinition,
    LikelyCause,
    LimitDefinition,
)

MIN_HOLDOUT_CLASS_SIZE = 10


def check_mode_coverage(evidence: Evidence, policy: Policy) -> Iterator[CheckResult]:
    """Yield checks of each class's sample proportion and recall, for each run in `evidence`."""
    limits = policy.limits

    def check_run_mode_coverage(
        run: RunEvidence, real_reference: RealReference
    ) -> Iterator[CheckResult]:
        if not (run.modes and run.metrics and run.samples and evidence.protocol):
            return
        holdout_count = evidence.protocol.holdout
        for class_name, real_proportion in real_reference.real_shares.items():
            measurements = run.modes.families[class_name]
            real_measurements = real_reference.modes.families[class_name]
            yield _check_class_proportion(
                run, class_name, measurements, real_proportion, limits.family_share, holdout_count
            )
            for evaluator in run.metrics:
                recall = measurements.metrics.get(evaluator, {}).get("recall")
                real_recall = real_measurements.metrics.get(evaluator, {}).get("recall")
                if not (recall and real_recall):
                    yield _build_rare_class_check(run, class_name, real_proportion, holdout_count)
                    continue
                yield compare_with_real_reference(
                    evidence,
                    run,
                    subject=f"recall of {class_name} ({evaluator})",
                    estimate=recall,
                    real_estimate=real_recall,
                    fraction=limits.family_recall,
                    class_name=class_name,
                )

    yield from check_each_run(evidence, check_run_mode_coverage)
    yield from check_locked_evaluators(evidence)


def _check_class_proportion(
    run: RunEvidence,
    class_name: str,
    measurements: ClassMeasurements,
    real_proportion: Estimate,
    fraction: float,
    holdout_count: int,
) -> CheckResult:
    """Check that the proportion of `class_name` is at least `fraction` of `real_proportion`."""
    share = measurements.share
    if share is None:
        return _build_rare_class_check(run, class_name, real_proportion, holdout_count)
    limit = fraction * real_proportion.value

    # A count near 0 has almost no observed variance. The test needs the variance at the limit, or a
    # rare class that was not sampled by chance would be reported as dropped.
    variance_per_share = measurements.noise / run.samples
    shortfall = max(limit - share.value, 0)
    variance = share.se**2 + (fraction * real_proportion.se) ** 2 + shortfall * variance_per_share

    sample_sizes: dict[DataKind, int] = {"samples": run.samples}
    # Variance beyond that of the sample counts comes from the real images.
    if variance > 1.25 * max(limit, share.value) * variance_per_share:
        sample_sizes["real images"] = holdout_count
    return compare_with_limit(
        message=f"{run.name}: {class_name} is {format_percent(share.value)} of the samples, "
        f"against {format_percent(real_proportion.value)} of the training set; the limit is "
        f"{format_percent(limit)}",
        value=CheckValue(
            subject=f"share of {class_name} in {run.name}",
            estimate=share,
            limit=limit,
            holds="at least",
            yardstick=real_proportion.value,
            unit="share",
        ),
        standard_error=sqrt(variance),
        sample_sizes=sample_sizes,
        run_name=run.name,
        class_name=class_name,
    )


def _build_rare_class_check(
    run: RunEvidence, class_name: str, real_proportion: Estimate, holdout_count: int
) -> CheckResult:
    """Return an inconclusive check for `class_name`, which has too few holdout images."""
    required_count = max(
        MIN_HOLDOUT_CLASS_SIZE / max(real_proportion.value, 1e-6), 2 * holdout_count
    )
    return CheckResult(
        message=f"{run.name}: too few real images of {class_name} are held out to recognise and "
        "judge it",
        run_name=run.name,
        class_name=class_name,
        required_counts={"real images": required_count},
    )


def describe_limits(policy: Policy) -> dict[str, str]:
    share = format_percent(policy.limits.family_share)
    recall = format_percent(policy.limits.family_recall)
    return {"Each class": f"at least {share} of its real share and {recall} of real data's recall"}


CRITERION = CriterionDefinition(
    name="mode_coverage",
    question="Is every class generated?",
    failure_summary="some classes are missing or under-represented",
    likely_causes=[
        LikelyCause(
            description="The class was missing from the training batches.",
            diagnostic="It is missing from every run. Count it in the batches that the training "
            "job loads.",
        ),
        LikelyCause(
            description="It was dropped during training.",
            diagnostic="Runs drop different classes, or an earlier snapshot (`--snapshot`) still "
            "generates it.",
        ),
        LikelyCause(
            description="It is generated often enough, but with little diversity.",
            diagnostic="Under Classes, its bar is long and its recall is low.",
        ),
    ],
    check=check_mode_coverage,
    limits=[
        LimitDefinition(
            name="family_share",
            description="Minimum share of each class, as a fraction of its training share.",
            default=1 / 2,
        ),
        LimitDefinition(
            name="family_recall",
            description="Minimum recall of each class, as a fraction of the real reference's.",
            default=1 / 4,
        ),
    ],
    describe_limits=describe_limits,
    policies=ALL_POLICIES,
    supports_power_analysis=True,
)
