"""The Inception v3 evaluators. They differ in their weights and in their resize filter."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import interpolate

from ganaudit.evaluators.inception_network import INPUT_SIDE, TorchInceptionNetwork
from ganaudit.evaluators.preprocessing import resize_tensorflow1_bilinear
from ganaudit.evaluators.pretrained import (
    HubWeights,
    Network,
    OnnxRunner,
    PretrainedEvaluator,
    UrlWeights,
)
from ganaudit.runtime.arrays import FeatureMatrix
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.legacy_torch import open_checkpoint_as_zip

_INPUT_SIZE = INPUT_SIDE, INPUT_SIDE
# Images per core and call. Fewer reload the weights too often, and more overflow the CPU cache.
_GROUP_SIZE = 4


class InceptionEvaluator(PretrainedEvaluator):
    """Inception v3's pooled features, computed in ONNX Runtime on a CPU and in torch on a GPU."""

    feature_count = 2048
    use_2015_pooling: ClassVar[bool]  # see `InceptionArchitecture`

    @abstractmethod
    def load_state_dict(self) -> dict[str, Tensor]:
        """Load `self.weights_path` as a state dict with torchvision's keys."""

    @property
    def batch_size(self) -> int:
        return 8 * _GROUP_SIZE if self.device.type == "cpu" else 128

    def build_network(self) -> Network:
        if self.device.type != "cpu":
            return self.build_torch_network()
        cache_key = compute_digest(self.weights.sha256, str(self.use_2015_pooling))
        return OnnxRunner(cache_key, self._write_graph, _GROUP_SIZE)

    def build_torch_network(self) -> TorchInceptionNetwork:
        state = {key: tensor.to(self.device) for key, tensor in self.load_state_dict().items()}
        return TorchInceptionNetwork(state, use_2015_pooling=self.use_2015_pooling)

    def _write_graph(self, path: Path) -> None:
        from ganaudit.evaluators.inception_graph import InceptionGraph  # onnx is slow to import

        graph = InceptionGraph(self.load_state_dict(), use_2015_pooling=self.use_2015_pooling)
        graph.save_model(path)

    @cached_property
    def classifier_head(self) -> tuple[FeatureMatrix, FeatureMatrix]:
        """The final layer's weight, of shape (2048, class_count), and its bias.

        They are cached on disk, so that scoring cached features does not load the weights file.
        """

        def load_head_weights() -> dict[str, FeatureMatrix]:
            state = self.load_state_dict()
            return {name: state[f"fc.{name}"].numpy() for name in ("weight", "bias")}

        head = get_or_compute_arrays("heads", self.weights.sha256, load_head_weights)
        return head["weight"].T, head["bias"]


class TorchvisionInceptionEvaluator(InceptionEvaluator):
    """Inception v3 with torchvision's weights.

    They were ported from TensorFlow and expect inputs in [-1, 1]. torchvision applies ImageNet
    normalization only to undo it in `transform_input`.
    """

    name = "inception-tv"
    weights = HubWeights(
        repository="timm/inception_v3.tv_in1k",
        revision="393d84cc85c467d8fbc0dc81a65c04e87a32572c",
        sha256="9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
    )
    preprocessing = "antialiased bilinear to 299x299 in float32; x / 127.5 - 1"
    use_2015_pooling = False

    def load_state_dict(self) -> dict[str, Tensor]:
        return load_file(self.weights_path)

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        resized: Tensor = interpolate(pixels, _INPUT_SIZE, mode="bilinear", antialias=True)
        return resized.div_(127.5).sub_(1)

    def compute_logits(self, features: FeatureMatrix) -> FeatureMatrix:
        weight, bias = self.classifier_head
        logits: FeatureMatrix = features @ weight + bias
        return logits


class ReferenceInceptionEvaluator(InceptionEvaluator):
    """The TensorFlow Inception model of 2015-12-05, the standard for published FID values."""

    name = "inception-2015"
    weights = UrlWeights(
        url="https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth",
        sha256="6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    )
    preprocessing = "TensorFlow 1 bilinear to 299x299; (x - 128) / 128"
    use_2015_pooling = True

    def load_state_dict(self) -> dict[str, Tensor]:
        with open_checkpoint_as_zip(self.weights_path) as file:
            return dict(torch.load(file, map_location="cpu", weights_only=True))

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        return resize_tensorflow1_bilinear(pixels, INPUT_SIDE).sub_(128).div_(128)

    def compute_logits(self, features: FeatureMatrix) -> FeatureMatrix:
        """Return the logits of `features` without bias, as in the reference Inception Score."""
        weight, _ = self.classifier_head
        logits: FeatureMatrix = features @ weight
        return logits


class PytorchFidEvaluator(ReferenceInceptionEvaluator):
    """The 2015 model with pytorch-fid's preprocessing, which that tool's statistics require."""

    name = "pytorch-fid"
    preprocessing = "bilinear to 299x299 without antialiasing; x / 127.5 - 1"

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        resized: Tensor = interpolate(pixels, _INPUT_SIZE, mode="bilinear")
        return resized.div_(127.5).sub_(1)


class CleanFidEvaluator(ReferenceInceptionEvaluator):
    """The 2015 model with the preprocessing of clean-fid's `clean` mode (Parmar et al., 2022)."""

    name = "clean-fid"
    preprocessing = "Pillow's bicubic to 299x299 in float32, clipped; (x - 128) / 128"

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        resized: Tensor = interpolate(pixels, _INPUT_SIZE, mode="bicubic", antialias=True)
        return resized.clamp_(0, 255).sub_(128).div_(128)
