"""`source build --pch` with g++ on Debian's PyTorch 2.6.0: seeded samples of its files, beside its own commands."""

import json
import random
import shlex
from pathlib import Path

from support.commands import Shell
from support.debian import unpack_source

from benchmarks.measure import measure_one

_TARGETS = {"torch_cpu": 40, "test_api": 8}
_SEED = 0


def _without_header(argv: list[str]) -> list[str]:
    at = next((index for index, arg in enumerate(argv) if arg.endswith("/cmake_pch.hxx")), 0)
    return [*argv[: at - 1], *argv[at + 1 :]] if at else argv


def print_table(scratch: Path) -> None:
    shell = Shell(scratch, TORCHSMITH_HOME=scratch / "home-outlines", CCACHE_DISABLE=1)
    unpack_source(shell, scratch / "outlines", "pytorch", "trixie")
    generators = ("ATEN_CPU_FILES_GEN_TARGET", "generate-torch-sources")
    built = shell.json("source", "build", *generators, "--pch", "--compiler=g++", cwd=scratch / "outlines/tree")
    tree = Path(built["build_dir"])
    entries = json.loads((tree / "compile_commands.json").read_text())
    launcher = [tree / "torchsmith/launch", "--outline"]

    def cpu_seconds(argv: list[str | Path]) -> float:
        return measure_one(argv, tree, shell.environment)[0].cpu_seconds

    print("\n| Files | PyTorch's own commands | With `--pch` | Share | The outline, once |\n|---|---|---|---|---|")
    for target, count in _TARGETS.items():
        own = [one for one in entries if f"/{target}.dir/" in one["output"]]
        header = next(one for one in own if one["output"].endswith(".gch"))
        once = cpu_seconds([*launcher, *shlex.split(header["command"]), "-MD", "-MF", scratch / "header.d"])
        files = sorted((one["file"], one["command"]) for one in own if one["file"].endswith((".cpp", ".cc")))
        stock = ours = 0.0
        for _, command in random.Random(_SEED).sample(files, count):
            argv = shlex.split(command)
            stock += cpu_seconds([*_without_header(argv)])
            ours += cpu_seconds([*launcher, *argv])
        cells = f"{stock:.0f} s | {ours:.0f} s | {ours / stock:.0%} | {once:.0f} s"
        print(f"| {count} of the {len(files)} of `{target}` | {cells} |", flush=True)
