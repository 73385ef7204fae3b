"""`source build` on Debian's PyTorch 2.6.0: with a shared cache, and with nothing to do."""

import shutil
import statistics
from pathlib import Path

from support.commands import Shell
from support.daemons import redis
from support.debian import unpack_source

from benchmarks.builders import TORCHSMITH
from benchmarks.measure import measure_one
from torchsmith.toolchain.bundled import build_tool

_TRIES_WITH_NO_CHANGE = 9


def print_table(scratch: Path) -> None:
    shell = Shell(scratch, TORCHSMITH_HOME=scratch / "home-source")
    unpack_source(shell, scratch / "debian", "pytorch", "trixie")
    build = [TORCHSMITH, "source", "build", "c10"]
    rows = []
    with redis() as server:
        for name in ("first", "elsewhere/second"):
            checkout = shutil.copytree(scratch / "debian/tree", scratch / name, symlinks=True)
            # Each has an empty cache of its own, as on another machine.
            environment = shell.environment | {"CCACHE_DIR": f"{checkout}-ccache"}
            shell.torchsmith("source", "setup", checkout)
            commands = ([*build, "--configure-only"], [*build, f"--cache=redis://{server.address}"])
            configuring, building = (measure_one(argv, checkout, environment)[0].seconds for argv in commands)
            rows.append((configuring, building, configuring + building))
    print("\n| c10, through one Redis | Configure | Build | Both |\n|---|---|---|---|")
    for title, row in zip(("first checkout", "second checkout"), rows, strict=True):
        cells = (f"{seconds:.1f} s ({first / seconds:.1f}x)" for seconds, first in zip(row, rows[0], strict=True))
        print(f"| {title} | {' | '.join(cells)} |")

    ninja = [build_tool("ninja"), "-C", "build-torchsmith/minimal", "c10"]
    # Its first run generates ATen, to check its own manifest.
    measure_one(ninja, checkout, environment)
    measure_one(build, checkout, environment)
    tries = [
        [measure_one(argv, checkout, environment) for argv in (ninja, build)] for _ in range(_TRIES_WITH_NO_CHANGE)
    ]
    if not all("no work to do" in bare and "nothing to build" in ours for (_, bare), (_, ours) in tries):
        raise SystemExit(f"a build with no change did something: {tries}")
    bare, ours = (statistics.median(cost.seconds for cost, _ in column) for column in zip(*tries, strict=True))
    print("\n| c10, with no change | Time | More than Ninja |\n|---|---|---|")
    print(f"| Ninja | {bare:.2f} s | |\n| torchsmith | {ours:.2f} s | {ours - bare:.2f} s |", flush=True)
