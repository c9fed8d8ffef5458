"""File system helpers: SHA-256 digests, bounded reads, atomic writes and directory traversal."""

import errno
import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ganaudit.runtime.errors import DataError, ResourceError

_NO_SPACE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_NO_ACCESS_ERRNOS = {
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENOENT,
}


def compute_digest(*parts: bytes | memoryview | str) -> str:
    """Return the SHA-256 of `parts`. Each is hashed separately, so boundaries affect the result."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_bytes_digest(content: bytes) -> str:
    """Return the SHA-256 of `content`, equal to `compute_file_digest` of a file containing it."""
    return hashlib.sha256(content).hexdigest()


def compute_source_digest(content: bytes) -> str:
    """Return the SHA-256 of the source code `content`, with line endings normalised to LF."""
    return compute_bytes_digest(content.replace(b"\r\n", b"\n"))


def compute_checkpoint_digest(path: Path) -> str:
    """Return the digest of the checkpoint at `path`, including any ONNX external data file."""
    if path.suffix.lower() == ".onnx" and (data_path := get_onnx_data_path(path)).is_file():
        return compute_digest(compute_file_digest(path), compute_file_digest(data_path))
    return compute_file_digest(path)


def get_onnx_data_path(model_path: Path) -> Path:
    """Return the external weights path that torch's ONNX exporter uses for `model_path`."""
    return model_path.with_name(f"{model_path.name}.data")


def read_bounded_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, or raise `DataError` if it exceeds `max_bytes`."""
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise DataError(
            f"{path} exceeds the limit of {max_bytes >> 20:,} MiB. Check that the path is correct."
        )
    return content


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` as UTF-8, flush it to disk, and atomically replace `path`.

    Raises:
        ResourceError: If the disk is full or the directory is not writable.
    """
    with (
        handle_write_errors(path),
        write_file_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def handle_write_errors(
    target: object,
    space_fix: str = ("Free space on that disk, or write to another disk."),
    access_fix: str = ("Grant write permission, or write to another directory."),
) -> Iterator[None]:
    """Convert disk-full and permission errors on `target` to a `ResourceError`.

    Args:
        target: The path or description that the message names.
        space_fix: The advice if the disk is full.
        access_fix: The advice if the target is not writable.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRNOS | _NO_ACCESS_ERRNOS:
            raise
        fix = space_fix if error.errno in _NO_SPACE_ERRNOS else access_fix
        raise ResourceError(f"{target} cannot be written ({error.strerror}). {fix}") from error


def restrict_permissions_to_owner(path: Path) -> None:
    """Remove all group and other permissions from `path`."""
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        path.chmod(mode & stat.S_IRWXU)


def walk_files(
    directory: Path, include_ignored: bool = False, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield every file under `directory`, depth first and sorted by name, following symlinks.

    Args:
        directory: The root of the traversal.
        include_ignored: Whether to include entries for which `is_ignored_name` is true.
        ancestors: The resolved parent directories, passed in recursion to break symlink cycles.
    """
    ancestors |= {directory.resolve()}
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_ignored_name(entry.name) and not include_ignored:
            continue
        path = Path(entry)
        if not entry.is_dir():
            yield path
        elif path.resolve() not in ancestors:
            yield from walk_files(path, include_ignored, ancestors)


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is a hidden file or a metadata directory of an OS or a tool."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_cwd_inside(path: Path | None) -> bool:
    """Return whether the working directory is within directory `path`, or contains file `path`."""
    if path is None:
        return False
    if path.is_file():
        return Path.cwd() == path.parent.resolve()
    return Path.cwd().is_relative_to(path.resolve())


def get_default_output_directory(kind: Literal["track", "diagnosis"], run: Path) -> Path:
    """Return the default output directory of `track` or `diagnose` for the run directory `run`.

    It includes the run's whole relative path, because many run directories share a name such as
    `checkpoints`.
    """
    run = run.resolve()
    cwd = Path.cwd()
    return Path(f"ganaudit-{kind}", run.relative_to(cwd) if run.is_relative_to(cwd) else run.name)
