"""Comparing thumbnails: retrieval descriptors, pixel tolerances and duplicates within one set.

Thumbnails are uint8 RGB arrays of shape (count, 28, 28, 3). Gray images are float32 tensors of
shape (count, 28, 28), with pixel levels from 0 to 255.
"""

from hashlib import sha256
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ganaudit.metrics.distances import find_smallest_values
from ganaudit.runtime.arrays import THUMBNAIL_SIZE, Array, IndexArray
from ganaudit.runtime.devices import handle_out_of_memory, use_full_float32
from ganaudit.runtime.progress import ProgressCallback

_SIDE = THUMBNAIL_SIZE[0]
THUMBNAIL_FORMAT = f"rgb-{_SIDE}x{_SIDE}-pillow-bicubic"
PIXEL_COORDINATES = torch.arange(_SIDE) - (_SIDE - 1) / 2  # relative to the image center
_MIRROR_INDICES = np.arange(_SIDE * _SIDE * 3).reshape(_SIDE, _SIDE, 3)[:, ::-1].ravel()

# In the pose (x, y, zoom), a query's pixel p shows the original's point zoom * p + (x, y).
POSES = torch.tensor(
    [(x, y, 1.0) for x, y in product((0, -1.6, 1.6), repeat=2)]
    + [(x, y, 0.89) for x, y in [(0, 0), *product((-1, 1), repeat=2)]]
)
_IDENTITY_POSE = POSES[:1]
_MISALIGNED_POSES = torch.tensor([(0.6, 0, 1), (0, 0.6, 1), (0, 0, 0.96)])
_FREQUENCY_COUNT = 7  # per axis
_WINDOW_RADIUS = 13  # pixels
_WHITENING_SAMPLE_SIZE = 4096
_WHITENING_RIDGE = 0.03  # bounds the weight of any direction when the training set is small

INDEXING_BATCH_SIZE = 256
# The number of preceding images, in order of brightness, that are searched for a duplicate. The
# limit keeps the cost linear in the size of the set.
_DUPLICATE_SEARCH_WINDOW = 4096
_CPU_QUERY_BATCH_SIZE = 32  # keeps one matrix product in the CPU cache


class PixelTolerance(NamedTuple):
    """Two limits on the root-mean-square difference between thumbnails. Both must hold.

    Attributes:
        absolute: In pixel levels.
        relative: As a fraction of the original's contrast. Without it, any two nearly blank images
            would match.
    """

    absolute: float
    relative: float


# Truncating pixel values instead of rounding them causes a difference of 0.71 levels.
NEAR_EXACT_TOLERANCE = PixelTolerance(absolute=0.75, relative=0.05)
_DUPLICATE_TOLERANCE = PixelTolerance(absolute=5.0, relative=0.1)


class DescriptorExtractor:
    """Computes a 40-dimensional descriptor of a gray image, for nearest-neighbor retrieval.

    The descriptor is the lowest cosine frequencies of the windowed image, without its mean, scaled
    to unit length. It is insensitive to blur, noise, JPEG compression and brightness, but not to
    shifts and crops, so a query has one descriptor for each of `POSES`. Whitening handles the
    misalignment that remains between those poses: it reduces the weight of the directions in which
    a small misalignment moves the descriptors of training images.

    Args:
        sample: The gray training images to which the whitening is fitted.
    """

    def __init__(self, sample: Tensor) -> None:
        identity_filters = _build_cosine_filters(_IDENTITY_POSE).to(sample)
        misaligned_filters = _build_cosine_filters(_MISALIGNED_POSES).to(sample)
        pose_filters = _build_cosine_filters(POSES).to(sample)
        misaligned = _apply_filters(sample, misaligned_filters)
        errors = (misaligned - _apply_filters(sample, identity_filters)).flatten(0, 1).cpu()
        variances, axes = torch.linalg.eigh((errors.T @ errors).double())
        # ZCA whitening is independent of the eigenvectors' signs, so cached descriptors stay valid.
        scales = (1 + variances / (_WHITENING_RIDGE * variances.mean() + 1e-9)).sqrt()
        whitening = (axes / scales @ axes.T).to(sample)
        self._filters = torch.einsum("de,pdyx->peyx", whitening, pose_filters).contiguous()

    @classmethod
    @use_full_float32()
    @handle_out_of_memory("build the copy index")
    def from_thumbnails(cls, thumbnails: Array, device: torch.device) -> Self:
        """Return an extractor on `device`, fitted to an evenly spaced sample of `thumbnails`."""
        stride = 1 + len(thumbnails) // _WHITENING_SAMPLE_SIZE
        return cls(convert_to_gray(thumbnails[::stride], device))

    def compute_original_descriptors(self, images: Tensor) -> Tensor:
        """Return the descriptors of gray `images` in the identity pose, shape (count, 40)."""
        return _apply_filters(images, self._filters[:1])[:, 0]

    def compute_query_descriptors(self, images: Tensor, pose_count: int = len(POSES)) -> Tensor:
        """Return descriptors of gray `images` and their mirror images in `POSES[:pose_count]`.

        The shape is (image_count, 2, pose_count, 40).
        """
        with_mirrored = stack_mirrored_images(images).flatten(0, 1)
        descriptors = _apply_filters(with_mirrored, self._filters[:pose_count])
        return descriptors.view(len(images), 2, pose_count, -1)


