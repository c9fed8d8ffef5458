"""Interpret the subdirectories and labels of pre-generated samples: classes, shards or runs.

The audit and the gate must interpret them identically, so this module must not import torch.
"""

import re
from collections import defaultdict
from collections.abc import Collection

from ganaudit.checkpoints.naming import has_run_id_or_step, is_round_step, normalize_class_name
from ganaudit.data.source import ImageSource
from ganaudit.runtime.errors import CheckpointError
from ganaudit.runtime.formatting import format_list

_SHARD_PATTERN = re.compile(r"(part|shard|chunk|batch|rank|gpu|worker)[-_ ]?\d+")
_NVLABS_SHARD_PATTERN = re.compile(r"\d{5,}")
_NON_SAMPLE_PATTERN = re.compile(
    r"(reals?|train|test|val|holdout|gt|ref|reference|plots|figures|grids|previews|progress)"
    r"([-_ ].*)?"
)
_VARIANT_PATTERN = re.compile(r"ema|best|last|latest|final|(psi|trunc|truncation)[-_= ]?[\d.]+")


def require_single_sample_set(
    source: ImageSource, class_names: Collection[str], is_declared: bool
) -> None:
    """Verify that the subdirectories of `source` may be pooled as the samples of one run.

    Pooling several mode-collapsed seeds would inflate diversity, and a directory of real images
    would be flagged as copies.

    Args:
        source: The samples.
        class_names: The classes of the real data.
        is_declared: Whether `source` is declared to be one set, for example by the name `seed0`.
            It is then rejected only if the subdirectory names indicate separate sets.

    Raises:
        CheckpointError: Sibling directories could be separate sets of images.
    """
    file_paths = [
        source.get_image_name(index).casefold().split("/") for index in range(len(source))
    ]
    children_by_parent = defaultdict(set)
    for directory in {tuple(parts[:-1]) for parts in file_paths}:
        for depth, name in enumerate(directory):
            children_by_parent[directory[:depth]].add(name)

    folded_class_names = {name.casefold() for name in class_names}
    for siblings in children_by_parent.values():
        if (
            len(siblings) == 1
            or _are_class_directories(siblings, folded_class_names, is_declared)
            or _are_shard_directories(siblings, file_paths)
            or (is_declared and not _are_separate_sets(siblings))
        ):
            continue
        raise CheckpointError(
            f"{source.path} is ambiguous: its directories {format_list(sorted(siblings), 3)} could "
            "be separate sets of images, or shards of one run. For separate runs, rename the "
            "directories to seed0, seed1 ...; for one run, move only its samples into a directory "
            "named seed0."
        )


def parse_class_labels(
    labels: Collection[str],
    class_names: Collection[str],
    from_directories: bool,
    is_unconditional: bool = False,
) -> list[str | int | None] | None:
    """Map the `labels` of pre-generated samples to the real data's `class_names`.

    Args:
        labels: The distinct labels of the samples.
        class_names: The classes of the real data.
        from_directories: Whether the labels are subdirectory names, not a label column.
        is_unconditional: Whether to ignore subdirectories unless one of them names a class.

    Returns:
        For each label, a name in `class_names`, a class ID, or None if it is unknown. None in place
        of the list if the labels are not classes: shard names, or one placeholder for all samples.
    """
    class_by_spelling = {name.casefold(): name for name in class_names}
    class_by_spelling |= {name: name for name in class_names}  # an exact match takes precedence
    parsed_labels = [_parse_label(label, class_by_spelling) for label in labels]
    if any(isinstance(label, str) for label in parsed_labels):
        return parsed_labels
    if not from_directories:
        return parsed_labels if len(labels) > 1 else None
    are_shards = all(
        _SHARD_PATTERN.fullmatch(label.casefold())
        or _NVLABS_SHARD_PATTERN.fullmatch(label)
        or (label.isdecimal() and len(labels) != len(class_names))
        for label in labels
    )
    return None if are_shards or is_unconditional else parsed_labels


def _parse_label(label: str, class_by_spelling: dict[str, str]) -> str | int | None:
    """Return the class name or integer class ID that `label` denotes, or None.

    `cat`, `Cat`, `class_cat` and `3_cat` are looked up in `class_by_spelling`. `3` and `class_3`
    are IDs.
    """
    normalized_label = normalize_class_name(label)
    unnumbered_label = re.sub(r"^[0-9]+[-_. ]+", "", normalized_label)
    for spelling in (label, label.casefold(), normalized_label, unnumbered_label):
        if spelling in class_by_spelling:
            return class_by_spelling[spelling]
    return int(normalized_label) if re.fullmatch(r"[0-9]{1,9}", normalized_label) else None


def _are_class_directories(siblings: set[str], class_names: set[str], is_declared: bool) -> bool:
    """Return whether every directory name in `siblings` is in `class_names`.

    `0/` to `4/` could be five seeds, so numeric names must cover all classes unless `is_declared`.
    """
    names = {name if name in class_names else normalize_class_name(name) for name in siblings}
    could_be_seeds = not is_declared and names != class_names and all(map(str.isdecimal, siblings))
    return names <= class_names and not could_be_seeds


def _are_shard_directories(siblings: set[str], file_paths: list[list[str]]) -> bool:
    """Return whether `siblings` are named as shards, such as `rank0` and `rank1`.

    NVlabs' tools write `00000/`, `00001/` ..., and number the files uniquely across all of them.
    """
    if all(map(_SHARD_PATTERN.fullmatch, siblings)):
        return True
    if not all(map(_NVLABS_SHARD_PATTERN.fullmatch, siblings)):
        return False
    file_numbers = {tuple(re.findall(r"\d+", parts[-1])[-1:]) for parts in file_paths}
    return len(file_numbers) == len(file_paths)


def _are_separate_sets(siblings: set[str]) -> bool:
    """Return whether any of `siblings` denotes a run, step, sampling variant or non-sample set."""
    if siblings == set(map(str, range(len(siblings)))):  # in 0 ... N, 100 is a class, not a step
        return False
    return any(
        has_run_id_or_step(name)
        or is_round_step(name)
        or _NON_SAMPLE_PATTERN.fullmatch(name)
        or _VARIANT_PATTERN.fullmatch(name)
        for name in siblings
    )
