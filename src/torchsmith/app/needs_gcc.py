"""Why the bundled Clang cannot build a program, so that all of it gets GCC. Only the program's inputs decide."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from torchsmith.accelerate.command import CXX_SUFFIXES, INCLUDE_OPTIONS, CommandLine, parse_command_line, words_of
from torchsmith.accelerate.flags import gcc_only_flag, without_diagnostics
from torchsmith.accelerate.prelude import torch_prefixes, umbrella_stubs
from torchsmith.accelerate.preprocessed import preprocess
from torchsmith.recipe.flags import compile_flags
from torchsmith.recipe.model import Recipe
from torchsmith.system.files import absolute, digest, stamp
from torchsmith.system.home import cache_folder, load_record, remembered, save_record
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.compiler import INCLUDE_VARIABLES

_NEEDS_A_RUNTIME = re.compile(r"-(fopenmp|fsanitize=.*|-coverage|fprofile-.*)")
# torch makes a type's id from the compiler's own spelling of its name, and the SDK has GCC's.
_TYPE_ID = re.compile(
    rb"\b(?:TypeIdentifier|get_type_index|get_fully_qualified_type_name|CAFFE_\w*KNOWN_TYPE\w*)\b"
    rb"|(?:::|\.|->|\btemplate)\s*(?:Id|TypeName)\s*<"
)
_WHAT_CONDITIONS_ASK = "".join(
    f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in ("torch/version.h", "ATen/Config.h")
)


class _Verdict(msgspec.Struct, frozen=True):
    reason: str
    files: list[str]
    folders: list[str]
    state: str


def reason_in_flags(flags: Sequence[str], sources: Sequence[Path], *, only_impossible: bool) -> str:
    if cuda := next((path for path in sources if path.suffix == ".cu"), None):
        return f"nvcc compiles {cuda.name} with GCC"
    arguments = parse_command_line(flags).flags
    if flag := next((one.option for one in arguments if _NEEDS_A_RUNTIME.fullmatch(one.option)), None):
        return f"{flag} needs GCC's runtime library"
    flag = None if only_impossible else gcc_only_flag(arguments)
    return f"{flag} may mean something else to Clang" if flag else ""


def reason_in_files(inputs: Sequence[Path], flags: Sequence[str], toolchain: Toolchain, recipe: Recipe) -> str:
    command = parse_command_line([*compile_flags(recipe), *flags])
    sources = [path for path in inputs if path.name.endswith((*CXX_SUFFIXES, ".c"))]
    for path in [*(path for path in inputs if path not in sources), *_linked_files(command, recipe)]:
        if remembered("built-by-gcc", digest(path, stamp([path])), bool, partial(_has_gccs_cxx, path)):
            return f"{path.name} holds C++ that Clang did not compile"
    if len(sources) == 1:
        return _reason_in_source(sources[0], command, toolchain)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return next(filter(None, pool.map(lambda path: _reason_in_source(path, command, toolchain), sources)), "")


def _linked_files(command: CommandLine, recipe: Recipe) -> Iterator[Path]:
    """Those in folders that the user names. The SDK's and the system's libraries have to serve both compilers."""
    named = [*command.values("-L"), *filter(None, os.environ.get("LIBRARY_PATH", "").split(os.pathsep))]
    folders = [folder for folder in map(absolute, named) if folder != recipe.sdk.library_dir]
    for name in command.values("-l"):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        yield from [path for folder in folders for file in files if (path := folder / file).is_file()][:1]
    yield from filter(Path.is_file, map(Path, command.inputs))


def _has_gccs_cxx(path: Path) -> bool:
    """GCC and Clang lay out some classes differently, and mangle some templates differently. C has neither."""
    with (
        suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return data.find(b"clang version") < 0 and re.search(rb"\0_Z[A-Z0-9]\w", data) is not None
    return False


def _reason_in_source(source: Path, command: CommandLine, toolchain: Toolchain) -> str:
    """Asks the preprocessor, which is spared torch's large headers, and only once for the same files."""
    assert toolchain.gcc
    is_c = source.suffix == ".c"
    flags = words_of([one for one in without_diagnostics(command.flags) if not (is_c and one.option[:5] == "-std=")])
    variables = [os.environ.get(name, "") for name in (*INCLUDE_VARIABLES, "C_INCLUDE_PATH")]
    record = cache_folder("needs-gcc") / f"{digest(toolchain.compiler.fingerprint, flags, variables, source)}.json"
    if (verdict := load_record(record, _Verdict)) and verdict.state == _state(verdict.files, verdict.folders):
        return verdict.reason
    clang = toolchain.compiler
    of_gcc = [folder for folder in toolchain.gcc.compiler.include_dirs if Path(folder, "stdatomic.h").is_file()]
    of_gcc = [folder for folder in of_gcc if "c++" not in Path(folder).parts]
    stubs = umbrella_stubs("stubs", "with-version", _WHAT_CONDITIONS_ASK)
    searched = [f"-I{stubs}", *flags, *(f"-idirafter{folder}" for folder in of_gcc)]
    source_stamp = stamp([source])
    segments = preprocess(clang, searched, str(source), with_macros=False, language="c" if is_c else "c++")[0]
    torch = torch_prefixes([*command.values(*INCLUDE_OPTIONS), *clang.include_dirs])
    files = [path for path in dict.fromkeys(one.path for one in segments if one.is_file) if not path.startswith(torch)]
    reason = ""
    # Clang's own stddef.h and the like may pass on to GCC's.
    only_gccs = (Path(path) for path in files if str(Path(path).parent) in of_gcc)
    if header := next((h for h in only_gccs if not any(Path(d, h.name).exists() for d in clang.include_dirs)), None):
        reason = f"{source.name} includes {header.name}, which only GCC has"
    elif any(
        _TYPE_ID.search(one.text) for one in segments if not one.path.startswith(torch) and "/c++/" not in one.path
    ):
        reason = f"{source.name} uses torch's type ids, which must be those of the compiler that built the SDK"
    own = {str(Path(one.path).parent) for one in segments if one.is_file and not one.is_system}
    folders = sorted({*own, *command.values(*INCLUDE_OPTIONS), *os.pathsep.join(variables).split(os.pathsep)} - {""})
    state = _state(files, folders)
    if stamp([source]) == source_stamp:
        with suppress(UnicodeError):
            save_record(record, _Verdict(reason, files, folders, state))
    return reason


def _state(files: Sequence[str], folders: Sequence[str]) -> str:
    """A new file in one of the folders may be found in place of an old one."""
    return digest(stamp(files), [sorted(Path(folder).glob("*")) for folder in folders])
