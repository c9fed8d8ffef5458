"""Input preprocessing for evaluators: resizing, greyscale conversion and normalization.

FID is sensitive to the resize filter, so other libraries' filters are reproduced here in torch,
where they run on any device.

Locks store and compare the `description` strings. Rewording one invalidates existing locks.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ganaudit.runtime.arrays import ImageSize
from ganaudit.schema.option_types import InputScale

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow's convert("L")


class PixelNormalization(NamedTuple):
    """Per-channel normalization: `(pixels / 255 - mean) / std`."""

    description: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, pixels: Tensor) -> Tensor:
        mean, std = pixels.new_tensor([self.mean, self.std])[..., None, None]
        return (pixels / 255).sub(mean).div(std)


NORMALIZATIONS: dict[InputScale, PixelNormalization] = {
    "0:1": PixelNormalization("values from 0 to 1", mean=(0,), std=(1,)),
    "-1:1": PixelNormalization("values from -1 to 1", mean=(0.5,), std=(0.5,)),
    "0:255": PixelNormalization("values from 0 to 255", mean=(0,), std=(1 / 255,)),
    "imagenet": PixelNormalization(
        "ImageNet mean and deviation", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
}


class Preprocessor(NamedTuple):
    """Converts (count, 3, height, width) pixels in [0, 255] to a network's input."""

    normalization: PixelNormalization
    size: ImageSize | None = None  # None: do not resize
    grey: bool = False

    def __call__(self, pixels: Tensor) -> Tensor:
        if self.size:
            pixels = resize_pillow_bicubic(pixels, self.size)
        if self.grey:
            pixels = (pixels * pixels.new_tensor(_LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)
        return self.normalization(pixels)

    @property
    def description(self) -> str:
        """The text that is stored as `EvaluatorIdentity.preprocessing`."""
        resize = "not resized"
        if self.size:
            resize = f"Pillow's 8-bit bicubic to {self.size[1]}x{self.size[0]}"
        return f"{resize}; {'grey' if self.grey else 'RGB'}; {self.normalization.description}"


def parse_input_range(preprocessing: str) -> InputScale | None:
    """Return the `--evaluator-input` value in the description `preprocessing`, or None."""
    for input_range, normalization in NORMALIZATIONS.items():
        if preprocessing.endswith(normalization.description):
            return input_range
    return None


def resize_pillow_bicubic(pixels: Tensor, size: ImageSize) -> Tensor:
    """Resize (count, channels, height, width) `pixels` to `size` with Pillow's 8-bit bicubic.

    Pillow resamples horizontally and then vertically, rounding and clipping after each pass.
    """
    for pass_size in ((pixels.shape[2], size[1]), size):
        pixels = interpolate(pixels, pass_size, mode="bicubic", antialias=True)
        pixels = (pixels + 0.5).floor_().clamp_(0, 255)
    return pixels


def resize_tensorflow1_bilinear(pixels: Tensor, side: int) -> Tensor:
    """Resize (count, channels, height, width) `pixels` to `side` x `side` as TensorFlow 1 does.

    The filter is bilinear, with no antialiasing or half-pixel offset: coordinates are corners.
    """
    for axis in (-1, -2):
        length = pixels.shape[axis]
        positions = torch.arange(side, dtype=torch.float32, device=pixels.device) * (length / side)
        lower = positions.long()
        upper = (lower + 1).clamp(max=length - 1)
        weights = positions.frac() if axis == -1 else positions.frac()[:, None]
        pixels = pixels.index_select(axis, lower).lerp(pixels.index_select(axis, upper), weights)
    return pixels
