"""Builds, runs and tests the user's programs."""
