"""Open a checkpoint directory, or in-memory generators, as runs with an image stream each.

`open_run_set` is the entry point of this package.
"""

import logging
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from string import digits
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ganaudit.checkpoints import naming
from ganaudit.checkpoints.layout import (
    CheckpointLayout,
    LayoutEntry,
    format_entry_paths,
    read_layout,
    select_snapshots,
)
from ganaudit.checkpoints.runs import (
    RunInfo,
    create_network_run,
    deduplicate_runs,
    require_independent_runs,
    resolve_lineages,
)
from ganaudit.checkpoints.sample_sets import require_single_sample_set
from ganaudit.checkpoints.weights import UnreadableCheckpointError
from ganaudit.data.dataset import Dataset, ImageStream, NonFiniteError
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import open_source
from ganaudit.data.source import ScalingOptions, ValueRange
from ganaudit.generators.graphs import GraphGenerator
from ganaudit.generators.in_memory import InMemoryGenerators, open_in_memory_runs
from ganaudit.generators.loading import (
    GeneratorLoader,
    StateDictMismatchError,
    UnrelatedStateDictError,
    find_architecture,
)
from ganaudit.generators.sampling import (
    GeneratedImages,
    GeneratorSampler,
    compute_sampling_digest,
    create_sampler,
    has_user_code,
    infer_output_range,
)
from ganaudit.generators.user_code import list_code_files
from ganaudit.runtime.arrays import ImageSize, get_thumbnail_sizes
from ganaudit.runtime.errors import CheckpointError, convert_error_class
from ganaudit.runtime.files import compute_checkpoint_digest, is_cwd_inside
from ganaudit.runtime.formatting import format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import CodeFile
from ganaudit.schema.options import AuditOptions

logger = logging.getLogger(__name__)

Checkpoints = str | Path | InMemoryGenerators


@dataclass(frozen=True)
class RunSet:
    """The runs to audit, with their image streams, common image size and source files."""

    runs: list[RunInfo]
    streams: dict[str, ImageStream]  # by run name; omits the runs known to be non-finite
    size: ImageSize | None  # of the images in every stream
    notes: list[str]  # on the files and runs that were omitted
    code_files: list[CodeFile] | None  # the generators' source files; None for in-memory runs


def open_run_set(
    target: Checkpoints,
    real_data: Dataset,
    sample_count: int,
    options: AuditOptions,
    device: torch.device,
    progress: ProgressReporter,
    excluded_paths: Collection[Path] = (),
) -> RunSet:
    """Find and load the runs in `target`, and create an image stream for each.

    Args:
        target: A checkpoint directory or file, or generators in memory.
        real_data: Supplies the classes and their proportions.
        sample_count: The length of each generator's stream. Ignored for pre-generated samples.
        options: The options for loading and calling the generators.
        device: The device on which the generators run.
        progress: Reports the indexing of pre-generated samples.
        excluded_paths: Paths inside `target` that are not checkpoints.

    Raises:
        CheckpointError: The runs cannot be identified, loaded or sampled.
    """
    earlier_modules = set(sys.modules)
    if isinstance(target, str | Path):
        is_stored = True
        runs, notes = _open_stored_runs(Path(target), real_data, options, progress, excluded_paths)
    else:
        is_stored = False
        runs, notes = open_in_memory_runs(target, real_data, options, device)

    streams: dict[str, ImageStream] = {}
    for run in runs:
        if isinstance(run.content, Dataset):
            streams[run.name] = run.content
            if run.content.value_range != (0, 255):
                run.notes.append(describe_output_range(run.content.value_range, real_data, options))

    samplers = _create_samplers(runs, real_data, options, device)
    infer_shared_range = cache(lambda: infer_output_range([sampler for _, sampler in samplers]))
    for run, sampler in samplers:
        declared_range = options.output_range or sampler.call.signature.output_range
        value_range = declared_range or infer_shared_range()
        run.notes.append(describe_output_range(value_range, real_data, options))
        # An in-memory generator may have changed in ways that no digest captures.
        sampling_digest = compute_sampling_digest(run, sampler, options) if is_stored else None
        streams[run.name] = GeneratedImages(sampler, sample_count, value_range, sampling_digest)

    size = _get_common_size(streams)
    for name, stream in streams.items():
        if size and isinstance(stream, Dataset):
            streams[name] = stream.resize_dataset(size)
    code_files = None
    if is_stored:  # only after sampling, because `forward` may import more modules
        code_files = _list_generator_code(runs, options, sys.modules.keys() - earlier_modules)
    for run in runs:
        logger.info("Opened run %s (%s) from %s", run.name, run.kind, run.path)
    return RunSet(runs=runs, streams=streams, size=size, notes=notes, code_files=code_files)


def get_sample_scaling(options: AuditOptions) -> ScalingOptions:
    """Return the `ScalingOptions` from `options` that convert pre-generated samples to uint8."""
    return ScalingOptions(
        window=options.window, float_range=options.output_range, float_flag="--output-range"
    )


