"""A classifier two-sample test: logistic regression of generated against real features."""

from dataclasses import dataclass
from math import log, sqrt
from typing import TYPE_CHECKING

from ganaudit.metrics.base import MetricInfo, estimate_proportion, estimate_variance_of_mean
from ganaudit.schema.evidence import Estimate

if TYPE_CHECKING:
    from torch import Tensor

    from ganaudit.metrics.feature_set import FeatureSet
    from ganaudit.runtime.arrays import Array

METRICS = (
    MetricInfo(
        key="critic_accuracy",
        label="Critic accuracy",
        better="lower",
        meaning="cross-validated accuracy of a real-or-generated classifier; 0.5 is chance",
        ceiling=1,
        compute=lambda inputs: inputs.compute_shared_result(run_two_sample_classifier).accuracy,
    ),
    MetricInfo(
        key="critic_js",
        label="Critic JS bound",
        better="lower",
        meaning="that classifier's lower bound on Jensen-Shannon divergence, nats",
        compute=lambda inputs: (
            inputs.compute_shared_result(run_two_sample_classifier).js_divergence
        ),
    ),
)

_FOLD_COUNT = 3  # training, calibration and test; the roles rotate
_MAX_IMAGE_COUNT = 10_000  # per set: more images do not improve a linear classifier
_L2_PENALTY = 0.01
_INTERCEPT_SCALING = 3.0  # large, so that the L2 penalty barely constrains the intercept


@dataclass(frozen=True)
class TwoSampleResult:
    """The cross-validated results of the classifier.

    Attributes:
        accuracy: The balanced accuracy. 0.5 is chance.
        js_divergence: The lower bound on the Jensen-Shannon divergence, in nats.
        log_density_ratios: The estimate of log(generated density / real density) at each of the
            first `_MAX_IMAGE_COUNT` samples.
    """

    accuracy: Estimate
    js_divergence: Estimate
    log_density_ratios: Array


def run_two_sample_classifier(real: FeatureSet, generated: FeatureSet) -> TwoSampleResult:
    """Train a classifier D of `real` against `generated`, and return its held-out results.

        JS(real, generated) >= log 2 + (E log D(real) + E log(1 - D(generated))) / 2

    The bound holds for any D, and the logit of the optimal D is the log density ratio (Goodfellow
    et al., 2014). The standard errors are those of the means over the scored images.
    """
    import numpy as np

    from ganaudit.runtime.devices import use_full_float32

    with use_full_float32():
        all_margins = _cross_validate_margins(real, generated)
    real_margins, generated_margins = np.split(all_margins, [min(len(real), _MAX_IMAGE_COUNT)])

    accuracies = []
    mean_losses = []
    loss_variances = []
    for feature_set, margins in [(real, real_margins), (generated, generated_margins)]:
        groups = None if feature_set.groups is None else feature_set.groups[:_MAX_IMAGE_COUNT]
        accuracies.append(estimate_proportion((margins > 0) + (margins == 0) / 2, groups))
        losses = np.logaddexp(0, -margins)
        mean_losses.append(losses.mean())
        loss_variances.append(estimate_variance_of_mean(losses, groups))

    accuracy = sum(estimate.value for estimate in accuracies) / 2
    accuracy_error = sqrt(sum(estimate.se**2 for estimate in accuracies)) / 2
    js_bound = log(2) - float(sum(mean_losses)) / 2
    return TwoSampleResult(
        accuracy=Estimate.from_standard_error(accuracy, accuracy_error, 0, 1),
        js_divergence=Estimate.from_standard_error(
            js_bound, sqrt(sum(loss_variances)) / 2, 0, log(2)
        ),
        log_density_ratios=generated_margins,
    )


def _cross_validate_margins(real: FeatureSet, generated: FeatureSet) -> Array:
    """Return the out-of-fold margin of each image in `real`, then in `generated`.

    A margin is the logit times the label (-1 real, +1 generated). Folds are assigned by group, so
    no group is in both a training and a test fold.
    """
    import torch

    from ganaudit.metrics.distances import compute_squared_norms

    features = torch.cat([real.features[:_MAX_IMAGE_COUNT], generated.features[:_MAX_IMAGE_COUNT]])
    features -= features.mean(dim=0)
    features /= (compute_squared_norms(features).mean() / features.shape[1]).sqrt().clamp(min=1e-12)
    labels = features.new_ones(len(features))
    labels[: min(len(real), _MAX_IMAGE_COUNT)] = -1
    group_ids = [real.group_ids[:_MAX_IMAGE_COUNT], generated.group_ids[:_MAX_IMAGE_COUNT]]
    folds = torch.cat(group_ids) % _FOLD_COUNT

    logits = torch.zeros_like(labels)
    for fold in range(_FOLD_COUNT):
        is_training = folds == fold
        is_calibration = folds == (fold + 1) % _FOLD_COUNT
        is_test = folds == (fold + 2) % _FOLD_COUNT
        training_features = features.index_select(0, is_training.nonzero()[:, 0])
        weights = _fit_logistic_regression(training_features, labels[is_training])
        raw_logits = _compute_logits(features, weights)
        scale = _fit_logit_scale(raw_logits[is_calibration], labels[is_calibration])
        logits[is_test] = raw_logits[is_test] * scale
    return (labels * logits).cpu().numpy()


def _fit_logistic_regression(features: Tensor, labels: Tensor) -> Tensor:
    """Return the weights that minimize the class-balanced logistic loss; the intercept is last.

    Args:
        features: Shape (image_count, feature_count).
        labels: -1 for a real image and +1 for a generated one.
    """
    import numpy as np
    from scipy.optimize import minimize
    from torch.nn.functional import softplus

    sample_weights = _compute_balanced_weights(labels)
    negated_labels = -labels
    gradient_weights = negated_labels * sample_weights

    def compute_loss_and_gradient(weights: Array) -> tuple[float, Array]:
        logits = _compute_logits(features, features.new_tensor(weights))
        negated_margins = logits.mul_(negated_labels)
        penalty = _L2_PENALTY * float(weights @ weights)
        loss = float(softplus(negated_margins) @ sample_weights) + penalty
        logit_gradients = negated_margins.sigmoid_().mul_(gradient_weights)
        feature_gradient = (logit_gradients @ features).cpu().numpy()
        intercept_gradient = _INTERCEPT_SCALING * float(logit_gradients.sum())
        gradient = np.concatenate([feature_gradient, [intercept_gradient]])
        return loss, gradient + 2 * _L2_PENALTY * weights

    initial_weights = np.zeros(features.shape[1] + 1)
    result = minimize(
        compute_loss_and_gradient,
        initial_weights,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 25},
    )
    return features.new_tensor(result.x)


def _fit_logit_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the scale of `logits` that minimizes the logistic loss on `labels`, by grid search.

    An overfitted classifier is overconfident on unseen images, which would loosen the JS bound.
    """
    import torch
    from torch.nn.functional import softplus

    scales = torch.logspace(-2, 1, 61, device=logits.device)
    losses = softplus(-labels * logits * scales[:, None]) @ _compute_balanced_weights(labels)
    return scales[losses.argmin()]


def _compute_logits(features: Tensor, weights: Tensor) -> Tensor:
    return weights[-1].addmv(features, weights[:-1], beta=_INTERCEPT_SCALING)


def _compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return a sample weight for each of `labels`, such that each class sums to 0.5."""
    import torch

    is_generated = labels > 0
    return 0.5 / torch.where(is_generated, is_generated.sum(), (~is_generated).sum())
