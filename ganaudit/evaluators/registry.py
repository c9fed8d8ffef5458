"""The evaluator registry: resolves a value of `--evaluator` to an `Evaluator`.

A value is the name of a pretrained evaluator, `classifier`, `timm:NAME`, the path of an ONNX file
or, in the Python API, a callable. The last three are custom evaluators.
"""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from ganaudit.evaluators import dinov2, inception
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.classifier import CLASSIFIER_NAME
from ganaudit.evaluators.custom import CustomEvaluator, OnnxEvaluator, TimmEvaluator
from ganaudit.evaluators.pretrained import PretrainedEvaluator
from ganaudit.evaluators.python_callable import CallableEvaluator
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.schema.option_types import EvaluatorSpec, InputScale, get_evaluator_name, is_onnx

# To add a pretrained evaluator, subclass `PretrainedEvaluator` and list the class here.
# The help of `--evaluator` in `schema.options` repeats the names; a test checks that they match.
_PRETRAINED_CLASSES: list[type[PretrainedEvaluator]] = [
    inception.TorchvisionInceptionEvaluator,
    inception.ReferenceInceptionEvaluator,
    inception.PytorchFidEvaluator,
    inception.CleanFidEvaluator,
    dinov2.Dinov2SmallEvaluator,
    dinov2.Dinov2BaseEvaluator,
    dinov2.Dinov2LargeEvaluator,
]
PRETRAINED_EVALUATORS = {evaluator.name: evaluator for evaluator in _PRETRAINED_CLASSES}
DEFAULT_EVALUATOR = inception.TorchvisionInceptionEvaluator.name

_TIMM_PREFIX = "timm:"
_PYTHON_PREFIX = "python:"


def create_pretrained_evaluator(
    name: str, device: torch.device, weights: Path | None = None
) -> PretrainedEvaluator:
    """Create the pretrained evaluator `name` on `device`.

    Args:
        weights: A local copy of its pinned weights. If None, they are downloaded on first use.

    Raises:
        ConfigurationError: If `name` is unknown, or `weights` is not the pinned file.
    """
    validate_evaluator_specs([name])
    return PRETRAINED_EVALUATORS[name](device, weights)


def create_custom_evaluator(
    spec: EvaluatorSpec,
    device: torch.device,
    weights: Path | None = None,
    scale: InputScale | None = None,
) -> CustomEvaluator:
    """Create an evaluator on `device` from `spec`: a callable, an ONNX path or `timm:NAME`.

    Args:
        weights: A timm model's weights file, or the current location of a moved ONNX file.
        scale: The input range of a callable or an ONNX model. The default is 0 to 1.

    Raises:
        ConfigurationError: If the model cannot be loaded or is not a feature extractor.
    """
    name = resolve_evaluator_name(spec)
    if not isinstance(spec, str):
        return CallableEvaluator(name, spec, scale, device)
    if is_onnx(spec):
        return OnnxEvaluator(name, weights or Path(spec).expanduser(), scale)
    return TimmEvaluator(spec, weights, device)


def resolve_evaluator_name(spec: EvaluatorSpec | Evaluator) -> str:
    """Return the name under which cards and locks record the evaluator `spec`.

    It contains no directory, and a custom evaluator's name cannot collide with a built-in one.
    """
    if isinstance(spec, Evaluator):
        return spec.protocol.name
    if isinstance(spec, str):
        return get_evaluator_name(spec)
    function = spec.func if isinstance(spec, partial) else spec
    return _PYTHON_PREFIX + getattr(function, "__name__", type(function).__name__).strip("<>")


def is_custom_evaluator(spec: EvaluatorSpec) -> bool:
    return not isinstance(spec, str) or is_onnx(spec) or spec.startswith(_TIMM_PREFIX)


def validate_evaluator_specs(specs: Iterable[EvaluatorSpec]) -> None:
    """Raise `ConfigurationError` if any of `specs` is neither built in nor a custom evaluator."""
    built_in_names = [*PRETRAINED_EVALUATORS, CLASSIFIER_NAME]
    for spec in specs:
        if is_custom_evaluator(spec) or spec in built_in_names:
            continue
        name = str(spec)
        if name.startswith(_PYTHON_PREFIX):
            raise ConfigurationError(
                f"The evaluator {name} is a Python object. Call ganaudit from Python, and pass it "
                f"as an argument: evaluator=[{name.removeprefix(_PYTHON_PREFIX)}]."
            )
        raise ConfigurationError(
            f"Unknown evaluator {name}. Choose from {', '.join(built_in_names)}, timm:NAME or "
            "FILE.onnx."
        )
