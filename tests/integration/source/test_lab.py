"""`dev.py lab`: source builds that take too long for CI. Each works in the test cache, and goes on where it stopped."""

import json
import os
import shutil
import zipfile
from functools import partial
from pathlib import Path

import pytest
from support.commands import REPOSITORY, Shell, need
from support.debian import LIBRARIES, MIRROR, unpack_original, unpack_source
from support.programs import EXAMPLES, RESNET_18

from torchsmith.binary.library import read_binary

pytestmark = pytest.mark.lab

DEVICE_TEST = "c10/test/core/Device_test.cpp"
TOOLS = (
    "clang",
    "g++",
    "mold",
    "ccache",
    "protobuf-compiler",
    "flatbuffers-compiler-dev",
    "python3-venv",
    "python3-dev",
    "libopenblas-dev",
)
HOURS = 6 * 3600


@pytest.fixture
def lab(cache):
    return Shell(cache, TORCHSMITH_HOME=cache / "home", CCACHE_DIR=cache / "ccache")


@pytest.fixture
def original(once, shared):
    def get(package, suite):
        return once(f"{package}-{suite}", lambda folder: unpack_original(shared, folder, package, suite)) / "tree"

    return get


@pytest.fixture(scope="session")
def debian_13(once, shared, pytorch):
    """Runs a command in a root of Debian 13. Debian 12's cpuinfo is too old for torch_cpu."""
    need("mmdebstrap", "unshare")
    if os.geteuid():
        pytest.fail("only root can enter a chroot")

    def inside(root, script):
        mounts = 'mount -t proc proc "$0/proc" && mount --bind "$1" "$0/lab/torchsmith"'
        variables = "PATH=/lab/venv/bin:/usr/bin:/usr/sbin LANG=C.UTF-8 TORCHSMITH_HOME=/lab/home"
        enter = f'{mounts} && exec chroot "$0" env --chdir=/lab --unset=PIP_FIND_LINKS {variables} sh -ec "$2"'
        return shared("unshare", "--mount", "sh", "-c", enter, root, REPOSITORY, script, timeout=HOURS)

    def fill(root):
        packages = " ".join([*LIBRARIES, *TOOLS, "ca-certificates"])
        shared("mmdebstrap", "--variant=apt", f"--include={packages}", "trixie", root, MIRROR)
        for name in ("etc/ssl/certs/ca-certificates.crt", "etc/resolv.conf", "etc/hosts"):
            shutil.copyfile(Path("/", name), root / name)
        shutil.copytree(pytorch, root / "lab/pytorch", symlinks=True)
        (root / "lab/torchsmith").mkdir()
        inside(root, "python3 -m venv venv && pip install --quiet --editable ./torchsmith")

    root = once("debian-13", fill)
    return root, lambda script: inside(root, script)


def test_a_whole_libtorch_builds_is_installed_and_runs_the_examples(debian_13):
    root, inside = debian_13
    assert "error" not in inside("torchsmith doctor pytorch --compiler g++").stdout
    sdk = inside("torchsmith source install -C pytorch --compiler g++ --pch").stdout.strip()
    assert sdk.startswith("/lab/home/")
    assert "2.6.0+cpu" in inside("torchsmith sdk list").stdout
    for name, expected in EXAMPLES.items():
        assert inside(f"torchsmith run torchsmith/examples/{name}.cpp --sdk {sdk}").stdout == expected
    bundled = inside(f"rm -rf dist; torchsmith bundle torchsmith/examples/infer.cpp --sdk {sdk} -o dist; dist/infer")
    assert bundled.stdout.endswith(EXAMPLES["infer"])

    assert "nothing to build" in inside("torchsmith source install -C pytorch --zip libtorch.zip").stderr
    with zipfile.ZipFile(root / "lab/libtorch.zip") as archive:
        assert archive.read("libtorch/build-version") == b"2.6.0+cpu\n"
        assert "libtorch/share/cmake/Torch/TorchConfig.cmake" in archive.namelist()
    assert inside("torchsmith run torchsmith/examples/infer.cpp --sdk libtorch.zip").stdout == EXAMPLES["infer"]


@pytest.mark.parametrize(("program", "count"), [("test_api", 1010), ("test_jit", 574)])
def test_pytorchs_own_tests_pass_on_a_build_with_outlines(debian_13, program, count):
    root, inside = debian_13
    printed = inside(f"torchsmith source test {program} -C pytorch --compiler g++ --pch").stdout
    assert f"[  PASSED  ] {count} tests." in printed
    for target in ("caffe2/CMakeFiles/torch_cpu.dir", f"{program}/CMakeFiles/{program}.dir"):
        assert (root / "lab/pytorch/build-torchsmith/minimal" / target / "outline/made.json").is_file()


def test_the_python_package_builds_and_a_python_test_passes(debian_13, pytorch):
    root, inside = debian_13
    if not (root / "lab/for-python").exists():
        shutil.copytree(pytorch, root / "lab/for-python", symlinks=True)
    profile = 'profile = "quick"\n[profiles.quick]\nlike = "minimal"\npython = true\npch = true\ncompiler = "clang++"\n'
    (root / "lab/for-python/torchsmith.toml").write_text(f"{profile}set = {{ BUILD_TEST = false }}\n")
    inside("cd for-python; torchsmith source build")
    program = "import torch; print(torch.__file__, torch.ones(3).sum().item())"
    printed = inside(f"for-python/build-torchsmith/python-env/bin/python -c '{program}'").stdout
    assert printed == "/lab/for-python/torch/__init__.py 3.0\n"
    result = inside("cd for-python; torchsmith source test test/test_type_info.py --filter finfo")
    assert "\nOK" in result.stderr and "configuring" not in result.stderr


