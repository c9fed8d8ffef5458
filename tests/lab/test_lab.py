"""The lab's experiments, and the `lab` command."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ganaudit
from ganaudit.commands.lab import run_lab
from ganaudit.lab import numpy_experiments, ring_experiments
from ganaudit.lab.results import check_expected_value, check_lower_bound, check_upper_bound
from ganaudit.lab.ring_experiments import REMEDIES_BY_FAILURE, count_step_flops
from ganaudit.lab.ring_gan import FaultConfig, RingConfig, RingGan


def test_numpy_experiments_give_their_known_results(run_cli):
    parts = ["--part", "games", "--part", "categorical", "--part", "objectives"]
    exit_code, stdout, _ = run_cli("lab", "--out", "lab", *parts)
    summary = json.loads(Path("lab/summary.json").read_text())
    assert exit_code == 0 and summary["passed"] and max(map(len, stdout.splitlines())) <= 80
    assert [len(part["controls"]) for part in summary["parts"].values()] == [8, 6, 14]
    *_, last = csv.DictReader(Path("lab/games/radius.csv").read_text().splitlines())
    assert (last["step"], float(last["simultaneous"])) == ("200", pytest.approx(71.42478268914421))
    assert Path("lab/lab.html").read_text().count("<figure>") == 9


def test_numpy_experiments_do_not_import_torch():
    script = (
        "import sys; from ganaudit.commands.lab import run_lab; "
        "run_lab('lab', parts=['games', 'categorical', 'objectives']); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_wrong_update_rule_fails_its_control_and_exits_with_1(run_cli, monkeypatch):
    wrong_rule = numpy_experiments.apply_simultaneous_update
    monkeypatch.setattr(numpy_experiments, "apply_extragradient_update", wrong_rule)
    exit_code, stdout, _ = run_cli("lab", "--part", "games")
    assert exit_code == 1 and "1 of 8 controls failed: radius, extragradient" in stdout


def test_unknown_part_is_rejected(run_cli):
    exit_code, _, stderr = run_cli("lab", "--part", "game")
    assert exit_code == 2 and "The valid parts are games" in stderr


def test_nan_fails_every_check():
    for check in (check_lower_bound, check_upper_bound, check_expected_value):
        assert not check("", float("nan"), 1).passed


@pytest.mark.parametrize(
    "fault",
    [
        FaultConfig("missing_family", 40),
        FaultConfig("corrupted_labels", 40, 0.1),
        FaultConfig("frozen_critic", 40),
    ],
)
def test_injected_fault_is_diagnosed_from_the_log_with_its_step(fault):
    RingGan(RingConfig(steps=130, fault=fault), seed=0).train_networks(Path("run"))
    cause = ganaudit.diagnose("run").causes[0]
    assert cause.mechanism == fault.kind and 40 <= cause.step <= 60
    assert fault.kind not in Path("run/ganaudit-log.jsonl").read_text()


def test_each_remedy_changes_the_weights_and_has_its_flops_counted():
    for configs in REMEDIES_BY_FAILURE.values():
        weight_sums = set()
        for config in configs.values():
            gan = RingGan(replace(config, steps=3), seed=0)
            gan._augment_probability = 0.5 * config.augmentation
            gan.train_networks()
            weight_sums.add(next(gan.generator.parameters()).sum().item())
            assert torch.isfinite(gan.generate_samples(4)).all()
        assert len(weight_sums) == len(configs)
    configs = REMEDIES_BY_FAILURE["hopping"]
    flops = {remedy: count_step_flops(config) for remedy, config in configs.items()}
    assert flops["extragradient"] == 2 * flops["no remedy"] == 2 * flops["two time scales"]
    assert flops["unrolling"] > flops["R1"] > flops["no remedy"]


def test_remedy_step_counts_follow_the_flop_budget(monkeypatch):
    baseline = RingConfig(steps=40, r1_weight=0)
    configs = {"no remedy": baseline, "extragradient": replace(baseline, extragradient=True)}
    monkeypatch.setattr(ring_experiments, "REMEDIES_BY_FAILURE", {"hopping": configs})
    monkeypatch.setattr(ring_experiments, "REMEDY_SEED_COUNT", 1)
    result = run_lab("lab", parts=["remedies"])
    assert [row[2] for row in result.parts["remedies"].table[1:]] == ["40", "20"]
