"""The request and response models of the HTTP API, shared by the client and the server."""

from collections.abc import Collection
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from ganaudit.lock.ledger import LedgerEntry
from ganaudit.runtime.errors import AuditError
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.base import FrozenModel
from ganaudit.schema.card import Outcome, Policy
from ganaudit.schema.evidence import TrainingRecipe
from ganaudit.schema.option_types import Conditioning

TokenScope = Literal["read", "submit"]
AuditState = Literal["queued", "running", "done", "failed", "cancelled"]


class SubmissionError(AuditError):
    """A submission was rejected or failed. The message is safe to send to the submitter."""


class Submission(FrozenModel):
    """The options that a submitter may set, in their command-line syntax. No value is a path."""

    model_config = ConfigDict(defer_build=False)  # FastAPI cannot parse a query into a deferred one

    name: Annotated[
        str,
        Field(
            pattern=r"^\.*[^./\\\x00][^/\\\x00]*$",
            max_length=200,
            description="The candidate's name. If the archive contains a file with this name, "
            "that file is audited.",
        ),
    ] = "upload"
    generator: Annotated[str | None, Field(description="A registered architecture.")] = None
    snapshot: str | None = None
    latent: str | None = None
    output_range: str | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    conditioning: Conditioning | None = None
    class_order: str | None = None
    truncation: Annotated[float | None, Field(gt=0, le=1)] = None
    batch_statistics: bool = False
    no_images: bool = False
    recipe: Annotated[str | None, Field(description="The training recipe, in JSON.")] = None

    def get_overrides(self) -> dict[str, Any]:
        """Return the non-default options as a dict, excluding `name` and `generator`.

        Raises:
            ValidationError: `recipe` is not a valid recipe in JSON.
        """
        overrides = self.model_dump(exclude={"name", "generator"}, exclude_defaults=True)
        if self.recipe is not None:  # as a string, `AuditOptions` would treat it as a file path
            overrides["recipe"] = TrainingRecipe.model_validate_json(self.recipe)
        return overrides

    def require_registered_generator(self, architectures: Collection[str]) -> None:
        """Raise `SubmissionError` if `generator` is set and is not in `architectures`."""
        if self.generator is not None and self.generator not in architectures:
            raise SubmissionError(
                f"{self.generator} is not an architecture that the operator registered "
                f"(registered: {format_list(architectures) or 'none'}). Pass a registered name, "
                "or omit --generator."
            )


class AuditStatus(FrozenModel):
    """The state, progress and result of one audit."""

    id: str
    name: str
    submitter: str  # the token's label
    state: AuditState
    submitted: datetime
    finished: datetime | None = None
    stage: str | None = None  # of a running audit; `done` and `total` count its steps
    done: int = 0
    total: int = 0
    verdict: Outcome | None = None
    summary: str | None = None  # the card's summary, or the error message
    trial: int | None = None

    @property
    def is_pending(self) -> bool:
        return self.state in ("queued", "running")


class ResourceLimits(FrozenModel):
    """The server's resource limits for one submission."""

    upload_mib: int
    files: int = 200_000
    runs: int = 20  # each run is a holdout query, though together they cost one trial
    waiting: int = 200  # pending audits per project
    seconds: int
    memory_mib: int


class ProjectInfo(FrozenModel):
    """The audit configuration and limits that apply to a project's submissions."""

    project: str
    scope: TokenScope  # of the requesting token
    policy: Policy
    architectures: list[str]
    trials_left: int
    limits: ResourceLimits


class LedgerSummary(FrozenModel):
    """A project's trial budget and ledger entries."""

    budget: int
    spent: int
    entries: list[LedgerEntry]


class ErrorResponse(FrozenModel):
    detail: str
