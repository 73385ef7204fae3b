"""Gets libtorch, and builds and runs C++ programs on it."""
