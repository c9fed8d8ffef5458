"""A set of feature vectors, with the statistics that depend on that set alone.

The holdout is compared with many sets of samples, so its k-NN radii, kernel sums, moments and
projections are computed once and reused.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from math import sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ganaudit.metrics.base import estimate_variance_of_mean
from ganaudit.metrics.distances import (
    choose_tile_size,
    compute_squared_norms,
    compute_symmetric_product,
    estimate_kernel_noise,
    find_smallest_values,
    iterate_tiles,
)
from ganaudit.runtime.arrays import Array, FeatureMatrix
from ganaudit.runtime.devices import CPU, handle_out_of_memory, use_full_float32
from ganaudit.runtime.errors import DataError

PRECISION_RECALL_K = 3
DENSITY_COVERAGE_K = 5
MIN_IMAGE_COUNT = DENSITY_COVERAGE_K + 1

# The rounding error of a squared distance from a float32 matrix product, relative to the squared
# norm. Smaller differences are ties; otherwise rounding would decide results for duplicate images.
_TIE_TOLERANCE = 4e-6
_PROBE_COUNT = 500  # images per set whose influence gives the standard error of FID
_BLOCK_WIDTH = 256  # feature dimensions per block of a covariance matrix
_PROJECTION_COUNT = 256

NamedArrays = dict[str, Array]
# `cache(name, inputs, compute)` returns `compute()`, or the stored result for that name and inputs.
# The caller supplies it, because this package accesses no files.
ArrayCache = Callable[[str, object, Callable[[], NamedArrays]], NamedArrays]


def compute_uncached_arrays(
    name: str, inputs: object, compute: Callable[[], NamedArrays]
) -> NamedArrays:
    """Return `compute()`, ignoring `name` and `inputs`. This is the no-op `ArrayCache`."""
    return compute()


class FeatureSet:
    """One evaluator's features of a set of images.

    Pairs of images from the same group are excluded from the k-NN radii and from the kernel sums.

    Args:
        features: Shape (image_count, feature_count).
        groups: Each image's group, such as a patient or video, or None if all are independent.
        device: The device that stores the features and computes the statistics.
        cache: The cache for the neighbor search and the moments.

    Attributes:
        group_ids: The groups as consecutive integers; one per image if `groups` is None.
        partner_counts: For each image, the number of images outside its group.
        tie_tolerance: For each image, the rounding error of its squared distances.
        squared_radii: The squared distances to each image's nearest neighbors, ascending. Shape
            (image_count, DENSITY_COVERAGE_K).
        neighbor_indices: The indices of those neighbors.
        kernel_sums: Each image's sum of KID kernel values over the images outside its group.
        kernel_noise: See `estimate_kernel_noise`.

    Raises:
        DataError: If any image has fewer than `DENSITY_COVERAGE_K` images outside its group.
        ResourceError: If the GPU runs out of memory.
    """

    @handle_out_of_memory("store the features")
    def __init__(
        self,
        features: FeatureMatrix,
        groups: Array | None = None,
        device: torch.device = CPU,
        cache: ArrayCache = compute_uncached_arrays,
    ) -> None:
        count = len(features)
        _, group_ids, group_sizes = np.unique(
            np.arange(count) if groups is None else groups, return_inverse=True, return_counts=True
        )
        if count < MIN_IMAGE_COUNT or count - group_sizes.max() < DENSITY_COVERAGE_K:
            raise DataError(
                f"Cannot compute metrics on {count} images. Provide at least {MIN_IMAGE_COUNT} "
                f"images, with at least {DENSITY_COVERAGE_K} outside the largest group."
            )
        self.features = torch.from_numpy(np.require(features, np.float32, "W")).to(device)
        self.groups = groups
        self.group_ids = torch.from_numpy(group_ids).to(device)
        self.partner_counts = count - group_sizes[group_ids]
        self.tie_tolerance = _TIE_TOLERANCE * compute_squared_norms(self.features)
        self._cache = cache

        arrays = cache(
            "neighbors",
            (self.features, groups),
            lambda: choose_tile_size(self.features).run_with_retry(self._scan_pairs),
        )
        self.squared_radii = torch.from_numpy(arrays["squared_radii"]).to(device)
        self.neighbor_indices = torch.from_numpy(arrays["neighbor_indices"]).to(device)
        self.kernel_sums = torch.from_numpy(arrays["kernel_sums"]).to(device)
        self.kernel_noise = float(arrays["kernel_noise"])

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def gaussian(self) -> FittedGaussian:
        return FittedGaussian(self.features, self.groups, self._cache)

    @cached_property
    def projections(self) -> SortedProjections:
        return SortedProjections.from_features(self.features)

    def _scan_pairs(self, tile_size: int) -> NamedArrays:
        """Return the nearest neighbors and kernel sums, from one pass in tiles of `tile_size`."""
        radii = self.features.new_full((len(self), DENSITY_COVERAGE_K), torch.inf)
        neighbors = torch.zeros_like(radii, dtype=torch.long)
        kernel_sums = torch.zeros_like(self.tie_tolerance, dtype=torch.float64)

        def accumulate_tile(rows: slice, columns: slice, distances: Tensor, sums: Tensor) -> None:
            kernel_sums[rows] += sums
            tile_radii, tile_neighbors = find_smallest_values(distances, DENSITY_COVERAGE_K)
            merged_radii = torch.cat([radii[rows], tile_radii], dim=1)
            merged_neighbors = torch.cat([neighbors[rows], tile_neighbors + columns.start], dim=1)
            radii[rows], selected = merged_radii.topk(DENSITY_COVERAGE_K, largest=False)
            neighbors[rows] = merged_neighbors.gather(1, selected)

        for tile in iterate_tiles(self.features, self.features, tile_size, self.group_ids):
            accumulate_tile(tile.rows, tile.columns, tile.distances, tile.row_kernel_sums)
            if tile.rows != tile.columns:
                accumulate_tile(tile.columns, tile.rows, tile.distances.T, tile.column_kernel_sums)
        kernel_noise = estimate_kernel_noise(self.features, self.features, self.group_ids)
        return {
            "squared_radii": radii.clamp_(min=0).cpu().numpy(),
            "neighbor_indices": neighbors.cpu().numpy(),
            "kernel_sums": kernel_sums.cpu().numpy(),
            "kernel_noise": np.array(kernel_noise),
        }


class FeatureMoments:
    """The float64 mean and covariance of a feature set.

    Attributes:
        mean: Shape (feature_count,).
        covariance: Shape (feature_count, feature_count).
        count: The number of images, if known.
        probes: A subsample of the centered features, from which FID's standard error is estimated.
            Moments loaded from a statistics file have none, and contribute no variance.
        groups: Each probe's group ID, or None if the images are independent.
    """

    def __init__(self, mean: Tensor, covariance: Tensor, count: int | None = None) -> None:
        self.mean = mean
        self.covariance = covariance
        self.count = count
        self.probes = mean.new_empty(0, len(mean))
        self.groups: Array | None = None

    @classmethod
    @handle_out_of_memory("compute the covariance")
    def from_batches(cls, batches: Iterable[Tensor], count: int) -> FeatureMoments:
        """Return the moments of the `count` feature vectors in `batches`, consumed lazily."""
        remaining_batches = iter(batches)
        first_batch = next(remaining_batches)
        # Summing about a point near the mean avoids cancellation when the mean is subtracted.
        origin = first_batch.mean(dim=0, dtype=torch.float64)
        total = torch.zeros_like(origin)
        scatter_matrix = origin.new_zeros(len(origin), len(origin))
        probes = []
        probe_stride = max(1, count // _PROBE_COUNT)
        offset = 0
        for batch in chain([first_batch], remaining_batches):
            shifted = batch.to(torch.float64, copy=True).sub_(origin)
            total += shifted.sum(dim=0)
            scatter_matrix += compute_symmetric_product(shifted, shifted)
            probes.append(shifted[-offset % probe_stride :: probe_stride].clone())
            offset += len(batch)
        shifted_mean = total / count
        covariance = scatter_matrix.addr_(total, -shifted_mean).div_(count - 1)
        moments = cls(origin + shifted_mean, covariance, count)
        moments.probes = torch.cat(probes) - shifted_mean
        return moments

    @cached_property
    def factor(self) -> CovarianceFactor:
        return CovarianceFactor.from_covariance(self.covariance, self.count)

    @cached_property
    def block_factors(self) -> list[tuple[slice, CovarianceFactor]]:
        """The range and the factor of each diagonal block of the covariance."""
        factors = []
        for start in range(0, len(self.mean), _BLOCK_WIDTH):
            block = slice(start, start + _BLOCK_WIDTH)
            covariance = self.covariance[block, block]
            factors.append((block, CovarianceFactor.from_covariance(covariance, self.count)))
        return factors

    def estimate_variance(self, influences: Tensor) -> float:
        """Return the variance that this set adds to a statistic, from the probes' `influences`."""
        if not (self.count and len(influences)):
            return 0
        probe_variance = estimate_variance_of_mean(influences.cpu().numpy(), self.groups)
        return probe_variance * len(influences) / self.count


