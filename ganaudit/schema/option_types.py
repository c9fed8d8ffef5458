"""The value types of options, and the parsers for their command-line and TOML syntax.

A parser's `ValueError` is shown after the option's name.
"""

import ast
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveInt,
)

from ganaudit.schema.evidence import TrainingRecipe

MAX_SAMPLE_COUNT = 1_000_000

# The separator between the items of a list-valued option when it is written as one string.
LIST_SEPARATORS = {"latent": "x", "output_range": ":", "window": ":", "class_order": ","}


class IndexableData(Protocol):
    """An array, a tensor, a torch dataset, `(images, labels)`, or a dictionary of arrays."""

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryData:
    """Wraps in-memory images to exclude them from the options' `==`, `repr` and truth tests."""

    images: IndexableData


DataInput = str | os.PathLike[str] | InMemoryData | IndexableData
EvaluatorSpec = str | Callable[..., Any]  # a name, an ONNX path, or in the API a network
InputScale = Literal["0:1", "-1:1", "0:255", "imagenet"]
Conditioning = Literal["integer", "one-hot", "none"]


def normalize_data_input(data: Any) -> Path | InMemoryData:
    """Return `data` as a `Path` if it is path-like, and as `InMemoryData` otherwise."""
    if isinstance(data, str | os.PathLike):
        return Path(data)
    return data if isinstance(data, InMemoryData) else InMemoryData(data)


def is_onnx(choice: EvaluatorSpec) -> bool:
    return isinstance(choice, str) and choice.lower().endswith(".onnx")


def get_evaluator_name(choice: str) -> str:
    """Return the stored name of the evaluator `choice`: for an ONNX file, its base name."""
    return Path(choice).name if is_onnx(choice) else choice


def get_generator_file(spec: str | None) -> Path | None:
    """Return the file path in a `spec` of the form `file.py:Name`, or None for any other form."""
    source = (spec or "").rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def format_literal(value: Any) -> str:
    """Return the text that `--generator-args` parses as `value`. The string "0" is quoted."""
    return str(value) if parse_literal(str(value)) == value else repr(value)


def ensure_list(value: Any) -> Any:
    """Wrap `value` in a list, unless it is a list or tuple already."""
    return value if isinstance(value, list | tuple) else [value]


def make_pairs_validator(
    expected_format: str, parse_value: Callable[[str], Any] = str
) -> BeforeValidator:
    """Return a validator that converts `NAME=VALUE` strings to a dictionary.

    Args:
        expected_format: Shown in the error message for a malformed pair.
        parse_value: Converts the text after the equals sign.
    """

    def parse_pairs(value: Any) -> Any:
        if not isinstance(value, str | list):
            return value
        parsed = {}
        for pair in ensure_list(value):
            name, separator, text = str(pair).partition("=")
            if not separator or not name.strip():
                raise ValueError(f"expected {expected_format}, got {pair!r}")
            parsed[name.strip()] = parse_value(text.strip())
        return parsed

    return BeforeValidator(parse_pairs)


def parse_literal(text: str) -> Any:
    """Return `text` parsed as a Python or TOML literal, or unchanged if it is not one."""
    try:
        value = ast.literal_eval(text.title() if text in ("true", "false") else text)
    except ValueError, SyntaxError:
        return text
    return list(value) if isinstance(value, tuple) else value


def _split_interval(value: Any) -> Any:
    return value.split(":") if isinstance(value, str) else value


def _require_ascending_bounds(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] >= interval[1]:
        raise ValueError(
            f"expected LOW:HIGH, with LOW below HIGH, got {interval[0]:g}:{interval[1]:g}"
        )
    return interval


def _parse_crop(value: Any) -> str:
    """Return `value` normalized to `W:H` (an aspect ratio) or `WxH` (a size in pixels)."""
    text = "".join(str(value).lower().split())
    if text == "square":
        text = "1:1"
    elif text.isdecimal():
        text = f"{text}x{text}"
    if not re.fullmatch(r"[1-9][0-9]*[:x][1-9][0-9]*", text):
        raise ValueError(
            "expected square, an aspect ratio such as 4:3, or pixels such as 148 or 160x120, got "
            f"{value!r}"
        )
    return text


def _parse_split_size(value: Any) -> float:
    """Parse `value` as a fraction of the images (below 1) or an image count (1 or more)."""
    text = str(value).replace(" ", "")
    try:
        size = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        size = -1
    # A count must be all digits: "2.000" means two thousand in many locales.
    if not (0 <= size < 1 or text.isdecimal()):
        raise ValueError(
            "expected a number of images, such as 2000, or a percentage, such as 15%, got "
            f"{value!r}"
        )
    return size


def _parse_shape(value: Any) -> Any:
    return re.findall(r"[^\sx,()\[\]]+", str(value))


def _parse_class_order(value: Any) -> Any:
    if isinstance(value, str) and value.lower() in ("listed", "numeric"):
        return value.lower()
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    if len(set(map(str, names))) < max(len(names), 2):
        raise ValueError(
            f"expected listed, numeric, or each class once, as in cat,dog,bird, got {value!r}"
        )
    return [str(name).strip() for name in names]


def normalize_choice(value: Any) -> Any:
    return value.lower().replace("_", "-") if isinstance(value, str) else value


def parse_evaluator_specs(value: Any) -> Any:
    specs = [str(spec) if isinstance(spec, Path) else spec for spec in ensure_list(value)]
    if not all(isinstance(spec, str) or callable(spec) for spec in specs):
        raise ValueError(
            "expected a name, an ONNX file, or in Python a module or function, got "
            f"{', '.join(type(spec).__name__ for spec in specs)}"
        )
    return specs


def parse_recipe(value: Any) -> Any:
    """Return `value` validated as a `TrainingRecipe` if it is a dict, and otherwise unchanged."""
    return TrainingRecipe.validate_input(value, "The recipe") if isinstance(value, dict) else value


Interval = Annotated[
    tuple[float, float], BeforeValidator(_split_interval), AfterValidator(_require_ascending_bounds)
]
ClassOrder = Annotated[
    Literal["listed", "numeric"] | list[str], BeforeValidator(_parse_class_order)
]
SnapshotStep = Annotated[str, BeforeValidator(str)]
LatentShape = Annotated[tuple[PositiveInt, ...], BeforeValidator(_parse_shape)]
SampleCount = Annotated[int, Field(ge=6, le=MAX_SAMPLE_COUNT)]
SplitData = Annotated[Path | InMemoryData, PlainValidator(normalize_data_input)] | None
Crop = Annotated[str, PlainValidator(_parse_crop)] | None
SplitSize = Annotated[float, PlainValidator(_parse_split_size)] | None
