"""The service's persistent state: its directory, and the SQLite tables of tokens and audits.

Each change is a single SQL statement, so a process that is killed leaves no partial update.
"""

import secrets
import shutil
import sqlite3
import time
from collections.abc import Container
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from ganaudit.report.output_files import is_ganaudit_output
from ganaudit.runtime.errors import ConfigurationError, DataError, wrap_errors
from ganaudit.runtime.files import compute_digest, write_text_atomically
from ganaudit.schema.card import Card, Outcome
from ganaudit.service.messages import AuditState, AuditStatus, Submission, TokenScope

SCHEMA_VERSION = 1
SESSION_SECONDS = 12 * 3600

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE tokens (
    id INTEGER PRIMARY KEY, hash TEXT NOT NULL UNIQUE, project TEXT NOT NULL, scope TEXT NOT NULL,
    label TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE sessions (hash TEXT PRIMARY KEY, token INTEGER NOT NULL, expires REAL NOT NULL);
CREATE TABLE audits (
    id TEXT PRIMARY KEY, project TEXT NOT NULL, ticket TEXT NOT NULL UNIQUE,
    submission TEXT NOT NULL, name TEXT NOT NULL, submitter TEXT NOT NULL, state TEXT NOT NULL,
    sealed INTEGER NOT NULL DEFAULT 0, submitted TEXT NOT NULL, finished TEXT,
    stage TEXT, done INTEGER NOT NULL DEFAULT 0, total INTEGER NOT NULL DEFAULT 0,
    verdict TEXT, summary TEXT, trial INTEGER
);
CREATE INDEX audits_in_order ON audits (project, submitted);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_SELECT_TOKENS = "SELECT id, project, scope, label, revoked FROM tokens"
_IS_PENDING = "state IN ('queued', 'running')"
_INITIAL_FILES = {".gitignore", "uploads", "server.lock"}  # created before the database


@dataclass(frozen=True)
class StateDirectory:
    """The directory that contains the database, uploads, results and signing keys."""

    path: Path

    @classmethod
    def create_directory(cls, path: Path) -> Path:
        """Create the state directory at `path`, or reuse an existing one, and return `path`.

        Its mode is 0700, because it contains signing keys and real images.

        Raises:
            ConfigurationError: `path` contains files and is not a state directory.
        """
        state = cls(path)
        names = {child.name for child in path.iterdir()} if path.exists() else set()
        # The server empties uploads/, so a user's directory of that name must not be adopted.
        is_initializing = names <= _INITIAL_FILES and is_ganaudit_output(path / ".gitignore")
        if names and not (is_initializing or state.database.name in names):
            raise ConfigurationError(
                f"{path} is neither empty nor a state directory. Pass a new directory with --state."
            )
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
        write_text_atomically(path / ".gitignore", "*\n")
        state.uploads.mkdir(exist_ok=True)
        return path

    @classmethod
    def open_directory(cls, path: Path, create: bool = False) -> Self:
        """Open the state directory at `path`. With `create`, a missing database is created.

        Raises:
            ConfigurationError: There is no database, and `create` is false.
            DataError: The database is corrupt, or has a newer schema version.
        """
        state = cls(path.resolve())
        if not create and not state.database.exists():
            raise ConfigurationError(
                f"{path} has no service database. Run `ganaudit serve` first, or pass the "
                "server's state directory with --state."
            )
        with (
            wrap_errors(
                f"{state.database} cannot be read", "Restore the database from a backup.", DataError
            ),
            closing(state.open_connection()) as connection,
        ):
            [version] = connection.execute("PRAGMA user_version").fetchone()
            if not version:
                connection.executescript(_SCHEMA)
        if version > SCHEMA_VERSION:
            raise DataError(
                f"{state.database} has schema version {version}, but this ganaudit supports only "
                f"version {SCHEMA_VERSION}. Upgrade ganaudit."
            )
        return state

    @property
    def database(self) -> Path:
        return self.path / "service.sqlite"

    @property
    def uploads(self) -> Path:
        return self.path / "uploads"

    def get_results_directory(self, audit_id: str) -> Path:
        return self.path / "audits" / audit_id

    def open_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.database, timeout=60, isolation_level=None)
        connection.row_factory = sqlite3.Row
        return connection

    def execute_sql(self, statement: str, *parameters: object) -> list[sqlite3.Row]:
        """Execute `statement` with `parameters` in autocommit mode, and return the result rows."""
        with closing(self.open_connection()) as connection:
            return connection.execute(statement, parameters).fetchall()


class AccessToken(NamedTuple):
    """A row of the `tokens` table, without the hash of the secret."""

    id: int
    project: str
    scope: TokenScope
    label: str
    revoked: bool


