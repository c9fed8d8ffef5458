"""Match shipped sample sets to audited runs by pixel digest, regardless of the file format."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ganaudit.checkpoints.sample_sets import parse_class_labels
from ganaudit.data.dataset import Dataset
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import detect_format, is_shard, open_source
from ganaudit.data.readers.archive import ArchiveSource, list_archive_members
from ganaudit.data.readers.arrays import read_npy_header
from ganaudit.data.readers.cifar import is_training_batch
from ganaudit.data.readers.directory import FileEntry, ImageFileSource
from ganaudit.data.source import ScalingOptions
from ganaudit.runtime.errors import AuditError
from ganaudit.runtime.files import is_ignored_name
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import Evidence, RunEvidence
from ganaudit.schema.options import AuditOptions

_STATISTICS_ARRAYS = ("mu", "sigma", "mu_s", "sigma_s")  # ADM's batches store these with images
_MAX_METADATA_VALUES = 1024  # for an array that does not have one row for each sample


class ShippedSamples(NamedTuple):
    """A shipped image set whose pixel digest matches an audited run."""

    files: set[Path]  # the files that contain the audited images
    other_members: list[FileEntry]  # the remaining members, if those files are archives
    unaudited_arrays: list[str]  # the arrays that could be weights, if the file is an `.npz`
    objections: list[str]


def match_sample_sets(
    path: Path, files: list[Path], evidence: Evidence, options: AuditOptions
) -> list[ShippedSamples]:
    """Return the sample sets that match a run in `evidence`: `path` itself, or any of `files`."""
    if sample_set := _match_sample_set(path, files, evidence, options):
        return [sample_set]
    sample_sets = []
    for file in files:
        is_container = file != path and file.is_file() and detect_format(file)
        if is_container and (sample_set := _match_sample_set(file, [file], evidence, options)):
            sample_sets.append(sample_set)
    return sample_sets


def _match_sample_set(
    path: Path, files: list[Path], evidence: Evidence, options: AuditOptions
) -> ShippedSamples | None:
    """Return the sample set at `path` if its digest matches a run in `evidence`, or else None."""
    try:
        scaling = ScalingOptions(window=options.window, float_range=options.output_range)
        samples = index_dataset(open_source(path), scaling, ProgressReporter())
    except AuditError:
        return None
    run = next((run for run in evidence.runs if run.digest == samples.digest), None)
    if run is None:
        return None

    objections = []
    if _has_unaudited_labels(samples, run, evidence):
        objections.append(
            f"{path} contains the images of {run.name}, but with other labels than were audited. "
            "Evaluate it as it will ship."
        )
    source_files = _list_source_files(path, files, samples)
    other_members = []
    if isinstance(samples.source, ArchiveSource):
        for archive in source_files:
            for member in list_archive_members(archive, include_ignored=True):
                if not member.is_image or _is_hidden_path(Path(member.name)):
                    other_members.append(member)
    return ShippedSamples(
        files=set(source_files),
        other_members=other_members,
        unaudited_arrays=_list_unaudited_arrays(path, len(samples)),
        objections=objections,
    )


def _list_source_files(path: Path, files: list[Path], samples: Dataset) -> list[Path]:
    """Return the subset of `files` under `path` from which `samples` were read."""
    if not path.is_dir():
        return [path]
    if type(samples.source) is ImageFileSource:
        return [path / name for name in samples.source.files]
    visible_files = [file for file in files if not _is_hidden_path(file.relative_to(path))]
    shards = [file for file in visible_files if is_shard(file)]
    return shards or [file for file in visible_files if is_training_batch(file)]


def _is_hidden_path(relative_path: Path) -> bool:
    return any(map(is_ignored_name, relative_path.parts))


def _list_unaudited_arrays(path: Path, sample_count: int) -> list[str]:
    """Return the names of the entries in the `.npz` file `path` that could contain weights.

    Arrays with `sample_count` rows, such as labels and latents, are allowed.
    """
    if path.suffix.lower() != ".npz" or path.is_dir():
        return []
    names = []
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            try:
                with archive.open(name) as file:
                    shape, _, dtype = read_npy_header(file)
            except ValueError:  # the entry is not an array
                names.append(name)
                continue
            is_metadata = shape[:1] == (sample_count,) or np.prod(shape) <= _MAX_METADATA_VALUES
            is_statistics = name.removesuffix(".npy") in _STATISTICS_ARRAYS
            if dtype.hasobject or not (is_metadata or is_statistics):
                names.append(name)
    return [f"{name} in {path}" for name in names]


def _has_unaudited_labels(samples: Dataset, run: RunEvidence, evidence: Evidence) -> bool:
    """Return whether the class labels of `samples` differ from `run.labels_digest`.

    Subdirectory names that are not classes, such as shard numbers, do not count as labels.
    """
    real_reference = evidence.yardstick
    has_classes = evidence.lock.family_source == "labels" and evidence.measurement_version >= 2
    if samples.labels is None or not (has_classes and real_reference):
        return False
    labels = np.unique(samples.labels).tolist()
    is_from_subdirectories = not samples.source.has_label_column
    class_labels = parse_class_labels(labels, real_reference.real_shares, is_from_subdirectories)
    return class_labels is not None and samples.labels_digest != run.labels_digest
