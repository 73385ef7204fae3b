"""Sdk + Target + Toolchain -> Recipe, and its spelling for each kind of compiler."""
