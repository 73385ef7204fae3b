"""Exports a model from Python with an example, runs it in C++, and compares the two.

`cpp/` is compiled into the runner and copied into new projects. `in_python/` runs in the user's own Python.
"""
