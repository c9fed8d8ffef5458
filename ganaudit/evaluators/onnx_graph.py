"""A builder for the ONNX graphs in which the pretrained evaluators run on a CPU."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
_FLOAT = onnx.TensorProto.FLOAT


class GraphBuilder:
    """Builds an ONNX graph node by node. Intermediate values are referred to by name."""

    def __init__(self) -> None:
        self._value_names: Iterator[str] = map("v{}".format, count())
        self._graph = onnx.GraphProto()

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return the name of its output.

        Args:
            operator: The ONNX operator type.
            inputs: Value names. Any input that is not a string is added as a constant.
            attributes: The operator's attributes.
        """
        input_names = [
            value if isinstance(value, str) else self._add_constant(value) for value in inputs
        ]
        output_name = next(self._value_names)
        node = helper.make_node(operator, input_names, [output_name], **attributes)
        self._graph.node.append(node)
        return output_name

    def add_scan(
        self, build_body: Callable[[str], str], batch: str, item_shape: Sequence[int]
    ) -> str:
        """Add a Scan node over `batch`, and return the name of its output, stacked along axis 1.

        `build_body` receives the name of one item of shape `item_shape`, adds the subgraph's nodes
        and returns the name of their output.
        """
        outer_graph = self._graph
        self._graph = onnx.GraphProto()
        item = next(self._value_names)
        body = self._finalize_graph(item, item_shape, build_body(item))
        self._graph = outer_graph
        return self.add_node("Scan", batch, body=body, num_scan_inputs=1, scan_output_axes=[1])

    def save_model(
        self, build_graph: Callable[[str], str], image_shape: Sequence[int], path: Path
    ) -> None:
        """Write a model whose input `images` has the shape (count, *image_shape) to `path`.

        `build_graph` receives the name of the input, adds the nodes and returns the output's name.
        """
        graph = self._finalize_graph("images", ["count", *image_shape], build_graph("images"))
        onnx.save(helper.make_model(graph, opset_imports=_OPSETS, ir_version=8), path)

    def _finalize_graph(
        self, input_name: str, input_shape: Sequence[int | str], output_name: str
    ) -> onnx.GraphProto:
        self._graph.name = output_name
        self._graph.input.append(helper.make_tensor_value_info(input_name, _FLOAT, input_shape))
        self._graph.output.append(helper.make_tensor_value_info(output_name, _FLOAT, None))
        return self._graph

    def _add_constant(self, values: Any) -> str:
        name = next(self._value_names)
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
