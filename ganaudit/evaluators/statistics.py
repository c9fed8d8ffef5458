"""Statistics files: the feature mean `mu` and covariance `sigma` of an image set, in an `.npz`.

pytorch-fid, clean-fid and ADM's evaluator write those two arrays and ignore any other. ganaudit
adds the array `ganaudit`, which contains `StatisticsMetadata` as JSON. This module reads and writes
such files, and checks that they match the evaluator that measures the other image set.
"""

import json
import logging
import math
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from pydantic import PositiveInt

from ganaudit.evaluators.base import MAX_FEATURE_COUNT
from ganaudit.evaluators.registry import resolve_evaluator_name
from ganaudit.metrics.feature_set import FeatureMoments
from ganaudit.runtime.arrays import Array, ImageSize
from ganaudit.runtime.devices import handle_out_of_memory
from ganaudit.runtime.errors import ConfigurationError, DataError, wrap_errors
from ganaudit.runtime.files import handle_write_errors, write_file_atomically
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.evidence import EvaluatorIdentity
from ganaudit.schema.option_types import EvaluatorSpec

logger = logging.getLogger(__name__)

_METADATA_KEY = "ganaudit"
_MAX_ARRAY_BYTES = {"mu": 2**20, "sigma": 8 * MAX_FEATURE_COUNT**2 + 2**10, _METADATA_KEY: 2**24}
_MIN_CORRELATION_FEATURE_COUNT = 256


class StatisticsMetadata(FrozenModel):
    """The evaluator and the image set that a statistics file was computed from."""

    evaluator: EvaluatorIdentity
    count: PositiveInt
    size: ImageSize
    resized: bool  # whether any image was resized to `size`
    families: dict[str, PositiveInt] = {}  # class counts, by which a conditional GAN is sampled
    classes: list[str] | None = None  # class names, in the order of their label indices
    notes: list[str] = []  # how the images were read or sampled


@dataclass(frozen=True)
class FeatureStatistics:
    """A loaded statistics file. Another tool's file provides only `name` and `moments`."""

    name: str
    moments: FeatureMoments
    evaluator: EvaluatorIdentity | None = None
    image_count: int | None = None
    size: ImageSize | None = None
    is_resized: bool = False
    class_counts: dict[str, int] = field(default_factory=dict)
    class_names: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def is_statistics_file(path: Path) -> bool:
    return {"mu", "sigma"} <= _read_array_sizes(path).keys()


def has_statistics_and_images(path: Path) -> bool:
    """Return whether `path` contains both statistics and images, as ADM's reference files do."""
    return is_statistics_file(path) and not {"arr_0", "images"}.isdisjoint(_read_array_sizes(path))


@handle_out_of_memory("hold the statistics")
def read_statistics(path: Path, device: torch.device) -> FeatureStatistics:
    """Load the statistics file at `path` onto `device`, in float64.

    Raises:
        DataError: If the file is oversized or unreadable, or its moments are invalid.
    """
    array_sizes = _read_array_sizes(path)
    for name, limit in _MAX_ARRAY_BYTES.items():
        if (size := array_sizes.get(name, 0)) > limit:
            raise DataError(
                f"The array {name} in {path} has {size:,} bytes, above the limit of {limit:,}. "
                f"Pass statistics of at most {MAX_FEATURE_COUNT:,} features."
            )
    metadata = None
    with (
        wrap_errors(f"{path} cannot be read", "Copy or regenerate the statistics file.", DataError),
        np.load(path) as arrays,
    ):
        mean = _to_float64_tensor(arrays["mu"], device).flatten()
        covariance = _to_float64_tensor(arrays["sigma"], device)
        if _METADATA_KEY in array_sizes:
            content = json.loads(str(arrays[_METADATA_KEY]))
            metadata = StatisticsMetadata.validate_input(content, path)
    _validate_moments(mean, covariance, path)
    logger.info("Read statistics of %d features from %s", len(mean), path)
    if metadata is None:
        return FeatureStatistics(name=str(path), moments=FeatureMoments(mean, covariance, None))
    return FeatureStatistics(
        name=str(path),
        moments=FeatureMoments(mean, covariance, metadata.count),
        evaluator=metadata.evaluator,
        image_count=metadata.count,
        size=metadata.size,
        is_resized=metadata.resized,
        class_counts=metadata.families,
        class_names=metadata.classes,
        notes=metadata.notes,
    )


def validate_statistics_path(path: Path) -> None:
    """Check that statistics may be saved at `path`, and create its parent directory.

    Datasets are also `.npz` files, so only a statistics file that ganaudit wrote is overwritten.
    """
    if path.suffix != ".npz":
        raise ConfigurationError(
            f"Statistics cannot be saved as {path}: the file name must end in .npz."
        )
    if path.exists() and _METADATA_KEY not in _read_array_sizes(path):
        raise ConfigurationError(
            f"{path} exists, and is not a statistics file that ganaudit wrote. Use another path."
        )
    path.parent.mkdir(parents=True, exist_ok=True)


def write_statistics(path: Path, moments: FeatureMoments, metadata: StatisticsMetadata) -> None:
    """Write `moments` and `metadata` atomically to the statistics file `path`."""
    arrays = {
        "mu": moments.mean.cpu().numpy(),
        "sigma": moments.covariance.cpu().numpy(),
        _METADATA_KEY: np.array(metadata.model_dump_json()),
    }
    with handle_write_errors(path), write_file_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)


