"""Indexing: the first pass over an `ImageSource`, which validates it and builds a `Dataset`.

The pass records each image's digest and size. Its results are cached in chunks, so an interrupted
pass resumes, and an unchanged source is not decoded again.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, partial
from typing import Final, NamedTuple

import numpy as np
import PIL

from ganaudit.data.dataset import (
    DIGEST_DTYPE,
    READ_BATCH_SIZE,
    Dataset,
    DecodingVariants,
    NonFiniteError,
    ThumbnailStore,
    compute_pixel_digest,
    crop_and_convert_image,
    split_rows,
)
from ganaudit.data.pixels import (
    CenterCrop,
    DecodingFlags,
    apply_decoding_flags,
    detect_float_range,
    list_decoding_flags,
)
from ganaudit.data.source import ImageSource, ScalingOptions, ValueRange, reject_invalid_items
from ganaudit.runtime.arrays import (
    MAX_CLASSIFIER_SIDE,
    Array,
    ImageSize,
    IndexArray,
    concatenate_rows,
)
from ganaudit.runtime.cache import load_cached_arrays, save_cached_arrays
from ganaudit.runtime.errors import DataError
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import ProgressCallback, ProgressReporter

logger = logging.getLogger(__name__)

UINT8_RANGE = (0, 255)

_CACHE_NAMESPACE: Final = "catalogues"
_CACHE_VERSION = "catalogue 4"  # increment it when the cached arrays change
_CACHE_CHUNK_SIZE = 4096
_RANGE_PROBE_IMAGES = 256
_RANGE_PROBE_VALUES = 4099  # from each image, at most

# Maps the size of a data set's images to the reduced sizes at which they will be read.
ThumbnailSizeSelector = Callable[[ImageSize], Collection[ImageSize]]


def _get_default_thumbnail_sizes(size: ImageSize) -> list[ImageSize]:
    return [size] if max(size) <= MAX_CLASSIFIER_SIDE else []


def index_dataset(
    source: ImageSource,
    scaling: ScalingOptions,
    progress: ProgressReporter,
    group: str | None = None,
    crop: CenterCrop | None = None,
    get_thumbnail_sizes: ThumbnailSizeSelector = _get_default_thumbnail_sizes,
) -> Dataset:
    """Decode and validate every image of `source`, to fail fast on a corrupt file.

    Args:
        source: The stored images.
        scaling: The user's value ranges for images that are not 8-bit.
        progress: Receives the progress of hashing and decoding.
        group: The name of the metadata column that groups related images.
        crop: A crop to apply before any other processing.
        get_thumbnail_sizes: Selects the thumbnails to keep in memory.

    Returns:
        All the images, in canonical order, at their most common size.

    Raises:
        DataError: If an image or its metadata is invalid, or the value range is ambiguous.
    """
    labels = source.labels
    groups = source.get_column(group) if group else None
    source.read_16_bit_color = scaling.window is not None
    indexer = SourceIndexer(
        source=source, scaling=scaling, crop=crop, get_thumbnail_sizes=get_thumbnail_sizes
    )
    metadata = indexer.collect_metadata(progress)
    size_counts = Counter(map(tuple, metadata.sizes.tolist()))
    modal_size = max(size_counts, key=lambda size: (size_counts[size], size))
    dataset = Dataset(
        source=source,
        rows=np.arange(len(source)),
        pixel_digests=metadata.digests,
        labels=labels,
        groups=groups,
        value_range=metadata.value_range,
        size=modal_size,
        crop=crop,
        uniform_size=modal_size if len(size_counts) == 1 else None,
        thumbnails=metadata.thumbnails,
        decoding_variants=metadata.decoding_variants,
    )
    order = dataset.compute_canonical_order()
    source.set_read_order(order)
    logger.info("Indexed %d images in %s", len(source), source.path)
    return dataset.select_images(order)


def probe_dataset(
    source: ImageSource,
    scaling: ScalingOptions,
    progress: ProgressReporter,
    group: str | None,
    crop: CenterCrop | None,
) -> Dataset:
    """Return an approximation of `index_dataset(source)` from one random batch of images.

    The pixel digests of the result are empty.
    """
    source.read_16_bit_color = scaling.window is not None
    value_range = detect_value_range(source, scaling) or UINT8_RANGE
    order = np.random.default_rng(0).permutation(len(source))
    sizes = source.map_images(
        order[:READ_BATCH_SIZE],
        lambda image: crop_and_convert_image(image, value_range, crop).shape[:2],
    )
    [(modal_size, _)] = Counter(sizes).most_common(1)
    groups = source.get_column(group) if group else None
    dataset = Dataset(
        source=source,
        rows=np.arange(len(source)),
        pixel_digests=np.zeros(len(source), "S1"),
        labels=source.labels,
        groups=groups,
        value_range=value_range,
        size=modal_size,
        crop=crop,
    )
    return dataset.select_images(order)


class ImageMetadata(NamedTuple):
    """The result of indexing a source. The arrays are in source order."""

    digests: Array  # (image_count,)
    sizes: Array  # (image_count, 2): height and width, after cropping
    value_range: ValueRange
    thumbnails: ThumbnailStore | None
    decoding_variants: DecodingVariants


class _PixelType(IntEnum):
    """The category of an image's dtype. The values are stored in the cache."""

    UINT8 = 0
    OTHER_INTEGER = 1
    FLOAT = 2

    @classmethod
    def from_image(cls, image: Array) -> _PixelType:
        if image.dtype == np.uint8:
            return cls.UINT8
        return cls.FLOAT if image.dtype.kind == "f" else cls.OTHER_INTEGER


