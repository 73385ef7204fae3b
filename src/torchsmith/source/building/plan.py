"""Turns a checkout, a profile and the user's choices into what CMake is told. Nothing in the checkout is written."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from torchsmith.build.setup import BuildOptions
from torchsmith.export.quoting import cmake_spelling, cmake_value, refuse
from torchsmith.launch.sanitizers import runtime_to_preload, sanitizer_environment, sanitizer_flags
from torchsmith.project.choice import SdkRequest, with_target
from torchsmith.project.profiles import Profile, Values
from torchsmith.project.settings import SETTINGS_FILE
from torchsmith.source.building.compiler_cache import launcher_for
from torchsmith.source.building.cross import Cross
from torchsmith.source.building.cuda import cuda_variables, dependency_fix
from torchsmith.source.building.host_tools import HostTool, host_tools_for, system_protoc
from torchsmith.source.building.launcher import OUTLINE, takes_outlines
from torchsmith.source.building.tree import Choices, Request, Tree
from torchsmith.source.checkout.compilers import compiler_variables, fastest_linker, refuse_old_tools
from torchsmith.source.checkout.dependencies import Supply, refuse_missing, supply_for, unfilled_submodules
from torchsmith.source.checkout.describe import Checkout
from torchsmith.source.checkout.downloads import OFFLINE, SIX_FOLDER, lacks_six
from torchsmith.source.checkout.options import VECTOR_KERNELS, checked, from_environment, known_options
from torchsmith.source.checkout.python_env import private_python
from torchsmith.system.cmake_code import is_on
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.process import join_args
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target, host_target
from torchsmith.system.text import numbers_in
from torchsmith.toolchain.bundled import build_tool
from torchsmith.toolchain.choice import Toolchain, choose_toolchain
from torchsmith.toolchain.compiler import Compiler
from torchsmith.toolchain.cross import choose_cross_toolchain

FLATBUFFERS_HEADER = "torch/csrc/jit/serialization/mobile_bytecode_generated.h"

_READ_BY_CMAKE = ("CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "CMAKE_PREFIX_PATH")
_AFTER_PROJECT = "CMAKE_PROJECT_INCLUDE"
_LINKER_SCRIPT = "USE_PRIORITIZED_TEXT_FOR_LD"


class Plan(msgspec.Struct, frozen=True):
    tree: Tree
    choices: Choices
    toolchain: Toolchain
    cross: Cross | None
    python: Path
    supply: Supply
    asked: dict[str, str]
    """PyTorch's own options."""
    undeclared: dict[str, str]
    """The profile's options that the checkout does not seem to have. CMake gets them all the same."""
    variables: dict[str, str]
    """CMake's whole initial cache, with those options."""
    toolchain_file: dict[str, str]
    environment: dict[str, str]
    """What the tree reads from there while it is configured."""
    host_tools: tuple[HostTool, ...]
    linker: str
    offline: bool

    @property
    def target(self) -> Target:
        return self.toolchain.compiler.target

    @property
    def inputs(self) -> dict[str, str]:
        """A change in any of these needs a new configure."""
        read = {name: value for name in _READ_BY_CMAKE if (value := os.environ.get(name))} | self.environment
        places = {"the checkout": self.tree.checkout.root, "the tree": self.tree.folder, "cmake": build_tool("cmake")}
        return {
            **self.toolchain_file,
            **self.variables,
            **{f"${name}": value for name, value in read.items()},
            **{f"the path of {name}": str(path) for name, path in places.items()},
            "the compiler": self.toolchain.compiler.label,
        }

    @property
    def tool_environment(self) -> dict[str, str]:
        return {
            **(OFFLINE if self.offline else {}),
            **self.toolchain.environment,
            # The build runs generators that it has compiled.
            **sanitizer_environment(self.tree.profile.sanitize),
            # The tree reads some of its options from there as well.
            **{name: value for name, value in self.asked.items() if name in os.environ},
        }

    def is_on(self, option: str) -> bool:
        return is_on(self.variables.get(option, ""))


def refuse_odd_paths(tree: Tree) -> None:
    for path in (tree.checkout.root, tree.folder):
        refuse(path.as_posix(), r'[;"$#]', "PyTorch's CMake code")


