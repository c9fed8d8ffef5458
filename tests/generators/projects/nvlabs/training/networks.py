import torch
from torch import nn
from torch_utils import persistence


@persistence.persistent_class
class Generator(nn.Module):
    def __init__(self, c_dim=0):
        super().__init__()
        self.z_dim, self.c_dim, self.img_resolution = 8, c_dim, 28
        self.mapping, self.synthesis = nn.Linear(8 + c_dim, 8), nn.Linear(8, 784)

    def forward(self, z, c, truncation_psi=1, force_fp32=False):
        assert force_fp32 or z.is_cuda
        styles = truncation_psi * self.mapping(torch.cat([z, c], dim=1))
        return 2 * self.synthesis(styles).view(-1, 1, 28, 28)
