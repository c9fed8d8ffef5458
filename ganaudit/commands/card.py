"""The `card` command: export a stored card to other formats."""

import logging
from pathlib import Path

from ganaudit.report.formats import CARD_FORMATS, CardFormat
from ganaudit.report.output_files import require_replaceable_paths
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import write_text_atomically
from ganaudit.schema.card import Card, resolve_card_path

logger = logging.getLogger(__name__)


def get_export_format(name: str) -> CardFormat:
    """Return the format for `name`, a `--format` value, or raise `ConfigurationError`."""
    key = name.lower().replace("markdown", "md")
    if key not in CARD_FORMATS:
        raise ConfigurationError(f"Unknown format {name!r}. Use one of {', '.join(CARD_FORMATS)}.")
    return CARD_FORMATS[key]


def export_card(
    card: Card, source_path: Path, card_format: CardFormat | None, output_path: Path
) -> list[Path]:
    """Render `card` and write it to `output_path`.

    Args:
        card: The card to render.
        source_path: The path that `card` was loaded from, which is never overwritten.
        card_format: If None, a directory gets every format, and a file's name selects its format.
        output_path: A directory if it is an existing one or has no suffix, and otherwise a file.

    Returns:
        The paths of the written files.

    Raises:
        AuditError: If no format matches `output_path`, or it would replace an unrelated file.
    """
    if output_path.is_dir() or not output_path.suffix:
        formats = [card_format] if card_format else CARD_FORMATS.values()
        outputs = {output_path / entry.file_name: entry for entry in formats}
    else:
        card_format = card_format or _infer_format(output_path)
        if card_format is None or output_path.resolve() == resolve_card_path(source_path).resolve():
            raise ConfigurationError(
                f"A card cannot be exported to {output_path}: the suffix matches no format, or the "
                "path is the source card. Pass another file, or a directory."
            )
        if output_path.name.lower() == "readme.md" and output_path.exists():
            raise ConfigurationError(
                f"The export would overwrite {output_path}. To append instead, use "
                f"--format hf >> {output_path}."
            )
        outputs = {output_path: card_format}

    require_replaceable_paths(*outputs, kinds=[entry.file_name for entry in CARD_FORMATS.values()])
    for path, output_format in outputs.items():
        write_text_atomically(path, output_format.render(card))
        logger.info("Exported the card to %s", path)
    return list(outputs)


def _infer_format(path: Path) -> CardFormat | None:
    """Return the format that matches the file name of `path`, or else its suffix, or None."""
    for card_format in CARD_FORMATS.values():
        if card_format.file_name == path.name:
            return card_format
    for card_format in CARD_FORMATS.values():
        if card_format.file_name.endswith(path.suffix.lower()):
            return card_format
    return None
