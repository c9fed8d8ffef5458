"""User-facing exception classes, and context managers that convert other exceptions to them."""

from collections.abc import Iterator
from contextlib import contextmanager


class AuditError(Exception):
    """Base class of all user-facing errors. The message states the problem, location and fix."""


class ConfigurationError(AuditError):
    """An argument, config file, policy or installed extra is missing or invalid."""


class DataError(AuditError):
    """Images, labels, a log or a stored result are unreadable or insufficient."""


class CheckpointError(AuditError):
    """A run cannot be found, loaded or sampled."""


class LockError(AuditError):
    """The lock or its ledger is missing, modified, or does not permit the audit."""


class ResourceError(AuditError):
    """A device, disk, network or cluster failed. Callers must not treat the input as invalid."""


@contextmanager
def wrap_errors(
    problem: str, fix: str, error_class: type[AuditError] = AuditError
) -> Iterator[None]:
    """Convert any exception in the block to `error_class`, with `problem` and `fix` as message.

    An `AuditError` propagates unchanged.

    Args:
        problem: What failed, without a final period. The exception's type and the first line of
            its message are appended in parentheses.
        fix: A sentence that tells the user what to do.
        error_class: The subclass to raise.
    """
    try:
        yield
    except AuditError:
        raise
    except (Exception, SystemExit) as error:  # sys.exit(0) in user code must not exit as a pass
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise error_class(f"{problem} ({type(error).__name__}: {reason}). {fix}") from error


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert an `ImportError` to a `ConfigurationError` stating that `feature` needs `extra`."""
    try:
        yield
    except ImportError as error:
        raise ConfigurationError(
            f"{feature} requires the extra `{extra}` ({error}). Install it: pip install "
            f"'ganaudit[{extra}]'."
        ) from None


@contextmanager
def convert_error_class(error_class: type[AuditError]) -> Iterator[None]:
    """Convert any other `AuditError` to `error_class`, keeping its message, traceback and cause.

    A `ResourceError` is not converted, because it does not indicate invalid input.
    """
    try:
        yield
    except error_class, ResourceError:
        raise
    except AuditError as error:
        raise error_class(str(error)).with_traceback(error.__traceback__) from error.__cause__
