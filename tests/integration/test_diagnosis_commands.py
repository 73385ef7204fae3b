"""doctor, and how explain meets commands, bad input and torchsmith's own failures."""

import json
import shutil

import pytest
from support.commands import need
from support.faults import STRINGS, THREADS, cmake_lists
from support.miniature import write_tree


def test_explain_passes_on_a_commands_output_and_status(shell):
    result = shell.torchsmith("explain", "--", "sh", "-c", "echo out; echo err >&2; exit 7", status=7)
    assert result.stdout.startswith("out\n")
    assert "knows no cause" in result.stdout
    assert result.stderr == "err\n"
    assert shell.torchsmith("explain", "--", "true").stdout == ""


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["explain", "absent.log"], 1, "does not exist"),
        (["explain", "."], 1, "directory"),
        (["explain", "a.log", "--", "make"], 2, "either a log or a command"),
        (["explain", "--", "no-such-tool"], 1, "no-such-tool"),
        (["check"], 2, "FILE"),
        (["check", "absent"], 1, "does not exist"),
        (["check", "."], 1, "holds no program"),
        (["doctor", "absent"], 1, "is no folder"),
    ],
)
def test_wrong_use_is_named(shell, arguments, status, words):
    assert words in shell.torchsmith(*arguments, status=status).stderr


def test_a_failed_build_is_explained_under_the_linkers_own_output(shell, folder):
    write_tree(folder, {"main.cpp": STRINGS})
    output = shell.torchsmith("run", "main.cpp", "-D_GLIBCXX_USE_CXX11_ABI=0", status=1).stderr
    assert output.index("undefined") < output.index("error[cxx11-abi-torch, proven]")
    write_tree(folder, {"main.cpp": "int main() { return nothing; }\n"})
    assert "error[" not in shell.torchsmith("run", "main.cpp", status=1).stderr


def test_a_failed_project_and_a_failed_test_are_explained(shell, folder):
    write_tree(folder, {"main.cpp": THREADS, "CMakeLists.txt": cmake_lists()})
    assert "target_link_libraries(demo PRIVATE ${TORCH_LIBRARIES})" in shell.torchsmith("build", status=1).stderr
    says = 'add_test(NAME gpu COMMAND sh -c "echo PyTorch is not linked with support for cuda devices; false")'
    lists = cmake_lists("target_link_libraries(demo torch)", "enable_testing()", says)
    write_tree(folder, {"CMakeLists.txt": lists})
    assert "error[cpu-only-sdk, proven]" in shell.torchsmith("test", status=1).stderr


def test_run_leaves_the_programs_environment_as_it_was(shell, folder):
    source = (
        "#include <iostream>\nextern char** environ;\nint main() { for (auto e = environ;"
        " *e; ++e) std::cout << *e << '\\n'; }\n"
    )
    write_tree(folder, {"main.cpp": source})
    variables = {"LD_LIBRARY_PATH": "/a b"}
    seen = shell.torchsmith("run", "main.cpp", env=variables).stdout.splitlines()
    names = {line.partition("=")[0] for line in seen if line.startswith(("LD_", "TORCHSMITH_"))}
    assert names == {name for name in {**shell.environment, **variables} if name.startswith(("LD_", "TORCHSMITH_"))}
    assert "LD_LIBRARY_PATH=/a b" in seen


def test_check_reads_the_database_that_cmake_writes(shell, folder, cpu_sdk):
    lines = ["target_link_libraries(demo torch)", "target_compile_options(demo PRIVATE -std=c++14)"]
    write_tree(folder, {"main.cpp": "#include <torch/torch.h>\n", "CMakeLists.txt": cmake_lists(*lines[:1])})
    configure = ["cmake", "-Bbuild", "-GNinja", f"-DCMAKE_PREFIX_PATH={cpu_sdk}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    shell(*configure)
    assert shell.json("check", "build")["findings"] == []
    write_tree(folder, {"CMakeLists.txt": cmake_lists(*lines)})
    shell(*configure)
    [finding] = shell.json("check", "build/compile_commands.json", status=1)["findings"]
    assert (finding["id"], finding["confidence"]) == ("cxx-standard", "proven")


def test_doctor_finds_this_machine_ready(shell, cpu_sdk):
    need("ccache", "nvcc")
    report = shell.json("doctor")
    assert [one for one in report["findings"] if one["severity"] == "error"] == []
    facts = json.dumps(report["facts"])
    assert all(word in facts for word in (str(cpu_sdk), "GCC", "cmake", "ninja", "ccache", "toolkit 13", "memory"))


def test_doctor_names_the_command_that_installs_a_compiler(cold, folder):
    (folder / "bin").mkdir()
    (folder / "bin/apt-get").symlink_to(shutil.which("apt-get"))
    torchsmith = shutil.which("torchsmith", path=cold.environment["PATH"])
    report = json.loads(cold(torchsmith, "doctor", "--json", env={"PATH": folder / "bin"}, status=1).stdout)
    assert report["findings"][0]["id"] == "tool-missing"
    assert "apt-get install g++`" in report["findings"][0]["fix"]


def test_doctor_goes_on_after_a_broken_setting(cold, folder):
    write_tree(folder, {"torchsmith.toml": "skd = 1\n"})
    report = cold.json("doctor", status=1)
    assert "skd" in report["findings"][0]["summary"]
    assert report["facts"]["Build tools"]


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_the_report_masks_the_home_folder_and_secrets(cold, tmp_path, form):
    variables = {"HOME": tmp_path, "TORCHSMITH_MIRROR": "https://me:pa/ss@127.0.0.1/whl?key=k3y"}
    variables |= {"MY_TOKEN": "t0ps3cret", "CXXFLAGS": "-DKEY=t0ps3cret"}
    text = cold.torchsmith("doctor", "--report", *form, env=variables).stdout
    assert not any(private in text for private in (str(tmp_path), "pa/ss", "k3y", "t0ps3cret"))
    assert "~/my h" in text
    assert "-DKEY=***" in text
