"""User-supplied evaluators: their validating base class, ONNX files and timm models.

Every batch of features is validated, because a broken evaluator would otherwise be reported as a
broken generator, or as a perfect one.
"""

import json
import logging
import math
from abc import abstractmethod
from difflib import get_close_matches
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ganaudit.evaluators.base import (
    MAX_FEATURE_COUNT,
    Evaluator,
    EvaluatorFactory,
    PixelBatcher,
    SerializableEvaluator,
    cache_model_file,
)
from ganaudit.evaluators.preprocessing import NORMALIZATIONS, PixelNormalization, Preprocessor
from ganaudit.evaluators.pretrained import HUB_FILE
from ganaudit.runtime.arrays import Array, FeatureMatrix, Images
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.runtime.cpu import create_onnx_session, get_cpu_count
from ganaudit.runtime.devices import use_full_float32
from ganaudit.runtime.errors import ConfigurationError, wrap_errors
from ganaudit.runtime.files import compute_bytes_digest, compute_digest, compute_file_digest
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.evidence import EvaluatorIdentity
from ganaudit.schema.option_types import InputScale

logger = logging.getLogger(__name__)

_MAX_FEATURE_MAGNITUDE = 1e4  # KID's kernel is of degree 6 in the features, and is float32
_BATCH_INVARIANCE_TOLERANCE = 0.03  # relative; the rounding error of bfloat16 is within it
_INPUT_RANGE_FIX = "Check its weights, and that --evaluator-input matches its input range."
_ONNX_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


class CustomEvaluator(Evaluator):
    """A user-supplied network. `embed_images` raises `ConfigurationError` if its output is invalid.

    Attributes:
        mismatch_fix: The error hint for a lock that records other weights under this name.
    """

    mismatch_fix: str

    def __init__(
        self, name: str, weights_digest: str, preprocessor: Preprocessor, device: torch.device
    ) -> None:
        self.protocol = EvaluatorIdentity(
            name=name, weights=weights_digest, preprocessing=preprocessor.description
        )
        self.preprocessor = preprocessor
        self.device = device
        self._feature_count: int | None = None
        self._is_determinism_checked = False
        self._batcher = PixelBatcher(16 if device.type == "cpu" else 64, device)

    @abstractmethod
    def run_network(self, inputs: Tensor) -> Any:
        """Return the network's unvalidated output for the preprocessed batch `inputs`."""

    def embed_images(self, images: Images) -> FeatureMatrix:
        with use_full_float32(), torch.no_grad():
            return torch.cat(list(self._batcher.map_batches(self._embed_batch, images))).numpy()

    def _embed_batch(self, pixels: Tensor) -> Tensor:
        features = self._compute_features(pixels)
        if not self._is_determinism_checked and len(pixels) > 2:
            self._check_determinism(pixels, features)
            self._is_determinism_checked = True
        return features

    def _compute_features(self, pixels: Tensor) -> Tensor:
        """Return the features of `pixels`, after validating their dimension and values."""
        inputs = self.preprocessor(pixels)
        with wrap_errors(
            f"The evaluator {self.protocol.name} failed",
            f"Its input was a batch of shape {tuple(inputs.shape)}: {self.protocol.preprocessing}.",
            ConfigurationError,
        ):
            output = self.run_network(inputs)
        features = self._to_feature_matrix(output, len(pixels))
        self._feature_count = self._feature_count or features.shape[1]
        if features.shape[1] != self._feature_count:
            self._raise_output_error(
                f"{self._feature_count:,} features per image, and then {features.shape[1]:,}",
                "The feature count must be constant.",
            )
        if not features.isfinite().all():
            self._raise_output_error("NaN or infinity for valid images", _INPUT_RANGE_FIX)
        if (magnitude := features.abs().max()) > _MAX_FEATURE_MAGNITUDE:
            self._raise_output_error(
                f"a feature of magnitude {magnitude:.3g}, above the limit of "
                f"{_MAX_FEATURE_MAGNITUDE:,.0f}",
                _INPUT_RANGE_FIX,
            )
        return features

    def _to_feature_matrix(self, output: Any, batch_size: int) -> Tensor:
        """Convert `output` to (batch_size, feature_count) on the CPU, dropping singleton axes."""
        fix = "It must return one float tensor of shape (images, features)."
        if isinstance(output, np.ndarray) and output.dtype.kind == "f":
            output = torch.from_numpy(output.copy())
        if not isinstance(output, Tensor) or not output.is_floating_point():
            output_type = getattr(output, "dtype", f"a {type(output).__name__}")
            self._raise_output_error(str(output_type), fix)
        # A network that calls squeeze() drops the batch axis of a single image.
        rows = output[None] if output.ndim == batch_size == 1 else output
        has_batch_axis = rows.ndim >= 2 and len(rows) == batch_size
        if not has_batch_axis or not 0 < rows[0].numel() == max(rows[0].shape):
            self._raise_output_error(
                f"shape {tuple(output.shape)} for a batch of {batch_size}",
                f"{fix} Average a feature map or tokens over their positions.",
            )
        if (feature_count := rows[0].numel()) > MAX_FEATURE_COUNT:
            self._raise_output_error(
                f"{feature_count:,} features per image, above the limit of {MAX_FEATURE_COUNT:,}",
                "Add a pooling layer.",
            )
        return rows.flatten(1).to("cpu", torch.float32, copy=True)

    def _check_determinism(self, pixels: Tensor, features: Tensor) -> None:
        """Raise `ConfigurationError` if the `features` of `pixels` are constant or irreproducible.

        Two images are recomputed in another batch, to detect batch dependence and random state.
        """
        if (features == features[0]).all() and (pixels - pixels[0]).abs().mean() > 8:
            self._raise_output_error("identical features for different images", _INPUT_RANGE_FIX)
        recomputed = self._compute_features(pixels[[1, 0]]).flip(0)
        if (recomputed - features[:2]).norm() > _BATCH_INVARIANCE_TOLERANCE * features[:2].norm():
            self._raise_output_error(
                "different features for the same image in another batch",
                "Disable its dropout, augmentation and batch statistics.",
            )

    def _raise_output_error(self, output_description: str, fix: str) -> NoReturn:
        raise ConfigurationError(
            f"The evaluator {self.protocol.name} returned {output_description}. {fix}"
        )


