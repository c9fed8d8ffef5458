"""Reader for a tree of image files, labeled by subdirectory or by a label table in the tree."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ganaudit.data.label_table import (
    LABEL_TABLE_NAMES,
    NVLABS_TABLE_NAME,
    LabelTable,
    match_embedded_table,
    parse_label_table,
)
from ganaudit.data.pixels import IMAGE_SUFFIXES, decode_image
from ganaudit.data.source import (
    CORRUPT_FILE_HINT,
    MAX_IMAGE_BYTES,
    MAX_TABLE_BYTES,
    FileChangeDetector,
    ImageSource,
    MetadataColumns,
    check_file_size,
    reject_invalid_items,
)
from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.cpu import map_items_in_threads
from ganaudit.runtime.errors import DataError, wrap_errors
from ganaudit.runtime.files import compute_bytes_digest, walk_files
from ganaudit.runtime.progress import ProgressReporter

_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jp2", ".j2k", ".jxl", ".jpe", ".tga", ".pbm", ".pnm")

# Medical formats are not read, because only the user knows which slices and window training used.
_DICOM_NAME = re.compile(r"\.(dcm|dicom|ima)$|(^|/)dicomdir$", re.IGNORECASE)
_NIFTI_NAME = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_MAX_DICOM_PROBE_BYTES = 2**24
_DICOM_HINT = (
    "DICOM, which is not supported. Convert each slice to PNG in the window that training used, "
    "with DCMTK for example: dcm2pnm +on +Ww CENTRE WIDTH slice.dcm slice.png."
)
_NIFTI_HINT = (
    "NIfTI, which is not supported. Save the slices that training used as one array, with nibabel "
    "for example: "
    "numpy.save('slices.npy', nibabel.load('scan.nii.gz').get_fdata().transpose(2, 0, 1)), "
    "and set the value range with --window=LOW:HIGH."
)
_GROUP_HINT = "Pass --group to assign all images of a patient to one split."


class FileEntry(NamedTuple):
    """A file in a directory or an archive, which is read on demand."""

    container: Path
    name: str  # POSIX path relative to the container
    get_size: Callable[[], int]
    load_content: Callable[[], bytes]

    def __str__(self) -> str:
        return f"{self.container}{os.sep}{self.name}"

    @property
    def is_image(self) -> bool:
        return self.name.lower().endswith(IMAGE_SUFFIXES)

    def read_bytes(self, max_bytes: int = MAX_IMAGE_BYTES) -> bytes:
        """Return the file's bytes, or raise `DataError` if unreadable or above `max_bytes`."""
        with wrap_errors(f"{self} cannot be read", CORRUPT_FILE_HINT, DataError):
            check_file_size(self.get_size(), max_bytes, self)
            return self.load_content()


class _EmbeddedTable(NamedTuple):
    """A label table that is stored among the images."""

    directory: str  # relative to the container: empty, or with a trailing slash
    table: LabelTable


