"""The building blocks of a metric module: its declaration, its inputs and its standard errors.

`gate` imports every metric module through the registry and must start quickly. Metric modules,
and this one, therefore import numpy, scipy and torch only inside functions or for type checking.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, sqrt
from typing import TYPE_CHECKING, Any, Literal

from ganaudit.schema.evidence import Estimate

if TYPE_CHECKING:
    from ganaudit.metrics.feature_set import FeatureSet
    from ganaudit.runtime.arrays import Array


@dataclass(frozen=True, kw_only=True)
class MetricInfo:
    """The declaration of one metric.

    Attributes:
        key: The identifier in cards, policies and CSV files.
        label: The display name.
        better: The direction in which the value improves.
        meaning: A short description, shown beside the value in reports.
        floor: The minimum possible value. Intervals across seeds are clipped to it.
        ceiling: The maximum possible value. Intervals across seeds are clipped to it.
        compute: Returns the estimate, or None if the metric does not apply to the inputs.
    """

    key: str
    label: str
    better: Literal["higher", "lower"]
    meaning: str
    floor: float = 0
    ceiling: float = inf
    compute: Callable[[MetricInputs], Estimate | None]


@dataclass(frozen=True, kw_only=True)
class MetricInputs:
    """The argument of every `MetricInfo.compute` function.

    Attributes:
        real: One evaluator's features of the real images.
        generated: The same evaluator's features of the samples.
        logits: The evaluator's logits for the samples, shape (sample_count, class_count), or None
            if it is not a classifier.
        shared_results: The results of `compute_shared_result`, keyed by function.
    """

    real: FeatureSet
    generated: FeatureSet
    logits: Array | None = None
    shared_results: dict[object, Any] = field(default_factory=dict)

    def compute_shared_result[Result](
        self, function: Callable[[FeatureSet, FeatureSet], Result]
    ) -> Result:
        """Return `function(real, generated)`, evaluated once for all metrics that use it."""
        if function not in self.shared_results:
            self.shared_results[function] = function(self.real, self.generated)
        result: Result = self.shared_results[function]
        return result


def estimate_variance_of_mean(values: Array, groups: Array | None = None) -> float:
    """Return the cluster-robust variance of `mean(values)`.

    Images of one group may be correlated, so their deviations are summed before squaring.

    Args:
        values: One value per image, usually its influence on a statistic. Shape (image_count,).
        groups: Each image's group ID, or None if the images are independent.
    """
    import numpy as np

    deviations: Array = np.asarray(values, np.float64) - np.mean(values, dtype=np.float64)
    if groups is not None:
        deviations = np.bincount(np.unique(groups, return_inverse=True)[1], deviations)
    group_count = len(deviations)
    return float(deviations @ deviations) / len(values) ** 2 * group_count / max(group_count - 1, 1)


def estimate_proportion(
    successes: Array, groups: Array | None = None, extra_variance: float = 0
) -> Estimate:
    """Return the mean of `successes` with its confidence interval.

    The sample variance is 0 at a proportion of 0 or 1, so it is computed as if there were two
    more successes and two more failures (Agresti and Coull, 1998), counted in whole groups.

    Args:
        successes: One boolean, or value in [0, 1], per image. Shape (image_count,).
        groups: Each image's group ID, or None if the images are independent.
        extra_variance: Variance from other sources, added to the sampling variance.
    """
    import numpy as np

    group_count = len(successes) if groups is None else len(np.unique(groups))
    proportion = float(np.mean(successes))
    adjusted = (proportion * group_count + 2) / (group_count + 4)
    correction = (adjusted * (1 - adjusted) - proportion * (1 - proportion)) / group_count
    variance = estimate_variance_of_mean(successes, groups) + correction + extra_variance
    return Estimate.from_standard_error(proportion, sqrt(variance), 0, 1)