class OnnxEvaluator(CustomEvaluator, SerializableEvaluator):
    """An evaluator that runs an ONNX file on the CPU, with its declared input shape and dtype."""

    def __init__(self, name: str, path: Path, input_range: InputScale | None) -> None:
        import onnx  # slow to import

        self.mismatch_fix = f"Pass the original file with --weights {name}=FILE."
        if not path.is_file():
            raise ConfigurationError(
                f"The evaluator file {path} does not exist. Pass its current path with "
                f"--weights {name}=FILE."
            )
        fix = "Pass an ONNX model under 2 GB, with any .data file in the same directory."
        with wrap_errors(f"{path} cannot be loaded", fix, ConfigurationError):
            self._model_bytes = onnx.load(path).SerializeToString()  # inlines external weights
            self._session = create_onnx_session(self._model_bytes, get_cpu_count())
        self._requested_input_range = input_range
        self._input = _get_image_input(self._session, path)
        self._output_name = _get_feature_output_name(self._session, path)
        self._dtype: np.dtype[Any] = np.dtype(_ONNX_DTYPES[self._input.type])

        self._fixed_batch_size, *shape = _get_static_shape(self._input.shape)
        self._is_channels_last = shape[0] not in (1, 3) and shape[2] in (1, 3)
        channel_count, height, width = [shape[2], *shape[:2]] if self._is_channels_last else shape
        input_range = "0:255" if self._dtype == np.uint8 else input_range or "0:1"
        if channel_count == 1 and input_range == "imagenet":
            raise ConfigurationError(
                f"{path} expects greyscale images, but --evaluator-input imagenet requires RGB. "
                "Pass 0:1, -1:1 or 0:255."
            )
        preprocessor = Preprocessor(
            NORMALIZATIONS[input_range],
            size=(height, width) if height and width else None,
            grey=channel_count == 1,
        )
        weights_digest = compute_bytes_digest(self._model_bytes)
        super().__init__(name, weights_digest, preprocessor, torch.device("cpu"))

    def run_network(self, inputs: Tensor) -> Array:
        if self._is_channels_last:
            inputs = inputs.permute(0, 2, 3, 1)
        if self._dtype == np.uint8:
            inputs = inputs.round()
        values = inputs.numpy().astype(self._dtype)
        if not self._fixed_batch_size:
            return self._run_session(values)
        # A model with a fixed batch size accepts no other, so the last batch is padded.
        batch_count = math.ceil(len(values) / self._fixed_batch_size)
        batches = np.resize(values, (batch_count, self._fixed_batch_size, *values.shape[1:]))
        outputs = np.concatenate([np.atleast_2d(self._run_session(batch)) for batch in batches])
        has_row_per_image = len(outputs) == batch_count * self._fixed_batch_size
        return outputs[: len(values)] if has_row_per_image else outputs

    def _run_session(self, batch: Array) -> Array:
        output: Array = self._session.run([self._output_name], {self._input.name: batch})[0]
        return output

    def get_factory(self) -> EvaluatorFactory:
        return partial(
            _restore_onnx_evaluator,
            self.protocol.name,
            self._model_bytes,
            self._requested_input_range,
        )


