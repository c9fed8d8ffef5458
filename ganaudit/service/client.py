"""`evaluate --server`: upload checkpoints, wait for the audit, and write its card locally."""

import ipaddress
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx2

from ganaudit.checkpoints.hub import locate_checkpoints
from ganaudit.lock.store import DEFAULT_LOCK_DIRECTORY
from ganaudit.project.config import load_options, load_recipe
from ganaudit.project.outputs import prepare_output_directory, write_card
from ganaudit.runtime.errors import ConfigurationError, ResourceError, wrap_errors
from ganaudit.runtime.formatting import format_count, format_list
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.card import Card
from ganaudit.schema.option_types import LIST_SEPARATORS
from ganaudit.schema.options import AuditOptions
from ganaudit.service.messages import AuditStatus, ProjectInfo, Submission, SubmissionError
from ganaudit.service.packing import MEDIA_TYPE, UploadManifest, build_upload_manifest, stream_tar
from ganaudit.verdict.judgement import parse_stored_card

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "GANAUDIT_TOKEN"
RETRY_TIMEOUT_SECONDS = 600  # how long to retry a server that has responded at least once

_CLIENT_OPTIONS = {*Submission.model_fields, "out"}  # the server sets all others
_POLL_INTERVAL_SECONDS = 0.5
_RETRYABLE_STATUS_CODES = (502, 503, 504)  # a proxy's responses while the server is down
_WRONG_SERVER_HINT = "Check that --server is the URL of `ganaudit serve`, of this version."


def run_remote_audit(
    server: str,
    checkpoints: Path,
    config: Path | None,
    overrides: dict[str, Any],
    progress: ProgressReporter,
    default_output_directory: Path,
) -> tuple[Card, Path]:
    """Audit `checkpoints` on the service at the URL `server`.

    Returns:
        The card, and the directory that it and its signature were written to.

    Raises:
        ConfigurationError: The URL, the token or an option is invalid.
        SubmissionError: The server rejected the submission, or the audit failed or was cancelled.
        ResourceError: The server cannot be reached.
    """
    output_directory = (
        prepare_output_directory(checkpoints, config, overrides, default_output_directory)
        or default_output_directory
    )
    options = _load_client_options(checkpoints, config, overrides, progress)
    output_directory.mkdir(parents=True, exist_ok=True)  # fail before a trial is spent
    with closing(ServiceClient(server, progress)) as client:
        manifest = _select_files(checkpoints, options, output_directory, progress)
        _require_upload_allowed(manifest, client.project_info)
        generator = _resolve_architecture(options, overrides, client.project_info, progress)
        submission = _build_submission(manifest, options, generator)
        submission.require_registered_generator(client.project_info.architectures)

        status = client.submit_upload(manifest, submission)
        remark = "" if status.is_pending else " (already audited)"
        progress.show_message(f"Audit {client.get_page_url(status.id)}{remark}")
        status = _wait_for_audit(client, status, progress)
        if status.state != "done":
            raise SubmissionError(
                f"Audit {status.id} produced no card (state: {status.state}). {status.summary}"
            )
        card, signature = client.download_card(status.id)
    write_card(card, signature, output_directory)
    return card, output_directory


def preview_upload(
    checkpoints: Path,
    config: Path | None,
    overrides: dict[str, Any],
    progress: ProgressReporter,
    default_output_directory: Path,
) -> UploadManifest:
    """Return the upload manifest of `checkpoints`, without contacting the server."""
    options = _load_client_options(checkpoints, config, overrides, progress)
    return _select_files(checkpoints, options, options.out or default_output_directory, progress)


def _load_client_options(
    checkpoints: Path, config: Path | None, overrides: dict[str, Any], progress: ProgressReporter
) -> AuditOptions:
    """Return the options from `config` and `overrides`.

    A server-side option raises `ConfigurationError` in `overrides`, and is ignored in `config`.
    """
    if forbidden_keys := sorted(overrides.keys() - _CLIENT_OPTIONS):
        flags = format_list(f"--{key.replace('_', '-')}" for key in forbidden_keys)
        raise ConfigurationError(
            f"With --server, the server sets the audit configuration. Remove {flags}."
        )
    options = load_options(checkpoints, config, overrides, progress)
    server_keys = options.model_fields_set - _CLIENT_OPTIONS
    if ignored_keys := sorted(key for key in server_keys if getattr(options, key)):
        progress.show_message(
            "The server sets the audit configuration, so these settings are ignored: "
            f"{format_list(ignored_keys)}."
        )
    return options


