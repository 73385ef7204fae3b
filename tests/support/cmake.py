"""What CMake makes of a libtorch, with its own package or with torchsmith's."""

import json
import re
import shlex
from pathlib import Path

from support.miniature import write_tree
from torchsmith.toolchain.bundled import build_tool

PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(probe C CXX)
find_package(Torch REQUIRED)
add_executable(probe main.cpp)
target_link_libraries(probe PRIVATE ${TORCH_LIBRARIES})
get_target_property(standard torch CXX_STANDARD)
message(STATUS "facts: ${standard} ${Torch_VERSION} ${TORCH_INSTALL_PREFIX}")
"""


class CMakeView:
    def __init__(self, shell, name, *options):
        source = write_tree(shell.folder / name, {"CMakeLists.txt": PROJECT, "main.cpp": ""})
        build = write_tree(source / "build", {".cmake/api/v1/query/codemodel-v2": ""})
        ninja = f"-DCMAKE_MAKE_PROGRAM={build_tool('ninja')}"
        result = shell(build_tool("cmake"), "-GNinja", ninja, "-S", source, "-B", build, *options)
        self.warnings = result.stderr
        standard, self.version, prefix = re.search(r"facts: (\d+) (\S+) (.*)", result.stdout).groups()
        self.standard, self.prefix = int(standard), Path(prefix)
        target = json.loads(next(build.glob(".cmake/api/v1/reply/target-probe-*")).read_text())
        group = target["compileGroups"][0]
        self.includes = {Path(one["path"]) for one in group.get("includes", [])}
        self.options = [
            word for one in group.get("compileCommandFragments", []) for word in shlex.split(one["fragment"])
        ]
        self.defines = {one["define"] for one in group.get("defines", [])}
        self.defines |= {option[2:] for option in self.options if option[1] == "D"}
        self.link = " ".join(one["fragment"] for one in target["link"]["commandFragments"])
        named = re.findall(r"/lib([\w+]+)\.(?:so|a)\b|(?:^| )-l(\w+)|(\w+)\.lib\b", self.link)
        self.libraries = {"".join(groups) for groups in named}
