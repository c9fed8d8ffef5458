"""Detect the likely causes of a training failure, each with its confirming test and remedy.

A detector returns a `FailureCause` only if the log contains evidence for it.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ganaudit.diagnosis.distribution import (
    find_missing_classes,
    get_ordered_snapshots,
    is_fid_improving,
)
from ganaudit.diagnosis.stability import find_numerical_failure
from ganaudit.diagnosis.training_log import (
    ClassCounts,
    TimeSeries,
    TrainingLog,
    format_signal_names,
    format_value,
)
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.formatting import format_count, format_list, format_percent
from ganaudit.schema.diagnosis import FailureCause, Mechanism
from ganaudit.schema.results import TrackResult

_NEAR_ZERO_LOSS = 0.05  # a discriminator at chance has a loss of 0.25 to 2, by objective
_WORSE_THAN_CHANCE_LOSS = 2.5  # under any of those objectives
_HIGH_GENERATOR_LOSS = 0.9  # the least-squares generator loss levels off at 1
_WARM_UP_STEPS = 500  # the discriminator often dominates early in training
_MAX_FROZEN_UPDATE_RATIO = 0.15  # of the discriminator's preceding weight updates
_MIN_FLIPPED_LABEL_SHARE = 0.01
_MIN_HOP_COUNT = 3


class CauseDescription(NamedTuple):
    title: str
    test: str
    remedy: str


ADVICE: dict[Mechanism, CauseDescription] = {
    "missing_family": CauseDescription(
        title="A class is missing from the minibatches",
        test="Count the labels in one pass of the data loader, without training, and compare them "
        "with the training set's.",
        remedy="Fix the sampler, filter or shard that drops it, and resume from before that step. "
        "No loss or penalty restores a class that the discriminator never sees.",
    ),
    "corrupted_labels": CauseDescription(
        title="The discriminator's labels are corrupted",
        test="Print the targets of one discriminator step: all real images should share one "
        "value, and all generated images another.",
        remedy="Fix the targets. If they are flipped on purpose to weaken the discriminator, R1 "
        "regularizes it without label noise.",
    ),
    "frozen_critic": CauseDescription(
        title="The discriminator is frozen or stale",
        test="Train a new discriminator against the last generator for a few hundred steps: it "
        "will detect the samples far better than the run's discriminator.",
        remedy="Check the discriminator's requires_grad, optimizer and schedule, and resume from "
        "before that step. If it only lags, use two time scales: a higher learning rate, or more "
        "steps, for the discriminator.",
    ),
    "overfitted_critic": CauseDescription(
        title="The discriminator has overfitted the training images",
        test="Train on half the images: the gap should open sooner. Audit the snapshots for "
        "copies too.",
        remedy="Adaptive augmentation (ADA), or more images.",
    ),
    "overpowering_critic": CauseDescription(
        title="The discriminator overpowers the generator",
        test="Resume from before that step with R1, or a quarter of the discriminator's learning "
        "rate: its loss should stay well above 0, and the samples should improve for longer.",
        remedy="Regularize the discriminator with R1, WGAN-GP or spectral normalization, so that "
        "its gradient still points towards the data. Use the non-saturating generator loss.",
    ),
    "mode_hopping": CauseDescription(
        title="The generator hops between modes",
        test="Sample the same latents from consecutive snapshots: their classes will change "
        "together.",
        remedy="Two time scales let the discriminator keep up; extragradient and unrolling damp "
        "the rotation; packing lets the discriminator detect low diversity. `ganaudit lab` "
        "compares them.",
    ),
    "overflow": CauseDescription(
        title="The arithmetic overflowed",
        test="Repeat the last steps in float32, under torch.autograd.detect_anomaly().",
        remedy="Resume from before that step. Compute losses from logits, lower the learning "
        "rates, and bound the discriminator's gradient with R1.",
    ),
}


def detect_causes(log: TrainingLog, track: TrackResult | None) -> list[FailureCause]:
    """Return the causes detected in `log` and `track`, with root causes first."""
    causes = [
        detect_missing_class(log),
        detect_corrupted_labels(log),
        detect_frozen_discriminator(log),
        detect_overfitted_discriminator(log),
        detect_overpowering_discriminator(log),
        detect_mode_hopping(log),
        detect_overflow(log),
    ]
    if track and "generated" not in log.counts:
        causes.append(detect_mode_hopping_in_snapshots(track))
    return [cause for cause in causes if cause]


def detect_missing_class(log: TrainingLog) -> FailureCause | None:
    """Return a `FailureCause` for the first class that is missing from the minibatches of `log`."""
    if "families" not in log.counts or not (missing := find_missing_classes(log)):
        return None
    counts = log.counts["families"]
    class_index = min(missing, key=lambda index: missing[index].onset_window)
    onset_window, expected_share = missing[class_index]
    after = counts.slice_from_window(onset_window)
    evidence = (
        f"Class {counts.names[class_index]} made up {after.table[:, class_index].sum():,.0f} of "
        f"{after.table.sum():,.0f} real images {log.format_range(after)}, against "
        f"{format_percent(expected_share)} {'before' if onset_window else 'of those declared'}."
    )
    caveat = ""
    if other_names := [counts.names[index] for index in missing if index != class_index]:
        evidence += f" Also missing: {format_list(other_names, 5)}."
        caveat = "An unshuffled loader that has made only one pass looks the same."
    return _build_cause("missing_family", after.steps[0], evidence, caveat)


def detect_corrupted_labels(log: TrainingLog) -> FailureCause | None:
    """Return a `FailureCause` if at least 1% of the real/fake targets in `log` are flipped."""
    shares = log["contrary_labels"]
    nonzero = shares[shares.values > 0]
    # If the signal is missing from most rows, the loss depends on more than score and label.
    if len(nonzero) < 3 or len(shares) < len(log["real_score"]) / 2:
        return None
    affected = shares[(shares.steps >= nonzero.steps[0]) & (shares.steps <= nonzero.steps[-1])]
    mean_share = affected.values.mean()
    if mean_share < _MIN_FLIPPED_LABEL_SHARE:
        return None
    evidence = (
        f"The discriminator loss pushed {format_percent(mean_share)} of images towards the wrong "
        f"label, in the {len(affected):,} batches examined {log.format_range(affected)}."
    )
    caveat = "Labels that are flipped on purpose look the same."
    return _build_cause("corrupted_labels", nonzero.steps[0], evidence, caveat)


def detect_frozen_discriminator(log: TrainingLog) -> FailureCause | None:
    """Return a `FailureCause` if, in `log`, only the generator's weights continue to be updated."""
    updates = log["critic_movement"]
    generator_updates = log["generator_movement"]
    if not (updates and generator_updates):
        return _detect_frozen_discriminator_from_losses(log)
    # Both must drop: a schedule lowers only the updates, and a late generator only the ratio.
    ratio = updates.values / generator_updates.interpolate_values(updates.steps).clip(min=1e-12)
    drop_indices = np.flatnonzero(
        _compute_sustained_decrease_mask(updates.values) & _compute_sustained_decrease_mask(ratio)
    )
    if not len(drop_indices) or len(frozen := updates[drop_indices[0] :]) < 3:
        return None
    if not frozen.median and np.count_nonzero(frozen.values) >= 3:
        return None  # the discriminator is updated less often than rows are written
    generator_after = generator_updates.slice_from_step(frozen.steps[0])
    if not generator_after or generator_after.median == 0:
        return None  # both networks have stopped
    if _find_near_zero_loss_onset(log) is not None:
        return None  # the discriminator has nothing left to learn
    change = "did not change"
    if frozen.median:
        change = f"changed by {format_value(frozen.median)} of their norm"
    evidence = (
        f"Between rows of the log {log.format_range(frozen)}, the discriminator's weights {change}"
        f", while the generator's changed by {format_value(generator_after.median)} of their norm."
    )
    return _build_cause("frozen_critic", frozen.steps[0], evidence)


