"""Assign images to splits, stratified by class, without separating groups or near-duplicates.

A group is a set of images that must be in the same split. Its ID is the index of its first image.
Split 0 is the training split, and splits 1, 2, ... are the held-out ones.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import scipy
import torch

from ganaudit.copy_detection.descriptors import DescriptorExtractor, find_duplicate_representatives
from ganaudit.copy_detection.index import DUPLICATE_SCORE, CopyIndex, CopyMatches
from ganaudit.copy_detection.search import load_thumbnails
from ganaudit.data.dataset import Dataset
from ganaudit.metrics.feature_set import DENSITY_COVERAGE_K, MIN_IMAGE_COUNT
from ganaudit.runtime.arrays import Array, IndexArray
from ganaudit.runtime.progress import ProgressReporter

logger = logging.getLogger(__name__)

# A copy score varies slightly with the other indexed images and with the common image size, so
# both thresholds have a margin. A score below the first causes another iteration, which then merges
# all matches below the second.
_RETRY_SCORE = 1.1 * DUPLICATE_SCORE
_MERGE_SCORE = 1.3 * DUPLICATE_SCORE
_MAX_SPLIT_SHRINKAGE = 0.01  # the fraction of a split that may move without a full reassignment


class _DuplicateSearchResult(NamedTuple):
    """The matches of the images at `query_indices` in an index of those at `indexed_indices`."""

    query_indices: IndexArray
    indexed_indices: IndexArray
    matches: CopyMatches


def assign_deduplicated_splits(
    dataset: Dataset,
    sizes: Sequence[int],
    seed: int,
    device: torch.device,
    progress: ProgressReporter,
) -> tuple[Array, IndexArray]:
    """Assign the images of `dataset` to splits, with no near-duplicates between splits.

    Only held-out images are used as queries, which is much cheaper than comparing all pairs. Each
    duplicate is merged into its original's group, and the splits are assigned again. That changes
    the queries, so in later iterations the last few duplicates move to their originals' split.

    Args:
        dataset: The images, with their labels and groups, if any.
        sizes: The target image count of each held-out split.
        seed: The seed of the random order.
        device: The device for the copy search.
        progress: Receives the progress of indexing and searching.

    Returns:
        Each image's split index, and the ID of its group of near-duplicates.
    """
    thumbnails = load_thumbnails(dataset, progress)
    all_indices = np.arange(len(dataset))
    extractor = DescriptorExtractor.from_thumbnails(thumbnails, device)
    representatives = find_duplicate_representatives(thumbnails, all_indices, extractor, device)
    identical_groups = find_first_occurrences(dataset.pixel_digests)
    duplicate_groups = merge_groups(identical_groups, all_indices, representatives)
    labels = np.zeros(len(dataset)) if dataset.labels is None else dataset.labels
    user_groups = all_indices if dataset.groups is None else find_first_occurrences(dataset.groups)

    groups = merge_groups(duplicate_groups, all_indices, user_groups)
    assignments = assign_stratified_splits(groups, labels, sizes, seed)
    for iteration in count(1):
        logger.debug("Searching for near-duplicates between splits, iteration %d", iteration)
        results = list(_search_between_splits(dataset, thumbnails, assignments, device, progress))
        if not any(
            _compute_duplicate_mask(result.matches, _RETRY_SCORE).any() for result in results
        ):
            break
        for query_indices, indexed_indices, matches in results:
            flags = _compute_duplicate_mask(matches, _MERGE_SCORE)
            originals = indexed_indices[matches.original[flags]]
            duplicate_groups = merge_groups(duplicate_groups, query_indices[flags], originals)
        groups = merge_groups(duplicate_groups, all_indices, user_groups)
        moved = _move_groups_to_lowest_split(assignments, groups) if iteration > 1 else None
        assignments = (
            assign_stratified_splits(groups, labels, sizes, seed) if moved is None else moved
        )
    return assignments, duplicate_groups


def _search_between_splits(
    dataset: Dataset,
    thumbnails: Array,
    assignments: Array,
    device: torch.device,
    progress: ProgressReporter,
) -> Iterator[_DuplicateSearchResult]:
    """Yield the matches in each split of the images with a higher split index in `assignments`."""
    splits = np.unique(assignments)[:-1].tolist()
    query_count = sum(int((assignments > split).sum()) for split in splits)
    with progress.track_task("Searching for near-duplicates", query_count) as advance:
        for split in splits:
            members = np.flatnonzero(assignments == split)
            # Use the order in which the lock will read this split, since an index is fitted to
            # every nth image.
            members = members[dataset.select_images(members).compute_canonical_order()]
            groups = None
            if dataset.groups is not None:
                groups = find_first_occurrences(dataset.groups[members])
            index = CopyIndex(thumbnails[members], groups, device)
            queries = np.flatnonzero(assignments > split)
            matches = index.find_matches(thumbnails[queries], advance)
            yield _DuplicateSearchResult(
                query_indices=queries, indexed_indices=members, matches=matches
            )


def _compute_duplicate_mask(matches: CopyMatches, max_score: float) -> Array:
    flags: Array = matches.is_duplicate | (matches.score < max_score)
    return flags


def _move_groups_to_lowest_split(assignments: Array, groups: IndexArray) -> Array | None:
    """Return `assignments` with each of `groups` moved to its lowest split index.

    None is returned if a split would shrink by more than `_MAX_SPLIT_SHRINKAGE`.
    """
    lowest_by_group = assignments.copy()
    np.minimum.at(lowest_by_group, groups, assignments)
    new_assignments: Array = lowest_by_group[groups]
    old_sizes = np.bincount(assignments)
    new_sizes = np.bincount(new_assignments, minlength=len(old_sizes))
    return new_assignments if (new_sizes >= (1 - _MAX_SPLIT_SHRINKAGE) * old_sizes).all() else None


def assign_stratified_splits(
    groups: IndexArray, labels: Array, sizes: Sequence[int], seed: int
) -> Array:
    """Return each image's split index, stratified by `labels` and constant within `groups`.

    Each held-out split is filled from a queue of groups in which classes are uniformly distributed.
    It exceeds its target size if that is necessary to satisfy `has_minimum_split_size`.

    Args:
        groups: Each image's group ID.
        labels: Each image's class.
        sizes: The target image count of each held-out split.
        seed: The seed of the random order.
    """
    group_sizes = np.bincount(groups, minlength=len(groups))
    order = _order_groups_by_stratum(groups, labels, group_sizes, seed)
    # A group that would fill a split is not a representative sample, unless that size is typical.
    max_group_size = max(max(sizes) / 2, 2 * np.median(group_sizes[group_sizes > 0]))
    stack = order[group_sizes[order] <= max_group_size].tolist()[::-1]
    split_by_group = np.zeros(len(groups), np.intp)
    for split, target_size in enumerate(sizes, 1):
        image_count = 0
        largest_group_size = 0
        while stack:
            group_size = group_sizes[stack[-1]]
            is_full = image_count + group_size / 2 >= target_size
            if is_full and has_minimum_split_size(image_count, largest_group_size):
                break
            split_by_group[stack.pop()] = split
            image_count += group_size
            largest_group_size = max(largest_group_size, group_size)
    return split_by_group[groups]


def _order_groups_by_stratum(
    groups: IndexArray, labels: Array, group_sizes: Array, seed: int
) -> IndexArray:
    """Return the IDs in `groups` in a random order from `seed`, stratified by `labels`.

    A group's stratum is the rarest class in it. One group per stratum is omitted, so that it stays
    in the training split. A group's random rank is that of its first image. Merging two groups
    therefore moves few others, and a large group is no more likely to be held out than a small one.
    """
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    frequency_ranks = np.argsort(np.argsort(class_sizes, kind="stable"))[class_indices]
    strata = np.full(len(groups), len(class_sizes))
    np.minimum.at(strata, groups, frequency_ranks)
    # RandomState's stream is frozen, so a seed gives the same splits with every numpy version.
    order = np.random.RandomState(seed).permutation(len(groups))
    order = order[group_sizes[order] > 0]
    quantiles = np.empty(len(order))
    for stratum in np.unique(strata[order]):
        indices = np.flatnonzero(strata[order] == stratum)
        weights = group_sizes[order[indices]]
        quantiles[indices] = (weights.cumsum() - weights / 2) / weights.sum()
        quantiles[indices[-1]] = np.inf
    return order[np.argsort(quantiles, kind="stable")[: np.isfinite(quantiles).sum()]]


def has_minimum_split_size(image_count: int, largest_group_size: int) -> bool:
    """Return whether a split of `image_count` images meets the minimum size for k-NN metrics.

    At least `DENSITY_COVERAGE_K` images must remain after subtracting `largest_group_size`.
    """
    return image_count >= MIN_IMAGE_COUNT and image_count - largest_group_size >= DENSITY_COVERAGE_K


def merge_groups(groups: IndexArray, indices: IndexArray, other_indices: IndexArray) -> IndexArray:
    """Return the group IDs after merging the groups of `indices[i]` and `other_indices[i]`."""
    image_count = len(groups)
    sources = np.concatenate([np.arange(image_count), indices])
    targets = np.concatenate([groups, other_indices])
    graph = scipy.sparse.coo_array(
        (np.ones(len(sources), bool), (sources, targets)), shape=(image_count, image_count)
    )
    _, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return find_first_occurrences(components)


def find_first_occurrences(values: Array) -> IndexArray:
    """Return, for each element of `values`, the index of its first occurrence."""
    unique = np.unique_all(values)
    return unique.indices[unique.inverse_indices]
