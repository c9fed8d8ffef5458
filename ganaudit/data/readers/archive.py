"""Reader for zip and tar archives, including WebDataset shards. Nothing is extracted to disk."""

import json
import posixpath
import re
import tarfile
import threading
import zipfile
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, Self

from ganaudit.data.readers.directory import FileEntry, ImageFileSource, list_directory_entries
from ganaudit.data.source import (
    CORRUPT_FILE_HINT,
    MAX_TABLE_BYTES,
    DataFormat,
    FileChangeDetector,
    MetadataColumns,
    check_compression_ratio,
    check_file_size,
    reject_invalid_items,
)
from ganaudit.runtime.errors import DataError, wrap_errors
from ganaudit.runtime.files import compute_digest, compute_file_digest, is_ignored_name
from ganaudit.runtime.progress import ProgressReporter

_SIDECAR_SUFFIXES = (".cls", ".json")

_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
_GZIP_MAGIC = b"\x1f\x8b"
_NON_TAR_MAGIC = (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\3\4")  # bzip2, xz, zstd, zip

_GZIP_WBITS = 31  # zlib's code for a stream with a gzip header
_GZIP_INPUT_BYTES = 2**14
_GZIP_OUTPUT_BYTES = 2**18
# A random read decompresses half the distance between two seek points, on average. One is added
# after this many members and the minimum distance, or else after the maximum distance.
_SEEK_POINT_MEMBERS = 16
_MIN_SEEK_POINT_BYTES = 2**17
_MAX_SEEK_POINT_BYTES = 2**22


class ArchiveSource(ImageFileSource):
    """The images in one or more archives.

    In WebDataset's layout, `0001.cls` has the label of `0001.jpg`, and `0001.json` its metadata.
    """

    def __init__(self, path: Path, archives: Sequence[Path]) -> None:
        entries = [member for archive in archives for member in list_archive_members(archive)]
        if path.is_dir():  # a label table may be next to the shards
            entries += list_directory_entries(path)
        super().__init__(path, entries)
        self._archives = archives
        self._sidecars = {}
        for entry in self._other_entries:
            container, key = _get_sample_key(entry)
            for suffix in _SIDECAR_SUFFIXES:
                if entry.name.lower() == key.lower() + suffix:
                    self._sidecars[container, key, suffix] = entry
        if self._sidecars:
            self._reject_multi_image_samples()

    def get_image_name(self, row: int) -> str:
        entry = self._image_entries[row]
        return entry.name if len(self._archives) == 1 else f"{entry.container.name}/{entry.name}"

    def compute_storage_digest(self, progress: ProgressReporter) -> str:
        files_digest = self._hash_files(self._archives, compute_file_digest, progress)
        return compute_digest("archives", files_digest)

    def _build_default_columns(self) -> MetadataColumns:
        """Return the keys of the first `.json` sidecar as columns, plus `cls` for `.cls` files."""
        class_entries = self._list_sidecars(".cls")
        json_entries = self._list_sidecars(".json")
        names = list(_read_json_sidecar(next(filter(None, json_entries), None)))
        if any(class_entries) and "cls" not in names:
            names.append("cls")

        @cache
        def read_cells(column_name: str) -> list[Any]:
            if column_name == "cls" and any(class_entries):
                return [
                    entry and entry.read_bytes(MAX_TABLE_BYTES).strip() for entry in class_entries
                ]
            return [_read_json_sidecar(entry).get(column_name) for entry in json_entries]

        return MetadataColumns(
            location=self.path,
            names=names,
            read_cells=read_cells,
            get_image_name=self.get_image_name,
        )

    def _list_sidecars(self, suffix: str) -> list[FileEntry | None]:
        """Return each image's sidecar file with this `suffix`, or None where it has none."""
        keys = map(_get_sample_key, self._image_entries)
        return [self._sidecars.get((container, key, suffix)) for container, key in keys]

    def _reject_multi_image_samples(self) -> None:
        image_counts = Counter(map(_get_sample_key, self._image_entries))
        keys = [
            key
            for (container, key), image_count in image_counts.items()
            if image_count > 1
            and any((container, key, suffix) in self._sidecars for suffix in _SIDECAR_SUFFIXES)
        ]
        fix = "Keep one image per sample, and remove any masks."
        reject_invalid_items(self.path, keys, "samples contain several images", fix)


FORMAT = DataFormat(
    description="a zip or tar archive of images",
    open_source=ArchiveSource,
    name_pattern=re.compile(r"\.(zip|tar|tar\.gz|tgz)$", re.IGNORECASE),
    shard_description="zip or tar archives",
)


def list_archive_members(path: Path, include_ignored: bool = False) -> list[FileEntry]:
    """Return a `FileEntry` for each file in the zip or tar archive at `path`.

    Args:
        path: The archive.
        include_ignored: Whether to include hidden files, and directories such as `__MACOSX`.

    Raises:
        DataError: If the archive is truncated or corrupt, or its compression is not supported.
    """
    is_zip = path.suffix.lower() == ".zip"
    problem = f"{path} is not a complete {'zip' if is_zip else 'tar'} archive"
    with wrap_errors(problem, CORRUPT_FILE_HINT, DataError):
        members = list(_iter_zip_members(path) if is_zip else _iter_tar_members(path))
    if include_ignored:
        return members
    return [member for member in members if not any(map(is_ignored_name, member.name.split("/")))]


def check_zip_archive(archive: zipfile.ZipFile, path: Path) -> None:
    """Raise `DataError` if `archive` is a zip bomb, encrypted, or not stored or deflated.

    zipfile bounds the output by the declared size for deflate, but not for its other methods.
    """
    infos = archive.infolist()
    check_compression_ratio(path.stat().st_size, sum(info.file_size for info in infos), path)
    for info in infos:
        is_supported = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_supported or info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise DataError(
                f"{path} is encrypted, or uses a compression method other than deflate. Extract "
                "the archive, or recreate it with the default zip settings."
            )


def _get_sample_key(entry: FileEntry) -> tuple[Path, str]:
    """Return the archive of `entry` and its WebDataset key, the path without file suffixes."""
    directory, separator, base_name = entry.name.rpartition("/")
    return entry.container, directory + separator + base_name.partition(".")[0]


def _read_json_sidecar(entry: FileEntry | None) -> dict[str, Any]:
    if entry is None:
        return {}
    with wrap_errors(f"{entry} cannot be read", "Save it as JSON in UTF-8.", DataError):
        record = json.loads(entry.read_bytes(MAX_TABLE_BYTES))
    return record if isinstance(record, dict) else {}


def _normalize_member_name(name: str) -> str:
    """Return `name` as a relative POSIX path without `.` or `..` components."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _iter_zip_members(path: Path) -> Iterator[FileEntry]:
    change_detector = FileChangeDetector.from_current_state(path)
    archive = zipfile.ZipFile(path)
    check_zip_archive(archive, path)

    def load_content(info: zipfile.ZipInfo) -> bytes:
        change_detector.check_file_unchanged()
        with archive.open(info) as file:
            return file.read(info.file_size + 1)

    for info in archive.infolist():
        if info.is_dir():
            continue
        name = info.filename
        if not info.flag_bits & _ZIP_UTF8_FLAG:  # macOS writes UTF-8 names without the flag
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        yield FileEntry(
            container=path,
            name=_normalize_member_name(name),
            get_size=info.file_size.__index__,
            load_content=partial(load_content, info),
        )


def _iter_tar_members(path: Path) -> Iterator[FileEntry]:
    """Yield the regular files, and then the links, of the plain or gzipped tar at `path`."""
    change_detector = FileChangeDetector.from_current_state(path)
    gzip_reader = _SeekableGzip(path) if _is_gzipped_tar(path) else None
    read_range = gzip_reader.read_range if gzip_reader else _read_range

    def load_content(offset: int, size: int) -> bytes:
        change_detector.check_file_unchanged()
        # Reopen for each read: there may be more shards than available file descriptors.
        with path.open("rb", buffering=0) as file:
            return read_range(file, offset, size)

    entries_by_name: dict[str, FileEntry] = {}
    links = []
    seek_point_offset = 0
    members_since_seek_point = 0
    with path.open("rb") as file:
        stream = _TarHeaderStream(path, partial(read_range, file))
        with tarfile.TarFile(fileobj=stream) as archive:  # type: ignore[arg-type]
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # bounds memory use
                members_since_seek_point += 1
                distance = info.offset_data - seek_point_offset
                if gzip_reader and _is_seek_point_required(distance, members_since_seek_point):
                    gzip_reader.add_seek_point()
                    seek_point_offset = info.offset_data
                    members_since_seek_point = 0
                if info.islnk() or info.issym() or info.issparse():
                    links.append(info)
                elif info.isfile():
                    entry = FileEntry(
                        container=path,
                        name=_normalize_member_name(info.name),
                        get_size=info.size.__index__,
                        load_content=partial(load_content, info.offset_data, info.size),
                    )
                    entries_by_name[entry.name] = entry
                    yield entry
        stream.check_end_of_archive()
    for link in links:
        yield _resolve_link(link, entries_by_name, path)


def _is_gzipped_tar(path: Path) -> bool:
    """Return whether `path` is gzipped, or raise `DataError` for any other compression."""
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(_NON_TAR_MAGIC):
        raise DataError(
            f"{path} is neither a plain nor a gzipped tar. If it contains images, extract it; if "
            "torch.save wrote it, rename it with the suffix .pt."
        )
    return magic.startswith(_GZIP_MAGIC)


def _is_seek_point_required(byte_count: int, member_count: int) -> bool:
    """Return whether `byte_count` and `member_count` since the last seek point require another."""
    if member_count >= _SEEK_POINT_MEMBERS:
        return byte_count >= _MIN_SEEK_POINT_BYTES
    return byte_count >= _MAX_SEEK_POINT_BYTES


def _read_range(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _resolve_link(
    link: tarfile.TarInfo, entries_by_name: dict[str, FileEntry], path: Path
) -> FileEntry:
    """Return the entry that `link` targets or, if there is none, one that raises when read."""
    name = _normalize_member_name(link.name)
    target = posixpath.join(posixpath.dirname(name) if link.issym() else "", link.linkname)
    target_entry = entries_by_name.get(_normalize_member_name(target))
    if target_entry and not link.issparse():
        return target_entry._replace(name=name)

    def raise_link_error() -> bytes:
        raise DataError(
            f"{path} stores {name} as a link or a sparse file, without its content. Create the "
            "archive again with tar --dereference."
        )

    return FileEntry(container=path, name=name, get_size=lambda: 0, load_content=raise_link_error)


class _TarHeaderStream:
    """A file object from which tarfile reads headers, with a limit on the size of each read."""

    def __init__(self, path: Path, read_range: Callable[[int, int], bytes]) -> None:
        self._path = path
        self._read_range = read_range
        self._position = 0
        self._last_block = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        check_file_size(size, MAX_TABLE_BYTES, f"A header in {self._path}")
        self._last_block = self._read_range(self._position, size)
        self._position += len(self._last_block)
        return self._last_block

    def check_end_of_archive(self) -> None:
        """Raise `EOFError` or `ValueError` unless only zero padding follows the last member.

        tarfile treats a truncated or corrupt header as the end, and silently drops later members.
        """
        if len(self._last_block) < tarfile.BLOCKSIZE:
            raise EOFError("the archive is truncated")
        while self._last_block:
            if self._last_block.strip(b"\0"):
                raise ValueError("data follows a corrupt header or the end-of-archive marker")
            self.read(2**20)


@dataclass
class _InflateState:
    """A gzip file offset, and the decompressor state at that offset (about 40 kB)."""

    compressed_offset: int = 0
    uncompressed_offset: int = 0
    decompressor: zlib._Decompress = field(default_factory=lambda: zlib.decompressobj(_GZIP_WBITS))

    def copy(self) -> Self:
        return replace(self, decompressor=self.decompressor.copy())


# Data sets are read in shuffled order, so one sequential pass would have to keep every image in
# memory or on disk. The libraries were slower, in CPU seconds to list 10,000 32-pixel PNGs and
# read them in order and then shuffled: this class 3.5, indexed_gzip 1.10 5.9, rapidgzip 0.17 14.
# For 600 256-pixel JPEGs: 2.2, 6.9 and 1.4. indexed_gzip also accepted a truncated file.
class _SeekableGzip:
    """Random access in a gzip file, by seek points that a first sequential pass adds.

    A read resumes from the nearest preceding seek point, or from the end of the same thread's
    previous read if that is closer. Seek points use at most 2.5 kB of memory for each tar member,
    or 1% of the uncompressed size if that is more.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seek_points = [_InflateState()]
        self._thread_local = threading.local()

    def add_seek_point(self) -> None:
        """Add a seek point at the end of this thread's previous read."""
        self._seek_points.append(self._thread_local.state.copy())

    def read_range(self, file: BinaryIO, offset: int, size: int) -> bytes:
        """Return up to `size` bytes from the uncompressed `offset`. `file` is the gzip file."""
        index = bisect_right(self._seek_points, offset, key=lambda point: point.uncompressed_offset)
        seek_point = self._seek_points[index - 1]
        state = getattr(self._thread_local, "state", None)
        if not (state and seek_point.uncompressed_offset <= state.uncompressed_offset <= offset):
            state = seek_point.copy()
            self._thread_local.state = state
        while state.uncompressed_offset < offset and self._inflate_chunk(file, state, offset):
            pass
        chunks = []
        end = offset + size
        while state.uncompressed_offset < end and (chunk := self._inflate_chunk(file, state, end)):
            chunks.append(chunk)
        return b"".join(chunks)

    def _inflate_chunk(self, file: BinaryIO, state: _InflateState, end: int) -> bytes:
        """Advance `state`, at most to offset `end`, and return the output (empty at EOF)."""
        while True:
            file.seek(state.compressed_offset)
            compressed = file.read(_GZIP_INPUT_BYTES)
            if state.decompressor.eof:
                if not compressed.strip(b"\0"):
                    return b""
                state.decompressor = zlib.decompressobj(_GZIP_WBITS)  # bgzip concatenates streams
            max_length = min(end - state.uncompressed_offset, _GZIP_OUTPUT_BYTES)
            chunk = state.decompressor.decompress(compressed, max_length)
            unconsumed = state.decompressor.unused_data or state.decompressor.unconsumed_tail
            state.compressed_offset += len(compressed) - len(unconsumed)
            state.uncompressed_offset += len(chunk)
            check_compression_ratio(state.compressed_offset, state.uncompressed_offset, self._path)
            if chunk:
                return chunk
            if not compressed and not state.decompressor.eof:
                raise EOFError("the archive is truncated")
