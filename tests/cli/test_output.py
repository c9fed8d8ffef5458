"""The output of every command, as it appears in a CI log."""

import logging
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.main import get_command

from ganaudit.cli import app
from ganaudit.schema.results import SelfTestResult, SelfTestTrial
from tests.diagnosis.logs import write_csv
from tests.samples import FIXTURES, ROOT, load_fashion_mnist, save_npz

TOP_LEVEL_COMMANDS = get_command(app).commands
COMMANDS = {
    **TOP_LEVEL_COMMANDS,
    **{f"token {name}": command for name, command in TOP_LEVEL_COMMANDS["token"].commands.items()},
}


@pytest.fixture(autouse=True)
def ci_environment(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def find_malformed_lines(text):
    """Return lines with control characters, trailing spaces or over 80 columns.

    Commands and paths that are meant to be pasted are exempt.
    """
    lines = [line for line in text.splitlines() if not line.startswith(("  ganaudit ", "Cache: "))]
    return [line for line in lines if len(line) > 80 or re.search(r"\s$|[\x00-\x1f…]", line)]


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_is_plain_fits_80_columns_and_ends_with_a_valid_example(run_cli, name):
    exit_code, stdout, _ = run_cli(*name.split(), "--help")
    assert (exit_code, find_malformed_lines(stdout)) == (0, [])
    assert not re.search(r"<\w+>|[{}]|None|[a-z]\.\.\.$", stdout, re.MULTILINE)
    *_, heading, example = stdout.splitlines()
    assert (heading.strip(), len(example) <= 80) == ("Example:", True)
    assert example.strip().startswith(f"ganaudit {name}".strip())
    words = shlex.split(example)
    example_command = COMMANDS.get(" ".join(words[1:3])) or COMMANDS[words[1]]
    known_flags = {flag for parameter in example_command.params for flag in parameter.opts}
    assert {word for word in words if word.startswith("--")} <= known_flags


def test_every_command_prints_plain_lines_within_80_columns(
    run_cli, small_audit_options, monkeypatch
):
    detected_fault = SelfTestTrial(
        fault="10% transformed copies", verdict="fail", criteria=["memorisation"]
    )
    sizes = {"samples": 400, "holdout": 400, "asked": (10_000, 10_000)}
    result = SelfTestResult(
        outcome="pass", trials=[detected_fault], policy="release", evaluators=["a"], **sizes
    )
    monkeypatch.setattr("ganaudit.commands.selftest.selftest", lambda **options: result)
    save_npz("tuning.npz", *load_fashion_mnist("holdout", slice(200, 400)))
    save_npz("elsewhere/all.npz", *load_fashion_mnist("train", slice(120)))
    shutil.copy(FIXTURES / "model.py", "model.py")
    Path("run").mkdir()
    shutil.copy(FIXTURES / "good/seed0.safetensors", "run/G_1.safetensors")
    fast_flags = "--samples 200 --generator model.py:Generator"
    lines = [
        "init",
        "lock --evaluator classifier",
        "split elsewhere/all.npz",
        f"evaluate run {fast_flags} --dry-run",
        f"evaluate run {fast_flags}",
        "gate ganaudit-card",
        "card ganaudit-card",
        "compare ganaudit-card ganaudit-card",
        "score --real holdout.npz --generated tuning.npz --evaluator classifier "
        "--lock ganaudit.lock",
        f"track run {fast_flags}",
        f"diagnose {write_csv()}",
        "selftest",
        "lab --part games",
        "cache",
    ]
    assert {line.split()[0] for line in lines} == TOP_LEVEL_COMMANDS.keys() - {"serve", "token"}
    for line in lines:
        exit_code, stdout, stderr = run_cli(*line.split())
        assert (exit_code != 2, bool(stdout), find_malformed_lines(stdout), "\x1b" in stderr) == (
            True,
            True,
            [],
            False,
        ), stderr


@pytest.mark.parametrize(
    "line",
    [["evaluate", "runs", "--sign", "key"], ["gate", ROOT / "cards/pass", "--key", "key"]],
)
def test_missing_extra_is_named_in_the_error(run_cli, monkeypatch, line):
    monkeypatch.setitem(sys.modules, "securesystemslib.signer", None)
    exit_code, _, stderr = run_cli(*line)
    assert (exit_code, "pip install 'ganaudit[sign]'" in stderr) == (2, True)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_states_each_default_and_every_command_accepts_verbose(name):
    parameters = COMMANDS[name].params
    assert ["--verbose", "-v"] in [parameter.opts for parameter in parameters]
    for parameter in parameters:
        if parameter.default:
            assert f"Default: {parameter.default}" in parameter.help


@pytest.fixture
def logging_command(monkeypatch):
    """Make `token list` log one record at INFO and one at DEBUG."""

    def open_token_store(state_directory):
        logger = logging.getLogger("ganaudit.example")
        logger.info("info \x1b")
        logger.debug("debug")
        return SimpleNamespace(list_tokens=list)

    monkeypatch.setattr("ganaudit.cli.service_commands._open_token_store", open_token_store)


@pytest.mark.parametrize(
    ("line", "expected_levels"),
    [
        ("token list", []),
        ("-v token list", ["INFO"]),
        ("token --verbose list", ["INFO"]),
        ("token list -v", ["INFO"]),
        ("token list -vv", ["INFO", "DEBUG"]),
        ("--verbose token list --verbose", ["INFO", "DEBUG"]),
        ("-vv token -v list", ["INFO", "DEBUG"]),
    ],
)
def test_verbose_logs_to_stderr_before_or_after_the_command_name(
    run_cli, logging_command, caplog, line, expected_levels
):
    caplog.set_level(logging.DEBUG)
    exit_code, stdout, stderr = run_cli(*line.split())
    assert (exit_code, stdout, caplog.records) == (0, "", [])
    assert [record.split()[1] for record in stderr.splitlines()] == expected_levels
    assert "\x1b" not in stderr
    assert run_cli("token", "list") == (0, "", "")
