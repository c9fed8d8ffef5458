"""MIND, the Monge Inception Distance: a sliced Wasserstein distance between two feature sets."""

from math import sqrt
from typing import TYPE_CHECKING

from ganaudit.metrics.base import MetricInfo, estimate_variance_of_mean
from ganaudit.schema.evidence import Estimate

if TYPE_CHECKING:
    from torch import Tensor

    from ganaudit.metrics.feature_set import FeatureSet

METRICS = (
    MetricInfo(
        key="mind",
        label="MIND",
        better="lower",
        meaning="sliced Wasserstein distance; it does not saturate",
        compute=lambda inputs: compute_mind(inputs.real, inputs.generated),
    ),
)


def compute_mind(real: FeatureSet, generated: FeatureSet) -> Estimate:
    """Return MIND (arXiv:2605.06797) for `real` features x and `generated` y, of dimension d.

        MIND = 3d * mean over random unit directions u of W2²(u·x, u·y)

    Unlike KID and a classifier's accuracy, it does not saturate as the sets diverge. Sets of
    unequal size are matched by quantile instead of being truncated. The variance is the sum of the
    two sets' influence-function variances. The 256 directions are fixed, so they are part of the
    protocol and add no variance.
    """
    import torch

    cost_by_size = {}
    variance = 0.0
    for source, target in [(real, generated), (generated, real)]:
        values, image_indices = source.projections
        displacements = values - _select_quantiles(target.projections.values, len(source))
        cost_by_size[len(source)] = float(displacements.square().mean())
        # An image's influence is the transport potential, whose gradient is twice the displacement.
        potential = ((displacements[:, 1:] + displacements[:, :-1]) * values.diff()).cumsum(dim=1)
        influence = torch.zeros_like(displacements).scatter_(1, image_indices[:, 1:], potential)
        variance += estimate_variance_of_mean(influence.mean(dim=0).cpu().numpy(), source.groups)
    scale = 3 * real.features.shape[1]
    cost = cost_by_size[max(cost_by_size)]  # the larger set gives the finer quantile grid
    return Estimate.from_standard_error(scale * cost, scale * sqrt(variance), floor=0)


def _select_quantiles(sorted_values: Tensor, count: int) -> Tensor:
    """Return `count` evenly spaced quantiles of each row of `sorted_values`."""
    import torch

    value_count = sorted_values.shape[1]
    if count == value_count:
        return sorted_values
    ranks = torch.arange(count, device=sorted_values.device)
    return sorted_values.index_select(1, (2 * ranks + 1) * value_count // (2 * count))
