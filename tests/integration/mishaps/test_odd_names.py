"""A folder's name stays text in each language that torchsmith writes, or is refused by name. Real tools read each."""

import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from support.bundles import run_bare
from support.commands import need
from support.miniature import write_tree, zip_files

# With one that must be refused beside them, the others would go untested.
NAMES = {
    "mild": "a b 'é' %PATH% &c #d",
    "dollar": "a $HOME ${b} $(touch ran) `touch ran`",
    "semicolon": "a;touch ran",
    "quotes": 'a "b" <c>',
}
PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(app CXX)
find_package(Torch REQUIRED)
add_executable(app main.cpp)
target_link_libraries(app torch)
"""


@pytest.fixture(params=NAMES)
def kind(request, tmp_path):
    yield request.param
    assert not list(tmp_path.rglob("ran"))


@pytest.fixture
def odd(kind, tmp_path):
    return tmp_path / NAMES[kind]


def output_of(user, kind, *argv, refuses=(), **how):
    """None if the name was refused, as it must be if it is of a kind in `refuses`."""
    result = user.torchsmith(*argv, status=int(kind in refuses), **how)
    if kind not in refuses:
        return result.stdout
    assert "cannot take" in result.stderr
    assert NAMES[kind] in result.stderr.replace("\\", "")
    return None


def test_sources_and_bundles_in_such_a_folder(user, folder, kind, odd):
    write_tree(odd, {"main.cpp": '#include "all.h"\n', "all.h": (folder / "main.cpp").read_text()})
    assert output_of(user, kind, "run", odd / "main.cpp") == "42"
    write_tree(odd, {"all.h": (odd / "all.h").read_text().replace("answer(0)", "answer(1)")})
    assert output_of(user, kind, "run", odd / "main.cpp") == "43"
    user.torchsmith("bundle", odd / "main.cpp", "-o", odd / "dist")
    assert run_bare(odd / "dist/main") == "43"
    assert user.json("check", odd / "dist/main")["files"][0]["path"] == str(odd / "dist/main")


def test_a_cmake_project_in_such_a_folder(user, folder, kind, odd):
    write_tree(odd, {"main.cpp": (folder / "main.cpp").read_text(), "CMakeLists.txt": PROJECT})
    assert output_of(user, kind, "run", odd, refuses=["semicolon", "quotes"]) in ("42", None)


def test_a_home_in_such_a_folder(user, kind, odd):
    assert output_of(user, kind, "run", "main.cpp", env={"TORCHSMITH_HOME": odd}) == "42"


def test_an_sdk_in_such_a_folder(user, folder, kind, odd, tiny_sdk):
    need("pkg-config")
    user.environment["LIBTORCH"] = str(shutil.copytree(tiny_sdk, odd))
    assert output_of(user, kind, "run", "main.cpp") == "42"
    user("sh", "-c", f"g++ main.cpp {user.torchsmith('flags').stdout.strip()} -o by-shell")
    assert run_bare(folder / "by-shell") == "42"
    assert user.json("flags")["sdk"]["root"] == str(odd)

    if output_of(user, kind, "flags", "--format=pkg-config", "-o", "torch.pc", refuses=["dollar"]) is not None:
        words = user("pkg-config", "--cflags", "--libs", "./torch.pc", encoding="latin-1").stdout
        user("g++", "main.cpp", *(word.encode("latin-1").decode() for word in shlex.split(words)), "-o", "by-pc")
        assert run_bare(folder / "by-pc") == "42"

    user.torchsmith("ide", "vscode")
    assert any(str(odd) in task["args"] for task in json.loads((folder / ".vscode/tasks.json").read_text())["tasks"])

    write_tree(folder, {"CMakeLists.txt": PROJECT})
    assert output_of(user, kind, "run", refuses=["semicolon", "dollar"]) in ("42", None)


def test_a_windows_sdk_in_such_a_folder_gives_a_sound_property_sheet(user, odd):
    from urllib.parse import unquote

    root = write_tree(odd, zip_files(system="windows")) / "libtorch"
    sheet = ElementTree.fromstring(user.torchsmith("flags", "--format=msbuild", "--sdk", root).stdout)
    folders = sheet.find(".//{*}AdditionalIncludeDirectories").text.split(";")
    # MSBuild expands these, and then turns %XX back into its character.
    assert not set(folders[0]) & set("$@'")
    assert unquote(folders[0]).replace("\\", "/") == str(root / "include")
