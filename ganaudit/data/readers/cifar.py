"""Reader for CIFAR-10 and CIFAR-100 batches, binary or pickled. No pickled code is executed."""

import math
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ganaudit.data.readers.arrays import ArraySource
from ganaudit.data.source import CORRUPT_FILE_HINT, DataFormat
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import DataError, wrap_errors

_BATCH_NAME = re.compile(r"^(data_batch_\d+|test_batch|train|test)(\.bin)?$")
_IMAGE_SHAPE = (3, 32, 32)
_COLUMNS_BY_PICKLE_KEY = {
    "labels": "label",
    "fine_labels": "fine_label",
    "coarse_labels": "coarse_label",
}
_CLASS_NAME_FILES = {
    "label": "batches.meta.txt",
    "fine_label": "fine_label_names.txt",
    "coarse_label": "coarse_label_names.txt",
}
_NUMPY_GLOBAL = re.compile(r"numpy(\.[\w.]+)? (_reconstruct|_frombuffer|ndarray|dtype|scalar)")


def open_cifar(path: Path, files: Sequence[Path]) -> ArraySource:
    """Open the batch `files` as one data set, with the class names from their meta file.

    Raises:
        DataError: If a batch is corrupt, or its pickle refers to anything but numpy arrays.
    """
    with wrap_errors(f"{path} cannot be read as CIFAR batches", CORRUPT_FILE_HINT, DataError):
        batches = [
            _read_binary_batch(file) if file.suffix else _read_pickled_batch(file) for file in files
        ]
        arrays = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
        images = arrays.pop("data").reshape(-1, *_IMAGE_SHAPE)
        return ArraySource(path, images, arrays, _read_class_names(files[0].parent))


FORMAT = DataFormat(
    description="a CIFAR batch",
    open_source=open_cifar,
    ambiguous_name_pattern=_BATCH_NAME,
    shard_description="CIFAR batches",
)


def is_training_batch(path: Path) -> bool:
    return bool(_BATCH_NAME.search(path.name)) and "test" not in path.name


def _read_binary_batch(path: Path) -> dict[str, Array]:
    """Return the pixel array and label arrays of the binary CIFAR batch at `path`.

    Each record has one label byte (CIFAR-10) or two (CIFAR-100), followed by the pixels.
    """
    label_columns = ["label"] if "batch" in path.name else ["coarse_label", "fine_label"]
    records = np.fromfile(path, np.uint8).reshape(-1, len(label_columns) + math.prod(_IMAGE_SHAPE))
    labels = {name: records[:, index] for index, name in enumerate(label_columns)}
    return {"data": records[:, len(label_columns) :], **labels}


def _read_pickled_batch(path: Path) -> dict[str, Array]:
    batch = _load_pickle(path)
    labels = {
        column_name: _rebuild_array(batch[key])
        for key, column_name in _COLUMNS_BY_PICKLE_KEY.items()
        if key in batch
    }
    return {"data": _rebuild_array(batch["data"]), **labels}


def _read_class_names(directory: Path) -> dict[str, list[str]]:
    """Return the class names of each label column, from the meta files in `directory`."""
    class_names = {
        column_name: (directory / file_name).read_text(encoding="utf-8").split()
        for column_name, file_name in _CLASS_NAME_FILES.items()
        if (directory / file_name).is_file()
    }
    for path in filter(Path.is_file, (directory / "batches.meta", directory / "meta")):
        for key, names in _load_pickle(path).items():
            if key.endswith("_names"):
                class_names[key.removesuffix("_names")] = [_decode_text(name) for name in names]
    return class_names


class _DeferredNumpyCall:
    """A pickled numpy call, recorded but not executed: numpy does not validate its arguments."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only built-in containers, bytes, and numpy arrays as `_DeferredNumpyCall`."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 stores bytes
            return lambda text, _: str.encode(text, "latin-1")
        if _NUMPY_GLOBAL.fullmatch(f"{module} {name}"):
            return lambda *arguments: _DeferredNumpyCall(*arguments)
        raise pickle.UnpicklingError(f"the pickle references {module}.{name}, which is not allowed")


def _load_pickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _RestrictedUnpickler(file, encoding="bytes").load()
    if not isinstance(content, dict):
        raise DataError(
            f"{path} is not a CIFAR batch: expected a dict of arrays, got {type(content).__name__}."
        )
    return {_decode_text(key): value for key, value in content.items()}


def _decode_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _rebuild_array(value: Any) -> Array:
    """Return the array for `value`, an unpickled list or a `_DeferredNumpyCall`."""
    if isinstance(value, list):
        items = [
            _rebuild_array(item) if isinstance(item, _DeferredNumpyCall) else item for item in value
        ]
        return np.array(items)
    if value.state:  # numpy's _reconstruct
        _, shape, dtype_call, is_fortran_order, content = value.state
    elif len(value.arguments) == 2:  # numpy's scalar
        dtype_call, content = value.arguments
        shape = ()
        is_fortran_order = False
    else:  # numpy's _frombuffer
        content, dtype_call, shape, order = value.arguments[:4]
        is_fortran_order = order == "F"
    byte_order = _decode_text(dtype_call.state[1])
    dtype = np.dtype(byte_order + _decode_text(dtype_call.arguments[0]))
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran_order else "C")
