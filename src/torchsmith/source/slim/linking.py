"""Links a program again, with the objects of a slim build in place of libtorch's shared libraries."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import chdir
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from torchsmith.binary.library import binary_if_readable, exported_names, read_binary
from torchsmith.binary.loader.system import is_part_of
from torchsmith.build.runner import run_tool
from torchsmith.build.tracking.link_inputs import LIST_OPTION
from torchsmith.build.tracking.ninja_files import read_commands
from torchsmith.source.checkout.assumptions import Assumption
from torchsmith.source.slim.commands import compiler_command
from torchsmith.system.errors import BuildFailedError
from torchsmith.system.process import Command
from torchsmith.system.report import Reporter
from torchsmith.toolchain.command import Argument, CommandLine

_OWN_LIBRARIES = ("libc10.so", "libtorch_cpu.so")
# What such an object registers as the program starts would keep much code. It is linked only if something calls it.
_ON_DEMAND = (
    "/csrc/(lazy|jit/(runtime/static|tensorexpr|mobile|codegen|backends))/|/torch/nativert/|/ATen/(functorch/|VmapMode)"
)
_QUANTIZED = r"/native/(quantized|ao_sparse)/|/native/RNN\.cpp"
_VECTOR_CODE = re.compile(r"\.(AVX\w*|SVE\w*|VSX|ZVECTOR)\.cpp\.o$")
_REPLACED = re.compile("-l(c10|torch|torch_cpu)|(-fuse-ld|--ld-path)=.*")
_FROM_ORIGIN = re.compile(r"\$\{?ORIGIN\}?(.*)")
# OpenBLAS has a megabyte of kernels for each x86-64 processor. Those of SSE3, AVX2 and AVX-512 serve the others too.
_OPENBLAS_CORES = {
    "PRESCOTT": "ATOM BARCELONA BOBCAT BULLDOZER CORE2 DUNNINGTON NANO NEHALEM OPTERON OPTERON_SSE3 PENRYN PILEDRIVER"
    " SANDYBRIDGE STEAMROLLER EXCAVATOR",
    "HASWELL": "ZEN",
    "SKYLAKEX": "COOPERLAKE SAPPHIRERAPIDS",
}


class Around(NamedTuple):
    """The arguments that go before and after those of a link."""

    first: Sequence[str]
    last: Sequence[str] = ()


def libtorch_inputs(tree: Path, replacements: Mapping[str, Path], operators: Collection[str]) -> Around:
    """All of libtorch. `replacements` has an object for some of the tree's own."""
    commands, own = read_commands(tree), [str(tree / "lib" / name) for name in _OWN_LIBRARIES]
    Assumption.LIBRARY_FOLDER.check(commands.keys() >= set(own), f"the build does not make {own[-1]}")
    inputs = [one for path in own for one in _inputs_of(compiler_command(commands, path)[1], tree)]
    objects = [str(replacements.get(one, one)) for one in inputs if one.endswith(".o")]
    libraries = [one for one in dict.fromkeys(inputs) if not one.endswith((".o", *_OWN_LIBRARIES))]
    is_quantized = any("quantiz" in name or name.startswith("sparse::") for name in operators)
    on_demand = re.compile(_ON_DEMAND if is_quantized else f"{_ON_DEMAND}|{_QUANTIZED}")
    vector = [path for path in objects if _VECTOR_CODE.search(path)]
    plain = [path for path in objects if path not in vector]
    archives = (one for library in libraries for one in _static_if_possible(library))
    return Around(
        # Static constructors run in this order, and the program's own may call an operator.
        [*filterfalse(on_demand.search, plain), "-Wl,--start-lib", *filter(on_demand.search, plain), "-Wl,--end-lib"],
        # The linker keeps its first copy of an inline function, which must be one that every processor can run.
        ["-Wl,--start-lib", *vector, "-Wl,--end-lib", "-Wl,--as-needed", *archives],
    )


def _parts(argument: Argument) -> list[str]:
    text = "".join(argument.args)
    return text.split(",")[1:] if text.startswith("-Wl,") else [text]


def _inputs_of(command: CommandLine, tree: Path) -> Iterator[str]:
    """Its objects, its libraries and their folders. No archive is linked whole."""
    for part in (part for argument in command.arguments if argument.option != "-o" for part in _parts(argument)):
        if part.startswith(("-l", "-L/")) or part == "-pthread":
            yield part
        elif not part.startswith("-") and re.search(r"\.(o|a|so[.\d]*)$", part) and (tree / part).is_file():
            yield os.path.normpath(tree / part)


def _static_if_possible(library: str) -> list[str]:
    """An archive does not name the libraries that it needs, but its shared twin does."""
    path = Path(library)
    if path.suffix != ".so" or not path.with_suffix(".a").is_file() or not (shared := binary_if_readable(path)):
        return [library]
    # The archives of glibc and libstdc++ are only for a program that has none of their shared libraries.
    if is_part_of("linux", shared.own_name):
        return [library]
    needed = (path.with_name(name) for name in shared.needed if not name.startswith(("ld-", "libc.")))
    archive = path.with_suffix(".a")
    return [str(archive), *_fewer_openblas_cores(archive), *(str(one) for one in needed if one.is_file())]


def _fewer_openblas_cores(archive: Path) -> Iterator[str]:
    defined = exported_names(archive)
    for kept, others in _OPENBLAS_CORES.items():
        for other in others.split():
            if {f"gotoblas_{kept}", f"gotoblas_{other}"} <= defined:
                yield f"-Wl,--defsym=gotoblas_{other}=gotoblas_{kept}"


def link_again(
    folder: Path, program: Path, output: Path, more: Around, dropped: Path | None, reporter: Reporter
) -> None:
    """Repeats a link of the build in `folder`, with more arguments.

    With `dropped`, it loses the libraries from that folder and its choice of a linker.
    """
    # A program with a VERSION is a symbolic link.
    tool, command = compiler_command(read_commands(folder), str(program.with_name(program.resolve().name)))
    args = [arg for argument in command.arguments if argument.option != "-o" for arg in _kept(argument, dropped)]
    # The output lies in another folder.
    for relative in filter(None, map(_FROM_ORIGIN.match, read_binary(program).search_path)):
        args += ["-Xlinker", f"-rpath={program.parent}{relative[1]}"]
    output.parent.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        has_lto = dropped and any(arg.startswith("-flto") for arg in args)
        advice = (
            "lld links it, and cannot read what GCC's -flto writes. Turn that off, or use Clang." if has_lto else ""
        )
        failure = BuildFailedError(f"{program.name} could not be linked with the slim libtorch", advice)
        run_tool(
            Command((*tool, *more.first, *args, *more.last, "-o", str(output))),
            f"Linking {program.name}",
            failure,
            reporter,
        )


def _kept(argument: Argument, dropped: Path | None) -> Sequence[str]:
    def is_kept(part: str) -> bool:
        is_dropped = dropped and (Path(part).parent == dropped or _REPLACED.fullmatch(part))
        return not is_dropped and not part.startswith(LIST_OPTION)

    kept = list(filter(is_kept, parts := _parts(argument)))
    return argument.args if kept == parts else [",".join(["-Wl", *kept])] if kept else []
