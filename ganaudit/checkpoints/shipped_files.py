"""Verify that the release files and the generator's code match the audited digests.

Every shipped file, including hidden ones, is classified by its content: audited weights, audited
samples, audited code, documentation, or unaudited. Code is hashed and never imported.
"""

import codecs
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ganaudit.checkpoints.naming import AMBIGUOUS_SUFFIXES, UNSUPPORTED_SUFFIXES, WEIGHT_SUFFIXES
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import (
    compute_checkpoint_digest,
    compute_source_digest,
    get_onnx_data_path,
    walk_files,
)
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.evidence import CodeFile, Evidence
from ganaudit.schema.option_types import get_generator_file
from ganaudit.schema.options import AuditOptions

if TYPE_CHECKING:
    from ganaudit.checkpoints.shipped_samples import ShippedSamples

logger = logging.getLogger(__name__)

MAX_DOCUMENTATION_BYTES = 256 * 2**20

# Never documentation, even if the content is text: code can change what the weights generate, and
# a text file with the suffix of weights may be a pointer to them.
_CODE_SUFFIXES = (".py", ".pyw", ".ipynb", ".sh")
_DENIED_SUFFIXES = (*_CODE_SUFFIXES, *WEIGHT_SUFFIXES, *AMBIGUOUS_SUFFIXES, *UNSUPPORTED_SUFFIXES)

# Text may contain tabs, line breaks, and the backspaces and escapes of a progress bar.
_CONTROL_BYTE = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_FINDER_SIGNATURES = (b"\x00\x00\x00\x01Bud1", b"\x00\x05\x16\x07")  # .DS_Store and ._NAME
_MAX_FINDER_BYTES = 2**15
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"  # refers to a file that is absent

# Logs and label tables may contain many numbers, and are recognized by their first lines.
_TABLE_KEYWORD = re.compile(
    rb"(?i)(?<![a-z])(step|epoch|iter|kimg|tick|loss|file_?name|labels?\"?[,;:\s])"
)
_HEADER_BYTES = 1024

_EMBEDDED_IMAGE = re.compile(rb"data:image/\w+;base64,(iVBOR|/9j/|R0lG|UklG)[A-Za-z0-9+/=]+")
_DECIMAL_POINT = re.compile(rb"\d\.\d")
_ENCODED_TOKEN = re.compile(rb"[^\s,.]{60,}+")
_ENCODED_BYTES_PER_VALUE = 4


@dataclass
class FileCheckResult:
    """The mismatch messages and matched code digests that `check_shipped_files` returns."""

    objections: list[str] = field(default_factory=list)
    code_digests: set[str] = field(default_factory=set)  # of the audited code among the files


class CodeCheckResult(NamedTuple):
    """The mismatch messages and completeness flag that `check_generator_code` returns."""

    objections: list[str]
    is_complete: bool  # whether every audited source file was located


def check_shipped_files(
    paths: list[Path],
    evidence: Evidence,
    options: AuditOptions,
    is_output_file: Callable[[Path], bool],
) -> FileCheckResult:
    """Verify that each of `paths` contains an audited run or audited code, and no unaudited file.

    Args:
        paths: The files and directories to be shipped.
        evidence: The card's evidence, with the digests of the audited runs and code.
        options: The value ranges with which sample sets are decoded.
        is_output_file: Returns whether ganaudit itself wrote a file, such as a card.

    Raises:
        ConfigurationError: If a path does not exist.
    """
    result = FileCheckResult()
    code_only_paths = []
    for path in paths:
        if not path.exists():
            raise ConfigurationError(
                f"{path} does not exist. Pass the path of the release checkpoint as --checkpoint."
            )
        files = list(walk_files(path, include_ignored=True)) if path.is_dir() else [path]
        logger.info("Checking %d shipped files in %s", len(files), path)

        sample_sets = _match_sample_sets(path, files, evidence, options)
        run_files = {file for sample_set in sample_sets for file in sample_set.files}
        run_files |= _match_weights([file for file in files if file not in run_files], evidence)
        code_digests = _match_code(files, evidence)
        other_files = [file for file in files if file not in run_files and file not in code_digests]
        audited_size = sum(file.stat().st_size for file in run_files if file.exists())
        unaudited_names = [
            str(file)
            for file in other_files
            if not _is_allowed_file(file, code_digests, audited_size, is_output_file)
        ]
        for sample_set in sample_sets:
            unaudited_names += _list_unaudited_members(sample_set, audited_size)
            result.objections += sample_set.objections

        result.code_digests.update(code_digests.values())
        if not (run_files or code_digests):
            result.objections.append(
                _describe_digest_mismatch(unaudited_names or [str(path)], evidence)
            )
        elif unaudited_names:
            result.objections.append(
                f"{path} also contains {format_list(unaudited_names, 3)}, which no digest on this "
                "card covers. Binary files, code, and text with enough values to encode a network "
                "cannot ship unaudited; remove them."
            )
        elif not run_files:
            code_only_paths.append(str(path))
    if paths and len(code_only_paths) == len(paths):
        result.objections.append(_describe_digest_mismatch(code_only_paths, evidence))
    return result


