"""The copy index: each query's best match in a training set, its score, and the copy threshold.

1. Deduplicate (`DeduplicatedEntries`). Identical training images become one entry. Entries of one
   group, and entries that differ by a few pixel levels, form a duplicate group.
2. Retrieve (`retrieval.py`). The query and its mirror image, in a grid of shifts and crops, are
   compared with the entries by a low-frequency descriptor. The result is twelve candidates.
3. Align (`alignment.py`). Each candidate is fitted to the query by shift, zoom, blur, gain and
   offset, which leaves a residual.
4. Score. The smallest residual is divided by the mean of the three smallest residuals outside that
   candidate's duplicate group.

One image fits a copy much better than all others do. A blurry or typical image is close to many
images, which an absolute distance mistakes for copying and the ratio does not. Blur also removes
the details that distinguish similar images, so the ratio is multiplied by the square root of the
fitted blur factor. The other residuals are capped at that of a blank image. A query whose contrast
is only quantization error has up to 1 added to its score, so that a blank image matches nothing.

A copy is near-exact if the root-mean-square difference between its thumbnail, mirrored or not, and
the original's is under 0.75 levels and under 5% of the original's contrast. Every exact copy is
near-exact, except that a thumbnail of uniform color is never a copy.

Scores have no absolute scale, so `CopyThreshold` is calibrated on real images that are not copies.
"""

import logging
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from ganaudit.copy_detection.alignment import (
    RESIDUAL_FLOOR,
    AlignmentResult,
    align_originals,
    sample_queries,
)
from ganaudit.copy_detection.descriptors import (
    INDEXING_BATCH_SIZE,
    NEAR_EXACT_TOLERANCE,
    DescriptorExtractor,
    compute_contrast,
    compute_thumbnail_digests,
    convert_to_gray,
    find_duplicate_representatives,
    is_within_tolerance,
    stack_mirrored_images,
)
from ganaudit.copy_detection.retrieval import CandidateRetriever, RetrievedCandidates
from ganaudit.runtime.arrays import Array, IndexArray, take_rows
from ganaudit.runtime.devices import CPU, AdaptiveBatchSize, handle_out_of_memory, use_full_float32
from ganaudit.runtime.errors import DataError
from ganaudit.runtime.progress import ProgressCallback
from ganaudit.schema.evidence import CopyBaseline, CopyStatistics, Histogram

logger = logging.getLogger(__name__)

TARGET_FALSE_POSITIVE_RATE = 0.002  # the fraction of unseen real images that the threshold flags
DUPLICATE_SCORE = 0.25  # a real image with a lower score is a re-encoded or cropped duplicate

_OTHER_CANDIDATE_COUNT = 3  # the candidates in the denominator of the score
_NEAR_EXACT_SCORE_FACTOR = 0.01  # flags a near-exact copy however well the other candidates fit
_QUERY_BATCH_SIZE = 128  # for retrieval
_CPU_SUB_BATCH_SIZE = 32  # for descriptors and alignment, to stay within the CPU cache


@dataclass(frozen=True)
class CopyMatches:
    """Each query's best match. All shapes are (query_count,).

    Attributes:
        original: The index of the matched training image; of identical images, the first.
        score: The copy score: 0 for an exact copy, and near 1 if all candidates fit equally well.
        distance: The distance to the nearest descriptor: 0 if equal, 1 if opposite.
        near_exact: Whether the query is within `NEAR_EXACT_TOLERANCE` of the matched image.
    """

    original: IndexArray
    score: Array
    distance: Array
    near_exact: Array

    @property
    def is_duplicate(self) -> Array:
        """A mask of the queries that, if they are real images, duplicate a training image."""
        mask: Array = self.near_exact | (self.score < DUPLICATE_SCORE)
        return mask


