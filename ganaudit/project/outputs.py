"""Write an audit's output directory: the card, and the confidential files under `private/`.

The service client imports this module, so it must not load torch.
"""

import logging
from pathlib import Path
from typing import Any

from ganaudit.lock.signature import get_signature_path
from ganaudit.project.config import (
    ConfigPath,
    find_config_file,
    get_checkpoint_path,
    get_path_option,
)
from ganaudit.report.formats import CARD_FORMATS, render_markdown
from ganaudit.report.html import render_html
from ganaudit.report.output_files import (
    create_private_directory,
    is_ganaudit_output,
    require_managed_private_directory,
    require_replaceable_paths,
    write_output,
)
from ganaudit.report.review import render_flagged_csv, render_review
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.schema.card import Card, resolve_card_path
from ganaudit.schema.results import SuspectedCopy

logger = logging.getLogger(__name__)

_CARD_FILE = "card.json"
_SIGNATURE_FILE = get_signature_path(Path(_CARD_FILE)).name
_HTML_FILE = CARD_FORMATS["html"].file_name
_MARKDOWN_FILE = CARD_FORMATS["md"].file_name
_REVIEW_FILE = "private/review.html"
_FLAGGED_FILE = "private/flagged.csv"
_AUDIT_FILES = (
    _CARD_FILE,
    _SIGNATURE_FILE,
    _HTML_FILE,
    _MARKDOWN_FILE,
    _REVIEW_FILE,
    _FLAGGED_FILE,
)
_EXPORT_FILES = tuple(card_format.file_name for card_format in CARD_FORMATS.values())


def prepare_output_directory(
    checkpoints: object,
    config: ConfigPath,
    overrides: dict[str, Any],
    default_directory: Path | None,
) -> Path | None:
    """Resolve the output directory, and move any previous card to `private/previous/`.

    This runs before the options are validated, so that an audit that fails for any reason leaves
    no earlier card to be mistaken for its result.

    Args:
        checkpoints: The audited path, or generators in memory.
        config: The config file that the caller specified, if any.
        overrides: Options that take precedence over the config file.
        default_directory: The directory to use if `out` is not set.

    Returns:
        The output directory, or None if nothing is to be written.

    Raises:
        ConfigurationError: `sign` is set with no directory, or the baseline would be overwritten.
        AuditError: The audit would overwrite a file that ganaudit did not write.
    """
    config_path = find_config_file(config, get_checkpoint_path(checkpoints))
    output_directory = get_path_option("out", overrides, config_path) or default_directory
    if output_directory is None:
        if get_path_option("sign", overrides, config_path):
            raise ConfigurationError(
                "`sign` requires an output directory for the signature file, but `out` is not set. "
                "Specify `out`."
            )
        return None

    card_path = output_directory / _CARD_FILE
    baseline = get_path_option("baseline", overrides, config_path)
    if baseline and resolve_card_path(baseline).resolve() == card_path.resolve():
        raise ConfigurationError(
            f"--baseline refers to {card_path}, which this audit would overwrite. Copy the "
            "baseline card to another directory, or pass a different --out."
        )
    _move_previous_card(output_directory)
    require_replaceable_paths(*(output_directory / name for name in _AUDIT_FILES))
    require_managed_private_directory(output_directory)
    return output_directory


def _move_previous_card(output_directory: Path) -> None:
    """Move the previous audit's files in `output_directory` to the unpublished `private/previous/`.

    They are not deleted, so that an invalid command line does not cause the loss of the last card.
    """
    paths = [output_directory / name for name in dict.fromkeys([*_AUDIT_FILES, *_EXPORT_FILES])]
    previous_outputs = [path for path in paths if is_ganaudit_output(path)]
    if not previous_outputs:
        return
    previous_directory = output_directory / "private" / "previous"
    require_replaceable_paths(*(previous_directory / path.name for path in previous_outputs))
    create_private_directory(output_directory)
    previous_directory.mkdir(exist_ok=True)
    has_previous_card = output_directory / _CARD_FILE in previous_outputs
    for path in paths:
        destination = previous_directory / path.name
        if path in previous_outputs:
            path.replace(destination)
        elif has_previous_card and is_ganaudit_output(destination):
            destination.unlink()  # it belongs to a still older card
    logger.info("Moved the previous outputs to %s", previous_directory)


def write_card(card: Card, signature: str | None, output_directory: Path) -> None:
    """Write `card` as HTML, Markdown and JSON, and any `signature`, to `output_directory`."""
    contents = {
        _HTML_FILE: render_html(card),
        _MARKDOWN_FILE: render_markdown(card),
        _SIGNATURE_FILE: signature,
        _CARD_FILE: card.model_dump_json() + "\n",  # last, so that it marks a complete directory
    }
    for name, text in contents.items():
        if text is not None:
            write_output(output_directory / name, text)
    logger.info("Wrote the card to %s", output_directory)


def write_review(suspected_copies: list[SuspectedCopy], output_directory: Path) -> None:
    """Write `suspected_copies` as an HTML page and a CSV file to `output_directory/private/`."""
    create_private_directory(output_directory)
    write_output(output_directory / _REVIEW_FILE, render_review(suspected_copies))
    write_output(output_directory / _FLAGGED_FILE, render_flagged_csv(suspected_copies))
