"""Outlines and prebuilt code give the same program as a compile without acceleration."""

import os
import re
import shutil
import time
from pathlib import Path

import psutil
import pytest
from support.acceleration import FASTEST, HEADER, MODULE, OUTLINE, build, build_finished, fast_compiles
from support.commands import need
from support.miniature import write_tree
from support.programs import sum_of_ones

from torchsmith.accelerate.prebuilt import SECTION_FLAGS, add_code, store_code
from torchsmith.toolchain.bundled import bundled_clang_for, lld_for
from torchsmith.toolchain.compiler import describe_compiler

GCC = ("--compiler", "g++")
each_compiler = pytest.mark.parametrize("compiler", FASTEST)
INCLUDES = "#include <ATen/core/Tensor.h>\n#include <ATen/ops/arange_ops.h>\n#include <iostream>\n"
PROGRAM = """\
int main() {
  std::unordered_map<std::string, std::vector<std::pair<short, at::Tensor>>> parts;
  parts["a"].emplace_back(2, at::_ops::arange::call(4, {}, {}, {}, {}));
  std::vector<std::vector<short>> sorted{{2}, {1}, {3}};
  std::sort(sorted.begin(), sorted.end(), std::less<std::vector<short>>());
  std::cout << parts["a"][0].second.slice(0, 1).sum().item<int>() << " " << sorted.begin()->at(0);
  try {
    c10::ArrayRef<int64_t>().at(1);
  } catch (const c10::Error& error) {
    std::cout << " " << error.msg().substr(0, 23);
  }
}
"""
PRINTED = "6 1 ArrayRef: invalid index"


def functions_of(shell):
    lines = shell("nm", "--defined-only", "--demangle", "app").stdout.splitlines()
    return {line[19:] for line in lines if line[17] in "TW"} - {"_init", "_fini"}


@each_compiler
def test_the_program_has_the_same_output_and_the_same_functions(shell, compiler):
    results = []
    for how, options in [(FASTEST[compiler], []), ("", ["--no-accelerate"])]:
        assert build(shell, INCLUDES + PROGRAM, "--compiler", compiler, *options) == how
        assert shell("./app").stdout == PRINTED
        results.append(functions_of(shell))
    assert len(results[0]) > 500
    assert results[0] == results[1]


@each_compiler
def test_a_typo_in_a_new_file_is_reported_by_the_first_compile(shell, folder, compiler):
    write_tree(folder, {"main.cpp": INCLUDES + PROGRAM.replace("sorted.begin", "sorted.bgin", 1)})
    result = shell.torchsmith("build", "main.cpp", "--compiler", compiler, "-v", status=1)
    assert len(re.findall(r"error: .*member named .bgin", result.stderr)) == fast_compiles(result) == 1
    assert "without acceleration" not in result.stderr


def test_gccs_messages_name_the_real_headers_with_their_lines_and_columns(shell, folder):
    wrong = "int main() { at::Tensor().size(); c10::ArrayRef<int>().at(); TORCH_CHECK(std::string()); }"
    write_tree(folder, {"main.cpp": "#include <ATen/core/Tensor.h>\n" + wrong})

    def places(*options):
        errors = shell.torchsmith("build", "main.cpp", *GCC, *options, status=1).stderr
        assert "without acceleration:" not in errors
        return set(re.findall(r"^(/.*\.h:\d+:\d+): note: candidate", errors, re.MULTILINE)), errors

    (fast, errors), (plain, _) = places(), places("--no-accelerate")
    assert fast == plain != set()
    assert "cache-" not in "".join(line for line in errors.splitlines() if ": note:" in line or ": error:" in line)


@each_compiler
def test_a_guess_that_no_longer_fits_is_dropped(shell, compiler):
    assert build(shell, INCLUDES + PROGRAM, "--compiler", compiler) == FASTEST[compiler]
    text = "#include <c10/macros/Macros.h>\nnamespace at { int Tensor = 4; }\n"
    assert build(shell, text + "int main() { return at::Tensor; }", "--compiler", compiler) == ""
    shell("./app", status=4)