def options_for(tree: Tree, choices: Choices) -> tuple[dict[str, str], dict[str, str]]:
    """All that are asked for, and those of them that the user demands."""
    checkout = tree.checkout
    demanded = checked(_spelt(tree.profile.options), checkout, tree.project.folder)
    demanded |= from_environment(checkout) | checked(choices.options, checkout)
    return _spelt(tree.profile.where_known) | demanded, demanded


def make_plan(tree: Tree, request: Request, reporter: Reporter) -> Plan:
    checkout, profile = tree.checkout, tree.profile
    refuse_odd_paths(tree)
    given = msgspec.structs.replace(request.choices, options=checked(request.choices.options, checkout))
    choices = (Choices() if request.fresh else tree.kept_choices()).updated(given)
    asked, demanded = options_for(tree, choices)
    if empty := unfilled_submodules(checkout):
        raise TorchsmithError(
            f"{len(empty)} of the submodules of {checkout.root} are empty, such as {empty[0]}",
            "Run `torchsmith source setup`." if checkout.is_git else "Unpack the release's tarball again.",
        )

    toolchain, cross = choose_tools(tree, request, choices, reporter)
    target = toolchain.compiler.target
    refuse_old_tools(checkout, toolchain.compiler)
    if cross and profile.python:
        raise UsageError("the Python package cannot be built for another system", "Use --profile embedded or libtorch.")
    supply = supply_for(checkout, asked, demanded, header_folders(toolchain, cross, choices))
    refuse_missing(supply, target)
    asked = asked | supply.options | demanded
    python = choices.python or private_python(checkout)
    launcher = launcher_for(tree)
    linker, linker_flags = ("", []) if is_on(asked.get(_LINKER_SCRIPT, "")) else fastest_linker(toolchain.compiler)
    has_pch = bool(profile.pch if choices.pch is None else choices.pch)
    outlining = [OUTLINE] if has_pch and takes_outlines(profile, toolchain.compiler) else []

    machine = compiler_variables(toolchain, may_use_cc=not (choices.compiler or profile.compiler))
    machine |= _flag_variables(toolchain, cross, choices, linker_flags, profile.sanitize, has_pch=has_pch)
    variables = {
        **_usual_variables(tree, python),
        **_build_type(profile, toolchain.compiler),
        "CMAKE_C_COMPILER_LAUNCHER": cmake_value(launcher),
        "CMAKE_CXX_COMPILER_LAUNCHER": cmake_value([*launcher, *outlining]),
        **({"CMAKE_PREFIX_PATH": cmake_value(choices.prefixes)} if choices.prefixes else {}),
        **({_LINKER_SCRIPT: "OFF"} if linker and _LINKER_SCRIPT in checkout.options else {}),
        **(_precompiled_header(tree) if has_pch else {}),
        **_without_vector_kernels(checkout, asked),
        **_system_library_variables(checkout, supply),
        **asked,
    }
    if is_on(asked.get("USE_CUDA", "")):
        variables |= cuda_variables(checkout, toolchain, asked)
        variables["CMAKE_CUDA_COMPILER_LAUNCHER"] = cmake_value([*dependency_fix(checkout, python), *launcher])
    # The tree means to take libblas by default, and tests for that in a way that never holds.
    environment = {"GENERIC_BLAS_LIBRARIES": os.environ.get("GENERIC_BLAS_LIBRARIES", "blas")}
    if choices.prefixes and (exported := os.environ.get("CMAKE_PREFIX_PATH")):
        # From 2.14 on, it replaces the one in the cache.
        environment["CMAKE_PREFIX_PATH"] = os.pathsep.join([*map(str, choices.prefixes), exported])
    if lacks_six(checkout) and checkout.is_on("USE_NNPACK", asked) and target.arch == "x86_64":
        variables[SIX_FOLDER] = cmake_value([tree.own / "six"])
    defines = _spelt(profile.defines) | choices.defines
    host_tools = []
    if cross:
        host_tools = [tool for tool in host_tools_for(checkout, asked) if not tool.variables.keys() & defines.keys()]
        variables |= _cross_variables(tree, cross, supply, host_tools, defines)
        machine |= cross.toolchain_variables()
        environment |= cross.environment()
    variables = ({} if cross else machine) | variables | defines
    # For every project(), since the top one has changed its name. The user's own file comes after it.
    variables[_AFTER_PROJECT] = ";".join(
        filter(None, [cmake_value([tree.own / "hook.cmake"]), defines.get(_AFTER_PROJECT)])
    )
    known = known_options(checkout).keys() | supply.options.keys()
    return Plan(
        *(tree, choices, toolchain, cross, python, supply),
        asked={name: variables[name] for name in asked if name in known},
        undeclared={name: variables[name] for name in asked if name not in known},
        variables=variables,
        toolchain_file=machine if cross else {},
        environment=environment,
        host_tools=tuple(host_tools),
        linker=linker,
        offline=request.offline,
    )


