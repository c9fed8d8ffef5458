"""Select the files of a checkpoint directory that an audit reads, and stream them as a tar archive.

Runs are detected from file names. So an excluded checkpoint is still sent, as an empty placeholder:
the server then sees the layout that a local audit would, and fails if it needs that file.
"""

import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ganaudit.checkpoints.file_types import (
    LUCIDRAINS_CONFIG_FILE,
    TRAINING_OPTIONS_FILE,
    detect_file_type,
    is_saved_by_torch,
)
from ganaudit.checkpoints.layout import CheckpointLayout, read_layout, select_snapshots
from ganaudit.checkpoints.naming import (
    find_run_ids,
    is_discriminator_name,
    is_non_generator_name,
    is_same_run,
)
from ganaudit.data.label_table import LABEL_TABLE_NAMES
from ganaudit.data.readers import MAX_PREVIEW_IMAGES, is_shard, open_source
from ganaudit.diagnosis.loading import read_log_files
from ganaudit.diagnosis.log_formats import get_log_format
from ganaudit.runtime.errors import AuditError, CheckpointError

FileKind = Literal[
    "safetensors",
    "torch",  # readable by the restricted loader
    "onnx",
    "samples",  # an array or an archive
    "image",
    "label_table",
    "metadata",  # training options, or the labels of an IDX array
    "log",
    "unsupported",  # pickles and other frameworks' weights, accepted only as placeholders
]
STATE_DICT_KINDS = ("safetensors", "torch")
MEDIA_TYPE = "application/x-tar"
CHUNK_BYTES = 2**20

_MAX_LOG_BYTES = 2**26  # the most that an audit reads
_TRAINING_STATE_NAME = re.compile(r"(?<![a-z])(opt|optim\w*|sched\w*|scaler|rng)[gd]?(?![a-z])")
_UNUSED_FILES = "code and other files that no audit reads"


def classify_file(path: Path) -> FileKind | None:
    """Return the `FileKind` of `path`. The client and the server both use this classification.

    Returns:
        None for a file that no audit reads, such as code or a config. That case depends only on
        the name, so the file need not exist.
    """
    name = path.name.lower()
    match detect_file_type(path):
        case "weights" if name.endswith(".safetensors"):
            return "safetensors"
        case "weights" if name.endswith(".onnx"):
            return "onnx"
        case "weights" if is_saved_by_torch(path):
            return "torch"
        case "weights" | "unreadable":
            return "unsupported"
        case "array":
            return "samples"
        case "image":
            return "image"
    if name in LABEL_TABLE_NAMES:
        return "label_table"
    if name == TRAINING_OPTIONS_FILE or re.search(r"labels.idx1", name):
        return "metadata"
    if name == LUCIDRAINS_CONFIG_FILE:
        return "unsupported"
    return "log" if get_log_format(path) else None


def describe_unsafe_file(path: Path) -> str:
    """Return the error message for `path`, a checkpoint in a format that the service rejects."""
    return (
        f"{path} is a pickle, is corrupt, or is in a format that could run code, so the service "
        "does not accept it. Submit the generator's state dict (safetensors or torch.save), an "
        "ONNX file, or samples."
    )


@dataclass(frozen=True)
class UploadManifest:
    """The files of one upload.

    Attributes:
        name: The candidate's name.
        directory: The directory that all other paths are relative to.
        files: The files that are sent with their content.
        excluded: The other files, by the reason for their exclusion.
    """

    name: str
    directory: Path
    files: list[Path]
    excluded: dict[str, list[Path]]

    @property
    def total_bytes(self) -> int:
        return sum((self.directory / path).stat().st_size for path in self.files)

    def iterate_placeholders(self) -> Iterator[Path]:
        """Yield the paths that are sent as empty files.

        Excluded images may be real data, so their names are replaced with numbers, and only enough
        are sent for the server to tell previews from a sample set.
        """
        image_counts = Counter[Path]()
        for reason, paths in self.excluded.items():
            if reason == _UNUSED_FILES:
                continue
            for path in paths:
                if classify_file(self.directory / path) != "image":
                    yield path
                elif image_counts[path.parent] <= MAX_PREVIEW_IMAGES:
                    yield path.with_name(f"{image_counts[path.parent]}.png")
                    image_counts[path.parent] += 1
        if (self.directory / LUCIDRAINS_CONFIG_FILE).exists():
            yield Path(LUCIDRAINS_CONFIG_FILE)


def build_upload_manifest(
    checkpoints: Path, snapshot: str | None, skip: Collection[Path] = ()
) -> UploadManifest:
    """Select the files that a local audit of `checkpoints` would open.

    Args:
        checkpoints: A checkpoint directory or a single file.
        snapshot: The value of `--snapshot`.
        skip: Paths to ignore, such as real data, a lock or earlier cards.

    Raises:
        AuditError: The layout is invalid, or a generator is in a format that the service rejects.
    """
    layout = read_layout(checkpoints, snapshot, (), skip)
    selector = _FileSelector(layout, snapshot)
    files = []
    excluded = defaultdict(list)
    for path in layout.files if checkpoints.is_dir() else _list_related_files(checkpoints):
        if reason := selector.get_exclusion_reason(path):
            excluded[reason].append(path)
        else:
            files.append(path)
    name = checkpoints.resolve().name if checkpoints.is_dir() else checkpoints.name
    return UploadManifest(name=name, directory=layout.directory, files=files, excluded=excluded)


