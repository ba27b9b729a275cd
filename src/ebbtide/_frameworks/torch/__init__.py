"""Pins the tensors of each PyTorch operator, for `ebbtide.torch`."""
