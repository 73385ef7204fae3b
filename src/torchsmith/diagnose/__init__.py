"""Says why something failed or will fail, from the log, the binaries and the SDK together."""
