"""`bundle`: builds the program if need be, and works out what its target is like."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from torchsmith.binary.library import LOADABLE_FORMATS, format_of, read_binary
from torchsmith.binary.loader.model import Surroundings
from torchsmith.binary.loader.system import DEBUG_RUNTIME, VC_RUNTIME, ZLIB
from torchsmith.binary.loader.windows import in_any_case
from torchsmith.binary.model import Binary
from torchsmith.binary.versions import glibc_needed
from torchsmith.build import engine
from torchsmith.build.runner import BuildPlan
from torchsmith.build.setup import BuildOptions
from torchsmith.bundle import assembly, image
from torchsmith.bundle.archives import is_image, is_packed
from torchsmith.bundle.contents import Contents, Search, gather, included_files
from torchsmith.bundle.image_system import Base, with_system
from torchsmith.bundle.manifest import Entry, Manifest, Requirements
from torchsmith.bundle.placing import earlier_files, writable_folder_of
from torchsmith.bundle.policy import CXX_RUNTIME
from torchsmith.bundle.symbols import keep_symbols, plan_symbols
from torchsmith.bundle.verify import runner_of, verify, verify_image
from torchsmith.diagnose.finding import Finding
from torchsmith.diagnose.sdks import TORCH_LIBRARY
from torchsmith.launch.failure_report import explaining
from torchsmith.ops.documents import Document
from torchsmith.ops.slim import (
    Slimmed,
    SlimProgram,
    SlimRequest,
    refuse_second_libtorch,
    slim_program,
    would_build_libtorch,
)
from torchsmith.project.choice import choose_sdk
from torchsmith.project.settings import find_project
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import absolute
from torchsmith.system.home import sole_writer
from torchsmith.system.outputs import is_stream
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target, triple_of
from torchsmith.system.text import counted, listed
from torchsmith.toolchain.boards import Board
from torchsmith.toolchain.cross import USUAL_GLIBC
from torchsmith.toolchain.parts import Parts, glibc_versions
from torchsmith.toolchain.system import emulator_for

_LOADER_FOLDERS = ("/lib", "/usr/lib")


class BundleRequest(msgspec.Struct, frozen=True):
    output: Path
    program: str | None = None
    excluded: tuple[str, ...] = ()
    debug_symbols: Path | None = None
    verify: bool = False
    arguments: tuple[str, ...] = ()
    slim: SlimRequest | None = None


class Bundle(Document, kw_only=True):
    """`output` is null if a finding stopped it. The manifest's fields are absent then, and before a dry run's build."""

    output: Path | None
    program: str | msgspec.UnsetType = msgspec.UNSET
    target: str | msgspec.UnsetType = msgspec.UNSET
    requires: Requirements | msgspec.UnsetType = msgspec.UNSET
    files: tuple[Entry, ...] | msgspec.UnsetType = msgspec.UNSET
    findings: list[Finding]
    slim: Slimmed | msgspec.UnsetType = msgspec.UNSET


class Bundled(msgspec.Struct, frozen=True):
    manifest: Manifest | None
    """None after a dry run that would have to build first."""
    warnings: tuple[Finding, ...] = ()
    plan: BuildPlan | None = None
    """What that dry run would build."""
    slim: Slimmed | None = None

    def document(self, output: Path) -> Bundle:
        described = msgspec.structs.asdict(self.manifest) if self.manifest else {}
        described.pop("schema", None)
        return Bundle(output=output, **described, findings=list(self.warnings), slim=self.slim or msgspec.UNSET)


class _Destination(msgspec.Struct, frozen=True):
    """What is known of the machine that the bundle is for."""

    target: Target
    parts: Parts
    glibc: tuple[int, ...] = ()
    sysroot: Path | None = None

    def supply(self, name: str) -> Path | None:
        if VC_RUNTIME.fullmatch(name) and self.target.arch == "x86_64":
            return next(filter(Path.is_file, [in_any_case(self.parts.get("vc-runtime", "x86_64"), name)]), None)
        # A system that is known by its glibc alone may have any libstdc++.
        is_supplied = name == ZLIB or (name in CXX_RUNTIME and self.glibc)
        if is_supplied and not self.sysroot and glibc_versions(self.target.arch):
            return self.parts.get("zlib" if name == ZLIB else "gcc-runtime", self.target.arch) / "lib" / name
        return None

    def emulator(self, contents: Contents, cpu: str | None) -> Sequence[str]:
        """On the oldest system that is promised, or else on this machine's files for that processor."""
        debians = Path("/usr", triple_of(self.target))
        if self.sysroot or (not self.glibc and debians.is_dir()):
            return emulator_for(self.target, self.sysroot or debians, cpu)
        needed = glibc_needed(contents.binaries)
        wanted = self.glibc or max(USUAL_GLIBC, needed)
        fitting = [version for version in glibc_versions(self.target.arch) if version >= needed]
        root = self.parts.sysroot(max([wanted, *fitting[:1]]), self.target.arch)
        runtime = self.parts.get("gcc-runtime", self.target.arch) / "lib"
        return (*emulator_for(self.target, root, cpu), "-E", f"LD_LIBRARY_PATH={runtime}")


