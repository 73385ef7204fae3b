"""What `check` and the rules learn from models, project files and build folders."""