def _select_files(
    checkpoints: Path, options: AuditOptions, output_directory: Path, progress: ProgressReporter
) -> UploadManifest:
    """Return the upload manifest of `checkpoints`, and report its contents to `progress`."""
    option_paths = [value for _, value in options if isinstance(value, Path)]
    location = locate_checkpoints(checkpoints)
    if location.hub_revision:
        progress.show_message(f"Downloaded {location.hub_revision}.")
    manifest = build_upload_manifest(
        location.path, options.snapshot, [output_directory, DEFAULT_LOCK_DIRECTORY, *option_paths]
    )
    names = [path.as_posix() for path in manifest.files]
    progress.show_message(
        f"To upload: {format_count(len(names), 'file')}, {manifest.total_bytes / 2**20:,.1f} MiB: "
        f"{format_list(names, 5)}."
    )
    for reason, paths in manifest.excluded.items():
        progress.show_message(f"Excluded {reason}: {format_list(map(Path.as_posix, paths), 3)}.")
    return manifest


def _require_upload_allowed(manifest: UploadManifest, project_info: ProjectInfo) -> None:
    """Raise an `AuditError` if the token is read-only or `manifest` exceeds the upload limits."""
    if project_info.scope != "submit":
        raise ConfigurationError("The token is read-only. Request a token with the submit scope.")
    limits = project_info.limits
    if manifest.total_bytes > limits.upload_mib << 20 or len(manifest.files) > limits.files:
        raise SubmissionError(
            f"The upload of {manifest.total_bytes / 2**20:,.1f} MiB in "
            f"{format_count(len(manifest.files), 'file')} exceeds the server's limit of "
            f"{limits.upload_mib:,} MiB in {limits.files:,} files. Submit only the generator's "
            "weights, or fewer samples."
        )


def _resolve_architecture(
    options: AuditOptions,
    overrides: dict[str, Any],
    project_info: ProjectInfo,
    progress: ProgressReporter,
) -> str | None:
    """Return the architecture name to submit, or None for the server's default.

    `--generator` is sent unchanged. The config's `generator` refers to local code, so it is matched
    to a registered architecture by its class name.
    """
    if not options.generator or "generator" in overrides:
        return options.generator
    class_name = options.generator.rpartition(":")[2]
    if class_name in project_info.architectures:
        return class_name
    progress.show_message(
        f"The server has no architecture {class_name}, so it uses its default generator."
    )
    return None


def _build_submission(
    manifest: UploadManifest, options: AuditOptions, generator: str | None
) -> Submission:
    """Return a `Submission` with the explicitly set `options`, in command-line syntax."""
    keys = options.model_fields_set & Submission.model_fields.keys()
    values = {key: getattr(options, key) for key in keys}
    for key in keys & LIST_SEPARATORS.keys():
        if not isinstance(values[key], str):
            values[key] = LIST_SEPARATORS[key].join(map(str, values[key]))
    if recipe := load_recipe(options):
        values["recipe"] = recipe.model_dump_json(exclude_none=True)
    values["name"] = manifest.name.encode(errors="backslashreplace").decode().replace("\\", "_")
    values["generator"] = generator
    return Submission.validate_input(values, "The submission")


def _wait_for_audit(
    client: ServiceClient, status: AuditStatus, progress: ProgressReporter
) -> AuditStatus:
    """Poll until `status` is not pending, and return the final status.

    Each stage is reported to `progress` as a separate task.
    """
    announced_stages = set()
    while status.is_pending:
        stage = status.stage
        total = status.total
        if stage not in announced_stages:
            progress.show_message(f"{stage or 'Waiting in the queue'}.")
            announced_stages.add(stage)
        shown_steps = 0
        with progress.track_task(stage or "Waiting", total) as advance_task:
            while status.is_pending and (status.stage, status.total) == (stage, total):
                if status.done > shown_steps:
                    advance_task(status.done - shown_steps)
                    shown_steps = status.done
                time.sleep(_POLL_INTERVAL_SECONDS)
                status = client.get_status(status.id)
    return status


