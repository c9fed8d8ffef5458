"""Embedding on a Dask cluster."""

import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ganaudit
from ganaudit.evaluators import execution
from ganaudit.evaluators.classifier import ClassifierEvaluator
from ganaudit.runtime.errors import ConfigurationError, ResourceError
from tests.samples import FIXTURES, GENERATOR

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def dask_client():
    """A client of a local cluster with two workers."""
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_cluster_reproduces_local_evidence_when_a_worker_is_killed(
    small_audit_options, dask_client, monkeypatch
):
    def measure_checkpoint(cache_directory, **overrides):
        monkeypatch.setenv("GANAUDIT_CACHE", cache_directory)
        options = small_audit_options | {"generator": GENERATOR, "samples": 600} | overrides
        evidence = ganaudit.evaluate(FIXTURES / "good/seed0.safetensors", **options).evidence
        return evidence.runs, evidence.yardstick

    measure_checkpoint(os.environ["GANAUDIT_CACHE"])  # creates the lock
    expected = measure_checkpoint("local")
    worker_pids = list(dask_client.run(os.getpid).values())
    submit_embedding = execution.DaskCluster.submit_embedding
    submitted = []

    def submit_and_kill_worker(self, evaluator, images):
        submitted.append(submit_embedding(self, evaluator, images))
        if len(submitted) == 7:  # while some of the samples' shards are pending
            os.kill(worker_pids[0], signal.SIGKILL)
        return submitted[-1]

    monkeypatch.setattr(execution.DaskCluster, "submit_embedding", submit_and_kill_worker)
    # Fails if called in this process.
    monkeypatch.setattr(ClassifierEvaluator, "embed_images", None)
    assert measure_checkpoint("remote", scheduler=dask_client.scheduler.address) == expected
    assert len(submitted) == 9


@pytest.fixture
def workerless_cluster(monkeypatch):
    """A cluster with no workers, a connection to it, and the getter of a pending task's result."""
    monkeypatch.setattr(execution, "_SCHEDULER_TIMEOUT", 0.5)
    monkeypatch.setattr(execution, "_NO_WORKER_TIMEOUT", 0.1)
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=0, processes=False, **settings) as cluster,
        execution.connect_to_cluster(cluster.scheduler_address) as connection,
    ):
        yield SimpleNamespace(
            cluster=cluster,
            connection=connection,
            get_result=connection.submit_embedding("an evaluator", "images"),
        )


def test_pending_task_times_out_when_there_are_no_workers(workerless_cluster):
    with pytest.raises(ResourceError, match=r"No worker joined.*again"):
        workerless_cluster.get_result()


def test_lost_scheduler_is_reported_by_every_operation(workerless_cluster):
    connection = workerless_cluster.connection
    workerless_cluster.cluster.close()
    for operation in (
        workerless_cluster.get_result,
        lambda: connection.worker_count,
        lambda: connection.submit_embedding("another evaluator", "")(),
    ):
        with pytest.raises(ResourceError, match=f"{connection.address} was lost"):
            operation()


def test_unresponsive_scheduler_is_reported(small_audit_options, run_cli, monkeypatch):
    monkeypatch.setattr(execution, "_SCHEDULER_TIMEOUT", 0.3)
    with socket.socket() as bound_socket:  # bound, but not listening
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        data_flags = ["--real", "holdout.npz", "--generated", "train.npz"]
        exit_code, _, stderr = run_cli("score", *data_flags, "--scheduler", address)
    assert exit_code == 2
    assert f"No Dask scheduler responds at {address}" in stderr


def test_scheduler_option_names_the_missing_extra(small_audit_options, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ConfigurationError, match=r"ganaudit\[dask\]"):
        ganaudit.score("holdout.npz", "train.npz", scheduler="tcp://127.0.0.1:1")


def test_dask_is_not_imported_without_the_scheduler_option():
    script = "import sys, ganaudit.measurement.run_measurer; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