def test_an_outline_leaves_the_macros_and_the_counter_as_the_headers_do(shell):
    text = """\
#include <ATen/core/Tensor.h>
#include <c10/util/ArrayRef.h>
#include <sys/stat.h>
#include <cstdio>
int main() { struct stat s{}; std::printf("%d %ld %d", __COUNTER__, s.st_atime, C10_UNLIKELY(errno < 0) + EINVAL); }
"""
    printed = []
    for how, options in [(OUTLINE, []), ("", ["--no-accelerate"])]:
        assert build(shell, text, *GCC, *options) == how
        printed.append(shell("./app").stdout)
    assert printed[0] == printed[1]


@each_compiler
def test_an_object_needs_nothing_from_the_cache_with_any_linker(finishing, folder, compiler):
    need("mold")
    part = INCLUDES + PROGRAM.replace("int main", "void part")
    write_tree(folder, {"part.cpp": part, "main.cpp": "void part(); int main() { part(); }"})
    command = ("torchsmith-c++", "-fPIC", "-fvisibility-inlines-hidden", "-Wall", "-Werror", "-MMD", "-c", "part.cpp")
    variables = {"TORCHSMITH_TIMINGS": 1, "TORCHSMITH_CXX": compiler}
    finishing(*command, env=variables)
    finishing.torchsmith("cache", "finish")
    assert FASTEST[compiler] in finishing(*command, env=variables).stderr
    assert (folder / "part.d").read_text().split() == ["part.o:", "part.cpp"]
    libraries = finishing.json("flags")["libs"]
    for linker in ("bfd", "gold", "mold"):
        shared = ("-shared", "-Wl,--no-undefined", "part.o", *libraries, "-o", "libpart.so")
        finishing("g++", f"-fuse-ld={linker}", *shared)
        finishing("g++", "main.cpp", "-L.", "-lpart", f"-Wl,-rpath,{folder}", *libraries, "-o", "app")
        assert finishing("./app").stdout == PRINTED
    assert not [path for path in folder.iterdir() if path.name.startswith(".")]


