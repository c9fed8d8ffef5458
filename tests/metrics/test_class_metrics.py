import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

from ganaudit.metrics.class_metrics import (
    assign_clusters,
    compute_class_balance,
    estimate_class_proportions,
    fit_cluster_centers,
)

CLASS_MEANS = np.array([0, 1.5, 6])  # the first two classes overlap


def simulate_classifier(rng, shares, count, confidence=1):
    labels = rng.choice(3, count, p=shares)
    points = CLASS_MEANS[labels] + rng.standard_normal(count)
    return softmax(-confidence * (points[:, None] - CLASS_MEANS) ** 2 / 2, axis=1), labels


@pytest.mark.parametrize("confidence", [1, 3])
def test_dropped_class_is_detected_despite_confusion_with_similar_class(confidence):
    rng = np.random.default_rng(0)
    samples, _ = simulate_classifier(rng, [0, 0.6, 0.4], 4000, confidence)
    shares = estimate_class_proportions(
        samples, *simulate_classifier(rng, [1 / 3] * 3, 4000, confidence)
    )
    assert (samples.argmax(axis=1) == 0).mean() > 0.1
    assert shares.values == pytest.approx([0, 0.6, 0.4], abs=0.03)


def test_share_standard_errors_match_standard_deviation_over_draws():
    rng = np.random.default_rng(0)
    draws = [
        estimate_class_proportions(
            simulate_classifier(rng, [0.1, 0.5, 0.4], 1000)[0], *simulate_classifier(rng, None, 600)
        )
        for _ in range(300)
    ]
    standard_deviations = np.std([shares.values for shares in draws], axis=0)
    assert np.mean([shares.standard_errors for shares in draws], axis=0) == pytest.approx(
        standard_deviations, rel=0.15
    )


def test_class_without_real_images_has_infinite_standard_error():
    rng = np.random.default_rng(0)
    shares = estimate_class_proportions(
        simulate_classifier(rng, None, 500)[0], *simulate_classifier(rng, [0.5, 0.5, 0], 500)
    )
    assert list(np.isfinite(shares.standard_errors)) == [True, True, False]


def test_effective_class_count_and_divergence_match_scipy():
    clusters, real = np.repeat(range(3), [100, 300, 600]), np.array([0.5, 0.3, 0.2])
    probabilities = np.eye(3)[clusters]
    effective, divergence = compute_class_balance(
        estimate_class_proportions(probabilities, probabilities, clusters), real
    )
    assert effective.value == pytest.approx(np.exp(stats.entropy([1, 3, 6])))
    assert divergence.value == pytest.approx(jensenshannon([1, 3, 6], real) ** 2)


def test_fit_cluster_centers_merges_small_clusters():
    points = np.repeat([0.0, 10, 100], [300, 200, 3])[:, None]
    assert list(np.bincount(assign_clusters(points, fit_cluster_centers(points, 3)))) == [300, 203]