def _compute_sustained_decrease_mask(values: Array) -> Array:
    """Return a boolean mask of the indices from which `values` stays below a threshold.

    The threshold is `_MAX_FROZEN_UPDATE_RATIO` times the median of the five preceding values. It is
    0 during warm-up, when weight updates always decrease quickly.
    """
    preceding = sliding_window_view(np.pad(values, (5, 0), "edge"), 5)[:-1]
    filtered = np.median(sliding_window_view(np.pad(values, 1, "edge"), 3), axis=1)
    max_following = np.maximum.accumulate(filtered[::-1])[::-1]
    is_past_warm_up = np.arange(len(values)) >= max(10, len(values) / 10)
    threshold = is_past_warm_up * _MAX_FROZEN_UPDATE_RATIO * np.median(preceding, axis=1)
    return np.asarray(max_following <= threshold)


def _detect_frozen_discriminator_from_losses(log: TrainingLog) -> FailureCause | None:
    """Return a `FailureCause` if the discriminator loss in `log` stays above chance level.

    The generator loss must decrease over the same steps.
    """
    loss = log["critic_loss"]
    generator_loss = log["generator_loss"]
    smoothed = loss.compute_block_medians()
    if len(smoothed) < 10 or not generator_loss:
        return None
    if generator_loss.slice_fraction(0, 0.5).median <= 0 or _has_negative_discriminator_loss(log):
        return None
    threshold = max(_WORSE_THAN_CHANCE_LOSS, 2 * smoothed.slice_fraction(0, 0.3).median)
    high_loss = smoothed.select_suffix_by_mask(smoothed.values > threshold)
    if len(high_loss) < 3:
        return None
    onset = high_loss.steps[0]
    before = generator_loss.slice_before_step(onset)
    after = generator_loss.slice_from_step(onset)
    if not (before and after) or after.median > 0.2 * before.median:
        return None
    evidence = (
        f"The discriminator loss rose from {format_value(loss.slice_before_step(onset).median)} to "
        f"{format_value(loss.slice_from_step(onset).median)}, worse than chance, and the generator "
        f"loss fell from {format_value(before.median)} to {format_value(after.median)}, "
        f"{log.format_range(after)}."
    )
    caveat = (
        "Losses cannot distinguish a discriminator that is not updated from one that has "
        "saturated. Record critic_movement and critic_gradient."
    )
    return _build_cause("frozen_critic", onset, evidence, caveat)


