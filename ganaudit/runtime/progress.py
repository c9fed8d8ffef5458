"""The interface through which commands report progress, and the titles of an audit's stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

ProgressCallback = Callable[[int], None]  # receives the number of steps completed since last call

# The service shows only these titles to a submitter; another may name a file on the server.
READ_HOLDOUT = "Reading the holdout"
READ_REAL_REFERENCE = "Reading the real reference"
CALIBRATE_COPY_THRESHOLD = "Calibrating the copy threshold"
CALIBRATE_LEAK_THRESHOLD = "Calibrating the leak threshold"
TRAIN_ON_REAL_IMAGES = "Training on real images"

# Templates, in which `name` is the name of a run.
READ_RUN = "Reading {name}"
SEARCH_RUN_FOR_COPIES = "Searching {name} for copies"
TRAIN_ON_RUN = "Training on {name}"


class ProgressReporter:
    """A no-op progress reporter, and the base class of the CLI's and the service's reporters."""

    def show_message(self, message: str) -> None:
        """Report the status `message`, such as a detected or defaulted setting."""

    @contextmanager
    def track_task(self, title: str, total: int) -> Iterator[ProgressCallback]:
        """Start the task `title` with `total` steps, and yield the callback that advances it."""
        yield lambda step_count: None
