"""Parse checkpoint paths: the run, the training step and the network that a name refers to.

A run ID is a token such as `seed3`, `run2` or `version_0`. The gate imports this module, so it
must not import numpy or torch.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

STATE_DICT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
WEIGHT_SUFFIXES = (*STATE_DICT_SUFFIXES, ".onnx", ".pt2")
AMBIGUOUS_SUFFIXES = (".pkl", ".pickle", ".bin", ".model")  # also used for other content
UNSUPPORTED_SUFFIXES = (".h5", ".keras", ".pb", ".tflite")  # weights of other frameworks

_WORD_START = r"(?<![a-z])"
_WORD_END = r"(?![a-z])"
_RUN_ID_PATTERN = re.compile(
    rf"(?:seed|{_WORD_START}(?:run|trial|rep|fold|version))[-_= ]?\d+"
    rf"|{_WORD_START}s\d{{1,2}}(?!\d)"
)
_STEP_UNITS = "epoch|step|iteration|iter|kimg|snapshot|checkpoint|ckpt"
_STEP_PATTERN = re.compile(  # epoch_9, step=10k
    rf"(?:{_STEP_UNITS}|(?<![a-z0-9])(?:e|ep|it|tick))s?[-_= ]?"
    rf"(?P<step>\d+)(?P<thousands>k{_WORD_END})?"
)
_LEADING_STEP_PATTERN = re.compile(  # 10_epochs, 50k_steps
    r"(?P<step>\d+)(?P<thousands>k)?[-_ ]?(?:epochs?|steps|iters|kimg)"
)
_ROUND_STEP_PATTERN = re.compile(r"((g|gen|generator|model|samples)_?)?0*[1-9]\d*00")
_METRIC_VALUE_PATTERN = re.compile(r"[a-z_]*(?:(?:loss|fid|kid)[-_=]?-?\d+(?:\.\d+)?|=-?\d+\.\d+)")
_MMAGIC_BEST_METRIC_PATTERN = re.compile(
    r"(?<=^best_)(?:fid|is|kid|swd|ppl|ms-ssim)[-_].*(?=iter|epoch)"
)
_TAG_PATTERN = re.compile(rf"{_WORD_START}(?:latest|last|final|best|current){_WORD_END}")
# BigGAN-PyTorch rotates through a few files with each of these suffixes.
_BIGGAN_BACKUP_PATTERN = re.compile(r"(?<=_)(?:best|copy)\d$")
# In NVlabs' run directories, the numbers after the first are hyperparameters, not steps.
_NVLABS_RUN_PATTERN = re.compile(r"\d{5}-.+-.+")
_EMA_PATTERN = re.compile(rf"(?:{_WORD_START}|(?<=g))ema{_WORD_END}")
_DISCRIMINATOR_PATTERN = re.compile(
    rf"discrim|critic|{_WORD_START}(?:(?:net)?d|dnet|disc?){_WORD_END}"
)
_TRAINING_STATE_PATTERN = re.compile(
    r"opt|sched|scaler|rng|noise|latent|losses|history|args|config|stats|^state_dict"
)
_PREVIEW_PATTERN = re.compile(
    r"sample|image|img|fake|grid|preview|result|output|plot|fig|log|loss|noise|stat|wandb|board"
)
_AUXILIARY_PATTERN = re.compile(
    r"((fixed|fid|inception|train|real|source|g|d)_)*"
    r"(code|src|source|docs|assets|logs?|loss(es)?|hist(ory)?|metrics|stat(istic)?s|moments|labels"
    r"|latents?)(_backup)?|fixed_(noise|z)"
)
_STORAGE_DIRECTORY_PATTERN = re.compile(
    r"checkpoints?|ckpts?|snapshots?|weights|models?|saved?|epochs|steps|raw"
)


@dataclass(frozen=True)
class CheckpointName:
    """A parsed path, relative to the checkpoint directory."""

    path: Path
    display_name: str  # the run's name, if this is the audited snapshot
    run_key: str  # equal for all files of one training run
    series_key: str  # equal for all snapshots of one network
    steps: tuple[int, ...]
    tag: str  # "last", "best", "copy" or ""
    is_ambiguous: bool  # it contains a number that could be a step or a seed

    @property
    def ema_count(self) -> int:
        """The number of components of `path` that contain an EMA token.

        A boolean is insufficient, because a run directory may be named `..._ema`, as in BigGAN.
        """
        return sum(map(is_ema_name, self.path.parts))

    @property
    def sort_key(self) -> tuple[bool, bool, tuple[int, ...], int]:
        """A key that sorts the latest snapshot last and, within a step, the EMA weights last."""
        return self.tag == "last", not self.tag, self.steps, self.ema_count

    def matches_snapshot(self, snapshot: str | None) -> bool:
        """Return whether `snapshot`, the value of `--snapshot`, can select this file."""
        if not snapshot or snapshot in ("last", self.tag):
            return True
        return snapshot.isdecimal() and int(snapshot) in self.steps


def parse_checkpoint_name(path: Path, is_file: bool) -> CheckpointName:
    """Return the run key, series key, steps and tag parsed from `path`.

    A top-level subdirectory is one run, unless it is named as a snapshot. Only run IDs divide it
    into more runs.

    Args:
        path: A file or a directory, relative to the checkpoint directory.
        is_file: Whether `path` is a file, whose suffix is then ignored.
    """
    if is_file:
        directories = list(path.parts[:-1])
        parts = [*directories, path.stem.removesuffix(".tar")]
    else:
        directories = parts = list(path.parts) or [""]

    for depth in range(len(directories), 0, -1):
        if _NVLABS_RUN_PATTERN.fullmatch(directories[depth - 1]):
            return _parse_nvlabs_run_path(path, is_file, depth)
    if is_file and (backup := _BIGGAN_BACKUP_PATTERN.search(path.stem)):
        original_path = path.with_stem(path.stem[: backup.start() - 1] or "_")
        return replace(parse_checkpoint_name(original_path, is_file), path=path, tag=backup[0][:-1])

    top_key, steps, is_ambiguous = _parse_top_component(parts[0], is_file and len(parts) == 1)
    component_keys = []
    for part in parts[1:]:
        stem, labelled_steps = _strip_snapshot_tokens(part.lower())
        component_keys.append(strip_numbers(stem))
        if part is not parts[-1] and not labelled_steps and not find_run_ids(path.as_posix()):
            is_ambiguous |= bool(re.search(r"\d", stem))  # sweep/0/G.pt, or steps/500/G.pt
        steps += labelled_steps or map(int, _find_numbers(stem))

    top_run_ids = set(find_run_ids(parts[0]))
    run_id_parts = [part for part in parts[1:] if set(find_run_ids(part)) - top_run_ids]
    run_key = "/".join([top_key, *dict.fromkeys(find_run_ids("/".join(run_id_parts)))])
    return CheckpointName(
        path=path,
        display_name="/".join([parts[0], *run_id_parts]),
        run_key=run_key,
        series_key=_build_series_key(run_key, component_keys) if is_file else run_key,
        steps=tuple(steps),
        tag=_find_tag(path),
        is_ambiguous=is_ambiguous,
    )


def is_same_run(sibling_file: Path, audited_file: Path) -> bool:
    """Return whether `sibling_file` belongs to the same training run as `audited_file`."""
    sibling_name = parse_checkpoint_name(Path(sibling_file.name), is_file=True)
    audited_name = parse_checkpoint_name(Path(audited_file.name), is_file=True)
    return sibling_name.run_key == audited_name.run_key or is_non_generator_name(sibling_file.name)


def find_run_ids(name: str) -> list[str]:
    """Return the run IDs in `name`, normalised: `seed_03` becomes `seed3`."""
    run_ids = _RUN_ID_PATTERN.findall(name.lower())
    return [re.sub(r"[-_= ]?0*(\d+)", r"\1", run_id) for run_id in run_ids]


def find_declared_seeds(name: str) -> set[str]:
    """Return the run IDs of the form `seedN` in `name`.

    `version_1` and `run2` only count launches of a script, which may have resumed an earlier run.
    """
    return {run_id for run_id in find_run_ids(name) if run_id.startswith("seed")}


def has_step(name: str) -> bool:
    """Return whether `name` contains a step with its unit, such as `epoch_9` or `10_epochs`."""
    return bool(_STEP_PATTERN.search(name.lower()) or _LEADING_STEP_PATTERN.search(name.lower()))


def has_run_id_or_step(name: str) -> bool:
    """Return whether `name` contains a run ID or a step, such as `seed3` or `epoch_9`."""
    return any(pattern.search(name.lower()) for pattern in (_RUN_ID_PATTERN, _STEP_PATTERN))


def is_round_step(name: str) -> bool:
    """Return whether `name` is a multiple of 100, such as `500` or `G_2000`, as steps often are."""
    return bool(_ROUND_STEP_PATTERN.fullmatch(name.lower()))


def is_ema_name(name: str) -> bool:
    """Return whether `name` refers to exponential moving average (EMA) weights."""
    return bool(_EMA_PATTERN.search(name.lower()))


def is_discriminator_name(name: str) -> bool:
    return bool(_DISCRIMINATOR_PATTERN.search(name.lower()))


def is_non_generator_name(name: str) -> bool:
    """Return whether `name` denotes a discriminator, optimiser state or an auxiliary file."""
    is_training_state = bool(_TRAINING_STATE_PATTERN.search(name.lower()))
    return is_training_state or is_discriminator_name(name) or is_auxiliary_name(name)


def is_preview_name(name: str) -> bool:
    """Return whether `name` denotes monitoring output, such as sample grids or plots."""
    return bool(_PREVIEW_PATTERN.search(name.lower()))


def is_auxiliary_name(name: str) -> bool:
    """Return whether `name`, without run IDs and suffixes, matches `_AUXILIARY_PATTERN`."""
    words = re.findall(r"[a-z]+", _RUN_ID_PATTERN.sub(" ", name.lower().partition(".")[0]))
    return bool(_AUXILIARY_PATTERN.fullmatch("_".join(words)))


def normalize_class_name(name: str) -> str:
    """Return `name` case-folded and without a `class_`, `label_` or `digit_` prefix."""
    return re.sub(r"^(class|label|digit)[-_ ]?", "", name.casefold())


def strip_numbers(name: str) -> str:
    """Return the words of `name` without digits, followed by its run IDs, joined by `_`."""
    words = re.findall(r"[^\W\d_]+", _RUN_ID_PATTERN.sub(" ", name))
    return "_".join(words + _RUN_ID_PATTERN.findall(name))


def _parse_nvlabs_run_path(path: Path, is_file: bool, depth: int) -> CheckpointName:
    """Parse `path`, whose first `depth` components are a run directory that is kept verbatim."""
    run_directory = "/".join(path.parts[:depth])
    name = parse_checkpoint_name(Path("_", *path.parts[depth:]), is_file)
    return replace(
        name,
        path=path,
        display_name=run_directory + name.display_name.removeprefix("_"),
        run_key=run_directory + name.run_key,
        series_key=run_directory + name.series_key,
    )


def _parse_top_component(component: str, is_file: bool) -> tuple[str, list[int], bool]:
    """Return the run key, steps and ambiguity flag of the first path `component`."""
    stem, steps = _strip_snapshot_tokens(component.lower())
    numbers = _find_numbers(stem)
    if is_file and numbers and not steps:
        # Steps are zero-padded, or large and round; seeds are not. Either way they order the files.
        are_steps = all(re.fullmatch(r"0\d{3,}|\d{3,}000", number) for number in numbers)
        return strip_numbers(stem), list(map(int, numbers)), not are_steps
    if _ROUND_STEP_PATTERN.fullmatch(stem):
        return strip_numbers(stem), [*steps, int(numbers[-1])], True
    return stem, steps, False


def _strip_snapshot_tokens(component: str) -> tuple[str, list[int]]:
    """Return `component` without the tokens that vary between snapshots, and the steps in it."""
    stem = _RUN_ID_PATTERN.sub(" ", component)
    step_pattern = _STEP_PATTERN if _STEP_PATTERN.search(stem) else _LEADING_STEP_PATTERN
    steps = [
        int(match["step"]) * (1000 if match["thousands"] else 1)
        for match in step_pattern.finditer(stem)
    ]
    for pattern in (
        _MMAGIC_BEST_METRIC_PATTERN,
        step_pattern,
        _METRIC_VALUE_PATTERN,
        _TAG_PATTERN,
        _EMA_PATTERN,
    ):
        stem = pattern.sub(" ", stem)
    return "_".join(re.findall(r"[^\W_]+", stem) + _RUN_ID_PATTERN.findall(component)), steps


def _build_series_key(run_key: str, component_keys: list[str]) -> str:
    """Return `run_key` joined with `component_keys`, omitting storage directory names.

    `all/a/G_9.pt` and `all/b/G_8.pt` are two series, but `G_final.pt` continues the series in a
    sibling `checkpoints/` directory.
    """
    directory_words = [
        word
        for key in component_keys[:-1]
        for word in key.split("_")
        if not _STORAGE_DIRECTORY_PATTERN.fullmatch(word)
    ]
    return ":".join([run_key, *filter(None, [*directory_words, *component_keys[-1:]])])


def _find_tag(path: Path) -> str:
    """Return the tag of `path`: "best", "last" or "". The file name overrides directory names."""
    tags = _TAG_PATTERN.findall(path.name.lower()) or _TAG_PATTERN.findall(path.as_posix().lower())
    if "best" in tags:
        return "best"
    return "last" if tags else ""


def _find_numbers(name: str) -> list[str]:
    """Return the digit sequences in `name` that are not part of a run ID."""
    return re.findall(r"\d+", _RUN_ID_PATTERN.sub("", name))
