"""The HTTP API, and the per-project authorization that the web pages share with it.

A route's docstring is its description in the OpenAPI schema.
"""

import pathlib
import tempfile
from dataclasses import dataclass
from typing import IO, Annotated, Any, Literal

import anyio
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from ganaudit.lock.signature import get_signature_path
from ganaudit.report.formats import CARD_FORMATS
from ganaudit.schema.card import Outcome, resolve_card_path
from ganaudit.service.database import AccessToken
from ganaudit.service.messages import (
    AuditState,
    AuditStatus,
    ErrorResponse,
    LedgerSummary,
    ProjectInfo,
    Submission,
)
from ganaudit.service.packing import MEDIA_TYPE
from ganaudit.service.projects import ServedProject, ServiceContext
from ganaudit.service.upload import accept_upload
from ganaudit.verdict.judgement import load_card
from ganaudit.verdict.policies import load_policy

# The downloadable formats of a card. None of them contains private data.
CardFormatName = Literal["json", "signature", "html", "md", "junit", "csv", "hf"]

AuditIdParameter = Annotated[str, Path(alias="audit")]
CardFormatParameter = Annotated[CardFormatName, Path(alias="form")]

_CARD_MEDIA_TYPES = {
    ".json": "application/json",
    ".jsonl": "application/jsonl",
    ".html": "text/html",
    ".md": "text/markdown",
    ".xml": "application/xml",
    ".csv": "text/csv",
}
_ERROR_DESCRIPTIONS = {
    401: "The token is missing, unknown or revoked",
    403: "The token belongs to another project, or is read-only",
    404: "No such audit",
    409: "Not possible in the audit's current state",
    413: "The upload is too large",
    422: "The request is invalid; `detail` states the reason",
    429: "The project has too many pending audits",
}
_TAR_REQUEST_BODY = {
    "content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    "required": True,
}


@dataclass(frozen=True)
class ProjectAccess:
    """The service context of a request, restricted to the project of `token`."""

    service: ServiceContext
    token: AccessToken

    @classmethod
    def authorize_token(
        cls, project: str, service: ServiceContext, token: AccessToken
    ) -> ProjectAccess:
        """Return access to `project` if `token` is valid for it. Otherwise raise HTTP 403.

        The response does not reveal whether `project` exists.
        """
        if project != token.project or project not in service.projects:
            raise HTTPException(
                403, "The token is not valid for this project. Use a token issued for the project."
            )
        return cls(service=service, token=token)

    @property
    def project(self) -> ServedProject:
        return self.service.projects[self.token.project]

    def get_status(self, audit_id: str) -> AuditStatus:
        """Return the status of `audit_id`, or raise HTTP 404 if it is not in this project."""
        status = self.service.audits.get_status(self.token.project, audit_id)
        if not status:
            raise HTTPException(404, "The project has no such audit. Check the audit ID.")
        return status

    def get_results_directory(self, audit_id: str) -> pathlib.Path:
        """Return the card directory of `audit_id`, or raise HTTP 409 if the audit is not done."""
        state = self.get_status(audit_id).state
        if state != "done":
            raise HTTPException(
                409, f"The audit has no card: its state is {state!r}, expected 'done'."
            )
        return self.service.state.get_results_directory(audit_id)

    def get_ledger_summary(self) -> LedgerSummary:
        ledger = self.project.load_ledger()
        return LedgerSummary(
            budget=ledger.budget, spent=ledger.spent_trials, entries=ledger.entries
        )

    def get_project_info(self) -> ProjectInfo:
        ledger = self.get_ledger_summary()
        return ProjectInfo(
            project=self.token.project,
            scope=self.token.scope,
            policy=load_policy(self.project.resolve_options(Submission()).policy),
            architectures=list(self.project.load_architectures()),
            trials_left=ledger.budget - ledger.spent,
            limits=self.service.limits,
        )


async def _get_service(request: Request) -> ServiceContext:
    service: ServiceContext = request.app.state.service
    return service


ServiceDependency = Annotated[ServiceContext, Depends(_get_service)]


