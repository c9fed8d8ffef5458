"""Reader for data that is passed to the Python API: arrays, tensors and map-style data sets."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ganaudit.data.pixels import convert_to_upright_array, get_orientation, to_channels_last
from ganaudit.data.readers.arrays import IMAGE_KEYS, ArraySource, open_named_arrays
from ganaudit.data.source import UPRIGHT, ImageSource, MetadataColumns, format_cell
from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.cpu import map_items_in_threads
from ganaudit.runtime.errors import DataError, wrap_errors
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import ProgressReporter

_ITEM_IMAGE_KEYS = ("image", "img", "pixel_values", *IMAGE_KEYS)
_SUPPORTED_TYPES_HINT = (
    "Pass an array or a tensor, (images, labels), or a data set with a length whose items are "
    "images, (image, label) or dictionaries. For a DataLoader, pass its .dataset. For several "
    "files, pass their directory, or a glob pattern such as 'train-*.tar'."
)


def open_in_memory_data(data: Any, path: Path) -> ImageSource:
    """Return an `ImageSource` for the in-memory `data`.

    Args:
        data: An array or tensor, `(images, labels)`, a dictionary of arrays, or a map-style data
            set of images, `(image, label)` pairs or dictionaries.
        path: The name of the data in messages.

    Raises:
        DataError: If `data` is none of these, or is empty.
    """
    with wrap_errors(f"{path} cannot be read", _SUPPORTED_TYPES_HINT, DataError):
        if _is_array(data):
            return ArraySource(path, _to_numpy(data), columns={})
        if isinstance(data, tuple | list) and len(data) == 2 and _is_array(data[0]):
            return ArraySource(path, _to_numpy(data[0]), columns={"labels": _to_numpy(data[1])})
        if isinstance(data, Mapping):
            arrays = {name: _to_numpy(values) for name, values in data.items()}
            return open_named_arrays(path, arrays)
        return IndexableSource(path, data)


class _DatasetItem(NamedTuple):
    image: Array  # upright, (height, width, channels)
    orientation: int
    metadata: dict[str, Any]


class IndexableSource(ImageSource):
    """An `ImageSource` backed by a map-style data set, whose items must be deterministic."""

    def __init__(self, path: Path, dataset: Any) -> None:
        self.path = path
        self._dataset = dataset
        self._digests: list[str] = []
        self._orientations: list[int] = []
        self._cells_by_column: dict[str, dict[int, Any]] = defaultdict(dict)
        for row in range(len(dataset)):
            item = self._read_item(row)
            self._digests.append(_compute_array_digest(item.image))
            self._orientations.append(item.orientation)
            for column_name, value in item.metadata.items():
                self._cells_by_column[column_name][row] = _convert_to_cell(value)
        if not self._digests:
            raise DataError(f"{path} contains no images: its length is 0.")

    def __len__(self) -> int:
        return len(self._digests)

    def read_images(self, rows: IndexArray) -> list[Array]:
        images = [self._read_item(row).image for row in rows.tolist()]
        for row, image in zip(rows.tolist(), images, strict=True):
            if _compute_array_digest(image) != self._digests[row]:
                raise DataError(
                    f"{self.get_image_name(row)} returned a different image when it was read "
                    "again. Pass the data set without its random augmentations."
                )
        return images

    def map_oriented_images[Result](
        self, rows: IndexArray, function: Callable[[Array, int], Result]
    ) -> list[Result]:
        orientations = [self._orientations[row] for row in rows]
        pairs = list(zip(self.read_images(rows), orientations, strict=True))
        return map_items_in_threads(lambda pair: function(*pair), pairs)

    def compute_storage_digest(self, progress: ProgressReporter) -> str:
        return compute_digest(*self._digests, bytes(self._orientations))

    @cached_property
    def columns(self) -> MetadataColumns:
        def read_cells(column_name: str) -> list[Any]:
            return [self._cells_by_column[column_name].get(row) for row in range(len(self))]

        return MetadataColumns(
            location=self.path,
            names=list(self._cells_by_column),
            read_cells=read_cells,
            get_image_name=self.get_image_name,
            class_names_by_column=_get_class_names(self._dataset),
        )

    def _read_item(self, row: int) -> _DatasetItem:
        name = self.get_image_name(row)
        with wrap_errors(f"{name} cannot be read", _SUPPORTED_TYPES_HINT, DataError):
            image, metadata = _split_item(self._dataset[row])
            if isinstance(image, Image.Image):
                pixels = convert_to_upright_array(image.copy())
                orientation = get_orientation(image)
            else:
                pixels = _to_numpy(image)
                if pixels.dtype.kind not in "buif":
                    raise TypeError(f"expected an image, got {type(image).__name__}")
                pixels = to_channels_last(pixels[None], name)[0].copy()
                orientation = UPRIGHT
        return _DatasetItem(image=pixels, orientation=orientation, metadata=metadata)


def _is_array(value: Any) -> bool:
    return hasattr(value, "ndim") and hasattr(value, "dtype")


def _to_numpy(value: Any) -> Array:
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # numpy has no bfloat16
            value = value.float()
        value = value.numpy()
    return np.asarray(value)


def _split_item(item: Any) -> tuple[Any, dict[str, Any]]:
    """Return the image of the data set element `item`, and its other fields by name."""
    if isinstance(item, Mapping):
        image_key = next((key for key in _ITEM_IMAGE_KEYS if key in item), "image")
        metadata = {str(key): value for key, value in item.items() if key != image_key}
        return item[image_key], metadata
    if isinstance(item, tuple | list):
        return item[0], {"label": item[1]} if len(item) > 1 else {}
    return item, {}


def _compute_array_digest(image: Array) -> str:
    return compute_digest(f"{image.dtype}{image.shape}", image.tobytes())


def _convert_to_cell(value: Any) -> str | None:
    """Return `value` as a string or None, so that a large field such as a mask is not retained."""
    if _is_array(value):
        value = value.tolist()
    if value is None or value == []:  # NVlabs' data sets return [] for an unlabeled image
        return None
    return format_cell(value) or ""


def _get_class_names(dataset: Any) -> dict[str, Sequence[str]]:
    """Return class names by column, from `dataset.features` (Hugging Face) or `dataset.classes`."""
    while hasattr(dataset, "dataset") and hasattr(dataset, "indices"):  # a torch Subset
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        return {name: value.names for name, value in features.items() if hasattr(value, "names")}
    classes = getattr(dataset, "classes", None)
    has_names = isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)
    # A target_transform may renumber the labels, so that they no longer index `classes`.
    has_target_transform = getattr(dataset, "target_transform", None) is not None
    return {"label": dataset.classes} if has_names and not has_target_transform else {}
