"""The output of an experiment, and the checks that compare a value with its known result."""

from collections.abc import Mapping
from math import isclose, isfinite
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ganaudit.diagnosis.analysis import build_plot
from ganaudit.diagnosis.training_log import TimeSeries
from ganaudit.schema.diagnosis import DiagnosticPlot
from ganaudit.schema.results import ControlResult, ExperimentResult

Columns = Mapping[str, ArrayLike]  # by name; the first column is the horizontal axis


class ExperimentOutput(NamedTuple):
    result: ExperimentResult  # stored in summary.json
    trajectories: dict[str, Columns]  # written as CSV files, by file stem


def check_expected_value(
    name: str, value: float, expected: float, tolerance: float = 0
) -> ControlResult:
    """Return a control that passes if `value` is within `tolerance` of `expected`.

    A relative tolerance of 1e-9 also applies.
    """
    description = f"{expected:.6g} ± {tolerance:g}" if tolerance else f"{expected:.6g}"
    return _build_control(name, value, description, isclose(value, expected, abs_tol=tolerance))


def check_upper_bound(name: str, value: float, limit: float) -> ControlResult:
    return _build_control(name, value, f"< {limit:.6g}", value < limit)


def check_lower_bound(name: str, value: float, limit: float) -> ControlResult:
    return _build_control(name, value, f"> {limit:.6g}", value > limit)


def _build_control(name: str, value: float, expected: str, passed: bool) -> ControlResult:
    json_value = float(value) if isfinite(value) else str(value)
    return ControlResult(name=name, value=json_value, expected=expected, passed=bool(passed))


def plot_columns(title: str, columns: Columns, *names: str, linear: bool = False) -> DiagnosticPlot:
    """Plot the `columns` listed in `names` (default: all others) against the first column."""
    x_label, *other_names = columns
    x_values = np.asarray(columns[x_label], float)
    lines = {
        name: TimeSeries(x_values, np.asarray(columns[name], float)).finite
        for name in names or other_names
    }
    return build_plot(title, x_label, lines, max_points=250, linear=linear)
