"""Console output: results on standard output; progress and logs on standard error.

rich is imported on first use, since `gate` and `--help` do not need it.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from ganaudit.runtime.formatting import escape_control_characters
from ganaudit.runtime.progress import ProgressCallback, ProgressReporter

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_LOG_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)  # by the count of --verbose
_PROGRESS_LINE_INTERVAL_SECONDS = 20


def print_lines(*lines: str) -> None:
    """Print `lines` to standard output, with control characters escaped and without wrapping."""
    for line in lines:
        print(escape_control_characters(line))


def print_renderable(renderable: RenderableType) -> None:
    """Print `renderable` to standard output, without trailing whitespace on each line."""
    from rich.console import Console
    from rich.text import Text

    console = Console()
    for segments in console.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def create_progress() -> ProgressReporter:
    """Return a `ConsoleProgress` that writes to standard error."""
    from rich.console import Console

    return ConsoleProgress(Console(stderr=True))


class ConsoleProgress(ProgressReporter):
    """Shows progress bars on a terminal, and a periodic status line in a log file."""

    def __init__(self, console: Console) -> None:
        from rich import progress as rich_progress

        self._console = console
        self._last_line_time = time.monotonic()
        self._bars = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(bar_width=20),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=False,
            speed_estimate_period=600,
        )

    def show_message(self, message: str) -> None:
        from rich.text import Text

        self._console.print(Text(escape_control_characters(message)), soft_wrap=True)

    @contextmanager
    def track_task(self, title: str, total: int) -> Iterator[ProgressCallback]:
        self._bars.start()
        task_id = self._bars.add_task(escape_control_characters(title), total=total)
        completed = 0
        first_update: tuple[int, float] | None = None

        def advance_task(steps: int) -> None:
            nonlocal completed, first_update
            completed += steps
            now = time.monotonic()
            self._bars.advance(task_id, steps)
            # The rate is measured from the first update, which includes the set-up time.
            first_update = first_update or (completed, now)
            if self._bars.disable and now - self._last_line_time > _PROGRESS_LINE_INTERVAL_SECONDS:
                self._last_line_time = now
                line = f"{title}: {completed:,} of {total:,}"
                start_count, start_time = first_update
                if start_count < completed < total:
                    seconds_per_step = (now - start_time) / (completed - start_count)
                    minutes, seconds = divmod(round(seconds_per_step * (total - completed)), 60)
                    line += f", {minutes}:{seconds:02} left"
                self.show_message(line)

        try:
            yield advance_task
        finally:
            self._bars.remove_task(task_id)
            if not self._bars.tasks and not self._bars.disable:
                self._bars.stop()


@contextmanager
def configure_stderr_logging(verbosity: int) -> Iterator[None]:
    """Send the `ganaudit` logger to standard error: INFO at `verbosity` 1, and DEBUG from 2.

    The level is also set at `verbosity` 0, because a user's generator code may configure the root
    logger when it is imported.
    """
    logger = logging.getLogger("ganaudit")
    previous_level = logger.level
    handler = _StderrHandler()
    handler.setFormatter(_EscapingFormatter(_LOG_FORMAT, datefmt="%H:%M:%S"))
    logger.setLevel(_LOG_LEVELS[min(verbosity, 2)])
    if verbosity:
        logger.addHandler(handler)
        logger.propagate = False
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)
        logger.propagate = True


class _StderrHandler(logging.StreamHandler[TextIO]):
    """A handler that resolves `sys.stderr` per record, because rich's progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


class _EscapingFormatter(logging.Formatter):
    """A formatter that escapes control characters, since messages contain untrusted file names."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().formatMessage(record))
