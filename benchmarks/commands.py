"""Every command's wall time, cold and warm: `python -m benchmarks.commands DIRECTORY [NAME...]`.

Cold means an empty cache. The evaluator is `classifier`, so that inference does not dominate. `API`
is the second Python call in one process. Each NAME selects an input size, or a command whose
prerequisites exist in DIRECTORY from an earlier run.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import ganaudit
from benchmarks.scenes import save_scenes


class InputSpec(NamedTuple):
    side: int
    suffix: str
    train_count: int
    holdout_count: int  # also the samples per run; the tuning split has half as many
    zipped: bool = False
    uses_generator: bool = False


INPUTS = {
    "28": InputSpec(28, "png", 6000, 2000, uses_generator=True),
    "256": InputSpec(256, "jpg", 1500, 500, zipped=True),
    "1024": InputSpec(1024, "png", 180, 60),
}
GENERATOR = f"{__file__}:Generator"


class Generator(nn.Sequential):
    """Untrained, with the cost of a small DCGAN."""

    def __init__(self):
        super().__init__(
            nn.Linear(64, 128 * 7 * 7),
            nn.Unflatten(1, (128, 7, 7)),
            *(nn.ReLU(), nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.BatchNorm2d(64)),
            *(nn.ReLU(), nn.ConvTranspose2d(64, 1, 4, 2, 1), nn.Tanh()),
        )
        nn.init.normal_(self[-2].weight, std=0.3)


def create_project(spec):
    """Write the splits, the config, and two runs of two snapshots each; return the settings."""

    def save_images(name, seed, count, labelled=True):
        directory = save_scenes(
            name, seed, count, spec.side, spec.suffix, spec.side == 28, labelled
        )
        if spec.zipped and not Path(f"{name}.zip").exists():
            shutil.make_archive(name, "zip", directory)
            if not labelled:
                shutil.rmtree(directory)
        return f"{name}.zip" if spec.zipped else name

    counts = {
        "train": spec.train_count,
        "holdout": spec.holdout_count,
        "tuning": spec.holdout_count // 2,
    }
    settings = {
        name: save_images(name, seed, count) for seed, (name, count) in enumerate(counts.items())
    }
    settings |= {"evaluator": "classifier"} | (
        {"generator": GENERATOR} if spec.uses_generator else {}
    )
    lines = [f'{key} = "{value}"\n' for key, value in settings.items()]
    Path("ganaudit.toml").write_text(
        "".join(lines) + f"samples = {spec.holdout_count}\nbudget = 99\n"
    )
    for index in range(4 * (not Path("runs").exists())):
        name = f"runs/seed{index // 2}/step_{index % 2 + 1}00"
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if spec.uses_generator:
            torch.manual_seed(index)
            torch.save(Generator().state_dict(), f"{name}.pt")
        else:
            save_images(name, 10 + index, spec.holdout_count, labelled=False)
    return settings


def list_commands(data):
    """Return each command's CLI arguments and its equivalent Python call, if it has one."""
    run = str(next(Path("runs/seed0").glob("step_200*")))
    card, lock = "ganaudit-card", {"lock": "ganaudit.lock"}
    return {
        "lock": ("", None),
        "evaluate": ("runs", lambda: ganaudit.evaluate("runs")),
        "evaluate --dry-run": ("runs", lambda: ganaudit.dry_run("runs")),
        "score": (
            f"--real {data['holdout']} --generated {run} --lock ganaudit.lock",
            lambda: ganaudit.score(data["holdout"], run, **lock),
        ),
        "track": ("runs/seed0", lambda: ganaudit.track("runs/seed0")),
        "selftest": ("", ganaudit.selftest),
        "split": (data["train"], lambda: ganaudit.split(data["train"], out="splits")),
        "gate": (card, lambda: ganaudit.gate(card)),
        "card": (card, None),
        "compare": (f"{card} {card}", lambda: ganaudit.compare(card, card)),
    }


def time_function(function):
    shutil.rmtree("splits", ignore_errors=True)
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def run_command(command_line):
    result = subprocess.run(
        [Path(sys.executable).with_name("ganaudit"), *command_line.split()],
        capture_output=True,
        text=True,
    )
    if result.returncode == 2:
        raise SystemExit(f"ganaudit {command_line}\n{result.stderr}")


def main(directory, *selected_names):
    commands = set(selected_names) - INPUTS.keys()
    for name in [name for name in selected_names if name in INPUTS] or INPUTS:
        (project_directory := Path(directory, name).resolve()).mkdir(parents=True, exist_ok=True)
        os.chdir(project_directory)
        if not commands:
            shutil.rmtree("ganaudit.lock", ignore_errors=True)
        print(f"{INPUTS[name]}\n{'':20}{'cold':>7}{'warm':>7}{'API':>7}")
        for command, (arguments, call) in list_commands(create_project(INPUTS[name])).items():
            if commands and command not in commands:
                continue
            with tempfile.TemporaryDirectory() as cache:
                os.environ["GANAUDIT_CACHE"] = cache
                command_line = f"{command} {arguments}"
                times = [
                    time_function(lambda command_line=command_line: run_command(command_line))
                    for _ in range(2)
                ]
                times += [[time_function(call) for _ in range(2)][-1]] if call else []
            print(f"{command:20}", *(f"{elapsed:6.2f}" for elapsed in times), flush=True)


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()), *sys.argv[2:])