def bundle(paths: Sequence[Path], options: BuildOptions, request: BundleRequest, reporter: Reporter) -> Bundled:
    output = absolute(request.output)
    symbols = absolute(request.debug_symbols) if request.debug_symbols else None
    _check_places(output, symbols)
    if as_image := is_image(output):
        image.check_target(options.sdk.target)
    included = included_files(options.includes, [output, *filter(None, [symbols])])
    if request.slim and options.dry_run:
        return Bundled(None, plan=would_build_libtorch(request.slim, paths, options, request.program, reporter))
    program, built, slim = _program_of(paths, options, request, included, reporter)
    if program is None:
        return Bundled(None, plan=built.plan if built else None)
    options = _for_program(program, options)
    if as_image:
        image.check_target(program.target)
    destination = _destination_of(program.target, options, built, reporter)
    # Behind a link, a program may act by the name that it is called with.
    name = program.path.name if built else paths[0].name
    contents = _contents_of(program, name, included, destination, options, request, built, reporter)
    if slim:
        refuse_second_libtorch(contents)
    for item in contents.items:
        if item.source.resolve().is_relative_to(output.resolve()):
            raise UsageError(f"{item.source} lies in {output}, which is about to be replaced", "Give -o another name.")
    if as_image:
        base = Base(destination.parts, destination.sysroot, destination.glibc, bool(options.glibc))
        contents = with_system(contents, base)
    elif program.interpreter and not program.interpreter.startswith(_LOADER_FOLDERS):
        reporter.note(f"{name} starts only where its loader, {program.interpreter}, exists. Use the usual loader")
    board = options.sdk.board or Board()
    emulator = partial(destination.emulator, contents, board.qemu_cpu)
    runner = runner_of(program.target, emulator) if request.verify and not as_image else ()
    assembled = assembly.assemble(contents, board.cpu, reporter, slim.linked if slim else ())
    symbol_files = plan_symbols(assembled.copies, symbols) if symbols else {}
    if options.dry_run:
        return Bundled(assembled.manifest)

    def start(drafted: Path) -> None:
        if as_image:
            verify_image(drafted, request.arguments, assembled.manifest.requires, board.qemu_cpu, reporter)
            return
        verify(runner, drafted, request.arguments, reporter)
        reporter.note(f"{drafted.name} ran from an empty folder" + (f", in {Path(runner[0]).name}" if runner else ""))

    cpu = board.cpu or ""
    surroundings = Surroundings(destination.sysroot, glibc=destination.glibc, expected=contents.outside, cpu=cpu)
    with sole_writer(output.resolve(), reporter):
        warnings = assembly.deliver(assembled, output, surroundings, start if request.verify else None, reporter)
    if symbols:
        keep_symbols(symbol_files)
        reporter.note(f"put {counted(len(symbol_files), 'file')} of debug symbols into {request.debug_symbols}")
    return Bundled(assembled.manifest, tuple(warnings), slim=slim.report if slim else None)


