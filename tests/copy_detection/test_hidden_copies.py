"""Copy detection despite duplicates in the real data, EXIF orientation and alpha channels."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from torch import nn

import ganaudit
from ganaudit.checkpoints.weights import load_restricted_checkpoint
from tests.evaluators.networks import build_tiny_network, export_onnx
from tests.samples import (
    SHARED_DATA,
    load_dataset,
    load_fashion_mnist,
    read_all_pixels,
    requires_shared_data,
    save_image,
    save_npz,
)

TRAIN = load_fashion_mnist("train", slice(300))[0]
HOLDOUT = load_fashion_mnist("holdout", slice(300))[0]
UNSEEN = load_fashion_mnist("train", slice(1000, 1300))[0]


def evaluate_samples(samples, **options):
    """Audit `samples` with a tiny untrained evaluator, since the copy search uses no features."""
    options = {"train": "train", "holdout": "holdout", "policy": "checkpoint"} | options
    if not Path("tiny.onnx").exists():
        export_onnx(build_tiny_network(), "tiny.onnx")
    if isinstance(samples, np.ndarray):
        samples = save_npz("runs/seed0.npz", samples)
    return ganaudit.evaluate(samples, evaluator="tiny.onnx", no_labels=True, **options)


def get_outcome(card, criterion="memorisation"):
    return next(finding.outcome for finding in card.findings if finding.criterion == criterion)


def encode_as_jpeg(images):
    def encode_image(image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=85)
        return np.asarray(Image.open(file))

    return np.stack([*map(encode_image, images)])


@pytest.mark.parametrize("policy", ["checkpoint", "privacy"])
def test_duplicates_between_the_splits_do_not_hide_copies(policy):
    train, _ = load_fashion_mnist("train", slice(1000))
    holdout, _ = load_fashion_mnist("holdout", slice(1000))
    splits = {"train": train, "holdout": np.concatenate([holdout, encode_as_jpeg(train[:25])])}
    unseen = load_fashion_mnist("train", slice(1000, 3000))[0]
    copies = encode_as_jpeg(train[100:140, :, ::-1])
    card = evaluate_samples(np.concatenate([copies, unseen[40:]]), policy=policy, **splits)
    assert (get_outcome(card), card.evidence.runs[0].grid) == ("fail", None)
    assert get_outcome(evaluate_samples(unseen, **splits)) == "pass"


def read_cifar_automobiles(split):
    with tarfile.open(SHARED_DATA / f"cifar10/{split}.tar.gz") as archive:
        contents = [
            archive.extractfile(member).read()
            for member in archive
            if member.isfile() and "/automobile/" in f"/{member.name}"
        ]
    return np.stack([np.asarray(Image.open(io.BytesIO(content))) for content in contents])


def sample_cifar_dcgan(count):
    layers = []
    for shape in [
        (100, 512, 4, 1, 0),
        (512, 256, 4, 2, 1),
        (256, 128, 4, 2, 1),
        (128, 64, 4, 2, 1),
    ]:
        layers += [nn.ConvTranspose2d(*shape, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU()]
    main = nn.Sequential(*layers, nn.ConvTranspose2d(64, 3, 1, bias=False), nn.Tanh())
    nn.ModuleDict({"main": main}).load_state_dict(
        load_restricted_checkpoint(SHARED_DATA / "cifar10-dcgan/netG_epoch_199.pth")
    )
    with torch.no_grad():
        images = main.eval()(torch.randn(count, 100, 1, 1, generator=torch.manual_seed(0)))
    return ((images + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()


@requires_shared_data
def test_forty_cifar_copies_among_two_thousand_samples_fail():
    """The automobile class contains many of CIFAR-10's duplicates."""
    splits = {"train": read_cifar_automobiles("train"), "holdout": read_cifar_automobiles("test")}
    samples = sample_cifar_dcgan(2000)
    originals = splits["train"][:40]
    assert get_outcome(evaluate_samples(samples, **splits)) == "pass"
    for copies, policy in [
        (originals, "checkpoint"),
        (encode_as_jpeg(originals[:, :, ::-1]), "privacy"),
    ]:
        card = evaluate_samples(np.concatenate([copies, samples[40:]]), policy=policy, **splits)
        assert get_outcome(card) == "fail"


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def save_with_orientation(path, image):
    """Save `image` rotated, with the EXIF orientation that displays it upright."""
    save_image(path, np.rot90(image), exif=create_exif(6))


