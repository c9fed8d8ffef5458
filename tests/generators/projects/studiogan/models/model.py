from torch import nn


class Generator(nn.Module):
    def __init__(self, num_classes, mixed_precision=False):
        super().__init__()
        self.linear0, self.shared = nn.Linear(8, 784), nn.Embedding(num_classes, 784)

    def forward(self, z, label, shared_label=None, eval=False):
        return (self.linear0(z) + self.shared(label)).tanh().view(-1, 1, 28, 28)


def load_generator_discriminator(DATA, OPTIMIZATION, MODEL, STYLEGAN, MODULES, RUN, device, logger):
    return Generator(DATA.num_classes, RUN.mixed_precision).to(device), *[None] * 7
