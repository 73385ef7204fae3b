"""Bundles of programs on real SDKs."""

import hashlib
import json
import os
import shutil
import struct
import sys

import pytest
from support.bundles import SQUARE, SQUARED, bytes_in, loaded_from_outside, manifest_of, names_in, run_bare
from support.commands import REPOSITORY
from support.faults import THREADS, assert_sound, cmake_lists
from support.miniature import write_tree
from support.windows import LLVM

from torchsmith.sdk.gpu import find_gpus

SYSTEM = {"libc", "libm", "libdl", "librt", "libpthread", "libutil", "libresolv", "libmvec", "libstdc++", "libgcc_s"}


@pytest.fixture(autouse=True)
def _with_parts(shell, conda_mirror, folder):
    shell.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    yield
    # Each bundle takes hundreds of megabytes.
    shutil.rmtree(folder)


@pytest.mark.long
def test_a_training_program_runs_after_a_move_on_nothing_but_the_system(shell, folder):
    result = shell.torchsmith("bundle", REPOSITORY / "examples/train.cpp", "-o", "dist", "--verify")
    assert "correct 64 of 64" in result.stderr
    assert "lib/libtorch_cpu.so" in result.stdout.splitlines()[0]
    moved = (folder / "dist").rename(folder / "else where")
    assert run_bare(moved / "train") == "correct 64 of 64\n"
    assert loaded_from_outside(moved / "train") <= SYSTEM
    assert bytes_in(moved) <= 350e6
    manifest = manifest_of(moved)
    assert {name.partition(".")[0] for name in names_in(manifest, "library", "opened-by-name")} == {
        *("libtorch", "libtorch_cpu", "libc10", "libgomp")
    }
    assert manifest["requires"]["glibc"] >= "2.28"
    assert manifest["requires"]["libstdcxx"].startswith("GLIBCXX_3.4.")
    assert "Redistribution and use" in next(moved.glob("licenses/torch-*")).read_text()
    assert str(folder.parent).encode() not in (moved / "train").read_bytes()
    assert_sound(shell, moved / "train")


def test_it_runs_once_the_sdk_and_the_store_are_gone(cold, folder, cpu_sdk):
    # A new hard link would count as a change to the headers that other tests have compiled.
    sdk = shutil.copytree(cpu_sdk, folder / "sdk", copy_function=os.link, ignore=shutil.ignore_patterns("include"))
    shutil.copytree(cpu_sdk / "include", sdk / "include")
    write_tree(folder, {"main.cpp": SQUARE})
    cold.torchsmith("bundle", "main.cpp", "--sdk", sdk, "-o", "dist")
    shutil.rmtree(sdk)
    shutil.rmtree(cold.environment["TORCHSMITH_HOME"])
    assert run_bare(folder / "dist/main") == SQUARED


def test_a_project_brings_its_own_library_and_its_model(shell, folder):
    main = """\
#include <fstream>
int threads();
int main(int, char** words) { return threads() < 1 || std::ifstream(words[1]).get() != 'w'; }
"""
    lists = cmake_lists(
        "add_library(own SHARED own.cpp)",
        "target_link_libraries(own PRIVATE ${TORCH_LIBRARIES})",
        "target_link_libraries(demo own)",
    )
    own = "namespace at { int get_num_threads(); }\nint threads() { return at::get_num_threads(); }\n"
    write_tree(folder, {"CMakeLists.txt": lists, "main.cpp": main, "own.cpp": own, "models/é 1.pt": "weights"})
    options = ("-o", "dist", "--include", "models", "--json", "--verify", "--", "models/é 1.pt")
    report = json.loads(shell.torchsmith("bundle", *options).stdout)
    assert report["files"] == manifest_of(folder / "dist")["files"]
    assert {"libown.so", "libtorch_cpu.so"} <= names_in(report, "library")
    shell.torchsmith("clean")
    run_bare(folder / "dist/demo", folder / "dist/models/é 1.pt")


