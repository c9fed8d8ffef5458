import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pytorch_fid.inception import InceptionV3
from skimage import data
from torch import nn
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchvision.models import Inception3

from ganaudit.evaluators.inception import ReferenceInceptionEvaluator
from ganaudit.evaluators.registry import create_pretrained_evaluator
from ganaudit.runtime.files import compute_file_digest

CPU = torch.device("cpu")


def load_photographs(height, width):
    images = (Image.fromarray(pixels) for pixels in (data.chelsea(), data.coffee()))
    return np.stack([image.resize((width, height)) for image in images])


SIZES = pytest.mark.parametrize("size", [(28, 40), (400, 331)], ids=["smaller", "larger"])


@pytest.fixture(scope="module")
def random_weights_path(tmp_path_factory):
    """Random weights with the reference network's keys, which keep activations near 1."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Inception3(num_classes=1008, aux_logits=False, init_weights=False)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
            elif isinstance(layer, nn.BatchNorm2d):
                nn.init.uniform_(layer.weight, 0.8, 1.2)
                nn.init.uniform_(layer.running_var, 0.8, 1.2)
                nn.init.normal_(layer.bias, std=0.1)
                nn.init.normal_(layer.running_mean, std=0.1)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(network.state_dict(), path, _use_new_zipfile_serialization=False)  # as the real file
    return path


@pytest.fixture(scope="module")
def inception_2015(random_weights_path):
    class RandomWeightsInception(ReferenceInceptionEvaluator):
        weights = dataclasses.replace(
            ReferenceInceptionEvaluator.weights, sha256=compute_file_digest(random_weights_path)
        )

    return RandomWeightsInception(CPU, random_weights_path)


@pytest.fixture(scope="module")
def torch_fidelity(random_weights_path):
    return FeatureExtractorInceptionV3(
        "peer", ["2048", "logits_unbiased"], str(random_weights_path)
    )


@pytest.fixture(scope="module")
def inception_tv():
    return create_pretrained_evaluator("inception-tv", CPU)


@pytest.fixture(scope="module")
def timm_inception(inception_tv):
    overlay = {"file": str(inception_tv.weights_path)}
    return timm.create_model("inception_v3.tv_in1k", True, pretrained_cfg_overlay=overlay).eval()


@SIZES
def test_inception_2015_matches_torch_fidelity(inception_2015, torch_fidelity, size):
    images = load_photographs(*size)
    expected, logits = torch_fidelity(torch.from_numpy(images).permute(0, 3, 1, 2))
    assert 0.1 < expected.mean() < 10
    assert (expected[0] - expected[1]).abs().mean() > 0.01

    features = inception_2015.embed_images(images)

    np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4)
    np.testing.assert_allclose(inception_2015.compute_logits(features), logits, rtol=0, atol=1e-4)


@SIZES
@torch.no_grad()
def test_inception_tv_matches_timm_with_pillow_resize(inception_tv, timm_inception, size):
    images = load_photographs(*size)
    planes = images.transpose(0, 3, 1, 2).reshape(-1, *size).astype(np.float32)
    resized = [Image.fromarray(p).resize((299, 299), Image.Resampling.BILINEAR) for p in planes]
    config = timm_inception.pretrained_cfg
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    inputs = (torch.from_numpy(np.stack(resized)).view(-1, 3, 299, 299) / 255 - mean) / std
    feature_maps = timm_inception.forward_features(inputs)

    features = inception_tv.embed_images(images)

    np.testing.assert_allclose(features, feature_maps.mean((2, 3)), rtol=0, atol=1e-4)
    logits = timm_inception.forward_head(feature_maps)
    np.testing.assert_allclose(inception_tv.compute_logits(features), logits, rtol=0, atol=2e-4)


@SIZES
def test_pytorch_fid_preprocessing_matches_pytorch_fid(size):
    pixels = torch.from_numpy(load_photographs(*size)).permute(0, 3, 1, 2).float()
    reference = InceptionV3.__new__(InceptionV3)  # its constructor downloads the weights
    nn.Module.__init__(reference)
    reference.resize_input = reference.normalize_input = True
    reference.blocks, reference.output_blocks, reference.last_needed_block = [nn.Identity()], [0], 0
    [expected] = reference(pixels / 255)
    actual = create_pretrained_evaluator("pytorch-fid", CPU).preprocess_pixels(pixels)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@SIZES
def test_clean_fid_preprocessing_matches_pillow_bicubic_per_channel(size):
    planes = load_photographs(*size).transpose(0, 3, 1, 2).astype(np.float32)
    resized = [Image.fromarray(plane).resize((299, 299)) for plane in planes.reshape(-1, *size)]
    expected = (np.stack(resized).clip(0, 255).reshape(-1, 3, 299, 299) - 128) / 128
    actual = create_pretrained_evaluator("clean-fid", CPU).preprocess_pixels(
        torch.from_numpy(planes)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_inception_tv_classifies_a_cat_and_an_espresso(inception_tv):
    cat, coffee = inception_tv.compute_logits(
        inception_tv.embed_images(load_photographs(299, 299))
    ).argmax(axis=1)
    assert 281 <= cat <= 285
    assert coffee == 967


def test_features_are_bit_identical_across_batch_sizes(inception_tv):
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    expected = inception_tv.embed_images(images)
    split_features = [inception_tv.embed_images(part) for part in np.split(images, [1])]
    np.testing.assert_array_equal(np.concatenate(split_features), expected)


def test_torch_network_matches_onnx_graph(inception_tv, inception_2015):
    images = load_photographs(28, 40)[:1]
    for evaluator in (inception_tv, inception_2015):
        inputs = evaluator.preprocess_pixels(torch.from_numpy(images).permute(0, 3, 1, 2).float())
        features = evaluator.build_torch_network()(inputs)
        np.testing.assert_allclose(features, evaluator.embed_images(images), rtol=0, atol=1e-4)


def test_cached_graph_imports_neither_timm_nor_the_hub_and_prints_nothing(inception_tv):
    inception_tv.compute_logits(inception_tv.embed_images(load_photographs(8, 8)[:1]))
    script = """
import os, sys, numpy, torch
from ganaudit.evaluators.registry import PRETRAINED_EVALUATORS
evaluators = {name: cls(torch.device("cpu")) for name, cls in PRETRAINED_EVALUATORS.items()}
assert not {"timm", "huggingface_hub", "onnxruntime"} & sys.modules.keys()
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"
evaluator = evaluators["inception-tv"]
evaluator.compute_logits(evaluator.embed_images(numpy.zeros((1, 8, 8, 3), numpy.uint8)))
assert not {"timm", "huggingface_hub", "onnx", "torch._dynamo"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@SIZES
def test_gpu_features_match_cpu_features(inception_tv, inception_2015, size):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    images = load_photographs(*size)
    for cpu_evaluator in (inception_tv, inception_2015):
        gpu_evaluator = type(cpu_evaluator)(device, cpu_evaluator.weights_path)
        np.testing.assert_allclose(
            gpu_evaluator.embed_images(images),
            cpu_evaluator.embed_images(images),
            rtol=0,
            atol=2e-4,
        )
