"""Builds loose source files into one program, with no project file."""

import codecs
import json
import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.accelerate.command import CXX_SUFFIXES
from torchsmith.app.folders import build_folder
from torchsmith.app.runner import BuildPlan, ninja_command, run_tool, write_files
from torchsmith.app.setup import BuildOptions, Setup, with_cuda
from torchsmith.export.quoting import ninja_path, ninja_value
from torchsmith.recipe import gnu
from torchsmith.system.errors import BuildFailedError, TorchsmithError, UsageError, suggest
from torchsmith.system.files import absolute, draft_of, read_text, stamp
from torchsmith.system.home import locked
from torchsmith.system.process import join_words
from torchsmith.system.report import Reporter
from torchsmith.toolchain.cuda import CudaToolchain

_COMPILED = (*CXX_SUFFIXES, ".c", ".cu")
_LINKED = (".o", ".a", ".so", ".dylib")
_HEADERS = (".h", ".hpp", ".hh", ".hxx", ".cuh")

_RULES = """\
rule compile
  command = $words
  description = $label
  depfile = $out.d
  deps = gcc
rule link
  command = $words
  description = $label
"""


class LoosePlan(msgspec.Struct, frozen=True):
    build: BuildPlan
    program: Path


def check_sources(paths: Sequence[Path]) -> list[Path]:
    """Headers are dropped, so that `torchsmith run src/*` works."""
    for path in paths:
        if not path.exists():
            neighbours = [other.name for other in path.parent.glob("*") if other.suffix in _COMPILED][:20]
            hint = suggest(path.name, neighbours) if neighbours else "Check the path."
            raise TorchsmithError(f"{path} does not exist", f"{hint} The program's own arguments go after --.")
        if path.is_dir():
            raise UsageError(f"{path} is a folder", "Name either source files or one project folder.")
        if path.suffix not in (*_COMPILED, *_LINKED, *_HEADERS):
            raise UsageError(
                f"{path} is not a C++, C or CUDA source, an object or a library",
                "The program's own arguments go after --, as in `torchsmith run main.cpp -- data.csv`.",
            )
    sources = list(dict.fromkeys(absolute(path) for path in paths if path.suffix not in _HEADERS))
    if not sources:
        raise UsageError("only headers were named", "Name the source file that has main().")
    return sources


def plan_loose(sources: Sequence[Path], setup: Setup, options: BuildOptions) -> LoosePlan:
    cuda = None
    if any(source.suffix == ".cu" for source in sources):
        setup, cuda = with_cuda(setup)
    name = next((source for source in sources if source.stem == "main"), sources[0]).stem
    compile_flags, link_flags = _user_flags(options)
    identity = (list(map(str, sources)), setup.identity, compile_flags)
    folder = build_folder(sources[0].parent, name, identity, link_flags, [extra.root for extra in setup.recipe.extras])
    files: dict[Path, str] = {}
    edges, inputs = [], []
    for index, source in enumerate(sources):
        if source.suffix in _LINKED:
            inputs.append(source)
            continue
        inputs.append(Path("objects", f"{index}.o"))
        flags = compile_flags
        if (text := _as_utf8(source)) is not None:
            flags = [*flags, f"-I{source.parent}"]
            files[source := folder / "utf-8" / str(index) / source.name] = text
        words = [*_compiler_for(source, flags, setup, cuda), "-MD", "-MF", f"{inputs[-1]}.d", "-c", str(source)]
        edges.append(
            _edge("compile", inputs[-1], [source], [*words, "-o", str(inputs[-1])], f"Compiling {source.name}")
        )
    program = Path("bin", name)
    shared_dirs = [path.parent for path in sources if path.suffix in (".so", ".dylib")]
    link = [*setup.wrapper(is_existing_project=False), *setup.toolchain.compiler.argv, *map(str, inputs)]
    link += ["-o", str(program), *link_flags, *gnu.link_flags(setup.recipe)]
    link += gnu.rpath_flags(dict.fromkeys([*map(absolute, options.library_dirs), *shared_dirs]))
    edges.append(_edge("link", program, [*inputs, *_named_libraries(options)], link, f"Linking {name}"))
    files[folder / "build.ninja"] = "".join([_RULES, *edges])
    return LoosePlan(BuildPlan(folder, files, (ninja_command(folder, options.jobs),)), folder / program)


