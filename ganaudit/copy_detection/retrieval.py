"""Candidate retrieval: the exact nearest index entries to each query, by cosine similarity.

Query descriptors have shape (query_count, 2, pose_count, 40), where axis 1 is the query and its
mirror image. An entry's similarity to one orientation of a query is its maximum over the poses.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ganaudit.metrics.distances import find_smallest_values

MIN_ENTRIES_FOR_CELLS = 16_000  # below this, and on any GPU, exhaustive search is faster

_CANDIDATE_COUNT = 12
_SEARCHED_CELL_COUNTS = (12, 48, 192)  # in successive attempts
_SIMILARITY_ROUNDING_ERROR = 1e-6

_MIN_CELL_SIZE = 64  # a cell has fewer than twice as many entries
_COMPONENT_COUNT = 4  # more components tighten the projection's bound but widen the cells
_CENTERING_STEP_COUNT = 16
_BOUND_MARGIN = 1e-5  # of a cosine: much larger than the rounding error
_CELL_BATCH_SIZE = 32


class RetrievedCandidates(NamedTuple):
    """The retrieved entries. All shapes are (query_count, 12), and column 0 is the nearest.

    Attributes:
        similarities: Cosine similarities, or -inf where too few entries were eligible.
        is_mirrored: 1 if the query's mirror image matched, and otherwise 0.
        entries: The entry indices.
    """

    similarities: Tensor
    is_mirrored: Tensor
    entries: Tensor


class CandidateRetriever:
    """Retrieves twelve candidate entries for each query.

    The two orientations of a query are ranked as separate candidates, because descriptors cannot
    resolve the orientation of a nearly symmetric image. Six of the candidates must be outside the
    nearest entry's duplicate group, so that the copy score has unrelated images to compare with.

    Args:
        descriptors: Shape (entry_count, 40).
        groups: Each entry's group ID.
        duplicate_groups: Each entry's duplicate group ID.
    """

    def __init__(self, descriptors: Tensor, groups: Tensor, duplicate_groups: Tensor) -> None:
        self._descriptors = descriptors
        self._groups = groups
        self._duplicate_groups = duplicate_groups
        use_cells = len(descriptors) >= MIN_ENTRIES_FOR_CELLS and not descriptors.is_cuda
        self._cells = CellIndex(descriptors) if use_cells else None

    def retrieve_candidates(
        self, queries: Tensor, exclusions: Tensor | None
    ) -> RetrievedCandidates:
        """Return the candidates for each query.

        Args:
            queries: The query descriptors.
            exclusions: For each query, a group ID and a duplicate group ID whose entries it must
                not match, shape (query_count, 2). None excludes nothing.
        """
        if self._cells is None:
            return self._search_all_entries(queries, exclusions)
        return self._search_pruned_cells(self._cells, queries, exclusions)

    def is_excluded(self, entries: Tensor, exclusions: Tensor) -> Tensor:
        """Return a mask of the `entries`, one row per query, whose group is in `exclusions`."""
        is_same_group = self._groups[entries] == exclusions[:, :1]
        return is_same_group | (self._duplicate_groups[entries] == exclusions[:, 1:])

    def _search_all_entries(
        self, queries: Tensor, exclusions: Tensor | None
    ) -> RetrievedCandidates:
        # The CPU sizes keep one matrix product in the cache.
        batch_size, tile_size = (len(queries), 16_384) if queries.is_cuda else (16, 256)
        entries = torch.arange(len(self._descriptors), device=queries.device)[None]
        tiles = self._descriptors.split(tile_size)
        results = []
        for start in range(0, len(queries), batch_size):
            rows = slice(start, start + batch_size)
            similarities = torch.cat([(queries[rows] @ tile.T).amax(2) for tile in tiles], 2)
            batch_exclusions = _select_rows(exclusions, rows)
            results.append(self._select_candidates(similarities, entries, batch_exclusions))
        return RetrievedCandidates(*map(torch.cat, zip(*results, strict=True)))

    def _search_pruned_cells(
        self, cells: CellIndex, queries: Tensor, exclusions: Tensor | None
    ) -> RetrievedCandidates:
        """Return the result of `_search_all_entries(queries, exclusions)`, pruning most `cells`.

        The candidates from the cells with the nearest centroids give a lower bound. A query is
        complete once no unsearched cell has a maximum similarity above that of its last candidate.
        """

        def search_cells(rows: Tensor, cell_indices: Tensor) -> RetrievedCandidates:
            similarities = cells.compute_similarities(queries[rows], cell_indices)
            _mask_entries(similarities, cells.is_padding[cell_indices].flatten(1))
            entries = cells.entries[cell_indices].flatten(1)
            return self._select_candidates(similarities, entries, _select_rows(exclusions, rows))

        def update_result(rows: Tensor, candidates: RetrievedCandidates) -> None:
            for field, values in zip(result, candidates, strict=True):
                field[rows] = values

        pending = torch.arange(len(queries))
        likely_cells = cells.estimate_similarities(queries).topk(_SEARCHED_CELL_COUNTS[0]).indices
        result = search_cells(pending, likely_cells)
        maxima = cells.compute_max_similarities(queries, result.similarities[:, -1])
        for cell_count in _SEARCHED_CELL_COUNTS:
            if cell_count >= len(cells):
                break
            top_maxima, top_cells = maxima[pending].topk(cell_count + 1)
            update_result(pending, search_cells(pending, top_cells[:, :cell_count]))
            unsearched_maxima = top_maxima[:, cell_count] - _SIMILARITY_ROUNDING_ERROR
            pending = pending[result.similarities[pending, -1] < unsearched_maxima]
            if not len(pending):
                return result
        pending_exclusions = _select_rows(exclusions, pending)
        update_result(pending, self._search_all_entries(queries[pending], pending_exclusions))
        return result

    def _select_candidates(
        self, similarities: Tensor, entries: Tensor, exclusions: Tensor | None
    ) -> RetrievedCandidates:
        """Return the six nearest `entries`, and six more outside the first's duplicate group.

        Args:
            similarities: Shape (query_count, 2, column_count). Overwritten.
            entries: The entry index of each column, shape (query_count or 1, column_count).
            exclusions: See `retrieve_candidates`.
        """
        if exclusions is not None:
            _mask_entries(similarities, self.is_excluded(entries, exclusions))
        column_count = entries.shape[1]
        duplicate_groups = self._duplicate_groups[entries].expand(len(similarities), -1)
        nearest_values, nearest_indices = _find_top_similarities(similarities)

        similarities.flatten(1).scatter_(1, nearest_indices, -torch.inf)
        nearest_group = duplicate_groups.gather(1, nearest_indices[:, :1] % column_count)
        _mask_entries(similarities, duplicate_groups == nearest_group)
        other_values, other_indices = _find_top_similarities(similarities)

        indices = torch.cat([nearest_indices, other_indices], 1)
        return RetrievedCandidates(
            similarities=torch.cat([nearest_values, other_values], 1),
            is_mirrored=indices // column_count,
            entries=entries.expand_as(duplicate_groups).gather(1, indices % column_count),
        )


def _find_top_similarities(similarities: Tensor) -> tuple[Tensor, Tensor]:
    """Return each query's six largest `similarities`, and their indices over both orientations."""
    negated_values, indices = find_smallest_values(-similarities.flatten(1), _CANDIDATE_COUNT // 2)
    return -negated_values, indices


def _mask_entries(similarities: Tensor, mask: Tensor) -> None:
    """Set `similarities` to -inf for both orientations of each (query, column) pair in `mask`."""
    rows, columns = mask.nonzero().unbind(1)
    similarities[rows, :, columns] = -torch.inf


def _select_rows(values: Tensor | None, rows: Tensor | slice) -> Tensor | None:
    return None if values is None else values[rows]


class CellIndex:
    """A partition of descriptors into cells, with an upper bound on the similarity in each cell.

    A descriptor is projected to its leading principal components, plus one coordinate that restores
    unit length. By the Cauchy-Schwarz inequality, the projection cannot decrease a cosine. Each
    cell's projections lie in a spherical cap, which bounds their cosine with any query.

    Attributes:
        entries: The entry indices in each cell, shape (cell_count, cell_size).
        is_padding: A mask of the entries that are repeated to give all cells the same size.
    """

    def __init__(self, descriptors: Tensor) -> None:
        self._axes = _compute_principal_axes(descriptors)[:, -_COMPONENT_COUNT:]
        projections = self._project_descriptors(descriptors)
        padded_indices = _partition_points(projections)
        self.entries = padded_indices % len(descriptors)
        self.is_padding = padded_indices >= len(descriptors)
        self._descriptors = descriptors[self.entries]
        self._centroids = normalize(self._descriptors.mean(1), dim=1)
        self._caps = _fit_bounding_caps(projections[self.entries])

    def __len__(self) -> int:
        return len(self.entries)

    def estimate_similarities(self, queries: Tensor) -> Tensor:
        """Return the similarity of `queries` to each centroid: a ranking heuristic, not a bound."""
        return torch.cat(
            [(batch.flatten(1, 2) @ self._centroids.T).amax(1) for batch in queries.split(4)]
        )

    def compute_similarities(self, queries: Tensor, cell_indices: Tensor) -> Tensor:
        """Return the similarities of `queries` to the entries of their `cell_indices` rows.

        The shape is (query_count, 2, cells_per_query * cell_size).
        """
        similarities = []
        for query, cells in zip(queries, cell_indices, strict=True):
            descriptors = self._descriptors.index_select(0, cells).flatten(0, 1)
            similarities.append((query @ descriptors.T).amax(1))
        return torch.stack(similarities)

    def compute_max_similarities(self, queries: Tensor, lower_bounds: Tensor) -> Tensor:
        """Return the maximum similarity of `queries` in each cell, clamped to `lower_bounds`.

        Cells that cannot exceed the bound are skipped. The shape is (query_count, cell_count).
        """
        vectors = queries.flatten(0, 2)
        vectors_per_query = queries.shape[1] * queries.shape[2]
        cosines = (lower_bounds - _BOUND_MARGIN).clamp(-1, 1)
        cosines = cosines.repeat_interleave(vectors_per_query)[:, None]
        # A cell must be searched if cos(angle from the vector to the cap's center) is at least
        # cos(bound's angle + cap's angle). If both angles are under 90 degrees, that test is one
        # dot product. Otherwise one operand is zeroed, so that the cell is always searched.
        terms = [self._project_descriptors(vectors), -cosines, (1 - cosines**2).sqrt()]
        query_caps = torch.cat(terms, 1) * (cosines > 0)

        maxima = lower_bounds.repeat(len(self), 1)
        for start in range(0, len(self), _CELL_BATCH_SIZE):
            batch = slice(start, start + _CELL_BATCH_SIZE)
            overlaps = self._caps[batch] @ query_caps.T >= -_BOUND_MARGIN
            cell_indices, vector_indices = overlaps.nonzero().unbind(1)
            indices_by_cell = vector_indices.split(overlaps.sum(1).tolist())
            similarities = [
                (descriptors @ vectors.index_select(0, indices).T).amax(0)
                for descriptors, indices in zip(
                    self._descriptors[batch], indices_by_cell, strict=True
                )
            ]
            flat_indices = cell_indices * len(queries) + vector_indices // vectors_per_query
            maxima[batch].view(-1).scatter_reduce_(0, flat_indices, torch.cat(similarities), "amax")
        return maxima.T

    def _project_descriptors(self, descriptors: Tensor) -> Tensor:
        components = descriptors @ self._axes
        squared_remainder = 1 + _BOUND_MARGIN - components.square().sum(1, keepdim=True)
        return torch.cat([components, squared_remainder.clamp(min=0).sqrt()], 1)


def _compute_principal_axes(points: Tensor) -> Tensor:
    """Return the principal axes of `points` as columns, in ascending order of variance."""
    # In float32, LAPACK can fail to converge on nearly coplanar points.
    axes: Tensor = torch.linalg.eigh((points.mT @ points).double()).eigenvectors
    return axes.to(points)


def _partition_points(points: Tensor) -> Tensor:
    """Bisect `points` recursively at the median of the first principal component.

    Returns:
        Indices of shape (cell_count, cell_size). Those from `len(points)` up are padding, and wrap.
    """
    depth = max(0, int(math.log2(len(points) / _MIN_CELL_SIZE)))
    padded_count = math.ceil(len(points) / 2**depth) * 2**depth
    indices = torch.arange(padded_count, device=points.device)[None]
    for _ in range(depth):
        cells = points[indices % len(points)]
        cells -= cells.mean(1, keepdim=True)
        first_axes = _compute_principal_axes(cells)[..., -1:]
        order = (cells @ first_axes)[..., 0].argsort(1)
        indices = indices.gather(1, order).view(2 * len(indices), -1)
    return indices


def _fit_bounding_caps(cells: Tensor) -> Tensor:
    """Return the bounding cap of each of `cells`: its center, and its radius's cosine and sine.

    Repeated steps towards the farthest point shrink the radius (the Badoiu-Clarkson algorithm).
    A cap of 90 degrees or more is returned as zeros.
    """
    centers = normalize(cells.mean(1), dim=1)
    cell_indices = torch.arange(len(cells), device=cells.device)
    for step in range(_CENTERING_STEP_COUNT):
        farthest = cells[cell_indices, (centers[:, None] @ cells.mT)[:, 0].argmin(1)]
        centers = normalize(centers.lerp(farthest, 1 / (step + 8)), dim=1)
    cosines = (centers[:, None] @ cells.mT).amin(2).clamp(max=1) - _BOUND_MARGIN
    return torch.cat([centers, cosines, (1 - cosines**2).sqrt()], 1) * (cosines > 0)
