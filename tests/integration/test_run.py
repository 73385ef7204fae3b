"""`torchsmith run` and `build` on loose files."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from support.commands import SCRIPTS
from support.miniature import write_tree

PROBE = """\
#include <torch/torch.h>
#include <unistd.h>
#include <csignal>
#include <filesystem>
#include <iostream>
int main(int argc, char** argv) {
  std::string line;
  std::getline(std::cin, line);
  std::cout << line << "|" << std::filesystem::current_path().filename().string() << "|" << isatty(1) << "|"
            << (std::signal(SIGPIPE, SIG_DFL) == SIG_DFL) << "|" << !getenv("LD_LIBRARY_PATH") << "|" << getpid();
  for (int index = 1; index < argc; ++index) std::cout << "|" << argv[index];
  std::cout << std::endl;
  if (line == "wait") pause();
  return torch::full({}, 7).item<int>();
}
"""


def on_terminal(shell, *argv, **how):
    """Everything that a command writes to a terminal."""
    reader, terminal = pty.openpty()
    child = shell.start(*argv, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal, **how)
    os.close(terminal)
    screen = b""
    with os.fdopen(reader, "rb", buffering=0) as stream:
        try:
            while chunk := stream.read(4096):
                screen += chunk
        except OSError:
            pass
    child.wait()
    return screen.decode()


def test_the_program_has_our_place_in_every_way(shell, folder):
    write_tree(folder, {"probe.cpp": PROBE})
    result = shell.torchsmith("run", "probe.cpp", "--", "--release", "a b", "--", "$HOME", stdin="hello\n", status=7)
    fields = result.stdout.strip().split("|")
    assert [*fields[:5], *fields[6:]] == ["hello", "my café", "0", "1", "1", "--release", "a b", "--", "$HOME"]
    assert "|my café|1|" in on_terminal(shell, "torchsmith", "run", "probe.cpp")
    waiting = shell.start("torchsmith", "run", "probe.cpp")
    waiting.stdin.write("wait\n")
    waiting.stdin.flush()
    assert waiting.stdout.readline().strip().endswith(f"|{waiting.pid}")
    waiting.send_signal(signal.SIGUSR1)
    waiting.communicate()
    assert waiting.returncode == -signal.SIGUSR1


def test_several_files_with_headers_macros_and_libraries(shell, folder):
    write_tree(
        folder,
        {
            "main.cpp": '#include <iostream>\n#include <parts.h>\nint main() { std::cout << total() << " " << WORDS; }',
            "parts/main.cpp": "#include <torch/torch.h>\n#include <parts.h>\n"
            "int total() { return torch::full({COUNT}, from_c() + from_library()).sum().item<int>(); }",
            "parts/old.c": "int from_c(void) { int class = 1; return class; }",
            "my include/parts.h": '#define COUNT 2\nint total(); int from_library(); extern "C" int from_c();',
            "my lib/own.cpp": "int from_library() { return 10; }",
        },
    )
    shell("g++", "-shared", "-fPIC", "my lib/own.cpp", "-o", "my lib/libown.so")
    command = ("run", "main.cpp", "parts/main.cpp", "parts/old.c", "-I", "my include", "-L", "my lib", "-lown", "-v")
    command += ("-DWORDS=\"$x; `y` & 'z'\"",)
    assert shell.torchsmith(*command).stdout == "22 $x; `y` & 'z'"
    assert "Compiling" not in shell.torchsmith(*command).stderr
    header = folder / "my include/parts.h"
    header.write_text(header.read_text().replace("COUNT 2", "COUNT 3"))
    result = shell.torchsmith(*command)
    assert result.stdout.startswith("33 ")
    assert "Compiling old.c" not in result.stderr


def test_release_optimises_and_build_delivers_a_program_that_stands_alone(shell, folder, tmp_path):
    text = '#include <cstdio>\nint main() {\n#if defined(NDEBUG) && defined(__OPTIMIZE__)\nputs("release");\n#endif\n}'
    write_tree(folder, {"main.cpp": text})
    assert shell.torchsmith("run", "main.cpp").stdout == ""
    assert shell.torchsmith("build", "main.cpp", "--release", "-o", "out/app").stdout == f"{folder / 'out/app'}\n"
    # A libtorch of another release on LD_LIBRARY_PATH must not be loaded.
    write_tree(tmp_path / "other", {"libc10.so": "not a library"})
    assert shell(folder / "out/app", env={"LD_LIBRARY_PATH": tmp_path / "other"}).stdout == "release\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_source_as_windows_saves_it(shell, folder, encoding):
    text = '#include <torch/torch.h>\r\n#include "n.h"\r\nint main() { std::cout << "é" << __LINE__ << kN; }\r\n'
    write_tree(folder, {"main.cpp": text.encode(encoding), "n.h": "constexpr int kN = 5;"})
    result = shell.torchsmith("run", "main.cpp")
    assert (result.stdout, len(result.stderr.splitlines())) == ("é35", 1)


def test_a_path_full_of_shell_characters_stays_a_path(shell, folder):
    source = "$a 'b' #c &d %e (f)/it's $1.cpp"
    write_tree(folder, {source: "#include <torch/torch.h>\nint main() { return torch::ones({3}).numel(); }"})
    assert len(shell.torchsmith("run", source, status=3).stderr.splitlines()) == 1
    assert "Compiling" not in shell.torchsmith("build", source, "-v").stderr


def test_a_compiler_error_appears_once_and_in_colour_only_on_a_terminal(shell, folder):
    write_tree(folder, {"main.cpp": "#include <torch/torch.h>\nint main() { torch::nn::Linear(1, 1)->forwad(); }"})
    errors = shell.torchsmith("run", "main.cpp", status=1).stderr
    assert errors.count("error: no member named 'forwad'") == 1
    assert "main.cpp:2:39" in errors
    assert not any(noise in errors for noise in ("\x1b[", "FAILED", "ninja", "without acceleration"))
    screen = on_terminal(shell, "torchsmith", "run", "main.cpp", env={"TERM": "xterm"})
    assert "\x1b[0;1;31merror: " in screen
    assert screen.count("no member named") == 1


def test_a_link_error_appears_once(shell, folder):
    write_tree(folder, {"main.cpp": "void absent();\nint main() { absent(); }"})
    assert shell.torchsmith("build", "main.cpp", status=1).stderr.count("absent()") == 1


def test_long_steps_show_progress_on_a_terminal(cold, folder, cpu_sdk):
    write_tree(folder, {"main.cpp": "#include <ATen/core/Tensor.h>\nint main() {}"})
    screen = on_terminal(cold, "torchsmith", "build", "main.cpp", "--sdk", cpu_sdk, env={"TERM": "xterm"})
    assert "Compiling ATen/core/Tensor.h, once" in screen


def test_a_dry_run_builds_nothing(shell, folder):
    write_tree(folder, {"main.cpp": "int main() {}"})
    assert "build.ninja" in shell.torchsmith("run", "main.cpp", "--dry-run").stdout
    assert not Path(shell.json("build", "main.cpp", "--dry-run")["build_dir"]).exists()


def test_verbose_says_why(shell, folder, cpu_sdk):
    write_tree(folder, {"main.cpp": "int main() {}"})
    reasons = shell.torchsmith("build", "main.cpp", "-v", env={"LIBTORCH": cpu_sdk, "CXX": "g++"}).stderr
    assert "chosen by LIBTORCH" in reasons
    assert "compiler: g++, named by CXX" in reasons


def test_the_active_environments_torch_is_used(cold, python_with_torch):
    facts = cold.json("sdk", "show", env={"VIRTUAL_ENV": python_with_torch})
    assert Path(facts["root"]).is_relative_to(python_with_torch)


@pytest.mark.parametrize(
    ("arguments", "status", "cause", "next_step"),
    [
        (["mian.cpp"], 1, "mian.cpp does not exist", "Did you mean main.cpp?"),
        (["main.cpp", "data.csv"], 2, "data.csv is not a C++", "go after --"),
        (["main.cpp", "--sdk", "."], 1, "is not a libtorch SDK", "Name an unpacked libtorch"),
        (["main.cpp", "--offline"], 1, "the store lacks libtorch 2.13.0+cpu", "--sdk FILE"),
        (["main.cpp", "--compiler", "g++-99"], 1, "g++-99 was not found", "full path"),
        (["main.cpp", "--compiler", "true"], 1, "does not answer as GCC or Clang", "Install g++"),
        (["main.cpp", "--compiler", "g++ -nostdinc++"], 1, "has no C++ standard library", "apt install g++"),
    ],
)
def test_bad_input_gets_one_error_with_the_next_step(cold, folder, arguments, status, cause, next_step):
    write_tree(folder, {"main.cpp": "int main() {}", "data.csv": ""})
    error, hint = cold.torchsmith("run", *arguments, status=status).stderr.splitlines()
    assert error.startswith("torchsmith: error: ")
    assert cause in error
    assert next_step in hint


def test_a_machine_with_no_compiler_is_told_before_any_download(cold, folder):
    write_tree(folder, {"main.cpp": "int main() {}"})
    errors = cold.torchsmith("run", "main.cpp", env={"PATH": SCRIPTS}, status=1).stderr
    assert "no C++ compiler or standard library" in errors
    assert not Path(cold.environment["TORCHSMITH_HOME"], "sdks").exists()


@pytest.mark.parametrize("paths", [["main.cpp"], []], ids=["sources", "project"])
def test_a_compilers_own_flags_reach_it(shell, folder, paths):
    main = "#include <quiet.h>\n#if !defined(_REENTRANT) || defined(GONE)\n#error\n#endif\n#warning\n"
    files = {"main.cpp": main + "int main() { return A + B + C + D; }", "my system/quiet.h": "#define A 1"}
    files |= {"b.h": "#define B 2", "c.h": "#define C 4", "more flags": "-DD=8"}
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(app CXX)\nadd_executable(app main.cpp)\n"
    write_tree(folder, {**files, "CMakeLists.txt": lists + 'set(CMAKE_CXX_FLAGS "")' * (not paths)})
    flags = ("-pthread", "-isystem", "my system", "-g3", "-w", "-DGONE", "-UGONE", "-include", "b.h", "-includec.h")
    flags += ("@more flags", "-rdynamic", "-Xlinker", "--no-undefined")
    assert "warning" not in shell.torchsmith("run", *paths, *flags, status=15).stderr
    (program,) = shell.json("build", *paths, *flags)["programs"].values()
    assert ".debug_macro" in shell("readelf", "--sections", "--wide", program).stdout


def test_u_undoes_the_ndebug_of_release(shell, folder):
    write_tree(folder, {"main.cpp": "#ifdef NDEBUG\n#error\n#endif\nint main() { return 3; }"})
    shell.torchsmith("run", "main.cpp", "--release", "-UNDEBUG", status=3)