@dataclass(frozen=True)
class DeduplicatedEntries:
    """The expensive, cacheable part of a `CopyIndex`. It does not depend on the images' groups.

    Identical and mirrored images share one entry. Entries are ordered by their first image.

    Attributes:
        image_entries: Each image's entry index.
        entry_images: The index of each entry's first image.
        representatives: For each entry, the index of the image that represents its near-duplicates.
        descriptors: Shape (entry_count, 40).
        sorted_digests: The thumbnail digests of the entries, in ascending order.
        digest_entries: The entry index of each of `sorted_digests`.
    """

    image_entries: IndexArray
    entry_images: IndexArray
    representatives: IndexArray
    descriptors: Array
    sorted_digests: Array
    digest_entries: IndexArray

    @classmethod
    def from_thumbnails(
        cls, thumbnails: Array, device: torch.device, advance: ProgressCallback = lambda _: None
    ) -> Self:
        """Deduplicate `thumbnails` and compute their descriptors on `device`.

        `advance` receives one step per thumbnail.
        """
        digests = [
            compute_thumbnail_digests(thumbnails[batch])
            for batch in _make_batch_slices(len(thumbnails))
        ]
        sorted_digests, first_images, digest_indices, _ = np.unique_all(np.concatenate(digests))
        entry_images = np.sort(first_images)
        digest_entries = np.searchsorted(entry_images, first_images)
        advance(len(thumbnails) - len(entry_images))

        with use_full_float32(), handle_out_of_memory("build the copy index"):
            extractor = DescriptorExtractor.from_thumbnails(thumbnails, device)
            representatives = find_duplicate_representatives(
                thumbnails, entry_images, extractor, device, advance
            )
            descriptors = []
            for batch in _make_batch_slices(len(entry_images)):
                images = convert_to_gray(thumbnails[entry_images[batch]], device)
                descriptors.append(extractor.compute_original_descriptors(images).cpu())
            return cls(
                image_entries=digest_entries[digest_indices],
                entry_images=entry_images,
                representatives=representatives,
                descriptors=torch.cat(descriptors).numpy(),
                sorted_digests=sorted_digests,
                digest_entries=digest_entries,
            )

    def find_exact_duplicates(self, thumbnails: Array) -> IndexArray:
        """Return the entry index that equals each of `thumbnails` or its mirror image, else -1."""
        digests = compute_thumbnail_digests(thumbnails)
        last_index = len(self.sorted_digests) - 1
        indices = np.searchsorted(self.sorted_digests, digests).clip(max=last_index)
        return np.where(self.sorted_digests[indices] == digests, self.digest_entries[indices], -1)


def _make_batch_slices(count: int) -> list[slice]:
    starts = range(0, count, INDEXING_BATCH_SIZE)
    return [slice(start, start + INDEXING_BATCH_SIZE) for start in starts]


