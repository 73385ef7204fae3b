"""Each reader on an input of the usual size, and on one ten times as large. The first is the peer of the second."""

import json
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.builders import TORCHSMITH
from benchmarks.measure import measure_one
from torchsmith.sdk.model import Sdk

Job = Callable[[Sdk, Path, int], tuple[list[str], int]]
"""Writes an input of that size into the folder, and gives the command with its exit status."""


def _archive(sdk: Sdk, folder: Path, entries: int) -> tuple[list[str], int]:
    needed = [*sdk.root.glob("share/cmake/*/*.cmake"), *sdk.root.glob("include/ATen/ATen.h")]
    needed += [*sdk.root.glob("include/torch/csrc/api/include/torch/*.h"), *sdk.library_dir.iterdir()]
    with zipfile.ZipFile(folder / "libtorch.zip", "w") as archive:
        archive.writestr("libtorch/build-version", sdk.label)
        for path in filter(Path.is_file, needed):
            archive.write(path, Path("libtorch", path.relative_to(sdk.root)))
        for number in range(entries):
            archive.writestr(f"libtorch/include/more/{number // 1000}/{number}.h", "// A header\n" * 300)
    return ["sdk", "install", "libtorch.zip"], 0


def _log(_: Sdk, folder: Path, megabytes: int) -> tuple[list[str], int]:
    line = "main.cpp:(.text+0x{0:x}): undefined reference to `at::absent_{0}(at::Tensor const&)'\n"
    with (folder / "link.log").open("w") as log:
        log.writelines(map(line.format, range(megabytes * 10**6 // len(line))))
    return ["explain", "--", "sh", "-c", "cat link.log; exit 3"], 3


def _library(sdk: Sdk, folder: Path, symbols: int) -> tuple[list[str], int]:
    (folder / "a.s").write_text("".join(f".globl f{n}\nf{n}: .quad other{n}\n" for n in range(symbols)))
    (folder / "b.s").write_text("".join(f".globl other{n}\nother{n}: .byte 0\n" for n in range(symbols)))
    link = ["g++", "-shared", "-Wl,--no-as-needed,-z,notext", f"-Wl,-rpath,{folder},-rpath,{sdk.library_dir}"]
    for name, needs in {"b": [], "a": ["-L.", "-lb", sdk.libraries["c10"]]}.items():
        subprocess.run([*link, f"{name}.s", *needs, "-o", f"lib{name}.so"], cwd=folder, check=True, capture_output=True)
    return ["check", "liba.so"], 0


def _database(sdk: Sdk, folder: Path, files: int) -> tuple[list[str], int]:
    flags = f"-std=c++{sdk.cxx_standard} " + " ".join(f"-I{path}" for path in sdk.include_dirs)
    entries = [
        {"directory": str(folder), "file": f"{n}.cpp", "command": f"g++ {flags} -c {n}.cpp"} for n in range(files)
    ]
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    return ["check", "compile_commands.json"], 0


_JOBS: dict[str, tuple[Job, int]] = {
    "`sdk install`: entries of an archive": (_archive, 12_000),
    "`explain`: megabytes of link errors": (_log, 10),
    "`check`: symbols of a library": (_library, 30_000),
    "`check`: files of a compilation database": (_database, 2_000),
}


def print_table(sdk: Sdk, scratch: Path) -> None:
    print("\n| Input | Usual size | Its cost | Ten times that | Time | Memory |\n|---|---|---|---|---|---|")
    for title, (job, size) in _JOBS.items():
        costs = []
        for factor in (1, 10):
            # A command's peak memory starts at that of its parent, so another process makes the input.
            with tempfile.TemporaryDirectory(dir=scratch) as name, ProcessPoolExecutor(1) as maker:
                words, status = maker.submit(job, sdk, Path(name), size * factor).result()
                environment = {**os.environ, "TORCHSMITH_HOME": f"{name}/home"}
                costs.append(measure_one([TORCHSMITH, *words], Path(name), environment, status)[0])
        usual, large = costs
        figures = " | ".join(f"{cost.seconds:.2f} s, {cost.peak_megabytes:.0f} MB" for cost in costs)
        ratios = f"{large.seconds / usual.seconds:.1f}x | {large.peak_megabytes / usual.peak_megabytes:.1f}x"
        print(f"| {title} | {size:,} | {figures} | {ratios} |", flush=True)
