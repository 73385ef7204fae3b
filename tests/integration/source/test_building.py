"""On the small checkout, with the real CMake, Ninja, compiler and cache."""

import json
import os
import signal
import zipfile

import pytest
from support.checkout import LISTS, write_checkout
from support.commands import AS_AT_A_PROMPT, need, snapshot
from support.daemons import redis, wait_until
from support.miniature import write_tree

TREE = "build-torchsmith/minimal"


def report(small, *arguments, **how):
    return json.loads(small("build", *arguments, "--json", **how).stdout)


def test_it_configures_only_on_drift_and_says_why(small, folder):
    before = snapshot(folder)
    first = report(small)
    assert (first["configured_because"], first["built"]["steps"]) == ("the tree is new", 3)
    assert {path: data for path, data in snapshot(folder).items() if "build-torchsmith" not in path.parts} == before
    assert "USE_CUDA:BOOL=OFF" in (folder / TREE / "CMakeCache.txt").read_text()
    again = report(small)
    assert (again["configured_because"], again["built"]["steps"]) == (None, 0)

    assert report(small, "--set", "USE_OPENMP=1")["configured_because"] == "USE_OPENMP was OFF and is ON"
    kept = report(small, "-j1")
    assert (kept["configured_because"], kept["options"]["USE_OPENMP"]) == (None, "ON")
    write_tree(folder, {"c10/three.cpp": "int three() { return 3; }\n"})
    added = report(small)
    assert (added["configured_because"], added["built"]["steps"]) == ("c10/three.cpp is new", 2)
    write_tree(folder, {"CMakeLists.txt": f"{LISTS}# A comment\n"})
    assert report(small)["configured_because"] == "CMakeLists.txt has changed"
    assert "$CXXFLAGS was not set and is -w" in report(small, env={"CXXFLAGS": "-w"})["configured_because"]
    assert report(small, "--fresh")["options"]["USE_OPENMP"] == "OFF"


def test_each_silent_fallback_is_reported_with_its_reason(small):
    result = small("build", "--configure-only", "--set", "USE_GLOG=1", "--set", "USE_CUDNN=1", "--json")
    assert "warning: USE_GLOG=ON was asked for, and CMake chose OFF: glog is not found\n" in result.stderr
    reasons = {one["option"]: one["reason"] for one in json.loads(result.stdout)["fallbacks"]}
    assert reasons == {"USE_GLOG": "glog is not found", "USE_CUDNN": "it needs USE_CUDA"}


def test_a_profile_of_the_users_has_a_tree_of_its_own(small, folder):
    settings = '[profiles.mine]\r\nlike = "debug"\r\nset = { BLAS = "openblas" }\r\n'
    write_tree(folder, {"torchsmith.toml": settings.encode("utf-16")})
    built = report(small, "--profile", "mine")
    assert (built["build_dir"], built["options"]["BLAS"]) == (str(folder / "build-torchsmith/mine"), "OpenBLAS")
    assert "-O0 -g" in (folder / "build-torchsmith/mine/compile_commands.json").read_text()


@pytest.mark.parametrize("options", [[], ["--release", "--debug-info", "c10/two.cpp"]])
def test_a_function_that_ends_in_a_failing_assertion_compiles_without_optimisation(small, folder, options):
    source = "[[noreturn]] void fail();\nstruct Scalar { ~Scalar(); };\n"
    source += "int two(int x) { Scalar s; if (x) return 2; if (__builtin_expect(true, 0)) fail(); }\n"
    strict = f'{LISTS}string(APPEND CMAKE_CXX_FLAGS " -Werror=return-type")\n'
    write_tree(folder, {"CMakeLists.txt": strict, "c10/two.cpp": source})
    assert report(small, "--compiler=g++", *options)["built"]["steps"] == 3


def test_a_dry_run_shows_the_commands_and_writes_nothing(small, folder):
    shown = small("build", "c10", "--dry-run").stdout
    assert "--fresh" in shown and shown.rstrip().endswith(" c10")
    assert not (folder / "build-torchsmith").exists()


