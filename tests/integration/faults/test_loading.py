"""Real programs that the real loader refuses, or loads wrongly."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support.bundles import SQUARE
from support.commands import need
from support.faults import STRINGS, THREADS, assert_sound, checked, explained, links
from support.miniature import write_tree

OPENS_A_PLUGIN = """\
#include <dlfcn.h>
#include <stdio.h>
int main() { return dlopen("./plugin.so", RTLD_NOW) ? 0 : puts(dlerror()) * 0 + 1; }
"""
LIBRARY = ("-shared", "-fPIC")


def as_environment(words):
    return dict(word.split("=", 1) for word in words)


def test_so_not_found(shell, folder, cuda_sdk):
    """With c10_cuda, since the loader would find Debian's copy of the other libraries."""
    source = "namespace c10::cuda { signed char device_count(); }\nint main() { c10::cuda::device_count(); }\n"
    write_tree(folder, {"main.cpp": source})
    command = ["g++", "-std=c++17", "main.cpp", f"-L{cuda_sdk}/lib", "-lc10_cuda"]
    shell(*command)
    found = explained(shell, "so-not-found", "./a.out", env={"LD_LIBRARY_PATH": cuda_sdk})
    assert f"{cuda_sdk} (LD_LIBRARY_PATH)" in found.text
    shell(*command, *found.typed())
    shell("./a.out")


def test_lib_shadowing(shell, folder, cpu_sdk, debian_sdk):
    write_tree(folder, {"main.cpp": THREADS, "other/.keep": ""})
    (folder / "other/libc10.so").symlink_to(Path(shell("g++", "-print-file-name=libc10.so").stdout.strip()).resolve())
    shell("g++", "main.cpp", *links(cpu_sdk), "-Wl,--no-as-needed", "-lc10")
    shell.environment["LD_LIBRARY_PATH"] = str(folder / "other")
    found = explained(shell, "lib-shadowing", "./a.out")
    assert f"hiding {cpu_sdk}/lib/libc10.so" in shell.torchsmith("check", "--tree", "a.out", status=1).stdout
    assert [one["id"] for one in shell.json("doctor")["findings"]][:1] == ["lib-shadowing"]
    shell(*found.typed(1), "./a.out")


def test_a_program_meets_another_release(shell, folder, cpu_sdk, debian_sdk):
    write_tree(folder, {"main.cpp": "#include <c10/util/Exception.h>\nint main() { TORCH_WARN(1); }\n"})
    shell("g++", "main.cpp", "-lc10", "-Wl,-rpath,$ORIGIN")
    shell("./a.out")
    needed = re.search(r"libc10\.so[.\d]*", shell("readelf", "-d", "a.out").stdout)[0]
    shutil.copy(cpu_sdk / "lib/libc10.so", folder / needed)
    assert "1.13" in explained(shell, "torch-version-skew", "./a.out").fix


def test_libstdcxx_old(shell, folder, conda_sdk):
    write_tree(folder, {"main.cpp": STRINGS, "system/.keep": ""})
    (folder / "system/libstdc++.so.6").symlink_to(shell("g++", "-print-file-name=libstdc++.so.6").stdout.strip())
    command = ["g++", "main.cpp", "-Wl,--allow-shlib-undefined", *links(conda_sdk, "torch_cpu", "c10")]
    shell(*command, "-Wl,--no-as-needed", "-ltorch_cpu")
    found = explained(shell, "libstdcxx-old", "./a.out", env={"LD_LIBRARY_PATH": folder / "system"})
    assert found.typed() == [str(folder / "system")]
    shell("./a.out")


def test_src_asan(shell, folder, cpu_sdk):
    write_tree(
        folder, {"ops.cpp": STRINGS.replace("main", "work"), "main.cpp": "int work();\nint main() { work(); }\n"}
    )
    shell("g++", *LIBRARY, "-fsanitize=address", "ops.cpp", "-o", "libops.so", *links(cpu_sdk, "c10"))
    shell("g++", "main.cpp", "-L.", "-lops", "-Wl,-rpath,$ORIGIN")
    found = explained(shell, "src-asan", "./a.out")
    shell("./a.out", env={**as_environment(found.typed()), "ASAN_OPTIONS": "detect_leaks=0"})


def test_dlopen_refused(shell, folder, cpu_sdk):
    data = '__thread char cache[1 << 16] __attribute__((tls_model("initial-exec")));\nchar* get() { return cache; }\n'
    write_tree(folder, {"plugin.cpp": data + STRINGS.replace("main", "work"), "main.c": OPENS_A_PLUGIN})
    shell("g++", *LIBRARY, "plugin.cpp", "-o", "plugin.so", *links(cpu_sdk, "c10"))
    shell("gcc", "main.c")
    checked(shell, "dlopen-refused", "plugin.so", severity="warning")
    shell("./a.out", env=as_environment(explained(shell, "dlopen-refused", "./a.out").typed()))


