"""Image transforms that simulate near-copies and generator failures.

A `BatchTransform` maps uint8 images of shape (N, H, W, 3) to new images of the same shape. Its
strength is drawn for each image, uniformly from the documented range. Grayscale stays grayscale.
"""

import io
from collections.abc import Callable

import numpy as np
import scipy
from PIL import Image

from ganaudit.data.dataset import ImageStream
from ganaudit.runtime.arrays import Array, Images, IndexArray
from ganaudit.runtime.cpu import map_items_in_threads

ImageTransform = Callable[[Array, np.random.Generator], Array]
BatchTransform = Callable[[Images, np.random.Generator], Images]


class CorruptedImages(ImageStream):
    """An image stream that applies `transforms[row % len(transforms)]`, seeded by `row`."""

    def __init__(self, source: ImageStream, transforms: tuple[BatchTransform, ...]) -> None:
        self._source = source
        self._transforms = transforms
        self.size = source.size
        self.labels = source.labels

    def __len__(self) -> int:
        return len(self._source)

    def read_images(self, rows: IndexArray) -> Images:
        def transform_image(row_and_image: tuple[int, Array]) -> Images:
            row, image = row_and_image
            transform = self._transforms[row % len(self._transforms)]
            return transform(image[None], np.random.default_rng(row))

        pairs = list(zip(rows.tolist(), self._source.read_images(rows), strict=True))
        return np.concatenate(map_items_in_threads(transform_image, pairs))

    def get_image_name(self, row: int) -> str:
        return self._source.get_image_name(row)


def make_batch_transform(transform: ImageTransform) -> BatchTransform:
    """Return a function that applies `transform` to each image and rounds the result to uint8."""

    def transform_batch(images: Images, rng: np.random.Generator) -> Images:
        output = np.empty_like(images)
        for index, image in enumerate(images):
            output[index] = np.rint(transform(image, rng)).clip(0, 255)
        return output

    return transform_batch


def apply_identity_transform(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` unchanged."""
    return image


def apply_horizontal_flip(image: Array, rng: np.random.Generator) -> Array:
    return image[:, ::-1]


def shift_image(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` translated by 1 pixel to 7% of each side, with zero padding."""
    height, width = image.shape[:2]
    max_shift = np.maximum(1, np.rint([0.07 * height, 0.07 * width])).astype(int)
    shift = np.zeros(2, int)
    while not shift.any():
        shift = rng.integers(-max_shift, max_shift + 1)
    top, left = max_shift + shift
    padded = np.pad(image, [(max_shift[0], max_shift[0]), (max_shift[1], max_shift[1]), (0, 0)])
    return padded[top : top + height, left : left + width]


def apply_random_resized_crop(image: Array, rng: np.random.Generator) -> Array:
    """Return a random crop of 85 to 95% of each side of `image`, resized to the input size."""
    height, width = image.shape[:2]
    scale = rng.uniform(0.85, 0.95)
    left, top = rng.uniform(0, 1 - scale, 2)
    box = (left * width, top * height, (left + scale) * width, (top + scale) * height)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC, box))


def halve_resolution(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` downsampled by a factor of 2 and upsampled to the input size (bilinear)."""
    height, width = image.shape[:2]
    half_size = (max(1, width // 2), max(1, height // 2))
    downsampled = Image.fromarray(image).resize(half_size, Image.Resampling.BILINEAR)
    return np.asarray(downsampled.resize((width, height), Image.Resampling.BILINEAR))


def compress_jpeg(image: Array, rng: np.random.Generator, quality: int = 60) -> Array:
    """Return `image` after a JPEG round trip at `quality`."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def add_noise(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` plus per-channel Gaussian noise with a sigma of 8 to 10 intensity levels."""
    return image + rng.normal(0, rng.uniform(8, 10), _get_noise_shape(image))


def apply_blur(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` Gaussian-blurred, with sigma 2 to 3% of its shorter side (at least 1)."""
    sigma = max(1.0, rng.uniform(0.02, 0.03) * min(image.shape[:2]))
    return _apply_gaussian_filter(image, sigma)


def adjust_brightness(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` with a gain of 0.8 to 1.2 and an offset of -20 to 20 intensity levels."""
    return np.asarray(image * rng.uniform(0.8, 1.2) + rng.uniform(-20, 20))


# The ways in which a copy may differ from its original and still be detected.
COPY_TRANSFORMS: dict[str, BatchTransform] = {
    "exact": make_batch_transform(apply_identity_transform),
    "flipped": make_batch_transform(apply_horizontal_flip),
    "shifted": make_batch_transform(shift_image),
    "cropped": make_batch_transform(apply_random_resized_crop),
    "rescaled": make_batch_transform(halve_resolution),
    "jpeg": make_batch_transform(compress_jpeg),
    "noised": make_batch_transform(add_noise),
    "blurred": make_batch_transform(apply_blur),
    "brightened": make_batch_transform(adjust_brightness),
}


@make_batch_transform
def apply_heavy_blur(image: Array, rng: np.random.Generator) -> Array:
    """Return `image` Gaussian-blurred with sigma 5% of its shorter side, to simulate a failure."""
    return _apply_gaussian_filter(image, 0.05 * min(image.shape[:2]))


@make_batch_transform
def generate_uniform_noise(image: Array, rng: np.random.Generator) -> Array:
    """Return uniform noise with the shape of `image`, to simulate a generator failure."""
    return np.broadcast_to(rng.uniform(0, 255, _get_noise_shape(image)), image.shape)


def _apply_gaussian_filter(image: Array, sigma: float) -> Array:
    pixels = image.astype(np.float32)
    if sigma < 4:
        return np.asarray(scipy.ndimage.gaussian_filter(pixels, (sigma, sigma, 0)))
    # The same filter in the DCT domain, where its cost does not grow with sigma.
    vertical_response, horizontal_response = (
        np.exp(-((np.pi * sigma * np.arange(length) / length) ** 2) / 2)
        for length in image.shape[:2]
    )
    spectrum = scipy.fft.dctn(pixels, axes=(0, 1))
    spectrum *= np.outer(vertical_response, horizontal_response)[..., None]
    return np.asarray(scipy.fft.idctn(spectrum, axes=(0, 1)))


def _get_noise_shape(image: Array) -> tuple[int, ...]:
    """Return the noise shape for `image`: (H, W, 1) if it is grayscale, otherwise (H, W, 3)."""
    is_grayscale = (image == image[..., :1]).all()
    return (*image.shape[:2], 1 if is_grayscale else 3)
