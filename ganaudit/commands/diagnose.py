"""The `diagnose` command: find the likely causes of a training failure in the run's logs."""

import logging
from collections.abc import Mapping
from pathlib import Path

from ganaudit.diagnosis.analysis import diagnose_log
from ganaudit.diagnosis.loading import read_log
from ganaudit.report.html import render_diagnosis_page
from ganaudit.report.output_files import require_replaceable_paths, write_output
from ganaudit.runtime.errors import AuditError, DataError, wrap_errors
from ganaudit.runtime.files import (
    compute_checkpoint_digest,
    get_default_output_directory,
    read_bounded_bytes,
)
from ganaudit.schema.card import MAX_CARD_BYTES
from ganaudit.schema.diagnosis import Diagnosis
from ganaudit.schema.results import TrackResult

logger = logging.getLogger(__name__)


def diagnose(
    run: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    track: str | Path | TrackResult | None = None,
    out: str | Path | None = None,
) -> Diagnosis:
    """Diagnose a training run from its logs.

    Args:
        run: The run directory, or one log file.
        columns: The header of each signal whose header is not recognized automatically.
        track: The results of `track` for this run, or their path. By default they are searched
            for in the run directory and in `track`'s default output directory.
        out: The directory for `diagnosis.json` and `diagnosis.html`. None writes no files.

    Raises:
        DataError: No log can be read, the logs are of several runs, or `track` is unreadable.
        ConfigurationError: `columns` names an unknown signal or a missing header.
    """
    target = Path(run)
    if out:
        require_replaceable_paths(Path(out, "diagnosis.html"), Path(out, "diagnosis.json"))
    log = read_log(target, columns or {})
    if not isinstance(track, TrackResult):
        track = (
            _load_track_result(Path(track))
            if track
            else _find_matching_track_result(target, log.notes)
        )
    diagnosis = diagnose_log(log, track)
    if out:
        page = render_diagnosis_page(diagnosis, target.resolve().name)
        write_output(Path(out, "diagnosis.html"), page)
        write_output(Path(out, "diagnosis.json"), diagnosis.model_dump_json() + "\n")
    return diagnosis


def _find_matching_track_result(target: Path, notes: list[str]) -> TrackResult | None:
    """Return the parsed `track.json` of the run at `target`, or None if there is none.

    The reason for skipping an invalid or unrelated file is appended to `notes`.
    """
    run_directory = target if target.is_dir() else target.parent
    for directory in (run_directory, get_default_output_directory("track", run_directory)):
        path = directory / "track.json"
        if not path.is_file():
            continue
        try:
            track = _load_track_result(path)
        except AuditError as error:
            notes.append(f"Skipped: {error}")
            continue
        if _is_track_result_for_run(track, run_directory):
            logger.info("Using the snapshot results in %s", path)
            return track
        notes.append(f"Skipped: {path}, which describes other snapshots. Run `track` again.")
    return None


def _is_track_result_for_run(track: TrackResult, run_directory: Path) -> bool:
    """Return whether the last snapshot of `track` matches a file in `run_directory`.

    Checkpoints are compared by digest, because run names such as seed0 are not unique.
    """
    last = track.snapshots[-1].run
    path = run_directory / last.path
    if not path.exists():
        return False
    return last.kind == "samples" or compute_checkpoint_digest(path) == last.digest


def _load_track_result(path: Path) -> TrackResult:
    path = path / "track.json" if path.is_dir() else path
    fix = "Pass the track.json that `ganaudit track` wrote."
    with wrap_errors(f"{path} cannot be read", fix, DataError):
        return TrackResult.model_validate_json(read_bounded_bytes(path, MAX_CARD_BYTES))
