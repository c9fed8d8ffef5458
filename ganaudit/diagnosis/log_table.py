"""Convert the rows of one log file into a `TrainingLog`, ordered by step with resumes resolved."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from ganaudit.diagnosis.training_log import (
    CLASS_COUNT_KEYS,
    LOSS_SIGNALS,
    SIGNAL_PATTERNS,
    ClassCounts,
    ColumnMap,
    Row,
    TimeSeries,
    TrainingLog,
    match_header,
    select_headers,
)
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import DataError

MAX_ROWS = 20_000_000
_MAX_COLUMNS = 10_000
_MAX_CLASSES = 25_000
_MAX_COUNT_WINDOWS = 400
_MAX_COUNT = 1e15  # of steps or images


class LogTable:
    """The recognized columns of a log file, in file order.

    Attributes:
        row_count: The number of rows read.
        columns: A series for each signal and step counter, whose `steps` are row indices.
        class_counts: For "families" and "generated", the counts by class at each row index.
        declared_counts: The class counts of the training set, from the recorder's header.
        start_steps: The `start` of each of the recorder's headers.

    Raises:
        DataError: A value is not a number, headers are ambiguous, or a size limit is exceeded.
    """

    def __init__(self, rows: Iterable[Row], columns: ColumnMap) -> None:
        self.row_count = 0
        self.declared_counts: dict[str, float] = {}
        self.start_steps: list[float] = []
        self.class_counts: dict[str, dict[int, dict[str, float]]] = defaultdict(dict)
        # Interleaved (row index, value) pairs by header.
        self._cells: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._match_header = cache(partial(match_header, columns=columns))
        for row in rows:
            self._append_row(row)
        self.columns = {
            name: TimeSeries(*np.array(self._cells[header]).reshape(-1, 2).T)
            for name, header in select_headers(self._cells, columns).items()
        }

    @property
    def has_signals(self) -> bool:
        return not self.columns.keys().isdisjoint(SIGNAL_PATTERNS)

    @property
    def primary_rows(self) -> Array:
        """The row indices of the longest loss column or, without losses, the longest signal."""
        names = [name for name in LOSS_SIGNALS if name in self.columns]
        names = names or [name for name in self.columns if name in SIGNAL_PATTERNS]
        return max((self.columns[name] for name in names), key=len).steps.astype(int)

    def infer_steps(self) -> tuple[str, Array]:
        """Return the step unit, and the step of each row as an array of shape (row_count,)."""
        step = self._forward_fill_counter("step")
        kimg = self._forward_fill_counter("kimg")
        epoch = self._forward_fill_counter("epoch")
        rows = self.primary_rows
        if kimg is not None and step is None:
            return "kimg", np.floor(kimg)  # rounded down as in the names of NVlabs' snapshots
        if kimg is not None and step is not None and np.isin(np.floor(kimg), step).all():
            return "kimg", step  # NVlabs' TensorBoard files, where kimg is logged after the losses
        if step is not None and epoch is not None:
            is_new_epoch = np.diff(epoch[rows]) > 0
            if is_new_epoch.any() and (np.diff(step[rows])[is_new_epoch] <= 0).all():
                # The step counter restarts in every epoch.
                distinct_steps = np.unique(step[rows])
                if len(distinct_steps) == 1:
                    return "epoch", epoch
                epoch_length = np.ptp(step) + np.diff(distinct_steps).min()
                return "step", step + (epoch - epoch.min()) * epoch_length
        if step is not None:
            return "step", step
        if epoch is not None and len(np.unique(epoch[rows].round())) > len(rows) / 2:
            return "epoch", epoch
        return "row", np.searchsorted(rows, np.arange(self.row_count), side="right").astype(float)

    def _append_row(self, row: Row) -> None:
        if "recorder" in row:
            self.start_steps.append(float(row.get("start", 0)))
        for header, value in row.items():
            if header == "roster" and isinstance(value, dict):
                self.declared_counts = _validate_class_counts(value)
            elif header in CLASS_COUNT_KEYS and isinstance(value, dict) and value:
                self.class_counts[header][self.row_count] = _validate_class_counts(value)
            elif value is not None and value != "" and self._match_header(header):
                self._cells[header].extend((self.row_count, _parse_value(value, header)))
        self.row_count += 1
        if self.row_count > MAX_ROWS or self._match_header.cache_info().currsize > _MAX_COLUMNS:
            raise DataError(
                f"the log exceeds the limit of {MAX_ROWS:,} rows or {_MAX_COLUMNS:,} columns at "
                f"row {self.row_count:,}. Downsample the log."
            )

    def _forward_fill_counter(self, name: str) -> Array | None:
        """Return the forward-filled column `name`, shape (row_count,), or None if absent."""
        column = self.columns.get(name)
        if not column:
            return None
        is_valid = np.abs(column.values) < _MAX_COUNT
        if not is_valid.all():
            raise DataError(
                f"the value {column.values[~is_valid][0]:g} in the {name} column is not a valid "
                f"count. Use finite values of magnitude below {_MAX_COUNT:g}."
            )
        indices = np.searchsorted(column.steps, np.arange(self.row_count), side="right") - 1
        return np.take(column.values, indices.clip(min=0))


def build_training_log(table: LogTable) -> TrainingLog:
    """Return the signals of `table` sorted by step, without the rows that a resume superseded.

    Raises:
        DataError: A step is not a valid count, or there are too many classes.
    """
    unit, row_steps = table.infer_steps()
    resume_rows = _find_resume_rows(table.primary_rows, row_steps)
    # A row is superseded if a later resume goes back to its step or an earlier one.
    rewind_steps = np.full(table.row_count, np.inf)
    rewind_steps[resume_rows - 1] = row_steps[resume_rows]
    is_current = row_steps < np.minimum.accumulate(rewind_steps[::-1])[::-1]

    signals = _build_signals(table, row_steps, is_current)
    log = TrainingLog(
        signals=signals,
        unit=unit,
        first_step=min(series.steps[0] for series in signals.values()),
        last_step=row_steps[is_current].max(),
        declared_counts=table.declared_counts,
    )
    resume_steps = {*row_steps[resume_rows], *filter(None, table.start_steps)}
    log.resume_steps = sorted(
        step for step in resume_steps if log.first_step < step <= log.last_step
    )
    if (row_steps[resume_rows] <= row_steps[table.primary_rows[0]]).any():
        log.notes.append(
            f"The step counter restarts from {log.format_step(log.first_step)}, so only the last "
            "attempt was read. If that was a resume, continue the counter (the recorder's `start`)."
        )
    for key, counts_by_row in table.class_counts.items():
        rows = sorted((row for row in counts_by_row if is_current[row]), key=row_steps.__getitem__)
        if rows:
            row_counts = [counts_by_row[row] for row in rows]
            log.counts[key] = _aggregate_class_counts(
                row_steps[rows], row_counts, table.declared_counts
            )
    return log


def _find_resume_rows(rows: Array, row_steps: Array) -> Array:
    """Return the indices in `rows` at which `row_steps` decreases, if any step repeats."""
    steps = row_steps[rows]
    if len(np.unique(steps)) == len(steps):  # no step repeats, so the rows are merely unsorted
        return rows[:0]
    return np.asarray(rows[1:][np.diff(steps) < 0])


def _build_signals(table: LogTable, row_steps: Array, is_current: Array) -> dict[str, TimeSeries]:
    """Return each signal of `table` sorted by `row_steps`, with the last value for each step."""
    signals = {}
    for name, column in table.columns.items():
        if name not in SIGNAL_PATTERNS:
            continue
        newest_first = column[is_current[column.steps.astype(int)]][::-1]
        if newest_first:
            steps, indices = np.unique(row_steps[newest_first.steps.astype(int)], return_index=True)
            signals[name] = TimeSeries(steps, newest_first.values[indices])
    if fid := signals.get("fid"):  # NVlabs' TensorBoard files repeat the last FID at every tick
        is_repeated = np.append(False, fid.values[1:] == fid.values[:-1])
        signals["fid"] = fid[~(is_repeated & np.isfinite(fid.values))]
    # NVlabs log the mean sign of the scores, which is a linear function of the accuracy.
    for image_set, correct_sign in (("real", 1), ("fake", -1)):
        if signs := signals.pop(f"{image_set}_sign", None):
            accuracy = (1 + correct_sign * signs.values) / 2
            signals[f"{image_set}_accuracy"] = TimeSeries(signs.steps, accuracy)
    return signals


def _aggregate_class_counts(
    steps: Array, row_counts: list[dict[str, float]], declared_names: Iterable[str]
) -> ClassCounts:
    """Sum consecutive `row_counts` into at most `_MAX_COUNT_WINDOWS` windows."""
    names = sorted({name for counts in row_counts for name in counts}.union(declared_names))
    if len(names) > _MAX_CLASSES:
        raise DataError(
            f"the class count {len(names):,} exceeds the limit of {_MAX_CLASSES:,}. Record class "
            "labels, not image identifiers."
        )
    index_by_name = {name: index for index, name in enumerate(names)}
    windows = np.array_split(np.arange(len(steps)), min(len(steps), _MAX_COUNT_WINDOWS))
    table = np.zeros((len(windows), len(names)))
    for totals, window in zip(table, windows, strict=True):
        for row in window:
            counts = row_counts[row]
            totals[[index_by_name[name] for name in counts]] += list(counts.values())
    return ClassCounts(steps=steps[[window[-1] for window in windows]], names=names, table=table)


def _validate_class_counts(counts: dict[str, Any]) -> dict[str, float]:
    for name, count in counts.items():
        if not (isinstance(count, int | float) and 0 <= count < _MAX_COUNT):
            raise DataError(
                f"the value {str(count)[:40]!r} for class {name[:40]!r} is not a valid count. Use "
                f"a non-negative number below {_MAX_COUNT:g}."
            )
    return counts


def _parse_value(value: Any, header: str) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        raise DataError(
            f"the value {str(value)[:40]!r} in column {header!r} is not a number. Correct the "
            "value, or select another column with --column."
        ) from None
