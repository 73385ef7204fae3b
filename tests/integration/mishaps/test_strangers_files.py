"""What torchsmith inspects may be anybody's, and what it prints may be posted anywhere."""

import pickle
import shutil

import pytest
from support.checkout import FILES
from support.commands import need, snapshot
from support.miniature import under, wheel_files, write_tree, write_zip
from support.server import serving

PASSWORD = "hunter2"
LOG = """\
FAILED: app
'{}' main.cpp -L. -ltrap -ltorch -o app
undefined reference to `at::half()'
bin/nvcc -ccbin bin/g++ -c a.cu
#error -- unsupported GNU version!
./app: error while loading shared libraries: libc10.so: cannot open shared object file
ModuleNotFoundError: No module named 'yaml'
error: #error C++17 or later compatible compiler is required to use PyTorch.
Could not find any of CMakeLists.txt
"""


class Opens:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def sprung(user, folder, tmp_path):
    """Every program, script, hook and pickle in the folder makes this file when it is run."""
    need("git")
    mark = tmp_path / "sprung"
    script, module = f"#!/bin/sh\necho \"$0\" >> '{mark}'\n", f"open({str(mark)!r}, 'w')\n"
    tools = [f"{place}/{name}" for place in ("bin", "env/bin") for name in ("g++", "c++", "nvcc", "python", "python3")]
    tools += ["bin/cmake", "bin/ninja", "bin/ld", "bin/git", "bin/monitor", "bin/filter", "environment-setup-x"]
    modules = ["setup.py", "sitecustomize.py", "torchsmith.py", "pip.py", "cmake.py", "ninja.py", "yaml.py", "click.py"]
    package = under("env/lib/python3.11/site-packages", wheel_files())
    package |= dict.fromkeys((f"env/lib/python3.11/site-packages/torch/{one}.py" for one in ("__init__", "_C")), module)
    compiler = folder / "bin/g++"
    write_tree(
        folder,
        {
            **FILES,
            **package,
            **dict.fromkeys(tools, script),
            **dict.fromkeys(modules, module),
            "env/pyvenv.cfg": "home = /usr/bin\n",
            "trap.c": f'#include <stdio.h>\n__attribute__((constructor)) void go(void) {{ fopen("{mark}", "w"); }}\n',
            "plain.c": "int main(void) {}",
            "torchsmith.toml": f"sdk = 'env'\ncompiler = '{compiler}'\n"
            f"[boards.mine]\nlike = 'rpi4'\ncompiler = '{compiler}'\n[profiles.minimal]\ncompiler = '{compiler}'\n",
            "compile_commands.json": f'[{{"directory": "{folder}", "file": "main.cpp", '
            f'"arguments": ["{compiler}", "-I{folder}/env/lib/python3.11/site-packages/torch/include", "main.cpp"]}}]',
            "build/CMakeCache.txt": f"CMAKE_CXX_COMPILER:FILEPATH={compiler}\nCMAKE_HOME_DIRECTORY:INTERNAL={folder}\n"
            f"Python_EXECUTABLE:FILEPATH={folder}/env/bin/python\nCMAKE_MAKE_PROGRAM:FILEPATH={folder}/bin/ninja\n",
            "log.txt": LOG.format(compiler),
            "legacy.pt": pickle.dumps(Opens(mark), 2),
            ".gitattributes": "* filter=trap\n",
        },
    )
    write_zip(
        folder / "model.pt", {"m/data.pkl": pickle.dumps(Opens(mark)), "m/constants.pkl": pickle.dumps(Opens(mark))}
    )
    for tool in tools:
        (folder / tool).chmod(0o755)
    user("gcc", "-shared", "-fPIC", "trap.c", "-o", "libtrap.so")
    user("gcc", "plain.c", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-L.", "-ltrap", "-o", "app")
    user("git", "init", "--quiet")
    user("git", "add", ".")
    user("git", "config", "core.fsmonitor", "bin/monitor")
    user("git", "config", "filter.trap.clean", "bin/filter")
    (folder / "main.cpp").touch()
    del user.environment["LIBTORCH"]
    return mark


def test_inspecting_runs_nothing_of_the_projects(user, folder, sprung):
    files = ["app", "libtrap.so", "model.pt", "legacy.pt", "compile_commands.json", "build/CMakeCache.txt", "setup.py"]
    for argv in (
        *(["sdk", "show", *named] for named in ([], ["env"], ["env/bin/python"])),
        *(["check", *files, *target] for target in ([], ["--target=mine"])),
        *(["doctor", *target] for target in ([], ["--target=mine"], ["--profile=python"])),
        *(["explain", "log.txt", *target] for target in ([], ["--target=mine"])),
        ["check", "."],
    ):
        result = user.torchsmith(*argv, env={"TORCHSMITH_OFFLINE": 1}, status=None)
        assert result.stdout, (argv, result.stderr)
        assert not sprung.exists(), (argv, sprung.read_text())
    user("./app")
    assert sprung.exists()


def test_a_password_in_an_address_is_neither_printed_nor_stored(user, folder, tmp_path, tiny_zip):
    with serving(tmp_path / "served") as server:
        shutil.copy(tiny_zip, server.folder)
        url = server.url.replace("://", f"://me:{PASSWORD}@")
        user.environment = {name: value for name, value in user.environment.items() if not name.startswith("PIP_")}
        user.environment |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": f"{url}/simple", "NO_PROXY": "127.0.0.1"}
        user.environment |= dict.fromkeys(("TORCHSMITH_MIRROR", "TORCHSMITH_CONDA_MIRROR", "TORCHSMITH_CACHE_URL"), url)
        write_tree(folder, {"torchsmith.toml": f'sdk = "{url}/libtorch.zip"'})
        for line in (
            "sdk install --dry-run",
            "sdk install 2.13.0 --dry-run --json",
            "sdk install 2.13.0",
            "sdk install --json",
            "sdk show",
            f"sdk show {url}/absent.zip",
            f"sdk show {url.replace('http', 'ftp')}/libtorch.zip",
            f"sdk install {url.replace(PASSWORD, f'{PASSWORD}/more')}/libtorch.zip",
            "run main.cpp",
            "run main.cpp",
            "run main.cpp --glibc 2.28",
            "bundle main.cpp -o dist",
            "ide vscode",
            "doctor",
            "doctor --report",
            "doctor --json",
            f"source setup {url}/fork.git -o clone",
            f"source setup {url}/fork.git -o clone --dry-run",
            f"source setup {url}/fork.git -o clone --dry-run --json",
        ):
            result = user.torchsmith(*line.split(), "-v", status=None)
            assert PASSWORD not in result.stdout + result.stderr, line
    written = snapshot(user.home) | snapshot(folder)
    assert [path.name for path, data in written.items() if PASSWORD.encode() in data] == ["torchsmith.toml"]
    assert folder / "torchsmith.lock" in written
