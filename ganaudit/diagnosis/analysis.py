"""Assemble the `Diagnosis` of a training log: assessments, causes, summary and plots."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from ganaudit.diagnosis.causes import compute_overfitting_gap, detect_causes
from ganaudit.diagnosis.distribution import (
    METRIC_LABELS,
    assess_distribution,
    compute_declared_proportions,
    find_decline_onset,
    find_missing_classes,
    get_valid_metric,
)
from ganaudit.diagnosis.stability import (
    assess_loss_dynamics,
    assess_numerical_stability,
    describe_recoveries,
)
from ganaudit.diagnosis.training_log import TimeSeries, TrainingLog
from ganaudit.schema.diagnosis import (
    Aspect,
    Diagnosis,
    DiagnosticPlot,
    FailureCause,
    Point,
    TrainingAssessment,
)
from ganaudit.schema.results import TrackResult

logger = logging.getLogger(__name__)

MAX_PLOT_POINTS = 150
_MAX_PLOTTED_CLASSES = 8

# Plot title -> line label -> signal.
_SIGNAL_PLOTS = {
    "Losses": {"generator": "generator_loss", "discriminator": "critic_loss"},
    "FID, as logged in training": {"FID": "fid"},
    "Precision and recall, as logged": {"precision": "precision", "recall": "recall"},
    "Discriminator scores": {
        "generated": "fake_score",
        "real": "real_score",
        "validation": "validation_score",
    },
    "Discriminator accuracy": {
        "generated": "fake_accuracy",
        "real": "real_accuracy",
        "validation": "validation_accuracy",
    },
    "Gradient norms": {"generator": "generator_gradient", "discriminator": "critic_gradient"},
    "Relative change of the weights": {
        "generator": "generator_movement",
        "discriminator": "critic_movement",
    },
    "Share of flipped labels": {"labels": "contrary_labels"},
    "Probability of augmentation": {"augmentation": "augmentation"},
}


def diagnose_log(log: TrainingLog, track: TrackResult | None = None) -> Diagnosis:
    """Return the `Diagnosis` of one training run.

    Args:
        log: The run's merged log.
        track: The results of `ganaudit track` for the same run, if there are any.
    """
    causes = detect_causes(log, track)
    assessments: dict[Aspect, TrainingAssessment] = {
        "numerical": assess_numerical_stability(log),
        "dynamical": assess_loss_dynamics(log, causes),
        "distributional": assess_distribution(log, track),
    }
    logger.info("Diagnosed %d signals and found %d causes", len(log.signals), len(causes))
    best_fid_step = find_decline_onset(log, "fid")
    marked_steps: list[float] = [cause.step for cause in causes if cause.step is not None]
    if best_fid_step is not None:
        marked_steps.append(best_fid_step)
    return Diagnosis(
        summary=_build_summary(log, assessments, causes, best_fid_step),
        sources=[*log.sources, "the results of `track`"] if track else log.sources,
        unit=log.unit,
        claims=assessments,
        causes=causes,
        recoveries=describe_recoveries(log),
        unseen=list(_list_undetectable_causes(log, track)),
        notes=log.notes,
        plots=[*_plot_signals(log, marked_steps), *_plot_class_proportions(log, marked_steps)],
    )


def _build_summary(
    log: TrainingLog,
    assessments: dict[Aspect, TrainingAssessment],
    causes: list[FailureCause],
    best_fid_step: float | None,
) -> str:
    faults = [
        f"{aspect}: {assessment.state}"
        for aspect, assessment in assessments.items()
        if assessment.standing == "faulty"
    ]
    if causes:
        cause = causes[0]
        title = "The training is non-finite" if cause.mechanism == "overflow" else cause.title
        onset = "" if cause.step is None else f", from {log.format_step(cause.step)}"
        summary = f"{title}{onset}."
    elif faults:
        summary = f"The log shows a fault ({'; '.join(faults)}), but not its cause."
    else:
        summary = "The log shows no fault in the training."
    if best_fid_step is not None:
        summary += f" FID worsens after {log.format_step(best_fid_step)}."
    if len(get_valid_metric(log, "fid")) < len(log.signals.get("fid", ())):
        summary += " The log contains impossible FID values."
    return summary


def _list_undetectable_causes(log: TrainingLog, track: TrackResult | None) -> Iterator[str]:
    """Yield each cause that `log` and `track` cannot detect, with the signal that it requires."""
    if "families" not in log.counts:
        yield "a class missing from the minibatches (class counts)"
    elif compute_declared_proportions(log, log.counts["families"]) is None:
        yield "a class missing from the very start (the recorder's `families`)"
    if len(log["contrary_labels"]) < max(len(log["real_score"]) / 2, 1):
        yield "corrupted labels (contrary_labels)"
    if not (log["critic_movement"] and log["generator_movement"]):
        yield "a frozen discriminator (critic_movement)"
    if compute_overfitting_gap(log) is None:
        yield "an overfitted discriminator (validation_score)"
    if "generated" not in log.counts and not track:
        yield "mode hopping (generated class counts, or `ganaudit track`)"


def _plot_signals(log: TrainingLog, marked_steps: Sequence[float]) -> Iterator[DiagnosticPlot]:
    for title, signals in _SIGNAL_PLOTS.items():
        lines = {
            label: get_valid_metric(log, signal) if signal in METRIC_LABELS else log[signal]
            for label, signal in signals.items()
        }
        if any(line.values.any() for line in lines.values()):
            yield build_plot(title, log.unit, lines, marked_steps)


def _plot_class_proportions(
    log: TrainingLog, marked_steps: Sequence[float]
) -> Iterator[DiagnosticPlot]:
    """Yield plots of the class proportions in `log`: missing classes first, then the rarest."""
    for key, location in (("families", "in the minibatches"), ("generated", "among the samples")):
        counts = log.counts.get(key)
        if not counts:
            continue
        shares = counts.table / counts.table.sum(axis=1, keepdims=True).clip(min=1)
        missing = list(find_missing_classes(log)) if key == "families" else []
        rarest_first = shares[len(shares) // 2 :].mean(axis=0).argsort()
        indices = list(dict.fromkeys([*missing, *rarest_first]))[:_MAX_PLOTTED_CLASSES]
        lines = {
            counts.names[index]: TimeSeries(counts.steps, shares[:, index]) for index in indices
        }
        subject = "Rarest class shares" if len(indices) < len(counts.names) else "Class shares"
        yield build_plot(
            f"{subject} {location}", log.unit, lines, marked_steps, max_points=60, linear=True
        )


def build_plot(
    title: str,
    x_label: str,
    lines: dict[str, TimeSeries],
    marked_steps: Sequence[float] = (),
    max_points: int = MAX_PLOT_POINTS,
    linear: bool = False,
) -> DiagnosticPlot:
    """Return a `DiagnosticPlot` of `lines`, downsampled to block medians.

    Args:
        title: The chart's title.
        x_label: What the horizontal axis counts.
        lines: Finite series by label. Empty ones are omitted, and at least one must not be empty.
        marked_steps: Positions on the horizontal axis to mark.
        max_points: The maximum number of points in each line.
        linear: Force a linear scale. Otherwise, positive values that span a factor of over 300
            get a logarithmic scale.
    """
    downsampled = {
        label: line.compute_block_medians(max_points, min_size=1)
        for label, line in lines.items()
        if line
    }
    values = np.concatenate([line.values for line in downsampled.values()])
    return DiagnosticPlot(
        title=title,
        across=x_label,
        lines={label: _round_points(line) for label, line in downsampled.items()},
        logarithmic=bool(not linear and 0 < 300 * values.min() < values.max()),
        marks=sorted(set(marked_steps)),
    )


def _round_points(line: TimeSeries) -> list[Point]:
    points = zip(line.steps, line.values.round(30), strict=True)
    return [(float(f"{step:.9g}"), float(f"{value:.4g}")) for step, value in points]
