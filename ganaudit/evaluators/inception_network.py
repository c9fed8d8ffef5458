"""The Inception v3 architecture (Szegedy et al., 2016) up to its 2,048 pooled features.

`InceptionArchitecture` defines it once in terms of four operations. `TorchInceptionNetwork`
implements them in torch, and `inception_graph.InceptionGraph` as ONNX nodes, for inference only.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

INPUT_SIDE = 299
_BATCH_NORM_EPSILON = 1e-3


class ConvWeights(NamedTuple):
    """A convolution's weights, with its batch normalization folded in."""

    kernel: Tensor  # (out_channels, in_channels, height, width)
    bias: Tensor

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor], name: str) -> Self:
        mean, variance, scale, shift = (
            state[f"{name}.bn.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        gain = scale * (variance + _BATCH_NORM_EPSILON).rsqrt()
        return cls(
            kernel=state[f"{name}.conv.weight"] * gain[:, None, None, None],
            bias=shift - mean * gain,
        )

    def get_padding(self, padded: bool) -> list[int]:
        """Return the padding of each axis: "same" if `padded`, and otherwise "valid"."""
        return [kernel_size // 2 if padded else 0 for kernel_size in self.kernel.shape[2:]]


class InceptionArchitecture[Activations](ABC):
    """The layer graph of Inception v3. Blocks A to E are torchvision's `InceptionA` to `E`.

    Args:
        state: A state dict with torchvision's keys. It determines widths and kernel sizes.
        use_2015_pooling: Whether to pool like the TensorFlow model of 2015. Unlike torchvision's,
            its average pooling excludes padding from the count, and its last block max-pools.
    """

    def __init__(self, state: dict[str, Tensor], *, use_2015_pooling: bool) -> None:
        self.use_2015_pooling = use_2015_pooling
        names = [key.removesuffix(".conv.weight") for key in state if key.endswith(".conv.weight")]
        self.layers = {name: ConvWeights.from_state_dict(state, name) for name in names}

    @abstractmethod
    def apply_conv_relu(
        self, x: Activations, name: str, stride: int = 1, padded: bool = True
    ) -> Activations:
        """Apply convolution `name` with `stride` and a ReLU to `x`; "same" padding if `padded`."""

    @abstractmethod
    def apply_avg_pool_conv(self, x: Activations, name: str) -> Activations:
        """Apply 3x3 average pooling, the 1x1 convolution `name` and a ReLU to `x`.

        The first two commute, so implementations convolve first and pool fewer channels.
        """

    @abstractmethod
    def apply_max_pool(self, x: Activations, stride: int = 2, padding: int = 0) -> Activations:
        """Apply 3x3 max pooling with `stride` and `padding` to `x`."""

    @abstractmethod
    def concat_channels(self, *branches: Activations) -> Activations:
        """Concatenate `branches` along the channel axis."""

    def apply_stem(self, x: Activations) -> Activations:
        """Map `x`, the output of the first convolution, to 35x35 feature maps."""
        x = self.apply_conv_relu(x, "Conv2d_2a_3x3", padded=False)
        x = self.apply_max_pool(self.apply_conv_relu(x, "Conv2d_2b_3x3"))
        x = self.apply_conv_relu(x, "Conv2d_3b_1x1")
        return self.apply_max_pool(self.apply_conv_relu(x, "Conv2d_4a_3x3", padded=False))

    def apply_blocks(self, x: Activations) -> Activations:
        """Map `x`, the output of the stem, to 8x8 feature maps with 2,048 channels."""
        for block in ("Mixed_5b", "Mixed_5c", "Mixed_5d"):
            x = self._apply_block_a(x, block)
        x = self._apply_block_b(x, "Mixed_6a")  # 35x35 to 17x17
        for block in ("Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"):
            x = self._apply_block_c(x, block)
        x = self._apply_block_d(x, "Mixed_7a")  # 17x17 to 8x8
        x = self._apply_block_e(x, "Mixed_7b", use_max_pool=False)
        return self._apply_block_e(x, "Mixed_7c", use_max_pool=self.use_2015_pooling)

    def _apply_block_a(self, x: Activations, block: str) -> Activations:
        return self.concat_channels(
            self.apply_conv_relu(x, f"{block}.branch1x1"),
            self._apply_branch(x, f"{block}.branch5x5", depth=2),
            self._apply_branch(x, f"{block}.branch3x3dbl", depth=3),
            self.apply_avg_pool_conv(x, f"{block}.branch_pool"),
        )

    def _apply_block_b(self, x: Activations, block: str) -> Activations:
        return self.concat_channels(
            self.apply_conv_relu(x, f"{block}.branch3x3", stride=2, padded=False),
            self._apply_strided_branch(x, f"{block}.branch3x3dbl", depth=3),
            self.apply_max_pool(x),
        )

    def _apply_block_c(self, x: Activations, block: str) -> Activations:
        return self.concat_channels(
            self.apply_conv_relu(x, f"{block}.branch1x1"),
            self._apply_branch(x, f"{block}.branch7x7", depth=3),
            self._apply_branch(x, f"{block}.branch7x7dbl", depth=5),
            self.apply_avg_pool_conv(x, f"{block}.branch_pool"),
        )

    def _apply_block_d(self, x: Activations, block: str) -> Activations:
        return self.concat_channels(
            self._apply_strided_branch(x, f"{block}.branch3x3", depth=2),
            self._apply_strided_branch(x, f"{block}.branch7x7x3", depth=4),
            self.apply_max_pool(x),
        )

    def _apply_block_e(self, x: Activations, block: str, *, use_max_pool: bool) -> Activations:
        single_3x3 = self._apply_branch(x, f"{block}.branch3x3", depth=1)
        double_3x3 = self._apply_branch(x, f"{block}.branch3x3dbl", depth=2)
        branches = [
            self.apply_conv_relu(x, f"{block}.branch1x1"),
            self.apply_conv_relu(single_3x3, f"{block}.branch3x3_2a"),
            self.apply_conv_relu(single_3x3, f"{block}.branch3x3_2b"),
            self.apply_conv_relu(double_3x3, f"{block}.branch3x3dbl_3a"),
            self.apply_conv_relu(double_3x3, f"{block}.branch3x3dbl_3b"),
        ]
        if use_max_pool:
            pooled = self.apply_conv_relu(
                self.apply_max_pool(x, stride=1, padding=1), f"{block}.branch_pool"
            )
        else:
            pooled = self.apply_avg_pool_conv(x, f"{block}.branch_pool")
        return self.concat_channels(*branches, pooled)

    def _apply_branch(self, x: Activations, branch: str, depth: int) -> Activations:
        """Apply the convolutions `{branch}_1` to `{branch}_{depth}` to `x` in sequence."""
        for layer_number in range(1, depth + 1):
            x = self.apply_conv_relu(x, f"{branch}_{layer_number}")
        return x

    def _apply_strided_branch(self, x: Activations, branch: str, depth: int) -> Activations:
        """Apply the `depth` convolutions of `branch` to `x`, the last unpadded with stride 2."""
        x = self._apply_branch(x, branch, depth - 1)
        return self.apply_conv_relu(x, f"{branch}_{depth}", stride=2, padded=False)


class TorchInceptionNetwork(InceptionArchitecture[Tensor]):
    """Inception v3 in torch. It runs on the device of the state dict."""

    def __call__(self, images: Tensor) -> Tensor:
        """Return the (count, 2048) features of `images`, of shape (count, 3, 299, 299)."""
        x = self.apply_conv_relu(images, "Conv2d_1a_3x3", stride=2, padded=False)
        return self.apply_blocks(self.apply_stem(x)).mean((2, 3))

    def apply_conv_relu(self, x: Tensor, name: str, stride: int = 1, padded: bool = True) -> Tensor:
        layer = self.layers[name]
        return F.conv2d(x, layer.kernel, layer.bias, stride, layer.get_padding(padded)).relu_()

    def apply_avg_pool_conv(self, x: Tensor, name: str) -> Tensor:
        kernel, bias = self.layers[name]
        x = F.conv2d(x, kernel)
        x = F.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=not self.use_2015_pooling)
        return x.add_(bias[:, None, None]).relu_()

    def apply_max_pool(self, x: Tensor, stride: int = 2, padding: int = 0) -> Tensor:
        return F.max_pool2d(x, 3, stride, padding)

    def concat_channels(self, *branches: Tensor) -> Tensor:
        return torch.cat(branches, dim=1)
