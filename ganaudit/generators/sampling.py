"""Sample a generator reproducibly, and expose its samples as an `ImageStream`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from ganaudit.checkpoints.runs import RunInfo
from ganaudit.data.dataset import SAMPLE_BLOCK_SIZE, Dataset, ImageStream, NonFiniteError
from ganaudit.data.pixels import detect_float_range, to_channels_last, to_rgb
from ganaudit.data.source import ValueRange
from ganaudit.generators.builtin import BUILTIN_GENERATORS
from ganaudit.generators.calling import GeneratorCall, infer_generator_call
from ganaudit.generators.graphs import OnnxGenerator
from ganaudit.runtime.arrays import Array, Images, IndexArray
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.runtime.errors import CheckpointError, convert_error_class, wrap_errors
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.options import AuditOptions, GeneratorOptions

_MAX_RANGE_VALUES_PER_RUN = 100_003  # subsampled to detect the output range


class NonFiniteSamplesError(CheckpointError, NonFiniteError):
    """A generator's output contains NaN or infinity."""


@dataclass(frozen=True)
class GeneratorSampler:
    """Generates blocks of `SAMPLE_BLOCK_SIZE` samples, seeded by `seed` and the block index.

    A sample therefore depends only on its index, even if the network draws noise internally or uses
    batch statistics.
    """

    name: str
    call: GeneratorCall
    seed: tuple[int, int]  # one derived from the weights, and `--sampling-seed`

    def generate_block(self, block_index: int) -> Array:
        """Return block `block_index`, of shape (SAMPLE_BLOCK_SIZE, H, W, C), without rescaling.

        Raises:
            NonFiniteSamplesError: The output contains NaN or infinity.
            CheckpointError: The network raises an exception, or its output is not images.
        """
        rng = np.random.default_rng([*self.seed, block_index])
        latents = rng.standard_normal((SAMPLE_BLOCK_SIZE, *self.call.latent_shape), np.float32)
        cuda_devices = [self.call.device] if self.call.device.type == "cuda" else []
        hint = f"It was called with {self.call.describe_inputs()}. Check --generator and --latent."
        with (
            torch.random.fork_rng(cuda_devices),
            wrap_errors(f"Sampling {self.name} failed", hint, CheckpointError),
        ):
            torch_seed = int(rng.integers(2**63))
            # Seeded on a GPU too, because some networks draw noise on the CPU and then move it.
            torch.default_generator.manual_seed(torch_seed)
            for device in cuda_devices:
                torch.cuda.default_generators[device.index].manual_seed(torch_seed)
            images = self.call(torch.from_numpy(latents), self.draw_class_indices(block_index))

        values = (images.float() if images.dtype != torch.uint8 else images).cpu().numpy()
        if not np.isfinite(values).all():
            raise NonFiniteSamplesError(
                f"The samples of {self.name} contain NaN or infinity (block {block_index}). Check "
                "the checkpoint for training divergence."
            )
        with convert_error_class(CheckpointError):
            values = to_channels_last(values, f"The output of {self.name}")
        channel_count = values.shape[-1]
        if self.call.is_bgr and channel_count > 1:
            return values[..., [2, 1, 0, 3][:channel_count]]
        return values

    def draw_class_indices(self, block_index: int) -> Array:
        """Return the class indices of block `block_index`, drawn in the real data's proportions."""
        proportions = self.call.classes.proportions if self.call.classes else [1.0]
        rng = np.random.default_rng([*self.seed, block_index, 1])
        return rng.choice(len(proportions), SAMPLE_BLOCK_SIZE, p=proportions)

    @cached_property
    def first_block(self) -> Array:
        return self.generate_block(0)

    @cached_property
    def shared_latent_block(self) -> Array:
        """A block whose latents, classes and internal noise are the same for every run."""
        return replace(self, seed=(0, self.seed[1])).generate_block(0)


