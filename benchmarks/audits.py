"""End-to-end times against torch-fidelity, with Inception on directories of 64-pixel PNG files.

python -m benchmarks.audits score|audit|dask [--images 2000]

Both tools get the same weights and start with no features cached. ganaudit's ONNX graph, which is
exported once per machine, is cached, and torch-fidelity has its default batch size. Both use a GPU
if there is one.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.scenes import save_scenes

SIDE, SEED_COUNT = 64, 5
GANAUDIT_COMMAND = sys.executable, "-c", "from ganaudit.cli import main; main()"


def time_command(title, *command):
    start = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode == 2 or "Traceback" in result.stderr:
        raise SystemExit(result.stderr)
    print(f"{title:44}{(seconds := time.perf_counter() - start):8.1f} s", flush=True)
    return seconds, result.stdout


def run_torch_fidelity(count, *directories):
    """Compute FID, KID and precision/recall of each directory against the cached holdout."""
    import torch
    import torch_fidelity

    for directory in directories:
        torch_fidelity.calculate_metrics(
            input1=directory,
            input2="holdout",
            input2_cache_name="holdout",
            cache_root=os.environ["GANAUDIT_CACHE"],
            feature_extractor="inception-v3-compat",
            feature_extractor_weights_path="inception.pth",
            feature_layer_prc="2048",
            kid_subset_size=min(1000, int(count)),
            samples_find_deep=True,
            **dict.fromkeys(["fid", "kid", "prc"], True),
            cuda=torch.cuda.is_available(),
        )


def time_torch_fidelity(count, *directories):
    code = "import sys; from benchmarks.audits import *; run_torch_fidelity(*sys.argv[1:])"
    return time_command("torch-fidelity", sys.executable, "-c", code, count, *directories)[0]


def clear_feature_cache():
    for namespace in Path(os.environ["GANAUDIT_CACHE"]).iterdir():
        if namespace.name not in ("graphs", "weights"):
            shutil.rmtree(namespace) if namespace.is_dir() else namespace.unlink()


def save_samples(directory, seed, count):
    return save_scenes(directory, seed, count, SIDE, labelled=False)


def build_score_command(count):
    holdout, generated = save_scenes("holdout", 1, count, SIDE), save_samples("generated", 2, count)
    return *GANAUDIT_COMMAND, "score", "--real", holdout, "--generated", generated, "--json"


def benchmark_score(count):
    seconds, _ = time_command("ganaudit score", *build_score_command(count))
    print(f"{time_torch_fidelity(count, 'generated') / seconds:.2f}x")


def benchmark_audit(count):
    save_scenes("train", 0, 3 * count, SIDE), save_scenes("holdout", 1, count, SIDE)
    runs = [save_samples(f"runs/seed{seed}", 10 + seed, count) for seed in range(SEED_COUNT)]
    command = *GANAUDIT_COMMAND, "evaluate", "runs", "--train", "train", "--holdout", "holdout"
    first, _ = time_command("ganaudit evaluate, making its lock", *command, "--samples", count)
    repeated, _ = time_command("again", *command, "--samples", count)
    shutil.rmtree(runs[0])
    save_samples(runs[0], 99, count)
    replaced, _ = time_command("with one seed replaced", *command, "--samples", count)
    print(f"{repeated / first:.1%} and {replaced / first:.1%} of the first")
    print(f"{time_torch_fidelity(count, *runs) / first:.2f}x")


def benchmark_dask(count):
    """Time `score` on workers pinned to one core each. The last run kills one worker midway."""
    from distributed import Client, LocalCluster

    command, results = build_score_command(count), []
    for worker_count, kill_worker in (1, False), (2, False), (2, True):
        clear_feature_cache()
        settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=worker_count, **settings) as cluster, Client(cluster) as client:
            pids = list(client.run(os.getpid).values())
            for pid, core in zip(pids, sorted(os.sched_getaffinity(0)), strict=False):
                os.sched_setaffinity(pid, {core})
            address = "--scheduler", cluster.scheduler_address
            client.run(_load_inception)
            if kill_worker:
                threading.Timer(results[1][0] / 3, os.kill, (pids[0], signal.SIGKILL)).start()
            title = f"{worker_count} workers{', one killed' * kill_worker}"
            results.append(time_command(title, *command, *address))
    (one_worker_seconds, expected), (two_worker_seconds, _), _ = results
    is_identical = all(json.loads(output) == json.loads(expected) for _, output in results)
    speedup = one_worker_seconds / two_worker_seconds
    print(f"{speedup:.2f}x, with {'identical' if is_identical else 'DIFFERENT'} results")


def _load_inception():
    import numpy as np
    import torch

    from ganaudit.evaluators.registry import create_pretrained_evaluator

    evaluator = create_pretrained_evaluator("inception-tv", torch.device("cpu"))
    evaluator.embed_images(np.zeros((1, SIDE, SIDE, 3), np.uint8))
    return evaluator.weights_path


def save_torch_fidelity_weights(file):
    import torch
    from safetensors.torch import load_file

    state = {key: value for key, value in load_file(file).items() if "AuxLogits" not in key}
    head_state = {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    torch.save(state | head_state, "inception.pth")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "benchmark",
        choices=(
            benchmarks := {
                "score": benchmark_score,
                "audit": benchmark_audit,
                "dask": benchmark_dask,
            }
        ),
    )
    parser.add_argument("--images", type=int, default=2000, help="per directory")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["GANAUDIT_CACHE"] = str(Path("cache").resolve())
        save_torch_fidelity_weights(_load_inception())
        benchmarks[options.benchmark](options.images)


if __name__ == "__main__":
    main()
