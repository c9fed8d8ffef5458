"""Write checkpoints into ./runs, and open them."""

from pathlib import Path

import numpy as np
import torch

from ganaudit.generators.run_set import open_run_set
from ganaudit.runtime.progress import ProgressReporter
from ganaudit.schema.options import AuditOptions
from tests.generators import networks
from tests.samples import load_dataset, load_fashion_mnist, save_npz

PET_LABELS = np.array(["cat", "cat", "cat", "dog"] * 10)
DISCRIMINATOR_STATE = {"0.weight": torch.zeros(1, 64)}


def create_state_dict(seed=0, network_class=networks.Flat):
    torch.manual_seed(seed)
    return network_class().state_dict()


def write_checkpoint(name, content):
    path = Path("runs", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def open_runs(network_class="Flat", images=None, labels=PET_LABELS, target=Path("runs"), **options):
    """Open the runs in `target`. By default, a quarter of the real images are dogs."""
    images = load_fashion_mnist("train", slice(40))[0] if images is None else images
    real_data = load_dataset(save_npz("real.npz", images, labels))
    options = AuditOptions(
        **{"generator": network_class and f"{networks.__file__}:{network_class}"} | options
    )
    return open_run_set(target, real_data, 400, options, torch.device("cpu"), ProgressReporter())


def get_only_stream(run_set):
    [stream] = run_set.streams.values()
    return stream