class _ImageRecord(NamedTuple):
    """The result of indexing one image."""

    digest: str
    size: ImageSize
    pixel_type: _PixelType
    variant_digests: dict[DecodingFlags, str]  # only if the flags alter the pixels
    thumbnails: list[Array]


@dataclass
class SourceIndexer:
    """Collects the `ImageMetadata` of one source, from the cache or by decoding."""

    source: ImageSource
    scaling: ScalingOptions
    crop: CenterCrop | None
    get_thumbnail_sizes: ThumbnailSizeSelector
    _thumbnails: ThumbnailStore | None = field(default=None, init=False)

    def collect_metadata(self, progress: ProgressReporter) -> ImageMetadata:
        """Return the source's `ImageMetadata`, after validating its crop bounds and bit depths."""
        arrays = concatenate_rows(self._load_or_index_chunks(progress))
        self._check_crop_bounds(arrays["sizes"])
        if {_PixelType.OTHER_INTEGER, _PixelType.FLOAT} <= set(arrays["depths"].tolist()):
            raise self._make_mixed_bit_depth_error()
        black, white = arrays["levels"][0].tolist() if len(arrays["levels"]) else UINT8_RANGE
        return ImageMetadata(
            digests=arrays["digests"],
            sizes=arrays["sizes"],
            value_range=(black, white),
            thumbnails=self._thumbnails,
            decoding_variants=DecodingVariants(
                rows=arrays["view_rows"],
                flag_values=arrays["views"],
                digests=arrays["view_digests"],
            ),
        )

    def _load_or_index_chunks(self, progress: ProgressReporter) -> list[dict[str, Array]]:
        source = self.source
        options_key = str((self.scaling.window, self.scaling.float_range, self.crop))
        source_key = compute_digest(
            _CACHE_VERSION, PIL.__version__, source.compute_storage_digest(progress), options_key
        )
        all_rows = np.arange(len(source))
        source.set_read_order(all_rows)
        chunks = []
        with progress.track_task(f"Checking {source.path.name}", len(source)) as advance:
            for rows in split_rows(all_rows, _CACHE_CHUNK_SIZE):
                key = compute_digest(source_key, f"{rows[0]} to {rows[-1]}")
                if chunk := load_cached_arrays(_CACHE_NAMESPACE, key):
                    advance(len(rows))
                else:
                    logger.debug("Decoding rows %d to %d of %s", rows[0], rows[-1], source.path)
                    chunk = self._index_chunk(rows, advance)
                    save_cached_arrays(_CACHE_NAMESPACE, key, chunk)
                chunks.append(chunk)
        return chunks

    def _index_chunk(self, rows: IndexArray, advance: ProgressCallback) -> dict[str, Array]:
        """Decode `rows`, store their thumbnails, and return their metadata as cacheable arrays."""
        if not self._thumbnails and self.source.requires_decoding:
            [size] = self.source.map_images(rows[:1], self._get_cropped_size)
            self._thumbnails = ThumbnailStore(len(self.source), self.get_thumbnail_sizes(size))

        records = []
        value_range = None
        for batch_rows in split_rows(rows):
            batch = self._inspect_batch(batch_rows, value_range)
            # Most data sets are 8-bit, so the range is detected only once another dtype appears.
            is_8_bit = all(record.pixel_type == _PixelType.UINT8 for record in batch)
            if value_range is None and not is_8_bit:
                value_range = self._value_range
                batch = self._inspect_batch(batch_rows, value_range)
            if self._thumbnails:
                thumbnails = [record.thumbnails for record in batch]
                self._thumbnails.store_thumbnails(batch_rows, thumbnails)
            records += [record._replace(thumbnails=[]) for record in batch]  # frees their memory
            advance(len(batch_rows))

        flag_values = [flags for record in records for flags in record.variant_digests]
        variant_digests = [
            digest for record in records for digest in record.variant_digests.values()
        ]
        return {
            "view_rows": np.repeat(rows, [len(record.variant_digests) for record in records]),
            "views": np.array(flag_values, np.uint8),
            "view_digests": np.array(variant_digests, DIGEST_DTYPE),
            "digests": np.array([record.digest for record in records], DIGEST_DTYPE),
            "sizes": np.array([record.size for record in records]),
            "depths": np.unique([record.pixel_type.value for record in records]),
            "levels": np.array([value_range] if value_range else [], float).reshape(-1, 2),
        }

    def _inspect_batch(
        self, rows: IndexArray, value_range: ValueRange | None
    ) -> list[_ImageRecord]:
        inspect_image = partial(self._inspect_image, value_range or UINT8_RANGE)
        return _map_finite_images(self.source, rows, inspect_image)

    def _inspect_image(
        self, value_range: ValueRange, image: Array, orientation: int
    ) -> _ImageRecord:
        pixels = crop_and_convert_image(image, value_range, self.crop)
        digest = compute_pixel_digest(pixels)
        variant_digests: dict[DecodingFlags, str] = {}
        for flags in list_decoding_flags(image, orientation):
            variant_pixels = crop_and_convert_image(
                apply_decoding_flags(image, orientation, flags), value_range, self.crop
            )
            variant_digest = compute_pixel_digest(variant_pixels)
            if variant_digest not in (digest, *variant_digests.values()):
                variant_digests[flags] = variant_digest
        return _ImageRecord(
            digest=digest,
            size=pixels.shape[:2],
            pixel_type=_PixelType.from_image(image),
            variant_digests=variant_digests,
            thumbnails=self._thumbnails.create_thumbnails(pixels) if self._thumbnails else [],
        )

    def _get_cropped_size(self, image: Array) -> ImageSize:
        height, width = (self.crop.crop_image(image) if self.crop else image).shape[:2]
        return height, width

    def _check_crop_bounds(self, cropped_sizes: Array) -> None:
        if not (self.crop and self.crop.in_pixels):
            return
        undersized_names = [
            self.source.get_image_name(row)
            for row, size in enumerate(map(tuple, cropped_sizes.tolist()))
            if size != self.crop.get_output_size(size)
        ]
        problem = f"images are too small to crop to {self.crop}"
        reject_invalid_items(
            self.source.path, undersized_names, problem, fix="Pass a smaller --crop."
        )

    @cached_property
    def _value_range(self) -> ValueRange:
        """The value range of a source that is known to contain an image that is not 8-bit."""
        value_range = detect_value_range(self.source, self.scaling)
        if not value_range:
            raise self._make_mixed_bit_depth_error()
        self.source.set_read_order(np.arange(len(self.source)))  # detection changed the order
        return value_range

    def _make_mixed_bit_depth_error(self) -> DataError:
        return DataError(
            f"{self.source.path} mixes 8-bit, 16-bit or float images, so no single value range "
            "applies. Save them with one bit depth."
        )


