"""Run generators that were exported as graphs, by `torch.export` or to ONNX.

A graph's declared inputs determine its call signature.
"""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ganaudit.checkpoints.file_types import find_onnx_messages
from ganaudit.generators.calling import CallSignature
from ganaudit.runtime.cpu import create_onnx_session
from ganaudit.runtime.errors import CheckpointError
from ganaudit.runtime.files import get_onnx_data_path
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.option_types import Conditioning

_CLASS_INPUT_PATTERN = re.compile(r"label|class|one_?hot|^[cy]$", re.IGNORECASE)
_RANDOM_OPERATOR_PREFIXES = ("Random", "Multinomial", "Bernoulli")
# A tensor with fewer distinct values is a fixed filter, which is the same in every run.
_MIN_DISTINCT_WEIGHT_VALUES = 17


@dataclass(frozen=True)
class GraphInput:
    """The name, shape and dtype of one input of an exported graph."""

    name: str
    shape: tuple[int, ...]  # -1 for a dynamic dimension
    dtype: torch.dtype

    @property
    def width(self) -> int:
        """The number of values for each sample."""
        return math.prod(self.shape[1:])

    @property
    def is_class_input(self) -> bool:
        return not self.dtype.is_floating_point or bool(_CLASS_INPUT_PATTERN.search(self.name))

    def __str__(self) -> str:
        return f"{self.name} ({'x'.join('N' if size < 0 else str(size) for size in self.shape)})"


