"""Reads what compilers, linkers, build tools and loaders print."""
