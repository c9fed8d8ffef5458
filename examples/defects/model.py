"""A conditional GAN for colour tiles of 16 x 16 pixels, small enough to train in a minute.

Importing this file has no side effects, so ganaudit can load the generator from it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

CLASS_COUNT = 5
IMAGE_SIZE = 16
# The sizes of the three parts of a latent.
GLAZE_DIM = 8
MARK_DIM = 16
LIGHT_DIM = 25
LATENT_DIM = GLAZE_DIM + MARK_DIM + LIGHT_DIM
BLOB_COUNT = 10


def build_mlp(in_features: int, out_features: int, width: int = 64) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, out_features),
    )


class Generator(nn.Module):
    """Maps latents and class labels to images in [-1, 1].

    It renders a background glaze and blends Gaussian blobs onto it. Transposed convolutions would
    be more general, but they do not learn thin lines in so few steps.
    """

    z_dim = LATENT_DIM

    def __init__(self) -> None:
        super().__init__()
        self.colour = build_mlp(GLAZE_DIM, 3)
        self.light = nn.Linear(LIGHT_DIM, 5 * 5, bias=False)
        self.class_embedding = nn.Embedding(CLASS_COUNT, 8)
        self.blobs = build_mlp(MARK_DIM + 8, 4 * BLOB_COUNT)
        self.ink = nn.Parameter(torch.zeros(CLASS_COUNT, 3, 1, 1))
        self.noise_scale = nn.Parameter(torch.tensor(0.1))

    def render_glaze(self, z_colour: Tensor, z_light: Tensor) -> Tensor:
        colour = torch.sigmoid(4 * self.colour(z_colour))[..., None, None]
        light = interpolate(self.light(z_light).view(-1, 1, 5, 5), IMAGE_SIZE, mode="bilinear")
        return colour * (1 + light / 10)

    def render_mask(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return the defect's opacity mask: Gaussian blobs around a centre that `z` sets."""
        blobs = self.blobs(torch.cat([z, self.class_embedding(labels)], dim=1)).view(
            -1, 4, BLOB_COUNT, 1
        )
        centres = IMAGE_SIZE / 2 + 2 * z[:, :2, None, None] + 6 * blobs[:, :2]
        widths, weights = 0.4 + blobs[:, 2:3].exp() / 3, (blobs[:, 3] - 2).exp()
        distances = (torch.arange(IMAGE_SIZE, device=z.device) + 0.5 - centres) / widths
        rows, columns = torch.exp(-distances.clamp(-6, 6).square() / 2).unbind(dim=1)
        return torch.tanh((weights * rows).mT @ columns)[:, None]

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        z_colour, z_mark, z_light = z.split([GLAZE_DIM, MARK_DIM, LIGHT_DIM], dim=1)
        ink = torch.sigmoid(10 * self.ink[labels])
        tiles = torch.lerp(
            self.render_glaze(z_colour, z_light), ink, self.render_mask(z_mark, labels)
        )
        return (2 * tiles - 1 + self.noise_scale / 10 * torch.randn_like(tiles)).clamp(-1, 1)


class Discriminator(nn.Module):
    """A projection discriminator (Miyato and Koyama, 2018).

    A defect is faint compared with a tile's colour, so the two are scored by separate branches.
    """

    def __init__(self) -> None:
        super().__init__()
        self.colour = build_mlp(3, 1)
        self.detail = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 32, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(32, 32, 3, padding=1),
            nn.LeakyReLU(0.2),
        )
        self.pooled = nn.Sequential(nn.Linear(2 * 32, 64), nn.LeakyReLU(0.2))
        self.class_embedding = nn.Embedding(CLASS_COUNT, 64)
        nn.init.normal_(self.class_embedding.weight, std=0.1)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        colour = images.mean(dim=(2, 3))
        detail = self.detail(4 * (images - colour[..., None, None])).flatten(2)
        features = self.pooled(torch.cat([detail.mean(dim=2), detail.amax(dim=2)], dim=1))
        return self.colour(colour).squeeze(1) + (features * self.class_embedding(labels)).sum(dim=1)
