"""Group the files of a checkpoint directory into runs and snapshots, by their names and types.

An ambiguous layout raises `CheckpointError`, because counting snapshots as seeds, or omitting a
seed, would bias the audit. The service's client imports this module, so it must not import torch.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ganaudit.checkpoints import naming
from ganaudit.checkpoints.file_types import LUCIDRAINS_CONFIG_FILE, detect_file_type
from ganaudit.checkpoints.naming import CheckpointName, find_run_ids, parse_checkpoint_name
from ganaudit.data.readers import MAX_PREVIEW_IMAGES, is_shard
from ganaudit.runtime.errors import CheckpointError
from ganaudit.runtime.files import is_ignored_name, walk_files
from ganaudit.runtime.formatting import format_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayoutEntry:
    """A candidate snapshot: a weights file, a samples file or an image directory."""

    name: CheckpointName
    kind: Literal["weights", "array", "images", "unreadable"]
    image_count: int = 0

    @property
    def path(self) -> Path:
        return self.name.path

    @property
    def description(self) -> str:
        """The entry's text in card notes, which distinguishes images from their directory."""
        path = self.path.as_posix()
        if self.kind != "images":
            return path
        return "loose images" if path == "." else f"images in {path}"

    @property
    def is_preview_sized(self) -> bool:
        return self.kind == "images" and self.image_count <= MAX_PREVIEW_IMAGES


@dataclass(frozen=True)
class CheckpointLayout:
    """The runs in a checkpoint directory. All other paths are relative to `directory`."""

    directory: Path
    files: list[Path]  # every file, except the excluded paths
    runs: list[list[LayoutEntry]]  # the entries of each run, which are all of one kind
    ignored: list[str]  # descriptions of the entries that are not runs
    class_names: Collection[str]  # of the real data


def read_layout(
    target: Path,
    snapshot: str | None,
    class_names: Collection[str],
    excluded_paths: Collection[Path],
) -> CheckpointLayout:
    """Return the runs and ignored entries in `target`, without loading any weights or samples.

    Args:
        target: A checkpoint directory, or a single file.
        snapshot: The value of `--snapshot`. If set, ambiguous numbers in names are read as steps.
        class_names: The classes of the real data, to recognise samples sorted by class.
        excluded_paths: Paths that are not checkpoints, such as the data, the lock and the output.

    Raises:
        CheckpointError: `target` does not exist, has no run, is ambiguous, or has a seed that is
            empty or in an unsupported format.
    """
    if not target.exists():
        raise CheckpointError(
            f"{target} does not exist. Pass the path of an existing checkpoint file or directory."
        )
    directory = target if target.is_dir() else target.parent
    root = target.resolve()
    excluded = {
        path.resolve().relative_to(root)
        for path in excluded_paths
        if root in path.resolve().parents
    }
    files = walk_files(target) if target.is_dir() else [target]
    paths = [file.relative_to(directory) for file in files]
    paths = [path for path in paths if excluded.isdisjoint([path, *path.parents])]

    all_entries = _build_entries(paths, directory)
    candidates = [entry for entry in all_entries if not _is_auxiliary_entry(entry)] or all_entries
    entries = [entry for entry in candidates if not _is_derived_entry(entry, candidates)]
    ignored = [entry.description for entry in _sort_entries_by_path({*all_entries} - {*entries})]

    entries = _merge_class_directories(entries, class_names, target)
    merged_entries = entries if snapshot else _merge_shards(entries, directory)
    runs = list(group_items(merged_entries, lambda entry: entry.name.run_key).values())
    if not runs:
        raise CheckpointError(
            f"{target} contains no run. Expected weights ({', '.join(naming.WEIGHT_SUFFIXES)}, "
            ".pkl), arrays or archives of samples, or directories of images."
        )
    for run in runs:
        _require_supported_format(run, directory)
        _require_single_source(run, runs, directory)
        _require_unambiguous_numbers(run, runs, snapshot, directory)
    if target.is_dir():
        _require_nonempty_seed_directories(entries, directory, excluded)
    logger.debug("Grouped %d files in %s into %d runs", len(paths), target, len(runs))
    return CheckpointLayout(
        directory=directory, files=paths, runs=runs, ignored=ignored, class_names=class_names
    )


