"""Infer how a generator is called: its latent shape, its class input and its keyword arguments."""

import inspect
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ganaudit.checkpoints.sample_sets import parse_class_labels
from ganaudit.data.dataset import Dataset, ImageStream
from ganaudit.data.pixels import CHANNEL_COUNTS
from ganaudit.data.source import ValueRange
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import AuditError, CheckpointError
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.option_types import ClassOrder, Conditioning
from ganaudit.schema.options import AuditOptions, GeneratorOptions

logger = logging.getLogger(__name__)

Shape = tuple[int, ...]

_TRUNCATION_PARAMETERS = ("truncation", "truncation_psi")
_LATENT_DIM_ATTRIBUTES = ("z_dim", "dim_z", "latent_dim", "noise_size", "nz")


@dataclass(frozen=True)
class CallSignature:
    """A generator's declared latent shape, conditioning, batch size and output range.

    A network that ganaudit builds or wraps has one as its `call_signature` attribute.
    """

    latent_shape: Shape | None = None  # without the batch dimension
    conditioning: Conditioning = "none"
    class_count: int | None = None  # the length of its one-hot vector
    output_range: ValueRange | None = None  # the values of black and white
    batch_size: int | None = None  # if set, every call has exactly this many latents
    supports_truncation: bool = False  # whether `forward` accepts `truncation`
    mode: str = "eval mode"  # for the run's notes


