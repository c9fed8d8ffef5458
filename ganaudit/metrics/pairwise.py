"""KID and the k-nearest-neighbor metrics, which share one pass over all (real, generated) pairs.

An image's k-NN ball is the hypersphere around its features that reaches its k-th nearest neighbor
in the same set. All distances and radii are squared. Precision and recall use closed balls with
k = 3, and density and coverage use open balls with k = 5.

Ties: distances that differ by less than float32 rounding (`FeatureSet.tie_tolerance`) are equal. An
image with k exact duplicates has a ball of radius 0, which contains its duplicates for precision
and recall, and nothing for density and coverage.

The intervals include the variance of both sets, and are for the expected value at these set sizes.
"""

from collections.abc import Iterator
from math import exp, inf, sqrt
from typing import TYPE_CHECKING

from ganaudit.metrics.base import MetricInfo, estimate_proportion, estimate_variance_of_mean
from ganaudit.schema.evidence import Z95, Estimate

if TYPE_CHECKING:
    from torch import Tensor

    from ganaudit.metrics.feature_set import FeatureSet
    from ganaudit.runtime.arrays import Array

METRICS = (
    MetricInfo(
        key="kid",
        label="KID",
        better="lower",
        meaning="kernel distance between the sets; 0 when they are alike",
        floor=-inf,
        compute=lambda inputs: inputs.compute_shared_result(PairwiseStatistics).compute_kid(),
    ),
    MetricInfo(
        key="precision",
        label="Precision",
        better="higher",
        meaning="share of samples that look like real images",
        ceiling=1,
        compute=lambda inputs: inputs.compute_shared_result(PairwiseStatistics).compute_precision(),
    ),
    MetricInfo(
        key="recall",
        label="Recall",
        better="higher",
        meaning="share of real images that the samples could include",
        ceiling=1,
        compute=lambda inputs: inputs.compute_shared_result(PairwiseStatistics).compute_recall(),
    ),
    MetricInfo(
        key="density",
        label="Density",
        better="higher",
        meaning="how closely samples sit among real images",
        compute=lambda inputs: inputs.compute_shared_result(PairwiseStatistics).compute_density(),
    ),
    MetricInfo(
        key="coverage",
        label="Coverage",
        better="higher",
        meaning="share of real images with a sample nearby",
        ceiling=1,
        compute=lambda inputs: inputs.compute_shared_result(PairwiseStatistics).compute_coverage(),
    ),
    MetricInfo(
        key="concentration",
        label="Effective neighbours",
        better="higher",
        meaning="how many real images the samples spread over",
        compute=lambda inputs: inputs.compute_shared_result(
            PairwiseStatistics
        ).compute_concentration(),
    ),
)

# The jackknife variance is exact for effects of single images and counts pair effects twice (Efron
# and Stein, 1981). Ball membership is mostly a pair effect. benchmarks/error_rates.py checks the
# coverage of the resulting intervals.
_JACKKNIFE_SCALE = 0.6


