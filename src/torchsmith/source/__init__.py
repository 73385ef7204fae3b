"""Builds PyTorch and libtorch from a checkout."""
