"""The `score` command: metrics of one sample set against real images, without a verdict."""

import logging
from dataclasses import dataclass
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ganaudit.checkpoints.hub import locate_checkpoints
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.execution import extract_features
from ganaudit.evaluators.pretrained import PretrainedEvaluator
from ganaudit.evaluators.registry import (
    DEFAULT_EVALUATOR,
    resolve_evaluator_name,
    validate_evaluator_specs,
)
from ganaudit.evaluators.statistics import (
    FeatureStatistics,
    get_statistics_evaluators,
    list_statistics_warnings,
    validate_evaluator_names,
    validate_feature_count,
    validate_statistics_path,
)
from ganaudit.generators.run_set import Checkpoints
from ganaudit.lock.store import AuditLock
from ganaudit.measurement.plan import describe_resize_method
from ganaudit.measurement.result_cache import compute_cached_metrics, memoize_arrays
from ganaudit.measurement.scoring import (
    ImageInput,
    ScoreInput,
    apply_fid50k_options,
    compute_moments,
    open_score_inputs,
    read_statistics_inputs,
    save_statistics,
    to_dataset,
    validate_fid50k_evaluators,
    validate_fid50k_inputs,
)
from ganaudit.metrics.feature_set import (
    DENSITY_COVERAGE_K,
    MIN_IMAGE_COUNT,
    PRECISION_RECALL_K,
    ArrayCache,
    FeatureMoments,
    FittedGaussian,
    compute_uncached_arrays,
)
from ganaudit.metrics.fid import compute_fid
from ganaudit.project.config import load_options
from ganaudit.project.evaluators import describe_evaluator, open_evaluators
from ganaudit.runtime.arrays import FeatureMatrix
from ganaudit.runtime.devices import handle_out_of_memory, select_device
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import Metrics
from ganaudit.schema.option_types import DataInput, EvaluatorSpec, normalize_data_input
from ganaudit.schema.options import AuditOptions
from ganaudit.schema.results import ScoreProtocol, ScoreReference, ScoreResult, SideName

logger = logging.getLogger(__name__)

_MAX_REFERENCE_PART_SIZE = 10_000
_PROGRESS_TITLES = {"real": "Reading real images", "generated": "Reading samples"}


@dataclass(frozen=True)
class _ScoreMeasurements:
    metrics: Metrics
    # Includes at least the sides whose statistics are saved.
    moments: dict[SideName, FeatureMoments]
    real_reference: ScoreReference | None = None


def score(
    real: DataInput,
    generated: DataInput | Checkpoints | None = None,
    *,
    protocol: str | None = None,
    statistics_by: EvaluatorSpec | Path | None = None,
    save_real: str | Path | None = None,
    save_generated: str | Path | None = None,
    config: str | Path | None = None,
    progress: ProgressReporter | None = None,
    **options: Any,
) -> ScoreResult:
    """Compute the metrics of `generated` against `real`. No holdout query is recorded.

    Only FID is computed if either input is a statistics file, or if `protocol` is set.

    Args:
        real: Real images, or a statistics file.
        generated: Samples, one generator, or a statistics file. It may be None with `save_real`.
        protocol: "fid50k", to enforce the protocol with which papers report FID.
        statistics_by: The evaluator that computed a statistics file from another tool.
        save_real: An `.npz` path at which to save the real images' statistics.
        save_generated: An `.npz` path at which to save the samples' statistics.
        config: The config file, instead of `ganaudit.toml`.
        progress: Receives status messages and progress.
        **options: The command's other flags, as keywords.

    Returns:
        The metrics by evaluator, their real reference, the measurement protocol and notes.

    Raises:
        AuditError: If an input cannot be read, or the inputs and options are inconsistent.
    """
    progress = progress or ProgressReporter()
    generated_path = None
    if isinstance(generated, str | PathLike):
        generated_path = locate_checkpoints(Path(generated)).path
    if protocol is not None:
        options = apply_fid50k_options(protocol, options)
    if isinstance(statistics_by, Path):
        statistics_by = str(statistics_by)
    settings = load_options(generated_path, config, options, progress)
    device = select_device(settings.device)

    sources: dict[SideName, Any] = {
        "real": normalize_data_input(real),
        "generated": generated_path or generated,
    }
    prefer_statistics = bool(protocol) or statistics_by is not None
    statistics = read_statistics_inputs(sources, prefer_statistics, device)
    statistics_files = list(statistics.values())
    specs = _select_evaluators(settings, statistics_files, statistics_by, protocol)
    save_paths = _validate_save_paths(
        {"real": save_real, "generated": save_generated}, sources, statistics, specs
    )

    inputs = open_score_inputs(sources | statistics, settings, device, progress)
    notes = validate_fid50k_inputs(inputs["real"], inputs.get("generated")) if protocol else []
    evaluators = _load_evaluators(specs, inputs["real"], settings, device, progress)
    evaluator = next(iter(evaluators.values()))
    _validate_statistics_evaluator(statistics_files, evaluator)

    image_inputs = {side: value for side, value in inputs.items() if isinstance(value, ImageInput)}
    has_all_metrics = len(image_inputs) == 2 and not protocol
    if has_all_metrics:
        measured = _measure_all_metrics(image_inputs, evaluators, [*save_paths], device, progress)
    else:
        measured = _measure_fid(inputs, evaluator, device, progress)

    moments = list(measured.moments.values())
    notes += list_statistics_warnings(statistics_files, moments, evaluator.protocol.name)
    for score_input in reversed(inputs.values()):
        notes += score_input.notes
    for side, path in save_paths.items():
        notes.append(save_statistics(path, image_inputs[side], measured.moments[side], evaluator))
    return ScoreResult(
        metrics=measured.metrics,
        yardstick=measured.real_reference,
        protocol=_build_protocol(protocol, inputs, evaluators, settings, has_all_metrics),
        notes=notes,
    )


