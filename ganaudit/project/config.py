"""Load an audit's configuration: `ganaudit.toml`, the caller's overrides, and referenced files.

A config file inside the audited directory is trusted only if it is passed explicitly. `gate` and
the service client import this module, so it must import neither torch nor numpy.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ganaudit.lock.signature import load_signer
from ganaudit.lock.store import DEFAULT_LOCK_DIRECTORY
from ganaudit.runtime.errors import AuditError, ConfigurationError
from ganaudit.runtime.files import is_cwd_inside
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.base import normalize_keys, read_toml
from ganaudit.schema.card import Card, Policy
from ganaudit.schema.evidence import TrainingRecipe
from ganaudit.schema.option_types import get_generator_file, is_onnx
from ganaudit.schema.options import AuditOptions, GeneratorOptions
from ganaudit.verdict.judgement import load_card
from ganaudit.verdict.policies import POLICIES, load_policy

if TYPE_CHECKING:
    from securesystemslib.signer import Signer

logger = logging.getLogger(__name__)

ConfigPath = str | Path | None  # the config file that the caller specified, if any

DEFAULT_CONFIG_PATH = Path("ganaudit.toml")
# `trust_code` executes code, and `dry_run` exits with 0, which CI would read as a pass.
COMMAND_LINE_ONLY_KEYS = {"trust_code", "dry_run"}
_ARCHITECTURES_KEY = "architectures"  # tables that only the service reads


def load_options(
    checkpoints: Path | None,
    config: ConfigPath,
    overrides: Mapping[str, Any],
    progress: ProgressReporter,
) -> AuditOptions:
    """Return the options of the config file, with `overrides` applied.

    Args:
        checkpoints: The audited path, if any. A default config file inside it is ignored.
        config: The config file that the caller specified, if any.
        overrides: Option values by name. A value of None is treated as unset.
        progress: Receives a message if the default config file is ignored.

    Raises:
        ConfigurationError: The file is unreadable, or an option is unknown or invalid.
    """
    if DEFAULT_CONFIG_PATH.exists() and not find_config_file(config, checkpoints):
        progress.show_message(
            f"Ignored {DEFAULT_CONFIG_PATH}: it is inside the checkpoint directory, so it is not "
            f"trusted. Pass --config {DEFAULT_CONFIG_PATH} to use it."
        )
    return merge_options(load_config(config, checkpoints), overrides)


def find_config_file(config: ConfigPath, checkpoints: Path | None) -> Path | None:
    """Return `config`, or else the default config file if it exists outside `checkpoints`."""
    if config:
        return Path(config)
    if DEFAULT_CONFIG_PATH.exists() and not is_cwd_inside(checkpoints):
        return DEFAULT_CONFIG_PATH
    return None


def load_config(config: ConfigPath, checkpoints: Path | None = None) -> dict[str, Any]:
    """Return the validated settings of the file that `find_config_file` selects, if any.

    Relative paths in the file are resolved against its directory.
    """
    config_path = find_config_file(config, checkpoints)
    if config_path is None:
        return {}
    logger.info("Reading the config file %s", config_path)
    settings = _read_config_file(config_path)
    settings.pop(_ARCHITECTURES_KEY, None)
    return _resolve_config_paths(settings, config_path)


def merge_options(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> AuditOptions:
    """Return validated `AuditOptions` from `settings` and the `overrides` that are not None."""
    values = {key: value for key, value in overrides.items() if value is not None}
    for key in values.keys() & {"policy", "device"}:
        values[key] = str(values[key])  # the Python API accepts a `Path` and a `torch.device`
    return _validate_options({**settings, **values}, "Options")


def get_path_option(
    key: str, overrides: Mapping[str, Any], config_path: Path | None
) -> Path | None:
    """Return the path option `key` from `overrides` or `config_path`, or None if it is unset.

    Other options are not validated.
    """
    if isinstance(path := overrides.get(key), str | Path) and path:
        return Path(path)
    if config_path:
        with suppress(AuditError):
            if isinstance(path := _read_config_file(config_path).get(key), str) and path:
                return _resolve_path(path, config_path.parent)
    return None


def get_checkpoint_path(checkpoints: object) -> Path | None:
    """Return `checkpoints` as a path, or None for generators in memory."""
    return Path(checkpoints) if isinstance(checkpoints, str | PathLike) else None


def load_architectures(config_path: Path) -> dict[str, dict[str, Any]]:
    """Return the generator options of each `[architectures.NAME]` table in `config_path`, by name.

    Raises:
        ConfigurationError: An entry is not a table, has no `generator`, or has an invalid key.
    """
    tables = _read_config_file(config_path).get(_ARCHITECTURES_KEY, {})
    if not isinstance(tables, dict):
        tables = {"NAME": None}  # reported below, like any other entry that is not a table
    architectures = {}
    for name, table in tables.items():
        source = f"{config_path}, [{_ARCHITECTURES_KEY}.{name}]"
        settings = normalize_keys(table) if isinstance(table, dict) else {}
        if "generator" not in settings:
            raise ConfigurationError(
                f'{source} must be a table that contains generator = "file.py:Name".'
            )
        GeneratorOptions.validate_input(settings, source)
        values = _resolve_config_paths(settings, config_path)
        architectures[name] = {key: value for key, value in values.items() if key in settings}
    return architectures


class ReleaseConfig(NamedTuple):
    """The policy, training recipe, baseline card and signer loaded from the options."""

    policy: Policy
    recipe: TrainingRecipe | None
    baseline: Card | None
    signer: Signer | None


def load_release_config(options: AuditOptions) -> ReleaseConfig:
    """Load the files referenced by `options`, to fail fast on invalid ones."""
    return ReleaseConfig(
        policy=load_policy(options.policy),
        recipe=load_recipe(options),
        baseline=load_card(options.baseline) if options.baseline else None,
        signer=load_signer(options.sign) if options.sign else None,
    )


def load_recipe(options: AuditOptions) -> TrainingRecipe | None:
    """Return `options.recipe`, loading it from a file's top level or `[recipe]` table if a path."""
    if not isinstance(options.recipe, Path):
        return options.recipe
    settings = _read_config_file(options.recipe)
    return TrainingRecipe.validate_input(settings.get("recipe", settings), options.recipe)


