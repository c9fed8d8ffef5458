"""Run extractors over an image stream in one cached pass.

An extractor maps a batch of images to arrays: an evaluator's features, or the copy search's
matches. Each shard is processed in three steps:

1. Look up each extractor's result in the cache.
2. Load the images, if any result is missing. Loading runs one shard ahead of extraction.
3. Run the remaining extractors, in this process or through a `RemoteExecutor`, and cache the
   results.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np

from ganaudit.data.dataset import ImageStream, Shard
from ganaudit.runtime.arrays import Array, Images, ImageSize
from ganaudit.runtime.cache import Namespace, load_cached_arrays, save_cached_arrays
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import ProgressReporter

logger = logging.getLogger(__name__)

ExtractedArrays = dict[str, Array]  # each array has one row for each image


class RemoteExecutor(Protocol):
    """Runs an extractor on other machines. `evaluators.execution` implements it with Dask."""

    @property
    def max_pending_shards(self) -> int:
        """The number of shards to submit ahead of the one whose result is awaited."""

    def submit_images(self, images: Images) -> Callable[[], ExtractedArrays]:
        """Submit `images` for extraction, and return a function that blocks for the result."""

    def close(self) -> None:
        """Close the connection, if one is open. A later `submit_images` reconnects."""


@dataclass(frozen=True)
class ShardExtractor:
    """A function from images to arrays, with the settings for caching and running it.

    Attributes:
        cache_key: Identifies everything besides the images that determines the result. None
            disables caching.
        extract: Maps uint8 images of shape (N, H, W, C) to arrays of N rows.
        input_size: The size to which `extract` first resizes its input with `resize_images`, if
            it does. The stream can then supply images of that size, which is faster.
        cache_namespace: The cache subdirectory that contains the results.
        remote_executor: If set, it runs instead of `extract`.
    """

    cache_key: str | None
    extract: Callable[[Images], ExtractedArrays]
    input_size: ImageSize | None = None
    cache_namespace: Namespace = "readings"
    remote_executor: RemoteExecutor | None = None

    def load_cached_result(self, shard_key: str) -> ExtractedArrays | None:
        """Return the result cached for `shard_key`, or None on a cache miss."""
        if not self.cache_key:
            return None
        return load_cached_arrays(self.cache_namespace, compute_digest(self.cache_key, shard_key))

    def save_cached_result(self, shard_key: str, arrays: ExtractedArrays) -> ExtractedArrays:
        """Cache `arrays` as the result for `shard_key`, and return `arrays`."""
        if self.cache_key:
            entry_key = compute_digest(self.cache_key, shard_key)
            save_cached_arrays(self.cache_namespace, entry_key, arrays)
        return arrays


def run_extractors(
    stream: ImageStream,
    extractors: Mapping[str, ShardExtractor],
    progress: ProgressReporter,
    title: str,
    count: int | None = None,
) -> dict[str, ExtractedArrays]:
    """Run every extractor over `stream`. Identical images are processed once.

    Args:
        stream: The images.
        extractors: The extractors, by name.
        progress: Receives a task with one step for each image.
        title: The title of that task.
        count: Process only the first `count` images. None processes all of them.

    Returns:
        The arrays of each extractor, by its name, with one row for each image in stream order.
    """
    image_count = min(len(stream), count or len(stream))
    logger.debug("%s: running %d extractors on %d images", title, len(extractors), image_count)
    duplicate_filter = _DuplicateFilter()
    unique_shards = duplicate_filter.filter_shards(stream.iter_shards(count))
    results: dict[str, ExtractedArrays] = {name: {} for name in extractors}

    with progress.track_task(title, image_count) as advance:
        completed_count = 0
        for shard_results in extract_shards(unique_shards, extractors):
            rows = duplicate_filter.shard_rows.popleft()
            for name, arrays in shard_results.items():
                _write_rows(results[name], rows, arrays, image_count)
            advance(rows[-1] + 1 - completed_count)
            completed_count = rows[-1] + 1
        advance(image_count - completed_count)  # duplicates at the end of the stream

    for arrays in results.values():
        duplicate_filter.fill_duplicate_rows(arrays)
    return results


def extract_shards(
    shards: Iterable[Shard], extractors: Mapping[str, ShardExtractor]
) -> Iterator[dict[str, ExtractedArrays]]:
    """Yield, for each of `shards` in order, the output arrays of `extractors` by name."""
    remote_executors = [
        extractor.remote_executor for extractor in extractors.values() if extractor.remote_executor
    ]

    def get_max_pending_shards() -> int:
        return max((executor.max_pending_shards for executor in remote_executors), default=0)

    with ThreadPoolExecutor(1) as loader, ExitStack() as connections:
        for executor in remote_executors:
            connections.callback(executor.close)
        loading = (_start_shard_load(shard, extractors, loader) for shard in shards)
        extracting = (
            {name: _start_extraction(shard, name, extractors[name]) for name in extractors}
            for shard in _prefetch_items(loading, get_depth=lambda: 1)
        )
        for result_getters in _prefetch_items(extracting, get_depth=get_max_pending_shards):
            yield {name: get_result() for name, get_result in result_getters.items()}


@dataclass
class _PendingShard:
    """A shard after cache lookup. Each extractor has either a cached result or an image getter."""

    key: str
    cached_results: dict[str, ExtractedArrays] = field(default_factory=dict)
    image_getters: dict[str, Callable[[], Images]] = field(default_factory=dict)


def _start_shard_load(
    shard: Shard, extractors: Mapping[str, ShardExtractor], loader: Executor
) -> _PendingShard:
    """Return `shard` with its cached results. For cache misses, `loader` prefetches its images."""
    pending_shard = _PendingShard(key=shard.key)
    for name, extractor in extractors.items():
        if cached_result := extractor.load_cached_result(shard.key):
            pending_shard.cached_results[name] = cached_result
    for name in extractors.keys() - pending_shard.cached_results.keys():
        get_images: Callable[[], Images] = partial(shard.load_images, extractors[name].input_size)
        if shard.supports_prefetch:
            get_images = loader.submit(get_images).result
        pending_shard.image_getters[name] = get_images
    return pending_shard


def _start_extraction(
    shard: _PendingShard, name: str, extractor: ShardExtractor
) -> Callable[[], ExtractedArrays]:
    """Run or submit the extractor `name` on `shard`, and return a getter for its result."""
    if name in shard.cached_results:
        arrays = shard.cached_results[name]
    elif extractor.remote_executor:
        wait_for_result = extractor.remote_executor.submit_images(shard.image_getters[name]())
        shard_key = shard.key  # a closure over `shard` would keep its images in memory
        return lambda: extractor.save_cached_result(shard_key, wait_for_result())
    else:
        arrays = extractor.save_cached_result(
            shard.key, extractor.extract(shard.image_getters[name]())
        )
    return partial(dict, arrays)


def _prefetch_items[Item](items: Iterable[Item], get_depth: Callable[[], int]) -> Iterator[Item]:
    """Yield `items` in order, while consuming the iterable `get_depth()` items ahead."""
    buffer: deque[Item] = deque()
    for item in items:
        buffer.append(item)
        while len(buffer) > get_depth():
            yield buffer.popleft()
    yield from buffer


def _write_rows(
    destination: ExtractedArrays, rows: list[int], arrays: ExtractedArrays, row_count: int
) -> None:
    """Write `arrays` to `rows` of `destination`, allocating `row_count` rows on first use."""
    for key, values in arrays.items():
        if key not in destination:
            destination[key] = np.empty((row_count, *values.shape[1:]), values.dtype)
        destination[key][rows] = values


@dataclass
class _DuplicateFilter:
    """Removes duplicate images from a sequence of shards, and restores their results afterwards.

    Attributes:
        original_rows: Maps the row of each duplicate to the row of its first occurrence.
        shard_rows: The stream rows of each shard that `filter_shards` has yielded, oldest first.
    """

    original_rows: dict[int, int] = field(default_factory=dict)
    shard_rows: deque[list[int]] = field(default_factory=deque)

    def filter_shards(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        """Yield `shards` with duplicate images removed, skipping shards that become empty."""
        first_row_by_digest: dict[str, int] = {}
        start = 0
        for shard in shards:
            unique_rows = []
            for row, image_digest in enumerate(shard.digests, start):
                first_row = first_row_by_digest.setdefault(image_digest, row)
                if first_row == row:
                    unique_rows.append(row)
                else:
                    self.original_rows[row] = first_row
            if unique_rows:
                self.shard_rows.append(unique_rows)
                if len(unique_rows) == len(shard):
                    yield shard
                else:
                    yield shard.select_images([row - start for row in unique_rows])
            start += len(shard)

    def fill_duplicate_rows(self, arrays: ExtractedArrays) -> None:
        """Copy each first occurrence's row of `arrays` to the rows of its duplicates, in place."""
        for values in arrays.values():
            values[list(self.original_rows)] = values[list(self.original_rows.values())]
