"""The registry of log formats, and the readers that turn a log file into rows.

To add a format, declare a `LogFormat` with its reader and add it to `LOG_FORMATS`.

CSV and JSON Lines are tokenized by the standard library rather than by pandas. pandas reads a JSON
null or a missing key as NaN, which here means that training diverged, and pads a partially written
last CSV line with blanks. Using it also slowed `diagnose` by 30 to 55% on published logs.
"""

import codecs
import csv
import json
import os
import re
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ganaudit.diagnosis.training_log import (
    CLASS_COUNT_KEYS,
    RECORDER_FILE,
    SIGNAL_PATTERNS,
    STEP_COUNTER_PATTERNS,
    ColumnMap,
    Row,
    match_header,
)
from ganaudit.runtime.errors import AuditError, DataError
from ganaudit.runtime.files import read_bounded_bytes


class LogFormat(NamedTuple):
    """The file name pattern, reader and size limit of one log file format.

    Attributes:
        name: The display name of the format in reports.
        filename_pattern: A case-insensitive regular expression for the whole file name.
        read_rows: Yields the rows of a file, given its path and the --column mapping.
        max_bytes: The size limit of one file.
        has_mean_losses: Whether losses are means since the previous row, and therefore cannot be
            compared with those of another log of the same run.
        is_resumed: Returns whether the run was resumed from a checkpoint, given the log's path.
    """

    name: str
    filename_pattern: str
    read_rows: Callable[[Path, ColumnMap], Iterator[Row]]
    max_bytes: int = 2**28
    has_mean_losses: bool = False
    is_resumed: Callable[[Path], bool] | None = None


def get_log_format(path: Path) -> LogFormat | None:
    """Return the first format whose `filename_pattern` matches `path.name`, or None."""
    for log_format in LOG_FORMATS:
        if re.fullmatch(log_format.filename_pattern, path.name, re.IGNORECASE):
            return log_format
    return None


def _open_text_file(path: Path) -> TextIO:
    # PowerShell's `>` and Excel's "Unicode text" write UTF-16, and no codec reads both encodings.
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace")


# JSON Lines

_NVLABS_SNAPSHOT = re.compile(r"network-snapshot-(\d+)")


def read_jsonl_rows(path: Path, columns: ColumnMap) -> Iterator[Row]:
    """Yield the flattened records of the JSON Lines file `path`.

    Raises:
        DataError: A line is not a JSON object. Such a line is skipped where a killed run can
            leave one: at the end of the file, or before the recorder's header of a resume.
    """
    invalid_line_number = None
    with _open_text_file(path) as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            record = _parse_json_record(line)
            if invalid_line_number and "recorder" not in (record or {}):
                raise DataError(
                    f"line {invalid_line_number} is not a valid JSON object. Correct or delete "
                    "the line."
                )
            invalid_line_number = line_number if record is None else None
            if record:
                yield _flatten_record(record)


def _parse_json_record(line: str) -> Row | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Row:
    """Return `record` with nested keys joined by "/", and NVlabs statistics reduced to "mean"."""
    row: Row = {}
    for key, value in record.items():
        if key == "snapshot_pkl" and (snapshot := _NVLABS_SNAPSHOT.search(str(value))):
            row["kimg"] = int(snapshot[1])
        elif not isinstance(value, dict) or key in CLASS_COUNT_KEYS:
            row[prefix + key] = value
        elif "mean" not in value:
            row |= _flatten_record(value, f"{prefix}{key}/")
        elif value.get("num") != 0:  # NVlabs write the mean of zero values as NaN
            row[prefix + key] = value["mean"]
    return row


def _is_nvlabs_run_resumed(path: Path) -> bool:
    options_path = path.with_name("training_options.json")
    with suppress(AuditError, OSError, ValueError, AttributeError):
        if options_path.is_file():
            return bool(json.loads(read_bounded_bytes(options_path, 2**20)).get("resume_pkl"))
    return False