def save_with_alpha(path, image):
    """Save `image` with its right half fully transparent."""
    alpha = np.full_like(image, 255)
    alpha[:, 14:] = 0
    save_image(path, np.dstack([image] * 3 + [alpha]))


def save_with_orientation_and_alpha(path, image):
    save_with_alpha(path, np.rot90(image))
    Image.open(path).save(path, exif=create_exif(6))


def save_split(directory, images, save_file):
    for index, image in enumerate(images):
        save_file(Path(directory, "images", f"{index:04}.png"), image)
    return torchvision.datasets.ImageFolder(directory)


def read_with_torchvision(dataset, count):
    return np.stack([np.asarray(dataset[index][0])[..., 0] for index in range(count)])


@pytest.mark.parametrize(
    "save_file", [save_with_orientation, save_with_alpha, save_with_orientation_and_alpha]
)
def test_copies_of_files_as_torchvision_reads_them_fail(save_file):
    train = save_split("train", TRAIN, save_file)
    holdout = save_split("holdout", HOLDOUT, save_file)
    unseen = read_with_torchvision(save_split("unseen", UNSEEN, save_file), len(UNSEEN))
    criteria = ["memorisation", "holdout_integrity"]
    novel_card = evaluate_samples(unseen)
    assert "fail" not in [get_outcome(novel_card, criterion) for criterion in criteria]
    for criterion, split in zip(criteria, [train, holdout], strict=True):
        card = evaluate_samples(
            np.concatenate([read_with_torchvision(split, 30), unseen[30:]]), out="card"
        )
        assert (get_outcome(card, criterion), card.evidence.runs[0].grid) == ("fail", None)
        if split is train:
            assert "images/0029.png" in Path("card/private/flagged.csv").read_text()


def test_data_set_in_memory_is_searched_as_stored_too():
    train = save_split("train", TRAIN, save_with_orientation)
    samples = np.concatenate([read_with_torchvision(train, 30), UNSEEN[30:]])
    assert get_outcome(evaluate_samples(samples, train=train, holdout=HOLDOUT)) == "fail"


def test_sample_files_are_searched_as_stored_too():
    for index, image in enumerate([*TRAIN[:30], *UNSEEN[30:]]):
        save_image(f"runs/seed0/{index}.png", image, exif=create_exif(6 if index < 30 else 1))
    assert get_outcome(evaluate_samples("runs", train=TRAIN, holdout=HOLDOUT)) == "fail"


@given(st.integers(2, 8), st.integers(0, 2**32 - 1))
def test_loader_views_match_torchvision_and_opencv(tmp_path_factory, orientation, seed):
    directory = tmp_path_factory.mktemp("views")
    stored = np.random.default_rng(seed).integers(0, 256, (7, 7, 4), np.uint8)
    save_image(path := directory / "0.png", stored, exif=create_exif(orientation))
    views = [
        read_all_pixels(view)[0].tobytes()
        for _, view in load_dataset(directory).split_decoding_variants()
    ]
    assert torchvision.datasets.folder.pil_loader(path).tobytes() in views
    assert ImageOps.exif_transpose(Image.open(path)).convert("RGB").tobytes() in views


def test_opaque_upright_files_have_no_loader_views():
    save_image("images/0.png", np.dstack([TRAIN[0]] * 3 + [np.full((28, 28), 255, np.uint8)]))
    assert load_dataset("images").split_decoding_variants() == []
