"""`build -o` replaces only what it made before."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.commands import snapshot
from support.miniature import write_tree


@pytest.fixture(autouse=True)
def source(folder):
    write_tree(folder, {"main.cpp": "int main() { return 3; }"})


@pytest.mark.parametrize("name", ["CMakeLists.txt", "model.pt", "libf.a", "f.o", "libf.so", "tool", "link", "f.o/app"])
def test_another_kind_of_file_is_refused_by_name(shell, folder, name):
    write_tree(folder, {"CMakeLists.txt": "project(a)", "model.pt": b"PK\3\4", "f.cpp": "int f() { return 1; }"})
    shell("sh", "-c", "g++ -c f.cpp && ar rc libf.a f.o && g++ -shared f.o -o libf.so && ln -s model.pt link")
    shutil.copy(shutil.which("true"), folder / "tool")
    before = snapshot(folder)
    result = shell.torchsmith("build", "main.cpp", "libf.a", "-o", name, status=2 if "/" in name else 1)
    assert str(folder / name) in result.stderr
    assert snapshot(folder) == before


def test_an_earlier_program_or_an_empty_file_is_replaced_and_a_link_stays(shell, folder):
    (folder / "app").touch(0o600)
    (folder / "link").symlink_to("app")
    for status, output in ((4, "app"), (5, "app"), (6, "link")):
        write_tree(folder, {"main.cpp": f"int main() {{ return {status}; }}"})
        shell.torchsmith("build", "main.cpp", "-o", output)
        shell("./app", status=status)
    assert (folder / "link").is_symlink()


def test_a_last_slash_names_a_folder(shell, folder):
    assert shell.torchsmith("build", "main.cpp", "-o", "new/").stdout == f"{folder / 'new/main'}\n"
    shell("new/main", status=3)


def test_a_pipe_is_written_through_each_time(shell, folder):
    os.mkfifo(pipe := folder / "pipe")
    for _ in range(3):
        with shell.start("torchsmith", "build", "main.cpp", "-o", "pipe") as build, ThreadPoolExecutor() as threads:
            received = threads.submit(pipe.read_bytes)
            program = Path(build.communicate()[0].strip())
            assert received.result(60) == program.read_bytes()
    assert pipe.is_fifo()


def test_a_device_stays_a_device(shell, folder):
    try:
        os.mknod(device := folder / "null", stat.S_IFCHR | 0o666, Path(os.devnull).stat().st_rdev)
        device.write_bytes(b"")
    except PermissionError:
        pytest.skip("this user cannot make a device here")
    shell.torchsmith("build", "main.cpp", "-o", device)
    assert device.is_char_device()
