"""Plan an audit: everything that is decided before any run is compared with the holdout.

`build_audit_plan` loads the data, the lock and the runs, and fixes the measurement protocol.
`resolve_baseline` and `check_trial_budget` then reject an audit that would waste a trial or exceed
the budget.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ganaudit.checkpoints.hub import CheckpointLocation, locate_checkpoints
from ganaudit.data.dataset import Dataset, ImageStream, Shard
from ganaudit.data.pixels import RESIZE_DESCRIPTION, CenterCrop
from ganaudit.evaluators.base import Evaluator
from ganaudit.evaluators.registry import resolve_evaluator_name
from ganaudit.generators.run_set import Checkpoints, RunSet, open_run_set
from ganaudit.lock.comparability import ComparabilityKey
from ganaudit.lock.ledger import Ledger, TrialKey
from ganaudit.lock.store import AuditLock
from ganaudit.metrics.feature_set import DENSITY_COVERAGE_K, MIN_IMAGE_COUNT, PRECISION_RECALL_K
from ganaudit.project.config import get_checkpoint_path
from ganaudit.project.loading import LoadedProject, ProjectSources, resolve_lock_directory
from ganaudit.project.locking import LockedModels, load_locked_models
from ganaudit.project.splits import require_image_count
from ganaudit.report.descriptions import describe_baseline_failure
from ganaudit.runtime.arrays import Array, ImageSize
from ganaudit.runtime.cache import get_or_compute_arrays
from ganaudit.runtime.files import compute_digest
from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.card import Card
from ganaudit.schema.evidence import BaselineMetrics, EvaluationProtocol, LockSummary
from ganaudit.schema.options import AuditOptions

logger = logging.getLogger(__name__)

# Ledgers store sketches, so changing these constants would make every audit a new trial.
_SKETCH_DIMENSIONS = 6
_SKETCH_PIXEL_COUNT = 20_000  # pixel values drawn from each run
_SKETCH_SAMPLE_COUNT = 32  # includes a given class out of ten with probability over 95%


@dataclass(frozen=True)
class AuditPlan:
    """The inputs of an audit's measurement step.

    Attributes:
        name: The name under which the card lists the audited checkpoints.
        location: Where the checkpoints are on disk. None for generators in memory.
        project: The options and the real data.
        lock: The lock that the real data was verified against.
        lock_summary: The description of that lock for the card.
        models: The evaluators and the class predictor.
        run_set: The runs, with a stream of samples for each finite one.
        protocol: The image size, sample counts and evaluators. None if no run is finite.
    """

    name: str
    location: CheckpointLocation | None
    project: LoadedProject
    lock: AuditLock
    lock_summary: LockSummary
    models: LockedModels
    run_set: RunSet
    protocol: EvaluationProtocol | None


def build_audit_plan(
    checkpoints: Checkpoints, options: AuditOptions, progress: ProgressReporter
) -> AuditPlan:
    """Return the plan for auditing `checkpoints` with `options`, creating the lock if absent.

    Raises:
        AuditError: The options, the data, the lock or the checkpoints are unusable.
    """
    lock_directory = resolve_lock_directory(options, get_checkpoint_path(checkpoints))
    project = LoadedProject.open_project(options, lock_directory, progress)
    train = project.splits.train
    location, run_set = open_runs(checkpoints, project, train, project.sample_count)

    image_size = run_set.size or train.size
    models, lock_summary = load_locked_models(project, image_size)
    if lock_summary.made_by_this_audit:
        progress.show_message(f"Locked the data into {project.lock_directory}.")

    protocol = None
    if min_sample_count := min(map(len, run_set.streams.values()), default=0):
        protocol = build_audit_protocol(project, models, image_size, min_sample_count)
    return AuditPlan(
        name=_get_candidate_name(checkpoints),
        location=location,
        project=project,
        lock=AuditLock.from_directory(project.lock_directory),
        lock_summary=lock_summary,
        models=models,
        run_set=run_set,
        protocol=protocol,
    )


def open_runs(
    checkpoints: Checkpoints, project: ProjectSources, train: Dataset, sample_count: int
) -> tuple[CheckpointLocation | None, RunSet]:
    """Download `checkpoints` if necessary, and open each run as a stream of samples.

    Args:
        checkpoints: A path, a hub address, or generators in memory.
        project: Supplies the options, the device and the paths that are not runs.
        train: The training split, which sets a conditional generator's class proportions.
        sample_count: The number of samples that each generator draws.

    Returns:
        The checkpoints' location on disk (None for generators in memory), and the runs.

    Raises:
        CheckpointError: A run cannot be found, loaded or sampled.
        DataError: A run has too few samples.
    """
    requested_path = get_checkpoint_path(checkpoints)
    location = locate_checkpoints(requested_path) if requested_path else None
    local_path = location.path if location else None
    run_set = open_run_set(
        local_path or checkpoints,
        train,
        sample_count,
        project.options,
        project.device,
        project.progress,
        project.project_paths,
    )
    for name, stream in run_set.streams.items():
        description = f"The run {name} in {local_path or 'memory'}"
        require_image_count(len(stream), MIN_IMAGE_COUNT, description)

    names = [run.name for run in run_set.runs]
    project.progress.show_message(f"Found {format_count(len(names), 'run')}: {format_list(names)}.")
    resize_notes = list_resize_notes(train.size, run_set.size or train.size)
    return location, replace(run_set, notes=[*run_set.notes, *resize_notes])


def _get_candidate_name(checkpoints: Checkpoints) -> str:
    path = get_checkpoint_path(checkpoints)
    if path is None:
        return "memory"
    return path.resolve().name if path.exists() else path.as_posix()


def build_audit_protocol(
    project: LoadedProject, models: LockedModels, image_size: ImageSize, min_sample_count: int
) -> EvaluationProtocol:
    """Return the protocol for runs of which the smallest has `min_sample_count` samples.

    Every run and the real reference are compared with the holdout at one common sample size.
    """
    splits = project.splits
    return build_protocol(
        evaluators=models.evaluators,
        image_size=image_size,
        comparison_size=min(project.sample_count, min_sample_count, len(splits.real_reference)),
        holdout_count=len(splits.holdout),
        sampling_seed=project.options.sampling_seed,
        crop=splits.holdout.crop,
    )


def build_protocol(
    evaluators: dict[str, Evaluator],
    image_size: ImageSize,
    comparison_size: int,
    holdout_count: int,
    sampling_seed: int,
    crop: CenterCrop | None = None,
) -> EvaluationProtocol:
    """Return the protocol: the settings that must be equal for measurements to be comparable."""
    return EvaluationProtocol(
        evaluators=[evaluator.protocol for evaluator in evaluators.values()],
        size=image_size,
        resize=describe_resize_method(crop),
        compared=comparison_size,
        holdout=holdout_count,
        sampling_seed=sampling_seed,
        precision_recall_k=PRECISION_RECALL_K,
        density_coverage_k=DENSITY_COVERAGE_K,
    )


def describe_resize_method(crop: CenterCrop | None) -> str:
    """Return the protocol's `resize` string for `crop`. It is stored, so it must not change."""
    if crop:
        return f"real images centre-cropped to {crop}, then {RESIZE_DESCRIPTION}"
    return RESIZE_DESCRIPTION


