import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets, transforms

from ganaudit import AuditError
from ganaudit.data.indexing import index_dataset
from ganaudit.data.readers import open_source
from ganaudit.data.source import ScalingOptions
from ganaudit.runtime.progress import ProgressReporter
from tests.data.containers import read_contents
from tests.samples import load_dataset, load_fashion_mnist, save_image_directory, save_npz

IMAGES, LABELS = load_fashion_mnist("train", slice(40))
CLASS_INDICES = np.unique_inverse(LABELS).inverse_indices
TENSOR = torch.tensor(IMAGES)[:, None] / 127.5 - 1


def index_in_memory(data, group=None):
    return index_dataset(open_source(data), ScalingOptions(), ProgressReporter(), group)


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (IMAGES, None),
        (TENSOR.clone().requires_grad_(), None),
        (torch.tensor(IMAGES).bfloat16(), None),
        ((TENSOR, torch.tensor(CLASS_INDICES)), CLASS_INDICES),
        ((IMAGES, list(LABELS)), LABELS),
        ({"images": TENSOR, "labels": LABELS}, LABELS),
        (TensorDataset(TENSOR), None),
        (TensorDataset(TENSOR, torch.eye(10)[CLASS_INDICES]), CLASS_INDICES),
        (TensorDataset(TENSOR, torch.zeros(40, 0)), None),
        (list(map(Image.fromarray, IMAGES)), None),
        ([{"image": x, "label": y} for x, y in zip(IMAGES, LABELS, strict=True)], LABELS),
    ],
)
def test_in_memory_data_matches_npz_file(data, labels):
    assert read_contents(index_in_memory(data)) == read_contents(
        load_dataset(save_npz("a.npz", IMAGES, labels))
    )


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_torchvision_subset_keeps_class_names(transform):
    directory = save_image_directory("data", IMAGES, LABELS)
    assert read_contents(
        index_in_memory(Subset(datasets.ImageFolder(directory, transform), range(40)))
    ) == read_contents(load_dataset(directory))


def test_item_fields_provide_groups():
    data = index_in_memory(
        [{"image": image, "patient": index // 2} for index, image in enumerate(IMAGES)], "patient"
    )
    assert list(data.groups) == list((data.rows // 2).astype(str))


def test_random_augmentation_is_rejected():
    torch.manual_seed(0)
    flip = transforms.RandomHorizontalFlip()
    with pytest.raises(AuditError, match="without its random augmentations"):
        index_in_memory(datasets.ImageFolder(save_image_directory("data", IMAGES, LABELS), flip))


@pytest.mark.parametrize("data", [DataLoader(TensorDataset(TENSOR)), ["a.tar", "b.tar"], 3])
def test_unsupported_type_error_lists_supported_types(data):
    with pytest.raises(AuditError, match=r"For a DataLoader, pass its \.dataset"):
        index_in_memory(data)
