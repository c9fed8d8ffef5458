"""The measurements of an audit. They contain no threshold, so any policy can judge them later.

Field names are stored keys, and digests depend on them. In them, `family` means a class (or a
cluster, for unlabelled data), and `yardstick` means the real reference: real training images that
are measured in the same way as a run's samples.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import product
from math import inf
from statistics import NormalDist, fmean
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ganaudit.schema.base import FrozenModel, normalize_keys
from ganaudit.schema.diagnosis import Diagnosis

Z95 = NormalDist().inv_cdf(0.975)
REQUIRED_METRICS = ("precision", "recall", "coverage", "concentration")  # by the built-in criteria
DECLARED_SEED_SUFFIX = "so its seed is declared, not verified"  # ends a stored note; never reword
# From version 2 on, an audit compares its runs with each other, always measures with the lock's
# evaluators, and records the digests of the generator's code and of pre-generated samples' labels.
MEASUREMENT_VERSION = 2


class Estimate(FrozenModel):
    """A value with its 95% confidence interval and standard error."""

    value: float
    low: float
    high: float
    se: NonNegativeFloat

    @classmethod
    def from_standard_error(
        cls, value: float, se: float, floor: float = -inf, ceiling: float = inf
    ) -> Self:
        """Return `value` with a normal interval, both clipped to [`floor`, `ceiling`]."""

        def clip_value(number: float) -> float:
            return min(max(number, floor), ceiling)

        return cls(
            value=clip_value(value),
            low=clip_value(value - Z95 * se),
            high=clip_value(value + Z95 * se),
            se=se,
        )

    @classmethod
    def from_correlated_estimates(cls, estimates: Sequence[Self]) -> Self:
        """Return the mean of `estimates`, assuming perfectly correlated errors.

        That is the conservative assumption for runs that are measured against the same real images.
        """
        return cls(
            value=fmean(estimate.value for estimate in estimates),
            low=fmean(estimate.low for estimate in estimates),
            high=fmean(estimate.high for estimate in estimates),
            se=fmean(estimate.se for estimate in estimates),
        )


Metrics = dict[str, dict[str, Estimate]]  # by evaluator, then by a key of the metric registry


class EvaluatorIdentity(FrozenModel):
    """The identity of an evaluator. Metrics are comparable only if every field is equal."""

    name: str
    weights: str  # SHA-256
    preprocessing: str


class EvaluationProtocol(FrozenModel):
    """The settings that the metrics were measured with."""

    evaluators: list[EvaluatorIdentity]
    size: tuple[int, int]  # the height and width that all images were resized to
    resize: str
    compared: PositiveInt  # the number of samples, or real reference images, in each comparison
    holdout: PositiveInt  # the number of real images that they are compared with
    sampling_seed: int
    precision_recall_k: int
    density_coverage_k: int


class SplitInfo(FrozenModel):
    """The size and digest of one locked split."""

    images: PositiveInt
    digest: str
    groups: int | None = None


class LockSummary(FrozenModel):
    """The part of the lock's manifest that a card records."""

    digest: str
    created: datetime
    made_by_this_audit: bool
    train: SplitInfo
    holdout: SplitInfo | None  # None if there is none; training images are then used instead
    audit: SplitInfo | None = None
    set_aside: NonNegativeInt  # holdout images excluded as duplicates of training images
    family_source: Literal["labels", "clusters"]
    evaluators: list[str] = []  # those that the lock was created with; every verdict requires them


class Histogram(FrozenModel):
    """Counts in equal-width bins from 0 to 1."""

    counts: list[int]
    median: float


class CopyStatistics(FrozenModel):
    """The result of searching one set of images for copies of another."""

    searched: PositiveInt
    flagged: NonNegativeInt  # includes the near-exact copies
    near_exact: NonNegativeInt
    originals: NonNegativeInt  # the number of distinct images that the flagged images match
    distances: Histogram  # from each image to its nearest neighbour

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if max(self.flagged, self.near_exact) > self.searched:
            raise ValueError(
                f"flagged={self.flagged} or near_exact={self.near_exact} exceeds "
                f"searched={self.searched}"
            )
        return self


class CopyBaseline(FrozenModel):
    """The copy search applied to real images that are not copies. It calibrates the threshold."""

    source: Literal["audit", "holdout", "train"]
    threshold: float
    # The mean number of flagged images in a group that has any. Flags in a group are correlated.
    clumping: PositiveFloat = 1
    copies: CopyStatistics
    # Natural duplicates of the indexed images, excluded from `copies`. None if they are included.
    duplicates: NonNegativeInt | None = None


