"""Image preprocessing: from an encoded file or a raw array to 8-bit RGB of a given size.

In order: `decode_image`, `apply_decoding_flags`, `CenterCrop`, `to_rgb` and `resize_image`.
"""

import io
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntFlag
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from ganaudit.data.source import MAX_IMAGE_PIXELS, UPRIGHT, ValueRange, make_pixel_limit_error
from ganaudit.runtime.arrays import Array, Images, ImageSize
from ganaudit.runtime.cpu import map_items_in_threads
from ganaudit.runtime.errors import DataError, wrap_errors

# Stored in cards and compared between them: rewording it makes existing cards incomparable.
RESIZE_DESCRIPTION = "Pillow bicubic with antialiasing, squashed to the size, in 8 bits"
CHANNEL_COUNTS = (1, 3, 4)
IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
    ".jfif",
)

# The allowlist stops Pillow from passing a renamed PostScript file to Ghostscript.
_PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_16_BIT_RAW_MODE = re.compile(r"(RGB[AX]?|[RGBA]);16([BLN])")  # Pillow's channels and byte order
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_RESIZE_BATCH_PIXELS = 2**15
_UNDECODABLE_HINT = "Replace or remove the file."

# By EXIF orientation: the transform from the upright image back to the stored one.
_INVERSE_TRANSFORMS: dict[int, Callable[[Array], Array]] = {
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}

# Any image that triggers this warning exceeds MAX_IMAGE_PIXELS and is rejected. The filter is
# global because images are decoded in threads, where `warnings.catch_warnings` is not safe.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def decode_image(
    content: bytes, location: str, read_16_bit_color: bool = False
) -> tuple[Array, int]:
    """Decode the image file `content` into a pixel array.

    Args:
        content: The encoded file.
        location: The image's name, for error messages.
        read_16_bit_color: Whether to keep all 16 bits of a color image, instead of the top 8.

    Returns:
        The upright pixels, of shape (height, width, channels), and the stored EXIF orientation.
        Images wider than 8 bits keep their dtype, because their scaling depends on the data set.

    Raises:
        DataError: If the file is corrupt, too large, multi-page, or blank in its top 8 bits.
    """
    with (
        wrap_errors(f"{location} cannot be decoded", _UNDECODABLE_HINT, DataError),
        _open_image(content, location) as image,
    ):
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise DataError(f"{location} is a multi-page TIFF. Save each page as a separate file.")
        is_16_bit_color = any(_16_BIT_RAW_MODE.search(str(tile.args)) for tile in image.tile)
        orientation = get_orientation(image)
        if is_16_bit_color and read_16_bit_color:
            return _decode_16_bit_color(image, _open_image(content, location)), orientation
        pixels = convert_to_upright_array(image)
        if is_16_bit_color and 0 < pixels[..., :3].max() < 16:
            raise DataError(
                f"{location} is 16-bit color that uses 12 bits at most, so its top 8 bits are "
                "almost black. Set the value range with --window=LOW:HIGH, such as "
                "--window=0:4095."
            )
        return pixels, orientation


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, a tag that `convert_to_upright_array` removes."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    return int(orientation) if orientation in range(1, 9) else UPRIGHT


