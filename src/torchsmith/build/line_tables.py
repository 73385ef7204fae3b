"""Finds source lines for a program that was built without line tables, by compiling some of its files again.

A line is used only if the sources are as the build read them, and the new function has the very code that ran.
"""

import os
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path

from torchsmith.accelerate.driver import Driver
from torchsmith.accelerate.flags import optimises
from torchsmith.accelerate.headers.gcc_formats import GccHeader
from torchsmith.binary.code import Function, ObjectCode, defined_functions
from torchsmith.binary.dwarf import Place, places_of
from torchsmith.binary.names import is_of_a_library
from torchsmith.build.tracking.command_inputs import absolute_search_paths
from torchsmith.build.tracking.fingerprints import recorded_inputs, recorded_sources
from torchsmith.build.tracking.ninja_files import read_commands, read_edges
from torchsmith.system.changes import changed_since, has_changed
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.process import capture, split_args
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import is_launcher, toolchain_of
from torchsmith.toolchain.command import args_of, parse_command_line

_MOST_OBJECTS = 8
_LINE_FLAGS = ("-w", "-gdwarf-4", "-g1", "-gz=none")
# With -dP, GCC writes each instruction's own record above it, which ends with its place if it has one.
_RECORD = re.compile(rb"^(?:#|//) ?\((?:call_|jump_)?insn.*\n(?:(?:#|//) .*\n)*", re.MULTILINE)
_PLACE = re.compile(rb'\) "([^"\n]+)":(\d+)(?::\d+)?(?: discrim \d+)? -?\d+ \{')

Wanted = Mapping[int, tuple[Function, bytes]]
"""For each address in a program or library: the function around it, and that function's code."""


def places_in_build(folder: Path, binary: Path, wanted: Wanted, reporter: Reporter) -> dict[int, list[Place]]:
    """`binary` is one that was linked in the build folder `folder`. The most wanted addresses come first."""
    sources = recorded_sources(folder)
    objects = _choose_objects(_objects_of(folder, binary, sources), wanted, sources)
    states, linked_ns = recorded_inputs(folder)[0], binary.stat().st_mtime_ns

    def is_as_built(path: str) -> bool:
        # A later build may have failed half-way, so the record alone does not say what this binary was made from.
        made_ns = Path(path).stat().st_mtime_ns
        is_edited = (has_changed(one, states.get(one)) or changed_since(one, made_ns + 1) for one in sources[path])
        return made_ns <= linked_ns and not any(is_edited)

    if not (paths := list(filter(is_as_built, objects))):
        return {}
    commands = read_commands(folder)
    os.environ.update(absolute_search_paths())
    found: dict[int, list[Place]] = {}
    with reporter.step("Finding the source lines"), chdir(folder), ThreadPoolExecutor(os.cpu_count()) as pool:
        for path, code in zip(paths, pool.map(_with_lines, (commands[path] for path in paths)), strict=True):
            if code and is_as_built(path):
                found |= _places_in(code, {address: wanted[address] for address in objects[path]})
    return found


def _objects_of(folder: Path, binary: Path, sources: Mapping[str, tuple[str, ...]]) -> list[str]:
    edges = read_edges(folder)
    pending = [output for output in edges if os.path.realpath(output) == str(binary)]
    for output in pending:
        inputs = edges[output].inputs if output in edges else ()
        pending += [one for one in inputs if one.endswith((".o", ".a")) and one not in pending]
    return [path for path in pending if sources.get(path)]


