"""Real compilers on real headers."""

import shutil
import sys
from pathlib import Path

import pytest
import ziglang
from support.commands import need
from support.faults import checked, explained, includes
from support.miniature import write_tree

CHECK_SYNTAX = ("-fsyntax-only", "main.cpp")


@pytest.mark.parametrize("compiler", ["g++", "clang++-19"])
def test_include_path(shell, folder, cpu_sdk, compiler):
    need(compiler)
    write_tree(folder, {"main.cpp": "#include <torch/version.h>\n"})
    command = [compiler, f"-I{cpu_sdk}/include", *CHECK_SYNTAX]
    shell(*command, *explained(shell, "include-path", *command).typed())


def test_cxx_standard(shell, folder, debian_sdk):
    write_tree(folder, {"main.cpp": "#include <c10/util/C++17.h>\n"})
    command = ["g++", "-std=c++11", *CHECK_SYNTAX]
    found = explained(shell, "cxx-standard", *command)
    assert "-std=c++11" in found.text
    shell(*command, *found.typed())


def test_windows_macros(shell, folder, cpu_sdk):
    # Microsoft's windows.h cannot be had, so its macro is spelt out.
    macros = "#include <bits/stdc++.h>\n#ifndef NOMINMAX\n#define max(a, b) ((a) > (b) ? (a) : (b))\n#endif\n"
    write_tree(folder, {"main.cpp": macros + "#include <c10/util/SmallVector.h>\n"})
    command = ["g++", "-std=c++20", *includes(cpu_sdk), *CHECK_SYNTAX]
    shell(*command, *explained(shell, "windows-macros", *command).typed())


def test_qt_slots(shell, folder, debian_sdk):
    write_tree(folder, {"main.cpp": "#include <QtCore/qtmetamacros.h>\n#include <ATen/core/ivalue.h>\n"})
    qt = shell("pkg-config", "--cflags", "Qt6Core").stdout.split()
    command = ["g++", "-std=c++17", "-fPIC", *qt, *CHECK_SYNTAX]
    shell(*command, *explained(shell, "qt-slots", *command).typed())


def test_vendored_header_clash(shell, folder, cpu_sdk):
    write_tree(folder, {"own.h": "#define LOG(text) puts(text)\n"})
    lines = ["#include <c10/util/logging_is_not_google_glog.h>", '#include "own.h"', ""]
    write_tree(folder, {"main.cpp": "\n".join(lines)})
    command = ["g++", "-std=c++20", "-Werror", *includes(cpu_sdk), "-E", "-o", "main.ii", "main.cpp"]
    lines.insert(1, explained(shell, "vendored-header-clash", *command).quoted[0])
    write_tree(folder, {"main.cpp": "\n".join(lines)})
    shell(*command)


def test_nvcc_host_mismatch(shell, folder):
    need("nvcc")
    zig = Path(ziglang.__file__).with_name("zig")
    write_tree(folder, {"kernel.cu": "__global__ void nothing() {}\n"})
    write_tree(
        folder, {"clang++": f'#!/bin/sh\nexec "{zig}" clang --driver-mode=g++ -resource-dir "{zig.parent}/lib" "$@"\n'}
    )
    (folder / "clang++").chmod(0o755)
    found = explained(shell, "nvcc-host-mismatch", "nvcc", "-ccbin", "./clang++", "-c", "kernel.cu")
    shell("nvcc", *found.typed(), "-c", "kernel.cu")


def test_src_python_deps(shell, folder, python_with_torch):
    """The wheel carries torchgen, the generator that a source build runs."""
    shell(sys.executable, "-m", "venv", "env")
    shutil.copytree(next(python_with_torch.glob("lib/*/site-packages/torchgen")), folder / "torchgen")
    command = ["env/bin/python", "-m", "torchgen.gen", "--help"]
    shell(*explained(shell, "src-python-deps", *command, may_trace=True).typed())
    shell(*command)


def test_src_generated_edit(shell, cpu_sdk, python_with_torch):
    found = checked(shell, "src-generated-edit", cpu_sdk / "include/ATen/ops/relu_ops.h", severity="warning")
    entry, template = found.quoted
    packaged = next(python_with_torch.glob("lib/*/site-packages/torchgen/packaged"))
    assert f"- func: {entry}(" in (packaged / "ATen/native/native_functions.yaml").read_text()
    assert (packaged / template.removeprefix("aten/src/")).is_file()