def select_snapshots(
    run: list[LayoutEntry], snapshot: str | None
) -> Iterator[tuple[LayoutEntry, list[LayoutEntry]]]:
    """Yield `(entry, series)` for the snapshot to audit in each series of `run`.

    The entry is the last one that matches `snapshot`. If `snapshot` is None, it is the last EMA
    snapshot, even if raw weights were saved later. Entries with equal sort keys are all yielded.
    """
    for series in group_items(run, lambda entry: entry.name.series_key).values():
        if snapshot:
            matches = [entry for entry in series if entry.name.matches_snapshot(snapshot)]
            candidates = matches or series
        else:
            max_ema_count = max(entry.name.ema_count for entry in series)
            candidates = [entry for entry in series if entry.name.ema_count == max_ema_count]
        last_key = max(entry.name.sort_key for entry in candidates)
        yield from ((entry, series) for entry in candidates if entry.name.sort_key == last_key)


def group_items[Item](items: Iterable[Item], key: Callable[[Item], str]) -> dict[str, list[Item]]:
    """Group `items` by `key`, preserving their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def format_entry_paths(entries: Collection[LayoutEntry]) -> str:
    """Return the paths of the first three `entries` as a comma-separated string."""
    return format_list((entry.path.as_posix() for entry in entries), 3)


def _sort_entries_by_path(entries: Iterable[LayoutEntry]) -> list[LayoutEntry]:
    return sorted(entries, key=lambda entry: entry.path)


def _build_entries(paths: Iterable[Path], directory: Path) -> list[LayoutEntry]:
    """Return one entry for each weights file, samples file and image set in `paths`."""
    entries = []
    image_count_by_parent = Counter[Path]()
    for path in paths:
        file_type = detect_file_type(directory / path)
        if file_type == "image":
            image_count_by_parent[path.parent] += 1
        elif file_type:
            name = parse_checkpoint_name(path, is_file=True)
            has_lucidrains_name = re.fullmatch(r"model_\d+\.pt", str(path))
            if has_lucidrains_name and (directory / LUCIDRAINS_CONFIG_FILE).exists():
                name = replace(name, is_ambiguous=False)
            entries.append(LayoutEntry(name=name, kind=file_type))

    image_count_by_set = Counter[Path]()
    for parent, image_count in image_count_by_parent.items():
        image_count_by_set[_find_image_set_root(parent)] += image_count
    for path, image_count in image_count_by_set.items():
        name = parse_checkpoint_name(path, is_file=False)
        entries.append(LayoutEntry(name=name, kind="images", image_count=image_count))
    return _sort_entries_by_path(entries)


def _find_image_set_root(directory: Path) -> Path:
    """Return the deepest prefix of `directory` with a run ID or step, or else its first part."""
    depths = [
        depth for depth, part in enumerate(directory.parts, 1) if naming.has_run_id_or_step(part)
    ]
    return Path(*directory.parts[: max(depths, default=1)])


def _is_auxiliary_entry(entry: LayoutEntry) -> bool:
    """Return whether `entry` is a code backup, a loss history, or in wandb's `run-DATE` output."""
    if entry.kind == "weights":
        return False
    if "wandb" in entry.path.parts:
        return True
    is_full_image_set = entry.kind == "images" and not entry.is_preview_sized
    return not is_full_image_set and naming.is_auxiliary_name(entry.path.name)


