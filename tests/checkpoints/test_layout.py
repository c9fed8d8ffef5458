"""Grouping weights files into runs and snapshots."""

import pickle
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ganaudit.runtime.errors import CheckpointError
from tests.generators.helpers import (
    DISCRIMINATOR_STATE,
    create_state_dict,
    open_runs,
    write_checkpoint,
)
from tests.samples import load_fashion_mnist, save_image_directory, save_npz


def write_and_select_runs(*names, **options):
    for seed, name in enumerate(names):
        write_checkpoint(name, create_state_dict(seed))
    return [run.path.as_posix() for run in open_runs(**options).runs]


@pytest.mark.parametrize(
    "names",
    [
        [f"netG_epoch_{epoch}.pth" for epoch in range(20)],
        ["epoch=9-step=500.ckpt", "epoch=10-step=550.ckpt"],
        ["epoch=3-val_fid=41.20.ckpt", "epoch=4-val_fid=44.07.ckpt"],
        ["010000.pt", "090000.pt", "100000.pt", "110000.pt"],
        ["best_FID-Full-50k_fid_iter_4000.pth", "iter_5000.pth"],
        ["BigGAN_C10_seed0_ema/G.pth", "BigGAN_C10_seed0_ema/G_ema.pth"],
        ["G_epoch_9.pt", "G_last.pt", "G_ema.pt"],
        ["seed0/checkpoints/G_epoch_9.pt", "seed0/G_final.pt"],
        ["G_epoch_9.pt", "G_best.pt", "G_final.pt"],
        ["G_best.pt", "G_epoch_9.pt"],
        ["G_step_900.pt", "G_step_10k.pt"],
        ["G_5_epochs.pt", "G_10_epochs.pt"],
        ["G.pth", "G_ema.pth"],
        ["best_config/G_epoch_1.pt", "best_config/G_epoch_2.pth"],
        ["seed0/500/G.pt", "seed0/1000/G.pt"],
        ["one/model_9.pt", "one/model_10.pt"],
        ["checkpoint-500/G.pt", "checkpoint-1000/G.pt"],
        ["seed0/epoch9/G.pt", "seed0/epoch10/G.pt"],
        ["G_epoch_9.pkl", "G_epoch_10.pkl"],
        ["pytorch_model.bin", "model.pt"],
        ["G.pt", "G_ema.pkl"],
        ["checkpoint_9.tar", "checkpoint_10.tar"],
    ],
)
def test_snapshots_of_one_training_are_one_run_and_the_last_is_selected(names):
    assert write_and_select_runs(*names) == [names[-1]]


@pytest.mark.parametrize(
    "names",
    [
        ["seed0.pt", "seed1.pt", "seed100.pt"],
        ["1/G.pth", "2/G.pth", "42/G.pth"],
        ["a.pt", "b.pt", "d.pt"],
        ["G_seed1_epoch9.pt", "G_seed2_epoch8.pt"],
        ["sweep/seed0/G.pt", "sweep/seed1/G.pt"],
        ["logs/version_0/last.ckpt", "logs/version_1/last.ckpt"],
        ["00000-gan-gpus8/G.pt", "00001-gan-gpus8/G.pt"],
        ["lr1e-3/G.pt", "lr1e-4/G.pt"],
        ["a.pt", "b.pth.tar"],
        ["gan-batch100/G.pt", "gan-batch200/G.pt"],
        ["all/00000-a-kimg900/G_100.pt", "all/00001-a-kimg900/G_200.pt"],
        ["seed0/G.pt", "seed1/G.pkl"],
    ],
)
def test_separate_trainings_are_separate_runs(names):
    assert write_and_select_runs(*names) == names


@pytest.mark.parametrize(
    "names",
    [
        ["G_1.pt", "G_2.pt"],
        ["1000/G.pt", "2000/G.pt"],
        ["G_epoch1_at_1931.pt", "G_epoch2_at_1942.pt"],
        ["sweep/0/G.pt", "sweep/1/G.pt"],
        ["G_s1000.pt", "G_s2000.pt"],
        ["one/small.pt", "one/large.pt"],
        ["models/hinge/model_10.pt", "models/wgan/model_12.pt"],
    ],
)
def test_ambiguous_layout_error_lists_the_files(names):
    with pytest.raises(CheckpointError, match="is ambiguous") as error:
        write_and_select_runs(*names)
    assert all(name in str(error.value) for name in names)


@pytest.mark.parametrize(
    "names",
    [
        ["001024/G.pt", "002048/G.pt"],
        ["G.pt", "G_backup.pt"],
        ["seed0/G.pt", "seed0_resumed/G.pt"],
        ["version_0/checkpoints/last.ckpt", "version_1/checkpoints/last.ckpt"],
        ["seed0/logs/version_0/last.ckpt", "seed0/logs/version_1/last.ckpt"],
    ],
)
def test_correlated_weights_are_rejected_unless_seeds_are_declared(names):
    later_snapshot = {
        key: value + create_state_dict(1)[key] / 2 for key, value in create_state_dict().items()
    }
    write_checkpoint(names[0], create_state_dict())
    write_checkpoint(names[1], later_snapshot)
    with pytest.raises(CheckpointError, match="snapshots of one run, or fine-tunes"):
        open_runs()
    Path("runs").rename("elsewhere")
    write_checkpoint("seed0.pt", create_state_dict())
    write_checkpoint("seed1.pt", later_snapshot)
    write_checkpoint("seed2.pt", create_state_dict(2))
    declared_seed_notes = [
        [note for note in run.notes if "declared" in note] for run in open_runs().runs
    ]
    assert declared_seed_notes == [
        [],
        ["correlated with seed0 (0.89), so its seed is declared, not verified"],
        [],
    ]


