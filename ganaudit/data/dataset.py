"""Image streams: the interface through which real and generated images are measured.

An `ImageStream` yields 8-bit RGB images of one size, in shards. `Dataset` is the stream of stored
images, and `ganaudit.data.indexing` builds one from an `ImageSource`.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np

from ganaudit.data.pixels import (
    CenterCrop,
    DecodingFlags,
    apply_decoding_flags,
    resize_image,
    resize_images,
    to_rgb,
)
from ganaudit.data.source import ImageSource, ValueRange
from ganaudit.runtime.arrays import Array, Images, ImageSize, IndexArray
from ganaudit.runtime.errors import DataError
from ganaudit.runtime.files import compute_digest

SAMPLE_BLOCK_SIZE = 32  # images that a generator samples at once; a shard is made of whole blocks
READ_BATCH_SIZE = 64
DIGEST_DTYPE = "S64"  # a SHA-256 digest in hexadecimal

_MAX_SHARD_PIXELS = 2**24  # unless one block is larger
_MAX_SHARD_BLOCKS = 4
_MAX_THUMBNAIL_BYTES = 2**28  # for each thumbnail size
_ASPECT_RATIO_TOLERANCE = 0.02


class NonFiniteError(DataError):
    """An image contains NaN or infinity, so it cannot be converted to 8 bits."""


class ImageStream(ABC):
    """A sequence of 8-bit RGB images of one size."""

    size: ImageSize
    labels: Array | None  # class names; for samples, the class that each was conditioned on

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_images(self, rows: IndexArray) -> Images:
        """Return the images at `rows`, with shape (len(rows), height, width, 3)."""

    @abstractmethod
    def get_image_name(self, row: int) -> str:
        """Return the file name or array index that identifies the image at `row` in messages."""

    @property
    def supports_prefetch(self) -> bool:
        """Whether images may be read in a background thread.

        False for a generator, which shares torch's random state and precision with evaluators.
        """
        return False

    def get_pixel_digests(self, rows: IndexArray, load: Callable[[], Images]) -> list[str]:
        """Return the pixel digest of each image at `rows`. `load` loads those images, if needed."""
        return [compute_pixel_digest(image) for image in load()]

    def read_resized_images(
        self, rows: IndexArray, size: ImageSize, load: Callable[[], Images]
    ) -> Images:
        """Return the images at `rows`, resized to `size`. `load` loads them at full size."""
        return resize_images(load(), size)

    def iter_shards(self, count: int | None = None) -> Iterator[Shard]:
        """Yield the first `count` images (all if None), in shards of bounded image count."""
        rows = np.arange(len(self))[:count]
        block_count = _MAX_SHARD_PIXELS // (self.size[0] * self.size[1]) // SAMPLE_BLOCK_SIZE
        shard_size = SAMPLE_BLOCK_SIZE * int(np.clip(block_count, 1, _MAX_SHARD_BLOCKS))
        for start in range(0, len(rows), shard_size):
            yield self.get_shard(rows[start : start + shard_size])

    def get_shard(self, rows: IndexArray) -> Shard:
        """Return the `Shard` for `rows`, which loads its images lazily, once for each size."""
        load_full_size = cache(lambda: self.read_images(rows))

        @cache
        def load_images(size: ImageSize | None) -> Images:
            return (
                self.read_resized_images(rows, size, load_full_size) if size else load_full_size()
            )

        return Shard(
            size=self.size,
            digests=self.get_pixel_digests(rows, load_full_size),
            load_images=load_images,
            supports_prefetch=self.supports_prefetch,
        )


@dataclass(frozen=True)
class Shard:
    """A batch of images that is identified by their digests, and loaded on demand."""

    size: ImageSize
    digests: list[str]  # one for each image
    load_images: Callable[[ImageSize | None], Images]  # resized, or at full size for None
    supports_prefetch: bool  # whether `load_images` may run in a background thread

    def __len__(self) -> int:
        return len(self.digests)

    @cached_property
    def key(self) -> str:
        """The cache key for values that are computed from these images."""
        return compute_digest(str(self.size), *self.digests)

    def select_images(self, indices: list[int]) -> Self:
        return replace(
            self,
            digests=[self.digests[index] for index in indices],
            load_images=lambda size: self.load_images(size)[indices],
        )


@dataclass(frozen=True)
class Dataset(ImageStream):
    """A subset of a source's images, in a pseudorandom order determined by their pixels.

    File names and containers therefore change no result, and any prefix is a random subset.
    """

    source: ImageSource
    rows: IndexArray  # each image's row in `source`
    pixel_digests: Array
    labels: Array | None
    groups: Array | None
    value_range: ValueRange  # for images that are not 8-bit
    size: ImageSize  # of the returned images; initially the most common stored size
    crop: CenterCrop | None = None  # applied first, so digests and sizes are of cropped images
    original_size: ImageSize | None = None  # `size` before the first `resize_dataset`
    uniform_size: ImageSize | None = None  # the stored size, if all images have the same
    thumbnails: ThumbnailStore | None = None
    decoding_variants: DecodingVariants | None = None
    flags: DecodingFlags = DecodingFlags.DISPLAYED

    def __len__(self) -> int:
        return len(self.rows)

    def read_images(self, rows: IndexArray) -> Images:
        def preprocess_image(image: Array, orientation: int) -> Array:
            image = apply_decoding_flags(image, orientation, self.flags)
            return resize_image(
                crop_and_convert_image(image, self.value_range, self.crop), self.size
            )

        thumbnails = self._get_thumbnails(rows, self.size)
        if thumbnails is not None:
            return thumbnails
        images = []
        for batch_rows in split_rows(self.rows[rows]):
            images += self.source.map_oriented_images(batch_rows, preprocess_image)
        return np.stack(images)

    def read_resized_images(
        self, rows: IndexArray, size: ImageSize, load: Callable[[], Images]
    ) -> Images:
        # Thumbnails are resized from the stored size, which differs from resizing twice.
        thumbnails = None if self.is_resized else self._get_thumbnails(rows, size)
        return super().read_resized_images(rows, size, load) if thumbnails is None else thumbnails

    def get_image_name(self, row: int) -> str:
        return self.source.get_image_name(self.rows[row])

    def get_pixel_digests(self, rows: IndexArray, load: Callable[[], Images]) -> list[str]:
        return [digest.decode() for digest in self.pixel_digests[rows].tolist()]

    @property
    def supports_prefetch(self) -> bool:
        return self.source.requires_decoding

    @property
    def is_resized(self) -> bool:
        """Whether any image may be returned at a size other than its stored one."""
        return self.size != self.uniform_size

    @cached_property
    def digest(self) -> str:
        """A digest of the pixels, independent of order, labels and file names."""
        return compute_digest(np.sort(self.pixel_digests).tobytes())

    @cached_property
    def labels_digest(self) -> str | None:
        """A digest of the (image, label) pairs, or None if there are no labels."""
        if self.labels is None:
            return None
        pairs = zip(self.pixel_digests.tolist(), self.labels.tolist(), strict=True)
        return compute_digest(ascii(sorted((digest, label.casefold()) for digest, label in pairs)))

    def compute_canonical_order(self) -> IndexArray:
        """Return the permutation that sorts the images into `index_dataset`'s canonical order."""
        tie_breakers = [column for column in (self.groups, self.labels) if column is not None]
        sorted_indices = np.lexsort([*tie_breakers, self.pixel_digests])
        # Sorting leaves duplicates adjacent, so shuffle. RandomState's stream is frozen, which a
        # lock relies on: it must select the same real reference under any later numpy.
        return sorted_indices[np.random.RandomState(0).permutation(len(self))]

    def select_images(self, rows: Array | slice) -> Self:
        """Return the subset at `rows`: indices, a boolean mask or a slice."""
        return replace(
            self,
            rows=self.rows[rows],
            pixel_digests=self.pixel_digests[rows],
            labels=None if self.labels is None else self.labels[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def resize_dataset(self, size: ImageSize) -> Self:
        """Return a copy of the data set that resizes each image to `size` when it is read."""
        return replace(self, size=size, original_size=self.original_size or self.size)

    def split_decoding_variants(self) -> list[tuple[IndexArray, Self]]:
        """Return the subsets of images that a training data loader decodes differently.

        Returns:
            One pair for each `DecodingFlags` value: the ascending indices of the affected images
            in this data set, and a data set that decodes them with those flags.
        """
        if not self.decoding_variants:
            return []
        subsets = []
        for flags in np.unique(self.decoding_variants.flag_values).tolist():
            has_flags = self.decoding_variants.flag_values == flags
            source_rows = self.decoding_variants.rows[has_flags]
            indices = np.flatnonzero(np.isin(self.rows, source_rows))
            if not len(indices):
                continue
            subset = self.select_images(indices)
            variant_digests = self.decoding_variants.digests[has_flags]
            variant_digests = variant_digests[source_rows.searchsorted(subset.rows)]
            # The subset's digests are included because they cover any crop added after indexing.
            digests = [
                compute_digest(bytes(pixel_digest), bytes(variant_digest))
                for pixel_digest, variant_digest in zip(
                    subset.pixel_digests, variant_digests, strict=True
                )
            ]
            subset = replace(
                subset,
                pixel_digests=np.array(digests, DIGEST_DTYPE),
                flags=DecodingFlags(flags),
                decoding_variants=None,
                uniform_size=None,
                thumbnails=None,
            )
            subsets.append((indices, subset))
        return subsets

    @cached_property
    def center_cropped(self) -> Self | None:
        """A copy that center-crops, instead of stretching, to the aspect ratio of `size`.

        None if resizing preserves the aspect ratio, or if the user specified a crop.
        """
        height, width = self.size
        stored_sizes = [self.original_size or self.size]
        if (
            self.decoding_variants
            and (self.decoding_variants.flag_values & DecodingFlags.IGNORE_ORIENTATION).any()
        ):
            stored_sizes.append(stored_sizes[0][::-1])
        has_same_aspect_ratio = all(
            abs(stored_height * width / (stored_width * height) - 1) < _ASPECT_RATIO_TOLERANCE
            for stored_height, stored_width in stored_sizes
        )
        if self.crop or has_same_aspect_ratio:
            return None
        crop = CenterCrop(width=width, height=height, in_pixels=False)
        digests = [compute_digest(str(crop), bytes(digest)) for digest in self.pixel_digests]
        return replace(
            self,
            crop=crop,
            pixel_digests=np.array(digests, DIGEST_DTYPE),
            uniform_size=None,
            thumbnails=None,
        )

    def _get_thumbnails(self, rows: IndexArray, size: ImageSize) -> Images | None:
        return self.thumbnails.get_thumbnails(self.rows[rows], size) if self.thumbnails else None


class ThumbnailStore:
    """Downscaled images by source row, stored during indexing to avoid decoding twice."""

    def __init__(self, image_count: int, sizes: Collection[ImageSize] = ()) -> None:
        self._images_by_size = {
            size: np.empty((image_count, *size, 3), np.uint8)
            for size in sizes
            if image_count * size[0] * size[1] * 3 <= _MAX_THUMBNAIL_BYTES
        }
        self._is_stored = np.zeros(image_count, bool)

    def create_thumbnails(self, image: Array) -> list[Array]:
        """Return `image` resized to each thumbnail size."""
        return [resize_image(image, size) for size in self._images_by_size]

    def store_thumbnails(self, rows: IndexArray, thumbnails: list[list[Array]]) -> None:
        """Store one result of `create_thumbnails` for each of `rows`."""
        batches = zip(*thumbnails, strict=True)
        for images, batch in zip(self._images_by_size.values(), batches, strict=True):
            images[rows] = batch
        self._is_stored[rows] = True

    def get_thumbnails(self, rows: IndexArray, size: ImageSize) -> Images | None:
        """Return the thumbnails of `rows` at `size`, or None if any is missing."""
        if size in self._images_by_size and self._is_stored[rows].all():
            return self._images_by_size[size][rows]
        return None


class DecodingVariants(NamedTuple):
    """Parallel arrays with one entry per (image, `DecodingFlags`) pair that alters the pixels."""

    rows: IndexArray  # in the source, ascending
    flag_values: Array  # `DecodingFlags` values
    digests: Array


def compute_pixel_digest(image: Array) -> str:
    """Return the SHA-256 of the shape and pixels of the C-contiguous array `image`."""
    hasher = hashlib.sha256(str(image.shape).encode())
    hasher.update(image.data)
    return hasher.hexdigest()


def crop_and_convert_image(image: Array, value_range: ValueRange, crop: CenterCrop | None) -> Array:
    """Return `image` cropped by `crop`, if set, and scaled from `value_range` to 8-bit RGB."""
    return to_rgb(crop.crop_image(image) if crop else image, value_range)


def split_rows(rows: IndexArray, batch_size: int = READ_BATCH_SIZE) -> list[IndexArray]:
    """Split `rows` into consecutive batches of at most `batch_size`."""
    return np.split(rows, range(batch_size, len(rows), batch_size))
