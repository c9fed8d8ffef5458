"""Pools of images for `error_rates`: embedded and searched once, then resampled in each trial."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.baseline_detectors import TrainingFeatures
from ganaudit.copy_detection.search import CopySearcher
from ganaudit.data.transforms import COPY_TRANSFORMS, CorruptedImages, generate_uniform_noise
from ganaudit.evaluators.execution import extract_features
from ganaudit.evaluators.registry import create_pretrained_evaluator
from ganaudit.generators.run_set import open_run_set
from ganaudit.measurement.metric_calculator import FeaturesAndMatches
from ganaudit.project.evaluators import train_classifier
from ganaudit.project.locking import LockedModels, fit_clusters
from ganaudit.project.splits import list_class_names, split_dataset
from ganaudit.runtime.arrays import concatenate_rows
from ganaudit.runtime.devices import CPU
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.options import AuditOptions

FIXTURES = Path(__file__).parents[1] / "fixtures"
NO_PROGRESS = ProgressReporter()
RARE_CLASS = "3"  # it has 25 real images in a small project


@dataclass(frozen=True)
class Pool(FeaturesAndMatches):
    """The features and matches of a set of images, with the baseline detectors' statistics."""

    detector_statistics: dict


class PoolBuilder:
    """The evaluators and copy indexes of one training set.

    Args:
        train: The training set.
        classifier_data: The part of it on which the classifier is trained.
        leak_data: The holdout of the leak search, which cannot be resampled in each trial.
        evaluator: The name of the evaluator whose metrics are judged.
    """

    def __init__(self, train, classifier_data, leak_data, evaluator="classifier"):
        self.class_names = list_class_names(train)
        classifier = train_classifier(classifier_data, self.class_names, CPU, NO_PROGRESS)
        evaluators = {"classifier": classifier}
        if evaluator != "classifier":
            evaluators[evaluator] = create_pretrained_evaluator(evaluator, CPU)
        self.models = LockedModels(
            evaluators=evaluators,
            judged_evaluators=[evaluator],
            class_evaluator="classifier",
            class_names=self.class_names,
            cluster_centres=None,
        )
        self.searchers = {
            "train": CopySearcher([train], CPU, NO_PROGRESS),
            "holdout": CopySearcher([leak_data], CPU, NO_PROGRESS),
        }
        features = extract_features(train, {"": classifier}, NO_PROGRESS, "")[""]
        self.training_features = TrainingFeatures(features)

    def remove_duplicates(self, images):
        """Drop natural duplicates of indexed images, which would correctly count as copies."""
        masks = [
            searcher.find_matches(images, "").is_duplicate for searcher in self.searchers.values()
        ]
        return images.select_images(~np.any(masks, axis=0))

    def build_pool(self, images):
        features = extract_features(images, self.models.evaluators, NO_PROGRESS, "")
        matches = {
            split: searcher.find_matches(images, "") for split, searcher in self.searchers.items()
        }
        return Pool(
            image_features=self.models.build_image_features(features, images.labels),
            matches=matches,
            detector_statistics=self.training_features.compute_statistics(features["classifier"]),
        )


def build_large_pools(train, leak_data, unseen, include_gans):
    """Return the pools for `trials.run_large_trial`."""
    _, classifier_data = split_dataset(train, 2000)
    builder = PoolBuilder(train, classifier_data, leak_data)
    unseen = builder.remove_duplicates(unseen.select_images(slice(24_000)))
    print(f"{len(unseen):,} unseen images remain after removing duplicates")

    def build_transformed_pool(images, count, transform):
        return builder.build_pool(CorruptedImages(images.select_images(slice(count)), (transform,)))

    pools = {
        "class_names": builder.class_names,
        "unseen": builder.build_pool(unseen),
        "blurred": build_transformed_pool(unseen, 12_000, COPY_TRANSFORMS["blurred"]),
        "noise": build_transformed_pool(unseen, 1500, generate_uniform_noise),
    }
    for name, transform in COPY_TRANSFORMS.items():
        pools[f"{name} copies"] = build_transformed_pool(train, 1000, transform)
    if include_gans:
        options = AuditOptions(generator=f"{FIXTURES / 'model.py'}:Generator")
        run_set = open_run_set(FIXTURES / "good", train, 3000, options, CPU, NO_PROGRESS)
        pools["gans"] = [builder.build_pool(samples) for samples in run_set.streams.values()]
    unlabelled_data = replace(classifier_data, labels=None)
    evaluator = train_classifier(unlabelled_data, [], CPU, NO_PROGRESS)
    pools["clusters"] = extract_cluster_features(classifier_data, unseen, evaluator)
    return pools


def build_inception_pools(train, leak_data, unseen):
    """Return the pools for `trials.run_inception_trial`."""
    _, classifier_data = split_dataset(train, 2000)
    builder = PoolBuilder(train, classifier_data, leak_data, "inception-tv")
    unseen = builder.remove_duplicates(unseen.select_images(slice(8000)))
    inception = builder.models.evaluators["inception-tv"]
    return {
        "class_names": builder.class_names,
        "unseen": builder.build_pool(unseen),
        "clusters": extract_cluster_features(classifier_data, unseen, inception),
    }


def build_small_pools(images, seed):
    """Return the pools of one project for `trials.run_small_trial`.

    It has 720 training images, 20 of them in the rare class. Its holdout will have 180 and 5.
    """
    images = images.select_images(np.random.default_rng(seed).permutation(len(images)))
    rare_indices = np.flatnonzero(images.labels == RARE_CLASS)
    common_indices = np.flatnonzero(images.labels != RARE_CLASS)

    def select_blocks(start, stop):  # a block is 1 rare image and 35 others
        indices = np.concatenate([rare_indices[start:stop], common_indices[35 * start : 35 * stop]])
        return images.select_images(np.sort(indices))

    train = select_blocks(0, 20)
    leak_data = select_blocks(20, 25)
    unseen = select_blocks(25, 175)
    real_reference, classifier_data = split_dataset(train, 360)
    builder = PoolBuilder(train, classifier_data, leak_data)
    transformed_sets = [
        CorruptedImages(train.select_images(slice(index, None, 9)), (transform,))
        for index, transform in enumerate(COPY_TRANSFORMS.values())
    ]
    return {
        "class_names": builder.class_names,
        "label_counts": np.unique_counts(train.labels).counts,
        "real_reference": builder.build_pool(real_reference),
        "leave_one_out_matches": builder.searchers["train"].find_leave_one_out_matches(len(train)),
        "leak_matches": builder.searchers["holdout"].find_matches(train, ""),
        "unseen": builder.build_pool(builder.remove_duplicates(unseen)),
        "copies": concatenate_rows([builder.build_pool(copies) for copies in transformed_sets]),
    }


def extract_cluster_features(training_data, unseen, evaluator):
    """Return the `ImageFeatures` of `unseen` in an audit without labels."""
    models = LockedModels(
        evaluators={"": evaluator},
        judged_evaluators=[],
        class_evaluator="",
        class_names=[],
        cluster_centres=fit_clusters(training_data, evaluator, 4000, NO_PROGRESS),
    )
    features = extract_features(unseen, {"": evaluator}, NO_PROGRESS, "")
    return models.build_image_features(features, None)