def detect_overfitted_discriminator(log: TrainingLog) -> FailureCause | None:
    """Return a `FailureCause` if the training-validation score gap in `log` grows during training.

    A gap that exists from the first step indicates a distribution shift between the two sets.
    """
    gap = compute_overfitting_gap(log)
    if gap is None:
        return None
    smoothed = gap.series.compute_block_medians(20)
    exceeding = smoothed.select_suffix_by_mask(smoothed.values >= gap.threshold)
    initial = gap.series[:3]
    if len(exceeding) < 2 or exceeding.median - initial.values.min() < 0.15:
        return None
    after = gap.series.slice_from_step(exceeding.steps[0])
    evidence = (
        f"{gap.template.format(format_percent(after.median))} {log.format_range(after)}, against "
        f"{format_percent(initial.median)} at first."
    )
    caveat = "Validation images from another source, or with other preprocessing, look the same."
    return _build_cause("overfitted_critic", exceeding.steps[0], evidence, caveat)


class OverfittingGap(NamedTuple):
    """The difference between the discriminator's scores on training and validation images."""

    series: TimeSeries
    threshold: float  # the value from which the gap counts as overfitting
    template: str  # describes a value, which is substituted as a percentage


def compute_overfitting_gap(log: TrainingLog) -> OverfittingGap | None:
    """Return the gap from the first signal in `log` of AUC, accuracy and mean score, or None."""
    if auc := log["familiarity"]:
        template = "A training image outscored a validation image in {} of pairs"
        return OverfittingGap(series=auc, threshold=0.75, template=template)

    real = log["real_accuracy"]
    validation = log["validation_accuracy"]
    if real and validation:
        gap = TimeSeries(
            validation.steps, real.interpolate_values(validation.steps) - validation.values
        )
        template = "The discriminator was {} more accurate on training than on validation images"
        return OverfittingGap(series=gap, threshold=0.3, template=template)

    real = log["real_score"]
    fake = log["fake_score"]
    validation = log["validation_score"]
    if not (real and fake and validation):
        return None
    real_scores = real.interpolate_values(validation.steps)
    margin = real_scores - fake.interpolate_values(validation.steps)
    # Where real and fake scores are not separated, the ratio would be of two noise terms.
    is_separated = margin > 3 * np.diff(real_scores, prepend=real_scores[0]).std()
    ratio = np.divide(
        real_scores - validation.values, margin, out=np.zeros(len(margin)), where=is_separated
    )
    template = "Validation images scored {} of the way from training images to generated ones"
    return OverfittingGap(
        series=TimeSeries(validation.steps, ratio), threshold=0.5, template=template
    )


