"""The loop of editing and building: single programs, other kinds of build, and projects."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import builders, subjects
from benchmarks.builders import BOARD, TORCHSMITH, Builder, Commands, Peer
from benchmarks.chart import bar_chart
from benchmarks.measure import Cost, measure
from benchmarks.subjects import Subject
from torchsmith.toolchain.bundled import build_tool
from torchsmith.toolchain.parts import parts_folder

# A compiler cache or a flag of the user's would reach some builders and not others.
_DROPPED = ("CXX", "CXXFLAGS", "LDFLAGS", "CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_BUILD_TYPE", "CI", "TORCHSMITH_")
_RUNS = 9
_ROUNDS = 3


class Workshop:
    """One subject in a folder of its own, built in one way."""

    def __init__(self, subject: Subject, builder: Builder, peer: Peer, scratch: Path, home: Path) -> None:
        self.subject, self.folder, self.edits = subject, Path(tempfile.mkdtemp(dir=scratch)), 0
        subject.write(self.folder)
        self.build = builder(self.folder, peer)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
        self.environment |= {"TORCHSMITH_HOME": str(home), "CCACHE_DISABLE": "1"}
        self.environment["PATH"] = f"{build_tool('ninja').parent}{os.pathsep}{self.environment['PATH']}"
        self.program: list[str | Path] = [*self.build.runner, self.folder / "build/program"]

    def _checked(self, commands: Commands) -> Cost:
        cost = measure(commands, self.folder, self.environment)
        printed = subprocess.run(self.program, capture_output=True, text=True).stdout
        if printed.strip() != f"{self.subject.expected}, edit {self.edits}":
            raise SystemExit(f"{self.subject.name} printed {printed!r} after edit {self.edits}")
        return cost

    def first(self) -> float:
        return self._checked(self.build.first).seconds

    def rebuild(self) -> Cost:
        self.edits += 1
        self.subject.edit(self.folder, self.edits)
        return self._checked(self.build.again)

    def rebuilds(self, count: int) -> Cost:
        """Each comes after any follow-up work has ended, as when a person takes a while over an edit."""
        costs = []
        for _ in range(count):
            self.cache("finish")
            costs.append(self.rebuild())
        self.cache("finish")
        return _median(costs)

    def no_change(self, count: int) -> float:
        return max(self._checked(self.build.again).seconds for _ in range(count))

    def cache(self, command: str) -> float:
        return measure([[TORCHSMITH, "cache", command]], self.folder, self.environment).seconds


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.peak_megabytes for cost in costs))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)


def _against(seconds: float, peer: float) -> str:
    return f"{seconds:.2f} s ({peer / seconds:.1f}x)"


def _memory(cost: Cost, peer: Cost) -> str:
    return f"{cost.peak_megabytes:.0f} MB ({cost.peak_megabytes / peer.peak_megabytes:.0%})"


@dataclass(frozen=True)
class _Program:
    stock_first: float
    stock: Cost
    with_pch: float
    cold_first: float
    hasty_rebuild: float
    warm_first: float
    rebuild: Cost
    no_change: float


@dataclass
class Loop:
    peer: Peer
    scratch: Path
    edits: int
    """For torchsmith. A peer's rebuild is long, and is timed once for those."""
    stock_rebuilds: dict[str, float] = field(default_factory=dict)

    def _workshop(self, subject: Subject, builder: Builder, home: str = "warm", peer: Peer | None = None) -> Workshop:
        return Workshop(subject, builder, peer or self.peer, self.scratch, self.scratch / f"home-{home}")

    def _peers_times(self, subject: Subject, builder: Builder, peer: Peer | None = None) -> tuple[float, Cost]:
        workshop = self._workshop(subject, builder, peer=peer)
        return workshop.first(), workshop.rebuild()

    def _warm_up(self, subject: Subject) -> None:
        """With an empty program, which leaves only what every program with that header shares."""
        empty = self._workshop(subjects.empty_like(subject), builders.torchsmith_sources)
        empty.first()
        if (seconds := empty.cache("finish")) > 5:
            print(f"\nThe follow-up work for {subject.header} took {seconds:.0f} s.", flush=True)

    def _time_program(self, subject: Subject) -> _Program:
        peer = self._workshop(subject, builders.stock_cmake)
        stock_first = peer.first()
        with_pch = self._peers_times(subject, builders.cmake_with_pch)[1].seconds
        cold = self._workshop(subject, builders.torchsmith_sources, home=f"cold-{subject.name}")
        cold_times = cold.first(), cold.rebuild().seconds
        cold.cache("stop")
        self._warm_up(subject)
        warm = self._workshop(subject, builders.torchsmith_sources)
        warm_first = warm.first()
        # In turns, since a shared machine's speed drifts by more than the differences that matter here.
        rounds = [(warm.rebuilds(self.edits), peer.rebuild()) for _ in range(_ROUNDS)]
        rebuild, stock = (_median(costs) for costs in zip(*rounds, strict=True))
        warm_times = warm_first, rebuild, warm.no_change(self.edits)
        self.stock_rebuilds[subject.name] = stock.seconds
        print(f"{subject.name}: {_against(warm_times[1].seconds, stock.seconds)}", file=sys.stderr)
        return _Program(stock_first, stock, with_pch, *cold_times, *warm_times)

    def time_programs(self, chart: Path | None) -> None:
        times = {subject.name: self._time_program(subject) for subject in subjects.programs()}
        print_table(
            ["Rebuild", "Stock CMake", "With a precompiled header", "torchsmith", "Against that header", "Peak memory"],
            (
                [
                    name,
                    f"{one.stock.seconds:.1f} s",
                    _against(one.with_pch, one.stock.seconds),
                    _against(one.rebuild.seconds, one.stock.seconds),
                    f"{one.with_pch / one.rebuild.seconds:.1f}x",
                    _memory(one.rebuild, one.stock),
                ]
                for name, one in times.items()
            ),
        )
        print_table(
            ["First build", "Stock CMake", "Warm cache", "Empty cache", "An edit right after that", "No change"],
            (
                [
                    name,
                    f"{one.stock_first:.1f} s",
                    _against(one.warm_first, one.stock_first),
                    f"{one.cold_first:.1f} s ({one.cold_first / one.stock_first:.2f} of stock's time)",
                    _against(one.hasty_rebuild, one.stock.seconds),
                    f"{one.no_change:.2f} s",
                ]
                for name, one in times.items()
            ),
        )
        small = [times[name] for name in subjects.SMALL_PROGRAMS]
        means = {
            "a rebuild against stock CMake": [one.stock.seconds / one.rebuild.seconds for one in small],
            "a rebuild against a precompiled header": [one.with_pch / one.rebuild.seconds for one in small],
            "a first build with a warm cache": [one.stock_first / one.warm_first for one in small],
        }
        said = "; ".join(f"{name}, {statistics.geometric_mean(ratios):.1f}x" for name, ratios in means.items())
        print(f"\nGeometric means over {', '.join(subjects.SMALL_PROGRAMS)}: {said}.", flush=True)
        if chart:
            names = ("stock CMake", "CMake with a precompiled header", "torchsmith")
            rows = {name: (one.stock.seconds, one.with_pch, one.rebuild.seconds) for name, one in times.items()}
            groups = {name: dict(zip(names, row, strict=True)) for name, row in rows.items()}
            chart.write_text(bar_chart("A rebuild after an edit", groups))

    def _pair(self, subject: Subject, peers: Builder, ours: Builder) -> tuple[Workshop, Workshop, list[str]]:
        theirs, own = self._workshop(subject, peers), self._workshop(subject, ours)
        theirs.first()
        peers_time = theirs.rebuild().seconds
        own.first()
        return theirs, own, [f"{peers_time:.1f} s", _against(own.rebuilds(self.edits).seconds, peers_time)]

    def time_release(self) -> None:
        rows = []
        for subject in map(subjects.program, ("train", "loops")):
            *pair, cells = self._pair(
                subject,
                partial(builders.stock_cmake, build_type="Release"),
                partial(builders.torchsmith_sources, options=["--release"]),
            )
            # In turns, so that a slow minute falls on both.
            runs = [[measure([one.program], one.folder, one.environment).seconds for one in pair] for _ in range(_RUNS)]
            for column in zip(*runs, strict=True):
                cells.append(f"{statistics.median(column):.2f} s ({min(column):.2f} to {max(column):.2f})")
            rows.append([subject.name, *cells])
        print_table(
            ["`--release`", "Stock CMake's rebuild", "torchsmith's", "g++'s program runs", "torchsmith's"], rows
        )

    def time_other_builds(self, board: Peer) -> None:
        train, sources = subjects.program("train"), builders.torchsmith_sources
        debug = self._pair(train, partial(builders.stock_cmake, build_type="Debug"), partial(sources, options=["-g"]))[
            2
        ]
        stock = self.stock_rebuilds.get(train.name) or self._peers_times(train, builders.stock_cmake)[1].seconds
        with_gcc = self._peers_times(train, partial(sources, options=["--compiler=g++"]))[1].seconds
        # The sysroot is installed beforehand.
        parts_folder().mkdir(parents=True, exist_ok=True)
        (self.scratch / "home-warm" / "systems").symlink_to(parts_folder())
        cross_gcc = self._workshop(train, builders.cross_gcc, peer=board).first()
        cross = self._workshop(train, builders.torchsmith_cross, peer=board)
        cross.first()
        rows = [
            ["`-g`, against stock CMake's Debug", *debug],
            ["`--compiler g++`, against stock CMake", f"{stock:.1f} s", _against(with_gcc, stock)],
            [
                f"`--target {BOARD}`, against one cross g++ command",
                f"{cross_gcc:.1f} s",
                _against(cross.rebuilds(self.edits).seconds, cross_gcc),
            ],
        ]
        print_table(["Rebuild of train", "The peer", "torchsmith"], rows)

    def time_extension(self) -> None:
        _, _, cells = self._pair(subjects.program("train"), builders.cpp_extension, builders.torchsmith_sources)
        print_table(["Rebuild", "torch.utils.cpp_extension", "torchsmith"], [["train", *cells]])

    def time_projects(self, files: int) -> None:
        small, large = subjects.project(files), subjects.project(10 * files)
        self._warm_up(small)
        stock_first, stock = self._peers_times(small, builders.stock_cmake)
        own = self._workshop(small, builders.torchsmith_project)
        first, first_edit = own.first(), own.rebuilds(1).seconds
        later_edits, no_change = own.rebuilds(self.edits).seconds, own.no_change(self.edits)
        larger = self._workshop(large, builders.torchsmith_project)
        larger_first, larger_no_change = larger.first(), larger.no_change(self.edits)
        edits = [_against(seconds, stock.seconds) for seconds in (first_edit, later_edits)]
        growth = f"{larger_first:.1f} s ({larger_first / first:.1f} times as long)"
        rows = [
            [f"{files} files, stock CMake", f"{stock_first:.1f} s", f"{stock.seconds:.1f} s", "", ""],
            [f"{files} files, torchsmith", _against(first, stock_first), *edits, f"{no_change:.2f} s"],
            [f"{10 * files} files, torchsmith", growth, "", "", f"{larger_no_change:.2f} s"],
        ]
        print_table(["Project", "Clean build", "A file's first edit", "Its later edits", "No change"], rows)
