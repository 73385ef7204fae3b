"""Make, Meson, qmake, pkg-config and ccache, through `torchsmith-c++` and `flags`."""

import shlex
import shutil
from pathlib import Path

import pytest
from support.acceleration import OUTLINE, fast_compiles
from support.commands import need
from support.miniature import write_tree
from support.programs import sum_of_ones

from torchsmith.toolchain.bundled import build_tool

MAIN = (
    '#include <torch/torch.h>\n#include "size.h"\nint main() { std::cout << torch::ones({kSize}).sum().item<int>(); }\n'
)
FILES = {"main.cpp": MAIN, "size.h": "constexpr int kSize = 4;\n"}
SMALL = '#include <c10/core/Device.h>\nint main() { return c10::Device("cuda:3").index(); }\n'
MAKEFILE = """\
app: main.o
\t$(CXX) -o $@ $^ $(LDLIBS)
%.o: %.cpp
\t$(CXX) $(CXXFLAGS) -MD -c $< -o $@
-include main.d
"""
VERBOSE = {"TORCHSMITH_VERBOSE": 1}


def is_fast(result):
    return fast_compiles(result) > 0 and "without acceleration" not in result.stdout + result.stderr


@pytest.fixture
def odd_sdk(cpu_sdk, tmp_path):
    """The default SDK under a name with a space and an accent."""
    (tmp_path / "my lïbtorch").symlink_to(cpu_sdk)
    return tmp_path / "my lïbtorch"


def test_a_makefile_that_knows_nothing_of_libtorch(shell, folder):
    need("make")
    write_tree(folder, {**FILES, "Makefile": MAKEFILE})
    assert is_fast(shell("make", "CXX=torchsmith-c++", env=VERBOSE))
    assert shell("./app").stdout == "4"
    shell("make", "--question", "CXX=torchsmith-c++")
    dependencies = (folder / "main.d").read_text()
    assert "ATen/ATen.h" in dependencies
    assert "headers.h" not in dependencies
    write_tree(folder, {"size.h": "constexpr int kSize = 5;\n"})
    shell("make", "CXX=torchsmith-c++")
    assert shell("./app").stdout == "5"


def test_a_makefile_with_a_libtorch_of_its_own_keeps_it(cold, folder, cpu_sdk):
    need("make")
    own = f"CXXFLAGS = -I{cpu_sdk}/include\nLDLIBS = -L{cpu_sdk}/lib -ltorch -lc10\n"
    write_tree(folder, {"main.cpp": SMALL, "Makefile": own + MAKEFILE})
    cold("make", "CXX=torchsmith-c++")
    cold("./app", status=3)
    assert not Path(cold.environment["TORCHSMITH_HOME"], "sdks").exists()


def test_the_wrapper_compiles_and_links_in_one_command_and_answers_queries(shell, folder):
    write_tree(folder, {"main.cpp": sum_of_ones(4)})
    assert is_fast(shell("torchsmith-c++", "main.cpp", "-o", "app", env={**VERBOSE, "TORCHSMITH_CXX": "bundled"}))
    assert shell("./app").stdout == "4"
    assert shell("torchsmith-c++", "--version").stdout == shell("c++", "--version").stdout


@pytest.mark.long
def test_a_meson_project(shell, folder, cpu_sdk, tmp_path):
    # No accent here: pkgconf 1.8 puts a backslash before each of its bytes, which Meson cannot read.
    (odd_sdk := tmp_path / "my libtorch").symlink_to(cpu_sdk)
    need("meson", "pkg-config")
    shell.environment["TORCHSMITH_CXX"] = "bundled"
    build = (
        "project('app', 'cpp')\nexecutable('app', 'main.cpp', dependencies: dependency('torch', version: '>=2.1'))\n"
    )
    write_tree(folder, {"main.cpp": sum_of_ones(4), "meson.build": build})
    shell.torchsmith("flags", "--format", "pkg-config", "--sdk", odd_sdk, "-o", "pc/torch.pc")
    shell(
        "meson", "setup", "build", "--buildtype=plain", env={"CXX": "torchsmith-c++", "PKG_CONFIG_PATH": folder / "pc"}
    )
    assert is_fast(shell(build_tool("ninja"), "-Cbuild", env=VERBOSE))
    assert shell("build/app").stdout == "4"
    # The file must be enough without the wrapper, which would add whatever it lacked.
    write_tree(folder, {"main.cpp": SMALL})
    shell("meson", "setup", "plain", env={"PKG_CONFIG_PATH": folder / "pc"})
    shell(build_tool("ninja"), "-Cplain")
    shell("plain/app", status=3)
    assert f"{odd_sdk}/lib/libtorch_cpu.so" in shell("ldd", "plain/app").stdout


