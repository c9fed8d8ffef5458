"""The `track` command: score each snapshot of a run on the tuning split, and recommend one."""

import logging
import re
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ganaudit.checkpoints.layout import LayoutEntry
from ganaudit.measurement.plan import build_audit_protocol, list_resize_notes
from ganaudit.measurement.run_measurer import RunMeasurer, build_evidence
from ganaudit.measurement.snapshots import SnapshotSeries, find_snapshot_series, measure_snapshots
from ganaudit.metrics.feature_set import MIN_IMAGE_COUNT
from ganaudit.project.config import load_options
from ganaudit.project.loading import LoadedProject, resolve_lock_directory
from ganaudit.project.locking import load_locked_models
from ganaudit.project.splits import require_image_count
from ganaudit.report.output_files import require_replaceable_paths, write_output
from ganaudit.report.track import render_track_page
from ganaudit.runtime.formatting import format_count
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.card import Criterion, Policy
from ganaudit.schema.evidence import Evidence
from ganaudit.schema.option_types import LIST_SEPARATORS, ensure_list, format_literal
from ganaudit.schema.options import FLAGS
from ganaudit.schema.results import SkippedFile, SnapshotResult, TrackResult
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.judgement import judge
from ganaudit.verdict.policies import load_policy
from ganaudit.verdict.snapshot_selection import find_regressions, recommend_snapshot

logger = logging.getLogger(__name__)

# A recommendation depends on these criteria, so they are judged even if the policy skips them.
_REQUIRED_CRITERIA: list[Criterion] = [
    "finite",
    "holdout_integrity",
    "memorisation",
    "mode_coverage",
]
_TRACK_ONLY_OPTIONS = ("samples", "sampling_seed", "split", "snapshot")


class _SeriesEvidence(NamedTuple):
    evidence: Evidence  # has one run for each of `entries`
    entries: list[LayoutEntry]
    skipped: list[SkippedFile]


def track(
    run: str | Path,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: ProgressReporter | None = None,
    **options: Any,
) -> TrackResult:
    """Score each snapshot of `run` on the tuning split, and recommend one to audit.

    No holdout trial is spent.

    Args:
        run: The directory that contains the snapshots, or one snapshot.
        out: The directory for `track.json` and `track.html`. None writes no files.
        config: The path of the configuration file.
        progress: Receives progress messages.
        **options: The command-line flags, as keywords.

    Raises:
        CheckpointError: `run` contains several training runs, or no snapshot can be scored.
        AuditError: The configuration, the data or the lock is invalid, or a device fails.
    """
    run_path = Path(run)
    progress = progress or ProgressReporter()
    resolved = load_options(run_path, config, options | {"split": "tuning"}, progress)
    policy = load_policy(resolved.policy)
    if out:
        Path(out).mkdir(parents=True, exist_ok=True)  # fail now rather than after measuring
        require_replaceable_paths(Path(out, "track.html"), Path(out, "track.json"))
    project = LoadedProject.open_project(
        resolved, resolve_lock_directory(resolved, run_path), progress
    )
    overrides = options | {"config": config}
    result = _build_track_result(run_path, project, policy, overrides).escape_surrogates()
    if out:
        write_output(Path(out, "track.html"), render_track_page(result))
        write_output(Path(out, "track.json"), result.model_dump_json() + "\n")
    return result


def _build_track_result(
    run_path: Path, project: LoadedProject, policy: Policy, overrides: dict[str, Any]
) -> TrackResult:
    """Return the judged snapshots at `run_path`, and the recommended audit command.

    The command includes `overrides` as flags.
    """
    series = find_snapshot_series(run_path, project)
    project.progress.show_message(f"Found {format_count(len(series.entries), 'snapshot')}.")
    evidence, entries, skipped = _measure_series(series, project)
    assert evidence.yardstick and evidence.protocol

    snapshot_policy = _derive_snapshot_policy(policy)
    snapshots = [
        _judge_snapshot(entry, evidence.model_copy(update={"runs": [run]}), snapshot_policy)
        for entry, run in zip(entries, evidence.runs, strict=True)
    ]
    recommendation = recommend_snapshot(snapshots)
    logger.info("Judged %d snapshots and skipped %d", len(snapshots), len(skipped))

    command = None
    notes = list(evidence.notes)
    if recommendation.snapshot is not None:
        target = _build_audit_target(run_path, series, entries[recommendation.snapshot], policy)
        command = _format_audit_command(target, overrides)
        notes += _build_audit_notes(policy, is_single_run=Path(target[0]) not in run_path.parents)
    return TrackResult(
        name=run_path.resolve().name,
        snapshots=snapshots,
        skipped=skipped,
        losses=find_regressions(snapshots, evidence.yardstick, policy.limits),
        recommendation=recommendation,
        command=command,
        notes=notes,
        policy=snapshot_policy,
        yardstick=evidence.yardstick,
        protocol=evidence.protocol,
        lock=evidence.lock,
        created=datetime.now(UTC),
    )


