"""Load test of the service: `python -m benchmarks.service [--kills N]`.

Sends fifty distinct submissions concurrently to a project with ten trials, and times status
requests during the uploads and the audits. With `--kills N`, the server or its worker is instead
killed at N random moments. Times are wall-clock, so run it on an idle machine.
"""

import argparse
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.samples import FIXTURES
from tests.service.harness import ApiClient, ServerProcess, build_tar


def build_upload(index: int) -> bytes:
    """Return a tar of a trained generator, perturbed so that each index costs a trial."""
    tensors = safetensors.numpy.load_file(FIXTURES / "good/seed0.safetensors")
    tensors["layers.0.weight"] = tensors["layers.0.weight"] * (1 + index / 100)
    return build_tar({"G.safetensors": safetensors.numpy.save(tensors)})


def time_status_request(client: ApiClient, audit_id: str) -> float:
    start_time = time.perf_counter()
    client.get_status(audit_id)
    elapsed_seconds = time.perf_counter() - start_time
    time.sleep(0.05)
    return 1000 * elapsed_seconds


def count_states(client: ApiClient) -> Counter[str]:
    return Counter(audit["state"] for audit in client.http.get("/audits").json())


def has_pending_audits(client: ApiClient) -> bool:
    return bool(count_states(client).keys() & {"queued", "running"})


def print_latencies(phase: str, latencies_ms: list[float]) -> None:
    median, p95, maximum = np.percentile(latencies_ms, [50, 95, 100])
    print(
        f"Status {phase}: median {median:.0f} ms, 95th percentile {p95:.0f} ms, "
        f"longest {maximum:.0f} ms, of {len(latencies_ms)} calls"
    )


def run_load_test(client: ApiClient, status_client: ApiClient, count: int) -> None:
    uploads = [*map(build_upload, range(count))]
    polled_id = status_client.submit_upload(build_upload(0), name="watched")
    status_client.http.post(f"/audits/{polled_id}/cancel")
    upload_latencies = []
    audit_latencies = []
    start_time = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        submissions = [pool.submit(client.submit_upload, upload) for upload in uploads]
        while not all(future.done() for future in submissions):
            upload_latencies.append(time_status_request(status_client, polled_id))
    accepted_ids = {future.result() for future in submissions}
    print(f"{len(accepted_ids)} of {count} accepted in {time.perf_counter() - start_time:.1f} s")
    while has_pending_audits(client):
        audit_latencies += [
            time_status_request(status_client, audit_id) for audit_id in sorted(accepted_ids)[:20]
        ]
    print(f"All ended after {time.perf_counter() - start_time:.0f} s")
    print_latencies("while they arrive", upload_latencies)
    print_latencies("while audits run", audit_latencies)


def run_kill_test(server: ServerProcess, client: ApiClient, kill_count: int) -> None:
    """Kill the server or worker, each time after an audit ends, to avoid hitting only start-up."""
    rng = random.Random(0)
    for index in range(10):
        client.submit_upload(build_upload(index))
    for _ in range(kill_count):
        done_count = count_states(client)["done"]
        while count_states(client)["done"] == done_count and has_pending_audits(client):
            time.sleep(0.2)
        time.sleep(rng.uniform(0, 3))
        print(f"Killing, with {dict(count_states(client))}")
        if rng.random() < 0.5:
            server.process.kill()
            server.process.wait()
            server.start()
        else:
            for child in server.process.children():
                if "--multiprocessing-fork" in child.cmdline():
                    child.kill()
    while has_pending_audits(client):
        time.sleep(1)
    print(f"After {kill_count} kills:")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--samples", type=int, default=2000, help="samples per audit")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} beforehand")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["GANAUDIT_CACHE"] = f"{directory}/cache"
        project = shutil.copytree(FIXTURES, Path(directory, "fashion"))
        settings = f'generator = "model.py:Generator"\nsamples = {arguments.samples}'
        (project / "ganaudit.toml").write_text(settings)
        server = ServerProcess(Path(directory), "fashion")
        try:
            client = server.create_client("fashion")
            if arguments.kills:
                run_kill_test(server, client, arguments.kills)
            else:
                run_load_test(client, server.create_client("fashion"), 50)
            ledger = client.open_ledger()
            print(
                f"Audits: {dict(count_states(client))}; uploads left: {len(server.list_uploads())}"
            )
            print(
                f"Ledger: {len(ledger.entries)} entries, "
                f"{ledger.spent_trials} of {ledger.budget} trials"
            )
        finally:
            server.stop()


if __name__ == "__main__":
    main()