@pytest.mark.parametrize(
    ("options", "how"),
    [
        (["-O2", "-g", "-fopenmp"], OUTLINE),
        (["--coverage"], HEADER),
        pytest.param(["--sanitize", "thread"], OUTLINE, marks=pytest.mark.long),
        (["-g", "--sanitize", "address,undefined"], OUTLINE),
        pytest.param(["--release"], OUTLINE, marks=pytest.mark.long),
        pytest.param(["-O2", "-mfma"], HEADER, marks=pytest.mark.long),
        pytest.param(["-flto"], HEADER, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_gcc_is_accelerated_with_other_flags(finishing, options, how):
    assert build_finished(finishing, INCLUDES + PROGRAM, *GCC, *options) == how
    assert finishing("./app", env={"ASAN_OPTIONS": "detect_leaks=0"}).stdout == PRINTED


def test_a_debugger_stops_in_an_inline_function_of_the_real_header(finishing, cpu_sdk):
    need("gdb")
    assert build_finished(finishing, INCLUDES + PROGRAM, *GCC, "-g", "--sanitize", "address,undefined") == OUTLINE
    steps = ("break at::Tensor::slice", "run", "info source", "backtrace")
    session = finishing("gdb", "-batch", "-nx", *(f"-ex={step}" for step in steps), "./app").stdout
    assert f"Located in {cpu_sdk}/include/ATen/core/TensorBody.h" in session
    assert re.search(r"^\d+\s+inline at::Tensor Tensor::slice\(", session, re.MULTILINE)
    assert re.search(r"^#1 .* in main \(\) at .*main.cpp:9", session, re.MULTILINE)


def test_a_sanitizer_sees_a_fault_inside_prebuilt_code(finishing):
    text = INCLUDES + "int main() { auto* gone = new c10::Device(c10::kCPU); delete gone; return gone->is_cpu(); }"
    assert build_finished(finishing, text, *GCC, "-g", "--sanitize", "address,undefined") == OUTLINE
    report = finishing("./app", status=1).stderr
    assert re.search(r"heap-use-after-free.*#0 \S+ in c10::Device::is_cpu.*/c10/core/Device.h:\d+", report, re.DOTALL)


def test_a_cross_gcc_gets_an_outline(finishing, conda_mirror, board_sdk):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    finishing.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    options = ("--target", "zynqmp", "--sdk", board_sdk, "--compiler", "aarch64-linux-gnu-g++")
    assert build_finished(finishing, sum_of_ones(4), *options) == OUTLINE
    assert finishing.torchsmith("run", "main.cpp", *options).stdout == "4"


def test_the_bundled_clang_gets_prebuilt_code_for_a_board(finishing, conda_mirror, board_sdk):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    finishing.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    options = ("--target", "zynqmp", "--sdk", board_sdk)
    assert build_finished(finishing, sum_of_ones(4), *options) == FASTEST["bundled"]
    assert finishing.torchsmith("run", "main.cpp", *options).stdout == "4"


@pytest.mark.parametrize("name", ["debian_sdk", pytest.param("conda_sdk", marks=pytest.mark.long)])
def test_other_sdks_get_an_outline(finishing, request, name):
    text = "#include <ATen/ATen.h>\n#include <iostream>\nint main() { std::cout << at::ones({4}).sum().item<int>(); }"
    assert build_finished(finishing, text, *GCC, "--sdk", request.getfixturevalue(name)) == OUTLINE
    assert finishing("./app").stdout == "4"


@pytest.mark.long
@pytest.mark.parametrize("name", ["code", "headers.h.gch"])
def test_a_damaged_outline_is_passed_over_and_made_again(cold, cpu_sdk, name):
    options = (*GCC, "--sdk", cpu_sdk)
    assert build_finished(cold, INCLUDES + PROGRAM, *options) == OUTLINE
    (path,) = Path(cold.environment["TORCHSMITH_HOME"]).glob(f"cache-*/headers/*/{name}")
    with path.open("r+b") as file:
        file.write(b"damaged" * 99)
    assert build(cold, f"{INCLUDES}{PROGRAM}// 1", *options) == ""
    assert cold("./app").stdout == PRINTED
    assert build_finished(cold, f"{INCLUDES}{PROGRAM}// 2", *options) == OUTLINE


@each_compiler
def test_two_bundles_from_different_cache_states_have_the_same_bytes(cold, finishing, folder, cpu_sdk, compiler):
    options = ("--compiler", compiler, "--sdk", cpu_sdk)
    text = "#include <ATen/core/Tensor.h>\nint main() { return at::Tensor().defined(); }"
    assert build_finished(finishing, text, "--release", *options) == FASTEST[compiler]
    manifests = []
    for shell, name in ((cold, "one"), (finishing, "two")):
        shell.torchsmith("bundle", "main.cpp", *options, "-o", name)
        manifests.append([path.read_bytes() for path in sorted((folder / name).iterdir()) if path.is_file()])
        shutil.rmtree(folder / name)
    assert len(manifests[0]) >= 2
    assert manifests[0] == manifests[1]


def test_the_first_build_does_not_wait_and_the_background_yields_and_can_be_stopped(cold, folder, cpu_sdk):
    def start(command, name):
        childless = "#include <sys/wait.h>\nauto childless = wait(nullptr) == -1 || (abort(), 0);\n"
        write_tree(folder, {name: INCLUDES + childless + PROGRAM})
        said = cold.torchsmith(command, name, *GCC, "-v", env={"TORCHSMITH_FOLLOW_UP": 1}).stderr
        assert "is compiled without acceleration: ATen/core/Tensor.h is not compiled yet" in said
        return psutil.Process(int(re.search(r"process (\d+) prepares faster rebuilds", said)[1]))

    def has_ended(process):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
        return time.monotonic() < deadline

    cold.environment["LIBTORCH"] = str(cpu_sdk)
    worker = start("run", "main.cpp")
    while not (shown := cold.json("cache", "info")["follow_up"]["process"]):
        assert worker.is_running()
    assert (shown, worker.nice(), os.sched_getscheduler(worker.pid)) == (worker.pid, 19, os.SCHED_IDLE)
    # Only a kernel with autogroups has this file.
    for group in Path(f"/proc/{worker.pid}").glob("autogroup"):
        assert group.read_text().split()[-2:] == ["nice", "19"]
    assert f"ended process {worker.pid}" in cold.torchsmith("cache", "stop").stderr
    assert has_ended(worker)
    assert "Nothing runs in the background" in cold.torchsmith("cache", "info").stdout


def test_with_debug_information_the_module_has_no_prebuilt_code(shell):
    assert build(shell, INCLUDES + PROGRAM, "-g") == MODULE


LIBRARY = """\
#include <cstdio>
#include <stdexcept>
#include <string>
static const std::string greeting = std::string("hello ") + "from a string that is set up at the start";
static int twice(int value) { static int calls; return 2 * value + calls++; }
struct Shape { virtual ~Shape() { std::puts("gone"); } virtual double area() const { return 2.5; } };
#define KEPT __attribute__((used, noinline)) inline
KEPT int& counter() { static int count = twice(20); return count; }
KEPT int own() { thread_local int value = twice(1); return value++; }
KEPT const char* greet() { return greeting.c_str(); }
KEPT const wchar_t* wide() { return L"wide"; }
KEPT const char* name(int n) {
  switch (n) { case 0: return "a"; case 1: return "bb"; case 2: return "ccc"; case 3: return "dd"; }
  return "";
}
KEPT double fail() { Shape shape; if (counter()) throw std::runtime_error("thrown"); return shape.area(); }
KEPT void unused() { void absent(); absent(); }
"""
USER = """\
#include <cstdio>
#include <exception>
int& counter(); int own(); const char* greet(); const wchar_t* wide(); const char* name(int); double fail();
int NAME() {
  std::printf("%d %s %ls %s\\n", ++counter(), greet(), wide(), name(2));
  try { fail(); } catch (const std::exception& error) { std::puts(error.what()); }
  return own();
}
"""


@each_compiler
@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize(
    ("gcc", "runner"), [("g++", []), ("aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"])]
)
def test_pieces_behave_as_the_object_that_they_were_cut_from(cold, folder, monkeypatch, gcc, runner, level, compiler):
    need(gcc, *runner[:1])
    monkeypatch.setenv("TORCHSMITH_HOME", cold.environment["TORCHSMITH_HOME"])
    described = describe_compiler([shutil.which(gcc)])
    program = bundled_clang_for(described).argv[0] if compiler == "bundled" else gcc
    main = "int first(), second();\nint main() { first(); return second(); }"
    write_tree(folder, {"library.cpp": LIBRARY, "user.cpp": USER, "main.cpp": main})
    cold(
        program,
        level,
        "-fPIC",
        "-fmerge-constants",
        *(["-gdwarf-4", "-g1"] if compiler == "g++" else []),
        *SECTION_FLAGS,
        "-c",
        "library.cpp",
    )
    store_code(folder / "library.o", folder / "code")
    for name in ("first", "second"):
        cold(program, "-fPIC", f"-DNAME={name}", "-c", "user.cpp", "-o", unit := folder / f"{name}.o")
        add_code(unit, folder / "code", lld_for(described))
    cold(gcc, "-shared", "second.o", "-o", "libsecond.so")
    expected = "".join(
        f"{count} hello from a string that is set up at the start wide ccc\ngone\nthrown\n" for count in (41, 42)
    )
    # A library and its program must share each static variable, as two objects do.
    for second in (["second.o"], ["-L.", "-lsecond", "-Wl,-rpath,$ORIGIN"]):
        cold(gcc, "main.cpp", "first.o", *second, "-o", "app")
        assert cold(*runner, "./app", status=4).stdout == expected
    if compiler == "g++":
        address = re.search(r"(\w+) W _Z4failv", cold("nm", "app").stdout)[1]
        assert cold(gcc.replace("g++", "addr2line"), "-e", "app", address).stdout.split()[-1].endswith("library.cpp:16")
