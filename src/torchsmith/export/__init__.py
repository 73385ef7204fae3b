"""Renders a Recipe for other build tools."""
