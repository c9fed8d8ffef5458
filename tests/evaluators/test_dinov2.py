import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from skimage import data
from torchvision import transforms

from ganaudit.evaluators.registry import PRETRAINED_EVALUATORS, create_pretrained_evaluator


def load_photograph(height, width):
    return Image.fromarray(data.chelsea()).resize((width, height))


@pytest.fixture(scope="module")
def dinov2():
    return create_pretrained_evaluator("dinov2-s", torch.device("cpu"))


@pytest.fixture(scope="module")
def timm_dinov2(dinov2):
    """timm's network, with the position embedding interpolated as in DINOv2's reference code."""
    state = load_file(dinov2.weights_path)
    token, patches = state["pos_embed"].split([1, 37 * 37], dim=1)
    grid = patches.reshape(1, 37, 37, 384).permute(0, 3, 1, 2)
    grid = torch.nn.Upsample(scale_factor=16.1 / 37, mode="bicubic")(grid)
    state["pos_embed"] = torch.cat([token, grid.permute(0, 2, 3, 1).reshape(1, 256, 384)], dim=1)
    network = timm.create_model("vit_small_patch14_dinov2", img_size=224)
    network.load_state_dict(state)
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize("size", [(28, 32), (400, 331)], ids=["smaller", "larger"])
def test_dinov2_matches_timm_with_pillow_resize(dinov2, timm_dinov2, size):
    image = load_photograph(*size)
    pixels = transforms.ToTensor()(image.resize((224, 224), Image.Resampling.BICUBIC))
    config = timm_dinov2.pretrained_cfg
    expected = timm_dinov2(transforms.Normalize(config["mean"], config["std"])(pixels)[None])

    features = dinov2.embed_images(np.asarray(image)[None])

    # A few pixels in ten thousand round differently from Pillow's fixed-point arithmetic.
    assert np.linalg.norm(features - expected.numpy()) < 2e-3 * expected.norm()
    assert dinov2.compute_logits(features) is None


def test_partial_last_batch_gives_the_same_features(dinov2, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), dtype=np.uint8)
    single_image_features = np.concatenate([dinov2.embed_images(image[None]) for image in images])
    monkeypatch.setattr(type(dinov2), "batch_size", 2)
    features = create_pretrained_evaluator("dinov2-s", dinov2.device).embed_images(images)
    np.testing.assert_allclose(features, single_image_features, rtol=0, atol=1e-4)


@torch.no_grad()
def test_onnx_graph_and_torch_network_match_timm(dinov2, timm_dinov2):
    images = np.array(load_photograph(224, 224))[None]
    inputs = dinov2.preprocess_pixels(torch.from_numpy(images).permute(0, 3, 1, 2).float())
    expected = timm_dinov2(inputs)
    for features in (dinov2.embed_images(images), dinov2.build_torch_network()(inputs)):
        np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["dinov2-s", "dinov2-b", "dinov2-l"])
def test_each_model_size_declares_its_feature_count(name):
    evaluator_class = PRETRAINED_EVALUATORS[name]
    with torch.device("meta"):
        assert (
            timm.create_model(evaluator_class.architecture).num_features
            == evaluator_class.feature_count
        )
    assert evaluator_class.architecture in evaluator_class.weights.repository


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_features_match_cpu_features(dinov2):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    images = np.asarray(load_photograph(224, 224))[None]
    features = create_pretrained_evaluator("dinov2-s", device).embed_images(images)
    np.testing.assert_allclose(features, dinov2.embed_images(images), rtol=0, atol=5e-4)