def detect_overpowering_discriminator(log: TrainingLog) -> FailureCause | None:
    """Return a cause if the discriminator loss in `log` stays near 0 and FID does not improve."""
    onset = _find_near_zero_loss_onset(log)
    if onset is None or log.get_remaining_step_fraction(onset) < 0.1 or is_fid_improving(log):
        return None
    loss = log["critic_loss"].slice_from_step(onset)
    generator_loss = log["generator_loss"].slice_from_step(onset)
    is_brief = log.unit in ("step", "row") and log.last_step - onset < _WARM_UP_STEPS
    if len(loss) < 10 or is_brief or not generator_loss:
        return None
    is_high = generator_loss.median >= _HIGH_GENERATOR_LOSS
    if not (is_high or _is_generator_loss_saturated(log, generator_loss)):
        return None

    evidence = (
        f"The discriminator loss stayed near 0 (median {format_value(loss.median)}) "
        f"{log.format_range(loss)}, while the generator loss went from "
        f"{format_value(generator_loss.slice_fraction(0, 0.1).median)} to "
        f"{format_value(generator_loss.slice_fraction(0.9).median)}."
    )
    caveats = []
    if compute_overfitting_gap(log) is None:
        caveats.append(
            "This log cannot distinguish a discriminator that is too strong from one that has "
            "memorised the training images: record validation_score."
        )
    if gradient := log["generator_gradient"]:
        peak_norm = gradient.compute_block_medians(max_blocks=20, min_size=1).values.max()
        final_norm = gradient.slice_fraction(0.9).median
        outcome = "vanished" if final_norm < 0.05 * peak_norm else "did not vanish"
        evidence += (
            f" Its gradient {outcome}: {format_value(final_norm)} at the end, "
            f"{format_value(peak_norm)} at most."
        )
    else:
        caveats.append("Record generator_gradient to see whether it vanishes.")
    return _build_cause("overpowering_critic", onset, evidence, " ".join(caveats))


def _find_near_zero_loss_onset(log: TrainingLog) -> float | None:
    """Return the step from which the discriminator loss in `log` stays near 0, or None.

    If `separation` was logged, its median from that step must be at least 0.95.
    """
    smoothed = log["critic_loss"].compute_block_medians()
    near_zero = smoothed.select_suffix_by_mask(smoothed.values < _NEAR_ZERO_LOSS)
    if not near_zero or _has_negative_discriminator_loss(log):
        return None
    separation = log["separation"].slice_from_step(near_zero.steps[0])
    return None if separation and separation.median < 0.95 else float(near_zero.steps[0])


def _has_negative_discriminator_loss(log: TrainingLog) -> bool:
    """Return whether `log` has a negative discriminator loss, as a Wasserstein loss can be."""
    return bool((log["critic_loss"].values < 0).any())


def _is_generator_loss_saturated(log: TrainingLog, final_loss: TimeSeries) -> bool:
    """Return whether the minimax loss log(1 - D) in `log` rose to a `final_loss` near 0.

    The increase from about -0.69 is required because, with weight clipping, the loss is always near
    0.
    """
    values = log["generator_loss"].values
    return bool(final_loss.median > -_NEAR_ZERO_LOSS and values.max() <= 0 and values.min() < -0.3)


