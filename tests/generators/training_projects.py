"""Write into ./runs the files that each third-party project's training script writes."""

import importlib
import json
import pickle
import re
import tomllib
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional as F

from ganaudit.generators.builtin import DCGAN
from ganaudit.generators.user_code import set_search_directories
from tests.generators import networks
from tests.generators.helpers import write_checkpoint
from tests.samples import ROOT

PROJECTS = Path(__file__).parent / "projects"
CLASS_COUNT = 10
DISCRIMINATOR_STATE = {"linear.weight": torch.zeros(1, 784)}
USER_GENERATOR_OPTIONS = {
    "generator": f"{networks.__file__}:Configurable",
    "generator_args": ["side=28"],
}


@dataclass
class TrainingOutput:
    expected_path: str  # the file that should be audited
    generate_images: Callable  # the project's reference call, from latents and classes
    options: dict


def import_project_module(project, module):
    """Import a project's module, then unload it so that the audit must import it again."""
    set_search_directories([PROJECTS / project])
    imported = importlib.import_module(module)
    set_search_directories([])
    return imported


def write_documented_adapter(heading, project):
    """Write the adapter that the manual shows under `heading`, and return its options."""
    section = (ROOT / "docs/checkpoints.md").read_text().split(f"### {heading}\n")[1]
    adapter, settings = re.findall(r"```(?:python|toml)\n(.*?)```", section, re.DOTALL)[:2]
    assert len([line for line in adapter.splitlines() if line]) <= 10
    Path("adapter.py").write_text(adapter)
    return tomllib.loads(settings) | {"code": PROJECTS / project}


def write_nvlabs_snapshot(name, project="nvlabs", c_dim=0):
    set_search_directories([PROJECTS / project])
    network_class = importlib.import_module("training.networks").Generator
    checkpoint = {"training_set_kwargs": {}, "G": network_class(c_dim), "D": nn.Linear(784, 1)}
    checkpoint |= {"G_ema": network_class(c_dim), "augment_pipe": None}
    Path("runs", name).parent.mkdir(parents=True, exist_ok=True)
    Path("runs", name).write_bytes(pickle.dumps(checkpoint))
    set_search_directories([])
    return checkpoint["G_ema"]


def write_training_options(
    directory, seed=0, resume=None, images=40, data="faces.zip", **extra_fields
):
    kwargs = {"path": data, "max_size": images, "xflip": True}
    fields = {"random_seed": seed, "run_dir": f"out/{directory}", "training_set_kwargs": kwargs}
    fields |= {"resume_pkl": resume} if resume else {}
    Path("runs", directory, "training_options.json").write_text(json.dumps(fields | extra_fields))


def write_onnx_graph(name, nodes, inputs, **weights):
    """Write an ONNX model. `inputs` maps names to (type, shape); the output is named `image`."""
    input_infos = [
        onnx.helper.make_tensor_value_info(key, getattr(onnx.TensorProto, dtype), shape)
        for key, (dtype, shape) in inputs.items()
    ]
    image = onnx.helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, None)
    initializers = [
        onnx.numpy_helper.from_array(np.asarray(values), key) for key, values in weights.items()
    ]
    node_protos = [
        onnx.helper.make_node(op, input_names.split(), [output_name], **dict(*attributes))
        for op, input_names, output_name, *attributes in nodes
    ]
    body = onnx.helper.make_graph(node_protos, "generator", input_infos, [image], initializers)
    opsets = [onnx.helper.make_opsetid("", 18)]
    Path("runs", name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.helper.make_model(body, ir_version=9, opset_imports=opsets), Path("runs", name))


def write_dcgan_run():
    for epoch in (0, 1):
        network = DCGAN(latent=8, width=2, channels=1)
        write_checkpoint(f"netG_epoch_{epoch}.pth", network.state_dict())
        write_checkpoint(f"netD_epoch_{epoch}.pth", {"main.0.weight": torch.zeros(2, 1, 4, 4)})
    return TrainingOutput("netG_epoch_1.pth", lambda z, y: network.eval()(z), {})


def write_nvlabs_run(project="nvlabs", digits=6):
    directory = "00000-faces-cond-auto1-kimg200"
    for kimg in (0, 200):
        name = f"{directory}/network-snapshot-{kimg:0{digits}}.pkl"
        network = write_nvlabs_snapshot(name, project, CLASS_COUNT)
    write_training_options(directory, images=400)
    settings = {"force_fp32": True} if project == "nvlabs" else {}
    options = {"code": PROJECTS / project, "trust_code": True}
    return TrainingOutput(
        name, lambda z, y: network(z, F.one_hot(y, CLASS_COUNT), **settings), options
    )


def write_r3gan_run():
    return write_nvlabs_run("r3gan", digits=9)


def write_rosinality_run():
    with mock.patch("torch.utils.cpp_extension.load"):
        network_class = import_project_module("rosinality", "model").Generator
    for name in ("000000.pt", "010000.pt"):
        raw_network, network = network_class(32, 8, 2), network_class(32, 8, 2)
        checkpoint = {
            "g": raw_network.state_dict(),
            "d": DISCRIMINATOR_STATE,
            "g_ema": network.state_dict(),
        }
        write_checkpoint(name, checkpoint | {"args": Namespace(size=32)})
    return TrainingOutput(name, lambda z, y: network([z])[0], {"code": PROJECTS / "rosinality"})


