"""Define the run records, and deduplicate runs so that each independent training counts once.

Three checks apply: the lineage in NVlabs' `training_options.json`, equal content digests, and the
correlation of weights.
"""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path, PureWindowsPath
from typing import Literal

from pydantic import ConfigDict, NonNegativeInt
from torch import nn

from ganaudit.checkpoints.file_types import TRAINING_OPTIONS_FILE
from ganaudit.checkpoints.layout import CheckpointLayout, LayoutEntry
from ganaudit.checkpoints.naming import find_declared_seeds
from ganaudit.checkpoints.weights import (
    compute_half_precision_digest,
    compute_weight_sketch,
    get_state_dict,
    has_weight_matrices,
)
from ganaudit.data.dataset import Dataset
from ganaudit.runtime.errors import CheckpointError, convert_error_class, wrap_errors
from ganaudit.runtime.files import read_bounded_bytes
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.evidence import DECLARED_SEED_SUFFIX

_MAX_WEIGHT_CORRELATION = 0.3
_MAX_TRAINING_OPTIONS_BYTES = 2**20  # typical files have about 2,000


@dataclass(frozen=True)
class RunLineage:
    """A run's seed, initial checkpoint and training set size, from `training_options.json`."""

    seed: int | None = None
    initial_checkpoint: str | None = None  # the network that it was fine-tuned from
    training_image_count: int | None = None  # the maximum over the run and its ancestors

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.seed is not None:
            notes.append(f"trained with seed {self.seed}")
        if self.initial_checkpoint:
            notes.append(f"resumed from {PureWindowsPath(self.initial_checkpoint).name}")
        return notes

    def is_sibling_fine_tune(self, other: RunLineage) -> bool:
        """Return whether `self` and `other` have one initial checkpoint and different seeds."""
        return (
            bool(self.initial_checkpoint)
            and self.initial_checkpoint == other.initial_checkpoint
            and len({self.seed, other.seed} - {None}) == 2
        )


@dataclass
class RunInfo:
    """An opened run: a generator network, or a set of pre-generated samples."""

    name: str
    path: Path  # relative to the checkpoint directory
    digest: str  # identifies the audited file or samples on the card
    content_digest: str  # equal for duplicates, regardless of file format and precision
    content: nn.Module | Dataset | None  # None for pre-generated samples that are not finite
    notes: list[str] = field(default_factory=list)
    non_finite: str | None = None  # what contains NaN or infinity, such as "its samples"
    training_images: int | None = None  # the training set size in its `training_options.json`
    lineage: RunLineage = field(default_factory=RunLineage)
    is_exported_graph: bool = False  # an ONNX graph or a `torch.export` program

    @property
    def kind(self) -> Literal["weights", "samples"]:
        return "weights" if isinstance(self.content, nn.Module) else "samples"


def create_network_run(
    name: str, path: Path, digest: str, network: nn.Module, notes: list[str]
) -> RunInfo:
    """Return the `RunInfo` of `network`, with its content digest and any non-finite weight key."""
    state_dict = get_state_dict(network)
    run = RunInfo(
        name=name, path=path, digest=digest, content_digest=digest, content=network, notes=notes
    )
    if has_weight_matrices(state_dict):
        run.content_digest = compute_half_precision_digest(state_dict)
    else:
        run.notes.append(f"its weights cannot be seen, {DECLARED_SEED_SUFFIX}")
    for key, tensor in state_dict.items():
        if not tensor.isfinite().all():
            run.non_finite = f"its weights ({key})"
            break
    return run


def deduplicate_runs(runs: Iterable[RunInfo]) -> tuple[list[RunInfo], list[str]]:
    """Return the first of `runs` with each content digest, and a note on each duplicate."""
    run_by_digest: dict[str, RunInfo] = {}
    notes = []
    for run in runs:
        original = run_by_digest.setdefault(run.content_digest, run)
        if original is not run:
            notes.append(f"{run.name} equals {original.name}, so they count once.")
            image_count = max(original.training_images or 0, run.training_images or 0)
            original.training_images = image_count or None
    return list(run_by_digest.values()), notes


