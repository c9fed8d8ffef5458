from pathlib import Path

import numpy as np
import onnx
import pytest

from ganaudit.runtime.errors import CheckpointError
from tests.generators.helpers import create_state_dict, get_only_stream, open_runs, write_checkpoint
from tests.generators.training_projects import write_onnx_graph
from tests.samples import read_all_pixels

LATENT_INPUT = {"z": ("FLOAT", ["n", 8])}
LINEAR_NODES = [("MatMul", "z kernel", "a"), ("Tanh", "a", "image")]


def create_kernel(seed=0):
    return np.random.default_rng(seed).standard_normal((8, 64), np.float32)


def generate_images(**options):
    return read_all_pixels(get_only_stream(open_runs(None, **options)))


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_fixed_batch_size_changes_no_sample(batch_size):
    write_onnx_graph("G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    expected = generate_images()
    write_onnx_graph(
        "G.onnx", LINEAR_NODES, {"z": ("FLOAT", [batch_size, 8])}, kernel=create_kernel()
    )
    assert np.abs(generate_images().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "options"),
    [
        ("input_2", "INT32", ["n", 1], {}),
        ("label", "FLOAT", ["n", 1], {}),
        ("class", "FLOAT", ["n", 2], {}),
        ("input_2", "FLOAT", ["n", 2], {"conditioning": "one-hot"}),
    ],
)
def test_class_input_receives_the_real_classes(name, dtype, shape, options):
    """The graph generates white images for dogs."""
    nodes = [("Cast", name, "a", {"to": onnx.TensorProto.FLOAT}), ("MatMul", "a dog_weights", "b")]
    nodes += [("MatMul", "z kernel", "c"), ("Add", "b c", "image")]
    dog_weights = np.eye(2, dtype=np.float32)[-shape[1] :, 1:]
    write_onnx_graph(
        "G.onnx",
        nodes,
        LATENT_INPUT | {name: (dtype, shape)},
        kernel=create_kernel() / 99,
        dog_weights=dog_weights,
    )
    stream = get_only_stream(open_runs(None, output_range="0:1", **options))
    assert np.array_equal(
        read_all_pixels(stream).mean(axis=(1, 2, 3)) > 128, stream.labels == "dog"
    )
    assert set(stream.labels) == {"cat", "dog"}


def test_ambiguous_second_input_is_not_read_as_a_class():
    write_onnx_graph(
        "G.onnx",
        LINEAR_NODES,
        LATENT_INPUT | {"extra": ("FLOAT", ["n", 2])},
        kernel=create_kernel(),
    )
    with pytest.raises(CheckpointError, match=r"z \(Nx8\) and extra \(Nx2\).*--conditioning"):
        generate_images()


@pytest.mark.parametrize("batch_size", ["n", 1])
@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_graph_noise_depends_only_on_the_sample_index(seed, batch_size):
    nodes = [("RandomNormalLike", "z", "e", seed), ("MatMul", "e kernel", "a"), LINEAR_NODES[1]]
    write_onnx_graph("G.onnx", nodes, {"z": ("FLOAT", [batch_size, 8])}, kernel=create_kernel())
    all_images, indices = generate_images(), np.array([399, 5, 70])
    assert np.array_equal(
        get_only_stream(open_runs(None)).read_images(indices), all_images[indices]
    )
    assert len(np.unique(all_images, axis=0)) == 400


def test_default_external_data_is_loaded_and_hashed():
    path, digests = "runs/G.onnx", set()
    for seed in (0, 1):
        write_onnx_graph("G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel(seed))
        all_images = generate_images()
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="G.onnx.data")
        assert np.array_equal(generate_images(), all_images)
        digests.add(open_runs(None).runs[0].digest)
        Path("runs/G.onnx.data").unlink()
    assert len(digests) == 2


def test_external_data_in_another_file_is_rejected():
    write_onnx_graph("G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    path = "runs/G.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="other.data")
    with pytest.raises(CheckpointError, match="checkpoint digest does not cover"):
        generate_images()
    onnx.save(onnx.load(path), path)
    assert len(generate_images()) == 400


def test_graph_weights_are_deduplicated_and_checked():
    write_onnx_graph("a.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    write_onnx_graph("b.onnx", LINEAR_NODES, {"z": ("FLOAT", [1, 8])}, kernel=create_kernel())
    write_onnx_graph(
        "c.onnx",
        LINEAR_NODES,
        LATENT_INPUT,
        kernel=np.where(create_kernel(1) > 2, np.nan, create_kernel(1)),
    )
    runs = open_runs(None).runs
    assert [(run.name, bool(run.non_finite)) for run in runs] == [("a", False), ("c", True)]
    write_onnx_graph(
        "b.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel() + create_kernel(2) / 2
    )
    with pytest.raises(CheckpointError, match="correlated"):
        open_runs(None)


def test_export_is_not_counted_as_another_seed():
    write_checkpoint("seed0/G.pt", create_state_dict())
    write_onnx_graph("seed0/G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    write_onnx_graph("release.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    assert [run.path for run in open_runs().runs] == [Path("seed0/G.pt")]
    write_onnx_graph("export/G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    with pytest.raises(CheckpointError, match="a network and its export"):
        open_runs()


def test_discriminator_graph_is_ignored_by_name():
    for seed, name in enumerate(["gan_2d.onnx", "netD.onnx"]):
        write_onnx_graph(name, LINEAR_NODES, LATENT_INPUT, kernel=create_kernel(seed))
    run_set = open_runs(None)
    assert (list(run_set.streams), run_set.notes) == (
        ["gan_2d"],
        ["Not runs, so ignored: netD.onnx."],
    )
