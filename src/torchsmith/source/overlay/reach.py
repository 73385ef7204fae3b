"""What an overlay replaces and what it cannot, from its objects' symbols and the SDK's."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.binary.library import elf_definitions, exported_names, read_symbols
from torchsmith.binary.names import demangled, short_name
from torchsmith.sdk.model import Sdk
from torchsmith.source.overlay.limits import Refused
from torchsmith.source.overlay.stale import Comparison
from torchsmith.source.overlay.units import Unit
from torchsmith.system.files import read_text

KERNEL = re.compile(r"at::native::DispatchStub<.*at::native::(?:\w+::)*(\w+?)(?:_DECLARE_DISPATCH_type)?>::[A-Z0-9]+")
_REGISTERING = re.compile(
    r"_ZN(5torch7LibraryC|3c1017RegisterOperators|5torch3jit16registerOperator)|aoti_torch_library_init"
)
# Tables of virtual functions, and type information.
_MADE_BY_THE_COMPILER = "_ZT"
_LARGEST_SCALAR = 8
_IN_EVERY_TABLE = {"_init", "_fini"}


class Reach(msgspec.Struct):
    """Of one file, with demangled names."""

    replaced: list[str] = []
    kernels: list[str] = []
    unreachable: list[str] = []
    """The SDK's other files call these directly, and so go on using the old copies of the file's variables."""


def reach_of(units: Sequence[Unit], sdk: Sdk, comparison: Comparison) -> dict[str, Reach]:
    libraries = [sdk.libraries[name] for name in ("c10", "torch_cpu")]
    exported = frozenset().union(*map(exported_names, libraries))
    reaches = {unit.name: Reach() for unit in units}
    for unit in units:
        if any(_REGISTERING.match(one.name) for one in read_symbols(unit.output).wanted):
            raise Refused(f"{unit.name} registers operators, which the SDK has registered already")
        _add(reaches[unit.name], unit, exported, libraries, unit.name in comparison.compared)
    for one in comparison.shared:
        if one.file in reaches:
            reaches[one.file].unreachable.append(demangled(one.function))
    for reach in reaches.values():
        for names in (reach.replaced, reach.kernels, reach.unreachable):
            names[:] = sorted(set(names))
    if not any(reach.replaced or reach.kernels for reach in reaches.values()):
        files = ", ".join(reaches) or "the edit"
        raise Refused(f"with this SDK's options, {files} defines no function or kernel that the SDK would call")
    return reaches


def _add(reach: Reach, unit: Unit, exported: frozenset[str], libraries: Sequence[Path], is_compared: bool) -> None:
    own = [one for one in elf_definitions(unit.output) if one.is_strong]
    hidden = {one.name for one in own if not (one.is_visible and one.name in exported)}
    hidden = {name for name in hidden if not name.startswith(_MADE_BY_THE_COMPILER)}
    for one in own:
        if one.name not in exported or not one.is_visible or one.name.startswith(_MADE_BY_THE_COMPILER):
            continue
        name = demangled(one.name)
        if one.is_function:
            reach.replaced.append(name)
        elif kernel := KERNEL.fullmatch(name):
            reach.kernels.append(kernel[1])
        # A dispatch stub is plain data. The SDK binds to the overlay's copy, so there is still only one.
        elif one.is_writable and one.size > _LARGEST_SCALAR and not _is_stub(name, unit):
            raise Refused(f"{unit.name} defines the object {name}, which it and the SDK would both construct")
    if is_compared:
        return
    known = _in_use(hidden, libraries)
    left = exported.difference(one.name for one in own)
    for name in sorted({one.name for one in own if one.is_function} - known - exported):
        _refuse_other_signature(short_name(demangled(name)), left, unit)


def _in_use(hidden: set[str], libraries: Sequence[Path]) -> set[str]:
    """One that the SDK's symbol table lacks is new. Without such a table, any may be in use."""
    if not hidden:
        return set()
    tables = [{one.name for one in elf_definitions(path, only=hidden | _IN_EVERY_TABLE)} for path in libraries]
    return hidden.intersection(set().union(*tables)) if all(table & _IN_EVERY_TABLE for table in tables) else hidden


def _refuse_other_signature(function: str, left: frozenset[str], unit: Unit) -> None:
    """`left` are the SDK's symbols that the file does not replace."""
    last = function.rpartition("::")[2]
    if any(short_name(demangled(name)) == function for name in left if f"{len(last)}{last}" in name):
        raise Refused(
            f"{unit.name} gives {function} parameters that the SDK does not know, which would call the old one"
        )


def _is_stub(name: str, unit: Unit) -> bool:
    return bool(re.search(rf"DEFINE_DISPATCH\(\s*{re.escape(name.rpartition('::')[2])}\s*\)", read_text(unit.source)))
