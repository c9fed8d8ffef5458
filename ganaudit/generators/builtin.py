"""The built-in generators, and adapters for the StyleGAN interfaces.

To add a built-in generator, declare a `BuiltinGenerator` and list it in `BUILTIN_GENERATORS`.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ganaudit.checkpoints.weights import StateDict, find_state_dicts
from ganaudit.generators.calling import CallSignature
from ganaudit.generators.user_code import import_file
from ganaudit.runtime.errors import CheckpointError, wrap_errors
from ganaudit.schema.options import GeneratorOptions

# Builds an uninitialised network. It may infer sizes from the state dict, which may be empty.
NetworkBuilder = Callable[[StateDict], nn.Module]

_MEAN_STYLE_LATENT_COUNT = 4096  # as in rosinality's generate.py


@dataclass(frozen=True)
class BuiltinGenerator:
    """An architecture that `--generator NAME` selects.

    Attributes:
        name: The value of `--generator`, in lower case.
        create_builder: Returns the function that builds the network.
        matches_state_dict: Recognises the architecture's tensors when `--generator` is omitted.
        network_class: The network's class, only if it runs none of the user's code. The digests of
            its samples are then cached.
    """

    name: str
    create_builder: Callable[[GeneratorOptions], NetworkBuilder]
    matches_state_dict: Callable[[StateDict], bool] | None = None
    network_class: type[nn.Module] | None = None


# PyTorch's DCGAN example


class DCGAN(nn.Module):
    """The generator of Radford et al. (2016), with the state dict keys of PyTorch's example.

    It maps latents of shape (N, `latent`, 1, 1) to images of shape (N, `channels`, 64, 64) in
    [-1, 1]. `width` is the channel count of the last hidden layer.
    """

    def __init__(self, latent: int = 100, width: int = 64, channels: int = 3) -> None:
        super().__init__()
        self.call_signature = CallSignature(latent_shape=(latent, 1, 1), output_range=(-1, 1))
        self.main = nn.Sequential()
        channel_counts = [latent, 8 * width, 4 * width, 2 * width, width, channels]
        for depth, (in_channels, out_channels) in enumerate(pairwise(channel_counts)):
            stride, padding = (2, 1) if depth else (1, 0)
            self.main.append(
                nn.ConvTranspose2d(in_channels, out_channels, 4, stride, padding, bias=False)
            )
            if depth < 4:
                self.main.extend([nn.BatchNorm2d(out_channels), nn.ReLU()])
        self.main.append(nn.Tanh())

    def forward(self, z: Tensor) -> Tensor:
        images: Tensor = self.main(z)
        return images


def build_dcgan(state_dict: StateDict) -> DCGAN:
    """Return a DCGAN sized by the first and last layers in `state_dict`, or with default sizes."""
    first_weight = state_dict.get("main.0.weight")
    last_weight = state_dict.get("main.12.weight")
    if first_weight is None or last_weight is None or {first_weight.ndim, last_weight.ndim} != {4}:
        return DCGAN()
    return DCGAN(
        latent=first_weight.shape[0], width=last_weight.shape[0], channels=last_weight.shape[1]
    )


DCGAN_GENERATOR = BuiltinGenerator(
    name="dcgan", create_builder=lambda options: build_dcgan, network_class=DCGAN
)


# rosinality's stylegan2-pytorch


def is_rosinality_state_dict(tensors: StateDict) -> bool:
    required_keys = ("style.1.weight", "input.input", "to_rgb1.conv.modulation.weight")
    return all(find_state_dicts(tensors, key) for key in required_keys)


def create_rosinality_builder(options: GeneratorOptions) -> NetworkBuilder:
    """Import `Generator` from `model.py` in `options.code`, and return a function that builds it.

    Raises:
        CheckpointError: `--code` has no `model.py`, or it cannot be imported.
    """
    if options.code is None or not (options.code.expanduser() / "model.py").is_file():
        raise CheckpointError(
            "A checkpoint of rosinality's stylegan2-pytorch requires that repository's model.py, "
            "which was not found. Pass the directory that contains model.py with --code DIR."
        )
    model_file = options.code / "model.py"
    hint = "Check that --code is a copy of rosinality's stylegan2-pytorch."
    with wrap_errors(f"{model_file} cannot be imported", hint, CheckpointError):
        from torch.utils import cpp_extension  # slow to import

        with mock.patch.object(cpp_extension, "load", partial(_LazyExtension, cpp_extension.load)):
            generator_class = import_file(model_file.expanduser()).Generator

    def build_network(state_dict: StateDict) -> nn.Module:
        with wrap_errors(f"The Generator of {model_file} cannot be built", hint, CheckpointError):
            arguments = _infer_rosinality_arguments(state_dict) | options.generator_args
            network: nn.Module = generator_class(**arguments)
        if "noises.noise_0" not in state_dict:  # early checkpoints lack these unused buffers
            network.noises = nn.Module()
        return network

    return build_network


def _infer_rosinality_arguments(state_dict: StateDict) -> dict[str, Any]:
    """Return the constructor arguments of rosinality's `Generator`, inferred from `state_dict`."""

    def count_keys(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, key)) for key in state_dict)

    mapping_weight = state_dict.get("style.1.weight")
    bias_at_64_pixels = state_dict.get("convs.6.activate.bias")
    multiplier = 2 if bias_at_64_pixels is None else max(1, len(bias_at_64_pixels) // 256)
    return {
        "size": 4 * 2 ** count_keys(r"to_rgbs\.\d\.bias"),
        "style_dim": 512 if mapping_weight is None else len(mapping_weight),
        "n_mlp": count_keys(r"style\.\d+\.weight") or 8,
        "channel_multiplier": multiplier,
    }


class _LazyExtension:
    """Defers `cpp_extension.load` until a kernel is used.

    rosinality's code compiles CUDA kernels on import, although it never calls them on a CPU.
    """

    def __init__(self, load_extension: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._load_extension = cache(partial(load_extension, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._load_extension(), name)


ROSINALITY_GENERATOR = BuiltinGenerator(
    name="rosinality",
    create_builder=create_rosinality_builder,
    matches_state_dict=is_rosinality_state_dict,
)


# The registry

BUILTIN_GENERATORS = {
    generator.name: generator
    for generator in (
        DCGAN_GENERATOR,
        ROSINALITY_GENERATOR,
    )
}


def detect_builtin_generator(tensors: StateDict) -> BuiltinGenerator:
    """Return the first built-in generator that matches `tensors`, or else DCGAN."""
    for generator in BUILTIN_GENERATORS.values():
        if generator.matches_state_dict and generator.matches_state_dict(tensors):
            return generator
    return DCGAN_GENERATOR


# Adapters


def wrap_stylegan_interface(network: nn.Module) -> nn.Module:
    """Return `network`, wrapped in an adapter if it has NVlabs' or rosinality's interface."""
    if isinstance(network, torch.jit.ScriptModule):
        return network

    def has_attributes(*names: str) -> bool:
        return all(hasattr(network, name) for name in names)

    parameters = list(inspect.signature(network.forward).parameters)
    is_stylegan_or_r3gan = has_attributes("mapping", "synthesis") or has_attributes("Model")
    if (
        is_stylegan_or_r3gan
        and has_attributes("z_dim", "c_dim", "img_resolution")
        and parameters[1:2] == ["c"]
    ):
        return NVlabsAdapter(network, supports_truncation="truncation_psi" in parameters)
    if has_attributes("style_dim", "size", "get_latent") and parameters[:1] == ["styles"]:
        return RosinalityAdapter(network)
    return network


class NVlabsAdapter(nn.Module):
    """Calls a StyleGAN2-ADA, StyleGAN3 or R3GAN generator as `G(z, c)`, with a one-hot `c`."""

    def __init__(self, network: Any, supports_truncation: bool) -> None:
        super().__init__()
        self.network = network
        self.call_signature = CallSignature(
            latent_shape=(network.z_dim,),
            conditioning="one-hot" if network.c_dim else "none",
            class_count=network.c_dim or None,
            output_range=(-1, 1),
            batch_size=_get_batch_size(network.img_resolution),
            supports_truncation=supports_truncation,
        )

    def forward(self, z: Tensor, labels: Tensor | None = None, truncation: float = 1) -> Any:
        kwargs: dict[str, Any] = {"truncation_psi": truncation} if truncation != 1 else {}
        if hasattr(self.network, "synthesis") and not z.is_cuda:
            kwargs["force_fp32"] = True  # automatic in StyleGAN3, but not in StyleGAN2-ADA
        return self.network(z, z.new_zeros(len(z), 0) if labels is None else labels, **kwargs)


class RosinalityAdapter(nn.Module):
    """Calls a generator of rosinality's stylegan2-pytorch as its `generate.py` does."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.call_signature = CallSignature(
            latent_shape=(network.style_dim,),
            output_range=(-1, 1),
            batch_size=_get_batch_size(network.size),
            supports_truncation=True,
        )

    def forward(self, z: Tensor, truncation: float = 1) -> Any:
        mean_style = self._mean_style if truncation != 1 else None
        return self.network([z], truncation=truncation, truncation_latent=mean_style)[0]

    @cached_property
    def _mean_style(self) -> Any:
        """The mean style vector, towards which truncation interpolates."""
        # The global RNG is not used, or the noise of the first block would not be reproducible.
        rng = torch.Generator()
        z = torch.randn(_MEAN_STYLE_LATENT_COUNT, self.network.style_dim, generator=rng)
        return self.network.get_latent(z.to(next(self.parameters()).device)).mean(0, keepdim=True)


def _get_batch_size(resolution: int) -> int:
    """Return a batch size from 1 to 32 that limits a batch at `resolution` to 2**21 pixels."""
    return max(1, min(32, 2**21 // resolution**2))
