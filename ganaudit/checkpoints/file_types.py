"""Inspect the files of a checkpoint directory without loading weights.

The service's client and upload validation import this module, so it must not import torch.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ganaudit.checkpoints.naming import AMBIGUOUS_SUFFIXES, UNSUPPORTED_SUFFIXES, WEIGHT_SUFFIXES
from ganaudit.data.pixels import IMAGE_SUFFIXES
from ganaudit.data.readers import detect_format

TRAINING_OPTIONS_FILE = "training_options.json"  # written by NVlabs' training scripts
# Written by lucidrains' stylegan2-pytorch, whose snapshot numbers 0, 1, 2 ... resemble seeds.
LUCIDRAINS_CONFIG_FILE = ".config.json"

_UNREADABLE_SUFFIXES = (*AMBIGUOUS_SUFFIXES, *UNSUPPORTED_SUFFIXES, ".zip", ".tar", ".gz")
# The zip format of torch 1.6 and later, or the magic number of the legacy format.
_TORCH_HEADER_PATTERN = rb"(?s)^PK\x03\x04.*data\.pkl|^.{0,32}l\xfc\x9cF\xf9 j\xa8P\x19"
_PICKLED_NETWORK_PATTERN = rb"torch[._\n]|dnnlib"
_HEADER_BYTES = 2**16


def detect_file_type(file: Path) -> Literal["image", "weights", "array", "unreadable"] | None:
    """Return the type of `file`, detected from its name and header.

    Returns:
        "array" for an array or archive of samples, "unreadable" for possible weights or samples in
        an unsupported format, and None for a file that cannot be a run, such as code or a log.
    """
    suffix = file.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return "image"
    if is_weights_file(file):
        return "weights"
    if detect_format(file):
        return "array"
    is_idx_label_file = "idx1" in file.name
    return "unreadable" if suffix in _UNREADABLE_SUFFIXES and not is_idx_label_file else None


def is_weights_file(file: Path) -> bool:
    """Return whether `file` contains weights, reading its header if the suffix is ambiguous."""
    name = file.name.lower()
    if name.endswith(AMBIGUOUS_SUFFIXES):
        return _has_matching_header(file, _PICKLED_NETWORK_PATTERN)
    # PyTorch's tutorial saves checkpoints with the suffix .tar.
    return name.endswith(WEIGHT_SUFFIXES) or (name.endswith(".tar") and is_saved_by_torch(file))


def is_saved_by_torch(file: Path) -> bool:
    """Return whether `file` has the header that `torch.save` writes."""
    return _has_matching_header(file, _TORCH_HEADER_PATTERN)


def find_onnx_messages[Message](root: Any, message_type: type[Message]) -> Iterator[Message]:
    """Yield each protobuf message of `message_type` in the ONNX message `root`, at any depth.

    Tensors and nodes also occur in attributes, subgraphs and functions.
    """
    if isinstance(root, message_type):
        yield root
    for field, value in root.ListFields():
        if field.message_type:
            children = [value] if hasattr(value, "ListFields") else value
            for child in children:
                yield from find_onnx_messages(child, message_type)


def _has_matching_header(file: Path, pattern: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return bool(re.search(pattern, stream.read(_HEADER_BYTES)))
