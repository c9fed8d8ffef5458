"""Load a checkpoint file safely, extract its state dicts, and compute their digests.

`load_restricted_checkpoint` executes no code from the file. `load_trusted_checkpoint` can execute
arbitrary code, and requires `--trust-code`.
"""

import _compat_pickle
import io
import pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import IO, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ganaudit.checkpoints.naming import is_ema_name
from ganaudit.data.readers.archive import check_zip_archive
from ganaudit.runtime.errors import CheckpointError, convert_error_class
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.legacy_torch import is_legacy_file, open_checkpoint_as_zip

StateDict = dict[str, Tensor]
# The values are quoted in error messages and in run notes.
SerializationFormat = Literal[
    "a torch file", "a TorchScript archive", "an exported program", "a plain pickle"
]

# Placeholders would neutralise these too, but a file that calls them must not get a card.
_FORBIDDEN_GLOBAL_PATTERN = re.compile(
    r"(os|posix|nt|sys|subprocess|shutil|runpy|socket)\..*|_?io\.open"
    r"|builtins\.(exec|eval|compile|open|__import__)"
)
_WRAPPER_KEYS = ("module", "_orig_mod")  # added by DataParallel and torch.compile, at any depth
_MIN_SKETCH_MATRIX_SIZE = 256
_MAX_SKETCH_VALUES_PER_MATRIX = 4099


class UnreadableCheckpointError(CheckpointError):
    """The file is corrupt, or contains objects that may not be loaded."""


class UntrustedCheckpointError(UnreadableCheckpointError):
    """Loading the file could run code, which requires `--trust-code`."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"{path} {reason}, which could run code, so it was not loaded. If you trust the file, "
            "pass --trust-code (and --code DIR if it imports code, as NVlabs' snapshots do). "
            "Otherwise use the generator's state dict or an ONNX file."
        )


@dataclass(frozen=True)
class CheckpointContents:
    """The tensors and modules of a checkpoint, by dotted path through its nested containers."""

    tensors: StateDict
    models: dict[str, nn.Module | None]  # None if the restricted loader made only a placeholder


# Deserialisation


def detect_serialization_format(path: Path) -> SerializationFormat:
    """Return the format of `path`, detected from its content because suffixes are unreliable.

    Raises:
        CheckpointError: The file is a Git LFS pointer, or a zip archive over the size limits.
    """
    with path.open("rb") as file:
        header = file.read(64)
    if header.startswith(b"version https://git-lfs"):
        raise UnreadableCheckpointError(
            f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`."
        )
    if not header.startswith(b"PK"):
        return "a torch file" if is_legacy_file(path) else "a plain pickle"
    with zipfile.ZipFile(path) as archive, convert_error_class(CheckpointError):
        check_zip_archive(archive, path)
        member_names = {name.rpartition("/")[2] for name in archive.namelist()}
    if member_names & {"archive_format", "serialized_exported_program.json"}:
        return "an exported program"
    return "a TorchScript archive" if "constants.pkl" in member_names else "a torch file"


def load_restricted_checkpoint(path: Path) -> Any:
    """Load `path` with `torch.load(weights_only=True)`, and placeholders for unknown classes.

    No class or function that the file references is imported or called, except those on torch's
    allowlist. So config objects (`Namespace`, OmegaConf, `EasyDict`, paths, arrays) load as inert
    placeholders, and a whole model loads without its class and cannot be sampled. A list subclass
    with attributes is rejected, as is a module in a file from before torch 1.6. This is not a
    sandbox: it relies on the correctness of torch's restricted unpickler.

    Raises:
        UntrustedCheckpointError: The file was not written by `torch.save`, references a forbidden
            global, or is rejected by torch's restricted loader.
    """
    serialization_format = detect_serialization_format(path)
    if serialization_format != "a torch file":
        with path.open("rb") as file:
            has_known_header = file.read(1) in (pickle.PROTO, b"P")
        qualifier = "" if has_known_header else "corrupt, or "
        raise UntrustedCheckpointError(path, f"is {qualifier}{serialization_format}")
    try:
        with (
            open_checkpoint_as_zip(path) as file,
            warnings.catch_warnings(action="ignore", category=UserWarning),
        ):
            return _load_archive_with_placeholders(file, path)
    except pickle.UnpicklingError, AttributeError, TypeError, ValueError:
        raise UntrustedCheckpointError(
            path, "contains an object that torch's safe loader rejects"
        ) from None


def load_trusted_checkpoint(path: Path, main_module: ModuleType | None) -> Any:
    """Return the object unpickled from `path` onto the CPU. This can execute arbitrary code.

    Args:
        path: A plain pickle, or a file written by `torch.save`.
        main_module: Supplies the classes that the training script defined in `__main__`.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch.storage", "_load_from_bytes"):  # it has no map_location
                return lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=False)
            if module == "__main__" and hasattr(main_module, name):
                return getattr(main_module, name)
            return super().find_class(module, name)

    if detect_serialization_format(path) == "a plain pickle":
        with path.open("rb") as file:
            return Unpickler(file).load()
    pickle_module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    return torch.load(path, map_location="cpu", pickle_module=pickle_module, weights_only=False)