def detect_value_range(source: ImageSource, scaling: ScalingOptions) -> ValueRange | None:
    """Return the black and white levels of `source`, estimated from evenly spaced images.

    Returns:
        The range in `scaling` if it applies to the images' dtype, and otherwise the detected
        range. None if all the probed images are 8-bit.

    Raises:
        DataError: If the values match no standard range, and `scaling` specifies none.
    """

    def subsample_values(image: Array, orientation: int) -> Array:
        return image.ravel()[:: 1 + image.size // _RANGE_PROBE_VALUES].copy()

    probe_rows = np.unique(np.linspace(0, len(source) - 1, _RANGE_PROBE_IMAGES).astype(np.intp))
    source.set_read_order(probe_rows)
    probes = [
        values
        for rows in split_rows(probe_rows)
        for values in _map_finite_images(source, rows, subsample_values)
        if values.dtype != np.uint8
    ]
    if not probes:
        return None
    values = np.concatenate(probes)
    if values.dtype.kind == "f":
        return scaling.float_range or detect_float_range(values, source.path, scaling.float_flag)
    if scaling.window:
        return scaling.window
    if values.dtype == bool:
        return 0, 1
    low = int(values.min())
    high = int(values.max())
    if low >= 0 and 16 <= high <= 255 and values.itemsize > 2:  # 8-bit values as int32 or int64
        return 0, 255
    if low >= 0 and 2**14 <= high < 2**16:
        return 0, 2**16 - 1
    raise DataError(
        f"{source.path} has {values.dtype.name} values from {low} to {high}, a small fraction of "
        "the dtype's range, so scaling by that range would produce blank images. Set the value "
        "range with --window=LOW:HIGH, such as --window=0:4095 for 12-bit scans."
    )


def _map_finite_images[Result](
    source: ImageSource, rows: IndexArray, function: Callable[[Array, int], Result]
) -> list[Result]:
    """Return `function(image, orientation)` for `rows` of `source`, or raise `NonFiniteError`."""

    def process_finite_image(image: Array, orientation: int) -> Result | None:
        is_finite = image.dtype.kind != "f" or np.isfinite(image).all()
        return function(image, orientation) if is_finite else None

    results = []
    outputs = source.map_oriented_images(rows, process_finite_image)
    for row, output in zip(rows.tolist(), outputs, strict=True):
        if output is None:
            name = source.get_image_name(row)
            raise NonFiniteError(f"{name} in {source.path} contains NaN or infinity.")
        results.append(output)
    return results
