"""Render the result of `track`: a table for the terminal, and a page of curves."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, pairwise

from rich.console import RenderableType

from ganaudit.metrics.registry import METRICS
from ganaudit.report import tables
from ganaudit.report.charts import LogScaleCurve, SnapshotCurve
from ganaudit.report.html import render_page
from ganaudit.report.terminal import join_paragraphs, render_table, render_text
from ganaudit.runtime.formatting import format_count, format_list, format_number, format_percent
from ganaudit.schema.card import COPY_CRITERIA
from ganaudit.schema.evidence import REQUIRED_METRICS, CopyStatistics, Estimate, RunEvidence
from ganaudit.schema.results import DiversityLoss, TrackResult

_TABLE_METRICS = ("fid", "precision", "recall", "coverage")
_PLOTTED_METRICS = ("precision", "recall", "coverage", "concentration", "fid", "kid")
_MAX_LISTED_SKIPPED_FILES = 5
_MAX_NAME_WIDTH = 16
_MIN_LABEL_SPACING = 18  # percent of a chart's width


def render_track_summary(track: TrackResult) -> RenderableType:
    """Render `track` for the terminal, with the metrics of the first evaluator only."""
    evaluator = next(iter(track.yardstick.metrics))
    skipped_notes = [
        f"Skipped {file.path}, which may be incomplete: {file.reason}" for file in track.skipped
    ]
    if len(skipped_notes) > _MAX_LISTED_SKIPPED_FILES:
        skipped_notes = skipped_notes[:_MAX_LISTED_SKIPPED_FILES]
        skipped_notes.append(f"The page lists all {len(track.skipped):,} that were skipped.")
    snapshot = track.recommended_snapshot
    headline = f"Recommended: {snapshot.run.path}" if snapshot else "No snapshot can be recommended"
    return join_paragraphs(
        [render_text(_describe_scope(track), "bold")],
        [
            render_table(_build_snapshot_table(track, evaluator)),
            render_text(f"{evaluator}: {_describe_sample_sizes(track)}.", "dim"),
        ],
        map(render_text, describe_diversity_losses(track)),
        map(render_text, [*skipped_notes, *track.notes]),
        [render_text(f"{headline}.", "bold"), render_text(track.recommendation.reason)],
    )


def render_track_page(track: TrackResult) -> str:
    """Render `track` as HTML, with curves of the metrics, class proportions and copy rate."""
    x_positions = _compute_x_positions(track)
    return render_page(
        "track.html",
        track=track,
        scope=_describe_scope(track),
        sample_sizes=_describe_sample_sizes(track),
        loss_descriptions=list(describe_diversity_losses(track)),
        table_metrics=_TABLE_METRICS,
        labelled_indices=_select_labelled_indices(x_positions),
        metric_curves={
            evaluator: _build_metric_curves(track, x_positions, evaluator)
            for evaluator in track.yardstick.metrics
        },
        class_curves=_build_class_curves(track, x_positions),
        copy_curve=_build_copy_curve(track, x_positions),
    )


def describe_snapshot_status(track: TrackResult, index: int) -> str:
    """Return a status label of at most three words for `track.snapshots[index]`."""
    snapshot = track.snapshots[index]
    if index == track.recommendation.snapshot:
        return "BEST, BUT FAILS" if snapshot.verdict == "fail" else "RECOMMENDED"
    if index in track.recommendation.barred:
        if snapshot.run.non_finite:
            return "not finite"
        return "copies" if set(COPY_CRITERIA) & set(snapshot.get_criteria("fail")) else "may copy"
    if losses := [loss for loss in track.losses if loss.at == index]:
        return "recall lost" if any(loss.family is None for loss in losses) else "class lost"
    return snapshot.verdict


def describe_diversity_losses(track: TrackResult) -> Iterator[str]:
    """Yield a sentence for each of `track.losses`, with class losses grouped by snapshot."""
    groups = groupby(track.losses, key=lambda loss: (loss.at, loss.family is None))
    for (index, is_recall), group in groups:
        name = track.snapshots[index].run.name
        losses = list(group)
        if is_recall or len(losses) == 1:
            for loss in losses:
                recovery = _describe_recovery(track, [loss])
                yield f"At {name}, {_describe_diversity_loss(loss)}{recovery}."
        else:
            class_names = format_list(str(loss.family) for loss in losses)
            recovery = _describe_recovery(track, losses)
            yield f"At {name}, {len(losses)} classes were lost: {class_names}{recovery}."


def _describe_diversity_loss(loss: DiversityLoss) -> str:
    if loss.family is None:
        return (
            f"recall ({loss.evaluator}) fell from {format_number(loss.before)} to "
            f"{format_number(loss.after)}"
        )
    return (
        f"{loss.family} fell from {format_percent(loss.before)} of the samples to "
        f"{format_percent(loss.after)}"
    )


def _describe_recovery(track: TrackResult, losses: list[DiversityLoss]) -> str:
    indices = [loss.regained for loss in losses if loss.regained is not None]
    if not indices:
        return ""
    subject = "" if len(indices) == len(losses) else f"{len(indices)} of them "
    return f"; {subject}recovered by {track.snapshots[max(indices)].run.name}"


def _describe_scope(track: TrackResult) -> str:
    snapshots = format_count(len(track.snapshots), "snapshot")
    return (
        f"{snapshots} of {track.name!r} on the tuning split, under the {track.policy.name} policy"
    )


def _describe_sample_sizes(track: TrackResult) -> str:
    return f"{track.protocol.compared:,} samples against {track.protocol.holdout:,} tuning images"


def _build_snapshot_table(track: TrackResult, evaluator: str) -> tables.TextTable:
    def format_cells(metrics: dict[str, Estimate], copies: CopyStatistics | None) -> list[str]:
        copy_rate = format_percent(copies.flagged / copies.searched) if copies else tables.MISSING
        return [*(tables.format_estimate(metrics.get(key)) for key in _TABLE_METRICS), copy_rate]

    rows = []
    for index, snapshot in enumerate(track.snapshots):
        run = snapshot.run
        name = run.name
        if len(name) > _MAX_NAME_WIDTH:
            name = f"…{name[1 - _MAX_NAME_WIDTH :]}"
        cells = format_cells(run.metrics.get(evaluator, {}), run.train_copies)
        rows.append([name, *cells, describe_snapshot_status(track, index)])

    real_reference = track.yardstick
    cells = format_cells(real_reference.metrics[evaluator], real_reference.train_copies.copies)
    rows.append(["Real data", *cells, ""])
    header = ["Snapshot", *map(tables.get_metric_label, _TABLE_METRICS), "Copies", "Result"]
    return tables.TextTable(header=header, rows=rows)


def _compute_x_positions(track: TrackResult) -> dict[int, float]:
    """Return the x coordinate in percent of each plotted snapshot of `track`, by index.

    The axis is the last number in the file names that increases throughout, such as the step. If
    there is none, the snapshots are evenly spaced.
    """
    steps = {
        index: snapshot.steps
        for index, snapshot in enumerate(track.snapshots)
        if snapshot.is_ordered
    }
    steps = steps or {index: [] for index in range(len(track.snapshots))}
    columns = reversed(list(zip(*steps.values(), strict=False)))
    increasing_columns = (column for column in columns if all(a < b for a, b in pairwise(column)))
    x_values = next(increasing_columns, range(len(steps)))
    x_range = x_values[-1] - x_values[0]
    return {
        index: round(3 + 94 * (x - x_values[0]) / x_range, 1) if x_range else 50
        for index, x in zip(steps, x_values, strict=True)
    }


def _select_labelled_indices(x_positions: dict[int, float]) -> list[int]:
    """Return the indices in `x_positions` that are `_MIN_LABEL_SPACING` apart, from the last."""
    indices: list[int] = []
    for index in reversed(x_positions):
        if not indices or x_positions[indices[-1]] - x_positions[index] >= _MIN_LABEL_SPACING:
            indices.append(index)
    return indices


def _build_metric_curves(
    track: TrackResult, x_positions: dict[int, float], evaluator: str
) -> list[SnapshotCurve]:
    recall_losses = tuple(loss.at for loss in track.losses if loss.evaluator == evaluator)
    curves = []
    for metric in _PLOTTED_METRICS:
        info = METRICS[metric]
        real_value = track.yardstick.metrics[evaluator][metric].value
        limit = None
        if metric in REQUIRED_METRICS:
            limit = getattr(track.policy.limits, metric) * real_value
        curve_class = LogScaleCurve if metric == "fid" else SnapshotCurve
        curve = curve_class(
            title=tables.format_metric_name(metric, evaluator),
            description=f"{info.better.capitalize()} is better: {info.meaning}",
            x_positions=x_positions,
            estimates=_collect_estimates(
                track, x_positions, partial(_get_metric, evaluator, metric)
            ),
            real_value=real_value,
            limit=limit,
            loss_indices=recall_losses if metric == "recall" else (),
        )
        curves.append(curve)
    return curves


def _build_class_curves(track: TrackResult, x_positions: dict[int, float]) -> list[SnapshotCurve]:
    """Return a proportion curve for each class in `track`.

    Classes with a diversity loss come first, then ascending ratio of final to real proportion.
    """
    curves = [
        SnapshotCurve(
            title=class_name,
            x_positions=x_positions,
            estimates=_collect_estimates(
                track, x_positions, partial(_get_class_proportion, class_name)
            ),
            real_value=real_share.value,
            limit=track.policy.limits.family_share * real_share.value,
            loss_indices=tuple(loss.at for loss in track.losses if loss.family == class_name),
            is_share=True,
        )
        for class_name, real_share in track.yardstick.real_shares.items()
    ]

    def get_sort_key(curve: SnapshotCurve) -> tuple[bool, float]:
        final_share = curve.estimates[max(curve.estimates)].value if curve.estimates else 0
        return not curve.loss_indices, final_share / max(curve.real_value, 1e-9)

    return sorted(curves, key=get_sort_key)


def _build_copy_curve(track: TrackResult, x_positions: dict[int, float]) -> SnapshotCurve:
    real_copies = track.yardstick.train_copies.copies
    return SnapshotCurve(
        title="Samples flagged as training copies",
        description="Lower is better: a few real images are flagged by chance",
        x_positions=x_positions,
        estimates=_collect_estimates(track, x_positions, _get_copy_rate),
        real_value=real_copies.flagged / real_copies.searched,
        is_share=True,
    )


def _collect_estimates(
    track: TrackResult,
    x_positions: dict[int, float],
    get_estimate: Callable[[RunEvidence], Estimate | None],
) -> dict[int, Estimate]:
    """Return `get_estimate` of each plotted snapshot that was measured, by index."""
    estimates = {}
    for index in x_positions:
        run = track.snapshots[index].run
        if run.metrics and (estimate := get_estimate(run)):
            estimates[index] = estimate
    return estimates


def _get_metric(evaluator: str, metric: str, run: RunEvidence) -> Estimate:
    return run.metrics[evaluator][metric]


def _get_class_proportion(class_name: str, run: RunEvidence) -> Estimate | None:
    return run.modes.families[class_name].share if run.modes else None


def _get_copy_rate(run: RunEvidence) -> Estimate | None:
    copies = run.train_copies
    return Estimate.from_standard_error(copies.flagged / copies.searched, 0) if copies else None