def _build_cosine_filters(poses: Tensor) -> Tensor:
    """Return zero-sum windowed cosine filters for `poses`, shape (pose_count, 40, 28, 28)."""
    coordinates = (
        poses[:, 2, None, None] * PIXEL_COORDINATES + poses[:, :2, None]
    ) / _WINDOW_RADIUS
    angles = coordinates.clamp(-1, 1)[:, :, None] * torch.pi / 2
    frequencies = torch.arange(_FREQUENCY_COUNT).float()
    cosines = angles.cos() * (frequencies[:, None] * (angles + torch.pi / 2)).cos()
    x_cosines, y_cosines = cosines.unbind(1)
    is_low_frequency = torch.hypot(frequencies, frequencies[:, None]) < _FREQUENCY_COUNT - 0.5
    basis = torch.einsum("piy,pjx->pijyx", y_cosines, x_cosines)[:, is_low_frequency]
    window = basis[:, :1]
    filters = basis[:, 1:]
    return filters - window * filters.sum((2, 3), keepdim=True) / window.sum((2, 3), keepdim=True)


def _apply_filters(images: Tensor, filters: Tensor) -> Tensor:
    """Return normalized responses of `images` to `filters`, shape (image_count, pose_count, 40)."""
    responses = images.flatten(1) @ filters.flatten(2).flatten(0, 1).T
    # `eps` keeps a blank image near zero instead of scaling its rounding errors to unit length.
    return normalize(responses.view(len(images), len(filters), -1), dim=2, eps=1.0)


def convert_to_gray(thumbnails: Array, device: torch.device) -> Tensor:
    """Return the BT.601 luma of `thumbnails` as gray images on `device`."""
    red, green, blue = torch.tensor(np.ascontiguousarray(thumbnails), device=device).unbind(-1)
    return red.float().mul_(0.299).add_(green.float().mul_(0.587)).add_(blue.float().mul_(0.114))


def stack_mirrored_images(images: Tensor) -> Tensor:
    """Return gray `images` stacked with their horizontal flips, shape (image_count, 2, 28, 28)."""
    return torch.stack([images, images.flip(2)], 1)


def compute_thumbnail_digests(thumbnails: Array) -> Array:
    """Return a 16-byte digest of each of `thumbnails`, invariant to horizontal flips."""
    digests = []
    for pixels, mirrored in zip(*_flatten_both_orientations(thumbnails), strict=True):
        digests.append(sha256(min(pixels.tobytes(), mirrored.tobytes())).digest())
    return np.array(digests, "S16")


def is_within_tolerance(thumbnails: Array, originals: Array, tolerance: PixelTolerance) -> Array:
    """Return a mask of the `thumbnails` within `tolerance` of `originals`, mirrored or not.

    The two arrays are compared row by row.
    """
    original_pixels = originals.reshape(-1, len(_MIRROR_INDICES))
    squared_errors = []
    for pixels in _flatten_both_orientations(thumbnails):
        differences = np.subtract(pixels, original_pixels, dtype=np.float32)
        squared_errors.append(np.vecdot(differences, differences))
    rms_errors = np.sqrt(np.minimum(*squared_errors) / len(_MIRROR_INDICES))
    mask: Array = rms_errors < tolerance.absolute
    mask[mask] = rms_errors[mask] < tolerance.relative * compute_contrast(originals[mask])
    return mask


