"""Detect runs whose samples mostly match, and which therefore count as one seed.

Generators are compared on equal latents, and pre-generated samples are compared as sets. Every run
is still measured and judged, since any of them may be the file that is released.
"""

from collections.abc import Iterator
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from ganaudit.copy_detection.search import CopySearcher
from ganaudit.data.dataset import Dataset, ImageStream
from ganaudit.data.pixels import resize_images
from ganaudit.generators.sampling import GeneratedImages
from ganaudit.runtime.arrays import THUMBNAIL_SIZE, Array
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import RunEvidence

# Two generators' images of one latent match if they are closer than this fraction of the distance
# between images of different latents. docs/checkpoints.md gives the measurements behind it.
_MAX_DISTANCE_RATIO = 0.1
_MIN_OVERLAP_FRACTION = 0.5
_QUERY_COUNT = 128  # samples of one set that are searched for in another


class _RunOverlap(NamedTuple):
    """The fraction of matching samples between the runs at `first_index` and `second_index`."""

    first_index: int
    second_index: int
    overlap_fraction: float


def mark_duplicate_runs(
    runs: list[RunEvidence],
    streams: dict[str, ImageStream],
    device: torch.device,
    progress: ProgressReporter,
) -> list[RunEvidence]:
    """Return `runs`, with `duplicate_of` set on all but the first of each set of duplicates.

    Duplication is transitive: the sets are the connected components of the pairwise relation.

    Args:
        runs: The runs to compare.
        streams: Their samples, by run name.
        device: Where the copy search runs.
        progress: Receives progress updates.
    """
    generators = {}
    sample_sets = {}
    for index, run in enumerate(runs):
        stream = None if run.non_finite else streams.get(run.name)
        if isinstance(stream, GeneratedImages):
            generators[index] = stream
        elif isinstance(stream, Dataset):
            sample_sets[index] = stream

    adjacency = np.zeros((len(runs), len(runs)), bool)
    for first_index, second_index, overlap_fraction in chain(
        _compare_generators(generators), _compare_sample_sets(sample_sets, device, progress)
    ):
        adjacency[first_index, second_index] = overlap_fraction >= _MIN_OVERLAP_FRACTION
    _, components = connected_components(adjacency, directed=False)

    first_run_by_component: dict[int, RunEvidence] = {}
    marked_runs = []
    for run, component in zip(runs, components, strict=True):
        first_run = first_run_by_component.setdefault(component, run)
        duplicate_of = None if first_run is run else first_run.digest
        marked_runs.append(run.model_copy(update={"duplicate_of": duplicate_of}))
    return marked_runs


def _compare_generators(generators: dict[int, GeneratedImages]) -> Iterator[_RunOverlap]:
    """Yield the overlap of each pair of `generators`, on the latents common to all runs."""
    if len(generators) < 2:
        return
    vectors = {index: _generate_thumbnail_vectors(samples) for index, samples in generators.items()}
    for first_index, second_index in combinations(vectors, 2):
        ratios = _compute_distance_ratios(vectors[first_index], vectors[second_index])
        yield _RunOverlap(
            first_index=first_index,
            second_index=second_index,
            overlap_fraction=float(np.mean(ratios < _MAX_DISTANCE_RATIO)),
        )


def _generate_thumbnail_vectors(samples: GeneratedImages) -> Array:
    """Return one flattened thumbnail of `samples` for each latent common to all runs."""
    thumbnails = resize_images(samples.read_shared_latent_images(), THUMBNAIL_SIZE)
    return thumbnails.reshape(len(thumbnails), -1).astype(np.float64)


def _compute_distance_ratios(first: Array, second: Array) -> Array:
    """Return the per-latent distance between `first` and `second`, divided by their spread.

    The spread is the smaller of the two generators' median distances between different latents.
    Both arguments have shape (latents, pixels).
    """
    spread = min(
        np.median(np.linalg.norm(np.diff(vectors, axis=0), axis=1)) for vectors in (first, second)
    )
    # A collapsed generator has no spread, and then coincides only with identical images.
    ratios: Array = np.linalg.norm(first - second, axis=1) / max(spread, 1e-9)
    return ratios


def _compare_sample_sets(
    sample_sets: dict[int, Dataset], device: torch.device, progress: ProgressReporter
) -> Iterator[_RunOverlap]:
    """Yield the overlap of each pair of `sample_sets`, querying the larger with the smaller.

    The copy search is unaffected by reordering, re-encoding, noise and mirroring.
    """
    largest_first = sorted(sample_sets.items(), key=lambda item: -len(item[1]))
    for position, (larger_index, larger) in enumerate(largest_first):
        searcher = CopySearcher([larger], device, progress)
        for smaller_index, smaller in largest_first[position + 1 :]:
            queries = smaller.select_images(slice(_QUERY_COUNT))  # a `Dataset` is in random order
            matches = searcher.find_matches(queries, "Comparing the runs")
            yield _RunOverlap(
                first_index=larger_index,
                second_index=smaller_index,
                overlap_fraction=float(matches.is_duplicate.mean()),
            )
