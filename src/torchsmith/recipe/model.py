"""How to build on one SDK. Every command line and exported file is a rendering of this, so none can disagree."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.sdk.model import Sdk
from torchsmith.sdk.nvidia import NvidiaLibrary
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.target import Target
from torchsmith.toolchain.compiler import Compiler
from torchsmith.toolchain.system import TargetSystem

# Nothing in a program refers to these: they register their kernels as they load. `torch` loads the other backends.
_SELF_REGISTERING = ("torch", "torch_cpu", "torch_cuda", "torch_cuda_cu", "torch_cuda_cpp", "torch_hip", "torch_xpu")
_OLDEST_FOR_CXX20 = {"gcc": 10, "clang": 10, "clang-cl": 13, "msvc": 1929}


class Recipe(msgspec.Struct, frozen=True):
    sdk: Sdk
    target: Target
    cxx_standard: int
    include_dirs: tuple[Path, ...]
    defines: tuple[str, ...]
    compile_options: tuple[str, ...]
    kept_libraries: tuple[Path, ...]
    """Must stay linked, although the program may use none of their symbols."""
    libraries: tuple[Path, ...]
    system_libraries: tuple[str, ...]
    """By name, for the linker to find."""
    runtime_dirs: tuple[Path, ...]
    extras: tuple[NvidiaLibrary, ...]
    link_options: tuple[str, ...] = ()
    supplied_libraries: tuple[Path, ...] = ()
    """What a target's system lacks. The program names them, since a library with a RUNPATH ignores its RPATH."""

    @property
    def other_libraries(self) -> list[Path]:
        """Those that are not torch's own."""
        return [path for path in self.libraries if path not in self.sdk.libraries.values()]

    @property
    def abi_define(self) -> str | None:
        return next((define for define in self.defines if define.startswith("_GLIBCXX_USE_CXX11_ABI")), None)


def make_recipe(
    sdk: Sdk, compiler: Compiler | None, extras: Sequence[NvidiaLibrary] = (), system: TargetSystem | None = None
) -> Recipe:
    """Without a compiler, the Recipe is for the target's usual one."""
    if compiler:
        _check_agreement(sdk, compiler)
    abi = () if sdk.cxx11_abi is None else (f"_GLIBCXX_USE_CXX11_ABI={int(sdk.cxx11_abi)}",)
    needs_older_mangling = (
        compiler is not None
        and (compiler.family, sdk.target.system) == ("clang", "linux")
        and compiler.major >= 18
        and not sdk.mangles_like_clang_18
    )
    options: tuple[str, ...] = ("-fclang-abi-compat=17",) if needs_older_mangling else ()
    is_windows = sdk.target.system == "windows"
    runtime_dirs = (*sdk.runtime_dirs, *(extra.runtime_dir for extra in extras))
    if system:
        options, runtime_dirs = (*options, *system.cpu_flags), (*runtime_dirs, *system.runtime_dirs)
    # A folder that the compiler searches by itself must not be named again: that would break #include_next.
    implicit = {"/usr/include", *(compiler.include_dirs if compiler else ())}
    include_dirs = (*sdk.include_dirs, *filter(None, (e.include_dir for e in extras)), *sdk.nvidia_include_dirs)
    return Recipe(
        sdk=sdk,
        target=sdk.target,
        cxx_standard=sdk.cxx_standard,
        include_dirs=tuple(folder for folder in dict.fromkeys(include_dirs) if str(folder) not in implicit),
        # windows.h would otherwise make macros of min and max, which torch's headers use as names.
        defines=(*abi, *(["NOMINMAX"] if is_windows else []), *sdk.defines),
        compile_options=("/EHsc", "/bigobj", *sdk.msvc_options) if is_windows else options,
        kept_libraries=tuple(path for name, path in sdk.libraries.items() if name in _SELF_REGISTERING),
        libraries=(
            *(path for name, path in sdk.libraries.items() if name not in _SELF_REGISTERING),
            *dict.fromkeys(path for extra in extras for path in extra.libraries),
            *filter(None, [sdk.own_cxx_runtime]),
        ),
        system_libraries=sdk.outside_libraries,
        runtime_dirs=tuple(folder for folder in dict.fromkeys(runtime_dirs) if not is_system_library_dir(folder)),
        extras=tuple(extras),
        # A cross ld does not follow an rpath to the libraries that libtorch's own need.
        link_options=(
            *(f"-Wl,-rpath-link,{path}" for path in runtime_dirs if system and "," not in str(path)),
            *(f"-L{path}" for path in (system.link_dirs if system else ())),
        ),
        supplied_libraries=system.supplied_libraries if system else (),
    )


def is_system_library_dir(folder: Path) -> bool:
    """The loader searches these last by itself. In an rpath they would hide the user's own copies."""
    return any(folder.match(f"{usr}/{name}") for usr in ("", "/usr") for name in ("lib", "lib64", "lib/*-linux-gnu"))


def _check_agreement(sdk: Sdk, compiler: Compiler) -> None:
    if compiler.target != sdk.target:
        raise TorchsmithError(
            f"the SDK in {sdk.root} is for {sdk.target}, but {compiler.argv[0]} builds for {compiler.target}",
            f"Pass --sdk {sdk.version} to get it for this machine, or name another compiler with --compiler.",
        )
    if sdk.cxx11_abi is not None and compiler.standard_library != "libstdc++":
        raise TorchsmithError(
            f"libtorch {sdk.label} is built on libstdc++, but {compiler.argv[0]} uses {compiler.standard_library}",
            "Leave out -stdlib=libc++, or name another compiler with --compiler.",
        )
    if sdk.target.system == "macos" and compiler.standard_library == "libstdc++":
        raise TorchsmithError(
            f"libtorch for macOS is built on libc++, but {compiler.argv[0]} uses libstdc++",
            "Use Apple's Clang: leave out --compiler, and unset CXX.",
        )
    if sdk.cxx_standard >= 20 and compiler.major < _OLDEST_FOR_CXX20[compiler.family]:
        raise TorchsmithError(
            f"libtorch {sdk.label} needs C++20, which {compiler.label} lacks",
            "Install a newer compiler, or pass --sdk 2.9.1, which needs C++17 only.",
        )
