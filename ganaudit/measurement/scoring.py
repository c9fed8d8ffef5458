"""The inputs of `score`, and the `fid50k` protocol that constrains them.

`score` compares a real and a generated input. Each is a set of images, read from disk or sampled
from a generator, or a statistics file.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from ganaudit.checkpoints.file_types import is_weights_file
from ganaudit.checkpoints.naming import has_run_id_or_step
from ganaudit.checkpoints.sample_sets import require_single_sample_set
from ganaudit.data.dataset import Dataset, ImageStream
from ganaudit.data.extraction import extract_shards
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import open_source
from ganaudit.data.readers.archive import ArchiveSource
from ganaudit.data.readers.arrays import ArraySource
from ganaudit.data.source import ScalingOptions
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.execution import build_feature_extractors
from ganaudit.evaluators.registry import resolve_evaluator_name
from ganaudit.evaluators.statistics import (
    FeatureStatistics,
    StatisticsMetadata,
    has_statistics_and_images,
    is_statistics_file,
    read_statistics,
    write_statistics,
)
from ganaudit.generators.run_set import (
    Checkpoints,
    describe_output_range,
    get_sample_scaling,
    open_run_set,
)
from ganaudit.measurement.plan import list_resize_notes
from ganaudit.metrics.feature_set import MIN_IMAGE_COUNT, FeatureMoments
from ganaudit.project.config import merge_options
from ganaudit.project.evaluators import list_evaluator_files
from ganaudit.project.splits import get_default_sample_count, read_dataset, require_image_count
from ganaudit.runtime.arrays import FeatureMatrix, ImageSize
from ganaudit.runtime.errors import CheckpointError, ConfigurationError, DataError
from ganaudit.runtime.files import walk_files
from ganaudit.runtime.formatting import format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.option_types import EvaluatorSpec
from ganaudit.schema.options import AuditOptions
from ganaudit.schema.results import SideName

logger = logging.getLogger(__name__)

# FID as papers report it (NVlabs' `fid50k_full`): the 2015 Inception model, 50,000 samples, and the
# whole training set.
FID50K_NAME = "fid50k"
FID50K_EVALUATOR = "inception-2015"
FID50K_SAMPLE_COUNT = 50_000

_SHARDS_PER_UPDATE = 32  # of the running mean and covariance


@dataclass(frozen=True)
class ImageInput:
    """The first `image_count` images of a stream. Its attributes mirror `FeatureStatistics`."""

    name: str
    images: ImageStream
    image_count: int
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> ImageSize:
        return self.images.size

    @property
    def is_resized(self) -> bool:
        return isinstance(self.images, Dataset) and self.images.is_resized

    @property
    def class_counts(self) -> dict[str, int]:
        labels = self.images.labels
        return {} if labels is None else dict(Counter(labels[: self.image_count].tolist()))

    @property
    def class_names(self) -> list[str] | None:
        return self.images.source.class_names if isinstance(self.images, Dataset) else None


ScoreInput = ImageInput | FeatureStatistics


def read_statistics_inputs(
    sources: dict[SideName, Any], prefer_statistics: bool, device: torch.device
) -> dict[SideName, FeatureStatistics]:
    """Load those `sources` that are statistics files.

    A file that also contains images is treated as images, unless it is the real input and
    `prefer_statistics` is set.
    """
    statistics = {}
    for side, source in sources.items():
        if not isinstance(source, Path) or not is_statistics_file(source):
            continue
        if (prefer_statistics and side == "real") or not has_statistics_and_images(source):
            statistics[side] = read_statistics(source, device)
    return statistics


def open_score_inputs(
    sources: dict[SideName, Any],
    options: AuditOptions,
    device: torch.device,
    progress: ProgressReporter,
) -> dict[SideName, ScoreInput]:
    """Open the real and the generated input, and resize the real images to the samples' size.

    Args:
        sources: For each side, a path, images in memory, a generator or loaded statistics. If
            "generated" is None, only the real input is returned.

    Raises:
        DataError: If images are unreadable or too few, or real statistics have another image size.
        CheckpointError: If the generator cannot be sampled, or there is more than one run.
    """
    real = sources["real"]
    generated = sources["generated"]
    if not isinstance(real, FeatureStatistics):
        real = _open_real_images(real, options, progress)
    if generated is None:
        return {"real": real}
    if _is_generator(generated):
        generated = _sample_generator(generated, real, options, device, progress)
    elif not isinstance(generated, FeatureStatistics):
        generated = _open_sample_images(generated, real, options, progress)
    if generated.size:
        real = _resize_real_input(real, generated.size)
    logger.info("Scoring %s against %s", generated.name, real.name)
    return {"real": real, "generated": generated}


def to_dataset(real: ScoreInput) -> Dataset:
    """Return `real` as a `Dataset`, which provides the class proportions for sampling.

    For statistics it is a placeholder with one blank image and the recorded labels.
    """
    if isinstance(real, ImageInput):
        assert isinstance(real.images, Dataset)
        return real.images
    blank_image = np.zeros((1, *(real.size or (8, 8)), 3), np.uint8)
    source = ArraySource(Path(real.name), blank_image, {})
    source.class_names = real.class_names
    labels = None
    if real.class_counts:
        labels = np.repeat(list(real.class_counts), list(real.class_counts.values()))
    return replace(index_dataset(source, ScalingOptions(), ProgressReporter()), labels=labels)


def compute_moments(
    score_input: ScoreInput,
    evaluator: Evaluator,
    device: torch.device,
    progress: ProgressReporter,
    title: str,
) -> FeatureMoments:
    """Return the feature mean and covariance of `score_input` under `evaluator`.

    The features are streamed because storing those of ImageNet would require 10 GB. Progress is
    reported under `title`.
    """
    if isinstance(score_input, FeatureStatistics):
        return score_input.moments
    name = evaluator.protocol.name
    extractors = build_feature_extractors({name: evaluator})
    image_count = score_input.image_count
    with progress.track_task(title, image_count) as advance:

        def iter_shard_features() -> Iterator[FeatureMatrix]:
            for arrays in extract_shards(score_input.images.iter_shards(image_count), extractors):
                features = arrays[name]["features"]
                yield features
                advance(len(features))

        groups = batched(iter_shard_features(), _SHARDS_PER_UPDATE, strict=False)
        batches = (torch.from_numpy(np.concatenate(group)).to(device) for group in groups)
        return FeatureMoments.from_batches(batches, image_count)


def save_statistics(
    path: Path, image_input: ImageInput, moments: FeatureMoments, evaluator: Evaluator
) -> str:
    """Write the `moments` and metadata of `image_input` to `path`, and return a status note."""
    metadata = StatisticsMetadata(
        evaluator=evaluator.protocol,
        count=image_input.image_count,
        size=image_input.size,
        resized=image_input.is_resized,
        families=image_input.class_counts,
        classes=image_input.class_names,
        notes=image_input.notes,
    )
    write_statistics(path, moments, metadata)
    return f"Saved {path}: statistics of {metadata.count:,} images under {evaluator.protocol.name}."


def _open_real_images(source: Any, options: AuditOptions, progress: ProgressReporter) -> ImageInput:
    dataset = read_dataset(source, options, progress)
    path = dataset.source.path
    notes = []
    if dataset.crop:
        notes.append(f"Real images were centre-cropped to {dataset.crop}.")
    if is_statistics_file(path):
        notes.append(
            f"The images in {path.name} were used, not its mu and sigma, which may describe a "
            "larger set. To use those, add --statistics-by EVALUATOR."
        )
    return ImageInput(name=str(path), images=dataset, image_count=len(dataset), notes=notes)


def _resize_real_input(real: ScoreInput, size: ImageSize) -> ScoreInput:
    """Return `real` resized to `size`, so that the metrics exclude resolution differences."""
    if real.size is None or real.size == size:
        return real
    if isinstance(real, FeatureStatistics):
        raise DataError(
            f"{real.name} describes images of {real.size[1]} x {real.size[0]} pixels, but the "
            f"samples are {size[1]} x {size[0]}. Score the samples against the real images with "
            "--save-real, to compute statistics at that resolution."
        )
    notes = [*real.notes, *list_resize_notes(real.size, size)]
    return replace(real, images=to_dataset(real).resize_dataset(size), notes=notes)


def _is_generator(source: Any) -> bool:
    """Return whether `source` is or contains a checkpoint file or a callable."""
    if isinstance(source, Path):
        return any(map(is_weights_file, walk_files(source) if source.is_dir() else [source]))
    if isinstance(source, dict):
        return callable(source) or any(map(callable, source.values()))
    return callable(source) or (isinstance(source, list | tuple) and any(map(callable, source)))


def _open_sample_images(
    samples: Any, real: ScoreInput, options: AuditOptions, progress: ProgressReporter
) -> ImageInput:
    source = open_source(samples, "the samples in memory")
    require_image_count(len(source), MIN_IMAGE_COUNT, source.path)
    # A shard pattern denotes one set. Without real labels, subdirectories may be unknown classes.
    is_sharded = isinstance(source, ArchiveSource) and not source.path.is_file()
    is_single_set = (
        has_run_id_or_step(source.path.as_posix()) or is_sharded or not real.class_counts
    )
    require_single_sample_set(source, real.class_counts, is_single_set)
    dataset = index_dataset(source, get_sample_scaling(options), progress)
    notes = []
    if dataset.value_range != (0, 255):
        range_note = describe_output_range(dataset.value_range, to_dataset(real), options)
        notes.append(f"{source.path.name}: {range_note}.")
    return _create_sample_input(str(source.path), dataset, options.samples, notes)


def _sample_generator(
    generator: Checkpoints,
    real: ScoreInput,
    options: AuditOptions,
    device: torch.device,
    progress: ProgressReporter,
) -> ImageInput:
    name = str(generator) if isinstance(generator, Path) else "the generator"
    real_dataset = to_dataset(real)
    sample_count = options.samples or get_default_sample_count(real.image_count or 10_000)
    excluded_paths = [real_dataset.source.path, *list_evaluator_files(options)]
    run_set = open_run_set(
        generator, real_dataset, sample_count, options, device, progress, excluded_paths
    )
    if len(run_set.runs) > 1:
        run_names = format_list(run.name for run in run_set.runs)
        raise CheckpointError(
            f"{name} contains the runs {run_names}. Pass a single run, or use `ganaudit evaluate`."
        )
    [run] = run_set.runs
    if run.non_finite:
        raise CheckpointError(f"{name} cannot be scored: {run.non_finite} contain NaN or infinity.")
    notes = [f"{run.name}: {'; '.join(run.notes)}.", *run_set.notes]
    return _create_sample_input(name, run_set.streams[run.name], sample_count, notes)


def _create_sample_input(
    name: str, images: ImageStream, max_count: int | None, notes: list[str]
) -> ImageInput:
    """Return at most `max_count` of `images`. Streams are in pseudo-random order."""
    image_count = min(len(images), max_count or len(images))
    if image_count < len(images):
        notes = [*notes, f"A random {image_count:,} of the {len(images):,} samples were taken."]
    return ImageInput(name=name, images=images, image_count=image_count, notes=notes)


def apply_fid50k_options(protocol: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides` plus the protocol's settings, which thus override `ganaudit.toml`.

    Raises:
        ConfigurationError: If `protocol` is unknown, or an explicit option conflicts with it.
    """
    if protocol != FID50K_NAME:
        raise ConfigurationError(
            f"Unknown protocol {protocol}. The only supported protocol is {FID50K_NAME}."
        )
    settings = {"samples": FID50K_SAMPLE_COUNT, "truncation": 1, "evaluator": FID50K_EVALUATOR}
    requested = merge_options(settings, {key: overrides.get(key) for key in settings})
    if requested.samples != FID50K_SAMPLE_COUNT:
        _raise_fid50k_error(f"requires {FID50K_SAMPLE_COUNT:,} samples, not {requested.samples:,}")
    if requested.truncation != 1:
        _raise_fid50k_error(f"requires truncation 1, not {requested.truncation}")
    validate_fid50k_evaluators(requested.evaluator)
    return overrides | settings


