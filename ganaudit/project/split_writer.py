"""Write splits to disk atomically, in formats that both training code and the lock can read."""

import csv
import json
import logging
import os
import re
import shutil
import unicodedata
import uuid
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib import format as npy

from ganaudit.data.source import ImageSource, normalize_column_name
from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.errors import DataError
from ganaudit.runtime.files import handle_write_errors
from ganaudit.runtime.formatting import escape_csv_cell
from ganaudit.runtime.progress import ProgressCallback

logger = logging.getLogger(__name__)

_STAGING_PREFIX = ".splitting-"
_STAGING_LOCK_FILE = ".busy"  # locked while the directory is in use; released if the process dies

_UNSAFE_NAME_PATTERN = (
    r"[/\\\x00-\x1f\ud800-\udfff]|^[.\s]|\s$|^(?=__MACOSX$|__pycache__$|@eaDir$|$)"
    + (r'|[<>:"|?*]|\.$' if os.name == "nt" else "")
)
_MAX_NAME_BYTES = 240  # leaves room for a counter and a suffix
_READ_BATCH_SIZE = 64


@contextmanager
def create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a hidden directory that is renamed to `output_directory` if the block succeeds."""
    staging_name = f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    staging_directory = output_directory.resolve().with_name(staging_name)
    splits_directory = staging_directory / "splits"
    with handle_write_errors(output_directory):
        staging_directory.mkdir(mode=0o700, parents=True)
    try:
        with FileLock(staging_directory / _STAGING_LOCK_FILE):
            splits_directory.mkdir()
            yield splits_directory
            if output_directory.exists():
                output_directory.rmdir()  # fails if it is no longer empty
            splits_directory.rename(output_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def remove_stale_staging_directories(output_directory: Path) -> None:
    """Delete the staging directories of terminated processes, which may contain holdout images.

    The parent of `output_directory` and the working directory are searched.
    """
    for parent in {output_directory.resolve().parent, Path.cwd()}:
        for directory in parent.glob(f"{_STAGING_PREFIX}*/"):
            if re.fullmatch(r"[0-9a-f]{32}", directory.name.removeprefix(_STAGING_PREFIX)):
                # PermissionError: it belongs to another user, in a shared directory.
                with (
                    suppress(Timeout, PermissionError),
                    FileLock(directory / _STAGING_LOCK_FILE, timeout=0),
                ):
                    logger.info("Removing the abandoned staging directory %s", directory)
                    shutil.rmtree(directory, ignore_errors=True)


def write_splits(
    source: ImageSource,
    split_names: Array,
    directory: Path,
    group_column: str | None,
    advance: ProgressCallback,
) -> dict[str, Path]:
    """Write each split as a directory of the original image files, or as an `.npz` file.

    The `.npz` format is used if `source` contains arrays instead of encoded images. The images keep
    their order.

    Args:
        source: The unsplit data.
        split_names: The name of each image's split, in the order of `source`.
        directory: The directory to write into.
        group_column: The name of a column to copy, if the images are grouped.
        advance: Receives one step per image.

    Returns:
        The path of each split, by name.

    Raises:
        DataError: If the images are arrays that differ in shape or dtype.
    """
    source.set_read_order(np.arange(len(source)))
    group_columns = {group_column: source.get_column(group_column)} if group_column else {}
    indices_by_split = {
        name: np.flatnonzero(split_names == name) for name in np.unique(split_names).tolist()
    }
    if source.read_encoded_image(0):
        file_names = _copy_image_files(source, split_names, directory, advance)
        _write_metadata_tables(source, indices_by_split, directory, file_names, group_columns)
        return {name: directory / name for name in indices_by_split}

    columns = ({} if source.labels is None else {"labels": source.labels}) | group_columns
    columns = {key: _convert_integer_strings(values) for key, values in columns.items()}
    paths = {}
    for name, indices in indices_by_split.items():
        arrays = {"original": indices} | {key: values[indices] for key, values in columns.items()}
        paths[name] = directory / f"{name}.npz"
        _write_npz(source, indices, arrays, paths[name], advance)
    return paths


def _convert_integer_strings(values: Array) -> Array:
    """Return the strings in `values` as int64 if all are integers, and otherwise unchanged."""
    is_integer = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in np.unique(values))
    return values.astype(np.int64) if is_integer else values


def _write_npz(
    source: ImageSource,
    indices: IndexArray,
    columns: dict[str, Array],
    path: Path,
    advance: ProgressCallback,
) -> None:
    """Write the images of `source` at `indices`, and `columns`, to the `.npz` file `path`.

    The images are written in batches, because they may exceed the available memory.
    """
    [first_image] = source.read_images(indices[:1])
    image_shape = first_image.shape[:2] if first_image.shape[2] == 1 else first_image.shape
    header = {
        "descr": npy.dtype_to_descr(first_image.dtype),
        "fortran_order": False,
        "shape": (len(indices), *image_shape),
    }
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as file:
            npy.write_array_header_1_0(file, header)
            for start in range(0, len(indices), _READ_BATCH_SIZE):
                batch = indices[start : start + _READ_BATCH_SIZE]
                for image in source.read_images(batch):
                    if image.shape != first_image.shape or image.dtype != first_image.dtype:
                        raise DataError(
                            f"The images of {source.path} differ in size or dtype: expected "
                            f"{first_image.shape} {first_image.dtype}, got {image.shape} "
                            f"{image.dtype}. Save them as image files, not arrays."
                        )
                    file.write(image.tobytes())
                advance(len(batch))
        for name, values in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, values, allow_pickle=False)


def _copy_image_files(
    source: ImageSource, split_names: Array, directory: Path, advance: ProgressCallback
) -> list[str]:
    """Copy the images of `source` to `directory/SPLIT/CLASS/`, the layout of `ImageFolder`.

    Returns:
        Each image's new path, relative to its split's directory.
    """
    original_names = source.files or [f"{index:08}" for index in range(len(source))]
    if source.labels is None:
        is_nested = all("/" in name for name in original_names)
        subdirectories = ["images" if is_nested else ""] * len(source)
    else:
        class_names = np.unique(source.labels).tolist()
        directory_names = _deduplicate_names(map(_sanitize_name, class_names))
        directory_by_class = dict(zip(class_names, directory_names, strict=True))
        subdirectories = [directory_by_class[label] for label in source.labels.tolist()]
    for split_name, subdirectory in set(zip(split_names.tolist(), subdirectories, strict=True)):
        (directory / split_name / subdirectory).mkdir(parents=True, exist_ok=True)

    file_names = []
    for index, stem in enumerate(_generate_unique_stems(subdirectories, original_names)):
        encoded_image = source.read_encoded_image(index)
        assert encoded_image  # a source has encoded files for all images or for none
        suffix, content = encoded_image
        (directory / split_names[index] / (stem + suffix)).write_bytes(content)
        file_names.append(stem + suffix)
        advance(1)
    return file_names


def _generate_unique_stems(
    subdirectories: list[str], original_names: Sequence[str]
) -> Iterator[str]:
    """Return a unique path in `subdirectories`, without a suffix, for each of `original_names`.

    Stems are preserved. Colliding stems are prefixed with their original parent directories.
    """
    paths = list(zip(subdirectories, map(PurePosixPath, original_names), strict=True))
    stem_counts = Counter((subdirectory, path.stem.casefold()) for subdirectory, path in paths)
    stems = []
    for subdirectory, path in paths:
        prefixes = []
        if stem_counts[subdirectory, path.stem.casefold()] > 1:
            prefixes = [part for part in path.parts[:-1] if part != subdirectory]
        name = _sanitize_name("_".join([*prefixes, path.stem]))
        stems.append(PurePosixPath(subdirectory, name).as_posix())
    return _deduplicate_names(stems)


def _sanitize_name(name: str) -> str:
    """Return `name` as one valid, non-hidden path component of at most `_MAX_NAME_BYTES` bytes."""
    safe_name = re.sub(_UNSAFE_NAME_PATTERN, "_", name)
    return safe_name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def _deduplicate_names(names: Iterable[str]) -> Iterator[str]:
    """Yield `names` with a counter appended to duplicates, ignoring case and Unicode form."""
    counts = Counter[str]()
    for name in names:
        while counts[key := unicodedata.normalize("NFC", name).casefold()]:
            counts[key] += 1
            name = f"{name}-{counts[key]}"
        counts[key] = 1
        yield name


def _write_metadata_tables(
    source: ImageSource,
    indices_by_split: dict[str, IndexArray],
    directory: Path,
    file_names: list[str],
    group_columns: dict[str, Array],
) -> None:
    """Write `metadata.csv` for each split in `directory`: file name, label, original name, group.

    If a spreadsheet would interpret a value as a formula, `metadata.jsonl` is written instead,
    because escaping the value would change it.
    """
    columns = {"file_name": file_names}
    if source.labels is not None:
        columns["label"] = source.labels.tolist()
    columns["original"] = [source.get_image_name(index) for index in range(len(source))]
    for name, values in group_columns.items():
        columns[normalize_column_name(name)] = values.tolist()
    use_csv = all(escape_csv_cell(cell) == cell for cell in set(columns).union(*columns.values()))

    for split_name, indices in indices_by_split.items():
        rows = ({key: cells[index] for key, cells in columns.items()} for index in indices.tolist())
        path = directory / split_name / ("metadata.csv" if use_csv else "metadata.jsonl")
        with path.open("w", encoding="utf-8", newline="") as file:
            if use_csv:
                writer = csv.DictWriter(file, list(columns), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
