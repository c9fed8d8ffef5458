"""Small networks for testing custom evaluators, and a stub for the pretrained ones."""

import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn

from ganaudit.evaluators.pretrained import PretrainedEvaluator
from ganaudit.evaluators.registry import PRETRAINED_EVALUATORS


def build_tiny_network(seed=0, channels=3):
    """Return a CNN that maps 28 x 28 images to 24 features."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        layers = [nn.Conv2d(channels, 6, 3, 2), nn.BatchNorm2d(6), nn.Tanh(), nn.Dropout()]
        return nn.Sequential(*layers, nn.AvgPool2d(6), nn.Flatten()).eval()


def export_onnx(network, path, shape=(1, 3, 28, 28), dtype=torch.float32, dynamic_batch=True):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    axes = {"dynamic_axes": {"x": {0: "batch"}}} if dynamic_batch else {}
    with warnings.catch_warnings(action="ignore"):
        example_inputs = (torch.zeros(shape, dtype=dtype),)
        torch.onnx.export(network, example_inputs, path, input_names=["x"], dynamo=False, **axes)
    return str(path)


class WrapperModule(nn.Module):
    """A module whose forward pass is `call(inner, x)`."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner = inner
        self.call = call

    def forward(self, x):
        return self.call(self.inner, x)


class BlockMeanEvaluator(PretrainedEvaluator):
    """A stub for any pretrained evaluator. Its features are the means of a 4 x 4 grid."""

    preprocessing = "blocks"
    feature_count = 16
    batch_size = 64

    def __init__(self, name, weights, device, weights_path=None):
        self.name = name
        self.weights = weights
        super().__init__(device, weights_path)

    def get_factory(self):
        return partial(BlockMeanEvaluator, self.name, self.weights)

    def preprocess_pixels(self, pixels):
        return torch.nn.functional.adaptive_avg_pool2d(pixels[:, 0] / 255, 4)

    def build_network(self):
        return torch.nn.Flatten()


def stub_pretrained_evaluators(monkeypatch):
    """Replace every registered network with `BlockMeanEvaluator`, so that nothing is downloaded."""
    for name, evaluator_class in PRETRAINED_EVALUATORS.items():
        stub = partial(BlockMeanEvaluator, name, evaluator_class.weights)
        monkeypatch.setitem(PRETRAINED_EVALUATORS, name, stub)