def _authenticate_bearer_token(
    service: ServiceDependency,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> AccessToken:
    token = bearer and service.tokens.find_token(bearer.credentials)
    if not token:
        headers = {"WWW-Authenticate": "Bearer"}
        raise HTTPException(401, "The token is missing, unknown or revoked.", headers)
    return token


BearerToken = Annotated[AccessToken, Depends(_authenticate_bearer_token)]


async def _authorize_read_access(
    project: str, service: ServiceDependency, token: BearerToken
) -> ProjectAccess:
    return ProjectAccess.authorize_token(project, service, token)


ReadAccess = Annotated[ProjectAccess, Depends(_authorize_read_access)]


async def _authorize_submit_access(access: ReadAccess) -> ProjectAccess:
    if access.token.scope != "submit":
        raise HTTPException(403, "The token is read-only. Request a token with the submit scope.")
    return access


SubmitAccess = Annotated[ProjectAccess, Depends(_authorize_submit_access)]


def _build_error_responses(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries for `status_codes`."""
    return {
        code: {"model": ErrorResponse, "description": _ERROR_DESCRIPTIONS[code]}
        for code in status_codes
    }


router = APIRouter(prefix="/api")
_project_router = APIRouter(
    prefix="/projects/{project}", responses=_build_error_responses(401, 403, 422)
)


@router.get("/health")
def check_health(service: ServiceDependency) -> dict[str, str]:
    """Return the status "ok" if the server and its database respond. Requires no token."""
    service.state.execute_sql("SELECT 1 FROM audits LIMIT 1")
    return {"status": "ok"}


@router.get("/project", responses=_build_error_responses(401, 403))
def get_project(service: ServiceDependency, token: BearerToken) -> ProjectInfo:
    """Return the token's project: its name, policy, architectures, limits and remaining trials."""
    return ProjectAccess.authorize_token(token.project, service, token).get_project_info()


@_project_router.post(
    "/audits",
    status_code=202,
    responses={
        200: {"model": AuditStatus, "description": "Already submitted"},
        **_build_error_responses(413, 429),
    },
    openapi_extra={"requestBody": _TAR_REQUEST_BODY},
)
async def submit_audit(
    access: SubmitAccess,
    submission: Annotated[Submission, Query()],
    request: Request,
    response: Response,
) -> AuditStatus:
    """Submit the contents of a checkpoint directory as an uncompressed tar archive.

    Idempotent: an identical submission returns the same audit, which is queued again if it had
    failed or was cancelled.
    """
    service = access.service
    app_state = request.app.state
    await anyio.to_thread.run_sync(_validate_submission_request, access, submission)
    with tempfile.TemporaryFile(dir=service.state.uploads) as upload_file:
        await _receive_request_body(request, upload_file, service.limits.upload_mib)

        def enqueue_upload() -> AuditStatus:
            job, is_new = accept_upload(service, access.token, submission, upload_file)
            if is_new:
                app_state.job_queue.enqueue_ticket(job.ticket)
            response.status_code = 202 if is_new else 200
            return access.get_status(job.audit_id)

        return await anyio.to_thread.run_sync(enqueue_upload, limiter=app_state.extraction_limiter)


def _validate_submission_request(access: ProjectAccess, submission: Submission) -> None:
    """Validate `submission` and the pending audit count, before the request body is read."""
    access.project.resolve_options(submission)
    max_pending_count = access.service.limits.waiting
    if access.service.audits.count_pending_audits(access.token.project) >= max_pending_count:
        raise HTTPException(
            429,
            f"The project has reached the limit of {max_pending_count:,} pending audits. Retry "
            "after one has finished.",
        )


async def _receive_request_body(request: Request, file: IO[bytes], max_mib: int) -> None:
    """Stream the body of `request` into `file` and rewind it. Raise HTTP 413 above `max_mib`."""
    max_bytes = max_mib << 20
    size_error = HTTPException(
        413, f"The upload exceeds the limit of {max_mib:,} MiB. Submit fewer or smaller files."
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    async for chunk in request.stream():
        if file.tell() + len(chunk) > max_bytes:
            raise size_error
        await anyio.to_thread.run_sync(file.write, chunk)
    file.seek(0)


@_project_router.get("/audits")
def list_audits(
    access: ReadAccess,
    outcome: Annotated[
        AuditState | Outcome | None, Query(description="A state or a verdict.")
    ] = None,
    text: Annotated[str, Query(description="A substring of the name or the submitter.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> list[AuditStatus]:
    """List the project's audits, newest first."""
    return access.service.audits.list_latest_audits(
        access.token.project, limit, offset, outcome, text
    )


@_project_router.get("/audits/{audit}", responses=_build_error_responses(404))
def get_audit(access: ReadAccess, audit_id: AuditIdParameter) -> AuditStatus:
    """Return the state, progress and result of the specified audit."""
    return access.get_status(audit_id)


@_project_router.post("/audits/{audit}/cancel", responses=_build_error_responses(404, 409))
def cancel_audit(access: SubmitAccess, audit_id: AuditIdParameter) -> AuditStatus:
    """Cancel a pending audit and return its status. No trial is recorded and no result is shown."""
    access.service.audits.cancel_audit(access.token.project, audit_id)
    status = access.get_status(audit_id)
    if status.state != "cancelled":
        raise HTTPException(
            409,
            f"The audit cannot be cancelled in state {status.state!r}: it has finished, or its "
            "card is being written.",
        )
    return status


@_project_router.get(
    "/audits/{audit}/card/{form}",
    response_class=Response,
    responses={
        200: {"content": {media_type: {} for media_type in _CARD_MEDIA_TYPES.values()}},
        **_build_error_responses(404, 409),
    },
)
def download_card(
    access: ReadAccess, audit_id: AuditIdParameter, format_name: CardFormatParameter
) -> Response:
    """Download the card. `ganaudit gate --key` needs `json` and `signature` in one directory."""
    return build_card_response(access.get_results_directory(audit_id), format_name)


def build_card_response(results_directory: pathlib.Path, format_name: CardFormatName) -> Response:
    """Return the card in `results_directory` as an attachment in the format `format_name`.

    The `json` and `signature` formats are the stored bytes, unmodified.
    """
    if format_name in CARD_FORMATS:
        card_format = CARD_FORMATS[format_name]
        path = pathlib.Path(card_format.file_name)
        content = card_format.render(load_card(results_directory)).encode()
    else:
        card_path = resolve_card_path(results_directory)
        path = card_path if format_name == "json" else get_signature_path(card_path)
        content = path.read_bytes()
    headers = {"Content-Disposition": f'attachment; filename="{path.name}"'}
    return Response(content, headers=headers, media_type=_CARD_MEDIA_TYPES[path.suffix])


@_project_router.get("/ledger")
def get_ledger(access: ReadAccess) -> LedgerSummary:
    """Return the project's trial budget, holdout trials and budget extensions."""
    return access.get_ledger_summary()


@_project_router.get(
    "/key", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
)
def get_public_key(access: ReadAccess) -> Response:
    """Return the public key that verifies the project's cards, in PEM."""
    return PlainTextResponse(access.project.public_key_path.read_text())


router.include_router(_project_router)