class PickleGlobalPlaceholder(list[Any]):
    """An inert substitute for a pickled global. It only stores its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(arguments)

    def __setstate__(self, state: Any) -> None:
        self.append(state)

    __hash__ = object.__hash__  # type: ignore[assignment]  # an enum may be a dict key


class _MappingPlaceholder:
    """A substitute for a mapping class: the restricted loader sets items only on built-in types."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    """A substitute for a sequence class: the restricted loader appends only to built-in lists."""

    def __new__(cls, *arguments: Any) -> Any:
        return []


def _load_archive_with_placeholders(file: IO[bytes], path: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        archive_root = archive.namelist()[0].partition("/")[0]
        placeholders = _scan_pickle_globals(io.BytesIO(archive.read(f"{archive_root}/data.pkl")))
    for global_name in placeholders:
        if _FORBIDDEN_GLOBAL_PATTERN.fullmatch(global_name):
            raise UntrustedCheckpointError(path, f"calls {global_name}")
    file.seek(0)
    with torch.serialization.safe_globals(
        [(placeholder, global_name) for global_name, placeholder in placeholders.items()]
    ):
        return torch.load(file, map_location="cpu", weights_only=True)


def _scan_pickle_globals(file: IO[bytes]) -> dict[str, type]:
    """Return a placeholder class for each global that the pickle in `file` references, by name.

    This simulates the pickle machine's stack without constructing anything. Each stack element is
    the name of the global that would have created the object, or "" if there is none.
    """
    placeholders: dict[str, type] = {}
    stack: list[str] = []
    mark_positions: list[int] = []
    memo: dict[Any, str] = {}
    for opcode, argument, _ in pickletools.genops(file):
        operands = opcode.stack_before
        if pickletools.markobject in operands:
            del stack[mark_positions.pop() :]
            operands = operands[: operands.index(pickletools.markobject)]
        constructor = stack[-len(operands)] if operands else ""
        del stack[len(stack) - len(operands) :]
        if opcode.name == "MARK":
            mark_positions.append(len(stack))
            continue
        if opcode.name == "GLOBAL":
            constructor = _normalize_global_name(str(argument))
            placeholders.setdefault(constructor, PickleGlobalPlaceholder)
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            constructor = memo.get(argument, "")
        elif opcode.name.startswith("SETITEM") and constructor:
            placeholders[constructor] = _MappingPlaceholder
        elif opcode.name.startswith("APPEND") and constructor:
            placeholders[constructor] = _ListPlaceholder
        stack += [constructor] * len(opcode.stack_after)
    return placeholders


def _normalize_global_name(argument: str) -> str:
    """Return a GLOBAL opcode's `argument`, a Python 2 "module name", as a dotted Python 3 name."""
    module, name = argument.split(" ", 1)
    default = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return ".".join(_compat_pickle.NAME_MAPPING.get((module, name), default))


# State dicts


