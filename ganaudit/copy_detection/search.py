"""Search real data sets for the closest match of each query image, through the cache.

`CopySearcher` connects `CopyIndex`, which works on arrays of thumbnails, to image streams. It also
searches the other forms in which a training pipeline may have read each image.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from ganaudit import copy_detection, metrics, runtime
from ganaudit.copy_detection.descriptors import THUMBNAIL_FORMAT
from ganaudit.copy_detection.index import CopyIndex, CopyMatches, DeduplicatedEntries
from ganaudit.data.dataset import Dataset, ImageStream
from ganaudit.data.extraction import ExtractedArrays, ShardExtractor, run_extractors
from ganaudit.runtime.arrays import THUMBNAIL_SIZE, Array, IndexArray, take_rows
from ganaudit.runtime.cache import compute_code_digest, get_or_compute_arrays
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import CALIBRATE_COPY_THRESHOLD, ProgressReporter

logger = logging.getLogger(__name__)

# Covers every package whose code runs between the thumbnails and a cached match.
_CODE_VERSION = compute_digest(
    THUMBNAIL_FORMAT, compute_code_digest(copy_detection, metrics, runtime)
)


class _IndexedView(NamedTuple):
    """One view of a subset of the searched images, with their indices in the full set."""

    image_indices: IndexArray
    dataset: Dataset


@dataclass(frozen=True)
class CopySearcher:
    """Finds the closest image in `datasets` for each query image.

    A copy of a centre-cropped image rarely matches the uncropped, resized original. If it is
    unknown which form the generator was trained on, both are searched and the closer match is used.

    Attributes:
        datasets: The images to search, all of one size. `CopyMatches.original` indexes their
            concatenation.
        device: The device on which to search.
        progress: Receives progress updates.
        all_views: Whether to also search both queries and originals as training loaders decode
            them. See `Dataset.split_decoding_variants`.
    """

    datasets: Sequence[Dataset]
    device: torch.device
    progress: ProgressReporter
    all_views: bool = False

    @cached_property
    def extractor(self) -> ShardExtractor:
        """The extractor that matches samples against the uncropped and cropped originals.

        Pass its result to `merge_sample_view_matches`.
        """
        cropped_searcher = self._cropped_searcher
        if not cropped_searcher:
            return self._uncropped_extractor

        def search_both_indexes(queries: Array) -> ExtractedArrays:
            uncropped_matches = CopyMatches(**self._uncropped_extractor.extract(queries))
            cropped_matches = CopyMatches(**cropped_searcher.extractor.extract(queries))
            return vars(_select_closer_matches(uncropped_matches, cropped_matches))

        return ShardExtractor(
            cache_key=compute_digest(self._cache_key, cropped_searcher._cache_key),
            extract=search_both_indexes,
            input_size=THUMBNAIL_SIZE,
        )

    def merge_sample_view_matches(
        self, samples: ImageStream, matches: CopyMatches, title: str
    ) -> CopyMatches:
        """Return `matches` merged with any closer matches of the loader views of `samples`.

        `matches` is the result of `extractor` on `samples`, and `title` names the progress task.
        """
        return self._merge_view_matches(matches, samples, self.extractor, title)

    def find_matches(self, queries: ImageStream, title: str) -> CopyMatches:
        """Return the closest match of each real image in `queries`.

        Uncropped queries are matched against uncropped originals, and cropped against cropped.

        Args:
            queries: The images to search for, at the size of `datasets`.
            title: The title of the progress task.
        """
        matches = self._run_search(queries, self._uncropped_extractor, title)
        matches = self._merge_view_matches(matches, queries, self._uncropped_extractor, title)
        if not self._cropped_searcher:
            return matches
        cropped_queries = queries.center_cropped if isinstance(queries, Dataset) else None
        cropped_matches = self._cropped_searcher.find_matches(cropped_queries or queries, title)
        return _select_closer_matches(matches, cropped_matches)

    def find_leave_one_out_matches(self, count: int) -> CopyMatches:
        """Return the closest match of each of the first `count` images outside its own group."""
        cache_key = compute_digest(self._cache_key, f"leave-one-out, first {count}")
        arrays = get_or_compute_arrays(
            "readings", cache_key, lambda: vars(self._compute_leave_one_out_matches(count))
        )
        matches = CopyMatches(**arrays)
        if not self._cropped_searcher:
            return matches
        return _select_closer_matches(
            matches, self._cropped_searcher.find_leave_one_out_matches(count)
        )

    def _compute_leave_one_out_matches(self, count: int) -> CopyMatches:
        """Return the closest leave-one-out match over all views of the first `count` images."""
        index = self._index
        rows = np.flatnonzero(self._image_indices < count)
        with self.progress.track_task(CALIBRATE_COPY_THRESHOLD, len(rows)) as advance:
            matches = self._map_rows_to_images(index.find_leave_one_out_matches(rows, advance))
        query_images = self._image_indices[rows]
        by_image_and_score = np.lexsort([matches.score, query_images])
        _, first_indices = np.unique(query_images[by_image_and_score], return_index=True)
        return take_rows(matches, by_image_and_score[first_indices])

    def _run_search(
        self, queries: ImageStream, extractor: ShardExtractor, title: str
    ) -> CopyMatches:
        results = run_extractors(queries, {"matches": extractor}, self.progress, title)
        return CopyMatches(**results["matches"])

    def _merge_view_matches(
        self, matches: CopyMatches, queries: ImageStream, extractor: ShardExtractor, title: str
    ) -> CopyMatches:
        """Return `matches` merged with the closer `extractor` matches of the views of `queries`."""
        if self.all_views and isinstance(queries, Dataset):
            for query_indices, view in queries.split_decoding_variants():
                view_matches = self._run_search(view, extractor, title)
                matches = _merge_matches(matches, query_indices, view_matches)
        return matches

    def _map_rows_to_images(self, matches: CopyMatches) -> CopyMatches:
        """Convert `matches.original` from rows of the index to image indices."""
        return replace(matches, original=self._image_indices[matches.original])

    @property
    def _uncropped_extractor(self) -> ShardExtractor:
        """The extractor that searches the uncropped index, building it on the first cache miss."""

        def search_index(queries: Array) -> ExtractedArrays:
            return vars(self._map_rows_to_images(self._index.find_matches(queries)))

        return ShardExtractor(
            cache_key=self._cache_key, extract=search_index, input_size=THUMBNAIL_SIZE
        )

    @cached_property
    def _cropped_searcher(self) -> Self | None:
        """The searcher of the centre-cropped originals, if any data set has that form."""
        if not any(dataset.center_cropped for dataset in self.datasets):
            return None
        cropped_datasets = [dataset.center_cropped or dataset for dataset in self.datasets]
        return replace(self, datasets=cropped_datasets)

    @cached_property
    def _index(self) -> CopyIndex:
        thumbnails = self._load_view_thumbnails()
        logger.debug("Building a copy index of %d thumbnails", len(thumbnails))

        def compute_index_data() -> ExtractedArrays:
            with self.progress.track_task("Merging duplicates", len(thumbnails)) as advance:
                return vars(DeduplicatedEntries.from_thumbnails(thumbnails, self.device, advance))

        arrays = get_or_compute_arrays("surveys", self._content_digest, compute_index_data)
        return CopyIndex(thumbnails, self._groups, self.device, DeduplicatedEntries(**arrays))

    def _load_view_thumbnails(self) -> Array:
        arrays = [load_thumbnails(view.dataset, self.progress) for view in self._views]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)  # avoids a large copy

    @cached_property
    def _views(self) -> list[_IndexedView]:
        """The indexed views in order: each data set as displayed, then the loader views."""
        displayed_views = []
        decoding_variants = []
        start = 0
        for dataset in self.datasets:
            displayed_views.append(
                _IndexedView(image_indices=start + np.arange(len(dataset)), dataset=dataset)
            )
            if self.all_views:
                for indices, view in dataset.split_decoding_variants():
                    decoding_variants.append(
                        _IndexedView(image_indices=start + indices, dataset=view)
                    )
            start += len(dataset)
        return displayed_views + decoding_variants

    @cached_property
    def _image_indices(self) -> IndexArray:
        """The source image index of each row of the copy index."""
        return np.concatenate([view.image_indices for view in self._views])

    @cached_property
    def _groups(self) -> Array | None:
        """The group ID of each row of the copy index, or None if all rows are independent.

        The views of one image have the same ID, which excludes them from each other's scores.
        """
        if groups := [dataset.groups for dataset in self.datasets if dataset.groups is not None]:
            _, group_indices = np.unique_inverse(np.concatenate(groups))
            return group_indices[self._image_indices]
        return self._image_indices if len(self._views) > len(self.datasets) else None

    @cached_property
    def _content_digest(self) -> str:
        """The cache key of `DeduplicatedEntries`: a digest of the code and the indexed pixels."""
        pixels = [np.ascontiguousarray(view.dataset.pixel_digests).data for view in self._views]
        return compute_digest(_CODE_VERSION, str(self.datasets[0].size), *pixels)

    @cached_property
    def _cache_key(self) -> str:
        """The cache key of matches: a digest of `_content_digest` and the group IDs."""
        group_bytes = b"" if self._groups is None else self._groups.data
        return compute_digest(self._content_digest, group_bytes)


def load_thumbnails(dataset: Dataset, progress: ProgressReporter) -> Array:
    """Return the images of `dataset` resized to `THUMBNAIL_SIZE`, through the cache."""
    extractor = ShardExtractor(
        cache_key=THUMBNAIL_FORMAT,
        extract=lambda images: {"thumbnails": images},
        input_size=THUMBNAIL_SIZE,
    )
    title = f"Indexing {dataset.source.path.name}"
    results = run_extractors(dataset, {"resize": extractor}, progress, title)
    return results["resize"]["thumbnails"]


def _merge_matches(
    matches: CopyMatches, query_indices: IndexArray, candidates: CopyMatches
) -> CopyMatches:
    """Return `matches`, with the rows at `query_indices` replaced by closer `candidates`."""
    closer_matches = _select_closer_matches(take_rows(matches, query_indices), candidates)
    merged = {name: values.copy() for name, values in vars(matches).items()}
    for name, values in vars(closer_matches).items():
        merged[name][query_indices] = values
    return CopyMatches(**merged)


def _select_closer_matches(first: CopyMatches, second: CopyMatches) -> CopyMatches:
    """Return each query's lower-scoring match of `first` and `second`; `first` in a tie."""
    is_first_closer = first.score <= second.score
    selected = {
        name: np.where(is_first_closer, values, getattr(second, name))
        for name, values in vars(first).items()
    }
    return CopyMatches(**selected)