RECORDER_FORMAT = LogFormat(
    name="the recorder's log",
    filename_pattern=re.escape(RECORDER_FILE),
    read_rows=read_jsonl_rows,
    has_mean_losses=True,
)
NVLABS_STATS_FORMAT = LogFormat(
    name="stats.jsonl",
    filename_pattern=r"stats\.jsonl",
    read_rows=read_jsonl_rows,
    is_resumed=_is_nvlabs_run_resumed,
)
NVLABS_METRICS_FORMAT = LogFormat(
    name="NVlabs' metrics", filename_pattern=r"metric-.*\.jsonl", read_rows=read_jsonl_rows
)
JSONL_FORMAT = LogFormat(
    name="a JSON Lines log", filename_pattern=r".*\.(jsonl|ndjson)", read_rows=read_jsonl_rows
)


# CSV and TSV

_MAX_TITLE_LINES = 20
_BLANK_CELLS = {"", "-", "na", "n/a", "#n/a", "none", "null"}
_COMMENT_OR_FOOTER = re.compile(r"#|(grand )?totals?\b|sum\b|mean\b|average\b", re.IGNORECASE)
_TENSOR_REPR = re.compile(r"tensor\(\[?([^,\])]+)")  # a loss that was written without .item()
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})")  # 1,250 may be 1250 or 1.25
_NUMBER_CLEANUP = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys(" '\xa0\u202f"))


class _CsvHeader(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]


def read_csv_rows(path: Path, columns: ColumnMap) -> Iterator[Row]:
    """Yield the recognized columns of the CSV or TSV file `path`, with None for a blank cell.

    Title lines, repeated headers, comments, footers and a partially written last line are skipped.

    Raises:
        DataError: A line has too many cells, a header is duplicated, or a cell is not an
            unambiguous number.
    """
    with _open_text_file(path) as file:
        header = _find_header(list(islice(file, _MAX_TITLE_LINES)), columns)
        if not header:
            return
        file.seek(0)
        lines = islice(file, header.line_index, None)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
        cells_by_column: dict[int, list[str]] = {
            index: [] for index, name in enumerate(header.names) if match_header(name, columns)
        }
        line_numbers = array("q")
        is_last_line_partial = False
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not any(cells) or cells == header.names or _COMMENT_OR_FOOTER.match(cells[0]):
                continue
            line_number = header.line_index + reader.line_num
            if any(cells[len(header.names) :]):
                raise DataError(
                    f"line {line_number} has more cells ({len(cells)}) than the header "
                    f"({len(header.names)}). Quote numbers that contain commas."
                )
            line_numbers.append(line_number)
            is_last_line_partial = len(cells) < len(header.names)
            for index, column in cells_by_column.items():
                column.append(cells[index] if index < len(cells) else "")

    names = [header.names[index] for index in cells_by_column]
    if len(set(names)) < len(names):
        duplicate_name = max(names, key=names.count)
        raise DataError(f"two columns are named {duplicate_name!r}. Use unique column names.")
    row_count = len(line_numbers) - 1 if is_last_line_partial else len(line_numbers)
    parsed_columns = []
    for name, column in zip(names, cells_by_column.values(), strict=True):
        is_counter = match_header(name, columns) in STEP_COUNTER_PATTERNS
        parsed_columns.append(_parse_column(column[:row_count], name, is_counter, line_numbers))
    for values in zip(*parsed_columns, strict=True):
        yield dict(zip(names, values, strict=True))


def _find_header(lines: list[str], columns: ColumnMap) -> _CsvHeader | None:
    """Return the row of `lines` with the most recognized names, or None if none has a signal."""
    best_header = None
    best_match_count = 0
    for line_index, line in enumerate(lines):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            matches = [name for cell in cells if (name := match_header(cell, columns))]
            if len(matches) > best_match_count and not SIGNAL_PATTERNS.keys().isdisjoint(matches):
                names = [cell.strip() for cell in cells]
                best_header = _CsvHeader(line_index=line_index, delimiter=delimiter, names=names)
                best_match_count = len(matches)
    return best_header


