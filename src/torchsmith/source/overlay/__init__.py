"""`source try`: edited files, compiled alone, take the place of their old selves in a prebuilt libtorch."""