def _check_places(output: Path, symbols: Path | None) -> None:
    """Before a build that may take minutes."""
    earlier_files(output)
    if not is_stream(output):
        writable_folder_of(output.resolve())
    if symbols:
        if symbols.is_file() or (is_packed(output) and symbols.is_relative_to(output)):
            raise UsageError(f"{symbols} is a file", "--debug-symbols takes a folder.")
        writable_folder_of(symbols)


def _program_of(
    paths: Sequence[Path], options: BuildOptions, request: BundleRequest, included: dict[str, Path], reporter: Reporter
) -> tuple[Binary | None, engine.Built | None, SlimProgram | None]:
    is_binary = [path.is_file() and format_of(path) in LOADABLE_FORMATS for path in paths]
    if len(paths) == 1 and is_binary[0]:
        binary = read_binary(paths[0].resolve(), options.sdk.target.arch if options.sdk.target else "")
        if binary.kind == "program" and request.slim:
            raise UsageError(f"{paths[0]} is linked already", "--slim needs its source files or its CMake project.")
        if binary.kind == "program":
            return binary, None, None
        if binary.kind == "library":
            raise UsageError(f"{paths[0]} is a library", "Name the program, and give the library to --include.")
    if any(is_binary[index] and read_binary(path).kind == "program" for index, path in enumerate(paths)):
        raise UsageError("a bundle has one program", "Name it alone, and give other files to --include.")
    options = msgspec.structs.replace(options, release=True, is_reproducible=True)
    with explaining(reporter):
        if request.slim:
            slim = slim_program(request.slim, paths, options, request.program, included, request.arguments, reporter)
            return read_binary(slim.path), slim.built, slim
        built = engine.build(paths, options, reporter, program=request.program, to_run=True)
    return None if options.dry_run else read_binary(next(iter(built.programs.values()))), built, None


def _for_program(program: Binary, options: BuildOptions) -> BuildOptions:
    if options.sdk.target and options.sdk.target != program.target:
        raise TorchsmithError(
            f"{program.path} is for {program.target}, not for {options.sdk.target}",
            "Leave out --target, or name its sources to have it built for that target.",
        )
    return options.for_target(program.target)


def _destination_of(
    target: Target, options: BuildOptions, built: engine.Built | None, reporter: Reporter
) -> _Destination:
    wanted, parts = options.system_request, options.parts(reporter)
    if built and (system := built.setup.toolchain.system):
        return _Destination(target, parts, system.glibc, system.root if system.is_whole else None)
    return _Destination(target, parts, wanted.known_glibc(), wanted.sysroot)


def _contents_of(
    program: Binary,
    name: str,
    included: dict[str, Path],
    destination: _Destination,
    options: BuildOptions,
    request: BundleRequest,
    built: engine.Built | None,
    reporter: Reporter,
) -> Contents:
    def gathered(sdk_folders: Sequence[Path]) -> Contents:
        folders = (*map(absolute, options.library_dirs), *sdk_folders)
        search = Search(folders, destination.sysroot, request.excluded, destination.supply, is_image(request.output))
        return gather(program, included, search, name)

    def chosen_sdk() -> Sequence[Path]:
        choice = choose_sdk(
            options.sdk, find_project(program.path.parent) or find_project(Path()), reporter, policy=options.policy
        )
        reporter.note(f"looking for its libraries in libtorch {choice.sdk.label} (from {choice.origin})")
        return choice.sdk.runtime_dirs

    if built or options.sdk.sdk:
        contents = gathered(built.setup.recipe.runtime_dirs if built else chosen_sdk())
    else:
        contents = gathered(())
        if any(TORCH_LIBRARY.fullmatch(Path(one.name).name) for one in contents.missing):
            contents = gathered(chosen_sdk())
    for absent in contents.missing[:1]:
        names = listed(one.name for one in contents.missing if one.importer == absent.importer)
        foreign = [f"{one.path} is for {one.target}" for one in absent.foreign]
        fix = "Name its folder with -L, or leave it to the target with --exclude."
        raise TorchsmithError(
            f"{absent.importer.name} needs {names}, and "
            + (absent.damage or next(iter(foreign), "that was not found in any folder that was searched")),
            "Build it with /MD: the debug runtime may not be passed on."
            if DEBUG_RUNTIME.fullmatch(absent.name)
            else fix,
        )
    return contents
