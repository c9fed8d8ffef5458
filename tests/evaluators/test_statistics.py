from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ganaudit.evaluators import statistics
from ganaudit.evaluators.statistics import read_statistics
from ganaudit.metrics.feature_set import FeatureMoments, FittedGaussian
from ganaudit.metrics.fid import compute_fid
from ganaudit.runtime.errors import AuditError

CPU = torch.device("cpu")


def load_moments(mu, sigma, **extra_arrays):
    np.savez_compressed("stats.npz", mu=mu, sigma=sigma, **extra_arrays)
    return read_statistics(Path("stats.npz"), CPU).moments


@given(st.integers(2, 1200), st.integers(1, 400), st.sampled_from([0, 1e4]))
def test_streamed_moments_match_numpy_for_any_batch_size(count, batch_size, offset):
    points = (np.random.default_rng(count).normal(size=(count, 5)) + offset).astype(np.float32)
    tensor = torch.from_numpy(points)
    moments = FeatureMoments.from_batches(tensor.split(batch_size), count)
    np.testing.assert_allclose(moments.mean, points.mean(axis=0, dtype=float), atol=1e-12)
    np.testing.assert_allclose(moments.covariance, np.cov(points, rowvar=False), atol=1e-10)
    np.testing.assert_allclose(moments.probes, FittedGaussian(tensor).probes, atol=1e-9)


def test_fid_of_two_statistics_files_matches_the_closed_form_and_has_no_interval():
    """In two dimensions, tr √M = √(tr M + 2 √det M)."""
    first, second = np.array([[2, 1], [1, 3.0]]), np.array([[1, -0.5], [-0.5, 4]])
    trace_of_root = np.sqrt(np.trace(first @ second) + 2 * np.sqrt(np.linalg.det(first @ second)))
    fid = compute_fid(load_moments([0, 0], first), load_moments([3, 4], second))
    assert fid.value == pytest.approx(25 + 5 + 5 - 2 * trace_of_root, rel=1e-12)
    assert (fid.low, fid.high, fid.se) == (fid.value, fid.value, 0)


@pytest.mark.parametrize("dtype", ["f8", "f4", ">f8"])
def test_rank_deficient_statistics_give_the_fid_of_their_images(dtype):
    rng = np.random.default_rng(0)
    real, samples = (rng.exponential(size=(count, 300)) for count in (40, 60))
    fitted = [FittedGaussian(torch.from_numpy(points)) for points in (real, samples)]
    file_moments = load_moments(
        real.mean(0).astype(dtype), np.cov(real, rowvar=False).astype(dtype)
    )
    expected = compute_fid(*fitted)
    for actual in (compute_fid(file_moments, fitted[1]), compute_fid(fitted[1], file_moments)):
        assert actual.value == pytest.approx(expected.value, rel=1e-3)
        assert 0 < actual.se < expected.se


def test_standard_error_against_statistics_matches_the_sampling_spread():
    rng = np.random.default_rng(0)
    real = load_moments(np.zeros(8), np.eye(8))
    draws = (torch.from_numpy(rng.exponential(size=(400, 8))) for _ in range(200))
    estimates = [compute_fid(real, FittedGaussian(points)) for points in draws]
    sampling_std = np.std([estimate.value for estimate in estimates])
    assert np.mean([estimate.se for estimate in estimates]) == pytest.approx(sampling_std, rel=0.15)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"sigma": np.ones(3)}, "the full covariance matrix"),
        ({"mu": np.zeros(0), "sigma": np.zeros((0, 0))}, "the full covariance matrix"),
        ({"mu": [0, np.nan, 0]}, "NaN or infinity"),
        ({"sigma": np.tril(np.ones((3, 3)))}, "not a covariance matrix"),
        ({"sigma": np.diag([1, 1, -0.1])}, "not a covariance matrix"),
        ({"sigma": np.eye(3) * 1j}, "cannot be read"),
        ({"mu": np.array([{}, {}, {}])}, "cannot be read"),
        ({"ganaudit": '{"count": 3}'}, "evaluator: Field required"),
    ],
)
def test_invalid_statistics_file_is_rejected(arrays, message):
    with pytest.raises(AuditError, match=f"stats.npz.*{message}"):
        load_moments(**{"mu": np.zeros(3), "sigma": np.eye(3), **arrays})


def test_oversized_file_is_rejected_before_loading(monkeypatch):
    monkeypatch.setitem(statistics._MAX_ARRAY_BYTES, "sigma", 1000)
    monkeypatch.delattr(np, "load")
    with pytest.raises(AuditError, match=r"above the limit .* at most 16,384 features"):
        load_moments(np.zeros(20), np.eye(20))
