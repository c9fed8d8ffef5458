"""Text formatting and escaping for messages, terminal output and CSV files.

Run and file names are untrusted input, so every output format escapes them.
"""

import csv
import io
import re
from collections.abc import Iterable
from textwrap import wrap

_LINE_WIDTH = 80
# Control characters, line separators, bidirectional overrides, the lone surrogates that represent
# undecodable bytes in file names, and the two noncharacters that XML forbids.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def format_number(value: float) -> str:
    """Format `value` with about three significant digits, in fixed-point notation."""
    magnitude = float(f"{abs(value):.3g}")
    if magnitude >= 100:
        decimals = 0
    elif magnitude >= 10:
        decimals = 1
    elif magnitude >= 0.1 or magnitude == 0:
        decimals = 2
    else:
        decimals = 3 + (magnitude < 0.01) + (magnitude < 0.001)
    return f"{value:,.{decimals}f}"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with one decimal, or two if it is below 1%."""
    return f"{fraction:.2%}" if 0 < abs(fraction) < 0.01 else f"{fraction:.1%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised if necessary: "1 run", "2,000 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str], max_items: int = 10) -> str:
    """Join the unique `names` as "a, b and c", truncated to `max_items` with "N more"."""
    items = list(dict.fromkeys(names))
    if len(items) > max_items:
        items = [*items[:max_items], f"{len(items) - max_items} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def escape_control_characters(text: str) -> str:
    r"""Return `text` with control characters replaced by escape sequences such as \n and \x1b."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def wrap_text(text: str, prefix: str = "") -> str:
    """Escape `text` and wrap it to 80 columns without splitting a path or a flag.

    `prefix` starts the first line, and later lines are indented by its length.
    """
    lines = wrap(
        escape_control_characters(text),
        _LINE_WIDTH - len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return prefix + f"\n{' ' * len(prefix)}".join(lines)


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Serialise `rows` as CSV, escaping every string cell."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in rows:
        writer.writerow([escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row])
    return buffer.getvalue()


def escape_csv_cell(text: str) -> str:
    """Return `text` with control characters escaped, and an apostrophe before a formula prefix."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