@pytest.mark.long
@pytest.mark.parametrize(("sdk", "companion"), [("conda_sdk", "libmkl_def"), ("debian_sdk", "")])
def test_an_sdk_that_is_spread_over_many_packages(shell, folder, request, sdk, companion):
    # Debian's release is too old for the C interface.
    write_tree(folder, {"main.cpp": SQUARE if companion else THREADS})
    shell.torchsmith("bundle", "main.cpp", "--sdk", request.getfixturevalue(sdk), "-o", "dist")
    assert run_bare(folder / "dist/main") == (SQUARED if companion else "")
    manifest = manifest_of(folder / "dist")
    # Debian's libtorch links OpenCV, and through that the desktop's libraries.
    left = {name.partition(".so")[0] for name in manifest["requires"]["libraries"]}
    outside = loaded_from_outside(folder / "dist/main") - SYSTEM
    assert left <= outside if left else not outside
    assert any(name.startswith(companion) for name in names_in(manifest, "opened-by-name")) or not companion
    assert "a library of your own" not in {entry["origin"] for entry in manifest["files"]}
    assert len(names_in(manifest, "licence")) > 3


@pytest.mark.long
def test_a_cuda_bundle_holds_what_is_opened_by_name(shell, folder, cuda_sdk):
    main = """\
namespace torch::cuda { bool is_available(); }
int main() { return torch::cuda::is_available() ? 7 : 0; }
"""
    write_tree(folder, {"main.cpp": main})
    manifest = shell.json("bundle", "main.cpp", "--sdk", cuda_sdk, "-o", "dist")
    names = " ".join(names_in(manifest, "library", "opened-by-name"))
    for library in ("torch_cuda", "torch_cuda_linalg", "caffe2_nvrtc", "nvrtc-builtins", "cudnn_ops", "cusolver"):
        assert f"lib{library}.so" in names
    assert "python" not in names
    assert "libcuda.so" not in names
    assert manifest["requires"]["nvidia_driver"].startswith("580")
    assert loaded_from_outside(folder / "dist/main") <= SYSTEM
    run_bare(folder / "dist/main", status=7 if find_gpus() else 0)


def test_an_older_glibc_on_this_processor(shell, folder):
    write_tree(folder, {"main.cpp": THREADS})
    manifest = shell.json("bundle", "main.cpp", "--glibc", "2.28", "-o", "dist", "--verify")
    assert (manifest["requires"]["glibc"], manifest["requires"]["libstdcxx"]) == ("2.28", None)
    flags = shell.json("flags", "--glibc", "2.28")["cflags"]
    system = next(flag for flag in flags if flag.startswith("--sysroot=")).partition("=")[2] + "/lib64"
    run_bare(f"{system}/ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", system, folder / "dist/main")


def assert_signature_holds(path):
    """Each page against its hash in the code directory, as Apple's kernel compares them."""
    data = path.read_bytes()
    at = data.rindex(b"\xfa\xde\x0c\x02")
    hashes, count, limit, size, kind, page_bits = struct.unpack_from(">16xI8xIIBBxB", data, at)
    assert (size, kind) == (32, 2)
    pages = (data[start : min(start + (1 << page_bits), limit)] for start in range(0, limit, 1 << page_bits))
    assert b"".join(hashlib.sha256(page).digest() for page in pages) == data[at + hashes :][: count * size]


@pytest.mark.long
def test_a_macos_bundle_from_the_real_wheel_passes_check(shell, folder, installed):
    libraries = installed("2.13.0", "--target", "macos-arm64") / "lib"
    write_tree(folder, {"main.c": "int aoti_torch_dtype_float32(void); int main() { aoti_torch_dtype_float32(); }"})
    link = (f"-L{libraries}", "-ltorch_cpu", f"-Wl,-rpath,{libraries}")
    zig = (sys.executable, "-m", "ziglang", "cc", "--target=aarch64-macos", "-O2")
    shell(*zig, "main.c", *link, "-o", "main", env={"ZIG_GLOBAL_CACHE_DIR": folder / "zig"})
    shell.torchsmith("bundle", "main", "-o", "dist")
    moved = (folder / "dist").rename(folder / "moved")
    assert_sound(shell, moved / "main")
    manifest = manifest_of(moved)
    assert names_in(manifest, "library") == {"libtorch_cpu.dylib", "libc10.dylib", "libomp.dylib"}
    assert manifest["requires"]["macos"]
    for path in [moved / "main", *moved.glob("lib/*")]:
        assert_signature_holds(path)
        listing = shell(LLVM / "llvm-otool", "-l", path).stdout
        assert all("@loader_path" in line for line in listing.splitlines() if line.strip().startswith("path "))
    (moved / "lib/libc10.dylib").unlink()
    assert "libc10.dylib" in shell.torchsmith("check", moved / "main", status=1).stdout
    assert "cannot start" in shell.torchsmith("bundle", "main", "-o", "other", "--verify", status=1).stderr
