import numpy as np
import pytest
import torch

from ganaudit.evaluators import pretrained
from ganaudit.evaluators.onnx_graph import GraphBuilder
from ganaudit.evaluators.pretrained import OnnxRunner


@pytest.fixture(autouse=True)
def graph_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GANAUDIT_CACHE", str(tmp_path))
    return tmp_path / "graphs"


def write_doubling_graph(path):
    builder = GraphBuilder()
    builder.save_model(lambda images: builder.add_node("Mul", images, 2.0), [1], path)


@pytest.mark.parametrize("cpu_count", [1, 3])
def test_features_are_ordered_and_batches_are_consumed_lazily(monkeypatch, cpu_count):
    monkeypatch.setattr(pretrained, "get_cpu_count", lambda: cpu_count)
    images = torch.arange(103.0)[:, None]
    batches = iter(images.split(5))
    features = OnnxRunner("key", write_doubling_graph, group_size=2).run_batches(
        batches, len(images)
    )
    first = next(features)
    assert batches.__length_hint__() >= 18
    np.testing.assert_array_equal(np.concatenate([first, *features]), 2 * images)


def test_graph_is_written_once_per_key(graph_directory):
    OnnxRunner("one", write_doubling_graph, 1)
    OnnxRunner("one", lambda path: pytest.fail("written again"), 1)
    OnnxRunner("another", write_doubling_graph, 1)
    assert len(list(graph_directory.glob("*.onnx"))) == 2


def test_corrupted_graph_is_rewritten():
    graph_path = OnnxRunner("key", write_doubling_graph, 1).graph_path
    original = graph_path.read_bytes()
    graph_path.write_bytes(original.replace(np.float32(2).tobytes(), np.float32(3).tobytes()))
    assert graph_path.read_bytes() != original
    assert next(OnnxRunner("key", write_doubling_graph, 1).run_batches([torch.ones(1, 1)], 1)) == 2


def test_small_batch_is_split_across_all_cores(monkeypatch):
    monkeypatch.setattr(pretrained, "get_cpu_count", lambda: 8)
    groups = OnnxRunner("key", write_doubling_graph, group_size=4).run_batches(
        [torch.zeros(16, 1)], 16
    )
    assert list(map(len, groups)) == [2] * 8
