"""Runs that are given as pre-generated samples."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ganaudit.runtime.errors import CheckpointError
from tests.generators.helpers import get_only_stream, open_runs, write_checkpoint
from tests.generators.networks import Configurable
from tests.samples import load_fashion_mnist, save_image, save_image_directory, save_npz


def test_pregenerated_runs_are_arrays_or_directories():
    images = load_fashion_mnist("train", slice(30))[0]
    save_npz("runs/seed0.npz", images[:10])
    save_image_directory("runs/seed1/cat", images[10:20])
    save_npz("runs/seed2/samples.npz", images[20:])
    save_npz("runs/seed3.npz", images[:10][::-1])
    assert [run.name for run in open_runs().runs] == ["seed0", "seed1", "seed2"]


def test_class_directories_are_one_run():
    save_image_directory("runs", load_fashion_mnist("train", slice(10))[0], ["cat", "dog"] * 5)
    Path("runs/scores.pkl").write_bytes(b"-")
    [stream] = open_runs().streams.values()
    assert sorted(stream.labels) == ["cat"] * 5 + ["dog"] * 5


def test_code_logs_and_statistics_among_samples_are_not_runs():
    write_samples("seed0", "wandb/run-20260101_120000-a1b2/files/media/images", "src/docs")
    shutil.make_archive("runs/code", "zip", "runs/src")
    np.savez("runs/fid_stats.npz", mu=np.zeros(2), sigma=np.eye(2))
    np.save("runs/seed0/latents.npy", np.zeros((10, 100)))
    run_set = open_runs()
    assert len(get_only_stream(run_set)) == 10
    assert all(name in run_set.notes[0] for name in ["code.zip", "wandb", "fid_stats", "latents"])


def write_samples(*directories, restart_numbering=True):
    """Write ten distinct samples into each directory."""
    for directory_index, directory in enumerate(directories):
        start = 10 * directory_index
        images = load_fashion_mnist("train", slice(start, start + 10))[0]
        for file_number, image in enumerate(images, 0 if restart_numbering else start):
            save_image(f"runs/{directory}/{file_number}.png", image)


@pytest.mark.parametrize(
    "directories",
    [
        ["out/a", "out/b"],
        ["out/cat/a", "out/cat/b"],
        ["out/00000", "out/01000"],
        ["seed0/real", "seed0/fake"],
        ["seed0/500", "seed0/1000"],
        ["seed0/samples", "seed0/plots"],
        ["seed0/psi0.5", "seed0/psi1.0"],
    ],
)
def test_ambiguous_sample_directories_are_not_pooled(directories):
    write_samples(*directories)
    with pytest.raises(CheckpointError, match="separate sets of images, or shards of one run"):
        open_runs()


def test_numeric_directories_are_classes_only_if_complete_or_in_a_seed():
    write_samples("out/0", "out/1")
    assert len(open_runs(labels=np.arange(40) % 2).runs) == 1
    with pytest.raises(CheckpointError, match="is ambiguous"):
        open_runs(labels=np.arange(40) % 10)
    Path("runs/out").rename("runs/seed0")
    assert len(open_runs(labels=np.arange(40) % 10).runs) == 1


@pytest.mark.parametrize(
    "directories",
    [["out/Cat", "out/Dog"], ["out/00000", "out/00001"], ["out/rank0", "out/rank1"]],
)
def test_class_and_shard_directories_are_pooled(directories):
    write_samples(*directories, restart_numbering=False)
    assert len(get_only_stream(open_runs())) == 20


def move_into_archive(archive, *directories):
    Path("packing").mkdir()
    for directory in directories:
        shutil.move(f"runs/{directory}", "packing")
    shutil.make_archive(f"runs/{Path(archive).with_suffix('')}", archive[-3:], "packing")
    shutil.rmtree("packing")


def test_sample_archives_are_distinguished_from_zipped_weights():
    write_samples("a", "b")
    move_into_archive("seed0.zip", "a")
    move_into_archive("seed1.tar", "b")
    write_checkpoint("seed2.pth.tar", Configurable(28).state_dict())
    runs = [
        (run.name, run.kind) for run in open_runs("Configurable", generator_args="side=28").runs
    ]
    assert runs == [("seed0", "samples"), ("seed1", "samples"), ("seed2.pth", "weights")]


def test_seeds_in_one_archive_are_not_pooled():
    write_samples("seed0", "seed1")
    move_into_archive("run1.zip", "seed0", "seed1")
    with pytest.raises(CheckpointError, match="its directories seed0 and seed1"):
        open_runs()


def test_numbered_archives_are_shards_and_not_snapshots():
    write_samples("a", "b")
    move_into_archive("seed0/000.tar", "a")
    move_into_archive("seed0/001.tar", "b")
    assert len(get_only_stream(open_runs())) == 20
    for shard_index in (0, 1):
        save_npz(
            f"runs/seed1/samples_{shard_index}.npz",
            load_fashion_mnist("train", slice(shard_index, 20, 2))[0],
        )
    with pytest.raises(CheckpointError, match="shards of one set of samples, or separate sets"):
        open_runs()


def test_data_reader_error_for_samples_is_a_checkpoint_error():
    save_npz("runs/seed0.npz", load_fashion_mnist("train", slice(10))[0])
    path = Path("runs/seed0.npz")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(CheckpointError, match=r"seed0\.npz"):
        open_runs()
