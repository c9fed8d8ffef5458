"""Load a project: locate its splits through the options or the lock, read them, and verify them."""

import logging
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, get_args

import torch

from ganaudit.data.dataset import Dataset
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import expand_glob, open_source
from ganaudit.data.source import ImageSource
from ganaudit.evaluators.registry import validate_evaluator_specs
from ganaudit.lock.store import (
    DEFAULT_LOCK_DIRECTORY,
    MANIFEST_FILE,
    AuditLock,
    LockedDataOptions,
    SplitName,
    compute_split_contents,
)
from ganaudit.project.evaluators import list_evaluator_files
from ganaudit.project.splits import (
    AuditSplits,
    DatasetLoader,
    attach_labels,
    build_data_options,
    get_default_sample_count,
    read_split,
    require_disjoint_splits,
)
from ganaudit.runtime.arrays import get_thumbnail_sizes
from ganaudit.runtime.devices import select_device
from ganaudit.runtime.errors import ConfigurationError, DataError, LockError
from ganaudit.runtime.files import is_cwd_inside
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.option_types import InMemoryData
from ganaudit.schema.options import AuditOptions

logger = logging.getLogger(__name__)

_SplitInputs = dict[SplitName, Path | InMemoryData]


@dataclass(frozen=True)
class ProjectSources:
    """A project whose splits are opened, but not yet decoded.

    Attributes:
        options: The options of the command.
        lock_directory: The directory of the existing or new lock.
        lock: None until the first audit has created it.
        data_options: The options for reading the splits, from the existing lock or for a new one.
        image_sources: The opened splits, by name.
        project_paths: The lock, data and evaluator files. They are not runs, even if they are in
            the checkpoint directory.
        device: The torch device for all computations.
        progress: Receives messages and progress updates.
    """

    options: AuditOptions
    lock_directory: Path
    lock: AuditLock | None
    data_options: LockedDataOptions
    image_sources: dict[SplitName, ImageSource]
    project_paths: list[Path]
    device: torch.device
    progress: ProgressReporter

    @classmethod
    def from_options(
        cls, options: AuditOptions, lock_directory: Path, progress: ProgressReporter
    ) -> Self:
        """Open the splits that `options` or the lock specify, and attach their labels.

        With a lock, a tuning audit does not open the holdout, so the holdout may be absent.

        Raises:
            ConfigurationError: A required split is not specified, or options conflict.
            DataError: A split or the label table cannot be opened.
            LockError: `options` differ from those with which the lock was created.
        """
        device = select_device(options.device)
        validate_evaluator_specs([*options.evaluator, *options.weights])
        lock = AuditLock.from_optional_directory(lock_directory)
        if lock:
            data_options = _get_locked_data_options(options, lock)
        else:
            data_options = _build_new_data_options(options, lock_directory)

        split_inputs: _SplitInputs = {
            name: _resolve_locked_path(lock_directory, path)
            for name, path in data_options.paths.items()
        }
        split_inputs |= _get_split_options(options)
        all_names = list(lock.manifest.splits if lock else split_inputs)
        _validate_split_names(options, all_names, lock)
        opened_names = all_names
        if lock and options.split == "tuning":
            opened_names = ["train", "tuning"]
        image_sources = {
            name: _open_split_source(name, split_inputs.get(name), lock_directory, options)
            for name in opened_names
        }

        label_path = options.labels
        if not label_path and data_options.labels:
            label_path = _resolve_locked_path(lock_directory, data_options.labels)
        sources = list(image_sources.values())
        attach_labels(label_path, sources, data_options, has_all_splits=opened_names == all_names)

        split_paths = [path for path in split_inputs.values() if isinstance(path, Path)]
        return cls(
            # Pre-generated samples are read with the same intensity window as the real data.
            options=options.model_copy(update={"window": data_options.window}),
            lock_directory=lock_directory,
            lock=lock,
            data_options=data_options,
            image_sources=image_sources,
            project_paths=[lock_directory, *split_paths, *list_evaluator_files(options)],
            device=device,
            progress=progress,
        )

    def read_splits(self, load_dataset: DatasetLoader) -> dict[SplitName, Dataset]:
        """Return the result of `load_dataset` for each of `image_sources`, by split name."""
        return {
            name: read_split(source, self.data_options, self.progress, load_dataset)
            for name, source in self.image_sources.items()
        }


@dataclass(frozen=True)
class LoadedProject(ProjectSources):
    """A project whose splits are decoded and verified.

    Attributes:
        datasets: The splits as they were read, by name.
        splits: The subsets of `datasets` that an audit uses.
    """

    datasets: dict[SplitName, Dataset]
    splits: AuditSplits

    @classmethod
    def open_project(
        cls, options: AuditOptions, lock_directory: Path, progress: ProgressReporter
    ) -> Self:
        """Return the project for `options`, with its splits read and verified.

        The splits are verified against the lock in `lock_directory` or, without one, checked for
        overlap.

        Raises:
            DataError: A split is unreadable or too small, or overlaps another.
            LockError: The data or the options do not match the lock.
        """
        sources = ProjectSources.from_options(options, lock_directory, progress)
        lock = sources.lock
        datasets = sources.read_splits(
            partial(index_dataset, get_thumbnail_sizes=get_thumbnail_sizes)
        )
        if lock:
            for name, dataset in datasets.items():
                lock.verify_split(name, dataset.source.path, compute_split_contents(dataset))
            logger.info("The data matches the lock in %s", lock_directory)
        else:
            require_disjoint_splits(datasets, sources.device, progress)

        if options.split == "holdout":
            splits = AuditSplits.from_datasets(datasets, sources.device, progress)
        else:
            holdout_count = (
                lock.manifest.splits["holdout"].images if lock else len(datasets["holdout"])
            )
            splits = AuditSplits.create_tuning_splits(
                datasets, holdout_count, sources.device, progress
            )
        return cls(**vars(sources), datasets=datasets, splits=splits)

    @property
    def sample_count(self) -> int:
        """The number of samples to measure from each run."""
        return self.options.samples or get_default_sample_count(len(self.splits.holdout))


