"""Measure whether adding a run's samples to the training data improves a classifier.

Two sets of classifiers are trained with the same network, step count, augmentation and seeds: one
on real images, and one on real images plus samples. Both are scored on the holdout, so the gain is
what the samples add beyond ordinary augmentation.
"""

import logging
from functools import cached_property, partial

import numpy as np
import torch

from ganaudit.data.dataset import Dataset, ImageStream
from ganaudit.evaluators import classifier
from ganaudit.evaluators.classifier import ClassifierEvaluator, LabelledImages
from ganaudit.metrics.image_features import ImageFeatures
from ganaudit.metrics.seeds import estimate_paired_gain
from ganaudit.project.evaluators import load_training_examples
from ganaudit.project.splits import list_class_names
from ganaudit.runtime.arrays import Array, get_classifier_size
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.runtime.errors import DataError
from ganaudit.runtime.files import compute_bytes_digest, compute_digest
from ganaudit.runtime.progress import (
    TRAIN_ON_REAL_IMAGES,
    TRAIN_ON_RUN,
    ProgressCallback,
    ProgressReporter,
)
from ganaudit.schema.evidence import DownstreamResult, Estimate

logger = logging.getLogger(__name__)

DOWNSTREAM_SEED_COUNT = 5


class DownstreamTest:
    """Compares classifiers trained on `train` with and without a run's samples, on `holdout`.

    Raises:
        DataError: A holdout image has no label, or one that the training split lacks.
    """

    def __init__(
        self, train: Dataset, holdout: Dataset, device: torch.device, progress: ProgressReporter
    ) -> None:
        self._device = device
        self._progress = progress
        self._class_names = list_class_names(train)
        self._image_size = get_classifier_size(train.size)
        self._real_examples = load_training_examples(train, self._class_names, self._image_size)
        self._test_examples = load_training_examples(holdout, self._class_names, self._image_size)
        self._test_groups = holdout.select_images(slice(len(self._test_examples.labels))).groups
        self._step_count = classifier.get_training_step_count(len(self._real_examples.labels))
        if (self._test_examples.labels < 0).any():
            raise DataError(
                "The downstream criterion requires a training-split class label on every holdout "
                "image. Label both splits with the same classes, or pass a --policy without "
                "`downstream`."
            )

    def measure_gain(
        self, run_name: str, samples: ImageStream, image_features: ImageFeatures
    ) -> DownstreamResult:
        """Return the change in holdout accuracy from adding `samples` to the training data.

        Args:
            run_name: The name of the run, for the progress title.
            samples: The run's samples, of which the first `len(image_features)` are used.
            image_features: Supplies the labels: the requested classes if every sample has one, and
                otherwise the predicted classes.
        """
        logger.info("Running the downstream test on %s", run_name)
        has_labels = bool((image_features.labels >= 0).all())
        shards = samples.iter_shards(len(image_features))
        generated_examples = LabelledImages(
            images=np.concatenate([shard.load_images(self._image_size) for shard in shards]),
            labels=image_features.labels if has_labels else image_features.predicted_classes,
        )
        scores = self._score_classifiers(
            [self._real_examples, generated_examples], TRAIN_ON_RUN.format(name=run_name)
        )
        gains = scores - self._baseline_scores

        def estimate_gain(is_included: Array) -> Estimate:
            groups = None if self._test_groups is None else self._test_groups[is_included]
            return estimate_paired_gain(gains[:, is_included], groups)

        test_labels = self._test_examples.labels
        return DownstreamResult(
            labels="asked" if has_labels else "classifier",
            seeds=DOWNSTREAM_SEED_COUNT,
            steps=self._step_count,
            baseline=float(self._baseline_scores.mean()),
            gain=estimate_gain(test_labels >= 0),
            family_gain={
                self._class_names[class_index]: estimate_gain(test_labels == class_index)
                for class_index in np.unique(test_labels)
            },
        )

    @cached_property
    def _baseline_scores(self) -> Array:
        return self._score_classifiers([self._real_examples], TRAIN_ON_REAL_IMAGES)

    def _score_classifiers(self, training_sets: list[LabelledImages], title: str) -> Array:
        """Train a classifier on `training_sets` for each seed, and return cached holdout scores.

        Returns:
            Shape (seeds, holdout images): 1 where the prediction is correct, and otherwise 0.
        """
        array_digests = [
            f"{array.shape}{compute_bytes_digest(array.tobytes())}"
            for examples in [*training_sets, self._test_examples]
            for array in examples
        ]
        input_digest = compute_digest(classifier.TRAINING_RECIPE, *array_digests)
        scores = []
        with self._progress.track_task(title, DOWNSTREAM_SEED_COUNT * self._step_count) as advance:
            for seed in range(DOWNSTREAM_SEED_COUNT):
                settings = (len(self._class_names), self._step_count, seed)
                cache_key = compute_digest(input_digest, str(settings))
                compute = partial(self._train_and_score_classifier, training_sets, seed, advance)
                scores.append(get_or_compute_arrays("downstream", cache_key, compute)["hits"])
        return np.array(scores, float)

    def _train_and_score_classifier(
        self, training_sets: list[LabelledImages], seed: int, advance: ProgressCallback
    ) -> dict[str, Array]:
        class_count = len(self._class_names)
        network = classifier.train_network(
            training_sets,
            class_count,
            self._step_count,
            self._device,
            advance,
            seed=seed,
            flip=True,
        )
        evaluator = ClassifierEvaluator.from_network(network, self._image_size[0], self._device)
        logits = evaluator.compute_logits(evaluator.embed_images(self._test_examples.images))
        return {"hits": logits.argmax(axis=1) == self._test_examples.labels}
