"""Real wheels, cross compilers and sysroots. qemu stands in for the board."""

import re
import shutil
from pathlib import Path

import pytest
from support.bundles import SQUARE, SQUARED, bytes_in, manifest_of, names_in, run_bare
from support.checkout import write_checkout
from support.commands import REPOSITORY
from support.faults import THREADS, assert_sound, checked, cmake_lists
from support.miniature import write_tree
from support.programs import sum_of_ones
from support.windows import LLVM

from torchsmith.toolchain.bundled import build_tool

ZYNQMP = ("--target", "zynqmp")
TRAIN = REPOSITORY / "examples/train.cpp"
PROJECT = {
    "CMakeLists.txt": cmake_lists(
        "target_link_libraries(demo ${TORCH_LIBRARIES})", "enable_testing()", "add_test(NAME square COMMAND demo)"
    ),
    "main.cpp": SQUARE,
}
# With threads and a timed wait, for which GCC's headers count on a newer glibc.
WAITING = """\
#include <future>
#include <iostream>
namespace at { int get_num_threads(); }
int main() {
  auto threads = std::async(std::launch::async, at::get_num_threads);
  threads.wait_for(std::chrono::seconds(100));
  std::cout << (threads.get() > 0);
}
"""
ATOMIC = 'int main() { int x = 0; asm volatile(".arch armv8.1-a\\n stadd wzr, [%0]" : : "r"(&x)); }\n'


def newest_glibc(shell, program):
    return max(map(int, re.findall(r"GLIBC_2\.(\d+)", shell("readelf", "--version-info", program).stdout)))


@pytest.mark.long
def test_a_network_trains_on_a_cortex_a53_and_its_bundle_runs_on_glibc_2_28(cross_shell, folder, old_system):
    options = (*ZYNQMP, "--sdk", "2.9.1")
    result = cross_shell.torchsmith("run", TRAIN, *options, "--release", "-v")
    assert result.stdout == "correct 64 of 64\n"
    assert "without acceleration" not in result.stderr
    assert "-cpu cortex-a53" in cross_shell.torchsmith("run", TRAIN, *options, "--release", "--dry-run").stdout

    cross_shell.torchsmith("bundle", TRAIN, *options, "--glibc", "2.28", "-o", "dist")
    moved = (folder / "dist").rename(folder / "moved")
    assert bytes_in(moved) <= 210e6
    manifest = manifest_of(moved)
    assert {"libz.so.1", "libstdc++.so.6"} <= names_in(manifest, "library")
    assert (manifest["requires"]["glibc"], manifest["requires"]["cpu"]) == ("2.28", "cortex-a53")
    qemu = (shutil.which("qemu-aarch64"), "-L", old_system, "-cpu", "cortex-a53")
    assert run_bare(*qemu, moved / "train") == "correct 64 of 64\n"
    assert_sound(cross_shell, moved / "train", *ZYNQMP)
    shutil.rmtree(moved)


def test_a_cross_build_takes_the_fast_path_and_its_bundle_runs(cross_shell, folder, old_system):
    write_tree(folder, {"main.cpp": sum_of_ones(4)})
    messages = cross_shell.torchsmith("bundle", "main.cpp", *ZYNQMP, "-o", "dist", "-v").stderr
    assert "-fmodule-file=" in messages
    assert "without acceleration" not in messages
    assert run_bare(shutil.which("qemu-aarch64"), "-L", old_system, "-cpu", "cortex-a53", folder / "dist/main") == "4"
    shutil.rmtree(folder / "dist")


@pytest.mark.parametrize(
    "options",
    [[], ["--no-accelerate"], pytest.param(["--compiler", LLVM / "clang++"], marks=pytest.mark.long)],
    ids=str,
)
def test_each_toolchain_keeps_to_the_boards_glibc(cross_shell, folder, options):
    write_tree(folder, {"main.cpp": WAITING})
    assert cross_shell.torchsmith("run", "main.cpp", *ZYNQMP, *options).stdout == "1"
    cross_shell.torchsmith("build", "main.cpp", *ZYNQMP, *options, "-o", "main")
    assert newest_glibc(cross_shell, "main") <= 28


@pytest.mark.long
def test_with_no_cross_gcc_the_bundled_clang_builds(cross_shell, folder):
    (tools := folder / "tools").mkdir()
    for name in ("sh", "qemu-aarch64", "torchsmith"):
        (tools / name).symlink_to(shutil.which(name, path=cross_shell.environment["PATH"]))
    write_tree(folder, {"main.cpp": WAITING})
    assert cross_shell(tools / "torchsmith", "run", "main.cpp", *ZYNQMP, env={"PATH": tools}).stdout == "1"


