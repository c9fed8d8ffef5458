"""Check that `downstream` passes only samples that improve a classifier.

    python -m benchmarks.downstream

The training set is 200 Fashion-MNIST images. Three simulated runs each have 2,000 labelled images.
"""

from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ganaudit
from ganaudit.schema.card import Policy

FIXTURES = Path(__file__).parents[1] / "fixtures"

if __name__ == "__main__":
    real, rng = np.load(FIXTURES / "train.npz"), np.random.default_rng(0)
    images, labels = real["images"], real["labels"]
    datasets = {
        "train": (images[:200], labels[:200]),
        "runs/fresh": (images[200:2200], labels[200:2200]),
        "runs/noise": (rng.integers(0, 256, (2000, 28, 28), np.uint8), labels[200:2200]),
        "runs/copies": (images[:200].repeat(10, axis=0), labels[:200].repeat(10)),
    }
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "runs").mkdir()
        for name, (set_images, set_labels) in datasets.items():
            np.savez(directory / name, images=set_images, labels=set_labels)
        options = {"train": directory / "train.npz", "holdout": FIXTURES / "holdout.npz"}
        with chdir(directory):
            card = ganaudit.evaluate(
                "runs", evaluator="classifier", policy="augmentation", **options
            )
    for run in card.evidence.runs:
        run_evidence = card.evidence.model_copy(update={"runs": [run]})
        verdict = ganaudit.judge(
            run_evidence, Policy(name="useful", criteria=["downstream"])
        ).verdict
        gain = run.downstream.gain
        print(
            f"{run.name}: {verdict}; {100 * gain.value:+.1f} points ({100 * gain.low:+.1f} to "
            f"{100 * gain.high:+.1f}) from {run.downstream.baseline:.1%}"
        )