def require_independent_runs(runs: list[RunInfo], location: Path | str) -> None:
    """Verify by weight correlation that no two of `runs` are snapshots of one training run.

    Names cannot always distinguish snapshots from seeds, but weight correlation can. Fine-tunes of
    one network correlate too, so runs that declare different seeds are accepted with a note.

    Args:
        runs: The deduplicated runs. Notes are appended to them in place.
        location: The source of the runs, for error messages.

    Raises:
        CheckpointError: Two runs without different declared seeds have correlated weights, or only
            one of them is an exported graph, so that their weights cannot be compared.
    """
    sketches = [
        (run, compute_weight_sketch(run.content))
        for run in runs
        if isinstance(run.content, nn.Module)
    ]
    for (first, first_sketch), (second, second_sketch) in combinations(sketches, 2):
        is_comparable = len(first_sketch) == len(second_sketch)
        correlation = float(first_sketch @ second_sketch) if is_comparable else 0
        if _has_distinct_declared_seeds(first, second):
            has_note = any(note.endswith(DECLARED_SEED_SUFFIX) for note in second.notes)
            if correlation > _MAX_WEIGHT_CORRELATION and not has_note:
                second.notes.append(
                    f"correlated with {first.name} ({correlation:.2f}), {DECLARED_SEED_SUFFIX}"
                )
        elif first.is_exported_graph != second.is_exported_graph:
            raise CheckpointError(
                f"{location} is ambiguous: {first.path} and {second.path} could be two runs, or a "
                "network and its export. For separate runs, rename them to seed0, seed1 ...; "
                "otherwise keep only the release candidate."
            )
        elif correlation > _MAX_WEIGHT_CORRELATION:
            raise CheckpointError(
                f"{location} is ambiguous: the weights of {first.path} and {second.path} are "
                f"correlated ({correlation:.2f}), so they are snapshots of one run, or fine-tunes "
                "of one network. For fine-tunes, rename them to seed0, seed1 ...; for snapshots, "
                "keep only the release candidate."
            )


def _has_distinct_declared_seeds(first: RunInfo, second: RunInfo) -> bool:
    first_seeds = find_declared_seeds(first.name)
    second_seeds = find_declared_seeds(second.name)
    if first_seeds and second_seeds and first_seeds != second_seeds:
        return True
    return first.lineage.is_sibling_fine_tune(second.lineage)


def resolve_lineages(
    layout: CheckpointLayout,
) -> tuple[list[tuple[list[LayoutEntry], RunLineage]], list[str]]:
    """Select the last leaf of each tree of resumed runs in `layout`, and exclude the other runs.

    Returns:
        The entries and lineage of each remaining run, and a note on each excluded run.

    Raises:
        CheckpointError: A `training_options.json` is invalid, runs resume from each other in a
            cycle, or two runs have the same seed and initial checkpoint.
    """
    training_runs = _read_training_nodes(layout)
    for training in training_runs:
        training.parent = _find_parent_node(training, training_runs)
    ancestors = {ancestor for training in training_runs for ancestor in training.ancestry[1:]}
    last_leaf_by_root = {
        training.root: training for training in training_runs if training not in ancestors
    }
    selected = list(last_leaf_by_root.values())
    notes = [
        _describe_excluded_training_run(training, selected)
        for training in training_runs
        if training not in selected
    ]
    _require_distinct_seeds(selected, layout.directory)
    return [(training.entries, training.lineage) for training in selected], notes


class _TrainingSetOptions(FrozenModel):
    """The fields of `training_set_kwargs` that identify the training data."""

    model_config = ConfigDict(extra="ignore")

    path: str = ""
    max_size: NonNegativeInt | None = None  # the distinct images, before `xflip` doubles them


class _TrainingOptions(FrozenModel):
    """The fields of `training_options.json` that determine a run's lineage."""

    model_config = ConfigDict(extra="ignore")

    random_seed: int | None = None
    resume_pkl: str | None = None
    run_dir: str = ""
    training_set_kwargs: _TrainingSetOptions = _TrainingSetOptions()

    @property
    def dataset_key(self) -> tuple[str, int | None]:
        dataset = self.training_set_kwargs
        return PureWindowsPath(dataset.path).stem, dataset.max_size


@dataclass(eq=False)
class _TrainingNode:
    """One launch of a training script: a node in the tree of resumed runs."""

    entries: list[LayoutEntry]
    directory: Path
    options: _TrainingOptions
    parent: _TrainingNode | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.entries[-1].name.display_name

    @property
    def ancestry(self) -> list[_TrainingNode]:
        """This training, followed by its ancestors from the nearest to the oldest."""
        ancestry = [self]
        while (parent := ancestry[-1].parent) and parent not in ancestry:
            ancestry.append(parent)
        return ancestry

    @property
    def root(self) -> _TrainingNode:
        """The oldest ancestor with the same `dataset_key`. Older ones are pretrained networks."""
        dataset_key = self.options.dataset_key
        return [node for node in self.ancestry if node.options.dataset_key == dataset_key][-1]

    @property
    def lineage(self) -> RunLineage:
        image_counts = [node.options.training_set_kwargs.max_size or 0 for node in self.ancestry]
        return RunLineage(
            seed=self.root.options.random_seed,
            initial_checkpoint=self.root.options.resume_pkl,
            training_image_count=max(image_counts) or None,
        )


