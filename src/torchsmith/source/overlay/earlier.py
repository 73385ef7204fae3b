"""Compiles the edited files as they were in the SDK too, and refuses an edit whose old version would stay in use."""

from collections.abc import Sequence
from functools import cache

import msgspec

from torchsmith.accelerate.flags import optimises
from torchsmith.binary.library import exported_names
from torchsmith.binary.names import demangled
from torchsmith.sdk.model import Sdk
from torchsmith.source.checkout.describe import Checkout
from torchsmith.source.checkout.submodules import ask_git
from torchsmith.source.overlay.callers import Library
from torchsmith.source.overlay.compiling import Compiles
from torchsmith.source.overlay.limits import OR_FULL_BUILD, Refused
from torchsmith.source.overlay.macros import BuildFacts
from torchsmith.source.overlay.objects import Object, read_object
from torchsmith.source.overlay.reach import KERNEL
from torchsmith.source.overlay.stale import Comparison, Fault, Stale, Versions
from torchsmith.source.overlay.units import Unit
from torchsmith.system.files import digest, write_if_changed
from torchsmith.system.process import capture
from torchsmith.system.text import listed
from torchsmith.toolchain.command import args_of, parse_command_line

_CHANGES_CODE = ("-O", "-g", "-fsanitize", "-fno-sanitize")
_PLAIN = ("-O0", "-g0", "-fno-sanitize=all")
_CAUSES: dict[Fault, str] = {
    "deleted": "{file} no longer defines {what} for other files, which would still use the SDK's copy",
    "unexported": "{file} no longer exports {what}, so the SDK's copy would still be used",
    "registered": "{file} removes or changes the registration {what}, which the SDK would still carry out",
    "changed": "the edit to {file} changes {what}, which the SDK does not export and its other files use",
    "constructed": "{file} constructs its variables differently, and the SDK's {what} would use the old ones",
    "uncompared": "{file} defines {what}, which the SDK does not export, so its other files would still use their own",
    "stripped": "the SDK's symbols were stripped, so nothing shows whether it would use its own {what} of {file}",
}


class Earlier:
    def __init__(self, units: Sequence[Unit], checkout: Checkout | None, base: str | None) -> None:
        """`units` include those of deleted files. `base` is the SDK's commit."""
        self._units = units
        self._old: dict[Unit, Unit] = {}
        for unit in units if checkout and base else ():
            assert checkout
            shown = capture(["git", "-C", checkout.root, "cat-file", "--filters", f"{base}:./{unit.name}"])
            if shown.status == 0:
                is_edited = not unit.source.is_file() or unit.source.read_bytes() != shown.stdout
                self._old[unit] = _with_text(unit, shown.stdout) if is_edited else unit
            elif ask_git(checkout.root, "ls-tree", str(base), "--", unit.name):
                # A partial clone downloads a file when it is first needed.
                raise Refused(
                    f"git cannot read the SDK's version of {unit.name}: {shown.messages.strip()}",
                    f"Check that `git show {base}:{unit.name}` works. {OR_FULL_BUILD}",
                )

    @property
    def units(self) -> list[Unit]:
        """To be compiled along with the overlay's."""
        return [old for unit, old in self._old.items() if old is not unit]

    def refuse_stale(self, sdk: Sdk, facts: BuildFacts, compiled: dict[Unit, Unit], compiles: Compiles) -> Comparison:
        """`compiled` has the overlay's units and these."""
        for unit, old in self._old.items():
            if not compiled[old].output.is_file():
                if not unit.source.is_file():
                    raise Refused(f"{unit.name} was deleted, and an overlay can only replace code")
                raise Refused(
                    f"the SDK's version of {unit.name} does not compile, so nothing shows what you removed or changed",
                    f"-v shows the compiler's messages, and --compiler or -I may help. {OR_FULL_BUILD}",
                )
        exported = frozenset().union(*(exported_names(sdk.libraries[name]) for name in ("c10", "torch_cpu")))
        # A file that was not edited must be the very same object on both sides.
        library_of, read = cache(lambda name: Library(sdk.libraries[name])), cache(read_object)

        def compared(objects: dict[Unit, Unit]) -> Comparison:
            def object_of(unit: Unit | None) -> Object | None:
                return read(objects[unit].output) if unit in objects else None

            libraries = (library_of("c10" if unit.name.startswith("c10/") else "torch_cpu") for unit in self._units)
            pairs = zip(self._units, libraries, strict=True)
            files = [Versions(unit.name, object_of(self._old.get(unit)), object_of(unit), one) for unit, one in pairs]
            return Comparison(files, exported, inlines_exports=facts.inlines_exports)

        edited = [unit for unit in self._units if self._old.get(unit) is not unit and unit in compiled]
        # The overlay's own objects clear most edits, unless the optimiser has merged their functions.
        if not (self.units and any(optimises(unit.command) for unit in self._units)):
            first = compared(compiled)
            faults = list(first.stale())
            # Those that do not depend on where the code stands need no second look.
            _refuse([one for one in faults if one.fault in ("deleted", "unexported")])
            if not self.units:
                _refuse(faults)
            if not faults:
                return first
        plain = {unit: _plain(unit) for unit in [*edited, *self.units]}
        again = compiles.run(list(plain.values()), "Comparing")
        if all(one.output.is_file() for one in again.values()):
            compiled = compiled | {unit: again[one] for unit, one in plain.items()}
        second = compared(compiled)
        _refuse(list(second.stale()))
        return second


def _plain(unit: Unit) -> Unit:
    """By leaving flags out, so that it shares an unoptimised unit's compiled headers."""
    flags = [one for one in parse_command_line(unit.flags).arguments if not one.option.startswith(_CHANGES_CODE)]
    # Those that are part of the compiler's name, as in CXX="g++ -O2", can only be overruled.
    overruled = _PLAIN if any(arg.startswith(_CHANGES_CODE) for arg in unit.compiler.argv) else ()
    return msgspec.structs.replace(unit, flags=(*args_of(flags), *overruled), has_places=False)


def _with_text(unit: Unit, text: bytes) -> Unit:
    copy = unit.folder / "earlier" / digest(unit.name) / unit.source.name
    write_if_changed(copy, text)
    return msgspec.structs.replace(unit, earlier=copy)


def _refuse(stale: Sequence[Stale]) -> None:
    for file, _, fault in sorted(stale, key=lambda one: list(_CAUSES).index(one.fault))[:1]:
        names = (demangled(one.symbol) for one in stale if (one.file, one.fault) == (file, fault))
        titles = (f"the kernel of {kernel[1]}" if (kernel := KERNEL.fullmatch(name)) else name for name in names)
        raise Refused(_CAUSES[fault].format(file=file, what=listed(sorted(set(titles)))))
