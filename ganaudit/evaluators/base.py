"""The `Evaluator` interface, and the batching and serialization that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ganaudit.runtime.arrays import FeatureMatrix, Images, ImageSize
from ganaudit.runtime.cache import get_or_create_file
from ganaudit.runtime.devices import AdaptiveBatchSize, get_default_device
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import compute_bytes_digest
from ganaudit.schema.evidence import EvaluatorIdentity

MAX_FEATURE_COUNT = 16_384  # the float64 covariance matrix then takes 2 GiB
MAX_BATCH_PIXELS = 2**22  # before resizing: 50 MB in float32
_GPU_PIXEL_MULTIPLIER = 16


class Evaluator(ABC):
    """A frozen feature extractor.

    Attributes:
        protocol: Its name, weights digest and preprocessing, as recorded in cards and locks.
        cacheable: Whether `protocol` fully determines the features, so that they can be cached.
        input_size: Set if `embed_images` starts with `resize_images` to this size. Callers may
            then pass images that are already resized.
        scheduler: The address of a Dask scheduler, if its workers should run `embed_images`.
    """

    protocol: EvaluatorIdentity
    cacheable = True
    input_size: ImageSize | None = None
    scheduler: str | None = None

    @abstractmethod
    def embed_images(self, images: Images) -> FeatureMatrix:
        """Return the features of `images`. Each row is independent of the rest of the batch.

        Args:
            images: uint8 RGB images of shape (count, height, width, 3).

        Returns:
            float32 features of shape (count, feature_count).
        """

    def compute_logits(self, features: FeatureMatrix) -> FeatureMatrix | None:
        """Return the (count, class_count) logits of `features`, or None if there is no head."""
        return None


EvaluatorFactory = Callable[[torch.device], Evaluator]


class SerializableEvaluator(Evaluator):
    """An evaluator that is pickled as a factory, so that it can be sent to a worker.

    Unpickling calls the factory with the worker's default device, and uses the worker's cache.
    """

    @abstractmethod
    def get_factory(self) -> EvaluatorFactory:
        """Return a picklable factory of this evaluator. It must not reference the network."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_evaluator, (self.get_factory(), self.protocol)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it is immutable, and copying through `__reduce__` would change its device


def _restore_evaluator(factory: EvaluatorFactory, expected: EvaluatorIdentity) -> Evaluator:
    evaluator = factory(get_default_device())
    if evaluator.protocol != expected:
        raise ConfigurationError(
            f"{expected.name} has different weights or preprocessing on this worker than on the "
            "client. Install the same versions on both, or pass the weights with --weights."
        )
    return evaluator


def cache_model_file(content: bytes, suffix: str) -> Path:
    """Cache the model bytes `content` in a file named by digest and `suffix`; return its path."""
    name = compute_bytes_digest(content) + suffix
    return get_or_create_file("weights", name, lambda path: path.write_bytes(content))


class PixelBatcher:
    """Converts images to tensors on a device, reducing the batch size on out-of-memory errors."""

    def __init__(self, max_batch_size: int, device: torch.device) -> None:
        self._batch_size = AdaptiveBatchSize(max_batch_size, "embed a single image")
        self._device = device

    def map_batches[Result](
        self, function: Callable[[Tensor], Result], images: Images
    ) -> Iterator[Result]:
        """Yield the result of `function` for each batch of `images`, in order.

        Args:
            function: Receives float32 pixels in [0, 255], of shape (count, 3, height, width).
            images: uint8 images of shape (count, height, width, 3).
        """
        max_pixels = MAX_BATCH_PIXELS
        if self._device.type == "cuda":
            max_pixels *= _GPU_PIXEL_MULTIPLIER
        max_images = max(1, max_pixels // (images.shape[1] * images.shape[2]))
        return self._batch_size.map_batches(
            len(images), lambda rows: function(self._to_tensor(images[rows])), max_images
        )

    def _to_tensor(self, batch: Images) -> Tensor:
        # Copied because torch accepts neither read-only arrays nor negative strides.
        pixels = torch.from_numpy(batch.copy()).to(self._device).permute(0, 3, 1, 2)
        return pixels.to(torch.float32, memory_format=torch.contiguous_format)
