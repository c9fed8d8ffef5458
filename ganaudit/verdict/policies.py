"""Build the built-in policies, load policy files, and validate both against the criteria."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from ganaudit.metrics.registry import METRICS
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.schema.base import FrozenModel, read_toml
from ganaudit.schema.card import MetricBounds, Policy, PolicyLimits
from ganaudit.verdict.criteria import CRITERIA, LIMITS
from ganaudit.verdict.criteria.base import ALL_POLICIES, PolicyName

logger = logging.getLogger(__name__)

if TYPE_CHECKING:  # a type checker cannot evaluate types that are built from the registry
    RegisteredCriterion = str
    RegisteredLimits = PolicyLimits
else:
    RegisteredCriterion = Literal[tuple(CRITERIA)]
    RegisteredLimits = create_model(
        "RegisteredLimits",
        __base__=FrozenModel,
        **{limit.name: (limit.value_type, limit.default) for limit in LIMITS},
    )


class RegisteredPolicy(FrozenModel):
    """The fields of a `Policy`, restricted to the registered criteria, limits and metrics."""

    name: str
    criteria: Annotated[list[RegisteredCriterion], Field(min_length=1)]
    limits: RegisteredLimits = RegisteredLimits()
    bounds: dict[str, dict[str, MetricBounds]] = {}

    @classmethod
    def from_policy(cls, policy: Policy) -> Self:
        return cls.validate_input(policy.model_dump(), f"The policy {policy.name}")

    def to_policy(self) -> Policy:
        """Return the equivalent `Policy`, which has a value for every limit."""
        limits = PolicyLimits(**self.limits.model_dump())
        return Policy(name=self.name, criteria=self.criteria, limits=limits, bounds=self.bounds)

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        metrics = {metric for bounds in self.bounds.values() for metric in bounds}
        if unknown := metrics - METRICS.keys():
            raise ValueError(
                f"unknown metric {min(unknown)} in bounds (valid metrics: {', '.join(METRICS)})"
            )
        if bool(metrics) != ("bounds" in self.criteria):
            raise ValueError(
                "the criterion 'bounds' and a [bounds.EVALUATOR] table must be specified together"
            )
        return self


class PolicyFile(FrozenModel):
    """The schema of a TOML policy file."""

    extends: str = "release"
    require: list[RegisteredCriterion] = []
    skip: list[RegisteredCriterion] = []
    limits: dict[str, Any] = {}
    bounds: dict[str, Any] = {}


def _build_builtin_policy(name: PolicyName) -> Policy:
    criteria = [criterion.name for criterion in CRITERIA.values() if name in criterion.policies]
    limits = {limit.name: limit.policy_defaults.get(name, limit.default) for limit in LIMITS}
    return Policy(name=name, criteria=criteria, limits=PolicyLimits(**limits))


POLICIES: dict[str, Policy] = {name: _build_builtin_policy(name) for name in ALL_POLICIES}


def load_policy(name: str | Path) -> Policy:
    """Return the built-in policy called `name`, or load the policy file at that path.

    Raises:
        ConfigurationError: There is no such policy, or the file is empty or invalid.
    """
    if str(name).lower() in POLICIES:
        return POLICIES[str(name).lower()]
    path = Path(name)
    if not path.is_file():
        raise ConfigurationError(
            f"The policy {name} is neither a file nor one of {', '.join(POLICIES)}."
        )
    policy = _load_policy_file(path)
    logger.debug("Loaded policy %s with criteria %s", path, ", ".join(policy.criteria))
    return policy


def resolve_policy(policy: Policy) -> Policy:
    """Validate `policy` against the registry, and fill in the default of each missing limit.

    Raises:
        ConfigurationError: A criterion, limit or metric is unknown, or a limit is invalid.
    """
    return RegisteredPolicy.from_policy(policy).to_policy()


def compute_policy_digest(policy: Policy) -> str:
    """Return the SHA-256 of `policy`. It omits default limits, so a new limit changes no digest."""
    return RegisteredPolicy.from_policy(policy).compute_content_digest()


def _load_policy_file(path: Path) -> Policy:
    policy_file = PolicyFile.validate_input(read_toml(path), path)
    if not policy_file.model_fields_set:
        raise ConfigurationError(
            f'{path} contains no keys. To use the default policy, set extends = "release".'
        )
    base_policy = POLICIES.get(policy_file.extends.lower())
    if base_policy is None:
        raise ConfigurationError(
            f"{path}: extends must be one of {', '.join(POLICIES)}, got {policy_file.extends!r}."
        )

    criteria = [name for name in base_policy.criteria if name not in policy_file.skip]
    criteria += policy_file.require
    if policy_file.bounds:
        criteria.append("bounds")
    limits = base_policy.limits.model_dump() | policy_file.limits
    values = {
        "name": path.name,
        "criteria": list(dict.fromkeys(criteria)),
        "limits": RegisteredLimits.validate_input(limits, f"{path}, [limits]"),
        "bounds": policy_file.bounds,
    }
    return RegisteredPolicy.validate_input(values, path).to_policy()