def _choose_objects(paths: list[str], wanted: Wanted, sources: Mapping[str, tuple[str, ...]]) -> dict[str, list[int]]:
    """Each with the addresses whose function it gave to the linker."""
    defined: dict[str, set[str]] = {}
    for path in paths:
        # An object for link-time optimisation may be no ELF file.
        with suppress(OSError, ValueError, StopIteration, struct.error):
            defined[path] = defined_functions(Path(path).read_bytes())
    chosen: dict[str, list[int]] = {}
    for address, (function, _) in sorted(wanted.items(), key=lambda item: is_of_a_library(item[1][0].name)):
        owners = [path for path, names in defined.items() if function.name in names]
        if function.is_local and len(owners) > 1:
            named = [path for path in owners if Path(sources[path][0]).name == Path(function.source).name]
            # Two files may each have a static function of that name. A hidden inline function is the same in all.
            owners = named if len(named) == 1 else [] if named else owners[: not function.source]
        owner = next((path for path in owners if path in chosen), None)
        # Many objects have each of torch's inline functions. One with the user's code inside is seldom in several.
        if not owner and owners and (len(owners) == 1 or not is_of_a_library(function.name)):
            owner = owners[0] if len(chosen) < _MOST_OBJECTS else None
        if owner:
            chosen.setdefault(owner, []).append(address)
    return chosen


def _places_in(code: ObjectCode, wanted: Wanted) -> dict[int, list[Place]]:
    starts = {address: code.start_of(function.name, linked) for address, (function, linked) in wanted.items()}
    moved = {start + one - wanted[one][0].start: one for one, start in starts.items() if start is not None}
    return {moved[address]: places for address, places in places_of(code.debug_sections(), moved).items()}


def _with_lines(command: str) -> ObjectCode | None:
    with suppress(TorchsmithError, OSError, ValueError), tempfile.TemporaryDirectory(prefix="torchsmith-") as scratch:
        output = Path(scratch, "lines.o")
        if any(_attempts(split_args(command), output)):
            return ObjectCode(output.read_bytes())
    return None


def _attempts(args: list[str], output: Path) -> Iterator[bool]:
    """Compiles in each way that may give the build's code, the fastest first, and says whether that succeeded."""
    start = next((index + 1 for index, arg in enumerate(args) if arg.startswith("--torchsmith=")), 0)
    end = next(index for index in range(start, len(args)) if not is_launcher(args[index])) + 1
    command = parse_command_line(args[end:])
    if len(command.inputs) != 1 or command.links or command.inputs[0].endswith(".cu"):
        return
    toolchain = toolchain_of(args[start:end], accelerate=True)
    is_optimised = optimises([one.option for one in command.flags])
    # With a section for each function, its code does not depend on which others the object has.
    flags = [*args_of(command.flags), *([] if is_optimised else ["-ffunction-sections"])]
    source = ["-xc" if command.inputs[0].endswith(".c") else "-xc++", command.inputs[0]]

    def compiles(*more: str | Path) -> bool:
        if (status := capture([*toolchain.compiler.argv, *more, "-o", output]).status) < 0:
            raise InterruptedError
        return status == 0

    driver = Driver(toolchain, Reporter(), is_reproducible=bool(start) and "reproducible" in args[start - 1])
    headers = driver.compiled_headers(command) if start and command.sources else None
    if isinstance(headers, GccHeader):
        # GCC refuses to use a precompiled header with -g that was made without it.
        if not is_optimised and compiles(*headers.use_flags, *flags, "-w", "-dP", "-S", *source):
            (assembly := output.with_suffix(".s")).write_bytes(with_line_directives(output.read_bytes()))
            yield compiles(*(flag for flag in flags if flag.startswith("-m")), "-c", assembly)
        yield compiles(*headers.flags_as_text, *flags, *_LINE_FLAGS, "-c", *source)
    elif headers:
        yield compiles(*headers.use_flags, *flags, *_LINE_FLAGS, "-c", *source)
    yield compiles(*flags, *_LINE_FLAGS, "-c", *source)


def with_line_directives(assembly: bytes) -> bytes:
    """Turns the output of `g++ -dP -S` into that from which the assembler makes a line table."""
    files = {b"<unknown>": 1}

    def directive(record: re.Match[bytes]) -> bytes:
        # The assembler would give an instruction with line 0 the line before it.
        file, line = (_PLACE.findall(record[0]) or [(b"<unknown>", b"1")])[-1]
        return b"\t.loc %d %s\n" % (files.setdefault(file, len(files) + 1), line)

    body = _RECORD.sub(directive, assembly)
    names = (b'\t.file %d "%s"\n' % (number, file.replace(b"\\", b"\\\\")) for file, number in files.items())
    return b"".join([*names, body])