def check_generator_code(
    code_files: list[CodeFile],
    options: AuditOptions,
    is_explicit: bool,
    shipped_digests: Collection[str],
) -> CodeCheckResult:
    """Compare the generator's source files on disk with `code_files`, and return the mismatches.

    Args:
        code_files: The audited source files. Each is searched for at its audited path, and then
            in the directories of `options.code` and `options.generator`.
        options: The options that locate the generator's code.
        is_explicit: Whether the caller, and not the config, passed `generator` or `code`. If so,
            their directories are searched first.
        shipped_digests: The digests of audited source files that `--checkpoint` already matched.

    Raises:
        ConfigurationError: If an explicit generator file does not exist.
    """
    generator_file = get_generator_file(options.generator)
    directories = [options.code.expanduser()] if options.code else []
    module_name = (options.generator or "").rpartition(":")[0]
    if module_name:
        directories.append(generator_file.parent if generator_file else Path())

    changed_paths = []
    missing_digests = set()
    for code_file in code_files:
        candidates = [directory / code_file.name for directory in directories]
        if code_file.path:
            candidates.insert(len(candidates) if is_explicit else 0, Path(code_file.path))
        path = next(filter(Path.is_file, candidates), None)
        if path is None:
            missing_digests.add(code_file.sha256)
        elif compute_source_digest(path.read_bytes()) != code_file.sha256:
            changed_paths.append(path)

    if is_explicit and generator_file and code_files:  # it may have been renamed since the audit
        if not generator_file.is_file():
            raise ConfigurationError(
                f"{generator_file} does not exist. Pass the generator's source file as --generator "
                "file.py:Name."
            )
        digest = compute_source_digest(generator_file.read_bytes())
        missing_digests.discard(digest)
        if digest not in {code_file.sha256 for code_file in code_files}:
            changed_paths.append(generator_file)

    objections = [
        f"{path} is not the generator's code that was audited: its SHA-256 is not on the card. "
        "Restore it, or evaluate again, which costs no trial if the samples are the same."
        for path in dict.fromkeys(changed_paths)
    ]
    return CodeCheckResult(
        objections=objections, is_complete=missing_digests <= set(shipped_digests)
    )


