"""A build with no change, `build --timings` and `cache`."""

import json
import os
from pathlib import Path

import pytest
from support.commands import need, read_until
from support.miniature import write_tree

MAIN = (
    '#include <cstdio>\n#include "n.h"\nint main(int, char** argv) { printf("%d %s\\n", N, argv[1] ? argv[1] : ""); }\n'
)
PROJECT = "cmake_minimum_required(VERSION 3.20)\nproject(app CXX)\nadd_executable(app main.cpp)\n"


def outcome(shell, *arguments, env=None):
    """What the command printed, and whether it ended before its imports."""
    result = shell.torchsmith(*arguments, env={"PYTHONPROFILEIMPORTTIME": 1, **(env or {})})
    notes = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    return result.stdout, notes, " click\n" not in result.stderr


def settled(shell, *arguments, **how):
    """A first command may have had to ask the compiler something, and is then not recorded."""
    outcome(shell, *arguments, **how)
    return outcome(shell, *arguments, **how)


@pytest.mark.parametrize("command", [["run", "main.cpp", "--", "é $x"], ["build", "--json"], ["run"]], ids=str)
def test_with_no_change_a_command_ends_early_and_says_the_same(shell, folder, command):
    write_tree(folder, {"main.cpp": MAIN, "n.h": "#define N 1", "CMakeLists.txt": PROJECT})
    outcome(shell, *command)
    write_tree(folder, {"n.h": "#define N 22"})
    printed, notes, was_early = outcome(shell, *command)
    assert not was_early
    assert command[0] == "build" or printed.startswith("22 ")
    assert outcome(shell, *command) == (
        printed,
        [note for note in notes if "is compiled without acceleration" not in note],
        True,
    )


def test_whatever_could_change_the_result_is_noticed(shell, folder, tmp_path):
    write_tree(folder, {"main.cpp": MAIN, "n.h": "#ifndef N\n#define N 1\n#endif"})
    need("clang++-19")
    (tools := tmp_path / "tools").mkdir()
    shell.environment["PATH"] = f"{tools}{os.pathsep}{shell.environment['PATH']}"
    command = ("build", "main.cpp", "-o", "app")

    def after(change, **how):
        settled(shell, *command)
        assert outcome(shell, *command)[2]
        change()
        assert not outcome(shell, *command, **how)[2]
        return shell("./app").stdout.strip()

    def another_compiler():
        write_tree(tools, {"c++": '#!/bin/sh\nexec clang++-19 -DN=4 "$@"\n'})
        (tools / "c++").chmod(0o755)

    assert after((folder / "app").unlink) == "1"
    assert after(lambda: None, env={"CXXFLAGS": "-DN=2"}) == "2"
    assert after(lambda: shell.torchsmith("clean")) == "1"
    assert after(another_compiler) == "4"
    assert after(lambda: write_tree(folder.parent, {"torchsmith.toml": 'compiler = "g++ -DN=5"'})) == "5"


def test_a_damaged_record_means_an_ordinary_build(cold, folder, cpu_sdk):
    write_tree(folder, {"main.cpp": MAIN, "n.h": "#define N 1"})
    command = ("run", "main.cpp", "--sdk", cpu_sdk)
    settled(cold, *command)
    (record,) = Path(cold.environment["TORCHSMITH_HOME"]).glob("cache-*/replays/*")
    record.write_bytes(record.read_bytes()[:50])
    assert outcome(cold, *command)[::2] == ("1 \n", False)


def test_ninja_by_itself_can_still_build(shell, folder):
    write_tree(folder, {"main.cpp": MAIN, "n.h": "#define N 1"})
    built = shell.json("build", "main.cpp")
    write_tree(folder, {"n.h": "#define N 22"})
    shell(*built["commands"][0], env={"TORCHSMITH_COMPILE_SERVER": folder / "gone"})
    assert shell(built["programs"]["main"]).stdout == "22 \n"


def test_timings_name_each_step_and_its_reason(shell, folder):
    write_tree(folder, {"main.cpp": MAIN, "other.cpp": "", "n.h": "#define N 1"})
    command = ("build", "main.cpp", "other.cpp", "--timings")
    assert "Compiling other.cpp, because it had not been built" in shell.torchsmith(*command).stderr
    write_tree(folder, {"n.h": "#define N 22"})
    timings = shell.json(*command)["timings"]
    assert {step["name"]: step["reason"] for step in timings["steps"]} == {
        "Compiling main.cpp": f"{folder / 'n.h'} changed",
        "Linking main": "one of its inputs was rebuilt or removed",
    }
    assert list(timings["phases"]) == ["Starting and planning", "Building main"]
    said = shell.torchsmith(*command).stderr
    assert "Nothing had changed" in said
    assert "ninja" not in said


def test_prune_spares_a_running_programs_build_and_the_next_build_recovers(cold, folder, cpu_sdk):
    write_tree(
        folder,
        {
            "idle.cpp": "int main() {}",
            "busy.cpp": '#include <cstdio>\nint main() { fputs("up\\n", stderr); getchar(); }',
        },
    )
    cold.environment["LIBTORCH"] = str(cpu_sdk)
    idle = cold.json("build", "idle.cpp")["build_dir"]
    with cold.start("torchsmith", "run", "busy.cpp") as busy:
        read_until(busy.stderr, "up\n")
        assert cold.json("cache", "info")["kinds"]["builds"]["entries"] == 2
        assert not cold.json("cache", "prune")["dropped"]
        assert [path for path in cold.json("cache", "prune", "--all")["dropped"] if "builds" in path] == [idle]
    assert Path(json.loads(outcome(cold, "build", "idle.cpp", "--json")[0])["programs"]["idle"]).is_file()
    assert "which is no size" in cold.torchsmith("cache", "prune", "--to", "lots", status=2).stderr
