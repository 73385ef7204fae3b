"""Real SDKs and tools. TORCHSMITH_TEST_CACHE names a folder that keeps them, and the compiled headers, between runs."""

import getpass
import os
import shlex
import shutil
import socket
import sys
import time
import venv
from itertools import product
from pathlib import Path

import pytest
from filelock import FileLock
from support.commands import Shell, need
from support.miniature import write_tree
from support.parts import download_parts
from support.programs import sum_of_ones
from support.server import serving

from torchsmith.sdk.sources import pytorch_index
from torchsmith.sdk.spec import DEFAULT_RELEASE

SSHD = "/usr/sbin/sshd"

if sys.platform != "linux":
    collect_ignore = [path.name for path in Path(__file__).parent.iterdir() if path.name != "test_any_platform.py"]


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = Path(os.environ.get("TORCHSMITH_TEST_CACHE") or shared / "cache")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def shared(cache):
    return Shell(cache, TORCHSMITH_HOME=cache / "home")


@pytest.fixture(scope="session")
def once(cache):
    """Fills a folder once, however many processes run the tests."""

    def get(name, fill):
        folder = cache / name
        with FileLock(cache / f"{name}.lock"):
            if not (cache / f"{name}.done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                fill(folder)
                (cache / f"{name}.done").touch()
        return folder

    return get


@pytest.fixture(scope="session")
def installed(shared):
    return lambda *arguments: Path(shared.torchsmith("sdk", "install", *arguments).stdout.strip())


@pytest.fixture(scope="session")
def cpu_sdk(installed):
    return installed(DEFAULT_RELEASE)


@pytest.fixture(scope="session")
def cuda_sdk(installed):
    return installed("2.14.1+cu130")


@pytest.fixture(scope="session")
def conda_create(shared):
    need("micromamba")
    create = ("micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge")
    return lambda folder, *packages: shared(*create, f"--prefix={folder}", *packages)


@pytest.fixture(scope="session")
def conda_sdk(once, conda_create):
    return once("conda", lambda folder: conda_create(folder, "libtorch=2.14.1=cpu*"))


@pytest.fixture
def conda_2_6(once, conda_create):
    return once("conda-2.6", lambda folder: conda_create(folder, "pytorch=2.6.0=cpu*", "python=3.11", "numpy"))


@pytest.fixture(scope="session")
def debian_sdk():
    need("/usr/share/doc/libtorch-dev")
    return Path("/usr")


@pytest.fixture(scope="session")
def python_with_torch(once, shared):
    def fill(folder):
        shared(sys.executable, "-m", "venv", folder)
        install = (folder / "bin/python", "-m", "pip", "install", "--no-compile", f"torch=={DEFAULT_RELEASE}+cpu")
        first_try = shared.start(*install)
        first_try.communicate()
        if first_try.returncode:
            shared(*install, f"--extra-index-url={pytorch_index(nightly=False, device='cpu')}")

    return once("python", fill)


@pytest.fixture
def activate(python_with_torch, shell, tmp_path):
    """Makes and activates an environment that sees torch through a .pth file, and that a test may install into."""

    def make(name="my énv", *, with_torch=True):
        venv.create(prefix := tmp_path / name, symlinks=True)
        if with_torch:
            (theirs,), (own,) = (one.glob("lib/python3*/site-packages") for one in (python_with_torch, prefix))
            (own / "torch.pth").write_text(f"{theirs}\n")
        shell.environment |= {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix}/bin:{shell.environment['PATH']}"}
        return prefix

    return make


@pytest.fixture(scope="session")
def conda_mirror(once, shared):
    for_boards = [f"{part}-aarch64" for part in ("glibc-2.28", "gcc-runtime", "gcc-headers", "zlib")]
    for_this = [f"{part}-x86_64" for part in ("glibc-2.28", "glibc-2.34", "gcc-runtime", "zlib", "vc-runtime")]
    with serving(once("parts", lambda folder: download_parts(shared, folder, *for_boards, *for_this))) as server:
        yield server


@pytest.fixture(scope="session")
def board_sdk(installed):
    return installed("2.9.1", "--target", "linux-aarch64")


@pytest.fixture
def cross_shell(shell, conda_mirror, board_sdk):
    """Can build for a 64-bit ARM board, and emulate one."""
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    shell.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    return shell


@pytest.fixture
def old_system(cross_shell):
    """A board's files with glibc 2.28, and nothing else: not even a libstdc++."""
    flags = cross_shell.json("flags", "--target", "zynqmp")["cflags"]
    return Path(next(flag for flag in flags if flag.startswith("--sysroot=")).partition("=")[2])


@pytest.fixture
def board(shell, tmp_path):
    """The address of a server whose logins start in a folder of the test."""
    need(SSHD, "ssh", "ssh-keygen")
    (home := tmp_path / "board").mkdir()
    for key in ("host", "user"):
        shell("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = f"""\
ListenAddress 127.0.0.1:{port}
HostKey {tmp_path}/host
AuthorizedKeysFile {tmp_path}/user.pub
PidFile {tmp_path}/pid
StrictModes no
UsePAM yes
ForceCommand cd {home} && eval "$SSH_ORIGINAL_COMMAND"
"""
    known = f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}"
    write_tree(tmp_path, {"sshd_config": settings, "known_hosts": known})
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    options = ["-F/dev/null", f"-i{tmp_path}/user", f"-oUserKnownHostsFile={tmp_path}/known_hosts", "-oBatchMode=yes"]
    shell.environment["TORCHSMITH_SSH"] = shlex.join(["ssh", *options])
    with shell.start(SSHD, "-D", "-f", tmp_path / "sshd_config", "-E", tmp_path / "log") as server:
        while not (tmp_path / "pid").exists():
            assert server.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.02)
        yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        server.terminate()
    shell("rm", "-r", home)


@pytest.fixture
def folder(tmp_path):
    """Every test works under a name with a space and an accent."""
    path = tmp_path / "my café"
    path.mkdir()
    return path


@pytest.fixture(scope="session")
def prepared(once, cache, cpu_sdk):
    """The shared cache as users have it: two umbrellas are compiled for both compilers, with their prebuilt code."""

    def fill(folder):
        sources = {"small.cpp": sum_of_ones(1), "large.cpp": "#include <torch/torch.h>\nint main() {}"}
        shell = Shell(write_tree(folder, sources), TORCHSMITH_HOME=cache / "home")
        for source, compiler in product(sources, ("bundled", "g++")):
            shell.torchsmith("build", source, "--compiler", compiler)
        shell.torchsmith("cache", "finish")

    once("prepared", fill)


@pytest.fixture
def finishing(folder, cache, cpu_sdk):
    """A cache for tests that run `cache finish`, one at a time, since that does the tasks of all of its programs."""
    with FileLock(cache / "finishing.lock"):
        shell = Shell(folder, TORCHSMITH_HOME=cache / "the finíshed", LIBTORCH=cpu_sdk)
        yield shell
        shell.torchsmith("cache", "stop")


@pytest.fixture
def shell(folder, cache, prepared):
    """Has the default SDK in its store, and shares compiled headers with the other tests."""
    return Shell(folder, TORCHSMITH_HOME=cache / "home")


@pytest.fixture
def cold(folder, tmp_path):
    """Has an empty store and cache."""
    return Shell(folder, TORCHSMITH_HOME=tmp_path / "my höme")