@dataclass(frozen=True)
class TokenStore:
    """Stores access tokens and browser sessions. Secrets are random, so hashes are unsalted."""

    state: StateDirectory

    def list_tokens(self) -> list[AccessToken]:
        return [AccessToken(*row) for row in self.state.execute_sql(_SELECT_TOKENS)]

    def create_token(self, project: str, scope: TokenScope, label: str) -> str:
        """Store the hash of a new token for `project` with `scope`, and return its secret."""
        secret = f"ganaudit_{secrets.token_urlsafe(32)}"
        statement = "INSERT INTO tokens (hash, project, scope, label) VALUES (?, ?, ?, ?)"
        self.state.execute_sql(statement, compute_digest(secret), project, scope, label)
        return secret

    def revoke_token(self, token_id: int) -> None:
        statement = "UPDATE tokens SET revoked = 1 WHERE id = ? RETURNING id"
        if not self.state.execute_sql(statement, token_id):
            raise ConfigurationError(f"No token has the ID {token_id}. See `ganaudit token list`.")

    def find_token(self, secret: str) -> AccessToken | None:
        """Return the token for `secret`, or None if the token is unknown or revoked."""
        return self._find_valid_token("hash = ?", compute_digest(secret))

    def create_session(self, token: AccessToken) -> str:
        """Return a new session secret for `token`, valid for the web pages but not for the API.

        The token itself is unsafe as a cookie: a browser sends cookies to every port of a host.
        """
        session = secrets.token_urlsafe(32)
        now = time.time()
        self.state.execute_sql("DELETE FROM sessions WHERE expires < ?", now)
        statement = "INSERT INTO sessions VALUES (?, ?, ?)"
        self.state.execute_sql(statement, compute_digest(session), token.id, now + SESSION_SECONDS)
        return session

    def find_session_token(self, session: str) -> AccessToken | None:
        """Return the token of `session`, or None if the session or the token is not valid."""
        condition = "id = (SELECT token FROM sessions WHERE hash = ? AND expires > ?)"
        return self._find_valid_token(condition, compute_digest(session), time.time())

    def delete_session(self, session: str) -> None:
        self.state.execute_sql("DELETE FROM sessions WHERE hash = ?", compute_digest(session))

    def _find_valid_token(self, condition: str, *parameters: object) -> AccessToken | None:
        statement = f"{_SELECT_TOKENS} WHERE NOT revoked AND {condition}"
        rows = self.state.execute_sql(statement, *parameters)
        return AccessToken(*rows[0]) if rows else None


class AuditJob(NamedTuple):
    """One attempt to run an audit.

    `audit_id` is a digest of what was submitted. `ticket` is a fencing token: it is new each time
    the audit is queued, so a process with an earlier ticket cannot update the audit. It also names
    the upload's directory.
    """

    ticket: str
    audit_id: str
    project: str
    submission: Submission