class PairwiseStatistics:
    """The kernel sums, nearest neighbors and ball memberships between two feature sets.

    Attributes:
        real: The statistics of each real image against the samples.
        generated: The statistics of each sample against the real images.
    """

    def __init__(self, real: FeatureSet, generated: FeatureSet) -> None:
        from ganaudit.metrics.distances import choose_tile_size

        tile_size = choose_tile_size(generated.features)
        tile_size.run_with_retry(lambda size: self._scan_pairs(real, generated, size))

    def compute_kid(self) -> Estimate:
        """Return KID: the unbiased MMD² with k(x, y) = (x·y / d + 1)³ (Bińkowski et al., 2018).

        It uses all pairs. The usual average over subsets estimates the same quantity with more
        variance. The variance is that of a U-statistic: a per-image term plus a per-pair term.
        """
        pair_count = len(self.real.queries) * len(self.generated.queries)
        kid = -2 * float(self.real.kernel_sums.sum()) / pair_count
        pair_variance = 4 * self._kernel_noise / pair_count
        jackknife_variance = 0.0
        for statistics in (self.real, self.generated):
            queries = statistics.queries
            within_sums = _to_numpy(queries.kernel_sums)
            kid += within_sums.sum() / queries.partner_counts.sum()
            cross_means = _to_numpy(statistics.kernel_sums) / len(statistics.targets)
            witness = within_sums / queries.partner_counts - cross_means
            jackknife_variance += 4 * estimate_variance_of_mean(witness, queries.groups)
            pair_variance += 2 * queries.kernel_noise / queries.partner_counts.sum()
        # The jackknife counts the per-pair term twice.
        image_variance = max(jackknife_variance - 2 * pair_variance, 0)
        return _compute_score_interval(float(kid), float(pair_variance), image_variance)

    def compute_precision(self, selection: Array | slice = slice(None)) -> Estimate:
        """Return the fraction of samples in a closed real k-NN ball (Kynkäänniemi et al., 2019).

        The variance is binomial over the samples, plus a jackknife term for the balls.

        Args:
            selection: A mask or slice of the samples to evaluate.
        """
        return self.generated.estimate_fraction_in_balls(selection)

    def compute_recall(self, selection: Array | slice = slice(None)) -> Estimate:
        """Return the fraction of real images in a sample's closed k-NN ball.

        This is `compute_precision` with the sets exchanged (Kynkäänniemi et al., 2019).

        Args:
            selection: A mask or slice of the real images to evaluate.
        """
        return self.real.estimate_fraction_in_balls(selection)

    def compute_density(self) -> Estimate:
        """Return the mean count of open real balls per sample, divided by k (Naeem et al., 2020).

        The variance is the sum of the two sets' influence-function variances.
        """
        from ganaudit.metrics.feature_set import DENSITY_COVERAGE_K

        real = self.real.queries
        generated = self.generated.queries
        per_sample = _to_numpy(self._balls_per_sample) / DENSITY_COVERAGE_K
        per_ball = (
            _to_numpy(self._samples_per_ball) / DENSITY_COVERAGE_K * len(real) / len(generated)
        )
        variance = estimate_variance_of_mean(per_sample, generated.groups)
        variance += estimate_variance_of_mean(per_ball, real.groups)
        return Estimate.from_standard_error(float(per_sample.mean()), sqrt(variance), floor=0)

    def compute_coverage(self) -> Estimate:
        """Return the fraction of open real balls that contain a sample (Naeem et al., 2020).

        The variance is binomial over the balls, plus a jackknife term for the samples.
        """
        import numpy as np

        sample_counts = _to_numpy(self._samples_per_ball)
        # For each sample, the number of balls that contain no other sample.
        exclusive_counts = np.bincount(_to_numpy(self.real.nearest_indices)[sample_counts == 1])
        sample_variance = float(exclusive_counts @ (exclusive_counts - 1)) / len(sample_counts) ** 2
        return estimate_proportion(sample_counts > 0, self.real.queries.groups, sample_variance)

    def compute_concentration(self) -> Estimate:
        """Return exp H(p), where p[i] is the fraction of samples nearest to real image i.

        The variance has a multinomial term from the samples and a term from the real images:
        deleting one reassigns its samples to one or two neighbors, which changes the entropy by
        about p[i] / 2.
        """
        import numpy as np

        real = self.real.queries
        nearest_indices = _to_numpy(self.generated.nearest_indices)
        counts = np.bincount(nearest_indices, minlength=len(real))
        fractions = counts / counts.sum()
        log_fractions = np.log(np.where(counts, fractions, 1))
        entropy = float(-fractions @ log_fractions)
        sample_groups = self.generated.queries.groups
        variance = estimate_variance_of_mean(log_fractions[nearest_indices], sample_groups)
        variance += estimate_variance_of_mean(len(real) * fractions / 2, real.groups)
        return Estimate.from_standard_error(exp(entropy), exp(entropy) * sqrt(variance), floor=1)

    def compute_min_mixing_ratio(self) -> float:
        """Return the minimum of both mixing ratios: 1 for equal distributions, 0 for disjoint."""
        return min(self.real.compute_mixing_ratio(), self.generated.compute_mixing_ratio())

    def _scan_pairs(self, real: FeatureSet, generated: FeatureSet, tile_size: int) -> None:
        """Accumulate the statistics of `real` against `generated` in tiles of `tile_size`.

        The accumulators are reset first, so that a retry with a smaller `tile_size` is safe.
        """
        from ganaudit.metrics.distances import estimate_kernel_noise, iterate_tiles

        self.real = QueryStatistics(queries=real, targets=generated)
        self.generated = QueryStatistics(queries=generated, targets=real)
        # Memberships of the open real balls, for density and coverage.
        self._samples_per_ball = real.group_ids.new_zeros(len(real))
        self._balls_per_sample = generated.group_ids.new_zeros(len(generated))
        self._kernel_noise = estimate_kernel_noise(real.features, generated.features)

        for tile in iterate_tiles(real.features, generated.features, tile_size):
            for sample_indices, real_indices, distances in self.generated.accumulate_tile(
                tile.columns, tile.rows, tile.distances.T, tile.column_kernel_sums
            ):
                self.real.accumulate_memberships(real_indices, sample_indices, distances)
            for real_indices, sample_indices, distances in self.real.accumulate_tile(
                tile.rows, tile.columns, tile.distances, tile.row_kernel_sums
            ):
                self.generated.accumulate_memberships(sample_indices, real_indices, distances)
                open_radii = real.squared_radii[real_indices, -1] - real.tie_tolerance[real_indices]
                is_inside = (distances < open_radii).long()
                self._samples_per_ball.index_add_(0, real_indices, is_inside)
                self._balls_per_sample.index_add_(0, sample_indices, is_inside)


