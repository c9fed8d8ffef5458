from pathlib import Path

import numpy as np
import pytest

from ganaudit.data.dataset import compute_pixel_digest
from ganaudit.generators.builtin import DCGAN
from ganaudit.generators.sampling import GeneratorSampler, has_user_code
from tests.generators.helpers import create_state_dict, get_only_stream, open_runs, write_checkpoint
from tests.generators.test_onnx import LATENT_INPUT, LINEAR_NODES, create_kernel
from tests.generators.training_projects import write_onnx_graph
from tests.samples import read_all_pixels

MODEL = """
import numpy, torch

class RareBranch(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, 64), torch.nn.Tanh())

    def forward(self, z):
        images, rare = super().forward(z), z[:, 0] > 2.3
        if rare.any():
            images[rare] = float(numpy.loadtxt("table.txt"))
        return images
"""
DCGAN_SUBCLASS = """
from ganaudit.generators.builtin import DCGAN

class Subclass(DCGAN):
    def __init__(self):
        super().__init__(latent=4, width=2, channels=1)
"""


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path / "cache"))


def get_pixel_digests(stream):
    """Return the digests that an audit uses as cache keys."""
    return [digest for shard in stream.iter_shards() for digest in shard.digests]


def test_user_code_samples_are_never_served_from_the_cache():
    def open_stream():
        return get_only_stream(open_runs(generator="model.py:RareBranch", output_range="-1:1"))

    write_checkpoint("G.pt", create_state_dict())
    Path("model.py").write_text(MODEL)
    np.savetxt("table.txt", [0.5])
    earlier_digests = get_pixel_digests(open_stream())
    np.savetxt("table.txt", [-0.5])
    actual = [*map(compute_pixel_digest, read_all_pixels(open_stream()))]
    assert (actual[:32] == earlier_digests[:32], actual == earlier_digests) == (True, False)
    assert get_pixel_digests(open_stream()) == actual


def test_onnx_samples_are_regenerated_only_after_a_change(monkeypatch):
    generated_blocks, generate_block = set(), GeneratorSampler.generate_block
    monkeypatch.setattr(
        GeneratorSampler,
        "generate_block",
        lambda self, index: generated_blocks.add(index) or generate_block(self, index),
    )

    def sample_and_count_blocks(**options):
        generated_blocks.clear()
        return get_pixel_digests(get_only_stream(open_runs(None, **options))), len(generated_blocks)

    write_onnx_graph("G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel())
    digests, block_count = sample_and_count_blocks()
    assert (block_count, sample_and_count_blocks()) == (13, (digests, 1))
    assert sample_and_count_blocks(output_range="-1:1.1")[1] == block_count
    assert sample_and_count_blocks(sampling_seed=1)[1] == block_count
    write_onnx_graph("G.onnx", LINEAR_NODES, LATENT_INPUT, kernel=create_kernel(1))
    assert sample_and_count_blocks()[1] == block_count


def test_subclass_of_a_builtin_network_counts_as_user_code():
    write_checkpoint("G.pt", DCGAN(latent=4, width=2, channels=1).state_dict())
    Path("model.py").write_text(DCGAN_SUBCLASS)
    [builtin_run] = open_runs(generator="dcgan").runs
    [subclass_run] = open_runs(generator="model.py:Subclass").runs
    assert (has_user_code(builtin_run), has_user_code(subclass_run)) == (False, True)
