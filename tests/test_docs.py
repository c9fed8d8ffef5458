"""The manual's examples are run as printed, on tiny data in the layout that they name."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import numpy as np
import psutil
import pytest
import torch
import torchvision
import typer
from torch import nn

import ganaudit
from docs.make_reference import REFERENCE_PATH, render_reference
from ganaudit.cli.app import app
from ganaudit.evaluators.execution import connect_to_cluster
from ganaudit.measurement import scoring
from ganaudit.project.config import (
    COMMAND_LINE_ONLY_KEYS,
    DEFAULT_CONFIG_PATH,
    load_architectures,
    load_config,
    merge_options,
)
from ganaudit.schema.options import AuditOptions
from ganaudit.verdict.policies import load_policy
from tests.data.containers import write_parquet
from tests.evaluators.networks import build_tiny_network, export_onnx, stub_pretrained_evaluators
from tests.manual import CONFIG_EXAMPLES, EXAMPLES, PAGES
from tests.samples import FIXTURES, ROOT, load_fashion_mnist, save_image_directory
from tests.service.harness import wait_until

EXECUTED_EXAMPLES = []
SKIP_REASONS = {
    "README.md#ganaudit": "it runs these tests",
    "README.md#install": "it needs a package index",
    "checkpoints.md#biggan-pytorch": "tests/generators/training_projects.py runs it",
    "checkpoints.md#studiogan": "tests/generators/training_projects.py runs it",
    "checkpoints.md#lucidrains-stylegan2-pytorch": "tests/generators/training_projects.py runs it",
    "example.md#a-worked-example": "it trains five GANs",
    "example.md#1-split-and-lock": "`make example` runs it",
    "example.md#3-choose-a-step": "`make example` runs it",
    "example.md#4-audit": "`make example` runs it",
    "example.md#5-gate": "`make example` runs it",
    "service.md#the-audit-service": "it needs a running server",
    "service.md#tokens": "it needs a server's state",
    "service.md#back-up": "it needs a server's state",
    "service.md#the-api": "it needs a running server",
    "speed.md#on-a-cluster": "it needs GPUs",
    "speed.md#on-a-cluster/2": "it needs SLURM",
    "example.md#6-through-the-service": "`make example` runs it",
}
ROOT_COMMAND = typer.main.get_command(app)
ALLOWED_EXIT_CODES = {
    "evaluate": (0, 1, 3),
    "gate": (0, 1, 3),
}  # so few images may give any verdict
FAST_CONFIG = 'evaluator = "classifier"\nsamples = 64\n'


def use_examples(*names):
    """Parametrize a test with these examples, and record them as executed."""
    EXECUTED_EXAMPLES.extend(names)
    return pytest.mark.parametrize("examples", [[EXAMPLES[name] for name in names]], ids=["all"])


@pytest.fixture
def run_examples(run_cli, capsys, fast_classifier_training):
    """Run examples and return their outputs. Keywords become globals of Python examples."""

    def run_command(program, *arguments):
        if program != "ganaudit":
            return subprocess.check_output([program, *arguments], text=True)
        status, out, err = run_cli(*arguments)
        assert status in ALLOWED_EXIT_CODES.get(arguments[0], [0]), (arguments, out, err)
        return out

    def run(*examples, **names):
        outputs = []
        for example in examples:
            if example.language == "python":
                exec(example.text, {"ganaudit": ganaudit, "torch": torch} | names)
                outputs.append(capsys.readouterr().out)
            else:
                outputs.append("".join(run_command(*arguments) for arguments in example.commands))
        return [" ".join(text.split()) for text in outputs]

    shutil.copy(FIXTURES / "model.py", "model.py")
    return run


@pytest.fixture
def stub_evaluators(monkeypatch):
    stub_pretrained_evaluators(monkeypatch)


def copy_checkpoint(path, fixture):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(FIXTURES / f"{fixture}.safetensors", f"{path}.safetensors")


@use_examples(
    "README.md#audit-your-own",
    "api.md#python-api",
    "inputs.md#data-in-memory",
    "metrics.md#your-own-evaluator",
    "metrics.md#your-own-evaluator/2",
)
def test_first_audit_examples_run_from_shell_and_python_with_custom_evaluators(
    examples, run_examples
):
    images, labels = load_fashion_mnist("holdout", slice(100))
    save_image_directory("data/train", *load_fashion_mnist("train", slice(200)))
    save_image_directory("data/holdout", images, labels)
    copy_checkpoint("runs/seed0", "good/seed0")
    DEFAULT_CONFIG_PATH.write_text(FAST_CONFIG)
    shell, python, _ = run_examples(
        *examples[:3], torchvision=torchvision, images=images, labels=labels
    )
    assert "Card: ganaudit-card/card.html" in shell
    assert "seeds inconclusive" in python

    DEFAULT_CONFIG_PATH.write_text(FAST_CONFIG + 'generator = "model.py:Generator"')
    export_onnx(build_tiny_network(), "nets/skin.onnx")
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten())
    run_examples(*examples[3:], torchvision=torchvision, backbone=backbone)
    locked = json.loads(Path("ganaudit.lock/manifest.json").read_text())["evaluators"]
    assert locked.keys() == {"classifier", "skin.onnx", "python:Sequential"}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@use_examples(
    "project.md#set-up",
    "project.md#the-lock",
    "project.md#choose-a-snapshot",
    "project.md#audit",
    "ci.md#in-ci",
    "ci.md#signatures",
    "ci.md#the-gate",
    "card.md#exporting-and-comparing",
    "project.md#the-ledger",
)
def test_project_examples_run_from_split_to_gate(examples, run_examples):
    save_image_directory("photos", *load_fashion_mnist("train", slice(400)))
    run_examples(examples[0])
    settings = CONFIG_EXAMPLES["project.md#settings"].text
    assert tomllib.loads(DEFAULT_CONFIG_PATH.read_text()).items() < tomllib.loads(settings).items()

    DEFAULT_CONFIG_PATH.write_text(
        f"samples = 64\n{settings}{CONFIG_EXAMPLES['project.md#the-training-recipe'].text}"
    )
    copy_checkpoint("runs/seed0/step_1000", "bad/collapsed")
    copy_checkpoint("runs/seed0/step_2000", "good/seed0")
    copy_checkpoint("runs/seed1/step_2000", "good/seed1")
    Path("last-release").symlink_to("ganaudit-card")
    _, track, *_, gate, _, extended = run_examples(*examples[1:])
    assert re.search(r"ganaudit evaluate \S+ --snapshot [12]000", track)
    assert "the file to be shipped, the generator's code, the ledger and the signature" in gate
    assert "1 of its 15 trials" in extended
    assert Path("card.xml").exists()


@use_examples("inputs.md#data")
def test_shards_are_locked_by_a_pattern(examples, run_examples):
    for index, rows in enumerate([slice(50), slice(50, 100)]):
        write_parquet(f"data/train-{index}.parquet", *load_fashion_mnist("train", rows))
    write_parquet("data/test-0.parquet", *load_fashion_mnist("holdout", slice(30)))
    DEFAULT_CONFIG_PATH.write_text(FAST_CONFIG)
    assert "100 training and 30 holdout" in run_examples(*examples)[0]


@use_examples(
    "metrics.md#scores",
    "metrics.md#comparing-with-papers",
    "metrics.md#statistics-files",
    "migrating.md#torch-fidelity",
    "migrating.md#pytorch-fid",
    "migrating.md#torch-fidelity/2",
    "migrating.md#torchmetrics",
    "api.md#in-a-training-loop",
)
def test_score_examples_give_the_same_fid_through_each_interface(
    examples, run_examples, stub_evaluators, monkeypatch
):
    real, samples = (
        load_fashion_mnist("holdout", slice(60))[0],
        load_fashion_mnist("train", slice(60))[0],
    )
    save_image_directory("real", real), save_image_directory("samples", samples)
    copy_checkpoint("G", "good/seed0")
    monkeypatch.setattr(scoring, "FID50K_SAMPLE_COUNT", 60)
    np.savez("their-stats.npz", mu=np.zeros(16), sigma=np.eye(16))
    real, samples = (torch.tensor(side)[:, None] / 255 for side in (real, samples))
    loop = {"device": "cpu", "tuning_batches": real.split(32), "generator": nn.Tanh(), "z": samples}
    _, paper, *_, by_score, by_metric, _ = run_examples(
        *examples, real=real, samples=samples, **loop
    )
    assert paper.startswith("Protocol: fid50k")
    assert float(by_metric) == pytest.approx(float(by_score), rel=1e-3)


@use_examples(
    "diagnosis.md#the-recorder", "diagnosis.md#diagnosis-and-the-lab", "diagnosis.md#the-lab"
)
def test_recorder_example_writes_a_diagnosable_log(examples, run_examples):
    discriminator, images, labels = nn.Linear(4, 1), torch.randn(8, 4), torch.arange(8)
    opt_g, opt_d = (
        torch.optim.SGD(network.parameters()) for network in (nn.Linear(4, 4), discriminator)
    )
    Path("log.csv").write_text("tick,mine\n" + "".join(f"{n},0.7\n" for n in range(30)))
    training = {
        "discriminator": discriminator,
        "opt_g": opt_g,
        "opt_d": opt_d,
        "loss_g": 0.7,
        "loss_d": 1.4,
    }
    data = {"loader": [(images, labels)] * 60, "fake": -images, "unseen": images + 1}
    _, diagnosis, lab = run_examples(*examples, classes=labels, **training, **data)
    assert "Plots: ganaudit-diagnosis/runs/seed0/diagnosis.html" in diagnosis
    assert "none failed" in lab


@use_examples("project.md#the-cache")
def test_the_cache_is_shown_and_cleared(examples, run_examples, monkeypatch):
    monkeypatch.setenv("GANAUDIT_CACHE", "cache")
    assert "of a limit of 20.0 GiB" in run_examples(*examples)[0]


def test_the_dask_commands_listen_on_loopback_only():
    """Ephemeral ports replace Dask's two default ports."""
    lines = EXAMPLES["speed.md#on-a-cluster"].text.splitlines()
    scheduler_line, worker_line = [
        line[line.index("dask ") :] for line in lines if "dask " in line
    ][:2]

    def start_process(line, *extra):
        _, *arguments = line.removesuffix("&").replace(":8787", ":0").split()
        command = [Path(sys.executable).with_name("dask"), *arguments, *extra]
        return processes.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL))

    assert all("--dashboard-address 127.0.0.1:" in line for line in lines if "dask " in line)
    with ExitStack() as processes:
        scheduler = start_process(scheduler_line, "--port", "0", "--scheduler-file", "address.json")
        processes.callback(scheduler.kill)
        wait_until(
            lambda: Path("address.json").exists() and Path("address.json").read_text().endswith("}")
        )
        address = json.loads(Path("address.json").read_text())["address"]
        worker = start_process(worker_line.replace("tcp://127.0.0.1:8786", address), "--no-nanny")
        processes.callback(worker.kill)
        with connect_to_cluster(address) as cluster:
            cluster.wait_for_worker(60)
        sockets = [*scheduler.net_connections(), *worker.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {
            "127.0.0.1"
        }


def test_every_example_is_executed_or_has_a_skip_reason():
    assert sorted([*EXECUTED_EXAMPLES, *SKIP_REASONS]) == sorted(EXAMPLES)


def resolve_subcommand(arguments):
    """Return the command that `ganaudit ARGUMENTS` selects, and its remaining arguments."""
    command = ROOT_COMMAND
    while arguments and hasattr(command, "commands") and not arguments[0].startswith("-"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def list_flags(command):
    subcommand_flags = (list_flags(child) for child in getattr(command, "commands", {}).values())
    return {"--help", *(flag for option in command.params for flag in option.opts)}.union(
        *subcommand_flags
    )


@pytest.mark.parametrize("name", SKIP_REASONS)
def test_skipped_example_is_well_formed(name):
    example = EXAMPLES[name]
    if example.language == "python":
        compile(example.text, name, "exec")
        return
    if example.language == "sh":
        subprocess.run(["sh", "-n"], input=example.text, text=True, check=True)
    for program, *arguments in example.commands:
        if program == "ganaudit":
            command, arguments = resolve_subcommand(
                [argument.strip("[]") for argument in arguments]
            )
            context = command.make_context(name, arguments)
            assert not context.args
            merge_options(
                {},
                {
                    key: value
                    for key, value in context.params.items()
                    if value and key in AuditOptions.model_fields
                },
            )


@pytest.mark.parametrize("name", CONFIG_EXAMPLES)
def test_config_example_is_valid(name):
    DEFAULT_CONFIG_PATH.write_text(CONFIG_EXAMPLES[name].text)
    if "extends" in tomllib.loads(CONFIG_EXAMPLES[name].text):
        assert load_policy(DEFAULT_CONFIG_PATH).criteria[-2:] == ["downstream", "bounds"]
    else:
        assert load_config(DEFAULT_CONFIG_PATH) | load_architectures(DEFAULT_CONFIG_PATH)


@pytest.mark.parametrize("name", PAGES)
def test_commands_and_flags_in_the_text_exist(name):
    benchmarks = "".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
    external_flags = {"--G_eval_mode", "--dashboard-address", *re.findall(r"--[\w-]+", benchmarks)}
    for first, *arguments in map(str.split, PAGES[name].inline_code):
        if first == "ganaudit" or first in ROOT_COMMAND.commands:
            command, arguments = resolve_subcommand(
                arguments if first == "ganaudit" else [first, *arguments]
            )
            assert {argument for argument in arguments if argument.startswith("--")} <= list_flags(
                command
            )
        elif first.startswith("--"):
            assert first.partition("=")[0] in list_flags(ROOT_COMMAND) | external_flags


@pytest.mark.parametrize("name", PAGES)
def test_link_targets_exist(name):
    page, anchors = PAGES[name], {other.path: other.anchors for other in PAGES.values()}
    for link in page.links:
        file, _, anchor = link.partition("#")
        target = (page.path.parent / file).resolve() if file else page.path
        assert "://" in link or target.exists(), link
        assert "://" in link or not anchor or anchor in anchors[target], link


def test_reference_matches_the_generated_text():
    assert REFERENCE_PATH.read_text(encoding="utf-8") == render_reference(), "Run `make reference`."


def test_reference_lists_every_flag_config_key_and_limit():
    documented = {code.split()[0] for code in PAGES["reference.md"].inline_code}
    flags = {name for name in list_flags(ROOT_COMMAND) if name.startswith("--")}
    assert flags - {"--help"} <= documented
    assert AuditOptions.model_fields.keys() - COMMAND_LINE_ONLY_KEYS <= documented
    assert load_policy("release").limits.model_dump().keys() <= documented


def test_the_readme_lists_every_page_and_every_command():
    readme = PAGES["README.md"]
    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} <= set(readme.links)
    assert ROOT_COMMAND.commands.keys() <= set(readme.inline_code)


def test_install_commands_avoid_the_unregistered_package_name():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    text = "\n".join(page.path.read_text(encoding="utf-8") for page in PAGES.values())
    assert not re.findall(r"pip install .*ganaudit(?!\S* @ )", text)
    assert set(",".join(re.findall(r"pip install \S*\[(.*?)\]", text)).split(",")) <= extras.keys()


def test_architecture_paths_and_symbols_exist():
    def resolve_path(path):
        return (ROOT if path.startswith(("tests/", "ganaudit/")) else ROOT / "ganaudit") / path

    page = PAGES["architecture.md"]
    paths = [argument for argument in page.inline_code if argument.endswith((".py", "/"))]
    assert paths and [path for path in paths if not resolve_path(path).exists()] == []
    packages = {f"{path.parent.name}/" for path in ROOT.glob("ganaudit/*/__init__.py")}
    assert packages <= set(paths)
    for name, path in re.findall(r"`(\w+)`\s+in\s+`(\S+\.py)`", page.path.read_text()):
        assert re.search(
            rf"^(def |class )?{name}\b", resolve_path(path).read_text(), re.MULTILINE
        ), (name, path)


def test_stored_schema_matches_the_card_model():
    assert (
        json.loads((ROOT / "cards/card.schema.json").read_text())
        == ganaudit.Card.model_json_schema()
    )


@pytest.mark.parametrize("name", ["pass", "fail", "inception-tv"])
def test_example_card_matches_the_schema_and_is_judged_identically(name):
    path = ROOT / "cards" / name / "card.json"
    jsonschema.validate(json.loads(path.read_text()), ganaudit.Card.model_json_schema())
    card = ganaudit.load_card(path)
    assert [
        (finding.criterion, finding.outcome, finding.message)
        for finding in ganaudit.judge(card, card.policy).findings
    ] == [(finding.criterion, finding.outcome, finding.message) for finding in card.findings]
