"""The declaration of a criterion: its check, its limits, and its text on the card."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from ganaudit.schema.card import Policy
from ganaudit.schema.evidence import Evidence
from ganaudit.verdict.checks import CheckResult

PolicyName = Literal["release", "checkpoint", "augmentation", "privacy"]
ALL_POLICIES: tuple[PolicyName, ...] = ("release", "checkpoint", "augmentation", "privacy")
Fraction = Annotated[float, Field(gt=0, le=1, strict=True)]


@dataclass(frozen=True, kw_only=True)
class CriterionDefinition:
    """The registry entry of one criterion: its check function, limits and report text.

    Attributes:
        name: Its name in policies and findings.
        question: Its heading on the card, phrased as a question so that it implies no outcome.
        failure_summary: Completes "Do not release this generator: ...", for a non-specialist.
        likely_causes: At least two causes, which the card shows if the criterion fails.
        check: Yields its checks. It reads its limits as `policy.limits.NAME`.
        limits: Its thresholds. A policy file can set each under `[limits]`.
        describe_limits: Returns its rows of the card's table of limits, as {label: text}.
        policies: The built-in policies that include it. A policy file can `require` any criterion.
        applies_to_single_run: Whether `track` and `selftest` judge it. They measure one run at a
            time, and train no downstream classifier.
        supports_power_analysis: Whether `check` can run on the simulated evidence of a dry run;
            see `power_analysis.py`.
        is_value_charted: Whether the card's overview charts its worst value, or shows its message.
        is_omission_reported: Whether a card whose policy omits it lists it under "Not assessed".
        omission_note: The label and explanation in that list, in place of the default ones.
    """

    name: str
    question: str
    failure_summary: str
    likely_causes: Sequence[LikelyCause]
    check: Callable[[Evidence, Policy], Iterable[CheckResult]]
    limits: Sequence[LimitDefinition] = ()
    describe_limits: Callable[[Policy], dict[str, str]] | None = None
    policies: Sequence[PolicyName] = ()
    applies_to_single_run: bool = True
    supports_power_analysis: bool = False
    is_value_charted: bool = True
    is_omission_reported: bool = True
    omission_note: tuple[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class LimitDefinition:
    """The definition of a policy threshold. docs/criteria.md justifies each default.

    Attributes:
        name: Its key under `[limits]`. It must be unique among all criteria.
        description: Its meaning, for docs/reference.md.
        default: Its value unless the policy sets another.
        value_type: The pydantic type that validates it. The default allows 0 < value <= 1.
        policy_defaults: Its value in the built-in policies that differ from `default`.
    """

    name: str
    description: str
    default: float | bool
    value_type: Any = Fraction
    policy_defaults: Mapping[PolicyName, float | bool] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LikelyCause:
    """A common cause of a criterion's failure, with the diagnostic that confirms it."""

    description: str
    diagnostic: str  # how to confirm it; text in backticks is rendered as code


# Shared by precision and recall: the absolute drop that is allowed against an earlier release.
BASELINE_LOSS_LIMIT = LimitDefinition(
    name="baseline_loss",
    description="Maximum drop in precision, recall or coverage from the baseline.",
    default=0.05,
)
# Shared by recall and concentration.
MODE_COLLAPSE_CAUSE = LikelyCause(
    description="Mode collapse: the generator converged on a few images that fool the "
    "discriminator.",
    diagnostic="Audit an earlier snapshot with `--snapshot`. If it is more diverse, use it, or "
    "regularise the discriminator and train again.",
)