def _restore_onnx_evaluator(
    name: str, model_bytes: bytes, input_range: InputScale | None, device: torch.device
) -> OnnxEvaluator:
    return OnnxEvaluator(name, cache_model_file(model_bytes, ".onnx"), input_range)


def _get_static_shape(shape: list[Any]) -> list[int]:
    """Return the ONNX `shape` with 0 for each dynamic axis."""
    return [max(length, 0) if isinstance(length, int) else 0 for length in shape]


def _get_image_input(session: Any, path: Path) -> Any:
    """Return the only input of `session`, the model loaded from `path`.

    Raises:
        ConfigurationError: If the inputs are not exactly one image batch.
    """
    inputs = session.get_inputs()
    if len(inputs) == 1 and inputs[0].type in _ONNX_DTYPES:
        shape = _get_static_shape(inputs[0].shape)
        if len(shape) == 4 and (shape[1] in (1, 3) or shape[3] in (1, 3) or not any(shape[1::2])):
            return inputs[0]
    signature = format_list(f"{node.type} {node.shape}" for node in inputs) or "no input"
    raise ConfigurationError(
        f"{path} declares {signature}. Expected one image batch input: (N, C, H, W) or "
        "(N, H, W, C), with 1 or 3 channels of floats or uint8."
    )


def _get_feature_output_name(session: Any, path: Path) -> str:
    """Return the name of the only output of `session`, or of its only two-dimensional output.

    Raises:
        ConfigurationError: If the model at `path` has no such output.
    """
    outputs = session.get_outputs()
    candidates = [node for node in outputs if len(outputs) == 1 or len(node.shape) == 2]
    if len(candidates) != 1:
        raise ConfigurationError(
            f"{path} has the outputs {format_list(node.name for node in outputs)}. Export only the "
            "feature output, for example with onnx.utils.extract_model."
        )
    return str(candidates[0].name)


class TimmConfig(NamedTuple):
    """The fields of timm's `PretrainedCfg` that `TimmEvaluator` uses."""

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classifier: str | list[str] | None
    hf_hub_id: str | None
    hf_hub_filename: str | None


