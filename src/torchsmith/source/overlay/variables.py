"""Variables that an overlay cannot make right. A run that used one is refused, and any other run is sound."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torchsmith.binary.names import demangled, short_name
from torchsmith.binary.rewrite.objects import WEAK
from torchsmith.source.overlay.limits import Refused
from torchsmith.source.overlay.objects import Node, Object, reached_from, read_object
from torchsmith.source.overlay.running import Witnessed
from torchsmith.source.overlay.units import Unit
from torchsmith.system.text import listed

# A static of a function is constructed at its first use, and so is never used too early.
_NEVER_TOO_EARLY = ("_ZZ", "_ZGV", "_ZSt")


class Shared(NamedTuple):
    """A variable of an edited file, and an old function of that file which the SDK still calls and which uses it."""

    file: str
    variable: str
    function: str


def refuse_shared(units: Sequence[Unit], shared: Sequence[Shared], ran: Mapping[str, list[str]] | None) -> None:
    """The overlay and the SDK each have a copy. `ran` is None if there is no run to show what is used."""
    for unit in units if shared else ():
        version = read_object(unit.output)
        variables = {version.defined[one.variable]: one.variable for one in shared if one.variable in version.defined}
        for user, variable in _uses(version, set(variables)):
            if ran is None or not user.is_function or demangled(user.name) in ran[unit.name]:
                old = listed(sorted({_title(one.function) for one in shared if one.variable == variables[variable]}))
                raise Refused(
                    f"{_title(user.name)} of {unit.name} uses its own copy of {demangled(variable.name)}, and the"
                    f" SDK's other files use the old copy through {old}, so the result cannot be trusted"
                )


def refuse_early_use(units: Sequence[Unit], seen: Witnessed) -> None:
    """libtorch's constructors run before the overlay's, whereas a full build may run the file's first."""
    for unit in (unit for unit in units if seen.ran_early[unit.name]):
        version = read_object(unit.output)
        reached = reached_from(version.initialisers)
        constructed = {one for one in reached if one.is_variable and not one.name.startswith(_NEVER_TOO_EARLY)}
        for user, variable in _uses(version, constructed):
            if demangled(user.name) in seen.ran_early[unit.name]:
                raise Refused(
                    f"libtorch called {_title(user.name)} as it started, before {demangled(variable.name)} of"
                    f" {unit.name} was constructed, so the result cannot be trusted"
                )


def _title(symbol: str) -> str:
    return short_name(demangled(symbol))


def _is_witnessed(node: Node) -> bool:
    """Not an inline function, nor one of the optimiser's copies, such as name.cold."""
    is_own = node.is_function and node.binding < WEAK and not node.is_initialiser
    return is_own and node.is_instrumented and "." not in node.name


def _uses(version: Object, variables: set[Node]) -> Iterator[tuple[Node, Node]]:
    """The functions whose calls are recorded, and the exported data, with each of those variables that they use."""
    for node in version.nodes:
        if _is_witnessed(node) or (node.is_visible and not node.is_function):
            used = reached_from([node], _is_witnessed) & variables
            yield from ((node, variable) for variable in sorted(used, key=lambda one: one.name))
