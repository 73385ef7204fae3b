"""Errors, files, processes, downloads and the home folder."""
