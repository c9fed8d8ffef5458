"""Reader for NumPy's `.npy` and `.npz` files, and the source for any format that is one array.

An `.npy`, and an uncompressed `.npz` over `MMAP_THRESHOLD_BYTES`, are memory-mapped. Other arrays
are loaded into memory.
"""

import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from ganaudit.data.pixels import to_channels_last
from ganaudit.data.readers.archive import check_zip_archive
from ganaudit.data.source import (
    CORRUPT_FILE_HINT,
    MAX_IMAGE_PIXELS,
    DataFormat,
    FileChangeDetector,
    ImageSource,
    MetadataColumns,
    make_pixel_limit_error,
)
from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.errors import DataError, wrap_errors
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import ProgressReporter

IMAGE_KEYS = ("images", "arr_0", "x", "samples")
LABEL_KEYS = ("labels", "arr_1", "y", "label", "fine_label")
# Larger uncompressed arrays are memory-mapped: ADM's 50,000 samples of 256 x 256 pixels are 10 GB.
MMAP_THRESHOLD_BYTES = 2**28

_HASH_BLOCK_BYTES = 2**26
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and extra fields
_NPZ_HINT = "Save it with numpy.savez, from arrays of numbers or text, not of objects."


class ArraySource(ImageSource):
    """An `ImageSource` backed by a single array of images.

    Args:
        path: The file, or a display name for in-memory data.
        images: In any layout that `to_channels_last` accepts.
        columns: Arrays with one value or one-hot vector for each image. They are read on demand.
        class_names: For each column of class indices, the names of its classes.

    Raises:
        DataError: If `images` is empty, not numeric, or not a batch of images.
    """

    def __init__(
        self,
        path: Path,
        images: Array,
        columns: Mapping[str, Array],
        class_names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        if images.dtype.kind not in "buif" or not images.size:
            raise DataError(
                f"{path} contains no images: its array is {images.dtype} of shape {images.shape}."
            )
        self.path = path
        self._images = to_channels_last(images, path)
        self._column_arrays = columns
        self._class_names_by_column = class_names or {}
        self._change_detector: FileChangeDetector | None = None
        if math.prod(self._images.shape[1:3]) > MAX_IMAGE_PIXELS:
            raise make_pixel_limit_error(self.get_image_name(0))

    def __len__(self) -> int:
        return len(self._images)

    def enable_change_detection(self) -> Self:
        """Enable the check that the memory-mapped file is unmodified on each read; return self."""
        self._change_detector = FileChangeDetector.from_current_state(self.path)
        return self

    def read_images(self, rows: IndexArray) -> list[Array]:
        if self._change_detector:
            self._change_detector.check_file_unchanged()
        return list(self._images[rows])

    def compute_storage_digest(self, progress: ProgressReporter) -> str:
        blocks = np.array_split(self._images, 1 + self._images.nbytes // _HASH_BLOCK_BYTES)
        layout = f"{self._images.dtype}{self._images.shape}"
        return compute_digest(layout, *(compute_digest(block.tobytes()) for block in blocks))

    @cached_property
    def columns(self) -> MetadataColumns:
        return MetadataColumns(
            location=self.path,
            names=list(self._column_arrays),
            read_cells=self._read_cells,
            get_image_name=self.get_image_name,
            class_names_by_column=self._class_names_by_column,
            label_column_candidates=LABEL_KEYS,
        )

    def _read_cells(self, column_name: str) -> list[Any]:
        with wrap_errors(f"{self.path} cannot be read", _NPZ_HINT, DataError):
            values = self._column_arrays[column_name]
        if values.ndim == 2 and values.shape[1] > 1 and _is_one_hot(values):
            values = values.argmax(axis=1)
        if values.shape not in [(len(self),), (len(self), 1)]:
            raise DataError(
                f"{self.path} has {len(self)} images, but {column_name} has shape {values.shape}. "
                "Provide one value for each image."
            )
        return list(values.ravel().tolist())


def open_numpy_file(path: Path) -> ArraySource:
    """Return the source for the `.npy` or `.npz` file at `path`, or raise `DataError`."""
    return _open_npz(path) if path.name.lower().endswith(".npz") else _open_npy(path)


FORMAT = DataFormat(
    description="an .npz or .npy array",
    open_source=lambda path, files: open_numpy_file(path),
    name_pattern=re.compile(r"\.np[yz]$", re.IGNORECASE),
)


def open_named_arrays(
    path: Path, arrays: Mapping[str, Array], load_array: Callable[[str], Array] | None = None
) -> ArraySource:
    """Return a source for the entry of `arrays` named in `IMAGE_KEYS`, or its only 3D+ array.

    Args:
        path: The file, or a display name for in-memory data.
        arrays: The images and their metadata columns, by name.
        load_array: Loads the images by name, instead of `arrays[name]`.

    Raises:
        DataError: If there is no such array, or several.
    """
    load_array = load_array or arrays.__getitem__
    names_by_key = {name.lower(): name for name in arrays}
    candidates = [names_by_key[key] for key in IMAGE_KEYS if key in names_by_key][:1]
    candidates = candidates or [name for name in arrays if load_array(name).ndim >= 3]
    if len(candidates) != 1:
        raise DataError(
            f"{path} contains the arrays {', '.join(arrays)}. Name the image array `images`, and "
            "any label array `labels`."
        )
    return ArraySource(path, load_array(candidates[0]), arrays)


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read the `.npy` header from `file`, and return (shape, is_fortran_order, dtype)."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _open_npy(path: Path) -> ArraySource:
    with wrap_errors(f"{path} cannot be read", "Save the images with numpy.save.", DataError):
        return ArraySource(path, np.load(path, mmap_mode="r"), columns={}).enable_change_detection()


def _open_npz(path: Path) -> ArraySource:
    with wrap_errors(f"{path} cannot be read", _NPZ_HINT, DataError):
        arrays = np.lib.npyio.NpzFile(path)  # type: ignore[arg-type]
        archive = arrays.zip
        assert archive
        check_zip_archive(archive, path)

        def load_array(name: str) -> Array:
            info = archive.getinfo(f"{name}.npy")
            if info.compress_type == zipfile.ZIP_STORED and info.file_size > MMAP_THRESHOLD_BYTES:
                return _mmap_npz_entry(path, info)
            return arrays[name]

        source = open_named_arrays(path, arrays, load_array)
        if path.stat().st_size > MMAP_THRESHOLD_BYTES:
            source.enable_change_detection()
        return source


def _mmap_npz_entry(path: Path, info: zipfile.ZipInfo) -> Array:
    """Return a memory map of the uncompressed entry `info` of the `.npz` file at `path`."""
    with path.open("rb") as file:
        file.seek(info.header_offset)
        field_lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        start = info.header_offset + _ZIP_LOCAL_HEADER.size + sum(field_lengths)
        file.seek(start)
        shape, is_fortran_order, dtype = read_npy_header(file)
        header_size = file.tell() - start
    content = np.memmap(path, np.uint8, "r", start, info.file_size).data
    if zlib.crc32(content) != info.CRC:
        raise DataError(
            f"{path} is corrupt: the checksum of {info.filename} does not match. "
            f"{CORRUPT_FILE_HINT}"
        )
    values = np.frombuffer(content, dtype, offset=header_size)
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def _is_one_hot(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())