def list_resize_notes(real_size: ImageSize, sample_size: ImageSize) -> list[str]:
    """Return a card note on resizing if `real_size` differs from `sample_size`, or else []."""
    if real_size == sample_size:
        return []
    return [
        f"Real images, most of them {real_size[1]} x {real_size[0]} pixels, were resized to the "
        f"samples' {sample_size[1]} x {sample_size[0]}; the results hold at that size only."
    ]


def resolve_baseline(plan: AuditPlan, baseline_card: Card | None) -> BaselineMetrics | None:
    """Validate `baseline_card` against `plan`, and return it as the audit's baseline.

    Validation precedes measurement, so an incomparable `baseline_card` consumes no trial.

    Returns:
        None if `baseline_card` is None, if `plan` has no run with finite values, or if `plan` uses
        the tuning split and `baseline_card` the holdout.

    Raises:
        AuditError: The card has another lock, split or protocol, or is not in the ledger.
    """
    options = plan.project.options
    progress = plan.project.progress
    if not baseline_card or not plan.protocol:
        return None
    if options.split == "tuning" and baseline_card.evidence.split == "holdout":
        progress.show_message(
            f"The baseline {options.baseline} was measured on the holdout, so it is not compared."
        )
        return None
    comparability_key = ComparabilityKey(
        name="this audit",
        lock_digest=plan.lock_summary.digest,
        split=options.split,
        protocol=plan.protocol,
        evaluators=plan.models.judged_evaluators,
    )
    ledger = Ledger.from_lock(plan.lock)
    baseline = comparability_key.validate_baseline(baseline_card, options.baseline, ledger)
    if problem := describe_baseline_failure(baseline):
        progress.show_message(f"The baseline {options.baseline} {problem}.")
    return baseline


