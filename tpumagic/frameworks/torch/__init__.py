"""PyTorch and torch_xla."""