def _measure_series(series: SnapshotSeries, project: LoadedProject) -> _SeriesEvidence:
    """Return the evidence for each readable snapshot of `series`, creating the lock if absent."""
    image_size = series.image_size or project.splits.train.size
    subject = f"A snapshot in {series.loader.directory}"
    require_image_count(series.sample_count, MIN_IMAGE_COUNT, subject)
    models, lock = load_locked_models(project, image_size)
    if lock.made_by_this_audit:
        project.progress.show_message(f"Locked the data into {project.lock_directory}.")
    protocol = build_audit_protocol(project, models, image_size, series.sample_count)
    measurer = RunMeasurer(project, models, protocol, downstream=False)
    real_reference = measurer.calculator.measure_real_reference()
    runs, skipped = measure_snapshots(series, measurer, project.progress)

    notes = [*series.notes, *list_resize_notes(project.splits.train.size, image_size)]
    evidence = build_evidence("", [], real_reference, protocol, lock, notes, project.device)
    evidence = evidence.model_copy(update={"runs": list(runs.values()), "split": "tuning"})
    return _SeriesEvidence(evidence=evidence, entries=list(runs), skipped=skipped)


def _derive_snapshot_policy(policy: Policy) -> Policy:
    """Return `policy` plus `_REQUIRED_CRITERIA`, restricted to single-run criteria."""
    names = dict.fromkeys([*policy.criteria, *_REQUIRED_CRITERIA])
    criteria = [name for name in names if CRITERIA[name].applies_to_single_run]
    return policy.model_copy(update={"criteria": criteria})


def _judge_snapshot(entry: LayoutEntry, evidence: Evidence, policy: Policy) -> SnapshotResult:
    card = judge(evidence, policy)
    return SnapshotResult(
        steps=list(entry.name.steps),
        tag=entry.name.tag,
        run=evidence.runs[0],
        verdict=card.verdict,
        findings=card.findings,
    )


def _build_audit_target(
    run_path: Path, series: SnapshotSeries, entry: LayoutEntry, policy: Policy
) -> list[str]:
    """Return the arguments of `evaluate` that select `entry`.

    If the policy requires several seeds and sibling directories provide them, select the parent
    directory, because an audit of this run alone would waste a trial.
    """
    selector = series.find_snapshot_selector(entry) if run_path.is_dir() else None
    if not selector:
        return [str(series.loader.directory / entry.path)]
    include_siblings = 1 < _get_required_seed_count(policy) <= _count_sibling_seeds(run_path)
    return [str(run_path.parent if include_siblings else run_path), "--snapshot", selector]


def _get_required_seed_count(policy: Policy) -> int:
    return policy.limits.seeds if "seeds" in policy.criteria else 1


def _count_sibling_seeds(run_directory: Path) -> int:
    """Return the number of directories in the parent of `run_directory`.

    Return 0 unless their names differ only in digits.
    """
    names = [directory.name for directory in run_directory.parent.glob("[!.]*/")]
    patterns = {re.sub(r"\d+", "0", name) for name in [run_directory.name, *names]}
    return len(names) if len(patterns) == 1 else 0


def _build_audit_notes(policy: Policy, is_single_run: bool) -> Iterator[str]:
    """Yield a note for each requirement of `policy` that `track` has not checked."""
    if "downstream" in policy.criteria:
        yield (
            "Snapshots are not judged on downstream, which is slow. To try it without spending a "
            "trial, add --split tuning to the audit."
        )
    if is_single_run and _get_required_seed_count(policy) > 1:
        yield (
            f"The {policy.name} policy requires {policy.limits.seeds} seeds, so an audit of this "
            "run alone cannot pass: audit the directory that contains them all, or add --policy "
            "checkpoint."
        )


def _format_audit_command(target: list[str], overrides: dict[str, Any]) -> str:
    arguments = ["ganaudit", "evaluate", *target]
    for key, value in overrides.items():
        if key not in _TRACK_ONLY_OPTIONS:
            arguments += _format_flags(key, value)
    return shlex.join(arguments)


def _format_flags(key: str, value: Any) -> Iterator[str]:
    """Yield the command-line flags that set `key` to `value`, omitting in-memory objects."""
    flag = f"--{key.replace('_', '-')}"
    if isinstance(value, dict):
        format_value = format_literal if key == "generator_args" else str
        value = [f"{name}={format_value(item)}" for name, item in value.items()]
    is_repeatable = key in FLAGS and FLAGS[key].is_repeatable
    for item in ensure_list(value) if is_repeatable else [value]:
        if isinstance(item, bool):
            if item:
                yield flag
        elif isinstance(item, list | tuple) and key in LIST_SEPARATORS:
            yield f"{flag}={LIST_SEPARATORS[key].join(map(str, item))}"
        elif isinstance(item, str | PathLike | int | float | torch.device):
            yield f"{flag}={item}"
