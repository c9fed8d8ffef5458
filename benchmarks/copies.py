"""Compare copy search time with embedding time, and time an audit at two training set sizes.

    python -m benchmarks.copies [--train 200000] [--samples 10000] [--device cuda]

Each audit starts with an empty cache, in a separate process. Its evaluator only averages pixels:
a real one costs the same at both sizes, and would lower the ratio.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import ganaudit
from benchmarks.scenes import generate_blended_crops
from benchmarks.timing import get_peak_memory_gib, run_in_subprocess, time_call
from ganaudit.copy_detection.search import CopySearcher
from ganaudit.evaluators.registry import create_pretrained_evaluator
from ganaudit.project.splits import read_dataset
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.options import DataOptions

IMAGE_SIZE = 32
AUDIT_SAMPLE_COUNT = 2_000  # images in an audit's holdout, and samples in its run
EMBEDDING_SAMPLE_COUNT = 100
INDEXING_TASKS = ("Indexing train.npz", "Merging duplicates")


class TaskTimer(ProgressReporter):
    """Records the seconds spent in each task, excluding its nested tasks."""

    def __init__(self):
        self.seconds, self._task_stack = Counter(), ["Other"]

    @contextmanager
    def track_task(self, title, total):
        self._task_stack.append(title)
        started = time.perf_counter()
        yield lambda steps: None
        elapsed = time.perf_counter() - started
        self.seconds[self._task_stack.pop()] += elapsed
        self.seconds[self._task_stack[-1]] -= elapsed


def write_datasets(files):
    rng = np.random.default_rng(0)
    for path, count in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, images=generate_blended_crops(count, IMAGE_SIZE, rng))


def run_audit(directory, device):
    os.chdir(directory)  # the lock is created in the working directory
    os.environ["GANAUDIT_CACHE"], timer = str(directory / "cache"), TaskTimer()
    started = time.perf_counter()
    ganaudit.evaluate(
        directory.parent / "runs",
        train=directory / "train.npz",
        holdout=directory.parent / "holdout.npz",
        evaluator=[torch.nn.Sequential(torch.nn.AvgPool2d(4), torch.nn.Flatten())],
        policy="checkpoint",
        device=device,
        progress=timer,
    )
    total_seconds = time.perf_counter() - started
    timer.seconds["Other"] += total_seconds
    return total_seconds, timer.seconds, get_peak_memory_gib()


def time_search_and_embedding(directory, device):
    """Return the seconds to load the index that `run_audit` cached, to search, and to embed."""
    os.environ["GANAUDIT_CACHE"], device = str(directory / "cache"), torch.device(device)
    files = directory / "train.npz", directory.parent / "samples.npz"
    train, samples = (read_dataset(file, DataOptions(), ProgressReporter()) for file in files)
    searcher, inception = (
        CopySearcher([train], device, ProgressReporter()),
        create_pretrained_evaluator("inception-tv", device),
    )
    images = samples.read_images(np.arange(min(EMBEDDING_SAMPLE_COUNT, len(samples))))
    inception.embed_images(images[:2])
    return (
        time_call(searcher.find_matches, samples.select_images(slice(1)), "")[0],
        time_call(searcher.find_matches, samples, "")[0],
        time_call(inception.embed_images, images)[0] * len(samples) / len(images),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=int, default=200_000)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    sizes, audit_sample_count = (
        (arguments.train // 10, arguments.train),
        min(AUDIT_SAMPLE_COUNT, arguments.samples),
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        directories = [root / str(size) for size in sizes]
        files = {
            directory / "train.npz": size
            for directory, size in zip(directories, sizes, strict=True)
        }
        files |= {root / name: audit_sample_count for name in ("holdout.npz", "runs/seed0.npz")}
        run_in_subprocess(write_datasets, files | {root / "samples.npz": arguments.samples})
        audits = [
            run_in_subprocess(run_audit, directory, arguments.device) for directory in directories
        ]
        loading_seconds, search_seconds, embedding_seconds = run_in_subprocess(
            time_search_and_embedding, directories[1], arguments.device
        )

    (small_seconds, small_stages, small_peak), (large_seconds, large_stages, large_peak) = audits
    print(f"{arguments.device}, {torch.get_num_threads()} threads")
    print(f"A complete audit of {audit_sample_count:,} samples")
    print(f"{'Training images':40}{sizes[0]:10,}{sizes[1]:10,}")
    for title, seconds in large_stages.most_common():
        print(f"  {title:38}{small_stages[title]:8.1f} s{seconds:8.1f} s")
    ratio = large_seconds / small_seconds
    print(f"{'Time':40}{small_seconds:8.1f} s{large_seconds:8.1f} s   ratio {ratio:.2f} (goal: 11)")
    print(f"{'Peak memory':40}{small_peak:6.2f} GiB{large_peak:6.2f} GiB   (goal: 4)")

    print(f"\n{arguments.samples:,} samples against {arguments.train:,} training images")
    print(f"{'Building the index':40}{sum(large_stages[title] for title in INDEXING_TASKS):8.1f} s")
    rows = {
        "Loading it from the cache": loading_seconds,
        "Searching": search_seconds,
        f"Embedding (inception-tv, scaled from {EMBEDDING_SAMPLE_COUNT})": embedding_seconds,
    }
    for title, seconds in rows.items():
        print(f"{title:40}{seconds:8.1f} s")
    print(f"Searching / embedding: {search_seconds / embedding_seconds:.3f} (goal: 0.25)")


if __name__ == "__main__":
    main()
