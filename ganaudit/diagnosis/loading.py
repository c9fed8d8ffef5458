"""Find the log files of one training run, and merge them into a single `TrainingLog`."""

import logging
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ganaudit.diagnosis.log_formats import LOG_FORMATS, TEXT_FORMAT, LogFormat, get_log_format
from ganaudit.diagnosis.log_table import LogTable, build_training_log
from ganaudit.diagnosis.training_log import (
    LOSS_SIGNALS,
    ColumnMap,
    TimeSeries,
    TrainingLog,
    validate_column_map,
)
from ganaudit.runtime.errors import AuditError, ConfigurationError, DataError, wrap_errors
from ganaudit.runtime.files import walk_files
from ganaudit.runtime.formatting import format_count, format_list

logger = logging.getLogger(__name__)

MAX_LOG_FILES = 1000
_NO_LOG_HINT = (
    "Searched for losses or FID in the recorder's log and in CSV, JSON Lines, TensorBoard and text "
    "files. If the log has custom headers, map them: --column critic_loss=HEADING --column "
    "generator_loss=HEADING."
)


class NoLogError(DataError):
    """No file contains a recognized signal."""


class MultipleRunsError(DataError):
    """The files are the logs of more than one training run."""


class _ParsedFile(NamedTuple):
    path: Path
    log_format: LogFormat
    table: LogTable
    log: TrainingLog


def read_log(target: Path, columns: ColumnMap) -> TrainingLog:
    """Return the merged log of `target`, which is a log file or a run directory.

    Unreadable files are listed in the result's notes. See `read_log_files` for the errors.
    """
    if not target.exists():
        raise DataError(f"{target} does not exist. Pass a run directory or a log file.")
    paths = list(filter(is_log_file, walk_files(target))) if target.is_dir() else [target]
    log, errors = read_log_files(target, paths, columns)
    log.notes += [f"Skipped: {error}" for error in errors]
    return log


def is_log_file(path: Path) -> bool:
    """Return whether `path` is a file whose name matches a log format. Its content is not read."""
    return get_log_format(path) is not None and path.is_file()


def read_log_files(
    root: Path, paths: Sequence[Path], columns: ColumnMap
) -> tuple[TrainingLog, list[AuditError]]:
    """Read and merge `paths`, the log files of one run.

    Args:
        root: The directory or file path to include in error messages.
        paths: The candidate files. Those without a recognized signal are ignored.
        columns: The header of each signal whose header is not recognized automatically.

    Returns:
        The merged log, and the error of each file that could not be read.

    Raises:
        NoLogError: No file contains a recognized signal.
        MultipleRunsError: Two files of one format start at the same step.
        DataError: There are too many files, or the only logs are unreadable.
        ConfigurationError: `columns` contains an unknown signal or a header that no file has.
    """
    validate_column_map(columns)
    if len(paths) > MAX_LOG_FILES:
        raise DataError(
            f"{root} contains {len(paths):,} candidate log files, exceeding the limit of "
            f"{MAX_LOG_FILES:,}. Pass the path of one log file."
        )
    files = []
    errors = []
    for path in paths:
        try:
            if file := _parse_file(path, columns):
                files.append(file)
        except AuditError as error:
            errors.append(error)
    if errors and not files:
        raise errors[0]
    if not files:
        raise NoLogError(f"{root} contains no training log. {_NO_LOG_HINT}")
    for name, header in columns.items():
        if not any(name in file.table.columns for file in files):
            raise ConfigurationError(
                f"{root} has no values in a column named {header!r}. Check --column {name}."
            )
    logger.info("Read %d log files; %d more were unreadable", len(files), len(errors))
    return _merge_logs(_group_files_by_format(root, files)), errors


def _parse_file(path: Path, columns: ColumnMap) -> _ParsedFile | None:
    """Parse the log file `path`. Return None if it contains no recognized signal."""
    log_format = get_log_format(path) or TEXT_FORMAT
    fix = f"Check that the content is valid for {log_format.name}."
    with wrap_errors(f"{path} cannot be read", fix, DataError):
        try:
            if (size := path.stat().st_size) > log_format.max_bytes:
                raise DataError(
                    f"the file size of {size:,} bytes exceeds the limit of "
                    f"{log_format.max_bytes >> 20:,} MiB. Downsample the log."
                )
            table = LogTable(log_format.read_rows(path, columns), columns)
            if not table.has_signals:
                return None
            log = build_training_log(table)
        except AuditError as error:
            raise DataError(f"{path}: {error}") from None
    if log_format.is_resumed and log_format.is_resumed(path):
        log.resume_steps.insert(0, log.first_step)
    logger.debug("Parsed %s: %d rows, signals %s", path, table.row_count, ", ".join(log.signals))
    return _ParsedFile(path=path, log_format=log_format, table=table, log=log)