def resolve_lock_directory(options: AuditOptions, checkpoints: Path | None) -> Path:
    """Return `options.lock`, or else `DEFAULT_LOCK_DIRECTORY`.

    Raises:
        LockError: `options.lock` contains no lock, or the default lock is inside `checkpoints`,
            where the audited party could have created it.
    """
    if options.lock and not (options.lock / MANIFEST_FILE).exists():
        raise LockError(
            f"There is no lock at {options.lock}. Restore the lock directory, or create it with "
            f"`ganaudit lock --lock {options.lock}`."
        )
    if not options.lock and DEFAULT_LOCK_DIRECTORY.exists() and is_cwd_inside(checkpoints):
        raise LockError(
            f"{DEFAULT_LOCK_DIRECTORY} is inside the checkpoint directory, so it is not trusted. "
            f"Pass --lock {DEFAULT_LOCK_DIRECTORY} to use it."
        )
    return options.lock or DEFAULT_LOCK_DIRECTORY


def _get_split_options(options: AuditOptions) -> _SplitInputs:
    """Return the splits that `options` specifies, by name, as paths or in-memory data."""
    return {name: data for name in get_args(SplitName) if (data := getattr(options, name))}


def _build_new_data_options(options: AuditOptions, lock_directory: Path) -> LockedDataOptions:
    """Return the data options that a new lock in `lock_directory` will store."""
    if not options.train or not (options.holdout or options.no_holdout):
        raise ConfigurationError(
            f"There is no lock at {lock_directory} yet. To create it, pass --train DATA and "
            "--holdout DATA (or --no-holdout, if the generator was trained on all images)."
        )
    project_directory = lock_directory.absolute().parent
    paths = {
        name: _format_locked_path(project_directory, data)
        for name, data in _get_split_options(options).items()
        if isinstance(data, Path)
    }
    labels = _format_locked_path(project_directory, options.labels) if options.labels else None
    data_options = build_data_options(options, options.group)
    return data_options.model_copy(update={"paths": paths, "labels": labels})


def _get_locked_data_options(options: AuditOptions, lock: AuditLock) -> LockedDataOptions:
    """Return the data options of `lock`; raise `LockError` if `options` changes more than paths."""
    data_options = lock.manifest.reading
    if unlocked_names := _get_split_options(options).keys() - lock.manifest.splits.keys():
        raise LockError(
            f"{lock.directory} was created with no {min(unlocked_names)} split. "
            f"{lock.renewal_instructions}"
        )
    for key in ("group", "window", "no_labels", "label_column", "crop"):
        value = getattr(options, key)
        if value and value != getattr(data_options, key):
            flag = f"--{key.replace('_', '-')}"
            raise LockError(
                f"{lock.directory} was created with another {flag}: expected "
                f"{getattr(data_options, key)!r}, got {value!r}. {lock.renewal_instructions}"
            )
    return data_options


def _validate_split_names(
    options: AuditOptions, split_names: list[SplitName], lock: AuditLock | None
) -> None:
    """Raise `ConfigurationError` if `--no-holdout` or `--split` conflicts with `split_names`."""
    if options.no_holdout and "holdout" in split_names:
        conflict = (f"the holdout split in {lock.directory}") if lock else ("--holdout")
        raise ConfigurationError(
            f"--no-holdout conflicts with {conflict}. Omit --no-holdout, or use no holdout split."
        )
    if options.split == "tuning" and not {"tuning", "holdout"} <= set(split_names):
        message = (
            "--split tuning requires a lock with both a tuning split and a holdout. Pass --tuning "
            "DATA and --holdout DATA; `ganaudit split` creates both."
        )
        raise ConfigurationError(f"{message} {lock.renewal_instructions}" if lock else message)


def _open_split_source(
    name: SplitName, data: Path | InMemoryData | None, lock_directory: Path, options: AuditOptions
) -> ImageSource:
    """Return the image source of split `name`; raise if `data` is None or a missing locked path."""
    if data is None:
        raise ConfigurationError(
            f"{lock_directory} has no path for the {name} split, which was locked from in-memory "
            f"data. Pass the same images again as {name}=..., or save them and pass --{name} DATA."
        )
    is_locked_path = name not in _get_split_options(options)
    if is_locked_path and isinstance(data, Path) and not expand_glob(data):
        raise DataError(
            f"{data} does not exist, and {lock_directory} records it as the {name} split. If the "
            f"split has moved, pass its new path with --{name} DATA."
        )
    return open_source(data, f"the {name} data")


def _format_locked_path(project_directory: Path, path: Path) -> str:
    """Return `path` relative to `project_directory`, so that the project is relocatable.

    An absolute path outside `project_directory` stays absolute.
    """
    if path.is_absolute() and not path.is_relative_to(project_directory):
        return path.as_posix()
    return Path(os.path.relpath(path, project_directory)).as_posix()


def _resolve_locked_path(lock_directory: Path, locked_path: str) -> Path:
    """Rebase `locked_path` from `lock_directory.parent` onto the working directory."""
    return Path(os.path.relpath(lock_directory.absolute().parent / locked_path))
