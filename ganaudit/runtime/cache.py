"""The content-addressed disk cache: a private directory with a size limit and LRU eviction.

Every entry is verified against a checksum, so a deleted or corrupted entry is only a cache miss.
GANAUDIT_CACHE may name a directory that also contains other files. Only files whose paths match
`_ENTRY_PATH` are counted or deleted.

numpy is imported on first use, so that `ganaudit cache` starts quickly.
"""

import io
import logging
import math
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from platformdirs import user_cache_path
from pydantic import ByteSize, TypeAdapter

from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import (
    compute_digest,
    compute_file_digest,
    handle_write_errors,
    restrict_permissions_to_owner,
    write_file_atomically,
)
from ganaudit.runtime.version import __version__

if TYPE_CHECKING:
    from ganaudit.runtime.arrays import Array

logger = logging.getLogger(__name__)

# Each namespace is a subdirectory of the cache.
Namespace = Literal[
    "catalogues",
    "classifiers",
    "downstream",
    "features",  # the CI examples persist this one between jobs, so it must contain no pixels
    "graphs",
    "grids",
    "heads",
    "maths",
    "readings",
    "samples",
    "sketches",
    "surveys",
    "timm",
    "weights",
]
NAMESPACES: tuple[Namespace, ...] = get_args(Namespace)
DEFAULT_SIZE_LIMIT = "20GiB"

# Within a namespace: an entry, its checksum, or the temporary file of a killed process. Pretrained
# weights have other names and are never evicted, because an offline user may have copied them here.
_ENTRY_PATH = re.compile(r"([0-9a-f]{2}/)?([0-9a-f]{64}|\.[0-9a-f]{32})(\.\w+)*")
_WRITE_TIMEOUT_NS = 60 * 10**9  # a temporary file that is idle for longer was abandoned
_CHECKSUM_LENGTH = 64  # hexadecimal digits
# Eviction lists the whole cache, which is slow. It leaves this fraction of the limit free, and runs
# again once the process has written that much.
_EVICTION_HEADROOM = 0.1


class CacheEntry(NamedTuple):
    """A file in the cache. Entries sort from least to most recently used."""

    last_use_ns: int
    size: int
    namespace: Namespace
    path: Path


@dataclass
class _CacheState:
    """The root, size limit and eviction counter of an initialised cache directory."""

    root: Path
    size_limit: int
    bytes_since_eviction: float = math.inf  # so that the first write triggers an eviction

    def record_write(self, path: Path) -> None:
        """Add the size of `path` to the counter, and evict entries if it exceeds the headroom."""
        with suppress(FileNotFoundError):  # another process may evict it
            entry_size = path.stat().st_size
            self.bytes_since_eviction += entry_size
            if self.bytes_since_eviction > _EVICTION_HEADROOM * self.size_limit:
                self.bytes_since_eviction = 0
                evict_entries(int((1 - _EVICTION_HEADROOM) * self.size_limit), protected_path=path)


_open_caches: dict[Path, _CacheState] = {}
_key_scope = ""


