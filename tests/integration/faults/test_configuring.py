"""Real CMake on the SDKs' own packages."""

import json
import shutil

import pytest
from support.checkout import write_checkout
from support.commands import SCRIPTS, need
from support.faults import THREADS, checked, cmake_lists, explained
from support.miniature import write_tree

LINKED = "target_link_libraries(demo PRIVATE ${TORCH_LIBRARIES})"
CONFIGURE = ("cmake", "-S", ".", "-B", "build")


@pytest.fixture
def project(folder):
    need("make")
    return write_tree(folder, {"main.cpp": THREADS, "CMakeLists.txt": cmake_lists(LINKED)})


def builds_and_runs(shell, *options):
    shell(*CONFIGURE, *options)
    shell("cmake", "--build", "build")
    shell("build/demo")


@pytest.mark.parametrize(("generator", "words"), [("Unix Makefiles", "needs make"), ("Ninja", "no C++ compiler")])
def test_tool_missing(shell, folder, generator, words):
    write_tree(folder, {"CMakeLists.txt": cmake_lists()})
    only_ours = ("-G", generator, "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF")
    assert words in explained(shell, "tool-missing", *CONFIGURE, *only_ours, env={"PATH": SCRIPTS}).text


def test_tool_missing_is_mended_by_the_ninja_that_torchsmith_brings(shell, project, tmp_path):
    need("g++", "as", "ld")
    (tools := tmp_path / "tools").mkdir()
    for name in ("torchsmith", "cmake", "g++", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name, path=shell.environment["PATH"]))
    shell.environment["PATH"] = str(tools)
    found = explained(shell, "tool-missing", *CONFIGURE, "-GNinja", "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF")
    assert "ninja is not on PATH" in found.text
    shell(json.loads(shell(*found.typed(-1), "--json").stdout)["programs"]["demo"])


def test_torch_package_not_found(shell, project, cpu_sdk):
    # Debian's libtorch is in a place where CMake looks by itself.
    options = ["-DCMAKE_IGNORE_PREFIX_PATH=/usr;/", f"-DCMAKE_PREFIX_PATH={cpu_sdk}/lib"]
    found = explained(shell, "torch-package-not-found", *CONFIGURE, *options)
    builds_and_runs(shell, *found.typed())


def test_cmake_package_defect(shell, project, cpu_sdk):
    found = explained(shell, "cmake-package-defect", *CONFIGURE, f"-DCMAKE_PREFIX_PATH={cpu_sdk}", severity="note")
    shell(*found.typed(0))
    assert "kineto" not in shell(*CONFIGURE, *found.typed(1)).stderr
    builds_and_runs(shell)


def test_cmake_cuda_toolkit(shell, project, cuda_sdk):
    without_toolkit = ["-DCUDA_TOOLKIT_ROOT_DIR=/nowhere", f"-DCMAKE_PREFIX_PATH={cuda_sdk}"]
    found = explained(shell, "cmake-cuda-toolkit", *CONFIGURE, *without_toolkit)
    shell(*found.typed(0))
    builds_and_runs(shell, *found.typed(1))


def test_src_cmake4(shell, project, cpu_sdk):
    write_tree(project, {"CMakeLists.txt": cmake_lists(LINKED, minimum="3.0")})
    found = explained(shell, "src-cmake4", *CONFIGURE, f"-DCMAKE_PREFIX_PATH={cpu_sdk}")
    builds_and_runs(shell, *found.typed())


def test_src_stale_tree(shell, project, cpu_sdk):
    prefix = f"-DCMAKE_PREFIX_PATH={cpu_sdk}"
    shell("cmake", "-S", ".", "-B", "old", prefix)
    (project / "old").rename(project / "build")
    checked(shell, "src-stale-tree", "build")
    builds_and_runs(shell, prefix, *explained(shell, "src-stale-tree", *CONFIGURE, prefix).typed())


@pytest.mark.parametrize("generator", ["Unix Makefiles", "Ninja"])
def test_a_cmake_project_gets_its_fix_as_a_line_of_cmake(shell, project, cpu_sdk, generator):
    write_tree(project, {"CMakeLists.txt": cmake_lists()})
    shell(*CONFIGURE, "-G", generator, f"-DCMAKE_PREFIX_PATH={cpu_sdk}")
    found = explained(shell, "missing-link-lib", "cmake", "--build", "build")
    write_tree(project, {"CMakeLists.txt": cmake_lists(found.quoted[0])})
    builds_and_runs(shell)


def test_nccl_unavailable(shell, project, cuda_sdk):
    wants_nccl = ["find_library(NCCL_LIB nccl NO_DEFAULT_PATH)", "target_link_libraries(demo PRIVATE ${NCCL_LIB})"]
    write_tree(project, {"CMakeLists.txt": cmake_lists(LINKED, *wants_nccl)})
    shell.torchsmith("flags", "--sdk", cuda_sdk, "--format", "cmake", "-o", "package")
    command = [*CONFIGURE, f"-DTorch_DIR={project / 'package'}"]
    found = explained(shell, "nccl-unavailable", *command, options=("--sdk", cuda_sdk))
    builds_and_runs(shell, *found.typed())


def test_src_submodules(shell, folder):
    """A small repository stands in for PyTorch's, whose submodules no registry has."""
    need("git", "make")
    git = ("git", "-c", "user.name=t", "-c", "user.email=t@example.invalid")
    shell.environment |= {"GIT_ALLOW_PROTOCOL": "file"}
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(Torch NONE)\nadd_subdirectory(third_party/cpuinfo)\n"
    write_tree(folder, {"cpuinfo/CMakeLists.txt": ""})
    write_checkout(folder / "pytorch", {"CMakeLists.txt": lists})
    for name in ("cpuinfo", "pytorch"):
        shell(*git, "init", name)
        if name == "pytorch":
            shell(*git, "-C", name, "submodule", "add", folder / "cpuinfo", "third_party/cpuinfo")
        shell(*git, "-C", name, "add", ".")
        shell(*git, "-C", name, "commit", "-m", "Start")
    (folder / "pytorch/third_party/cpuinfo/CMakeLists.txt").unlink()
    command = ["cmake", "-S", "pytorch", "-B", "build"]
    found = explained(shell, "src-submodules", *command)
    shell(*found.typed())
    shell(*command)
