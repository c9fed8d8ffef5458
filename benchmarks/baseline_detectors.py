"""Three baseline detectors (FID, C_T and AuthPct), implemented from their papers."""

import numpy as np
import torch
from scipy.stats import rankdata

from ganaudit.metrics.class_metrics import assign_clusters, fit_cluster_centers


class TrainingFeatures:
    """The training set's features, from which C_T and AuthPct get their per-image statistics."""

    def __init__(self, features):
        self.features = features
        self.centers = fit_cluster_centers(features, 3)
        self.cells = assign_clusters(features, self.centers)
        self.neighbor_distances, _ = find_nearest(features, features, skip_count=1)

    def compute_statistics(self, features):
        """Return each image's k-means cell, its nearest distance there, and its authenticity."""
        cells = assign_clusters(features, self.centers)
        cell_distances = np.zeros(len(features))
        for cell in np.unique(cells):
            is_member = cells == cell
            training_members = self.features[self.cells == cell]
            cell_distances[is_member], _ = find_nearest(features[is_member], training_members)
        distances, neighbors = find_nearest(features, self.features)
        return {
            "cell": cells,
            "cell_distance": cell_distances,
            "is_authentic": distances > self.neighbor_distances[neighbors],
        }


def compute_detector_scores(holdout, samples):
    """Return each detector's statistic for two `Pool`s, signed so that higher indicates a fault.

    AuthPct (Alaa et al., 2022) is the fraction of samples that are farther from their nearest
    training image than that image is from its own nearest neighbor.
    """
    real_features = holdout.image_features.features["classifier"]
    return {
        "FID": compute_fid(real_features, samples.image_features.features["classifier"]),
        "C_T": -compute_c_t(holdout.detector_statistics, samples.detector_statistics),
        "AuthPct": -samples.detector_statistics["is_authentic"].mean(),
    }


def compute_c_t(holdout, samples):
    """Return the data-copying statistic of Meehan et al. (2020). Far below 0 indicates copying.

    It is the Mann-Whitney z of the samples' distances to the training set against the holdout's,
    averaged over the cells that have at least 20 samples, weighted by the holdout's counts.
    """
    z_scores = []
    weights = []
    for cell in np.unique(holdout["cell"]):
        real_distances = holdout["cell_distance"][holdout["cell"] == cell]
        sample_distances = samples["cell_distance"][samples["cell"] == cell]
        n, m = len(real_distances), len(sample_distances)
        if m >= 20:
            ranks = rankdata(np.concatenate([sample_distances, real_distances]))
            u = ranks[:m].sum() - m * (m + 1) / 2
            z_scores.append((u - m * n / 2) / np.sqrt(m * n * (m + n + 1) / 12))
            weights.append(n)
    return np.average(z_scores, weights=weights)


def compute_fid(real, generated):
    """Return the Fréchet distance between two feature matrices (Heusel et al., 2017)."""
    real_covariance = np.cov(real, rowvar=False)
    generated_covariance = np.cov(generated, rowvar=False)
    roots = np.sqrt(np.linalg.eigvals(real_covariance @ generated_covariance).real.clip(min=0))
    mean_difference = real.mean(axis=0) - generated.mean(axis=0)
    trace = np.trace(real_covariance + generated_covariance)
    return mean_difference @ mean_difference + trace - 2 * roots.sum()


def find_nearest(queries, targets, skip_count=0):
    """Return the distance and index of each query's nearest target after the first `skip_count`."""
    results = [
        torch.cdist(batch, torch.from_numpy(targets)).topk(skip_count + 1, largest=False)
        for batch in torch.from_numpy(queries).split(512)
    ]
    distances = torch.cat([result.values[:, -1] for result in results])
    indices = torch.cat([result.indices[:, -1] for result in results])
    return distances.numpy(), indices.numpy()