def validate_fid50k_evaluators(specs: Iterable[EvaluatorSpec]) -> None:
    """Raise `ConfigurationError` if any of `specs` is not the protocol's evaluator."""
    other_names = [name for name in map(resolve_evaluator_name, specs) if name != FID50K_EVALUATOR]
    if other_names:
        _raise_fid50k_error(f"requires {FID50K_EVALUATOR}, not {format_list(other_names)}")


def validate_fid50k_inputs(real: ScoreInput, generated: ScoreInput | None) -> list[str]:
    """Validate `real` and `generated` against fid50k. Return notes on unverifiable conditions.

    Raises:
        ConfigurationError: If the sample count differs, or any image was resized.
    """
    if generated and generated.image_count != FID50K_SAMPLE_COUNT:
        count = generated.image_count
        actual = f"has {count:,}" if count else "does not record its sample count"
        _raise_fid50k_error(
            f"requires {FID50K_SAMPLE_COUNT:,} samples, but {generated.name} {actual}"
        )
    if generated and generated.is_resized:
        _raise_fid50k_error(
            f"allows no resizing, and the samples in {generated.name} differ in size"
        )
    if real.size and real.is_resized:
        _raise_fid50k_error(
            f"allows no resizing, because the filter affects FID, and the images in {real.name} "
            f"are not all of {real.size[1]} x {real.size[0]} pixels",
            fix_prefix="Pass the training set as it was prepared for training, or omit",
        )
    return [
        f"This FID is comparable with published values only if {real.name} covers the whole "
        "training set, and the samples were neither truncated nor filtered."
    ]


def _raise_fid50k_error(violation: str, fix_prefix: str = "Omit") -> NoReturn:
    raise ConfigurationError(
        f"The {FID50K_NAME} protocol {violation}. {fix_prefix} --protocol to compute an FID that "
        "is not comparable with published values."
    )
