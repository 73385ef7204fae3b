"""Made on Linux, with Microsoft's real VC runtime, and run in Wine."""

import shutil

from support.bundles import SQUARED, manifest_of, names_in
from support.faults import assert_sound
from support.miniature import write_tree
from support.windows import SOURCES

MAIN = '#include "matmul.h"\nint main(int, char**) { print_square(1); }\n'
RUNTIME = "msvcp140,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,vcruntime140_threads"


def test_a_bundle_does_tensor_arithmetic_with_wines_own_vc_runtime_off(cross, wine, folder, conda_mirror):
    shutil.copy(SOURCES / "matmul.h", write_tree(folder, {"main.cpp": MAIN}))
    variables = {"TORCHSMITH_CONDA_MIRROR": conda_mirror.url, "WINEPREFIX": wine.environment["WINEPREFIX"]}
    command = ("bundle", "main.cpp", "--target", "windows-x86_64", "--sdk", "2.13.0", "-o", "dist", "--verify")
    assert SQUARED.strip() in cross.torchsmith(*command, env=variables).stderr
    moved = (folder / "dist").rename(folder / "moved")
    manifest = manifest_of(moved)
    names = {name.lower() for name in names_in(manifest, "library", "opened-by-name")}
    assert {"torch_cpu.dll", "c10.dll", "msvcp140.dll", "vcruntime140.dll"} <= names
    assert not {"torch_python.dll", "kernel32.dll", "ucrtbase.dll"} & names
    assert manifest["requires"]["vc_runtime"] is None
    assert_sound(cross, moved / "main.exe")

    wine.environment["WINEDLLOVERRIDES"] += f";{RUNTIME}=n"
    assert wine("wine", moved / "main.exe").stdout == SQUARED
    next(path for path in moved.iterdir() if path.name.lower() == "msvcp140.dll").unlink()
    assert wine("wine", moved / "main.exe", status=None).stdout == ""
    shutil.rmtree(moved)
