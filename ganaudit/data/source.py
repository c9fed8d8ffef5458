"""The contract for readers: the `ImageSource` interface, and the limits that they enforce.

A reader in `ganaudit.data.readers` subclasses `ImageSource`, exposes per-image metadata as
`MetadataColumns`, and declares a `DataFormat`. It checks each size limit against a header, before
it allocates or decompresses anything.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.cpu import get_cpu_count, map_items_in_threads
from ganaudit.runtime.errors import DataError
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import ProgressReporter

MAX_IMAGE_PIXELS = 80_000_000  # below the size at which Pillow warns
MAX_IMAGE_BYTES = 2**30
MAX_TABLE_BYTES = 2**28
MAX_TABLE_ROWS = 5_000_000
MAX_TABLE_CELLS = 100_000_000
MAX_COMPRESSION_RATIO = 200
ALWAYS_ALLOWED_UNCOMPRESSED_BYTES = 2**29  # the ratio is not limited below this size

LABEL_COLUMNS = ("label", "labels", "class", "family", "category", "cls", "fine_label")
UPRIGHT = 1  # the EXIF orientation of an image that needs no rotation or flip
CORRUPT_FILE_HINT = "Copy or download it again."

ValueRange = tuple[float, float]  # the stored values that represent black and white


@dataclass(frozen=True, kw_only=True)
class DataFormat:
    """The file name patterns and opener of a file format. Register it in `readers.DATA_FORMATS`.

    Attributes:
        description: Completes "Pass ..." in the error for an unrecognized path.
        open_source: Opens `(path, files)`. `path` is the file, directory or glob pattern that the
            user passed, and `files` are its data files: exactly one, unless the format has shards.
        name_pattern: Searched for in a file name. A match identifies a data set in any directory.
        ambiguous_name_pattern: Like `name_pattern`, for names that unrelated files also have. It
            applies only to paths that the user passed explicitly.
        shard_description: The plural name of its files, if several can form one data set.
    """

    description: str
    open_source: Callable[[Path, Sequence[Path]], ImageSource]
    name_pattern: re.Pattern[str] | None = None
    ambiguous_name_pattern: re.Pattern[str] | None = None
    shard_description: str | None = None

    def matches_name(self, path: Path, allow_ambiguous: bool = False) -> bool:
        patterns = [self.name_pattern, self.ambiguous_name_pattern if allow_ambiguous else None]
        return any(pattern and pattern.search(path.name) for pattern in patterns)


@dataclass(frozen=True)
class ScalingOptions:
    """The user's value ranges for images that are not 8-bit. None means automatic detection."""

    window: ValueRange | None = None  # for integers wider than 8 bits
    float_range: ValueRange | None = None
    float_flag: str = "--window"  # the option that sets `float_range`, for error messages


