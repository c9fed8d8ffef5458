"""Inception v3 as an ONNX graph for CPUs, with convolutions computed by Winograd's algorithm.

Winograd's minimal filtering (Lavin and Gray, 2016) treats a convolution as a polynomial product:
it evaluates an input tile and the kernel at a few points, multiplies pointwise, and interpolates.
It is exact up to rounding, and nearly all of its work is matrix products. ONNX Runtime's direct
convolutions already reach the processor's peak rate, so only fewer multiplications can be faster.
"""

import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor

from ganaudit.evaluators.inception_network import INPUT_SIDE, InceptionArchitecture
from ganaudit.evaluators.onnx_graph import GraphBuilder
from ganaudit.runtime.arrays import Array

# By (kernel size, stride). Larger tiles have more rounding error or, with a stride, enlarge the
# transformed kernel too much.
MAX_TILE_SIZES = {(1, 1): 1, (3, 1): 7, (5, 1): 5, (7, 1): 9, (3, 2): 3}
_IMAGE_SHAPE = 3, INPUT_SIDE, INPUT_SIDE


class FeatureMap(NamedTuple):
    """A graph value whose memory layout is (row_count, images, channels), in any logical shape.

    Attributes:
        name: The value's name in the graph.
        pixel_rows: The row that stores each pixel, of shape (side, side). With it, Winograd tiles
            need not be reordered between layers.
        row_count: The length of the first axis. It can exceed the pixel count, because the last
            tiles extend past the image.
        channel_count: The length of the last axis.
    """

    name: str
    pixel_rows: Array
    row_count: int
    channel_count: int

    @classmethod
    def from_row_major(cls, name: str, side: int, channel_count: int) -> Self:
        """Return the `side` x `side` x `channel_count` feature map of row-major value `name`."""
        return cls(
            name=name,
            pixel_rows=np.arange(side * side).reshape(side, side),
            row_count=side * side,
            channel_count=channel_count,
        )

    @property
    def side(self) -> int:
        return len(self.pixel_rows)


