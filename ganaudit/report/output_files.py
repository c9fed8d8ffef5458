"""Write output files, replacing or removing only those that ganaudit wrote.

Outputs are recognised by their content, so the output of any released version is recognised
wherever it was copied. A pattern also covers the end of the file if users append to that format.
"""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from ganaudit.report.formats import (
    CARD_FORMATS,
    CHECKSUM_PREFIX,
    append_checksum,
    build_page_pattern,
)
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import restrict_permissions_to_owner, write_text_atomically

logger = logging.getLogger(__name__)

_EXCERPT_BYTES = 4096  # read from each end of a file
_PRIVATE_NAMES = {"review.html", "flagged.csv", "dry-run.html", "previous", "log.txt", ".busy"}

# By output kind, which is the output's default file name.
_PATTERNS = {
    "card.json": r'\{\s*"format":\s*\d+,\s*"verdict":\s*"\w+",\s*"summary":.*',
    # The payload is in base64, and starts {"_type": "https://in-toto.io/Statement/v1", "subject":
    "card.intoto.jsonl": r'\{"payload": "eyJfdHlwZSI6ICJodHRwczovL2luLXRvdG8uaW8vU3RhdGVtZW50L3YxI'
    r'iwgInN1YmplY3Qi.*"payloadType": "application/vnd.in-toto\+json", "signatures": [^\n]*\s*',
    **{card_format.file_name: card_format.pattern for card_format in CARD_FORMATS.values()},
    ".gitignore": r"\*\n",
    "review.html": build_page_pattern("Private: suspected copies"),
    "flagged.csv": r"run,sample,original,score,near_exact\n.*",
    "dry-run.html": build_page_pattern("Private: dry run"),
    "track.html": build_page_pattern(r"[^\n]*: snapshots on the tuning split"),
    "track.json": r'\{"format":\d+,"name":"[^\n]*","snapshots":\[\{"steps":.*',
    "diagnosis.html": build_page_pattern(r"[^\n]*: training diagnosis"),
    "diagnosis.json": r'\{"summary":"[^\n]*","sources":\[[^\n]*\],"unit":".*',
    "lab.html": build_page_pattern("The stability lab"),
    "summary.json": r'\{"passed":(true|false),"parts":\{"\w+":\{"title":.*',
}
OUTPUT_KINDS = tuple(_PATTERNS)


def write_output(path: Path, text: str) -> None:
    """Write `text` atomically to `path`, whose file name is the output kind.

    Raises:
        ConfigurationError: `path` exists and is not an earlier output of that kind.
    """
    require_replaceable_paths(path)
    write_text_atomically(path, text)
    logger.debug("Wrote %s", path)


def write_table_output(path: Path, text: str) -> None:
    """Write the CSV `text` atomically to `path`.

    Raises:
        ConfigurationError: `path` exists and is not a table with the same header.
    """
    header = text.partition("\n")[0]
    if _has_existing_content(path) and not _matches_pattern(path, rf"{re.escape(header)}\n.*"):
        raise _create_overwrite_error(path)
    write_text_atomically(path, text)
    logger.debug("Wrote %s", path)


def is_ganaudit_output(path: Path, kinds: Iterable[str] = ()) -> bool:
    """Return whether ganaudit wrote `path` as one of `kinds`, which defaults to `path.name`."""
    return _matches_pattern(path, "|".join(_PATTERNS[kind] for kind in kinds or [path.name]))


def require_replaceable_paths(*paths: Path, kinds: Iterable[str] = ()) -> None:
    """Raise `ConfigurationError` unless each of `paths` is absent, empty or one of `kinds`."""
    for path in paths:
        if _has_existing_content(path) and not is_ganaudit_output(path, kinds):
            raise _create_overwrite_error(path)


def create_private_directory(output_directory: Path) -> None:
    """Create `output_directory/private`, with owner-only permissions and a `.gitignore`."""
    require_managed_private_directory(output_directory)
    write_text_atomically(output_directory / "private" / ".gitignore", "*\n")
    restrict_permissions_to_owner(output_directory / "private")


def require_managed_private_directory(output_directory: Path) -> None:
    """Raise `ConfigurationError` if `output_directory/private` was not created by ganaudit."""
    directory = output_directory / "private"
    require_replaceable_paths(directory / ".gitignore")
    other_names = {path.name for path in directory.glob("*")} - _PRIVATE_NAMES
    if other_names and ".gitignore" not in other_names:
        raise _create_overwrite_error(directory)


def _has_existing_content(path: Path) -> bool:
    is_empty_file = path.is_file() and not path.stat().st_size
    return path.is_symlink() or (path.exists() and not is_empty_file)


def _matches_pattern(path: Path, pattern: str) -> bool:
    """Return whether the head and tail of `path` match `pattern`, and any checksum is valid."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        excerpt = file.read(_EXCERPT_BYTES)
        file.seek(max(file.tell(), path.stat().st_size - _EXCERPT_BYTES))
        excerpt += file.read()
    text = excerpt.decode(errors="replace").replace("\r\n", "\n")
    if not re.fullmatch(pattern, text, re.DOTALL):
        return False
    if CHECKSUM_PREFIX not in text:
        return True
    full_text = path.read_text(encoding="utf-8", errors="replace")
    return full_text == append_checksum(full_text.rpartition(f"\n{CHECKSUM_PREFIX}")[0])


def _create_overwrite_error(path: Path) -> ConfigurationError:
    return ConfigurationError(
        f"{path} exists and is not a ganaudit output of this kind, so it is not replaced. Move "
        f"{path.name}, or pass a different path to --out."
    )
