"""Reader for Parquet files with a column of encoded images, as Hugging Face stores data sets.

pyarrow is slow to import, so it is imported only in the functions that use it.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ganaudit.data.pixels import decode_image, detect_image_suffix
from ganaudit.data.source import (
    CORRUPT_FILE_HINT,
    LABEL_COLUMNS,
    DataFormat,
    FileChangeDetector,
    ImageSource,
    MetadataColumns,
    check_compression_ratio,
)
from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.cpu import map_items_in_threads
from ganaudit.runtime.errors import DataError, wrap_errors
from ganaudit.runtime.files import compute_digest, compute_file_digest
from ganaudit.runtime.progress import ProgressReporter

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

PREFETCH_BYTES = 2**28

_MAX_SCANS = 128  # a shuffled pass reads at most this many times the size of the files
_RECORD_BATCH_SIZE = 32
_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp")


class _RowGroup(NamedTuple):
    file: Path
    number: int  # within its file
    first_row: int  # counted over all the files


class ParquetSource(ImageSource):
    """The images in one or more Parquet files that share a schema.

    Reading a row requires scanning its row group. So each scan also buffers the rows that come
    next in the declared read order, up to `PREFETCH_BYTES`, and a shuffled pass scans the files
    once for each full buffer. Beyond 32 GiB, if row groups average more than 128 rows, the buffer
    grows to 1/128 of the data set instead.
    """

    requires_decoding = True

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.path = path
        self._change_detectors = {
            file: FileChangeDetector.from_current_state(file) for file in files
        }
        self._footers = {file: _read_footer(file) for file in files}
        self._schema = self._footers[files[0]].schema.to_arrow_schema()
        self._image_column, self._bytes_column = _find_image_column(self._schema, files[0])
        self._class_names_by_column = _read_class_names(files[0])

        self._row_groups: list[_RowGroup] = []
        self._row_count = 0
        total_bytes = 0
        for file, footer in self._footers.items():
            has_same_schema = footer.schema.to_arrow_schema() == self._schema
            if not has_same_schema or _read_class_names(file) != self._class_names_by_column:
                raise DataError(
                    f"{files[0]} and {file} differ in their columns or class names. Select the "
                    "files of one data set, by a glob pattern such as 'train-*.parquet'."
                )
            for number in range(footer.num_row_groups):
                row_group = _RowGroup(file=file, number=number, first_row=self._row_count)
                self._row_groups.append(row_group)
                self._row_count += footer.row_group(number).num_rows
                total_bytes += footer.row_group(number).total_byte_size
        if not self._row_count:
            raise DataError(f"{path} contains no rows. {CORRUPT_FILE_HINT}")
        self._first_rows = np.array([row_group.first_row for row_group in self._row_groups])

        # Row groups that average at most _MAX_SCANS rows meet that bound with any buffer size.
        has_small_groups = self._row_count <= _MAX_SCANS * len(self._row_groups)
        min_buffer_bytes = 0 if has_small_groups else total_bytes // _MAX_SCANS
        self._buffer_bytes = max(PREFETCH_BYTES, min_buffer_bytes)
        self._prefetch_row_count = self._buffer_bytes * self._row_count // max(total_bytes, 1)
        self._buffer: dict[int, bytes] = {}
        self._buffer_lock = Lock()  # two subsets of one source may be read concurrently
        self.set_read_order(np.arange(self._row_count))

    def __len__(self) -> int:
        return self._row_count

    def set_read_order(self, order: IndexArray) -> None:
        positions = np.zeros(len(self), np.intp)
        positions[order] = np.arange(len(order))
        self._read_order = order
        self._read_positions = positions  # of each row in `order`

    def read_images(self, rows: IndexArray) -> list[Array]:
        return self.map_images(rows, lambda image: image)

    def map_oriented_images[Result](
        self, rows: IndexArray, function: Callable[[Array, int], Result]
    ) -> list[Result]:
        def process_row(row_and_content: tuple[int, bytes]) -> Result:
            row, content = row_and_content
            return function(*decode_image(content, self._describe_row(row), self.read_16_bit_color))

        pairs = list(zip(rows.tolist(), self._read_contents(rows), strict=True))
        return map_items_in_threads(process_row, pairs)

    def read_encoded_image(self, row: int) -> tuple[str, bytes]:
        [content] = self._read_contents(np.array([row]))
        return detect_image_suffix(content, self._describe_row(row)), content

    def get_image_name(self, row: int) -> str:
        group_index = int(np.searchsorted(self._first_rows, row, "right")) - 1
        row_group = self._row_groups[group_index]
        file_first_row = self._row_groups[group_index - row_group.number].first_row
        return f"{row_group.file.name}[{row - file_first_row}]"

    def compute_storage_digest(self, progress: ProgressReporter) -> str:
        files_digest = self._hash_files(list(self._footers), compute_file_digest, progress)
        return compute_digest("parquet", files_digest)

    @cached_property
    def files(self) -> list[str] | None:  # type: ignore[override]
        """The `path` field of the image column, if every row has one."""
        import pyarrow as pa

        image_type = self._schema.field(self._image_column).type
        if not pa.types.is_struct(image_type) or "path" not in image_type.names:
            return None
        paths = [cell and cell["path"] for cell in self._read_column(f"{self._image_column}.path")]
        return paths if all(paths) else None

    @cached_property
    def columns(self) -> MetadataColumns:
        class_names_by_column = self._class_names_by_column

        @cache
        def read_cells(column_name: str) -> list[Any]:
            # A ClassLabel column marks an unlabeled row with -1.
            null_value = -1 if column_name in class_names_by_column else None
            return [None if cell == null_value else cell for cell in self._read_column(column_name)]

        label_candidates = list(LABEL_COLUMNS)
        if len(class_names_by_column) == 1:  # the only ClassLabel column, whatever its name
            label_candidates += class_names_by_column
        return MetadataColumns(
            location=self.path,
            names=[name for name in self._schema.names if name != self._image_column],
            read_cells=read_cells,
            get_image_name=self.get_image_name,
            class_names_by_column=class_names_by_column,
            label_column_candidates=label_candidates,
        )

    def _describe_row(self, row: int) -> str:
        return f"Row {row} of {self.path}"

    def _read_column(self, column_path: str) -> list[Any]:
        cells = []
        for file in self._footers:
            with _wrap_read_errors(file), self._open_file(file) as parquet_file:
                cells += parquet_file.read([column_path]).column(0).to_pylist()
        return cells

    def _open_file(self, file: Path) -> pq.ParquetFile:
        import pyarrow.parquet as pq

        self._change_detectors[file].check_file_unchanged()
        footer = self._footers[file]
        # With a buffer_size, a large row group is read one page at a time.
        return pq.ParquetFile(file, metadata=footer, buffer_size=2**20, pre_buffer=False)

    def _read_contents(self, rows: IndexArray) -> list[bytes]:
        """Return the encoded images of `rows`, refilling the buffer if it lacks any of them."""
        with self._buffer_lock:
            if any(row not in self._buffer for row in rows.tolist()):
                fits_in_buffer = self._prefetch_row_count >= len(self._read_order)
                start = 0 if fits_in_buffer else self._read_positions[rows[-1]]
                prefetch_rows = self._read_order[start : start + self._prefetch_row_count]
                self._refill_buffer(np.union1d(rows, prefetch_rows), set(rows.tolist()))
            return [self._buffer[row] for row in rows.tolist()]

    def _refill_buffer(self, rows: IndexArray, required_rows: set[int]) -> None:
        """Replace the buffer with the sorted `rows`. Above capacity, add only `required_rows`."""
        free_bytes = 2 * self._buffer_bytes  # allows for rows that are larger than average
        self._buffer = {}

        def scan_row_group(task: tuple[_RowGroup, IndexArray]) -> None:
            nonlocal free_bytes
            row_group, pending_rows = task
            with _wrap_read_errors(row_group.file), self._open_file(row_group.file) as parquet_file:
                first_row = row_group.first_row
                for batch in parquet_file.iter_batches(
                    _RECORD_BATCH_SIZE, [row_group.number], [self._bytes_column], use_threads=False
                ):
                    is_struct = self._bytes_column != self._image_column
                    cells = batch[0].flatten()[0] if is_struct else batch[0]
                    end = np.searchsorted(pending_rows, first_row + len(cells))
                    batch_rows, pending_rows = np.split(pending_rows, [end])
                    for row in batch_rows.tolist():
                        if free_bytes > 0 or row in required_rows:
                            content = self._require_content(cells[row - first_row].as_py(), row)
                            self._buffer[row] = content
                            free_bytes -= len(content)
                    first_row += len(cells)
                    if not len(pending_rows):
                        break

        rows_by_group = np.split(rows, np.searchsorted(rows, self._first_rows[1:]))
        tasks = [
            (row_group, group_rows)
            for row_group, group_rows in zip(self._row_groups, rows_by_group, strict=True)
            if len(group_rows)
        ]
        map_items_in_threads(scan_row_group, tasks)

    def _require_content(self, content: bytes | None, row: int) -> bytes:
        if content is None:
            raise DataError(
                f"{self._describe_row(row)} contains no image bytes. Save the data set with its "
                "images embedded, or pass the directory that contains them."
            )
        return content


FORMAT = DataFormat(
    description="Parquet",
    open_source=ParquetSource,
    name_pattern=re.compile(r"\.parquet$", re.IGNORECASE),
    shard_description="Parquet files",
)


def _wrap_read_errors(file: Path) -> AbstractContextManager[None]:
    return wrap_errors(f"{file} cannot be read as Parquet", CORRUPT_FILE_HINT, DataError)


def _read_footer(file: Path) -> pq.FileMetaData:
    """Return the Parquet metadata of `file`, after checking its declared compression ratio."""
    import pyarrow.parquet as pq

    with _wrap_read_errors(file):
        footer = pq.read_metadata(file)
    row_groups = map(footer.row_group, range(footer.num_row_groups))
    uncompressed_size = sum(row_group.total_byte_size for row_group in row_groups)
    check_compression_ratio(file.stat().st_size, uncompressed_size, file)
    return footer


def _find_image_column(schema: pa.Schema, file: Path) -> tuple[str, str]:
    """Return the name of the image column in `schema`, and the dotted path to its bytes."""
    import pyarrow as pa

    bytes_paths = {}
    for column in schema:
        if pa.types.is_struct(column.type) and "bytes" in column.type.names:
            bytes_paths[column.name] = f"{column.name}.bytes"
        elif column.type in (pa.binary(), pa.large_binary()):
            bytes_paths[column.name] = column.name
    names = [name for name in bytes_paths if name.lower() in _IMAGE_COLUMNS] or list(bytes_paths)
    if len(names) != 1:
        raise DataError(
            f"{file} has the columns {', '.join(schema.names)}. Store the encoded images in one "
            "column named `image`, as bytes or as a struct of bytes and path."
        )
    return names[0], bytes_paths[names[0]]


def _read_class_names(file: Path) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column in the Hugging Face metadata of `file`."""
    import pyarrow.parquet as pq

    with _wrap_read_errors(file):
        metadata = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features") or {}
        return {
            column_name: [str(name) for name in feature["names"]]
            for column_name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