def test_a_library_that_needs_a_newer_glibc_is_named(cross_shell, folder):
    write_tree(folder, {"main.cpp": "int draw(); int main() { draw(); }"})
    write_tree(folder, {"own.cpp": "#include <stdlib.h>\nint draw() { return arc4random(); }"})
    cross_shell("aarch64-linux-gnu-g++", "-shared", "-fPIC", "own.cpp", "-o", "libown.so")
    messages = cross_shell.torchsmith("build", "main.cpp", *ZYNQMP, "-L.", "-lown", status=1).stderr
    assert "libown.so" in messages
    assert "GLIBC_2.36" in messages


@pytest.mark.long
def test_openmp_uses_libtorchs_own_runtime(cross_shell, folder):
    source = """\
#include <omp.h>
namespace at { void set_num_threads(int); }
int main() {
  at::set_num_threads(3);
  int threads = 0;
#pragma omp parallel reduction(+ : threads)
  threads++;
  return threads;
}
"""
    write_tree(folder, {"main.cpp": source})
    cross_shell.torchsmith("run", "main.cpp", *ZYNQMP, env={"CXXFLAGS": "-fopenmp"}, status=3)


@pytest.mark.long
def test_a_project_finds_the_packages_of_a_boards_own_files(cross_shell, folder, old_system):
    shutil.copytree(old_system, board := folder / "board", symlinks=True)
    package = "Name: camera\nDescription: a\nVersion: 1\nCflags: -DFROM_PKG_CONFIG=4\n"
    lines = [
        "find_package(Lens REQUIRED)",
        "find_library(MATH m REQUIRED)",
        "find_package(PkgConfig REQUIRED)",
        "pkg_check_modules(CAMERA REQUIRED IMPORTED_TARGET camera)",
        "pkg_check_modules(OF_THIS_MACHINE libpng)",
        "target_compile_definitions(demo PRIVATE LEAKED=0${OF_THIS_MACHINE_FOUND})",
        "target_link_libraries(demo ${TORCH_LIBRARIES} PkgConfig::CAMERA ${MATH})",
    ]
    files = {
        "board/usr/lib/aarch64-linux-gnu/cmake/Lens/LensConfig.cmake": "add_compile_definitions(FROM_CMAKE=2)",
        "board/usr/lib/aarch64-linux-gnu/pkgconfig/camera.pc": package,
        "main.cpp": "int main() { return FROM_PKG_CONFIG + FROM_CMAKE + LEAKED; }",
    }
    write_tree(folder, {**files, "CMakeLists.txt": cmake_lists(*lines)})
    cross_shell.torchsmith("run", *ZYNQMP, "--sysroot", "board", status=6)
    (board / "usr/include/features.h").unlink()
    assert "libc6-dev" in cross_shell.torchsmith("build", *ZYNQMP, "--sysroot", "board", status=1).stderr
    shutil.rmtree(board)


def test_qemu_gets_its_own_name_for_a_processor(cross_shell, folder):
    boards = {"pair": 'cpu = "cortex-a72.cortex-a53+crc"', "unknown": 'emulated-cpu = "cortex-z9"'}
    settings = "".join(f'[boards.{name}]\nlike = "zynqmp"\n{line}\n' for name, line in boards.items())
    write_tree(folder, {"main.cpp": THREADS, "torchsmith.toml": settings})
    cross_shell.torchsmith("run", "main.cpp", "--target", "pair")
    assert "emulated-cpu" in cross_shell.torchsmith("run", "main.cpp", "--target", "unknown", status=1).stderr


@pytest.mark.long
def test_an_instruction_that_the_board_lacks_shows_in_qemu(cross_shell, folder):
    write_tree(folder, {"main.cpp": ATOMIC, "torchsmith.toml": '[boards.newer]\nlike = "zynqmp"\ncpu = "cortex-a76"\n'})
    cross_shell.torchsmith("run", "main.cpp", "--target", "newer")
    assert "Illegal instruction" in cross_shell.torchsmith("run", "main.cpp", *ZYNQMP, status=None).stderr


def test_check_judges_a_program_by_the_board(cross_shell, folder):
    write_tree(folder, {"main.cpp": THREADS})
    cross_shell.torchsmith("build", "main.cpp", "--target", "linux-aarch64", "--sdk", "2.9.1", "-o", "main")
    checked(cross_shell, "glibc-floor", "main", *ZYNQMP)
    assert_sound(cross_shell, "main", "--target", "rpi5")
    cross_shell.torchsmith("build", "main.cpp", "-o", "native")
    assert "linux-aarch64" in cross_shell.torchsmith("check", "native", *ZYNQMP, status=1).stdout