class InceptionGraph(InceptionArchitecture[FeatureMap]):
    """Emits the operations of `InceptionArchitecture` as ONNX nodes."""

    def __init__(self, state: dict[str, Tensor], *, use_2015_pooling: bool) -> None:
        super().__init__(state, use_2015_pooling=use_2015_pooling)
        self._builder = GraphBuilder()
        self._add_node = self._builder.add_node

    def save_model(self, path: Path) -> None:
        """Write an ONNX model from (count, 3, 299, 299) to (count, 2048) features to `path`."""
        self._builder.save_model(self._build_network, _IMAGE_SHAPE, path)

    def _build_network(self, images: str) -> str:
        # The stem has large activations and small weights, so it runs per image to stay in the CPU
        # cache. The blocks have the reverse, so they run per batch to amortise loading the weights.
        stem_output = self._builder.add_scan(self._build_stem, images, _IMAGE_SHAPE)
        x = self.apply_blocks(FeatureMap.from_row_major(stem_output, side=35, channel_count=192))
        pixels = self._reshape_feature_map(x, x.pixel_rows.size, -1, x.channel_count)
        return self._add_node("ReduceMean", pixels, [0], keepdims=0)

    def _build_stem(self, image: str) -> str:
        kernel, bias = self.layers["Conv2d_1a_3x3"]
        x = self._add_node("Unsqueeze", image, [0])
        x = self._add_node("Conv", x, kernel.numpy(), bias.numpy(), strides=[2, 2])
        x = self._add_node("Relu", x)
        x = self._add_node("Transpose", x, perm=[0, 2, 3, 1])
        output = self.apply_stem(FeatureMap.from_row_major(x, INPUT_SIDE // 2, len(bias)))
        return self._reshape_feature_map(output, -1, output.channel_count)

    def apply_conv_relu(
        self, x: FeatureMap, name: str, stride: int = 1, padded: bool = True
    ) -> FeatureMap:
        layer = self.layers[name]
        kernel = layer.kernel.numpy()
        bias = layer.bias.numpy()
        if kernel.shape[2:] == (1, 1):
            pixels = self._reshape_feature_map(x, -1, x.channel_count)
            product = self._add_node("Gemm", pixels, kernel[..., 0, 0].T, bias)
            return x._replace(name=self._add_node("Relu", product), channel_count=len(bias))

        y_padding, x_padding = layer.get_padding(padded)
        y_tiling = AxisTiling(x.side, kernel.shape[2], stride, y_padding)
        x_tiling = AxisTiling(x.side, kernel.shape[3], stride, x_padding)
        tile_area = y_tiling.tile_size * x_tiling.tile_size
        output = FeatureMap(
            name=self._apply_winograd_convolution(x, kernel, y_tiling, x_tiling),
            pixel_rows=compute_output_indices(y_tiling, x_tiling),
            row_count=tile_area * y_tiling.tile_count * x_tiling.tile_count,
            channel_count=len(bias),
        )
        return self._add_bias_relu(output, bias, pixels_per_row=tile_area)

    def apply_avg_pool_conv(self, x: FeatureMap, name: str) -> FeatureMap:
        kernel, bias = (tensor.numpy() for tensor in self.layers[name])
        # Pooling is separable: a product with a tridiagonal matrix along each axis.
        pooling = np.tri(x.side, k=1) - np.tri(x.side, k=-2)
        pooling /= pooling.sum(1, keepdims=True) if self.use_2015_pooling else 3
        pixels = self._reshape_feature_map(self._to_row_major(x), -1, x.channel_count)
        product = self._add_node("MatMul", pixels, kernel[..., 0, 0].T)
        pooled = self._apply_separable_transform(product, pooling, pooling)
        output = FeatureMap.from_row_major(pooled, x.side, len(bias))
        return self._add_bias_relu(output, bias, pixels_per_row=x.side)

    def apply_max_pool(self, x: FeatureMap, stride: int = 2, padding: int = 0) -> FeatureMap:
        planes = self._add_node(
            "Transpose", self._reshape_feature_map(self._to_row_major(x), x.side**2, -1)
        )
        planes = self._add_node("Reshape", planes, [-1, x.channel_count, x.side, x.side])
        planes = self._add_node(
            "MaxPool", planes, kernel_shape=[3, 3], strides=[stride] * 2, pads=[padding] * 4
        )
        output_side = (x.side + 2 * padding - 3) // stride + 1
        planes = self._add_node("Reshape", planes, [-1, output_side**2])
        pixels = self._add_node("Transpose", planes)
        return FeatureMap.from_row_major(pixels, output_side, x.channel_count)

    def concat_channels(self, *branches: FeatureMap) -> FeatureMap:
        inputs = [
            self._reshape_feature_map(self._to_row_major(branch), -1, branch.channel_count)
            for branch in branches
        ]
        channel_count = sum(branch.channel_count for branch in branches)
        output = self._add_node("Concat", *inputs, axis=1)
        return FeatureMap.from_row_major(output, branches[0].side, channel_count)

    def _apply_winograd_convolution(
        self, x: FeatureMap, kernel: Array, y_tiling: AxisTiling, x_tiling: AxisTiling
    ) -> str:
        """Convolve `x` with `kernel`, and return the name of the output value.

        Its pixel order is `compute_output_indices(y_tiling, x_tiling)`.
        """
        y_transforms = y_tiling.transforms
        x_transforms = x_tiling.transforms
        pixels = self._reshape_feature_map(x, x.row_count, -1)
        if y_tiling.input_positions.min() < 0 or x_tiling.input_positions.min() < 0:
            pixels = self._add_node("Pad", pixels, [0, 0, 1, 0])  # index -1 then selects zeros
        indices = compute_input_indices(y_tiling, x_tiling, x.pixel_rows)
        tiles = self._add_node("Gather", pixels, indices)
        tiles = self._apply_separable_transform(tiles, y_transforms.input, x_transforms.input)
        point_count = y_tiling.point_count * x_tiling.point_count
        tiles = self._add_node("Reshape", tiles, [point_count, -1, x.channel_count])

        # (kernel_height * kernel_width, in_channels * out_channels)
        flat_kernel = kernel.T.swapaxes(0, 1).reshape(-1, kernel[..., 0, 0].size)
        weights = np.kron(y_transforms.kernel, x_transforms.kernel) @ flat_kernel
        weights = weights.reshape(point_count, x.channel_count, -1)
        product = self._add_node("MatMul", tiles, weights)
        return self._apply_separable_transform(product, y_transforms.output, x_transforms.output)

    def _apply_separable_transform(self, value: str, y_matrix: Array, x_matrix: Array) -> str:
        """Multiply the first axis of `value` by `y_matrix`, and the second by `x_matrix`."""
        for matrix, leading_length in ((y_matrix, 1), (x_matrix, len(y_matrix))):
            if matrix.size > 1:
                value = self._add_node("Reshape", value, [leading_length, matrix.shape[1], -1])
                value = self._add_node("MatMul", matrix, value)
        return value

    def _add_bias_relu(self, x: FeatureMap, bias: Array, pixels_per_row: int) -> FeatureMap:
        """Return ReLU(`x` + `bias`).

        `bias` is tiled `pixels_per_row` times, because broadcasting a short row is slow.
        """
        rows = self._reshape_feature_map(x, -1, pixels_per_row * x.channel_count)
        biased = self._add_node("Add", rows, np.tile(bias, pixels_per_row))
        return x._replace(name=self._add_node("Relu", biased))

    def _to_row_major(self, x: FeatureMap) -> FeatureMap:
        if x.row_count == x.pixel_rows.size and (np.diff(x.pixel_rows.ravel()) == 1).all():
            return x
        pixels = self._add_node(
            "Gather", self._reshape_feature_map(x, x.row_count, -1), x.pixel_rows
        )
        return FeatureMap.from_row_major(pixels, x.side, x.channel_count)

    def _reshape_feature_map(self, x: FeatureMap, *shape: int) -> str:
        return self._add_node("Reshape", x.name, shape)


class WinogradTransforms(NamedTuple):
    """The matrices of a 1-D convolution of a tile: `output @ ((input @ tile) * (kernel @ w))`."""

    input: Array  # (point_count, point_count)
    kernel: Array  # (point_count, kernel_size)
    output: Array  # (tile_size, point_count)


class AxisTiling:
    """The tiling of one axis of a convolution that minimizes the multiplication count."""

    def __init__(self, length: int, kernel_size: int, stride: int, padding: int) -> None:
        self.output_length = (length + 2 * padding - kernel_size) // stride + 1

        def count_points(tile_size: int) -> int:
            return (tile_size - 1) * stride + kernel_size

        def count_tiles(tile_size: int) -> int:
            return math.ceil(self.output_length / tile_size)

        tile_sizes = range(1, MAX_TILE_SIZES[kernel_size, stride] + 1)
        self.tile_size = min(tile_sizes, key=lambda size: count_tiles(size) * count_points(size))
        self.tile_count = count_tiles(self.tile_size)
        self.point_count = count_points(self.tile_size)
        self.transforms = _compute_strided_transforms(self.tile_size, kernel_size, stride)
        tile_starts = np.arange(self.tile_count) * self.tile_size * stride - padding
        self.input_positions = np.arange(self.point_count)[:, None] + tile_starts


def compute_input_indices(y_tiling: AxisTiling, x_tiling: AxisTiling, pixel_rows: Array) -> Array:
    """Return the storage row of each input of each tile, or -1 outside the image.

    Args:
        pixel_rows: The row that stores each input pixel, of shape (height, width).

    Returns:
        Indices of shape (y points, x points, y tiles, x tiles).
    """
    height, width = pixel_rows.shape
    y = y_tiling.input_positions[:, None, :, None]
    x = x_tiling.input_positions[None, :, None, :]
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    indices: Array = np.where(is_inside, pixel_rows[y % height, x % width], -1)
    return indices


def compute_output_indices(y_tiling: AxisTiling, x_tiling: AxisTiling) -> Array:
    """Return each output pixel's index in the flattened `y_tiling` x `x_tiling` tiles.

    The shape is (height, width).
    """
    tile_y, y = np.divmod(np.arange(y_tiling.output_length)[:, None], y_tiling.tile_size)
    tile_x, x = np.divmod(np.arange(x_tiling.output_length), x_tiling.tile_size)
    layout = (y_tiling.tile_size, x_tiling.tile_size, y_tiling.tile_count, x_tiling.tile_count)
    return np.ravel_multi_index((y, x, tile_y, tile_x), layout)


def _compute_strided_transforms(
    tile_size: int, kernel_size: int, stride: int
) -> WinogradTransforms:
    """Return the transforms of F(`tile_size`, `kernel_size`) with `stride`, in polyphase form.

    With stride 2 it is the sum of two convolutions with stride 1, of the even and the odd pixels.
    """
    point_count = (tile_size - 1) * stride + kernel_size
    transforms = WinogradTransforms(
        input=np.zeros((point_count, point_count)),
        kernel=np.zeros((point_count, kernel_size)),
        output=np.zeros((tile_size, point_count)),
    )
    for offset in range(stride):
        phase = slice(offset, None, stride)
        phase_transforms = _compute_transforms(tile_size, len(range(kernel_size)[phase]))
        transforms.input[phase, phase] = phase_transforms.input
        transforms.kernel[phase, phase] = phase_transforms.kernel
        transforms.output[:, phase] = phase_transforms.output
    return transforms


def _compute_transforms(tile_size: int, kernel_size: int) -> WinogradTransforms:
    """Return the transforms of F(tile_size, kernel_size) for a convolution with stride 1."""
    if kernel_size == 1:
        identity = np.eye(tile_size)
        return WinogradTransforms(input=identity, kernel=np.ones((tile_size, 1)), output=identity)
    point_count = tile_size + kernel_size - 1
    # Points that are evenly spaced in angle and then compressed towards 1 and -1 give less rounding
    # error than the usual 0, 1, -1, 2, -2, 1/2 and so on. The last point is at infinity.
    tangents = np.tan(np.pi * (np.arange(1, point_count) / point_count - 0.5))
    finite_points = np.sign(tangents) * np.abs(tangents) ** 0.75

    def build_vandermonde_matrix(coefficient_count: int) -> Array:
        finite_rows = np.vander(finite_points, coefficient_count, increasing=True)
        return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])

    # The Lagrange basis inverts the Vandermonde matrix with less rounding error than a solver.
    lagrange_basis = np.zeros((point_count, point_count))
    for index, point in enumerate(finite_points):
        other_points = np.delete(finite_points, index)
        lagrange_basis[index, :-1] = polyfromroots(other_points) / np.prod(point - other_points)
    lagrange_basis[-1] = polyfromroots(finite_points)
    return WinogradTransforms(
        input=lagrange_basis,
        kernel=build_vandermonde_matrix(kernel_size),
        output=build_vandermonde_matrix(tile_size).T,
    )
