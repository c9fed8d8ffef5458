"""Pairwise distances and kernel sums, computed in tiles so that memory use is bounded.

Also the row-wise minimum searches that callers run on each tile.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ganaudit.runtime.devices import AdaptiveBatchSize, use_full_float32

_MIN_TILE_SIZE = 256
_MAX_DIAGONAL_TILE_SIZE = 1280  # a diagonal tile contains each pair twice, so it is kept small
_CACHE_VALUE_COUNT = 1 << 17  # values that stay in one core's cache through all passes over them
_NOISE_SAMPLE_SIZE = 512  # images per set: enough pairs to estimate the kernel's noise
_BAND_HEIGHT = 256  # rows per step of a symmetric product

_BUCKET_SIZE = 16
_MAX_UNBUCKETED_WIDTH = 128  # up to this many columns, bucketing gives no speedup
# Bounds memory use: the balls of a widely scattered set contain nearly every image.
_MAX_BUCKETS_PER_BATCH = 1 << 16


class DistanceTile(NamedTuple):
    """One block of the distance matrix.

    Attributes:
        rows: The range of images from the left set.
        columns: The range of images from the right set.
        distances: The squared Euclidean distances, shape (row_count, column_count).
        row_kernel_sums: The sum of the KID kernel over each row.
        column_kernel_sums: The sum of the KID kernel over each column.
    """

    rows: slice
    columns: slice
    distances: Tensor
    row_kernel_sums: Tensor
    column_kernel_sums: Tensor


def choose_tile_size(features: Tensor) -> AdaptiveBatchSize:
    """Return the fastest tile size for `features`. It is halved on an out-of-memory error."""
    if features.is_cuda:
        size = 8192
    elif features.shape[1] >= 512:
        size = 5120
    else:
        size = 2048
    return AdaptiveBatchSize(
        size=size, operation=f"compare {len(features):,} images", min_size=_MIN_TILE_SIZE
    )


def iterate_tiles(
    left: Tensor, right: Tensor, tile_size: int, group_ids: Tensor | None = None
) -> Iterator[DistanceTile]:
    """Yield the tiles of the distance matrix between `left` and `right`.

    One matrix product gives both the distances and the kernel values.

    Args:
        left: Shape (left_count, feature_count).
        right: Shape (right_count, feature_count). If it is the same object as `left`, the matrix is
            symmetric, and only the tiles on and above the diagonal are yielded.
        tile_size: The approximate maximum number of rows and columns per tile.
        group_ids: Each image's group ID, if `left is right`. Pairs from the same group get an
            infinite distance and add nothing to the kernel sums.
    """
    left_norms = compute_squared_norms(left)
    right_norms = compute_squared_norms(right)
    row_ranges = _split_range(0, len(left), tile_size)
    column_ranges = _split_range(0, len(right), tile_size)
    is_symmetric = left is right
    for rows, columns in (
        _iterate_upper_triangle(row_ranges) if is_symmetric else product(row_ranges, column_ranges)
    ):
        values = compute_dot_products(left[rows], right[columns], is_symmetric and rows == columns)
        same_group = None
        if group_ids is not None and torch.isin(group_ids[rows], group_ids[columns]).any():
            same_group = group_ids[rows, None] == group_ids[columns]
            values.masked_fill_(same_group, 0)
        row_sums, column_sums = _convert_products_to_distances(
            values, left_norms[rows], right_norms[columns], left.shape[1]
        )
        if same_group is not None:
            values.masked_fill_(same_group, torch.inf)
        yield DistanceTile(
            rows=rows,
            columns=columns,
            distances=values,
            row_kernel_sums=row_sums,
            column_kernel_sums=column_sums,
        )


def _split_range(start: int, stop: int, max_size: int) -> list[slice]:
    """Split [`start`, `stop`) into nearly equal slices of length at most about `max_size`.

    Equal lengths avoid a narrow last tile, whose matrix product is slow.
    """
    count = -((start - stop) // max_size)
    starts = [start + (stop - start) * index // count // 8 * 8 for index in range(count)]
    return [slice(*bounds) for bounds in pairwise([*starts, stop])]


def _iterate_upper_triangle(ranges: list[slice]) -> Iterator[tuple[slice, slice]]:
    """Yield the upper-triangular (rows, columns) pairs of `ranges`, subdividing diagonal tiles."""
    for index, rows in enumerate(ranges):
        row_count = rows.stop - rows.start
        if row_count > _MAX_DIAGONAL_TILE_SIZE:
            halves = _split_range(rows.start, rows.stop, (row_count + 1) // 2)
            yield from _iterate_upper_triangle(halves)
        else:
            yield rows, rows
        for columns in ranges[index + 1 :]:
            yield rows, columns


def _convert_products_to_distances(
    products: Tensor, row_norms: Tensor, column_norms: Tensor, feature_count: int
) -> tuple[Tensor, Tensor]:
    """Overwrite `products` with squared distances, and return the kernel's row and column sums."""
    if products.is_cuda:
        height = len(products)
    else:
        height = max(1, _CACHE_VALUE_COUNT * torch.get_num_threads() // len(column_norms))
    row_sums = []
    column_sums = []
    buffer = torch.empty_like(products[:height])
    for chunk, norms in zip(products.split(height), row_norms[:, None].split(height), strict=True):
        kernel = _compute_kernel(chunk, feature_count, buffer[: len(chunk)])
        row_sums.append(kernel.sum(dim=1))
        column_sums.append(kernel.sum(dim=0))
        torch.add(norms, chunk, alpha=-2, out=chunk).add_(column_norms)
    return torch.cat(row_sums), torch.stack(column_sums).sum(dim=0)


def _compute_kernel(products: Tensor, feature_count: int, out: Tensor) -> Tensor:
    """Return KID's kernel (x·y / d + 1)³ minus 1 in `out`, from the dot `products` x·y.

    d is `feature_count`. The constant term is omitted to preserve float32 precision.
    """
    torch.add(
        products.new_full((), 3 / feature_count**2), products, alpha=feature_count**-3, out=out
    )
    torch.addcmul(products.new_full((), 3 / feature_count), out, products, out=out)
    return out.mul_(products)


def estimate_kernel_noise(left: Tensor, right: Tensor, group_ids: Tensor | None = None) -> float:
    """Return the variance of the double-centered kernel matrix of `left` and `right`.

    This is the per-pair term in the variance of KID. It is estimated from the first
    `_NOISE_SAMPLE_SIZE` images of each set. The arguments are those of `iterate_tiles`.
    """
    sample = slice(_NOISE_SAMPLE_SIZE)
    products = compute_dot_products(left[sample], right[sample], left is right)
    kernel = _compute_kernel(products, left.shape[1], torch.empty_like(products))
    mask = torch.ones_like(products)
    if group_ids is not None:
        mask.masked_fill_(group_ids[sample, None] == group_ids[sample], 0)
    for dim in (1, 0):
        total = kernel.mul_(mask).sum(dim, keepdim=True)
        kernel -= total / mask.sum(dim, keepdim=True).clamp_(min=1)
    return float((kernel.mul_(mask).square_().sum() / mask.sum()).nan_to_num())


def compute_dot_products(left: Tensor, right: Tensor, is_symmetric: bool) -> Tensor:
    """Return `left @ right.T` in full float32. `is_symmetric` states that the inputs are equal."""
    with use_full_float32():
        if is_symmetric:
            return compute_symmetric_product(left.T, left.T)
        return torch.mm(left, right.T, out=_allocate_matrix(left, len(left), len(right)))


def _allocate_matrix(template: Tensor, row_count: int, column_count: int) -> Tensor:
    """Return an uninitialized matrix with the dtype and device of `template`."""
    if template.is_cpu and template.dtype == torch.float32:
        # numpy requests huge pages, which makes the first write several times faster.
        return torch.from_numpy(np.empty((row_count, column_count), np.float32))
    return template.new_empty(row_count, column_count)


def compute_symmetric_product(left: Tensor, right: Tensor, is_triangular: bool = False) -> Tensor:
    """Return `left.T @ right`, which must be symmetric, in about half the operations.

    If `is_triangular`, `left` must be lower triangular, and its zeros are skipped as well.
    """
    result = left.new_empty(left.shape[1], left.shape[1])
    step = len(result) if left.is_cuda else _BAND_HEIGHT
    for start in range(0, len(result), step or 1):
        stop = start + step
        first_row = start if is_triangular else 0
        result[start:stop, :stop] = left[first_row:, start:stop].T @ right[first_row:, :stop]
        result[:start, start:stop] = result[start:stop, :start].T
    return result


def compute_squared_norms(features: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(features, dim=1).square()
    return norms


def find_smallest_values(distances: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` smallest `distances` of each row, ascending, and their column indices."""
    if distances.is_cuda or distances.shape[1] <= _MAX_UNBUCKETED_WIDTH:
        return distances.topk(min(k, distances.shape[1]), largest=False)
    return BucketedMinima(distances).find_smallest_values(k)


class BucketedMinima:
    """Exact row-wise minimum searches on a distance matrix.

    On a CPU, `topk`, `argmin` and `nonzero` are not vectorized, but `amin` is. The columns are
    therefore grouped into buckets, and the slow operations process only the bucket minima and then
    the few buckets that can contain a result. Of n buckets, bucket b has the columns b, b + n, ...
    """

    def __init__(self, distances: Tensor) -> None:
        width = distances.shape[1]
        bucket_count = -(-width // _BUCKET_SIZE)
        even_width = width - width % bucket_count
        if distances.stride(1) == 1:
            minima = distances[:, :even_width].unflatten(1, (-1, bucket_count)).amin(dim=1)
        else:  # a transposed view is reduced in its memory order
            buckets = distances.T[:even_width].unflatten(0, (-1, bucket_count))
            minima = buckets.amin(dim=0).T.contiguous()
        minima[:, : width - even_width].clamp_(max=distances[:, even_width:])
        self._distances = distances
        self._minima = minima
        self._column_offsets = torch.arange(0, width, bucket_count, device=distances.device)

    def find_smallest_values(self, k: int) -> tuple[Tensor, Tensor]:
        """Return the `k` smallest values of each row, and their column indices."""
        # They are all in the k buckets with the smallest minima.
        buckets = self._minima.topk(min(k, self._minima.shape[1]), largest=False, sorted=False)
        values, columns = self._read_buckets(buckets.indices)
        values, indices = values.topk(min(k, self._distances.shape[1]), largest=False)
        return values, columns.gather(1, indices)

    def find_row_minima(self, tolerance: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's minimum and its column index.

        Values within a row's `tolerance` of the minimum are ties, which all rows break identically.
        """
        row_minima = self._minima.amin(dim=1)
        limit = (row_minima + tolerance)[:, None]
        values, columns = self._read_buckets(_find_first_true_index(self._minima <= limit))
        return row_minima, columns.gather(1, _find_first_true_index(values <= limit))[:, 0]

    def find_pairs_within_radii(self, radii: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield batches of (rows, columns, values) of the distances within their row's `radii`."""
        for batch in (self._minima <= radii[:, None]).nonzero().split(_MAX_BUCKETS_PER_BATCH):
            rows = batch[:, :1]
            values, columns = self._read_buckets(batch[:, 1:], rows)
            within = (values <= radii[rows]).nonzero(as_tuple=True)
            yield rows[within[0], 0], columns[within], values[within]

    def _read_buckets(self, buckets: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the values and column indices in `buckets`, for `rows` (all rows if None)."""
        columns = (buckets[..., None] + self._column_offsets).flatten(1)
        last_column = self._distances.shape[1] - 1
        is_padding = columns > last_column
        columns.clamp_(max=last_column)
        values = (
            self._distances.gather(1, columns) if rows is None else self._distances[rows, columns]
        )
        return values.masked_fill_(is_padding, torch.nan), columns  # NaN sorts after infinity


def _find_first_true_index(mask: Tensor) -> Tensor:
    return mask.max(dim=1, keepdim=True).indices
