"""A project's stored choices: torchsmith.toml and torchsmith.lock."""
