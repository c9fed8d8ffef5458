"""Load the models that a lock records, creating the lock first if it does not exist.

The models are the evaluators and a class predictor. For labelled data, the predictor is a
classifier trained on the training split. For unlabelled data, it assigns each image to the nearest
k-means cluster of the first evaluator's features.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import safetensors.numpy
from scipy.special import softmax

from ganaudit.data.dataset import Dataset
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.classifier import CLASSIFIER_NAME, ClassifierEvaluator
from ganaudit.evaluators.execution import extract_features
from ganaudit.evaluators.registry import resolve_evaluator_name
from ganaudit.lock.store import (
    CLASSIFIER_FILE,
    CLUSTERS_FILE,
    DEFAULT_BUDGET,
    AuditLock,
    LockManifest,
    compute_split_contents,
)
from ganaudit.metrics.class_metrics import assign_clusters, fit_cluster_centers
from ganaudit.metrics.image_features import ImageFeatures
from ganaudit.project.evaluators import (
    MAX_TRAINING_EXAMPLES,
    ResolvedEvaluator,
    format_locked_evaluator,
    list_judged_evaluators,
    list_requested_evaluators,
    open_evaluators,
    resolve_evaluators,
)
from ganaudit.project.loading import LoadedProject
from ganaudit.project.splits import encode_labels, list_class_names
from ganaudit.runtime.arrays import Array, FeatureMatrix, ImageSize
from ganaudit.runtime.errors import LockError
from ganaudit.runtime.files import compute_bytes_digest
from ganaudit.runtime.formatting import format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import LockSummary

logger = logging.getLogger(__name__)

# With fewer clusters, each would be so heterogeneous that any generator would cover it.
CLUSTER_COUNT_RANGE = (10, 20)
_REAL_IMAGES_PER_CLUSTER = 100  # from which a cluster's real proportion is estimated


@dataclass(frozen=True)
class LockedModels:
    """The evaluators and the class predictor of an audit.

    Attributes:
        evaluators: Every evaluator that runs on the images, by name.
        judged_evaluators: The names of the evaluators whose metrics are reported on the card.
        class_evaluator: The name of the evaluator whose output is used to predict classes.
        class_names: The names of the classes or clusters, by index.
        cluster_centres: Shape (clusters, dimensions), or None for labelled data.
    """

    evaluators: dict[str, Evaluator]
    judged_evaluators: list[str]
    class_evaluator: str
    class_names: list[str]
    cluster_centres: Array | None

    def build_image_features(
        self, features: dict[str, FeatureMatrix], labels: Array | None, groups: Array | None = None
    ) -> ImageFeatures:
        """Return the `features` of N images with logits, class probabilities and encoded `labels`.

        Args:
            features: By evaluator name, shape (N, dimensions).
            labels: The class names of at least N images. They are ignored if classes are clusters.
            groups: The group of each image, if any.
        """
        class_features = features[self.class_evaluator]
        image_count = len(class_features)
        logits = {name: self.evaluators[name].compute_logits(features[name]) for name in features}
        if self.cluster_centres is None:
            class_logits = np.asarray(logits[self.class_evaluator], np.float64)
            class_probabilities = softmax(class_logits, axis=1) + 1e-12
            labels = None if labels is None else labels[:image_count]
        else:
            cluster_indices = assign_clusters(class_features, self.cluster_centres)
            class_probabilities = np.eye(len(self.cluster_centres))[cluster_indices]
            labels = None
        return ImageFeatures(
            features={name: features[name] for name in self.judged_evaluators},
            logits={
                name: values
                for name in self.judged_evaluators
                if (values := logits[name]) is not None
            },
            class_probabilities=class_probabilities,
            labels=encode_labels(labels, self.class_names, image_count),
            groups=groups,
        )


def load_locked_models(
    project: LoadedProject, image_size: ImageSize
) -> tuple[LockedModels, LockSummary]:
    """Load the models from `project.lock`, creating the lock if it does not exist.

    An evaluator that is new to the lock is registered in it.

    Args:
        project: The options and the real data.
        image_size: The size to which real images are resized if clusters have to be fitted.

    Returns:
        The models, and the description of the lock for the card.

    Raises:
        LockError: An evaluator or a locked file differs from the lock's record of it.
    """
    judged = resolve_judged_evaluators(project)
    lock = project.lock or _create_lock(project, image_size, judged)

    class_evaluator = CLASSIFIER_NAME
    class_names = list_class_names(project.splits.train)
    cluster_centres = None
    if lock.manifest.clusters:
        class_evaluator, clusters_digest = lock.manifest.clusters
        clusters_file = lock.read_locked_file(CLUSTERS_FILE, clusters_digest)
        cluster_centres = safetensors.numpy.load(clusters_file)["centres"]
        class_names = list_cluster_names(len(cluster_centres))

    specs = [*judged.values(), judged.get(class_evaluator, class_evaluator)]
    evaluators = _open_project_evaluators(specs, lock, project)
    for evaluator in evaluators.values():
        lock.register_evaluator(evaluator.protocol, _collect_model_files([evaluator]))
    models = LockedModels(
        evaluators=evaluators,
        judged_evaluators=list(judged),
        class_evaluator=class_evaluator,
        class_names=class_names,
        cluster_centres=cluster_centres,
    )
    is_new_lock = project.lock is None
    return models, lock.manifest.build_summary(is_new_lock, project.splits.excluded_count)


def resolve_judged_evaluators(project: LoadedProject) -> dict[str, ResolvedEvaluator]:
    """Return the evaluators of `project` whose metrics are reported on the card, by name.

    A progress message lists those that the lock adds to the requested ones.
    """
    options = project.options
    specs = list_judged_evaluators(options, project.lock)
    requested_count = len(list_requested_evaluators(options, project.lock))
    if added_specs := specs[requested_count:]:
        names = format_list(map(resolve_evaluator_name, added_specs))
        project.progress.show_message(
            f"Also measuring with {names}, which the lock was created with."
        )
    return resolve_evaluators(specs, project.lock, options, project.device, project.progress)


def _create_lock(
    project: LoadedProject, image_size: ImageSize, judged: dict[str, ResolvedEvaluator]
) -> AuditLock:
    """Fit the class predictor of `project`, and return a new lock with it and the split digests."""
    logger.info("Creating a lock in %s", project.lock_directory)
    splits = project.splits
    is_labelled = bool(list_class_names(splits.train))
    specs = list(judged.values())
    if is_labelled:
        specs.append(CLASSIFIER_NAME)
    evaluators = _open_project_evaluators(specs, None, project)
    model_files = _collect_model_files(evaluators.values())

    clusters = None
    if not is_labelled:
        class_evaluator = next(iter(judged))
        cluster_centres = fit_clusters(
            dataset=splits.classifier_train.resize_dataset(image_size),
            evaluator=evaluators[class_evaluator],
            real_count=len(splits.real_reference) + len(splits.holdout),
            progress=project.progress,
        )
        model_files[CLUSTERS_FILE] = safetensors.numpy.save({"centres": cluster_centres})
        clusters = (class_evaluator, compute_bytes_digest(model_files[CLUSTERS_FILE]))

    manifest = LockManifest(
        created=datetime.now(UTC),
        budget=project.options.budget or DEFAULT_BUDGET,
        reading=project.data_options,
        splits={
            name: compute_split_contents(dataset) for name, dataset in project.datasets.items()
        },
        default_evaluators=[
            format_locked_evaluator(spec, project.lock_directory)
            for spec in list_requested_evaluators(project.options, None)
        ],
        evaluators={name: evaluator.protocol for name, evaluator in evaluators.items()},
        clusters=clusters,
    )
    lock = AuditLock.create_directory(project.lock_directory, manifest, model_files)
    if lock.manifest.splits != manifest.splits:
        raise LockError(
            f"A concurrent audit created {project.lock_directory} from different splits. Use the "
            "same splits, or create a separate lock with `ganaudit lock --lock DIR`."
        )
    return lock


def _open_project_evaluators(
    specs: list[ResolvedEvaluator], lock: AuditLock | None, project: LoadedProject
) -> dict[str, Evaluator]:
    return open_evaluators(
        specs=specs,
        lock=lock,
        classifier_train=project.splits.classifier_train,
        options=project.options,
        device=project.device,
        progress=project.progress,
        class_names=list_class_names(project.splits.train),
    )


def _collect_model_files(evaluators: Iterable[Evaluator]) -> dict[str, bytes]:
    """Return the classifier weights among `evaluators` by file name, for storage in the lock."""
    for evaluator in evaluators:
        if isinstance(evaluator, ClassifierEvaluator):
            return {CLASSIFIER_FILE: evaluator.weights}
    return {}


def fit_clusters(
    dataset: Dataset, evaluator: Evaluator, real_count: int, progress: ProgressReporter
) -> Array:
    """Cluster the features of `dataset` with k-means.

    Args:
        dataset: The images to cluster.
        evaluator: Computes the image features.
        real_count: The number of real images from which cluster proportions will be estimated.
            It determines the number of clusters.
        progress: Receives progress updates.

    Returns:
        The cluster centres, of shape (clusters, dimensions).
    """
    max_count = get_clustering_image_limit(evaluator)
    [features] = extract_features(
        dataset, {"clustered": evaluator}, progress, "Fitting clusters", max_count
    ).values()
    cluster_count = int(np.clip(real_count // _REAL_IMAGES_PER_CLUSTER, *CLUSTER_COUNT_RANGE))
    return fit_cluster_centers(features, cluster_count)


def get_clustering_image_limit(evaluator: Evaluator) -> int:
    """Return the maximum image count to cluster, which is lower for a pretrained `evaluator`."""
    return MAX_TRAINING_EXAMPLES if isinstance(evaluator, ClassifierEvaluator) else 2_000


def list_cluster_names(cluster_count: int) -> list[str]:
    """Return `cluster_count` class names of the form "cluster N", numbered from 1."""
    return [f"cluster {index + 1}" for index in range(cluster_count)]
