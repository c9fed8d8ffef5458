"""Find the training runs in a checkpoint directory, and load their weights safely."""