@dataclass(frozen=True)
class AuditStore:
    """Reads the `audits` table and performs its state transitions."""

    state: StateDirectory

    def get_status(self, project: str, audit_id: str) -> AuditStatus | None:
        statement = "SELECT * FROM audits WHERE project = ? AND id = ?"
        rows = self.state.execute_sql(statement, project, audit_id)
        return _parse_status(rows[0]) if rows else None

    def list_latest_audits(
        self,
        project: str,
        limit: int,
        offset: int = 0,
        outcome: AuditState | Outcome | None = None,
        text: str = "",
    ) -> list[AuditStatus]:
        """Return one page of the audits of `project`, newest first.

        Args:
            project: The project's name.
            limit: The page size.
            offset: The number of audits to skip.
            outcome: If set, a filter on the state or verdict.
            text: A case-insensitive substring filter on the name or submitter.
        """
        statement = """
            SELECT * FROM audits WHERE project = ? AND coalesce(?, state) IN (state, verdict)
            AND instr(lower(name || ' ' || submitter), lower(?))
            ORDER BY submitted DESC LIMIT ? OFFSET ?"""
        rows = self.state.execute_sql(statement, project, outcome, text, limit, offset)
        return [_parse_status(row) for row in rows]

    def count_pending_audits(self, project: str) -> int:
        statement = f"SELECT 1 FROM audits WHERE project = ? AND {_IS_PENDING}"
        return len(self.state.execute_sql(statement, project))

    def add_job(self, job: AuditJob, submitter: str) -> bool:
        """Insert `job` as queued. Return False if its audit is already queued, running or done."""
        statement = """
            REPLACE INTO audits (ticket, id, project, submission, name, submitter, submitted, state)
            SELECT ?, ?, ?, ?, ?, ?, ?, 'queued' WHERE NOT EXISTS
            (SELECT 1 FROM audits WHERE id = ? AND state NOT IN ('failed', 'cancelled'))
            RETURNING id"""
        rows = self.state.execute_sql(
            statement,
            job.ticket,
            job.audit_id,
            job.project,
            job.submission.model_dump_json(exclude_defaults=True),
            job.submission.name,
            submitter,
            _get_timestamp(),
            job.audit_id,
        )
        return bool(rows)

    def claim_job(self, ticket: str) -> AuditJob | None:
        """Set the job of `ticket` to running and return it, or return None if it is not queued."""
        statement = """
            UPDATE audits SET state = 'running' WHERE ticket = ? AND state = 'queued'
            RETURNING id, project, submission"""
        rows = self.state.execute_sql(statement, ticket)
        if not rows:
            return None
        return AuditJob(
            ticket=ticket,
            audit_id=rows[0]["id"],
            project=rows[0]["project"],
            submission=Submission.model_validate_json(rows[0]["submission"]),
        )

    def is_active(self, ticket: str) -> bool:
        """Return whether the job of `ticket` has been neither cancelled nor superseded."""
        statement = "SELECT 1 FROM audits WHERE ticket = ? AND state != 'cancelled'"
        return bool(self.state.execute_sql(statement, ticket))

    def update_progress(self, ticket: str, stage: str, done: int = 0, total: int = 0) -> None:
        self._update_running_job(ticket, stage=stage, done=done, total=total)

    def disable_cancellation(self, ticket: str) -> bool:
        """Make the job of `ticket` uncancellable, so that no trial is spent on a discarded card.

        Returns:
            False if the job is no longer running.
        """
        return self._update_running_job(
            ticket, sealed=True, stage="Writing the card", done=0, total=0
        )

    def record_completion(self, ticket: str, card: Card) -> None:
        trial = card.evidence.trial and card.evidence.trial.number
        self._finish_job(
            ticket, state="done", verdict=card.verdict, summary=card.summary, trial=trial
        )

    def record_failure(self, ticket: str, reason: str) -> None:
        """Set the job of `ticket` to failed with `reason`. A no-op unless the job is running."""
        self._finish_job(ticket, state="failed", summary=reason)

    def cancel_audit(self, project: str, audit_id: str) -> None:
        """Cancel `audit_id` and delete its upload, if the audit is pending and cancellable."""
        statement = f"""
            UPDATE audits SET state = 'cancelled', summary = 'The audit was cancelled.',
            finished = ?, stage = NULL, done = 0, total = 0
            WHERE project = ? AND id = ? AND {_IS_PENDING} AND NOT sealed RETURNING ticket"""
        for [ticket] in self.state.execute_sql(statement, _get_timestamp(), project, audit_id):
            self.delete_upload(ticket)

    def requeue_pending_audits(self, served_projects: Container[str]) -> list[str]:
        """Reset running audits to queued, and return the tickets of all queued ones in order.

        A new worker calls this at start-up. Audits of other projects stay queued until their
        project is served.
        """
        statement = "UPDATE audits SET state = 'queued', stage = NULL WHERE state = 'running'"
        self.state.execute_sql(statement)
        statement = f"SELECT * FROM audits WHERE {_IS_PENDING} ORDER BY submitted"
        rows = self.state.execute_sql(statement)
        return [row["ticket"] for row in rows if row["project"] in served_projects]

    def delete_upload(self, ticket: str) -> None:
        shutil.rmtree(self.state.uploads / ticket, ignore_errors=True)

    def delete_orphaned_uploads(self, include_unregistered: bool) -> None:
        """Delete the uploads of finished audits, which remain if a process is killed.

        Args:
            include_unregistered: Also delete uploads that have no audit row. While the server is
                accepting requests, such an upload may still be in progress.
        """
        statement = f"SELECT {_IS_PENDING} FROM audits WHERE ticket = ?"
        for upload in self.state.uploads.iterdir():
            rows = self.state.execute_sql(statement, upload.name)
            is_orphaned = not rows[0][0] if rows else include_unregistered
            if is_orphaned:
                self.delete_upload(upload.name)

    def _finish_job(self, ticket: str, **values: object) -> None:
        self._update_running_job(
            ticket, **values, finished=_get_timestamp(), stage=None, done=0, total=0
        )

    def _update_running_job(self, ticket: str, **values: object) -> bool:
        """Set the columns in `values` for `ticket`. Return False if the job is not running."""
        assignments = ", ".join(f"{column} = ?" for column in values)
        statement = f"""
            UPDATE audits SET {assignments} WHERE ticket = ? AND state = 'running' RETURNING id"""
        return bool(self.state.execute_sql(statement, *values.values(), ticket))


def _parse_status(row: sqlite3.Row) -> AuditStatus:
    return AuditStatus(**{field: row[field] for field in AuditStatus.model_fields})


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