class ImageSource(ABC):
    """Random access to stored images and their metadata, by row index."""

    path: Path
    files: Sequence[str] | None = None  # each image's relative path, if the format has paths
    requires_decoding = False  # whether reading is slow, and runs none of the user's code

    # User options, which are set before the first read.
    external_columns: MetadataColumns | None = None  # from a label table outside the data
    label_column: str | None = None
    read_16_bit_color = False  # read all 16 bits of color files, instead of the top 8

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_images(self, rows: IndexArray) -> list[Array]:
        """Return the images at `rows` in their stored dtype, each (height, width, channels)."""

    @abstractmethod
    def compute_storage_digest(self, progress: ProgressReporter) -> str:
        """Return a digest of the stored bytes, without decoding them."""

    @property
    @abstractmethod
    def columns(self) -> MetadataColumns:
        """The metadata columns that are stored with the images."""

    def map_images[Result](
        self, rows: IndexArray, function: Callable[[Array], Result]
    ) -> list[Result]:
        """Return `function(image)` for each of `rows`, without retaining the decoded images."""
        return self.map_oriented_images(rows, lambda image, _: function(image))

    def map_oriented_images[Result](
        self, rows: IndexArray, function: Callable[[Array, int], Result]
    ) -> list[Result]:
        """Return `function(upright_image, exif_orientation)` for each of `rows`."""
        return map_items_in_threads(lambda image: function(image, UPRIGHT), self.read_images(rows))

    def set_read_order(self, order: IndexArray) -> None:  # noqa: B027 (seekable formats ignore it)
        """Declare `order` as the expected sequence of row reads, so that a reader can prefetch."""

    def get_image_name(self, row: int) -> str:
        """Return the file name or array index that identifies the image at `row` in messages."""
        return f"{self.path.name}[{row}]"

    def read_encoded_image(self, row: int) -> tuple[str, bytes] | None:
        """Return the file suffix and bytes of the image at `row`, or None for an array source."""
        return None

    def get_column(self, name: str) -> Array:
        """Return one string for each image, from the metadata column `name`."""
        return self._select_columns(name).get_values(name)

    @cached_property
    def labels(self) -> Array | None:
        """The class name of each image, or None if the data is unlabeled."""
        name = self._resolved_label_column
        return self.get_column(name) if name else self._infer_labels()

    @cached_property
    def class_names(self) -> list[str] | None:
        """The class names in order of class index, if the data defines that order.

        It is defined by a stored list of names, or by subdirectories, which torchvision sorts.
        """
        if self.labels is None:
            return None
        if name := self._resolved_label_column:
            return self._select_columns(name).get_class_names(name)
        return sorted(set(self.labels.tolist()))

    @property
    def has_label_column(self) -> bool:
        """Whether the labels come from a column. Otherwise any labels are subdirectory names."""
        return bool(self._resolved_label_column)

    @cached_property
    def _resolved_label_column(self) -> str | None:
        return (
            self.label_column
            or (self.external_columns and self.external_columns.label_column)
            or self.columns.label_column
        )

    def _select_columns(self, name: str) -> MetadataColumns:
        """Return the external columns, unless only the stored columns contain `name`."""
        if self.external_columns and (name in self.external_columns or name not in self.columns):
            return self.external_columns
        return self.columns

    def _infer_labels(self) -> Array | None:
        """Return labels inferred without a label column, or None. Subclasses override this."""
        return None

    def _hash_files[File](
        self, files: Sequence[File], hash_file: Callable[[File], str], progress: ProgressReporter
    ) -> str:
        """Return the combined digest of `hash_file(file)` over `files`, reporting to `progress`."""
        digests: list[str] = []
        batch_size = max(get_cpu_count(), len(files) // 200)
        with progress.track_task(f"Verifying {self.path.name}", len(files)) as advance:
            for start in range(0, len(files), batch_size):
                batch = files[start : start + batch_size]
                digests += map_items_in_threads(hash_file, batch)
                advance(len(batch))
        return compute_digest(*digests)


@dataclass(frozen=True, kw_only=True)
class MetadataColumns:
    """Per-image metadata, such as labels or patient IDs. Columns are read on demand."""

    location: object  # the file or directory, for error messages
    names: Sequence[str]
    read_cells: Callable[[str], Sequence[Any]]  # column name -> one raw value for each image
    get_image_name: Callable[[int], str]
    class_names_by_column: Mapping[str, Sequence[str]] = field(default_factory=dict)
    label_column_candidates: Sequence[str] = LABEL_COLUMNS

    def __contains__(self, name: str) -> bool:
        return normalize_column_name(name) in map(normalize_column_name, self.names)

    @property
    def label_column(self) -> str | None:
        """The name of the label column, or None if there is none or all its values are null."""
        name = next((name for name in self.label_column_candidates if name in self), None)
        if name and any(cell is not None for cell in self.read_cells(self._resolve_name(name))):
            return name
        return None

    def get_values(self, name: str) -> Array:
        """Return column `name` as strings, with class indices replaced by class names.

        Raises:
            DataError: If the column is missing or ambiguous, or an image has no valid value.
        """
        values = [format_cell(cell) for cell in self.read_cells(self._resolve_name(name))]
        if class_names := self.get_class_names(name):
            names_by_index = {str(index): text for index, text in enumerate(class_names)}
            values = [value and names_by_index.get(value, value) for value in values]
        ending = ", or add --no-labels." if name in self.label_column_candidates else "."
        reject_invalid_items(
            self.location,
            [self.get_image_name(row) for row, value in enumerate(values) if not value],
            problem=f"images have no {name}",
            fix=f"Set each value to a string, an integer or a one-hot vector{ending}",
        )
        return np.array(values)

    def get_class_names(self, name: str) -> list[str] | None:
        """Return the stored class names of column `name`, or None if it has none.

        The class index is appended to a duplicate name: ImageNet has two classes named `crane`.
        """
        class_names = self.class_names_by_column.get(self._resolve_name(name), ())
        counts = Counter(class_names)
        unique_names = [
            class_name if counts[class_name] == 1 else f"{class_name} ({index})"
            for index, class_name in enumerate(class_names)
        ]
        return unique_names or None

    def _resolve_name(self, name: str) -> str:
        """Return the stored spelling of the column `name`."""
        key = normalize_column_name(name)
        matches = [stored for stored in self.names if normalize_column_name(stored) == key]
        if len(matches) == 1:
            return matches[0]
        if self.names:
            raise DataError(
                f"{self.location} has {len(matches)} columns named {name}, expected 1. Its columns "
                f"are: {', '.join(self.names)}."
            )
        raise DataError(
            f"{self.location} has no column named {name}. For image files, add a metadata.csv with "
            f"the columns file_name and {name}; for an array, add an array of that name."
        )


@dataclass(slots=True)
class FileChangeDetector:
    """Detects a write to a file between the computation of its digest and a later read."""

    path: Path
    _initial_state: tuple[int, int] | None = None  # size and modification time

    @classmethod
    def from_current_state(cls, path: Path) -> Self:
        detector = cls(path)
        detector.check_file_unchanged()
        return detector

    def check_file_unchanged(self) -> int:
        """Return the file's size, or raise `DataError` if it changed since the first call."""
        status = self.path.stat()
        state = (status.st_size, status.st_mtime_ns)
        self._initial_state = self._initial_state or state
        if state != self._initial_state:
            raise DataError(
                f"{self.path} was modified while it was being read. Wait for the write to finish, "
                "and rerun the command."
            )
        return status.st_size


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case with underscores: `File Name` becomes `file_name`."""
    return "_".join(name.casefold().replace("-", " ").split())


def format_cell(cell: Any) -> str | None:
    """Return `cell` as a class or group name. A one-hot vector is converted to its index.

    Returns:
        None for a value that identifies no class: a null, a fraction or a multi-label vector.
    """
    if isinstance(cell, list) and len(cell) == 1:
        [cell] = cell
    if isinstance(cell, list):
        is_one_hot = 1 in cell and cell.count(0) == len(cell) - 1
        return str(cell.index(1)) if is_one_hot else None
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else None
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return str(cell) if isinstance(cell, str | int) else None


def reject_invalid_items(location: object, items: Sequence[str], problem: str, fix: str) -> None:
    """Raise `DataError` if `items` is not empty, with `problem`, up to three items and `fix`."""
    if items:
        examples = ", ".join(repr(item[:200]) for item in items[:3])
        raise DataError(f"{location}: {len(items):,} {problem} ({examples}). {fix}")


def make_pixel_limit_error(location: object) -> DataError:
    return DataError(
        f"{location} exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels per image. Resize or tile "
        "the image as in training."
    )


def check_file_size(size: int, max_bytes: int, location: object) -> None:
    if size > max_bytes:
        raise DataError(
            f"{location} has {size:,} bytes; the limit for this type of file is "
            f"{max_bytes // 2**20:,} MiB. Reduce its size, or remove it."
        )


def check_table_size(row_count: int, column_count: int, location: object) -> None:
    if row_count > MAX_TABLE_ROWS or row_count * column_count > MAX_TABLE_CELLS:
        raise DataError(
            f"{location} has {row_count:,} rows, and exceeds the limit of {MAX_TABLE_ROWS:,} rows "
            f"or {MAX_TABLE_CELLS:,} cells. Keep only the file, label and group columns."
        )


def check_compression_ratio(compressed_size: int, uncompressed_size: int, location: object) -> None:
    """Raise `DataError` if `uncompressed_size` / `compressed_size` (bytes) exceeds the limit."""
    max_size = max(ALWAYS_ALLOWED_UNCOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * compressed_size)
    if uncompressed_size > max_size:
        raise DataError(
            f"{location} expands from {compressed_size:,} to {uncompressed_size:,} bytes, which "
            f"exceeds the compression ratio limit of {MAX_COMPRESSION_RATIO}. If the file is "
            "trusted, store it without compression."
        )
