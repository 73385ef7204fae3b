"""clang-cl and lld-link on real Windows wheels, from Linux."""

import re
from pathlib import Path

import pytest
from support.cmake import CMakeView
from support.commands import need
from support.miniature import write_tree
from support.windows import LLVM, import_library, imports_of

from torchsmith.binary.coff import archive_symbols

RELEASES = ["1.13.1", "2.5.1", "2.13.0"]
WINDOWS = ("--target", "windows-x86_64")
# The class as torch's header declares it. The header itself needs Microsoft's standard library.
EMPTY_TENSOR = """\
namespace at { class __declspec(dllimport) Tensor { public: Tensor(); ~Tensor(); private: void* impl_; }; }
int main(int, char**) { at::Tensor x_t; return 5; }
"""
WARP_SIZE = "?warp_size@cuda@at@@YAHXZ"
SPLIT_ANCHOR = "?_torch_cuda_cu_linker_symbol_op_cuda@native@at@@YA?AVTensor@2@AEBV32@@Z"


def linked_copy(sdk, destination):
    """An SDK to which a test may add libraries."""
    (destination / "lib").mkdir(parents=True)
    for path in [sdk / "include", sdk / "share", *(sdk / "lib").iterdir()]:
        (destination / path.relative_to(sdk)).symlink_to(path)
    return destination


def add_library(shell, folder, name, symbols):
    """A stand-in DLL with its import library: no registry has libtorch's CUDA build for Windows."""
    write_tree(folder, {"empty.c": "int nothing;"})
    shell(LLVM / "clang-cl", "/LD", "-fuse-ld=lld", f"/Fe{name}.dll", "/MD", "empty.c", cwd=folder)
    return import_library(shell, folder, name, symbols)


@pytest.mark.parametrize("release", RELEASES)
def test_torch_lib_alone_fails_to_link_and_torchsmiths_flags_mend_it(cross, wine, folder, installed, release):
    sdk = installed(release, *WINDOWS)
    write_tree(folder, {"main.cpp": EMPTY_TENSOR})
    cross.torchsmith("flags", "--cflags", "--sdk", sdk, "-o", "compile.rsp")
    cross.torchsmith("flags", "--libs", "--sdk", sdk, "-o", "link.rsp")
    cross("clang-cl", "@compile.rsp", "/c", "main.cpp")
    errors = cross("lld-link", "main.obj", f"/libpath:{sdk / 'lib'}", "torch.lib", "c10.lib", status=1).stderr
    assert "undefined symbol: __declspec(dllimport) public: __cdecl at::Tensor::Tensor(void)" in errors
    cross("lld-link", "main.obj", "@link.rsp")
    assert "torch_cpu.dll" in imports_of(cross, "main.exe")
    cross.torchsmith("build", "main.cpp", "--sdk", sdk, *WINDOWS, "-o", "staged/app")
    wine("wine", folder / "staged/app.exe", status=5)


@pytest.mark.parametrize("release", RELEASES)
def test_the_recipe_agrees_with_the_line_that_cmake_derives(cross, folder, installed, release):
    sdk = installed(release, *WINDOWS)
    cross.torchsmith("flags", "--sdk", sdk, "--format", "cmake", "-o", "package")
    recipe = cross.json("flags", "--sdk", sdk)
    toolchain = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DCMAKE_BUILD_TYPE=Release"]
    toolchain += [f"-DCMAKE_{language}_COMPILER={LLVM / 'clang-cl'}" for language in ("C", "CXX")]
    stock = CMakeView(cross, "stock", *toolchain, f"-DCMAKE_PREFIX_PATH={sdk}")
    ours = CMakeView(cross, "ours", *toolchain, f"-DTorch_DIR={folder / 'package'}")

    def options(view):
        return {option.replace("-", "/", 1) if option[0] == "-" else option for option in view.options}

    assert stock.includes == ours.includes == set(map(Path, recipe["include_dirs"]))
    # NOMINMAX is always set; only the oldest of these packages does so.
    assert ours.defines == stock.defines | {"NOMINMAX"} == {*recipe["defines"], "NDEBUG", "WIN32", "_WINDOWS"}
    # The standard is passed on.
    assert options(ours) - options(stock) <= {f"/std:c++{stock.standard}"}
    # /external:W0 silences torch's headers, where 1.13's list of /wd also silences the user's own code.
    required = {flag for flag in options(stock) if not flag.startswith(("/D", "/O", "/GR", "/wd"))}
    assert required <= set(recipe["cflags"])
    # kineto is already inside torch_cpu.dll.
    assert ours.libraries == stock.libraries - {"kineto"}
    assert {Path(word).stem for word in recipe["libs"]} == {"torch", "torch_cpu", "c10"} <= stock.libraries


