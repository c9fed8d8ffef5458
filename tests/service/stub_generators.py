"""Architectures that the test server registers. Each loads the weights of `LinearGenerator`."""

import ctypes
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import psutil
import torch
from torch import nn


class LinearGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 28 * 28)

    def forward(self, z):
        return self.layer(z).tanh().view(-1, 1, 28, 28)


def hang():
    """Block in C with the GIL held, so that no Python thread or signal handler can run."""
    Path("hung.pid").write_text(str(os.getpid()))
    ctypes.PyDLL(None).sleep(600)


def exhaust_memory():
    blocks = [b"x" * 2**26 for _ in range(40)]
    ctypes.PyDLL(None).sleep(len(blocks))


class ProcessKillingGenerator(LinearGenerator):
    """Kills the `target` process once, just before `file_name` is renamed into place.

    Its output is nondeterministic, so a second measurement would add a second ledger entry.
    """

    def __init__(self, target, file_name):
        super().__init__()
        worker_pid, pid_file = (
            multiprocessing.parent_process().pid,
            Path(f"{target}-{file_name}.pid"),
        )
        pids = {
            "job": os.getpid(),
            "worker": worker_pid,
            "server": psutil.Process(worker_pid).ppid(),
        }

        def kill_on_rename(event, arguments):
            if (
                event == "os.rename"
                and Path(arguments[1]).name == file_name
                and not pid_file.exists()
            ):
                pid_file.write_text(str(os.getpid()))
                os.kill(pids[target], signal.SIGKILL)
                hang()

        sys.addaudithook(kill_on_rename)
        self.noise = torch.frombuffer(bytearray(os.urandom(28)), dtype=torch.uint8) / 500

    def forward(self, z):
        return (super().forward(z) - self.noise).clamp(-1, 1)