def _select_evaluators(
    options: AuditOptions,
    files: list[FeatureStatistics],
    statistics_by: EvaluatorSpec | None,
    protocol: str | None,
) -> list[EvaluatorSpec]:
    """Return `options.evaluator`, or else the evaluator of `files`, or else the default."""
    file_evaluators = get_statistics_evaluators(files, statistics_by)
    specs = options.evaluator or file_evaluators[:1] or [DEFAULT_EVALUATOR]
    if protocol:
        validate_fid50k_evaluators(file_evaluators)
    validate_evaluator_names(files, file_evaluators, specs)
    validate_evaluator_specs([*specs, *options.weights])
    return specs


def _validate_save_paths(
    requested_paths: dict[SideName, str | Path | None],
    sources: dict[SideName, Any],
    statistics: dict[SideName, FeatureStatistics],
    specs: list[EvaluatorSpec],
) -> dict[SideName, Path]:
    """Validate `requested_paths` (`--save-real`, `--save-generated`), and return those set."""
    paths = {side: Path(path) for side, path in requested_paths.items() if path}
    if sources["generated"] is None and "real" not in paths:
        raise ConfigurationError(
            "Neither --generated nor --save-real is set. Pass the samples with --generated, or "
            "a statistics output path with --save-real."
        )
    if paths and len(names := set(map(resolve_evaluator_name, specs))) > 1:
        raise ConfigurationError(
            f"A statistics file contains the features of one evaluator, but {len(names)} are "
            "selected. Pass only one --evaluator."
        )
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise ConfigurationError(
            f"--save-real and --save-generated are the same file, {paths['real']}. Use two "
            "different paths."
        )
    for side, path in paths.items():
        if side in statistics or sources[side] is None:
            raise ConfigurationError(f"--save-{side} requires images or a generator as --{side}.")
        if any(path.resolve() == Path(file.name).resolve() for file in statistics.values()):
            raise ConfigurationError(
                f"{path} is an input of this command. Pass a different path with --save-{side}."
            )
        validate_statistics_path(path)
    return paths


def _load_evaluators(
    specs: list[EvaluatorSpec],
    real: ScoreInput,
    options: AuditOptions,
    device: torch.device,
    progress: ProgressReporter,
) -> dict[str, Evaluator]:
    """Return the evaluators of `specs`, by name.

    `classifier` is loaded from the lock, or else trained on `real`.
    """
    lock = AuditLock.from_directory(options.lock) if options.lock else None
    training_data = to_dataset(real) if isinstance(real, ImageInput) else None
    return open_evaluators(specs, lock, training_data, options, device, progress)


def _validate_statistics_evaluator(files: list[FeatureStatistics], evaluator: Evaluator) -> None:
    """Raise `ConfigurationError` if any of `files` was not computed with `evaluator`.

    The weights, the preprocessing and the feature dimension must all match.
    """
    for file in files:
        if file.evaluator and file.evaluator != evaluator.protocol:
            raise ConfigurationError(
                f"{file.name} was computed with {describe_evaluator(file.evaluator)}, not with "
                f"{describe_evaluator(evaluator.protocol)}. Use the file's evaluator, or recompute "
                "the statistics."
            )
        if isinstance(evaluator, PretrainedEvaluator):
            validate_feature_count(file, evaluator.name, evaluator.feature_count)


