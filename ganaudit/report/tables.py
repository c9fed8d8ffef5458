"""Format measurements and arrange them in rows, identically for every output format."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from math import inf
from statistics import fmean, stdev
from typing import TYPE_CHECKING, NamedTuple

from ganaudit.metrics.registry import METRICS
from ganaudit.runtime.formatting import format_number, format_percent
from ganaudit.schema.card import Card
from ganaudit.schema.evidence import (
    ClassFidelity,
    ClassMeasurements,
    Estimate,
    Evidence,
    RunEvidence,
    SeedSummary,
)

if TYPE_CHECKING:  # `gate` does not need these models
    from ganaudit.schema.results import ComparedCard, ComparisonResult, MetricDifference

Formatter = Callable[[float], str]

MISSING = "n/a"
MAX_DISPLAYED_CLASSES = 20
_SUMMARY_METRICS = ("fid", "kid", "precision", "recall", "coverage")


class TextTable(NamedTuple):
    """A table of formatted, unescaped cells."""

    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class ClassRow:
    """One class's measurements in the real reference and in each run."""

    name: str
    real_share: float
    real_reference: ClassMeasurements | None
    runs: dict[str, ClassMeasurements]  # by run name

    def list_proportions(self) -> list[tuple[str, Estimate]]:
        """Return (run name, sample proportion) pairs in ascending order of proportion."""
        shares = [(name, run.share) for name, run in self.runs.items() if run.share]
        return sorted(shares, key=lambda pair: pair[1].value)

    def find_lowest_metric(self, evaluator: str, metric: str) -> Estimate | None:
        estimates = (run.metrics.get(evaluator, {}).get(metric) for run in self.runs.values())
        return min(filter(None, estimates), key=lambda estimate: estimate.value, default=None)

    def find_lowest_fidelity(self) -> ClassFidelity | None:
        fidelities = (run.fidelity for run in self.runs.values() if run.fidelity)
        return min(fidelities, key=lambda fidelity: fidelity.accuracy.value, default=None)

    def compute_proportion_ratio(self) -> float:
        """Return the minimum sample proportion divided by `real_share`, or infinity if unknown."""
        shares = self.list_proportions()
        if not (shares and self.real_share):
            return inf
        _, lowest_share = shares[0]
        return lowest_share.value / self.real_share


class ClassGain(NamedTuple):
    """One run's downstream accuracy gain on one class."""

    class_name: str
    run_name: str
    gain: Estimate


def build_summary_table(evidence: Evidence) -> TextTable:
    """Return a table of the summary metrics in `evidence`, with the real reference's values."""
    cells = {}
    if len(evidence.measured_runs) == 1:
        header = ["Metric", "Value", "95% interval", "Real data"]
        for evaluator, metrics in evidence.measured_runs[0].metrics.items():
            for metric, estimate in metrics.items():
                cells[evaluator, metric] = [format_estimate(estimate), format_interval(estimate)]
    else:
        header = ["Metric", "Mean", "95% interval", "Worst run", "Real data"]
        for evaluator, summaries in evidence.across_seeds.items():
            for metric, summary in summaries.items():
                cells[evaluator, metric] = [
                    format_number(summary.mean),
                    format_interval(summary),
                    format_number(summary.values[summary.worst]),
                ]

    real_metrics = evidence.yardstick.metrics if evidence.yardstick else {}
    rows = []
    for (evaluator, metric), values in cells.items():
        if metric in _SUMMARY_METRICS:
            real_value = format_estimate(real_metrics.get(evaluator, {}).get(metric))
            rows.append([format_metric_name(metric, evaluator), *values, real_value])
    return TextTable(header=header, rows=rows + _build_accuracy_rows(evidence))


def _build_accuracy_rows(evidence: Evidence) -> list[list[str]]:
    """Return the class accuracy row for `evidence`, or an empty list if it is unconditional."""
    runs = evidence.measured_runs
    estimates = [run.modes.as_asked for run in runs if run.modes and run.modes.as_asked]
    real_accuracy = evidence.yardstick.modes.as_asked if evidence.yardstick else None
    if not (estimates and real_accuracy):
        return []
    accuracies = [estimate.value for estimate in estimates]
    if len(runs) == 1:
        cells = [format_percent(accuracies[0]), format_interval(estimates[0], format_percent)]
    else:
        cells = [format_percent(fmean(accuracies)), "", format_percent(min(accuracies))]
    return [["Class accuracy", *cells, format_percent(real_accuracy.value)]]


