"""Measure the recorder's overhead: `python -m benchmarks.recorder`

A 64 x 64 DCGAN, 16 channels wide, trains on batches of 32 with one thread. The overhead is smaller
than the timing noise between two runs, so one run is timed, and the CPU time inside the recorder
(`step`, and its hooks on the discriminator and the optimizers) is accumulated separately.
"""

import time
from functools import wraps
from itertools import pairwise
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.nn.functional import softplus

from ganaudit import Recorder
from ganaudit.diagnosis.probes import NetworkProbe, ScoreGradients
from ganaudit.generators.builtin import DCGAN
from ganaudit.lab.ring_gan import RingConfig, RingGan

WIDTH = 16
BATCH_SIZE = 32
recorder_seconds = 0.0


def add_timer(method):
    """Wrap `method` so that its CPU time is added to `recorder_seconds`."""

    @wraps(method)
    def wrapper(*args):
        global recorder_seconds
        start_time = time.process_time()
        method(*args)
        recorder_seconds += time.process_time() - start_time

    return wrapper


def build_discriminator():
    layers = [nn.Conv2d(3, WIDTH, 4, 2, 1), nn.LeakyReLU(0.2)]
    for inputs, outputs in pairwise(WIDTH * 2**depth for depth in range(4)):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(8 * WIDTH, 1, 4))


class DcganTrainer:
    def __init__(self):
        self.generator = DCGAN(width=WIDTH)
        self.discriminator = build_discriminator()
        networks = (self.generator, self.discriminator)
        self.optimizers = [torch.optim.Adam(network.parameters(), 2e-4) for network in networks]
        self.images, self.validation = torch.rand(2, 256, 3, 64, 64) * 2 - 1

    def train_step(self):
        discriminator = self.discriminator
        indices = torch.randint(256, (BATCH_SIZE,))
        real = self.images[indices]
        fake = self.generator(torch.randn(BATCH_SIZE, 100, 1, 1))
        real_loss = softplus(-discriminator(real)).mean()
        discriminator_loss = real_loss + softplus(discriminator(fake.detach())).mean()
        discriminator.zero_grad()
        discriminator_loss.backward()
        self.optimizers[1].step()
        generator_loss = softplus(-discriminator(fake)).mean()
        self.generator.zero_grad()
        generator_loss.backward()
        self.optimizers[0].step()
        return generator_loss, discriminator_loss, real, fake, indices % 10


def report_overhead(name, gan, steps):
    """Train `gan` for `steps`, a multiple of the recorder's interval of 50, and print the times."""
    global recorder_seconds
    with TemporaryDirectory() as directory:
        recorder = Recorder(directory, gan.discriminator, gan.optimizers, validation=gan.validation)
        recorder.step(*gan.train_step())
        recorder_seconds = 0.0
        start_time = time.process_time()
        for _ in range(steps):
            recorder.step(*gan.train_step())
        training_seconds = time.process_time() - start_time - recorder_seconds
        recorder.close()
    print(
        f"{name}: a step takes {1000 * training_seconds / steps:.1f} ms, and the recorder adds "
        f"{1000 * recorder_seconds / steps:.2f} ms: {recorder_seconds / training_seconds:.2%}."
    )


def main():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # denormals slow training, which would understate the overhead
    for cls, method_name in [
        (Recorder, "step"),
        (NetworkProbe, "_record_gradient_norm"),
        (ScoreGradients, "__call__"),
        (ScoreGradients, "_store_pass"),
    ]:
        setattr(cls, method_name, add_timer(getattr(cls, method_name)))
    report_overhead("DCGAN", DcganTrainer(), 100)
    report_overhead("The lab's ring GAN", RingGan(RingConfig(), seed=0), 500)


if __name__ == "__main__":
    main()