class TimmEvaluator(CustomEvaluator, SerializableEvaluator):
    """The `timm:NAME` evaluator, which returns a timm model's pooled pre-classifier features."""

    def __init__(self, name: str, weights_path: Path | None, device: torch.device) -> None:
        self.mismatch_fix = f"Pass the original weights with --weights {name}=FILE."
        self._model_name = name.partition(":")[2]
        self._config = _load_timm_config(self._model_name)
        self._has_local_weights = weights_path is not None
        self._weights_path = weights_path or _download_timm_weights(name, self._config)
        fix = f"Pass the weights file of {name}."
        with wrap_errors(f"{self._weights_path} cannot be read", fix, ConfigurationError):
            weights_digest = compute_file_digest(self._weights_path)
        super().__init__(name, weights_digest, _build_timm_preprocessor(self._config), device)

    def run_network(self, inputs: Tensor) -> Tensor:
        features: Tensor = self._network(inputs)
        return features

    @cached_property
    def _network(self) -> nn.Module:
        """The model without its classifier.

        It is first built with the classifier that the weights contain. With any other, timm loads
        non-strictly and leaves missing tensors randomly initialised.
        """
        import timm

        logger.info("Loading %s on %s", self.protocol.name, self.device)
        problem = f"{self._weights_path} does not contain the weights of {self.protocol.name}"
        fix = "Pass the timm architecture's name, and a file that contains its state dict."
        with wrap_errors(problem, fix, ConfigurationError), torch.random.fork_rng([]):
            # weights_only is not the default in every timm version.
            state = timm.models.load_state_dict(str(self._weights_path), weights_only=True)
            overlay: dict[str, Any] = {"state_dict": state}
            if self._has_local_weights:
                overlay |= {"num_classes": self._get_class_count(state), "label_offset": 0}
            network = timm.create_model(
                self._model_name, pretrained=True, pretrained_cfg_overlay=overlay
            )
            network.reset_classifier(0)  # type: ignore[operator]
        return network.eval().to(self.device)

    def _get_class_count(self, state: dict[str, Tensor]) -> int:
        """Return the number of outputs of the classifier in `state`, or 0 if it has none."""
        classifier = self._config.classifier
        layer_name = classifier[0] if isinstance(classifier, list) else classifier
        return len(state.get(f"{layer_name}.weight", ()))

    def get_factory(self) -> EvaluatorFactory:
        if not self._has_local_weights:
            return partial(TimmEvaluator, self.protocol.name, None)
        path = self._weights_path
        return partial(_restore_timm_evaluator, self.protocol.name, path.read_bytes(), path.suffix)


def _restore_timm_evaluator(
    name: str, weights: bytes, suffix: str, device: torch.device
) -> TimmEvaluator:
    return TimmEvaluator(name, cache_model_file(weights, suffix), device)


def _build_timm_preprocessor(config: TimmConfig) -> Preprocessor:
    channel_count, height, width = config.input_size
    rounded_mean = [round(value, 8) for value in config.mean]
    rounded_std = [round(value, 8) for value in config.std]
    normalization = PixelNormalization(
        description=f"mean {rounded_mean} and deviation {rounded_std}",  # stored in locks
        mean=config.mean,
        std=config.std,
    )
    return Preprocessor(normalization, size=(height, width), grey=channel_count == 1)


def _load_timm_config(model_name: str) -> TimmConfig:
    """Return the config of `model_name` through the cache, so that a hit does not import timm."""
    key = compute_digest(model_name, version("timm"), *TimmConfig._fields)
    arrays = get_or_compute_arrays("timm", key, partial(_query_timm_config, model_name))
    return TimmConfig(*json.loads(arrays["config"].item()))


def _query_timm_config(model_name: str) -> dict[str, Array]:
    """Return the `TimmConfig` fields of timm model `model_name` as JSON in the array "config"."""
    import timm

    model_names = [*timm.list_models(), *timm.list_models(include_tags=True)]
    if model_name not in model_names or not (config := timm.models.get_pretrained_cfg(model_name)):
        matches = get_close_matches(model_name.rpartition("/")[2], model_names, n=1)
        suggestion = matches[0] if matches else "resnet50.a1_in1k"
        raise ConfigurationError(
            f"Unknown timm model {model_name}. Use a name such as timm:{suggestion}."
        )
    values = [getattr(config, field) for field in TimmConfig._fields]
    return {"config": np.array(json.dumps(values))}


def _download_timm_weights(name: str, config: TimmConfig) -> Path:
    from huggingface_hub import hf_hub_download

    fix = f"Pass a local copy with --weights {name}=FILE."
    if not config.hf_hub_id:
        raise ConfigurationError(f"{name} has no weights on the Hugging Face hub. {fix}")
    repository, _, revision = config.hf_hub_id.partition("@")
    problem = f"The weights of {name} could not be downloaded from {repository}"
    with wrap_errors(problem, fix, ConfigurationError):
        file_name = config.hf_hub_filename or HUB_FILE
        return Path(hf_hub_download(repository, file_name, revision=revision or None))
