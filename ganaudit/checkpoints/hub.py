"""Resolve a checkpoint name to a local path, downloading Hugging Face repositories."""

import glob
import logging
import re
from pathlib import Path
from typing import NamedTuple

from ganaudit.checkpoints.file_types import TRAINING_OPTIONS_FILE
from ganaudit.runtime.errors import CheckpointError, wrap_errors

logger = logging.getLogger(__name__)

_HUB_NAME_PATTERN = re.compile(
    r"hf:/*(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subpath>[^@]*))?(?:@(?P<revision>.+))?"
)
_HUB_NAME_FORMAT = "hf:OWNER/NAME[/PATH][@REVISION]"
_COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 60
_DOWNLOAD_HINT = (
    f"Check the name ({_HUB_NAME_FORMAT}) and the network; for a private repository, set HF_TOKEN. "
    "To audit a cached copy offline, pass its full commit hash as REVISION."
)


class CheckpointLocation(NamedTuple):
    """A local checkpoint path, and the hub revision that it was downloaded from, if any."""

    path: Path
    hub_revision: str | None = None  # hf:OWNER/NAME[/PATH]@COMMIT


def locate_checkpoints(name: str | Path) -> CheckpointLocation:
    """Return the local path for `name`, downloading it if it is `hf:OWNER/NAME[/PATH][@REVISION]`.

    Raises:
        CheckpointError: The hub name is malformed, the download fails, or PATH does not exist.
    """
    path = Path(name)
    if not path.as_posix().startswith("hf:") or path.exists():
        return CheckpointLocation(path=path)
    match = _HUB_NAME_PATTERN.fullmatch(path.as_posix())
    if not match or ".." in path.parts:
        raise CheckpointError(
            f"{name} is not a valid Hugging Face repository name. Use {_HUB_NAME_FORMAT}."
        )

    repository = match["repository"]
    subpath = match["subpath"] or ""
    with wrap_errors(f"{name} could not be downloaded", _DOWNLOAD_HINT, CheckpointError):
        commit = _resolve_commit(repository, match["revision"])
        snapshot_directory = _download_snapshot(repository, commit, subpath)
    if not (snapshot_directory / subpath).exists():
        raise CheckpointError(
            f"{repository} contains no {subpath or 'files'}. Check the name ({_HUB_NAME_FORMAT})."
        )
    hub_revision = f"hf:{Path(repository, subpath).as_posix()}@{commit}"
    logger.info("Resolved %s to %s", name, hub_revision)
    return CheckpointLocation(path=snapshot_directory / subpath, hub_revision=hub_revision)


def _resolve_commit(repository: str, revision: str | None) -> str | None:
    """Return the commit hash of `revision` in `repository`. A full hash is returned unchanged.

    Given a branch or a tag, `snapshot_download` would fall back to its cache on any hub error.
    """
    from huggingface_hub import HfApi  # slow to import, and not needed for local paths

    if _COMMIT_PATTERN.fullmatch(revision or ""):
        return revision
    return HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS).sha


def _download_snapshot(repository: str, commit: str | None, subpath: str) -> Path:
    """Download `subpath`, or all files if it is empty, and return the snapshot's root directory."""
    from huggingface_hub import snapshot_download

    allow_patterns = None
    if subpath:
        escaped_path = glob.escape(subpath)
        # A single checkpoint file also needs the training options in its directory.
        options_path = Path(escaped_path).parent / TRAINING_OPTIONS_FILE
        allow_patterns = [escaped_path, f"{escaped_path}/*", options_path.as_posix()]
    directory = Path(snapshot_download(repository, revision=commit, allow_patterns=allow_patterns))
    # Without the commit's file list, the client cannot detect that a cached snapshot lacks seeds.
    if not (directory.parents[1] / "trees" / f"{commit}.json").exists():
        raise ConnectionError(
            f"no file list for commit {commit}, so the cached snapshot may be incomplete"
        )
    return directory
