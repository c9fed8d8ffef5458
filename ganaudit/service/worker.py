"""The worker process, which runs each queued audit in a child process of its own.

The database is the source of truth; the queue only wakes the worker. A job may be killed at any
point and is then run again from the start, so each of its steps is idempotent.
"""

import logging
import multiprocessing
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from huey import SqliteHuey  # type: ignore[import-untyped]

from ganaudit.commands.evaluate import PendingResult, measure_pending_result, record_trial
from ganaudit.data.dataset import Dataset
from ganaudit.lock.signature import sign_card
from ganaudit.project.config import ReleaseConfig, load_release_config
from ganaudit.project.outputs import write_card, write_review
from ganaudit.report.output_files import create_private_directory
from ganaudit.runtime.cache import set_key_scope
from ganaudit.runtime.files import compute_digest, write_text_atomically
from ganaudit.runtime.formatting import format_list
from ganaudit.schema.evidence import Evidence
from ganaudit.schema.options import AuditOptions
from ganaudit.service.database import AuditJob
from ganaudit.service.messages import Submission, SubmissionError
from ganaudit.service.projects import ServiceContext
from ganaudit.service.redaction import WITHHELD_MESSAGE, RedactedProgress, redact_error
from ganaudit.service.resource_limits import (
    ProcessKilledError,
    install_parent_exit_handler,
    preload_modules,
    run_limited_process,
)
from ganaudit.verdict.judgement import judge

if TYPE_CHECKING:
    from ganaudit.checkpoints.runs import RunInfo

logger = logging.getLogger(__name__)

# Modules that a job imports lazily. The fork server imports them once for all jobs.
PRELOADED_MODULES = (
    "ganaudit.measurement.plan",
    "ganaudit.measurement.run_measurer",
    "joblib",
    "onnx",
    "scipy.cluster",
    "scipy.optimize",
    "securesystemslib.signer",
)
_MAX_RETRIES = 2  # during a shutdown, a job may be killed just before the worker is
_PROVENANCE_NOTES = {
    "weights": "The audit service generated the samples of {} from the submitted weights.",
    "samples": "The audit service received the samples of {}, and cannot verify their source.",
}


@contextmanager
def supervise_worker(service: ServiceContext, worker_count: int) -> Iterator[None]:
    """Run a worker process for the duration of the context, and restart it if it exits.

    On leaving the context the worker is killed, which is safe since its jobs are resumed.

    Args:
        service: The shared configuration.
        worker_count: The number of audits that run concurrently.
    """
    stop_event = threading.Event()
    spawn_context = multiprocessing.get_context("spawn")

    def run_restart_loop() -> None:
        while not stop_event.is_set():
            process = spawn_context.Process(target=_run_worker, args=(service, worker_count))
            process.start()
            while not stop_event.wait(0.5) and process.is_alive():
                pass
            process.kill()
            process.join()
            if not stop_event.is_set():
                logger.warning("The worker exited with code %s. Restarting it.", process.exitcode)

    supervisor = threading.Thread(target=run_restart_loop)
    supervisor.start()
    try:
        yield
    finally:
        stop_event.set()
        supervisor.join()


def _run_worker(service: ServiceContext, worker_count: int) -> None:
    install_parent_exit_handler()
    _configure_logging(service.log_level)
    with FileLock(service.state.path / "worker.lock"):  # waits for the previous worker to exit
        preload_modules(__name__, *PRELOADED_MODULES)
        JobQueue(service).consume_jobs(worker_count)


def _configure_logging(level: int) -> None:
    """Set the log `level` in a child process, which does not inherit the server's `--verbose`."""
    logging.getLogger("ganaudit").setLevel(level)
    if level < logging.WARNING:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")


class JobQueue:
    """A huey queue of job tickets. The server enqueues them, and the worker consumes them."""

    def __init__(self, service: ServiceContext) -> None:
        self._service = service
        self._huey = SqliteHuey(
            filename=str(service.state.path / "queue.sqlite"),
            results=False,
            timeout=60,
            strict_fifo=True,
        )
        self.enqueue_ticket = self._huey.task(name="audit")(self._process_ticket)

    def consume_jobs(self, worker_count: int) -> None:
        """Rebuild the queue from the database, and consume it with `worker_count` threads."""
        audits = self._service.audits
        self._huey.flush()
        audits.delete_orphaned_uploads(include_unregistered=False)
        tickets = audits.requeue_pending_audits(self._service.projects)
        for ticket in tickets:
            self.enqueue_ticket(ticket)
        logger.info("Worker started with %d pending audits", len(tickets))
        self._huey.create_consumer(workers=worker_count, periodic=False, max_delay=0.3).run()

    def _process_ticket(self, ticket: str) -> None:
        audits = self._service.audits
        job = audits.claim_job(ticket)
        if not job:
            return
        logger.info("Starting audit %s of project %s", job.audit_id, job.project)
        try:
            self._run_job_with_retries(job)
            logger.info("Audit %s ended", job.audit_id)
        except SubmissionError as error:
            audits.record_failure(ticket, str(error))
            logger.warning("%s: %s", self._service.state.get_results_directory(job.audit_id), error)
        except Exception:
            logger.exception("Audit %s could not be run.", job.audit_id)
        finally:
            audits.record_failure(ticket, WITHHELD_MESSAGE)  # a no-op unless it is still running
            audits.delete_upload(ticket)

    def _run_job_with_retries(self, job: AuditJob) -> None:
        run_attempt = partial(
            run_limited_process,
            partial(run_job, self._service, job),
            self._service.limits,
            partial(self._service.audits.is_active, job.ticket),
        )
        for _ in range(_MAX_RETRIES):
            with suppress(ProcessKilledError):
                return run_attempt()
        return run_attempt()


