"""--on, against OpenSSH's own server on loopback."""

import re

import pytest
from support.faults import cmake_lists
from support.miniature import write_tree

ECHO = """\
#include <fstream>
#include <iostream>
#include <string>
namespace at { int get_num_threads(); }
int main(int count, char** words) {
  std::string line, model;
  std::getline(std::cin, line);
  std::getline(std::ifstream("data/my model.pt"), model);
  std::cout << "first|" << line << "|" << model << "|" << (getenv("SSH_CONNECTION") && at::get_num_threads());
  for (int index = 1; index < count; ++index) std::cout << "|" << words[index];
  return count - 1;
}
"""


def copied(result):
    return sum(map(int, re.findall(r"copied (\d+) file", result.stderr)))


@pytest.mark.long
def test_a_program_runs_there_and_only_what_changed_is_copied(shell, folder, tmp_path, board):
    write_tree(folder, {"main.cpp": ECHO, "other.cpp": ECHO, "data/my model.pt": "one"})
    run = ("run", "main.cpp", "--on", board, "--include", "data")
    words = ["it's $HOME; `x`", "", "é *"]
    first = shell.torchsmith(*run, "--", *words, stdin="typed\n", status=3)
    assert first.stdout == "|".join(["first", "typed", "one", "1", *words])
    assert copied(first) > 4
    assert copied(shell.torchsmith(*run)) == 0

    write_tree(folder, {"main.cpp": ECHO.replace("first", "second"), "data/my model.pt": "two"})
    second = shell.torchsmith(*run)
    assert (second.stdout, copied(second)) == ("second||two|1", 2)

    (there,) = tmp_path.glob("board/.torchsmith/main-*")
    (there / "lib/libc10.so").unlink()
    (there / "data/my model.pt").write_text("changed there")
    mended = shell.torchsmith(*run)
    assert (mended.stdout, copied(mended)) == ("second||two|1", 2)
    assert shell.torchsmith(*run[:4]).stdout == "second|||1"
    assert copied(shell.torchsmith("run", "other.cpp", "--on", board)) == 1


def test_a_projects_tests_run_there(shell, folder, board):
    lists = cmake_lists(
        "target_link_libraries(demo ${TORCH_LIBRARIES})",
        "enable_testing()",
        "add_test(NAME there COMMAND demo)",
        'set_tests_properties(there PROPERTIES PASS_REGULAR_EXPRESSION "one.1")',
    )
    write_tree(folder, {"CMakeLists.txt": lists, "main.cpp": ECHO, "data/my model.pt": "one"})
    assert "100% tests passed" in shell.torchsmith("test", "--on", board, "--include", "data").stdout
    shell.torchsmith("test", status=1)


def test_a_refused_login_and_a_bad_name_are_told_as_such(shell, folder, tmp_path, board):
    write_tree(folder, {"main.cpp": "int main() {}"})
    (tmp_path / "user.pub").unlink()
    assert "Permission denied" in shell.torchsmith("run", "main.cpp", "--on", board, status=1).stderr
    assert "not the name of a machine" in shell.torchsmith("run", "main.cpp", "--on=-V", status=2).stderr
