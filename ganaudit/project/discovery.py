"""Find the locks, data splits and generator classes in the working directory, for `init`.

Files are identified by conventional names. Python files are parsed, and never imported or run.
"""

import ast
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ganaudit.checkpoints.naming import has_run_id_or_step
from ganaudit.data.pixels import IMAGE_SUFFIXES
from ganaudit.data.readers import detect_format
from ganaudit.lock.store import MANIFEST_FILE
from ganaudit.runtime.files import walk_files
from ganaudit.schema.results import SPLIT_SUMMARY_FILE

_MAX_DEPTH = 5
_IGNORED_DIRECTORIES = ("node_modules", "site-packages", "__pycache__", "__MACOSX", "tests")
_VIRTUAL_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}

_SPLIT_NAME_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "val", "valid", "validation", "dev"], "tuning"),
    **dict.fromkeys(["holdout", "heldout", "test", "testing", "t10k"], "holdout"),
    "audit": "audit",
}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "mask", "masks"}
_SHARD_SUFFIXES = (".parquet", ".tar", ".zip")

# Includes formats that an audit cannot load: any of them marks a training run's output directory.
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".pt2", ".onnx", ".keras")
_OUTPUT_WORD_PATTERN = re.compile(
    r"checkpoints?|ckpts?|snapshots?|weights|runs?|outputs?|results?|samples|candidates?|wandb|logs"
)

_GENERATOR_NAME_PATTERN = re.compile(r"generator|(?-i:^(Net)?G(Net)?$|Gen(?![a-z]))", re.IGNORECASE)
_COMPONENT_NAME_PATTERN = re.compile(r"block|layer|loss|base|data", re.IGNORECASE)
_TRAINING_FUNCTION_NAMES = ("backward", "fit", "parse_args", "train", "main")
_MAX_SOURCE_BYTES = 2**20

SplitPaths = dict[str, list[Path]]  # the matching paths, by split name


@dataclass
class ProjectFiles:
    """The results of `scan_working_directory`. All paths are relative to the working directory.

    Attributes:
        python_files: The Python source files.
        locks: The lock directories.
        split_directories: The directories that contain a `split.json`.
        datasets: Files and directories that are named like splits. The key identifies one data set:
            the parent directory, and the name without its split word.
        weights_directories: The directories that contain model weights.
    """

    python_files: list[Path] = field(default_factory=list)
    locks: list[Path] = field(default_factory=list)
    split_directories: list[Path] = field(default_factory=list)
    datasets: dict[tuple[Path, str], SplitPaths] = field(default_factory=dict)
    weights_directories: set[Path] = field(default_factory=set)

    def is_untrusted(self, path: Path) -> bool:
        """Return whether `path` may be inside a checkpoint directory, which is untrusted."""
        if any(map(_is_output_directory_name, path.parts[:-1])):
            return True
        return bool(path.parent.parts) and any(
            directory.parts[:1] == path.parts[:1] for directory in self.weights_directories
        )

    @property
    def is_checkpoint_directory(self) -> bool:
        """Whether the working directory itself contains weights, or one subdirectory per seed."""
        return any(
            not directory.parts or has_run_id_or_step(directory.parts[0])
            for directory in self.weights_directories
        )


def scan_working_directory() -> ProjectFiles:
    """Return the project files in the working directory and its subdirectories.

    Hidden paths, virtual environments and the contents of data splits are skipped.
    """
    project = ProjectFiles()
    for root, subdirectories, file_names in os.walk("."):
        directory = Path(root)
        if directory.parts and _VIRTUAL_ENVIRONMENT_MARKERS & {*subdirectories, *file_names}:
            subdirectories.clear()
            continue
        _add_directory_files(
            project, directory, sorted(name for name in file_names if name[0] != ".")
        )
        to_visit = []
        for name in sorted(subdirectories):
            if name[0] == "." or name in _IGNORED_DIRECTORIES:
                continue
            is_split = _add_split_candidate(project, directory / name)
            if not is_split and len(directory.parts) < _MAX_DEPTH:
                to_visit.append(name)
        subdirectories[:] = to_visit
    return project