def detect_mode_hopping(log: TrainingLog) -> FailureCause | None:
    """Return a `FailureCause` if the dominant generated class in `log` changes repeatedly."""
    counts = log.counts.get("generated")
    if not counts:
        return None
    window_sizes = counts.table.sum(axis=1, keepdims=True).clip(min=1)
    shares = counts.table / window_sizes
    midpoint = len(shares) // 2
    mean_shares = shares[midpoint:].mean(axis=0)
    # The total variation distance from the mean shares, and its expectation from sampling alone.
    distance = np.abs(shares - mean_shares).sum(axis=1) / 2
    noise = np.sqrt(mean_shares * (1 - mean_shares) / window_sizes / (2 * np.pi)).sum(axis=1)
    is_skewed = distance > noise + 0.25

    hop_windows: list[int] = []
    dominant_class = None
    dominant_share = 0.0
    for window in np.flatnonzero(is_skewed & (counts.table.max(axis=1) >= 12)):
        if dominant_class is None or shares[window, dominant_class] < dominant_share / 4:
            if dominant_class is not None:
                hop_windows.append(int(window))
            dominant_class = shares[window].argmax()
            dominant_share = shares[window].max()
    late_hop_count = sum(window >= midpoint for window in hop_windows)
    if late_hop_count < _MIN_HOP_COUNT or is_skewed[len(shares) * 4 // 5 :].mean() < 0.5:
        return None
    top_share = np.median(shares[midpoint:].max(axis=1))
    evidence = (
        f"The most frequent class made up {format_percent(top_share)} of the samples, and changed "
        f"{format_count(late_hop_count, 'time')} "
        f"{log.format_range(counts.slice_from_window(midpoint))}."
    )
    onset = None if log.unit == "snapshot" else counts.steps[hop_windows[0]]
    return _build_cause("mode_hopping", onset, evidence)


def detect_mode_hopping_in_snapshots(track: TrackResult) -> FailureCause | None:
    """Return the result of `detect_mode_hopping` on the class proportions in `track`."""
    names = list(track.yardstick.real_shares)
    rows = []
    for snapshot in get_ordered_snapshots(track):
        run = snapshot.run
        if run.modes:
            shares = [run.modes.families[name].share for name in names]
            rows.append([max(share.value, 0) * run.samples if share else 0 for share in shares])
    if not (rows and names):
        return None
    counts = ClassCounts(steps=np.arange(1, len(rows) + 1), names=names, table=np.array(rows))
    log = TrainingLog(
        signals={}, unit="snapshot", first_step=1, last_step=len(rows), counts={"generated": counts}
    )
    return detect_mode_hopping(log)


def detect_overflow(log: TrainingLog) -> FailureCause | None:
    """Detect values that become NaN or infinite and stay so."""
    failure = find_numerical_failure(log)
    if not failure:
        return None
    evidence = (
        f"{format_signal_names(failure.signals).capitalize()} became non-finite first, at "
        f"{log.format_step(failure.step)}."
    )
    peak_loss = max((np.abs(loss.values).max() for loss in log.losses.values()), default=0)
    if peak_loss > 1e4:
        evidence += f" A loss had reached {format_value(peak_loss)}."
    caveat = ""
    if failure.step <= log.first_step:
        caveat = (
            "No finite value came before, so NaN or unscaled values in the data would look the "
            "same as a fault in the loss. Check one batch, and record real_score."
        )
    elif not log["critic_gradient"]:
        caveat = (
            "Losses cannot distinguish exploding gradients from one bad batch. Record "
            "critic_gradient."
        )
    return _build_cause("overflow", failure.step, evidence, caveat)


def _build_cause(
    mechanism: Mechanism, step: float | None, evidence: str, caveat: str = ""
) -> FailureCause:
    return FailureCause(
        mechanism=mechanism,
        step=None if step is None else round(step),
        evidence=evidence,
        doubt=caveat or None,
        **ADVICE[mechanism]._asdict(),
    )
