"""Times torchsmith beside today's ways to build on libtorch. docs/benchmark.md has the method."""

import sys
from pathlib import Path

# The tests' helpers fetch real source and start real servers.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
