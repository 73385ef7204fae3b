"""clang-cl, lld-link, MinGW and Wine on real Windows wheels."""

import shutil
from pathlib import Path

from support.commands import need
from support.faults import assert_sound, checked, explained
from support.miniature import write_tree
from support.windows import LLVM

THREADS = """\
namespace at { __declspec(dllimport) int get_num_threads(); }
int main(int, char**) { return at::get_num_threads() < 1; }
"""
INSISTS = """\
#ifdef _DEBUG
#pragma detect_mismatch("RuntimeLibrary", "MDd_DynamicDebug")
#else
#pragma detect_mismatch("RuntimeLibrary", "MD_DynamicRelease")
#endif
"""


def link_command(sdk, *libraries):
    return ["lld-link", "main.obj", f"/libpath:{sdk / 'lib'}", *(libraries or ("torch_cpu.lib", "c10.lib"))]


def build(shell, sdk, source=THREADS, runtime="/MD"):
    write_tree(shell.folder, {"main.cpp": source})
    shell("clang-cl", "/c", runtime, "main.cpp")
    shell(*link_command(sdk))


def copy_dlls(folder, destination):
    for path in folder.glob("*.dll"):
        (destination / path.name).unlink(missing_ok=True)
        (destination / path.name).symlink_to(path)


def test_missing_link_lib(cross, windows_sdk):
    build(cross, windows_sdk)
    command = link_command(windows_sdk, "torch.lib", "c10.lib")
    cross(*command, *explained(cross, "missing-link-lib", *command).typed())


def test_win_debug_release(cross, windows_sdk):
    build(cross, windows_sdk, INSISTS + THREADS, "/MDd")
    assert (
        "ucrtbased.dll" in checked(cross, "win-debug-release", "main.exe", env={"WINEPATH": windows_sdk / "lib"}).text
    )
    checked(cross, "win-debug-release", "main.obj", windows_sdk / "lib/fmt.lib")
    command = [*link_command(windows_sdk), "/wholearchive:fmt.lib"]
    found = explained(cross, "win-debug-release", *command)
    build(cross, windows_sdk, INSISTS + THREADS, *found.typed())
    assert_sound(cross, "main.obj", "main.exe", windows_sdk / "lib/fmt.lib", env={"WINEPATH": windows_sdk / "lib"})


def test_unsupported_compiler(cross, windows_sdk):
    need("x86_64-w64-mingw32-g++")
    write_tree(cross.folder, {"main.cpp": THREADS})
    library = windows_sdk / "lib/torch_cpu.lib"
    found = explained(cross, "unsupported-compiler", "x86_64-w64-mingw32-g++", "main.cpp", library)
    cross(found.quoted[1], "/MD", "-fuse-ld=lld", "main.cpp", "/link", library)


def test_a_32_bit_object(cross, windows_sdk):
    write_tree(cross.folder, {"main.cpp": THREADS})
    cross(LLVM / "clang-cl", "-m32", "/c", "main.cpp")
    checked(cross, "wrong-platform-sdk", "main.obj", "--sdk", windows_sdk)


def test_dll_not_found(cross, wine, folder, windows_sdk):
    build(cross, windows_sdk)
    found = explained(cross, "dll-not-found", "wine", "main.exe", env=wine.environment | cross.environment)
    copy_dlls(Path(*found.typed()), folder)
    wine("wine", "main.exe")
    (folder / "uv.dll").unlink()
    assert "torch_cpu.dll needs uv.dll" in checked(cross, "dll-not-found", "main.exe").text


def test_dll_wrong_copy(cross, wine, folder, windows_sdk, installed):
    build(cross, windows_sdk)
    copy_dlls(windows_sdk / "lib", folder)
    (folder / "c10.dll").unlink()
    shutil.copy(installed("2.5.1", "--target", "windows-x86_64") / "lib/c10.dll", folder)
    found = explained(cross, "dll-wrong-copy", "wine", "main.exe", env=wine.environment | cross.environment)
    assert found.typed() == [str(folder / "c10.dll")]
    copy_dlls(windows_sdk / "lib", folder)
    wine("wine", "main.exe")
    assert_sound(cross, "main.exe")


def test_vc_runtime_old(cross, folder, windows_sdk, once, conda_create, windows_python):
    """Wine's own runtime would hide the crash, so only the versions are compared."""
    old = once(
        "old-vc-runtime", lambda into: conda_create(into, "--platform=win-64", "--no-deps", "vc14_runtime=14.38")
    )
    build(cross, windows_sdk)
    copy_dlls(windows_sdk / "lib", folder)
    shutil.copy(old / "msvcp140.dll", folder)
    assert checked(cross, "vc-runtime-old", "main.exe").typed() == [str(folder / "msvcp140.dll")]
    shutil.copy(windows_python / "msvcp140.dll", folder)
    assert_sound(cross, "main.exe")


def test_the_three_commands_under_windows(windows, windows_sdk):
    # On Windows, long is neither int32_t nor int64_t.
    source = "namespace at { class TensorBase { public: template <class T> T* data_ptr() const; }; }\n"
    write_tree(windows.folder, {"main.cpp": source + "int main(int, char**) { at::TensorBase().data_ptr<long>(); }\n"})
    assert "[symbol-not-exported, proven]" in windows.torchsmith("build", "main.cpp", status=1).stderr
    write_tree(windows.folder, {"main.cpp": THREADS})
    windows.torchsmith("build", "main.cpp", "-o", "out/main")
    assert windows.json("check", "out/main.exe")["findings"] == []
    (windows.folder / "out/c10.dll").unlink()
    assert "[dll-not-found, proven]" in windows.torchsmith("explain", "--", "out/main.exe", status=None).stdout
    assert any("14.44" in fact for fact in windows.json("doctor")["facts"]["Compilers"])