def build_class_rows(card: Card) -> list[ClassRow]:
    """Return a row for each class of `card`, sorted by rank in a finding, then proportion ratio."""
    real_reference = card.evidence.yardstick
    if real_reference is None:
        return []
    classes_by_run = {run.name: run.modes.families for run in card.evidence.runs if run.modes}
    rows = [
        ClassRow(
            name=name,
            real_share=real_share.value,
            real_reference=real_reference.modes.families.get(name),
            runs={run: classes[name] for run, classes in classes_by_run.items() if name in classes},
        )
        for name, real_share in real_reference.real_shares.items()
    ]
    ranks = {name: rank for finding in card.findings for rank, name in enumerate(finding.families)}
    return sorted(rows, key=lambda row: (ranks.get(row.name, inf), row.compute_proportion_ratio()))


def list_lowest_class_gains(evidence: Evidence) -> list[ClassGain]:
    """Return each class's minimum downstream gain over `evidence.runs`, in ascending order."""
    gains = [
        ClassGain(class_name=class_name, run_name=run.name, gain=gain)
        for run in evidence.runs
        if run.downstream
        for class_name, gain in run.downstream.family_gain.items()
    ]
    lowest_gains: dict[str, ClassGain] = {}
    for class_gain in sorted(gains, key=lambda class_gain: class_gain.gain.value):
        lowest_gains.setdefault(class_gain.class_name, class_gain)
    return list(lowest_gains.values())


def build_comparison_table(
    first_card: ComparedCard, card: ComparedCard, card_number: int, evaluator: str
) -> TextTable:
    """Return the differences of `card`, labelled #`card_number`, from `first_card`."""
    rows = [
        [
            get_metric_label(metric),
            format_number(first_card.means[evaluator][metric]),
            format_number(card.means[evaluator][metric]),
            _format_signed_number(difference.value),
            f"{_format_signed_number(difference.low)} to {_format_signed_number(difference.high)}",
            _describe_change_direction(metric, difference),
        ]
        for metric, difference in card.differences[evaluator].items()
    ]
    header = [evaluator, "#1", f"#{card_number}", "Change", "95% interval", ""]
    return TextTable(header=header, rows=rows)


def list_comparison_caveats(comparison: ComparisonResult) -> list[str]:
    caveats = ["Values are means across seeds, and intervals are Welch's."]
    if any(card.runs == 1 for card in comparison.cards):
        caveats.append("A single run adds only its sampling error: another seed may differ more.")
    return caveats


def _describe_change_direction(metric: str, difference: MetricDifference) -> str:
    """Return "better" or "worse" for `metric`, or "" if the interval of `difference` includes 0."""
    if difference.low <= 0 <= difference.high:
        return ""
    is_higher_better = METRICS[metric].better == "higher"
    return "better" if (difference.value > 0) == is_higher_better else "worse"


def get_run_estimates(runs: list[RunEvidence], evaluator: str, metric: str) -> dict[str, Estimate]:
    """Return the estimate of `metric` under `evaluator` for each of `runs` that has it, by name."""
    estimates = {run.name: run.metrics.get(evaluator, {}).get(metric) for run in runs}
    return {name: estimate for name, estimate in estimates.items() if estimate}


def compute_overall_estimate(evidence: Evidence, evaluator: str, metric: str) -> Estimate:
    """Return the mean of `metric` across seeds with its interval, or a single run's estimate."""
    summary = evidence.across_seeds[evaluator][metric]
    if summary.low is None or summary.high is None:
        return evidence.measured_runs[0].metrics[evaluator][metric]
    standard_error = stdev(summary.values.values()) / len(summary.values) ** 0.5
    return Estimate(value=summary.mean, low=summary.low, high=summary.high, se=standard_error)


def get_metric_label(metric: str) -> str:
    """Return the display name of `metric`, or `metric` itself if it is not in `METRICS`."""
    return METRICS[metric].label if metric in METRICS else metric


def format_metric_name(metric: str, evaluator: str) -> str:
    return f"{get_metric_label(metric)} ({evaluator})"


def format_estimate(estimate: Estimate | None, formatter: Formatter = format_number) -> str:
    return formatter(estimate.value) if estimate else MISSING


def format_interval(estimate: Estimate | SeedSummary, formatter: Formatter = format_number) -> str:
    """Return the interval of `estimate` as "LOW to HIGH", or "" if it is absent or has width 0."""
    if estimate.low is None or estimate.high is None or estimate.low == estimate.high:
        return ""
    return f"{formatter(estimate.low)} to {formatter(estimate.high)}"


def format_integer(value: float) -> str:
    """Format `value` with thousands separators if it is integral, else with `format_number`."""
    return f"{value:,.0f}" if value == round(value) else format_number(value)


def format_percentage_points(difference: float) -> str:
    return f"{100 * difference:+.1f}"


def format_timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M %Z}".strip()


def _format_signed_number(value: float) -> str:
    return f"+{format_number(value)}" if value > 0 else format_number(value)


UNIT_FORMATTERS: dict[str, Formatter] = {  # by `CheckValue.unit`
    "number": format_number,
    "share": format_percent,
    "count": format_integer,
    "points": format_percentage_points,
}
