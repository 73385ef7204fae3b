"""The tools that come with torchsmith as wheels: CMake, Ninja, and the Clang and lld inside `ziglang`."""

import shlex
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import digest, stamp, write_if_changed
from torchsmith.system.home import cache_folder
from torchsmith.system.process import find_program
from torchsmith.toolchain.compiler import Compiler, describe_compiler

_EXE = ".exe" if sys.platform == "win32" else ""


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def build_tool(name: str) -> Path:
    """cmake, ctest or ninja itself, not the Python script that pip puts in front of it."""
    if name == "ninja":
        schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
        folders = [Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes]
    else:
        folders = [package / "data" / "bin" for package in [_package_folder("cmake")] if package]
    for folder in folders:
        if (path := folder / f"{name}{_EXE}").is_file():
            return path
    if on_path := find_program(name):
        return Path(on_path)
    raise TorchsmithError(f"{name} was not found", "Install torchsmith again with pip, which brings it along.")


def bundled_clang() -> list[str] | None:
    """`zig c++` would use libc++, which cannot link to libtorch. `zig clang` is plain Clang."""
    package = _package_folder("ziglang")
    if package is None:
        return None
    return [str(package / "zig"), "clang", "--driver-mode=g++", "-resource-dir", str(package / "lib")]


def bundled_lld() -> list[str] | None:
    package = _package_folder("ziglang")
    return [str(package / "zig"), "ld.lld"] if package else None


def write_script(path: Path, argv: Sequence[str]) -> None:
    """GCC and ccache both want a tool to be one word."""
    write_if_changed(path, f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n', executable=True)


def stand_in_for(gcc: Compiler) -> Compiler | None:
    """The bundled Clang, set up to use `gcc`'s standard library and to make objects that link with `gcc`'s.

    An `ld.lld` lies beside it.
    """
    clang, lld = bundled_clang(), bundled_lld()
    if not clang or not lld or gcc.family != "gcc" or gcc.target.system != "linux" or len(gcc.argv) > 1:
        return None
    clang += [f"--target={gcc.triple}"]
    clang += [f"--sysroot={gcc.sysroot}"] if gcc.sysroot else []
    # By itself Clang takes the newest GCC's folder, which may have no C++ headers.
    for folder in gcc.include_dirs:
        clang += ["-stdlib++-isystem", folder] if "c++" in Path(folder).parts else []
    # Clang 18 began to mangle some templates in a way that GCC does not.
    clang += ["-fclang-abi-compat=17", f"-std=gnu++{gcc.default_standard}", "-Qunused-arguments"]
    tools = cache_folder("tools") / digest(clang, stamp(clang[:1]))
    for name, argv in {"clang++": clang, "ld.lld": lld, f"{gcc.triple}-ld.lld": lld}.items():
        write_script(tools / name, argv)
    try:
        return describe_compiler([str(tools / "clang++")])
    except (TorchsmithError, OSError):
        return None
