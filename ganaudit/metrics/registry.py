"""The registry of metrics, and the function that computes all of them for two feature sets.

To add a metric, write a module in this package that defines `METRICS`, a tuple of `MetricInfo`
(`mind.py` is a short example), and add its name to `_MODULE_NAMES`. Importing this module must not
load numpy, scipy or torch (see `base.py`).
"""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from ganaudit.metrics.base import MetricInfo, MetricInputs
from ganaudit.metrics.pairwise import METRICS as PAIRWISE_METRICS
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.two_sample_classifier import run_two_sample_classifier
from ganaudit.schema.evidence import Estimate

if TYPE_CHECKING:
    from ganaudit.metrics.feature_set import FeatureSet
    from ganaudit.runtime.arrays import Array

# Cards list the metrics in this order.
_MODULE_NAMES = (
    "fid",
    "pairwise",
    "mind",
    "two_sample_classifier",
    "inception_score",
)

METRICS: dict[str, MetricInfo] = {
    metric.key: metric
    for module_name in _MODULE_NAMES
    for metric in import_module(f"ganaudit.metrics.{module_name}").METRICS
}


@dataclass(frozen=True)
class MetricResults:
    """The estimates for two feature sets, and the intermediate results that an audit reuses.

    Attributes:
        metrics: The estimates by metric key, in the order of `METRICS`.
        pairwise: The k-NN statistics, from which per-class precision and recall are computed.
        log_density_ratios: See `TwoSampleResult.log_density_ratios`.
    """

    metrics: dict[str, Estimate]
    pairwise: PairwiseStatistics
    log_density_ratios: Array


def compute_metrics(
    real: FeatureSet, generated: FeatureSet, logits: Array | None = None
) -> MetricResults:
    """Return the estimates of every registered metric that applies to the inputs.

    Args:
        real: One evaluator's features of the real images.
        generated: The same evaluator's features of the samples.
        logits: The evaluator's logits for the samples, shape (sample_count, class_count), if any.

    Raises:
        ResourceError: If the GPU runs out of memory.
    """
    from ganaudit.runtime.devices import handle_out_of_memory

    inputs = MetricInputs(real=real, generated=generated, logits=logits)
    estimates = {}
    with handle_out_of_memory("compute the metrics"):
        for key, metric in METRICS.items():
            estimate = metric.compute(inputs)
            if estimate is not None:
                estimates[key] = estimate
        return MetricResults(
            metrics=estimates,
            pairwise=inputs.compute_shared_result(PairwiseStatistics),
            log_density_ratios=inputs.compute_shared_result(
                run_two_sample_classifier
            ).log_density_ratios,
        )


def compute_pairwise_metrics(statistics: PairwiseStatistics) -> dict[str, Estimate]:
    """Return the estimates of the `pairwise.py` metrics, by key, from precomputed `statistics`."""
    inputs = MetricInputs(
        real=statistics.real.queries,
        generated=statistics.generated.queries,
        shared_results={PairwiseStatistics: statistics},
    )
    estimates = {metric.key: metric.compute(inputs) for metric in PAIRWISE_METRICS}
    return {key: estimate for key, estimate in estimates.items() if estimate is not None}
