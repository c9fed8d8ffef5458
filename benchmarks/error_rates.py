"""Measure the false positive and false negative rates of the verdicts.

    python -m benchmarks.error_rates fashion large     # most rows, with FID, C_T and AuthPct
    python -m benchmarks.error_rates colour small      # 900 real images in total
    python -m benchmarks.error_rates fashion inception # with the default evaluator

Each rate is printed with its 95% Wilson interval.
"""

import argparse
import multiprocessing
import pickle
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import pools, trials
from benchmarks.corpora import CORPORA
from ganaudit.schema.evidence import Z95
from ganaudit.verdict.checks import compute_wilson_bound

BASELINE_FALSE_POSITIVE_RATE = 0.01  # sets the baseline detectors' thresholds; also ganaudit's goal
TRIAL_FUNCTIONS = {
    "large": trials.run_large_trial,
    "small": trials.run_small_trial,
    "inception": trials.run_inception_trial,
}


def build_pools(corpus, scenario):
    train, leak_data, unseen = CORPORA[corpus]()
    if scenario == "small":
        return [pools.build_small_pools(unseen, seed) for seed in range(3)]
    if scenario == "inception":
        return pools.build_inception_pools(train, leak_data, unseen)
    return pools.build_large_pools(train, leak_data, unseen, include_gans=corpus == "fashion")


def initialize_worker(pools_path, scenario):
    global worker_pools
    torch.set_num_threads(1)
    trials.disable_unjudged_metrics()
    worker_pools = pickle.loads(pools_path.read_bytes())
    if scenario == "inception":
        features = worker_pools["unseen"].image_features.features["inception-tv"]
        trials.precompute_dot_products(features)


def run_trial(scenario, seed):
    return TRIAL_FUNCTIONS[scenario](worker_pools, seed)


def format_rate(events):
    low, high = (100 * compute_wilson_bound(sum(events), len(events), z) for z in (-Z95, Z95))
    return f"{np.mean(events):.1%} ({abs(low):.1f} to {high:.1f})"


def print_report(results):
    """Print the rate of each outcome over the `TrialResult`s, and the intervals' coverage."""
    outcomes, detector_scores, estimates = zip(*results, strict=True)
    thresholds = {}
    for detector in detector_scores[0].get("clean", {}):
        clean_scores = [trial["clean"][detector] for trial in detector_scores]
        thresholds[detector] = np.quantile(clean_scores, 1 - BASELINE_FALSE_POSITIVE_RATE)

    print(" | ".join([f"{len(outcomes):,} trials", "ganaudit", *thresholds]))
    for row in outcomes[0]:
        detector_rates = [
            f"{np.mean([trial[row][detector] > threshold for trial in detector_scores]):.1%}"
            for detector, threshold in thresholds.items()
            if row in detector_scores[0]
        ]
        print(" | ".join([row, format_rate([trial[row] for trial in outcomes]), *detector_rates]))
    for row in sorted(outcomes[0].keys() & {"dropped", "thinned", "dropped, no labels"}):
        rates = [np.mean([trial[row] for trial in outcomes[index::10]]) for index in range(10)]
        print(f"{row}, by class:", *(f"{rate:.0%}" for rate in rates))
    for sample_set in estimates[0]:
        for metric in ("kid", "precision", "recall", "density", "coverage", "concentration"):
            intervals = [trial[sample_set][metric] for trial in estimates]
            mean = np.mean([interval.value for interval in intervals])
            coverage = format_rate(
                [interval.low <= mean <= interval.high for interval in intervals]
            )
            print(f"interval of {metric}, {sample_set} (mean {mean:.4g}) | {coverage}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("scenario", choices=TRIAL_FUNCTIONS)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--workers", type=int, help="default: one for each core")
    arguments = parser.parse_args()
    scenario = arguments.scenario
    with TemporaryDirectory() as directory:
        pools_path = Path(directory, "pools")
        pools_path.write_bytes(pickle.dumps(build_pools(arguments.corpus, scenario)))
        context = multiprocessing.get_context("spawn")
        with context.Pool(arguments.workers, initialize_worker, [pools_path, scenario]) as workers:
            results = workers.map(partial(run_trial, scenario), range(arguments.trials), 5)
    print_report(results)


if __name__ == "__main__":
    main()