def extract_contents(checkpoint: Any) -> CheckpointContents:
    """Return the tensors and modules in the nested dicts, lists and tuples of `checkpoint`."""
    leaves = dict(_iterate_leaves(checkpoint, key="", visited_ids=set()))
    return CheckpointContents(
        tensors={key: leaf for key, leaf in leaves.items() if isinstance(leaf, Tensor)},
        models={key: leaf for key, leaf in leaves.items() if not isinstance(leaf, Tensor)},
    )


def find_state_dicts(tensors: StateDict, anchor_key: str) -> dict[str, StateDict]:
    """Return each state dict in `tensors` that contains `anchor_key`, by prefix, EMA first."""
    prefixes = [
        key.removesuffix(anchor_key) for key in tensors if f".{key}".endswith(f".{anchor_key}")
    ]
    state_dicts = {}
    for prefix in sorted(prefixes, key=is_ema_name, reverse=True):
        state_dicts[prefix] = {
            key.removeprefix(prefix): tensor
            for key, tensor in tensors.items()
            if key.startswith(prefix)
        }
    return state_dicts


def get_state_dict(network: nn.Module) -> StateDict:
    """Return the tensors of `network.state_dict()`, dequantised."""
    return {
        key: value.dequantize() if value.is_quantized else value
        for key, value in network.state_dict().items()
        if isinstance(value, Tensor)
    }


def strip_wrapper_keys(key: str) -> str:
    """Return `key` without the components that DataParallel and torch.compile add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_KEYS)


def has_weight_matrices(state_dict: StateDict) -> bool:
    """Return whether any tensor in `state_dict` has two or more dimensions.

    A wrapped function exposes no weights, and neither does a frozen or packed graph.
    """
    return any(tensor.ndim > 1 for tensor in state_dict.values())


def _iterate_leaves(value: Any, key: str, visited_ids: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key of each tensor or module in `value`, with None for a placeholder."""
    if isinstance(value, Tensor) or (isinstance(value, nn.Module) and get_state_dict(value)):
        yield strip_wrapper_keys(key), value
    if not isinstance(value, dict | list | tuple) or id(value) in visited_ids:
        return
    visited_ids.add(id(value))  # config objects have reference cycles

    children: Any = value.items() if isinstance(value, dict) else enumerate(value)
    # A tensor in a list is a loss value or similar, unless the list contains the EMA weights.
    includes_tensors = isinstance(value, dict) or is_ema_name(key)
    leaves: list[tuple[str, Any]] = []
    for name, child in children:
        if isinstance(name, str | int) and (includes_tensors or not isinstance(child, Tensor)):
            leaves += _iterate_leaves(child, f"{key}.{name}" if key else str(name), visited_ids)
    is_module_state = isinstance(value, dict) and "_parameters" in value and "_modules" in value
    if is_module_state and leaves:
        yield key, None
    else:
        yield from leaves


# Fingerprints


def compute_half_precision_digest(state_dict: StateDict) -> str:
    """Return a digest of `state_dict` as float16, independent of file format and precision."""
    return compute_digest(
        *(_get_tensor_bytes(state_dict[key].detach().half()) for key in sorted(state_dict))
    )


def compute_exact_digest(state_dict: StateDict) -> str:
    """Return a digest of the keys and the exact tensor bytes of `state_dict`."""
    return compute_digest(*state_dict, *map(_get_tensor_bytes, state_dict.values()))


def compute_weight_sketch(network: nn.Module) -> Tensor:
    """Return a unit vector of standardised values, subsampled from the matrices of `network`.

    The dot product of two sketches is the correlation of the networks' weights, which is about 0
    if they were trained from different seeds.
    """
    segments = [torch.zeros(1)]  # torch.cat needs at least one tensor
    for parameter in network.parameters():
        if parameter.ndim > 1 and parameter.numel() >= _MIN_SKETCH_MATRIX_SIZE:
            stride = 1 + parameter.numel() // _MAX_SKETCH_VALUES_PER_MATRIX
            values = parameter.detach().flatten().float()[::stride].cpu()
            segments.append(F.normalize(values - values.mean(), dim=0) * len(values) ** 0.5)
    return F.normalize(torch.cat(segments), dim=0)


def _get_tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
