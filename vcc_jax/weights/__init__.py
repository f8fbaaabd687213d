"""Published weights and PyTorch checkpoints: fetching, reading and fitting them into a model."""
