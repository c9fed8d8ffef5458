"""The result models of the commands that produce no card."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ganaudit.schema.base import FrozenModel
from ganaudit.schema.card import Criterion, Finding, Outcome, Policy
from ganaudit.schema.diagnosis import DiagnosticPlot
from ganaudit.schema.evidence import (
    EvaluationProtocol,
    EvaluatorIdentity,
    LockSummary,
    Metrics,
    RealReference,
    RunEvidence,
)

if TYPE_CHECKING:  # `gate` imports this module, and must not load numpy
    from ganaudit.runtime.arrays import Array

# ganaudit split

SPLIT_SUMMARY_FILE = "split.json"  # in the directory that contains the splits


class SplitCounts(FrozenModel):
    """The location and size of one split."""

    path: str  # relative to the directory that contains the splits
    images: int
    groups: int | None
    families: dict[str, int]  # image counts, by class name


class SplitSummary(FrozenModel):
    """The contents of `split.json`: each split's path and counts, without image file names."""

    format: Literal[1] = 1
    created: datetime
    source: str  # the digest of all pixels
    seed: int
    parts: dict[str, SplitCounts]  # by split name
    reading: dict[str, Any]  # the data options that the splits must be read with
    near_duplicates: int  # images that were assigned to the same split as their near-duplicate
    notes: list[str]  # the consequences of these sizes for an audit


# ganaudit selftest


class SelfTestTrial(FrozenModel):
    """The verdict on one simulated run: real images, with or without an injected fault."""

    fault: str | None  # None for unmodified real images
    verdict: Outcome
    criteria: list[Criterion]  # the failed criteria, or else the undecided ones

    @property
    def outcome(self) -> Outcome:
        """ "pass" if `verdict` is the expected one, "fail" if it is not, or "inconclusive"."""
        if self.verdict == "inconclusive":
            return "inconclusive"
        expected_verdict = "pass" if self.fault is None else "fail"
        return "pass" if self.verdict == expected_verdict else "fail"


class SelfTestResult(FrozenModel):
    """The verdicts on all simulated runs of a self-test."""

    outcome: Outcome
    trials: list[SelfTestTrial]
    policy: str
    evaluators: list[str]
    samples: int  # in each simulated run
    holdout: int  # the number of training images that were used as the holdout
    asked: tuple[int, int]  # `samples` and `holdout` in a real audit


# ganaudit track


class SnapshotResult(FrozenModel):
    """The measurements and verdict of one checkpoint of a run, on the tuning split."""

    steps: list[int]  # the numbers in its file name, such as an epoch and a step
    tag: str  # "last", "best" or empty
    run: RunEvidence  # `path` is relative to the run directory, and `name` is abbreviated
    verdict: Outcome
    findings: list[Finding]

    @property
    def is_ordered(self) -> bool:
        """Whether the file name specifies a position in training order. False for `best.pt`."""
        return bool(self.steps) or self.tag == "last"

    def get_criteria(self, outcome: Outcome) -> list[Criterion]:
        """Return the names of the criteria whose outcome is `outcome`."""
        return [finding.criterion for finding in self.findings if finding.outcome == outcome]


class SkippedFile(FrozenModel):
    """A checkpoint file that could not be scored. The next invocation retries it."""

    path: str
    reason: str


class DiversityLoss(FrozenModel):
    """A significant decrease in recall, or in one class's proportion, between two snapshots."""

    family: str | None  # the class whose share dropped; None if recall dropped
    evaluator: str | None  # the evaluator that measured the recall
    before: float  # the best earlier value
    after: float
    at: int  # an index into `TrackResult.snapshots`
    regained: int | None = None  # the index of the snapshot at which the value recovered


class SnapshotRecommendation(FrozenModel):
    """The snapshot to audit, and the reason for selecting it."""

    snapshot: (
        int | None
    )  # an index into `TrackResult.snapshots`; None if every snapshot is ineligible
    reason: str
    barred: dict[int, str]  # why each ineligible snapshot is so, by index