class ClassFidelity(FrozenModel):
    """The locked classifier's predictions for the images that are labelled with one class."""

    count: PositiveInt
    accuracy: Estimate  # the fraction of them that is predicted to be that class
    predicted_share: float  # the same fraction among all images of the set, whatever their labels
    confused_with: str | None = None  # the most frequent other prediction
    confused_share: float = 0


class ClassMeasurements(FrozenModel):
    """The measurements of one class in one set of images."""

    share: Estimate | None  # corrected for misclassification; None if the class is unidentifiable
    noise: NonNegativeFloat  # the variance that one true member adds to the count; 1 if error-free
    metrics: Metrics  # precision and recall within the class
    fidelity: ClassFidelity | None = None  # None if no image is labelled with the class


class ModeStatistics(FrozenModel):
    """The class distribution of one set of images."""

    families: dict[str, ClassMeasurements]  # by class name
    effective: Estimate  # the effective number of classes: exp(entropy of the shares)
    divergence: Estimate  # Jensen-Shannon divergence from the real shares, in nats
    as_asked: Estimate | None = None  # conditional accuracy: the fraction predicted as labelled
    unknown_label_count: NonNegativeInt = 0  # images whose label is not a training class


class DownstreamResult(FrozenModel):
    """The effect of training with a run's samples on a classifier's holdout accuracy."""

    labels: Literal["asked", "classifier"]  # the requested classes, or the locked classifier's
    seeds: PositiveInt
    steps: PositiveInt
    baseline: float  # the accuracy with real images and standard augmentation only
    gain: Estimate
    family_gain: dict[str, Estimate]  # by class name


class RealReference(FrozenModel):
    """Real training images, measured against the holdout in the same way as a run's samples."""

    metrics: Metrics
    modes: ModeStatistics
    real_shares: dict[str, Estimate]  # the class shares of the training set
    # By evaluator: 1 if the training set and the holdout overlap fully, 0 if they are disjoint.
    agreement: dict[str, float]
    train_copies: CopyBaseline
    holdout_copies: CopyBaseline | None


class RunEvidence(FrozenModel):
    """One training run and its measurements. A run with NaN or infinity has no measurements."""

    name: str
    kind: Literal["weights", "samples"]
    path: str  # relative to the checkpoint directory
    digest: str  # SHA-256 of the weights file, or of the pre-generated samples' pixels
    notes: list[str] = []  # the selected snapshot, averaged weights, latent, range and mode
    samples: NonNegativeInt = 0
    training_images: int | None = None  # according to the run's training records
    non_finite: str | None = None  # what contained NaN or infinity
    metrics: Metrics = {}
    without_copies: Metrics = {}  # FID and precision without the flagged samples, if there are any
    train_copies: CopyStatistics | None = None
    holdout_copies: CopyStatistics | None = None
    modes: ModeStatistics | None = None
    downstream: DownstreamResult | None = None
    grid: str | None = None  # a base64 PNG of uncurated samples, excluding flagged copies
    over_produced: str | None = None  # the same, of those the two-sample classifier ranks highest
    duplicate_of: str | None = None  # the digest of a run that generates nearly the same samples
    labels_digest: str | None = None  # of the pre-generated samples' labels

    @property
    def is_seed_declared(self) -> bool:
        """Whether the run's name is the only evidence that it was trained independently."""
        if self.kind == "samples":
            return True
        return any(note.endswith(DECLARED_SEED_SUFFIX) for note in self.notes)


class SeedSummary(FrozenModel):
    """One metric across training seeds."""

    values: dict[str, float]  # by run name
    mean: float
    low: float | None  # the 95% Student's t interval; None for a single run
    high: float | None
    worst: str  # a run name


class BudgetExtension(FrozenModel):
    """A recorded increase of the lock's trial budget."""

    trials: PositiveInt
    reason: str


class TrialInfo(FrozenModel):
    """This audit's holdout query, as recorded in the lock's ledger."""

    number: PositiveInt
    spent: PositiveInt  # exceeds `number` if this audit repeated an earlier trial
    budget: PositiveInt  # including the extensions
    extensions: list[BudgetExtension]
    entry: PositiveInt  # the 1-based index of the ledger entry
    entry_digest: str


