"""Read the real data, check it for leakage, and partition it into the subsets of an audit."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Self

import numpy as np
import torch

from ganaudit.copy_detection.search import CopySearcher
from ganaudit.data.dataset import Dataset
from ganaudit.data.indexing import index_dataset
from ganaudit.data.label_table import attach_label_table, load_label_table
from ganaudit.data.pixels import CenterCrop
from ganaudit.data.readers import open_source
from ganaudit.data.source import LABEL_COLUMNS, ImageSource, ScalingOptions, normalize_column_name
from ganaudit.lock.store import LockedDataOptions, SplitName
from ganaudit.metrics.feature_set import MIN_IMAGE_COUNT
from ganaudit.metrics.image_features import NO_LABEL, UNKNOWN_LABEL
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import AuditError, DataError
from ganaudit.runtime.formatting import format_count, format_list, format_percent
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.option_types import DataInput
from ganaudit.schema.options import DataOptions

logger = logging.getLogger(__name__)

MAX_DUPLICATE_FRACTION = 0.1  # of a held-out split; a larger fraction is treated as leakage
MAX_CLASS_COUNT = 2000
MIN_TRAINING_IMAGES = 5 * MIN_IMAGE_COUNT
# With fewer images, the copy threshold would be the lowest score of a very small sample.
MIN_CALIBRATION_IMAGES = 1_000
_HOLDOUT_LEAK_FIX = (
    "Use images that the generator was not trained on, or --no-holdout if there are none."
)
_TUNING_LEAK_FIX = "Use separate images for the tuning split, as `ganaudit split` does."

# `index_dataset` or `probe_dataset`. The fourth argument is the `--group` option.
DatasetLoader = Callable[
    [ImageSource, ScalingOptions, ProgressReporter, str | None, CenterCrop | None], Dataset
]


@dataclass(frozen=True)
class AuditSplits:
    """The subsets of the real data that an audit uses.

    Attributes:
        datasets: The splits as they were read, by name.
        held_out: Every split but "train", without its duplicates of training images.
        has_held_out_duplicate: For each training image, whether a held-out split duplicates it.
        holdout: The images that runs are compared with. With `--no-holdout`, a part of the
            training split substitutes for them.
        real_reference: Training images that are measured as if they were a run.
        classifier_train: The remaining training images. The classifier and the clusters are fitted
            on these alone.
    """

    datasets: dict[SplitName, Dataset]
    held_out: dict[SplitName, Dataset]
    has_held_out_duplicate: Array
    holdout: Dataset
    real_reference: Dataset
    classifier_train: Dataset

    @classmethod
    def from_datasets(
        cls, datasets: dict[SplitName, Dataset], device: torch.device, progress: ProgressReporter
    ) -> Self:
        """Partition `datasets`, excluding duplicates of training images from the held-out splits.

        Raises:
            DataError: The training split is too small, or another split duplicates too much of it.
        """
        train = datasets["train"]
        require_image_count(len(train), MIN_TRAINING_IMAGES, train.source.path)
        searcher = CopySearcher([train], device, progress)
        held_out: dict[SplitName, Dataset] = {}
        has_held_out_duplicate = np.zeros(len(train), bool)
        for name, dataset in datasets.items():
            if name != "train":
                held_out[name], originals = _remove_duplicates(dataset, searcher, _HOLDOUT_LEAK_FIX)
                has_held_out_duplicate[originals] = True

        if "holdout" in held_out:
            holdout = held_out["holdout"]
            remainder = train
        else:
            holdout, remainder = split_dataset(train, get_substitute_holdout_size(len(train)))
        real_reference, classifier_train = _split_real_reference(remainder, len(holdout))
        logger.debug("The real reference has %d training images", len(real_reference))
        return cls(
            datasets=datasets,
            held_out=held_out,
            has_held_out_duplicate=has_held_out_duplicate,
            holdout=holdout,
            real_reference=real_reference,
            classifier_train=classifier_train,
        )

    @classmethod
    def create_tuning_splits(
        cls,
        datasets: dict[SplitName, Dataset],
        holdout_count: int,
        device: torch.device,
        progress: ProgressReporter,
    ) -> Self:
        """Partition `datasets` with the tuning split substituted for the unread holdout.

        Either a tuning audit or a holdout audit may train the lock's classifier, and its training
        set must exclude the real reference of both. The tuning audit therefore uses the smallest
        real reference that is possible for `holdout_count` images after deduplication, and excludes
        the largest from `classifier_train`.
        """
        train = datasets["train"]
        substituted: dict[SplitName, Dataset] = {"train": train, "holdout": datasets["tuning"]}
        splits = cls.from_datasets(substituted, device, progress)
        min_holdout_count = min(
            len(splits.holdout), int((1 - MAX_DUPLICATE_FRACTION) * holdout_count)
        )
        real_reference, _ = _split_real_reference(train, min_holdout_count)
        _, classifier_train = _split_real_reference(train, holdout_count)
        return replace(splits, real_reference=real_reference, classifier_train=classifier_train)

    @property
    def train(self) -> Dataset:
        return self.datasets["train"]

    @property
    def downstream_train(self) -> Dataset:
        """The training images, without any that substitute for the holdout."""
        if "holdout" in self.held_out:
            return self.train
        return self.train.select_images(~np.isin(self.train.rows, self.holdout.rows))

    @property
    def excluded_count(self) -> int:
        """The number of holdout images that were excluded as duplicates of training images."""
        return len(self.datasets.get("holdout", self.holdout)) - len(self.holdout)


def get_default_sample_count(holdout_count: int) -> int:
    """Return the default for `--samples`: `holdout_count` clipped to [2,000, 10,000]."""
    return int(np.clip(holdout_count, 2_000, 10_000))


def get_substitute_holdout_size(train_count: int) -> int:
    """Return the size of a substitute holdout: one third of `train_count`, at most 10,000."""
    return min(train_count // 3, 10_000)


def get_real_reference_size(train_count: int, holdout_count: int) -> int:
    """Return the default sample count for `holdout_count`, capped at half of `train_count`."""
    return min(get_default_sample_count(holdout_count), train_count // 2)


def _split_real_reference(train: Dataset, holdout_count: int) -> tuple[Dataset, Dataset]:
    """Split `train` into the real reference for `holdout_count` and the remaining images."""
    return split_dataset(train, get_real_reference_size(len(train), holdout_count))


def split_dataset(dataset: Dataset, count: int) -> tuple[Dataset, Dataset]:
    """Return a subset of approximately `count` images of `dataset`, and the remainder.

    The split is by group if there are groups, and is otherwise stratified by class. Existing
    locks depend on this selection, so it must never change.

    Raises:
        DataError: There are too few groups to leave a remainder.
    """
    if dataset.groups is not None:
        _, first_rows, group_indices = np.unique(
            dataset.groups, return_index=True, return_inverse=True
        )
        group_first_rows = first_rows[group_indices]  # orders the groups by first occurrence
        is_selected = group_first_rows < max(np.sort(group_first_rows)[count], 1)
        if is_selected.all():
            raise DataError(
                f"{dataset.source.path} has too few groups ({len(first_rows)}) to be split by "
                "group. Use a --group column with more distinct values."
            )
    else:
        is_selected = np.zeros(len(dataset), bool)
        is_selected[np.argsort(_compute_class_quantiles(dataset), kind="stable")[:count]] = True
    return dataset.select_images(is_selected), dataset.select_images(~is_selected)


def _compute_class_quantiles(dataset: Dataset) -> Array:
    """Return the rank of each image of `dataset` within its class, normalised to (0, 1)."""
    labels = np.zeros(len(dataset)) if dataset.labels is None else dataset.labels
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    sorted_positions = np.argsort(np.argsort(class_indices, kind="stable"))
    class_starts = np.cumsum(class_sizes) - class_sizes
    ranks = sorted_positions - class_starts[class_indices]
    quantiles: Array = (ranks + 0.5) / class_sizes[class_indices]
    return quantiles


def require_disjoint_splits(
    datasets: dict[SplitName, Dataset], device: torch.device, progress: ProgressReporter
) -> None:
    """Verify that `datasets` share no group, and that tuning does not duplicate the holdout.

    A tuning audit records no trial, so a tuning split that duplicated the holdout would allow
    unrecorded holdout queries.

    Raises:
        DataError: The splits overlap.
    """
    for first, second in combinations(datasets.values(), 2):
        _require_disjoint_groups(first, second)
    if "tuning" in datasets and "holdout" in datasets:
        searcher = CopySearcher([datasets["holdout"]], device, progress)
        _remove_duplicates(datasets["tuning"], searcher, _TUNING_LEAK_FIX)


def _require_disjoint_groups(first: Dataset, second: Dataset) -> None:
    """Raise `DataError` if `first` and `second` share a group name, compared case-insensitively."""
    if first.groups is None or second.groups is None:
        return
    second_groups = set(map(str.casefold, second.groups.tolist()))
    shared = [name for name in np.unique(first.groups).tolist() if name.casefold() in second_groups]
    if shared:
        raise DataError(
            f"{first.source.path} and {second.source.path} share "
            f"{format_count(len(shared), 'group')} ({format_list(shared, 3)}). Assign each group "
            "to one split, and retrain the generator."
        )


def _remove_duplicates(dataset: Dataset, searcher: CopySearcher, fix: str) -> tuple[Dataset, Array]:
    """Remove from `dataset` the images that duplicate an image of `searcher`.

    Real data sets contain a few duplicates. A large fraction indicates data leakage.

    Returns:
        The remaining images, and the index in `searcher` of each removed image's original.

    Raises:
        DataError: The duplicate fraction exceeds `MAX_DUPLICATE_FRACTION`. `fix` ends the message.
    """
    [searched] = searcher.datasets
    title = f"Checking {dataset.source.path.name} for leaks"
    matches = searcher.find_matches(dataset.resize_dataset(searched.size), title)
    is_duplicate = matches.is_duplicate | np.isin(dataset.pixel_digests, searched.pixel_digests)
    if is_duplicate.mean() > MAX_DUPLICATE_FRACTION:
        example = dataset.get_image_name(int(is_duplicate.argmax()))
        raise DataError(
            f"{is_duplicate.sum():,} of the {len(dataset):,} images in {dataset.source.path} "
            f"({format_percent(is_duplicate.mean())}) are also in {searched.source.path}, such as "
            f"{example}; the limit is {MAX_DUPLICATE_FRACTION:.0%}. {fix}"
        )
    return dataset.select_images(~is_duplicate), matches.original[is_duplicate]


def read_dataset(
    data: DataInput, options: DataOptions, progress: ProgressReporter, group: str | None = None
) -> Dataset:
    """Return the dataset of real images in `data`, a path or in-memory data, without a lock.

    Args:
        data: The images.
        options: The labels, intensity window and crop.
        progress: Receives progress updates.
        group: The `--group` option.
    """
    source = open_source(data)
    data_options = build_data_options(options, group)
    attach_labels(options.labels, [source], data_options)
    return read_split(source, data_options, progress)


def build_data_options(options: DataOptions, group: str | None) -> LockedDataOptions:
    """Return `options` in the form that a lock stores, without any paths."""
    values = options.model_dump(include=set(DataOptions.model_fields) - {"labels"})
    return LockedDataOptions(paths={}, group=group, **values)


def attach_labels(
    table_path: Path | None,
    sources: Sequence[ImageSource],
    data_options: LockedDataOptions,
    has_all_splits: bool = True,
) -> None:
    """Attach the label table at `table_path`, which covers all splits, to `sources`.

    Args:
        table_path: The table. With None, nothing is attached.
        sources: The opened splits.
        data_options: Specifies the label and group columns.
        has_all_splits: If false, the table may have rows for images that are not in `sources`.

    Raises:
        DataError: The table has neither a label column nor a group column.
    """
    if table_path is None or (data_options.no_labels and not data_options.group):
        return
    table = load_label_table(table_path)
    usable_columns = [*LABEL_COLUMNS, data_options.label_column, data_options.group]
    if not any(normalize_column_name(name) in table.header for name in usable_columns if name):
        raise DataError(
            f"{table_path} has no column named label. Specify the class column with "
            f"--label-column; the columns are {format_list(filter(None, table.header))}."
        )
    attach_label_table(table, sources, has_all_splits)


def read_split(
    data: DataInput | ImageSource,
    data_options: LockedDataOptions,
    progress: ProgressReporter,
    load_dataset: DatasetLoader = index_dataset,
) -> Dataset:
    """Read `data` with `load_dataset`, applying the labels, window and crop of `data_options`.

    Raises:
        DataError: The data is unreadable, or has fewer than `MIN_IMAGE_COUNT` images.
    """
    source = open_source(data)
    require_image_count(len(source), MIN_IMAGE_COUNT, source.path)
    source.label_column = data_options.label_column
    if data_options.no_labels:
        # Readable labels stay on the source, to tell class subdirectories from seed directories.
        try:
            source.labels  # noqa: B018 (reading the property raises if the labels are invalid)
        except AuditError:
            source.labels = None
    scaling = ScalingOptions(window=data_options.window, float_range=data_options.window)
    crop = CenterCrop.from_string(data_options.crop) if data_options.crop else None
    dataset = load_dataset(source, scaling, progress, data_options.group, crop)
    return replace(dataset, labels=None) if data_options.no_labels else dataset


def require_image_count(count: int, min_count: int, description: object) -> None:
    """Raise a `DataError` that starts with `description` if `count` is below `min_count`."""
    if count < min_count:
        raise DataError(
            f"{description} contains {format_count(count, 'image')}; at least {min_count} are "
            "required."
        )


def list_class_names(dataset: Dataset) -> list[str]:
    """Return the sorted class names of `dataset`, or [] if it has fewer than two classes.

    Raises:
        DataError: There are more than `MAX_CLASS_COUNT` classes.
    """
    names = [] if dataset.labels is None else np.unique(dataset.labels).tolist()
    if len(names) > MAX_CLASS_COUNT:
        raise DataError(
            f"{dataset.source.path} has {len(names):,} classes, and the limit is "
            f"{MAX_CLASS_COUNT:,}. If its subdirectories or labels are not classes, pass "
            "--no-labels."
        )
    return names if len(names) > 1 else []


def encode_labels(labels: Array | None, class_names: list[str], image_count: int) -> Array:
    """Return the index of each label in `class_names`, ignoring case if there is no exact match.

    A label that matches no class becomes `UNKNOWN_LABEL`. If `labels` is None, the result is
    `NO_LABEL` for each of `image_count` images.
    """
    if labels is None:
        return np.full(image_count, NO_LABEL)
    indices = {name.casefold(): index for index, name in enumerate(class_names)}
    indices |= {name: index for index, name in enumerate(class_names)}
    return np.array(
        [indices.get(name, indices.get(name.casefold(), UNKNOWN_LABEL)) for name in labels.tolist()]
    )