class ImageFileSource(ImageSource):
    """An `ImageSource` of the image files in `entries`, with an optional label table."""

    files: Sequence[str]
    requires_decoding = True

    def __init__(self, path: Path, entries: Sequence[FileEntry]) -> None:
        self.path = path
        self._image_entries = [entry for entry in entries if entry.is_image]
        self._other_entries = [entry for entry in entries if not entry.is_image]
        self.files = [entry.name for entry in self._image_entries]
        reject_medical_volumes(path, (entry.name for entry in self._other_entries), len(self))
        self._reject_unsupported_images()
        self._require_images()

    def __len__(self) -> int:
        return len(self._image_entries)

    def read_images(self, rows: IndexArray) -> list[Array]:
        return self.map_images(rows, lambda image: image)

    def map_oriented_images[Result](
        self, rows: IndexArray, function: Callable[[Array, int], Result]
    ) -> list[Result]:
        def process_entry(entry: FileEntry) -> Result:
            return function(*decode_image(entry.read_bytes(), str(entry), self.read_16_bit_color))

        return map_items_in_threads(process_entry, [self._image_entries[row] for row in rows])

    def get_image_name(self, row: int) -> str:
        return self.files[row]

    def read_encoded_image(self, row: int) -> tuple[str, bytes]:
        return posixpath.splitext(self.files[row])[1], self._image_entries[row].read_bytes()

    def compute_storage_digest(self, progress: ProgressReporter) -> str:
        return self._hash_files(
            self._image_entries, lambda entry: compute_bytes_digest(entry.read_bytes()), progress
        )

    @cached_property
    def columns(self) -> MetadataColumns:
        if self._embedded_table is None or self._is_declared_unlabeled:
            return self._build_default_columns()
        directory, table = self._embedded_table
        return match_embedded_table(table, [file.removeprefix(directory) for file in self.files])

    def _build_default_columns(self) -> MetadataColumns:
        """Return the columns of a source that has no label table."""
        return MetadataColumns(
            location=self.path,
            names=[],
            read_cells=lambda column_name: [],
            get_image_name=self.get_image_name,
        )

    @cached_property
    def _embedded_table(self) -> _EmbeddedTable | None:
        """The label table in a directory that is an ancestor of all the images."""
        common_prefix = posixpath.commonprefix(self.files)
        candidates = []
        for entry in self._other_entries:
            base_name = posixpath.basename(entry.name)
            directory = entry.name.removesuffix(base_name)
            if base_name.lower() in LABEL_TABLE_NAMES and common_prefix.startswith(directory):
                table = parse_label_table(entry.read_bytes(MAX_TABLE_BYTES), str(entry))
                if table:
                    candidates.append(_EmbeddedTable(directory=directory, table=table))
        if len(candidates) > 1:
            raise DataError(
                f"{candidates[0].table.location} and {candidates[1].table.location} are both "
                "label tables. Remove one, or select one with --labels."
            )
        return candidates[0] if candidates else None

    @property
    def _is_declared_unlabeled(self) -> bool:
        """Whether an NVlabs `dataset.json` lists no labels. Its subdirectories are not classes."""
        if self._embedded_table is None:
            return False
        table = self._embedded_table.table
        return table.location.lower().endswith(NVLABS_TABLE_NAME) and not table.row_count

    def _infer_labels(self) -> Array | None:
        """Return each image's directory name at the first depth where names differ, or None."""
        if self._is_declared_unlabeled:
            return None
        parent_parts = [file.split("/")[:-1] for file in self.files]
        for depth in range(max(map(len, parent_parts))):
            names = [parts[depth] if depth < len(parts) else "" for parts in parent_parts]
            if "" in names:
                raise DataError(
                    f"{self._image_entries[names.index('')]} is outside the class subdirectories "
                    f"({names.count('')} such files). Move each file into its class directory, or "
                    "out of the data set."
                )
            if len(set(names)) > 1:
                return np.array(names)
        return None

    def _reject_unsupported_images(self) -> None:
        """Raise `DataError` for unsupported image formats: skipping them would miss copies."""
        names = [
            entry.name
            for entry in self._other_entries
            if entry.name.lower().endswith(_UNSUPPORTED_SUFFIXES)
        ]
        if not names:
            return
        converted_stems = {posixpath.splitext(file)[0] for file in self.files}
        reject_invalid_items(
            self.path,
            [name for name in names if posixpath.splitext(name)[0] not in converted_stems],
            problem="images are in an unsupported format",
            fix="Convert them to PNG or, if training did not use them, remove them.",
        )

    def _require_images(self) -> None:
        if self._image_entries:
            return
        for entry in self._other_entries[:: 1 + len(self._other_entries) // 4]:  # at most four
            if entry.get_size() < _MAX_DICOM_PROBE_BYTES:
                reject_dicom_content(self.path, entry.read_bytes())
        raise DataError(
            f"{self.path} contains no images with the suffixes {', '.join(IMAGE_SUFFIXES)}, at any "
            "depth. If the images are in an array file or a CIFAR batch, pass that file, outside "
            "any archive."
        )


def list_directory_entries(directory: Path) -> list[FileEntry]:
    """Return the files under `directory` recursively, in sorted order, except hidden ones."""
    return [
        FileEntry(
            container=directory,
            name="/".join(file.parts[len(directory.parts) :]),
            get_size=FileChangeDetector(file).check_file_unchanged,
            load_content=file.read_bytes,
        )
        for file in walk_files(directory)
    ]


def reject_medical_volumes(location: object, names: Iterable[str], image_count: int = 0) -> None:
    """Raise `DataError` if DICOM or NIfTI files among `names` outnumber `image_count`.

    A minority of image files among such volumes are previews, not the data set.
    """
    names = list(names)
    for pattern, hint in ((_DICOM_NAME, _DICOM_HINT), (_NIFTI_NAME, _NIFTI_HINT)):
        if sum(bool(pattern.search(name)) for name in names) > image_count:
            raise DataError(f"{location} contains {hint} {_GROUP_HINT}")


def reject_dicom_content(location: object, header: bytes) -> None:
    """Raise `DataError` if `header` has the DICOM magic bytes. Such files often have no suffix."""
    if header[128:132] == b"DICM":
        raise DataError(f"{location} contains {_DICOM_HINT} {_GROUP_HINT}")
