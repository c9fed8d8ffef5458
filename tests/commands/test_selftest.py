import json
from collections import Counter
from pathlib import Path

from ganaudit.data.dataset import Dataset
from ganaudit.schema.results import SelfTestTrial
from tests.samples import load_fashion_mnist, save_npz


def test_injected_faults_are_detected_without_embedding_the_holdout(
    run_cli, small_audit_options, monkeypatch
):
    save_npz("train.npz", *load_fashion_mnist("train", slice(1600)))
    flags = [f"--{key}={value}" for key, value in (small_audit_options | {"samples": 400}).items()]
    read_images = Dataset.read_images
    read_counts = Counter()

    def count_reads(dataset, rows):
        read_counts[dataset.source.path.name] += len(rows)
        return read_images(dataset, rows)

    monkeypatch.setattr(Dataset, "read_images", count_reads)
    exit_code, stdout, _ = run_cli("selftest", *flags, "--json")
    trials = {trial["fault"]: trial for trial in json.loads(stdout)["trials"]}
    assert trials[None]["verdict"] != "fail"
    assert "memorisation" in trials["10% transformed copies"]["criteria"]
    assert trials["10% transformed copies"]["verdict"] == "fail"
    assert all(trial["verdict"] != "pass" for fault, trial in trials.items() if fault)
    assert exit_code == 3  # 400 samples cannot decide every criterion
    assert read_counts["holdout.npz"] <= 200  # one pass, for the leak check
    assert not Path("ganaudit.lock").exists()
    assert "undecided" in run_cli("selftest", *flags)[1]


def test_trial_fails_if_a_fault_passes_or_clean_data_fails():
    def get_outcome(fault, verdict):
        return SelfTestTrial(fault=fault, verdict=verdict, criteria=[]).outcome

    assert [get_outcome(None, "pass"), get_outcome("blur", "fail")] == ["pass", "pass"]
    assert [get_outcome(None, "fail"), get_outcome("blur", "pass")] == ["fail", "fail"]
