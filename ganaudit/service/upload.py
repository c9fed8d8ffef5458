"""Extract and validate an untrusted tar archive, and register it as a queued audit.

The files of a rejected upload are deleted.
"""

import hashlib
import logging
import os
import tarfile
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ganaudit.checkpoints.file_types import LUCIDRAINS_CONFIG_FILE, find_onnx_messages
from ganaudit.checkpoints.naming import find_run_ids
from ganaudit.runtime.files import compute_digest, is_ignored_name, walk_files
from ganaudit.service.database import AccessToken, AuditJob
from ganaudit.service.messages import Submission, SubmissionError
from ganaudit.service.packing import (
    CHUNK_BYTES,
    STATE_DICT_KINDS,
    FileKind,
    classify_file,
    describe_unsafe_file,
)
from ganaudit.service.projects import ServiceContext
from ganaudit.service.resource_limits import run_limited_process

logger = logging.getLogger(__name__)

_MAX_NAME_BYTES = 255
_MAX_PATH_DEPTH = 32
_MAX_EXTENDED_HEADER_BYTES = 2**14
_MAX_NPY_HEADER_BYTES = 2**16
_VALIDATION_TIMEOUT_SECONDS = 300


def accept_upload(
    service: ServiceContext, token: AccessToken, submission: Submission, upload: IO[bytes]
) -> tuple[AuditJob, bool]:
    """Extract and validate the tar archive `upload`, and register its audit.

    Returns:
        The job, and whether it is new. If it is not, an identical audit exists already.

    Raises:
        SubmissionError: The options or the archive are invalid.
    """
    project = service.projects[token.project]
    options = project.resolve_options(submission)
    job = AuditJob(
        ticket=uuid.uuid4().hex, audit_id="", project=project.name, submission=submission
    )
    is_new = False
    try:
        if (name_bytes := len(os.fsencode(submission.name))) > _MAX_NAME_BYTES:
            raise SubmissionError(
                f"The candidate's name of {name_bytes} bytes exceeds the limit of "
                f"{_MAX_NAME_BYTES} bytes. Use a shorter name."
            )
        files_digest = extract_upload(
            upload, service.get_upload_directory(job), service.limits.files
        )
        audit_digest = compute_digest(
            project.name,
            project.compute_config_digest(options),
            submission.compute_content_digest(),
            files_digest,
        )
        job = job._replace(audit_id=audit_digest[:24])
        _validate_upload(service, job, has_architecture=bool(options.generator))
        is_new = service.audits.add_job(job, token.label)
    finally:
        if not is_new:
            service.audits.delete_upload(job.ticket)
    logger.info("%s audit %s", "Queued" if is_new else "Reused", job.audit_id)
    return job, is_new


def extract_upload(upload: IO[bytes], directory: Path, max_file_count: int) -> str:
    """Extract the members of the tar archive `upload` that an audit reads into a new `directory`.

    Returns:
        A digest of the extracted paths and contents, independent of their order in the archive.

    Raises:
        SubmissionError: The archive is malformed, empty, too long, or has an unsafe member.
    """
    manifest_lines = set()
    directory.mkdir(parents=True)
    try:
        for count, (archive, member) in enumerate(_iterate_members(upload), 1):
            if count > max_file_count:
                raise SubmissionError(
                    f"The upload exceeds the limit of {max_file_count:,} files. Store the samples "
                    "in a zip archive or an array."
                )
            _require_safe_member(member)
            if line := _extract_member(archive, member, directory):
                manifest_lines.add(line)
    except tarfile.TarError, ValueError, OverflowError, RecursionError:
        raise SubmissionError(
            "The upload is not a complete, uncompressed tar archive. Create it with `tar -cf`."
        ) from None
    if not any(directory.iterdir()):
        raise SubmissionError(
            "The upload contains no weights and no samples. Submit a checkpoint file or directory."
        )
    return compute_digest(*sorted(manifest_lines))