class QueryStatistics:
    """One direction of the comparison: the statistics of each query image against the targets.

    Attributes:
        kernel_sums: Each query's sum of kernel values over all targets.
        nearest_distances: Each query's distance to its nearest target.
        nearest_indices: The index of that target.
    """

    def __init__(self, queries: FeatureSet, targets: FeatureSet) -> None:
        self.queries = queries
        self.targets = targets
        count = len(queries)
        self.kernel_sums = queries.kernel_sums.new_zeros(count)
        self.nearest_distances = queries.tie_tolerance.new_full((count,), inf)
        self.nearest_indices = queries.group_ids.new_zeros(count)
        # The number of target balls that contain each query, and the sum of their indices, which
        # identifies the ball if there is only one. Row 0 is for k neighbors, and row 1 for k + 1.
        self._ball_counts = queries.group_ids.new_zeros(2, count)
        self._ball_index_sums = queries.group_ids.new_zeros(2, count)

    def accumulate_tile(
        self, rows: slice, columns: slice, distances: Tensor, kernel_sums: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Update the kernel sums and nearest targets from one tile.

        Args:
            rows: The tile's queries.
            columns: The tile's targets.
            distances: Shape (row_count, column_count).
            kernel_sums: The sum of each row's kernel values.

        Yields:
            Query indices, target indices and distances, in batches, of all pairs in which the
            target is inside the query's largest ball.
        """
        from ganaudit.metrics.distances import BucketedMinima

        self.kernel_sums[rows] += kernel_sums
        minima = BucketedMinima(distances)
        tolerance = self.queries.tie_tolerance[rows]
        min_distances, min_columns = minima.find_row_minima(tolerance)
        is_closer = min_distances < self.nearest_distances[rows] - tolerance
        tile_nearest = min_columns + columns.start
        self.nearest_indices[rows] = tile_nearest.where(is_closer, self.nearest_indices[rows])
        self.nearest_distances[rows] = min_distances.minimum(self.nearest_distances[rows])

        radii = self.queries.squared_radii[rows, -1] + tolerance
        for pair_rows, pair_columns, pair_distances in minima.find_pairs_within_radii(radii):
            yield pair_rows + rows.start, pair_columns + columns.start, pair_distances.clamp_(min=0)

    def accumulate_memberships(
        self, query_indices: Tensor, target_indices: Tensor, distances: Tensor
    ) -> None:
        """Increment the ball counts of `query_indices` from their `distances` to `target_indices`.

        The targets' k-NN and (k + 1)-NN balls are counted separately.
        """
        from ganaudit.metrics.feature_set import PRECISION_RECALL_K

        lower_bounds = distances - self.targets.tie_tolerance[target_indices]
        for row, k in enumerate((PRECISION_RECALL_K, PRECISION_RECALL_K + 1)):
            is_inside = (lower_bounds <= self.targets.squared_radii[target_indices, k - 1]).long()
            self._ball_counts[row].index_add_(0, query_indices, is_inside)
            self._ball_index_sums[row].index_add_(0, query_indices, is_inside * target_indices)

    def estimate_fraction_in_balls(self, selection: Array | slice) -> Estimate:
        """Return the fraction of the queries in `selection` inside a target's closed k-NN ball.

        Both sets contribute variance. The targets' term is a jackknife: deleting a target removes
        its ball, and expands to k + 1 the balls of the targets that had it as a neighbor.
        """
        import numpy as np

        from ganaudit.metrics.feature_set import PRECISION_RECALL_K

        counts, expanded_counts = _to_numpy(self._ball_counts)[:, selection]
        ball_indices, expanded_indices = _to_numpy(self._ball_index_sums)[:, selection]
        group_ids = _to_numpy(self.queries.group_ids)[selection]
        target_count = len(self.targets)

        is_lost = counts == 1
        is_gained = (counts == 0) & (expanded_counts == 1)
        lost, lost_noise = _count_queries_per_ball(
            ball_indices[is_lost], group_ids[is_lost], target_count
        )
        gained, gained_noise = _count_queries_per_ball(
            expanded_indices[is_gained], group_ids[is_gained], target_count
        )
        neighbors = _to_numpy(self.targets.neighbor_indices[:, :PRECISION_RECALL_K]).ravel()
        changes = np.bincount(neighbors, gained.repeat(PRECISION_RECALL_K), target_count) - lost
        sum_of_squares = estimate_variance_of_mean(changes, self.targets.groups) * target_count**2
        sum_of_squares -= lost_noise + PRECISION_RECALL_K * gained_noise
        target_variance = _JACKKNIFE_SCALE * max(sum_of_squares, 0) / len(counts) ** 2

        groups = None if self.queries.groups is None else self.queries.groups[selection]
        return estimate_proportion(counts > 0, groups, target_variance)

    def compute_mixing_ratio(self) -> float:
        """Return the fraction of queries whose nearest neighbor is a target, relative to chance."""
        queries = self.queries
        is_mixed = self.nearest_distances <= queries.squared_radii[:, 0] + queries.tie_tolerance
        chance = len(self.targets) / (len(self.targets) + queries.partner_counts.mean())
        return float(_to_numpy(is_mixed).mean() / chance)


def _count_queries_per_ball(
    ball_indices: Array, group_ids: Array, ball_count: int
) -> tuple[Array, int]:
    """Count the queries in each of `ball_count` balls, from their `ball_indices` and `group_ids`.

    Returns:
        The counts, shape (ball_count,), and the part of their sum of squares that is due to the
        queries' own sampling noise and not to the balls.
    """
    import numpy as np

    counts_by_group = np.unique_counts(group_ids * ball_count + ball_indices).counts
    return np.bincount(ball_indices, minlength=ball_count), int(counts_by_group @ counts_by_group)


def _compute_score_interval(
    value: float, constant_variance: float, proportional_variance: float
) -> Estimate:
    """Return `value` with the 95% interval that results from inverting a score test.

    Args:
        value: The point estimate.
        constant_variance: The variance term that is independent of the true value.
        proportional_variance: The term that is proportional to the true value, evaluated at
            `value`. It is 0 if both sets have the same distribution.
    """
    null_error = sqrt(constant_variance)
    slope = proportional_variance / max(value, null_error) if constant_variance else 0
    center = value + Z95**2 * slope / 2
    half_width = Z95 * sqrt(constant_variance + slope * max(value, 0) + Z95**2 * slope**2 / 4)
    return Estimate(
        value=value,
        low=center - half_width if value > Z95 * null_error else value - Z95 * null_error,
        high=center + half_width,
        se=sqrt(constant_variance + proportional_variance),
    )


def _to_numpy(values: Tensor) -> Array:
    return values.cpu().numpy()