def test_a_projects_tests_run_in_qemu(cross_shell, folder):
    write_tree(folder, PROJECT)
    assert "100% tests passed" in cross_shell.torchsmith("test", *ZYNQMP).stdout
    assert newest_glibc(cross_shell, cross_shell.json("build", *ZYNQMP)["programs"]["demo"]) <= 28


@pytest.mark.long
def test_plain_cmake_builds_with_the_toolchain_file_and_with_an_ides_preset(cross_shell, folder):
    write_tree(folder, PROJECT)
    cmake, ctest = build_tool("cmake"), build_tool("ctest")
    cross_shell.torchsmith("flags", *ZYNQMP, "--format", "cmake", "-o", "zynqmp.cmake")
    cross_shell(cmake, "-Bbuild", "--toolchain", "zynqmp.cmake")
    cross_shell(cmake, "--build", "build")
    assert SQUARED in cross_shell(ctest, "--test-dir", "build", "--verbose").stdout

    cross_shell.torchsmith("ide", "vscode", *ZYNQMP)
    cross_shell.torchsmith("ide", "vscode")
    preset = "torchsmith-zynqmp-debug"
    cross_shell(cmake, "--preset", preset)
    cross_shell(cmake, "--build", "--preset", preset)
    assert "100% tests passed" in cross_shell(ctest, "--preset", preset).stdout


def test_the_printed_flags_serve_a_plain_cross_compiler(cross_shell, folder, old_system):
    write_tree(folder, {"main.cpp": WAITING})
    cross_shell.torchsmith("flags", *ZYNQMP, "-o", "torch.rsp")
    cross_shell("aarch64-linux-gnu-g++", "main.cpp", "@torch.rsp", "-o", "main")
    assert cross_shell("qemu-aarch64", "-L", old_system, "./main").stdout == "1"


@pytest.mark.long
def test_a_yocto_sdk_is_read_from_its_file_which_is_not_run(cross_shell, folder):
    """A stand-in: Debian's cross GCC and glibc, in the folders and under the names that such an SDK has."""
    native, system = folder / "sdk/sysroots/x86_64/usr/bin", folder / "sdk/sysroots/cortexa53"
    debians = Path("/usr/aarch64-linux-gnu")
    native.mkdir(parents=True)
    (system / "usr").mkdir(parents=True)
    for link, path in {"lib": "lib", "usr/lib": "lib", "usr/include": "include", "usr/aarch64-linux-gnu": ""}.items():
        (system / link).symlink_to(debians / path)
    for name in ("gcc", "g++"):
        (native / f"aarch64-xilinx-linux-{name}").symlink_to(shutil.which(f"aarch64-linux-gnu-{name}"))
    options = "-mcpu=cortex-a72.cortex-a53 -DFROM_THE_SDK=7 --sysroot=$SDKTARGETSYSROOT"
    setup = f"""\
touch was-run
export SDKTARGETSYSROOT="{system}"
export PATH="{native}:$PATH"
export CC="aarch64-xilinx-linux-gcc  {options}"
export CXX="aarch64-xilinx-linux-g++  {options}"
"""
    name = "sdk/environment-setup-cortexa72-cortexa53-xilinx-linux"
    write_tree(folder, {name: setup, "main.cpp": THREADS.replace("< 1", "> 0 ? FROM_THE_SDK : 1")})
    cross_shell.torchsmith("run", "main.cpp", *ZYNQMP, "--compiler", name, status=7)
    too_new = cross_shell.torchsmith("run", "main.cpp", *ZYNQMP, "--compiler", name, "--glibc", "2.28", status=1)
    assert "needs GLIBC_2.34" in too_new.stderr
    write_tree(folder, {"torchsmith.toml": f'[boards.zynqmp]\ncompiler = "{name}"\n'})
    cross_shell.torchsmith("run", "main.cpp", *ZYNQMP, status=7)
    write_checkout(folder, {"c10/test/broken_test.cpp": "int main() { return FROM_THE_SDK - 7; }\n"})
    cross_shell.torchsmith("source", "test", "broken_test", *ZYNQMP)
    assert not (folder / "was-run").exists()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--target", "zynq7000"], 1, "source"),
        (["--target", "zinqmp"], 2, "zynqmp"),
        ([*ZYNQMP, "--glibc", "new"], 2, "no version of glibc"),
        ([*ZYNQMP, "--glibc", "2.5"], 1, "The oldest is 2.17"),
        ([*ZYNQMP, "--sysroot", "."], 1, "no sysroot for linux-aarch64"),
        ([*ZYNQMP, "--compiler", "g++"], 1, "not for linux-aarch64"),
        ([*ZYNQMP, "--compiler", "environment-setup-absent"], 1, "does not exist"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(cross_shell, folder, options, status, message):
    write_tree(folder, {"main.cpp": THREADS})
    assert message in cross_shell.torchsmith("run", "main.cpp", *options, status=status).stderr
