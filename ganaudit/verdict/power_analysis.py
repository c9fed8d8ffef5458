"""Find the criteria that are undecidable at given sample sizes, even for an ideal generator.

The criteria are run on simulated evidence: the metrics, class proportions and copy counts of
samples from the real distribution, with no classification errors.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from math import sqrt

from ganaudit.runtime.formatting import format_list
from ganaudit.schema.card import Criterion, Policy
from ganaudit.schema.evidence import (
    MEASUREMENT_VERSION,
    REQUIRED_METRICS,
    ClassMeasurements,
    CopyBaseline,
    CopyStatistics,
    Estimate,
    EvaluationProtocol,
    Evidence,
    Histogram,
    LockSummary,
    ModeStatistics,
    RealReference,
    RunEvidence,
    SplitInfo,
)
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.judgement import describe_requirements, judge_criterion, list_criteria

_TYPICAL_REAL_SCORE = 0.8  # the approximate precision and recall of real data
_EVALUATOR_NAME = "any evaluator"


@dataclass(frozen=True)
class PowerAnalysisInput:
    """The sample counts, false-positive rate and class proportions of a planned audit."""

    runs: list[RunEvidence]  # unmeasured, but with their sample counts
    train_count: int
    holdout_count: int | None  # None if there is no holdout
    comparison_count: int  # the real images that samples are compared with, usually the holdout
    real_reference_count: int
    calibration_count: int  # the real images that calibrate the copy threshold
    chance_rate: float  # the fraction of those that the threshold flags
    class_shares: dict[str, float]


def find_undecidable_criteria(sizes: PowerAnalysisInput, policy: Policy) -> dict[Criterion, str]:
    """Return the criteria of `policy` that cannot pass with `sizes`, each with its requirements.

    The findings' own messages are not used, because the measurements in them are simulated.
    """
    evidence = _simulate_evidence(sizes)
    messages = {}
    for name in list_criteria(evidence, policy):
        if not CRITERIA[name].supports_power_analysis:
            continue
        finding = judge_criterion(name, evidence, policy)
        if finding.outcome == "pass":
            continue
        sentences = [
            check.message
            for check in CRITERIA[name].check(evidence, policy)
            if not check.passed and not check.required_counts
        ]
        if finding.needs:
            classes = f", for {format_list(finding.families)}" if finding.families else ""
            sentences.append(f"It would take {describe_requirements(finding.needs)}{classes}")
        messages[name] = " ".join(f"{sentence}." for sentence in sentences)
    return messages


def _simulate_evidence(sizes: PowerAnalysisInput) -> Evidence:
    compared_count = min(sizes.real_reference_count, *(run.samples for run in sizes.runs))
    score = _estimate_proportion(_TYPICAL_REAL_SCORE, min(compared_count, sizes.comparison_count))
    metrics = {_EVALUATOR_NAME: dict.fromkeys(REQUIRED_METRICS, score)}
    chance_count = max(1, round(sizes.chance_rate * sizes.calibration_count))

    runs = []
    for run in sizes.runs:
        flagged_count = round(run.samples * chance_count / sizes.calibration_count)
        copies = _simulate_copy_statistics(run.samples, flagged_count)
        measurements = {
            "metrics": metrics,
            "train_copies": copies,
            "holdout_copies": copies,
            "modes": _simulate_mode_statistics(sizes, run.samples),
        }
        runs.append(run.model_copy(update=measurements))

    copy_baseline = CopyBaseline(
        source="holdout",
        threshold=0,
        copies=_simulate_copy_statistics(sizes.calibration_count, chance_count),
        duplicates=0,
    )
    real_reference = RealReference(
        metrics=metrics,
        modes=_simulate_mode_statistics(sizes, sizes.real_reference_count),
        real_shares={
            name: Estimate.from_standard_error(share, 0)
            for name, share in sizes.class_shares.items()
        },
        agreement={},
        train_copies=copy_baseline,
        holdout_copies=copy_baseline,
    )
    now = datetime.now(UTC)
    lock = LockSummary(
        digest="",
        created=now,
        made_by_this_audit=False,
        train=SplitInfo(images=sizes.train_count, digest=""),
        holdout=SplitInfo(images=sizes.holdout_count, digest="") if sizes.holdout_count else None,
        set_aside=0,
        family_source="labels",
    )
    # The criteria read only these two fields of the protocol.
    protocol = EvaluationProtocol.model_construct(
        compared=compared_count, holdout=sizes.comparison_count
    )  # type: ignore[call-arg]
    return Evidence(
        candidate="",
        runs=runs,
        across_seeds={},
        yardstick=real_reference,
        protocol=protocol,
        lock=lock,
        notes=[],
        created=now,
        software={},
        measurement_version=MEASUREMENT_VERSION,
    )


def _simulate_mode_statistics(sizes: PowerAnalysisInput, image_count: int) -> ModeStatistics:
    classes = {}
    for name, share in sizes.class_shares.items():
        is_identifiable = share * (sizes.comparison_count + sizes.real_reference_count) >= 2
        recall = _estimate_proportion(_TYPICAL_REAL_SCORE, max(share * sizes.comparison_count, 1))
        classes[name] = ClassMeasurements(
            share=_estimate_proportion(share, image_count) if is_identifiable else None,
            noise=1,
            metrics={_EVALUATOR_NAME: {"recall": recall}},
        )
    zero = Estimate.from_standard_error(0, 0)
    return ModeStatistics(families=classes, effective=zero, divergence=zero)


def _simulate_copy_statistics(searched_count: int, flagged_count: int) -> CopyStatistics:
    return CopyStatistics(
        searched=searched_count,
        flagged=flagged_count,
        near_exact=0,
        originals=flagged_count,
        distances=Histogram(counts=[], median=0),
    )


def _estimate_proportion(proportion: float, count: float) -> Estimate:
    """Return `proportion` with the binomial standard error of `count` observations."""
    standard_error = sqrt(proportion * (1 - proportion) / count)
    return Estimate.from_standard_error(proportion, standard_error, floor=0, ceiling=1)
