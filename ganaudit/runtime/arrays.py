"""Array type aliases, thumbnail sizes, and row operations on nested arrays."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Images = NDArray[np.uint8]  # (count, height, width, 3), RGB; greyscale fills all three channels
FeatureMatrix = NDArray[np.float32]  # (image_count, feature_count)
IndexArray = NDArray[np.intp]  # indices into a set of images
ImageSize = tuple[int, int]  # height, width

THUMBNAIL_SIZE = 28, 28  # the resolution of copy detection
MAX_CLASSIFIER_SIDE = 64
_MIN_CLASSIFIER_SIDE = 16


def get_classifier_size(size: ImageSize) -> ImageSize:
    """Return the classifier's square input size for images of `size`."""
    side = min(max(*size, _MIN_CLASSIFIER_SIDE), MAX_CLASSIFIER_SIDE)
    return side, side


def get_thumbnail_sizes(size: ImageSize) -> set[ImageSize]:
    """Return the reduced sizes at which every audit reads images of `size`."""
    return {THUMBNAIL_SIZE, get_classifier_size(size)}


def take_rows[Table](table: Table, rows: Array | slice) -> Table:
    """Return a copy of `table` in which every array is indexed by `rows`.

    Args:
        table: An array with one row per image, or nested dataclasses and dicts of such arrays.
            Values of other types are passed through.
        rows: Indices, a boolean mask or a slice.
    """
    result: Table = _combine_columns([table], lambda arrays: arrays[0][rows])
    return result


def concatenate_rows[Table](tables: Sequence[Table]) -> Table:
    """Concatenate the corresponding arrays of `tables`, which are structured as in `take_rows`."""
    result: Table = _combine_columns(tables, np.concatenate)
    return result


def _combine_columns(tables: Sequence[Any], combine: Callable[[Sequence[Array]], Array]) -> Any:
    """Recursively apply `combine` to the corresponding arrays of `tables`."""
    first = tables[0]
    if is_dataclass(first) and not isinstance(first, type):
        columns = {
            field.name: _combine_columns([getattr(table, field.name) for table in tables], combine)
            for field in fields(first)
        }
        return type(first)(**columns)
    if isinstance(first, dict):
        return {key: _combine_columns([table[key] for table in tables], combine) for key in first}
    return combine(tables) if isinstance(first, np.ndarray) else first