def choose_tools(tree: Tree, request: Request, choices: Choices, reporter: Reporter) -> tuple[Toolchain, Cross | None]:
    for prefix in choices.prefixes:
        if not (prefix / "include").is_dir():
            raise UsageError(f"--prefix names {prefix}, which has no include folder", "Name a folder such as /opt/x.")
    wanted = SdkRequest()
    if request.target and request.board:
        wanted = SdkRequest(target=request.board.target, board=request.board, board_name=request.target)
    elif request.target:
        wanted = with_target(wanted, request.target, tree.checkout.root)
    options = BuildOptions(wanted, request.offline, request.dry_run, glibc=choices.glibc, sysroot=choices.sysroot)
    board, settings = wanted.board, tree.project.settings
    named = {
        "--compiler": choices.compiler,
        "the profile": tree.profile.compiler,
        "the board": board.compiler if board else None,
        SETTINGS_FILE: settings.for_target(wanted.section_in(settings)).compiler,
    }
    system = options.system_request
    if system.target.system != "linux" and system.target != host_target():
        raise UsageError(
            f"PyTorch for {system.target} can be built only on such a machine", "Build it there, without --target."
        )
    if system.is_this_machine:
        return choose_toolchain(named, reporter, accelerate=False), None
    toolchain = choose_cross_toolchain(named, system, options.parts(reporter), accelerate=False)
    cpu = board.qemu_cpu if board else None
    return toolchain, Cross(toolchain, toolchain.system, choices.prefixes, cpu) if toolchain.system else None


def header_folders(toolchain: Toolchain, cross: Cross | None, choices: Choices) -> list[Path]:
    if cross:
        return cross.include_dirs
    return [*(prefix / "include" for prefix in choices.prefixes), *map(Path, toolchain.compiler.include_dirs)]


def _spelt(values: Values) -> dict[str, str]:
    return {name: cmake_spelling(value) for name, value in values.items()}


def _usual_variables(tree: Tree, python: Path) -> dict[str, str]:
    return {
        "CMAKE_MAKE_PROGRAM": cmake_value([build_tool("ninja")]),
        "CMAKE_INSTALL_PREFIX": cmake_value([tree.install_prefix]),
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        # CMake 4 refuses the minimum of several vendored projects.
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        # The name changed in 2.4.
        **dict.fromkeys(["Python_EXECUTABLE", "PYTHON_EXECUTABLE"], cmake_value([python])),
        **dict.fromkeys(["BUILD_PYTHON", "USE_NUMPY"], cmake_spelling(bool(tree.profile.python))),
        "USE_CCACHE": "OFF",
        # mold does not escape a space in its list of inputs, so Ninja would link again on every run.
        **({"CMAKE_LINK_DEPENDS_USE_LINKER": "OFF"} if " " in f"{tree.checkout.root}{tree.folder}" else {}),
    }


def _build_type(profile: Profile, compiler: Compiler) -> dict[str, str]:
    """The tree adds -O2 to a Release build whatever its flags say, so only Debug can be unoptimised."""
    for_cl = compiler.speaks_msvc
    # With cl, Debug means another C runtime.
    if profile.optimise == "speed" or (for_cl and not profile.debug_info):
        return {"CMAKE_BUILD_TYPE": "RelWithDebInfo" if profile.debug_info else "Release"}
    name, flags = ("MinSizeRel", "-Os -DNDEBUG") if profile.optimise == "size" else ("Debug", "-O0")
    flags += " -g" if profile.debug_info else ""
    if name == "Debug" and compiler.family == "gcc" and numbers_in(compiler.version) < (14,):
        # Without optimisation, it does not see that TORCH_INTERNAL_ASSERT(false) ends a function.
        flags += " -Wno-error=return-type"
    own_flags = {} if for_cl else {f"CMAKE_{language}_FLAGS_{name.upper()}": flags for language in ("C", "CXX")}
    return {"CMAKE_BUILD_TYPE": name, **own_flags}