def _flatten_both_orientations(thumbnails: Array) -> tuple[Array, Array]:
    """Return `thumbnails` and their mirror images, each flattened to one row per thumbnail."""
    pixels = thumbnails.reshape(-1, len(_MIRROR_INDICES))
    # `take` is several times faster than copying a view with a negative stride.
    return pixels, pixels.take(_MIRROR_INDICES, 1)


def compute_contrast(thumbnails: Array) -> Array:
    """Return the within-channel standard deviation of each of `thumbnails`; 0 if uniform."""
    channels = np.ascontiguousarray(thumbnails.transpose(0, 3, 1, 2), np.float32)
    return np.asarray(np.sqrt(channels.var((2, 3)).mean(1)))


@use_full_float32()
@handle_out_of_memory("find duplicates")
def find_duplicate_representatives(
    thumbnails: Array,
    indices: IndexArray,
    extractor: DescriptorExtractor,
    device: torch.device,
    advance: ProgressCallback = lambda _: None,
) -> IndexArray:
    """Group the thumbnails that differ only by re-encoding, and return each one's representative.

    Duplicates have nearly equal brightness, so images are visited in order of brightness. Each is
    compared with its nearest preceding image, and then with that image's representative. The second
    comparison prevents the frames of a slowly changing video from being chained into one group.

    Args:
        thumbnails: The whole set.
        indices: The thumbnails to group.
        extractor: Computes the descriptors for the nearest-neighbor search.
        device: The device on which to search.
        advance: Receives `len(indices)` steps in total.

    Returns:
        For each of `indices`, its representative's index in `thumbnails`, which may be its own.
    """
    brightness = thumbnails.sum((1, 2, 3), dtype=np.uint32)
    order = indices[np.argsort(brightness[indices], kind="stable")]
    representatives = np.arange(len(thumbnails))
    window: Tensor = torch.empty(0, device=device)
    for start in range(0, len(order), INDEXING_BATCH_SIZE):
        batch = order[start : start + INDEXING_BATCH_SIZE]
        images = convert_to_gray(thumbnails[batch], device)
        descriptors = extractor.compute_query_descriptors(images, pose_count=1)[:, :, 0]
        window = torch.cat([window[-_DUPLICATE_SEARCH_WINDOW:], descriptors[:, 0]])
        window_start = start + len(batch) - len(window)
        neighbors = order[window_start + _find_nearest_preceding_indices(descriptors, window)]
        is_duplicate = is_within_tolerance(
            thumbnails[batch], thumbnails[neighbors], _DUPLICATE_TOLERANCE
        )
        is_duplicate &= batch != order[0]  # the first image has no preceding one
        for index, neighbor in zip(batch[is_duplicate], neighbors[is_duplicate], strict=True):
            representative = representatives[neighbor]
            if representative == neighbor or is_within_tolerance(
                thumbnails[[index]], thumbnails[[representative]], _DUPLICATE_TOLERANCE
            ):
                representatives[index] = representative
        advance(len(batch))
    return representatives[indices]


def _find_nearest_preceding_indices(queries: Tensor, window: Tensor) -> IndexArray:
    """Return the index in `window` of the nearest descriptor that precedes each query.

    Args:
        queries: The descriptors of the last images in `window` and of their mirror images, shape
            (query_count, 2, 40).
        window: Shape (window_size, 40).
    """
    count = len(queries)
    causal_mask = queries.new_full((count, count), torch.inf).triu()[:, None]
    batch_size = count if queries.is_cuda else _CPU_QUERY_BATCH_SIZE
    nearest_indices = []
    for batch, mask in zip(queries.split(batch_size), causal_mask.split(batch_size), strict=True):
        distances = -batch @ window.T
        distances[..., -count:] += mask
        _, columns = find_smallest_values(distances.flatten(1), 1)
        nearest_indices.append(columns[:, 0] % len(window))
    return torch.cat(nearest_indices).cpu().numpy()
