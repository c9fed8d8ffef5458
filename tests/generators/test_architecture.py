import pytest
import torch

from ganaudit.generators.builtin import BUILTIN_GENERATORS, DCGAN, BuiltinGenerator
from ganaudit.runtime.errors import CheckpointError
from tests.generators import networks
from tests.generators.helpers import (
    DISCRIMINATOR_STATE,
    create_state_dict,
    open_runs,
    write_checkpoint,
)


def test_mismatched_ema_weights_raise_instead_of_falling_back_to_raw_weights():
    write_checkpoint(
        "G.pt",
        {"G": create_state_dict(), "G_ema": {**create_state_dict(1), "decay": torch.ones(1)}},
    )
    with pytest.raises(CheckpointError, match="G_ema"):
        open_runs()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"9.weight": torch.zeros(1)}, r"has 1 tensors that Flat lacks \(first: 9.weight\)"),
        ({"0.bias": None}, r"lacks 1 of Flat's tensors \(first: 0.bias\)"),
        ({"0.bias": torch.zeros(3)}, r"0.bias with shape \(3,\), where Flat has \(64,\)"),
    ],
)
def test_partially_matching_state_dict_error_names_the_key(overrides, message):
    write_checkpoint("G.pt", {**create_state_dict(), **overrides})
    with pytest.raises(CheckpointError, match=message):
        open_runs()


def test_ema_weights_are_preferred_under_any_prefix():
    ema_state_dict = {f"module.{key}": value for key, value in create_state_dict(1).items()}
    ema_state_dict["n_averaged"] = torch.tensor(9)
    write_checkpoint(
        "last.ckpt",
        {
            "step": 5,
            "nets": {"G": create_state_dict(0), "G_ema": ema_state_dict, "D": DISCRIMINATOR_STATE},
        },
    )
    [run] = open_runs().runs
    assert torch.equal(run.content[0].weight, create_state_dict(1)["0.weight"])
    assert "averaged (EMA) weights" in run.notes


@pytest.mark.parametrize("spec", ["dcgan", None])
def test_builtin_dcgan_infers_its_layer_widths(spec):
    write_checkpoint("netG_epoch_0.pth", DCGAN(latent=7, width=4, channels=1).state_dict())
    run_set = open_runs(generator=spec, output_range="-1:1")
    assert run_set.size == (64, 64)
    assert "normal latents of shape 7x1x1" in run_set.runs[0].notes


def test_unknown_architecture_requires_generator_option():
    write_checkpoint("G.pt", create_state_dict())
    with pytest.raises(CheckpointError, match=r"--generator file\.py:Name"):
        open_runs(generator=None)


@pytest.mark.parametrize(("spec", "note"), [("flat", "flat"), (None, "recognised as flat")])
def test_registered_builtin_is_selected_by_name_or_by_its_tensors(monkeypatch, spec, note):
    builtin = BuiltinGenerator(
        name="flat",
        create_builder=lambda options: lambda state_dict: networks.Flat(),
        matches_state_dict=lambda tensors: "0.weight" in tensors,
    )
    monkeypatch.setitem(BUILTIN_GENERATORS, builtin.name, builtin)
    write_checkpoint("G.pt", create_state_dict())
    assert open_runs(generator=spec).runs[0].notes[0] == note
