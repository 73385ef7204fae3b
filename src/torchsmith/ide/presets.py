"""CMakeUserPresets.json, which all three IDEs read, and Visual Studio's older CMakeSettings.json."""

import os
import re
from pathlib import PurePosixPath, PureWindowsPath

from torchsmith.ide.jsonc import Default, Json
from torchsmith.ide.workspace import Workspace
from torchsmith.toolchain.bundled import build_tool

DEBUG_PRESET = "torchsmith-debug"
BUILD_FOLDER = PurePosixPath("out/build")

# The newest that Visual Studio 2019 reads.
_VERSION = 3


def _literal(text: str) -> str:
    return text.replace("$", "${dollar}")


def _build_types(workspace: Workspace) -> dict[str, str]:
    prefix = f"torchsmith-{workspace.destination}" if workspace.destination else "torchsmith"
    return {f"{prefix}-{kind.lower()}": kind for kind in ("Debug", "Release")}


def _architecture(workspace: Workspace) -> str:
    return "arm64" if workspace.target.arch == "aarch64" else "x64"


def user_presets(workspace: Workspace, present: dict[str, Json]) -> dict[str, Json]:
    version, kinds = present.get("version"), _build_types(workspace)
    return {
        "version": max(version, _VERSION) if isinstance(version, int) else _VERSION,
        "configurePresets": [_configure_preset(workspace, name, kind) for name, kind in kinds.items()],
        "buildPresets": [{"name": name, "configurePreset": name} for name in kinds],
        "testPresets": [
            {"name": name, "configurePreset": name, "output": {"outputOnFailure": Default(True)}} for name in kinds
        ],
    }


def _configure_preset(workspace: Workspace, name: str, build_type: str) -> dict[str, Json]:
    variables = {key: _literal(value) for key, value in workspace.variables.items()}
    preset: dict[str, Json] = {
        "name": name,
        "displayName": Default(" ".join(filter(None, ["torchsmith", workspace.destination, build_type]))),
        "generator": "Ninja",
        "binaryDir": f"${{sourceDir}}/{BUILD_FOLDER}/${{presetName}}",
        "cmakeExecutable": build_tool("cmake").as_posix(),
        "cacheVariables": {**variables, "CMAKE_BUILD_TYPE": build_type},
    }
    if workspace.target.system == "windows":
        # Ninja takes no architecture, but the IDE reads this one to choose its developer environment.
        preset["architecture"] = {"value": _architecture(workspace), "strategy": "external"}
        # CLion would otherwise take its bundled MinGW.
        preset["vendor"] = {"jetbrains.com/clion": {"toolchain": Default("Visual Studio")}}
        host = re.search(r"/MSVC/(14\.\d+)", workspace.variables.get("CMAKE_CUDA_HOST_COMPILER", ""))
        if host:
            preset["toolset"] = {"value": f"version={host[1]}", "strategy": "external"}
    if workspace.dll_folders:
        preset["environment"] = {
            "PATH": os.pathsep.join([*(_literal(str(f)) for f in workspace.dll_folders), "$penv{PATH}"])
        }
    return preset


def cmake_settings(workspace: Workspace) -> dict[str, Json]:
    variables = [{"name": name, "value": value, "type": "STRING"} for name, value in workspace.variables.items()]
    return {
        "configurations": [
            {
                "name": name,
                "generator": "Ninja",
                "configurationType": build_type,
                "inheritEnvironments": [f"msvc_{_architecture(workspace)}_x64"],
                "buildRoot": str(PureWindowsPath("${projectDir}", BUILD_FOLDER, "${name}")),
                "cmakeExecutable": str(build_tool("cmake")),
                "variables": variables,
            }
            for name, build_type in _build_types(workspace).items()
        ]
    }
