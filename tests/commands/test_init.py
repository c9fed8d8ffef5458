import os
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ganaudit.commands.init import initialize_config
from ganaudit.project.config import load_config
from ganaudit.project.config_writer import format_setting
from ganaudit.schema.options import AuditOptions
from tests.samples import FIXTURES

GENERATOR_SOURCE = "from torch import nn\nopen('ran', 'w')\nclass Generator(nn.Module): ...\n"


def create_files(*paths, text=GENERATOR_SOURCE):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        (
            ["data/Train/cat/a.png", "data/val/cat/a.png", "data/test/cat/a.png"],
            {"train": "data/Train", "tuning": "data/val", "holdout": "data/test"},
        ),
        (
            ["x_train.npy", "y_train.npy", "x_test.npy", "y_test.npy"],
            {"train": "x_train.npy", "holdout": "x_test.npy"},
        ),
        (
            ["train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz"],
            {"train": "train-images-idx3-ubyte.gz", "holdout": "t10k-images-idx3-ubyte.gz"},
        ),
        (["train.zip", "hold-out.zip"], {"train": "train.zip", "holdout": "hold-out.zip"}),
        (["train/a.png", "val/a.png"], {}),
        (["train/loop.txt", "test/test_loop.txt"], {}),
        (["a/train.npz", "a/test.npz", "b/train.npz", "b/test.npz"], {}),
        (["train.npz", "test.npz", "holdout.npz"], {}),
        (["runs/seed0/train.npz", "runs/seed0/test.npz"], {}),
    ],
)
def test_init_sets_splits_by_conventional_name_only_if_unambiguous(files, splits):
    create_files(*files)
    initialize_config()
    assert tomllib.loads(Path("ganaudit.toml").read_text()) == splits


def test_init_finds_generator_without_running_its_file(run_cli):
    create_files(
        "src/nets.py", ".venv/lib/model.py", "env/pyvenv.cfg", "env/lib/model.py", "runs/a/G.pt"
    )
    create_files(
        "feed.py", text="class DataGenerator(Sequence): ...\nclass GenBlock(nn.Module): ..."
    )
    create_files("old.py", text="print 'hello'")
    status, stdout, _ = run_cli("init")
    assert (status, load_config(None, None)["generator"]) == (0, "src/nets.py:Generator")
    assert 'generator = "src/nets.py:Generator"' in stdout
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("files", "text", "expected_reason"),
    [
        (
            ["theirs/model.py", "theirs/a/G.safetensors"],
            GENERATOR_SOURCE,
            "is in a checkpoint directory",
        ),
        (["checkpoints/code/model.py"], GENERATOR_SOURCE, "is in a checkpoint directory"),
        (["model.py", "G.pt"], GENERATOR_SOURCE, "is in a checkpoint directory"),
        (["model.py", "seed0/G.pt"], GENERATOR_SOURCE, "is in a checkpoint directory"),
        (["a.py", "b.py"], GENERATOR_SOURCE, "one of several"),
        (["main.py"], GENERATOR_SOURCE + "for x in data:\n    loss.backward()", "start training"),
        (["g.py"], "class G(nn.Module):\n    def __init__(self, width): ...", "needs arguments"),
    ],
)
def test_init_reports_unusable_generator_without_setting_it(run_cli, files, text, expected_reason):
    create_files(*files, text=text)
    assert expected_reason in " ".join(run_cli("init")[1].split())
    assert "generator" not in load_config(None, None)
    assert files[0] in Path("ganaudit.toml").read_text()


def test_init_sets_lock_instead_of_splits():
    shutil.copytree(FIXTURES / "ganaudit.lock", "ganaudit.lock")
    create_files("train.npz", "test.npz")
    assert initialize_config().settings == {"lock": "ganaudit.lock"}


def test_init_does_not_overwrite_existing_config(run_cli):
    Path("ganaudit.toml").write_text("# mine")
    status, _, stderr = run_cli("init")
    assert (status, Path("ganaudit.toml").read_text()) == (2, "# mine")
    assert "does not overwrite" in stderr


def test_config_lists_every_option_and_defaults_can_be_uncommented():
    initialize_config()
    lines = dict(re.findall(r"(?m)^# (\w+) = (.*)$", Path("ganaudit.toml").read_text()))
    assert AuditOptions.model_fields.keys() - lines.keys() <= {"trust_code", "dry_run"}
    assert "trust_code" not in lines
    defaults = [f"{key} = {text}" for key, text in lines.items() if not re.search("[A-Z]", text)]
    Path("ganaudit.toml").write_text("\n".join(defaults))
    assert len(defaults) > 5
    assert AuditOptions(**load_config(None, None)) == AuditOptions()


@pytest.mark.parametrize("name", ['a"b\\c', "x\ntrust_code = true", "~me", "=1+1 <é>|\x7f\x1b"])
def test_config_loads_with_special_characters_in_paths(run_cli, name):
    create_files(f"{name}/train.npz", f"{name}/test.npz", f"{name}/model.py", f"runs/{name}.py")
    stdout = run_cli("init")[1]
    settings = load_config(None, None)
    assert settings["holdout"].samefile(f"{name}/test.npz")
    assert Path(settings["generator"].removesuffix(":Generator")).samefile(f"{name}/model.py")
    assert "\x1b" not in stdout


def test_init_skips_path_that_is_not_utf8():
    create_files(os.fsdecode(b"caf\xe9/model.py"))
    assert not initialize_config().settings
    assert "not UTF-8" in " ".join(Path("ganaudit.toml").read_text().replace("#", "").split())


@given(st.text())
def test_format_setting_round_trips_any_text(text):
    assert tomllib.loads(format_setting("group", text)) == {"group": text}


@pytest.mark.parametrize("config", ["ganaudit.toml", "project/ganaudit.toml"])
def test_tilde_in_generator_expands_to_home_directory_for_any_config_path(config, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    Path(config).parent.mkdir(exist_ok=True)
    Path(config).write_text('generator = "~/code/model.py:Generator"')
    assert load_config(config)["generator"] == "/home/user/code/model.py:Generator"
