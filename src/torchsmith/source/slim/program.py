"""Finds the operators that programs use, and makes each program into one executable with those alone."""

import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import msgspec

from torchsmith.binary.library import read_symbols
from torchsmith.build.engine import Built
from torchsmith.build.runner import run_tool
from torchsmith.diagnose.files import aoti
from torchsmith.diagnose.sdks import TORCH_LIBRARY
from torchsmith.launch.hooks.building import hook_for
from torchsmith.source.building.builder import Builder
from torchsmith.source.building.install import stage_sdk
from torchsmith.source.slim.linking import Around, libtorch_inputs, link_again
from torchsmith.source.slim.registrations import compile_registrations
from torchsmith.system.errors import BuildFailedError, TorchsmithError
from torchsmith.system.files import remove_tree
from torchsmith.system.home import load_record, save_record, stamp
from torchsmith.system.process import Command
from torchsmith.system.report import Reporter
from torchsmith.toolchain.bundled import lld_for


class PackageNeeds(msgspec.Struct, frozen=True):
    """What the libraries in .pt2 packages expect of libtorch."""

    symbols: frozenset[str]
    libraries: frozenset[str]


def whole_sdk(builder: Builder) -> Path:
    """Has every operator. It stays out of the store, where another build might choose it."""
    builder.build(builder.record.installed_targets)
    tree = builder.tree
    # No library is built again for a header that only programs include.
    headers = (path for name in ("aten", "c10", "torch") for path in (tree.checkout.root / name).rglob("*.h"))
    files = sorted([*tree.folder.glob("lib/*.so"), *headers, tree.install_prefix / "build-version"])
    if load_record(record := tree.own / "staged.json", str) != stamp(files):
        stage_sdk(builder.plan, builder.reporter)
        save_record(record, stamp(files))
    return tree.install_prefix


def operators_used(
    built: Built, run: Callable[[Path], object], reporter: Reporter, plugins: Collection[str] = ()
) -> set[str]:
    """`run` gets a copy of the program that is alone in its folder, and may put these libraries there."""
    setup, (program,) = built.setup, built.programs.values()
    hook = hook_for("list_operators", setup.recipe, setup.toolchain.compiler, reporter, is_library=False)
    if hook is None:
        raise TorchsmithError("the program's operators cannot be listed", "Add -v to see the compiler's message.")
    with tempfile.TemporaryDirectory(prefix="torchsmith-", ignore_cleanup_errors=True) as folder:
        # First, so that it also sees the program's static constructors.
        first = [str(hook)]
        # As in a bundle, dlopen finds such a library by its bare name.
        for inner in sorted({Path(plugin).parent for plugin in plugins}):
            first += ["-Xlinker", f"-rpath=$ORIGIN/{inner}"]
        link_again(built.plan.folder, program, copy := Path(folder, program.name), Around(first), None, reporter)
        run(copy)
        listing = copy.with_name(f"{copy.name}.operators")
        # Autograd and the program itself also record labels there, which may be any text.
        names = re.findall(rb"(?m)^\w+::\w+$", listing.read_bytes()) if listing.is_file() else []
        return {name.decode() for name in names}


def needs_of(packages: Sequence[Path]) -> PackageNeeds:
    symbols: set[str] = set()
    libraries: set[str] = set()
    for path in packages:
        with aoti.unpacked(path) as package:
            for library in package.libraries:
                symbols.update(one.name for one in read_symbols(library.path).wanted if not one.version)
                libraries.update(filter(TORCH_LIBRARY.fullmatch, library.needed))
    return PackageNeeds(frozenset(symbols), frozenset(libraries))


def slim_libtorch(builder: Builder, operators: Collection[str]) -> Around:
    replacements, own = compile_registrations(builder, operators)
    first, last = libtorch_inputs(builder.tree.folder, replacements, operators)
    return Around([*first, *map(str, own)], last)


def link_slim(built: Built, libtorch: Around, needs: PackageNeeds, reporter: Reporter) -> Path:
    """Its link map lies beside it, with the suffix .map."""
    compiler, (program,) = built.setup.toolchain.with_gcc().compiler, built.programs.values()
    remove_tree(folder := built.plan.folder / "torchsmith-slim")
    (folder / "lib").mkdir(parents=True)
    # GNU ld would keep a shared library that only dropped code calls.
    flags = [*(f"-B{lld.parent}" for lld in filter(None, [lld_for(compiler)])), "-fuse-ld=lld"]
    flags += ["-Wl,--gc-sections,--icf=safe,-O2", "-Xlinker", f"-Map={folder / program.name}.map"]
    flags += [f"-Wl,--undefined={name},--export-dynamic-symbol={name}" for name in sorted(needs.symbols)]
    # A package's library loads only if libraries of these names exist. It then finds their symbols in the program.
    for name in sorted(needs.libraries):
        empty = ("-shared", "-nostdlib", f"-Wl,-soname,{name}", "-xc", "/dev/null", "-o", str(folder / "lib" / name))
        failure = BuildFailedError(f"an empty {name} could not be linked")
        run_tool(Command((*compiler.argv, *empty)), f"Linking {name}", failure, reporter)
        flags += ["-Wl,--push-state,--no-as-needed", str(folder / "lib" / name), "-Wl,--pop-state"]
    flags += ["-Wl,-rpath,$ORIGIN/lib"] if needs.libraries else []
    sdk, more = built.setup.recipe.sdk.library_dir, Around([*flags, *libtorch.first], libtorch.last)
    link_again(built.plan.folder, program, folder / program.name, more, sdk, reporter)
    return folder / program.name
