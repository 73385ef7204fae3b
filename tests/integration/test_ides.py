"""The IDEs themselves cannot be run here. CMake reads the presets as they would."""

import json
import re
import sysconfig
from xml.etree import ElementTree

import jsonschema
import pytest
from support.commands import REPOSITORY, SCRIPTS, snapshot
from support.miniature import write_tree

from torchsmith.toolchain.bundled import build_tool

CMAKE = build_tool("cmake")


def read(path):
    return json.loads(re.sub(r"^\s*//.*", "", path.read_text(encoding="utf-8-sig"), flags=re.MULTILINE))


def checked_presets(folder):
    schema = next(CMAKE.parents[1].glob("share/cmake-*/Help/manual/presets/schema.json"))
    presets = read(folder / "CMakeUserPresets.json")
    jsonschema.Draft202012Validator(json.loads(schema.read_text())).validate(presets)
    return presets


def test_presets_configure_build_and_test_a_project_on_the_fast_path(shell, folder):
    shell.torchsmith("new", ".")
    write_tree(folder, {"CMakeUserPresets.json": '{"version": 2, "configurePresets": []}'})
    shell.torchsmith("ide", "vscode", "--program", "my_caf_test", "--filter", "Model.*", "-DNOTE=$HOME ${x}")
    checked_presets(folder)
    shell(CMAKE, "--preset", "torchsmith-debug")
    build = shell(
        CMAKE, "--build", "--preset", "torchsmith-debug", "--target", "my_caf_test", env={"TORCHSMITH_VERBOSE": 1}
    )
    assert "-fmodule-file=" in build.stdout
    assert "100% tests passed" in shell(build_tool("ctest"), "--preset", "torchsmith-debug").stdout
    assert "=$HOME ${x}\n" in (folder / "out/build/torchsmith-debug/CMakeCache.txt").read_text()

    (launch,) = read(folder / ".vscode/launch.json")["configurations"]
    assert launch["args"] == ["--gtest_filter=Model.*"]
    shell(launch["program"].replace("${workspaceFolder}", str(folder)))
    tasks = {task["label"]: task for task in read(folder / ".vscode/tasks.json")["tasks"]}
    assert tasks[launch["preLaunchTask"]]["targets"] == ["my_caf_test"]


@pytest.mark.parametrize("command", [["vs"], ["vs", "--cmake-settings"], ["vscode", "--clangd"], ["clion"]])
def test_a_checkout_gets_real_paths_and_one_test_to_debug_and_a_second_run_changes_nothing(shell, folder, command):
    write_tree(folder, {"CMakeLists.txt": "", "aten/src/ATen/.keep": "", "c10/.keep": "", "torch/csrc/.keep": ""})
    write_tree(folder, {".vscode/settings.json": '\ufeff{\r\n  // mine\r\n  "editor.tabSize": 2\r\n}\r\n'})
    options = ("--program", "test_api", "--filter", "NNUtilsTest.ConvertParameters")
    written = shell.json("ide", *command, *options, env={"VIRTUAL_ENV": SCRIPTS.parent})["changed"]
    before = snapshot(folder)
    assert shell.json("ide", *command, *options, env={"VIRTUAL_ENV": SCRIPTS.parent})["changed"] == []
    assert snapshot(folder) == before
    assert sum(b"--gtest_filter=NNUtilsTest.ConvertParameters" in data for data in before.values()) >= 1
    if "--cmake-settings" in command:
        variables = {
            v["name"]: v["value"] for v in read(folder / "CMakeSettings.json")["configurations"][0]["variables"]
        }
    else:
        variables = checked_presets(folder)["configurePresets"][0]["cacheVariables"]
    assert (variables["Python_EXECUTABLE"], variables["BUILD_TEST"]) == (str(SCRIPTS / "python"), "ON")
    paths = [sysconfig.get_path(name) for name in ("purelib", "include")]
    assert [variables["CMAKE_PREFIX_PATH"], variables["PYTHON_INCLUDE_DIR"]] == paths
    if command[0] == "vs":
        assert read(folder / ".vs/launch.vs.json")["configurations"][0]["projectTarget"] == r"test_api (bin\test_api)"
    elif command[0] == "vscode":
        assert before[folder / ".vscode/settings.json"].startswith(
            b'\xef\xbb\xbf{\r\n  // mine\r\n  "editor.tabSize": 2,\r\n'
        )
    else:
        assert (
            ElementTree.parse(next(name for name in written if name.endswith(".xml")))
            .find("configuration")
            .get("TARGET_NAME")
            == "test_api"
        )


def test_one_file_that_does_not_parse_leaves_every_file_alone(shell, folder):
    shell.torchsmith("new", ".")
    before = snapshot(write_tree(folder, {".vscode/launch.json": '{\n  "version": "0.2.0"\n  "configurations": []\n}'}))
    assert "launch.json, line 3" in shell.torchsmith("ide", "vscode", status=1).stderr
    assert snapshot(folder) == before


def test_vscodes_task_builds_a_loose_file(shell, folder):
    write_tree(folder, {"main.cpp": "#include <torch/torch.h>\nint main() { return torch::ones({3}).numel(); }"})
    shell.torchsmith("ide", "vscode")
    (task,) = read(folder / ".vscode/tasks.json")["tasks"]
    (launch,) = read(folder / ".vscode/launch.json")["configurations"]

    def expanded(word):
        for name, value in {
            "workspaceFolder": folder,
            "file": folder / "main.cpp",
            "fileBasenameNoExtension": "main",
        }.items():
            word = word.replace(f"${{{name}}}", str(value))
        return word

    shell(task["command"], *map(expanded, task["args"]))
    shell(expanded(launch["program"]), status=3)
    (intellisense,) = read(folder / ".vscode/c_cpp_properties.json")["configurations"]
    assert any((folder / path / "torch/torch.h").is_file() for path in intellisense["includePath"])


def test_the_github_workflow_passes_actionlint(shell, once, conda_create):
    prefix = once("actionlint", lambda path: conda_create(path, "actionlint"))
    assert shell(prefix / "bin/actionlint", REPOSITORY / ".github/workflows/ci.yml").stdout == ""
