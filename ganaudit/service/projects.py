"""The projects that the service audits for, and the state shared by its processes."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)
from pydantic import ValidationError

from ganaudit.commands.lock import create_or_verify_lock
from ganaudit.lock.ledger import Ledger
from ganaudit.lock.store import DEFAULT_LOCK_DIRECTORY, MANIFEST_FILE, AuditLock
from ganaudit.project.config import (
    DEFAULT_CONFIG_PATH,
    load_architectures,
    load_config,
    load_release_config,
    merge_options,
)
from ganaudit.runtime.errors import AuditError, LockError
from ganaudit.runtime.files import compute_digest, compute_file_digest, write_text_atomically
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.runtime.version import __version__
from ganaudit.schema.card import resolve_card_path
from ganaudit.schema.options import AuditOptions, GeneratorOptions
from ganaudit.service.database import AuditJob, AuditStore, StateDirectory, TokenStore
from ganaudit.service.messages import ResourceLimits, Submission, SubmissionError
from ganaudit.verdict.policies import compute_policy_digest, load_policy

# These keys describe the operator's own training run, so they do not apply to a submission.
_IGNORED_CONFIG_KEYS = ("snapshot", "recipe", "out")


@dataclass(frozen=True)
class ServedProject:
    """A project served by the service. Its files are reloaded on each use.

    Attributes:
        name: The directory's name, made safe for URLs.
        directory: The absolute project directory.
        default_key_path: The signing key, unless the config sets `sign`. Each project has its own,
            so that a project with a weaker policy cannot sign for the others.
        scheduler: The address of a Dask scheduler, if any.
    """

    name: str
    directory: Path
    default_key_path: Path
    scheduler: str | None

    @classmethod
    def from_directory(
        cls,
        directory: Path,
        state: StateDirectory,
        scheduler: str | None,
        progress: ProgressReporter,
    ) -> Self:
        """Return the project in `directory`, creating its lock and signing key on the first start.

        Raises:
            AuditError: The config, lock or key is invalid.
        """
        directory = directory.resolve()
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", directory.name).strip(".-") or "project"
        key_path = state.path / "keys" / f"{name}.pem"
        project = cls(
            name=name, directory=directory, default_key_path=key_path, scheduler=scheduler
        )
        options = project.resolve_options(Submission())
        if not (options.lock and (options.lock / MANIFEST_FILE).exists()):
            project._create_lock(options, progress)
        if options.sign == key_path and not key_path.exists():
            write_text_atomically(key_path, _generate_private_key())
        # Load everything once, so that an error stops the server now rather than an audit later.
        load_release_config(options)
        project.load_ledger()
        project.load_architectures()
        write_text_atomically(project.public_key_path, _derive_public_key(options.sign or key_path))
        return project

    @property
    def public_key_path(self) -> Path:
        return self.default_key_path.with_suffix(".pub")

    @property
    def config_path(self) -> Path:
        return self.directory / DEFAULT_CONFIG_PATH

    def load_lock(self) -> AuditLock:
        return AuditLock.from_directory(self._load_settings()["lock"])

    def load_ledger(self) -> Ledger:
        return Ledger.from_lock(self.load_lock())

    def load_architectures(self) -> dict[str, dict[str, Any]]:
        """Return the generator options of each registered architecture, by name.

        The project's default generator is registered under its class name.
        """
        settings = self._load_settings()
        architectures = {}
        if "generator" in settings:
            class_name = settings["generator"].rpartition(":")[2]
            generator_keys = settings.keys() & GeneratorOptions.model_fields
            architectures[class_name] = {key: settings[key] for key in generator_keys}
        if self.config_path.exists():
            architectures |= load_architectures(self.config_path)
        return architectures

    def resolve_options(self, submission: Submission) -> AuditOptions:
        """Return the project's config merged with the architecture and overrides of `submission`.

        Raises:
            SubmissionError: The submission has an invalid value or an unregistered architecture.
        """
        settings = self._load_settings()
        if submission.generator is not None:
            architectures = self.load_architectures()
            submission.require_registered_generator(architectures)
            for key in GeneratorOptions.model_fields:
                settings.pop(key, None)
            settings |= architectures[submission.generator]
        try:
            overrides = submission.get_overrides()
            merge_options({}, overrides)  # without the config, so an error cannot reveal it
        except ValidationError:
            raise SubmissionError(
                "The recipe is not a JSON object with valid keys and values. Correct --recipe."
            ) from None
        except AuditError as error:
            raise SubmissionError(str(error)) from None
        return merge_options(
            settings, overrides | {"scheduler": self.scheduler, "trust_code": False}
        )

    def compute_config_digest(self, options: AuditOptions) -> str:
        """Return a digest of `options`, the ganaudit version, the lock, the policy and the code.

        The digest is part of the audit ID, so a change causes an identical upload to be re-audited.
        """
        baseline_path = options.baseline and resolve_card_path(options.baseline)
        paths = [options.sign, baseline_path, *self._list_generator_files(options)]
        return compute_digest(
            __version__,
            ascii(options.model_dump(exclude_defaults=True, exclude={"scheduler", "device"})),
            self.load_lock().manifest.digest,
            compute_policy_digest(load_policy(options.policy)),
            *(compute_file_digest(path) for path in paths if path and path.is_file()),
        )

    def _list_generator_files(self, options: AuditOptions) -> list[Path]:
        """List the Python files of `options.generator`, its sibling modules and `options.code`."""
        source = (options.generator or "").rpartition(":")[0]
        paths: list[Path] = []
        if source.endswith(".py"):
            paths += Path(source).parent.glob("*.py")
        elif source:
            paths += self.directory.glob("*.py")
            paths += (self.directory / source.partition(".")[0]).rglob("*.py")
        if options.code:
            paths += options.code.rglob("*.py")
        return sorted(paths)

    def _load_settings(self) -> dict[str, Any]:
        """Return the config file's settings, with the service's defaults for `lock` and `sign`."""
        settings = load_config(self.config_path, None) if self.config_path.exists() else {}
        for key in _IGNORED_CONFIG_KEYS:
            settings.pop(key, None)
        defaults = {"lock": self.directory / DEFAULT_LOCK_DIRECTORY, "sign": self.default_key_path}
        return defaults | settings

    def _create_lock(self, options: AuditOptions, progress: ProgressReporter) -> None:
        """Create the lock from `options`, on the first start only: a new lock resets the budget."""
        if self.public_key_path.exists() or options.lock != self.directory / DEFAULT_LOCK_DIRECTORY:
            raise LockError(
                f"There is no lock at {options.lock}. Restore the lock from a backup, or run "
                f"`ganaudit lock` in {self.directory} to start a new ledger."
            )
        if not options.train:
            raise LockError(
                f"There is no lock at {options.lock}, and no {DEFAULT_CONFIG_PATH} that sets "
                f"`train`. In {self.directory}, run: ganaudit lock --train DATA --holdout DATA."
            )
        progress.show_message(f"Creating the lock from {self.config_path}.")
        create_or_verify_lock(self.config_path, {"lock": options.lock}, progress)


def _generate_private_key() -> str:
    """Return a new unencrypted Ed25519 key in PEM."""
    key = Ed25519PrivateKey.generate()
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def _derive_public_key(private_key_path: Path) -> str:
    """Return the PEM-encoded public key of the private key at `private_key_path`."""
    key = load_pem_private_key(private_key_path.read_bytes(), None).public_key()
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


@dataclass(frozen=True)
class ServiceContext:
    """The configuration shared by the server, the worker and the job processes. Picklable."""

    state: StateDirectory
    projects: dict[str, ServedProject]
    limits: ResourceLimits
    log_level: int = logging.WARNING

    @property
    def audits(self) -> AuditStore:
        return AuditStore(self.state)

    @property
    def tokens(self) -> TokenStore:
        return TokenStore(self.state)

    def get_job_directory(self, job: AuditJob) -> Path:
        """Return the temporary directory of `job`, which is deleted when the job ends."""
        return self.state.uploads / job.ticket

    def get_upload_directory(self, job: AuditJob) -> Path:
        """Return the directory of the files of `job`. Its name is the card's candidate name."""
        return self.get_job_directory(job) / "files" / job.submission.name