class CopyIndex:
    """A searchable index of a training set.

    Args:
        thumbnails: The training images as uint8, shape (image_count, 28, 28, 3).
        groups: An integer ID for each image, equal for images of one subject, such as a patient or
            video. By default, each image is its own group.
        device: The device on which to search.
        data: The `DeduplicatedEntries` of `thumbnails`, if it is cached. If None, it is computed.
    """

    @handle_out_of_memory("build the copy index")
    def __init__(
        self,
        thumbnails: Array,
        groups: Array | None = None,
        device: torch.device = CPU,
        data: DeduplicatedEntries | None = None,
    ) -> None:
        count = len(thumbnails)
        groups = np.arange(count) if groups is None else np.asarray(groups, np.int64)
        if count == 0 or len(groups) != count:
            raise ValueError(
                f"Cannot index {count} thumbnails with {len(groups)} group IDs. Expected at least "
                "one thumbnail, and one group ID per thumbnail."
            )
        logger.debug("Building a copy index of %d images on %s", count, device)
        self._thumbnails = thumbnails
        self._groups = groups
        self._device = device
        self._batch_size = AdaptiveBatchSize(
            size=_QUERY_BATCH_SIZE, operation=f"search {count:,} images for copies"
        )
        self._data = data or DeduplicatedEntries.from_thumbnails(thumbnails, device)
        self._duplicate_groups = groups[self._data.representatives]
        self._descriptors = self._to_tensor(self._data.descriptors)
        with use_full_float32():
            self._extractor = DescriptorExtractor.from_thumbnails(thumbnails, device)
            self._retriever = CandidateRetriever(
                descriptors=self._descriptors,
                groups=self._to_tensor(groups[self._data.entry_images]),
                duplicate_groups=self._to_tensor(self._duplicate_groups),
            )

    def find_matches(
        self, thumbnails: Array, advance: ProgressCallback = lambda _: None
    ) -> CopyMatches:
        """Return the best match of each of `thumbnails`. `advance` receives one step for each."""
        return self._find_matches_in_batches(thumbnails, None, advance)

    def find_leave_one_out_matches(
        self, indices: IndexArray, advance: ProgressCallback = lambda _: None
    ) -> CopyMatches:
        """Return the leave-one-out matches of the indexed images at `indices`.

        Each image's group and duplicates are excluded, because duplicates within the training set
        would inflate the false positive rate. `advance` receives one step per image.

        Raises:
            DataError: If every entry is excluded for some image.
        """
        duplicate_groups = self._duplicate_groups[self._data.image_entries[indices]]
        exclusions = np.stack([self._groups[indices], duplicate_groups], 1)
        return self._find_matches_in_batches(self._thumbnails[indices], exclusions, advance)

    @property
    def _sub_batch_size(self) -> int:
        size = self._batch_size.size
        return size if self._device.type == "cuda" else min(size, _CPU_SUB_BATCH_SIZE)

    def _find_matches_in_batches(
        self, thumbnails: Array, exclusions: Array | None, advance: ProgressCallback
    ) -> CopyMatches:
        query_count = len(thumbnails)
        matches = CopyMatches(
            original=np.empty(query_count, np.intp),
            score=np.empty(query_count, float),
            distance=np.empty(query_count, float),
            near_exact=np.empty(query_count, bool),
        )

        @use_full_float32()
        def search_batch(batch: slice) -> int:
            # Pad the last batch with its last query: a product's rounding depends on its shape.
            count: int = batch.stop - batch.start
            padded_count = count + -count % self._sub_batch_size
            rows = batch.start + np.arange(padded_count).clip(max=count - 1)
            batch_exclusions = None if exclusions is None else self._to_tensor(exclusions[rows])
            for name, values in vars(self._match_batch(thumbnails[rows], batch_exclusions)).items():
                getattr(matches, name)[rows] = values
            return count

        for count in self._batch_size.map_batches(query_count, search_batch):
            advance(count)
        return matches

    def _match_batch(self, thumbnails: Array, exclusions: Tensor | None) -> CopyMatches:
        """Return the best match of each of `thumbnails`, among the entries not in `exclusions`."""
        images = convert_to_gray(thumbnails, self._device)
        sub_batches = images.split(self._sub_batch_size)
        queries = torch.cat(
            [self._extractor.compute_query_descriptors(batch) for batch in sub_batches]
        )
        candidates = self._retriever.retrieve_candidates(queries, exclusions)
        is_valid = candidates.similarities.isfinite().cpu().numpy()
        if not is_valid[:, 0].all():
            raise DataError(
                "Cannot calibrate copy detection: the training images are all duplicates or all "
                "in one group. Add distinct images from another group to the training split."
            )
        similarities, alignment = self._align_candidates(images, queries, candidates)
        entries, scores = self._score_candidates(
            alignment, candidates.entries.cpu().numpy(), is_valid
        )
        distances = ((1 - similarities) / 2).clamp(0, 1).sqrt().cpu().numpy()

        # Exact copies are found by digest, so that retrieval cannot miss one.
        exact_entries = self._data.find_exact_duplicates(thumbnails)
        is_exact = exact_entries >= 0
        is_exact[is_exact] = compute_contrast(thumbnails[is_exact]) > 0
        if exclusions is not None:
            exact_column = self._to_tensor(exact_entries[:, None])
            is_exact &= ~self._retriever.is_excluded(exact_column, exclusions)[:, 0].cpu().numpy()

        originals = self._data.entry_images[np.where(is_exact, exact_entries, entries)]
        is_near_exact = is_exact | is_within_tolerance(
            thumbnails, self._thumbnails[originals], NEAR_EXACT_TOLERANCE
        )
        near_exact_scores = _NEAR_EXACT_SCORE_FACTOR * scores
        return CopyMatches(
            original=originals,
            score=np.select([is_exact, is_near_exact], [0, near_exact_scores], scores),
            distance=np.where(is_exact, 0, distances),
            near_exact=is_near_exact,
        )

    def _align_candidates(
        self, images: Tensor, queries: Tensor, candidates: RetrievedCandidates
    ) -> tuple[Tensor, AlignmentResult]:
        """Align `candidates` with the query `images`, whose descriptors are `queries`.

        Each fit is initialized with the most similar pose.

        Returns:
            Each query's similarity to its nearest candidate, recomputed so that its rounding does
            not depend on the retrieval method; and one alignment per (query, candidate) pair.
        """
        nearest_similarities = []
        alignments = []
        for start in range(0, len(images), self._sub_batch_size):
            batch = slice(start, start + self._sub_batch_size)
            entries = candidates.entries[batch]
            rows = torch.arange(len(entries), device=self._device)[:, None]
            orientations = rows, candidates.is_mirrored[batch]
            products = queries[batch][orientations] * self._descriptors[entries][:, :, None]
            similarities, pose_indices = products.sum(3).max(2)
            nearest_similarities.append(similarities[:, 0])

            image_indices = self._data.entry_images[entries.flatten().cpu().numpy()]
            originals = convert_to_gray(self._thumbnails[image_indices], self._device)
            targets = sample_queries(stack_mirrored_images(images[batch]))[orientations].flatten(
                0, 1
            )
            alignments.append(align_originals(targets, originals, pose_indices.flatten()))
        alignment = AlignmentResult(*map(torch.cat, zip(*alignments, strict=True)))
        return torch.cat(nearest_similarities), alignment

    def _score_candidates(
        self, alignment: AlignmentResult, entries: Array, is_valid: Array
    ) -> tuple[IndexArray, Array]:
        """Return each query's entry with the smallest `alignment` residual, and its copy score.

        Only the `entries` where `is_valid` is True are eligible. The module docstring defines the
        score.
        """
        residuals, blank_residuals, blur_factors = (
            values.cpu().numpy().reshape(entries.shape) for values in alignment
        )
        residuals = np.where(is_valid, residuals, np.inf)
        best = np.arange(len(entries)), residuals.argmin(1)
        best_groups = self._duplicate_groups[entries[best], None]
        is_same_group = self._duplicate_groups[entries] == best_groups
        other_residuals = np.where(
            is_same_group, blank_residuals, np.minimum(residuals, blank_residuals)
        )
        reference_residuals = np.sort(other_residuals, 1)[:, :_OTHER_CANDIDATE_COUNT].mean(1)
        low_contrast_penalty = (RESIDUAL_FLOOR / blank_residuals[best]) ** 2
        ratios = residuals[best] / reference_residuals
        return entries[best], ratios * np.sqrt(blur_factors[best]) + low_contrast_penalty

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self._device)