def check_trial_budget(plan: AuditPlan, extra_key_parts: Sequence[str] = ()) -> TrialKey | None:
    """Check that the trial budget permits `plan`, and return its trial key.

    Args:
        plan: The audit.
        extra_key_parts: Added to the key. Audits that differ in them are separate trials.

    Returns:
        None if the audit does not query the holdout.

    Raises:
        LockError: The trial is new, and the budget is exhausted.
    """
    options = plan.project.options
    ledger = Ledger.from_lock(plan.lock, options.budget)
    if options.split == "tuning" or not plan.lock_summary.holdout or not plan.protocol:
        return None
    trial_key = _build_trial_key(plan, plan.models.judged_evaluators, extra_key_parts)
    if options.evaluator and not ledger.find_trial(trial_key):
        # An older ledger may have keyed this audit by the requested evaluators alone.
        requested_names = [resolve_evaluator_name(spec) for spec in options.evaluator]
        legacy_key = _build_trial_key(plan, requested_names, extra_key_parts)
        if ledger.find_trial(legacy_key):
            trial_key = legacy_key
    trial_number = ledger.get_trial_number(trial_key)
    logger.info("The budget permits this audit as trial %s of %d", trial_number, ledger.budget)
    return trial_key


def _build_trial_key(
    plan: AuditPlan, evaluator_names: list[str], extra_key_parts: Sequence[str]
) -> TrialKey:
    """Return the trial key of `plan`, independent of run names and of run and evaluator order."""
    assert plan.protocol
    used_names = {*evaluator_names, plan.models.class_evaluator}
    evaluators = sorted(
        (evaluator for evaluator in plan.protocol.evaluators if evaluator.name in used_names),
        key=lambda evaluator: evaluator.name,
    )
    protocol = plan.protocol.model_copy(update={"evaluators": evaluators})

    runs = sorted(plan.run_set.runs, key=lambda run: run.digest)
    streams = plan.run_set.streams
    sample_counts = [min(len(stream), plan.project.sample_count) for stream in streams.values()]
    return TrialKey(
        checkpoints=[run.digest for run in runs],
        protocol=compute_digest(
            protocol.compute_content_digest(),
            str(sorted(sample_counts)),
            *sorted(set(evaluator_names)),
            *extra_key_parts,
        ),
        sketch=_compute_sample_sketch(streams[run.name] for run in runs if run.name in streams),
    )


def _compute_sample_sketch(streams: Iterable[ImageStream]) -> list[float]:
    """Return cached random projections of the first samples of `streams`.

    The sketch distinguishes two ways of sampling the same checkpoints. A digest of the pixels
    would also count another machine's rounding as a new trial.
    """
    shards = [
        stream.get_shard(np.arange(min(len(stream), _SKETCH_SAMPLE_COUNT))) for stream in streams
    ]
    cache_key = compute_digest(*(shard.key for shard in shards))
    arrays = get_or_compute_arrays("sketches", cache_key, lambda: {"all": _project_pixels(shards)})
    return list(arrays["all"].tolist())


def _project_pixels(shards: list[Shard]) -> Array:
    """Project a random subset of the pixel values of `shards` onto random directions.

    The distance between two results approximates the RMS pixel difference, in 8-bit levels.
    """
    rng = np.random.RandomState(0)  # unlike `Generator`, its draws are fixed across numpy versions
    subsets = []
    for shard in shards:
        pixels = shard.load_images(None).ravel()
        subsets.append(pixels[rng.randint(len(pixels), size=_SKETCH_PIXEL_COUNT)])
    values = np.concatenate(subsets)
    directions = rng.standard_normal((_SKETCH_DIMENSIONS, len(values)))
    projections = directions @ values / directions.size**0.5
    return np.array([round(float(projection), 3) for projection in projections])
