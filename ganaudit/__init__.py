"""Decide whether a GAN checkpoint may be released, and show the evidence."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ganaudit.runtime.version import __version__

if TYPE_CHECKING:
    from ganaudit.commands.compare import compare
    from ganaudit.commands.diagnose import diagnose
    from ganaudit.commands.dry_run import dry_run
    from ganaudit.commands.evaluate import evaluate
    from ganaudit.commands.gate import gate
    from ganaudit.commands.score import score
    from ganaudit.commands.selftest import selftest
    from ganaudit.commands.split import split
    from ganaudit.commands.track import track
    from ganaudit.diagnosis.recorder import Recorder
    from ganaudit.integrations.torchmetrics import GanMetrics as GanMetrics  # needs an extra
    from ganaudit.runtime.errors import (
        AuditError,
        CheckpointError,
        ConfigurationError,
        DataError,
        LockError,
        ResourceError,
    )
    from ganaudit.schema.card import Card
    from ganaudit.verdict.judgement import judge, load_card

__all__ = [
    "AuditError",
    "Card",
    "CheckpointError",
    "ConfigurationError",
    "DataError",
    "LockError",
    "Recorder",
    "ResourceError",
    "__version__",
    "compare",
    "diagnose",
    "dry_run",
    "evaluate",
    "gate",
    "judge",
    "load_card",
    "score",
    "selftest",
    "split",
    "track",
]

# Both libraries read these once, as they load.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Users disable a timeout with a huge value, but the hub's client overflows above 24 days.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), 86_400))

# Imported on first use: torch takes seconds to load, and judging a stored card does not need it.
_MODULE_BY_NAME = {
    "AuditError": "runtime.errors",
    "Card": "schema.card",
    "CheckpointError": "runtime.errors",
    "ConfigurationError": "runtime.errors",
    "DataError": "runtime.errors",
    "LockError": "runtime.errors",
    "ResourceError": "runtime.errors",
    "GanMetrics": "integrations.torchmetrics",
    "Recorder": "diagnosis.recorder",
    "compare": "commands.compare",
    "diagnose": "commands.diagnose",
    "dry_run": "commands.dry_run",
    "evaluate": "commands.evaluate",
    "gate": "commands.gate",
    "judge": "verdict.judgement",
    "load_card": "verdict.judgement",
    "score": "commands.score",
    "selftest": "commands.selftest",
    "split": "commands.split",
    "track": "commands.track",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ganaudit' has no attribute {name!r}")
    return getattr(import_module(f"ganaudit.{_MODULE_BY_NAME[name]}"), name)
