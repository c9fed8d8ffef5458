"""Run a function on untrusted input in a child process, under time and memory limits.

The child and all its descendants are killed when the parent exits.
"""

import fcntl
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection

import psutil

from ganaudit.runtime.formatting import escape_control_characters
from ganaudit.service.messages import ResourceLimits, SubmissionError

_FORKSERVER = multiprocessing.get_context("forkserver")
_POLL_INTERVAL_SECONDS = 0.1
_MAX_MESSAGE_LENGTH = 2000  # must fit the pipe's buffer, which is read only after the child exits


class ProcessKilledError(SubmissionError):
    """The child process crashed or was killed externally, for example by a system shutdown."""


def preload_modules(*modules: str) -> None:
    """Start the fork server with `modules` imported, so that child processes start quickly."""
    _FORKSERVER.set_forkserver_preload(["ganaudit.cli", __name__, *modules])
    forkserver.ensure_running()


def run_limited_process(
    function: Callable[[], object],
    limits: ResourceLimits,
    is_active: Callable[[], bool] = lambda: True,
) -> None:
    """Run `function` in a child process under `limits`, and block until the process exits.

    Args:
        function: Must be picklable. Its return value is discarded.
        limits: `seconds` and `memory_mib` apply.
        is_active: Polled during the run. Once it is false, the child is killed without an error.

    Raises:
        SubmissionError: `function` raised one, or exceeded a limit.
        ProcessKilledError: The child ended in any other way before `function` returned.
    """
    reader, writer = _FORKSERVER.Pipe(duplex=False)
    process = _FORKSERVER.Process(target=_run_child_process, args=(function, writer))
    with reader, writer:
        process.start()
        assert process.pid
        deadline = time.monotonic() + limits.seconds
        try:
            while process.is_alive():
                if not is_active():
                    return
                if time.monotonic() > deadline:
                    raise SubmissionError(
                        f"The job exceeded the time limit of {limits.seconds:,} s and was "
                        "terminated."
                    )
                if _measure_memory_bytes(process.pid) >> 20 > limits.memory_mib:
                    raise SubmissionError(
                        f"The job exceeded the memory limit of {limits.memory_mib:,} MiB and was "
                        "terminated."
                    )
                process.join(_POLL_INTERVAL_SECONDS)
        finally:
            process.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        # The pipe signals success: multiprocessing can lose an exit code when threads wait at once.
        if not reader.poll():
            raise ProcessKilledError(
                f"The job's process crashed or was killed (exit code {process.exitcode})."
            )
        if error_message := reader.recv_bytes():
            raise SubmissionError(error_message.decode())


def install_parent_exit_handler() -> None:
    """Terminate this process group when the parent process exits, including on SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent
    os.setsid()
    # When the parent's end of this pipe closes, the kernel sends SIGIO to the process group. On
    # Linux, that terminates it even if it is blocked in C code.
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    # A fallback: the pipe may be closed already, and macOS ignores SIGIO.
    def kill_group_on_parent_exit() -> None:
        parent.join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill_group_on_parent_exit, daemon=True).start()


def _run_child_process(function: Callable[[], object], result_pipe: Connection) -> None:
    """Call `function`, and send its `SubmissionError` message to `result_pipe` (empty if none)."""
    install_parent_exit_handler()
    try:
        function()
    except SubmissionError as error:
        result_pipe.send_bytes(escape_control_characters(str(error))[:_MAX_MESSAGE_LENGTH].encode())
    else:
        result_pipe.send_bytes(b"")


def _measure_memory_bytes(pid: int) -> int:
    """Return the resident bytes of `pid` and its descendants, excluding evictable mapped files."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        usages = [member.memory_info() for member in (process, *process.children(recursive=True))]
        return sum(usage.rss - getattr(usage, "shared", 0) for usage in usages)
    return 0
