"""Label tables in CSV, TSV, JSON Lines or JSON: parsing them, and matching rows to images.

The standard library tokenizes them, because pandas cannot parse them losslessly. `read_csv`
cannot find a header below a title, and for a row with more fields than the header it either fails,
even if the extra fields are empty, or drops them silently. `read_json` omits the line of a syntax
error, and converts an integer column with a missing value to floats, which rounds long IDs.
"""

import codecs
import csv
import io
import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from ganaudit.data.source import (
    MAX_TABLE_BYTES,
    ImageSource,
    MetadataColumns,
    check_file_size,
    check_table_size,
    format_cell,
    normalize_column_name,
    reject_invalid_items,
)
from ganaudit.runtime.errors import DataError, wrap_errors

logger = logging.getLogger(__name__)

NVLABS_TABLE_NAME = "dataset.json"
LABEL_TABLE_NAMES = (
    *(f"{stem}.{suffix}" for suffix in ("csv", "tsv", "jsonl") for stem in ("metadata", "labels")),
    NVLABS_TABLE_NAME,
)
FILE_COLUMNS = (  # in order of precedence
    *("file_name", "filename", "file", "path", "image"),
    *("file_path", "filepath", "image_path", "image_name", "image_id", "img", "id"),
)

_FORMATS_BY_SUFFIX = {".json": "JSON", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines"}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_INTEGER_AS_DECIMAL = re.compile(r"(-?\d+)[.,]00?")  # pandas and spreadsheets may write 3 as 3.0

_PathIndex = dict[str, list[int]]  # spelling of a path -> indices of the images that it matches


@dataclass(frozen=True)
class LabelTable:
    """A parsed label table. Its cells are uninterpreted Python objects: `007` is not `7`."""

    location: str  # its path, for error messages
    header: list[str]  # normalized column names, which may be empty or duplicated
    rows: Sequence[Sequence[Any]]  # each as long as `header`

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @property
    def file_names(self) -> list[str]:
        """The value of the file column in each row, without normalization."""
        name = next(name for name in FILE_COLUMNS if name in self.header)
        return [format_cell(cell) or "" for cell in self._get_raw_cells(name)]

    def read_cells(self, column_name: str) -> list[Any]:
        """Return column `column_name`, with each value normalized to its most common spelling.

        `Cat` among many `cat` is a typo, but the single letters `A` and `a` are different classes.
        """
        cells = self._get_raw_cells(column_name)
        counts = Counter(cell for cell in cells if isinstance(cell, str))
        spellings_by_key: dict[str, str] = {}
        replacements: dict[str, str] = {}
        for text in sorted(counts, key=lambda text: (-counts[text], len(text), text.swapcase())):
            integer_match = _INTEGER_AS_DECIMAL.fullmatch(text)
            cleaned = integer_match[1] if integer_match else text.strip()
            key = normalize_text(cleaned).rstrip(".") if len(cleaned) > 1 else cleaned
            replacements[text] = spellings_by_key.setdefault(key, cleaned)
        return [replacements[cell] if isinstance(cell, str) else cell for cell in cells]

    def _get_raw_cells(self, column_name: str) -> list[Any]:
        column_index = self.header.index(column_name)
        return [row[column_index] for row in self.rows]


def load_label_table(path: Path) -> LabelTable:
    """Load and return the label table at `path`, the value of `--labels`.

    Raises:
        DataError: If the file is unreadable, malformed, too large or has no rows.
    """
    fix = "Pass a label table in CSV, TSV or JSON Lines."
    with wrap_errors(f"{path} cannot be read", fix, DataError):
        check_file_size(path.stat().st_size, MAX_TABLE_BYTES, path)
        table = parse_label_table(path.read_bytes(), str(path))
    if table is None or not table.row_count:
        raise DataError(
            f"{path} has no rows. Add one row per image, with the columns file_name and label."
        )
    return table


def parse_label_table(content: bytes, location: str) -> LabelTable | None:
    """Parse `content` as a label table, in the format that the suffix of `location` selects.

    Returns:
        The table, or None for a JSON file that is not a label table.

    Raises:
        DataError: If the table is malformed, too large or has no file column.
    """
    line_count = max(content.count(b"\n"), content.count(b"\r"))
    check_table_size(line_count, 1, location)
    table_format = _FORMATS_BY_SUFFIX.get(Path(location).suffix.lower(), "CSV")
    logger.debug("Parsing %s as %s", location, table_format)
    fix = f"Save it as {table_format} in UTF-8."
    with wrap_errors(f"{location} cannot be read", fix, DataError):
        # Excel's "Unicode Text" export is UTF-16.
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        stream = io.StringIO(content.decode("utf-16" if is_utf16 else "utf-8-sig"), newline=None)
        if table_format == "CSV":
            return _parse_csv(stream, line_count, location)
        if table_format == "JSON":
            return _convert_json_document(json.load(stream), location)
        return _convert_records(_parse_json_lines(stream, location), location)


def attach_label_table(
    table: LabelTable, sources: Sequence[ImageSource], require_all_rows: bool = True
) -> None:
    """Match the rows of `table` to the images of `sources`, and set their `external_columns`.

    Args:
        table: Its paths may start with the name of a source, as in `train/0001.png`.
        sources: Those without file names, such as arrays, are skipped.
        require_all_rows: Whether a row that matches no image is an error.

    Raises:
        DataError: If no source has file names, or rows and images do not match one to one.
    """
    named_sources = [(source, source.files) for source in sources if source.files]
    if not named_sources:
        raise DataError(
            f"{sources[0].path} has no file names to match against {table.location}. Store the "
            "labels with the images, in an array named `labels`."
        )
    all_files: list[str] = []
    qualified_paths = []
    for source, files in named_sources:
        prefix = f"{_get_source_name(source)}/"
        all_files += files
        qualified_paths += [file if file.startswith(prefix) else prefix + file for file in files]
    rows = _match_rows(table, _FileNameIndex(all_files, qualified_paths), require_all_rows)
    start = 0
    for source, files in named_sources:
        source.external_columns = _build_columns(table, rows[start : start + len(files)], files)
        start += len(files)
    logger.info("Matched %d images to rows of %s", len(rows), table.location)


def match_embedded_table(table: LabelTable, files: Sequence[str]) -> MetadataColumns:
    """Return the columns of `table` in the order of `files`, which are relative to the table."""
    rows = _match_rows(table, _FileNameIndex(files, files), require_all_rows=True)
    return _build_columns(table, rows, files)


def normalize_text(text: str) -> str:
    """Return `text` NFKC-normalized and case-folded, for comparing file names and labels."""
    return unicodedata.normalize("NFKC", text).casefold()


def _parse_csv(stream: io.StringIO, line_count: int, location: str) -> LabelTable:
    delimiter, column_names, header_line_number = _read_csv_header(stream, location)
    column_count = len(column_names)
    check_table_size(line_count, column_count, location)
    rows = []
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    for fields in reader:
        cells = [field.strip() for field in fields]
        if any(cells[column_count:]):
            raise DataError(
                f"{location}: row {header_line_number + reader.line_num} has {len(cells)} fields, "
                f"but the header has {column_count}. Quote any value that contains {delimiter!r}."
            )
        if any(cells):
            rows.append((*cells[:column_count], *[""] * (column_count - len(cells))))
    return LabelTable(location=location, header=column_names, rows=rows)


def _read_csv_header(stream: io.StringIO, location: str) -> tuple[str, list[str], int]:
    """Advance `stream` past the first row that has a file column and at least one other.

    Returns:
        The delimiter, the normalized column names, and the header's line number.
    """
    for delimiter in _DELIMITERS:
        stream.seek(0)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        non_blank_rows = (row for row in reader if "".join(row).strip())
        for row in islice(non_blank_rows, _HEADER_SEARCH_ROWS):
            column_names = [normalize_column_name(cell) for cell in row]
            if sum(map(bool, column_names)) > 1 and set(column_names) & set(FILE_COLUMNS):
                return delimiter, column_names, reader.line_num
    raise DataError(
        f"{location} has no header in its first {_HEADER_SEARCH_ROWS} rows. Add one with a "
        "file_name column, and a label or group column."
    )


def _parse_json_lines(lines: Iterable[str], location: str) -> list[Any]:
    records = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records.append(json.loads(line))
        except ValueError as error:
            raise DataError(
                f"{location}: line {line_number} is not valid JSON. Use one JSON object per line."
            ) from error
    return records


def _convert_json_document(document: Any, location: str) -> LabelTable | None:
    """Return `document` as a `LabelTable`, or None if its structure is not recognized.

    It may be a list of records, or NVlabs' `{"labels": [[file, label], ...]}`, where `labels` is
    null for unlabeled data.
    """
    if isinstance(document, list) and document and isinstance(document[0], dict):
        return _convert_records(document, location)
    if not isinstance(document, dict) or "labels" not in document:
        return None
    pairs = [] if document["labels"] is None else document["labels"]
    if not (isinstance(pairs, list) and all(isinstance(pair, list) for pair in pairs)):
        return None
    for pair in pairs:
        if any(pair[2:]):
            raise DataError(
                f"{location}: the row {str(pair)[:200]} has more than two values. Use "
                "[file_name, label]."
            )
    rows = [[*pair, "", ""][:2] for pair in pairs]
    return LabelTable(location=location, header=["file_name", "label"], rows=rows)


def _convert_records(records: list[Any], location: str) -> LabelTable:
    """Return the JSON objects `records` as a `LabelTable`, with None for missing keys."""
    keys = dict.fromkeys(key for record in records for key in record)
    names_by_key = {key: normalize_column_name(key) for key in keys}
    column_names = list(dict.fromkeys(names_by_key.values()))
    if not set(column_names) & set(FILE_COLUMNS):
        raise DataError(f'{location} has no file names. Add a "file_name" key to each record.')
    check_table_size(len(records), len(column_names), location)
    rows = []
    for record in records:
        cells = {names_by_key[key]: value for key, value in record.items()}
        rows.append([cells.get(name) for name in column_names])
    return LabelTable(location=location, header=column_names, rows=rows)


class _FileNameIndex:
    """An index from the file names in a label table to image indices.

    An exact path has precedence. Otherwise letter case and the suffix are ignored, and the name
    may be a suffix of an image's path, or have that path as its suffix.
    """

    def __init__(self, files: Sequence[str], qualified_paths: Sequence[str]) -> None:
        self.qualified_paths = qualified_paths
        self._exact_index = _build_path_index([file] for file in files)
        self._path_suffix_indexes: dict[int, _PathIndex] = {}

    def find_images(self, file_name: str) -> list[int]:
        parts = [part for part in file_name.replace("\\", "/").split("/") if part not in ("", ".")]
        if matches := self._exact_index.get("/".join(parts)):
            return matches
        parts = [normalize_text(part) for part in parts[-self._max_depth - 1 :]]
        if matches := self._get_path_suffix_index(len(parts)).get("/".join(parts)):
            return matches
        for start in range(1, len(parts)):
            if matches := self._full_path_index.get("/".join(parts[start:])):
                return matches
        return []

    @cached_property
    def _max_depth(self) -> int:
        return 1 + max(path.count("/") for path in self.qualified_paths)

    @cached_property
    def _full_path_index(self) -> _PathIndex:
        return _build_path_index(map(_list_path_variants, self.qualified_paths))

    def _get_path_suffix_index(self, depth: int) -> _PathIndex:
        """Return a lookup table from the last `depth` components of each path to image indices."""
        if depth not in self._path_suffix_indexes:
            tails = ("/".join(path.split("/")[-depth:]) for path in self.qualified_paths)
            self._path_suffix_indexes[depth] = _build_path_index(map(_list_path_variants, tails))
        return self._path_suffix_indexes[depth]


def _list_path_variants(path: str) -> set[str]:
    """Return the case-folded `path`, with and without its suffix."""
    return {normalize_text(path), normalize_text(path.rpartition(".")[0] or path)}


def _build_path_index(spellings_by_image: Iterable[Iterable[str]]) -> _PathIndex:
    path_index = defaultdict(list)
    for image_index, spellings in enumerate(spellings_by_image):
        for spelling in spellings:
            path_index[spelling].append(image_index)
    return path_index


def _get_source_name(source: ImageSource) -> str:
    """Return the directory name of `source`, or its file name without suffixes."""
    name = source.path.absolute().name
    return name if source.path.is_dir() else name.partition(".")[0]


def _match_rows(table: LabelTable, name_index: _FileNameIndex, require_all_rows: bool) -> list[int]:
    """Return the row of `table` for each image in `name_index`.

    Raises `DataError` unless each image matches exactly one row.
    """
    ambiguous_names = []
    unmatched_names = []
    rows_by_image: dict[int, list[int]] = defaultdict(list)
    for row, file_name in enumerate(table.file_names):
        matches = name_index.find_images(file_name)
        if len(matches) > 1:
            ambiguous_names.append(file_name)
        elif matches:
            rows_by_image[matches[0]].append(row)
        elif require_all_rows:
            unmatched_names.append(file_name)
    paths = name_index.qualified_paths
    missing_paths = [path for index, path in enumerate(paths) if index not in rows_by_image]
    duplicate_paths = [paths[index] for index, rows in rows_by_image.items() if len(rows) > 1]

    unmatched_fix = "Correct or remove the rows."
    if missing_paths:
        unmatched_fix = (
            f"{len(missing_paths):,} images have no row either, such as {missing_paths[0]!r}. "
            f"{unmatched_fix}"
        )
    for names, problem, fix in (
        (
            ambiguous_names,
            "rows match more than one image",
            "Include the directory, as in train/a.png.",
        ),
        (unmatched_names, "rows match no image", unmatched_fix),
        (missing_paths, "images have no row", "Add rows, or remove the images."),
        (duplicate_paths, "images are listed twice", "Remove the duplicate rows."),
    ):
        reject_invalid_items(table.location, names, problem, fix)
    return [rows_by_image[index][0] for index in range(len(paths))]


def _build_columns(table: LabelTable, rows: list[int], files: Sequence[str]) -> MetadataColumns:
    """Return the columns of `table`, reordered so that `rows[i]` describes `files[i]`."""

    def read_cells(column_name: str) -> list[Any]:
        cells = table.read_cells(column_name)
        return [cells[row] for row in rows]

    return MetadataColumns(
        location=table.location,
        names=[name for name in table.header if name],
        read_cells=read_cells,
        get_image_name=files.__getitem__,
    )
