import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ganaudit.evaluators.inception_graph import (
    MAX_TILE_SIZES,
    AxisTiling,
    compute_input_indices,
    compute_output_indices,
)

AXES = st.tuples(st.sampled_from(list(MAX_TILE_SIZES)), st.booleans())


@settings(max_examples=100)
@given(st.integers(7, 40), AXES, AXES)
def test_winograd_tiles_match_direct_convolution(side, y_axis, x_axis):
    kernel_sizes, strides, padding = zip(
        *((size, stride, size // 2 * is_padded) for (size, stride), is_padded in (y_axis, x_axis)),
        strict=True,
    )
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(side, side)), rng.normal(size=kernel_sizes)
    y_tiling, x_tiling = map(AxisTiling, (side, side), kernel_sizes, strides, padding, strict=True)
    input_transform, kernel_transform, output_transform = map(
        np.kron, y_tiling.transforms, x_tiling.transforms, strict=True
    )

    indices = compute_input_indices(y_tiling, x_tiling, np.arange(side * side).reshape(side, side))
    tiles = np.append(image, 0)[indices].reshape(len(input_transform), -1)
    result = output_transform @ (
        input_transform @ tiles * (kernel_transform @ kernel.reshape(-1, 1))
    )

    operands = (torch.from_numpy(array)[None, None] for array in (image, kernel))
    expected = torch.conv2d(*operands, None, strides, padding)[0, 0]
    np.testing.assert_allclose(
        result.ravel()[compute_output_indices(y_tiling, x_tiling)], expected, atol=1e-9
    )