def test_a_failure_is_shown_and_logged_and_the_build_goes_on_from_it(small, folder):
    write_tree(folder, {"c10/two.cpp": "int two() { return zwei; }\n"})
    assert "zwei" in small("build", "-j1", status=1).stderr
    assert "zwei" in (folder / TREE / "torchsmith/build.log").read_text()
    write_tree(folder, {"c10/two.cpp": "int two() { return 2; }\n"})
    assert report(small)["built"]["steps"] <= 3
    assert "Did you mean c10" in small("build", "c1O", status=2).stderr


@pytest.fixture
def on_two(builder, tmp_path):
    """Has GCC run a shell command in place of compiling two.cpp, once."""
    script = tmp_path / "once"
    hook = f'case "$*" in *two.cpp*) if mv {script} {script}.used 2> /dev/null; then . {script}.used; fi;; esac'
    (tmp_path / "wrapper").write_text(f'#!/bin/sh\n{hook}\nexec "$@"\n')
    (tmp_path / "wrapper").chmod(0o755)
    builder.environment |= {"CXXFLAGS": f"-wrapper {tmp_path}/wrapper", "CCACHE_DISABLE": "1"}
    return script.write_text


def test_it_goes_on_with_fewer_jobs_after_a_compiler_is_killed(small, folder, on_two):
    on_two("kill -KILL $$")
    assert "the memory ran out, so the build goes on with 2 jobs" in small("build", "-j4").stderr
    assert (folder / TREE / "lib/libc10.so").is_file()


def test_it_resumes_after_an_interrupt(small, builder, folder, on_two, tmp_path):
    small("build", "--configure-only")
    on_two(f"touch {tmp_path}/waiting; sleep 60")
    build = builder.start("torchsmith", "source", "build", "-j2", start_new_session=True, **AS_AT_A_PROMPT)
    log = folder / TREE / "torchsmith/build.log"
    wait_until(lambda: (tmp_path / "waiting").exists() and "one.cpp" in log.read_text())
    os.killpg(build.pid, signal.SIGINT)
    assert "Traceback" not in build.communicate()[1] and build.returncode == 130
    resumed = report(small)
    assert (resumed["configured_because"], resumed["built"]["steps"]) == (None, 2)


def test_a_test_is_found_by_its_file_or_its_program(small, folder):
    need("/usr/include/gtest")
    of_file = small("test", "c10/test/one_test.cpp").stdout
    assert "[  PASSED  ] 2 tests" in of_file and "Two" not in of_file
    assert "[  PASSED  ] 1 test" in small("test", "one_test.cpp", "--filter", "*Odd", cwd=folder / "c10/test").stdout
    assert "[  FAILED  ] Two.IsThree" in small("test", "c10_tests", status=1).stdout
    assert "It has One.IsOne" in small("test", "c10_tests", "--filter", "One.IsOnce", status=1).stderr
    assert "Did you mean one_test.cpp" in small("test", "c10/test/one_tests.cpp", status=2).stderr


def test_debug_info_rebuilds_one_file_of_an_optimised_tree_and_is_undone(small, builder, folder):
    def files_with_lines():
        lines = builder("readelf", "--debug-dump=line", folder / f"{TREE}-release/lib/libc10.so").stdout
        return [name for name in ("one.cpp", "two.cpp") if name in lines]

    small("build", "--release")
    assert (report(small, "--release", "--debug-info", "c10/two.cpp")["built"]["steps"], files_with_lines()) == (
        2,
        ["two.cpp"],
    )
    assert report(small, "--release")["built"]["steps"] == 0
    assert "does not compile c10/one.h" in small("build", "--release", "--debug-info", "c10/one.h", status=2).stderr
    assert (report(small, "--release", "--no-debug-info")["built"]["steps"], files_with_lines()) == (2, [])


def test_an_edit_to_a_generated_file_is_kept_with_a_warning(small, folder):
    rule = "add_custom_command(OUTPUT made.h COMMAND cp ${CMAKE_SOURCE_DIR}/c10/one.h made.h DEPENDS c10/one.h)"
    write_tree(folder, {"CMakeLists.txt": f"{LISTS}{rule}\ntarget_sources(c10 PRIVATE made.h)\n"})
    assert "is generated" not in small("build").stderr + small("build").stderr
    write_tree(folder, {f"{TREE}/made.h": "// mine\n"})
    write_tree(folder, {"c10/one.h": "int one(void);\n"})
    assert "made.h is generated" in small("build").stderr
    assert [path.read_text() for path in (folder / TREE / "torchsmith/edited").iterdir()] == ["// mine\n"]


