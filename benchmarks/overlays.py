"""`source try` on a seeded sample of PyTorch's files: how many it takes, how fast, and that no result changes."""

import json
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from support.commands import Shell
from support.debian import unpack_source

from benchmarks.builders import TORCHSMITH

_FOLDERS = {"aten/src/ATen/native": 40, "aten/src/ATen/native/cpu": 10}
_SEED = 0
_VARIABLES = {"OMP_NUM_THREADS": 1, "TORCHSMITH_FOLLOW_UP": 0}


class _Outcome(NamedTuple):
    verdict: str
    has_outline: bool = False
    seconds: tuple[float, ...] = ()


def print_table(scratch: Path) -> None:
    shell = Shell(scratch, **_VARIABLES)
    unpack_source(shell, scratch / "overlays", "pytorch", "trixie")
    checkout, python = scratch / "overlays/tree", scratch / "conda/bin/python"
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.invalid", "commit", "-mImport"],
    ):
        shell("git", *words, cwd=checkout)
    packages = ("pytorch=2.6.0=cpu*", "python=3.11", "numpy", "pip")
    shell("micromamba", "create", "--yes", "--override-channels", "-cconda-forge", "-p", python.parents[1], *packages)
    shell(python, "-m", "pip", "install", "expecttest", "hypothesis")
    workload = (python, Path(__file__).with_name("operators.py"), scratch / "results.pt")
    operators = shell(*workload).stdout.strip()
    if (again := shell(*workload).stdout) != "different: []\n":
        raise SystemExit(f"the samples do not repeat: {again}")

    def measured(path: Path) -> _Outcome:
        # A home for each thread, so that neither waits for the other's background task.
        own = Shell(scratch, TORCHSMITH_HOME=scratch / f"home-{threading.get_ident()}", **_VARIABLES)
        text = path.read_bytes()
        outcome = _measure(own, path, python, workload)
        path.write_bytes(text)
        return outcome

    print(f"\n| Sample | Results unchanged for {operators} operators | Called | With an outline ", end="")
    print("| First try | Next edit, `--no-accelerate` | Next edit | Background task |\n" + "|---" * 8 + "|")
    rows = []
    for folder, count in _FOLDERS.items():
        sample = random.Random(_SEED).sample(sorted((checkout / folder).glob("*.cpp")), count)
        with ThreadPoolExecutor(2) as threads:
            outcomes = list(threads.map(measured, sample))
        good = [one for one in outcomes if one.verdict in ("ran", "loaded")]
        first, plain, fast, task = map(statistics.median, zip(*(one.seconds for one in good), strict=True))
        called, outlined = sum(one.verdict == "ran" for one in good), sum(one.has_outline for one in good)
        print(f"| `{folder}/*.cpp` | {len(good)} of {count} | {called} | {outlined} | {first:.1f} s ", end="")
        print(f"| {plain:.1f} s | {fast:.1f} s ({plain / fast:.1f}x) | {task:.0f} s |", flush=True)
        rows += [f"- {path.name}: {one.verdict}" for path, one in zip(sample, outcomes, strict=True) if one not in good]
    print("", *rows, sep="\n")


def _measure(shell: Shell, path: Path, python: Path, workload: tuple) -> _Outcome:
    report = shell.folder / f"{path.stem}.json"
    command = (TORCHSMITH, "source", "try", path, "-j1", "--report", report)

    def timed(*words, status: int | None = 0) -> tuple[float, str]:
        start = time.perf_counter()
        said = shell(*words, status=status).stderr
        return round(time.perf_counter() - start, 1), said

    def after_an_edit(*options, status: int | None = 0) -> tuple[float, str]:
        # Like most edits, it moves the lines that error messages hold.
        path.write_bytes(path.read_bytes().replace(b"\nnamespace", b"\n\nnamespace", 1))
        return timed(*command, "--sdk", python, *options, status=status)

    first, said = after_an_edit(status=None)
    if "error: " in said:
        return _Outcome(f"refused: {said.partition('error: ')[2].splitlines()[0]}")
    task = 0.0
    # A file that cannot use its outline then asks for a header with every body.
    for _ in range(2):
        task += timed(TORCHSMITH, "cache", "finish")[0]
        after_an_edit()
    after_an_edit("--no-accelerate")
    seconds = (first, after_an_edit("--no-accelerate")[0], after_an_edit()[0], task)
    result = shell(*command, "-v", "--", *workload)
    if result.stdout != "different: []\n":
        return _Outcome(f"WRONG: {result.stdout} {result.stderr[-300:]}")
    has_outline = "with prebuilt code" in result.stderr and "cannot use an outline" not in result.stderr
    shell(TORCHSMITH, "cache", "prune", "--to", "1GB")
    return _Outcome("ran" if any(json.loads(report.read_text())["ran"].values()) else "loaded", has_outline, seconds)
