"""Find the snapshots of one training run, and load and measure them one at a time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from pathlib import Path
from statistics import median_high

import numpy as np

from ganaudit.checkpoints.layout import LayoutEntry, format_entry_paths, group_items, read_layout
from ganaudit.checkpoints.naming import find_run_ids, is_non_generator_name
from ganaudit.data.dataset import Dataset, ImageStream, NonFiniteError
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import open_source
from ganaudit.data.source import ValueRange
from ganaudit.generators.loading import find_architecture
from ganaudit.generators.run_set import get_sample_scaling, open_run_set
from ganaudit.generators.sampling import GeneratedImages, infer_output_range
from ganaudit.measurement.run_measurer import RunMeasurer, build_run_record
from ganaudit.project.loading import LoadedProject
from ganaudit.runtime.arrays import ImageSize
from ganaudit.runtime.errors import AuditError, CheckpointError, ResourceError
from ganaudit.runtime.files import is_cwd_inside
from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import EvaluationProtocol, RunEvidence
from ganaudit.schema.options import AuditOptions
from ganaudit.schema.results import SkippedFile

logger = logging.getLogger(__name__)

# Raised by a snapshot that training is still writing, or has just deleted to free disk space.
_SNAPSHOT_READ_ERRORS = (AuditError, OSError)
_PROBED_SNAPSHOT_COUNT = 5
_UINT8_RANGE = (0, 255)


@dataclass(frozen=True)
class SnapshotSeries:
    """The snapshots of one generator.

    Attributes:
        entries: The snapshots, in training order.
        candidates: Every entry in the directory that an audit could select as a generator.
        loader: Loads the entries.
        image_size: The size of the generated images, or None if no probed snapshot is finite.
        sample_count: The number of samples that a complete snapshot provides.
        notes: Remarks for the report.
    """

    entries: list[LayoutEntry]
    candidates: list[LayoutEntry]
    loader: SnapshotLoader
    image_size: ImageSize | None
    sample_count: int
    notes: list[str]

    def find_snapshot_selector(self, entry: LayoutEntry) -> str | None:
        """Return a value of `evaluate --snapshot` that selects exactly `entry`, if there is one."""
        if len({candidate.name.series_key for candidate in self.candidates}) > 1:
            return None
        for selector in [*reversed(entry.name.steps), *filter(None, [entry.name.tag])]:
            matches = [
                candidate
                for candidate in self.candidates
                if selector in (*candidate.name.steps, candidate.name.tag)
                and candidate.name.sort_key >= entry.name.sort_key
            ]
            if matches == [entry]:
                return str(selector)
        return None


@dataclass(frozen=True)
class SnapshotLoader:
    """Loads snapshots, whose paths are relative to `directory`."""

    directory: Path
    project: LoadedProject
    options: AuditOptions

    def load_snapshot(self, entry: LayoutEntry) -> tuple[RunEvidence, ImageStream | None]:
        """Return the unmeasured `RunEvidence` of `entry`, and its samples (None if non-finite)."""
        project = self.project
        path = self.directory / entry.path
        name = "/".join(map(str, entry.name.steps)) or entry.path.name
        identity = {"name": name, "path": entry.path.as_posix()}
        if entry.kind == "images":
            # Not `open_run_set`, which could read the class directories 0/ and 1/ as two runs.
            try:
                dataset = index_dataset(
                    open_source(path), get_sample_scaling(self.options), project.progress
                )
            except NonFiniteError:
                return RunEvidence(
                    kind="samples", digest="", non_finite="its samples", **identity
                ), None
            return RunEvidence(kind="samples", digest=dataset.digest, **identity), dataset
        run_set = open_run_set(
            path,
            project.splits.train,
            project.sample_count,
            self.options,
            project.device,
            project.progress,
        )
        run_info = run_set.runs[0]
        run = build_run_record(run_info).model_copy(update=identity)
        return run, run_set.streams.get(run_info.name)


def find_snapshot_series(run_path: Path, project: LoadedProject) -> SnapshotSeries:
    """Return the snapshots at `run_path`, probing a subset for image size and sample count.

    Raises:
        CheckpointError: `run_path` contains the snapshots of several runs or networks.
        AuditError: No snapshot can be loaded.
    """
    loader = SnapshotLoader(
        directory=run_path if run_path.is_dir() else run_path.parent,
        project=project,
        options=project.options.model_copy(update={"snapshot": None}),
    )
    if is_cwd_inside(run_path):
        # Refuse untrusted generator code now: loading one snapshot from a subdirectory would not
        # detect that the working directory is among the checkpoints.
        find_architecture(project.options, None)
    candidates = _list_generator_entries(run_path, project)
    entries, streams = _select_series(candidates, loader)
    others = [entry for entry in candidates if entry.name.series_key != entries[0].name.series_key]
    notes = [f"Not part of this run, so skipped: {format_entry_paths(others)}."] if others else []

    # The output range of an untrained or collapsed generator cannot be inferred from its samples,
    # so all snapshots share the range of the probed ones.
    output_range = loader.options.output_range
    if not output_range:
        output_range = min(set(map(_get_value_range, streams)) - {_UINT8_RANGE}, default=None)
    options = loader.options.model_copy(update={"output_range": output_range})
    logger.info("Found %d snapshots in %s", len(entries), loader.directory)
    return SnapshotSeries(
        entries=entries,
        candidates=candidates,
        loader=replace(loader, options=options),
        image_size=max((stream.size for stream in streams), default=None),
        sample_count=median_high([len(stream) for stream in streams] or [project.sample_count]),
        notes=notes,
    )


def measure_snapshots(
    series: SnapshotSeries, measurer: RunMeasurer, progress: ProgressReporter
) -> tuple[dict[LayoutEntry, RunEvidence], list[SkippedFile]]:
    """Measure each snapshot of `series` with `measurer`, which caches its results by content.

    Returns:
        The run record of each readable snapshot, in training order, and the skipped files.

    Raises:
        CheckpointError: No snapshot could be measured.
        ResourceError: A device or disk failed. This is propagated instead of skipping the snapshot.
    """
    runs = {}
    skipped = []
    with progress.track_task("Scoring snapshots", len(series.entries)) as advance:
        for entry in series.entries:
            try:
                run, stream = series.loader.load_snapshot(entry)
                runs[entry] = run if stream is None else _measure_snapshot(run, stream, measurer)
            except ResourceError:
                raise
            except _SNAPSHOT_READ_ERRORS as error:
                logger.debug("Skipping the snapshot %s: %s", entry.path, error)
                skipped.append(SkippedFile(path=entry.path.as_posix(), reason=str(error)))
            advance(1)
    if not runs:
        first = skipped[0]
        raise CheckpointError(f"No snapshot could be scored. {first.path}: {first.reason}")
    return runs, skipped


def _measure_snapshot(run: RunEvidence, stream: ImageStream, measurer: RunMeasurer) -> RunEvidence:
    try:
        stream = _enforce_protocol(stream, measurer.protocol)
        run_data = measurer.extract_run_data(f"snapshot {run.name}", stream)
    except NonFiniteError:
        return run.model_copy(update={"non_finite": "its samples"})
    return run.model_copy(update=measurer.calculator.measure_run(run_data).run_fields)


def _enforce_protocol(stream: ImageStream, protocol: EvaluationProtocol) -> ImageStream:
    """Validate the sample count and image size of `stream` against `protocol`, and return it.

    A `Dataset` is resized to `protocol.size` instead of being rejected.
    """
    if len(stream) < protocol.compared:
        raise CheckpointError(
            f"The snapshot contains {format_count(len(stream), 'sample')}, but "
            f"{protocol.compared:,} are required. If the snapshot is complete, reduce --samples."
        )
    if isinstance(stream, Dataset):
        return stream.resize_dataset(protocol.size)
    if stream.size != protocol.size:
        raise CheckpointError(
            f"The snapshot's image size is {stream.size[1]} x {stream.size[0]}, but that of the "
            f"other snapshots is {protocol.size[1]} x {protocol.size[0]}."
        )
    return stream


def _list_generator_entries(run_path: Path, project: LoadedProject) -> list[LayoutEntry]:
    """List the entries at `run_path`, excluding non-generator names unless all are such names."""
    labels = project.splits.train.source.labels
    class_names = [] if labels is None else np.unique(labels).tolist()
    excluded_paths = [*project.project_paths, *filter(None, [project.options.code])]
    # Requesting a snapshot makes the layout read G_1.pt and G_2.pt as steps rather than seeds.
    layout = read_layout(run_path, "last", class_names, excluded_paths)
    entries = [entry for run in layout.runs for entry in run]
    return [entry for entry in entries if not is_non_generator_name(entry.path.name)] or entries


def _select_series(
    entries: list[LayoutEntry], loader: SnapshotLoader
) -> tuple[list[LayoutEntry], list[ImageStream]]:
    """Return the generator's `entries` in training order, and the samples of those probed.

    A series in which no file loads belongs to another network, and a single exported file beside
    a series is not a second run.
    """
    run_ids = {frozenset(find_run_ids(entry.name.run_key)) for entry in entries}
    if len(run_ids - {frozenset()}) > 1:
        raise _build_multiple_runs_error(entries, loader.directory)
    errors: list[Exception] = []
    loadable = []
    for group in group_items(entries, lambda entry: entry.name.series_key).values():
        series = _sort_snapshots(group)
        streams = list(islice(_probe_snapshots(series, loader, errors), _PROBED_SNAPSHOT_COUNT))
        if streams:
            loadable.append((series, [stream for stream in streams if stream is not None]))
    if not loadable:
        raise errors[0]
    selected = [(series, streams) for series, streams in loadable if len(series) > 1] or loadable
    if len(selected) > 1:
        raise _build_multiple_runs_error([series[0] for series, _ in selected], loader.directory)
    return selected[0]


def _sort_snapshots(series: list[LayoutEntry]) -> list[LayoutEntry]:
    """Return `series` sorted by step. For a step with EMA weights, only those are retained."""
    ema_count_by_step = {}
    for entry in sorted(series, key=lambda entry: entry.name.sort_key):
        ema_count_by_step[entry.name.sort_key[:-1]] = entry.name.ema_count
    preferred = [
        entry
        for entry in series
        if entry.name.ema_count == ema_count_by_step[entry.name.sort_key[:-1]]
    ]
    return sorted(
        preferred,
        key=lambda entry: (not entry.name.steps, entry.name.steps, entry.name.tag != "last"),
    )


def _probe_snapshots(
    series: list[LayoutEntry], loader: SnapshotLoader, errors: list[Exception]
) -> Iterator[ImageStream | None]:
    """Yield the samples of each loadable snapshot of `series`, evenly spaced snapshots first.

    Load failures are appended to `errors`.
    """
    stride = ceil(len(series) / _PROBED_SNAPSHOT_COUNT)
    for index in sorted(range(len(series)), key=lambda index: index % stride):
        try:
            yield loader.load_snapshot(series[index])[1]
        except _SNAPSHOT_READ_ERRORS as error:
            errors.append(error)


def _get_value_range(stream: ImageStream) -> ValueRange:
    if isinstance(stream, GeneratedImages):
        return stream.sampler.call.signature.output_range or infer_output_range([stream.sampler])
    return stream.value_range if isinstance(stream, Dataset) else _UINT8_RANGE


def _build_multiple_runs_error(entries: list[LayoutEntry], directory: Path) -> CheckpointError:
    names = format_list((entry.name.display_name for entry in entries), 5)
    return CheckpointError(
        f"{directory} contains more than one training run or network ({names}), but track scores "
        "only one. Pass a directory that contains the snapshots of one generator."
    )
