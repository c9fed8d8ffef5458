import copy
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from ganaudit.evaluators.registry import (
    create_custom_evaluator,
    resolve_evaluator_name,
    validate_evaluator_specs,
)
from ganaudit.runtime.errors import ConfigurationError
from ganaudit.runtime.files import compute_file_digest
from tests.evaluators.networks import WrapperModule, build_tiny_network, export_onnx
from tests.generators.test_loading import PickledCall

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (17, 28, 28, 3), dtype=np.uint8)
PIXELS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
TIMM_SPEC = "timm:test_resnet.r160_in1k"


def embed_images(spec, images=IMAGES, **options):
    return create_custom_evaluator(spec, CPU, **options).embed_images(images)


def assert_features(features, expected, atol=1e-5):
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, expected.detach(), rtol=0, atol=atol)


def test_module_runs_in_eval_mode_and_is_restored():
    network = build_tiny_network().train()
    network[2].eval()
    initial_state = copy.deepcopy(network.state_dict())
    assert_features(embed_images(network), build_tiny_network()(PIXELS))
    assert [layer.training for layer in network] == [True, True, False, True, True, True]
    torch.testing.assert_close(network.state_dict(), initial_state)
    assert all(weight.requires_grad for weight in network.parameters())


def test_modules_called_by_a_function_run_in_eval_mode():
    network = build_tiny_network().train()
    assert_features(embed_images(lambda x: network(x).numpy()), build_tiny_network()(PIXELS))


def test_inputs_are_cast_to_the_module_dtype():
    assert_features(
        embed_images(build_tiny_network().bfloat16()), build_tiny_network()(PIXELS), atol=0.02
    )


def test_singleton_and_squeezed_axes_are_accepted():
    expected = PIXELS.mean((2, 3))
    assert_features(embed_images(nn.AdaptiveAvgPool2d(1)), expected)
    assert_features(embed_images(lambda x: x.mean((2, 3), keepdim=True).squeeze()), expected)


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("0:1", [0, 0.2, 1]),
        ("-1:1", [-1, -0.6, 1]),
        ("0:255", [0, 51, 255]),
        ("imagenet", [-0.485 / 0.229, -0.256 / 0.224, 0.594 / 0.225]),
    ],
)
def test_pixels_are_normalized_to_the_input_range(scale, expected):
    colour = np.broadcast_to(np.uint8([0, 51, 255]), (1, 5, 5, 3))
    features = embed_images(lambda x: x[:, :, 0, 0], colour, scale=scale)
    assert_features(features, torch.tensor([expected]), atol=1e-4)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda x: x.mean((2, 3)) / 0, "NaN or infinity"),
        (lambda x: x.mean((2, 3)) * 1e6, "above the limit of 10,000"),
        (lambda x: x, r"shape \(16, 3, 28, 28\) for a batch of 16"),
        (lambda x: x.mean((1, 2, 3)), r"shape \(16,\)"),
        (lambda x: x.mean((2, 3)).T, r"shape \(3, 16\)"),
        (lambda x: x.flatten(1)[:, :0], r"shape \(16, 0\)"),
        (lambda x: x.flatten(1)[:, : len(x)], "16 features per image, and then 2"),
        (lambda x: x.flatten(1).repeat(1, 7), "above the limit of 16,384"),
        (lambda x: {"features": x.mean((2, 3))}, "returned a dict"),
        (lambda x: x.flatten(2).argmax(2), "returned torch.int64"),
        (lambda x: x.mean((2, 3)) * 0, "identical features for different images"),
        (lambda x: torch.dropout(x.flatten(1), 0.5, True), "same image in another batch"),
        (lambda x: x.flatten(1) - x.flatten(1).mean(0), "same image in another batch"),
        (nn.Linear(5, 5), r"failed \(RuntimeError.*batch of shape \(16, 3, 28, 28\)"),
        (nn.Flatten, "is a class"),
    ],
)
def test_invalid_features_are_rejected(network, message):
    with pytest.raises(ConfigurationError, match=f"The evaluator python:.*{message}"):
        embed_images(network)


def test_identical_images_may_have_identical_features():
    assert not np.ptp(embed_images(build_tiny_network(), IMAGES[[0] * 4]), axis=0).any()


def test_names_contain_no_directory_and_differ_from_built_in_names():
    def classifier(x):
        return x

    assert resolve_evaluator_name("/home/me/nets/Skin.ONNX") == "Skin.ONNX"
    assert resolve_evaluator_name(classifier) == "python:classifier"
    with pytest.raises(ConfigurationError, match=r"evaluator=\[classifier\]"):
        validate_evaluator_specs(["python:classifier"])


