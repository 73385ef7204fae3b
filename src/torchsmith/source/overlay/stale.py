"""What the SDK would go on using although an edit has changed or removed it, from the objects before and after."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from torchsmith.binary.names import demangled, short_name
from torchsmith.binary.rewrite.objects import GLOBAL, LOCAL
from torchsmith.diagnose.log.undefined import Undefined
from torchsmith.source.overlay.callers import Caller, Library
from torchsmith.source.overlay.objects import Node, Object, reached_from
from torchsmith.source.overlay.variables import Shared

Fault = Literal["deleted", "unexported", "changed", "registered", "constructed", "uncompared", "stripped"]


class Stale(NamedTuple):
    file: str
    symbol: str
    fault: Fault


class Versions(NamedTuple):
    """Of one file, for one instruction set. They are the same object if it was not edited."""

    file: str
    old: Object | None
    new: Object | None
    library: Library


class Comparison:
    def __init__(self, files: Sequence[Versions], exported: frozenset[str], *, inlines_exports: bool) -> None:
        self.files, self.exported, self._inlines_exports = files, exported, inlines_exports
        self._olds, self._news = [one.old for one in files if one.old], [one.new for one in files if one.new]
        # Code may have moved from one file to another.
        self._old_names, self._new_names = _strong_names(self._olds), _strong_names(self._news)
        self._equal: set[tuple[Node, Node]] = set()
        # The SDK has the earlier version of a file or, if there is none, perhaps this one.
        self._in_sdk = [version for one in files if (version := one.old or one.new)]
        self.shared: list[Shared] = []
        """`stale` fills it."""

    @property
    def compared(self) -> set[str]:
        """The files that have an earlier version, and those that code has moved into."""
        moved = (one for one in self.files if one.new and _strong_names([one.new]).keys() & self._old_names.keys())
        return {one.file for one in self.files if one.old} | {one.file for one in moved}

    def stale(self) -> Iterator[Stale]:
        for file in self.files:
            if file.old and file.old is not file.new:
                yield from (Stale(file.file, name, "registered") for name in self._lost_registrations(file.old))
                for name, fault in self._faults(file.old, file.new):
                    if (
                        name in self.exported
                        or file.old.defined[name].binding == GLOBAL
                        or not file.library.is_stripped
                    ):
                        yield from self._if_used(file, name, fault)
            if file.old:
                yield from self._with_variables(file, file.old)
            elif file.new:
                # What has moved into this new file was compared along with the file that it came from.
                for name in _strong_names([file.new]).keys() - self._old_names.keys() - self.exported:
                    yield from self._if_used(file, name, "uncompared")

    def _if_used(self, file: Versions, name: str, fault: Fault) -> Iterator[Stale]:
        if name in self.exported or self._is_used_elsewhere(name, file.library):
            yield Stale(file.file, name, fault)
        elif file.library.is_stripped:
            yield Stale(file.file, name, "stripped")

    def _faults(self, old: Object, new: Object | None) -> Iterator[tuple[str, Fault]]:
        used = {target.group for node in old.nodes for target in node.targets if target.group != node.group}
        for name, node in old.defined.items():
            # The compiler makes the weak functions that a file uses. One that it does not use was asked for.
            is_asked_for = node.binding > GLOBAL and node.is_function and node.group not in used
            versions = [*filter(None, [new]), *(self._news if node.binding == GLOBAL or is_asked_for else ())]
            namesakes = (one.defined[name] for one in versions if name in one.defined)
            after = next((one for one in namesakes if one.binding != LOCAL), None)
            if node.binding == LOCAL or (after and self._is_replaced(after)):
                continue
            if after is None:
                is_torchs = not node.is_from_a_header or (name in self.exported and Undefined(name).is_torchs)
                if node.binding == GLOBAL or (is_asked_for and is_torchs):
                    yield name, "deleted"
            elif name in self.exported and node.is_visible:
                yield name, "unexported"
            elif not self._is_same(node, after):
                yield name, "changed"

    def _is_replaced(self, node: Node) -> bool:
        return node.name in self.exported and (node.is_visible or node.content is None)

    def _is_known_by_name(self, node: Node) -> bool:
        may_be_inlined = self._inlines_exports and node.is_function
        return node.content is None or (self._is_replaced(node) and not may_be_inlined) or node.is_from_a_header

    def _is_same(self, old: Node, new: Node) -> bool:
        """With all that it refers to and that the overlay does not replace, whatever that is now called."""
        seen = set(pending := [(old, new)])
        for before, after in pending:
            before = self._old_names.get(before.name, before) if before.content is None else before
            after = self._new_names.get(after.name, after) if after.content is None else after
            if before.name == after.name and self._is_known_by_name(before) and self._is_known_by_name(after):
                continue
            places = [[reference[:2] for reference in one.references] for one in (before, after)]
            if before.content is None or before.content != after.content or places[0] != places[1]:
                return False
            pairs = set(zip(before.targets, after.targets, strict=True)) - seen - self._equal
            seen |= pairs
            pending += pairs
        self._equal |= seen
        return True

    def _is_used_elsewhere(self, name: str, library: Library) -> bool:
        seen = set(pending := [] if library.is_stripped else [name])
        for callee in pending:
            for caller in library.callers_of(callee):
                # The optimiser's copies are called name.cold or name.isra.0.
                stem = caller.name.partition(".")[0]
                node = next((old.defined[stem] for old in self._in_sdk if stem in old.defined), None)
                if node and node.binding > GLOBAL and stem not in self.exported:
                    # All files share one copy of an inline function.
                    pending += {caller.name} - seen
                    seen.add(caller.name)
                elif not (node and node.binding != LOCAL) and not self._is_own_local(caller):
                    return True
        return False

    def _is_own_local(self, caller: Caller) -> bool:
        """Compilers number lambdas differently, and two files may have one name."""
        is_in_file = any(caller.file.startswith(Path(one.file).name) for one in self.files)
        return is_in_file and short_name(demangled(caller.name.partition(".")[0])) in self._short_names

    @cached_property
    def _short_names(self) -> set[str]:
        return {short_name(demangled(name)) for old in self._in_sdk for name in old.defined}

    def _lost_registrations(self, old: Object) -> list[str]:
        """Objects that exist only for what their constructors tell libtorch. The SDK still constructs them."""
        code, steps = _start_of(old)
        now = Counter(step.name or step.content for new in self._news for step in _start_of(new)[1])
        lost = Counter(step.name or step.content for one in self._olds for step in _start_of(one)[1]) - now
        used = {target for node in old.nodes if node not in code for target in node.targets if target is not node}
        places = [at for at, one in enumerate(steps) if _is_own_variable(one) or one in old.initialisers]
        gone: set[Node] = set()
        if self._calls_torch(one for one in steps if one.name in lost):
            gone |= {steps[at] for at in places if steps[at].name not in now}
        if places and self._calls_torch(steps):
            # A text that is no longer passed, such as a key, was for the object that is constructed nearest to it.
            texts = (at for at, one in enumerate(steps) if not one.name and one.content in lost)
            gone |= {steps[min(places, key=lambda at: abs(at - text))] for text in texts}
        return sorted(one.name for one in gone - used)

    def _calls_torch(self, steps: Iterable[Node]) -> bool:
        calls = reached_from(one for one in steps if not one.is_variable)
        return any(Undefined(one.name).is_torchs for one in calls if one.content is None or self._is_replaced(one))

    def _with_variables(self, file: Versions, old: Object) -> Iterator[Stale]:
        """The SDK's code keeps its own copy of a variable that is not exported."""

        def variables(starts: Sequence[Node]) -> set[str]:
            reached = reached_from(starts, self._is_known_by_name)
            return {one.name for one in reached if one.is_variable and not self._is_known_by_name(one)}

        own = _strong_names([old]).keys()
        heirs = [file.new] if file.new else []
        heirs += [one.new for one in self.files if one.new and not one.old and own & one.new.defined.keys()]
        heirs = heirs or [one for one in self._news if own & one.defined.keys()]
        if not heirs:
            return
        new = heirs[0]
        shared = variables([one for one in _strong_names(heirs).values() if self._is_replaced(one)])
        starts = (old.initialisers, new.initialisers)
        is_same = old is new or (len(starts[0]) == len(starts[1]) and all(map(self._is_same, *starts)))
        before, after = ({one.name for one in _start_of(side)[1] if _is_own_variable(one)} for side in (old, new))
        # One function constructs all the variables, so a change to it may be to any that is in use.
        in_use = variables([one for one in old.nodes if one.binding == GLOBAL])
        suspects = set() if is_same else (before ^ after) | (before & in_use)
        for name, node in old.defined.items():
            read = variables([node]) if node.binding == GLOBAL and name not in self.exported else set()
            if read & suspects:
                yield from self._if_used(file, name, "changed" if read >= suspects else "constructed")
            if read & shared and (file.library.is_stripped or self._is_used_elsewhere(name, file.library)):
                self.shared += [Shared(file.file, variable, name) for variable in sorted(read & shared)]


def _strong_names(objects: Sequence[Object]) -> dict[str, Node]:
    return {name: node for one in objects for name, node in one.defined.items() if node.binding == GLOBAL}


def _is_own_variable(node: Node) -> bool:
    """Not that of <iostream>."""
    return node.is_variable and not node.name.startswith("_ZSt")


def _start_of(version: Object) -> tuple[set[Node], list[Node]]:
    """The code that the compiler wrote to construct a file's variables, and all that this or the loader refers to."""

    def is_users(node: Node) -> bool:
        return not node.is_initialiser

    code = reached_from((one for one in version.initialisers if not is_users(one)), is_users)
    # Without the tables of exceptions, and with one step where ARM takes two instructions.
    targets = (target for node in code for at, _, target in node.references if at >= 0)
    return code, [one for one, _ in groupby([*version.initialisers, *targets]) if is_users(one)]
