"""Compute the coordinates of axes, histograms and curves for the SVG chart templates."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import ceil, floor, log10
from typing import Self

from ganaudit.runtime.formatting import format_number, format_percent
from ganaudit.schema.evidence import Estimate, Histogram

_MIN_LOG_VALUE = 1e-3


@dataclass(frozen=True)
class ChartAxis:
    """A linear axis from `low` to `high`."""

    low: float
    high: float

    @classmethod
    def from_values(cls, values: Iterable[Estimate | float | None], margin: float = 0.04) -> Self:
        """Return an axis that spans `values` and their intervals, plus a relative `margin`.

        The axis always includes 0, so that differences are not exaggerated.
        """
        extremes = [0.0]
        for value in filter(None, values):
            extremes += [value.low, value.high] if isinstance(value, Estimate) else [value]
        padding = margin * (max(extremes) - min(extremes) or 1)
        return cls(low=min(extremes) - padding, high=max(extremes) + padding)

    def format_position(self, value: float) -> str:
        """Return the position of `value` as a CSS percentage, clipped to the axis."""
        fraction = (value - self.low) / (self.high - self.low)
        return f"{min(max(fraction, 0), 1):.1%}"

    def compute_ticks(self) -> list[float]:
        """Return up to six ticks, at multiples of 1, 2 or 5 times a power of ten."""
        min_step = (self.high - self.low) / 5.5
        power = 10.0 ** floor(log10(min_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
        indices = range(ceil(self.low / step), floor(self.high / step) + 1)
        return [round(index * step, 12) for index in indices]


def build_histogram_axis(histograms: Iterable[Histogram]) -> ChartAxis:
    """Return an axis from 0 to one bin past the last non-empty bin of `histograms`."""
    upper_edges = (
        (index + 2) / len(histogram.counts)
        for histogram in histograms
        for index, count in enumerate(histogram.counts)
        if count
    )
    return ChartAxis(low=0, high=min(max(upper_edges, default=1), 1))


def build_histogram_paths(axis: ChartAxis, *histograms: Histogram) -> list[str]:
    """Return the outline of each of `histograms` as an SVG path in a 100 x 100 view box.

    Heights are densities on a common scale, so that sets of different sizes are comparable.
    """
    all_densities = [_compute_densities(histogram) for histogram in histograms]
    max_density = max(max(densities, default=0) for densities in all_densities)
    paths = []
    for densities in all_densities:
        path = "M0 100"
        for index, density in enumerate(densities[: round(axis.high * len(densities))]):
            y = 100 - 96 * density / max_density
            x = 100 * (index + 1) / len(densities) / axis.high
            path += f"V{y:.1f}H{x:.1f}"
        paths.append(f"{path}V100")
    return paths


def _compute_densities(histogram: Histogram) -> list[float]:
    total = sum(histogram.counts)
    if not total:
        return []
    return [count * len(histogram.counts) / total for count in histogram.counts]


@dataclass(frozen=True, kw_only=True)
class SnapshotCurve:
    """One measurement over the snapshots of a run.

    Coordinates are percentages of the chart's width and height, from its top left corner.
    """

    title: str
    description: str = ""
    x_positions: dict[int, float]  # by snapshot index
    estimates: dict[int, Estimate]  # by snapshot index; an unmeasured snapshot has none
    real_value: float
    limit: float | None = None
    loss_indices: tuple[int, ...] = ()  # the snapshots at which the value dropped significantly
    is_share: bool = False

    @cached_property
    def _axis(self) -> ChartAxis:
        return ChartAxis.from_values([*self.estimates.values(), self.real_value, self.limit])

    def compute_ticks(self) -> list[float]:
        return self._axis.compute_ticks()

    def compute_y_coordinate(self, value: float) -> float:
        axis = self._axis
        fraction = (axis.high - self._scale_value(value)) / (axis.high - axis.low)
        return round(100 * min(max(fraction, 0), 1), 1)

    def format_value(self, value: float) -> str:
        return format_percent(value) if self.is_share else format_number(value)

    def build_paths(self) -> Iterator[tuple[str, str]]:
        """Yield the SVG paths (line, confidence band) of each range of measured snapshots."""
        for is_measured, indices in groupby(self.x_positions, self.estimates.__contains__):
            if not is_measured:
                continue
            points = [(self.x_positions[index], self.estimates[index]) for index in indices]
            line = [(x, estimate.value) for x, estimate in points]
            band = [(x, estimate.high) for x, estimate in points]
            band += [(x, estimate.low) for x, estimate in reversed(points)]
            yield self._format_path(line), f"{self._format_path(band)}z"

    def _scale_value(self, value: float) -> float:
        return value

    def _format_path(self, points: list[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{x} {self.compute_y_coordinate(value)}" for x, value in points)


class LogScaleCurve(SnapshotCurve):
    """A curve on a logarithmic axis, for metrics such as FID that span orders of magnitude."""

    @cached_property
    def _axis(self) -> ChartAxis:
        values = [self.real_value, *(estimate.value for estimate in self.estimates.values())]
        exponents = [self._scale_value(value) for value in values]
        return ChartAxis(low=min(exponents) - 0.25, high=max(exponents) + 0.25)

    def compute_ticks(self) -> list[float]:
        axis = self._axis
        factors = (1,) if axis.high - axis.low > 2.5 else (1, 2, 5)
        exponents = range(floor(axis.low), ceil(axis.high))
        ticks = (factor * 10.0**exponent for exponent in exponents for factor in factors)
        return [tick for tick in ticks if axis.low <= log10(tick) <= axis.high]

    def _scale_value(self, value: float) -> float:
        return log10(max(value, _MIN_LOG_VALUE))
