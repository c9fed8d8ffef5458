"""Create a project's evaluators: pretrained, custom, or a classifier trained on its own data."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ganaudit.data.dataset import Dataset
from ganaudit.data.transforms import apply_heavy_blur, generate_uniform_noise
from ganaudit.evaluators import classifier
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.classifier import CLASSIFIER_NAME, ClassifierEvaluator, LabelledImages
from ganaudit.evaluators.execution import wait_for_workers
from ganaudit.evaluators.preprocessing import parse_input_range
from ganaudit.evaluators.registry import (
    DEFAULT_EVALUATOR,
    create_custom_evaluator,
    create_pretrained_evaluator,
    is_custom_evaluator,
    resolve_evaluator_name,
    validate_evaluator_specs,
)
from ganaudit.lock.store import CLASSIFIER_FILE, AuditLock
from ganaudit.metrics.class_metrics import compute_pseudo_labels
from ganaudit.project.splits import encode_labels, list_class_names
from ganaudit.runtime.arrays import Array, Images, ImageSize, get_classifier_size
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.runtime.errors import ConfigurationError, LockError
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.evidence import EvaluatorIdentity
from ganaudit.schema.option_types import EvaluatorSpec, is_onnx
from ganaudit.schema.options import AuditOptions

logger = logging.getLogger(__name__)

MAX_TRAINING_EXAMPLES = 20_000

ResolvedEvaluator = str | Evaluator  # the name of a built-in evaluator, or a loaded custom one


def list_requested_evaluators(options: AuditOptions, lock: AuditLock | None) -> list[EvaluatorSpec]:
    """Return `options.evaluator`, or else the evaluators of `lock`, or else the default."""
    return options.evaluator or (list_locked_evaluators(lock) if lock else [DEFAULT_EVALUATOR])


def list_judged_evaluators(options: AuditOptions, lock: AuditLock | None) -> list[EvaluatorSpec]:
    """Return the evaluators that `options` requests, followed by the other defaults of `lock`.

    The lock's evaluators are always judged. Otherwise a failing generator could be audited again
    with a weaker evaluator.
    """
    requested = list_requested_evaluators(options, lock)
    requested_names = {resolve_evaluator_name(spec) for spec in requested}
    locked = list_locked_evaluators(lock) if lock else []
    additional = [spec for spec in locked if resolve_evaluator_name(spec) not in requested_names]
    return requested + additional


def list_locked_evaluators(lock: AuditLock) -> list[EvaluatorSpec]:
    """Return the default evaluators of `lock`, with paths relative to the working directory."""
    return [
        os.path.normpath(lock.directory.parent / spec) if is_onnx(spec) else spec
        for spec in lock.manifest.default_evaluators
    ]


def format_locked_evaluator(spec: EvaluatorSpec, lock_directory: Path) -> str:
    """Return `spec` as an evaluator name, or as a path relative to `lock_directory.parent`."""
    if not is_onnx(spec):
        return resolve_evaluator_name(spec)
    return Path(os.path.relpath(Path(str(spec)).expanduser(), lock_directory.parent)).as_posix()


def list_evaluator_files(options: AuditOptions) -> list[Path]:
    """Return the evaluator weight and ONNX paths in `options`, to exclude from run discovery."""
    onnx_paths = [Path(str(spec)) for spec in options.evaluator if is_onnx(spec)]
    return [*options.weights.values(), *onnx_paths]


def open_evaluators(
    specs: Iterable[EvaluatorSpec | Evaluator],
    lock: AuditLock | None,
    classifier_train: Dataset | None,
    options: AuditOptions,
    device: torch.device,
    progress: ProgressReporter,
    class_names: list[str] | None = None,
) -> dict[str, Evaluator]:
    """Create the evaluators that `specs` describe, and attach them to the Dask scheduler, if any.

    Args:
        specs: Names, ONNX paths, callables, or evaluators that are already loaded.
        lock: Supplies the classifier if it has one, and the expected custom evaluators.
        classifier_train: The images on which to train the classifier if the lock has none.
        options: Supplies `weights`, `evaluator_input` and `scheduler`.
        device: The device on which the evaluators run.
        progress: Receives messages and progress updates.
        class_names: The classifier's classes. Defaults to those of `classifier_train`.

    Returns:
        The evaluators, by name.

    Raises:
        ConfigurationError: A spec is invalid, or the classifier has neither weights nor images.
        LockError: A custom evaluator differs from the lock's evaluator of the same name.
    """
    resolved_evaluators = resolve_evaluators(specs, lock, options, device, progress)
    if options.scheduler:
        wait_for_workers(options.scheduler, progress)
    evaluators = {}
    for name, resolved in resolved_evaluators.items():
        if isinstance(resolved, Evaluator):
            evaluator = resolved
        elif resolved == CLASSIFIER_NAME:
            evaluator = _open_classifier(lock, classifier_train, class_names, device, progress)
        else:
            evaluator = create_pretrained_evaluator(name, device, options.weights.get(name))
        if evaluator.cacheable:  # a module in memory runs locally, since workers lack its code
            evaluator.scheduler = options.scheduler
        evaluators[name] = evaluator
    logger.debug("Opened the evaluators %s on %s", ", ".join(evaluators), device)
    return evaluators


def resolve_evaluators(
    specs: Iterable[EvaluatorSpec | Evaluator],
    lock: AuditLock | None,
    options: AuditOptions,
    device: torch.device,
    progress: ProgressReporter,
) -> dict[str, ResolvedEvaluator]:
    """Return `specs` validated, deduplicated and keyed by name, with custom evaluators loaded.

    Built-in evaluators are returned as names, because creating one may require a download or
    training.

    Raises:
        ConfigurationError: A spec is invalid, or two different specs have the same name.
        LockError: A custom evaluator differs from the lock's evaluator of the same name.
    """
    specs_by_name: dict[str, EvaluatorSpec | Evaluator] = {}
    for spec in specs:
        name = resolve_evaluator_name(spec)
        if specs_by_name.setdefault(name, spec) != spec:
            raise ConfigurationError(
                f"Two evaluators have the same name, {name}. Rename one ONNX file, or wrap one "
                "module in a function with a different name."
            )

    resolved: dict[str, ResolvedEvaluator] = {}
    for name, spec in specs_by_name.items():
        if isinstance(spec, Evaluator):
            resolved[name] = spec
            continue
        validate_evaluator_specs([spec])
        if is_custom_evaluator(spec):
            evaluator = _load_custom_evaluator(name, spec, lock, options, device)
            progress.show_message(f"Measuring with {describe_evaluator(evaluator.protocol)}.")
            resolved[name] = evaluator
        else:
            resolved[name] = name
    return resolved


def _load_custom_evaluator(
    name: str,
    spec: EvaluatorSpec,
    lock: AuditLock | None,
    options: AuditOptions,
    device: torch.device,
) -> Evaluator:
    """Return the custom evaluator for `spec`, verified against any entry for `name` in `lock`."""
    locked_protocol = lock.manifest.evaluators.get(name) if lock else None
    # --evaluator-input applies to the requested evaluators, and not to the lock's other ones.
    is_requested = name in map(resolve_evaluator_name, list_requested_evaluators(options, lock))
    input_range = options.evaluator_input
    if locked_protocol and not (is_requested and input_range):
        input_range = parse_input_range(locked_protocol.preprocessing)

    evaluator = create_custom_evaluator(spec, device, options.weights.get(name), input_range)
    if locked_protocol and locked_protocol != evaluator.protocol:
        fix = evaluator.mismatch_fix
        if locked_protocol.weights == evaluator.protocol.weights:
            fix = "Use the preprocessing that the lock records."
        raise LockError(
            f"{describe_evaluator(evaluator.protocol)} is not the evaluator that the lock was "
            f"created with, {describe_evaluator(locked_protocol)}. {fix}"
        )
    return evaluator


def describe_evaluator(protocol: EvaluatorIdentity) -> str:
    """Return the name, weights digest prefix and preprocessing of `protocol` as one string."""
    return f"{protocol.name} (weights {protocol.weights[:12]}; {protocol.preprocessing})"


def _open_classifier(
    lock: AuditLock | None,
    train: Dataset | None,
    class_names: list[str] | None,
    device: torch.device,
    progress: ProgressReporter,
) -> ClassifierEvaluator:
    """Return the classifier stored in `lock`, or one trained on `train` if there is none."""
    if lock and (protocol := lock.manifest.evaluators.get(CLASSIFIER_NAME)):
        return ClassifierEvaluator(lock.read_locked_file(CLASSIFIER_FILE, protocol.weights), device)
    if train is None:
        raise ConfigurationError(
            "No real images are available to train the classifier. Pass --lock DIR with a lock "
            "that contains a trained classifier."
        )
    return train_classifier(train, class_names or list_class_names(train), device, progress)


def train_classifier(
    dataset: Dataset, class_names: list[str], device: torch.device, progress: ProgressReporter
) -> ClassifierEvaluator:
    """Return a classifier trained on `dataset`. Its weights are cached by pixel digest and label.

    If `class_names` is empty, it is trained on pseudo-labels from clustering the images.
    """
    image_size = get_classifier_size(dataset.size)

    def train_weights() -> dict[str, Array]:
        images, labels = load_training_examples(dataset, class_names, image_size)
        if not class_names:
            labels = compute_pseudo_labels(images)
        class_count = len(class_names) or int(labels.max()) + 1
        training_sets = [
            LabelledImages(images=images, labels=labels),
            _build_outlier_examples(images, label=class_count),
        ]
        step_count = classifier.get_training_step_count(len(images))
        logger.info("Training the classifier on %d images for %d steps", len(images), step_count)
        with progress.track_task("Training the classifier", step_count) as advance:
            network = classifier.train_network(
                training_sets, class_count + 1, step_count, device, advance
            )
        network.remove_last_class()  # the outlier class
        weights = ClassifierEvaluator.from_network(network, image_size[0], device).weights
        return {"weights": np.frombuffer(weights, np.uint8)}

    cache_key = compute_digest(
        classifier.TRAINING_RECIPE,
        str((image_size, len(class_names))),
        dataset.pixel_digests.tobytes(),
        encode_labels(dataset.labels, class_names, len(dataset)).tobytes(),
    )
    arrays = get_or_compute_arrays("classifiers", cache_key, train_weights)
    return ClassifierEvaluator(arrays["weights"].tobytes(), device)


def load_training_examples(
    dataset: Dataset, class_names: list[str], image_size: ImageSize
) -> LabelledImages:
    """Return up to `MAX_TRAINING_EXAMPLES` images of `dataset` at `image_size`, with labels."""
    dataset = dataset.select_images(slice(MAX_TRAINING_EXAMPLES))
    return LabelledImages(
        images=dataset.resize_dataset(image_size).read_images(np.arange(len(dataset))),
        labels=encode_labels(dataset.labels, class_names, len(dataset)),
    )


def _build_outlier_examples(images: Images, label: int) -> LabelledImages:
    """Return noise images and heavily blurred `images`, all with the extra class `label`.

    A network that is not trained on them can embed them among real images, and precision would
    then count them as realistic.
    """
    rng = np.random.default_rng(0)
    outliers = np.concatenate(
        [generate_uniform_noise(images[::32], rng), apply_heavy_blur(images[1::32], rng)]
    )
    return LabelledImages(images=outliers, labels=np.full(len(outliers), label))