def write_lucidrains_run():
    code = import_project_module("lucidrains", "stylegan2_pytorch.stylegan2_pytorch")
    for name in ("model_9.pt", "model_10.pt"):
        gan = nn.ModuleDict({"D": nn.Linear(784, 1), "D_aug": nn.Linear(784, 1)})
        gan.update({key: code.StyleVectorizer(512, 8) for key in ("S", "SE")})
        gan.update({key: code.Generator(128, 512) for key in ("G", "GE")})
        write_checkpoint(name, {"GAN": gan.state_dict(), "version": "1.9.0"})
    Path("runs/.config.json").write_text('{"image_size": 128}')

    def generate_images(z, y):
        styles = torch.stack([gan.SE(z)] * 3, dim=1)
        return gan.GE(styles, torch.empty(len(z), 128, 128, 1).uniform_()).clamp(0, 1)

    return TrainingOutput(
        name,
        generate_images,
        write_documented_adapter("lucidrains' stylegan2-pytorch", "lucidrains"),
    )


def write_studiogan_run():
    network_class = import_project_module("studiogan", "models.model").Generator
    for snapshot_name in ("best-weights-step=2000", "current-weights-step=4000"):
        write_checkpoint(
            f"model=D-{snapshot_name}.pth", {"state_dict": DISCRIMINATOR_STATE, "seed": 1}
        )
        for name in (f"model=G-{snapshot_name}.pth", f"model=G_ema-{snapshot_name}.pth"):
            write_checkpoint(
                name, {"state_dict": (network := network_class(CLASS_COUNT)).state_dict()}
            )
    options = write_documented_adapter("StudioGAN", "studiogan")
    yaml = Path(options["generator_args"]["yaml"])
    yaml.parent.mkdir(parents=True)
    yaml.write_text(f"DATA:\n  num_classes: {CLASS_COUNT}")
    return TrainingOutput(name, network, options)


def write_biggan_run():
    options = write_documented_adapter("BigGAN-PyTorch", "biggan")
    network_class = import_project_module("biggan", "BigGAN").Generator
    for suffix in ("_best0", "_best1", "_copy0", "_copy1", ""):
        write_checkpoint(f"D{suffix}.pth", DISCRIMINATOR_STATE)
        write_checkpoint(f"G_optim{suffix}.pth", {"state": {0: {"exp_avg": torch.zeros(3)}}})
        write_checkpoint(
            f"state_dict{suffix}.pth", {"itr": 9, "config": {"G_activation": nn.ReLU()}}
        )
        for name in (f"G{suffix}.pth", f"G_ema{suffix}.pth"):
            write_checkpoint(
                name, (network := network_class(**options["generator_args"])).state_dict()
            )
    return TrainingOutput(name, lambda z, y: network(z, network.shared(y)), options)


def write_lightning_run():
    for name in ("epoch=9-step=500.ckpt", "epoch=10-step=550.ckpt"):
        networks_by_name = nn.ModuleDict(
            {"maker": networks.Configurable(28), "critic": nn.Linear(784, 1)}
        )
        settings = {"root": Path("data"), "perceptual": nn.Linear(2, 2)}
        write_checkpoint(
            name, {"state_dict": networks_by_name.state_dict(), "hyper_parameters": settings}
        )
    return TrainingOutput(name, lambda z, y: networks_by_name.maker(z), USER_GENERATOR_OPTIONS)


def write_mmagic_run():
    network = networks.Configurable(28)
    ema_model = nn.ModuleDict({"module": network})
    ema_model.register_buffer("steps", torch.tensor(5000))
    networks_by_name = nn.ModuleDict(
        {"generator": networks.Configurable(28), "generator_ema": ema_model}
    )
    write_checkpoint(
        "iter_5000.pth", {"state_dict": networks_by_name.state_dict(), "message_hub": [np.zeros(3)]}
    )
    return TrainingOutput(
        "iter_5000.pth", lambda z, y: network(z), USER_GENERATOR_OPTIONS | {"channel_order": "BGR"}
    )


def write_keras_run():
    kernel = torch.randn(8, 784) / 3
    nodes = [("MatMul", "input_1 kernel", "a"), ("Tanh", "a", "b"), ("Reshape", "b to", "image")]
    inputs = {"input_1": ("FLOAT", ["unk__1", 8])}
    write_onnx_graph("generator.onnx", nodes, inputs, kernel=kernel, to=[-1, 28, 28, 1])
    write_onnx_graph(
        "discriminator.onnx", [("Tanh", "x", "image")], {"x": ("FLOAT", ["n", 28, 28, 1])}
    )
    return TrainingOutput(
        "generator.onnx", lambda z, y: (z @ kernel).tanh().view(-1, 28, 28, 1), {}
    )


RUN_WRITERS = [
    write_dcgan_run,
    write_nvlabs_run,
    write_r3gan_run,
    write_rosinality_run,
    write_lucidrains_run,
    write_studiogan_run,
    write_biggan_run,
    write_lightning_run,
    write_mmagic_run,
    write_keras_run,
]
