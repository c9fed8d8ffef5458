"""The read-only web pages. They use no JavaScript; their templates are in `report/templates`."""

from typing import Annotated, Literal

from fastapi import APIRouter, Cookie, Depends, Form, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from ganaudit.commands.compare import compare
from ganaudit.lock.comparability import ComparabilityKey
from ganaudit.report.html import render_html, render_page
from ganaudit.report.tables import build_comparison_table, list_comparison_caveats
from ganaudit.runtime.errors import AuditError
from ganaudit.schema.card import Outcome
from ganaudit.service.api import (
    AuditIdParameter,
    CardFormatParameter,
    ProjectAccess,
    ServiceDependency,
    build_card_response,
)
from ganaudit.service.database import SESSION_SECONDS, AccessToken
from ganaudit.service.messages import AuditState
from ganaudit.verdict.judgement import load_card

_SESSION_COOKIE = "ganaudit_session"
_PAGE_SIZE = 50
_MAX_CHARTED_AUDITS = 30

SessionCookie = Annotated[str, Cookie(alias=_SESSION_COOKIE)]
router = APIRouter(include_in_schema=False)


def _authenticate_session(service: ServiceDependency, session: SessionCookie = "") -> AccessToken:
    token = service.tokens.find_session_token(session)
    if not token:
        raise HTTPException(401, "Sign in to see this page.")
    return token


async def _authorize_session(
    project: str,
    service: ServiceDependency,
    token: Annotated[AccessToken, Depends(_authenticate_session)],
) -> ProjectAccess:
    return ProjectAccess.authorize_token(project, service, token)


SessionAccess = Annotated[ProjectAccess, Depends(_authorize_session)]


def render_error_page(status_code: int, message: str, requested_path: str) -> Response:
    """Return an error page with `message` and `status_code`.

    For HTTP 401, the page is a sign-in form that redirects to `requested_path`.
    """
    template = "service/sign_in.html" if status_code == 401 else "service/error.html"
    html = render_page(template, message=message, redirect_path=requested_path)
    return HTMLResponse(html, status_code)


def _render_project_page(template: str, access: ProjectAccess, **context: object) -> Response:
    project_info = access.get_project_info()
    return HTMLResponse(render_page(f"service/{template}", project_info=project_info, **context))


@router.get("/")
def show_home_page(service: ServiceDependency, session: SessionCookie = "") -> Response:
    if token := service.tokens.find_session_token(session):
        return RedirectResponse(f"/projects/{token.project}/audits", 303)
    return HTMLResponse(render_page("service/sign_in.html", message=None, redirect_path=""))


@router.post("/sign-in", max_body_size=2**14)
def handle_sign_in(
    request: Request,
    service: ServiceDependency,
    secret: Annotated[str, Form(alias="token")] = "",
    redirect_path: Annotated[str, Form(alias="wanted")] = "",
) -> Response:
    """Exchange the token `secret` for a session cookie, and return a redirect.

    The target is `redirect_path` if that is within the token's project, and otherwise `/`.
    """
    token = service.tokens.find_token(secret.strip())
    if not token:
        return render_error_page(401, "The token is unknown or revoked.", redirect_path)
    is_project_path = redirect_path.startswith(f"/projects/{token.project}/")
    response = RedirectResponse(redirect_path if is_project_path else "/", 303)
    response.set_cookie(
        _SESSION_COOKIE,
        service.tokens.create_session(token),
        max_age=SESSION_SECONDS,
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )
    return response


@router.post("/sign-out")
def handle_sign_out(service: ServiceDependency, session: SessionCookie = "") -> Response:
    service.tokens.delete_session(session)
    return RedirectResponse("/", 303)


@router.get("/projects/{project}/audits")
def show_audits(
    access: SessionAccess,
    outcome: AuditState | Outcome | Literal[""] = "",
    text: str = "",
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Response:
    # One extra row shows whether there is a next page.
    audits = access.service.audits.list_latest_audits(
        access.token.project, _PAGE_SIZE + 1, offset, outcome or None, text
    )
    return _render_project_page(
        "audits.html",
        access,
        audits=audits[:_PAGE_SIZE],
        outcome=outcome,
        text=text,
        next_offset=offset + _PAGE_SIZE if len(audits) > _PAGE_SIZE else None,
    )


@router.get("/projects/{project}/audits/{audit}")
def show_audit(access: SessionAccess, audit_id: AuditIdParameter) -> Response:
    """Return the card page of `audit_id`, or a status page that refreshes while it is pending."""
    status = access.get_status(audit_id)
    if status.state == "done":
        card = load_card(access.get_results_directory(audit_id))
        project_info = access.get_project_info()
        return HTMLResponse(
            render_html(card, "service/card.html", project_info=project_info, audit=status)
        )
    response = _render_project_page("progress.html", access, audit=status)
    if status.is_pending:
        response.headers["Refresh"] = "2"
    return response


@router.get("/projects/{project}/audits/{audit}/card/{form}")
def download_card(
    access: SessionAccess, audit_id: AuditIdParameter, format_name: CardFormatParameter
) -> Response:
    return build_card_response(access.get_results_directory(audit_id), format_name)


@router.get("/projects/{project}/compare")
def show_comparison(
    access: SessionAccess, audit_ids: Annotated[tuple[str, ...], Query(alias="audit")] = ()
) -> Response:
    """Return a page that compares the two `audit_ids`, with the earlier audit as the reference."""
    if len(set(audit_ids)) != 2:
        raise HTTPException(422, f"Select two audits to compare (got {len(set(audit_ids))}).")
    audits = sorted(map(access.get_status, set(audit_ids)), key=lambda audit: audit.submitted)
    directories = [access.get_results_directory(audit.id) for audit in audits]
    try:
        comparison = compare(*directories)
    except AuditError as error:
        message = str(error)
        for directory, audit in zip(directories, audits, strict=True):
            message = message.replace(str(directory), audit.name)  # hide the server's paths
        raise HTTPException(409, message) from None
    earlier, later = comparison.cards
    return _render_project_page(
        "compare.html",
        access,
        audits=audits,
        findings=[
            {finding.criterion: finding for finding in load_card(directory).findings}
            for directory in directories
        ],
        metric_tables=[
            build_comparison_table(earlier, later, 2, evaluator) for evaluator in later.differences
        ],
        caveats=list_comparison_caveats(comparison),
    )


@router.get("/projects/{project}/metrics")
def show_metrics(access: SessionAccess) -> Response:
    """Return a page of metric charts for recent audits comparable with the latest measured one."""
    audits = access.service.audits.list_latest_audits(
        access.token.project, _MAX_CHARTED_AUDITS, outcome="done"
    )
    results = [
        (audit, load_card(access.get_results_directory(audit.id)).evidence) for audit in audits
    ]
    latest = next((evidence for _, evidence in results if evidence.measured_runs), None)
    releases = []
    if latest:
        key = ComparabilityKey.from_evidence(latest, "the latest")
        for audit, evidence in reversed(results):
            if not key.find_mismatch(evidence):
                releases.append((audit, evidence))
    return _render_project_page(
        "metrics.html", access, releases=releases, excluded_count=len(audits) - len(releases)
    )


@router.get("/projects/{project}/trials")
def show_trials(access: SessionAccess) -> Response:
    audits = access.service.audits.list_latest_audits(access.token.project, 1000, outcome="done")
    return _render_project_page(
        "trials.html", access, ledger=access.get_ledger_summary(), audits=audits
    )
