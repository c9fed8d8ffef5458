"""Create the FastAPI application, and run it with the worker until the process is stopped."""

import ipaddress
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import psutil
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from filelock import FileLock, Timeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ganaudit.runtime.errors import AuditError, ConfigurationError, ResourceError, wrap_errors
from ganaudit.runtime.formatting import escape_control_characters, format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.runtime.version import __version__
from ganaudit.service import api, pages, upload
from ganaudit.service.database import StateDirectory
from ganaudit.service.messages import ResourceLimits, SubmissionError
from ganaudit.service.projects import ServedProject, ServiceContext
from ganaudit.service.resource_limits import preload_modules
from ganaudit.service.worker import JobQueue, supervise_worker

logger = logging.getLogger(__name__)

SECURITY_HEADERS = [
    ("Cache-Control", "no-store"),
    ("Content-Security-Policy", "frame-ancestors 'none'; form-action 'self'"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
]
# Further uploads wait without holding a thread, so that status requests still get one.
_MAX_CONCURRENT_EXTRACTIONS = 2
_HANDLED_ERRORS = (HTTPException, RequestValidationError, ClientDisconnect, AuditError, OSError)


def run_server(
    project_directories: list[Path],
    state_directory: Path,
    address: tuple[str, int],
    limits: ResourceLimits,
    worker_count: int,
    scheduler: str | None,
    progress: ProgressReporter,
) -> None:
    """Serve the projects until SIGINT or SIGTERM.

    Args:
        project_directories: One directory for each project, with its config and lock.
        state_directory: Contains the database, uploads, cards and keys. Created if missing.
        address: The host and port to listen on.
        limits: The resource limits of each submission.
        worker_count: The number of audits that run concurrently.
        scheduler: The address of a Dask scheduler, if any.
        progress: Receives the start-up messages.
    """
    with _lock_state_directory(state_directory), _create_listener(*address) as listener:
        state = StateDirectory.open_directory(state_directory, create=True)
        service = ServiceContext(
            state=state,
            projects=_open_projects(project_directories, state, scheduler, progress),
            limits=limits,
            log_level=logger.getEffectiveLevel(),
        )
        service.audits.delete_orphaned_uploads(include_unregistered=True)
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            headers=SECURITY_HEADERS,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        preload_modules(upload.__name__)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):  # uvicorn re-raises them on shutdown
            signal.signal(stop_signal, lambda *_: sys.exit(0))
        # SQLite checkpoints its log whenever the last connection closes, so one is kept open.
        with (
            closing(state.open_connection()) as connection,
            supervise_worker(service, worker_count),
        ):
            connection.execute("SELECT 1 FROM audits").fetchall()
            _print_project_summaries(service, progress)
            _print_server_url(listener, progress)
            uvicorn.Server(config).run([listener])


def get_default_memory_limit_mib(worker_count: int) -> int:
    """Return 75% of physical memory divided by `worker_count`, in MiB."""
    return int(0.75 * psutil.virtual_memory().total / worker_count) >> 20


def create_app(service: ServiceContext) -> FastAPI:
    """Return the FastAPI application that serves the API and the web pages of `service`."""
    app = FastAPIOffline(
        title="ganaudit",
        summary="Submit checkpoints, and get signed evidence cards.",
        version=__version__,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    app.state.job_queue = JobQueue(service)
    app.state.extraction_limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_EXTRACTIONS)
    app.include_router(api.router)
    app.include_router(pages.router)
    for error_class in _HANDLED_ERRORS:
        app.add_exception_handler(error_class, _handle_error)
    return app


def _handle_error(request: Request, error: Exception) -> Response:
    """Return `error` as a JSON response if `request` is an API call, or else as an HTML page."""
    headers = None
    match error:
        case HTTPException():
            status_code = error.status_code
            message = error.detail
            headers = error.headers
        case RequestValidationError():
            status_code = 422
            message = "; ".join(map(_format_validation_error, error.errors()[:3])) + "."
        case SubmissionError():
            status_code = 422
            message = str(error)
        case ClientDisconnect():
            status_code = 400
            message = "The client disconnected before the upload was complete."
        case _:  # such as a corrupt lock or a full disk, whose message contains server paths
            logger.error("%s", escape_control_characters(str(error)))
            status_code = 500
            message = "Internal server error. The cause is in the operator's log."
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": escape_control_characters(message)}, status_code, headers)
    return pages.render_error_page(status_code, message, request.url.path)


def _format_validation_error(details: dict[str, str]) -> str:
    parameter = details["loc"][-1]
    if details["type"] == "extra_forbidden":
        return f"{parameter} cannot be set by a submitter"
    return f"{parameter}: {details['msg']}"


@contextmanager
def _lock_state_directory(directory: Path) -> Iterator[None]:
    """Create the state directory `directory`, and hold an exclusive file lock for the context."""
    file_lock = FileLock(StateDirectory.create_directory(directory) / "server.lock", timeout=0)
    try:
        file_lock.acquire()
    except Timeout:
        raise ResourceError(
            f"Another server is using {directory}. Stop that server, or pass another directory "
            "with --state."
        ) from None
    try:
        yield
    finally:
        file_lock.release()


def _create_listener(host: str, port: int) -> socket.socket:
    with wrap_errors(
        f"Cannot listen on {host}:{port}", "Pass a different --port or --host.", ResourceError
    ):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=address_family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # avoids 40 ms per response
    return listener


def _open_projects(
    directories: list[Path],
    state: StateDirectory,
    scheduler: str | None,
    progress: ProgressReporter,
) -> dict[str, ServedProject]:
    projects: dict[str, ServedProject] = {}
    for directory in directories:
        project = ServedProject.from_directory(directory, state, scheduler, progress)
        if projects.setdefault(project.name, project) != project:
            raise ConfigurationError(
                f"Two projects have the name {project.name}: {projects[project.name].directory} "
                f"and {project.directory}. Rename one of the directories."
            )
        logger.info("Opened project %s at %s", project.name, project.directory)
    return projects


def _print_project_summaries(service: ServiceContext, progress: ProgressReporter) -> None:
    """Print the status of each project in `service`, and a new token if it has none."""
    projects_with_tokens = {token.project for token in service.tokens.list_tokens()}
    for name, project in service.projects.items():
        ledger = project.load_ledger()
        architectures = format_list(project.load_architectures())
        progress.show_message(
            f"Project {name}: {ledger.spent_trials} of {ledger.budget} trials are spent. "
            f"Architectures: {architectures or 'none, so it accepts only ONNX and samples'}."
        )
        progress.show_message(f"  Public key: {project.public_key_path}")
        if name not in projects_with_tokens:
            secret = service.tokens.create_token(name, "submit", "first token")
            progress.show_message("  First token, shown only once:")
            progress.show_message(f"  GANAUDIT_TOKEN={secret}")


def _print_server_url(listener: socket.socket, progress: ProgressReporter) -> None:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        progress.show_message(
            "This is plain HTTP on a non-loopback address. Expose it only through a TLS proxy."
        )
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    progress.show_message(f"Serving at {url} (the API is described at /docs).")
