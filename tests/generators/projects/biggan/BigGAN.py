import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self, *, resolution, G_ch, G_attn, n_classes, dim_z=8):
        super().__init__()
        self.dim_z = dim_z
        self.shared, self.linear = nn.Embedding(n_classes, G_ch), nn.Linear(dim_z + G_ch, 784)

    def forward(self, z, y):
        return self.linear(torch.cat([z, y], dim=1)).tanh().view(-1, 1, 28, 28)
