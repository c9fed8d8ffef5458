import numpy as np
import pytest
import torch

from ganaudit.copy_detection.index import CopyIndex
from ganaudit.evaluators.classifier import LabelledImages, train_network
from ganaudit.metrics.feature_set import FeatureSet
from ganaudit.metrics.registry import compute_metrics
from ganaudit.runtime.devices import CPU, AdaptiveBatchSize
from ganaudit.runtime.errors import ResourceError

FEATURES = np.random.default_rng(0).standard_normal((2, 30, 4), np.float32)
IMAGES = np.random.default_rng(0).integers(0, 256, (8, 28, 28, 3), np.uint8)
OPERATIONS = {
    "metrics": lambda: compute_metrics(*map(FeatureSet, FEATURES)),
    "copies": lambda: CopyIndex(IMAGES).find_matches(IMAGES),
    "training": lambda: train_network(
        [LabelledImages(IMAGES, np.arange(8) % 2)], 2, 1, CPU, lambda _: None
    ),
}


class OutOfMemoryInjector(torch.overrides.TorchFunctionMode):
    """Raise OutOfMemoryError from `failing_function`, and record the other tensor functions."""

    def __init__(self, failing_function=None):
        super().__init__()
        self.failing_function = failing_function
        self.called_functions = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == self.failing_function:
            raise torch.OutOfMemoryError
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.called_functions[function] = None
        return result


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_out_of_memory_in_any_torch_function_suggests_cpu(operation):
    operation()  # initialize the cached constants
    with OutOfMemoryInjector() as recorder:
        operation()
    assert len(recorder.called_functions) > 10
    for function in recorder.called_functions:
        with pytest.raises(ResourceError, match="--device cpu"), OutOfMemoryInjector(function):
            operation()


@pytest.mark.parametrize(
    ("message", "error_class", "expected_sizes"),
    [("CUDA error: out of memory", ResourceError, [4, 2, 1]), ("a bug", RuntimeError, [4])],
)
def test_run_with_retry_retries_only_out_of_memory_errors(message, error_class, expected_sizes):
    def operation(size):
        sizes.append(size)
        raise RuntimeError(message)

    sizes = []
    with pytest.raises(error_class):
        AdaptiveBatchSize(4, "run the test").run_with_retry(operation)
    assert sizes == expected_sizes
