"""Four real SDKs for this machine, and real wheels for other platforms."""

import re
from pathlib import Path

import pytest
from support.cmake import CMakeView
from support.commands import need
from support.miniature import write_tree

from torchsmith.sdk.companions import missing_libraries
from torchsmith.sdk.describe import read_sdk
from torchsmith.sdk.layout import require_layout

PROGRAM = """\
#include <torch/torch.h>
#include <fstream>
#include <iostream>
int main() {
  auto x = torch::arange(1, 5, torch::kFloat).reshape({2, 2}).requires_grad_();
  x.mm(x).sum().backward();
  torch::nn::Linear layer(2, 3);
  std::cout << x.grad().sum().item<float>() << " " << layer(x).sizes() << " " << layer->name() << "\\n"
            << std::ifstream("/proc/self/maps").rdbuf();
}
"""
# These come from the CMake packages of gflags, glog and protobuf, and torch's headers do not depend on them.
OTHER_PACKAGES_DEFINES = {"GFLAGS_IS_A_DLL=0", "GLOG_CUSTOM_PREFIX_SUPPORT", "PROTOBUF_USE_DLLS"}
FACTS = {
    "cpu_sdk": ("2.13.0", "cpu", "wheel", 20),
    "cuda_sdk": ("2.14.1", "cu130", "wheel", 20),
    "conda_sdk": ("2.14.1", "cpu", "conda", 20),
    "debian_sdk": ("1.13.1", "cpu", "debian", 14),
}


@pytest.mark.parametrize(
    "name",
    ["cpu_sdk", *(pytest.param(name, marks=pytest.mark.long) for name in ("cuda_sdk", "conda_sdk", "debian_sdk"))],
)
def test_one_program_builds_and_runs_on_each(shell, folder, request, name):
    sdk = request.getfixturevalue(name)
    facts = shell.json("sdk", "show", sdk)
    assert (facts["version"], facts["device"], facts["layout"], facts["cxx_standard"]) == FACTS[name]
    write_tree(folder, {"main.cpp": PROGRAM})
    result = shell.torchsmith("run", "main.cpp", "--sdk", sdk)
    assert result.stdout.startswith("40 [2, 3] torch::nn::LinearImpl\n")
    assert "without acceleration" not in result.stderr
    loaded = {Path(path) for path in re.findall(r"/\S*/lib(?:torch|c10)\w*\.so\S*", result.stdout)}
    assert {path.parent for path in loaded} == {Path(facts["runtime_dirs"][0]).resolve()}
    assert any(path.name == "libtorch_cuda.so" for path in loaded) == (name == "cuda_sdk")


@pytest.mark.parametrize(
    "name",
    ["cpu_sdk", "debian_sdk", *(pytest.param(name, marks=pytest.mark.long) for name in ("cuda_sdk", "conda_sdk"))],
)
def test_the_recipe_agrees_with_the_stock_package_but_for_the_intended_differences(shell, folder, request, name):
    sdk = request.getfixturevalue(name)
    is_cuda = name == "cuda_sdk"
    if is_cuda:
        need("nvcc")
    shell.torchsmith("flags", "--sdk", sdk, "--format", "cmake", "-o", "package")
    recipe = shell.json("flags", "--sdk", sdk)
    ours = CMakeView(shell, "ours", f"-DTorch_DIR={folder / 'package'}")
    stock = CMakeView(shell, "stock", f"-DCMAKE_PREFIX_PATH={sdk}", *stock_crutches(shell, name, sdk))
    assert (ours.standard, ours.prefix) == (stock.standard, stock.prefix) == (recipe["cxx_standard"], sdk)

    # The string ABI is always stated; newer stock packages leave it to the compiler's default.
    assert (
        ours.defines
        == set(recipe["defines"])
        == (stock.defines - OTHER_PACKAGES_DEFINES) | {"_GLIBCXX_USE_CXX11_ABI=1"}
    )

    # The standard is passed on, where the compiler's default is too old; the stock package keeps it to itself.
    assert [option for option in stock.options if option.startswith("-std")] == []
    assert ("-std=gnu++20" in ours.options) == (recipe["cxx_standard"] == 20)

    # The headers of NVIDIA's wheels are added, since a toolkit need not have cuBLAS or cuDNN.
    assert {path.resolve() for path in ours.includes if "nvidia" not in path.parts} == {
        path.resolve() for path in stock.includes
    } - {Path("/usr/include")}

    # Left out: what only libtorch itself calls. Added: conda's own, newer C++ runtime.
    only_stock = {name for name in stock.libraries - ours.libraries if not name.startswith(("absl_", "utf8_", "mkl_"))}
    assert only_stock <= {"protobuf", "nvrtc", "pthread", "dl", "m", "rt"}
    assert ours.libraries - stock.libraries == ({"stdc++"} if name == "conda_sdk" else set())

    # The linker's state is restored, where the stock package leaves --as-needed on for the user's libraries.
    assert "-Wl,--as-needed" in stock.link
    assert "-Wl,--as-needed" not in ours.link
    assert ours.link.count("--push-state") == ours.link.count("--pop-state") > 0

    # Debian's package version is believed, not its headers' 1.13.0. And there is nothing to warn about.
    assert (ours.version, stock.version) == (FACTS[name][0], FACTS[name][0].replace("1.13.1", "1.13.0"))
    assert ours.warnings == ""
    assert ("kineto" in stock.warnings) == (name != "debian_sdk")


def stock_crutches(shell, name, sdk):
    """What a user must tell the stock package before it configures at all."""
    if name != "cuda_sdk":
        return []
    toolkit = next(
        one["root"] for one in shell.json("sdk", "show", sdk)["nvidia"] if Path(one["root"], "bin/nvcc").exists()
    )
    nvrtc = next(sdk.parent.glob("nvidia/*/lib/libnvrtc.so.*"))
    places = {
        "CUDA_TOOLKIT_ROOT_DIR": toolkit,
        "CMAKE_CUDA_COMPILER": f"{toolkit}/bin/nvcc",
        "CUDA_nvrtc_LIBRARY": nvrtc,
    }
    return [*(f"-D{variable}={path}" for variable, path in places.items()), "-DTORCH_CUDA_ARCH_LIST=9.0"]


@pytest.mark.parametrize(
    ("spec", "target", "cxx11_abi", "last_runtime_dir"),
    [
        pytest.param("2.5.1", "linux-aarch64", False, "torch.libs", marks=pytest.mark.long),
        ("2.13.0", "macos-arm64", None, "lib"),
        ("2.13.0", "windows-x86_64", None, "lib"),
    ],
)
def test_wheels_for_other_platforms_install_whole(shell, spec, target, cxx11_abi, last_runtime_dir):
    root = shell.json("sdk", "install", spec, "--target", target)["root"]
    assert missing_libraries(read_sdk(require_layout(Path(root)))) == {}
    facts = shell.json("sdk", "show", spec, "--target", target)
    assert (facts["version"], facts["device"], facts["target"], facts["cxx11_abi"]) == (spec, "cpu", target, cxx11_abi)
    assert Path(facts["runtime_dirs"][-1]).name == last_runtime_dir


def test_list_shows_the_store_the_active_environment_and_the_system(shell, conda_sdk, debian_sdk, cpu_sdk):
    listed = shell.json("sdk", "list", env={"CONDA_PREFIX": conda_sdk})["sdks"]
    places = {Path(one["root"]): one["place"] for one in listed}
    assert [places[sdk] for sdk in (cpu_sdk, conda_sdk, debian_sdk)] == ["store", "active Python", "system"]
