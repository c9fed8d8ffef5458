from torch import nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 28 * 28)

    def forward(self, z):
        return self.layer(z).tanh().view(-1, 1, 28, 28)