def get_statistics_evaluators(
    files: list[FeatureStatistics], statistics_by: EvaluatorSpec | None
) -> list[EvaluatorSpec]:
    """Return the evaluator recorded in each of `files`, with `statistics_by` as the fallback.

    It is never inferred from the feature count, because four evaluators have 2,048 features.

    Raises:
        ConfigurationError: If `statistics_by` is required but None, or is set but unused.
    """
    evaluators: list[EvaluatorSpec] = []
    for file in files:
        if file.evaluator:
            evaluators.append(file.evaluator.name)
        elif statistics_by is not None:
            evaluators.append(statistics_by)
        else:
            raise ConfigurationError(
                f"{file.name} does not record its evaluator, and FID requires the same evaluator "
                "for both inputs. Pass --statistics-by: pytorch-fid, clean-fid, or inception-2015 "
                "for ADM's and TensorFlow's files."
            )
    if statistics_by is not None and all(file.evaluator for file in files):
        raise ConfigurationError(
            "--statistics-by applies only to another tool's statistics file, but no input is "
            "such a file. Remove --statistics-by."
        )
    return evaluators


def validate_evaluator_names(
    files: list[FeatureStatistics],
    file_evaluators: list[EvaluatorSpec],
    requested_evaluators: list[EvaluatorSpec],
) -> None:
    """Raise `ConfigurationError` unless `file_evaluators` match all `requested_evaluators`.

    `file_evaluators` contains the evaluator of each of `files`. They are compared by name.
    """
    for file, file_evaluator in zip(files, file_evaluators, strict=True):
        expected_name = resolve_evaluator_name(file_evaluator)
        for name in map(resolve_evaluator_name, requested_evaluators):
            if name != expected_name:
                raise ConfigurationError(
                    f"{file.name} was computed with {expected_name}, but {name} was requested. "
                    f"Use only --evaluator {expected_name}, or pass the images instead."
                )


def validate_feature_count(
    file: FeatureStatistics, evaluator_name: str, expected_count: int
) -> None:
    """Raise `ConfigurationError` unless `file` has `expected_count` features.

    `expected_count` is the feature count of the evaluator `evaluator_name`.
    """
    if (actual_count := len(file.moments.mean)) != expected_count:
        raise ConfigurationError(
            f"{file.name} contains statistics of {actual_count:,} features, but {evaluator_name} "
            f"outputs {expected_count:,}. Pass the evaluator that the file was computed with."
        )


def list_statistics_warnings(
    files: list[FeatureStatistics], moments: list[FeatureMoments], evaluator_name: str
) -> list[str]:
    """Return warnings about the `files` that have no metadata.

    Args:
        files: The statistics files among the inputs.
        moments: The moments of the real and the generated images.
        evaluator_name: The evaluator that the user declared.
    """
    warnings = [
        f"{file.name} has no metadata. It is assumed that {evaluator_name} computed it, from "
        "images of the same size as the other input."
        for file in files
        if not file.evaluator
    ]
    # The mean features of two different networks are uncorrelated. So can be one network's means
    # for photographs and for noise, which is why this is a warning and not an error.
    if warnings and (feature_count := len(moments[0].mean)) >= _MIN_CORRELATION_FEATURE_COUNT:
        means = torch.stack([input_moments.mean for input_moments in moments])
        correlation = float(torch.corrcoef(means)[0, 1])
        if correlation < 4 / math.sqrt(feature_count):
            warnings.append(
                "WARNING: the real and generated mean features are uncorrelated (correlation "
                f"{correlation:z.2f}). Either --statistics-by specifies the wrong network, or the "
                "samples do not resemble the real images."
            )
    return warnings


def _read_array_sizes(path: Path) -> dict[str, int]:
    """Return the uncompressed size in bytes of each array, or {} if `path` is not an `.npz`."""
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return {}
    with (
        wrap_errors(f"{path} cannot be read", "Replace it with a valid .npz file.", DataError),
        zipfile.ZipFile(path) as archive,
    ):
        return {info.filename.removesuffix(".npy"): info.file_size for info in archive.infolist()}


def _to_float64_tensor(values: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float64, casting="same_kind", copy=False)).to(device)


def _validate_moments(mean: torch.Tensor, covariance: torch.Tensor, path: Path) -> None:
    if not len(mean) or covariance.shape != (len(mean), len(mean)):
        raise DataError(
            f"{path} contains a mu of {len(mean):,} values and a sigma of shape "
            f"{tuple(covariance.shape)}. sigma must be the full covariance matrix."
        )
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        raise DataError(f"{path} contains NaN or infinity in mu or sigma. Recompute the file.")
    if not _is_covariance_matrix(covariance):
        raise DataError(
            f"The sigma in {path} is not a covariance matrix: it is not symmetric, or has negative "
            "eigenvalues. Recompute it with numpy.cov, in single or double precision."
        )


def _is_covariance_matrix(matrix: torch.Tensor) -> bool:
    """Return whether `matrix` is symmetric positive semi-definite, up to float32 rounding."""
    tolerance = 1e-5 * float(matrix.trace().abs()) + 1e-30
    if (matrix - matrix.T).abs().max() > tolerance:
        return False
    regularized = matrix.clone()
    regularized.diagonal().add_(tolerance)
    return not torch.linalg.cholesky_ex(regularized).info
