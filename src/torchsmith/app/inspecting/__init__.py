"""`debug` and `profile`."""
