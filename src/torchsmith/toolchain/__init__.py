"""Finds and describes compilers and build tools."""
