"""`ganaudit split`: divide one data set into training, tuning, holdout and audit splits."""

import logging
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from ganaudit.data.dataset import Dataset
from ganaudit.lock.store import DEFAULT_LOCK_DIRECTORY
from ganaudit.metrics.feature_set import MIN_IMAGE_COUNT
from ganaudit.project.config import DEFAULT_CONFIG_PATH, load_config, merge_options
from ganaudit.project.config_writer import (
    LABEL_SOURCE_KEYS,
    SPLIT_NAMES,
    build_split_settings,
    format_setting,
    write_split_settings,
)
from ganaudit.project.split_writer import (
    create_staging_directory,
    remove_stale_staging_directories,
    write_splits,
)
from ganaudit.project.splits import (
    MIN_CALIBRATION_IMAGES,
    MIN_TRAINING_IMAGES,
    list_class_names,
    read_dataset,
)
from ganaudit.project.stratified_split import (
    assign_deduplicated_splits,
    find_first_occurrences,
    has_minimum_split_size,
)
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.devices import select_device
from ganaudit.runtime.errors import ConfigurationError, DataError
from ganaudit.runtime.files import handle_write_errors, write_text_atomically
from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.option_types import DataInput
from ganaudit.schema.options import AuditOptions, DataOptions, SplitSizeOptions
from ganaudit.schema.results import SPLIT_SUMMARY_FILE, SplitCounts, SplitSummary
from ganaudit.verdict.criteria.mode_coverage import MIN_HOLDOUT_CLASS_SIZE

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_DIRECTORY = Path("splits")
_MIN_TRAINING_GROUP_COUNT = 4
# With fewer groups, the two that an audit split needs are too large a loss for training.
_MIN_GROUP_COUNT_FOR_AUDIT_SPLIT = 30


def split(
    data: DataInput,
    *,
    out: str | Path = DEFAULT_OUTPUT_DIRECTORY,
    config: str | Path | None = None,
    progress: ProgressReporter | None = None,
    **options: Any,
) -> SplitSummary:
    """Copy the images of `data` into splits that share no group and no near-duplicate.

    Args:
        data: The images to split.
        out: The output directory. It must be new or empty.
        config: The config file; by default `ganaudit.toml`, if it exists.
        progress: Receives progress updates.
        **options: The command's flags as keywords, such as `holdout_size` or `group`.

    Returns:
        The summary that is also written to `split.json` in `out`.

    Raises:
        ConfigurationError: If an option or `out` is invalid.
        DataError: If the data is unreadable or too small to split.
    """
    output_directory = Path(out)
    progress = progress or ProgressReporter()
    size_options, data_options = _parse_options(config, options)
    device = select_device(data_options.device)
    remove_stale_staging_directories(output_directory)
    _validate_output_directory(output_directory, data)

    with create_staging_directory(output_directory) as staging_directory:
        dataset = read_dataset(data, data_options, progress, data_options.group)
        class_names = list_class_names(dataset)
        sizes = compute_held_out_sizes(len(dataset), size_options, _count_groups(dataset))
        logger.info("Splitting %d images, with target sizes %s", len(dataset), sizes)
        assignments, duplicate_groups = assign_deduplicated_splits(
            dataset, list(sizes.values()), size_options.seed, device, progress
        )
        masks = {name: assignments == index for index, name in enumerate(["train", *sizes])}
        _validate_split_sizes(dataset, masks)

        split_names = np.array(list(masks))[assignments[np.argsort(dataset.rows)]]  # source order
        with (
            progress.track_task("Copying", len(dataset)) as advance,
            handle_write_errors(output_directory),
        ):
            paths = write_splits(
                dataset.source, split_names, staging_directory, data_options.group, advance
            )
        counts = {
            name: _summarize_split(dataset.select_images(masks[name]), paths[name], class_names)
            for name in SPLIT_NAMES
            if name in masks
        }
        summary = SplitSummary(
            created=datetime.now(UTC),
            source=dataset.digest,
            seed=size_options.seed,
            parts=counts,
            reading=_dump_data_options(data_options),
            near_duplicates=int((np.bincount(duplicate_groups)[duplicate_groups] > 1).sum()),
            notes=list(_generate_split_warnings(counts)),
        )
        summary_text = summary.model_dump_json(indent=1) + "\n"
        write_text_atomically(staging_directory / SPLIT_SUMMARY_FILE, summary_text)
    logger.info("Wrote the splits to %s", output_directory)
    return summary


