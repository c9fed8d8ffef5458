"""Assess the stability of a training run: non-finite values, loss dynamics, spikes and resumes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ganaudit.diagnosis.training_log import (
    LOSS_SIGNALS,
    TimeSeries,
    TrainingLog,
    format_signal_names,
    format_value,
)
from ganaudit.runtime.formatting import format_count
from ganaudit.schema.diagnosis import FailureCause, Mechanism, TrainingAssessment

_MONITORED_SIGNALS = (
    *LOSS_SIGNALS,
    "real_score",
    "fake_score",
    "generator_movement",
    "critic_movement",
)
# With mixed precision these overflow occasionally by design, and the step is skipped.
_GRADIENT_SIGNALS = ("generator_gradient", "critic_gradient")

MIN_LOSS_ROWS = 20
# The Wasserstein generator loss has no fixed zero, so it is allowed to grow further.
_DIVERGENCE_FACTORS = {"discriminator": 20, "generator": 1000}
_STATE_BY_MECHANISM: dict[Mechanism, str] = {
    "frozen_critic": "one-sided",
    "overpowering_critic": "one-sided",
    "mode_hopping": "cycles",
}

_MIN_WINDOW_ROWS = 10
_MAX_REPORTED_RESUMES = 5


class NumericalFailure(NamedTuple):
    """The step from which values stay non-finite, and the signals that fail at that step."""

    step: float
    signals: list[str]


def assess_numerical_stability(log: TrainingLog) -> TrainingAssessment:
    """Return an assessment of whether the monitored signals in `log` stay finite."""
    signals = _get_monitored_signals(log)
    if not signals:
        return TrainingAssessment(
            state="not shown", standing="open", observed=["No loss was logged."]
        )
    longest = max(signals.values(), key=len)
    extent = f"{format_count(len(longest), 'row')} {log.format_range(longest)}"
    if failure := find_numerical_failure(log):
        message = f"NaN or infinite from {log.format_step(failure.step)} to the end ({extent})."
        return TrainingAssessment(state="non-finite", standing="faulty", observed=[message])

    non_finite = {name: series[~np.isfinite(series.values)] for name, series in signals.items()}
    observed = [
        f"{format_signal_names([name]).capitalize()} was NaN or infinite in "
        f"{format_count(len(series), 'row')} {log.format_range(series)}."
        for name, series in non_finite.items()
        if series
    ]
    if caveat := _describe_nan_detection_caveat(log):
        return TrainingAssessment(state="not shown", standing="open", observed=[*observed, caveat])
    if any(non_finite.get(name) for name in _MONITORED_SIGNALS):
        observed.append("It was finite at the end.")
        return TrainingAssessment(state="recovers", standing="open", observed=observed)
    subject = "All losses" if signals.keys() <= set(LOSS_SIGNALS) or observed else "All values"
    return TrainingAssessment(
        state="finite", standing="sound", observed=[f"{subject} in {extent}.", *observed]
    )


def find_numerical_failure(log: TrainingLog) -> NumericalFailure | None:
    """Return the first step from which a signal in `log` stays NaN or infinite, or None."""
    onsets = {
        name: tail.steps[0]
        for name, tail in _find_non_finite_suffixes(log).items()
        if not _is_explained_by_skipped_steps(log, name, tail)
    }
    if not onsets:
        return None
    first_step = min(onsets.values())
    signals = [name for name, step in onsets.items() if step == first_step]
    return NumericalFailure(step=first_step, signals=signals)


def _get_monitored_signals(log: TrainingLog) -> dict[str, TimeSeries]:
    names = (*_MONITORED_SIGNALS, *_GRADIENT_SIGNALS)
    return {name: log.signals[name] for name in names if name in log.signals}


def _find_non_finite_suffixes(log: TrainingLog) -> dict[str, TimeSeries]:
    """Return the non-finite suffix of each signal in `log`, of at least 3 rows for a gradient."""
    tails = {}
    for name, series in _get_monitored_signals(log).items():
        tail = series.select_suffix_by_mask(~np.isfinite(series.values))
        if len(tail) >= (3 if name in _GRADIENT_SIGNALS else 1):
            tails[name] = tail
    return tails


def _is_explained_by_skipped_steps(log: TrainingLog, name: str, tail: TimeSeries) -> bool:
    """Return whether mixed precision can explain the non-finite `tail` of the signal `name`.

    One skipped step makes the mean of a whole row non-finite. If the weights keep changing, the
    other steps were applied.
    """
    network = name.partition("_")[0]
    updates = log.signals.get(f"{network}_movement", TimeSeries()).slice_from_step(tail.steps[0])
    if updates:
        non_finite_count = len(log.signals[name]) - len(log[name])
        return bool(non_finite_count > 1 and 0 < updates.values[-1] < np.inf)
    return log.unit == "epoch" and name in _GRADIENT_SIGNALS


def _describe_nan_detection_caveat(log: TrainingLog) -> str | None:
    """Return a message if `log` is insufficient to exclude a numerical failure, else None."""
    if _find_non_finite_suffixes(log):
        return (
            "Mixed precision skips such steps, and one of them makes the mean of a whole row "
            "non-finite. Log the loss scale: if it keeps falling, every step is being skipped."
        )
    for name in LOSS_SIGNALS:
        loss = log.signals.get(name)
        if not loss:
            return (
                f"No values were found for {format_signal_names([name])}. If it has a custom "
                f"header, pass --column {name}=HEADING."
            )
        if log.last_step - loss.steps[-1] > 2 * np.diff(loss.steps).max(initial=1):
            return (
                f"{format_signal_names([name]).capitalize()} is blank after "
                f"{log.format_step(loss.steps[-1])}, though the log continues to "
                f"{log.last_step:,.0f}. pandas and spreadsheets write NaN as a blank."
            )
    return None


def assess_loss_dynamics(log: TrainingLog, causes: list[FailureCause]) -> TrainingAssessment:
    """Return an assessment of whether the losses converge, drift, oscillate, stall or diverge.

    Args:
        log: The training log.
        causes: The detected causes. Those that imply a state take precedence over the losses.
    """
    if failure := find_numerical_failure(log):
        message = f"The dynamics cannot be assessed from {log.format_step(failure.step)} on."
        if failure.step <= log.first_step:
            return TrainingAssessment(state="not shown", standing="open", observed=[message])
        return TrainingAssessment(state="diverges", standing="faulty", observed=[message])
    losses = {network: loss for network, loss in log.losses.items() if len(loss) >= MIN_LOSS_ROWS}
    if not losses:
        message = f"At least {MIN_LOSS_ROWS} rows of losses are needed."
        return TrainingAssessment(state="not shown", standing="open", observed=[message])

    observed = [_describe_loss_level(log, network, loss) for network, loss in losses.items()]
    for cause in causes:
        if state := _STATE_BY_MECHANISM.get(cause.mechanism):
            return TrainingAssessment(state=state, standing="faulty", observed=observed)
    for detect in (_detect_divergence, _detect_stall, _detect_oscillation):
        if assessment := detect(log, losses):
            return assessment
    if any(map(_is_drifting, losses.values())):
        observed.append("Drift is not a fault in itself: only samples show whether it is progress.")
        return TrainingAssessment(state="still drifts", standing="open", observed=observed)
    return TrainingAssessment(state="settles", standing="sound", observed=observed)


def _describe_loss_level(log: TrainingLog, network: str, loss: TimeSeries) -> str:
    second_half = loss.slice_fraction(0.5)
    start = format_value(second_half.slice_fraction(0, 0.25).median)
    end = format_value(second_half.slice_fraction(0.75).median)
    return f"The {network} loss went from {start} to {end} {log.format_range(second_half)}."


def _detect_divergence(
    log: TrainingLog, losses: dict[str, TimeSeries]
) -> TrainingAssessment | None:
    """Return an assessment if one of `losses` exceeds its divergence threshold until the end.

    The threshold is `_DIVERGENCE_FACTORS` times the median magnitude over the first 25% of rows.
    """
    for network, loss in losses.items():
        magnitude = TimeSeries(loss.steps, np.abs(loss.values))
        early_level = magnitude.slice_fraction(0, 0.25).median
        factor = _DIVERGENCE_FACTORS[network]
        smoothed = magnitude.compute_block_medians()
        if diverged := smoothed.select_suffix_by_mask(
            smoothed.values > factor * max(early_level, 1)
        ):
            step_range = log.format_range(magnitude.slice_from_step(diverged.steps[0]))
            message = (
                f"The {network} loss grew from {format_value(early_level)} to "
                f"{format_value(diverged.values[-1])} in magnitude, and stayed over {factor:,} "
                f"times its early level {step_range}. Lower the learning rates, or add R1."
            )
            return TrainingAssessment(state="diverges", standing="faulty", observed=[message])
    return None


def _detect_stall(log: TrainingLog, losses: dict[str, TimeSeries]) -> TrainingAssessment | None:
    """Return an assessment if the weight updates in `log` are zero, else None.

    If weight updates were not logged, test for constant `losses` instead.
    """
    updates = [log["generator_movement"], log["critic_movement"]]
    if all(updates):
        stalled = min(
            (series.select_suffix_by_mask(series.values < 1e-7) for series in updates), key=len
        )
        if len(stalled) < max(3, len(updates[0]) / 10):
            return None
        message = (
            f"Neither network's weights changed {log.format_range(stalled)}. Check the learning "
            "rates and gradients."
        )
        return TrainingAssessment(state="stalls", standing="faulty", observed=[message])
    tails = [loss.slice_fraction(0.75) for loss in losses.values()]
    if len(tails) < 2 or any(np.ptp(tail.values) > 1e-4 * abs(tail.median) for tail in tails):
        return None
    message = (
        f"Both losses are constant {log.format_range(tails[0])}. Losses cannot distinguish an "
        "equilibrium from two networks that have stopped learning: record generator_gradient and "
        "critic_movement."
    )
    return TrainingAssessment(state="stalls", standing="open", observed=[message])


def _detect_oscillation(
    log: TrainingLog, losses: dict[str, TimeSeries]
) -> TrainingAssessment | None:
    """Return an assessment if one of `losses` has a periodic autocorrelation after detrending."""
    for network, loss in losses.items():
        second_half = loss.slice_fraction(0.5).compute_block_medians(max_blocks=2000, min_size=1)
        length = len(second_half)
        if length < 2 * MIN_LOSS_ROWS:
            continue
        indices = np.arange(length)
        trend = np.polyval(np.polyfit(indices, second_half.values, 1), indices)
        residual = second_half.values - trend
        if residual.std() <= 0.1 * abs(second_half.median) + 1e-9:
            continue
        autocorrelation = np.correlate(residual, residual, "full")[length - 1 :][: length // 3]
        autocorrelation /= autocorrelation[0]
        negative_lags = np.flatnonzero(autocorrelation < -0.4)
        if len(negative_lags) and autocorrelation[negative_lags[0] :].max() > 0.5:
            peak_lag = negative_lags[0] + autocorrelation[negative_lags[0] :].argmax()
            period = second_half.steps[peak_lag] - second_half.steps[0]
            message = (
                f"The {network} loss oscillates by {format_value(residual.std())} with a period "
                f"of about {period:,.0f} {log.format_range(second_half)}. If that is not the "
                "length of an epoch or of a schedule, the networks are cycling, which R1 or "
                "extragradient damps. Record generated class counts to see whether the samples "
                "oscillate too."
            )
            return TrainingAssessment(state="cycles", standing="open", observed=[message])
    return None


def _is_drifting(loss: TimeSeries) -> bool:
    """Return whether `loss` changes over its second half by over 5% and over 6 standard errors."""
    start = loss.slice_fraction(0.5, 0.625)
    end = loss.slice_fraction(0.875)
    noise = np.median(np.abs(np.diff(loss.slice_fraction(0.5).values))) / np.sqrt(len(end))
    return bool(abs(end.median - start.median) > max(0.05 * abs(start.median), 6 * noise))


def describe_recoveries(log: TrainingLog) -> list[str]:
    """Return messages on whether the losses in `log` recovered after resumes and spikes."""
    messages = [
        _describe_resume_recovery(log, step) for step in log.resume_steps[-_MAX_REPORTED_RESUMES:]
    ]
    for network, loss in log.losses.items():
        messages.append(_describe_spike_recovery(log, network, loss))
    return [message for message in messages if message]


def _describe_resume_recovery(log: TrainingLog, step: float) -> str | None:
    if not log.losses:
        return None
    network, loss = list(log.losses.items())[-1]  # the discriminator's, if it was logged
    before = loss.slice_before_step(step)[-max(_MIN_WINDOW_ROWS, len(loss) // 20) :]
    after = loss.slice_from_step(step)
    if len(after) < _MIN_WINDOW_ROWS or 0 < len(before) < 3:
        return f"Resumed at {log.format_step(step)}, with too few rows around it to compare."

    final = after.slice_fraction(0.75)
    if not before:
        message = (
            f"Resumed from an earlier run, whose log is not here. The {network} loss went from "
            f"{format_value(after.values[0])} to {format_value(final.median)}"
        )
        stable_step = _find_recovery_step(final, after)
        if stable_step is None:
            return f"{message}."
        return f"{message}, and was stable from {log.format_step(stable_step)}."

    recovery_step = _find_recovery_step(before, after)
    subject = f"After the resume at {log.format_step(step)}, the {network} loss"
    if recovery_step is None:
        return (
            f"{subject} did not recover: {format_value(final.median)} at the end, against "
            f"{format_value(before.median)} before. Were the discriminator and both optimizers "
            "restored?"
        )
    if recovery_step == after.steps[0]:
        return f"{subject} continued as before."
    return (
        f"{subject} jumped from {format_value(before.median)} to {format_value(after.values[0])}, "
        f"and recovered by {log.format_step(recovery_step)}."
    )


class _LossSpike(NamedTuple):
    baseline: TimeSeries  # the block before the spike
    step: float
    value: float


def _describe_spike_recovery(log: TrainingLog, network: str, loss: TimeSeries) -> str | None:
    """Describe the first unrecovered spike of `loss`, else the largest. Return None if none."""
    spikes = list(_find_spikes(loss))
    if not spikes:
        return None
    recovery_steps = [
        _find_recovery_step(spike.baseline, loss.slice_from_step(spike.step)) for spike in spikes
    ]
    if None in recovery_steps:
        index = recovery_steps.index(None)
    else:
        index = int(np.argmax([abs(spike.value) for spike in spikes]))
    spike = spikes[index]
    recovery_step = recovery_steps[index]

    message = (
        f"The {network} loss spiked from {format_value(spike.baseline.median)} to "
        f"{format_value(spike.value)} at {log.format_step(spike.step)}"
    )
    if recovery_step is None and len(loss.slice_from_step(spike.step)) <= _MIN_WINDOW_ROWS:
        return f"{message}, too near the end to tell whether it recovers."
    if recovery_step is None:
        return f"{message}, and had not recovered by the end."
    message += f", and recovered by {log.format_step(recovery_step)}."
    if len(spikes) > 1:
        message += f" It also recovered from {format_count(len(spikes) - 1, 'smaller spike')}."
    return message


def _find_spikes(loss: TimeSeries) -> Iterator[_LossSpike]:
    """Yield the peak of each block of `loss` that is an outlier relative to the previous block."""
    for baseline, block in pairwise(loss.split_blocks(100, _MIN_WINDOW_ROWS)):
        deviations = np.abs(block.values - baseline.median)
        if deviations.max() > max(12 * _compute_robust_std(baseline), 2 * abs(baseline.median), 1):
            peak = deviations.argmax()
            yield _LossSpike(
                baseline=baseline, step=block.steps[peak], value=float(block.values[peak])
            )


def _find_recovery_step(baseline: TimeSeries, later: TimeSeries) -> float | None:
    """Return the first step of `later` from which 4 of 5 rows are within `baseline`'s tolerance."""
    tolerance = max(3 * _compute_robust_std(baseline), 0.2 * abs(baseline.median))
    is_near = np.abs(later.values - baseline.median) <= tolerance
    if len(is_near) < 5:
        return None
    indices = np.flatnonzero(is_near[:-4] & (np.convolve(is_near, np.ones(5), "valid") >= 4))
    return float(later.steps[indices[0]]) if len(indices) else None


def _compute_robust_std(series: TimeSeries) -> float:
    """Estimate the standard deviation of `series` from its median absolute deviation."""
    return 1.48 * float(np.median(np.abs(series.values - series.median)))