@pytest.mark.parametrize(
    ("backends", "anchored"),
    [
        ({"torch_cuda": ["?other@at@@YAHXZ", WARP_SIZE]}, {"torch_cuda": WARP_SIZE}),
        ({"torch_cuda": ["?renamed@cuda@at@@YAHXZ"]}, {"torch_cuda": "?renamed@cuda@at@@YAHXZ"}),
        (
            {
                "torch_cuda": ["?ignore_this_library_placeholder@@YAHXZ"],
                "torch_cuda_cpp": [WARP_SIZE],
                "torch_cuda_cu": ["?a@@YAHXZ", SPLIT_ANCHOR],
            },
            {"torch_cuda_cpp": WARP_SIZE, "torch_cuda_cu": SPLIT_ANCHOR},
        ),
    ],
)
def test_the_cuda_backend_is_imported_only_because_of_its_anchor(
    cross, folder, windows_sdk, tmp_path, backends, anchored
):
    sdk = linked_copy(windows_sdk, tmp_path / "cuda-sdk")
    for name, symbols in {**backends, "c10_cuda": ["unused"], "caffe2_nvrtc": ["unused"]}.items():
        add_library(cross, sdk / "lib", name, symbols)
    lists = "cmake_minimum_required(VERSION 3.18)\nproject(app CXX)\nfind_package(Torch REQUIRED)\n"
    lists += "add_executable(app main.cpp)\ntarget_link_libraries(app ${TORCH_LIBRARIES})\n"
    write_tree(folder, {"main.cpp": EMPTY_TENSOR, "CMakeLists.txt": lists})
    libs = cross.json("flags", "--sdk", sdk)["libs"]
    assert [word for word in libs if "INCLUDE:" in word] == [f"/INCLUDE:{symbol}" for symbol in anchored.values()]
    dlls = {f"{name}.dll" for name in anchored}
    for what in ("main.cpp", "."):
        program = Path(cross.torchsmith("build", what, "--sdk", sdk, *WINDOWS).stdout.strip())
        assert dlls <= imports_of(cross, program)
        assert dlls | {"caffe2_nvrtc.dll"} <= {path.name for path in program.parent.iterdir()}
    cross("clang-cl", "/c", "/MD", "main.cpp")
    cross("lld-link", "main.obj", *(word for word in libs if "INCLUDE:" not in word))
    assert not dlls & imports_of(cross, "main.exe")


def test_staged_dlls_follow_the_sdk(cross, wine, folder, installed):
    write_tree(folder, {"main.cpp": EMPTY_TENSOR, "out/mine.dll": "not ours"})
    for release, has_fbgemm in (("2.5.1", True), ("2.13.0", False)):
        sdk = installed(release, *WINDOWS)
        cross.torchsmith("build", "main.cpp", "--sdk", sdk, *WINDOWS, "-o", "out")
        assert (folder / "out/c10.dll").read_bytes() == (sdk / "lib/c10.dll").read_bytes()
        assert (folder / "out/fbgemm.dll").exists() == has_fbgemm
    (folder / "out/uv.dll").unlink()
    cross.torchsmith("build", "main.cpp", "--sdk", sdk, *WINDOWS, "-o", "out")
    wine("wine", folder / "out/main.exe", status=5)
    assert (folder / "out/mine.dll").read_text() == "not ours"


def test_debug_and_release_runtimes_never_mix(cross, folder):
    # What Microsoft's headers put into every C++ object.
    part = (
        '#ifdef _DEBUG\n#pragma detect_mismatch("RuntimeLibrary", "MDd_DynamicDebug")\n#endif\nint part() { return 0; }'
    )
    lists = """\
cmake_minimum_required(VERSION 3.18)
project(app CXX)
find_package(Torch REQUIRED)
add_library(part STATIC IMPORTED)
set_target_properties(part PROPERTIES IMPORTED_CONFIGURATIONS "${HAS}"
  IMPORTED_LOCATION_DEBUG "${CMAKE_SOURCE_DIR}/debug.lib")
if("RELEASE" IN_LIST HAS)
  set_target_properties(part PROPERTIES IMPORTED_LOCATION_RELEASE "${CMAKE_SOURCE_DIR}/release.lib")
endif()
add_executable(app main.cpp)
target_link_libraries(app torch part debug "${CMAKE_SOURCE_DIR}/debug.lib" optimized "${CMAKE_SOURCE_DIR}/release.lib")
"""
    write_tree(
        folder,
        {
            "part.cpp": part,
            "main.cpp": "int part();\nint main(int, char**) { return part(); }",
            "CMakeLists.txt": lists,
        },
    )
    for name, flag in (("debug", "/MDd"), ("release", "/MD")):
        cross("clang-cl", "/c", flag, "part.cpp")
        cross("llvm-lib", f"/out:{name}.lib", "part.obj")
    cross.torchsmith("build", *WINDOWS, "-g", "-DHAS=DEBUG;RELEASE")
    for arguments in (["-DHAS=DEBUG"], ["main.cpp", "-L.", "-ldebug"]):
        errors = cross.torchsmith("build", *arguments, *WINDOWS, "-g", status=1).stderr
        assert "debug.lib was built with /MDd, but libtorch 2.13.0+cpu needs /MD" in errors
    errors = cross.torchsmith("build", "main.cpp", "part.cpp", *WINDOWS, env={"CXXFLAGS": "/MDd"}, status=1).stderr
    assert "main.exe uses Microsoft's debug runtime" in errors


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        (["--compiler", "x86_64-w64-mingw32-g++"], 1, "MinGW"),
        (["--compiler", "clang-cl -m32"], 1, "32-bit"),
        (["--target", "windows-x86"], 2, "32-bit"),
    ],
)
def test_mingw_and_32_bits_are_refused_before_any_download(cross, folder, tmp_path, options, status, reason):
    need("x86_64-w64-mingw32-g++")
    write_tree(folder, {"main.cpp": ""})
    home = {"TORCHSMITH_HOME": tmp_path / "empty"}
    assert reason in cross.torchsmith("build", "main.cpp", *WINDOWS, *options, env=home, status=status).stderr
    assert not (tmp_path / "empty/sdks").exists()


def test_the_reader_of_import_libraries_agrees_with_llvm(cross, windows_sdk):
    listing = cross("llvm-nm", "--print-armap", windows_sdk / "lib/c10.lib").stdout
    assert set(archive_symbols(windows_sdk / "lib/c10.lib")) == set(
        re.findall(r"^(.+) in c10\.dll$", listing, re.MULTILINE)
    )
