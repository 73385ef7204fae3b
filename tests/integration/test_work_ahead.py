"""Code that is compiled ahead, and learned templates, give the same program as the module alone."""

import re
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from support.commands import REPOSITORY, Shell, need
from support.miniature import write_tree
from support.programs import EXAMPLES

from torchsmith.accelerate.ready_code import CODE_FLAGS, add_code, store_code
from torchsmith.binary.rewrite.objects import read_symbols
from torchsmith.toolchain.bundled import stand_in_for
from torchsmith.toolchain.compiler import describe_compiler

WITH_CODE, LEARNED = "module with its code", "module with its code, and learned templates"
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
FINISH_WITHOUT_A_LESSONS_CODE = """
import subprocess, sys
from torchsmith.accelerate import forms, ready_code
from torchsmith.cli.start import main

def store_nothing(compiled, store, real=ready_code.store_code):
    subprocess.run(["g++", "-c", "-xc++", "/dev/null", "-o", compiled], check=True)
    real(compiled, store)

forms.store_code = store_nothing
sys.argv[1:] = ["cache", "finish"]
main()
"""


@pytest.fixture
def ahead(folder, cache, cpu_sdk):
    """A cache of its own, for one test at a time, since follow-up work is for all of a cache's programs."""
    with FileLock(cache / "ahead.lock"):
        shell = Shell(folder, TORCHSMITH_HOME=cache / "the héad start", LIBTORCH=cpu_sdk)
        write_tree(folder, {"empty.cpp": INCLUDES + "int main() {}"})
        shell.torchsmith("build", "empty.cpp")
        shell.torchsmith("cache", "finish")
        yield shell


def build(shell, text, *options, name="main.cpp"):
    """How the file was compiled."""
    write_tree(shell.folder, {name: text})
    steps = shell.json("build", name, "-o", "app", "--timings", *options)["timings"]["steps"]
    return next(step["how"] for step in steps if step["name"] == f"Compiling {name}")


def functions_of(shell):
    lines = shell("nm", "--defined-only", "--demangle", "app").stdout.splitlines()
    return {line[19:] for line in lines if line[17] in "TW"}


def learned(shell):
    assert build(shell, INCLUDES + PROGRAM) == WITH_CODE
    shell.torchsmith("cache", "finish")
    return shell


def test_each_stage_gives_the_same_output_and_the_same_functions(ahead):
    results = []
    for how, options in [("module", ["-g"]), (WITH_CODE, []), (LEARNED, []), ("", ["--no-accelerate"])]:
        assert build(ahead, f"{INCLUDES}{PROGRAM}// {how}", *options) == how
        results.append((ahead("./app").stdout, functions_of(ahead)))
        if how == WITH_CODE:
            ahead.torchsmith("cache", "finish")
    assert {printed for printed, _ in results} == {PRINTED}
    plain, with_code, with_lesson = (functions for _, functions in results[:3])
    assert len(plain) > 500
    assert plain == with_code == with_lesson


def test_a_lesson_that_would_lose_a_function_is_not_kept(ahead):
    assert build(ahead, INCLUDES + PROGRAM) == WITH_CODE
    ahead(sys.executable, "-c", FINISH_WITHOUT_A_LESSONS_CODE)
    assert build(ahead, INCLUDES + PROGRAM + "\n") == WITH_CODE
    assert ahead("./app").stdout == PRINTED


def test_an_edit_may_use_other_templates_or_be_wrong(ahead):
    learned(ahead)
    assert build(ahead, INCLUDES + PROGRAM.replace("short", "float").replace("{1}", "{1.5}")) == LEARNED
    assert ahead("./app").stdout == PRINTED.replace(" 1 ", " 1.5 ")
    write_tree(ahead.folder, {"main.cpp": INCLUDES + PROGRAM.replace("sorted.begin", "sorted.bgin", 1)})
    assert ahead.torchsmith("build", "main.cpp", status=1).stderr.count("error: no member named 'bgin'") == 1


@pytest.mark.parametrize(
    "addition",
    [
        "namespace std { bool operator<(const vector<short>& a, const vector<short>& b) { return a[0] > b[0]; } }",
        "template <class T> struct std::less<std::vector<T>> : std::greater<std::vector<T>> {};",
    ],
    ids=["overload", "specialisation"],
)
def test_an_edit_that_changes_what_a_librarys_template_means_is_obeyed(ahead, addition):
    learned(ahead)
    write_tree(ahead.folder, {"mine.h": addition})
    for edit in "ab":
        assert build(ahead, f'{INCLUDES}#include "mine.h"\n{PROGRAM}// {edit}') == WITH_CODE
        assert ahead("./app").stdout == PRINTED.replace(" 1 ", " 3 ")
        ahead.torchsmith("cache", "finish")


def test_a_guess_that_no_longer_fits_is_dropped(ahead):
    learned(ahead)
    assert build(ahead, INCLUDES + PROGRAM + "\n") == LEARNED
    text = "#include <c10/macros/Macros.h>\nnamespace at { int Tensor = 4; }\n"
    assert build(ahead, text + "int main() { return at::Tensor; }") == ""
    ahead("./app", status=4)


