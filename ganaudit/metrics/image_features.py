"""The evaluators' outputs for a set of images, which are the only input of the metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ganaudit.runtime.arrays import Array, FeatureMatrix, take_rows

NO_LABEL = -1
UNKNOWN_LABEL = -2  # a label that is not a class of the training split
_MAX_SUBSET_COUNT = 10


@dataclass(frozen=True)
class ImageFeatures:
    """The features, logits and classes of N images, which are in random order.

    Attributes:
        features: By evaluator, shape (N, dimensions).
        logits: By evaluator, shape (N, the evaluator's classes), if it has a classification head.
        class_probabilities: Shape (N, the project's classes or clusters).
        labels: Shape (N,): a class index, `NO_LABEL` or `UNKNOWN_LABEL`.
        groups: Shape (N,): the group of each image, such as its patient, if there are groups.
    """

    features: dict[str, FeatureMatrix]
    logits: dict[str, FeatureMatrix]
    class_probabilities: Array
    labels: Array
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def predicted_classes(self) -> Array:
        """The index of each image's most probable class."""
        class_indices: Array = self.class_probabilities.argmax(axis=1)
        return class_indices

    @cached_property
    def class_indices(self) -> Array:
        """Each image's label, or its predicted class if it has no known label."""
        return np.where(self.labels >= 0, self.labels, self.predicted_classes)

    def iter_subsets(self, size: int) -> Iterator[Self]:
        """Yield disjoint random subsets of `size` images, at most `_MAX_SUBSET_COUNT` of them."""
        for index in range(min(len(self) // size, _MAX_SUBSET_COUNT)):
            yield take_rows(self, slice(index * size, (index + 1) * size))
