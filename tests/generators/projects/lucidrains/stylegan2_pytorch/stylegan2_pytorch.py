from torch import nn


class StyleVectorizer(nn.Linear):
    def __init__(self, emb, depth, lr_mul=0.1):
        super().__init__(emb, emb)


class Generator(nn.Linear):
    def __init__(self, image_size, latent_dim, network_capacity=16):
        super().__init__(latent_dim, 784)
        self.image_size, self.num_layers = image_size, 3

    def forward(self, styles, input_noise):
        assert styles.shape[1] == self.num_layers
        assert input_noise.shape[1:] == (self.image_size, self.image_size, 1)
        image = super().forward(styles[:, 0]).view(-1, 1, 28, 28)
        return image + input_noise[:, None, :28, :28, 0]
