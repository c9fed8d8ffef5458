"""The `lock` command: create a lock, verify the data against it, or extend its trial budget."""

from typing import Any

from ganaudit.lock.ledger import Ledger
from ganaudit.lock.store import DEFAULT_LOCK_DIRECTORY, AuditLock
from ganaudit.project.config import ConfigPath, load_config, merge_options
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import BudgetExtension, LockSummary


def create_or_verify_lock(
    config: ConfigPath, overrides: dict[str, Any], progress: ProgressReporter
) -> LockSummary:
    """Create the lock, or verify every split against an existing one. Return the lock summary.

    Args:
        config: The config file that the caller named, if any.
        overrides: Options that take precedence over the config file.
        progress: Receives messages and progress updates.

    Raises:
        DataError: A split is unreadable or too small, or overlaps another.
        LockError: The data or the options do not match the existing lock.
    """
    # These modules load torch, which `extend_budget` does not need.
    from ganaudit.project.loading import LoadedProject
    from ganaudit.project.locking import load_locked_models

    options = merge_options(load_config(config), overrides | {"split": "holdout"})
    project = LoadedProject.open_project(options, options.lock or DEFAULT_LOCK_DIRECTORY, progress)
    _, lock_summary = load_locked_models(project, project.splits.train.size)
    return lock_summary


def open_ledger(config: ConfigPath, overrides: dict[str, Any]) -> Ledger:
    """Return the ledger of the lock specified by `config` and `overrides`."""
    options = merge_options(load_config(config), overrides)
    return Ledger.from_lock(
        AuditLock.from_directory(options.lock or DEFAULT_LOCK_DIRECTORY), options.budget
    )


def extend_budget(
    config: ConfigPath, overrides: dict[str, Any], trial_count: int | None, reason: str | None
) -> Ledger:
    """Add `trial_count` trials to the budget, record `reason`, and return the updated ledger.

    Raises:
        ConfigurationError: `trial_count` or `reason` is missing.
    """
    if not trial_count or not (reason or "").strip():
        raise ConfigurationError(
            "Extending the budget requires a number of trials and a reason, which later cards "
            'will show. Pass --extend N --reason "WHY".'
        )
    with Ledger.acquire_exclusive_access(open_ledger(config, overrides).lock) as ledger:
        values = {"trials": trial_count, "reason": reason}
        ledger.append_event(BudgetExtension.validate_input(values, "--extend"))
    return ledger