def test_a_sanitized_tree_reports_an_overflow(small, folder):
    need("/usr/include/gtest")
    write_tree(folder, {"c10/one.cpp": "int one() { return (new int[1]{1})[1]; }\n"})
    result = small("test", "c10/test/one_test.cpp", "--sanitize", "address,undefined", status=1)
    assert "heap-buffer-overflow" in result.stderr and "c10/one.cpp:1" in result.stderr
    assert (folder / f"{TREE}-address-undefined").is_dir()


def test_a_cross_build_needs_nothing_but_the_boards_name(small, builder, folder, conda_mirror):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    builder.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    probe = 'include(CheckCXXSourceRuns)\ncheck_cxx_source_runs("int main() {}" RUNS)\n'
    probe += "if(NOT RUNS)\n  message(FATAL_ERROR no)\nendif()\n"
    write_tree(folder, {"CMakeLists.txt": LISTS + probe, "c10/test/broken_test.cpp": "int main() { return 3; }\n"})
    assert "some tests failed" in small("test", "broken_test", "--target", "rpi4", status=1).stderr
    write_tree(folder, {"c10/test/broken_test.cpp": "int main() {}\n"})
    small("test", "broken_test", "--target", "rpi4")
    assert "-mcpu=cortex-a72" in (folder / "build-torchsmith/embedded-rpi4/compile_commands.json").read_text()


def test_a_zip_has_the_libraries_that_its_own_need(small, builder, folder):
    need("/usr/include/png.h")
    uses_png = "#include <png.h>\nint two() { return png_access_version_number(); }\n"
    write_tree(folder, {"CMakeLists.txt": f"{LISTS}target_link_libraries(c10 png)\n", "c10/two.cpp": uses_png})
    installed = json.loads(small("install", "--zip", "out.zip", "--json").stdout)
    assert "libpng16.so.16" in installed["added_libraries"]
    with zipfile.ZipFile(folder / "out.zip") as archive:
        assert archive.read("libtorch/build-version") == b"2.9.0a0+cpu\n"
        archive.extractall(folder / "out")
    assert f"=> {folder}/out/libtorch/lib/libpng16" in builder("ldd", folder / "out/libtorch/lib/libc10.so").stdout


@pytest.fixture
def sccache(once, conda_create):
    """Debian's has no remote storage."""
    return str(once("sccache", lambda folder: conda_create(folder, "sccache")) / "bin/sccache")


@pytest.mark.parametrize("tool", ["ccache", "sccache"])
def test_a_remote_cache_is_filled_and_a_dead_one_costs_only_time(small, builder, folder, tmp_path, tool, request):
    need("redis-server")
    tool = request.getfixturevalue(tool) if tool == "sccache" else tool
    builder.environment |= {"CMAKE_CXX_COMPILER_LAUNCHER": tool, "SCCACHE_DIR": str(tmp_path / "sccache")}
    with redis() as server:
        small("build", "--cache", f"redis://{server.address}")
        assert int(builder("redis-cli", "-p", server.port, "dbsize").stdout) >= 2
    write_tree(folder, {"c10/two.cpp": "int two() { return 1 + 1; }\n"})
    result = small("build", "--cache", f"redis://:secret@{server.address}", "-v")
    assert "built: 2 steps" in result.stderr
    assert "secret" not in result.stderr + (folder / TREE / "torchsmith/build.log").read_text()


def test_two_checkouts_that_share_a_cache_each_use_their_own_headers(builder, folder, generator_python):
    need("ccache")
    for name in ("one", "two"):
        write_checkout(folder / name)
        built = builder.json("source", "build", "c10", "-C", name, "--python", generator_python)["built"]
    assert built["tally"]["cached"] == 2
    (folder / "two/c10/one.h").write_text("#error edited\n")
    assert "#error edited" in builder.torchsmith("source", "build", "c10", "-C", "two", status=1).stderr
