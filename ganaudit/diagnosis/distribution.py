"""Assess the generated distribution from logged metrics, class counts and `track` results."""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ganaudit.diagnosis.training_log import ClassCounts, TimeSeries, TrainingLog, format_value
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.schema.card import Criterion, Outcome
from ganaudit.schema.diagnosis import TrainingAssessment
from ganaudit.schema.results import SnapshotResult, TrackResult

_STANDING_ORDER = ("faulty", "open", "sound")

METRIC_LABELS = {"fid": "FID", "precision": "Precision", "recall": "Recall"}
_VALID_METRIC_RANGES = {"fid": (-0.01, 1e6), "precision": (0, 100), "recall": (0, 100)}
_SIGNIFICANT_RATIO = 4 / 3  # between two values of a metric
_MIN_EVALUATIONS = 6

_MIN_SHARE_RATIO = 0.25  # a class with less than this fraction of its expected share is missing
_MIN_EXPECTED_COUNT = 50  # below this many expected images, a shortfall may be chance

_STATE_BY_CRITERION: dict[Criterion, str] = {
    "memorisation": "copies",
    "mode_coverage": "lacks families",
    "recall": "lacks variety",
    "concentration": "lacks variety",
    "precision": "lacks fidelity",
    "finite": "non-finite",
}


def assess_distribution(log: TrainingLog, track: TrackResult | None) -> TrainingAssessment:
    """Return the worst assessment of the samples in `log` and `track`, with all observations."""
    assessments = [*_assess_logged_metrics(log), *_assess_class_coverage(log)]
    if track:
        assessments += _assess_snapshots(track)
    if not assessments:
        message = "Losses do not show fidelity, coverage or copying. Run `ganaudit track`."
        return TrainingAssessment(state="not shown", standing="open", observed=[message])
    assessments.sort(key=lambda assessment: _STANDING_ORDER.index(assessment.standing))
    observed = [message for assessment in assessments for message in assessment.observed]
    if not track:
        observed.append("Logs do not show copying.")
    return assessments[0].model_copy(update={"observed": observed})


# FID, precision and recall, as the training run itself measured them


def get_valid_metric(log: TrainingLog, metric: str) -> TimeSeries:
    """Return the in-range values of `metric` in `log`, or an empty series if most are invalid."""
    logged = log.signals.get(metric, TimeSeries())
    valid = logged[_is_in_valid_range(metric, logged)]
    return valid if 2 * len(valid) >= len(logged) else TimeSeries()


def is_fid_improving(log: TrainingLog) -> bool:
    """Return whether FID in the last 20% of `log` is 5% below its earlier smoothed minimum."""
    fid = get_valid_metric(log, "fid")
    if len(fid) < _MIN_EVALUATIONS:
        return False
    earlier_best = float(fid.slice_fraction(0, 0.8).compute_block_medians().values.min())
    return fid.slice_fraction(0.8).median < 0.95 * earlier_best


