import shutil
import sys

import pytest
from support.checkout import write_checkout
from support.commands import need
from support.debian import unpack_source, unpack_system


@pytest.fixture(scope="session")
def pytorch(once, shared):
    """Debian's 2.6.0, as `apt-get source` unpacks it. Tests build in a copy."""
    need("ccache", "protoc", "flatc", "/usr/include/onnx", "/usr/src/googletest")
    return once("pytorch", lambda folder: unpack_source(shared, folder, "pytorch", "trixie")) / "tree"


@pytest.fixture(scope="session")
def debian_for(once, shared):
    return lambda name: once(f"debian-{name}", lambda folder: unpack_system(shared, folder, name)) / "tree"


@pytest.fixture(scope="session")
def generator_python(once, shared):
    """Spares most tests a private environment of their own."""

    def fill(folder):
        shared(sys.executable, "-m", "venv", "--without-pip", folder)
        packages = ("pyyaml", "typing_extensions", "setuptools")
        shared(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", *packages)

    return once("generator-python", fill) / "bin/python"


@pytest.fixture
def checkout(pytorch, folder):
    return shutil.copytree(pytorch, folder / "pytorch", symlinks=True)


@pytest.fixture
def commit_all(shared):
    """Makes a folder a git checkout, or adds a commit to one."""
    need("git")

    def commit(root):
        settings = (["config", "user.name", "t"], ["config", "user.email", "t@example.invalid"])
        for words in (["init"], *settings, ["add", "."], ["commit", "--message=Work"]):
            shared("git", *words, cwd=root)
        return root

    return commit


@pytest.fixture
def builder(cold, tmp_path):
    """Has an empty compiler cache too."""
    cold.environment["CCACHE_DIR"] = str(tmp_path / "ccache")
    return cold


@pytest.fixture
def small(builder, folder, generator_python):
    """Runs `torchsmith source` in the small checkout, which is the test's folder."""
    need("ccache")
    write_checkout(folder)

    def source(command, *arguments, **how):
        return builder.torchsmith("source", command, *arguments, "--python", generator_python, **how)

    return source