def run_job(service: ServiceContext, job: AuditJob) -> None:
    """Run `job` in this process, with stdout and stderr redirected to its `private/log.txt`.

    Raises:
        SubmissionError: The audit failed. The message is redacted for the submitter.
    """
    results_directory = service.state.get_results_directory(job.audit_id)
    create_private_directory(results_directory)
    private_directory = results_directory / "private"
    with FileLock(private_directory / ".busy"), (private_directory / "log.txt").open("a") as log:
        for file_descriptor in (1, 2):
            os.dup2(log.fileno(), file_descriptor)
        _configure_logging(service.log_level)
        try:
            _run_audit(service, job, results_directory)
        except Exception as error:
            traceback.print_exc()
            project_directory = service.projects[job.project].directory
            message = redact_error(error, service.get_upload_directory(job), project_directory)
            raise SubmissionError(message) from None


def _run_audit(service: ServiceContext, job: AuditJob, results_directory: Path) -> None:
    """Measure the upload of `job`, record the trial, and write the card to `results_directory`."""
    project = service.projects[job.project]
    os.chdir(project.directory)
    set_key_scope(str(project.directory))
    options = project.resolve_options(job.submission)
    lock = project.load_lock()
    release_config = load_release_config(options)

    # The result is saved before it is recorded. If a restarted job measured again on a GPU, the
    # last digits could differ, and the ledger would get a second entry.
    result_path = service.get_job_directory(job) / "answer.json"
    result = None
    if result_path.exists():
        result = PendingResult.model_validate_json(result_path.read_bytes())
    if not result or result.evidence.lock.digest != lock.manifest.digest:
        result = _measure_upload(service, job, options, release_config, results_directory)
        write_text_atomically(result_path, result.model_dump_json())

    if service.audits.disable_cancellation(job.ticket):
        evidence = record_trial(result, release_config.policy, lock)
        card = judge(evidence, release_config.policy)
        signature = sign_card(card, release_config.signer) if release_config.signer else None
        write_card(card, signature, results_directory)
        service.audits.record_completion(job.ticket, card)


def _measure_upload(
    service: ServiceContext,
    job: AuditJob,
    options: AuditOptions,
    release_config: ReleaseConfig,
    results_directory: Path,
) -> PendingResult:
    """Measure the runs of `job`, write the private review page, and return the pending result."""
    from ganaudit.measurement.plan import build_audit_plan  # the worker must not load torch

    upload_directory = service.get_upload_directory(job)
    named_file = upload_directory / job.submission.name
    checkpoints = named_file if named_file.is_file() else upload_directory
    progress = RedactedProgress(partial(service.audits.update_progress, job.ticket))
    plan = build_audit_plan(checkpoints, options, progress)
    runs = plan.run_set.runs
    if len(runs) > service.limits.runs:
        raise SubmissionError(
            f"The upload contains {len(runs)} runs, which exceeds the limit of "
            f"{service.limits.runs}. Submit fewer runs."
        )
    progress.register_runs([run.name for run in runs])

    key_parts = _list_extra_trial_key_parts(job.submission, runs)
    result, suspected_copies = measure_pending_result(plan, release_config, *key_parts)
    write_review(suspected_copies, results_directory)
    notes = [*_describe_provenance(result.evidence), *result.evidence.notes]
    evidence = result.evidence.model_copy(update={"notes": notes})
    return result.model_copy(update={"evidence": evidence})


def _list_extra_trial_key_parts(submission: Submission, runs: list[RunInfo]) -> list[str]:
    """Return extra trial key parts: sampling options of `submission`, label digests of `runs`.

    The ledger identifies a sampler by its first images, which a submitter could keep identical,
    and it ignores labels. Either would otherwise allow a holdout query that costs no trial.
    """
    sampling_options = submission.model_dump_json(
        exclude={"name", "generator", "snapshot", "no_images", "recipe"}, exclude_defaults=True
    )
    label_digests = sorted(
        compute_digest(run.content.digest, ascii(run.content.labels.tolist()))
        for run in runs
        if isinstance(run.content, Dataset) and run.content.labels is not None
    )
    return label_digests if sampling_options == "{}" else [sampling_options, *label_digests]


def _describe_provenance(evidence: Evidence) -> list[str]:
    """Return card notes that state which runs of `evidence` the service sampled from weights."""
    notes = []
    for kind, template in _PROVENANCE_NOTES.items():
        if run_names := [run.name for run in evidence.runs if run.kind == kind]:
            notes.append(template.format(format_list(run_names, 20)))
    return notes
