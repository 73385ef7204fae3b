import shutil
import sys

import pytest
from support.checkout import write_checkout
from support.commands import need
from support.debian import unpack_source, unpack_system
from support.miniature import sdk_files, write_tree
from support.overlay import EDITED, HEADER, MAIN, OTHER, SOURCE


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


@pytest.fixture(scope="session")
def small_sdk(once, shared):
    """A folder with a checkout, the SDK that was built from it, and a program."""

    def build(compiler, machine):
        def fill(folder):
            write_checkout(
                folder / "tree", {EDITED: SOURCE, f"{EDITED[:-3]}h": HEADER, "aten/src/ATen/Other.cpp": OTHER}
            )
            write_tree(folder / "sdk", sdk_files("2.9.0", machine=machine))
            flags = ("-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
            sources = sorted(folder.glob("tree/aten/src/ATen/*.cpp"))
            shared(compiler, *flags, *sources, "-o", folder / "sdk/lib/libtorch_cpu.so")
            for name in ("c10", "torch"):
                shared(compiler, *flags, folder / "tree/c10/two.cpp", "-o", folder / f"sdk/lib/lib{name}.so")
            write_tree(folder / "tree", {"main.cpp": MAIN})
            shared(
                compiler,
                "tree/main.cpp",
                "-Lsdk/lib",
                "-ltorch_cpu",
                "-Wl,-rpath,$ORIGIN/lib",
                "-o",
                "sdk/main",
                cwd=folder,
            )

        need(compiler)
        return once(f"small-overlay-{compiler}", fill)

    return build


@pytest.fixture
def tried(cold, folder, small_sdk, commit_all):
    """Replaces each text in the file with the one after it, and tries the result."""

    def attempt(*texts, options=(), compiler="g++", machine=62, files=(), runs=True, status=0):
        if not (folder / "tree").exists():
            shutil.copytree(small_sdk(compiler, machine), folder, dirs_exist_ok=True)
            commit_all(folder / "tree")
        source = SOURCE
        for old, new in zip(texts[::2], texts[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        write_tree(folder / "tree", {EDITED: source, **dict(files)})
        if not source:
            (folder / "tree" / EDITED).unlink()
        command = ("--", folder / "sdk/main") if runs and machine == 62 else ()
        words = ("source", "try", "--sdk", folder / "sdk", "--compiler", compiler, *options, *command)
        return cold.torchsmith(*words, cwd=folder / "tree", status=status)

    return attempt