def describe_output_range(
    value_range: ValueRange, real_data: Dataset, options: AuditOptions
) -> str:
    """Return the card note for `value_range`, after validating it against `real_data` if inferred.

    Raises:
        CheckpointError: [0, 1] was inferred, but the real images are so bright that a generator in
            [-1, 1] would produce the same values.
    """
    if value_range == (0, 1) and not options.output_range:
        real_images = real_data.read_images(np.arange(min(len(real_data), 64)))
        if np.quantile(real_images, 0.001) > 100:
            raise CheckpointError(
                "The output range is ambiguous: the samples are in [0, 1], but the real images "
                "have no dark pixels, so that could be the upper half of [-1, 1]. Pass "
                "--output-range=0:1 or --output-range=-1:1."
            )
    return f"output read as [{value_range[0]:g}, {value_range[1]:g}]"


def _create_samplers(
    runs: list[RunInfo], real_data: Dataset, options: AuditOptions, device: torch.device
) -> list[tuple[RunInfo, GeneratorSampler]]:
    """Return `(run, sampler)` for each network in `runs` whose first sample block is finite.

    `non_finite` is set on the runs whose samples contain NaN or infinity.
    """
    samplers = []
    for run in runs:
        if not isinstance(run.content, nn.Module) or run.non_finite:
            continue
        sampler = create_sampler(run, run.content, real_data, options, device)
        try:  # reading these properties generates and caches their blocks
            _ = sampler.first_block
            if len(runs) > 1:
                _ = sampler.shared_latent_block
        except NonFiniteError:
            run.non_finite = "its samples"
        else:
            samplers.append((run, sampler))
    return samplers


def _get_common_size(streams: dict[str, ImageStream]) -> ImageSize | None:
    """Return the largest image size in `streams`, so that no run lowers the audit's resolution."""
    size = max((stream.size for stream in streams.values()), default=None)
    for name, stream in streams.items():
        if isinstance(stream, GeneratedImages) and stream.size != size:
            raise CheckpointError(
                f"The runs produce images of different sizes: {name} has {stream.size}, expected "
                f"{size}. Audit each image size separately."
            )
    return size


def _list_generator_code(
    runs: list[RunInfo], options: AuditOptions, new_modules: set[str]
) -> list[CodeFile]:
    """List the user's source files that define the networks of `runs`.

    `new_modules` were imported while the runs were opened, possibly without an import statement.
    """
    networks = [
        run.content for run in runs if has_user_code(run) and isinstance(run.content, nn.Module)
    ]
    layer_modules = {type(layer).__module__ for network in networks for layer in network.modules()}
    return list_code_files(options.generator, layer_modules | new_modules) if networks else []


# Runs in a checkpoint directory


class _LoadFailure(NamedTuple):
    """An entry that failed to load as a generator, such as a discriminator, and its error."""

    entry: LayoutEntry
    error: CheckpointError


def _open_stored_runs(
    target: Path,
    real_data: Dataset,
    options: AuditOptions,
    progress: ProgressReporter,
    excluded_paths: Collection[Path],
) -> tuple[list[RunInfo], list[str]]:
    """Return one opened run for each training in `target`, and notes on the omitted entries."""
    real_labels = real_data.source.labels
    class_names = [] if real_labels is None else np.unique(real_labels).tolist()
    if options.code:
        excluded_paths = [*excluded_paths, options.code]
    layout = read_layout(target, options.snapshot, class_names, excluded_paths)
    import_directory = None if is_cwd_inside(target) else Path.cwd()
    loader = GeneratorLoader(find_architecture(options, import_directory), options)
    open_entry = partial(_open_entry, layout, loader, get_sample_scaling(options), progress)

    runs = []
    ignored_failures = []
    training_runs, notes = resolve_lineages(layout)
    for entries, lineage in training_runs:
        run, failures = _open_training_run(entries, options.snapshot, open_entry, layout.directory)
        ignored_failures += failures
        if run:
            run.lineage = lineage
            run.training_images = lineage.training_image_count
            run.notes += lineage.notes
            runs.append(run)
    if not runs:
        raise min(ignored_failures, key=_has_non_generator_name).error

    runs, duplicate_notes = deduplicate_runs(runs)
    notes += duplicate_notes
    require_independent_runs(runs, layout.directory)
    _require_no_derived_samples(runs, layout.directory)
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        raise CheckpointError(
            f"{target} contains two runs with the same name, {max(names, key=names.count)!r}. "
            "Rename the runs to seed0, seed1 ..."
        )
    if ignored := layout.ignored + [failure.entry.path.as_posix() for failure in ignored_failures]:
        notes.append(f"Not runs, so ignored: {format_list(ignored, 8)}.")
    return runs, notes