class GeneratedImages(ImageStream):
    """The first `sample_count` samples of a generator, generated on demand.

    Args:
        sampler: Generates the samples.
        sample_count: The length of the stream.
        value_range: The output values that represent black and white.
        sampling_digest: From `compute_sampling_digest`. If set, the pixel digests are cached, so
            samples whose features are cached too are not generated again.
    """

    def __init__(
        self,
        sampler: GeneratorSampler,
        sample_count: int,
        value_range: ValueRange,
        sampling_digest: str | None = None,
    ) -> None:
        self.sampler = sampler
        self._sample_count = sample_count
        self._value_range = value_range
        self._cache_key = sampling_digest and compute_digest(sampling_digest, str(value_range))
        self.size = sampler.first_block.shape[1:3]
        self.labels = None
        if classes := sampler.call.classes:
            block_count = math.ceil(sample_count / SAMPLE_BLOCK_SIZE)
            class_indices = [sampler.draw_class_indices(index) for index in range(block_count)]
            self.labels = classes.names[np.concatenate(class_indices)[:sample_count]]

    def __len__(self) -> int:
        return self._sample_count

    def read_images(self, indices: IndexArray) -> Images:
        images = np.empty((len(indices), *self.size, 3), np.uint8)
        block_indices, offsets = np.divmod(indices, SAMPLE_BLOCK_SIZE)
        for block_index in np.unique(block_indices).tolist():
            if block_index == 0:
                block = self.sampler.first_block
            else:
                block = self.sampler.generate_block(block_index)
            is_in_block = block_indices == block_index
            images[is_in_block] = to_rgb(block[offsets[is_in_block]], self._value_range)
        return images

    def read_shared_latent_images(self) -> Images:
        """Return `sampler.shared_latent_block` as uint8 RGB images, for comparing runs."""
        return to_rgb(self.sampler.shared_latent_block, self._value_range)

    def get_pixel_digests(
        self, indices: IndexArray, load_images: Callable[[], Images]
    ) -> list[str]:
        compute_digests = partial(super().get_pixel_digests, indices, load_images)
        if not self._cache_key:
            return compute_digests()
        key = compute_digest(self._cache_key, str(indices.tolist()))
        arrays = get_or_compute_arrays("samples", key, lambda: {"all": np.array(compute_digests())})
        return list(arrays["all"].tolist())

    def get_image_name(self, index: int) -> str:
        return f"sample {index}"


def create_sampler(
    run: RunInfo,
    network: nn.Module,
    real_data: Dataset,
    options: AuditOptions,
    device: torch.device,
) -> GeneratorSampler:
    """Return a sampler for `network` in eval mode on `device`, and append to `run.notes`.

    Raises:
        CheckpointError: The network cannot be moved to `device`, or its call cannot be inferred.
    """
    problem = f"{run.name} cannot be put in eval mode on {device}"
    with wrap_errors(problem, "Check --device.", CheckpointError):
        network.eval().to(device)
    training_layers = (
        list(filter(_is_batch_norm, network.modules())) if options.batch_statistics else []
    )
    call = infer_generator_call(network, real_data, options, device)
    for layer in training_layers:
        layer.training = True  # `train()` would also switch the layer's children

    run.notes.append(call.describe_inputs())
    if training_layers:
        run.notes.append(f"batch statistics over {SAMPLE_BLOCK_SIZE} samples")
    else:
        run.notes.append(call.signature.mode)
    if options.truncation != 1:
        run.notes.append(f"truncation {options.truncation:g}")
    if call.classes and (order := options.class_order):
        run.notes.append(f"class order: {order if isinstance(order, str) else format_list(order)}")
    if call.is_bgr:
        run.notes.append("channels read as BGR")
    run_seed = int(run.content_digest[:16], 16)
    return GeneratorSampler(name=run.name, call=call, seed=(run_seed, options.sampling_seed))


def infer_output_range(samplers: Sequence[GeneratorSampler]) -> ValueRange:
    """Return the common output range of `samplers`, inferred from their first blocks.

    The values are pooled, because a run that has collapsed to grey does not reveal its range.

    Raises:
        CheckpointError: The values fit no standard range.
    """
    declared_ranges = {sampler.call.signature.output_range for sampler in samplers}
    if len(declared_ranges) == 1 and (declared_range := declared_ranges.pop()):
        return declared_range
    blocks = [sampler.first_block for sampler in samplers]
    if all(block.dtype == np.uint8 for block in blocks):
        return 0, 255
    values = np.concatenate(
        [block.ravel()[:: 1 + block.size // _MAX_RANGE_VALUES_PER_RUN] for block in blocks]
    )
    with convert_error_class(CheckpointError):
        return detect_float_range(values, "The generator's output", "--output-range")


def has_user_code(run: RunInfo) -> bool:
    """Return whether sampling `run` executes user code instead of a built-in or ONNX network."""
    builtin_classes = [generator.network_class for generator in BUILTIN_GENERATORS.values()]
    # Exact types, because a subclass of a built-in network is the user's code.
    return run.kind == "weights" and type(run.content) not in (OnnxGenerator, *builtin_classes)


def compute_sampling_digest(
    run: RunInfo, sampler: GeneratorSampler, options: AuditOptions
) -> str | None:
    """Return a digest of the inputs in `run`, `sampler` and `options` that determine the samples.

    Returns:
        None if user code may be executed. Such code can depend on external state, and a change may
        affect only a rare class or latent, so its samples are regenerated for each audit.
    """
    if options.trust_code or has_user_code(run):
        return None
    classes = sampler.call.classes
    return compute_digest(
        run.digest,
        str(sampler.seed),
        options.model_dump_json(include=set(GeneratorOptions.model_fields)),
        str(classes and (classes.proportions.tolist(), classes.class_ids.tolist())),
        sampler.first_block.tobytes(),  # captures the rounding of the device and the libraries
    )


def _is_batch_norm(layer: nn.Module) -> bool:
    """Return whether `layer` is torch's batch norm, or BigGAN-PyTorch's implementation."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) or hasattr(layer, "stored_mean")