def _add_directory_files(project: ProjectFiles, directory: Path, file_names: list[str]) -> None:
    """Classify the `file_names` in `directory`, and add their paths to `project`."""
    if MANIFEST_FILE in file_names and directory.suffix == ".lock":
        project.locks.append(directory)
        return
    if SPLIT_SUMMARY_FILE in file_names:
        project.split_directories.append(directory)
    for name in file_names:
        lower_name = name.lower()
        is_pickled_snapshot = lower_name.endswith(".pkl") and has_run_id_or_step(name)
        if lower_name.endswith(_WEIGHTS_SUFFIXES) or is_pickled_snapshot:
            project.weights_directories.add(directory)
        elif name.endswith(".py"):
            project.python_files.append(directory / name)
        elif not lower_name.endswith(IMAGE_SUFFIXES):
            _add_split_candidate(project, directory / name)


def _add_split_candidate(project: ProjectFiles, path: Path) -> bool:
    """Add `path` to `project.datasets` if it is image data with a split name; return True if so."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(hold|held).out", r"\1out", path.name.lower()))
    split_names = [_SPLIT_NAME_BY_WORD[word] for word in words if word in _SPLIT_NAME_BY_WORD]
    if len(split_names) != 1 or _LABEL_WORDS.intersection(words) or not _contains_images(path):
        return False
    dataset_name = " ".join(word for word in words if word not in _SPLIT_NAME_BY_WORD)
    split_paths = project.datasets.setdefault((path.parent, dataset_name), defaultdict(list))
    split_paths[split_names[0]].append(path)
    return True


def _contains_images(path: Path) -> bool:
    if not path.is_dir():
        return bool(detect_format(path))
    return any(
        file.name.lower().endswith(IMAGE_SUFFIXES) or file.suffix in _SHARD_SUFFIXES
        for file in walk_files(path)
    )


def _is_output_directory_name(name: str) -> bool:
    words = re.findall(r"[a-z]+", name.lower())
    return has_run_id_or_step(name) or any(map(_OUTPUT_WORD_PATTERN.fullmatch, words))


def find_generator_classes(path: Path) -> Iterator[tuple[str, str | None]]:
    """Yield the top-level `nn.Module` classes in `path` whose names denote a generator.

    A file that is unreadable, invalid or larger than `_MAX_SOURCE_BYTES` yields nothing.

    Yields:
        The class name, and the reason why it is invalid as `--generator`, or None if it is valid.
    """
    try:
        source = path.read_bytes() if path.stat().st_size <= _MAX_SOURCE_BYTES else b""
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences in the source
            tree = ast.parse(source)
    except OSError, SyntaxError, ValueError, RecursionError:
        return
    requires_arguments: dict[str, bool] = {}  # by the name of each torch module class
    for node in tree.body:
        if not isinstance(node, ast.ClassDef):
            continue
        base_names = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
        if not {"Module", "Sequential", *requires_arguments}.intersection(base_names):
            continue
        inherited = any(map(requires_arguments.get, base_names))
        requires_arguments[node.name] = _has_required_parameters(node, inherited)
        name = node.name
        if _GENERATOR_NAME_PATTERN.search(name) and not _COMPONENT_NAME_PATTERN.search(name):
            yield name, _get_incompatibility_reason(tree, requires_arguments[name])


def _get_incompatibility_reason(tree: ast.Module, requires_arguments: bool) -> str | None:
    if any(map(_is_training_statement, tree.body)):
        return "importing its file would start training; move the class to a separate file"
    if requires_arguments:
        return "its constructor needs arguments; specify a factory function instead"
    return None


def _has_required_parameters(class_node: ast.ClassDef, inherited: bool) -> bool:
    """Return whether `__init__` of `class_node` has a required parameter; `inherited` if absent."""
    for node in class_node.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            parameters = node.args
            positional_count = len(parameters.posonlyargs) + len(parameters.args) - 1
            return positional_count > len(parameters.defaults) or None in parameters.kw_defaults
    return inherited


def _is_training_statement(statement: ast.stmt) -> bool:
    """Return whether `statement` calls any of `_TRAINING_FUNCTION_NAMES` at import time."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
        return False
    return any(
        ast.unparse(node.func).rpartition(".")[2] in _TRAINING_FUNCTION_NAMES
        for node in ast.walk(statement)
        if isinstance(node, ast.Call)
    )
