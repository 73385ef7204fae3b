"""`--pch` with GCC, on a small tree whose common header has inline functions."""

import json
import re
from pathlib import Path

import pytest
from support.checkout import LISTS, write_checkout
from support.commands import need
from support.miniature import write_tree

MORE_LISTS = """\
option(USE_PRECOMPILED_HEADERS "Precompile" OFF)
set(CMAKE_CXX_STANDARD 17)
include_directories(aten/src .)
add_library(torch_cpu SHARED cpu/plain.cpp cpu/read_macro.cpp cpu/unread_macro.cpp cpu/clash.cpp)
set_source_files_properties(cpu/plain.cpp PROPERTIES COMPILE_DEFINITIONS TORCH_ASSERT_ONLY_METHOD_OPERATORS)
target_link_options(torch_cpu PRIVATE -Wl,--no-undefined)
set_source_files_properties(cpu/read_macro.cpp PROPERTIES COMPILE_DEFINITIONS WIDE)
set_source_files_properties(cpu/unread_macro.cpp PROPERTIES COMPILE_DEFINITIONS EXTRA=7)
add_executable(show cpu/show.cpp)
target_link_libraries(show torch_cpu)
"""
HEADER = """\
#pragma once
#include <memory>
#include <string>
#include <vector>
static const std::string greeting = "hello";
#ifdef WIDE
constexpr int width = 64;
#else
constexpr int width = 32;
#endif
struct Shape {
  std::vector<int> sizes{2, 3};
  int count() const { return sizes[0] * sizes[1]; }
};
inline int next() { static int calls; return ++calls + greeting.size(); }
"""
OTHER_HEADERS = ("ATen/core/dispatch/Dispatcher.h", "torch/library.h", "torch/csrc/autograd/function.h")
OTHER_HEADERS += ("torch/csrc/jit/api/module.h", "torch/csrc/jit/ir/ir.h")
FILES = {
    "CMakeLists.txt": LISTS + MORE_LISTS,
    "aten/src/ATen/ATen.h": HEADER,
    **dict.fromkeys(OTHER_HEADERS, "#ifdef TORCH_ASSERT_ONLY_METHOD_OPERATORS\n#error too large\n#endif\n"),
    "cpu/plain.cpp": "#include <ATen/ATen.h>\nint plain() { return Shape().count() * 100 + next(); }\n",
    "cpu/read_macro.cpp": "#include <ATen/ATen.h>\nint read_macro() { return width; }\n",
    "cpu/unread_macro.cpp": "#include <ATen/ATen.h>\nint unread_macro() { return next() * EXTRA; }\n",
    "cpu/clash.cpp": "static int Shape = 4, width = 5;\nint clash() { return Shape * width; }\n",
    "cpu/show.cpp": """\
#include <cstdio>
#include <initializer_list>
int plain(), read_macro(), unread_macro(), clash();
int main() { for (auto part : {plain, read_macro, unread_macro, clash}) printf("%d ", part()); }
""",
}
SHOWN = "606 64 49 20 "


@pytest.fixture
def build(small, builder, folder):
    """Returns what the program prints, and the files whose objects have prebuilt code."""
    write_checkout(folder, FILES)

    def run(*options, runner=()):
        tree = Path(json.loads(small("build", "show", "--compiler=g++", *options, "--json").stdout)["build_dir"])
        objects = (tree / "CMakeFiles/torch_cpu.dir/cpu").glob("*.o")
        outlined = {
            one.name.partition(".")[0] for one in objects if re.search(rb"torchsmith\.\w{16}", one.read_bytes())
        }
        return builder(*runner, tree / "bin/show").stdout, outlined

    return run


def test_an_outline_gives_the_same_program_and_follows_each_edit(build, small, folder):
    assert build() == (SHOWN, set())
    assert build("--pch") == (SHOWN, {"plain", "unread_macro"})
    assert "nothing to build" in small("build", "show").stderr

    # The first leaves the outline as it is, so ccache has the objects. The second changes only the outline.
    write_tree(folder, {"aten/src/ATen/ATen.h": HEADER.replace("] * sizes", "] + sizes")})
    assert build() == ("506 64 49 20 ", {"plain", "unread_macro"})
    write_tree(folder, {"aten/src/ATen/ATen.h": HEADER.replace("{2, 3}", "{2, 4}")})
    assert build()[0] == "806 64 49 20 "

    write_tree(folder, {"aten/src/ATen/ATen.h": HEADER.replace("sizes[1]", "siezs[1]")})
    assert re.search(r"ATen\.h:13:\d+:.*error.*siezs", small("build", "show", status=1).stderr)
    write_tree(folder, {"aten/src/ATen/ATen.h": HEADER})
    assert build("--debug-info", "cpu/plain.cpp") == (SHOWN, {"unread_macro"})
    assert build("--no-pch") == (SHOWN, set())


def test_a_header_whose_bodies_do_not_compile_by_themselves_is_precompiled_whole(build, folder):
    assert build("--pch")[1]
    later = "struct Later;\ntemplate <class T> int size_of() { return sizeof(T); }\n"
    later += "inline int size() { return size_of<Later>(); }\n"
    files = {name: f"{text}struct Later {{}};\n" for name, text in FILES.items() if name.endswith(".cpp")}
    write_tree(folder, {**files, "aten/src/ATen/ATen.h": HEADER + later})
    assert build() == (SHOWN, set())


@pytest.mark.parametrize(("option", "is_outlined"), [("--profile=asan", True), ("-g", False), ("--release", False)])
def test_a_build_for_a_debugger_or_for_speed_keeps_every_body(build, option, is_outlined):
    shown, outlined = build("--pch", option)
    assert (shown, bool(outlined)) == (SHOWN, is_outlined)


def test_a_board_gets_an_outline_too(build):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    options = ("--pch", "--profile=minimal", "--target=linux-aarch64", "--compiler=aarch64-linux-gnu-g++")
    runner = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    assert build(*options, runner=runner) == (SHOWN, {"plain", "unread_macro"})