def get_or_compute_arrays(
    namespace: Namespace, key: str, compute: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    """Return the arrays cached under `key`. On a miss, call `compute` and cache its result."""
    arrays = load_cached_arrays(namespace, key)
    if arrays is None:
        arrays = compute()
        save_cached_arrays(namespace, key, arrays)
    return arrays


def load_cached_arrays(namespace: Namespace, key: str) -> dict[str, Array] | None:
    """Return the arrays cached under `key`, or None if the entry is missing or corrupted."""
    import numpy as np

    path = _get_entry_path(namespace, key)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    buffer = io.BytesIO(content)
    checksum = buffer.read(_CHECKSUM_LENGTH)
    if checksum != compute_digest(memoryview(content)[_CHECKSUM_LENGTH:]).encode():
        logger.debug("Ignoring the corrupted cache entry %s", path)
        return None
    _update_mtime(path)
    names = np.load(buffer).tolist()
    return {name: np.load(buffer) for name in names}


def save_cached_arrays(namespace: Namespace, key: str, arrays: dict[str, Array]) -> None:
    """Cache `arrays` under `key`.

    The file contains a checksum, the array names, and each array in `.npy` format. It is not an
    `.npz`, whose checksums detect neither a corrupted shape nor a missing array.
    """
    import numpy as np

    payload = io.BytesIO()
    for array in [np.array([*arrays]), *arrays.values()]:
        np.save(payload, array, allow_pickle=False)
    path = _get_entry_path(namespace, key)
    with write_entry(namespace, path) as temporary_path, temporary_path.open("wb") as file:
        file.write(compute_digest(payload.getbuffer()).encode())
        file.write(payload.getbuffer())


def get_or_create_file(namespace: Namespace, name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of the cached file `name`. If missing or corrupted, `write` creates it."""
    directory = _open_cache().root / namespace
    path = directory / name
    checksum_path = directory / f"{name}.sha256"
    with suppress(OSError):
        if checksum_path.read_bytes() == compute_file_digest(path).encode():
            _update_mtime(path, checksum_path)
            return path
    logger.debug("Creating the cached file %s", path)
    with write_entry(namespace, path) as temporary_path:
        write(temporary_path)
        checksum_path.write_text(compute_file_digest(temporary_path))
    return path


@contextmanager
def write_entry(namespace: Namespace, path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces the entry `path` if the block succeeds.

    Raises:
        ResourceError: If the cache's disk is full or not writable.
    """
    cache = _open_cache()
    with handle_cache_write_errors():
        (cache.root / namespace).mkdir(mode=0o700, exist_ok=True)
        with write_file_atomically(path) as temporary_path:
            yield temporary_path
    cache.record_write(path)


def compute_code_digest(*modules: ModuleType) -> str:
    """Return a digest of the source of `modules`. A package includes all of its submodules.

    Including it in a cache key invalidates the entry whenever that code changes.
    """
    paths: list[Path] = []
    for module in modules:
        if hasattr(module, "__path__"):
            for directory in module.__path__:
                paths += Path(directory).rglob("*.py")
        else:
            paths.append(Path(str(module.__file__)))
    return compute_digest(*sorted(compute_digest(path.name, path.read_bytes()) for path in paths))


def set_key_scope(scope: str) -> None:
    """Include `scope` in array cache keys, so that processes with other scopes share no entries.

    A cache hit shortens an audit, and that timing must not reveal another project's images.
    """
    global _key_scope
    _key_scope = scope


def get_cache_root() -> Path:
    """Return the cache directory: GANAUDIT_CACHE, or else the platform's user cache directory."""
    return Path(os.environ.get("GANAUDIT_CACHE") or user_cache_path("ganaudit")).expanduser()


def get_size_limit() -> int:
    """Return GANAUDIT_CACHE_LIMIT in bytes, or raise `ConfigurationError` if it is invalid."""
    text = os.environ.get("GANAUDIT_CACHE_LIMIT") or DEFAULT_SIZE_LIMIT
    try:
        if not re.fullmatch(r"\s*[\d.]+\s*\w*\s*", text):  # pydantic would parse 1,5GB as 1 byte
            raise ValueError(text)
        return int(TypeAdapter(ByteSize).validate_python(text.strip()))
    except ValueError:
        raise ConfigurationError(
            f"GANAUDIT_CACHE_LIMIT is {text!r}, which is not a valid size. Use a value such as "
            "500MB or 20GiB."
        ) from None


def create_private_root() -> Path:
    """Create the cache directory with owner-only permissions, and return its path.

    The cache contains thumbnails of the holdout. If the root also contains other files, as /tmp
    does, only the namespaces are restricted.
    """
    root = get_cache_root()
    with handle_cache_write_errors():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        children = list(root.iterdir())
        namespace_directories = [child for child in children if child.name in NAMESPACES]
        for directory in namespace_directories:
            restrict_permissions_to_owner(directory)
        if len(namespace_directories) == len(children):
            with suppress(PermissionError):  # another user owns it, as with a mounted volume
                restrict_permissions_to_owner(root)
    return root


def handle_cache_write_errors() -> AbstractContextManager[None]:
    """Return a `handle_write_errors` context whose messages name the cache's settings."""
    return handle_write_errors(
        f"The cache in {get_cache_root()}",
        space_fix="Free space (`ganaudit cache --clear` empties the cache), lower "
        "GANAUDIT_CACHE_LIMIT, or set GANAUDIT_CACHE to a directory on another disk.",
        access_fix="Set GANAUDIT_CACHE to a directory that you own and can write to.",
    )


def list_entries() -> Iterator[CacheEntry]:
    """Yield a `CacheEntry` for every evictable file in the cache."""
    for namespace in NAMESPACES:
        directory = get_cache_root() / namespace
        for path in [*directory.glob("*"), *directory.glob("[0-9a-f][0-9a-f]/*")]:
            if not _ENTRY_PATH.fullmatch(path.relative_to(directory).as_posix()):
                continue
            with suppress(FileNotFoundError):  # another process may evict it
                status = path.lstat()
                if stat.S_ISREG(status.st_mode):
                    yield CacheEntry(
                        last_use_ns=status.st_mtime_ns,
                        size=status.st_size,
                        namespace=namespace,
                        path=path,
                    )


def evict_entries(target_size: int, protected_path: Path | None = None) -> int:
    """Delete least recently used entries down to `target_size`, and return the bytes freed.

    Args:
        target_size: The number of bytes that may remain.
        protected_path: An entry to keep, because the caller is about to open it.
    """
    entries = sorted(list_entries())
    excess_bytes = sum(entry.size for entry in entries) - target_size
    freed_bytes = 0
    with handle_cache_write_errors():
        for entry in entries:
            if freed_bytes >= excess_bytes:
                break
            is_being_written = (
                entry.path.name.startswith(".")
                and time.time_ns() - entry.last_use_ns < _WRITE_TIMEOUT_NS
            )
            if entry.path != protected_path and not is_being_written:
                entry.path.unlink(missing_ok=True)
                freed_bytes += entry.size
    if freed_bytes:
        logger.info("Evicted %d bytes from the cache", freed_bytes)
    return freed_bytes


def _open_cache() -> _CacheState:
    root = get_cache_root()
    if root not in _open_caches or not root.exists():
        _open_caches[root] = _CacheState(root=create_private_root(), size_limit=get_size_limit())
    return _open_caches[root]


def _get_entry_path(namespace: Namespace, key: str) -> Path:
    """Return the path for `key` in `namespace`. It depends on the package version and key scope."""
    name = compute_digest(__version__, _key_scope, key)
    return _open_cache().root / namespace / name[:2] / name


def _update_mtime(*paths: Path) -> None:
    """Set the mtime of `paths` to the current time, for LRU eviction: atime is often disabled."""
    for path in paths:
        with suppress(OSError):
            os.utime(path)
