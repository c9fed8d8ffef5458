"""The diagnosis of a run's training logs.

The logs come from the networks being trained, not from an independent evaluator, so no verdict
depends on them. In stored values, `critic` means the discriminator and `family` means a class.
"""

from math import log10
from typing import Literal

from ganaudit.schema.base import FrozenModel

Aspect = Literal["numerical", "dynamical", "distributional"]
Mechanism = Literal[
    "missing_family",
    "corrupted_labels",
    "frozen_critic",
    "overfitted_critic",
    "overpowering_critic",
    "mode_hopping",
    "overflow",
]
Point = tuple[float, float]  # x, y


class TrainingAssessment(FrozenModel):
    """The state of one aspect of training."""

    state: str  # one or two words, such as "finite", "cycles" or "worsens"
    standing: Literal["sound", "faulty", "open"]  # open: the log is inconclusive
    observed: list[str]  # sentences, each citing the steps that support it


class FailureCause(FrozenModel):
    """A failure mechanism that the logs indicate."""

    mechanism: Mechanism
    title: str
    step: int | None  # the first step that shows it; None if only snapshots show it
    evidence: str
    test: str  # an experiment that would confirm it
    remedy: str
    doubt: str | None = None  # an alternative explanation, and the signal that would distinguish it


class DiagnosticPlot(FrozenModel):
    """The data of one line chart."""

    title: str
    across: str  # the label of the x axis
    lines: dict[str, list[Point]]  # by legend label
    logarithmic: bool = False  # of the y axis
    marks: list[float] = []  # the x values of vertical markers

    def scale_value(self, value: float) -> float:
        """Return the y coordinate of `value`: its base-10 logarithm on a logarithmic axis."""
        return log10(max(value, 1e-30)) if self.logarithmic else value


class Diagnosis(FrozenModel):
    """The assessments, likely causes and plots of one training run."""

    summary: str
    sources: list[str] = []  # the log formats that were read, never their paths
    unit: str = "step"  # of the log's x axis: step, epoch, kimg or row
    claims: dict[Aspect, TrainingAssessment] = {}  # empty if the logs could not be read
    causes: list[FailureCause] = []  # root causes first
    recoveries: list[str] = []  # what followed each loss spike and each resume
    unseen: list[str] = []  # causes that this log cannot reveal, and the signals to record
    notes: list[str] = []
    plots: list[DiagnosticPlot] = []

    @property
    def is_faulty(self) -> bool:
        """Whether a cause was found or any aspect is faulty."""
        standings = [assessment.standing for assessment in self.claims.values()]
        return bool(self.causes) or "faulty" in standings
