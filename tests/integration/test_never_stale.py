"""After any change, `run` gives what a clean build gives."""

import os
from random import Random

import pytest
from support.changing import ChangingProgram
from support.commands import need
from support.miniature import write_tree

BOTH = pytest.mark.parametrize("is_project", [False, True], ids=["sources", "project"])
HEAD = "cmake_minimum_required(VERSION 3.20)\nproject(app CXX)\n"
APP = 'add_executable(app main.cpp)\ntarget_include_directories(app PRIVATE "${CMAKE_BINARY_DIR}")\n'
MAYBE = '#if __has_include("n.h")\n#include "n.h"\n#else\n#define N 0\n#endif\nint main() { return N; }'


def compare_with_clean_builds(shell, tmp_path, cpu_sdk, is_project, count=None):
    """Each round makes every kind of change once, in a random order."""
    random = Random(os.environ.get("STALE_SEED", f"{is_project} {count}"))
    program = ChangingProgram(shell, tmp_path / "spare", random, is_project=is_project)
    command, elsewhere = ("run", *program.arguments, "--sdk", cpu_sdk), {"TORCHSMITH_HOME": tmp_path / "clean"}
    changes, made = program.changes(), []
    while len(made) < (count or len(changes)):
        made += random.sample(list(changes), len(changes))
    last = shell.torchsmith(*command).stdout
    for done, name in enumerate(made[:count], 1):
        changes[name]()
        printed = shell.torchsmith(*command).stdout
        shell.torchsmith("clean", env=elsewhere)
        assert printed == shell.torchsmith(*command, env=elsewhere).stdout, made[:done]
        assert printed != last, f"{name} changed nothing"
        # So that the next change also meets the record of a build with no change.
        if random.random() < 0.5:
            assert shell.torchsmith(*command).stdout == printed
        last = printed


@BOTH
def test_each_kind_of_change(shell, tmp_path, cpu_sdk, is_project):
    compare_with_clean_builds(shell, tmp_path, cpu_sdk, is_project)


@pytest.mark.long
@pytest.mark.timeout(3600)
@BOTH
def test_500_changes(shell, tmp_path, cpu_sdk, is_project):
    compare_with_clean_builds(shell, tmp_path, cpu_sdk, is_project, 250)


@pytest.mark.parametrize(
    "rule",
    [
        'file(WRITE "${CMAKE_BINARY_DIR}/n.h" "#define N 7")',
        'add_custom_command(OUTPUT n.h COMMAND cp "${CMAKE_SOURCE_DIR}/seven" n.h)\ntarget_sources(app PRIVATE n.h)',
    ],
    ids=["configure", "build"],
)
def test_a_header_that_is_no_longer_generated_is_not_found(shell, folder, rule):
    write_tree(folder, {"main.cpp": MAYBE, "seven": "#define N 7", "CMakeLists.txt": HEAD + APP + rule})
    shell.torchsmith("run", status=7)
    write_tree(folder, {"CMakeLists.txt": HEAD + APP})
    shell.torchsmith("run", status=0)


def test_a_header_that_is_generated_only_once_stays(shell, folder):
    rule = 'if(NOT EXISTS "${CMAKE_BINARY_DIR}/n.h")\nfile(WRITE "${CMAKE_BINARY_DIR}/n.h" "#define N 7")\nendif()\n'
    for comment in ("", "# edited"):
        write_tree(folder, {"main.cpp": MAYBE, "CMakeLists.txt": HEAD + APP + rule + comment})
        shell.torchsmith("run", status=7)


def test_what_cmake_searched_for_in_vain_is_found_once_it_is_there(shell, folder):
    lists = """\
include(CheckIncludeFileCXX)
check_include_file_cxx(extra.h HAS_HEADER)
find_file(FOUND_FILE extra.txt PATHS "${CMAKE_SOURCE_DIR}/data")
find_package(Extra QUIET PATHS "${CMAKE_SOURCE_DIR}/prefix")
target_compile_definitions(app PRIVATE "N=$<BOOL:${HAS_HEADER}>+$<BOOL:${FOUND_FILE}>+$<BOOL:${Extra_FOUND}>")
"""
    write_tree(folder, {"main.cpp": "int main() { return N; }", "CMakeLists.txt": HEAD + APP + lists})
    for count, name in enumerate(
        ["other", "inc/extra.h", "data/extra.txt", "prefix/lib/cmake/Extra/ExtraConfig.cmake"]
    ):
        write_tree(folder, {name: ""})
        shell.torchsmith("run", "-Iinc", status=count)


def test_a_projects_files_are_compiled_again_only_for_a_reason(shell, folder):
    lists = HEAD + "file(GLOB_RECURSE sources m*.cpp)\nadd_executable(app ${sources})\n"
    main = '#define LOG "log.txt"\nint main() {}'
    write_tree(folder, {"main.cpp": main, "CMakeLists.txt": lists})
    command = ("build", "-o", "out", "--timings")
    assert len(shell.json(*command)["timings"]["steps"]) == 2
    write_tree(folder, {"log.txt": "", "runs/1/model.pt": ""})
    timings = shell.json(*command)["timings"]
    assert (timings["steps"], "Configuring" in timings["phases"]) == ([], False)
    write_tree(folder, {"runs/1/more.cpp": ""})
    compiled, _ = sorted(step["name"] for step in shell.json(*command)["timings"]["steps"])
    assert "more.cpp" in compiled


@BOTH
def test_a_header_that_is_saved_during_the_build_is_not_missed(shell, folder, is_project):
    saves = '#!/bin/sh\ng++ "$@" || exit\ncase "$*" in *" -c "*main.cpp*) cp -p "$NEXT" "$HEADER";; esac\n'
    files = {"main.cpp": MAYBE, "n.h": "#define N 1", "next": "#define N 2", "cxx": saves}
    write_tree(folder, {**files, "CMakeLists.txt": HEAD + APP})
    (folder / "cxx").chmod(0o755)
    shell.environment |= {"NEXT": str(folder / "next"), "HEADER": str(folder / "n.h")}
    for status in (1, 2):
        shell.torchsmith("run", *["main.cpp"] * (not is_project), "--compiler", folder / "cxx", status=status)


@pytest.mark.parametrize("linker", ["bfd", "gold", "mold"])
def test_each_linker_lists_a_library_that_only_a_script_names(shell, folder, linker):
    need(f"ld.{linker}")
    script = f'INPUT("{folder / "my libs/libreal.a"}")'
    write_tree(folder, {"main.cpp": "int f();\nint main() { return f(); }", "libf.so": script, "my libs/f.cpp": ""})
    for number in (1, 2):
        write_tree(folder, {"my libs/f.cpp": f"int f() {{ return {number}; }}"})
        shell("sh", "-c", "g++ -c f.cpp && ar rc libreal.a f.o", cwd=folder / "my libs")
        shell.torchsmith("run", "main.cpp", "-L.", "-lf", f"-fuse-ld={linker}", status=number)


def test_a_file_on_the_fast_path_sees_an_older_and_a_shadowing_header(shell, folder):
    main = "#include <ATen/core/Tensor.h>\n#include <n.h>\nint main() { return N; }"
    write_tree(folder, {"main.cpp": main, "old.h": "#define N 2", "second/n.h": "#define N 1"})
    command = ("run", "main.cpp", "-Ifirst", "-Isecond")
    shell.torchsmith(*command, status=1)
    (folder / "old.h").replace(folder / "second/n.h")
    shell.torchsmith(*command, status=2)
    write_tree(folder, {"first/n.h": "#define N 3"})
    shell.torchsmith(*command, status=3)