@dataclass(frozen=True)
class CopyThreshold:
    """The score at or below which a match is flagged as a copy, with its calibration record."""

    baseline: CopyBaseline

    @classmethod
    def from_unseen_matches(
        cls, unseen: CopyMatches, groups: Array | None, source: Literal["audit", "holdout", "train"]
    ) -> Self:
        """Return the threshold that flags `TARGET_FALSE_POSITIVE_RATE` of `unseen`.

        Natural duplicates of training images are excluded from the threshold and from the false
        positives, because a generator can produce one only by copying.

        Args:
            unseen: The matches of real images that are not copies.
            groups: Their group IDs, if any. Only the lowest score of each group sets the threshold.
            source: The split that the images are from.
        """
        groups = np.arange(len(unseen.score)) if groups is None else groups
        order = np.flatnonzero(~unseen.is_duplicate)
        order = order[np.argsort(unseen.score[order], kind="stable")]
        lowest_per_group = order[np.sort(np.unique(groups[order], return_index=True)[1])]
        target_count = max(1, round(TARGET_FALSE_POSITIVE_RATE * len(order)))
        threshold = float(unseen.score[lowest_per_group[:target_count]].max(initial=0))

        # If all images are duplicates, none is excluded: a false positive rate of 100% then
        # prevents any pass.
        indices = order if len(order) else np.arange(len(groups))
        calibration_matches = take_rows(unseen, indices)
        flags = _apply_threshold(calibration_matches, threshold)
        baseline = CopyBaseline(
            source=source,
            threshold=threshold,
            clumping=float(flags.sum() / len(np.unique(groups[indices][flags]))),
            copies=_summarize_matches(calibration_matches, flags),
            duplicates=len(groups) - len(indices),
        )
        return cls(baseline)

    def flag_copies(self, matches: CopyMatches) -> Array:
        """Return a mask of the `matches` that are duplicates or score at most the threshold."""
        return _apply_threshold(matches, self.baseline.threshold)

    def count_copies(self, matches: CopyMatches) -> CopyStatistics:
        """Return the number of copies in `matches`, and the histogram of the match distances."""
        return _summarize_matches(matches, self.flag_copies(matches))


def _apply_threshold(matches: CopyMatches, threshold: float) -> Array:
    flags: Array = (matches.score <= threshold) | matches.is_duplicate
    return flags


def _summarize_matches(matches: CopyMatches, flags: Array) -> CopyStatistics:
    counts, _ = np.histogram(matches.distance, bins=100, range=(0, 1))
    return CopyStatistics(
        searched=len(flags),
        flagged=int(flags.sum()),
        near_exact=int(matches.near_exact.sum()),
        originals=len(np.unique(matches.original[flags])),
        distances=Histogram(counts=counts.tolist(), median=float(np.median(matches.distance))),
    )
