"""Redact progress and errors before they are shown to a submitter.

Both can contain server paths and the file names of real images. Only messages about the upload are
returned; all others are written to the operator's log.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ganaudit.lock.comparability import IncomparableCardsError
from ganaudit.lock.ledger import BudgetError
from ganaudit.runtime.errors import AuditError, CheckpointError
from ganaudit.runtime.progress import (
    CALIBRATE_COPY_THRESHOLD,
    CALIBRATE_LEAK_THRESHOLD,
    READ_HOLDOUT,
    READ_REAL_REFERENCE,
    READ_RUN,
    SEARCH_RUN_FOR_COPIES,
    TRAIN_ON_REAL_IMAGES,
    TRAIN_ON_RUN,
    ProgressCallback,
    ProgressReporter,
)
from ganaudit.service.messages import SubmissionError

WITHHELD_MESSAGE = (
    "The audit failed on the server. The operator can find the cause in this audit's log."
)
PUBLIC_STAGES = (
    READ_HOLDOUT,
    READ_REAL_REFERENCE,
    CALIBRATE_COPY_THRESHOLD,
    CALIBRATE_LEAK_THRESHOLD,
    TRAIN_ON_REAL_IMAGES,
)
PUBLIC_RUN_STAGES = (READ_RUN, SEARCH_RUN_FOR_COPIES, TRAIN_ON_RUN)

_ABSOLUTE_PATH = re.compile(r"(?<![\w.)\]])/[^\s/,;:'\")]+(/[^\s,;:'\")]*)+")
_REPORT_INTERVAL_SECONDS = 0.5


class RedactedProgress(ProgressReporter):
    """Reports allow-listed task titles, and replaces any other with a generic title.

    Args:
        report_progress: Called with a title, the completed steps and the total steps.
    """

    def __init__(self, report_progress: Callable[[str, int, int], None]) -> None:
        self._report_progress = report_progress
        self._public_titles = {title: title for title in PUBLIC_STAGES}
        self._generic_title = "Verifying the data and loading the runs"
        report_progress(self._generic_title, 0, 0)

    def register_runs(self, run_names: list[str]) -> None:
        """Allow-list the task titles of `run_names`. Must be called when measurement starts."""
        self._generic_title = "Measuring"
        for number, name in enumerate(run_names, 1):
            for template in PUBLIC_RUN_STAGES:
                title = template.format(name=name)
                encodable_title = title.encode(errors="backslashreplace").decode()
                self._public_titles[title] = f"{encodable_title} (run {number} of {len(run_names)})"

    def show_message(self, message: str) -> None:
        print(message, flush=True)  # a job's standard output is the operator's log

    @contextmanager
    def track_task(self, title: str, total: int) -> Iterator[ProgressCallback]:
        public_title = self._public_titles.get(title, self._generic_title)
        completed = 0
        last_report_time = 0.0

        def advance_task(steps: int) -> None:
            nonlocal completed, last_report_time
            completed += steps
            if time.monotonic() - last_report_time > _REPORT_INTERVAL_SECONDS:
                self._report_progress(public_title, completed, total)
                last_report_time = time.monotonic()

        advance_task(0)
        yield advance_task


def redact_error(error: BaseException, upload_directory: Path, project_directory: Path) -> str:
    """Return the message of `error`, redacted for the submitter.

    An `AuditError` is shown if it is a `CheckpointError` or an `IncomparableCardsError`, or names
    an uploaded file. Its paths are made relative or masked. It is withheld if it still names the
    project directory.
    """
    if isinstance(error, SubmissionError):
        return str(error)
    if isinstance(error, BudgetError):
        return "The project's trial budget is exhausted. The operator can extend the budget."
    if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
        return "The audit ran out of memory."
    if not isinstance(error, AuditError):
        return WITHHELD_MESSAGE

    upload_prefix = f"{upload_directory.parent}{os.sep}"
    names_uploaded_file = upload_prefix in str(error)
    message = str(error).replace(upload_prefix, "")
    if isinstance(error, IncomparableCardsError):  # such as too few samples for the baseline
        message = message.replace(f"{project_directory}{os.sep}", "")
    elif not (isinstance(error, CheckpointError) or names_uploaded_file):
        return WITHHELD_MESSAGE
    if str(project_directory) in message:
        return WITHHELD_MESSAGE
    return _ABSOLUTE_PATH.sub("[a path]", message)