def _measure_fid(
    inputs: dict[SideName, ScoreInput],
    evaluator: Evaluator,
    device: torch.device,
    progress: ProgressReporter,
) -> _ScoreMeasurements:
    """Return the feature moments of `inputs` under `evaluator`, and the FID if there are two."""
    name = evaluator.protocol.name
    logger.info("Computing feature moments with %s", name)
    moments = {
        side: compute_moments(score_input, evaluator, device, progress, _PROGRESS_TITLES[side])
        for side, score_input in inputs.items()
    }
    if "generated" not in moments:
        return _ScoreMeasurements(metrics={}, moments=moments)
    # A custom evaluator's feature count is known only after it has run.
    for score_input, other_moments in product(inputs.values(), moments.values()):
        if isinstance(score_input, FeatureStatistics):
            validate_feature_count(score_input, name, len(other_moments.mean))
    fid = compute_fid(moments["real"], moments["generated"])
    return _ScoreMeasurements(metrics={name: {"fid": fid}}, moments=moments)


def _measure_all_metrics(
    inputs: dict[SideName, ImageInput],
    evaluators: dict[str, Evaluator],
    saved_sides: list[SideName],
    device: torch.device,
    progress: ProgressReporter,
) -> _ScoreMeasurements:
    """Return all metrics of `inputs`, the real reference, and the moments of `saved_sides`."""
    logger.info("Computing all metrics with %s", ", ".join(evaluators))
    features = {
        side: extract_features(
            side_input.images, evaluators, progress, _PROGRESS_TITLES[side], side_input.image_count
        )
        for side, side_input in inputs.items()
    }
    real = features["real"]
    with progress.track_task("Comparing", 2) as advance:
        metrics = _compare_features(real, features["generated"], evaluators, device, memoize_arrays)
        advance(1)
        sample_count = inputs["generated"].image_count
        real_reference = _measure_real_reference(real, sample_count, evaluators, device)

    moments: dict[SideName, FeatureMoments] = {}
    with handle_out_of_memory("store the features"):
        for side in saved_sides:
            [matrix] = features[side].values()  # saving requires a single evaluator
            tensor = torch.tensor(matrix, device=device)
            moments[side] = FittedGaussian(tensor, cache=memoize_arrays)
    return _ScoreMeasurements(metrics=metrics, moments=moments, real_reference=real_reference)


def _compare_features(
    real: dict[str, FeatureMatrix],
    generated: dict[str, FeatureMatrix],
    evaluators: dict[str, Evaluator],
    device: torch.device,
    real_cache: ArrayCache = compute_uncached_arrays,
) -> Metrics:
    metrics = {}
    for name, evaluator in evaluators.items():
        logits = evaluator.compute_logits(generated[name])
        metrics[name] = compute_cached_metrics(
            real[name], generated[name], logits, device, real_cache
        )
    return metrics


def _measure_real_reference(
    real: dict[str, FeatureMatrix],
    sample_count: int,
    evaluators: dict[str, Evaluator],
    device: torch.device,
) -> ScoreReference | None:
    """Return the metrics between two disjoint subsets of `real`, or None if it is too small.

    The subset sizes approximate those of the main comparison, which has `sample_count` samples.
    """
    real_count = min(map(len, real.values()))
    compared_count = min(sample_count, real_count // 2, _MAX_REFERENCE_PART_SIZE)
    if compared_count < MIN_IMAGE_COUNT:
        return None
    holdout_count = min(real_count - compared_count, _MAX_REFERENCE_PART_SIZE)
    holdout = {name: features[-holdout_count:] for name, features in real.items()}
    compared = {name: features[:compared_count] for name, features in real.items()}
    metrics = _compare_features(holdout, compared, evaluators, device)
    return ScoreReference(metrics=metrics, compared=compared_count, holdout=holdout_count)


def _build_protocol(
    name: str | None,
    inputs: dict[SideName, ScoreInput],
    evaluators: dict[str, Evaluator],
    options: AuditOptions,
    has_all_metrics: bool,
) -> ScoreProtocol:
    real = inputs["real"]
    generated = inputs.get("generated")
    crop = to_dataset(real).crop if isinstance(real, ImageInput) else None
    return ScoreProtocol(
        name=name if generated else None,
        evaluators=[evaluator.protocol for evaluator in evaluators.values()],
        size=generated.size if generated and generated.size else real.size,
        resize=describe_resize_method(crop),
        compared=generated.image_count if generated else None,
        holdout=real.image_count,
        sampling_seed=options.sampling_seed,
        precision_recall_k=PRECISION_RECALL_K if has_all_metrics else None,
        density_coverage_k=DENSITY_COVERAGE_K if has_all_metrics else None,
        statistics=[side for side, value in inputs.items() if isinstance(value, FeatureStatistics)],
    )
