import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

import ganaudit
from ganaudit.schema.options import AuditOptions
from tests.samples import FIXTURES, GENERATOR, copy_stored_card, load_fashion_mnist, save_npz

CHECKPOINT = FIXTURES / "good/seed0.safetensors"


@pytest.fixture
def flags(small_audit_options):
    return [
        f"--{key}={value}"
        for key, value in (small_audit_options | {"generator": GENERATOR}).items()
    ]


@pytest.mark.parametrize(
    ("checkpoint", "policy", "expected_exit_code"),
    [
        (CHECKPOINT, "checkpoint", 0),
        (FIXTURES / "bad/collapsed.safetensors", "release", 1),
        (CHECKPOINT, "release", 3),
    ],
)
def test_evaluate_exits_with_the_verdict_code_and_writes_the_card(
    run_cli, fixture_lock, checkpoint, policy, expected_exit_code
):
    exit_code, stdout, stderr = run_cli(
        "evaluate", checkpoint, "--lock", fixture_lock, "--generator", GENERATOR, "--policy", policy
    )
    card = json.loads(Path("ganaudit-card/card.json").read_text())
    assert (exit_code, card["verdict"]) == (
        expected_exit_code,
        {0: "pass", 1: "fail", 3: "inconclusive"}[expected_exit_code],
    )
    assert card["verdict"].upper() in stdout
    assert "Found 1 run" in stderr
    assert {"card.html", "card.md", "review.html"} < {path.name for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--samples", "many"], "samples: Input should be a valid integer"),
        (["--evaluator", "inception"], "Unknown evaluator inception"),
        (["--policy", "strict"], "neither a file nor one of release"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--generator", "missing.py:G"], "missing.py cannot be imported"),
        (["--generator", "quits.py:G"], "quits.py cannot be imported"),
        (["--config", "missing.toml"], "missing.toml cannot be read"),
        (["--sampels", "5"], "no flag --sampels"),
        (["trust_code"], "expects one CHECKPOINT_DIR"),
        (["--split", ""], "split is empty"),
        (["--holdout", "nowhere"], "nowhere does not exist"),
    ],
)
def test_early_error_exits_2_with_a_message_and_leaves_no_stale_card(
    run_cli, flags, extra_arguments, message
):
    Path("quits.py").write_text("raise SystemExit(0)")
    earlier_card = copy_stored_card("out")
    exit_code, stdout, stderr = run_cli(
        "evaluate", CHECKPOINT, *flags, "--out", "out", *extra_arguments
    )
    assert (exit_code, stdout) == (2, "")
    assert message in stderr
    assert "Traceback" not in stderr
    assert not Path("out/card.json").exists()
    assert Path("out/private/previous/card.json").read_text(encoding="utf-8") == earlier_card


@pytest.mark.parametrize("error_class", [ZeroDivisionError, KeyboardInterrupt, EOFError])
def test_crash_exits_2(run_cli, flags, monkeypatch, error_class):
    def raise_error(*arguments, **keywords):
        raise error_class

    monkeypatch.setattr("ganaudit.measurement.run_measurer.measure_runs", raise_error)
    assert run_cli("evaluate", CHECKPOINT, *flags)[0] == 2


@pytest.mark.parametrize(
    "invalid_line", ["sampels = 3", "evaluator = 5", "weights = [1]", "latent = 0"]
)
def test_config_error_names_the_key_and_leaves_no_stale_card(run_cli, invalid_line):
    Path("ganaudit.toml").write_text(f'out = "."\n{invalid_line}')
    copy_stored_card(".")
    exit_code, _, stderr = run_cli("evaluate", CHECKPOINT)
    assert (exit_code, Path("card.json").exists()) == (2, False)
    assert stderr.startswith("Error: ganaudit.toml: ")
    assert invalid_line.split()[0] in stderr


def test_flags_override_the_config_file(run_cli, small_audit_options):
    Path("settings").mkdir()
    Path("settings/ganaudit.toml").write_text(
        f'train = "../train.npz"\nholdout = "../holdout.npz"\ngenerator = "{GENERATOR}"\n'
        'evaluator = "classifier"\nsamples = 50\nno-images = true\nout = "cards"\n'
    )
    run_cli("evaluate", CHECKPOINT, "--config", "settings/ganaudit.toml", "--samples", 60)
    [run] = ganaudit.load_card("settings/cards").evidence.runs
    assert (run.samples, run.grid) == (60, None)


def test_every_option_except_key_is_a_flag_of_evaluate(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = run_cli("evaluate", "--help")[1]
    missing_keys = [
        key for key in AuditOptions.model_fields if f"--{key.replace('_', '-')}" not in text
    ]
    assert missing_keys == ["key"]


def test_lock_creates_a_lock_and_then_verifies_it(run_cli, flags):
    assert run_cli("lock", *flags[:3])[1].startswith("Made lock")
    assert run_cli("lock")[1].startswith("The data matches")


def test_score_prints_only_json_and_matches_the_api(run_cli, fixture_lock):
    real = save_npz("real.npz", *load_fashion_mnist("holdout", slice(100)))
    options = {
        "evaluator": "classifier",
        "lock": fixture_lock,
        "generator": GENERATOR,
        "samples": 40,
    }
    flags = [f"--{key}={value}" for key, value in options.items()]
    exit_code, stdout, _ = run_cli(
        "score", "--real", real, "--generated", CHECKPOINT, "--json", *flags
    )
    printed, result = json.loads(stdout), ganaudit.score(real, CHECKPOINT, **options)
    assert exit_code == 0
    assert (
        printed["metrics"]["classifier"]["fid"]["value"]
        == result.metrics["classifier"]["fid"].value
    )
    assert (printed["protocol"]["compared"], printed["yardstick"]["compared"]) == (40, 40)


def test_score_of_a_set_against_itself_is_zero(fixture_lock):
    real = save_npz("real.npz", load_fashion_mnist("holdout", slice(100))[0])
    metrics = ganaudit.score(real, real, evaluator="classifier", lock=fixture_lock).metrics
    assert 0 <= metrics["classifier"]["fid"].value < 1e-4


def test_score_reports_the_minimum_image_count(run_cli):
    single_image = save_npz("one.npz", load_fashion_mnist("holdout", slice(1))[0])
    exit_code, _, stderr = run_cli("score", "--real", single_image, "--generated", single_image)
    assert (exit_code, stderr) == (2, "Error: one.npz contains 1 image; at least 6 are required.\n")


def test_unencodable_run_name_does_not_change_the_exit_code(run_cli, flags, monkeypatch):
    save_npz("runs/gr\u00fcn.npz", load_fashion_mnist("train", slice(1000, 1200))[0])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_cli("evaluate", "runs", *flags)[0] == 3


def test_cli_imports_without_torch():
    script = "import sys, ganaudit.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"False"


def test_nothing_is_printed_at_exit_after_timm_is_imported():
    script = "import timm; from ganaudit.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