def _read_training_nodes(layout: CheckpointLayout) -> list[_TrainingNode]:
    directories = [
        _find_training_directory(entries[-1].path, layout.directory) for entries in layout.runs
    ]
    run_count_by_directory = Counter(directories)
    training_runs = []
    for entries, directory in zip(layout.runs, directories, strict=True):
        options = _read_training_options(directory / TRAINING_OPTIONS_FILE)
        if run_count_by_directory[directory] > 1:
            # The file could describe any of these runs, so only its dataset applies to all.
            options = _TrainingOptions(training_set_kwargs=options.training_set_kwargs)
        training_runs.append(_TrainingNode(entries=entries, directory=directory, options=options))
    return training_runs


def _find_training_directory(path: Path, root: Path) -> Path:
    """Return the nearest ancestor of `root / path` that contains `training_options.json`.

    If there is none, the nearest directory is returned.
    """
    directories = [root / parent for parent in (path, *path.parents) if (root / parent).is_dir()]
    for directory in directories:
        if (directory / TRAINING_OPTIONS_FILE).exists():
            return directory
    return directories[0]


def _read_training_options(path: Path) -> _TrainingOptions:
    if not path.is_file():
        return _TrainingOptions()
    hint = "Restore the file that the training script wrote."
    with (
        convert_error_class(CheckpointError),
        wrap_errors(f"{path} cannot be read", hint, CheckpointError),
    ):
        content = json.loads(read_bounded_bytes(path, _MAX_TRAINING_OPTIONS_BYTES))
        return _TrainingOptions.validate_input(content, path)


def _find_parent_node(
    child: _TrainingNode, training_runs: list[_TrainingNode]
) -> _TrainingNode | None:
    """Return the training run that `child` resumed from, or None if there is no unique match.

    Directories get moved and renamed, so the match is the run whose recorded or current path
    shares the longest suffix with the directory of `resume_pkl`.
    """
    resume_path = child.options.resume_pkl
    if not resume_path:
        return None
    resume_directory = PureWindowsPath(resume_path).parent  # it accepts both path separators
    match_lengths = {
        training: max(
            _get_common_suffix_length(resume_directory, PureWindowsPath(directory))
            for directory in (training.options.run_dir, training.directory.resolve())
        )
        for training in training_runs
        if training.options.resume_pkl != resume_path
    }
    max_length = max(match_lengths.values(), default=0)
    matches = [training for training, length in match_lengths.items() if length == max_length > 0]
    return matches[0] if len(matches) == 1 else None


def _get_common_suffix_length(first: PureWindowsPath, second: PureWindowsPath) -> int:
    """Return the number of trailing components that `first` and `second` have in common."""
    count = 0
    for first_part, second_part in zip(first.parts[::-1], second.parts[::-1], strict=False):
        if first_part != second_part:
            break
        count += 1
    return count


def _describe_excluded_training_run(dropped: _TrainingNode, selected: list[_TrainingNode]) -> str:
    """Return a note that names the selected training which supersedes `dropped`."""
    for training in selected:
        if dropped.root is training.root:
            return (
                f"{training.name} and {dropped.name} are one training, resumed, so they count once."
            )
        if dropped in training.ancestry:
            return f"{dropped.name} is not audited: {training.name} was fine-tuned from it."
    raise CheckpointError(
        f"{dropped.directory / TRAINING_OPTIONS_FILE}: the resume_pkl references of {dropped.name} "
        "form a cycle. Keep only the release candidate."
    )


def _require_distinct_seeds(training_runs: list[_TrainingNode], directory: Path) -> None:
    for first, second in combinations(training_runs, 2):
        seed = first.lineage.seed
        if (
            seed is not None
            and seed == second.lineage.seed
            and first.lineage.initial_checkpoint == second.lineage.initial_checkpoint
        ):
            raise CheckpointError(
                f"{directory}: according to their {TRAINING_OPTIONS_FILE}, {first.name} and "
                f"{second.name} both started with seed {seed}, so they are not independent runs. "
                "Remove one run, or retrain it with a different --seed."
            )
