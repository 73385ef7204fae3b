"""Finds, describes and gets libtorch and NVIDIA's libraries."""
