"""The ledger: a hash-chained log of holdout queries (trials) and of budget extensions.

Each entry's digest covers all earlier entries, so an edit or a deletion is detected. The field
names of the records are hashed, so renaming one invalidates existing ledgers.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from math import dist
from pathlib import Path
from typing import Self

from ganaudit.lock.store import LEDGER_FILE, AuditLock
from ganaudit.runtime.errors import LockError, wrap_errors
from ganaudit.runtime.files import compute_digest, write_text_atomically
from ganaudit.runtime.formatting import format_count
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import BudgetExtension, Evidence, TrialInfo
from ganaudit.verdict.policies import compute_policy_digest

logger = logging.getLogger(__name__)

# In 8-bit levels: above the rounding differences between machines, and below the effect of
# changing any sampling option.
_SKETCH_TOLERANCE = 0.5
_RESTORE_HINT = (
    "Restore the ledger from version control; after a merge, keep one branch's ledger unchanged."
)
_UPGRADE_HINT = "If a newer version wrote the entry, upgrade ganaudit."


class BudgetError(LockError):
    """The lock's trial budget is exhausted."""


class TrialKey(FrozenModel):
    """The identity of a holdout query. A query with a recorded key consumes no further trial."""

    checkpoints: list[str]  # sorted digests of the runs
    protocol: str  # digest of the measurement protocol
    sketch: list[float]  # summary of the first samples, which also depend on the sampling options

    def is_same_trial(self, other: Self) -> bool:
        return (
            self.checkpoints == other.checkpoints
            and self.protocol == other.protocol
            and dist(self.sketch, other.sketch) < _SKETCH_TOLERANCE
        )


class TrialRecord(FrozenModel):
    """The ledger event for one holdout query."""

    trial: int  # starts at 1; a repeated query has the number of the original
    question: TrialKey
    policy: str  # digest
    evidence: str  # digest


class LedgerEntry(FrozenModel):
    """One line of `ledger.jsonl`."""

    time: datetime
    event: TrialRecord | BudgetExtension
    digest: str

    @classmethod
    def from_previous(
        cls, previous_digest: str, time: datetime, event: TrialRecord | BudgetExtension
    ) -> Self:
        """Return the entry for `event`, chained to the entry that has `previous_digest`."""
        digest = compute_digest(previous_digest, time.isoformat(), event.compute_content_digest())
        return cls(time=time, event=event, digest=digest)