class BaselineMetrics(FrozenModel):
    """The metrics of an earlier card with the same lock and protocol."""

    candidate: str
    created: datetime
    digest: str  # of its evidence
    runs: Annotated[dict[str, Metrics], Field(min_length=1)]
    verdict: Literal["pass", "fail", "inconclusive"] | None = None  # under its own policy


class CodeFile(FrozenModel):
    """A Python file that the generator was built from."""

    name: str  # relative to the directory that it was imported from
    sha256: str  # with LF line endings
    path: str | None = None  # relative to the audit's working directory, unless given as absolute


def _format_recipe_value(value: Any) -> str:
    """Return `value`, a TOML scalar, array or table, flattened to a string."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_recipe_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(_format_recipe_value(item) for item in value)
    return str(value)


RecipeText = Annotated[str, BeforeValidator(_format_recipe_value)]


class TrainingRecipe(FrozenModel):
    """The training recipe, as declared by the submitter. It is not verified."""

    objective: RecipeText | None = None
    update_order: RecipeText | None = None
    rates: RecipeText | None = None
    regularisation: RecipeText | None = None
    augmentation: RecipeText | None = None
    stopping_rule: RecipeText | None = None
    configurations_tried: PositiveInt | None = None
    seeds_tried: PositiveInt | None = None  # with the audited configuration

    @model_validator(mode="before")
    @classmethod
    def _normalize_spelling(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = normalize_keys(values)
        return {key.replace("ization", "isation"): value for key, value in values.items()}


class Evidence(FrozenModel):
    """All measurements of one audit, with their provenance."""

    candidate: str  # the name of the audited directory
    runs: list[RunEvidence]
    across_seeds: dict[str, dict[str, SeedSummary]]  # by evaluator, then metric
    yardstick: RealReference | None  # None if no run was finite
    protocol: EvaluationProtocol | None
    lock: LockSummary
    notes: list[str]  # which files in the checkpoint directory were skipped, and why
    created: datetime
    software: dict[str, str]  # package versions, and the device
    split: Literal["holdout", "tuning"] = "holdout"  # the split that the runs were compared with
    trial: TrialInfo | None = None  # None if the holdout was not queried
    baseline: BaselineMetrics | None = None
    recipe: TrainingRecipe | None = None
    training: dict[str, Diagnosis] = {}  # by run name, from its training logs; never judged
    code: list[CodeFile] | None = None  # None if unknown, as for an in-memory generator
    hub_revision: str | None = None  # hf:OWNER/NAME[/PATH]@COMMIT
    measurement_version: PositiveInt = 1

    @property
    def measured_runs(self) -> list[RunEvidence]:
        """The runs that have metrics."""
        return [run for run in self.runs if run.metrics]

    @property
    def distinct_runs(self) -> list[RunEvidence]:
        """One run from each set of duplicate runs."""
        return list({run.digest: run for run in self.runs if not run.duplicate_of}.values())

    @property
    def digest(self) -> str:
        """The SHA-256 of every field that a verdict depends on. Repeating an audit preserves it."""
        return self.compute_content_digest(
            exclude={
                "candidate": True,
                "runs": {"__all__": {"name", "path", "notes", "grid", "over_produced"}},
                "across_seeds": True,
                "lock": {"made_by_this_audit"},
                "notes": True,
                "created": True,
                "software": True,
                "trial": True,
                "baseline": {"verdict"},
                "training": True,
                "code": {"__all__": {"path"}},
            }
        )

    @model_validator(mode="after")
    def _validate_completeness(self) -> Self:
        """Raise `ValueError` for a missing metric or class, which could hide a failure."""
        real_reference = self.yardstick
        if not real_reference:
            return self

        metrics_by_name = {run.name: run.metrics for run in self.measured_runs}
        metrics_by_name["the real reference"] = real_reference.metrics
        evaluators = {evaluator for metrics in metrics_by_name.values() for evaluator in metrics}
        if self.baseline:
            metrics_by_name |= self.baseline.runs
        for name, metrics in metrics_by_name.items():
            for evaluator, metric in product(sorted(evaluators), REQUIRED_METRICS):
                if metric not in metrics.get(evaluator, {}):
                    raise ValueError(
                        f"{name} is missing the metric {metric} for evaluator {evaluator}"
                    )

        for modes in [real_reference.modes, *(run.modes for run in self.runs if run.modes)]:
            if unmatched_classes := modes.families.keys() ^ real_reference.real_shares.keys():
                raise ValueError(
                    f"class {min(unmatched_classes)} must be in both modes.families and real_shares"
                )
        return self