@pytest.mark.long
@pytest.mark.parametrize("is_unchanged", [True, False])
def test_a_qmake_project(shell, folder, odd_sdk, is_unchanged):
    need("qmake6", "make")
    shell.environment["TORCHSMITH_CXX"] = "bundled"
    main = "#include <QString>\n#undef slots\n" + sum_of_ones('QString("four").size()')
    project = "QT = core\nCONFIG += console\nSOURCES = main.cpp\n" + ("" if is_unchanged else "include(torch.pri)\n")
    write_tree(folder, {"main.cpp": main, "app.pro": project})
    shell.torchsmith("flags", "--format", "qmake", "--sdk", odd_sdk, "-o", "torch.pri")
    more = ("QMAKE_LINK=torchsmith-c++", "CONFIG+=c++2a") if is_unchanged else ()
    shell("qmake6", "QMAKE_CXX=torchsmith-c++", "QMAKE_CXXFLAGS_RELEASE=", *more, "app.pro")
    assert is_fast(shell("make", env=VERBOSE))
    assert shell("./app").stdout == "4"


@pytest.mark.parametrize("linker", ["bfd", "gold"])
def test_flags_work_anywhere_after_the_sources_and_leak_no_linker_state(shell, folder, odd_sdk, linker):
    write_tree(folder, {"main.cpp": SMALL, "unused.cpp": "int unused() { return 0; }"})
    shell("g++", "-shared", "-fPIC", "unused.cpp", "-o", "libunused.so")
    cflags, libs = (
        shlex.split(shell.torchsmith("flags", part, "--sdk", odd_sdk).stdout) for part in ("--cflags", "--libs")
    )
    shell("g++", "-c", "main.cpp", *cflags)
    for state, keeps_unused in (("--as-needed", False), ("--no-as-needed", True)):
        shell("g++", f"-fuse-ld={linker}", f"-Wl,{state}", "main.o", *libs, "-L.", "-lunused", *cflags, "-o", "app")
        needed = shell("readelf", "--dynamic", "app").stdout
        assert "libtorch_cpu.so" in needed
        assert ("libunused.so" in needed) == keeps_unused
        shell("./app", env={"LD_LIBRARY_PATH": "."}, status=3)


def test_flags_in_a_plain_shell_substitution(shell, folder):
    write_tree(folder, {"main.cpp": SMALL})
    shell("sh", "-c", "g++ main.cpp $(torchsmith flags) && ./a.out", status=3)


def test_the_cmake_package_takes_a_path_full_of_special_characters(shell, folder, cpu_sdk, tmp_path):
    (sdk := tmp_path / "a b 'c' & é %d").symlink_to(cpu_sdk)
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(app CXX)\nfind_package(Torch REQUIRED)\n"
    write_tree(
        folder,
        {"main.cpp": SMALL, "CMakeLists.txt": lists + "add_executable(app main.cpp)\ntarget_link_libraries(app torch)"},
    )
    shell.torchsmith("run", "--sdk", sdk, status=3)


def hits(shell):
    counters = dict(line.split("\t") for line in shell("ccache", "--print-stats").stdout.splitlines())
    return int(counters["direct_cache_hit"]) + int(counters["preprocessed_cache_hit"])


@pytest.mark.parametrize("compiler", [["torchsmith-c++", "ccache", "c++"], ["ccache", "torchsmith-c++"]])
def test_ccache_hits_and_never_returns_a_stale_object(shell, folder, cpu_sdk, tmp_path, compiler):
    need("ccache")
    shell.environment["CCACHE_DIR"] = str(tmp_path / "ccache")
    flags = shlex.split(shell.torchsmith("flags", "--cflags").stdout)
    main = '#include <ATen/core/Tensor.h>\n#include "size.h"\nint main() { return kSize + at::Tensor().defined(); }\n'
    for size, hits_so_far in ((4, 0), (4, 1), (5, 1)):
        write_tree(folder, {"main.cpp": main, "size.h": f"constexpr int kSize = {size};\n"})
        # ccache does not trust a file that was written in the same second.
        shell("touch", "--date=1 minute ago", "main.cpp", "size.h")
        result = shell(*compiler, *flags, "-MD", "-c", "main.cpp", "-o", "main.o", env={"TORCHSMITH_TIMINGS": 1})
        assert OUTLINE in result.stderr
        shell("torchsmith-c++", "main.o", "-o", "app")
        shell("./app", status=size)
        assert hits(shell) == hits_so_far


def test_ccache_in_front_of_the_wrapper_notices_another_sdk(shell, folder, cpu_sdk, tmp_path):
    need("ccache")
    other = tmp_path / "other"
    shutil.copytree(cpu_sdk / "include", other / "include", ignore=shutil.ignore_patterns("ops", "native"))
    for name in ("lib", "share"):
        (other / name).symlink_to(cpu_sdk / name)
    header = other / "include/torch/headeronly/version.h"
    header.write_text(header.read_text().replace("MINOR 13", "MINOR 77"))
    write_tree(folder, {"main.cpp": "#include <torch/version.h>\nint main() { return TORCH_VERSION_MINOR; }"})
    shell("touch", "--date=1 minute ago", "main.cpp", header)
    for sdk, minor in ((cpu_sdk, 13), (cpu_sdk, 13), (other, 77)):
        shell("ccache", "torchsmith-c++", "-c", "main.cpp", env={"LIBTORCH": sdk, "CCACHE_DIR": tmp_path / "ccache"})
        shell("g++", "main.o", "-o", "app")
        shell("./app", status=minor)
        shell("sleep", "1")
