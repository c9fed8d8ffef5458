"""The `selftest` command: report which injected faults this data, policy and sample size detect.

The test builds a complete project from the training split alone, so it never queries the holdout.
Each simulated run consists of real images that neither the copy index nor the classifier has seen,
with one known fault injected.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from ganaudit.data.dataset import Dataset
from ganaudit.data.transforms import (
    COPY_TRANSFORMS,
    BatchTransform,
    CorruptedImages,
    apply_heavy_blur,
    generate_uniform_noise,
)
from ganaudit.measurement.metric_calculator import FeaturesAndMatches
from ganaudit.measurement.plan import build_audit_protocol
from ganaudit.measurement.run_measurer import RunMeasurer, build_evidence
from ganaudit.project.config import load_config, merge_options
from ganaudit.project.loading import LoadedProject, resolve_lock_directory
from ganaudit.project.locking import load_locked_models, resolve_judged_evaluators
from ganaudit.project.splits import AuditSplits, require_image_count, split_dataset
from ganaudit.runtime.arrays import Array
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.card import Card, Policy, combine_outcomes
from ganaudit.schema.evidence import RunEvidence
from ganaudit.schema.results import SelfTestResult, SelfTestTrial
from ganaudit.verdict.criteria import CRITERIA
from ganaudit.verdict.judgement import judge
from ganaudit.verdict.policies import load_policy

logger = logging.getLogger(__name__)

_MIN_TRAINING_IMAGES = 100
_POOL_SIZE_FACTOR = 1.25  # the pool must still fill a simulated run when one class is dropped


class _SimulatedRun(NamedTuple):
    """The features and matches of real images with an injected fault, or with none."""

    fault: str | None
    data: FeaturesAndMatches


def selftest(
    *, config: str | Path | None = None, progress: ProgressReporter | None = None, **options: Any
) -> SelfTestResult:
    """Audit simulated runs with known faults, and return the verdict on each.

    Args:
        config: The config file. Defaults to `ganaudit.toml` in the working directory.
        progress: Receives messages and progress updates.
        **options: The command-line flags, as keywords.

    Raises:
        AuditError: The self-test could not run.
    """
    merged_options = merge_options(load_config(config), options)
    policy = _build_single_run_policy(load_policy(merged_options.policy))
    lock_directory = resolve_lock_directory(merged_options, None)
    real_project = LoadedProject.open_project(
        merged_options, lock_directory, progress or ProgressReporter()
    )
    with TemporaryDirectory() as temporary_directory:
        project, pool = _build_simulated_project(real_project, Path(temporary_directory, "lock"))
        models, lock_summary = load_locked_models(project, pool.size)

    sample_count = min(real_project.sample_count, int(len(pool) / _POOL_SIZE_FACTOR))
    protocol = build_audit_protocol(project, models, pool.size, sample_count)
    measurer = RunMeasurer(project, models, protocol, downstream=False)
    real_reference = measurer.calculator.measure_real_reference()
    trials = []
    for fault, run_data in _simulate_runs(measurer, pool, project.splits.train, sample_count):
        if len(run_data) < protocol.compared:  # too few images remain without a large class
            continue
        logger.info("Measuring the simulated run with the fault: %s", fault or "none")
        run_fields = measurer.calculator.measure_run(run_data).run_fields
        evidence = build_evidence(
            candidate_name="",
            runs=[RunEvidence(name="simulated", kind="samples", path="", digest="", **run_fields)],
            real_reference=real_reference,
            protocol=protocol,
            lock_summary=lock_summary,
            notes=[],
            device=project.device,
        )
        trials.append(_summarize_trial(fault, judge(evidence, policy)))

    return SelfTestResult(
        outcome=combine_outcomes(trial.outcome for trial in trials),
        trials=trials,
        policy=policy.name,
        evaluators=models.judged_evaluators,
        samples=sample_count,
        holdout=len(project.splits.holdout),
        asked=(real_project.sample_count, len(real_project.splits.holdout)),
    )


def _build_single_run_policy(policy: Policy) -> Policy:
    """Return `policy` with only the criteria that apply to a single simulated run."""
    criteria = [name for name in policy.criteria if CRITERIA[name].applies_to_single_run]
    if not criteria:
        raise ConfigurationError(
            f"The policy {policy.name} has no criterion that a self-test can check. Pass a "
            "--policy with a single-run criterion."
        )
    return policy.model_copy(update={"criteria": criteria})


def _summarize_trial(fault: str | None, card: Card) -> SelfTestTrial:
    """Return the verdict of `card` for `fault`, with the deciding criteria unless it passed."""
    criteria = []
    if card.verdict != "pass":
        criteria = [item.criterion for item in card.findings if item.outcome == card.verdict]
    return SelfTestTrial(fault=fault, verdict=card.verdict, criteria=criteria)


def _build_simulated_project(
    real_project: LoadedProject, lock_directory: Path
) -> tuple[LoadedProject, Dataset]:
    """Partition the training split of `real_project` into a new project and an image pool."""
    train = real_project.splits.train
    require_image_count(len(train), _MIN_TRAINING_IMAGES, train.source.path)
    pool_size = round(_POOL_SIZE_FACTOR * min(real_project.sample_count, len(train) / 4))
    pool, remainder = split_dataset(train, pool_size)
    holdout_size = min(len(real_project.splits.holdout), len(train) // 4)
    holdout, remainder = split_dataset(remainder, holdout_size)
    splits = AuditSplits.from_datasets(
        {"train": remainder, "holdout": holdout}, real_project.device, real_project.progress
    )

    overrides: dict[str, Any] = {"samples": len(pool)}  # so that the whole pool is embedded
    if real_project.lock:
        # Verify the evaluators against the real lock, since the new one would accept any.
        overrides["evaluator"] = list(resolve_judged_evaluators(real_project).values())
    project = replace(
        real_project,
        options=real_project.options.model_copy(update=overrides),
        lock_directory=lock_directory,
        lock=None,
        datasets=splits.datasets,
        splits=splits,
    )
    return project, pool


def _simulate_runs(
    measurer: RunMeasurer, pool: Dataset, train: Dataset, sample_count: int
) -> Iterator[_SimulatedRun]:
    """Yield a run of `sample_count` clean images from `pool`, and then one run for each fault."""
    pool_data = measurer.extract_run_data("real images", pool)
    # In a run, the data's natural duplicates would count as copies.
    is_unique = ~np.any([matches.is_duplicate for matches in pool_data.matches.values()], axis=0)
    pool_data = pool_data.select_rows(is_unique)
    pool = pool.select_images(is_unique)
    clean = pool_data.select_rows(slice(sample_count))
    yield _SimulatedRun(None, clean)

    def inject_images(
        name: str, source: Dataset, fraction: float, *transforms: BatchTransform
    ) -> FeaturesAndMatches:
        """Return the clean run with `fraction` of it replaced by transformed `source` images."""
        originals = source.select_images(slice(max(1, round(fraction * sample_count))))
        injected = measurer.extract_run_data(name, CorruptedImages(originals, transforms))
        return replace_samples(clean, injected)

    exact = COPY_TRANSFORMS["exact"]
    transforms = [transform for name, transform in COPY_TRANSFORMS.items() if name != "exact"]
    yield _SimulatedRun("2% exact copies", inject_images("copies", train, 0.02, exact))
    for fraction in (0.02, 0.1):
        fault = f"{fraction:.0%} transformed copies"
        yield _SimulatedRun(fault, inject_images("copies", train, fraction, *transforms))
    yield from _simulate_class_faults(
        pool_data, measurer.calculator.reference_data.class_names, sample_count
    )
    yield _SimulatedRun("all blurred", inject_images("blurred images", pool, 1, apply_heavy_blur))
    yield _SimulatedRun("40% noise", inject_images("noise", pool, 0.4, generate_uniform_noise))


def _simulate_class_faults(
    pool_data: FeaturesAndMatches, class_names: list[str], sample_count: int
) -> Iterator[_SimulatedRun]:
    """Yield runs from `pool_data` with class faults.

    The faults are a dropped class, an undersampled class, swapped labels and mode collapse.
    """
    clean = pool_data.select_rows(slice(sample_count))
    class_indices = pool_data.image_features.class_indices
    class_sizes = np.bincount(class_indices)
    by_size = sorted(np.flatnonzero(class_sizes).tolist(), key=lambda index: class_sizes[index])
    if len(by_size) > 1:
        smallest_class = by_size[0]
        median_class = by_size[len(by_size) // 2]
        for index in (smallest_class, median_class):
            for fraction, description in [(0, "dropped"), (0.25, "reduced to a quarter")]:
                run_data = subsample_class(
                    pool_data, class_indices == index, fraction, sample_count
                )
                yield _SimulatedRun(f"{class_names[index]} {description}", run_data)
        if (clean.image_features.labels >= 0).all():
            first_class, second_class = by_size[-2:]
            fault = f"labels of {class_names[first_class]} and {class_names[second_class]} swapped"
            yield _SimulatedRun(fault, swap_labels(clean, first_class, second_class))
    collapsed = collapse_classes(clean, class_indices[:sample_count], 0.5)
    yield _SimulatedRun("half collapsed to one image per class", collapsed)


def replace_samples(
    clean: FeaturesAndMatches, replacements: FeaturesAndMatches
) -> FeaturesAndMatches:
    """Replace the last rows of `clean` with `replacements`, and shuffle the result."""
    mixed = replacements.concatenate(clean.select_rows(slice(len(clean) - len(replacements))))
    return mixed.select_rows(np.random.default_rng(0).permutation(len(mixed)))


def subsample_class(
    pool: FeaturesAndMatches, is_member: Array, fraction: float, sample_count: int
) -> FeaturesAndMatches:
    """Return up to `sample_count` images of `pool`, with one class's proportion times `fraction`.

    Args:
        pool: Images in random order.
        is_member: For each image, whether it belongs to the class.
        fraction: 0 drops the class, and 1 leaves its proportion unchanged.
        sample_count: The size of the result, if enough images remain.
    """
    proportion = is_member.mean()
    keep_probability = fraction * (1 - proportion) / (1 - fraction * proportion)
    is_retained = ~is_member | (np.random.default_rng(0).random(len(pool)) < keep_probability)
    return pool.select_rows(np.flatnonzero(is_retained)[:sample_count])


def collapse_classes(
    clean: FeaturesAndMatches, class_indices: Array, fraction: float
) -> FeaturesAndMatches:
    """Return `clean` with `fraction` of its images replaced by the first image of their class."""
    _, first_rows, inverse = np.unique(class_indices, return_index=True, return_inverse=True)
    repeated_rows = first_rows[inverse][: round(fraction * len(clean))]
    return replace_samples(clean, clean.select_rows(repeated_rows))


def swap_labels(
    clean: FeaturesAndMatches, first_class: int, second_class: int
) -> FeaturesAndMatches:
    """Return `clean` with the labels `first_class` and `second_class` swapped."""
    labels = clean.image_features.labels
    is_swapped = [labels == first_class, labels == second_class]
    swapped = np.select(is_swapped, [second_class, first_class], labels)
    return replace(clean, image_features=replace(clean.image_features, labels=swapped))
