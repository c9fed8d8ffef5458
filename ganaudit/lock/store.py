"""The lock directory: its manifest, and the model files whose digests the manifest records.

The manifest stores digests and counts, never an image or an image's name. The names and the order
of its fields are hashed into the lock's digest, so changing either invalidates existing locks.
"""

import json
import logging
import shutil
import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import PositiveInt

from ganaudit.runtime.errors import LockError, ResourceError, wrap_errors
from ganaudit.runtime.files import (
    compute_bytes_digest,
    compute_digest,
    write_file_atomically,
    write_text_atomically,
)
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.evidence import EvaluatorIdentity, LockSummary, SplitInfo
from ganaudit.schema.option_types import get_evaluator_name

if TYPE_CHECKING:  # `gate` imports this module, and must not load numpy
    from ganaudit.data.dataset import Dataset

logger = logging.getLogger(__name__)

DEFAULT_LOCK_DIRECTORY = Path("ganaudit.lock")
DEFAULT_BUDGET = 10
MANIFEST_FILE = "manifest.json"
LEDGER_FILE = "ledger.jsonl"
CLASSIFIER_FILE = "classifier.safetensors"
CLUSTERS_FILE = "clusters.safetensors"
_GITIGNORE = "!*\n.*\n!.gitignore\n"  # many projects ignore *.safetensors or *.jsonl

SplitName = Literal["train", "tuning", "holdout", "audit"]


class SplitContents(SplitInfo):
    """Counts and digests of a split's images, classes and groups."""

    families: dict[str, SplitInfo]  # by class name
    grouping: str | None  # digest of the (image, group) pairs

    @property
    def summary(self) -> SplitInfo:
        return SplitInfo(images=self.images, digest=self.digest, groups=self.groups)


class LockedDataOptions(FrozenModel):
    """The options with which the locked splits are loaded."""

    paths: dict[SplitName, str]  # relative to the lock's parent directory; none for in-memory data
    group: str | None
    window: tuple[float, float] | None
    no_labels: bool
    labels: str | None = None  # path of an external label table
    label_column: str | None = None
    crop: str | None = None


class LockManifest(FrozenModel):
    """The contents of `manifest.json`."""

    format: Literal[1] = 1
    created: datetime
    budget: PositiveInt = DEFAULT_BUDGET  # number of trials, excluding the ledger's extensions
    reading: LockedDataOptions
    splits: dict[SplitName, SplitContents]
    default_evaluators: list[str]
    evaluators: dict[str, EvaluatorIdentity]
    clusters: tuple[str, str] | None  # (name of the clustered evaluator, SHA-256 of CLUSTERS_FILE)

    @property
    def digest(self) -> str:
        """The digest that identifies the lock. It excludes data paths and registered evaluators."""
        return compute_digest(self.model_dump_json(include={"created", "splits", "clusters"}))

    @property
    def required_evaluators(self) -> list[str]:
        """The names of the evaluators that the lock was created with."""
        return [get_evaluator_name(choice) for choice in self.default_evaluators]

    def build_summary(self, made_by_this_audit: bool, excluded_count: int) -> LockSummary:
        """Return the `LockSummary` for a card, with `excluded_count` excluded holdout images."""
        splits = {name: contents.summary for name, contents in self.splits.items()}
        return LockSummary(
            digest=self.digest,
            created=self.created,
            made_by_this_audit=made_by_this_audit,
            train=splits["train"],
            holdout=splits.get("holdout"),
            audit=splits.get("audit"),
            set_aside=excluded_count,
            family_source="clusters" if self.clusters else "labels",
            evaluators=self.required_evaluators,
        )


