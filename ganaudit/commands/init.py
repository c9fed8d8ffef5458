"""`ganaudit init`: write a `ganaudit.toml` from the contents of the working directory.

A key is set only if exactly one usable value is found. Other values are reported in comments.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ganaudit.project.config import DEFAULT_CONFIG_PATH
from ganaudit.project.config_writer import (
    SPLIT_NAMES,
    build_split_settings,
    format_config_path,
    format_setting,
    render_config,
)
from ganaudit.project.discovery import ProjectFiles, find_generator_classes, scan_working_directory
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.formatting import format_list, wrap_text
from ganaudit.schema.options import DataOptions
from ganaudit.schema.results import SPLIT_SUMMARY_FILE, SplitSummary

logger = logging.getLogger(__name__)

_UNTRUSTED_PROBLEM = (
    "it is in a checkpoint directory, so it is not trusted; set it explicitly if it is yours"
)
_MAX_COMMENTS_PER_KEY = 5


class _SettingsCandidate(NamedTuple):
    """A group of `settings` that are applied together. `problem` is why they cannot be, or None."""

    settings: dict[str, Any]
    problem: str | None


@dataclass
class InitResult:
    """The settings and comments written to `ganaudit.toml`.

    Attributes:
        settings: The keys that were set.
        comments: By key, explanations of the values that were found but not set.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def format_summary(self) -> Iterator[str]:
        """Yield terminal lines with the settings, the comments and the next command to run."""
        yield f"Wrote {DEFAULT_CONFIG_PATH}{':' if self.settings else ', with nothing set.'}"
        for key, value in self.settings.items():
            yield f"  {format_setting(key, value)}"
        for key, comments in self.comments.items():
            for comment in comments:
                yield from wrap_text(comment, f"{key}: ").splitlines()
        if "generator" not in self.settings:
            yield "Set generator, unless you audit pre-generated samples or a built-in network."
        if "lock" in self.settings:
            yield "Next: ganaudit evaluate CHECKPOINT_DIR"
        elif "train" in self.settings:
            yield "Next: ganaudit lock"
        else:
            yield "Next: ganaudit split DATA, or set train and holdout."


def initialize_config() -> InitResult:
    """Write `./ganaudit.toml` with the lock, splits and generator that are found.

    Raises:
        ConfigurationError: If the file already exists.
    """
    if DEFAULT_CONFIG_PATH.exists() or DEFAULT_CONFIG_PATH.is_symlink():
        raise ConfigurationError(
            f"{DEFAULT_CONFIG_PATH} already exists, and init does not overwrite it. Edit or "
            "rename the file."
        )
    project = scan_working_directory()
    logger.info(
        "Found %d locks, %d data sets and %d Python files",
        len(project.locks),
        len(project.datasets),
        len(project.python_files),
    )
    result = InitResult()
    _select_candidate(result, "lock", _list_lock_candidates(project))
    if "lock" not in result.settings:  # a lock records the paths of its splits
        split_outputs = _list_split_output_candidates(project)
        _select_candidate(result, "train", split_outputs or _list_named_split_candidates(project))
        if "holdout" in result.settings and not split_outputs:
            result.comments["holdout"].append(
                "Selected by its name. It must not have been used in training."
            )
    _select_candidate(result, "generator", _list_generator_candidates(project))
    with DEFAULT_CONFIG_PATH.open("x", encoding="utf-8") as file:
        file.write(render_config(result.settings, result.comments))
    return result


def _select_candidate(result: InitResult, key: str, candidates: list[_SettingsCandidate]) -> None:
    """Set `key` in `result` if exactly one of `candidates` is usable. Comment on the others."""
    usable = [candidate for candidate in candidates if not candidate.problem]
    if len(usable) == 1:
        result.settings |= usable[0].settings
    for settings, problem in candidates[:_MAX_COMMENTS_PER_KEY]:
        if problem or len(usable) > 1:
            paths = [value for name, value in settings.items() if name in (key, *SPLIT_NAMES)]
            reason = problem or "it is one of several candidates"
            result.comments[key].append(f"Found {format_list(paths)}, but {reason}.")


def _list_lock_candidates(project: ProjectFiles) -> list[_SettingsCandidate]:
    return [
        _SettingsCandidate(
            settings={"lock": format_config_path(path)}, problem=_find_path_error(path, project)
        )
        for path in project.locks
    ]


def _list_split_output_candidates(project: ProjectFiles) -> list[_SettingsCandidate]:
    """Return a candidate for each output directory of `ganaudit split` in `project`."""
    candidates = []
    for directory in project.split_directories:
        summary_path = directory / SPLIT_SUMMARY_FILE
        with suppress(OSError, ValueError):  # other tools write files with the same name
            summary = SplitSummary.model_validate(json.loads(summary_path.read_bytes()))
            settings = build_split_settings(summary, directory)
            if settings.keys() <= {*SPLIT_NAMES, "group", *DataOptions.model_fields}:
                problem = _find_path_error(summary_path, project)
                candidates.append(_SettingsCandidate(settings=settings, problem=problem))
    return candidates


def _list_named_split_candidates(project: ProjectFiles) -> list[_SettingsCandidate]:
    """Return a candidate for each data set in `project` with a path named as a training split."""
    candidates = []
    for split_paths in project.datasets.values():
        if "train" not in split_paths:
            continue
        problem = _find_path_error(split_paths["train"][0], project)
        ambiguous_paths = next((paths for paths in split_paths.values() if len(paths) > 1), None)
        if "holdout" not in split_paths:
            problem = problem or "no holdout; `ganaudit split` creates one"
        elif ambiguous_paths:
            names = format_list(path.name for path in ambiguous_paths)
            problem = problem or f"{names} could be the same split"
        settings = {
            name: format_config_path(split_paths[name][0])
            for name in SPLIT_NAMES
            if name in split_paths
        }
        candidates.append(_SettingsCandidate(settings=settings, problem=problem))
    return candidates


def _list_generator_candidates(project: ProjectFiles) -> list[_SettingsCandidate]:
    """Return a candidate for each generator class in `project`, with untrusted classes last."""
    candidates = []
    for path in project.python_files:
        file_problem = _find_path_error(path, project)
        # A symbolic link could point into a checkpoint directory.
        if not file_problem and (project.is_checkpoint_directory or path.is_symlink()):
            file_problem = _UNTRUSTED_PROBLEM
        for class_name, class_problem in find_generator_classes(path):
            settings = {"generator": f"{format_config_path(path)}:{class_name}"}
            candidates.append(
                _SettingsCandidate(settings=settings, problem=file_problem or class_problem)
            )
    return sorted(candidates, key=lambda candidate: candidate.problem == _UNTRUSTED_PROBLEM)


def _find_path_error(path: Path, project: ProjectFiles) -> str | None:
    """Return the reason why `path` cannot be written to the config file, or None."""
    if any("\ud800" <= character <= "\udfff" for character in str(path)):
        return "its name is not UTF-8, which TOML requires; rename it"
    return _UNTRUSTED_PROBLEM if project.is_untrusted(path) else None
