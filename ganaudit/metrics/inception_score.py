"""Inception Score: the confidence and diversity of a classifier's predictions on the samples."""

from math import exp, sqrt
from typing import TYPE_CHECKING

from ganaudit.metrics.base import MetricInfo, estimate_variance_of_mean
from ganaudit.schema.evidence import Estimate

if TYPE_CHECKING:
    from ganaudit.runtime.arrays import Array

METRICS = (
    MetricInfo(
        key="inception_score",
        label="Inception Score",
        better="higher",
        meaning="confidence and variety of the evaluator's own classes",
        compute=lambda inputs: (
            None
            if inputs.logits is None
            else compute_inception_score(inputs.logits, inputs.generated.groups)
        ),
    ),
)


def compute_inception_score(logits: Array, groups: Array | None = None) -> Estimate:
    """Return the Inception Score (Salimans et al., 2016).

        IS = exp(mean over images x of KL(p(class | x) || p(class)))

    It is computed over the whole set. The paper averages over ten splits, which biases the score
    downwards (Barratt and Sharma, 2018). The standard error is from the delta method.

    Args:
        logits: Shape (image_count, class_count).
        groups: Each image's group ID, or None if the images are independent.
    """
    import numpy as np
    from scipy.special import rel_entr, softmax

    probabilities = softmax(logits.astype(np.float64), axis=1)
    divergences = rel_entr(probabilities, probabilities.mean(axis=0)).sum(axis=1)
    score = exp(divergences.mean())
    standard_error = score * sqrt(estimate_variance_of_mean(divergences, groups))
    return Estimate.from_standard_error(score, standard_error, floor=1)
