"""Links the overlay, with a way into each function that the SDK has and does not export."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchsmith.binary.elf import Definition
from torchsmith.binary.library import elf_definitions
from torchsmith.binary.names import demangled, short_name
from torchsmith.build.loose.commands import Commands
from torchsmith.build.setup import BuildOptions, Setup
from torchsmith.recipe.gnu import link_flags
from torchsmith.source.overlay.limits import Refused
from torchsmith.source.overlay.units import Unit
from torchsmith.system.errors import BuildFailedError
from torchsmith.system.files import digest, write_if_changed
from torchsmith.system.home import stamp
from torchsmith.system.process import Outcome, capture, join_args
from torchsmith.system.report import Reporter
from torchsmith.system.text import listed

_JUMPS = {
    "x86_64": "jmp *{slot}(%rip)",
    "aarch64": "adrp x16, {slot}\nldr x16, [x16, :lo12:{slot}]\nbr x16",
}


def link_overlay(units: Sequence[Unit], setup: Setup, options: BuildOptions, reporter: Reporter) -> Path:
    objects, witness = [unit.output for unit in units], Path(__file__).with_name("witness.c")
    folder = objects[0].parent
    overlay = folder / f"libtorchsmith-overlay-{digest(objects, stamp([*objects, witness]))}.so"
    if overlay.is_file():
        return overlay
    for earlier in folder.glob("*.so"):
        earlier.unlink()
    draft, flags = overlay.with_suffix(".draft"), Commands(setup, options, None).code_flags
    # Clang leaves a sanitizer's runtime to the program, so its names stay undefined.
    strict = [] if options.sanitizers and setup.toolchain.compiler.family == "clang" else ["-Wl,-z,defs"]

    def link(*more: Path) -> Outcome:
        argv = [*setup.toolchain.compiler.argv, "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(draft), *flags]
        argv += [*map(str, [*objects, *more]), "-x", "c", str(witness), "-x", "none", *strict, "-Wl,--no-demangle"]
        # BLAS and OpenMP must be the very copies that libtorch itself loads.
        argv += ["-Wl,--copy-dt-needed-entries", *link_flags(setup.recipe), "-Wl,--allow-shlib-undefined"]
        reporter.detail(join_args(argv))
        return capture(argv, {"LC_ALL": "C"})

    with reporter.step("Linking"):
        outcome = link()
        if wanted := set(
            re.findall(r"undefined reference to `([^']+)'|hidden symbol `([^']+)' isn't", outcome.messages)
        ):
            write_if_changed(folder / "hidden.s", _ways_in({one or other for one, other in wanted}, units, setup))
            outcome = link(folder / "hidden.s")
    if outcome.status:
        reporter.relay(outcome.stderr)
        raise BuildFailedError("the overlay does not link")
    return draft.replace(overlay)


def _ways_in(names: set[str], units: Sequence[Unit], setup: Setup) -> str:
    """The loader gives the address of an exported function, and the symbol table the distance from there."""
    sdk = setup.recipe.sdk
    library = sdk.libraries["c10" if all(unit.name.startswith("c10/") for unit in units) else "torch_cpu"]
    found: dict[str, list[Definition]] = {name: [] for name in sorted(names)}
    for one in elf_definitions(library, only=names):
        found[one.name].append(one)
    jump = _JUMPS.get(sdk.target.arch)
    if absent := [name for name, some in found.items() if len(some) != 1 or not some[0].is_function or not jump]:
        users = listed(unit.name for unit in units)
        what = listed([short_name(demangled(name)) for name in absent])
        raise Refused(f"{users} needs {what}, which the SDK lacks or keeps to itself")
    replaced = {one.name for unit in units for one in elf_definitions(unit.output)}
    exported = elf_definitions(library, dynamic=True)
    anchor = next(one for one in exported if one.is_function and one.is_strong and one.name not in replaced)
    lines = ['.section .note.GNU-stack,"",%progbits']
    for index, (name, (one,)) in enumerate(found.items()):
        lines += [".text", f".globl {name}", f".hidden {name}", f".type {name},%function", f"{name}:"]
        lines += [(jump or "").format(slot=f".Lslot{index}"), ".data", ".balign 8", f".Lslot{index}:"]
        lines.append(f".quad {anchor.name}{one.address - anchor.address:+}")
    return "\n".join([*lines, ""])
