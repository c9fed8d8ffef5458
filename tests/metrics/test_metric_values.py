import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prdc import compute_prdc
from scipy import linalg, stats
from scipy.spatial.distance import cdist
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

from ganaudit import AuditError
from ganaudit.metrics.feature_set import FeatureSet, FittedGaussian
from ganaudit.metrics.fid import compute_fid
from ganaudit.metrics.inception_score import compute_inception_score
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.registry import compute_metrics, compute_pairwise_metrics


def draw_features(count, dimensions=16, seed=0, shift=0.0, scale=1.0):
    features = np.random.default_rng(seed).standard_normal((count, dimensions))
    return (features * scale + shift).astype(np.float32)


def estimate_fid(real, generated):
    return compute_fid(*(FittedGaussian(torch.from_numpy(x)) for x in (real, generated)))


def compute_pairwise_values(real, generated):
    actual = compute_pairwise_metrics(PairwiseStatistics(FeatureSet(real), FeatureSet(generated)))
    return {name: estimate.value for name, estimate in actual.items()}


# More than one tile each way, of unequal sizes, and more dimensions than one band of a covariance.
MIXING = draw_features(12, 300, seed=9) / 3
REAL = draw_features(2300, 12, seed=1) @ MIXING + draw_features(2300, 300, seed=2, scale=0.1)
GENERATED = draw_features(2100, 12, 3, shift=0.3, scale=0.9) @ MIXING + draw_features(
    2100, 300, 4, scale=0.1
)


def test_fid_matches_torch_fidelity():
    statistics = (
        metric_fid.fid_features_to_statistics(torch.from_numpy(x)) for x in (REAL, GENERATED)
    )
    [expected] = metric_fid.fid_statistics_to_metric(*statistics, False).values()
    assert estimate_fid(REAL, GENERATED).value == pytest.approx(expected, rel=1e-6)


def test_knn_metrics_match_torch_fidelity_and_prdc():
    actual = compute_pairwise_values(REAL, GENERATED)
    reference = metric_prc.calculate_precision_recall_full(
        *map(torch.from_numpy, (GENERATED, REAL))
    )
    prdc_k3, prdc_k5 = compute_prdc(REAL, GENERATED, 3), compute_prdc(REAL, GENERATED, 5)
    assert (actual["precision"], actual["recall"]) == pytest.approx(reference, abs=1e-3)
    for name, expected in [
        ("precision", prdc_k3),
        ("recall", prdc_k3),
        ("density", prdc_k5),
        ("coverage", prdc_k5),
    ]:
        assert actual[name] == pytest.approx(expected[name], abs=1e-3)


@pytest.mark.parametrize("count", [50, 2100])
def test_kid_is_the_complete_unbiased_estimator_at_any_size(count):
    real, generated = REAL[:count], GENERATED[:count]
    expected = metric_kid.kernel_mmd(real.astype(float), generated.astype(float))
    assert compute_pairwise_values(real, generated)["kid"] == pytest.approx(expected, abs=1e-6)


def test_concentration_is_exponential_of_nearest_neighbor_entropy():
    counts = np.bincount(cdist(GENERATED, REAL).argmin(axis=1))
    expected = np.exp(stats.entropy(counts))
    assert compute_pairwise_values(REAL, GENERATED)["concentration"] == pytest.approx(
        expected, rel=1e-3
    )


def test_fid_matches_closed_form_for_non_commuting_covariances():
    first, second = np.array([[2, 1], [1, 1.0]]), np.array([[1, -0.5], [-0.5, 3]])
    whitened = draw_features(500, 2).astype(float)
    whitened = (whitened - whitened.mean(0)) @ linalg.inv(linalg.cholesky(np.cov(whitened.T)))
    real, generated = whitened @ linalg.cholesky(first), whitened @ linalg.cholesky(second) + [3, 4]
    product = first @ second  # for 2 x 2 matrices, tr sqrt(M) = sqrt(tr M + 2 sqrt(det M))
    root = np.sqrt(product.trace() + 2 * np.sqrt(linalg.det(product)))
    assert estimate_fid(real, generated).value == pytest.approx(25 + 3 + 4 - 2 * root, rel=1e-9)