@pytest.mark.parametrize("model", ["resnet18.pt", "resnet18.pt2"])
def test_a_slim_resnet_18_is_small_and_gives_pythons_outputs(debian_13, lab, once, conda_create, pytorch, model):
    root, inside = debian_13
    if not (tree := root / "lab/slim").exists():
        shutil.rmtree(draft := tree.with_name("slim-draft"), ignore_errors=True)
        shutil.copytree(pytorch, draft, symlinks=True)
        # Upstream's checkout has these two, and Debian has them only as shared libraries.
        for name in ("cpuinfo", "sleef"):
            source = once(f"{name}-patched", partial(unpack_source, lab, package=name, suite="trixie")) / "tree"
            shutil.copytree(source, draft / "third_party" / name, symlinks=True, dirs_exist_ok=True)
        draft.rename(tree)
    whole = once("conda-timm-2.6", lambda folder: conda_create(folder, "python=3.11", "pytorch-cpu=2.6", "timm"))
    (root / "lab/resnet18.py").write_text(RESNET_18)
    export = ("model", "export", "resnet18.py:make", "-o", model, "--python", whole / "bin/python", "--sdk", whole)
    lab.torchsmith(*export, "--dynamic=batch=0", cwd=root / "lab")
    inside(f"rm -rf app small; torchsmith new app --template infer --model {model} --offline")
    slim = f"torchsmith bundle app --slim slim --compiler clang++ --include {model} -o small --json -- {model}"
    report = json.loads(inside(slim).stdout)

    sizes = {one["path"]: one["size"] for one in report["files"] if one["role"] not in ("included", "licence")}
    assert sum(sizes.values()) <= 70e6
    assert list(sizes) == ["app"] or model.endswith(".pt2")
    assert report["slim"]["models"][model]["largest_difference"] <= 1e-4
    assert "is within the tolerance" in inside(f"small/app small/{model}").stdout
    full = lab.json("model", "run", root / "lab" / model, "--sdk", whole)["latency"]
    print(sizes, report["slim"]["models"], "with the whole SDK:", full)


def test_the_device_test_passes_for_32_bit_arm(lab, once, pytorch, debian_for):
    need("arm-linux-gnueabihf-g++", "qemu-arm")
    checkout = once("pytorch-arm32", lambda folder: shutil.copytree(pytorch, folder, symlinks=True))
    options = ("-C", checkout, "--target", "zynq7000", "--prefix", debian_for("armhf") / "usr")
    assert "[  PASSED  ]" in lab.torchsmith("source", "test", DEVICE_TEST, *options).stdout
    tree = checkout / "build-torchsmith/embedded-zynq7000"
    assert str(read_binary(tree / "lib/libc10.so").target) == "linux-armv7"
    manifest = (tree / "build.ninja").read_text()
    assert all(flag in manifest for flag in ("-latomic", "-mfpu=neon", "-D_GLIBCXX_USE_CXX11_ABI=1"))


@pytest.fixture
def cross_build(lab, once, debian_for, conda_mirror):
    """Builds a target for a board, in a copy of a tree that vendors one library as upstream's does."""
    need("aarch64-linux-gnu-g++")
    lab.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url

    def build(target, tree, library, source, *more):
        def fill(folder):
            shutil.copytree(tree, folder, symlinks=True, ignore=shutil.ignore_patterns("build-*smith", ".gitmodules"))
            shutil.copytree(source, folder / "third_party" / library, symlinks=True, dirs_exist_ok=True)

        options = ("-C", once(f"pytorch-with-{library}", fill), "--target=zynqmp", "--sysroot", debian_for("arm64"))
        return Path(lab.json("source", "build", target, *options, *more, timeout=HOURS)["build_dir"])

    return build


def test_sleefs_tools_for_the_host_serve_a_cross_build(lab, cross_build, pytorch, original):
    tree = cross_build("sleef", pytorch, "sleef", original("sleef", "forky"))
    assert str(tree.parent / "host-tools/sleef/bin/mkrename") in (tree / "build.ninja").read_text()
    assert "Sleef_sinf4_u10advsimd" in (tree / "include/sleef.h").read_text()
    assert "AArch64" in lab("readelf", "--file-header", tree / "sleef/lib/libsleef.a").stdout


def test_protoc_for_the_host_serves_a_cross_build(lab, cross_build, original):
    """On 1.13.1, since 2.6.0 with the system's ONNX has nothing for protoc to do."""
    old, protobuf = original("pytorch", "bookworm"), original("protobuf", "bookworm")
    # With that option, the tree edits protoc's output in a way that fits only the release that it pins.
    tree = cross_build("Caffe2_PROTO", old, "protobuf", protobuf, "--set=CAFFE2_LINK_LOCAL_PROTOBUF=0")
    assert str(tree.parent / "host-tools/protobuf/bin/protoc") in (tree / "build.ninja").read_text()
    assert "AArch64" in lab("readelf", "--file-header", next(tree.rglob("caffe2.pb.cc.o"))).stdout


def test_1_13_1_configures(lab, original, pytorch):
    checkout = original("pytorch", "bookworm")
    report = lab.json("source", "build", "-C", checkout, "--configure-only", "--set", "USE_LMDB=0")
    assert report["checkout"]["version"].startswith("1.13")
    assert "build lib/libtorch_cpu.so" in Path(report["build_dir"], "build.ninja").read_text()
    assert "no option USE_LMDB" in lab.torchsmith("source", "build", "-C", pytorch, "--set=USE_LMDB=1", status=2).stderr
