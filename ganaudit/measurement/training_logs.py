"""Find the training logs of each audited run, and diagnose them for the card.

The logs are untrusted input, and the card is shared. So a diagnosis contains none of their text,
and no error in them stops the audit.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ganaudit.checkpoints.naming import is_same_run
from ganaudit.diagnosis.analysis import diagnose_log
from ganaudit.diagnosis.loading import (
    MAX_LOG_FILES,
    MultipleRunsError,
    NoLogError,
    is_log_file,
    read_log_files,
)
from ganaudit.diagnosis.training_log import TrainingLog
from ganaudit.runtime.files import walk_files
from ganaudit.schema.diagnosis import Diagnosis
from ganaudit.schema.evidence import RunEvidence

logger = logging.getLogger(__name__)

_MAX_LOG_BYTES = 2**26  # for each run, so that parsing logs does not delay an audit by minutes
_DIAGNOSE_HINT = "Run `ganaudit diagnose` on the run's directory for details."
_UNREADABLE_SUMMARY = f"Its logs could not be read. {_DIAGNOSE_HINT}"
_MULTIPLE_RUNS_SUMMARY = f"Its logs are from several training runs. {_DIAGNOSE_HINT}"


def diagnose_run_logs(checkpoints: Path, runs: Sequence[RunEvidence]) -> dict[str, Diagnosis]:
    """Diagnose the training logs that are stored with `runs`.

    Args:
        checkpoints: The audited file or directory.
        runs: The runs in it.

    Returns:
        A diagnosis for each run that has logs, by run name.
    """
    try:
        log_paths = _find_logs_by_run(checkpoints, runs)
    except OSError:
        return {run.name: Diagnosis(summary=_UNREADABLE_SUMMARY) for run in runs}
    diagnoses = {}
    for run in runs:
        logger.debug("The run %s has %d log files", run.name, len(log_paths[run.name]))
        try:
            diagnoses[run.name] = _diagnose_logs(log_paths[run.name], run)
        except NoLogError:
            continue
        except MultipleRunsError:
            diagnoses[run.name] = Diagnosis(summary=_MULTIPLE_RUNS_SUMMARY)
        except Exception:  # its message is dropped, because it could quote a path or a log value
            diagnoses[run.name] = Diagnosis(summary=_UNREADABLE_SUMMARY)
    return diagnoses


def _find_logs_by_run(checkpoints: Path, runs: Sequence[RunEvidence]) -> dict[str, list[Path]]:
    """Return the log paths of `runs` by run name, ignoring links to outside `checkpoints`."""
    run_paths = {run.name: Path(run.path) for run in runs}
    all_run_paths = list(run_paths.values())
    if checkpoints.is_dir():
        directory = checkpoints
        files = walk_files(directory)
    else:
        directory = checkpoints.parent
        files = directory.iterdir()
        # Sibling checkpoints may be unaudited runs, whose logs must not be attributed to this one.
        for sibling in directory.iterdir():
            if sibling.suffix == checkpoints.suffix and not is_same_run(sibling, checkpoints):
                all_run_paths.append(Path(sibling.name))

    log_paths = [
        path.relative_to(directory)
        for path in islice(filter(is_log_file, files), MAX_LOG_FILES * len(runs) + 1)
        if path.resolve().is_relative_to(directory.resolve())
    ]
    logs_by_run = {}
    for name, run_path in run_paths.items():
        run_logs = _select_run_logs(name, run_path, all_run_paths, log_paths)
        logs_by_run[name] = [directory / path for path in run_logs]
    return logs_by_run


def _select_run_logs(
    run_name: str, run_path: Path, all_run_paths: list[Path], log_paths: list[Path]
) -> list[Path]:
    """Return the `log_paths` of the run `run_name`. Paths are relative to the audited directory.

    Logs whose path contains the run's name (`seed0/`, `seed0.csv`, `logs/seed0/`) take precedence.
    Otherwise, they are the logs in the run's outermost directory that contains no other run.
    """
    named_logs = [
        path for path in log_paths if f"/{run_name}/" in f"/{path.with_suffix('').as_posix()}/"
    ]
    if named_logs:
        return named_logs
    other_run_paths = [path for path in all_run_paths if path != run_path]
    for directory in reversed(run_path.parents):
        if not any(path.is_relative_to(directory) for path in other_run_paths):
            return [path for path in log_paths if path.is_relative_to(directory)]
    return []


def _diagnose_logs(log_paths: list[Path], run: RunEvidence) -> Diagnosis:
    """Diagnose the smallest of `log_paths`, up to a total of `_MAX_LOG_BYTES`.

    Raises:
        NoLogError: None of the files is a training log.
        MultipleRunsError: The files are from several training runs.
    """
    total_bytes = 0
    selected_paths = []
    for size, path in sorted((path.stat().st_size, path) for path in log_paths):
        total_bytes += size
        if total_bytes <= _MAX_LOG_BYTES:
            selected_paths.append(path)
    exceeds_limit = total_bytes > _MAX_LOG_BYTES
    limit_note = f"Logs beyond {_MAX_LOG_BYTES >> 20} MiB were not read. {_DIAGNOSE_HINT}"

    try:
        log, read_errors = read_log_files(Path(), selected_paths, {})
    except NoLogError:
        if exceeds_limit:
            return Diagnosis(summary=limit_note)
        raise
    if exceeds_limit:
        log.notes.append(limit_note)
    if read_errors:
        log.notes.append(f"A log could not be read. {_DIAGNOSE_HINT}")
    return diagnose_log(_redact_class_names(log, run))


def _redact_class_names(log: TrainingLog, run: RunEvidence) -> TrainingLog:
    """Replace each class name in `log` with a number, unless it is an index or a class of `run`.

    A log's class names are arbitrary text, and could be the file names of private images.
    """
    logged_names = set(log.declared_counts)
    for class_counts in log.counts.values():
        logged_names.update(class_counts.names)
    allowed_names = {str(index) for index in range(len(logged_names) + 1)}
    if run.modes:
        allowed_names.update(run.modes.families)
    display_names = {
        name: name if name in allowed_names else f"#{number}"
        for number, name in enumerate(sorted(logged_names), 1)
    }
    counts = {
        key: replace(class_counts, names=[display_names[name] for name in class_counts.names])
        for key, class_counts in log.counts.items()
    }
    declared_counts = {display_names[name]: count for name, count in log.declared_counts.items()}
    return replace(log, counts=counts, declared_counts=declared_counts)