class GraphGenerator(nn.Module, ABC):
    """Adapts a graph with a latent input and an optional class input to `forward(z, labels)`."""

    def __init__(
        self, inputs: list[GraphInput], conditioning: Conditioning | None, path: Path
    ) -> None:
        super().__init__()
        self._inputs = inputs
        self._latent_input, self._class_input = _identify_inputs(inputs, conditioning, path)
        batch_size, *latent_shape = self._latent_input.shape
        class_width = self._class_input.width if self._class_input else 0
        class_encoding: Conditioning = "integer" if class_width == 1 else "one-hot"
        self.call_signature = CallSignature(
            latent_shape=None if -1 in latent_shape else tuple(latent_shape),
            conditioning=class_encoding if self._class_input else "none",
            class_count=class_width if class_width > 1 else None,
            batch_size=batch_size if batch_size > 0 else None,
            mode="in the mode that it was exported in",
        )

    @abstractmethod
    def run_graph(self, inputs: dict[str, Tensor]) -> Any:
        """Run the graph on `inputs`, which are keyed by name and in the declared order."""

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Any:
        tensors = {self._latent_input: z}
        if self._class_input and labels is not None:
            tensors[self._class_input] = labels.reshape(len(z), *self._class_input.shape[1:])
        return self.run_graph({spec.name: tensors[spec].to(spec.dtype) for spec in self._inputs})

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode` and return `self`, because a graph's mode is fixed at export."""
        return self


class ExportedProgramGenerator(GraphGenerator):
    """A program saved by `torch.export`. Loading it can run code, so it requires `--trust-code`."""

    def __init__(self, path: Path, conditioning: Conditioning | None) -> None:
        with path.open("rb") as file:
            program = torch.export.load(file)
        example_values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        inputs = [
            _parse_exported_input(str(name), example_values[name])
            for name in program.graph_signature.user_inputs
        ]
        super().__init__(inputs, conditioning, path)
        self.network = program.module()

    def run_graph(self, inputs: dict[str, Tensor]) -> Any:
        return self.network(*inputs.values())


class OnnxGenerator(GraphGenerator):
    """An ONNX model, run by ONNX Runtime on the CPU. Loading it executes no user code."""

    def __init__(self, path: Path, conditioning: Conditioning | None) -> None:
        files = filter(Path.exists, [path, get_onnx_data_path(path)])
        byte_count = sum(file.stat().st_size for file in files)
        if byte_count > onnx.checker.MAXIMUM_PROTOBUF:
            raise CheckpointError(
                f"{path} ({byte_count:,} bytes) exceeds ONNX's limit of 2 GiB. Export only the "
                "generator network."
            )
        model = onnx.load_model_from_string(path.read_bytes())
        tensors = list(find_onnx_messages(model, onnx.TensorProto))
        for tensor in filter(onnx.external_data_helper.uses_external_data, tensors):
            _load_external_data(tensor, path)
        initializer_names = {tensor.name for tensor in model.graph.initializer}
        inputs = [
            _parse_onnx_input(value_info)
            for value_info in model.graph.input
            if value_info.name not in initializer_names
        ]
        super().__init__(inputs, conditioning, path)
        self._model = model
        nodes = find_onnx_messages(model, onnx.NodeProto)
        self._random_nodes = [node for node in nodes if _is_random_node(node)]
        self._session = self._create_session()
        self._rng_state = torch.empty(0)  # torch's RNG state after the last reseeding
        self._register_weights(tensors)

    def run_graph(self, inputs: dict[str, Tensor]) -> Any:
        if self._random_nodes and not torch.equal(torch.get_rng_state(), self._rng_state):
            self._reseed_random_nodes()
        arrays = {name: tensor.cpu().numpy() for name, tensor in inputs.items()}
        return self._session.run(None, arrays)

    def _reseed_random_nodes(self) -> None:
        """Seed the graph's random nodes from torch's RNG, and record the resulting RNG state.

        The session is recreated, because ONNX Runtime reads seeds only at session creation.
        """
        for node in self._random_nodes:
            seed = int(torch.randint(1, 2**24, ()))  # a float32 attribute holds these exactly
            value = seed if node.op_type == "Dropout" else float(seed)
            attributes = [attribute for attribute in node.attribute if attribute.name != "seed"]
            del node.attribute[:]
            node.attribute.extend([*attributes, onnx.helper.make_attribute("seed", value)])
        self._session = self._create_session()
        self._rng_state = torch.get_rng_state()

    def _create_session(self) -> Any:
        return create_onnx_session(self._model.SerializeToString(), torch.get_num_threads())

    def _register_weights(self, tensors: list[onnx.TensorProto]) -> None:
        """Register `tensors` as parameters and buffers, for digests, correlation and NaN checks."""
        for index, tensor in enumerate(tensors):
            values = onnx.numpy_helper.to_array(tensor)
            if values.size <= 1 or tensor.data_type == onnx.TensorProto.INT64:  # a scalar or shape
                continue
            name = f"tensor{index}"
            weights = torch.from_numpy(values.astype(np.float32))
            if len(weights.flatten()[:4096].unique()) < _MIN_DISTINCT_WEIGHT_VALUES:
                # An attention mask legitimately contains -inf, so only NaN is kept.
                self.register_buffer(name, weights.nan_to_num(torch.nan))
            else:
                self.register_parameter(name, nn.Parameter(weights, requires_grad=False))


def _identify_inputs(
    inputs: list[GraphInput], conditioning: Conditioning | None, path: Path
) -> tuple[GraphInput, GraphInput | None]:
    """Return the latent input among `inputs`, and the class input or None.

    A second floating-point input could also be noise or a style vector, so it is a class input only
    if its name or `conditioning` indicates that.
    """
    latents = [spec for spec in inputs if not spec.is_class_input] if len(inputs) > 1 else inputs
    if len(inputs) == len(latents) == 2 and conditioning in ("integer", "one-hot"):
        latents = [spec for spec in inputs if spec.width != 1][:1]
    class_inputs = [spec for spec in inputs if spec not in latents]
    if len(latents) == 1 and len(class_inputs) <= 1:
        [latent] = latents
        if latent.dtype.is_floating_point and len(latent.shape) > 1:
            return latent, next(iter(class_inputs), None)
    raise CheckpointError(
        f"{path} has unsupported inputs: {format_list(map(str, inputs)) or 'none'}. Export the "
        "graph with one batched latent input and at most one class input. If the second input is a "
        "class, pass --conditioning integer or --conditioning one-hot."
    )


def _parse_exported_input(name: str, example: Tensor) -> GraphInput:
    shape = tuple(size if isinstance(size, int) else -1 for size in example.shape)
    return GraphInput(name=name, shape=shape, dtype=example.dtype)


def _parse_onnx_input(value_info: onnx.ValueInfoProto) -> GraphInput:
    tensor_type = value_info.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor_type.shape.dim)
    example = np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
    return GraphInput(name=value_info.name, shape=shape, dtype=torch.from_numpy(example).dtype)


def _load_external_data(tensor: onnx.TensorProto, path: Path) -> None:
    """Inline the external data of `tensor` from the data file of the ONNX model at `path`."""
    data_file_name = get_onnx_data_path(path).name
    if onnx.external_data_helper.ExternalDataInfo(tensor).location != data_file_name:
        raise CheckpointError(
            f"{path} stores weights in a file other than {data_file_name}, which the checkpoint "
            "digest does not cover. Inline the weights with onnx.save(onnx.load(F), F)."
        )
    onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _is_random_node(node: onnx.NodeProto) -> bool:
    has_training_mode_input = node.op_type == "Dropout" and len(node.input) > 2
    return node.op_type.startswith(_RANDOM_OPERATOR_PREFIXES) or has_training_mode_input