class FittedGaussian(FeatureMoments):
    """The moments of features that are in memory, computed through an `ArrayCache`.

    Args:
        features: Shape (image_count, feature_count).
        groups: Each image's group ID. If given, every image is a probe.
        cache: The cache for the moments and the covariance factor.
    """

    @handle_out_of_memory("compute the covariance")
    def __init__(
        self,
        features: Tensor,
        groups: Array | None = None,
        cache: ArrayCache = compute_uncached_arrays,
    ) -> None:
        def compute_moments(batch_size: int) -> NamedArrays:
            moments = FeatureMoments.from_batches(features.split(batch_size), len(features))
            return {
                "mean": moments.mean.cpu().numpy(),
                "covariance": moments.covariance.cpu().numpy(),
                "probes": moments.probes.cpu().numpy(),
            }

        self._features = features
        self._cache = cache
        tensors = self._get_or_compute_tensors(
            "moments", lambda: choose_tile_size(features).run_with_retry(compute_moments)
        )
        super().__init__(tensors["mean"], tensors["covariance"], len(features))
        self.probes = tensors["probes"] if groups is None else features - self.mean
        self.groups = groups

    @cached_property
    def factor(self) -> CovarianceFactor:
        image_count = len(self._features)
        if image_count <= len(self.mean):  # the centered features are already a narrow factor
            matrix = (self._features - self.mean).T / sqrt(image_count - 1)
            return CovarianceFactor(matrix=matrix, is_triangular=False)

        def compute_factor() -> NamedArrays:
            matrix, is_triangular = CovarianceFactor.from_covariance(self.covariance, self.count)
            return {"matrix": matrix.cpu().numpy(), "is_triangular": np.array(is_triangular)}

        tensors = self._get_or_compute_tensors("factor", compute_factor)
        return CovarianceFactor(
            matrix=tensors["matrix"], is_triangular=bool(tensors["is_triangular"])
        )

    def _get_or_compute_tensors(
        self, name: str, compute: Callable[[], NamedArrays]
    ) -> dict[str, Tensor]:
        arrays = self._cache(name, self._features, compute)
        device = self._features.device
        return {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


class CovarianceFactor(NamedTuple):
    """A matrix F such that F Fᵀ is a given covariance matrix."""

    matrix: Tensor
    is_triangular: bool

    @classmethod
    def from_covariance(cls, covariance: Tensor, count: int | None) -> CovarianceFactor:
        """Return the Cholesky factor, or the scaled eigenvectors if `covariance` is singular.

        Args:
            covariance: Shape (feature_count, feature_count).
            count: The number of images, if known. Up to `feature_count`, the matrix is singular.
        """
        if count is None or count > len(covariance):
            lower, error_code = torch.linalg.cholesky_ex(covariance)
            if not error_code:
                return cls(matrix=lower, is_triangular=True)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        is_significant = is_above_rounding_error(eigenvalues)
        matrix = eigenvectors[:, is_significant] * eigenvalues[is_significant].sqrt()
        return cls(matrix=matrix, is_triangular=False)

    def compute_congruence(self, covariance: Tensor) -> Tensor:
        """Return Fᵀ S F for S = `covariance`. A triangular F needs only the lower half of S F."""
        if not self.is_triangular:
            return compute_symmetric_product(self.matrix, covariance @ self.matrix)
        product = torch.zeros_like(covariance)
        for start in range(0, len(covariance), _BLOCK_WIDTH):
            block = slice(start, start + _BLOCK_WIDTH)
            product[start:, block] = covariance[start:, start:] @ self.matrix[start:, block]
        return compute_symmetric_product(self.matrix, product, is_triangular=True)

    def whiten_features(self, features: Tensor) -> Tensor:
        """Return F⁺x for each row x of `features`. F must be triangular or column-orthogonal."""
        if not self.is_triangular:
            return features @ self.matrix / self.matrix.square().sum(dim=0)
        whitened: Tensor = torch.linalg.solve_triangular(self.matrix, features.T, upper=False).T
        return whitened


def is_above_rounding_error(eigenvalues: Tensor) -> Tensor:
    """Return a mask of the float64 `eigenvalues` that are numerically positive."""
    return eigenvalues > 1e-15 * eigenvalues.abs().sum()


class SortedProjections(NamedTuple):
    """Features projected onto fixed random unit directions, for sliced Wasserstein distances.

    Attributes:
        values: Shape (direction_count, image_count), ascending in each row.
        image_indices: The index of the image that each value belongs to.
    """

    values: Tensor
    image_indices: Tensor

    @classmethod
    def from_features(cls, features: Tensor) -> SortedProjections:
        generator = torch.Generator().manual_seed(0)
        directions = torch.randn(_PROJECTION_COUNT, features.shape[1], generator=generator)
        directions /= directions.norm(dim=1, keepdim=True)
        with use_full_float32():
            values = directions.to(features.device) @ features.T
        # On a CPU, numpy's sort is vectorized and torch's is not.
        order = torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()
        return cls(values=values.gather(1, order), image_indices=order)
