"""Write a new `ganaudit.toml`, and add the split paths to an existing one."""

import os
import shutil
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from ganaudit.lock.store import SplitName
from ganaudit.project.config import COMMAND_LINE_ONLY_KEYS
from ganaudit.runtime.files import write_file_atomically
from ganaudit.runtime.formatting import escape_control_characters
from ganaudit.schema.base import normalize_keys, read_toml
from ganaudit.schema.options import FLAGS, AuditOptions
from ganaudit.schema.results import SplitSummary

if TYPE_CHECKING:
    from tomlkit.items import Item

SPLIT_NAMES = get_args(SplitName)
# These locate the labels of the unsplit data. The splits contain their own labels.
LABEL_SOURCE_KEYS = ("labels", "label_column")

_HEADER_LINES = (
    "Settings for ganaudit. Each key is also a flag, which takes precedence.",
    "Relative paths are resolved from this file's directory.",
)
_COMMENT_WIDTH = 98


def render_config(settings: Mapping[str, Any], comments: Mapping[str, list[str]]) -> str:
    """Return the text of a config file that lists every option below its help text.

    Args:
        settings: The keys to set. All other keys are commented out.
        comments: Additional comment paragraphs, by key.
    """
    import tomlkit

    document = tomlkit.document()
    for line in _HEADER_LINES:
        document.add(tomlkit.comment(line))
    for key, flag in FLAGS.items():
        if key in COMMAND_LINE_ONLY_KEYS:
            continue
        document.add(tomlkit.nl())
        for paragraph in [flag.help, *map(escape_control_characters, comments.get(key, []))]:
            for line in textwrap.wrap(
                paragraph, _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False
            ):
                document.add(tomlkit.comment(line))
        if key in settings:
            document.add(key, _create_toml_value(settings[key]))
        else:
            document.add(tomlkit.comment(_format_placeholder(key)))
    return document.as_string()


def write_split_settings(config_path: Path, settings: Mapping[str, Any]) -> bool:
    """Add `settings` to `config_path`, preserving its comments, layout and line endings.

    Returns:
        True if the file was updated. False if it already specifies a split, `no_holdout` or `lock`,
        or if a value cannot be represented in TOML, such as a path that is not UTF-8.
    """
    from tomlkit.exceptions import TOMLKitError

    existing = normalize_keys(read_toml(config_path))
    if any(existing.get(key) for key in (*SPLIT_NAMES, "no_holdout", "lock")):
        return False
    changes = {key: value for key, value in settings.items() if existing.get(key) != value}
    try:
        text = _edit_config_text(config_path.read_bytes().decode("utf-8-sig"), changes)
    except TOMLKitError:
        return False
    with write_file_atomically(config_path.resolve()) as temporary_path:
        temporary_path.write_bytes(text.encode())
        shutil.copymode(config_path, temporary_path)
    return True


def _edit_config_text(text: str, changes: Mapping[str, Any]) -> str:
    """Return `text` with `changes` applied and the `LABEL_SOURCE_KEYS` commented out.

    A key replaces its old value, or else its placeholder comment. Otherwise it is inserted at the
    top of the file, above any table.
    """
    import tomlkit

    document = tomlkit.parse(text)
    new_settings = dict(changes)
    # `normalize_keys` maps each field name to the key as the user spelled it.
    spellings = normalize_keys({key: key for key in document})
    for key in changes.keys() & spellings.keys():
        document[spellings[key]] = _create_toml_value(new_settings.pop(key))

    # tomlkit has no method that swaps a comment and a key, so `body` is edited directly.
    placeholders = {f"# {_format_placeholder(key)}": key for key in new_settings}
    label_keys = {spellings[key] for key in LABEL_SOURCE_KEYS if key in spellings}
    body = []
    for toml_key, item in document.body:
        if toml_key is None and (key := placeholders.pop(item.as_string().rstrip("\r\n"), "")):
            line = format_setting(key, new_settings.pop(key)) + item.trivia.trail
            body += tomlkit.parse(line).body
        elif toml_key is not None and toml_key.key in label_keys:
            lines = tomlkit.document().add(toml_key, item).as_string()
            body += tomlkit.parse(textwrap.indent(lines, "# ")).body
        else:
            body.append((toml_key, item))

    newline = "\r\n" if "\r\n" in text else "\n"
    new_lines = "".join(format_setting(key, value) + newline for key, value in new_settings.items())
    document.body[:] = tomlkit.parse(new_lines).body + body
    return document.as_string()


def format_setting(key: str, value: Any) -> str:
    """Return the TOML line `key = value`, without a line ending."""
    return f"{key} = {_format_toml_value(value)}"


def _format_toml_value(value: Any) -> str:
    import tomlkit

    # Settings are also printed to the terminal, and tomlkit escapes only ASCII control characters.
    return "".join(
        character if character.isprintable() else f"\\U{ord(character):08x}"
        for character in tomlkit.item(value).as_string()
    )


def _create_toml_value(value: Any) -> Item:
    import tomlkit

    return tomlkit.value(_format_toml_value(value))


def _format_placeholder(key: str) -> str:
    """Return the TOML line for the unset `key`, with its default value or else its metavar."""
    default = AuditOptions.model_fields[key].default
    if isinstance(default, int | float | str):
        return format_setting(key, default)
    flag = FLAGS[key]
    if flag.metavar == "N":
        return f"{key} = N"
    return format_setting(key, [flag.metavar] if flag.is_repeatable else flag.metavar)


def build_split_settings(
    summary: SplitSummary, splits_directory: Path, config_directory: Path = Path()
) -> dict[str, Any]:
    """Return the config settings for `summary`: each split's path, and the data options."""
    paths = {
        name: format_config_path(splits_directory / counts.path, config_directory)
        for name, counts in summary.parts.items()
    }
    return paths | summary.reading


def format_config_path(path: Path, config_directory: Path = Path()) -> str:
    """Return `path` relative to `config_directory`, unless it is absolute and outside it."""
    if not path.is_absolute() or path.is_relative_to(config_directory.absolute()):
        path = Path(os.path.relpath(path, config_directory))
    if str(path).startswith("~"):  # it would be expanded to a home directory
        path = (config_directory / path).absolute()
    return path.as_posix()