def _open_training_run(
    entries: list[LayoutEntry],
    snapshot: str | None,
    open_entry: Callable[[LayoutEntry], RunInfo],
    directory: Path,
) -> tuple[RunInfo | None, list[_LoadFailure]]:
    """Open the snapshot that `snapshot` selects in each series of a training run's `entries`.

    Weights that match the architecture are a run regardless of their file name. The name only
    decides whether a failure to load may be ignored.

    Returns:
        The run, or None if `entries` are only auxiliary files; and the ignorable failures.
    """
    opened_by_digest = {}
    failures = []
    for entry, series in select_snapshots(entries, snapshot):
        try:
            run = open_entry(entry)
        except (StateDictMismatchError, UnreadableCheckpointError) as error:
            logger.debug("%s did not load as a generator: %s", entry.path, error)
            failures.append(_LoadFailure(entry=entry, error=error))
            continue
        # Checked only after loading, because auxiliary files have no steps.
        if not entry.name.matches_snapshot(snapshot):
            raise CheckpointError(
                f"{directory} has no snapshot {snapshot} among {format_entry_paths(series)}. Pass "
                "an existing step or tag as --snapshot."
            )
        if len(series) > 1:
            run.notes.insert(0, f"chosen from {len(series)} snapshots")
        opened_by_digest[run.content_digest] = (entry, run)

    if len(opened_by_digest) > 1:
        paths = format_entry_paths([entry for entry, _ in opened_by_digest.values()])
        raise CheckpointError(
            f"{directory} is ambiguous: {paths} could be different runs, or versions of one. For "
            "separate runs, rename them to seed0, seed1 ...; otherwise keep only the release "
            "candidate."
        )
    for failure in sorted(failures, key=_has_non_generator_name):
        if not _is_ignorable_failure(failure, has_generator=bool(opened_by_digest)):
            raise failure.error
    return next((run for _, run in opened_by_digest.values()), None), failures


def _open_entry(
    layout: CheckpointLayout,
    loader: GeneratorLoader,
    scaling: ScalingOptions,
    progress: ProgressReporter,
    entry: LayoutEntry,
) -> RunInfo:
    """Return the `RunInfo` for `entry`, by loading its weights or indexing its samples."""
    path = layout.directory / entry.path
    name = entry.name.display_name or layout.directory.resolve().name
    if entry.kind == "weights":
        network, notes = loader.load_generator(path)
        run = create_network_run(name, entry.path, compute_checkpoint_digest(path), network, notes)
        run.is_exported_graph = isinstance(network, GraphGenerator)
        return run

    with convert_error_class(CheckpointError):
        source = open_source(path)
        is_declared = naming.has_run_id_or_step(entry.path.as_posix())
        require_single_sample_set(source, layout.class_names, is_declared)
        try:
            samples = index_dataset(
                source, scaling, progress, get_thumbnail_sizes=get_thumbnail_sizes
            )
        except NonFiniteError:
            samples = None
        digest = source.compute_storage_digest(progress) if samples is None else samples.digest
    return RunInfo(
        name=name,
        path=entry.path,
        digest=digest,
        content_digest=digest,
        content=samples,
        non_finite="its samples" if samples is None else None,
    )


def _is_ignorable_failure(failure: _LoadFailure, has_generator: bool) -> bool:
    """Return whether `failure` is for a non-generator file whose omission excludes no seed."""
    path = failure.entry.path
    top_component = path.parts[0]
    is_seed = naming.find_run_ids(top_component) and not naming.is_non_generator_name(top_component)
    if is_seed and not has_generator:
        return False
    if isinstance(failure.error, UnreadableCheckpointError):
        return naming.is_non_generator_name(path.name)
    is_discriminator = any(map(naming.is_discriminator_name, path.parts[-2:]))
    return is_discriminator or isinstance(failure.error, UnrelatedStateDictError)


def _has_non_generator_name(failure: _LoadFailure) -> bool:
    """Return whether the file name in `failure` denotes a non-generator. Used as a sort key."""
    return naming.is_non_generator_name(failure.entry.path.name)


def _require_no_derived_samples(runs: list[RunInfo], directory: Path) -> None:
    """Raise `CheckpointError` if a sample run in `runs` may be the output of a network in `runs`.

    In a directory with `G.pt`, `samples/seed1` denotes a sampling seed, not a training seed.
    """

    def get_run_id_prefixes(run: RunInfo) -> set[str]:
        return {run_id.rstrip(digits) for run_id in naming.find_run_ids(run.path.as_posix())}

    network_runs = [run for run in runs if run.kind == "weights"]
    sample_runs = [run for run in runs if run.kind == "samples"]
    for network_run, sample_run in product(network_runs, sample_runs):
        if get_run_id_prefixes(network_run).isdisjoint(get_run_id_prefixes(sample_run)):
            raise CheckpointError(
                f"{directory} is ambiguous: {sample_run.path} could be a separate run, or samples "
                f"of {network_run.path}. For separate runs, rename all runs to seed0, seed1 ...; "
                "otherwise move the samples out of the checkpoint directory."
            )