def _is_derived_entry(entry: LayoutEntry, entries: list[LayoutEntry]) -> bool:
    """Return whether `entry` is an export, a preview or samples of another of `entries`."""
    if _is_training_checkpoint(entry):
        return False
    others = [other for other in entries if other is not entry and other.kind != "unreadable"]
    if entry.kind == "weights":  # an export or a pickle is superseded only by its source
        others = [other for other in others if _is_possible_export_source(other, entry)]
    weights_entries = [other for other in others if other.kind == "weights"]
    run_key = entry.name.run_key
    run_ids = set(find_run_ids(entry.path.as_posix()))
    for other in weights_entries:
        if other.name.run_key == run_key or run_ids.intersection(find_run_ids(str(other.path))):
            return True

    is_top_level = len(entry.path.parts) == 1
    if entry.kind == "unreadable":  # b/G.h5 is a peer of a/G.pt, but cache/features.pkl is not
        has_peer = any(_get_path_pattern(other) == _get_path_pattern(entry) for other in others)
        return bool(others) and not run_ids and (is_top_level or not has_peer)
    if entry.kind == "weights":
        return bool(others) and not run_ids and is_top_level
    if weights_entries:  # samples next to weights are a separate run only if they have a run ID
        return entry.is_preview_sized or not run_ids
    if not entry.is_preview_sized:
        return False
    if any(other.name.run_key == run_key and other.kind != entry.kind for other in others):
        return True
    is_preview = entry.path == Path() or naming.is_preview_name(entry.name.display_name)
    return bool(others) and not run_ids and is_preview


def _is_training_checkpoint(entry: LayoutEntry) -> bool:
    """Return whether `entry` is in a format that training scripts write, as opposed to exports."""
    name = entry.path.name.lower()
    is_nvlabs_snapshot = bool(re.fullmatch(r"network-snapshot.*\.pkl", name))
    has_training_format = name.endswith(naming.STATE_DICT_SUFFIXES) or is_nvlabs_snapshot
    return entry.kind == "weights" and has_training_format


def _is_possible_export_source(source: LayoutEntry, export: LayoutEntry) -> bool:
    return (
        _is_training_checkpoint(source)
        and not naming.is_non_generator_name(source.path.name)
        and source.name.ema_count >= export.name.ema_count
    )


def _get_path_pattern(entry: LayoutEntry) -> tuple[int, str]:
    """Return the depth of `entry.path`, and its stem without numbers."""
    return len(entry.path.parts), naming.strip_numbers(entry.path.stem.lower())


def _merge_class_directories(
    entries: list[LayoutEntry], class_names: Collection[str], target: Path
) -> list[LayoutEntry]:
    """Return one merged entry if `entries` are named after `class_names`, or else `entries`."""
    if len(entries) < 2 or any(entry.kind != "images" for entry in entries):
        return entries
    folded_class_names = {name.casefold() for name in class_names}
    directory_names = [naming.normalize_class_name(entry.path.name) for entry in entries]
    if folded_class_names.isdisjoint(directory_names):
        return entries
    are_numeric = all(name.isdecimal() for name in directory_names)
    if are_numeric or not folded_class_names.issuperset(directory_names):
        raise CheckpointError(
            f"{target} is ambiguous: {format_entry_paths(entries)} could be {len(entries)} runs, "
            "or the classes of one run. For separate runs, rename them to seed0, seed1 ...; for "
            "one run, move them into one subdirectory."
        )
    name = parse_checkpoint_name(Path(), is_file=False)
    image_count = sum(entry.image_count for entry in entries)
    return [LayoutEntry(name=name, kind="images", image_count=image_count)]


def _merge_shards(entries: list[LayoutEntry], directory: Path) -> list[LayoutEntry]:
    """Return `entries` with each series of sample files numbered 0, 1, 2 ... merged as shards."""
    candidates = [
        entry
        for entry in entries
        if entry.kind == "array"
        and not entry.name.is_ambiguous
        and not naming.has_step(str(entry.path))
    ]
    for series in group_items(candidates, lambda entry: entry.name.series_key).values():
        numbers = sorted(entry.name.steps[0] for entry in series if entry.name.steps)
        if len(numbers) < 2 or numbers[0] > 1 or numbers[-1] - numbers[0] != len(numbers) - 1:
            continue
        parent = series[0].path.parent
        are_only_entries = series == [entry for entry in entries if parent in entry.path.parents]
        are_archives = all(is_shard(entry.path) for entry in series)
        if not (are_only_entries and are_archives and find_run_ids(parent.as_posix())):
            raise CheckpointError(
                f"{directory} is ambiguous: {format_entry_paths(series)} could be shards of one "
                "set of samples, or separate sets. Concatenate shards, or move only the archives "
                "into a directory named seed0; otherwise add the seed or step to each file name."
            )
        entries = [entry for entry in entries if entry not in series]
        entries.append(LayoutEntry(name=parse_checkpoint_name(parent, is_file=False), kind="array"))
    return _sort_entries_by_path(entries)


