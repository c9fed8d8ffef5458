"""The registry of criteria.

To add a criterion, write a module in this package that defines `CRITERION`, a
`CriterionDefinition` (see `base.py`), and add the module's name to `_MODULE_NAMES`. For a short
example see `concentration.py`, and for a check that is written from scratch see `downstream.py`.
"""

from importlib import import_module

from ganaudit.verdict.criteria.base import BASELINE_LOSS_LIMIT, CriterionDefinition, LimitDefinition

# In the order of the findings on a card.
_MODULE_NAMES = [
    "seeds",
    "finite",
    "holdout_integrity",
    "precision",
    "recall",
    "concentration",
    "memorisation",
    "mode_coverage",
    "class_fidelity",
    "seed_variance",
    "downstream",
    "bounds",
]

_DEFINITIONS = [import_module(f"{__name__}.{name}").CRITERION for name in _MODULE_NAMES]

CRITERIA: dict[str, CriterionDefinition] = {criterion.name: criterion for criterion in _DEFINITIONS}
LIMITS: list[LimitDefinition] = [
    *(limit for criterion in CRITERIA.values() for limit in criterion.limits),
    BASELINE_LOSS_LIMIT,
]
