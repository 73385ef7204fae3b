"""Times torchsmith beside today's ways to build on libtorch. docs/benchmark.md has the method."""
