"""Time FID, KID, precision and recall of several seeds on one holdout, against torch-fidelity.

    python -m benchmarks.maths --seeds 5        # each of 10,000 x 2,048 features
    python -m benchmarks.maths --count 50000

Each tool starts from the features, in a separate process so that its peak memory can be measured.
torch-fidelity uses its defaults, computes the holdout's statistics once, as with its cache, and
saves memory only where necessary. The time for ganaudit (`ours`) also includes density, coverage,
concentration and all intervals.
"""

import argparse
import sys

import numpy as np
import torch

from benchmarks.timing import (
    get_peak_memory_gib,
    measure_matmul_flops,
    run_in_subprocess,
    time_call,
)

FEATURE_COUNT = 2048
MAX_REFERENCE_MEMORY = 20 * 2**30  # bytes that torch-fidelity may use
METRIC_NAMES = ("fid", "kid", "precision", "recall")


def generate_features(count, seed):
    """Return non-negative features with a few dominant directions, like Inception's."""
    mixing = np.random.default_rng(0).standard_normal((64, FEATURE_COUNT), np.float32) / 8
    rng = np.random.default_rng(seed)
    features = np.empty((count, FEATURE_COUNT), np.float32)
    for block in np.array_split(features, count // 1000 + 1):
        block[:] = rng.standard_normal((len(block), 64), np.float32) @ mixing
        block += 0.3 * rng.standard_normal(block.shape, np.float32) + 0.02 * seed
    return features.clip(min=0, out=features)


def create_ganaudit_runner(device):
    from ganaudit.metrics.feature_set import FeatureSet
    from ganaudit.metrics.fid import compute_fid
    from ganaudit.metrics.pairwise import PairwiseStatistics
    from ganaudit.metrics.registry import compute_pairwise_metrics

    def prepare_holdout(holdout):
        real = FeatureSet(holdout, device=device)

        def measure_samples(samples):
            generated = FeatureSet(samples, device=device)
            results = compute_pairwise_metrics(PairwiseStatistics(real, generated))
            results["fid"] = compute_fid(real.gaussian, generated.gaussian)
            return {name: results[name].value for name in METRIC_NAMES}

        return measure_samples

    return prepare_holdout


def create_torch_fidelity_runner(device):
    from torch_fidelity import metric_fid, metric_kid, metric_prc

    def prepare_holdout(holdout):
        real = torch.from_numpy(holdout)
        statistics = metric_fid.fid_features_to_statistics(real)
        # At its default it holds all distances, a copy of them, and a 64-bit index for each.
        save_memory = 16 * len(real) ** 2 + 2 * 2**30 > MAX_REFERENCE_MEMORY

        def measure_samples(samples):
            generated = torch.from_numpy(samples)
            sample_statistics = metric_fid.fid_features_to_statistics(generated)
            [fid] = metric_fid.fid_statistics_to_metric(
                sample_statistics, statistics, False
            ).values()
            generated, real_on_device = generated.to(device), real.to(device)
            kid, kid_std = metric_kid.kid_features_to_metric(
                generated, real_on_device, verbose=False
            ).values()
            results = metric_prc.prc_features_to_metric(
                generated, real_on_device, save_cpu_ram=save_memory, verbose=False
            )
            return results | {"fid": fid, "kid": kid, "kid_spread": kid_std}

        return measure_samples

    return prepare_holdout


def run_tool(create_runner, count, seeds, device):
    """Return the seconds, peak GiB and each seed's values. Feature generation is not timed."""
    prepare_holdout = create_runner(device)
    if device.type == "cuda":
        prepare_holdout(generate_features(3000, 1))(
            generate_features(3000, 2)
        )  # CUDA loads its kernels on first use
    setup_seconds, measure_samples = time_call(prepare_holdout, generate_features(count, 1))
    seed_seconds, values = zip(
        *(time_call(measure_samples, generate_features(count, 2 + n)) for n in range(seeds)),
        strict=True,
    )
    return setup_seconds + sum(seed_seconds), get_peak_memory_gib(), values


def find_disagreements(results, expected):
    """Yield the values that differ. torch-fidelity's KID varies with its 100 random subsets."""
    for seed, (actual, reference) in enumerate(zip(results, expected, strict=True)):
        tolerances = [1e-5 * reference["fid"], 4 * reference["kid_spread"] / 10 + 1e-6, 1e-3, 1e-3]
        for name, tolerance in zip(METRIC_NAMES, tolerances, strict=True):
            if not abs(actual[name] - reference[name]) <= tolerance:
                yield f"seed {seed}: {name} is {actual[name]:.7g}, against {reference[name]:.7g}"


def main():
    tools = {"ours": create_ganaudit_runner, "torch-fidelity": create_torch_fidelity_runner}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=10_000, help="images per set; 1,000 or more")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", choices=tools)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments, times, values = parser.parse_args(), {}, {}
    if arguments.count < 1000 or arguments.seeds < 1:
        parser.error(
            "--seeds must be at least 1, and --count at least 1,000 (torch-fidelity's KID subset)"
        )
    flops = measure_matmul_flops(arguments.device)
    for name in [arguments.only] if arguments.only else tools:
        results = run_in_subprocess(
            run_tool, tools[name], arguments.count, arguments.seeds, arguments.device
        )
        times[name], memory, values[name] = results
        formatted_values = ", ".join(f"{values[name][0][metric]:.6g}" for metric in METRIC_NAMES)
        print(
            f"{name:15}{times[name]:8.2f} s{memory:6.2f} GiB  FID, KID, P, R: {formatted_values}",
            flush=True,
        )
    if "ours" in times:
        pair_count = arguments.count**2 * (
            arguments.seeds + (arguments.seeds + 1) / 2
        )  # across sets; within each
        utilization = 2 * FEATURE_COUNT * pair_count / times["ours"] / flops
        print(
            f"ours, counting each pair's product once: {utilization:.0%} of "
            f"{flops / 1e9:.0f} GFLOP/s"
        )
    if not arguments.only:
        if disagreements := list(find_disagreements(*values.values())):
            sys.exit("\n".join(["The tools disagree.", *disagreements]))
        print(f"ratio: {times['torch-fidelity'] / times['ours']:.2f}x, and the values agree")


if __name__ == "__main__":
    main()