def _require_supported_format(run: list[LayoutEntry], directory: Path) -> None:
    for entry in run:
        if entry.kind == "unreadable":
            raise CheckpointError(
                f"{directory / entry.path} is not in a supported format, even with --trust-code. "
                "Save the generator's state dict (torch.save or safetensors), export it to ONNX, "
                "or save samples as .npz or images."
            )


def _require_single_source(
    run: list[LayoutEntry], runs: list[list[LayoutEntry]], directory: Path
) -> None:
    """Raise `CheckpointError` if `run` mixes kinds, or is top-level images among other `runs`."""
    has_mixed_kinds = len({entry.kind for entry in run}) > 1
    if has_mixed_kinds or (run[0].path == Path() and len(runs) > 1):
        candidates = run if len(run) > 1 else [entries[0] for entries in runs]
        raise CheckpointError(
            f"{directory} is ambiguous: the samples could be any of "
            f"{format_entry_paths(candidates)}. Move each run into a subdirectory that contains "
            "one set of samples."
        )


def _require_unambiguous_numbers(
    run: list[LayoutEntry], runs: list[list[LayoutEntry]], snapshot: str | None, directory: Path
) -> None:
    """Raise `CheckpointError` if names in `run` differ in a number that could be a seed or step."""
    ambiguous = [entry for entry in run if entry.name.is_ambiguous]
    if snapshot or len({entry.name.steps for entry in ambiguous}) < 2:
        ambiguous = _find_snapshots_parsed_as_runs(run, runs)
    if not all(naming.is_non_generator_name(entry.path.name) for entry in ambiguous):
        raise CheckpointError(
            f"{directory} is ambiguous: {format_entry_paths(ambiguous)} could be different "
            "training seeds, or snapshots of one run. For seeds, rename them to seed0, seed1 ...; "
            "for snapshots, move them into one subdirectory."
        )


def _find_snapshots_parsed_as_runs(
    run: list[LayoutEntry], runs: list[list[LayoutEntry]]
) -> list[LayoutEntry]:
    """Return the first entry of each of `runs` whose name differs from `run` only in numbers.

    `G_epoch1_0930.pt` and `G_epoch2_0941.pt` parse as two runs, although neither contains a seed.
    The list is empty unless the steps differ.
    """
    run_pattern = naming.strip_numbers(run[0].name.run_key)
    similar_entries = [
        entry
        for entry, *_ in runs
        if naming.strip_numbers(entry.name.run_key) == run_pattern
        and naming.has_run_id_or_step(re.sub("/.*", "", entry.name.display_name))
    ]
    return similar_entries if len({entry.name.steps for entry in similar_entries}) > 1 else []


def _require_nonempty_seed_directories(
    entries: list[LayoutEntry], directory: Path, excluded_paths: set[Path]
) -> None:
    """Raise `CheckpointError` if a seed subdirectory of `directory` contains none of `entries`.

    Omitting crashed seeds would cause survivorship bias.
    """
    audited_run_ids = {
        run_id for entry in entries for run_id in find_run_ids(entry.path.as_posix())
    }
    if not audited_run_ids:
        return
    parents = {parent for entry in entries for parent in entry.path.parents}
    sibling_paths = [
        parent / child.name
        for parent in parents
        if not find_run_ids(parent.as_posix())
        for child in (directory / parent).iterdir()
    ]
    for path in sorted(sibling_paths):
        if not (directory / path).is_dir() or path in excluded_paths or is_ignored_name(path.name):
            continue
        # Lightning creates a version directory at every launch, even one that only runs a test.
        run_ids = {run_id for run_id in find_run_ids(path.name) if not run_id.startswith("version")}
        if run_ids - audited_run_ids:
            raise CheckpointError(
                f"{directory / path} is named as a seed, but contains no weights and no set of "
                f"samples. Add its checkpoint, or move it out of {directory}."
            )
