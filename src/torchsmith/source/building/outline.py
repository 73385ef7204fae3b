"""Makes CMake's precompiled header an outline, and gives each object the code of the bodies that it lacks.

launch.sh runs this module for the header, and for each file that uses it. After a failure it compiles the file as it
stands.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from torchsmith.accelerate.flags import has_debug_information, optimises, unusual_flag, without_diagnostics
from torchsmith.accelerate.prebuilt import UnusableCode, add_code
from torchsmith.system.files import digest, draft_of, sha256_of
from torchsmith.system.home import load_record, save_record
from torchsmith.system.process import Command, call, capture
from torchsmith.toolchain.command import CommandLine, args_of, parse_command_line

_HEADER = "cmake_pch.hxx"
# This macro only turns an #include into an #error, and the precompiled header has those includes by design.
_FORBIDS_LARGE_HEADERS = "-DTORCH_ASSERT_ONLY_METHOD_OPERATORS"


class Tools(msgspec.Struct, frozen=True):
    launcher: tuple[str, ...]
    lld: Path
    libraries: tuple[str, ...]
    """What the paths begin with of the headers that lose their bodies."""


class _Made(msgspec.Struct, frozen=True):
    """A precompiled header without one is GCC's ordinary kind."""

    flags: list[str]


def _without_macros(command: CommandLine) -> list[str]:
    """GCC itself refuses the header for a macro that it reads, but not for another include folder."""
    flags = without_diagnostics(command.flags)
    return args_of([flag for flag in flags if flag.option not in ("-D", "-U")])


def _make_outline(compiler: str, command: CommandLine, header: str, folder: Path, tools: Tools) -> bool:
    from torchsmith.accelerate.headers.gcc_formats import outline_commands

    if not command.depfile or optimises(command.args) or unusual_flag(command.flags):
        return False
    folder.mkdir()
    (umbrella := folder / "umbrella.h").write_text(f'#include "../{_HEADER}"\n')
    own = [flag for flag in command.flags if flag.value != header]
    compile_only = [compiler, *args_of(own), "-c"]
    listing = ["-w", "-M", "-MQ", str(command.output), "-MF", str(command.depfile), "-x", "c++", header]
    if capture([*compile_only, *listing]).status:
        return False
    draft = draft_of(folder / "gch")
    with_lines = has_debug_information(own)
    steps = outline_commands(compile_only, umbrella, draft, tools.libraries, is_optimised=False, with_lines=with_lines)
    if any(capture(argv).status for argv in steps):
        return False
    # ccache reads this in place of hundreds of megabytes.
    Path(f"{command.output}.sum").write_text(digest(args_of(command.flags), sha256_of(folder / "outline.h")))
    save_record(folder / "made.json", _Made(_without_macros(command)))
    draft.replace(command.output)
    return True


def _compile_with(made: _Made, argv: list[str], command: CommandLine, folder: Path, tools: Tools) -> int:
    from torchsmith.accelerate.blame import lacks_a_body

    if _without_macros(command) != made.flags:
        return 1
    own = [arg for arg in argv if arg != _FORBIDS_LARGE_HEADERS]
    # These also keep such an object apart from a whole one in sccache, which looks only at the real headers.
    strict = ["-Werror=invalid-pch", "-Wfatal-errors"]
    outcome = capture([*tools.launcher, *own, *strict], {"CCACHE_PCH_EXTSUM": "1"})
    if outcome.status or lacks_a_body(outcome):
        return 1
    add_code(command.output, folder / "code", tools.lld)
    sys.stderr.buffer.write(outcome.stderr)
    return 0


def main(record: str, argv: list[str]) -> int:
    tools, command = load_record(Path(record), Tools), parse_command_line(argv[1:])
    assert tools
    header = next(value for value in command.values("-include") if Path(value).name == _HEADER)
    folder = Path(header).with_name("outline")
    if "c++-header" in command.values("-x"):
        # GCC would read the old one in place of the headers.
        for stale in (command.output, Path(f"{command.output}.sum")):
            stale.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(UnusableCode):
            if _make_outline(argv[0], command, header, folder, tools):
                return 0
    elif made := load_record(folder / "made.json", _Made):
        with suppress(UnusableCode):
            return _compile_with(made, argv, command, folder, tools)
        return 1
    return call(Command((*tools.launcher, *argv)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
