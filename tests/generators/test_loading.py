import collections
import enum
import os
import pickle
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ganaudit.checkpoints.naming import AMBIGUOUS_SUFFIXES, WEIGHT_SUFFIXES
from ganaudit.checkpoints.weights import extract_contents, load_restricted_checkpoint
from ganaudit.data import source
from ganaudit.generators.user_code import import_file
from ganaudit.runtime.errors import CheckpointError
from tests.generators import networks
from tests.generators.helpers import create_state_dict, get_only_stream, open_runs, write_checkpoint
from tests.samples import read_all_pixels

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*[Pp]ickle protocol")


class Settings(dict):
    def __setitem__(self, key, value):
        vars(self)[key] = value
        super().__setitem__(key, value)


@dataclass(slots=True)
class Slotted:
    value: object


class Loss(enum.Enum):
    HINGE = 1


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def create_marker_file():
    Path("executed").touch()


def create_flat_network():
    network = networks.Flat()
    network.load_state_dict(create_state_dict())
    return network


def save_checkpoint(name, content, save_function):
    path = write_checkpoint(name, {})
    save_function(content, path)
    return path


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_plain_pickle(content, path):
    path.write_bytes(pickle.dumps(content))


def with_cuda_location(save_function):
    def save_from_cuda(content, path):
        with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
            save_function(content, path)

    return save_from_cuda


def save_torchscript(network, path):
    torch.jit._trace.trace(network, torch.zeros(2, 8)).save(path)


def save_exported_program(network, path):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(network, (torch.zeros(5, 8),)), file)


def matches_flat_network(run_set):
    z = torch.randn(7, 8)
    images = get_only_stream(run_set).sampler.call(z, np.zeros(7, int))
    return torch.allclose(images, create_flat_network()(z), atol=5e-3)


@pytest.mark.parametrize(
    "save_function",
    [torch.save, save_legacy, with_cuda_location(torch.save), with_cuda_location(save_legacy)],
)
@pytest.mark.parametrize("precision", [torch.float16, torch.float32, torch.float64])
def test_any_file_format_device_and_precision_loads(save_function, precision):
    state = {
        f"G.module._orig_mod.{key}": tensor.to(precision)
        for key, tensor in create_state_dict().items()
    }
    save_checkpoint("G.pt", {"state": state, "settings": Settings(rate=1)}, save_function)
    assert matches_flat_network(open_runs())


@given(st.lists(st.sampled_from([torch.bool, torch.bfloat16, torch.int32, torch.float64])))
def test_legacy_file_preserves_tensors_and_views(dtypes):
    tensors = [torch.arange(12 + number).to(dtype) for number, dtype in enumerate(dtypes)]
    checkpoint = {
        "whole": tensors,
        "views": [tensor[3:11:2] for tensor in tensors],
        "others": (1, 2.5),
    }
    torch.testing.assert_close(
        load_restricted_checkpoint(save_checkpoint("G.pt", checkpoint, save_legacy)),
        checkpoint,
        rtol=0,
        atol=0,
    )


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(("dtype", "trust_code"), [(torch.qint8, False), (torch.quint4x2, True)])
def test_legacy_file_with_quantized_storage_loads(dtype, trust_code):
    packed = torch.quantize_per_tensor(torch.ones(4), 1, 0, dtype)
    save_checkpoint("G.pt", {"G": create_state_dict(), "packed": packed}, save_legacy)
    assert matches_flat_network(open_runs(trust_code=trust_code))


@pytest.mark.parametrize("end", [200, -4])
def test_truncated_legacy_file_is_rejected(end):
    path = save_checkpoint("G.pt", create_state_dict(), save_legacy)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(CheckpointError, match="truncated"):
        open_runs()


def create_settings(pairs):
    settings = Settings()
    for key, value in pairs.items():
        settings[key] = value
    settings["parent"] = settings
    return settings


@given(
    st.recursive(
        st.sampled_from(
            [1, b"x", Path("a"), Loss.HINGE, {Loss.HINGE: 2}, np.eye(2), int, nn.ReLU()]
        ),
        lambda children: (
            st.builds(Slotted, children)
            | st.lists(children).map(collections.deque)
            | st.dictionaries(st.sampled_from(["size", "rate"]), children).map(create_settings)
            | st.builds(lambda value: collections.defaultdict(list, key=value), children)
        ),
        max_leaves=6,
    )
)
def test_config_objects_add_no_tensors_or_models(config):
    contents = extract_contents(
        load_restricted_checkpoint(
            write_checkpoint("G.pt", {"config": config, "G": create_state_dict()})
        )
    )
    assert (list(contents.tensors), contents.models) == (["G.0.weight", "G.0.bias"], {})