def test_auxiliary_files_and_images_next_to_weights_are_ignored():
    write_checkpoint(
        "seed0/G.pt", {"G": create_state_dict(), "fid": np.float64(3), "args": Namespace(rate=0.1)}
    )
    write_checkpoint("seed0/fixed_z.pt", torch.zeros(4, 8))
    write_checkpoint("seed0/losses.pt", [Path("an object")])
    save_image_directory("runs/generated", load_fashion_mnist("train", slice(120))[0])
    assert [run.name for run in open_runs().runs] == ["seed0"]


@pytest.mark.parametrize("name", ["seed1_loss0.4.pt", "hinge_loss/G.pt"])
def test_generator_with_mismatched_shape_is_not_ignored(name):
    write_checkpoint(name, {**create_state_dict(1), "0.bias": torch.zeros(3)})
    with pytest.raises(CheckpointError, match="with shape"):
        write_and_select_runs("seed0.pt")


def test_seed_with_only_previews_is_rejected():
    save_image_directory("runs/seed1/samples", load_fashion_mnist("train", slice(8))[0])
    with pytest.raises(CheckpointError, match="seed1 is named as a seed"):
        write_and_select_runs("seed0/G.pt")


@pytest.mark.parametrize("parent", ["", "sweep/"])
def test_empty_seed_directory_is_rejected_at_any_depth(parent):
    Path(f"runs/{parent}seed1").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="seed1 is named as a seed"):
        write_and_select_runs(f"{parent}seed0/G.pt")


def test_lightning_version_without_checkpoints_is_ignored():
    Path("runs/version_0").mkdir(parents=True)
    Path("runs/version_0/hparams.yaml").write_text("{}")
    assert write_and_select_runs("version_1/last.ckpt") == ["version_1/last.ckpt"]


def test_samples_of_a_generator_are_not_counted_as_seeds():
    write_checkpoint("seed0.pt", create_state_dict())
    save_npz("runs/samples_seed_00.npz", load_fashion_mnist("train", slice(10))[0])
    assert [run.name for run in open_runs().runs] == ["seed0"]
    Path("runs/seed0.pt").rename("runs/G.pt")
    with pytest.raises(CheckpointError, match=r"a separate run, or samples of G\.pt"):
        open_runs()


def test_snapshot_option_selects_a_step():
    names = ["seed0/G_epoch_3.pt", "seed0/G_epoch_4.pt"]
    write_checkpoint("seed0/fixed_z.pt", torch.zeros(4, 8))
    assert write_and_select_runs(*names, snapshot=3) == names[:1]
    with pytest.raises(CheckpointError, match="no snapshot 7"):
        write_and_select_runs(*names, snapshot=7)


def test_duplicates_count_once_in_any_format_or_precision():
    for seed in range(4):
        write_checkpoint(f"seed{seed}.pt", create_state_dict())
    save_file(
        {key: value.half() for key, value in create_state_dict().items()}, "runs/seed4.safetensors"
    )
    run_set = open_runs()
    assert len(run_set.runs) == 1
    assert "seed4 equals seed0, so they count once." in run_set.notes


def test_discriminators_optimisers_and_previews_are_ignored_and_listed():
    write_checkpoint("seed0/netD_epoch_1.pth", DISCRIMINATOR_STATE)
    write_checkpoint("seed0/optimizer.pt", {"state": {}})
    save_image_directory("runs/seed0/samples", load_fashion_mnist("train", slice(3))[0])
    save_image_directory("runs/samples", load_fashion_mnist("train", slice(3))[0])
    assert write_and_select_runs("seed0/netG_epoch_1.pth") == ["seed0/netG_epoch_1.pth"]
    ignored = "images in samples, images in seed0, seed0/netD_epoch_1.pth and seed0/optimizer.pt"
    assert open_runs().notes == [f"Not runs, so ignored: {ignored}."]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_empty_discriminator_is_ignored_and_empty_generator_is_rejected(suffix):
    write_checkpoint(f"seed0/D{suffix}", {}).write_bytes(b"")
    assert write_and_select_runs("seed0/G.pt") == ["seed0/G.pt"]
    write_checkpoint(f"seed1/G{suffix}", {}).write_bytes(b"")
    with pytest.raises(CheckpointError, match="is empty"):
        open_runs()


def test_seed_with_only_a_discriminator_is_rejected():
    write_checkpoint("seed1/D.pt", DISCRIMINATOR_STATE)
    with pytest.raises(CheckpointError, match="seed1"):
        write_and_select_runs("seed0/G.pt")


def test_unsupported_export_sources_and_pickled_logs_are_ignored():
    for name in ["saved_model/saved_model.pb", "cache/features.pkl"]:
        write_checkpoint(name, {}).write_bytes(b"-")
    write_checkpoint("train_hist.pkl", {}).write_bytes(pickle.dumps([torch.ones(1)]))
    assert write_and_select_runs("generator_param.pkl") == ["generator_param.pkl"]


@pytest.mark.parametrize("directories", [["seed0", "seed1"], ["a", "b"]])
def test_seed_in_an_unsupported_format_is_rejected(directories):
    write_checkpoint(f"{directories[1]}/G.h5", create_state_dict(1))
    with pytest.raises(CheckpointError, match=r"G\.h5 is not in a supported format"):
        write_and_select_runs(f"{directories[0]}/G.pt")