def build_loose(plan: LoosePlan, reporter: Reporter) -> None:
    with locked(plan.build.folder, "another build of this program", reporter):
        write_files(plan.build)
        failure = BuildFailedError(f"could not build {plan.program.name}")
        run_tool(plan.build.commands[0], f"Building {plan.program.name}", failure, reporter)


def check_output(output: Path, program: Path) -> Path:
    output = absolute(output / program.name if output.is_dir() else output)
    if output.suffix in (*_COMPILED, *_HEADERS):
        raise UsageError(f"-o would overwrite the source file {output}", "-o takes the program's name.")
    return output


def deliver(program: Path, output: Path) -> None:
    """Copies the program out of the cache. A copy that is running goes on undisturbed."""
    if stamp([program]) != stamp([output]):
        output.parent.mkdir(parents=True, exist_ok=True)
        Path(shutil.copy2(program, draft_of(output))).replace(output)


def _user_flags(options: BuildOptions) -> tuple[list[str], list[str]]:
    """For compiling and for linking. Flags such as -fopenmp and -fsanitize are needed by both."""
    both = [*(["-O3"] if options.release else []), *(["-g"] if options.debug_info else [])]
    both += [*_variable_words("CXXFLAGS"), *options.flags]
    compiling = [*(flag for flag in both if not flag.startswith("-Wl,")), *(["-DNDEBUG"] if options.release else [])]
    compiling += [*(f"-D{define}" for define in options.defines), *(f"-I{absolute(p)}" for p in options.include_dirs)]
    linking = [*both, *_variable_words("LDFLAGS"), *(f"-L{absolute(folder)}" for folder in options.library_dirs)]
    return compiling, [*linking, *(f"-l{name}" for name in options.libraries)]


def _variable_words(name: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(name, ""))
    except ValueError as error:
        raise UsageError(f"{name} cannot be split into words: {error}", f"Mend the quotes in {name}.") from None


def _compiler_for(source: Path, flags: list[str], setup: Setup, cuda: CudaToolchain | None) -> list[str]:
    compiler = setup.toolchain.compiler
    if cuda and source.suffix == ".cu":
        own = ("-D", "-I", "-O", "-g")
        flags = [flag if flag.startswith(own) else f"-Xcompiler={flag}" for flag in flags if "-std=" not in flag]
        return [str(cuda.nvcc), *gnu.nvcc_flags(setup.recipe, cuda), *flags]
    if source.suffix == ".c":
        return [*compiler.argv, *(flag for flag in flags if not flag.startswith("-std=")), "-x", "c"]
    return [*setup.wrapper(is_existing_project=False), *compiler.argv, *gnu.compile_flags(setup.recipe), *flags]


def _as_utf8(source: Path) -> str | None:
    """PowerShell saves UTF-16, which GCC and Clang cannot read."""
    with source.open("rb") as stream:
        if stream.read(2) not in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return None
    return f"#line 1 {json.dumps(str(source), ensure_ascii=False)}\n{read_text(source)}"


def _named_libraries(options: BuildOptions) -> list[Path]:
    """The user's own libraries, so that a change to one links the program again."""
    names = [f"lib{name}{suffix}" for name in options.libraries for suffix in (".a", ".so")]
    return [path for folder in options.library_dirs for name in names if (path := absolute(folder / name)).is_file()]


def _edge(rule: str, output: Path, inputs: Sequence[Path], words: Sequence[str], label: str) -> str:
    return (
        f"build {ninja_path(output)}: {rule} {' '.join(map(ninja_path, inputs))}\n"
        f"  words = {ninja_value(join_words(words))}\n  label = {ninja_value(label)}\n"
    )
