"""Factories of synthetic evidence. The defaults pass every criterion, and a test overrides one."""

from datetime import UTC, datetime
from pathlib import Path

from ganaudit.metrics.seeds import summarize_across_seeds
from ganaudit.runtime.files import compute_digest, write_text_atomically
from ganaudit.schema.evidence import (
    MEASUREMENT_VERSION,
    ClassMeasurements,
    CopyBaseline,
    CopyStatistics,
    Estimate,
    EvaluationProtocol,
    EvaluatorIdentity,
    Evidence,
    Histogram,
    LockSummary,
    ModeStatistics,
    RealReference,
    RunEvidence,
    SplitInfo,
    TrialInfo,
)

NOW = datetime(2027, 1, 1, tzinfo=UTC)
CLASS_NAMES = ("cat", "dog")
REAL_METRICS = {
    "fid": 2.0,
    "kid": 0.0,
    "precision": 0.9,
    "recall": 0.9,
    "density": 1.0,
    "coverage": 0.96,
    "concentration": 900.0,
}


def make_estimate(value, se=0.01):
    return value if isinstance(value, Estimate) else Estimate.from_standard_error(value, se)


def make_metrics(**overrides):
    values = REAL_METRICS | overrides
    return {"classifier": {name: make_estimate(value) for name, value in values.items()}}


def make_copy_statistics(flagged=4, near_exact=0, searched=2000):
    return CopyStatistics(
        searched=searched,
        flagged=flagged,
        near_exact=near_exact,
        originals=flagged,
        distances=Histogram(counts=[0] * 10 + [searched] + [0] * 89, median=0.105),
    )


def make_class_measurements(share, recall=0.9):
    return ClassMeasurements(
        share=None if share is None else make_estimate(share),
        noise=1,
        metrics={"classifier": {"precision": make_estimate(0.9), "recall": make_estimate(recall)}},
    )


def make_modes(class_names=CLASS_NAMES, **overrides):
    """Return balanced classes. `overrides` replaces their measurements, by class name."""
    classes = {name: make_class_measurements(1 / len(class_names)) for name in class_names}
    return ModeStatistics(
        families=classes | overrides,
        effective=make_estimate(len(class_names)),
        divergence=make_estimate(0.0),
    )


def make_run(name="seed0", **overrides):
    fields = {"name": name, "kind": "weights", "path": f"{name}.pt", "digest": compute_digest(name)}
    if "non_finite" not in overrides:
        fields |= {
            "samples": 2000,
            "metrics": make_metrics(),
            "modes": make_modes(),
            "train_copies": make_copy_statistics(),
            "holdout_copies": make_copy_statistics(),
        }
    return RunEvidence(**fields | overrides)


def make_five_runs(**overrides):
    """Return the runs seed0 to seed4. `overrides` applies only to seed3."""
    return [make_run(f"seed{seed}", **(overrides if seed == 3 else {})) for seed in range(5)]


def make_evidence(*runs, class_names=CLASS_NAMES, holdout=True, **real_reference_overrides):
    split = SplitInfo(images=2000, digest=compute_digest("split"))
    copy_baseline = CopyBaseline(
        source="holdout", threshold=0.5, copies=make_copy_statistics(), duplicates=0
    )
    real_reference_fields = {
        "metrics": make_metrics(),
        "modes": make_modes(class_names),
        "real_shares": {name: make_estimate(1 / len(class_names), 0) for name in class_names},
        "agreement": {"classifier": 1.0},
        "train_copies": copy_baseline,
        "holdout_copies": copy_baseline if holdout else None,
    } | real_reference_overrides
    evaluator = EvaluatorIdentity(name="classifier", weights=compute_digest("w"), preprocessing="-")
    protocol = EvaluationProtocol(
        evaluators=[evaluator],
        size=(28, 28),
        resize="bicubic",
        compared=2000,
        holdout=2000,
        sampling_seed=0,
        precision_recall_k=3,
        density_coverage_k=5,
    )
    lock = LockSummary(
        digest=compute_digest("lock"),
        created=NOW,
        made_by_this_audit=False,
        train=split,
        holdout=split if holdout else None,
        set_aside=0,
        family_source="labels",
    )
    is_measured = any(run.metrics for run in runs)
    return Evidence(
        candidate="runs",
        runs=list(runs),
        across_seeds=summarize_across_seeds(runs),
        yardstick=RealReference(**real_reference_fields) if is_measured else None,
        protocol=protocol if is_measured else None,
        lock=lock,
        notes=[],
        created=NOW,
        software={"ganaudit": "0"},
        code=[],
        measurement_version=MEASUREMENT_VERSION,
    )


def make_trial(**overrides):
    fields = {"number": 3, "spent": 3, "budget": 10, "extensions": [], "entry": 3}
    return TrialInfo(**fields | overrides, entry_digest=compute_digest("entry"))


def write_card(card, path="card.json"):
    write_text_atomically(Path(path), card.model_dump_json())
    return Path(path)