class ServiceClient:
    """A client for the HTTP API, authenticated with the token in `GANAUDIT_TOKEN`.

    The constructor fetches `project_info`, without retries. Later requests are retried for
    `RETRY_TIMEOUT_SECONDS`, so that they survive a server restart.
    """

    def __init__(self, server: str, progress: ProgressReporter) -> None:
        url = parse_server_url(server)
        self._base_url = str(url).rstrip("/")
        self._progress = progress
        self._http = httpx2.Client(
            headers={"Authorization": f"Bearer {_read_token()}"},
            timeout=httpx2.Timeout(600, connect=20),
            follow_redirects=False,
            trust_env=url.scheme == "https",  # over plain HTTP, a proxy would see the token
        )
        body = self._request_json("GET", "/api/project", retry_timeout=0)
        self.project_info = ProjectInfo.validate_stored_values(body, self._base_url)
        self._audits_path = f"/api/projects/{self.project_info.project}/audits"
        logger.info("Connected to project %s at %s", self.project_info.project, self._base_url)

    def close(self) -> None:
        self._http.close()

    def get_page_url(self, audit_id: str) -> str:
        return f"{self._base_url}/projects/{self.project_info.project}/audits/{audit_id}"

    def submit_upload(self, manifest: UploadManifest, submission: Submission) -> AuditStatus:
        """Upload the files of `manifest` with `submission`, and return the audit's status.

        The request is idempotent, so it is safe to retry.
        """

        def stream_body() -> Iterator[bytes]:
            total_kib = manifest.total_bytes >> 10
            with self._progress.track_task("Uploading (KiB)", total_kib) as advance_task:
                sent_bytes = 0
                for chunk in stream_tar(manifest):
                    yield chunk
                    previous_kib = sent_bytes >> 10
                    sent_bytes += len(chunk)
                    advance_task((sent_bytes >> 10) - previous_kib)

        body = self._request_json(
            "POST",
            self._audits_path,
            stream_body=stream_body,
            params=submission.model_dump(exclude_defaults=True),
            headers={"Content-Type": MEDIA_TYPE},
        )
        return AuditStatus.validate_stored_values(body, self._base_url)

    def get_status(self, audit_id: str) -> AuditStatus:
        body = self._request_json("GET", f"{self._audits_path}/{audit_id}")
        return AuditStatus.validate_stored_values(body, self._base_url)

    def download_card(self, audit_id: str) -> tuple[Card, str]:
        """Return the card of `audit_id` and its signature."""
        card_path = f"{self._audits_path}/{audit_id}/card"
        card = parse_stored_card(self._request_json("GET", f"{card_path}/json"), self._base_url)
        return card, self._send_request("GET", f"{card_path}/signature").text

    def _request_json(self, method: str, path: str, **settings: Any) -> Any:
        response = self._send_request(method, path, **settings)
        with wrap_errors(
            f"{self._base_url} did not respond with JSON", _WRONG_SERVER_HINT, ConfigurationError
        ):
            return response.json()

    def _send_request(
        self,
        method: str,
        path: str,
        stream_body: Callable[[], Iterator[bytes]] | None = None,
        retry_timeout: float = RETRY_TIMEOUT_SECONDS,
        **settings: Any,
    ) -> httpx2.Response:
        """Send a request and return the response, retrying while the server is unavailable.

        Args:
            method: The HTTP method.
            path: The path below the base URL.
            stream_body: Returns a new iterator over the request body, for each attempt.
            retry_timeout: Seconds after the first failure at which to stop retrying.
            **settings: Passed to httpx.
        """
        deadline = None
        while True:
            logger.debug("%s %s", method, path)
            try:
                content = stream_body() if stream_body else None
                response = self._http.request(
                    method, self._base_url + path, content=content, **settings
                )
                if response.status_code not in _RETRYABLE_STATUS_CODES:
                    self._raise_for_status(response)
                    return response
                failure = response.reason_phrase
            except httpx2.TransportError as error:
                failure = str(error) or type(error).__name__
            if deadline is None:
                deadline = time.monotonic() + retry_timeout
                if retry_timeout:
                    self._progress.show_message(f"The server is unavailable ({failure}). Retrying.")
            if time.monotonic() >= deadline:
                raise ResourceError(
                    f"{self._base_url} cannot be reached ({failure}). Run this command again "
                    "later: an audit that the server accepted is not repeated."
                )
            time.sleep(1)

    def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        if response.is_redirect:
            raise ConfigurationError(
                f"{self._base_url} redirects to {response.headers.get('location')}, and the token "
                "is not forwarded. Pass the service's final URL with --server."
            )
        reason = f"{response.status_code} {response.reason_phrase}. {_WRONG_SERVER_HINT}"
        if response.status_code != 404:
            with suppress(ValueError, KeyError, TypeError):
                reason = response.json()["detail"]
        hint = f" Check {TOKEN_VARIABLE}." if response.status_code == 401 else ""
        raise SubmissionError(f"The server rejected the request: {reason}{hint}")


def parse_server_url(address: str) -> httpx2.URL:
    """Parse `address`, the value of `--server`, and return the validated URL.

    Raises:
        ConfigurationError: `address` is malformed, or is plain HTTP to a host other than loopback.
    """
    with wrap_errors(
        "--server is not a valid URL", "Use the format https://HOST[:PORT].", ConfigurationError
    ):
        url = httpx2.URL(address.strip())
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
            raise ValueError("expected a scheme and a host, and no password or query")
    if url.scheme == "http" and not _is_loopback_host(url.host):
        raise ConfigurationError(
            f"The token would be sent to {url.host} unencrypted. Use the service's https:// URL, "
            "or an SSH tunnel to http://127.0.0.1."
        )
    return url


def _is_loopback_host(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _read_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip().removeprefix(f"{TOKEN_VARIABLE}=")
    if not re.fullmatch(r"[\w-]+", token, re.ASCII):
        raise ConfigurationError(
            f"{TOKEN_VARIABLE} is unset or malformed. Set {TOKEN_VARIABLE} to a token issued by "
            "the service's operator."
        )
    return token