def _read_config_file(config_path: Path) -> dict[str, Any]:
    return normalize_keys(read_toml(config_path))


def _resolve_config_paths(settings: dict[str, Any], config_path: Path) -> dict[str, Any]:
    """Return the validated `settings`, with paths resolved against the parent of `config_path`."""
    for key in settings.keys() & COMMAND_LINE_ONLY_KEYS:
        raise ConfigurationError(
            f"{config_path}: a config file cannot set {key}. Pass --{key.replace('_', '-')} on the "
            "command line."
        )
    options = _validate_options(settings, config_path)
    directory = config_path.parent

    values = {}
    for key in options.model_fields_set:
        value = getattr(options, key)
        values[key] = _resolve_path(value, directory) if isinstance(value, Path) else value
    values["weights"] = {
        name: _resolve_path(path, directory) for name, path in options.weights.items()
    }
    values["evaluator"] = [
        str(_resolve_path(str(spec), directory)) if is_onnx(spec) else spec
        for spec in options.evaluator
    ]
    if options.policy.lower() not in POLICIES:
        values["policy"] = str(_resolve_path(options.policy, directory))
    if options.generator and get_generator_file(options.generator):
        values["generator"] = str(_resolve_path(options.generator, directory))
    # Prefer the lock beside the config file to creating a second one, with an empty ledger.
    if not DEFAULT_LOCK_DIRECTORY.exists() and (directory / DEFAULT_LOCK_DIRECTORY).exists():
        values.setdefault("lock", directory / DEFAULT_LOCK_DIRECTORY)
    return values


def _resolve_path(path: str | Path, directory: Path) -> Path:
    return directory / Path(path).expanduser()


def _validate_options(values: Mapping[str, Any], source: object) -> AuditOptions:
    """Return `AuditOptions` validated from `values`. Error messages are prefixed with `source`.

    Empty strings are rejected: `--key "$KEY"` with the variable unset must not mean "no key".
    """
    for key, value in values.items():
        if isinstance(value, str) and not value.strip():
            raise ConfigurationError(
                f"{source}: {key} is empty. Specify a value, or omit the option."
            )
    return AuditOptions.validate_input(values, source)
