"""Tools that CMake looks for before it reads a project."""

from torchsmith.diagnose.case import Case
from torchsmith.diagnose.doctor.packages import install_command
from torchsmith.diagnose.finding import Finding, Kind
from torchsmith.diagnose.registry import log_rule
from torchsmith.system.process import find_program
from torchsmith.toolchain.choice import USUAL_COMPILERS

TOOL_MISSING = Kind(
    "tool-missing",
    sign="`CMake was unable to find a build program`, `No CMAKE_CXX_COMPILER could be found`, or a finding of `doctor`",
    cause="A compiler, a workload of Visual Studio or a build tool is absent or too old.",
    proof="The search that a build makes.",
)

_BUILD_PROGRAMS = {"Unix Makefiles": "make", "Ninja": "ninja", "NMake Makefiles": "nmake"}


@log_rule
def no_build_program(case: Case) -> Finding | None:
    sign = case.search(rf'unable to find a build program corresponding to "({"|".join(_BUILD_PROGRAMS)})')
    if not sign:
        return None
    program = _BUILD_PROGRAMS[sign[1]]
    is_absent = bool(case.attempt.command) and not find_program(program)
    fix = "Run CMake in a Developer Command Prompt." if program == "nmake" else install_command(program)
    return TOOL_MISSING.found(
        f"CMake's generator {sign[1]} needs {program}",
        [sign[0] + '"', is_absent and f"{program} is not on PATH"],
        f"{fix} Or let `torchsmith build` configure the project, with the Ninja that it brings.",
        proven=is_absent,
    )


@log_rule
def no_compiler(case: Case) -> Finding | None:
    if not (sign := case.search("No CMAKE_CXX_COMPILER could be found")):
        return None
    is_absent = bool(case.attempt.command) and not any(map(find_program, (*USUAL_COMPILERS, "cl")))
    return TOOL_MISSING.found(
        "CMake finds no C++ compiler",
        [sign[0], is_absent and "none is on PATH"],
        "Run `torchsmith doctor`, which lists this machine's compilers, or says how to install one.",
        proven=is_absent,
    )