def register_splits(
    summary: SplitSummary, output_directory: Path, config: Path | None
) -> list[str]:
    """Write the splits of `summary` to `config`, if that exists, sets no data and has no lock.

    Returns:
        Terminal lines that state the next command to run.
    """
    config_path = config or DEFAULT_CONFIG_PATH
    settings = build_split_settings(summary, output_directory, config_path.parent)
    lines = [f"  {format_setting(key, value)}" for key, value in settings.items()]
    if DEFAULT_LOCK_DIRECTORY.exists():
        problem = f"{DEFAULT_LOCK_DIRECTORY} is for other splits"
        return [f"{problem}. To use the new ones, rename it and set:", *lines]
    if not config_path.exists():
        if output_directory.resolve().is_relative_to(Path.cwd()):
            return ["Next: ganaudit init, then ganaudit lock"]
        return [f"Next: ganaudit init, then ganaudit lock with these in {config_path}:", *lines]
    if write_split_settings(config_path, settings):
        config_flag = f" --config {config_path}" if config else ""
        return [f"Added the splits to {config_path}. Next: ganaudit lock{config_flag}"]
    return [f"{config_path} names other data and was not changed. For these splits, set:", *lines]


def compute_held_out_sizes(
    image_count: int, options: SplitSizeOptions, group_count: int | None = None
) -> dict[str, int]:
    """Return the target image count of each held-out split, by name.

    The default holdout has at most 10,000 images, since an audit draws no more samples by default.

    Args:
        image_count: The size of the data set.
        options: The requested sizes, each a fraction (below 1) or a count. A size of 0 omits the
            tuning or audit split.
        group_count: The number of groups, if the images are grouped.

    Raises:
        ConfigurationError: If a requested size is too small.
        DataError: If too few images remain for training.
    """
    default_audit_size = image_count // 20
    if image_count >= 10 * MIN_CALIBRATION_IMAGES:
        default_audit_size = max(default_audit_size, MIN_CALIBRATION_IMAGES)
    requested_and_default = {
        "holdout": (options.holdout_size, min(image_count // 5, 10_000)),
        "tuning": (options.tuning_size, min(image_count // 10, 5_000)),
        "audit": (options.audit_size, min(default_audit_size, 5_000)),
    }
    has_few_groups = group_count and group_count < _MIN_GROUP_COUNT_FOR_AUDIT_SPLIT
    if options.audit_size is None and has_few_groups:
        del requested_and_default["audit"]

    sizes = {}
    for name, (requested, default) in requested_and_default.items():
        if requested is None:
            sizes[name] = max(default, MIN_IMAGE_COUNT)
        elif requested or name == "holdout":
            sizes[name] = round(requested * image_count if requested < 1 else requested)
            if sizes[name] < MIN_IMAGE_COUNT:
                raise ConfigurationError(
                    f"--{name}-size resolves to {format_count(sizes[name], 'image')}; at least "
                    f"{MIN_IMAGE_COUNT} are required. Increase --{name}-size."
                )
    held_out_count = sum(sizes.values())
    if image_count - held_out_count < MIN_TRAINING_IMAGES:
        raise DataError(
            f"Holding out {held_out_count:,} of {format_count(image_count, 'image')} leaves fewer "
            f"than {MIN_TRAINING_IMAGES} training images. Add images, or reduce --holdout-size, "
            "--tuning-size or --audit-size."
        )
    return sizes


def _parse_options(
    config: str | Path | None, keywords: dict[str, Any]
) -> tuple[SplitSizeOptions, AuditOptions]:
    """Return the split size options in `keywords`, and the remainder merged with `config`."""
    size_keys = SplitSizeOptions.model_fields
    size_options = SplitSizeOptions.validate_input(
        {key: value for key, value in keywords.items() if key in size_keys and value is not None},
        "Options",
    )
    overrides = {key: value for key, value in keywords.items() if key not in size_keys}
    overrides["group"] = size_options.group
    return size_options, merge_options(load_config(config), overrides)


def _validate_output_directory(directory: Path, data: DataInput) -> None:
    """Raise `ConfigurationError` unless `directory` is new or empty, and is outside `data`."""
    has_content = directory.exists() and (directory.is_file() or any(directory.iterdir()))
    if directory.is_symlink() or has_content:
        raise ConfigurationError(
            f"{directory} already exists, and split does not overwrite it. Pass a new directory "
            "with --out. A new holdout would overlap the training data of earlier splits."
        )
    if isinstance(data, str | Path) and directory.resolve().is_relative_to(Path(data).resolve()):
        raise ConfigurationError(
            f"{directory} is inside {data}, so the splits would become part of the data. Pass a "
            f"directory outside {data} with --out."
        )


def _validate_split_sizes(dataset: Dataset, masks: dict[str, Array]) -> None:
    """Raise `DataError` if any of `masks` selects too few images or groups of `dataset`."""
    if dataset.groups is None:
        group_ids = np.arange(len(dataset))
        cause = "Too many images are near-duplicates or belong to single-image classes."
    else:
        group_ids = find_first_occurrences(dataset.groups)
        cause = (
            f"The images are in {format_count(len(set(group_ids)), 'group')}. Groups are never "
            "divided, and groups that share a near-duplicate are merged."
        )
    for name, mask in masks.items():
        image_count = int(mask.sum())
        group_sizes = np.unique_counts(group_ids[mask]).counts
        if name == "train":
            has_enough_groups = len(group_sizes) >= _MIN_TRAINING_GROUP_COUNT
            is_valid = image_count >= MIN_TRAINING_IMAGES and has_enough_groups
        else:
            is_valid = has_minimum_split_size(image_count, int(group_sizes.max(initial=0)))
        if not is_valid:
            raise DataError(
                f"The {len(dataset):,} images of {dataset.source.path} leave too few for the "
                f"{name} split ({image_count:,} assigned). {cause} Add data, or pass "
                "--audit-size 0 or --tuning-size 0."
            )


def _count_groups(dataset: Dataset) -> int | None:
    return None if dataset.groups is None else len(np.unique(dataset.groups))


def _summarize_split(dataset: Dataset, path: Path, class_names: list[str]) -> SplitCounts:
    label_counts = Counter([] if dataset.labels is None else dataset.labels.tolist())
    return SplitCounts(
        path=path.name,
        images=len(dataset),
        groups=_count_groups(dataset),
        families={name: label_counts[name] for name in class_names},
    )


def _dump_data_options(options: AuditOptions) -> dict[str, Any]:
    """Return the non-default data options of `options`, which are needed to read the splits."""
    keys = {"group", *DataOptions.model_fields} - set(LABEL_SOURCE_KEYS)
    return options.model_dump(mode="json", include=keys, exclude_defaults=True)


def _generate_split_warnings(counts: dict[str, SplitCounts]) -> Iterator[str]:
    """Yield warnings about missing labels, rare classes and undersized splits in `counts`."""
    holdout = counts["holdout"]
    if not holdout.families:
        yield (
            "The data has no labels, so the splits are not stratified. The lock will use clusters "
            "as classes."
        )
    rare_classes = [
        f"{name} ({count})"
        for name, count in sorted(holdout.families.items(), key=lambda item: item[1])
        if count < MIN_HOLDOUT_CLASS_SIZE
    ]
    if rare_classes:
        yield (
            f"Too rare to judge, with under {MIN_HOLDOUT_CLASS_SIZE} images in the holdout: "
            f"{format_list(rare_classes)}. Expect mode_coverage to be inconclusive, which prevents "
            "a pass. Add images, merge classes or raise --holdout-size."
        )
    if min(holdout.images, holdout.groups or MIN_CALIBRATION_IMAGES) < MIN_CALIBRATION_IMAGES:
        groups = f" in {holdout.groups:,} groups" if holdout.groups else ""
        yield (
            f"A holdout of {holdout.images:,} images{groups} can detect large faults, but "
            "borderline results will be inconclusive. `ganaudit selftest` shows what it detects."
        )
    audit = counts.get("audit")
    min_audit_size = min(MIN_CALIBRATION_IMAGES, counts["train"].images)
    if audit and (audit.groups or audit.images < min_audit_size):
        yield (
            "The audit split calibrates the copy threshold only if it has "
            f"{MIN_CALIBRATION_IMAGES:,} images and no groups, so this one is unused. To train on "
            "its images too, split again with --audit-size 0 before training."
        )
