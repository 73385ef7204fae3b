"""`explain` and `check`, each beside the tool with which people do that job by hand."""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.builders import TORCHSMITH
from benchmarks.measure import measure_one
from torchsmith.sdk.model import Sdk

_MAIN = "namespace at { int get_num_threads(); }\nint main() { return at::get_num_threads() < 1; }\n"
_LARGE_LOG_BYTES = 100_000_000
_NOISE = """\
[{0}/400000] Building CXX object caffe2/CMakeFiles/torch_cpu.dir/__/aten/src/ATen/native/Kernel{0}.cpp.o
/src/aten/src/ATen/native/Kernel{0}.cpp:{0}:9: warning: unused variable 'size' [-Wunused-variable]
"""


def _write_logs(folder: Path, sdk: Sdk) -> None:
    """A real link error: only libtorch.so is named. The large log has it after a build's worth of warnings."""
    link = ["g++", "main.cpp", f"-L{sdk.library_dir}", "-ltorch"]
    failure = " ".join(link) + "\n" + subprocess.run(link, cwd=folder, capture_output=True, text=True).stderr
    (folder / "link.log").write_text(failure)
    with (folder / "large.log").open("w") as log:
        written = 0
        while written < _LARGE_LOG_BYTES:
            written += log.write(_NOISE.format(written))
        log.write(failure)


def print_table(sdk: Sdk, scratch: Path) -> None:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "main.cpp").write_text(_MAIN)
    _write_logs(folder, sdk)
    subprocess.run([TORCHSMITH, "build", "main.cpp", "--sdk", sdk.root, "-o", "main"], cwd=folder, capture_output=True)
    environment = {**os.environ, "TORCHSMITH_HOME": str(folder / "home")}
    listing: list[str | Path] = ["nm", "--dynamic", "--demangle", "--defined-only", *sdk.library_dir.glob("*.so")]
    jobs: dict[str, tuple[str, str, list[str | Path]]] = {
        "`explain`, first: indexes the SDK": ("explain link.log", "missing-link-lib, proven", listing),
        "`explain`, again": ("explain link.log", "missing-link-lib, proven", listing),
        "`check`, first": ("check main", "on libtorch", ["ldd", "--function-relocs", "main"]),
        "`check`, again": ("check main", "on libtorch", ["ldd", "--function-relocs", "main"]),
        "`explain`, 100 MB log": (
            "explain large.log",
            "missing-link-lib, proven",
            ["grep", "-iE", "error|undefined", "large.log"],
        ),
    }
    print(f"\n| libtorch {sdk.label} | Time | Peak memory | Peer | Time against the peer's |\n|---|---|---|---|---|")
    for title, (command, expected, peer) in jobs.items():
        by_hand, _ = measure_one(peer, folder, environment)
        cost, output = measure_one([TORCHSMITH, *command.split()], folder, environment, int("explain" in command))
        if expected not in output:
            raise SystemExit(f"`torchsmith {command}` printed:\n{output}")
        figures = f"{cost.seconds:.2f} s | {cost.peak_megabytes:.0f} MB"
        ratio = cost.seconds / by_hand.seconds
        print(f"| {title} | {figures} | {peer[0]}: {by_hand.seconds:.2f} s | {ratio:.1f}x |", flush=True)
