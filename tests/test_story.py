"""An end-to-end release workflow, run through the command line in a Git repository."""

import shutil
import subprocess
from pathlib import Path

import numpy as np

import ganaudit
from tests.keys import write_key_pair
from tests.samples import FIXTURES, load_fashion_mnist, save_npz


def run_git(*arguments):
    identity = ["-c", "user.name=team", "-c", "user.email=team@example.com"]
    command = ["git", *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def commit_paths(*paths):
    run_git("add", *paths)
    run_git("commit", "--message", "Add files")


def copy_fixture_checkpoint(name, destination):
    """Simulate training by copying a checkpoint from the fixtures."""
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(FIXTURES / f"{name}.safetensors", destination)


def test_first_release_passes_the_gate_and_a_regressed_release_fails_it(run_cli):
    def run_command(line):
        exit_code, stdout, stderr = run_cli(*line.split())
        return exit_code, " ".join((stdout + stderr).split())

    run_git("init")
    write_key_pair("audit")
    shutil.copy(FIXTURES / "model.py", "model.py")
    arrays = zip(load_fashion_mnist("train"), load_fashion_mnist("holdout"), strict=True)
    save_npz("all.npz", *map(np.concatenate, arrays))
    assert run_command("init")[0] == 0
    assert run_command("split all.npz --tuning-size 500 --audit-size 0")[0] == 0
    assert "0 of its 10 trials" in run_command("lock --evaluator classifier")[1]
    Path("policy.toml").write_text('extends = "checkpoint"')
    config = Path("ganaudit.toml")
    config.write_text(config.read_text().replace('# policy = "release"', 'policy = "policy.toml"'))
    commit_paths("ganaudit.toml", "policy.toml", "model.py", "ganaudit.lock", "audit.pub")

    copy_fixture_checkpoint("good/seed0", "v1/G_step1000.safetensors")
    copy_fixture_checkpoint("bad/collapsed", "v1/G_step2000.safetensors")
    assert "evaluate v1 --snapshot 1000" in run_command("track v1 --samples 500")[1]
    assert run_git("status", "--porcelain", "ganaudit.lock") == ""

    exit_code, output = run_command("evaluate v1 --snapshot 1000 --sign audit.pem --out released")
    assert exit_code == 0, output
    assert "trial 1 of 10" in output
    commit_paths("ganaudit.lock", "released")
    assert "private" not in run_git("ls-files")
    gate_flags = "--lock ganaudit.lock --key audit.pub --checkpoint"
    assert run_command(f"gate released {gate_flags} v1/G_step1000.safetensors")[0] == 0
    assert run_command(f"gate released {gate_flags} v1/G_step2000.safetensors")[0] == 1

    # The next release truncates the latent distribution, which reduces diversity.
    Path("narrow.py").write_text(
        "from model import Generator\n"
        "class Narrow(Generator):\n"
        "    def forward(self, z):\n"
        "        return super().forward(0.7 * z)\n"
    )
    copy_fixture_checkpoint("good/seed1", "v2/G.safetensors")
    exit_code, output = run_command(
        "evaluate v2 --generator narrow.py:Narrow --sign audit.pem --out next --baseline released"
    )
    assert exit_code == 1, output
    assert "trial 2 of 10" in output
    findings = {finding.criterion: finding for finding in ganaudit.load_card("next").findings}
    assert findings["recall"].outcome == "fail"
    assert "where the baseline has" in findings["recall"].message
    assert run_command(f"gate next {gate_flags} v2/G.safetensors")[0] == 1
    assert "worse" in run_command("compare released next")[1]

    run_git("checkout", "ganaudit.lock")  # removes the second trial from the ledger
    assert "truncated" in run_command(f"gate next {gate_flags} v2/G.safetensors")[1]