@dataclass(frozen=True)
class GeneratorCall:
    """A network with its latent shape, class encoding, device and `forward` arguments."""

    network: nn.Module
    latent_shape: Shape
    classes: ClassEncoding | None  # None for an unconditional generator
    device: torch.device
    signature: CallSignature
    forward_kwargs: dict[str, Any]
    is_bgr: bool

    def __call__(self, z: Tensor, class_indices: Array) -> Tensor:
        """Generate one image for each latent in `z`.

        Args:
            z: Latents of shape (N, *latent_shape).
            class_indices: Indices into `classes.names`, of shape (N,). Unused without classes.

        Returns:
            The network's N images, in its own layout and value range.
        """
        inputs = [z, self.classes.encode_classes(class_indices)] if self.classes else [z]
        batch_size = self.signature.batch_size or len(z)
        # The last batch is padded by repeating inputs from the start.
        padded_indices = torch.arange(math.ceil(len(z) / batch_size) * batch_size) % len(z)
        batches = [
            self._run_forward([tensor[indices] for tensor in inputs])
            for indices in padded_indices.split(batch_size)
        ]
        return torch.cat(batches)[: len(z)]

    def describe_inputs(self) -> str:
        latents = f"normal latents of shape {'x'.join(map(str, self.latent_shape))}"
        return f"{latents}, classes in the real proportions" if self.classes else latents

    def _run_forward(self, inputs: list[Tensor]) -> Tensor:
        """Run the network on the batch `inputs`, and return its first output tensor."""
        # Not inference mode: tensors that an in-memory network caches must remain trainable.
        with torch.no_grad():
            device_inputs = [tensor.to(self.device) for tensor in inputs]
            output = self.network(*device_inputs, **self.forward_kwargs)
        images, *extra_outputs = (
            torch.tensor(value) if isinstance(value, np.ndarray) else value
            for value in (output if isinstance(output, tuple | list) else [output])
        )
        if not isinstance(images, Tensor) or len(images) != len(inputs[0]):
            actual = len(images) if isinstance(images, Tensor) else type(images).__name__
            raise TypeError(
                f"expected an output tensor of batch size {len(inputs[0])}, got {actual}"
            )
        # A flattened image has at most four values for each pixel.
        pixel_count = max(_count_pixels(images), images[0].numel() // 4)
        if any(_count_pixels(extra_output) > pixel_count for extra_output in extra_outputs):
            raise CheckpointError(
                f"The generator returns {1 + len(extra_outputs)} outputs, and the first (shape "
                f"{tuple(images.shape)}) is not the largest image. Pass an adapter as --generator "
                "whose forward() returns the image to audit."
            )
        return images


def infer_generator_call(
    network: nn.Module, real_data: Dataset, options: AuditOptions, device: torch.device
) -> GeneratorCall:
    """Return the latent shape, the class encoding and the keyword arguments for `network`.

    Unless `--latent` or the network declares the latent shape, candidate shapes are tried.

    Args:
        network: The generator, already on `device`.
        real_data: Supplies the classes and their proportions.
        options: The user's overrides.
        device: The device of the input tensors.

    Raises:
        CheckpointError: `--truncation` is not supported, the classes do not match `real_data`, or
            the latent shape cannot be inferred.
    """
    signature = getattr(network, "call_signature", None)
    forward_kwargs: dict[str, Any] = {}
    if not isinstance(signature, CallSignature):
        signature, forward_kwargs = _inspect_forward(network, options)
    elif signature.supports_truncation and options.truncation != 1:
        forward_kwargs["truncation"] = options.truncation
    if options.truncation != 1 and forward_kwargs.keys().isdisjoint(_TRUNCATION_PARAMETERS):
        raise CheckpointError(
            "--truncation is not supported: the generator's forward() has no `truncation` or "
            "`truncation_psi` parameter. Omit the flag, or pass an adapter that has one as "
            "--generator."
        )
    call = GeneratorCall(
        network=network,
        latent_shape=options.latent or signature.latent_shape or (),
        classes=build_class_encoding(signature, real_data, options.class_order),
        device=device,
        signature=signature,
        forward_kwargs=forward_kwargs,
        is_bgr=options.channel_order == "bgr",
    )
    return call if call.latent_shape else replace(call, latent_shape=_infer_latent_shape(call))


def _inspect_forward(
    network: nn.Module, options: AuditOptions
) -> tuple[CallSignature, dict[str, Any]]:
    """Return the `CallSignature` of `network`, and the keyword arguments for its `forward`."""
    defaults = _get_parameter_defaults(network)
    forward_kwargs: dict[str, Any] = {}
    for name in defaults.keys() & _TRUNCATION_PARAMETERS:
        # The network's default may enable truncation, so it is overridden even with 1.
        if defaults.pop(name) is not None or options.truncation != 1:
            forward_kwargs[name] = options.truncation

    class_parameter = list(defaults)[1] if len(defaults) > 1 else ""
    requires_class = defaults.get(class_parameter) is inspect.Parameter.empty
    conditioning = options.conditioning or ("integer" if requires_class else "none")
    if requires_class and conditioning == "none":
        forward_kwargs[class_parameter] = None
    is_torchscript = isinstance(network, torch.jit.ScriptModule)
    mode = "eval mode, unless it was traced in another" if is_torchscript else "eval mode"
    return CallSignature(conditioning=conditioning, mode=mode), forward_kwargs


def _get_parameter_defaults(network: nn.Module) -> dict[str, Any]:
    """Return the default of each parameter of `network.forward`; `Parameter.empty` if required."""
    if schema := getattr(network.forward, "schema", None):  # TorchScript
        return {
            argument.name: (
                argument.default_value if argument.has_default_value() else inspect.Parameter.empty
            )
            for argument in schema.arguments[1:]
        }
    with suppress(ValueError):  # a function written in C has no signature
        return {
            name: parameter.default
            for name, parameter in inspect.signature(network.forward).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
    return {}


def _infer_latent_shape(call: GeneratorCall) -> Shape:
    """Return the latent shape that `call.network` accepts, preferring (Z,) to (Z, 1, 1)."""
    shape_by_dimension = {
        shape[0]: shape
        for shape in _list_latent_candidates(call.network, call.classes)
        if _is_valid_call(replace(call, latent_shape=shape))
    }
    logger.debug("The generator accepts the latent shapes %s", list(shape_by_dimension.values()))
    if len(shape_by_dimension) != 1:
        hint = (", and --conditioning one-hot for a one-hot class input") if call.classes else ""
        raise CheckpointError(
            f"The generator's latent shape cannot be inferred: {len(shape_by_dimension)} candidate "
            "shapes are valid, expected 1. Specify it, as in --latent 100 or --latent "
            f"100x1x1{hint}."
        )
    return next(iter(shape_by_dimension.values()))


def _list_latent_candidates(network: nn.Module, classes: ClassEncoding | None) -> list[Shape]:
    """Return the candidate latent shapes of `network`, with one-dimensional shapes last.

    They are derived from attributes such as `z_dim`, and from the first layer's input width minus
    the width of any one-hot vector or embedding of `classes`.
    """
    class_widths = {0}
    if classes:
        class_widths.add(classes.class_count)
        for layer in network.modules():
            if isinstance(layer, nn.Embedding):
                class_widths.add(layer.embedding_dim)
    input_width = _get_input_width(network)
    inferred_widths = [input_width - width for width in class_widths if width < input_width]
    attribute_values = [getattr(network, name, None) for name in _LATENT_DIM_ATTRIBUTES]
    declared_widths = [value for value in attribute_values if isinstance(value, int)]
    vector_shapes = {(width,) for width in inferred_widths + declared_widths}
    return [*((width, 1, 1) for width in inferred_widths), *vector_shapes]


def _get_input_width(network: nn.Module) -> int:
    """Return the input width of the first linear or convolutional layer of `network`, or 0."""
    for layer in network.modules():
        torchscript_name = getattr(layer, "original_name", "")
        if isinstance(layer, nn.Linear) or torchscript_name == "Linear":
            return int(layer.weight.shape[1])  # type: ignore[index]
        # Without padding it upsamples a 1 x 1 latent. With padding, any spatial size would run.
        if isinstance(layer, nn.ConvTranspose2d) and layer.padding == (0, 0):
            return layer.in_channels
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or torchscript_name.startswith("Conv"):
            break
    return 0


def _is_valid_call(call: GeneratorCall) -> bool:
    """Return whether `call` succeeds on a batch of three zero latents of `call.latent_shape`."""
    try:
        with torch.random.fork_rng([]):
            call(torch.zeros(3, *call.latent_shape), np.zeros(3, int))
    except AuditError:
        raise
    except Exception:  # the user's code may raise anything for a latent of the wrong shape
        return False
    return True


def _count_pixels(output: Any) -> int:
    """Return the pixels per image if `output` is an NCHW or NHWC batch of images, or else 0."""
    if not isinstance(output, Tensor) or output.ndim != 4:
        return 0
    for channel_count in (output.shape[1], output.shape[3]):
        if channel_count in CHANNEL_COUNTS:
            return output[0].numel() // channel_count
    return 0


# Class conditioning


@dataclass(frozen=True)
class ClassEncoding:
    """The real data's class names and proportions, and their IDs in a conditional generator."""

    names: Array  # (C,), sorted
    proportions: Array  # (C,), the proportion of each class in the real data
    class_ids: Array  # (C,)
    class_count: int  # the largest ID plus one, which may exceed C
    is_one_hot: bool

    @classmethod
    def from_labels(
        cls,
        labels: Array,
        listed_classes: list[str] | None,
        is_one_hot: bool,
        class_order: ClassOrder | None = None,
    ) -> Self:
        """Create the encoding of the real data's `labels`.

        Args:
            labels: The class name of each real image.
            listed_classes: The dataset's ordered list of classes, if it has one.
            is_one_hot: Whether the generator expects one-hot vectors instead of integers.
            class_order: The value of `--class-order`.

        Raises:
            CheckpointError: The IDs are ambiguous, or `class_order` omits a class.
        """
        names, counts = np.unique(labels, return_counts=True)
        id_by_name = _assign_class_ids(names.tolist(), listed_classes, class_order)
        return cls(
            names=names,
            proportions=counts / counts.sum(),
            class_ids=np.array([id_by_name[name] for name in names]),
            class_count=max(id_by_name.values()) + 1,
            is_one_hot=is_one_hot,
        )

    def encode_classes(self, class_indices: Array) -> Tensor:
        """Return `class_indices` as class IDs (N,), or as one-hot vectors (N, class_count)."""
        class_ids = torch.from_numpy(self.class_ids[class_indices])
        return F.one_hot(class_ids, self.class_count).float() if self.is_one_hot else class_ids


def build_class_encoding(
    signature: CallSignature, real_data: Dataset, class_order: ClassOrder | None
) -> ClassEncoding | None:
    """Return the class encoding of `real_data`, or None if `signature` is unconditional.

    Raises:
        CheckpointError: `real_data` has no labels, or a different number of classes.
    """
    if signature.conditioning == "none":
        return None
    if real_data.labels is None:
        raise CheckpointError(
            "The generator requires a class input, but the real data has no labels. Add labels or, "
            "if the generator ignores that input, pass --conditioning none."
        )
    encoding = ClassEncoding.from_labels(
        real_data.labels,
        real_data.source.class_names,
        is_one_hot=signature.conditioning == "one-hot",
        class_order=class_order,
    )
    if signature.class_count not in (None, encoding.class_count):
        raise CheckpointError(
            f"The generator has {signature.class_count} classes, but the real data's labels define "
            f"{encoding.class_count}. Label the data as in training, or list all classes with "
            "--class-order."
        )
    return encoding


def get_requested_classes(
    samples: ImageStream, real_data: Dataset, options: GeneratorOptions
) -> Array | None:
    """Return the `real_data` class name for each label of `samples`, or None without labels.

    Pre-generated samples may be labelled with the generator's class IDs. A label that matches no
    class is returned unchanged.
    """
    if not isinstance(samples, Dataset) or samples.labels is None or real_data.labels is None:
        return samples.labels
    unique_labels, label_indices = np.unique_inverse(samples.labels)
    labels = unique_labels.tolist()
    class_names = np.unique(real_data.labels).tolist()
    parsed_labels = parse_class_labels(
        labels,
        class_names,
        from_directories=not samples.source.has_label_column,
        is_unconditional=options.conditioning == "none",
    )
    if parsed_labels is None:
        return None
    if options.class_order and all(map(str.isdecimal, labels)):
        parsed_labels = [int(label) for label in labels]

    name_by_id: dict[int, str] = {}
    if not options.class_order and all(map(str.isdecimal, class_names)):
        name_by_id = {int(name): name for name in class_names}
    elif any(isinstance(label, int) for label in parsed_labels):
        encoding = ClassEncoding.from_labels(
            real_data.labels,
            real_data.source.class_names,
            is_one_hot=False,
            class_order=options.class_order,
        )
        name_by_id = dict(zip(encoding.class_ids.tolist(), encoding.names.tolist(), strict=True))

    resolved_names = []
    for label, parsed_label in zip(labels, parsed_labels, strict=True):
        name = name_by_id.get(parsed_label) if isinstance(parsed_label, int) else parsed_label
        resolved_names.append(name or label)
    requested_classes: Array = np.array(resolved_names)[label_indices]
    return requested_classes


def _assign_class_ids(
    names: list[str], listed_classes: list[str] | None, class_order: ClassOrder | None
) -> dict[str, int]:
    """Return the class ID of each of `names`, from `class_order` or else from `listed_classes`.

    If both are None, numeric labels are their own IDs, and other names are numbered in sorted
    order.
    """
    dataset_order = listed_classes if listed_classes and set(names) <= set(listed_classes) else None
    ordered_names = class_order if isinstance(class_order, list) else dataset_order or names
    id_by_position = {name: index for index, name in enumerate(ordered_names)}
    id_by_value = {name: int(name) for name in names if name.isdecimal()}
    is_numeric_by_default = len(id_by_value) == len(names) and not class_order

    if is_numeric_by_default and dataset_order:
        for name in names:
            if id_by_value[name] != id_by_position[name]:
                raise CheckpointError(
                    f"The class named {name} could have ID {id_by_value[name]} in the generator, "
                    f"or ID {id_by_position[name]}, its index in the dataset's class list, as in "
                    "torchvision's ImageFolder. Pass --class-order numeric or --class-order listed."
                )
    uses_values = class_order == "numeric" or (is_numeric_by_default and not dataset_order)
    id_by_name = id_by_value if uses_values else id_by_position
    if missing_names := [name for name in names if name not in id_by_name]:
        raise CheckpointError(
            f"--class-order assigns no ID to {format_list(missing_names, 3)}. List every class in "
            "ID order, starting with ID 0."
        )
    return id_by_name
