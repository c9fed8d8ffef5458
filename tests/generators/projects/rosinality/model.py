import op  # noqa: F401
import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self, size, style_dim, n_mlp, channel_multiplier=2):
        super().__init__()
        self.size, self.style_dim = size, style_dim
        layers = [nn.Linear(style_dim, style_dim) for _ in range(n_mlp)]
        self.style = nn.Sequential(nn.Identity(), *layers)
        self.input = nn.ParameterDict({"input": torch.randn(784) / 4})
        conv = nn.ModuleDict({"modulation": nn.Linear(style_dim, 784)})
        self.to_rgb1 = nn.ModuleDict({"conv": conv})
        self.to_rgbs = nn.ModuleList(nn.Linear(1, 1) for _ in range(size.bit_length() - 3))

    def get_latent(self, z):
        return self.style(z)

    def forward(self, styles, truncation=1, truncation_latent=None):
        [style] = map(self.style, styles)
        if truncation < 1:
            style = truncation_latent.lerp(style, truncation)
        image = self.input.input + self.to_rgb1.conv.modulation(style)
        return image.view(-1, 1, 28, 28), None