def _group_files_by_format(root: Path, files: list[_ParsedFile]) -> dict[LogFormat, TrainingLog]:
    """Return the concatenated log of each format in `files`, in order of precedence.

    A format whose files conflict is skipped if an earlier format already provides the losses.
    """
    logs: dict[LogFormat, TrainingLog] = {}
    for log_format in LOG_FORMATS:
        format_files = [file for file in files if file.log_format is log_format]
        if not format_files:
            continue
        conflicts = _find_conflicting_files(format_files)
        if not conflicts:
            logs[log_format] = _concatenate_files(format_files)
            continue
        primary = next((log for log in logs.values() if log.has_losses), None)
        if primary is None:
            raise MultipleRunsError(
                f"{root} contains the logs of multiple training runs: "
                f"{format_list(map(str, conflicts), max_items=4)}. Pass one log or its directory."
            )
        primary.notes.append(
            f"Skipped: {log_format.name}, of which several start at the same step."
        )
    return logs


def _find_conflicting_files(files: list[_ParsedFile]) -> list[Path]:
    """Return the paths of `files` that start a signal at the same step, as separate runs do."""
    for name in (*LOSS_SIGNALS, "fid"):
        starts = sorted(
            (file.log.signals[name].steps[0], file.path)
            for file in files
            if name in file.log.signals
        )
        conflicts = []
        for (step, path), (next_step, next_path) in pairwise(starts):
            if step == next_step:
                conflicts += [path, next_path]
        if conflicts:
            return conflicts
    return []


def _concatenate_files(files: list[_ParsedFile]) -> TrainingLog:
    """Return the concatenated log of `files`. On overlapping steps, the later file is used."""
    log, *later_logs = sorted((file.log for file in files), key=lambda log: log.first_step)
    for later in later_logs:
        if later.unit != log.unit:
            continue
        is_resume = any(name in log.signals and name in later.signals for name in LOSS_SIGNALS)
        if is_resume:
            log.resume_steps = sorted({*log.resume_steps, later.first_step, *later.resume_steps})
            log.signals = {
                name: series.slice_before_step(later.first_step)
                for name, series in log.signals.items()
            }
            log.last_step = later.last_step
            log.counts = later.counts
        for name, series in later.signals.items():
            earlier = log.signals.get(name, TimeSeries()).slice_before_step(series.steps[0])
            log.signals[name] = TimeSeries(
                np.append(earlier.steps, series.steps), np.append(earlier.values, series.values)
            )
        log.signals = {name: series for name, series in log.signals.items() if series}
        log.last_step = max(log.last_step, later.last_step)
    return log


def _merge_logs(logs: dict[LogFormat, TrainingLog]) -> TrainingLog:
    """Return the first of `logs` that has losses, extended with the other logs' signals."""
    primary_format = max(logs, key=lambda log_format: logs[log_format].has_losses)
    log = logs.pop(primary_format)
    log.sources = [primary_format.name]
    shared_count = 0
    for log_format, other in logs.items():
        if other.unit != log.unit:
            log.notes.append(
                f"Skipped: {log_format.name}, which counts by {other.unit}, not {log.unit}."
            )
            continue
        if not primary_format.has_mean_losses:
            compared_count, differing_signals = _compare_logs(log, other)
            if differing_signals:
                log.notes.append(
                    f"Skipped: {log_format.name}, which disagrees with {format_list(log.sources)} "
                    f"on {format_list(differing_signals)}. Are they from the same run?"
                )
                continue
            shared_count += compared_count
        log.signals = other.signals | log.signals
        log.sources.append(log_format.name)
    if shared_count:
        log.notes.append(
            f"These logs agree on all {format_count(shared_count, 'value')} that they share."
        )
    return log


def _compare_logs(first: TrainingLog, second: TrainingLog) -> tuple[int, list[str]]:
    """Return the number of values common to `first` and `second`, and the signals that differ.

    The tolerance covers float32 rounding in TensorBoard files and decimal rounding in text logs.
    """
    compared_count = 0
    differing_signals = []
    for name in sorted(first.signals.keys() & second.signals.keys()):
        left = first.signals[name]
        right = second.signals[name]
        _, left_indices, right_indices = np.intersect1d(
            left.steps, right.steps, return_indices=True
        )
        with np.errstate(over="ignore"):
            left_values = left.values[left_indices].astype(np.float32)
            right_values = right.values[right_indices].astype(np.float32)
        compared_count += len(left_indices)
        if not np.allclose(left_values, right_values, rtol=1e-3, atol=1e-4, equal_nan=True):
            differing_signals.append(name)
    return compared_count, differing_signals
