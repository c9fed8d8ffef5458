"""Repack a file saved by torch before 1.6 as a zip archive, without unpickling anything.

torch's restricted loader reads only the zip format. A legacy file consists of three metadata
pickles, the pickled object, a pickled list of storage keys, and then each storage as an eight-byte
element count followed by its elements.
"""

import io
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any, NamedTuple

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_PICKLE_COUNT = 5
_STORAGE_TYPES_BY_ITEM_SIZE = {
    1: ("Bool", "Byte", "Char", "QInt8", "QUInt8"),
    2: ("Half", "BFloat16", "Short"),
    4: ("Float", "Int", "QInt32"),
    8: ("Double", "Long", "ComplexFloat"),
    16: ("ComplexDouble",),
}
_ITEM_SIZE_BY_GLOBAL = {
    f"torch {name}Storage": item_size
    for item_size, names in _STORAGE_TYPES_BY_ITEM_SIZE.items()
    for name in names
}


class _PickleInstruction(NamedTuple):
    """A pickle opcode with its argument and its byte offset in the file."""

    opcode: str
    argument: Any
    offset: int


def is_legacy_file(path: Path) -> bool:
    """Return whether `path` is in the format that `torch.save` wrote before 1.6."""
    with path.open("rb") as file:
        header = file.read(64)
    return _MAGIC_NUMBER in header and not header.startswith(b"PK")


def open_checkpoint_as_zip(path: Path) -> IO[bytes]:
    """Return the `torch.save` file `path` as a zip stream, repacking a legacy file in memory.

    Raises:
        EOFError: If the legacy file is corrupt or truncated.
        UnpicklingError: If the file contains an unsupported storage type, or a storage view.
    """
    if not is_legacy_file(path):
        return path.open("rb")
    file = io.BytesIO(path.read_bytes())
    try:
        pickles = [list(_read_instructions(file)) for _ in range(_PICKLE_COUNT)]
    except ValueError:
        raise EOFError(
            f"the file is corrupt or truncated: expected {_PICKLE_COUNT} pickle streams"
        ) from None
    object_instructions, key_instructions = pickles[-2:]
    object_pickle = bytearray(
        file.getbuffer()[object_instructions[0].offset : key_instructions[0].offset]
    )
    item_size_by_key = _convert_persistent_ids(object_pickle, object_instructions)

    repacked_file = io.BytesIO()
    with zipfile.ZipFile(repacked_file, "w") as archive:
        archive.writestr("old/data.pkl", object_pickle)
        archive.writestr("old/version", "3")
        for _, key, _ in key_instructions:
            if not isinstance(key, str):
                continue
            if key not in item_size_by_key:
                raise UnpicklingError(
                    f"storage {key[:40]!r} has a storage type that cannot be repacked"
                )
            byte_count = int.from_bytes(file.read(8), "little") * item_size_by_key[key]
            storage_bytes = file.read(byte_count)
            if len(storage_bytes) < byte_count:
                raise EOFError(
                    f"the file is truncated: expected {byte_count:,} bytes of storage, got "
                    f"{len(storage_bytes):,}"
                )
            archive.writestr(f"old/data/{key}", storage_bytes)
    repacked_file.seek(0)
    return repacked_file


def _convert_persistent_ids(
    object_pickle: bytearray, instructions: list[_PickleInstruction]
) -> dict[str, int]:
    """Remove the `view` element from each storage's persistent ID in `object_pickle`, in place.

    A legacy ID is ("storage", type, key, device, count, view), where the view has been None since
    torch 0.4. The zip format has only the first five.

    Returns:
        The element size in bytes of each converted storage, by its key.
    """
    item_size_by_key = {}
    for index in reversed(range(len(instructions))):  # so that deletions keep earlier offsets valid
        if instructions[index].opcode != "BINPERSID":
            continue
        *_, storage_type, key, _, _, view = instructions[max(index - 6, 0) : index - 1]
        if view.opcode == "NONE" and storage_type.argument in _ITEM_SIZE_BY_GLOBAL:
            item_size_by_key[key.argument] = _ITEM_SIZE_BY_GLOBAL[storage_type.argument]
            del object_pickle[view.offset - instructions[0].offset]
    return item_size_by_key


def _read_instructions(file: IO[bytes]) -> Iterator[_PickleInstruction]:
    """Yield the instructions of the next pickle in `file`, with memo references resolved."""
    memo: dict[Any, Any] = {}
    value = None
    for opcode, argument, offset in pickletools.genops(file):
        if opcode.name.endswith("PUT"):
            memo[argument] = value
        else:
            value = memo.get(argument) if opcode.name.endswith("GET") else argument
            yield _PickleInstruction(opcode=opcode.name, argument=value, offset=offset or 0)
