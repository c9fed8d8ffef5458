"""Reader for IDX, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
from pathlib import Path

import numpy as np

from ganaudit.data.readers.arrays import ArraySource
from ganaudit.data.source import CORRUPT_FILE_HINT, DataFormat, check_compression_ratio
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import DataError, wrap_errors

_DTYPES_BY_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def open_idx(path: Path) -> ArraySource:
    """Return the source for the IDX image file `path`, with labels from any sibling IDX file.

    Raises:
        DataError: If either file is truncated or corrupt.
    """
    images = _read_idx(path)
    labels_path = _find_labels_file(path)
    return ArraySource(path, images, {"labels": _read_idx(labels_path)} if labels_path else {})


FORMAT = DataFormat(
    description="an IDX file such as train-images-idx3-ubyte.gz",
    open_source=lambda path, files: open_idx(path),
    name_pattern=re.compile(r"(images.idx|idx[34])(.ubyte)?(\.gz)?$", re.IGNORECASE),
    ambiguous_name_pattern=re.compile(r"[^.]\.+idx(\.|$)"),  # index files also use this suffix
)


def _find_labels_file(images_path: Path) -> Path | None:
    """Return the IDX label file that corresponds to `images_path`, or None if there is none.

    Its name has `labels` instead of `images`, and `idx1` instead of `idx3`.
    """
    images_name = images_path.name.removesuffix(".gz")
    labels_name = re.sub("(?i)idx[34]", "idx1", images_name)
    labels_name = re.sub("(?i)images(?!.*images)", "labels", labels_name)
    if labels_name == images_name:
        return None
    candidates = [images_path.with_name(labels_name), images_path.with_name(f"{labels_name}.gz")]
    return next(filter(Path.exists, candidates), None)


def _read_idx(path: Path) -> Array:
    with (
        wrap_errors(f"{path} is not a complete IDX file", CORRUPT_FILE_HINT, DataError),
        gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file,
    ):
        dtype_code, axis_count = file.read(4)[2:]
        shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
        dtype = np.dtype(_DTYPES_BY_CODE[dtype_code])
        byte_count = math.prod(shape) * dtype.itemsize
        check_compression_ratio(path.stat().st_size, byte_count, path)
        # Requesting one more byte makes trailing data an error, and makes gzip verify its CRC.
        return np.frombuffer(file.read(byte_count + 1), dtype).reshape(shape)
