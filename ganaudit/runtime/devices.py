"""Device selection, float32 precision, and recovery from out-of-memory errors."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ganaudit.runtime.cpu import get_cpu_count
from ganaudit.runtime.errors import AuditError, ConfigurationError, ResourceError, wrap_errors

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")


def select_device(name: str | None) -> torch.device:
    """Return the device named `name`, and limit torch's thread count to the available CPUs.

    Args:
        name: `cpu`, `cuda` or `cuda:N`, or None for the default device.

    Raises:
        ConfigurationError: If `name` is invalid or the GPU does not exist.
    """
    # torch counts the host's cores and ignores a container's CPU limit.
    if get_cpu_count() < torch.get_num_threads():
        torch.set_num_threads(get_cpu_count())
    device = _parse_device(name) if name else get_default_device()
    logger.info("Using device %s with %d CPU threads", device, torch.get_num_threads())
    return device


def _parse_device(name: str) -> torch.device:
    fix = "Use cpu, cuda or cuda:N."
    with wrap_errors(f"--device {name} is not a valid device", fix, ConfigurationError):
        device = torch.device(name.lower())
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ConfigurationError(f"--device {name} is not supported. {fix}")
    gpu_count = torch.cuda.device_count()
    if (device.index or 0) >= gpu_count:
        raise ConfigurationError(f"--device {name}: torch detects {gpu_count} GPUs. {fix}")
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)


def get_default_device() -> torch.device:
    """Return the current CUDA device if there is one, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return CPU


def describe_device(device: torch.device) -> str:
    """Return the GPU model name of `device`, or "cpu" if it is not a CUDA device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@contextmanager
def use_full_float32() -> Iterator[None]:
    """Disable TF32, bfloat16 and the caller's autocast, which make results device-dependent."""
    backends: Any = torch.backends
    settings = (
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    )
    previous_precisions = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for setting, precision in zip(settings, previous_precisions, strict=True):
            setting.fp32_precision = precision


@contextmanager
def handle_out_of_memory(operation: str) -> Iterator[None]:
    """Convert a GPU out-of-memory error into a `ResourceError`.

    Args:
        operation: A verb phrase for the message, such as "compute FID".
    """
    try:
        yield
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        raise ResourceError(
            f"Insufficient GPU memory to {operation}. Stop other processes that use the GPU, or "
            "pass --device cpu."
        ) from error


@dataclass
class AdaptiveBatchSize:
    """A batch or tile size that is permanently halved after each out-of-memory error.

    Attributes:
        size: The current size.
        operation: See `handle_out_of_memory`.
        min_size: The size below which a `ResourceError` is raised instead of retrying.
    """

    size: int
    operation: str
    min_size: int = 1

    def run_with_retry[Result](self, function: Callable[[int], Result]) -> Result:
        """Return `function(size)`, halving `size` and retrying after an out-of-memory error."""
        with handle_out_of_memory(self.operation):
            while True:
                try:
                    return function(self.size)
                except (RuntimeError, AuditError) as error:
                    if not _is_out_of_memory(error) or self.size // 2 < self.min_size:
                        raise
                self.size //= 2
                logger.debug("Out of memory; retrying to %s at size %d", self.operation, self.size)

    def map_batches[Result](
        self, count: int, function: Callable[[slice], Result], max_size: int = sys.maxsize
    ) -> Iterator[Result]:
        """Yield `function(rows)` for consecutive slices of `count` rows, each up to `max_size`."""
        start = 0

        def run_batch(size: int) -> Result:
            return function(slice(start, min(start + min(size, max_size), count)))

        while start < count:
            result = self.run_with_retry(run_batch)
            start += min(self.size, max_size)
            yield result


def _is_out_of_memory(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, AuditError) else error
    # A GPU too full to create a CUDA context raises a plain RuntimeError with this message.
    return isinstance(cause, torch.OutOfMemoryError) or "CUDA error: out of memory" in str(cause)