@dataclass
class Ledger:
    """The verified entries of a lock's ledger."""

    lock: AuditLock
    entries: list[LedgerEntry]

    @classmethod
    def from_lock(cls, lock: AuditLock, budget: int | None = None) -> Self:
        """Load the ledger of `lock` and verify its hash chain.

        Args:
            lock: The lock whose directory contains the ledger.
            budget: The budget that the user requested, if any.

        Raises:
            LockError: If `budget` is not the lock's, or the ledger is missing or was edited.
        """
        if budget not in (None, lock.manifest.budget):
            raise LockError(
                f"budget={budget} differs from the budget of {lock.manifest.budget} that "
                f"{lock.directory} was created with. To add trials: ganaudit lock --extend N "
                '--reason "WHY".'
            )
        ledger = cls(lock=lock, entries=[])
        path = ledger._path
        if "budget" not in lock.manifest.model_fields_set and not path.exists():
            return ledger  # a manifest without a budget predates ledgers
        with wrap_errors(f"{path} cannot be read", _RESTORE_HINT, LockError):
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        for entry_number, line in enumerate(filter(str.strip, lines), 1):
            problem = f"{path} has been edited: entry {entry_number}"
            fix = f"{_RESTORE_HINT} {_UPGRADE_HINT}"
            with wrap_errors(f"{problem} cannot be read", fix, LockError):
                entry = LedgerEntry.model_validate_json(line)
            if entry != LedgerEntry.from_previous(ledger._head_digest, entry.time, entry.event):
                raise LockError(f"{problem} does not match the hash chain. {_RESTORE_HINT}")
            ledger.entries.append(entry)
        logger.debug("Verified %d entries in %s", len(ledger.entries), path)
        return ledger

    @classmethod
    @contextmanager
    def acquire_exclusive_access(cls, lock: AuditLock) -> Iterator[Self]:
        """Acquire the write mutex of `lock` until exit, and yield the current ledger."""
        with lock.get_write_mutex():
            yield cls.from_lock(lock)

    @property
    def trial_records(self) -> list[TrialRecord]:
        return [entry.event for entry in self.entries if isinstance(entry.event, TrialRecord)]

    @property
    def extensions(self) -> list[BudgetExtension]:
        return [entry.event for entry in self.entries if isinstance(entry.event, BudgetExtension)]

    @property
    def spent_trials(self) -> int:
        return max((record.trial for record in self.trial_records), default=0)

    @property
    def budget(self) -> int:
        """The total number of trials allowed, including extensions."""
        return self.lock.manifest.budget + sum(extension.trials for extension in self.extensions)

    @property
    def _path(self) -> Path:
        return self.lock.directory / LEDGER_FILE

    @property
    def _head_digest(self) -> str:
        """The digest of the last entry or, if there is none, the manifest's digest and budget."""
        manifest = self.lock.manifest
        return self.entries[-1].digest if self.entries else f"{manifest.digest} {manifest.budget}"

    def find_trial(self, key: TrialKey) -> int | None:
        """Return the number of the recorded trial that matches `key`, or None."""
        for record in self.trial_records:
            if record.question.is_same_trial(key):
                return record.trial
        return None

    def get_trial_number(self, key: TrialKey) -> int:
        """Return the number of the trial that matches `key`, or else the next unused number.

        Raises:
            BudgetError: If `key` is new and the budget is exhausted.
        """
        if trial_number := self.find_trial(key):
            return trial_number
        if self.spent_trials >= self.budget:
            raise BudgetError(
                f"The budget of {self.lock.directory} is exhausted after "
                f"{format_count(self.spent_trials, 'trial')}, and this audit requires a new trial. "
                "Select a candidate with --split tuning, lock a new holdout, or extend the "
                'budget: ganaudit lock --extend N --reason "WHY".'
            )
        return self.spent_trials + 1

    def record_trial(self, key: TrialKey, policy: Policy, evidence: Evidence) -> TrialInfo:
        """Append a record of `key`, `policy` and `evidence`, unless an identical record exists.

        Returns:
            The reference to the ledger entry that the card stores.

        Raises:
            BudgetError: If `key` is new and the budget is exhausted.
        """
        record = TrialRecord(
            trial=self.get_trial_number(key),
            question=key,
            policy=compute_policy_digest(policy),
            evidence=evidence.digest,
        )
        existing_entry = next((entry for entry in self.entries if entry.event == record), None)
        entry = existing_entry or self.append_event(record)
        logger.info("Recorded trial %d of %d in %s", record.trial, self.budget, self._path)
        return TrialInfo(
            number=record.trial,
            spent=self.spent_trials,
            budget=self.budget,
            extensions=self.extensions,
            entry=self.entries.index(entry) + 1,
            entry_digest=entry.digest,
        )

    def append_event(self, event: TrialRecord | BudgetExtension) -> LedgerEntry:
        """Add an entry for `event`, save the ledger and return the entry."""
        self.entries.append(LedgerEntry.from_previous(self._head_digest, datetime.now(UTC), event))
        # Replace the whole file, so that a killed process cannot leave a partial line.
        lines = (entry.model_dump_json() + "\n" for entry in self.entries)
        write_text_atomically(self._path, "".join(lines))
        return self.entries[-1]

    def find_ledger_mismatch(self, evidence: Evidence) -> str | None:
        """Return the reason why `evidence` does not match this lock and ledger, or None."""
        if evidence.lock.digest != self.lock.manifest.digest:
            return (
                f"the card was created under a lock other than {self.lock.directory}. If that is "
                "intended, pass the card's lock with --lock, or run in a directory that has no "
                "ganaudit.lock"
            )
        trial = evidence.trial
        path = self._path
        if trial is None:
            has_finite_run = not all(run.non_finite for run in evidence.runs)
            has_queried_holdout = evidence.lock.holdout and has_finite_run
            return (f"the card references no entry of {path}") if has_queried_holdout else None
        if trial.entry > len(self.entries):
            return (
                f"the card references entry {trial.entry} of {path}, which has only "
                f"{len(self.entries)}: the ledger was truncated, or that audit's entry was never "
                "committed"
            )
        entry = self.entries[trial.entry - 1]
        if entry.digest != trial.entry_digest or not isinstance(entry.event, TrialRecord):
            return (
                f"entry {trial.entry} of {path} does not match the card's entry digest: the ledger "
                "was truncated or rewritten, or comes from another branch"
            )
        if (entry.event.evidence, entry.event.trial) != (evidence.digest, trial.number):
            return f"the card's evidence does not match entry {trial.entry} of {path}"
        prior_extensions = Ledger(lock=self.lock, entries=self.entries[: trial.entry]).extensions
        if trial.extensions[: len(prior_extensions)] != prior_extensions:
            return f"the card omits a budget extension that is recorded in {path}"
        return None
