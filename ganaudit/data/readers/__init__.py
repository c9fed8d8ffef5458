"""The registry of data formats, and `open_source`, which selects the reader for an input.

To add a file format, write a module in this package that defines a `DataFormat` (`idx.py` is the
shortest example), and add it to `DATA_FORMATS`. A directory of image files and in-memory data have
no file name to match, so `open_source` selects their readers directly.
"""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ganaudit.data.readers import archive, arrays, cifar, idx, parquet
from ganaudit.data.readers.directory import (
    ImageFileSource,
    list_directory_entries,
    reject_dicom_content,
    reject_medical_volumes,
)
from ganaudit.data.readers.memory import open_in_memory_data
from ganaudit.data.source import DataFormat, ImageSource
from ganaudit.runtime.errors import DataError
from ganaudit.schema.option_types import DataInput, InMemoryData, normalize_data_input

logger = logging.getLogger(__name__)

DATA_FORMATS: tuple[DataFormat, ...] = (
    archive.FORMAT,
    parquet.FORMAT,
    arrays.FORMAT,
    idx.FORMAT,
    cifar.FORMAT,
)

MAX_PREVIEW_IMAGES = 99  # a directory with more image files is a data set, not previews of one

_ARCHIVED_WEIGHTS_NAME = re.compile(
    r"\.(pth?|ckpt|pkl|safetensors|onnx|keras|h5|bin|model)\.(zip|tar|tgz)", re.IGNORECASE
)
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|holdout|tuning)(?:ing|id|idation)?(?![a-z])")


def open_source(
    data: DataInput | ImageSource, display_name: str = "the data in memory"
) -> ImageSource:
    """Return an `ImageSource` for `data`, using the reader for its format.

    Args:
        data: A file, a directory, a glob pattern of shards, in-memory data, or an open source.
        display_name: The name of in-memory data in messages.

    Raises:
        DataError: If the data is missing, corrupt, ambiguous or in an unsupported format.
    """
    if isinstance(data, ImageSource):
        return data
    data_input = normalize_data_input(data)
    if isinstance(data_input, InMemoryData):
        source = open_in_memory_data(data_input.images, Path(display_name))
    elif data_input.is_dir():
        source = _open_directory(data_input)
    elif data_input.exists():
        source = _open_file(data_input)
    else:
        files = [path for path in expand_glob(data_input) if path.is_file()]
        if not files:
            raise DataError(f"{data_input} does not exist. {_describe_supported_formats()}")
        source = _open_shards(data_input, files)
    logger.debug("Opened %s with %s: %d images", source.path, type(source).__name__, len(source))
    return source


def detect_format(path: Path) -> DataFormat | None:
    """Return the `DataFormat` that the file name of `path` unambiguously matches, or None."""
    if _ARCHIVED_WEIGHTS_NAME.search(path.name):
        return None
    return next((entry for entry in DATA_FORMATS if entry.matches_name(path)), None)


def is_shard(path: Path) -> bool:
    """Return whether `path` is in a format that supports sharding across several files."""
    data_format = detect_format(path)
    return bool(data_format and data_format.shard_description)


def expand_glob(path: Path) -> list[Path]:
    """Return `[path]` if it exists, and otherwise its sorted matches as a glob pattern."""
    return [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207


def _open_file(path: Path) -> ImageSource:
    if detected_format := detect_format(path):
        return detected_format.open_source(path, [path])
    for data_format in DATA_FORMATS:
        pattern = data_format.ambiguous_name_pattern
        if pattern and pattern.search(path.name):
            return data_format.open_source(path, [path])
    reject_medical_volumes(path, [path.name])
    with path.open("rb") as file:
        reject_dicom_content(path, file.read(256))
    raise DataError(
        f"{path} is not in a supported data set format. {_describe_supported_formats()}"
    )


def _open_directory(path: Path) -> ImageSource:
    """Return the source for directory `path`: shards, CIFAR training batches or image files."""
    entries = list_directory_entries(path)
    image_count = sum(entry.is_image for entry in entries)
    if image_count > MAX_PREVIEW_IMAGES:
        return ImageFileSource(path, entries)

    other_files = [path / entry.name for entry in entries if not entry.is_image]
    shards = [file for file in other_files if is_shard(file)]
    if shards and image_count:
        raise DataError(
            f"{path} is ambiguous: it contains both {image_count} images and archives such as "
            f"{shards[0].name}. Remove the images or the archives, or select the archives by a "
            "glob pattern."
        )
    if shards:
        _require_single_split(path, shards)
        return _open_shards(path, shards)
    batches = [file for file in other_files if cifar.is_training_batch(file)]
    if not image_count and len({file.parent for file in batches}) == 1:
        return cifar.open_cifar(path, batches)
    return ImageFileSource(path, entries)


def _open_shards(path: Path, files: Sequence[Path]) -> ImageSource:
    """Open `files`, which the directory or glob pattern `path` selects, as one data set."""
    descriptions = []
    for data_format in DATA_FORMATS:
        if not data_format.shard_description:
            continue
        if all(data_format.matches_name(file, allow_ambiguous=True) for file in files):
            return data_format.open_source(path, files)
        descriptions.append(data_format.shard_description)
    raise DataError(
        f"{path} matches {len(files):,} files, from {files[0].name} to {files[-1].name}. Shards "
        f"must have the same format: {_format_alternatives(descriptions)}."
    )


def _require_single_split(directory: Path, shards: Sequence[Path]) -> None:
    """Raise `DataError` if the `shards` in `directory` belong to more than one split."""
    example_by_split = {}
    for shard in shards:
        name = shard.relative_to(directory).as_posix()
        if split := tuple(_SPLIT_NAME.findall(name.lower())):
            example_by_split[split] = name
    if len(example_by_split) > 1:
        first_name, second_name, *_ = example_by_split.values()
        pattern = directory / re.sub("[0-9][^./]*", "*", second_name)
        raise DataError(
            f"{directory} contains the shards of several splits, such as {first_name} and "
            f"{second_name}. Select one split by a quoted glob pattern: '{pattern}'."
        )


def _describe_supported_formats() -> str:
    descriptions = [data_format.description for data_format in DATA_FORMATS]
    return f"Pass {_format_alternatives(['a directory of images', *descriptions])}."


def _format_alternatives(descriptions: Sequence[str]) -> str:
    return f"{', '.join(descriptions[:-1])}, or {descriptions[-1]}"