def _flag_variables(
    toolchain: Toolchain,
    cross: Cross | None,
    choices: Choices,
    linker_flags: list[str],
    sanitizers: Sequence[str],
    *,
    has_pch: bool,
) -> dict[str, str]:
    """CMake adds CXXFLAGS and LDFLAGS to these."""
    compiling = cross.compile_flags() if cross else [f"-I{prefix / 'include'}" for prefix in choices.prefixes]
    linking = [*linker_flags, *(cross.link_flags() if cross else [])]
    compiling += sanitizer_flags(sanitizers)
    if toolchain.compiler.family == "clang" and (runtime := runtime_to_preload(sanitizers, toolchain.compiler)):
        # By itself, Clang links it statically, and into programs alone.
        linking += ["-shared-libasan", f"-Wl,-rpath,{runtime[0].parent}"]
    # With a time in it, no two precompiled headers would be the same to the cache.
    timeless = ["-Xclang", "-fno-pch-timestamp"] if has_pch and toolchain.compiler.family == "clang" else []
    flag_lists = {"CMAKE_C_FLAGS_INIT": compiling, "CMAKE_CXX_FLAGS_INIT": [*compiling, *timeless]}
    flag_lists |= {f"CMAKE_{kind}_LINKER_FLAGS_INIT": linking for kind in ("EXE", "SHARED", "MODULE")}
    return {name: join_args(value) for name, value in flag_lists.items() if value}


def _precompiled_header(tree: Tree) -> dict[str, str]:
    if "USE_PRECOMPILED_HEADERS" not in tree.checkout.options:
        raise UsageError(f"PyTorch {tree.checkout.version} has no precompiled headers", "Pass --no-pch.")
    # The wider header needs the launcher script, which compiles a file again if it clashes.
    wider = {} if os.name == "nt" else {"TORCHSMITH_COMMON_HEADER": cmake_value([tree.own / "common.h"])}
    return {"USE_PRECOMPILED_HEADERS": "ON", **wider}


def _without_vector_kernels(checkout: Checkout, asked: Mapping[str, str]) -> dict[str, str]:
    """Older trees have no such option, but skip the kernels where the compiler seems to lack the instructions."""
    if VECTOR_KERNELS in checkout.options or is_on(asked.get(VECTOR_KERNELS, "ON")):
        return {}
    checks = (f"{language}_HAS_{kind}" for language in ("C", "CXX") for kind in ("AVX2", "AVX512"))
    return {f"{check}_{attempt}": "OFF" for check in checks for attempt in (1, 2, 3)}


def _system_library_variables(checkout: Checkout, supply: Supply) -> dict[str, str]:
    """For hook.cmake."""
    variables = {"TORCHSMITH_FROM_SYSTEM": cmake_value(supply.from_system)}
    if googletest := supply.from_system.get("googletest"):
        variables["TORCHSMITH_GOOGLETEST"] = cmake_value([googletest.parent])
    # That header insists on the release of FlatBuffers that made it.
    if "flatbuffers" in supply.from_system and (checkout.root / FLATBUFFERS_HEADER).is_file():
        variables["TORCHSMITH_REGENERATED"] = FLATBUFFERS_HEADER
    return variables


def _cross_variables(
    tree: Tree, cross: Cross, supply: Supply, host_tools: list[HostTool], defines: Mapping[str, str]
) -> dict[str, str]:
    variables = {"CMAKE_TOOLCHAIN_FILE": cmake_value([tree.own / "toolchain.cmake"]), **cross.presets()}
    for tool in host_tools:
        variables |= tool.variables
    if protoc := defines.get("CAFFE2_CUSTOM_PROTOC_EXECUTABLE"):
        # The tree would silently take the target's.
        if not os.path.isfile(protoc) or not os.path.isabs(protoc):
            raise UsageError(
                f"CAFFE2_CUSTOM_PROTOC_EXECUTABLE names {protoc}, which is not a file", "Give its full path."
            )
    elif header := supply.from_system.get("protobuf"):
        variables |= system_protoc(header)
    return variables