@pytest.mark.parametrize(
    ("call", "layout"),
    [
        (lambda net, x: net(x), {}),
        (lambda net, x: net(x), {"dynamic_batch": False}),
        (lambda net, x: net(x), {"dynamic_batch": False, "shape": (5, 3, 28, 28)}),
        (lambda net, x: net(x.permute(0, 3, 1, 2)), {"shape": (1, 28, 28, 3)}),
        (lambda net, x: net(x.float() / 255), {"dtype": torch.uint8}),
        (lambda net, x: (net[0](x), net(x)), {}),
    ],
    ids=[
        "plain",
        "batch of one",
        "batch of five",
        "channels last",
        "uint8",
        "extra feature map output",
    ],
)
def test_onnx_features_match_the_exported_module(call, layout):
    assert_features(
        embed_images(
            export_onnx(WrapperModule(build_tiny_network(), call).eval(), "a.onnx", **layout)
        ),
        build_tiny_network()(PIXELS),
    )


def test_onnx_input_is_resized_and_converted_like_pillow():
    path = export_onnx(nn.Flatten(), "grey.onnx", (1, 1, 10, 14))
    expected = [Image.fromarray(image).resize((14, 10)).convert("L") for image in IMAGES]
    assert_features(
        embed_images(path), torch.from_numpy(np.stack(expected)).flatten(1) / 255, 1.5 / 255
    )
    assert (
        "to 14x10; grey; values from 0 to 1"
        in create_custom_evaluator(path, CPU).protocol.preprocessing
    )


def test_onnx_digest_includes_external_weights():
    inline_paths = [export_onnx(build_tiny_network(seed), f"{seed}.onnx") for seed in (0, 1)]
    for path in inline_paths:
        Path(path[0]).mkdir()
        external_data_options = {
            "save_as_external_data": True,
            "location": "data",
            "size_threshold": 0,
        }
        onnx.save(onnx.load(path), f"{path[0]}/net.onnx", **external_data_options)
    first, second = (create_custom_evaluator(f"{seed}/net.onnx", CPU) for seed in (0, 1))
    assert compute_file_digest(Path("0/net.onnx")) == compute_file_digest(Path("1/net.onnx"))
    assert first.protocol.weights != second.protocol.weights
    assert create_custom_evaluator(inline_paths[0], CPU).protocol.weights == compute_file_digest(
        Path(inline_paths[0])
    )
    assert_features(second.embed_images(IMAGES), build_tiny_network(1)(PIXELS))


def test_invalid_onnx_evaluator_is_rejected():
    Path("text.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    two_output_network = WrapperModule(
        build_tiny_network(), lambda net, x: (net(x), net(x).softmax(1))
    ).eval()
    for path, message in {
        "missing.onnx": "does not exist",
        "text.onnx": "cannot be loaded",
        export_onnx(nn.Linear(8, 8), "generator.onnx", (1, 8)): "Expected one image batch input",
        export_onnx(two_output_network, "twice.onnx"): "Export only the feature output",
    }.items():
        with pytest.raises(ConfigurationError, match=f"{path}.*{message}"):
            create_custom_evaluator(path, CPU)


def save_timm_weights(class_count, omitted_key=""):
    network = timm.create_model(TIMM_SPEC.removeprefix("timm:"), num_classes=class_count).eval()
    state = {key: value for key, value in network.state_dict().items() if key != omitted_key}
    save_file(state, "custom.safetensors")
    return network, Path("custom.safetensors")


@pytest.mark.parametrize("class_count", [1000, 7, 0])
def test_timm_model_returns_pooled_features_for_any_classifier(class_count):
    network, path = save_timm_weights(class_count)
    config = network.pretrained_cfg
    resized = np.stack(
        [Image.fromarray(image).resize(config["input_size"][1:]) for image in IMAGES[:3]]
    )
    inputs = torch.from_numpy((resized / 255 - config["mean"]) / config["std"]).float()
    feature_maps = network.forward_features(inputs.permute(0, 3, 1, 2))
    state = torch.get_rng_state()
    evaluator = create_custom_evaluator(TIMM_SPEC, CPU, path)
    assert_features(evaluator.embed_images(IMAGES[:3]), feature_maps.mean((2, 3)), atol=1e-4)
    assert (evaluator.protocol.name, evaluator.protocol.weights) == (
        TIMM_SPEC,
        compute_file_digest(path),
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_loading_timm_weights_executes_no_code():
    torch.save(PickledCall(os.mkdir, "executed"), "custom.pth")
    with pytest.raises(ConfigurationError, match="does not contain the weights"):
        embed_images(TIMM_SPEC, weights=Path("custom.pth"))
    assert not Path("executed").exists()


def test_timm_weights_with_a_missing_tensor_are_rejected():
    _, path = save_timm_weights(7, omitted_key="conv1.0.weight")
    with pytest.raises(
        ConfigurationError, match=f"custom.safetensors does not contain the weights of {TIMM_SPEC}"
    ):
        embed_images(TIMM_SPEC, weights=path)


@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "resnet18.a1_in1", "hf-hub:timm/resnet18.a1_in1k"]
)
def test_unknown_timm_name_suggests_a_close_match(name):
    with pytest.raises(ConfigurationError, match=r"such as timm:resnet18\.a1_in1k"):
        create_custom_evaluator(f"timm:{name}", CPU)
