"""Stateless tensor operators. A Triton kernel sits beside the plain PyTorch version that specifies it."""
