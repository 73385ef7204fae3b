"""Installs torchsmith as its users do, and runs its main job where no checkout is."""

import os
import shutil
import sys

import pytest
from support.commands import REPOSITORY, need
from support.miniature import write_tree

pytestmark = pytest.mark.long

MAIN = "#include <torch/torch.h>\nint main() { return torch::ones({4}).sum().item<int>(); }"


@pytest.fixture(scope="module")
def sources(shared, tmp_path_factory):
    need("git")
    folder = tmp_path_factory.mktemp("sources")
    clone = shutil.copytree(REPOSITORY, folder / "clone", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (["init"], ["add", "."], ["commit", "--message=test"]):
        shared("git", *identity, *words, cwd=clone)
    shared("git", "clone", "--bare", clone, folder / "torchsmith.git")
    shared("python", "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, clone)
    shutil.rmtree(clone)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{(folder / 'torchsmith.git').as_uri()}"}


@pytest.fixture(scope="session")
def installers(once, shared):
    def fill(folder):
        shared(sys.executable, "-m", "venv", folder)
        shared(folder / "bin/pip", "install", "pipx", "uv")

    return once("installers", fill) / "bin"


@pytest.mark.parametrize(
    ("installer", "source", "version"),
    [
        ("pip", "wheel", "3.11"),
        ("pip", "git", "3.12"),
        ("pipx", "wheel", "3.13"),
        ("pipx", "git", "3.11"),
        ("uv", "wheel", "newest"),
        ("uv", "git", "3.14"),
    ],
)
def test_it_installs_and_runs(shell, tmp_path, once, conda_create, installers, sources, installer, source, version):
    package = "python" if version == "newest" else f"python={version}"
    python = once(f"python-{version}", lambda folder: conda_create(folder, package, "pip")) / "bin/python"
    place, source = tmp_path / "installed", sources[source]
    shell.environment |= {"PIPX_HOME": f"{place}/pipx", "PIPX_BIN_DIR": f"{place}/bin", "PIPX_MAN_DIR": f"{place}/man"}
    shell.environment |= {"UV_TOOL_DIR": f"{place}/uv", "UV_TOOL_BIN_DIR": f"{place}/bin", "UV_NO_CACHE": "1"}
    if installer == "pip":
        shell(python, "-m", "venv", place)
        shell(place / "bin/pip", "install", source)
    else:
        shell(installers / installer, *["tool"] * (installer == "uv"), "install", "--python", python, source)

    shell.environment["PATH"] = os.pathsep.join([f"{place}/bin", "/usr/bin", "/bin"])
    write_tree(shell.folder, {"main.cpp": MAIN})
    for _ in range(3):
        (line,) = shell.torchsmith("run", "main.cpp", status=4).stderr.splitlines()
        assert "bundled Clang" in line
    write_tree(shell.folder, {"main.cpp": MAIN.replace("4", "15")})
    shell.torchsmith("run", "main.cpp", status=15)
    shell("torchsmith-c++", "main.cpp", "-o", "app")
    assert shell.json("check", "app")["findings"] == []
    # Through pip, which uv and pipx do not bring by themselves.
    assert shell.json("sdk", "list", "--available")["sdks"]
    shell.torchsmith("new", "project")
    shell.torchsmith("test", "project")
    shutil.rmtree(place)
