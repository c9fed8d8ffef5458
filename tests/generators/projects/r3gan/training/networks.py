import torch
from torch import nn


class Generator(nn.Module):
    def __init__(self, c_dim=0):
        super().__init__()
        self.z_dim, self.c_dim, self.img_resolution = 8, c_dim, 28
        self.Model = nn.Linear(8 + c_dim, 784)

    def forward(self, x, c):
        return self.Model(torch.cat([x, c], dim=1)).view(-1, 1, 28, 28).bfloat16()
