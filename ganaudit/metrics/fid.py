"""FID: the Fréchet distance between Gaussians fitted to two feature sets."""

from math import sqrt
from typing import TYPE_CHECKING

from ganaudit.metrics.base import MetricInfo
from ganaudit.schema.evidence import Estimate

if TYPE_CHECKING:
    from torch import Tensor

    from ganaudit.metrics.feature_set import CovarianceFactor, FeatureMoments

METRICS = (
    MetricInfo(
        key="fid",
        label="FID",
        better="lower",
        meaning="distance between the two sets' means and covariances",
        compute=lambda inputs: compute_fid(inputs.real.gaussian, inputs.generated.gaussian),
    ),
)


def compute_fid(real: FeatureMoments, generated: FeatureMoments) -> Estimate:
    """Return the Fréchet Inception Distance (Heusel et al., 2017).

        FID = |m1 - m2|² + tr S1 + tr S2 - 2 tr (S1 S2)^½

    S1 S2 is not symmetric, but with S1 = F Fᵀ it has the same eigenvalues as the symmetric matrix
    Fᵀ S2 F. The computation is in float64, because the square root turns a rounding error of 1e-7
    in a small eigenvalue into 3e-4. The standard error is from the delta method.

    Args:
        real: The mean m1 and covariance S1 of the real images' features.
        generated: The mean m2 and covariance S2 of the samples' features.

    Returns:
        The distance. Its interval is for the expected FID at these sample sizes: the bias of FID
        grows as the sets shrink, which is why the real reference is measured at the same size.

    Raises:
        ResourceError: If the GPU runs out of memory.
    """
    import torch

    from ganaudit.metrics.feature_set import is_above_rounding_error
    from ganaudit.runtime.devices import handle_out_of_memory

    with handle_out_of_memory("compute FID"):
        eigenvalues = torch.linalg.eigvalsh(real.factor.compute_congruence(generated.covariance))
        mean_difference = real.mean - generated.mean
        trace_of_root = eigenvalues[is_above_rounding_error(eigenvalues)].sqrt().sum()
        fid = (
            mean_difference @ mean_difference
            + real.covariance.trace()
            + generated.covariance.trace()
            - 2 * trace_of_root
        )

        real_influences = []
        generated_influences = []
        for block, factor in real.block_factors:
            real_influence, generated_influence = _compute_influence(real, generated, block, factor)
            real_influences.append(real_influence)
            generated_influences.append(generated_influence)
        variance = real.estimate_variance(torch.stack(real_influences).sum(dim=0))
        variance += generated.estimate_variance(torch.stack(generated_influences).sum(dim=0))
        return Estimate.from_standard_error(float(fid), sqrt(variance), floor=0)


def _compute_influence(
    real: FeatureMoments, generated: FeatureMoments, block: slice, factor: CovarianceFactor
) -> tuple[Tensor, Tensor]:
    """Return the influence on FID of each real and each generated probe, for one feature block.

    A centered feature vector x contributes xᵀ(I - T)x plus a term for its effect on the mean, where
    T is the optimal transport map from its own Gaussian to the other. T is approximated block by
    block: the full map needs eigenvectors, which cost twice as much as the distance itself.

    Args:
        real: The moments of the real images' features.
        generated: The moments of the samples' features.
        block: The range of feature dimensions.
        factor: The factor of `real.covariance[block, block]`.
    """
    import torch

    from ganaudit.metrics.feature_set import is_above_rounding_error

    congruence = factor.compute_congruence(generated.covariance[block, block])
    eigenvalues, eigenvectors = torch.linalg.eigh(congruence)
    is_significant = is_above_rounding_error(eigenvalues)
    roots = eigenvalues[is_significant].sqrt()
    eigenvectors = eigenvectors[:, is_significant]
    mean_difference = (real.mean - generated.mean)[block]

    x = real.probes[:, block]
    y = generated.probes[:, block]
    real_transport = (factor.whiten_features(x) @ eigenvectors).square() @ roots
    generated_transport = (y @ (factor.matrix @ eigenvectors)).square() @ (1 / roots)
    return (
        (x * (x + 2 * mean_difference)).sum(1) - real_transport,
        (y * (y - 2 * mean_difference)).sum(1) - generated_transport,
    )