def is_documentation(content: bytes, audited_size: int) -> bool:
    """Return whether `content` is documentation, such as a license or a log, and not weights.

    This detects weights that were renamed, or serialized as decimal numbers, base64 or a similar
    encoding. It cannot detect weights that were encoded to resemble prose or a log.

    Args:
        content: The content of a shipped file.
        audited_size: The total size in bytes of the audited files that it ships with.
    """
    if content.startswith(_FINDER_SIGNATURES):
        return len(content) <= _MAX_FINDER_BYTES
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").replace("\ufffd", "\0").encode()
    if not is_text(content) or content.startswith(_LFS_POINTER):
        return False
    if _TABLE_KEYWORD.search(content, 0, _HEADER_BYTES):
        return True
    content = _EMBEDDED_IMAGE.sub(b"", content)
    encoded_size = sum(match.end() - match.start() for match in _ENCODED_TOKEN.finditer(content))
    value_count = sum(1 for _ in _DECIMAL_POINT.finditer(content))
    value_count += encoded_size // _ENCODED_BYTES_PER_VALUE
    # A checkpoint that includes the discriminator and the optimizer states has up to about 40
    # bytes for each parameter of the generator.
    return value_count < min(max(audited_size // 40, 1000), 50_000)


def is_text(content: bytes) -> bool:
    return not _CONTROL_BYTE.search(content)


def _match_sample_sets(
    path: Path, files: list[Path], evidence: Evidence, options: AuditOptions
) -> list[ShippedSamples]:
    if all(run.kind == "weights" for run in evidence.runs):
        return []
    from ganaudit.checkpoints.shipped_samples import match_sample_sets  # imports numpy

    return match_sample_sets(path, files, evidence, options)


def _match_weights(files: list[Path], evidence: Evidence) -> set[Path]:
    """Return the `files` whose digests match a run in `evidence`, and their ONNX external data."""
    audited_digests = {run.digest for run in evidence.runs}
    weight_files = set()
    for file in files:
        if file.is_file() and compute_checkpoint_digest(file) in audited_digests:
            weight_files.add(file)
            if file.suffix.lower() == ".onnx":
                weight_files.add(get_onnx_data_path(file))
    return weight_files


def _match_code(files: list[Path], evidence: Evidence) -> dict[Path, str]:
    """Return a mapping from path to digest for the `files` that match `evidence.code`."""
    audited_digests = {code_file.sha256 for code_file in evidence.code or []}
    source_files = (file for file in files if file.suffix == ".py" and file.is_file())
    digests = {file: compute_source_digest(file.read_bytes()) for file in source_files}
    return {file: digest for file, digest in digests.items() if digest in audited_digests}


def _list_unaudited_members(sample_set: ShippedSamples, audited_size: int) -> list[str]:
    """Return the names of the unaudited arrays and archive members inside `sample_set`."""
    names = list(sample_set.unaudited_arrays)
    for member in sample_set.other_members:
        if not _is_allowed_content(member.name, member.get_size(), member.read_bytes, audited_size):
            names.append(str(member))
    return names


def _is_allowed_file(
    file: Path,
    audited_sources: Collection[Path],
    audited_size: int,
    is_output_file: Callable[[Path], bool],
) -> bool:
    """Return whether `file` is allowed in a release without a matching digest on the card."""
    if not file.is_file():  # a broken link, a device or a pipe
        return False
    if is_output_file(file):  # a card's sample grids and signature are base64
        return is_text(file.read_bytes())
    if _is_source_bytecode(file, audited_sources):
        return True
    return _is_allowed_content(file.name, file.stat().st_size, file.read_bytes, audited_size)


def _is_allowed_content(
    name: str, size: int, read_bytes: Callable[[], bytes], audited_size: int
) -> bool:
    if size > MAX_DOCUMENTATION_BYTES or (size and name.lower().endswith(_DENIED_SUFFIXES)):
        return False
    return is_documentation(read_bytes(), audited_size)


def _is_source_bytecode(file: Path, sources: Collection[Path]) -> bool:
    """Return whether `file` has the path, size and header of the bytecode of one of `sources`."""
    source = file.parent.parent / f"{file.name.partition('.')[0]}.py"
    if (file.parent.name, file.suffix) != ("__pycache__", ".pyc") or source not in sources:
        return False
    has_plausible_size = file.stat().st_size < 4096 + 10 * source.stat().st_size
    return has_plausible_size and file.read_bytes()[2:4] == b"\r\n"  # end of the magic number


def _describe_digest_mismatch(names: list[str], evidence: Evidence) -> str:
    audited_paths = format_list((run.path for run in evidence.runs), 5)
    return (
        f"This card is for another checkpoint than {format_list(names, 3)}: no digest on it "
        f"matches. It audited {audited_paths}; pass one of those."
    )