def test_weights_load_from_inside_a_config_or_tuple():
    write_checkpoint(
        "G.pt",
        create_settings({"networks": (create_state_dict(), {"discriminator": torch.zeros(1)})}),
    )
    assert matches_flat_network(open_runs())


def test_lazy_layers_take_their_shapes_from_the_file():
    write_checkpoint("G.pt", create_state_dict())
    assert matches_flat_network(open_runs("Lazy"))


def test_pickled_function_is_not_called():
    write_checkpoint("G.pt", {"G": create_state_dict(), "config": PickledCall(create_marker_file)})
    assert matches_flat_network(open_runs())
    assert not Path("executed").exists()


@pytest.mark.parametrize("save_function", [torch.save, save_legacy, save_plain_pickle])
@pytest.mark.parametrize("suffix", [*WEIGHT_SUFFIXES, *AMBIGUOUS_SUFFIXES, ".npy", ".npz", ".zip"])
def test_forbidden_global_is_rejected_without_running_for_any_suffix(suffix, save_function):
    save_checkpoint(
        f"G{suffix}",
        {**create_state_dict(), "config": PickledCall(os.mkdir, "executed")},
        save_function,
    )
    with pytest.raises(CheckpointError):
        open_runs()
    assert not Path("executed").exists()


def test_forbidden_global_runs_with_trust_code():
    write_checkpoint("G.pt", {**create_state_dict(), "config": PickledCall(os.mkdir, "executed")})
    with pytest.raises(
        CheckpointError, match=r"calls \w+\.mkdir, which could run code.*--trust-code"
    ):
        open_runs()
    assert "opened with --trust-code" in open_runs(trust_code=True).runs[0].notes
    assert Path("executed").exists()


@pytest.mark.parametrize(
    ("name", "save_function"),
    [
        ("G.pt", torch.save),
        ("G.pth", save_legacy),
        ("G.pt", lambda network, path: torch.save(nn.DataParallel(network.half()), path)),
        ("G.pkl", with_cuda_location(save_plain_pickle)),
        ("G.pt", save_torchscript),
        ("G.pt2", save_exported_program),
    ],
)
def test_file_with_its_own_network_requires_only_trust_code(name, save_function):
    save_checkpoint(name, create_flat_network(), save_function)
    with pytest.raises(CheckpointError, match=r"could run code.*--trust-code"):
        open_runs(None)
    assert matches_flat_network(open_runs(None, trust_code=True))


def test_raw_weights_do_not_replace_a_whole_ema_model():
    write_checkpoint(
        "G.pt", {"G": create_state_dict(1), "G_ema": create_flat_network(), "D": nn.Linear(64, 1)}
    )
    with pytest.raises(CheckpointError, match="whole model"):
        open_runs()
    assert matches_flat_network(open_runs(trust_code=True))


def test_unused_ema_parameter_list_is_noted():
    write_checkpoint(
        "G.pt",
        {"G": create_state_dict(), "ema": {"shadow_params": list(create_state_dict(1).values())}},
    )
    assert "not the averaged weights beside them (ema.shadow_params.0)" in open_runs().runs[0].notes


def test_main_module_class_is_resolved_from_generator_option(monkeypatch):
    script = import_file(Path(networks.__file__))
    script.Flat.__module__ = "__main__"
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "Flat", script.Flat, raising=False)
        write_checkpoint("G.pt", script.Flat())
    with pytest.raises(CheckpointError, match=r"--generator file\.py:Name"):
        open_runs(None, trust_code=True)
    assert "a whole Flat" in open_runs(trust_code=True).runs[0].notes


def test_adapter_overrides_forward_of_a_whole_model():
    write_checkpoint("G.pt", create_flat_network())
    options = {"trust_code": True, "output_range": "-3:3"}
    adapted, original = open_runs("ScaledOutput", **options), open_runs(None, **options)
    assert (
        read_all_pixels(get_only_stream(adapted)).std()
        > 2.9 * read_all_pixels(get_only_stream(original)).std()
    )


def test_layers_named_like_ema_counters_must_match():
    write_checkpoint("G.pt", networks.WithStepsLayers(2).state_dict())
    with pytest.raises(CheckpointError, match=r"WithStepsLayers lacks \(first: steps\.1\.weight"):
        open_runs("WithStepsLayers")


def test_file_over_compression_ratio_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(source, "ALWAYS_ALLOWED_UNCOMPRESSED_BYTES", 2**20)
    with zipfile.ZipFile(write_checkpoint("G.pt", {}), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("G/data.pkl", bytes(2**21))
    with pytest.raises(CheckpointError, match="compression ratio limit of 200"):
        open_runs()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:900], "cannot be read as weights"),
        (lambda content: b"", "is empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_corrupt_file_error_names_the_file(corrupt, message):
    path = write_checkpoint("G.pt", create_state_dict())
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"G\.pt.*{message}"):
        open_runs()