def _parse_column(
    cells: list[str], header: str, is_counter: bool, line_numbers: array[int]
) -> list[float | None]:
    decimal_mark = _detect_decimal_mark(cells, header, is_counter)
    values: list[float | None] = []
    for cell, line_number in zip(cells, line_numbers, strict=False):
        try:
            values.append(_parse_number(cell, decimal_mark))
        except ValueError:
            raise DataError(
                f"line {line_number} has {cell[:40]!r} in column {header!r}, which is not a "
                "number. Correct the cell, or select another column with --column."
            ) from None
    return values


def _parse_number(cell: str, decimal_mark: str) -> float | None:
    """Parse `cell`, with optional digit grouping or percent sign. Return None if it is blank."""
    if decimal_mark == ".":
        try:
            return float(cell)
        except ValueError:
            pass
    if cell.casefold() in _BLANK_CELLS:
        return None
    if tensor := _TENSOR_REPR.match(cell):
        return float(tensor[1])
    cleaned = cell.translate(_NUMBER_CLEANUP).removesuffix("%")
    integer_part, _, fraction = cleaned.partition(decimal_mark)
    if re.search(r"[.,](?!\d{3}\b)|^-?0[.,]", integer_part):
        raise ValueError(f"invalid thousands separator position in {cell!r}")
    digits = re.sub("[.,]", "", integer_part) + (f".{fraction}" if fraction else "")
    return float(digits) / (100 if cell.endswith("%") else 1)


def _detect_decimal_mark(cells: list[str], header: str, is_counter: bool) -> str:
    """Return the decimal mark, "." or ",", of the first unambiguous number in `cells`."""
    ambiguous_cell = None
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if not marks or _TENSOR_REPR.match(cell):
            continue
        if not _AMBIGUOUS_NUMBER.fullmatch(cell):
            if marks.count(marks[-1]) == 1:
                return str(marks[-1])
            return "," if marks[-1] == "." else "."  # a repeated mark separates thousands
        ambiguous_cell = ambiguous_cell or cell
    if ambiguous_cell and is_counter and any(map(str.isdecimal, cells)):  # 950, then 1.000
        return "," if "." in ambiguous_cell else "."
    if ambiguous_cell and "," in ambiguous_cell and not is_counter:
        raise DataError(
            f"{ambiguous_cell!r} in column {header!r} is ambiguous: the comma can be a decimal "
            "mark or a thousands separator. Write numbers with a decimal point and no thousands "
            "separators."
        )
    return "."


CSV_FORMAT = LogFormat(name="a CSV log", filename_pattern=r".*\.[ct]sv", read_rows=read_csv_rows)


# TensorBoard

_MAX_SCALAR_EVENT_BYTES = 2**14  # larger events hold images or graphs
_STRUCT_FORMAT_BY_DTYPE = {1: "<f", 2: "<d"}  # DT_FLOAT and DT_DOUBLE


def read_tensorboard_rows(path: Path, columns: ColumnMap) -> Iterator[Row]:
    """Yield the step and the scalars of each event in the TensorBoard event file `path`."""
    from tensorboard.compat.proto.event_pb2 import Event

    for record in _read_records(path):
        event = Event.FromString(record)
        scalars = {value.tag: _extract_scalar(value) for value in event.summary.value}
        yield {"global_step": event.step} | scalars


def _read_records(path: Path) -> Iterator[bytes]:
    """Yield the TFRecord payloads in `path`, skipping oversized and truncated records.

    tensorboard's own loader is not used for the framing: it stops silently at a corrupt record, and
    it reads and checksums every image in Python, which made `diagnose` twice as slow.

    Raises:
        DataError: A record's length field does not match its checksum.
    """
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            length, checksum = struct.unpack("<QI", header)
            if checksum != _compute_masked_crc(header[:8]):
                raise DataError(
                    f"the TFRecord header is corrupt at byte {file.tell() - 12:,} (checksum "
                    "mismatch). Replace the file with an intact copy."
                )
            if length > _MAX_SCALAR_EVENT_BYTES:
                file.seek(length + 4, os.SEEK_CUR)
            elif len(record := file.read(length + 4)) == length + 4:
                yield record[:length]


