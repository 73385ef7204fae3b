"""A program with all that it needs, in a folder that can be moved."""