def test_an_object_needs_nothing_from_the_cache_with_any_linker(ahead, folder):
    write_tree(
        folder,
        {
            "part.cpp": INCLUDES + PROGRAM.replace("int main", "void part"),
            "main.cpp": "void part(); int main() { part(); }",
        },
    )
    assert (
        "with its code"
        in ahead("torchsmith-c++", "-fPIC", "-MMD", "-c", "part.cpp", env={"TORCHSMITH_TIMINGS": 1}).stderr
    )
    assert (folder / "part.d").read_text().split() == ["part.o:", "part.cpp"]
    libraries = ahead.json("flags")["libs"]
    for linker in ("bfd", "gold"):
        ahead("g++", f"-fuse-ld={linker}", "-shared", "-Wl,--no-undefined", "part.o", *libraries, "-o", "libpart.so")
        ahead("g++", "main.cpp", "-L.", "-lpart", f"-Wl,-rpath,{folder}", *libraries, "-o", "app")
        assert ahead("./app").stdout == PRINTED
    assert not [path for path in folder.iterdir() if path.name.startswith(".")]


@pytest.mark.parametrize("name", ["code", pytest.param("headers.pcm", marks=pytest.mark.long)])
def test_a_damaged_lesson_is_passed_over_and_learned_again(ahead, name):
    home = Path(learned(ahead).environment["TORCHSMITH_HOME"])
    max(home.glob(f"cache-*/learned/*/{name}"), key=lambda path: path.stat().st_mtime).write_bytes(b"damaged" * 99)
    for how in (WITH_CODE, LEARNED):
        assert build(ahead, f"{INCLUDES}{PROGRAM}// {how}") == how
        assert ahead("./app").stdout == PRINTED
        ahead.torchsmith("cache", "finish")


def test_work_in_the_background_is_announced_shown_and_can_be_stopped(ahead, folder):
    def start(command, name):
        childless = "#include <sys/wait.h>\nauto childless = wait(nullptr) == -1 || (abort(), 0);\n"
        write_tree(folder, {name: INCLUDES + childless + PROGRAM})
        said = ahead.torchsmith(command, name, env={"TORCHSMITH_FOLLOW_UP": 1}).stderr
        return psutil.Process(int(re.search(r"process (\d+) prepares faster rebuilds", said)[1]))

    def has_ended(process):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
        return time.monotonic() < deadline

    stopped = start("build", "stopped.cpp")
    while not (shown := ahead.json("cache", "info")["follow_up"]["process"]):
        assert stopped.is_running()
    assert (shown, stopped.nice()) == (stopped.pid, 19)
    assert f"ended process {stopped.pid}" in ahead.torchsmith("cache", "stop").stderr
    assert has_ended(stopped)

    finishing = start("run", "main.cpp")
    ahead.torchsmith("cache", "finish")
    assert has_ended(finishing)
    assert "Nothing runs in the background" in ahead.torchsmith("cache", "info").stdout
    assert build(ahead, INCLUDES + PROGRAM) == LEARNED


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


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize(
    ("gcc", "runner"), [("g++", []), ("aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"])]
)
def test_pieces_behave_as_the_object_that_they_were_cut_from(cold, folder, monkeypatch, gcc, runner, level):
    need(gcc, *runner[:1])
    monkeypatch.setenv("TORCHSMITH_HOME", cold.environment["TORCHSMITH_HOME"])
    clang = Path(stand_in_for(describe_compiler([shutil.which(gcc)])).argv[0])
    main = "int first(), second();\nint main() { first(); return second(); }"
    write_tree(folder, {"library.cpp": LIBRARY, "user.cpp": USER, "main.cpp": main})
    cold(clang, level, *CODE_FLAGS, "-c", "library.cpp")
    store_code(folder / "library.o", folder / "code")
    for name in ("first", "second"):
        cold(clang, "-fPIC", f"-DNAME={name}", "-c", "user.cpp", "-o", unit := folder / f"{name}.o")
        add_code(unit, read_symbols(unit.read_bytes()), [folder / "code"], clang.with_name("ld.lld"))
    cold(gcc, "-shared", "second.o", "-o", "libsecond.so")
    expected = "".join(
        f"{count} hello from a string that is set up at the start wide ccc\ngone\nthrown\n" for count in (41, 42)
    )
    # A library and its program must share each static variable, as two objects do.
    for second in (["second.o"], ["-L.", "-lsecond", "-Wl,-rpath,$ORIGIN"]):
        cold(gcc, "main.cpp", "first.o", *second, "-o", "app")
        assert cold(*runner, "./app", status=4).stdout == expected


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--release"]], ids=str)
def test_the_examples_print_the_same_numbers_at_each_stage(ahead, options):
    texts = {name: (REPOSITORY / f"examples/{name}.cpp").read_text() for name in ("train", "dataset")}
    texts["train"] = texts["train"].replace('of 64\\n";', 'of 64\\n" << net(images);')
    for name, text in texts.items():
        printed = set()
        for edit in range(2):
            how = build(ahead, text + "\n" * edit, *options, name=f"{name}.cpp")
            printed.add(ahead("./app").stdout)
            ahead.torchsmith("cache", "finish")
        assert how == LEARNED
        assert printed == {ahead.torchsmith("run", f"{name}.cpp", "--no-accelerate", *options).stdout}
        assert printed.pop().startswith(EXAMPLES[name])
