"""The DINOv2 evaluators: the class token (Oquab et al., 2023), as in Stein et al. (2023)."""

import math
import sys
from pathlib import Path
from typing import ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ganaudit.evaluators.preprocessing import NORMALIZATIONS, Preprocessor
from ganaudit.evaluators.pretrained import HubWeights, Network, OnnxRunner, PretrainedEvaluator

INPUT_SIDE = 224
PATCH_SIZE = 14
_PREPROCESSOR = Preprocessor(NORMALIZATIONS["imagenet"], size=(INPUT_SIDE, INPUT_SIDE))


class Dinov2Evaluator(PretrainedEvaluator):
    """DINOv2's class token, computed in ONNX Runtime on a CPU and in timm on a GPU or a Mac."""

    preprocessing = "Pillow's 8-bit bicubic to 224x224; ImageNet mean and deviation"
    architecture: ClassVar[str]  # timm's model name

    def preprocess_pixels(self, pixels: Tensor) -> Tensor:
        return _PREPROCESSOR(pixels)

    def build_network(self) -> Network:
        # On macOS, torch uses Apple's matrix coprocessor, which ONNX Runtime mostly cannot.
        if self.device.type != "cpu" or sys.platform == "darwin":
            return self.build_torch_network()
        return OnnxRunner(self.weights.sha256, self._write_graph, group_size=1)

    def build_torch_network(self) -> nn.Module:
        import timm

        # Random initialisation would take seconds and advance the caller's random state.
        with torch.device("meta"):
            network = timm.create_model(self.architecture, img_size=INPUT_SIDE)
        network.load_state_dict(self.load_state_dict(), assign=True)
        return network.eval().to(self.device)

    def load_state_dict(self) -> dict[str, Tensor]:
        """Return the state dict, with the position embedding resized for 224-pixel inputs."""
        state = load_file(self.weights_path)
        return state | {"pos_embed": resize_position_embedding(state["pos_embed"])}

    def _write_graph(self, path: Path) -> None:
        from ganaudit.evaluators.dinov2_graph import Dinov2Graph  # onnx is slow to import

        state = {key: tensor.numpy() for key, tensor in self.load_state_dict().items()}
        Dinov2Graph(state).save_model(path)


class Dinov2SmallEvaluator(Dinov2Evaluator):
    name = "dinov2-s"
    weights = HubWeights(
        repository="timm/vit_small_patch14_dinov2.lvd142m",
        revision="4610ca143709d58a633b6397a74412c2c3842454",
        sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    )
    architecture = "vit_small_patch14_dinov2"
    feature_count = 384


class Dinov2BaseEvaluator(Dinov2Evaluator):
    name = "dinov2-b"
    weights = HubWeights(
        repository="timm/vit_base_patch14_dinov2.lvd142m",
        revision="4685c99dabffe5affac90bd99dbffd25801ae58d",
        sha256="55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
    )
    architecture = "vit_base_patch14_dinov2"
    feature_count = 768


class Dinov2LargeEvaluator(Dinov2Evaluator):
    name = "dinov2-l"
    weights = HubWeights(
        repository="timm/vit_large_patch14_dinov2.lvd142m",
        revision="4741e1cafbf45415e77074bb0cb42dba76c8684a",
        sha256="0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
    )
    architecture = "vit_large_patch14_dinov2"
    feature_count = 1024


def resize_position_embedding(embedding: Tensor) -> Tensor:
    """Return the (1, 1 + patch_count, width) `embedding` interpolated to a 16x16 patch grid.

    Like DINOv2's reference code and unlike timm, it adds 0.1 to the grid size and does not
    antialias. Published scores depend on both details.
    """
    class_position = embedding[:, :1]
    patch_positions = embedding[:, 1:]
    source_side = math.isqrt(patch_positions.shape[1])
    scale_factor = (INPUT_SIDE // PATCH_SIZE + 0.1) / source_side
    grid = patch_positions.mT.unflatten(2, (source_side, source_side))
    grid = interpolate(grid, scale_factor=scale_factor, mode="bicubic")
    return torch.cat([class_position, grid.flatten(2).mT], dim=1)