def _extract_scalar(value: Any) -> float | None:
    """Return the scalar in the `Summary.Value` message `value`, or None if it is not a scalar."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor  # TensorFlow 2 writes scalars as tensors
    struct_format = _STRUCT_FORMAT_BY_DTYPE.get(tensor.dtype)
    if not struct_format:
        return None
    if len(tensor.tensor_content) == struct.calcsize(struct_format):
        return float(struct.unpack(struct_format, tensor.tensor_content)[0])
    numbers = tensor.float_val or tensor.double_val
    return float(numbers[0]) if len(numbers) == 1 else None


@lru_cache(1024)
def _compute_masked_crc(content: bytes) -> int:
    """Return the TFRecord masked CRC-32C of `content`.

    Importing tensorboard's implementation would add 15% to the run time of `diagnose`.
    """
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


TENSORBOARD_FORMAT = LogFormat(
    name="the TensorBoard file",
    filename_pattern=r".*tfevents.*",
    read_rows=read_tensorboard_rows,
    max_bytes=2**36,  # large files are mostly images, which are skipped without being read
)


# Console output

_NUMBER = r"[-+]?(?:nan|inf(?:inity)?|\d++\.?\d*+(?:e[-+]?\d++)?)"
_NAME = r"(?:(?:[DG]|gen|generator|disc|discriminator|critic|loss) )?[a-z][\w/()]*+"
_REPR_PREFIX = r"(?:tensor\(\[?|np\.float\d+\()?"  # a value that was printed without .item()
_NAME_VALUE_PAIR = re.compile(
    rf"(?<![\w/()])({_NAME})['\"]? ?[:=]\s*+{_REPR_PREFIX}({_NUMBER})(?!\w)", re.I
)
_STUDIOGAN_METRIC = re.compile(rf"> ([\w/ ]+) \(Step: (\d+)[^)]*\): ({_NUMBER})", re.I)
_EPOCH_AND_BATCH = re.compile(r"\[(?:epoch )?(\d+)/\d+\] ?\[(?:batch )?(\d+)/(\d+)\]", re.I)
_STEP_COUNTER = re.compile(r"\b(epoch|step|iter|iteration|batch)s? ?\[? ?(\d+)", re.I)
_MAX_LINE_LENGTH = 2000  # longer lines are dumps of the configuration


def read_text_rows(path: Path, columns: ColumnMap) -> Iterator[Row]:
    """Yield a row of `name: value` pairs for each matching line of the console log `path`."""
    keywords = ["loss", "err", *(header.casefold() for header in columns.values())]
    with _open_text_file(path) as file:
        for full_line in file:
            line = full_line[:_MAX_LINE_LENGTH]
            if match := _STUDIOGAN_METRIC.search(line):
                yield {"Step": int(match[2]), match[1]: float(match[3])}
            elif any(keyword in line.casefold() for keyword in keywords):
                values = {name: float(value) for name, value in _NAME_VALUE_PAIR.findall(line)}
                yield _parse_step_counters(line) | values


def _parse_step_counters(line: str) -> Row:
    if match := _EPOCH_AND_BATCH.search(line):
        epoch, batch, batches_per_epoch = map(int, match.groups())
        return {"step": epoch * batches_per_epoch + batch}
    return {name: int(value) for name, value in _STEP_COUNTER.findall(line)}


TEXT_FORMAT = LogFormat(
    name="a text log", filename_pattern=r".*\.(log|txt|out)", read_rows=read_text_rows
)

# In order of precedence, both for matching file names and for a signal that two logs contain.
LOG_FORMATS = (
    RECORDER_FORMAT,
    NVLABS_STATS_FORMAT,
    NVLABS_METRICS_FORMAT,
    CSV_FORMAT,
    JSONL_FORMAT,
    TENSORBOARD_FORMAT,
    TEXT_FORMAT,
)
