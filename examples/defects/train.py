"""Train one seed of the GAN with ganaudit's recorder, saving periodic snapshots."""

import argparse
from pathlib import Path

import torch
from model import LATENT_DIM, Discriminator, Generator
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from ganaudit import Recorder

BATCH_SIZE = 32
STEP_COUNT = 2000
SNAPSHOT_INTERVAL = 500


def load_split(split: Path) -> tuple[Tensor, Tensor]:
    """Return images in [-1, 1] and class indices, in sorted class order as ganaudit expects."""
    data = ImageFolder(split, transform=to_tensor)
    return 2 * torch.stack([image for image, _ in data]) - 1, torch.tensor(data.targets)


def apply_gradient_step(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=optimiser.param_groups[0]["params"])
    optimiser.step()


def train_gan(splits: Path, run: Path, seed: int) -> None:
    torch.manual_seed(seed)
    images, labels = load_split(splits / "train")
    generator, discriminator = Generator(), Discriminator()
    ema_generator = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    opt_g = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.99), fused=True)
    opt_d = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.99), fused=True)
    recorder = Recorder(
        run,
        discriminator,
        [opt_g, opt_d],
        validation=load_split(splits / "tuning"),
        families=labels,
    )

    for step in range(1, STEP_COUNT + 1):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        real, batch_labels = images[indices], labels[indices]
        fake = generator(torch.randn(BATCH_SIZE, LATENT_DIM), batch_labels)

        loss_d = (
            softplus(-discriminator(real, batch_labels))
            + softplus(discriminator(fake.detach(), batch_labels))
        ).mean()
        apply_gradient_step(opt_d, loss_d)
        loss_g = softplus(-discriminator(fake, batch_labels)).mean()
        apply_gradient_step(opt_g, loss_g)
        ema_generator.update_parameters(generator)

        recorder.step(loss_g, loss_d, (real, batch_labels), (fake, batch_labels), batch_labels)
        if step % SNAPSHOT_INTERVAL == 0:
            snapshot = run / f"step_{step}.safetensors"
            save_file(ema_generator.module.state_dict(), snapshot)
            print(f"Saved {snapshot}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", type=Path, help="the output directory of `ganaudit split`")
    parser.add_argument("run", type=Path, help="the directory for this seed's snapshots and log")
    parser.add_argument("--seed", type=int, required=True)
    train_gan(**vars(parser.parse_args()))