def is_path_traversal(name: str) -> bool:
    """Return whether the member path `name` is absolute or contains `..`, with either separator."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.is_absolute() or ".." in path.parts


class _HeaderLimitedFile:
    """A file wrapper that limits the bytes that tarfile reads for one member's headers.

    tarfile loads long names and sparse maps into memory at any size, before any extraction
    filter is called, and has no setting to limit that.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._remaining_bytes: int | None = None
        self.seek = file.seek
        self.tell = file.tell

    @contextmanager
    def limit_reads(self) -> Iterator[None]:
        # An extended header's block and data, the member's block, and tarfile's one-byte probe.
        self._remaining_bytes = _MAX_EXTENDED_HEADER_BYTES + 2 * tarfile.BLOCKSIZE + 1
        yield
        self._remaining_bytes = None

    def read(self, size: int) -> bytes:
        if self._remaining_bytes is not None:
            if not 0 <= size <= self._remaining_bytes:
                raise tarfile.ReadError(
                    f"tar header read of {size} bytes exceeds the remaining limit of "
                    f"{self._remaining_bytes} bytes"
                )
            self._remaining_bytes -= size
        return self._file.read(size)


def _iterate_members(upload: IO[bytes]) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield (archive, member) for each member of the tar archive `upload`, in bounded memory.

    Raises:
        tarfile.ReadError: A header is corrupt or oversized, or the archive is truncated.
    """
    file = _HeaderLimitedFile(upload)
    with file.limit_reads():  # the constructor parses the first header
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], file), stream=True)  # caches no members
    with archive:
        while True:
            with file.limit_reads():
                member = archive.next()
            if member is None:
                break
            yield archive, member
        # tarfile treats a truncated or corrupt header as the end, so check for the end marker.
        upload.seek(archive.offset)
        if upload.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(
                f"missing end-of-archive marker at byte offset {archive.offset}"
            )


def _require_safe_member(member: tarfile.TarInfo) -> None:
    """Reject an unsafe `member`, including those that `tarfile.data_filter` accepts or rewrites.

    That filter allows links within the archive, sparse files and any depth, and turns an absolute
    path into a relative one.
    """
    path = Path(member.name)
    if not member.isfile() and member.size > _MAX_EXTENDED_HEADER_BYTES:
        raise tarfile.ReadError(
            f"non-regular member {member.name!r} of {member.size} bytes exceeds the limit of "
            f"{_MAX_EXTENDED_HEADER_BYTES} bytes"
        )
    if is_path_traversal(member.name) or len(path.parts) > _MAX_PATH_DEPTH:
        raise SubmissionError(
            f"The path {member.name} is outside the upload directory, or has more than "
            f"{_MAX_PATH_DEPTH} components. Use a relative path without '..'."
        )
    if member.issparse() or not (member.isfile() or member.isdir()):
        raise SubmissionError(f"{path} is a link or a special file. Use tar --dereference.")


def _extract_member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, directory: Path
) -> str | None:
    """Extract `member` into `directory`. Return its digest input line, or None if it is skipped.

    The content is copied here, since `TarFile.extract` would overwrite a duplicate member and
    could not hash the content in the same pass.
    """
    path = Path(member.name)
    is_layout_marker = path.name == LUCIDRAINS_CONFIG_FILE and not member.size
    if any(map(is_ignored_name, path.parts)) and not is_layout_marker:
        return None
    destination = directory / path
    try:
        # A seed's directory is kept even if it is empty, which shows that the seed crashed.
        is_needed = find_run_ids(path.name) if member.isdir() else classify_file(destination)
        if not is_needed:
            return None
        tarfile.data_filter(member, str(directory))  # raises if the real path is outside
        if member.isdir():
            destination.mkdir(parents=True, exist_ok=True)
            return ascii(path.as_posix())
        destination.parent.mkdir(parents=True, exist_ok=True)
        output = destination.open("xb")
    except OSError as error:
        raise SubmissionError(f"{path} cannot be stored: {error.strerror}.") from None
    content_hash = hashlib.sha256()
    with output:
        source = archive.extractfile(member)
        while source and (chunk := source.read(CHUNK_BYTES)):
            content_hash.update(chunk)
            output.write(chunk)
    if member.size and classify_file(destination) == "unsupported":
        raise SubmissionError(describe_unsafe_file(path))
    return f"{path.as_posix()!a} {content_hash.hexdigest()}"


def _validate_upload(service: ServiceContext, job: AuditJob, has_architecture: bool) -> None:
    """Validate the extracted files of `job`, parsing them only in a resource-limited process."""
    directory = service.get_upload_directory(job)
    file_kinds = {
        path.relative_to(directory): classify_file(path)
        for path in walk_files(directory)
        if path.stat().st_size
    }
    state_dicts = [path for path, kind in file_kinds.items() if kind in STATE_DICT_KINDS]
    if state_dicts and not has_architecture:
        raise SubmissionError(
            f"{state_dicts[0]} is a state dict, and the project has no default architecture. Pass "
            "a registered architecture with --generator, have the operator register one, or "
            "submit ONNX or samples."
        )
    if files_to_check := {path: kind for path, kind in file_kinds.items() if kind in _CHECKERS}:
        limits = service.limits.model_copy(update={"seconds": _VALIDATION_TIMEOUT_SECONDS})
        run_limited_process(partial(_check_file_contents, directory, files_to_check), limits)


def _check_file_contents(directory: Path, file_kinds: dict[Path, FileKind]) -> None:
    for relative_path, kind in file_kinds.items():
        try:
            problem = _CHECKERS[kind](directory / relative_path, relative_path)
        except Exception:  # its message could contain server paths
            problem = (
                f"{relative_path} is corrupt, or does not match its extension. Save the file again."
            )
        if problem:
            raise SubmissionError(problem)


def _check_torch_file(path: Path, relative_path: Path) -> str | None:
    """Return an error message if loading `path` requires executing pickled code, or else None."""
    from ganaudit.checkpoints.weights import (
        UntrustedCheckpointError,
        extract_contents,
        load_restricted_checkpoint,
    )

    try:
        contents = extract_contents(load_restricted_checkpoint(path))
    except UntrustedCheckpointError:
        return describe_unsafe_file(relative_path)
    return describe_unsafe_file(relative_path) if contents.models and not contents.tensors else None


def _check_onnx_file(path: Path, relative_path: Path) -> str | None:
    """Return an error message if the ONNX model at `path` uses external data, or else None."""
    import onnx

    tensors = find_onnx_messages(onnx.load_model_from_string(path.read_bytes()), onnx.TensorProto)
    if any(map(onnx.external_data_helper.uses_external_data, tensors)):
        return (
            f"{relative_path} refers to external data, and the service accepts only "
            "self-contained ONNX. Embed the data with onnx.save(onnx.load(F), F)."
        )
    return None


def _check_sample_file(path: Path, relative_path: Path) -> str | None:
    """Return an error message if `path` contains pickled objects or an unsafe member path.

    Sample archives are never extracted, but a legitimate one has no such path.
    """
    member_names = []
    array_headers = []
    if path.suffix.lower() in (".zip", ".npz"):
        with zipfile.ZipFile(path) as zip_archive:
            member_names = zip_archive.namelist()
            for name in member_names:
                if name.endswith(".npy"):
                    with zip_archive.open(name) as file:
                        array_headers.append(file.readline(_MAX_NPY_HEADER_BYTES))
    elif path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            array_headers.append(file.readline(_MAX_NPY_HEADER_BYTES))
    elif path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        with tarfile.open(path) as tar_archive:
            member_names = tar_archive.getnames()
    if unsafe_name := next(filter(is_path_traversal, member_names), None):
        return (
            f"{relative_path} contains {unsafe_name}, a path outside the archive. Recreate the "
            "archive with relative paths."
        )
    if any(b"'|O'" in header for header in array_headers):
        return (
            f"{relative_path} contains a pickle of Python objects. Save arrays with a numeric or "
            "string dtype."
        )
    return None


_CHECKERS: dict[FileKind, Callable[[Path, Path], str | None]] = {
    "torch": _check_torch_file,
    "onnx": _check_onnx_file,
    "samples": _check_sample_file,
}