def convert_to_upright_array(image: Image.Image) -> Array:
    """Apply the EXIF orientation to `image` in place, and return its (H, W, C) pixels."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # convert("RGB") would clip these to white
        return np.asarray(image)[..., None]
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def detect_image_suffix(content: bytes, location: str) -> str:
    """Return the file suffix, including the dot, for the format of the encoded image `content`."""
    with (
        wrap_errors(f"{location} cannot be decoded", "Replace the file.", DataError),
        _open_image(content, location) as image,
    ):
        return ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()


class DecodingFlags(IntFlag):
    """Flags for the ways in which a data loader's decoding differs from an image viewer's.

    torchvision's loader ignores the EXIF orientation and drops the alpha channel, which exposes
    the colors under it. OpenCV drops the alpha channel but applies the orientation. A generator
    memorizes what its loader returned, so the copy search covers each combination.
    """

    DISPLAYED = 0
    IGNORE_ORIENTATION = 1
    IGNORE_ALPHA = 2


def list_decoding_flags(image: Array, orientation: int) -> list[DecodingFlags]:
    """Return the flag combinations that may alter the (H, W, C) `image`, given `orientation`."""
    flag_values = [DecodingFlags.IGNORE_ORIENTATION] if orientation in _INVERSE_TRANSFORMS else []
    if image.shape[-1] == 4:
        flag_values += [
            flags | DecodingFlags.IGNORE_ALPHA for flags in (DecodingFlags.DISPLAYED, *flag_values)
        ]
    return flag_values


def apply_decoding_flags(image: Array, orientation: int, flags: DecodingFlags) -> Array:
    """Return the upright `image`, stored with EXIF `orientation`, as decoded with `flags`."""
    if flags & DecodingFlags.IGNORE_ORIENTATION and orientation in _INVERSE_TRANSFORMS:
        image = _INVERSE_TRANSFORMS[orientation](image)
    return image[..., :3] if flags & DecodingFlags.IGNORE_ALPHA else image


@dataclass(frozen=True)
class CenterCrop:
    """A center crop with the same offsets as torchvision's `CenterCrop`."""

    width: int
    height: int
    in_pixels: bool  # if False, the crop is the largest region with this aspect ratio

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse `text` as an aspect ratio such as `4:3`, or a size in pixels such as `160x120`."""
        width, height = text.replace("x", ":").split(":")
        return cls(width=int(width), height=int(height), in_pixels="x" in text)

    def __str__(self) -> str:
        # Stored in cards and hashed into digests: do not reword it.
        if self.in_pixels:
            return f"{self.width} x {self.height} pixels"
        return "a square" if self.width == self.height else f"{self.width}:{self.height}"

    def get_output_size(self, size: ImageSize) -> ImageSize:
        scale = 1 if self.in_pixels else min(size[0] / self.height, size[1] / self.width)
        return max(1, round(scale * self.height)), max(1, round(scale * self.width))

    def crop_image(self, image: Array) -> Array:
        height, width = self.get_output_size(image.shape[:2])
        top = round((image.shape[0] - height) / 2)
        left = round((image.shape[1] - width) / 2)
        return image[max(top, 0) : top + height, max(left, 0) : left + width]


def to_channels_last(batch: Array, description: object) -> Array:
    """Return a view of `batch` with shape (N, H, W, C).

    Args:
        batch: Of shape (N, H, W), (N, H, W, C) or (N, C, H, W), or flattened grayscale squares.
        description: The name of `batch`, for the error message.

    Raises:
        DataError: If the shape is none of these, or is ambiguous.
    """
    if batch.ndim == 2:
        side = round(batch.shape[1] ** 0.5)
        if side**2 == batch.shape[1] > 16:
            return batch.reshape(len(batch), side, side, 1)
    if batch.ndim == 3 and batch.shape[-1] not in CHANNEL_COUNTS:
        return batch[..., None]
    if batch.ndim == 4 and (batch.shape[1] in CHANNEL_COUNTS) != (batch.shape[3] in CHANNEL_COUNTS):
        return batch if batch.shape[3] in CHANNEL_COUNTS else batch.transpose(0, 2, 3, 1)
    raise DataError(
        f"{description} has shape {batch.shape}, which is not a batch of images. Use (N, H, W), "
        "(N, H, W, C) or (N, C, H, W), with 1, 3 or 4 channels and H and W greater than 4."
    )


def detect_float_range(values: Array, description: object, flag: str) -> ValueRange:
    """Return the range of `values`: [-1, 1], [0, 1] or [0, 255], with a tolerance for outliers.

    Args:
        values: Floating-point pixel values, of any shape.
        description: The name of `values`, for the error message.
        flag: The option that sets the range explicitly, for the error message.

    Raises:
        DataError: If the values match none of these ranges.
    """
    low, high = np.quantile(values, [0.001, 0.999])
    maximum = values.max()
    if -1.4 <= low <= -0.3 and high <= 1.4:
        return -1, 1
    if low >= -0.15 and high <= 1.15 and maximum >= 0.4:
        # Bright 8-bit images scaled to [-1, 1] also match, but are all odd multiples of 1/255.
        return (-1, 1) if np.allclose(values * 255 % 2, 1, atol=0.01) else (0, 1)
    if low >= -30 and high <= 290 and maximum >= 16:
        return 0, 255
    raise DataError(
        f"{description} has values from {values.min():.3g} to {maximum:.3g}, which matches none of "
        f"the ranges [-1, 1], [0, 1] and [0, 255]. Set the value range with {flag}=LOW:HIGH."
    )


def to_rgb(values: Array, value_range: ValueRange) -> Array:
    """Return `values` as 8-bit RGB, with any alpha channel composited over white.

    Args:
        values: Of shape (..., channels), with 1, 3 or 4 channels.
        value_range: The values that map to 0 and 255. It is ignored for uint8 input.

    Returns:
        A contiguous uint8 array of shape (..., 3).
    """
    if values.dtype != np.uint8:
        black, white = value_range
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
        values = scaled.round().clip(0, 255).astype(np.uint8)
    if values.shape[-1] == 4:
        color = values[..., :3]
        alpha = values[..., 3:] / np.float32(255)
        values = (color * alpha + 255 * (1 - alpha)).round().astype(np.uint8)
    return values.repeat(3, axis=-1) if values.shape[-1] == 1 else np.ascontiguousarray(values)


def resize_image(image: Array, size: ImageSize) -> Array:
    """Return the uint8 `image` resized to `size` (height, width), bicubic with antialiasing."""
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))


def resize_images(images: Images, size: ImageSize) -> Images:
    """Return `images` (N, H, W, ...) resized to `size`, equal to `resize_image` on each."""
    image_count, height, width = images.shape[:3]
    if (height, width) == size:
        return images
    batch_size = _RESIZE_BATCH_PIXELS // height**2 if height == width else 0
    if batch_size < 2:
        return np.stack(map_items_in_threads(lambda image: resize_image(image, size), list(images)))
    batches = np.split(images, range(batch_size, image_count, batch_size))
    return np.concatenate([_resize_square_batch(batch, size) for batch in batches])


def _resize_square_batch(images: Images, size: ImageSize) -> Images:
    """Return the square `images` resized to `size` in two Pillow calls, to amortize overhead.

    Pillow resizes a square horizontally and then vertically, one line at a time. So the images
    can be stacked vertically for the first pass, and horizontally for the second.
    """
    image_count, side, _, *channels = images.shape
    height, width = size
    column = resize_image(images.reshape(-1, side, *channels), (image_count * side, width))
    row = column.reshape(image_count, side, -1).swapaxes(0, 1).reshape(side, -1, *channels)
    resized = resize_image(row, (height, image_count * width))
    resized = resized.reshape(height, image_count, width, *channels)
    return np.ascontiguousarray(resized.swapaxes(0, 1))


def _open_image(content: bytes, location: str) -> ImageFile.ImageFile:
    """Return a lazy Pillow image for `content`, after checking its format and pixel count."""
    try:
        image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError:
        raise make_pixel_limit_error(location) from None
    except UnidentifiedImageError:
        fix = _UNDECODABLE_HINT
        if content.startswith((b"II*", b"MM\0")):  # a TIFF with a layout that Pillow lacks
            fix = "Save it with 1, 3 or 4 channels, of integers or 32-bit floats."
        raise DataError(
            f"{location} cannot be decoded: its image format is not supported. {fix}"
        ) from None
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise make_pixel_limit_error(location)
    return image


def _decode_16_bit_color(image: Image.Image, second_copy: ImageFile.ImageFile) -> Array:
    """Return the uint16 pixels of `image`. `second_copy` is the same file, not yet decoded.

    Pillow keeps only the high byte of each color value. Decoding `second_copy` with the opposite
    byte order yields the low byte.
    """

    def swap_byte_order(raw_mode: str) -> str:
        return _16_BIT_RAW_MODE.sub(
            lambda match: f"{match[1]};16{_OPPOSITE_BYTE_ORDER[match[2]]}", raw_mode
        )

    second_copy.tile = [
        tile._replace(args=swap_byte_order(tile.args))
        if isinstance(tile.args, str)
        else tile._replace(args=(swap_byte_order(tile.args[0]), *tile.args[1:]))  # type: ignore[index]
        for tile in second_copy.tile
    ]
    high_bytes = convert_to_upright_array(image)
    low_bytes = convert_to_upright_array(second_copy)
    return np.add(high_bytes * np.uint16(256), low_bytes, dtype=np.uint16)
