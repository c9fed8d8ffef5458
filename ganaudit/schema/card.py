"""The evidence card: a verdict, its findings, and the policy and evidence that reproduce it.

These models only define the stored structure. `ganaudit.verdict` defines the criteria and their
limits, and validates a policy against them.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from ganaudit.schema.base import FrozenModel
from ganaudit.schema.evidence import Estimate, Evidence

CARD_FORMAT_VERSION: Literal[1] = 1
MAX_CARD_BYTES = 100 * 2**20

Outcome = Literal["pass", "fail", "inconclusive"]
Criterion = str  # a key of `ganaudit.verdict.criteria.CRITERIA`
DataKind = Literal["samples", "real images", "seeds"]

COPY_CRITERIA: tuple[Criterion, ...] = ("memorisation", "holdout_integrity")


class PolicyLimits(FrozenModel):
    """The thresholds of a policy, by name. Each criterion declares its own."""

    model_config = ConfigDict(extra="allow")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class MetricBounds(FrozenModel):
    """The allowed range of one metric."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _require_min_or_max(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("specify min, max or both")
        return self


class Policy(FrozenModel):
    """The criteria that a release must meet, and their thresholds."""

    name: str
    criteria: Annotated[list[Criterion], Field(min_length=1)]
    limits: PolicyLimits = PolicyLimits()  # loading or judging fills in the defaults
    bounds: dict[str, dict[str, MetricBounds]] = {}  # by evaluator, then metric


class CheckValue(FrozenModel):
    """A measured value and the limit that it is compared with."""

    subject: str  # what was measured, such as "recall (classifier) of seed3"
    estimate: Estimate
    limit: float
    holds: Literal["at least", "at most"]  # the side of the limit that passes
    yardstick: float | None = None  # the real reference's value
    unit: Literal["number", "share", "count", "points"] = "number"


class DataRequirement(FrozenModel):
    """The amount of data that would decide an inconclusive finding."""

    more: DataKind
    about: int  # the approximate total, not the increase


class Finding(FrozenModel):
    """The outcome of one criterion."""

    criterion: Criterion
    outcome: Outcome
    message: str
    reading: CheckValue | None = None  # of the worst check
    runs: list[str] = []  # the failing runs, or else the undecided ones
    families: list[str] = []  # the failing classes, or else the undecided ones
    needs: list[DataRequirement] = []


class Card(FrozenModel):
    """The result of an audit."""

    format: Literal[1] = CARD_FORMAT_VERSION
    verdict: Outcome
    summary: str  # one sentence that explains the verdict
    findings: list[Finding]
    policy: Policy
    evidence: Evidence


class GateDecision(FrozenModel):
    """The result of checking a card at the release gate."""

    verdict: Outcome  # fail if there is any objection
    objections: list[str]
    verified: list[str]  # a subset of checkpoint, generator, lock and key
    unchecked: list[str]  # those of the four that were not available
    card: Card  # judged under the gate's policy

    def __bool__(self) -> bool:
        """Return whether the gate passed, so that `assert gate(...)` works."""
        return self.verdict == "pass"


def combine_outcomes(outcomes: Iterable[Outcome]) -> Outcome:
    """Return "fail" if any of `outcomes` fails, "pass" if all pass, otherwise "inconclusive"."""
    distinct_outcomes = set(outcomes)
    if "fail" in distinct_outcomes:
        return "fail"
    return "pass" if distinct_outcomes == {"pass"} else "inconclusive"


def resolve_card_path(path: str | Path) -> Path:
    """Return `path`, or the `card.json` in it if it is a directory."""
    return Path(path, "card.json") if Path(path).is_dir() else Path(path)
