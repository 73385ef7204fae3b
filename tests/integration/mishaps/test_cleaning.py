"""`clean -o` removes what the build made in a folder of the user's, and nothing else."""

import pytest
from support.commands import snapshot
from support.miniature import write_tree

PROJECT = {
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.18)
project(app C)
add_subdirectory(part)
add_executable(app main.c)
add_custom_command(OUTPUT "made café.txt" COMMAND ${CMAKE_COMMAND} -E touch "made café.txt")
add_custom_target(more ALL DEPENDS "made café.txt")
enable_testing()
add_test(NAME app COMMAND app)
""",
    "main.c": "int main(void) {}",
    "part/CMakeLists.txt": "add_library(part SHARED part.c)\nset_target_properties(part PROPERTIES VERSION 1.2)\n",
    "part/part.c": "int part;",
}


@pytest.fixture
def project(user, folder):
    write_tree(folder, PROJECT)
    return user


def test_files_that_the_build_did_not_make_stay_and_the_folder_still_builds(project, folder):
    project.torchsmith("test", "-o", "out")
    write_tree(folder, {"data/a.txt": "mine"})
    (folder / "out/data").symlink_to("../data")
    saved = {"checkpoint.pt": b"weights", "part/runs/log.txt": b"loss"}
    before = snapshot(write_tree(folder / "out", saved))
    assert "would remove" in project.torchsmith("clean", "-o", "out", "--dry-run").stderr
    assert snapshot(folder / "out") == before
    assert "but not checkpoint.pt, data and part/runs/log.txt" in project.torchsmith("clean", "-o", "out").stderr
    assert snapshot(folder / "out") == {folder / "out" / name: data for name, data in saved.items()}
    assert (folder / "out/data/a.txt").read_text() == "mine"
    project.torchsmith("build", "-o", "out")
    assert (folder / "out/app").is_file()


def test_a_link_keeps_its_folder_and_a_folder_with_nothing_else_goes(project, folder):
    (folder / "disk").mkdir()
    (folder / "out").symlink_to("disk")
    before = set(folder.iterdir())
    project.torchsmith("build", "-o", "out")
    project.torchsmith("clean", "-o", "out")
    assert (set(folder.iterdir()), list((folder / "out").iterdir())) == (before, [])
    project.torchsmith("build", "-o", "out")
    assert project.json("clean", "-o", "disk")["removed"] == [str(folder / "disk")]
    assert set(folder.iterdir()) == before - {folder / "disk"}
