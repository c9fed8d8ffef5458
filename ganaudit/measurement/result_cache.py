"""Cache computed metrics on disk, keyed by their inputs, the source code and library versions."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass

import numpy as np
import scipy
import torch
from pydantic import BaseModel, TypeAdapter

from ganaudit import copy_detection, measurement, metrics, runtime, schema
from ganaudit.metrics.feature_set import ArrayCache, FeatureSet, NamedArrays
from ganaudit.metrics.registry import compute_metrics
from ganaudit.runtime.arrays import FeatureMatrix
from ganaudit.runtime.cache import compute_code_digest, get_or_compute_arrays
from ganaudit.runtime.files import compute_digest
from ganaudit.schema.evidence import Estimate

# Covers every package whose code runs between the features and a cached result.
CODE_VERSION = compute_digest(
    compute_code_digest(copy_detection, measurement, metrics, runtime, schema),
    np.__version__,
    scipy.__version__,
    torch.__version__,
)


def memoize_arrays(name: str, inputs: object, compute: Callable[[], NamedArrays]) -> NamedArrays:
    """Return the cached result of `compute`, calling it on a cache miss. This is an `ArrayCache`.

    Args:
        name: Identifies the computation.
        inputs: Everything that determines its result, in a form that `compute_content_key` accepts.
        compute: Computes the result.
    """
    cache_key = compute_digest(CODE_VERSION, name, compute_content_key(inputs))
    return get_or_compute_arrays("maths", cache_key, compute)


def memoize_record[Result](
    name: str, inputs: object, result_type: type[Result], compute: Callable[[], Result]
) -> Result:
    """Return the cached result of `compute`, serialized by pydantic as `result_type`.

    `name` and `inputs` form the cache key, as in `memoize_arrays`.
    """
    adapter = TypeAdapter(result_type)
    arrays = memoize_arrays(
        name, inputs, lambda: {"json": np.frombuffer(adapter.dump_json(compute()), np.uint8)}
    )
    return adapter.validate_json(arrays["json"].tobytes())


def compute_cached_metrics(
    real_features: FeatureMatrix,
    generated_features: FeatureMatrix,
    logits: FeatureMatrix | None,
    device: torch.device,
    real_statistics_cache: ArrayCache,
) -> dict[str, Estimate]:
    """Compute all metrics of `generated_features` against `real_features`, with disk caching.

    Args:
        real_features: Shape (real images, dimensions).
        generated_features: Shape (samples, dimensions).
        logits: The samples' class logits, for the Inception Score, or None to omit it.
        device: Where the metrics are computed.
        real_statistics_cache: Caches the statistics that depend on `real_features` alone.

    Returns:
        The estimates, by metric name.
    """

    def compute_estimates() -> dict[str, Estimate]:
        real = FeatureSet(real_features, None, device, real_statistics_cache)
        generated = FeatureSet(generated_features, None, device)
        return compute_metrics(real, generated, logits).metrics

    inputs = (real_features, generated_features, logits, device)
    return memoize_record("comparison", inputs, dict[str, Estimate], compute_estimates)


def compute_content_key(value: object) -> str:
    """Return a digest of the type and content of `value`, recursing into containers in order.

    Dataclass fields with `compare=False` are ignored.

    Raises:
        TypeError: `value` contains an object of an unsupported type.
    """
    children: list[object]
    match value:
        case np.ndarray() if not value.dtype.hasobject:
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return compute_digest("array", value.dtype.str, str(value.shape), content.data)
        case None | str() | int() | float() | np.generic() | torch.device():
            return compute_digest(type(value).__name__, repr(value))
        case np.ndarray():
            children = value.tolist()
        case torch.Tensor():
            children = [value.device, value.cpu().numpy()]
        case dict():
            children = list(value.items())
        case list() | tuple() | BaseModel():
            children = list(value)
        case _ if is_dataclass(value):
            names = [field.name for field in fields(value) if field.compare]
            children = [(name, getattr(value, name)) for name in names]
        case _:
            raise TypeError(f"A value of type {type(value).__name__} cannot be in a cache key.")
    return compute_digest(type(value).__name__, *map(compute_content_key, children))
