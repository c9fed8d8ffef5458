"""Measure how well `diagnose` classifies injected faults: `python -m benchmarks.diagnosis DIR`

It trains the lab's ring GAN 40 times, ten for each kind of fault. Seeds, hyperparameters, onsets
and strengths are drawn below; the detectors were developed on seeds 0 to 5, with other onsets and
strengths. Each run writes the recorder's log to a numbered directory, which is the only input of
`diagnose`. Logs that already exist in DIR are reused.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ganaudit
from ganaudit.diagnosis.training_log import LOSS_SIGNALS, RECORDER_FILE
from ganaudit.lab.ring_gan import CLASS_COUNT, FaultConfig, RingConfig, RingGan

KINDS = ("healthy", "missing_family", "corrupted_labels", "frozen_critic")
FIRST_SEED = 1000


def draw_config(kind, rng):
    onset = int(rng.integers(0, 950))
    faults = {
        "missing_family": FaultConfig(
            kind, onset, rng.uniform(0.85, 1), int(rng.integers(CLASS_COUNT))
        ),
        "corrupted_labels": FaultConfig(kind, onset, rng.uniform(0.03, 0.4)),
        # Half are frozen completely, and half keep up to 2% of their learning rate.
        "frozen_critic": FaultConfig(
            kind, int(rng.integers(650, 1100)), min(rng.uniform(0.98, 1.02), 1)
        ),
    }
    return RingConfig(
        objective=str(rng.choice(["logistic", "hinge", "least squares"])),
        batch_size=int(rng.choice([64, 96, 128])),
        generator_lr=rng.uniform(1.5e-3, 2.5e-3),
        discriminator_lr=rng.uniform(1.5e-3, 2.5e-3),
        r1_weight=float(rng.choice([0, 0.1, 0.3])),
        fault=faults.get(kind),
    )


def classify_run(directory):
    """Return the first reported cause, "unexplained" for a fault without one, or "healthy"."""
    diagnosis = ganaudit.diagnose(directory)
    if diagnosis.causes:
        return diagnosis.causes[0].mechanism
    return "unexplained" if diagnosis.is_faulty else "healthy"


def classify_run_from_losses(directory):
    rows = map(json.loads, (directory / RECORDER_FILE).read_text().splitlines())
    losses = [{key: row[key] for key in ("step", *LOSS_SIGNALS)} for row in rows if "step" in row]
    with TemporaryDirectory() as temporary_directory:
        Path(temporary_directory, "log.jsonl").write_text("\n".join(map(json.dumps, losses)))
        return classify_run(temporary_directory)


def print_confusion_matrix(title, kind_by_directory, classify):
    counts = Counter((kind, classify(directory)) for directory, kind in kind_by_directory.items())
    labels = list(dict.fromkeys([*KINDS, *(predicted for _, predicted in counts)]))
    print(f"\n{title}: {sum(counts[kind, kind] for kind in KINDS)} of {counts.total()} correct\n")
    print(f"| Injected | {' | '.join(labels)} |\n{'|---' * (len(labels) + 1)}|")
    for kind in KINDS:
        print(f"| {kind} | {' | '.join(str(counts[kind, label]) for label in labels)} |")


def main():
    rng = np.random.default_rng(FIRST_SEED)
    kind_by_directory = {}
    for index, kind in enumerate(map(str, rng.permutation(KINDS * 10))):
        directory = Path(sys.argv[1], f"run{index:02}")
        config = draw_config(kind, rng)
        if not directory.exists():
            RingGan(config, FIRST_SEED + index).train_networks(directory)
        kind_by_directory[directory] = kind
        print(directory.name, classify_run(directory), config.objective, config.fault, flush=True)
    print_confusion_matrix("The recorder's log", kind_by_directory, classify_run)
    print_confusion_matrix("Its losses alone", kind_by_directory, classify_run_from_losses)


if __name__ == "__main__":
    main()
