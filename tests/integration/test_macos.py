"""Builds for a Mac against the real arm64 wheel. LLVM, with Zig's Darwin headers, stands in for Xcode."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.commands import need
from support.miniature import write_tree
from support.windows import LLVM

SYSTEM = """\
--- !tapi-tbd
tbd-version: 4
targets: [arm64-macos]
install-name: /usr/lib/libSystem.B.dylib
...
"""
LISTS = """\
cmake_minimum_required(VERSION 3.18)
project(app CXX)
find_package(Torch REQUIRED)
add_executable(app main.cpp)
target_link_libraries(app torch)
"""


@pytest.fixture
def for_mac(once, installed):
    """The options of a build. Only a Mac has its own libraries to link, so their names are left to the loader."""
    need(LLVM / "clang++", LLVM / "ld64.lld", "/usr/lib/llvm-19/include/c++/v1")
    zig = Path(find_spec("ziglang").origin).parent / "lib"

    def fill(folder):
        script = f"""#!/bin/sh
exec {LLVM}/clang++ --target=arm64-apple-macos14 -Qunused-arguments -isysroot '{folder}' -nostdinc++ \\
  -isystem {LLVM.parent}/include/c++/v1 -idirafter '{zig}/libc/include/any-darwin-any' \\
  -fuse-ld=lld -nostdlib++ -Wl,-undefined,dynamic_lookup "$@"
"""
        write_tree(folder, {"clang++": script, "usr/lib/libSystem.tbd": SYSTEM})
        (folder / "clang++").chmod(0o755)

    sdk = installed("2.13.0", "--target", "macos-arm64")
    return sdk, ("--sdk", sdk, "--target", "macos-arm64", "--compiler", once("xcode", fill) / "clang++")


def torch_symbols(shell, program):
    """Those that it wants, each with the library that the linker found it in."""
    listing = shell(LLVM / "llvm-nm", "-m", "--undefined-only", program).stdout
    return set(re.findall(r"(__ZNK?(?:2at|3c10|5torch)\w+) \((.*)\)", listing))


@pytest.mark.long
def test_the_fast_path_links_a_program_that_finds_the_wheels_libraries(shell, folder, for_mac):
    sdk, options = for_mac
    main = "#include <torch/torch.h>\nint main() { return torch::nn::Linear(2, 2)(torch::ones({2})).dim(); }\n"
    write_tree(folder, {"main.cpp": main, "CMakeLists.txt": LISTS})
    shell.torchsmith("clean")
    assert "-fmodule-file=" in shell.torchsmith("build", "main.cpp", *options, "-o", "fast", "-v").stderr
    shell.torchsmith("build", "main.cpp", *options, "-o", "plain", "--no-accelerate")
    wanted = torch_symbols(shell, "fast")
    assert {place for _, place in wanted} == {"from libc10", "from libtorch_cpu"}
    assert wanted >= torch_symbols(shell, "plain")

    by_cmake = shell.json("build", *options)["programs"]["app"]
    for program in ("fast", by_cmake):
        assert f"path {sdk}/lib " in shell(LLVM / "llvm-otool", "-l", program).stdout
        checked = shell.json("check", program)
        assert checked["findings"] == []
        assert str(sdk / "lib/libomp.dylib") in [one["path"] for one in checked["files"][0]["loads"]]
