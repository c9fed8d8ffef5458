"""The `lab` command: run the experiments with known results, and write their reports."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from ganaudit.lab.results import Columns, ExperimentOutput
from ganaudit.report.html import render_lab_page
from ganaudit.report.output_files import require_replaceable_paths, write_output, write_table_output
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.formatting import format_csv, format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.results import ExperimentResult, LabResult

logger = logging.getLogger(__name__)

# Each part's function, in running order. They are imported on use: the first three need no torch.
PARTS = {
    "games": "ganaudit.lab.numpy_experiments:run_game_experiment",
    "categorical": "ganaudit.lab.numpy_experiments:run_categorical_experiment",
    "objectives": "ganaudit.lab.numpy_experiments:run_objective_experiment",
    "failures": "ganaudit.lab.ring_experiments:run_failure_experiment",
    "remedies": "ganaudit.lab.ring_experiments:run_remedy_experiment",
}


def run_lab(
    out: str | Path, *, parts: Sequence[str] | None = None, progress: ProgressReporter | None = None
) -> LabResult:
    """Run the experiments in `parts`, write their reports to `out`, and return the summary.

    Args:
        out: The directory for `summary.json`, `lab.html` and each part's CSV trajectories.
        parts: The keys of `PARTS` to run. The default is all of them.
        progress: Receives a message as each part starts.

    Raises:
        ConfigurationError: `parts` contains an unknown name.
    """
    output_directory = Path(out)
    progress = progress or ProgressReporter()
    if unknown := [name for name in parts or () if name not in PARTS]:
        raise ConfigurationError(
            f"Unknown lab part {unknown[0]!r}. The valid parts are {format_list(PARTS)}."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    # Delete earlier reports first, so that an interrupted run cannot appear to have passed.
    for filename in ("summary.json", "lab.html"):
        require_replaceable_paths(output_directory / filename)
        (output_directory / filename).unlink(missing_ok=True)

    results = {}
    for name in PARTS:
        if not parts or name in parts:
            progress.show_message(f"Running {name}.")
            results[name] = _run_experiment(name, output_directory / name)
    passed = all(control.passed for result in results.values() for control in result.controls)
    summary = LabResult(passed=passed, parts=results)
    write_output(output_directory / "lab.html", render_lab_page(summary))
    write_output(output_directory / "summary.json", summary.model_dump_json() + "\n")
    return summary


def _run_experiment(name: str, csv_directory: Path) -> ExperimentResult:
    """Run the experiment `name`, and return its result with its CPU time.

    Its trajectories are written to `csv_directory`.
    """
    run_experiment = resolve_name(PARTS[name])
    start_time = time.process_time()
    output: ExperimentOutput = run_experiment()
    seconds = round(time.process_time() - start_time, 2)
    logger.info("Finished the part %s in %.2f CPU seconds", name, seconds)
    for stem, columns in output.trajectories.items():
        _write_columns(csv_directory / f"{stem}.csv", columns)
    return output.result.model_copy(update={"seconds": seconds})


def _write_columns(path: Path, columns: Columns) -> None:
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    write_table_output(path, format_csv([columns, *rows]))
