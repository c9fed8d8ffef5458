"""Small GAN experiments with known results, which are the ground truth for the diagnosis."""