class TrackResult(FrozenModel):
    """The snapshots of one training run, scored on the tuning split."""

    format: Literal[1] = 1
    name: str  # of the run directory
    snapshots: list[SnapshotResult]  # in training order
    skipped: list[SkippedFile]
    losses: list[DiversityLoss]
    recommendation: SnapshotRecommendation
    command: str | None  # the command line that audits the recommended snapshot
    notes: list[str]
    policy: Policy
    yardstick: RealReference
    protocol: EvaluationProtocol
    lock: LockSummary
    created: datetime

    @property
    def recommended_snapshot(self) -> SnapshotResult | None:
        index = self.recommendation.snapshot
        return None if index is None else self.snapshots[index]


# ganaudit evaluate


class DryRunResult(NamedTuple):
    """The inputs, estimated stage durations and undecidable criteria of a planned audit."""

    runs: list[RunEvidence]  # with notes and sample grids, and without measurements
    notes: list[str]
    splits: dict[str, str]  # descriptions, by split name
    seconds: dict[str, float]  # estimated durations with an empty cache, by stage
    undecidable: dict[Criterion, str]  # even for a perfect generator, with the data each needs
    training_grid: str  # a base64 PNG of real images


@dataclass(frozen=True)
class SuspectedCopy:
    """A flagged sample and its matching training image. Never stored in a card, for privacy."""

    run: str
    sample: str  # a file name, or a sample index
    original: str  # the same, in the training set
    score: float  # lower is more similar
    near_exact: bool
    pictures: tuple[Array, Array] | None  # sample and original; only for each run's closest matches


# ganaudit compare


class MetricDifference(FrozenModel):
    """A card's mean across seeds minus the first card's, with its 95% confidence interval."""

    value: float
    low: float
    high: float


class ComparedCard(FrozenModel):
    """One card's verdict and mean metrics in a comparison."""

    name: str
    verdict: Outcome
    policy: str
    runs: int
    means: dict[str, dict[str, float]]  # by evaluator, then metric
    differences: dict[str, dict[str, MetricDifference]]  # empty for the first card


class ComparisonResult(FrozenModel):
    """Cards with the same lock and protocol, each compared with the first."""

    cards: list[ComparedCard]


# ganaudit score

SideName = Literal["real", "generated"]


class ScoreReference(FrozenModel):
    """The real reference of `score`: metrics between two disjoint subsets of the real images."""

    metrics: Metrics
    compared: int
    holdout: int


class ScoreProtocol(FrozenModel):
    """The fields of a card's `EvaluationProtocol`. Each is None if unknown or unused."""

    name: str | None = None  # "fid50k" if the standard published protocol was followed
    evaluators: list[EvaluatorIdentity]
    size: tuple[int, int] | None
    resize: str
    compared: int | None
    holdout: int | None
    sampling_seed: int
    precision_recall_k: int | None = None
    density_coverage_k: int | None = None
    # The sides given as precomputed statistics. The intervals omit their sampling variance.
    statistics: list[SideName] = []


class ScoreResult(FrozenModel):
    """The metrics of one set of images against another, without a lock or a verdict."""

    metrics: Metrics  # empty if the command only saved the real set's statistics
    yardstick: ScoreReference | None  # None for FID alone, or if the real set is too small to split
    protocol: ScoreProtocol
    notes: list[str]


# ganaudit lab


class ControlResult(FrozenModel):
    """A measured value, its expected value, and whether they match."""

    name: str
    value: float | str
    expected: str
    passed: bool


class ExperimentResult(FrozenModel):
    """The controls, table and plots of one lab experiment."""

    title: str
    about: str  # a description
    controls: list[ControlResult]
    table: list[list[str]] = []  # a header row, then results that have no known answer
    plots: list[DiagnosticPlot]
    seconds: float = 0  # CPU time


class LabResult(FrozenModel):
    """The results of the stability lab."""

    passed: bool
    parts: dict[str, ExperimentResult]  # by experiment name
