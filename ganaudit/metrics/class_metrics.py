"""Class-level statistics of a set of images: class shares, balance and label fidelity.

For unlabelled data, k-means clusters serve as the classes.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from scipy.special import entr
from torch.nn import functional as F

from ganaudit.metrics.base import estimate_proportion
from ganaudit.metrics.image_features import ImageFeatures
from ganaudit.runtime.arrays import Array, Images
from ganaudit.schema.evidence import ClassFidelity, Estimate

_EM_STEP_COUNT = 20
_BOOTSTRAP_COUNT = 200
_MIN_RELATIVE_CLUSTER_SIZE = 0.6  # relative to the size of equal clusters
_BATCH_SIZE = 512


@dataclass(frozen=True)
class ClassProportions:
    """The estimated class distribution of a set of images. All shapes are (class_count,).

    Attributes:
        values: Each class's share. Sampling error can make it negative.
        standard_errors: Infinite for a class that the classifier cannot distinguish.
        noise: The variance that one true member adds to its class's count.
    """

    values: Array
    standard_errors: Array
    noise: Array


def estimate_class_proportions(
    probabilities: Array,
    real_probabilities: Array,
    real_labels: Array,
    real_groups: Array | None = None,
) -> ClassProportions:
    """Estimate the class shares q of a set of images, corrected for the classifier's errors.

    Counting predictions would hide a dropped class behind misclassified images of similar classes.
    This solves C q = v instead (Lipton et al., 2018), where v is the images' mean posterior and
    column c of C is the mean posterior of real images of class c. The posteriors use an EM estimate
    of q as their prior. That makes the solution nearly as precise as maximum likelihood, and it
    remains consistent if the classifier is miscalibrated.

    Args:
        probabilities: The classifier's outputs for the set, shape (image_count, class_count).
        real_probabilities: Its outputs for real images that it was not trained on.
        real_labels: The class index of each of those real images.
        real_groups: Their group IDs, or None if they are independent.
    """
    class_count = probabilities.shape[1]
    prior = np.full(class_count, 1 / class_count)
    for _ in range(_EM_STEP_COUNT):
        prior = _compute_posterior(probabilities, prior).mean(axis=0) + 0.02 / class_count
    posteriors = _compute_posterior(probabilities, prior)
    real_posteriors = _compute_posterior(real_probabilities, prior)

    class_sizes = np.bincount(real_labels, minlength=class_count).clip(min=1)
    confusion = _sum_rows_by_id(real_posteriors, real_labels, class_count).T / class_sizes
    is_estimable = (class_sizes >= 2) & (confusion.diagonal() > 1e-6)
    # The ridge gives indistinguishable classes very large errors instead of a singular matrix.
    ridge = 1e-9 * np.eye(is_estimable.sum())
    inverse = np.linalg.inv(confusion[np.ix_(is_estimable, is_estimable)] + ridge).T
    corrected = np.zeros_like(posteriors)
    corrected[:, is_estimable] = posteriors[:, is_estimable] @ inverse
    real_corrected = np.zeros_like(real_posteriors)
    real_corrected[:, is_estimable] = real_posteriors[:, is_estimable] @ inverse
    shares = corrected.mean(axis=0)

    # Each real image influences the shares through its column of C.
    residuals = real_corrected - np.eye(class_count)[real_labels]
    weights = np.where(is_estimable, shares.clip(0, 1), 0) / class_sizes
    influences = residuals * weights[real_labels, None]
    if real_groups is not None:
        group_ids = np.unique(real_groups, return_inverse=True)[1]
        influences = _sum_rows_by_id(influences, group_ids, int(group_ids.max()) + 1)
    variance = corrected.var(axis=0) / len(corrected) + (influences**2).sum(axis=0)
    # Allow for one misclassification that by chance did not occur among the real images.
    variance += weights**2 + 1 / len(real_probabilities) ** 2
    return ClassProportions(
        values=shares,
        standard_errors=np.where(is_estimable, np.sqrt(variance), np.inf),
        noise=_sum_rows_by_id(real_corrected**2, real_labels, class_count).diagonal() / class_sizes,
    )


def _compute_posterior(likelihoods: Array, prior: Array) -> Array:
    posterior: Array = likelihoods * prior
    posterior /= posterior.sum(axis=1, keepdims=True)
    return posterior


def _sum_rows_by_id(rows: Array, ids: Array, id_count: int) -> Array:
    """Return the sums of `rows` grouped by `ids`, shape (id_count, column_count)."""
    sums = np.zeros((id_count, rows.shape[1]))
    np.add.at(sums, ids, rows)
    return sums


def compute_class_balance(
    shares: ClassProportions, real_shares: Array
) -> tuple[Estimate, Estimate]:
    """Return the effective class count of `shares`, and its JS divergence from `real_shares`.

    With q = `shares` and p = `real_shares`, these are exp H(q) and
    H((q + p) / 2) - (H(q) + H(p)) / 2. Standard errors come from a parametric bootstrap of q.
    """
    class_count = len(real_shares)
    noise = np.random.default_rng(0).standard_normal((_BOOTSTRAP_COUNT, class_count))
    noise *= shares.standard_errors.clip(max=1)
    # Row 0 is the point estimate.
    q = (shares.values + np.vstack([np.zeros_like(real_shares), noise])).clip(min=1e-12)
    q /= q.sum(axis=1, keepdims=True)
    entropy = entr(q).sum(axis=1)
    effective_count = np.exp(entropy)
    divergence = entr((q + real_shares) / 2).sum(axis=1) - (entropy + entr(real_shares).sum()) / 2
    return (
        Estimate.from_standard_error(effective_count[0], effective_count.std(), 1, class_count),
        Estimate.from_standard_error(divergence[0], divergence.std(), 0, np.log(2)),
    )


def measure_class_fidelity(
    features: ImageFeatures, class_names: list[str]
) -> dict[str, ClassFidelity]:
    """Return a confusion matrix row summary for each label in `features`, by class name.

    `class_names` maps class indices to names.
    """
    predictions = features.predicted_classes
    class_count = len(class_names)
    predicted_shares = np.bincount(predictions, minlength=class_count) / len(predictions)
    results = {}
    for class_index in np.unique(features.labels[features.labels >= 0]).tolist():
        is_member = features.labels == class_index
        member_predictions = predictions[is_member]
        groups = None if features.groups is None else features.groups[is_member]
        error_counts = np.bincount(member_predictions, minlength=class_count)
        error_counts[class_index] = 0
        results[class_names[class_index]] = ClassFidelity(
            count=len(member_predictions),
            accuracy=estimate_proportion(member_predictions == class_index, groups),
            predicted_share=predicted_shares[class_index],
            confused_with=class_names[error_counts.argmax()] if error_counts.any() else None,
            confused_share=error_counts.max() / len(member_predictions),
        )
    return results


def fit_cluster_centers(features: Array, max_count: int) -> Array:
    """Return at most `max_count` k-means centers of `features`, largest cluster first.

    Small clusters are merged into their neighbors, because testing whether a generator covers them
    would need too many samples.
    """
    features = features.astype(np.float32)
    count = min(max_count, len(np.unique(features, axis=0)))
    with warnings.catch_warnings(action="ignore"):  # about empty clusters, which are removed below
        centers, labels = scipy.cluster.vq.kmeans2(features, count, iter=30, minit="++", rng=0)
    min_size = _MIN_RELATIVE_CLUSTER_SIZE * len(features) / count
    while (sizes := np.bincount(labels, minlength=len(centers))).min() < min_size:
        centers = np.delete(centers, sizes.argmin(), axis=0)
        labels = assign_clusters(features, centers)
    sorted_centers: Array = centers[np.argsort(-sizes, kind="stable")]
    return sorted_centers


def assign_clusters(features: Array, centers: Array) -> Array:
    """Return the index of the nearest of `centers` for each row of `features`."""
    return np.asarray(scipy.cluster.vq.vq(features.astype(np.float32), centers)[0], np.intp)


def compute_pseudo_labels(images: Images, max_class_count: int = 60) -> Array:
    """Return a cluster index below `max_class_count` for each of `images`.

    The clusters are from k-means on edge, texture and color features.
    """
    batches = np.split(images, range(_BATCH_SIZE, len(images), _BATCH_SIZE))
    features = np.concatenate([_compute_appearance_features(batch) for batch in batches])
    centers = fit_cluster_centers(features, int(np.clip(len(images) // 20, 2, max_class_count)))
    return assign_clusters(features, centers)


def _compute_appearance_features(images: Images) -> Array:
    """Return the oriented gradient histograms, texture energy, color layout and hue of `images`."""
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 255
    gradient_y, gradient_x = torch.gradient(pixels.mean(dim=1, keepdim=True), dim=(2, 3))
    angles = torch.arange(8).view(8, 1, 1) * torch.pi / 8
    orientation_weights = torch.cos(torch.atan2(gradient_y, gradient_x) - angles) ** 8
    magnitude = torch.hypot(gradient_y, gradient_x)
    edges = F.adaptive_avg_pool2d(magnitude * orientation_weights, 7).sqrt().flatten(1)
    texture = (magnitude.mean(dim=(2, 3)) + 1 / 255).log()
    layout = F.adaptive_avg_pool2d(pixels, 4).flatten(1)
    color = pixels.mean(dim=(2, 3))
    hue = F.normalize(color - color.mean(dim=1, keepdim=True), eps=0.05)  # tends to 0 near gray
    # With these weights, opposite hues or a tenfold texture energy are about as distant as
    # different shapes.
    return torch.cat([F.normalize(edges), texture / 4, layout / 10, hue / 2], dim=1).numpy()
