"""Runs the benchmark, and prints its table as Markdown."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks import cuda, diagnosis, extensions, models, outlines, overlays, scale, source
from benchmarks.builders import BOARD, TORCHSMITH, Peer
from benchmarks.loop import Loop
from torchsmith.sdk.describe import read_sdk
from torchsmith.sdk.layout import require_layout
from torchsmith.sdk.spec import DEFAULT_RELEASE


def installed(*arguments: str) -> Path:
    """Into the user's store, so that a second run downloads nothing."""
    return Path(subprocess.check_output([TORCHSMITH, "sdk", "install", *arguments], text=True).strip())


def stored_peer(*arguments: str) -> Peer:
    return Peer(read_sdk(require_layout(installed(*arguments))))


def main() -> None:
    parts = [
        "programs",
        "release",
        "project",
        "others",
        "extension",
        "sdists",
        "cuda-sdist",
        "cuda",
        "diagnosis",
        "scale",
        "source",
        "outlines",
        "overlays",
        "models",
    ]
    parser = argparse.ArgumentParser(prog="dev.py benchmark", description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", help="run these parts")
    parser.add_argument("--edits", type=int, default=5, help="rebuilds or rounds to take the median of")
    parser.add_argument("--files", type=int, default=20, help="the size of the project")
    parser.add_argument("--chart", type=Path, help="where to write the programs' chart, as SVG")
    parser.add_argument("--python", type=Path, help="a Python that has torch, setuptools and ninja, if not a new one")
    parser.add_argument("--cuda-python", type=Path, help="the same, with a CUDA build of torch")
    given = parser.parse_args()
    parts = given.only or parts
    with tempfile.TemporaryDirectory(prefix="torchsmith-benchmark-") as name:
        scratch = Path(name)
        compiler = subprocess.run(["c++", "--version"], capture_output=True, text=True).stdout.splitlines()[0]
        print(f"libtorch {DEFAULT_RELEASE}, {compiler}, {os.cpu_count()} cores. In brackets: against the peer.")
        loop = Loop(stored_peer(DEFAULT_RELEASE), scratch, given.edits)
        if "programs" in parts:
            loop.time_programs(given.chart)
        if "release" in parts:
            loop.time_release()
        if "project" in parts:
            loop.time_projects(given.files)
        if "others" in parts:
            loop.time_other_builds(stored_peer("2.9.1", "--target", BOARD))
        if {"extension", "sdists", "models"} & set(parts):
            python = given.python or extensions.make_python(scratch / "python", f"torch=={DEFAULT_RELEASE}+cpu")
        if "extension" in parts:
            extensions.time_rebuilds(python, scratch, given.edits)
            extensions.time_torch_compile(python, scratch)
        if "sdists" in parts:
            for sdist in extensions.CPU_SDISTS:
                extensions.time_sdist(sdist, python, scratch)
        if "models" in parts:
            models.print_table(python.absolute(), scratch, given.edits)
        if "cuda-sdist" in parts:
            python = given.cuda_python or extensions.make_python(scratch / "cuda-python", "torch==2.14.1")
            extensions.time_sdist(extensions.CUDA_SDIST, python, scratch)
        if "cuda" in parts:
            cuda.print_table(installed("2.14.1+cu130"), scratch)
        if "diagnosis" in parts:
            for spec in (DEFAULT_RELEASE, "2.14.1+cu130"):
                diagnosis.print_table(read_sdk(require_layout(installed(spec))), scratch)
        if "scale" in parts:
            scale.print_table(loop.peer.sdk, scratch)
        if "source" in parts:
            source.print_table(scratch)
        if "outlines" in parts:
            outlines.print_table(scratch)
        if "overlays" in parts:
            overlays.print_table(scratch)


if __name__ == "__main__":
    main()
