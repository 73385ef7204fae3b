"""These tests repeat a command many times, so their SDK is a few lines of C++, built with the real compiler."""

import shutil

import pytest
from support.miniature import sdk_files, write_tree

SOURCES = {
    "c10.cpp": "#include <string>\nnamespace c10 { struct Error { Error(std::string); }; "
    "Error::Error(std::string) {} }",
    "torch_cpu.cpp": "namespace at { int half() { return 21; } }",
    "torch.cpp": "",
}
HEADERS = {
    "include/ATen/ATen.h": "#pragma once\n#define TORCH_API\nnamespace at { TORCH_API int half(); }\n",
    "include/torch/csrc/api/include/torch/torch.h": "#pragma once\n#include <torch/all.h>\n",
    "include/torch/csrc/api/include/torch/all.h": "#pragma once\n#include <ATen/ATen.h>\n"
    "namespace torch { template <class T> T answer(T more) { return 2 * at::half() + more; } }\n",
}
MAIN = """\
#include <torch/torch.h>
extern "C" int printf(const char*, ...);
int main() { printf("%d", torch::answer(0)); }
"""


@pytest.fixture(scope="session")
def tiny_sdk(once, shared):
    def fill(folder):
        root = write_tree(folder / "libtorch", {**sdk_files(), **HEADERS, "build-version": "2.13.0+cpu\n"})
        write_tree(folder, SOURCES)
        for name, needs in {"c10": [], "torch_cpu": ["-lc10"], "torch": ["-ltorch_cpu"]}.items():
            link = ["-shared", "-fPIC", f"-Wl,--no-as-needed,-soname,lib{name}.so,-rpath,$ORIGIN", "-L.", *needs]
            shared("g++", folder / f"{name}.cpp", *link, "-o", f"lib{name}.so", cwd=root / "lib")
        shutil.make_archive(folder / "libtorch", "zip", folder, "libtorch")

    return once("tiny-sdk", fill) / "libtorch"


@pytest.fixture
def tiny_zip(tiny_sdk):
    return tiny_sdk.with_suffix(".zip")


@pytest.fixture
def user(cold, folder, tiny_sdk):
    """Has an empty home, and a program that prints 42."""
    write_tree(folder, {"main.cpp": MAIN})
    cold.environment["LIBTORCH"] = str(tiny_sdk)
    cold.home = folder.parent / "my höme"
    return cold
