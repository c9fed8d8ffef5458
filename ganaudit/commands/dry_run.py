"""`evaluate --dry-run`: predict an audit's runs, duration and undecidable criteria.

A dry run creates no lock and spends no trial. It times each step on a few images, and extrapolates
to an audit with an empty cache.
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ganaudit.copy_detection.index import TARGET_FALSE_POSITIVE_RATE, CopyIndex
from ganaudit.copy_detection.retrieval import MIN_ENTRIES_FOR_CELLS
from ganaudit.data.dataset import SAMPLE_BLOCK_SIZE, Dataset, ImageStream
from ganaudit.data.indexing import probe_dataset
from ganaudit.data.pixels import resize_images
from ganaudit.evaluators import classifier
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.classifier import CLASSIFIER_NAME, ClassifierEvaluator, LabelledImages
from ganaudit.evaluators.registry import resolve_evaluator_name
from ganaudit.generators.run_set import Checkpoints, RunSet
from ganaudit.generators.sampling import GeneratedImages
from ganaudit.lock.ledger import Ledger
from ganaudit.lock.store import SplitName
from ganaudit.measurement.downstream import DOWNSTREAM_SEED_COUNT
from ganaudit.measurement.duplicate_runs import mark_duplicate_runs
from ganaudit.measurement.plan import open_runs
from ganaudit.measurement.run_measurer import CALIBRATION_IMAGE_COUNT, build_run_record
from ganaudit.measurement.sample_images import GRID_IMAGE_COUNT, render_grid
from ganaudit.metrics.feature_set import FeatureSet
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.registry import compute_metrics
from ganaudit.project.config import (
    ConfigPath,
    get_checkpoint_path,
    load_options,
    load_release_config,
)
from ganaudit.project.evaluators import (
    MAX_TRAINING_EXAMPLES,
    list_judged_evaluators,
    open_evaluators,
)
from ganaudit.project.loading import ProjectSources, resolve_lock_directory
from ganaudit.project.locking import (
    CLUSTER_COUNT_RANGE,
    get_clustering_image_limit,
    list_cluster_names,
)
from ganaudit.project.splits import (
    get_default_sample_count,
    get_real_reference_size,
    get_substitute_holdout_size,
    list_class_names,
)
from ganaudit.report.html import render_dry_run_page
from ganaudit.report.output_files import create_private_directory, write_output
from ganaudit.runtime.arrays import THUMBNAIL_SIZE, Array, Images, get_classifier_size
from ganaudit.runtime.cpu import get_cpu_count
from ganaudit.runtime.formatting import format_count
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import RunEvidence
from ganaudit.schema.results import DryRunResult
from ganaudit.verdict.power_analysis import PowerAnalysisInput, find_undecidable_criteria

logger = logging.getLogger(__name__)

# The sizes of the workloads that are timed.
_PROBE_INDICES = np.arange(32)
_PROBE_STEP_COUNT = 5
_PROBE_FEATURE_COUNT = 500
_PROBE_INDEX_SIZE = 2048


def dry_run(
    checkpoints: Checkpoints,
    *,
    config: str | Path | None = None,
    progress: ProgressReporter | None = None,
    **options: Any,
) -> DryRunResult:
    """Return the predicted runs, duration and undecidable criteria of an audit of `checkpoints`.

    The parameters are those of `evaluate`. A page of samples and training images is written
    only if `out` is set.

    Raises:
        AuditError: The options, the data or the checkpoints are unusable.
    """
    result, _ = execute_dry_run(checkpoints, config, options, progress or ProgressReporter())
    return result


def execute_dry_run(
    checkpoints: Checkpoints,
    config: ConfigPath,
    overrides: dict[str, Any],
    progress: ProgressReporter,
    default_directory: Path | None = None,
) -> tuple[DryRunResult, Path | None]:
    """Return the dry-run result for `checkpoints`, and the path of its HTML page or None.

    The arguments are those of `commands.evaluate.run_audit`.
    """
    checkpoint_path = get_checkpoint_path(checkpoints)
    options = load_options(checkpoint_path, config, overrides, progress)
    policy = load_release_config(options).policy
    lock_directory = resolve_lock_directory(options, checkpoint_path)
    project = ProjectSources.from_options(options, lock_directory, progress)
    result = _build_dry_run_result(checkpoints, project, policy)

    output_directory = options.out or default_directory
    if not output_directory:
        return result, None
    create_private_directory(output_directory)
    page_path = output_directory / "private" / "dry-run.html"
    write_output(page_path, render_dry_run_page(result))
    return result, page_path


def _build_dry_run_result(
    checkpoints: Checkpoints, project: ProjectSources, policy: Policy
) -> DryRunResult:
    datasets = project.read_splits(probe_dataset)
    train = datasets["train"]
    holdout = datasets.get(project.options.split)
    comparison_count = get_substitute_holdout_size(len(train)) if holdout is None else len(holdout)
    sample_count = project.options.samples or get_default_sample_count(comparison_count)
    _, run_set = open_runs(checkpoints, project, train, sample_count)
    runs = _build_run_records(run_set, sample_count)
    runs = mark_duplicate_runs(runs, run_set.streams, project.device, project.progress)

    finite_runs = [run for run in runs if run.samples]
    sizes = _compute_audit_sizes(finite_runs, train, comparison_count, holdout is not None)
    notes = [*run_set.notes, _describe_lock(project)]
    step_seconds = {}
    undecidable = {}
    if finite_runs:
        step_seconds = estimate_step_seconds(project, datasets, run_set, sizes, policy)
        undecidable = find_undecidable_criteria(sizes, policy)
    return DryRunResult(
        runs=runs,
        notes=notes,
        splits={name: _describe_split(dataset) for name, dataset in datasets.items()},
        seconds=step_seconds,
        undecidable=undecidable,
        training_grid=_render_first_images(train.resize_dataset(run_set.size or train.size)),
    )


def _build_run_records(run_set: RunSet, sample_count: int) -> list[RunEvidence]:
    """Return a `RunEvidence` for each run of `run_set`, with a count and a grid if finite."""
    runs = []
    for run_info in run_set.runs:
        if stream := run_set.streams.get(run_info.name):
            samples = min(len(stream), sample_count)
            run = build_run_record(run_info, samples=samples, grid=_render_first_images(stream))
        else:
            run = build_run_record(run_info)
        runs.append(run)
    return runs


def _render_first_images(stream: ImageStream) -> str:
    return render_grid(stream.read_images(np.arange(min(len(stream), GRID_IMAGE_COUNT))))


def _compute_audit_sizes(
    runs: list[RunEvidence], train: Dataset, comparison_count: int, has_holdout: bool
) -> PowerAnalysisInput:
    """Return the image counts of `runs` and `train` for the power analysis.

    If `train` is unlabelled, its clusters are assumed to be of equal size.
    """
    if train.labels is not None and (class_names := list_class_names(train)):
        class_shares = np.unique_counts(train.labels).counts / len(train)
    else:
        class_names = list_cluster_names(min(CLUSTER_COUNT_RANGE))
        class_shares = np.full(len(class_names), 1 / len(class_names))
    available_count = len(train) if has_holdout else len(train) - comparison_count
    return PowerAnalysisInput(
        runs=runs,
        train_count=len(train),
        holdout_count=comparison_count if has_holdout else None,
        comparison_count=comparison_count,
        real_reference_count=get_real_reference_size(available_count, comparison_count),
        calibration_count=min(len(train), CALIBRATION_IMAGE_COUNT),
        chance_rate=TARGET_FALSE_POSITIVE_RATE,
        class_shares=dict(zip(class_names, class_shares.tolist(), strict=True)),
    )


def _describe_lock(project: ProjectSources) -> str:
    if not project.lock:
        return f"The audit will lock the data into {project.lock_directory}."
    ledger = Ledger.from_lock(project.lock, project.options.budget)
    return (
        f"{ledger.spent_trials} of the {ledger.budget} trials of {project.lock_directory} are "
        "spent."
    )


def _describe_split(dataset: Dataset) -> str:
    height, width = dataset.size
    class_names = list_class_names(dataset)
    parts = [
        f"{dataset.source.path}: {format_count(len(dataset), 'image')}",
        f"mostly {width} x {height}",
        f"{len(class_names)} classes" if class_names else "no labels",
    ]
    if dataset.groups is not None:
        parts.append(format_count(len(np.unique(dataset.groups)), "group"))
    return ", ".join(parts)


def estimate_step_seconds(
    project: ProjectSources,
    datasets: dict[SplitName, Dataset],
    run_set: RunSet,
    sizes: PowerAnalysisInput,
    policy: Policy,
) -> dict[str, float]:
    """Return the estimated seconds of each audit step for `sizes` with an empty cache, by name."""
    logger.info("Timing each step on %d images", len(_PROBE_INDICES))
    lock = project.lock
    device = project.device
    samples = next(iter(run_set.streams.values()))
    train = datasets["train"].resize_dataset(samples.size)
    real_count = sum(map(len, datasets.values()))
    sample_count = sum(run.samples for run in sizes.runs)
    embedded_real_count = sizes.comparison_count + sizes.real_reference_count
    classifier_train_count = len(train) - sizes.real_reference_count

    start_time = perf_counter()
    images = train.read_images(_PROBE_INDICES % len(train))
    read_seconds = (perf_counter() - start_time) / len(images)
    step_seconds, probe_classifier = _time_training_step(images, device)

    specs = list_judged_evaluators(project.options, lock)
    judged_names = [resolve_evaluator_name(spec) for spec in specs]
    other_specs = [spec for spec in specs if resolve_evaluator_name(spec) != CLASSIFIER_NAME]
    evaluators = open_evaluators(
        other_specs, lock, None, project.options, device, ProgressReporter()
    )
    if train.labels is not None or CLASSIFIER_NAME in judged_names:
        evaluators[CLASSIFIER_NAME] = probe_classifier

    # The classifier uses cached thumbnails. Any other evaluator decodes the images again.
    read_count = real_count + (embedded_real_count if other_specs else 0)
    seconds = {
        "reading images": read_seconds * read_count,
        "sampling": _time_sampling(samples) * sample_count,
        "copy search": _estimate_copy_search_seconds(images, sizes, real_count, device),
    }
    if CLASSIFIER_NAME in evaluators and not (lock and CLASSIFIER_NAME in lock.manifest.evaluators):
        step_count = _count_training_steps(classifier_train_count)
        seconds["training the classifier"] = step_seconds * step_count
    if "downstream" in policy.criteria:
        network_count = DOWNSTREAM_SEED_COUNT * (len(sizes.runs) + 1)
        step_count = _count_training_steps(len(train)) * network_count
        seconds["the downstream test"] = step_seconds * step_count
    for name, evaluator in evaluators.items():
        image_seconds, dimensions = _time_embedding(evaluator, images, device)
        seconds[name] = image_seconds * (sample_count + embedded_real_count)
        if not lock and train.labels is None and name == judged_names[0]:
            clustered_count = min(classifier_train_count, get_clustering_image_limit(evaluator))
            seconds["fitting clusters"] = image_seconds * clustered_count
        if name in judged_names:
            metric_seconds = _estimate_metric_seconds(dimensions, sizes, device)
            seconds["metrics"] = seconds.get("metrics", 0) + metric_seconds
    return seconds


def _time_call(function: Callable[[], object]) -> float:
    start_time = perf_counter()
    function()
    return perf_counter() - start_time


def _time_training_step(images: Images, device: torch.device) -> tuple[float, ClassifierEvaluator]:
    """Return the median seconds per training step on `images`, and an untrained classifier.

    The classifier has the same inference cost as a trained one.
    """
    image_size = get_classifier_size(images.shape[1:3])
    examples = LabelledImages(images=resize_images(images, image_size), labels=_PROBE_INDICES % 2)
    timestamps = []
    network = classifier.train_network(
        [examples],
        class_count=2,
        step_count=_PROBE_STEP_COUNT,
        device=device,
        advance=lambda _: timestamps.append(perf_counter()),
        update_weights=False,
    )
    step_seconds = float(np.median(np.diff(timestamps)))
    return step_seconds, ClassifierEvaluator.from_network(network, image_size[0], device)


def _count_training_steps(example_count: int) -> int:
    return classifier.get_training_step_count(min(example_count, MAX_TRAINING_EXAMPLES))


def _time_sampling(stream: ImageStream) -> float:
    """Return the seconds to read or generate one sample of `stream`."""
    rows = _PROBE_INDICES
    if isinstance(stream, GeneratedImages):  # its first block is already drawn
        rows = SAMPLE_BLOCK_SIZE + np.arange(SAMPLE_BLOCK_SIZE)
    return _time_call(partial(stream.read_images, rows % len(stream))) / len(rows)


def _time_embedding(
    evaluator: Evaluator, images: Images, device: torch.device
) -> tuple[float, int]:
    """Return the seconds per image of `evaluator`, and its feature dimension.

    The timed batch repeats `images` to a size that saturates `device`.
    """
    # The first call also builds the network.
    dimensions = evaluator.embed_images(images[:1]).shape[1]
    batch_size = 128 if device.type == "cuda" else 4 * get_cpu_count()
    batch = images[np.arange(batch_size) % len(images)]
    return _time_call(partial(evaluator.embed_images, batch)) / batch_size, dimensions


def _estimate_copy_search_seconds(
    images: Images, sizes: PowerAnalysisInput, real_count: int, device: torch.device
) -> float:
    """Estimate the seconds to index `real_count` images and run all of the audit's searches.

    A query has a fixed cost and a cost that grows with the index. Timing two index sizes separates
    them.
    """
    queries = resize_images(images, THUMBNAIL_SIZE)
    noise_shape = (_PROBE_INDEX_SIZE, *queries.shape[1:])
    noise: Array = np.random.default_rng(0).integers(0, 256, noise_shape, np.uint8)
    small_index = CopyIndex(noise[: len(_PROBE_INDICES)], None, device)
    start_time = perf_counter()
    large_index = CopyIndex(noise, None, device)
    indexing_seconds = (perf_counter() - start_time) / _PROBE_INDEX_SIZE

    def measure_query_time(index: CopyIndex) -> float:
        return min(_time_call(partial(index.find_matches, queries)) for _ in range(2)) / len(
            queries
        )

    fixed_seconds = measure_query_time(small_index)
    entry_seconds = max(measure_query_time(large_index) - fixed_seconds, 0) / _PROBE_INDEX_SIZE

    def estimate_query_seconds(index_size: int) -> float:
        # On a CPU, the inverted-file search skips a growing share of a larger index. The exponent
        # is fitted to benchmarks/copies.py.
        speedup = 1 if device.type == "cuda" else max(index_size / MIN_ENTRIES_FOR_CELLS, 1) ** 0.25
        return float(fixed_seconds + entry_seconds * index_size / speedup)

    sample_count = sum(run.samples for run in sizes.runs)
    held_out_count = real_count - sizes.train_count
    return (
        indexing_seconds * real_count
        + estimate_query_seconds(sizes.train_count) * (held_out_count + sample_count)
        + estimate_query_seconds(held_out_count) * (sizes.calibration_count + sample_count)
    )


def _estimate_metric_seconds(
    dimensions: int, sizes: PowerAnalysisInput, device: torch.device
) -> float:
    """Estimate the seconds to compute all metrics for `sizes`, with `dimensions` features.

    The pairwise pass is proportional to the number of pairs, and the rest to the number of images.
    """
    shape = (2, _PROBE_FEATURE_COUNT, dimensions)
    real_features, generated = np.random.default_rng(0).random(shape, np.float32)
    real = FeatureSet(real_features, None, device)
    total_seconds = _time_call(lambda: compute_metrics(real, FeatureSet(generated, None, device)))
    pairwise_seconds = _time_call(
        lambda: PairwiseStatistics(real, FeatureSet(generated, None, device))
    )
    image_count = sum(run.samples for run in sizes.runs) + sizes.real_reference_count
    sample_scale = image_count / _PROBE_FEATURE_COUNT
    holdout_scale = sizes.comparison_count / _PROBE_FEATURE_COUNT
    linear_seconds = max(total_seconds - pairwise_seconds, 0)
    return sample_scale * (pairwise_seconds * holdout_scale + linear_seconds)
