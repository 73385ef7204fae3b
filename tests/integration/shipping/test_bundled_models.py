"""Bundles that include a .pt2 package."""

import shutil

import pytest
from support.bundles import manifest_of, names_in
from support.commands import need
from support.miniature import write_package, write_tree

SOURCES = {
    "ops.c": "int ops(void) { return 42; }\n",
    "model.c": "int ops(void);\nint model(void) { return ops(); }\n",
    # libtorch opens a package's library in the same way, from a temporary folder.
    "main.c": "#include <dlfcn.h>\nint main(int count, char** words) { return !dlopen(words[1], RTLD_NOW); }\n",
    "recent.c": "#include <stdlib.h>\nint model(void) { return arc4random(); }\n",
    "recent.cpp": "#include <condition_variable>\n"
    "void model(std::condition_variable& c, std::unique_lock<std::mutex>& lock) { c.wait(lock); }\n",
    "libs/.keep": "",
}
LOADER = """\
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
int main(int, char** words) {
  return torch::inductor::AOTIModelPackageLoader(words[1]).run({at::ones({2})})[0].sum().item<int>() != 6;
}
"""
EXPORT = """\
import torch
from torch._inductor import aoti_compile_and_package
class Model(torch.nn.Module):
    def forward(self, x): return x * 3
aoti_compile_and_package(torch.export.export(Model(), (torch.ones(2),)), package_path="model.pt2")
"""


@pytest.fixture
def package(cold, folder):
    """Builds `app`, and gives a function that compiles a library into models/model.pt2."""
    write_tree(folder, SOURCES)
    cold("gcc", "main.c", "-o", "app")
    cold("gcc", "-shared", "-fPIC", "ops.c", "-o", "libs/libops.so")

    def make(*command, **metadata):
        cold(*command, "-shared", "-fPIC", "-o", "model.so")
        return write_package(folder / "models/model.pt2", {"a.so": (folder / "model.so").read_bytes()}, **metadata)

    return make


BUNDLE = ("bundle", "app", "--include", "models", "-o", "dist")


def test_the_manifest_has_what_a_package_needs(cold, folder, package):
    package("g++", "-xc", "recent.c", "-xc++", "recent.cpp", cpu_isa="AVX2", device_key="cuda", compute_capability="86")
    report = cold.json(*BUNDLE)
    requires = manifest_of(folder / "dist")["requires"]
    assert report["findings"] == []
    assert (requires["glibc"], requires["libstdcxx"], requires["cpu"]) == ("2.36", "GLIBCXX_3.4.30", "x86-64-v3")
    assert (requires["cpu_features"], requires["gpu_architectures"]) == (["avx2"], ["sm_86"])


def test_a_package_that_needs_a_newer_glibc_stops_the_bundle(cold, folder, package):
    renamed = package("gcc", "recent.c").rename(folder / "models/model.bin")
    said = cold.torchsmith(*BUNDLE, "--glibc", "2.35", "--verify", "--", "libm.so.6", status=1).stderr
    assert "model.bin needs GLIBC_2.36" in said and "Export the model again" in said
    assert not (folder / "dist").exists()
    renamed.rename(folder / "models/model.pt2")
    cold.torchsmith(*BUNDLE)
    assert [one["id"] for one in cold.json("check", "dist", "--glibc", "2.35", status=1)["findings"]] == ["glibc-floor"]


def test_a_package_for_another_processor_stops_the_bundle(cold, package):
    need("aarch64-linux-gnu-gcc")
    package("aarch64-linux-gnu-gcc", "ops.c")
    assert "model.pt2 is for linux-aarch64, and the target is linux-x86_64" in cold.torchsmith(*BUNDLE, status=1).stderr


def test_a_package_brings_the_libraries_that_it_needs(cold, folder, package):
    package("gcc", "model.c", "-Llibs", "-lops")
    assert "model.pt2 needs libops.so" in cold.torchsmith(*BUNDLE, status=1).stderr
    assert cold.json("check", "app", "models/model.pt2", status=1)["findings"][0]["id"] == "so-not-found"
    assert names_in(cold.json(*BUNDLE, "-Llibs"), "library") == {"libops.so"}
    shutil.rmtree(folder / "libs")
    cold(folder / "dist/app", folder / "model.so")
    assert cold.json("check", "dist")["findings"] == []


def test_a_runpath_in_a_package_hides_the_bundles_libraries(cold, folder, package):
    package("gcc", "model.c", "-Llibs", "-lops", f"-Wl,--enable-new-dtags,-rpath,{folder / 'libs'}")
    assert "Link the program to libops.so" in cold.torchsmith(*BUNDLE, status=1).stderr
    cold("gcc", "main.c", "-Llibs", "-Wl,--no-as-needed", "-lops", "-o", "app")
    cold.torchsmith(*BUNDLE, "-Llibs")
    shutil.rmtree(folder / "libs")
    cold(folder / "dist/app", folder / "model.so")


def test_an_executable_stack_is_reported_only_for_a_glibc_that_refuses_it(cold, package):
    path = package("gcc", "ops.c", "-Wl,-z,execstack")
    assert cold.json("check", "app", path, "--glibc", "2.40")["findings"] == []
    assert cold.json("check", "app", path, "--glibc", "2.41", status=1)["findings"][0]["id"] == "dlopen-refused"


def test_half_a_package_stops_the_bundle(cold, package):
    path = package("gcc", "ops.c")
    path.write_bytes(path.read_bytes()[:5000])
    assert "model.pt2 is a truncated or damaged archive" in cold.torchsmith(*BUNDLE, status=1).stderr


@pytest.mark.long
def test_a_real_package(shell, folder, python_with_torch, conda_mirror, tmp_path):
    write_tree(folder, {"export.py": EXPORT, "main.cpp": LOADER})
    shell(python_with_torch / "bin/python", "export.py", env={"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"})
    assert shell.json("check", "model.pt2")["findings"] == []
    for option, kind in (("--target=rpi4", "wrong-platform-sdk"), ("--glibc=2.28", "glibc-floor")):
        assert [one["id"] for one in shell.json("check", "model.pt2", option, status=1)["findings"]] == [kind]
    shell.torchsmith("bundle", "main.cpp", "--include", "model.pt2", "-o", "dist", "--verify", "--", "model.pt2")
    assert shell.json("check", "dist")["findings"] == []
    assert manifest_of(folder / "dist")["requires"]["cpu"] in ("x86-64-v3", "x86-64-v4")
    shell.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    shell.torchsmith("bundle", "main.cpp", "--include", "model.pt2", "-o", "app.oci.tar", "--verify", "--", "model.pt2")
