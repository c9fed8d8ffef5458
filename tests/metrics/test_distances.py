import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ganaudit.metrics import distances
from ganaudit.metrics.distances import (
    BucketedMinima,
    compute_symmetric_product,
    find_smallest_values,
)
from ganaudit.metrics.feature_set import FeatureSet
from ganaudit.metrics.pairwise import PairwiseStatistics
from ganaudit.metrics.registry import compute_metrics, compute_pairwise_metrics
from ganaudit.runtime.errors import ResourceError


@given(
    st.sampled_from([3, 80, 129, 203, 256]), st.integers(1, 5), st.booleans(), st.integers(2, 999)
)
def test_find_smallest_is_exact_with_ties(width, k, transposed, level_count):
    values = torch.randint(
        level_count, (width, width), generator=torch.Generator().manual_seed(k)
    ).float()
    values = (values.T if transposed else values).reciprocal()  # some are infinite
    actual, columns = find_smallest_values(values, k)
    assert torch.equal(actual, values.sort(dim=1).values[:, :k])
    assert torch.equal(values.gather(1, columns), actual)


@given(st.sampled_from([1, 255, 257, 600]), st.booleans())
def test_symmetric_product_equals_plain_product(size, triangular):
    left = torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left = left.tril() if triangular else left
    assert torch.allclose(compute_symmetric_product(left, left, triangular), left.T @ left)


@given(st.integers(1, 70), st.integers(1, 70), st.booleans(), st.integers(2, 99))
def test_bucketed_minima_find_nearest_and_all_entries_within_radius(
    height, width, transposed, level_count
):
    generator = torch.Generator().manual_seed(level_count)
    values = torch.randint(level_count, (height, width), generator=generator).float()
    values = values.T if transposed else values
    radii = values[:, 0] / 2
    minima, columns = BucketedMinima(values).find_row_minima(torch.zeros(len(values)))
    assert torch.equal(minima, values.amin(dim=1))
    assert torch.equal(values[range(len(values)), columns], minima)
    actual = torch.zeros_like(values)
    for rows, columns, pair_distances in BucketedMinima(values).find_pairs_within_radii(radii):
        actual.index_put_((rows, columns), pair_distances + 1, accumulate=True)
    assert torch.equal(actual, (values + 1) * (values <= radii[:, None]))


@pytest.mark.parametrize("offset", [0, 5])
def test_dot_product_error_is_relative_to_row_norms(offset):
    rng = np.random.default_rng(0)
    features = (rng.standard_normal((203, 2048)) + offset).clip(min=0)
    features *= rng.choice([0, 1e-3, 1, 1e3], (203, 1))
    left, right = torch.tensor(features).float(), torch.tensor(features[:2:-1].copy()).float()
    for a, b in [(left, right), (right, left)]:
        error = (distances.compute_dot_products(a, b, False) - a.double() @ b.double().T).abs()
        assert (error <= 1.5e-6 * a.norm(dim=1)[:, None] * b.norm(dim=1)).all()


def test_rounding_does_not_separate_duplicate_images():
    distinct = np.random.default_rng(0).random((100, 2048), np.float32)
    actual = PairwiseStatistics(
        FeatureSet(np.tile(distinct, (3, 1))), FeatureSet(distinct[:10].repeat(20, axis=0))
    )
    assert (actual.compute_precision().value, actual.compute_recall().value) == (1, 0.1)
    assert actual.compute_concentration().value == pytest.approx(10)


def limit_tile_memory(monkeypatch, max_pair_count):
    """Fail on each pass's second oversized tile, so that partial sums must be discarded."""
    original, oversized_tiles = distances._convert_products_to_distances, []

    def convert_or_fail(products, *arguments):
        if products.numel() > max_pair_count:
            oversized_tiles.append(products.shape)
            if not max_pair_count or len(oversized_tiles) % 2 == 0:
                raise torch.OutOfMemoryError
        return original(products, *arguments)

    monkeypatch.setattr(distances, "_convert_products_to_distances", convert_or_fail)
    return oversized_tiles


def test_out_of_memory_halves_tile_size_and_preserves_results(monkeypatch):
    real, generated = np.random.default_rng(0).standard_normal((2, 2100, 8), np.float32)

    def compute_estimates():
        return compute_pairwise_metrics(
            PairwiseStatistics(FeatureSet(real, np.arange(2100) // 3), FeatureSet(generated))
        )

    expected, oversized_tiles = compute_estimates(), limit_tile_memory(monkeypatch, 500**2)
    for name, actual in compute_estimates().items():
        assert actual.model_dump() == pytest.approx(expected[name].model_dump(), rel=1e-4, abs=1e-6)
    assert len(oversized_tiles) == 2 * 2 * 3  # tiles per attempt, tile sizes, passes


def test_out_of_memory_at_minimum_tile_size_suggests_cpu(monkeypatch):
    limit_tile_memory(monkeypatch, 0)
    with pytest.raises(ResourceError, match="--device cpu"):
        FeatureSet(np.eye(9, dtype=np.float32))


@pytest.fixture
def tf32_enabled():
    matmul = torch.backends.cuda.matmul
    previous_precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = previous_precision


def test_products_ignore_callers_tf32_setting(tf32_enabled):
    precisions = set()

    class PrecisionRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("matmul", "mm", "addmm_") and args[0].dtype == torch.float32:
                precisions.add(torch.backends.cuda.matmul.fp32_precision)
            return function(*args, **(kwargs or {}))

    with PrecisionRecorder():
        compute_metrics(
            *map(FeatureSet, np.random.default_rng(0).standard_normal((2, 50, 8), np.float32))
        )
    assert precisions == {"ieee"}