def test_openmp_duplicate(shell, folder, cpu_sdk):
    need("/usr/lib/llvm-19/lib/libomp.so")
    write_tree(
        folder,
        {"main.cpp": 'extern "C" int omp_get_max_threads();\n' + THREADS.replace("< 1", "> omp_get_max_threads()")},
    )
    shell("clang++-19", "main.cpp", "-fopenmp", *links(cpu_sdk))
    found = checked(shell, "openmp-duplicate", "a.out", severity="warning")
    shell("clang++-19", "main.cpp", *found.typed(), *links(cpu_sdk))
    assert_sound(shell, "a.out")
    shell("./a.out")


def test_blas_symbol_clash(shell, folder, cpu_sdk):
    need("/usr/share/doc/libopenblas-dev")
    calls = 'extern "C" void sgemm_(), openblas_get_config();\nvoid (*used[])() = {sgemm_, openblas_get_config};\n'
    write_tree(folder, {"main.cpp": calls + THREADS})

    def provider():
        bindings = shell("./a.out", env={"LD_DEBUG": "bindings"}).stderr
        return re.search(r"file \./a\.out \[0\] to (\S+) .*`sgemm_'", bindings)[1]

    shell("g++", "main.cpp", *links(cpu_sdk), "-lopenblas")
    assert "libtorch_cpu" in provider()
    shell("g++", "main.cpp", *checked(shell, "blas-symbol-clash", "a.out", severity="warning").typed(), *links(cpu_sdk))
    assert "openblas" in provider()


def test_lazy_lib_missing(shell, folder, cuda_sdk):
    source = """\
#include <stdio.h>
int nvrtcCreateProgram(), nvrtcCompileProgram(), nvrtcGetProgramLog();
int main() {
  void* program;
  char log[4096];
  nvrtcCreateProgram(&program, "__global__ void nothing() {}", "a.cu", 0, NULL, NULL);
  int status = nvrtcCompileProgram(program, 0, NULL);
  nvrtcGetProgramLog(program, log);
  return puts(log), status;
}
"""
    write_tree(folder, {"main.c": source})
    os.link(next(cuda_sdk.parent.glob("nvidia/*/lib/libnvrtc.so.13")), folder / "libnvrtc.so.13")
    build = ["gcc", "main.c", "-L.", "-l:libnvrtc.so.13", "-Wl,-rpath,$ORIGIN"]
    shell(*build)
    # The machine's own toolkit must not supply it.
    command = ["/lib64/ld-linux-x86-64.so.2", "--inhibit-cache", "./a.out"]
    found = explained(shell, "lazy-lib-missing", *command)
    shell(*found.typed())
    shell(*build, *found.typed(1))
    shell(*command)


def test_a_truncated_library_is_named(shell, folder, cpu_sdk):
    write_tree(folder, {"main.cpp": STRINGS, "libc10.so": (cpu_sdk / "lib/libc10.so").read_bytes()[:30]})
    shell("g++", "main.cpp", f"-L{cpu_sdk}/lib", "-lc10", "-Wl,-rpath,$ORIGIN")
    found = explained(shell, "damaged-file", "./a.out", options=("--sdk", cpu_sdk))
    shutil.copy(*found.typed(), folder)
    shell("./a.out")


@pytest.mark.long
def test_arm_illegal_instruction(cross_shell, folder, installed):
    shell = cross_shell
    write_tree(folder, {"main.cpp": SQUARE})
    build = ["build", "main.cpp", "--target", "linux-aarch64", "-o", "main", "--sdk"]
    shell.torchsmith(*build, installed("2.10.0", "--target", "linux-aarch64"))
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a72", "./main"]
    checked(shell, "arm-illegal-instruction", "main", "--target", "rpi4", "--glibc", "2.36", severity="warning")
    shell.torchsmith(*build, shell(*explained(shell, "arm-illegal-instruction", *command).typed()).stdout.strip())
    shell(*command)


def test_glibc_floor(cross_shell, folder, old_system):
    shell = cross_shell
    write_tree(folder, {"main.cpp": THREADS})
    build = ["build", "main.cpp", "--target", "linux-aarch64", "--sdk", "2.9.1", "-o", "main"]
    shell.torchsmith(*build)
    command = ["qemu-aarch64", "-L", old_system, "./main"]
    shell.torchsmith(*build, *explained(shell, "glibc-floor", *command).typed())
    shell(*command)
