"""Run commands in child processes, forked from a server that has already loaded torch."""

import multiprocessing
import os
import pickle
import signal
import sys
from pathlib import Path

import torch

import ganaudit


def start_evaluate(checkpoints, cache=None, kill_before_rename=None, **options):
    """Start an audit. It is killed just before it renames a file to `kill_before_rename`."""
    cache = str(cache or os.environ["GANAUDIT_CACHE"])
    return _start_process(_run_command, "evaluate", checkpoints, cache, kill_before_rename, options)


def start_split(data, kill_before_rename):
    cache = os.environ["GANAUDIT_CACHE"]
    return _start_process(_run_command, "split", data, cache, kill_before_rename, {})


def start_ranks(rank_inputs, rendezvous_path, options):
    """Start a process group, with one rank for each pair of real and generated images."""
    world_size = len(rank_inputs)
    return [
        _start_process(_run_rank, rank, world_size, real, samples, rendezvous_path, options)
        for rank, (real, samples) in enumerate(rank_inputs)
    ]


def _start_process(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["ganaudit.commands.evaluate", "ganaudit.measurement.run_measurer"]
    )
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def _run_command(name, argument, cache, kill_before_rename, options):
    def kill_on_rename(event, arguments):
        if event == "os.rename" and os.path.split(arguments[1])[1] == kill_before_rename:
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ["GANAUDIT_CACHE"] = cache
    sys.addaudithook(kill_on_rename)
    try:
        getattr(ganaudit, name)(argument, **options)
    except ganaudit.AuditError:
        sys.exit(2)


def _run_rank(rank, world_size, real, samples, rendezvous_path, options):
    """Compute `GanMetrics` under DDP, and pickle the result to the file `rank<rank>`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group(
        "gloo", rendezvous_path.as_uri(), rank=rank, world_size=world_size
    )
    model = torch.nn.Linear(1, 1)
    model.metric = ganaudit.GanMetrics(**options)
    metric = torch.nn.parallel.DistributedDataParallel(model).module.metric
    metric.update(real, real=True)
    metric.update(samples, real=False)
    values = {name: float(value) for name, value in metric.compute().items()}
    Path(f"rank{rank}").write_bytes(pickle.dumps(values))