def stream_tar(manifest: UploadManifest) -> Iterator[bytes]:
    """Yield the files of `manifest` as an uncompressed tar archive, in chunks.

    Raises:
        CheckpointError: A file was truncated while it was being read.
    """
    for path in manifest.iterate_placeholders():
        yield _build_tar_header(path, size=0)
    for path in manifest.files:
        source_path = manifest.directory / path
        size = source_path.stat().st_size
        yield _build_tar_header(path, size)
        remaining_bytes = size  # a log may grow during the upload
        with source_path.open("rb") as file:
            while remaining_bytes and (chunk := file.read(min(remaining_bytes, CHUNK_BYTES))):
                remaining_bytes -= len(chunk)
                yield chunk
        if remaining_bytes:
            raise CheckpointError(
                f"{source_path} was truncated during the upload. Submit again after training has "
                "finished writing the file."
            )
        yield bytes(-size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _build_tar_header(path: Path, size: int) -> bytes:
    member = tarfile.TarInfo(path.as_posix())
    member.size = size
    return member.tobuf()


class _FileSelector:
    """Selects the files of a `CheckpointLayout` to upload."""

    def __init__(self, layout: CheckpointLayout, snapshot: str | None) -> None:
        selected = [entry for run in layout.runs for entry, _ in select_snapshots(run, snapshot)]
        self._directory = layout.directory
        self._all_snapshots = {entry.path for run in layout.runs for entry in run}
        self._selected = {entry.path for entry in selected}
        self._generators = [path for path in self._selected if not is_non_generator_name(path.name)]
        self._image_directories = {entry.path for entry in selected if entry.kind == "images"}
        for path in self._image_directories:
            open_source(self._directory / path)  # raises on image files that would be dropped

    def get_exclusion_reason(self, path: Path) -> str | None:
        """Return the category under which `path` is excluded, or None to upload it."""
        kind = classify_file(self._directory / path)
        if kind == "unsupported" and path in self._generators:
            raise CheckpointError(describe_unsafe_file(self._directory / path))
        if path in self._selected:
            is_unused = kind == "unsupported" or (
                kind in STATE_DICT_KINDS and self._is_training_state(path)
            )
            return "discriminators and optimisers" if is_unused else None
        selected_parents = self._selected.intersection(path.parents)
        match kind:
            case "image" if selected_parents & self._image_directories:
                return None
            case "samples" if selected_parents - self._image_directories and is_shard(path):
                return None
            case "label_table" if selected_parents or self._is_possible_class_table(path):
                return None
            case "metadata" if (self._directory / path).is_file():
                return None
            case "log" if self._is_training_log(path):
                return None
            case "label_table" | "metadata" | "log" | None:
                return _UNUSED_FILES
        return "other snapshots" if path in self._all_snapshots else "previews and other outputs"

    def _is_possible_class_table(self, table_path: Path) -> bool:
        """Return whether `table_path` is top-level and could label several image directories.

        Only the server knows whether `cat/` and `dog/` are two runs, or two classes of one run.
        """
        unseeded = [path for path in self._image_directories if not find_run_ids(path.as_posix())]
        return table_path.parent == Path() and len(unseeded) > 1

    def _is_training_state(self, path: Path) -> bool:
        """Return whether `path` is the state dict of a discriminator or an optimiser.

        The name is ambiguous: in `a.pt` to `d.pt`, the last is a generator too. The file size must
        also differ by over 1% from every generator of the same run.
        """
        if not (is_discriminator_name(path.name) or _TRAINING_STATE_NAME.search(path.name.lower())):
            return False
        size = (self._directory / path).stat().st_size
        generator_sizes = [
            (self._directory / generator).stat().st_size
            for generator in self._generators
            if generator.parent == path.parent
            and set(find_run_ids(generator.name)) == set(find_run_ids(path.name))
        ]
        return bool(generator_sizes) and all(
            abs(generator_size - size) > 0.01 * generator_size for generator_size in generator_sizes
        )

    def _is_training_log(self, path: Path) -> bool:
        """Return whether `path` parses as a training log. Other text files could be private."""
        full_path = self._directory / path
        is_inside = full_path.resolve().is_relative_to(self._directory.resolve())
        if not full_path.is_file() or not is_inside or full_path.stat().st_size > _MAX_LOG_BYTES:
            return False
        try:
            return bool(read_log_files(full_path, [full_path], {}))
        except AuditError:
            return False


def _list_related_files(checkpoint: Path) -> list[Path]:
    """Return the file names of `checkpoint` and of the logs and metadata in its directory.

    If other runs share the directory, only logs with the checkpoint's stem are included.
    """
    siblings = sorted(
        path for path in checkpoint.parent.iterdir() if path.is_file() and path != checkpoint
    )
    is_only_run = all(
        is_same_run(path, checkpoint) for path in siblings if path.suffix == checkpoint.suffix
    )
    logs = [
        path
        for path in siblings
        if classify_file(path) == "log" and (is_only_run or path.stem == checkpoint.stem)
    ]
    metadata = [path for path in siblings if classify_file(path) == "metadata"]
    return [Path(path.name) for path in (checkpoint, *logs, *metadata)]
