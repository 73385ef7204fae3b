"""What CMake is given: an initial cache, and hooks that run at the project's start and end."""

from collections.abc import Mapping
from pathlib import Path

from torchsmith.app.setup import BuildOptions, Setup
from torchsmith.export.quoting import cmake_list, cmake_text
from torchsmith.recipe import gnu
from torchsmith.recipe.model import Recipe
from torchsmith.system.files import absolute
from torchsmith.system.process import join_words
from torchsmith.toolchain.bundled import build_tool
from torchsmith.toolchain.cuda import CudaToolchain

# find_package looks here first, even when the project sets Torch_DIR to a folder on its author's machine.
_REDIRECT = """\
foreach(name IN ITEMS TorchConfig.cmake TorchConfigVersion.cmake)
  file(WRITE "${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${name}" "include([==[${TORCHSMITH_PACKAGE_DIR}/${name}]==])")
endforeach()
"""

# At the end, and not through CMAKE_CXX_COMPILER_LAUNCHER, because many projects set that to ccache themselves.
_LAUNCHERS = """\
function(_torchsmith_accelerate folder)
  get_property(targets DIRECTORY "${folder}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    foreach(property IN ITEMS CXX_COMPILER_LAUNCHER CXX_LINKER_LAUNCHER)
      get_property(own TARGET "${target}" PROPERTY ${property})
      if(NOT own OR own MATCHES "^([^;]*/)?(s?ccache|distcc|icecc)(.exe)?$")
        set_property(TARGET "${target}" PROPERTY ${property} ${TORCHSMITH_LAUNCHER} ${own})
      endif()
    endforeach()
  endforeach()
  get_property(folders DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
  foreach(inner IN LISTS folders)
    _torchsmith_accelerate("${inner}")
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL _torchsmith_accelerate "${CMAKE_SOURCE_DIR}")
"""


def build_type(options: BuildOptions) -> str:
    """Empty by default, as in CMake itself, so that the project's own default holds."""
    if options.release:
        return "RelWithDebInfo" if options.debug_info else "Release"
    return "Debug" if options.debug_info else ""


def hooks(setup: Setup) -> str:
    return _REDIRECT + (_LAUNCHERS if setup.wrapper(is_existing_project=True) else "")


def cache_variables(
    setup: Setup, options: BuildOptions, cuda: CudaToolchain | None, package_dir: Path
) -> dict[str, str]:
    """Each value is already a CMake argument."""
    variables = {
        "CMAKE_MAKE_PROGRAM": cmake_list([build_tool("ninja")]),
        "CMAKE_CXX_COMPILER": cmake_list(setup.toolchain.compiler.argv),
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        # CMake 4 refuses the `cmake_minimum_required(VERSION 3.0)` that PyTorch's tutorial had for years.
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        # Otherwise each C++20 file is preprocessed once more, to look for imports. Module file sets are still scanned.
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        "TORCHSMITH_PACKAGE_DIR": cmake_list([package_dir]),
        "TORCHSMITH_LAUNCHER": cmake_list(setup.wrapper(is_existing_project=True)),
        **({"CMAKE_BUILD_TYPE": build_type(options)} if build_type(options) else {}),
        **_flag_variables(options),
        **nvidia_variables(setup.recipe),
    }
    if cuda:
        variables["CMAKE_CUDA_COMPILER"] = cmake_list([cuda.nvcc])
        variables["CMAKE_CUDA_HOST_COMPILER"] = cmake_list(cuda.host.argv[:1])
        variables |= {"CMAKE_CUDA_ARCHITECTURES": cmake_list(cuda.architectures)} if cuda.architectures else {}
    return variables


def _flag_variables(options: BuildOptions) -> dict[str, str]:
    compiling = [flag for flag in options.flags if not flag.startswith("-Wl,")]
    compiling += [f"-I{absolute(folder)}" for folder in options.include_dirs]
    folders = [absolute(folder) for folder in options.library_dirs]
    linking = [*(flag for flag in options.flags if flag.startswith("-Wl,")), *(f"-L{folder}" for folder in folders)]
    linking += [*gnu.rpath_flags(folders), *(f"-l{name}" for name in options.libraries)]
    words = {"CMAKE_CXX_FLAGS_INIT": compiling, "CMAKE_CXX_STANDARD_LIBRARIES": linking}
    return {name: cmake_text(join_words(value)) for name, value in words.items() if value}


def nvidia_variables(recipe: Recipe) -> dict[str, str]:
    """The names under which projects ask for NVIDIA's libraries."""
    paths: dict[str, Path | None] = {}
    for extra in recipe.extras:
        library = extra.libraries[0]
        paths |= {
            "cuda": {"CUDAToolkit_ROOT": extra.root if extra.nvcc else None},
            "cudnn": {"CUDNN_ROOT": extra.root, "CUDNN_INCLUDE_DIR": extra.include_dir, "CUDNN_LIBRARY": library},
            "nccl": {
                "NCCL_ROOT": extra.root,
                "NCCL_INCLUDE_DIR": extra.include_dir,
                "NCCL_LIB_DIR": library.parent,
                "NCCL_LIB": library,
            },
            "tensorrt": {
                "TensorRT_ROOT": extra.root,
                "TRT_INCLUDE_DIR": extra.include_dir,
                "TRT_LIB_DIR": library.parent,
            },
        }[extra.name]
    variables = {name: cmake_list([path]) for name, path in paths.items() if path}
    return variables if recipe.target.system == "linux" else {**variables, "ENABLE_MULTI_DEVICE": "0"}


def initial_cache(variables: Mapping[str, str]) -> str:
    return "".join(f'set({name} {value} CACHE STRING "")\n' for name, value in variables.items())
