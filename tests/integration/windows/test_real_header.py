"""The real torch/torch.h for Windows, with libc++'s and MinGW's headers bent to stand in for Microsoft's.

This shows that the module, the link line and the DLLs work. No string, container or exception may cross into a DLL.
"""

import re
import shutil
from pathlib import Path

import pytest
from support.commands import need
from support.miniature import write_tree
from support.windows import LLVM

LIBCXX = LLVM.parent / "include/c++/v1"
C_HEADERS = Path("/usr/x86_64-w64-mingw32/include")
FLAGS = (
    "-w -nobuiltininc -fno-ms-compatibility -fgnuc-version=12 -U_MSC_VER -D__MINGW32__ -D__MINGW64__ -D_UCRT"
    " -D__USE_MINGW_ANSI_STDIO=0 -D_LIBCPP_ABI_FORCE_MICROSOFT -D_LIBCPP_NO_VCRUNTIME -D_LIBCPP_NO_AUTO_LINK"
    " -D_LIBCPP_NO_ABI_TAG -D_LIBCPP_DISABLE_VISIBILITY_ANNOTATIONS"
)
# This one header must know that a DLL cannot export a thread-local variable.
PATCH = """\
#pragma once
#include <c10/core/DispatchKeySet.h>
#define _MSC_VER 1940
#include_next <c10/core/impl/LocalDispatchKeySet.h>
#undef _MSC_VER
"""
MAIN = """\
#include <torch/torch.h>
int main(int, char**) {
  auto a = torch::arange(1, 5, torch::kFloat).reshape({2, 2}).requires_grad_();
  auto y = a.mm(a).sum();
  y.backward();
  printf("y=%g grad=%g", y.item<float>(), a.grad().sum().item<float>());
}
"""


@pytest.mark.long
def test_autograd_runs_from_a_module_of_clang_cl(cross, wine, folder):
    need(LIBCXX / "vector", C_HEADERS / "stdio.h")
    # Without its inline namespace, std::optional and the like get the names that Microsoft's have.
    config = shutil.copytree(LIBCXX, folder / "stl") / "__config"
    text = re.sub(r"(?m)^ *inline namespace _LIBCPP_ABI_NAMESPACE \{$", "", config.read_text())
    config.write_text(text.replace("_LIBCPP_END_NAMESPACE_STD }}", "_LIBCPP_END_NAMESPACE_STD }"))
    write_tree(folder, {"main.cpp": MAIN, "patch/c10/core/impl/LocalDispatchKeySet.h": PATCH})
    includes = [folder / "stl", LLVM.parent / "lib/clang/19/include", C_HEADERS]
    # libc++ has no compiled half here, and the program never calls it.
    variables = {"INCLUDE": ";".join(map(str, includes)), "CXXFLAGS": FLAGS, "LDFLAGS": "/FORCE:UNRESOLVED"}
    options = ("--target", "windows-x86_64", "--sdk", "2.13.0", "-Ipatch", "--release", "-v")
    messages = cross.torchsmith("build", "main.cpp", *options, "-o", "out/app", env=variables).stderr
    assert "-fmodule-file=" in messages
    assert "without acceleration" not in messages
    assert not re.search(r"undefined symbol: .*\b(at|c10|torch)::.*\(", messages)
    assert wine("wine", folder / "out/app.exe").stdout == "y=54 grad=40"