def test_fid_with_fewer_images_than_dimensions_matches_nuclear_norm_form():
    real, generated = draw_features(200, 2048), draw_features(150, 2048, seed=1)
    a, b = ((x - x.mean(0, dtype=float)) / np.sqrt(len(x) - 1) for x in (real, generated))
    shift = real.mean(0, dtype=float) - generated.mean(0, dtype=float)
    expected = shift @ shift + (a**2).sum() + (b**2).sum() - 2 * linalg.svdvals(a @ b.T).sum()
    assert estimate_fid(real, generated).value == pytest.approx(expected, rel=1e-6)


@given(st.integers(6, 80), st.integers(1, 60), st.integers(0, 9))
def test_identical_sets_have_zero_fid_and_full_precision_and_recall(count, dimensions, seed):
    features = draw_features(count, dimensions, seed, shift=1)
    features[:, 1::3] = 0  # constant features make the covariance singular
    actual = compute_pairwise_values(features, features.copy())
    assert 0 <= estimate_fid(features, features).value < 1e-6
    assert actual["precision"] == actual["recall"] == 1


@given(st.integers(6, 60), st.integers(6, 60), st.integers(0, 9))
def test_swapping_sets_swaps_precision_and_recall_and_preserves_distances(n, m, seed):
    first, second = draw_features(n, 8, seed), draw_features(m, 8, seed + 10, shift=0.5)
    forward, backward = (
        compute_pairwise_values(first, second),
        compute_pairwise_values(second, first),
    )
    assert (forward["precision"], forward["recall"]) == (backward["recall"], backward["precision"])
    assert forward["kid"] == pytest.approx(backward["kid"], abs=1e-5)
    assert estimate_fid(first, second).value == pytest.approx(
        estimate_fid(second, first).value, rel=1e-5
    )


@pytest.mark.parametrize("count", [0, 1, 5])
def test_feature_set_rejects_too_few_images(count):
    with pytest.raises(AuditError, match="at least 6"):
        FeatureSet(draw_features(count))


def test_kid_of_one_distribution_is_near_zero_and_may_be_negative():
    estimates = [
        PairwiseStatistics(
            FeatureSet(draw_features(100, seed=s)), FeatureSet(draw_features(100, seed=s + 50))
        ).compute_kid()
        for s in range(20)
    ]
    assert min(kid.value for kid in estimates) < 0 < max(kid.value for kid in estimates)
    assert sum(kid.low < 0 < kid.high for kid in estimates) >= 17


def test_collapsed_samples_have_high_precision_and_low_recall():
    actual = compute_pairwise_values(draw_features(500), draw_features(500, seed=1, scale=0.2))
    assert actual["precision"] > 0.95
    assert actual["recall"] < 0.05


def test_overdispersed_samples_inflate_only_recall():
    actual = compute_pairwise_values(draw_features(500), draw_features(500, seed=1, scale=3))
    assert actual["recall"] > 0.95
    assert max(actual["precision"], actual["density"], actual["coverage"]) < 0.05


def test_balls_of_duplicate_images_contain_only_their_duplicates():
    real = draw_features(200, 300, shift=2)
    actual = compute_pairwise_values(real, real[:10].repeat(20, axis=0))
    assert (actual["precision"], actual["recall"]) == (1, 10 / 200)
    assert actual["concentration"] == pytest.approx(10)


def test_constant_samples_give_finite_metrics():
    constant = np.ones((50, 16), np.float32)
    for real in (draw_features(50), constant.copy()):
        assert (
            compute_metrics(FeatureSet(real), FeatureSet(constant)).metrics["concentration"].value
            == 1
        )


def test_fid_standard_error_is_calibrated_with_more_features_than_images():
    def draw_correlated_features(seed, shift):
        return draw_features(150, 12, seed, shift) @ np.tile(MIXING, 2) + draw_features(
            150, 600, seed + 1, scale=0.5
        )

    actual = [
        estimate_fid(
            draw_correlated_features(4 * seed, 0), draw_correlated_features(4 * seed + 2, 0.3)
        )
        for seed in range(40)
    ]
    assert 0.75 < np.mean([fid.se for fid in actual]) / np.std([fid.value for fid in actual]) < 1.6


