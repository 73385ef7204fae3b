"""Runs the benchmark, and prints its table as Markdown."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import builders, diagnosis, overlays, source, subjects
from benchmarks.builders import BOARD, TORCHSMITH, Builder, Peer
from benchmarks.measure import Cost, measure
from benchmarks.subjects import Subject
from torchsmith.sdk.describe import read_sdk
from torchsmith.sdk.layout import require_layout
from torchsmith.sdk.sources import pytorch_index
from torchsmith.sdk.spec import DEFAULT_RELEASE
from torchsmith.toolchain.bundled import build_tool
from torchsmith.toolchain.parts import parts_folder

# A compiler cache or a flag of the user's would reach some builders and not others.
_DROPPED = ("CXX", "CXXFLAGS", "LDFLAGS", "CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_BUILD_TYPE", "TORCHSMITH_CXX")


@dataclass(frozen=True)
class Row:
    first: Cost
    rebuild: Cost
    no_change: Cost


def make_peer(folder: Path) -> Peer:
    """cpp_extension needs torch as a Python package, so every builder takes its SDK from one."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/python", "-m", "pip", "install", "--quiet", f"torch=={DEFAULT_RELEASE}+cpu"]
    if subprocess.run(install, capture_output=True).returncode:
        subprocess.run([*install, f"--extra-index-url={pytorch_index(nightly=False, device='cpu')}"], check=True)
    return Peer(read_sdk(require_layout(folder)), folder / "bin/python")


def run_one(subject: Subject, builder: Builder, peer: Peer, scratch: Path, home: Path, edits: int) -> Row:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    subject.write(folder)
    build = builder(folder, peer)
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    environment |= {"TORCHSMITH_HOME": str(home), "CCACHE_DISABLE": "1"}
    environment["PATH"] = f"{build_tool('ninja').parent}{os.pathsep}{environment['PATH']}"

    def checked(commands: builders.Commands, edit: int) -> Cost:
        cost = measure(commands, folder, environment)
        printed = subprocess.run([*build.runner, folder / "build/program"], capture_output=True, text=True).stdout
        if printed.strip() != f"{subject.expected}, edit {edit}":
            raise SystemExit(f"{subject.name} printed {printed!r} after edit {edit}")
        return cost

    def median(costs: list[Cost]) -> Cost:
        return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_megabytes for cost in costs))

    first = checked(build.first, 0)
    rebuilds = []
    for edit in range(1, edits + 1):
        subject.edit(folder, edit)
        rebuilds.append(checked(build.again, edit))
    return Row(first, median(rebuilds), median([checked(build.again, edits) for _ in range(edits)]))


def print_table(subject: Subject, first_title: str, rows: dict[str, Row]) -> None:
    stock = next(iter(rows.values()))
    print(f"\n| {subject.name} | {first_title} | Rebuild after an edit | No change | Rebuild's peak memory |")
    print("|---|---|---|---|---|")
    for name, row in rows.items():
        first = f"{row.first.seconds:.1f} s ({stock.first.seconds / row.first.seconds:.2f}x)"
        rebuild = f"{row.rebuild.seconds:.2f} s ({stock.rebuild.seconds / row.rebuild.seconds:.1f}x)"
        memory = (
            f"{row.rebuild.peak_megabytes:.0f} MB ({row.rebuild.peak_megabytes / stock.rebuild.peak_megabytes:.0%})"
        )
        print(f"| {name} | {first} | {rebuild} | {row.no_change.seconds:.2f} s | {memory} |", flush=True)


def installed(*arguments: str) -> Path:
    """Into the user's store, so that a second run downloads nothing."""
    return Path(subprocess.check_output([TORCHSMITH, "sdk", "install", *arguments], text=True).strip())


def time_programs(peer: Peer, scratch: Path, edits: int) -> None:
    for subject in subjects.programs():
        home = scratch / f"home-{subject.name}"
        rows = {name: run_one(subject, one, peer, scratch, home, edits) for name, one in builders.FOR_PROGRAMS.items()}
        print_table(subject, "First build, empty cache", rows)


def time_project(peer: Peer, scratch: Path, edits: int, files: int) -> None:
    home, subject = scratch / "home-project", subjects.project(files)
    # Another program warms the cache, as it would for a user.
    run_one(subjects.programs()[0], builders.torchsmith_sources, peer, scratch, home, 1)
    rows = {name: run_one(subject, one, peer, scratch, home, edits) for name, one in builders.FOR_PROJECTS.items()}
    print_table(subject, "Clean build, warm cache", rows)


def time_board(scratch: Path, edits: int) -> None:
    peer = Peer(read_sdk(require_layout(installed("2.9.1", "--target", BOARD))), Path(sys.executable))
    for subject in subjects.programs():
        # The sysroot is installed beforehand, and only the cache is empty.
        home = scratch / f"home-{BOARD}-{subject.name}"
        home.mkdir()
        parts_folder().mkdir(parents=True, exist_ok=True)
        (home / "systems").symlink_to(parts_folder())
        rows = {name: run_one(subject, one, peer, scratch, home, edits) for name, one in builders.FOR_BOARDS.items()}
        print_table(replace(subject, name=f"{subject.name}, for {BOARD}"), "First build, empty cache", rows)


def main() -> None:
    parts = ["programs", "project", "board", "diagnosis", "source", "overlays"]
    parser = argparse.ArgumentParser(prog="dev.py benchmark", description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--edits", type=int, default=1, help="rebuilds to take the median of")
    parser.add_argument("--files", type=int, default=20, help="the size of the project")
    given = parser.parse_args()
    parts = [given.only] if given.only else parts
    with tempfile.TemporaryDirectory(prefix="torchsmith-benchmark-") as name:
        scratch = Path(name)
        compiler = subprocess.run(["c++", "--version"], capture_output=True, text=True).stdout.splitlines()[0]
        print(f"libtorch {DEFAULT_RELEASE}, {compiler}, {os.cpu_count()} cores. In brackets: against the first row.")
        if {"programs", "project"} & set(parts):
            peer = make_peer(scratch / "python")
        if "programs" in parts:
            time_programs(peer, scratch, given.edits)
        if "project" in parts:
            time_project(peer, scratch, given.edits, given.files)
        if "board" in parts:
            time_board(scratch, given.edits)
        if "diagnosis" in parts:
            for spec in (DEFAULT_RELEASE, "2.14.1+cu130"):
                diagnosis.print_table(read_sdk(require_layout(installed(spec))), scratch)
        if "source" in parts:
            source.print_table(scratch)
        if "overlays" in parts:
            overlays.print_table(scratch)


if __name__ == "__main__":
    main()