@dataclass
class AuditLock:
    """A lock directory and its parsed manifest."""

    directory: Path
    manifest: LockManifest

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Load the lock in `directory`.

        Raises:
            LockError: If the manifest is missing, corrupt, or of a newer format.
        """
        path = directory / MANIFEST_FILE
        fix = "Restore the lock from version control."
        with wrap_errors(f"{path} cannot be read", fix, LockError):
            document = json.loads(path.read_bytes())
            if document["format"] > 1:
                raise LockError(
                    f"{directory} has lock format {document['format']}, but this version supports "
                    "only format 1. Upgrade ganaudit."
                )
        logger.debug("Loading the lock in %s", directory)
        return cls(
            directory=directory,
            manifest=LockManifest.validate_stored_values(document, path, LockError),
        )

    @classmethod
    def from_optional_directory(cls, directory: Path) -> Self | None:
        """Return the lock in `directory`, or None if `directory` is missing or empty."""
        return (
            cls.from_directory(directory)
            if directory.exists() and any(directory.iterdir())
            else None
        )

    @classmethod
    def create_directory(
        cls, directory: Path, manifest: LockManifest, files: dict[str, bytes]
    ) -> Self:
        """Create `directory` atomically, with `manifest`, an empty ledger and `files` (by name).

        Returns:
            The lock on disk. If a concurrent audit created one first, it is that audit's lock.
        """
        staging_directory = directory.with_name(f".{uuid.uuid4().hex}")
        try:
            manifest_text = manifest.model_dump_json(indent=1) + "\n"
            write_text_atomically(staging_directory / MANIFEST_FILE, manifest_text)
            write_text_atomically(staging_directory / ".gitignore", _GITIGNORE)
            write_text_atomically(staging_directory / LEDGER_FILE, "")
            for name, content in files.items():
                (staging_directory / name).write_bytes(content)
            staging_directory.rename(directory)
            logger.info("Created the lock in %s", directory)
        except OSError, ResourceError:
            if not (directory / MANIFEST_FILE).exists():
                raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        return cls.from_directory(directory)

    @property
    def renewal_instructions(self) -> str:
        """The instructions for recreating the lock, appended to lock mismatch errors."""
        return (
            f"To create a new lock, rename {self.directory} and run `ganaudit lock`; cards created "
            "under different locks are not comparable."
        )

    def get_write_mutex(self) -> AbstractContextManager[object]:
        """Return the mutex that guards writes. The OS releases it if the process is killed."""
        from filelock import FileLock  # imports asyncio, which would slow down `gate`

        return FileLock(self.directory / ".busy")

    def verify_split(self, split_name: SplitName, path: Path, actual: SplitContents) -> None:
        """Raise `LockError` unless `actual`, which was read from `path`, is the locked split."""
        expected = self.manifest.splits[split_name]
        if actual != expected:
            raise LockError(
                f"{path} does not match the locked {split_name} split: "
                f"{describe_split_change(expected, actual)}. Restore the data. "
                f"{self.renewal_instructions}"
            )

    def read_locked_file(self, name: str, sha256: str) -> bytes:
        """Return the content of the lock's file `name`.

        Raises:
            LockError: If the file is missing, or its digest is not `sha256`.
        """
        path = self.directory / name
        content = path.read_bytes() if path.exists() else b""
        if compute_bytes_digest(content) != sha256:
            raise LockError(
                f"{path} does not match the SHA-256 in the lock's manifest. Restore the file. "
                f"{self.renewal_instructions}"
            )
        return content

    def register_evaluator(self, protocol: EvaluatorIdentity, files: dict[str, bytes]) -> None:
        """Record `protocol` and `files` on an evaluator's first use; verify `protocol` afterwards.

        Raises:
            LockError: If an evaluator of that name is locked with a different protocol.
        """
        if protocol.name not in self.manifest.evaluators:
            with self.get_write_mutex():
                self._add_evaluator(protocol, files)
        if self.manifest.evaluators[protocol.name] != protocol:
            raise LockError(
                f"The weights or preprocessing of {protocol.name} differ from the lock's manifest. "
                f"{self.renewal_instructions}"
            )

    def _add_evaluator(self, protocol: EvaluatorIdentity, files: dict[str, bytes]) -> None:
        # Reload under the mutex: another process may have changed the manifest.
        self.manifest = self.from_directory(self.directory).manifest
        if protocol.name in self.manifest.evaluators:
            return
        for name, content in files.items():
            with write_file_atomically(self.directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        evaluators = self.manifest.evaluators | {protocol.name: protocol}
        self.manifest = self.manifest.model_copy(update={"evaluators": evaluators})
        # exclude_unset: adding `budget` to an old manifest would make its missing ledger an error.
        manifest_text = self.manifest.model_dump_json(indent=1, exclude_unset=True) + "\n"
        write_text_atomically(self.directory / MANIFEST_FILE, manifest_text)
        logger.info("Registered the evaluator %s in %s", protocol.name, self.directory)


def compute_split_contents(dataset: Dataset) -> SplitContents:
    """Return the counts and digests under which `dataset` is recorded in a manifest."""
    classes = {}
    if dataset.labels is not None:
        for class_name in sorted(set(dataset.labels.tolist())):
            subset = dataset.select_images(dataset.labels == class_name)
            classes[class_name] = SplitInfo(images=len(subset), digest=subset.digest)

    group_count = None
    grouping_digest = None
    if dataset.groups is not None:
        group_count = len(set(dataset.groups.tolist()))
        pairs = dataset.pixel_digests.astype(str) + dataset.groups
        grouping_digest = compute_digest(*sorted(pairs.tolist()))

    return SplitContents(
        images=len(dataset),
        digest=dataset.digest,
        groups=group_count,
        families=classes,
        grouping=grouping_digest,
    )


def describe_split_change(expected: SplitContents, actual: SplitContents) -> str:
    """Return a clause that states how `actual` differs from `expected`, and in which classes."""
    changed_classes = [
        class_name
        for class_name in sorted(expected.families.keys() | actual.families.keys())
        if expected.families.get(class_name) != actual.families.get(class_name)
    ]
    suffix = f" (in {format_list(changed_classes)})" if changed_classes else ""
    if actual.images != expected.images:
        return f"expected {expected.images:,} images, found {actual.images:,}{suffix}"
    if actual.digest != expected.digest:
        return f"the image count is still {actual.images:,}, but the pixels differ{suffix}"
    changed_column = "labels" if changed_classes else "groups"
    return f"the images match, but their {changed_column} differ{suffix}"
