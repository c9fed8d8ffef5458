"""DINOv2's vision transformer, up to its class token, as an ONNX graph for CPUs.

It is faster than timm on a CPU (see `benchmarks.embedding`): LayerScale and the attention scale are
folded into the weights, and the last block computes only the class token.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ganaudit.evaluators.onnx_graph import GraphBuilder
from ganaudit.runtime.arrays import Array

_HEAD_WIDTH = 64  # in every model size


class LinearWeights(NamedTuple):
    weight: Array
    bias: Array


class Dinov2Graph:
    """Emits the graph for a state dict with timm's keys, which determines the width and depth.

    The graph processes one image per call, so activations have the shape (token_count, width).
    """

    def __init__(self, state: dict[str, Array]) -> None:
        self._state = state
        self._builder = GraphBuilder()
        self._add_node = self._builder.add_node
        _, self._token_count, self._width = state["pos_embed"].shape
        self._depth = sum(key.endswith("ls1.gamma") for key in state)
        self._patch_size = state["patch_embed.proj.weight"].shape[-1]
        self._grid_side = math.isqrt(self._token_count)

    def save_model(self, path: Path) -> None:
        """Write an ONNX model from (1, 3, side, side) inputs to (1, width) features to `path`."""
        side = self._grid_side * self._patch_size
        self._builder.save_model(self._build_network, (3, side, side), path)

    def _build_network(self, image: str) -> str:
        x = self._embed_patches(image)
        for index in range(self._depth):
            x = self._apply_block(x, f"blocks.{index}", is_last=index == self._depth - 1)
        return self._apply_layer_norm(x, "norm")

    def _embed_patches(self, image: str) -> str:
        """Return the class token and projected patches of `image`, plus position embeddings."""
        kernel, bias = self._get_weights("patch_embed.proj")
        positions = self._state["pos_embed"][0]
        axis_shape = [self._grid_side, self._patch_size]
        x = self._add_node("Reshape", image, [3, *axis_shape, *axis_shape])
        x = self._add_node("Transpose", x, perm=[1, 3, 0, 2, 4])
        x = self._add_node("Reshape", x, [self._token_count - 1, -1])
        x = self._add_node("Gemm", x, kernel.reshape(self._width, -1).T, positions[1:] + bias)
        return self._add_node("Concat", self._state["cls_token"][0] + positions[:1], x, axis=0)

    def _apply_block(self, x: str, name: str, *, is_last: bool) -> str:
        normalized = self._apply_layer_norm(x, f"{name}.norm1")
        projections = self._split_qkv_weights(f"{name}.attn.qkv")
        if is_last:  # the patch tokens are not used after the last block
            x = self._add_node("Slice", x, [0], [1])
            attended = self._apply_class_token_attention(normalized, *projections)
        else:
            attended = self._apply_attention(normalized, *projections)
        residual = self._apply_scaled_linear(attended, f"{name}.attn.proj", f"{name}.ls1")
        x = self._add_node("Add", x, residual)

        weight, bias = self._get_weights(f"{name}.mlp.fc1")
        hidden = self._add_node("MatMul", self._apply_layer_norm(x, f"{name}.norm2"), weight.T)
        hidden = self._add_node("BiasGelu", hidden, bias, domain="com.microsoft")
        residual = self._apply_scaled_linear(hidden, f"{name}.mlp.fc2", f"{name}.ls2")
        return self._add_node("Add", x, residual)

    def _split_qkv_weights(self, name: str) -> tuple[LinearWeights, LinearWeights, LinearWeights]:
        """Return the query, key and value weights of layer `name`; the query's are pre-scaled."""
        weights, biases = (np.split(array, 3) for array in self._get_weights(name))
        scale = _HEAD_WIDTH**-0.5
        return (
            LinearWeights(weight=weights[0] * scale, bias=biases[0] * scale),
            LinearWeights(weight=weights[1], bias=biases[1]),
            LinearWeights(weight=weights[2], bias=biases[2]),
        )

    def _apply_attention(
        self, x: str, query: LinearWeights, key: LinearWeights, value: LinearWeights
    ) -> str:
        """Return the multi-head self-attention of `x` under the `query`, `key` and `value` weights.

        The key bias is omitted, because softmax cancels it.
        """
        add_node = self._add_node

        def split_heads(tokens: str, axis_order: list[int]) -> str:
            heads = add_node("Reshape", tokens, [0, -1, _HEAD_WIDTH])
            return add_node("Transpose", heads, perm=axis_order)

        queries = split_heads(add_node("Gemm", x, query.weight.T, query.bias), [1, 0, 2])
        keys = split_heads(add_node("MatMul", x, key.weight.T), [1, 2, 0])
        values = split_heads(add_node("Gemm", x, value.weight.T, value.bias), [1, 0, 2])
        attention = add_node("Softmax", add_node("MatMul", queries, keys))
        output = add_node("Transpose", add_node("MatMul", attention, values), perm=[1, 0, 2])
        return add_node("Reshape", output, [-1, self._width])

    def _apply_class_token_attention(
        self, x: str, query: LinearWeights, key: LinearWeights, value: LinearWeights
    ) -> str:
        """Return the class token's row of `_apply_attention(x, query, key, value)`.

        With one query, the products can be reassociated so that no keys or values are computed.
        """
        add_node = self._add_node
        key_weights = key.weight.reshape(-1, _HEAD_WIDTH, self._width)
        value_weights = value.weight.reshape(-1, _HEAD_WIDTH, self._width)
        queries = add_node("Gemm", add_node("Slice", x, [0], [1]), query.weight.T, query.bias)
        queries = add_node("Reshape", queries, [-1, 1, _HEAD_WIDTH])
        projected_queries = add_node("MatMul", queries, key_weights)
        scores = add_node("MatMul", projected_queries, add_node("Transpose", x))
        pooled_tokens = add_node("MatMul", add_node("Softmax", scores), x)
        output = add_node("MatMul", pooled_tokens, value_weights.mT)
        return add_node("Add", add_node("Reshape", output, [1, -1]), value.bias)

    def _apply_scaled_linear(self, x: str, name: str, layer_scale_name: str) -> str:
        """Apply linear layer `name` to `x`, with LayerScale `layer_scale_name` folded in."""
        weight, bias = self._get_weights(name)
        gamma = self._state[f"{layer_scale_name}.gamma"]
        return self._add_node("Gemm", x, weight.T * gamma, bias * gamma)

    def _apply_layer_norm(self, x: str, name: str) -> str:
        return self._add_node("LayerNormalization", x, *self._get_weights(name), epsilon=1e-6)

    def _get_weights(self, name: str) -> tuple[Array, Array]:
        return self._state[f"{name}.weight"], self._state[f"{name}.bias"]
