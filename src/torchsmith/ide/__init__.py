"""Sets up Visual Studio, VS Code and CLion, by merging into the files that the user already has."""
