"""Small generators, each with one behaviour that occurs in real ones."""

import torch
from torch import nn


class Flat(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 64), nn.Tanh())


class Lazy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(64), nn.Tanh())


class SigmoidOutput(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 64), nn.Sigmoid())


class ScaledOutput(Flat):
    def forward(self, z):
        return 3 * super().forward(z)


class WithBatchNorm(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Tanh())


class Noisy(Flat):
    def forward(self, z):
        return super().forward(z + torch.randn_like(z))


class Overflowing(Flat):
    def forward(self, z):
        return super().forward(z) / (z[:, :1] < 2.4)


class Padded(nn.Sequential):
    def __init__(self):
        super().__init__(nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh())


class Conditional(nn.Module):
    """Class 0 is black, and class 1 white."""

    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(2, 3), nn.Linear(11, 64)

    def forward(self, z, labels):
        noise = self.layer(torch.cat([z, self.embedding(labels)], dim=1)).tanh()
        return 2.0 * labels[:, None] - 1 + noise / 1000


class OneHot(Flat):
    def forward(self, z, labels):
        return super().forward(torch.cat([z, labels], dim=1))


class Configurable(nn.Sequential):
    def __init__(self, side, channels=1):
        shape = channels, side, side
        super().__init__(nn.Linear(8, channels * side**2), nn.Tanh(), nn.Unflatten(1, shape))


class OptionalLabels(Conditional):
    def forward(self, z, labels=None):
        return super().forward(z, torch.zeros(len(z), dtype=int) if labels is None else labels)


class UnusedLabels(Flat):
    def forward(self, z, labels):
        return super().forward(z)


class Truncated(Flat):
    def forward(self, z, truncation=0.5):
        return super().forward(truncation * z)


class WithStyles(Flat):
    def forward(self, z):
        return super().forward(z), z


class MultiScale(Flat):
    def forward(self, z):
        image = super().forward(z).view(-1, 1, 8, 8)
        return [image[..., ::2, ::2], image]


class WithStepsLayers(nn.Module):
    def __init__(self, layer_count=1):
        super().__init__()
        self.steps = nn.Sequential(Flat(), *(nn.Linear(64, 64) for _ in range(layer_count - 1)))
