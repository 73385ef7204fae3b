"""Wine, and LLVM's tools for Windows."""

from pathlib import Path

from support.commands import REPOSITORY, Shell

LLVM = Path("/usr/lib/llvm-19/bin")
SOURCES = REPOSITORY / "tests/integration/windows/sources"
VCXPROJ = """\
<?xml version="1.0" encoding="utf-8"?>
<Project DefaultTargets="Build" xmlns="http://schemas.microsoft.com/developer/msbuild/2003">
  <ItemGroup><ProjectConfiguration Include="Debug|x64" /><ProjectConfiguration Include="Release|x64" /></ItemGroup>
  <PropertyGroup Condition="'$(Configuration)'=='Debug'"><UseDebugLibraries>true</UseDebugLibraries></PropertyGroup>
  <ItemGroup><ClCompile Include="main.cpp" /></ItemGroup>
  <Import Project="$(VCTargetsPath)\\Microsoft.Cpp.targets" />
</Project>
"""


def on_z(path):
    """A path of this machine as Wine's programs see it."""
    return "Z:" + str(path).replace("/", "\\")


def from_z(text):
    return Path(text.strip()[2:].replace("\\", "/"))


class Wine(Shell):
    python = None

    def __init__(self, folder, prefix):
        # With Wine's debugger on, a program that crashes ends with status 0. Intel's OpenMP needs affinity off.
        overrides = "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d"
        variables = {
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": overrides,
            "LC_ALL": "C.UTF-8",
            "KMP_AFFINITY": "disabled",
        }
        super().__init__(folder, WINEPREFIX=prefix, **variables)

    def torchsmith(self, *arguments, **how):
        return self("wine", self.python, "-m", "torchsmith", *arguments, **how)


def import_library(shell, folder, dll, symbols):
    (folder / f"{dll}.def").write_text("\n".join([f"LIBRARY {dll}.dll", "EXPORTS", *symbols]))
    shell(LLVM / "llvm-dlltool", "-m", "i386:x86-64", "-d", f"{dll}.def", "-l", f"{dll}.lib", cwd=folder)
    return folder / f"{dll}.lib"


def imports_of(shell, program):
    listing = shell(LLVM / "llvm-readobj", "--coff-imports", program).stdout
    return {line.split()[1].lower() for line in listing.splitlines() if line.strip().startswith("Name:")}
