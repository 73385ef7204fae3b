"""Changes copies of binaries. strip, patchelf and install_name_tool each run on one kind of host only."""
