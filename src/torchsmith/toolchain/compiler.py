"""One C++ compiler, described by asking it once."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import digest, stamp
from torchsmith.system.home import remembered
from torchsmith.system.process import capture, join_words
from torchsmith.system.target import System, Target, target_of

INSTALL_A_COMPILER = (
    "Install g++ with its standard library: `apt install g++` on Debian and Ubuntu, `dnf install gcc-c++` on Fedora,"
    " `xcode-select --install` on macOS. Or name another compiler with --compiler."
)
INCLUDE_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")

_STANDARD_OF_YEAR = {"1997": 98, "2011": 11, "2014": 14, "2017": 17, "2020": 20}


class Compiler(msgspec.Struct, frozen=True):
    argv: tuple[str, ...]
    family: Literal["gcc", "clang"]
    version: str
    triple: str
    target: Target
    standard_library: Literal["libstdc++", "libc++", "other"]
    default_standard: int
    include_dirs: tuple[str, ...]
    """Where it looks by itself."""
    sysroot: str
    fingerprint: str

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def label(self) -> str:
        return f"{'GCC' if self.family == 'gcc' else 'Clang'} {self.version}"


def describe_compiler(argv: Sequence[str]) -> Compiler:
    """`argv` starts with the compiler's full path."""
    fingerprint = digest(tuple(argv), stamp(argv[:1]))
    return remembered("compilers", fingerprint, Compiler, lambda: _ask(tuple(argv), fingerprint))


def _ask(argv: tuple[str, ...], fingerprint: str) -> Compiler:
    neutral = {"LC_ALL": "C", **dict.fromkeys(INCLUDE_VARIABLES, "")}
    answer = capture([*argv, "-x", "c++", "-E", "-dM", "-v", "-"], neutral, b"#include <cstddef>\n")
    macros = dict(re.findall(r"^#define (\w+) (.*?)\r?$", answer.text, re.MULTILINE))
    triple = re.search(r"^Target: (\S+)", answer.messages, re.MULTILINE)
    if triple is None:
        raise TorchsmithError(f"{join_words(argv)} does not answer as GCC or Clang does", INSTALL_A_COMPILER)
    if answer.status or "__cplusplus" not in macros:
        raise TorchsmithError(
            f"{join_words(argv)} has no C++ standard library: it cannot compile #include <cstddef>", INSTALL_A_COMPILER
        )
    is_clang = "__clang__" in macros
    parts = ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
    if not is_clang:
        parts = ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")
    search_list = answer.messages.partition("#include <...> search starts here:")[2].partition("End of search")[0]
    system: System = "windows" if "_WIN32" in macros else "macos" if "__APPLE__" in macros else "linux"
    arch = triple[1].partition("-")[0]
    return Compiler(
        argv=argv,
        family="clang" if is_clang else "gcc",
        version=".".join(macros.get(part, "0") for part in parts),
        triple=triple[1],
        target=target_of(system, "x86" if "__i386__" in macros else arch),
        standard_library="libstdc++"
        if "__GLIBCXX__" in macros
        else "libc++"
        if "_LIBCPP_VERSION" in macros
        else "other",
        default_standard=_STANDARD_OF_YEAR.get(macros["__cplusplus"][:4], 23),
        include_dirs=tuple(str(Path(line.strip()).resolve()) for line in search_list.splitlines() if line.strip()),
        sysroot="" if is_clang else capture([*argv, "-print-sysroot"]).text.strip(),
        fingerprint=fingerprint,
    )