def find_decline_onset(log: TrainingLog, metric: str) -> float | None:
    """Return the step of the best `metric` in `log` if it ends significantly worse, else None.

    The final value is compared with the best rolling median of three values, to exclude outliers.
    """
    series = get_valid_metric(log, metric)
    if len(series) < _MIN_EVALUATIONS:
        return None
    cost = series.values.clip(min=1e-9) ** (1 if metric == "fid" else -1)  # lower is better
    best_cost = np.median(sliding_window_view(cost, 3), axis=1).min()
    final_cost = min(np.median(cost[-max(3, len(series) // 10) :]), np.median(cost[-3:]))
    if final_cost > _SIGNIFICANT_RATIO * best_cost:
        return float(series.steps[cost.argmin()])
    return None


def _assess_logged_metrics(log: TrainingLog) -> Iterator[TrainingAssessment]:
    for metric in METRIC_LABELS:
        logged = log.signals.get(metric, TimeSeries())
        valid = get_valid_metric(log, metric)
        if len(valid) < len(logged):
            yield _assess_invalid_values(log, metric, logged)
        if valid:
            yield _assess_metric_trend(log, metric, valid)


def _assess_metric_trend(log: TrainingLog, metric: str, series: TimeSeries) -> TrainingAssessment:
    label = METRIC_LABELS[metric]
    last_value = format_value(series.values[-1])
    extent = f"{format_count(len(series), 'evaluation')} {log.format_range(series)}"
    if len(series) < _MIN_EVALUATIONS:
        message = f"{label} ended at {last_value} ({extent}): too few to show a trend."
        return TrainingAssessment(state="not shown", standing="open", observed=[message])
    best_step = find_decline_onset(log, metric)
    if best_step is None:
        message = (
            f"{label} went from {format_value(series.values[0])} to {last_value}, with no "
            f"sustained decline ({extent})."
        )
        return TrainingAssessment(state="no decline", standing="sound", observed=[message])

    later_values = series.slice_from_step(best_step).values
    worst_value = later_values.max() if metric == "fid" else later_values.min()
    message = (
        f"{label} was best at {log.format_step(best_step)} ({format_value(later_values[0])}) and "
        f"worsened after it, as far as {format_value(worst_value)}, ending at {last_value} "
        f"({extent})."
    )
    if metric != "fid" and (improved_label := _find_improved_metric(log, best_step)):
        message += f" {improved_label} improved meanwhile, so this may be a trade-off."
        return TrainingAssessment(state="trades", standing="open", observed=[message])
    return TrainingAssessment(state="worsens", standing="faulty", observed=[message])


def _find_improved_metric(log: TrainingLog, step: float) -> str | None:
    """Return "FID" or "Recall" if that metric improved significantly after `step`, else None.

    Precision can decrease early in training because the generator's mode coverage increases.
    """
    for metric in ("fid", "recall"):
        later = get_valid_metric(log, metric).slice_from_step(step)
        if len(later) <= 3:
            continue
        start = later.values[0]
        end = later[-3:].median
        if metric == "fid" and start > _SIGNIFICANT_RATIO * end:
            return METRIC_LABELS[metric]
        if metric == "recall" and end > _SIGNIFICANT_RATIO * start:
            return METRIC_LABELS[metric]
    return None


def _assess_invalid_values(log: TrainingLog, metric: str, logged: TimeSeries) -> TrainingAssessment:
    invalid = logged[~_is_in_valid_range(metric, logged)]
    message = (
        f"{len(invalid):,} of {len(logged):,} {METRIC_LABELS[metric]} values "
        f"{log.format_range(invalid)} are impossible, such as {format_value(invalid.values.min())}"
        ". The measurement failed, which says nothing about the generator: score its snapshots "
        "with `ganaudit track`."
    )
    return TrainingAssessment(state="impossible values", standing="open", observed=[message])


def _is_in_valid_range(metric: str, series: TimeSeries) -> Array:
    low, high = _VALID_METRIC_RANGES[metric]
    return (series.values >= low) & (series.values <= high)


# Class counts of the minibatches and of the samples


class MissingClass(NamedTuple):
    """A class that is absent from the minibatches from `onset_window` to the end of the run."""

    onset_window: int
    expected_share: float


def find_missing_classes(log: TrainingLog) -> dict[int, MissingClass]:
    """Return the classes missing from the minibatches, by index in `log.counts["families"]`."""
    counts = log.counts["families"]
    window_sizes = counts.table.sum(axis=1)
    declared_proportions = compute_declared_proportions(log, counts)
    missing = {}
    for index, class_counts in enumerate(counts.table.T):
        if onset := _find_change_point(class_counts, window_sizes):
            earlier_share = class_counts[:onset].sum() / window_sizes[:onset].sum()
            missing[index] = MissingClass(onset_window=onset, expected_share=earlier_share)
        elif declared_proportions is not None:
            expected = (
                _compute_min_expected_proportions(declared_proportions)[index] * window_sizes.sum()
            )
            min_ratio = _MIN_SHARE_RATIO if _has_declared_class_sizes(log) else 0
            if expected >= _MIN_EXPECTED_COUNT and class_counts.sum() <= min_ratio * expected:
                missing[index] = MissingClass(
                    onset_window=0, expected_share=declared_proportions[index]
                )
    return missing


def compute_declared_proportions(log: TrainingLog, counts: ClassCounts) -> Array | None:
    """Return the training set's proportion of each class in `counts`, with shape (classes,).

    Return None if `log.declared_counts` is empty or omits a class that occurs in `counts`.
    """
    observed_names = np.array(counts.names)[counts.table.any(axis=0)]
    declared = log.declared_counts
    if not sum(declared.values()) or not declared.keys() >= set(observed_names):
        return None
    class_sizes = np.array([declared.get(name, 0) for name in counts.names], float)
    return np.asarray(class_sizes / class_sizes.sum())


def _has_declared_class_sizes(log: TrainingLog) -> bool:
    """Return whether `log.declared_counts` contains class sizes, not only 1 for each label."""
    return max(log.declared_counts.values()) > 1


def _compute_min_expected_proportions(declared_proportions: Array) -> Array:
    """Return `declared_proportions` capped at 1 / class count, to allow for balanced sampling."""
    return np.minimum(declared_proportions, 1 / len(declared_proportions))


def _find_change_point(class_counts: Array, window_sizes: Array) -> int | None:
    """Return the maximum-likelihood index of a sustained decrease in a Poisson rate, or None.

    Args:
        class_counts: The count of one class in each window, shape (windows,).
        window_sizes: The count of all classes in each window, shape (windows,).
    """
    count_before = class_counts.cumsum()[:-1]
    size_before = window_sizes.cumsum()[:-1].clip(min=1)
    count_after = class_counts.sum() - count_before
    size_after = (window_sizes.sum() - size_before).clip(min=1)
    expected_after = count_before / size_before * size_after
    is_drop = (
        (count_before >= _MIN_EXPECTED_COUNT)
        & (expected_after >= _MIN_EXPECTED_COUNT)
        & (count_after < _MIN_SHARE_RATIO * expected_after)
    )
    if not is_drop.any():
        return None
    log_likelihood = count_before * np.log(count_before.clip(min=1) / size_before)
    log_likelihood += count_after * np.log(count_after.clip(min=1) / size_after)
    onset = int(np.where(is_drop, log_likelihood, -np.inf).argmax()) + 1

    # An unshuffled loader omits each class periodically, so the drop must outlast earlier gaps.
    earlier = class_counts[:onset]
    min_counts = _MIN_SHARE_RATIO * window_sizes[:onset] * earlier.sum() / size_before[onset - 1]
    longest_gap = int(np.diff(np.flatnonzero(earlier >= min_counts), prepend=-1).max()) - 1
    return onset if len(class_counts) - onset >= max(3, 2 * longest_gap) else None


def _assess_class_coverage(log: TrainingLog) -> Iterator[TrainingAssessment]:
    """Yield an assessment of the last 10% of generated class counts in `log`.

    They are compared with the declared proportions, for each class whose expected count is at least
    `_MIN_EXPECTED_COUNT`.
    """
    counts = log.counts.get("generated")
    if not counts:
        return
    declared_proportions = compute_declared_proportions(log, counts)
    if declared_proportions is None or not _has_declared_class_sizes(log):
        return
    final = counts.slice_from_window(len(counts.steps) * 9 // 10)
    generated = final.table.sum(axis=0)
    expected = declared_proportions * final.table.sum()
    min_expected = _compute_min_expected_proportions(declared_proportions) * generated.sum()
    is_testable = expected >= _MIN_EXPECTED_COUNT
    is_absent = is_testable & (generated < _MIN_SHARE_RATIO / 2 * min_expected)
    is_underrepresented = is_testable & (generated < expected / 2)

    subject = f"The {generated.sum():,.0f} samples classified {log.format_range(final)}"
    if is_absent.any():
        names = format_list(compress(counts.names, is_absent), 5)
        message = f"{subject} contain almost none of class {names}."
        yield TrainingAssessment(state="lacks families", standing="faulty", observed=[message])
    elif is_underrepresented.any():
        names = format_list(compress(counts.names, is_underrepresented), 5)
        message = f"{subject} contain under half the real share of class {names}."
        yield TrainingAssessment(state="uneven", standing="open", observed=[message])
    elif is_testable.all():
        message = f"{subject} contain every class."
        yield TrainingAssessment(state="covers", standing="sound", observed=[message])


# Snapshots that `ganaudit track` measured independently of the training run


def get_ordered_snapshots(track: TrackResult) -> list[SnapshotResult]:
    """Return the snapshots of `track` that have `is_ordered` set, or all if none has."""
    return [snapshot for snapshot in track.snapshots if snapshot.is_ordered] or track.snapshots


def _assess_snapshots(track: TrackResult) -> Iterator[TrainingAssessment]:
    last = get_ordered_snapshots(track)[-1]
    subject = f"The last snapshot, {last.run.name},"
    if failed := _select_criteria(last, "fail"):
        message = f"{subject} fails {format_list(failed)} on the tuning split."
        observed = [message, *_describe_findings(last, failed)]
        yield TrainingAssessment(
            state=_STATE_BY_CRITERION[failed[0]], standing="faulty", observed=observed
        )
    unrecovered = [loss for loss in track.losses if loss.regained is None]
    for loss in unrecovered[:5]:
        quantity = f"Class {loss.family}" if loss.family else f"Recall ({loss.evaluator})"
        message = f"{quantity} was lost at {track.snapshots[loss.at].run.name}, and not regained."
        yield TrainingAssessment(state="worsens", standing="faulty", observed=[message])
    if passed := _select_criteria(last, "pass"):
        message = f"{subject} meets {format_list(passed)} on the tuning split."
        yield TrainingAssessment(state="no decline", standing="sound", observed=[message])
    if undecided := _select_criteria(last, "inconclusive"):
        message = f"{subject} leaves {format_list(undecided)} undecided."
        observed = [message, *_describe_findings(last, undecided)]
        yield TrainingAssessment(state="undecided", standing="open", observed=observed)


def _select_criteria(snapshot: SnapshotResult, outcome: Outcome) -> list[Criterion]:
    return [name for name in _STATE_BY_CRITERION if name in snapshot.get_criteria(outcome)]


def _describe_findings(snapshot: SnapshotResult, criteria: list[Criterion]) -> Iterator[str]:
    """Yield the finding message of each of `criteria`, without the name prefix of `snapshot`."""
    messages = {finding.criterion: finding.message for finding in snapshot.findings}
    for criterion in criteria:
        message = messages[criterion].removeprefix(f"{snapshot.run.name}: ")
        yield f"For {criterion}: {message}"