def test_images_of_one_group_are_not_neighbors_and_do_not_narrow_intervals():
    frames, generated = draw_features(100).repeat(8, axis=0), FeatureSet(draw_features(300, seed=1))
    grouped = PairwiseStatistics(FeatureSet(frames, np.arange(800) // 8), generated)
    ungrouped = PairwiseStatistics(FeatureSet(frames), generated)
    assert ungrouped.compute_precision().value == 0 < 0.4 < grouped.compute_precision().value
    one_frame_each = PairwiseStatistics(FeatureSet(frames[::8]), generated)
    assert grouped.compute_recall().se == pytest.approx(one_frame_each.compute_recall().se)


@pytest.mark.parametrize(
    "metric", ["fid", "kid", "precision", "recall", "density", "coverage", "concentration", "mind"]
)
def test_standard_errors_match_standard_deviation_over_independent_draws(
    metric, repeated_estimates
):
    values, errors = np.array(
        [(result[metric].value, result[metric].se) for result in repeated_estimates]
    ).T
    assert 0.75 < errors.mean() / values.std() < 1.5


@pytest.fixture(scope="module")
def repeated_estimates():
    pairs = (
        (draw_features(250, 8, seed), draw_features(250, 8, 1000 + seed, shift=0.5))
        for seed in range(100)
    )
    return [
        compute_metrics(FeatureSet(real), FeatureSet(generated)).metrics
        for real, generated in pairs
    ]


def test_mind_and_two_sample_classifier_match_closed_forms_on_gaussians():
    distance, dimensions = 2.0, 8
    real, generated = (
        draw_features(4000, dimensions),
        draw_features(3000, dimensions, 1, distance / dimensions**0.5),
    )
    actual = compute_metrics(FeatureSet(real), FeatureSet(generated))
    divergence = np.log(2) - stats.norm(distance**2 / 2, distance).expect(
        lambda x: np.logaddexp(0, -x)
    )
    assert actual.metrics["mind"].value == pytest.approx(3 * distance**2, rel=0.15)
    assert actual.metrics["critic_accuracy"].value == pytest.approx(
        stats.norm.cdf(distance / 2), abs=0.015
    )
    assert actual.metrics["critic_js"].value == pytest.approx(divergence, abs=0.02)
    log_ratio = distance * generated.sum(axis=1) / dimensions**0.5 - distance**2 / 2
    assert np.abs(actual.log_density_ratios - log_ratio).mean() < 0.25


def test_mind_increases_where_classifier_accuracy_saturates():
    near, far = (
        compute_metrics(
            FeatureSet(draw_features(300)), FeatureSet(draw_features(300, 16, 1, s))
        ).metrics
        for s in (3, 6)
    )
    assert near["critic_accuracy"].value == far["critic_accuracy"].value == 1
    assert far["mind"].value == pytest.approx(4 * near["mind"].value, rel=0.05)


def test_overfitted_classifier_scores_chance_on_one_distribution():
    actual = compute_metrics(
        FeatureSet(draw_features(300, 500)), FeatureSet(draw_features(300, 500, seed=1))
    ).metrics
    assert actual["critic_accuracy"].value == pytest.approx(0.5, abs=0.06)
    assert actual["critic_js"].value < 0.01


def test_inception_score_matches_torch_fidelity_with_one_split():
    logits = draw_features(500, 20, scale=3)
    reference = metric_isc.isc_features_to_metric(torch.from_numpy(logits), splits=1)
    assert compute_inception_score(logits).value == pytest.approx(reference["inception_score_mean"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_pairwise_statistics_of_50000_images_allocate_no_full_matrix():
    script = """
import numpy as np
from ganaudit.metrics.feature_set import FeatureSet
from ganaudit.metrics.pairwise import PairwiseStatistics
real, generated = np.random.default_rng(0).standard_normal((2, 50_000, 4), np.float32)
print(PairwiseStatistics(FeatureSet(real), FeatureSet(generated)).compute_coverage().value)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    coverage, kilobytes = subprocess.check_output([sys.executable, "-c", script]).split()
    assert float(coverage) == pytest.approx(1 - 2**-5, abs=0.005)
    assert int(kilobytes) < 1.5 * 2**20  # the matrix alone would take 9.3 GiB


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_last_gpu_matches_cpu():
    gpu = torch.device("cuda", torch.cuda.device_count() - 1)
    actual = compute_metrics(
        FeatureSet(REAL, device=gpu), FeatureSet(GENERATED, device=gpu)
    ).metrics
    for name, expected in compute_metrics(FeatureSet(REAL), FeatureSet(GENERATED)).metrics.items():
        assert actual[name].value == pytest.approx(expected.value, abs=expected.se / 4)
