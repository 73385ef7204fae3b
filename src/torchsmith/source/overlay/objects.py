"""An object file as functions and variables that refer to each other. Each must have a section of its own."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from torchsmith.binary.elf_tables import EM_X86_64, SHF_EXECINSTR, SHF_WRITE
from torchsmith.binary.rewrite import objects as elf
from torchsmith.binary.rewrite.pieces import is_shared_name
from torchsmith.system.home import stamp

_WITNESS = "__cyg_profile_func_enter"
_COMPILERS_INITIALISERS = ("_GLOBAL__sub_I", "_Z41__static_initialization", "__cxx_global_var_init")


class Node:
    """A function, a variable, a nameless constant, or a name that the object only uses."""

    def __init__(self, name: str = "", content: bytes | None = None) -> None:
        self.name, self.content = name, content
        self.references: list[tuple[int, int, Node]] = []
        """Where each is, how far into its target it points, and that target."""
        self.binding = elf.GLOBAL if content is None else elf.LOCAL
        self.is_function = self.is_variable = self.is_visible = False
        self.is_prebuilt = False
        """It is prebuilt code's own copy of something static."""
        self.group = 0
        """The linker keeps or drops the nodes of one COMDAT group together."""

    @property
    def targets(self) -> list["Node"]:
        return [target for _, _, target in self.references]

    @property
    def is_initialiser(self) -> bool:
        """Code that the compiler wrote to construct a file's variables."""
        return self.name.startswith(_COMPILERS_INITIALISERS)

    @property
    def is_instrumented(self) -> bool:
        return any(one.name == _WITNESS for one in self.targets)

    @property
    def is_from_a_header(self) -> bool:
        """Known only with GCC, which instruments no function of the headers."""
        return self.binding >= elf.WEAK and self.is_function and not self.is_instrumented


def reached_from(starts: Iterable[Node], stops_at: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    reached = set(pending := list(starts))
    for node in pending:
        for target in node.targets:
            if target not in reached and not stops_at(target):
                reached.add(target)
                pending.append(target)
    return reached


class Object:
    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        self._sections, self._symbols = elf.read_sections(data), elf.read_symbols(data)
        self._is_x86 = data[18] == EM_X86_64
        self._undefined: dict[bytes, Node] = {}
        self._cut()
        self.defined: dict[str, Node] = {}
        for symbol in self._symbols:
            if symbol.section in self._nodes and is_shared_name(symbol.name):
                self._at(symbol.section, symbol.value)[0].is_prebuilt = True
            # ARM marks code and data with $x and $d.
            elif symbol.section in self._nodes and symbol.name and not symbol.name.startswith((b".L", b"$")):
                node = self.defined[symbol.name.decode("latin-1")] = self._at(symbol.section, symbol.value)[0]
                if not node.name or (symbol.binding and not node.binding):
                    node.name, node.binding = symbol.name.decode("latin-1"), symbol.binding
                    node.is_visible = bool(symbol.binding) and symbol.visibility & 3 != elf.HIDDEN
        self.nodes = [node for nodes in self._nodes.values() for node in nodes]
        self.initialisers: list[Node] = []
        """The functions that run as the library loads."""
        for index, section in enumerate(self._sections):
            self._link(index, section)
        self.undefined = [node.name for node in self._undefined.values()]

    def _cut(self) -> None:
        """Nameless constants share sections. Each is taken to end where the next that is used begins."""
        owned = {one.section for one in self._symbols if one.size and not one.name.startswith(b".L")}
        starts: dict[int, set[int]] = defaultdict(lambda: {0})
        for section in filter(lambda one: one.flags & elf.ALLOCATED, self._sections):
            for index, offset in (self._place(one, section) for one in section.relocations):
                if index not in owned:
                    starts[index].add(max(offset, 0))
        groups = {
            member: index
            for index, section in enumerate(self._sections)
            if section.type == elf.GROUP
            for member in elf.members_of(section)
        }
        self._starts: dict[int, list[int]] = {}
        self._nodes: dict[int, list[Node]] = {}
        for index, section in enumerate(self._sections):
            if section.flags & elf.ALLOCATED and section.name != b".eh_frame":
                self._starts[index] = sorted(starts[index])
                ends = pairwise([*self._starts[index], None])
                # Padding depends on what comes next.
                pieces = [section.content[start:end].rstrip(b"\0") for start, end in ends]
                self._nodes[index] = [Node(content=piece) for piece in pieces]
                for node in self._nodes[index]:
                    node.is_function, node.group = bool(section.flags & SHF_EXECINSTR), groups.get(index, 0)
                    is_constant = section.name.startswith(b".data.rel.ro") or b"DW.ref." in section.name
                    node.is_variable = bool(section.flags & SHF_WRITE) and index in owned and not is_constant

    def _place(self, relocation: elf.Relocation, section: elf.Section) -> tuple[int, int]:
        symbol = self._symbols[relocation.symbol]
        # An x86 instruction counts from its own end.
        bias = 4 if self._is_x86 and section.flags & SHF_EXECINSTR else 0
        return symbol.section, symbol.value + relocation.addend + bias

    def _at(self, section: int, offset: int) -> tuple[Node, int]:
        index = max(bisect_right(self._starts[section], offset) - 1, 0)
        return self._nodes[section][index], offset - self._starts[section][index]

    def _targets(self, section: elf.Section) -> Iterator[tuple[int, int, Node]]:
        for relocation in sorted(section.relocations):
            index, offset = self._place(relocation, section)
            if index in self._nodes:
                target, offset = self._at(index, offset)
            else:
                name = self._symbols[relocation.symbol].name
                target = self._undefined.setdefault(name, Node(name.decode("latin-1")))
            yield relocation.offset, offset, target

    def _link(self, index: int, section: elf.Section) -> None:
        if section.type == elf.INIT_ARRAY:
            self.initialisers += [target for _, _, target in self._targets(section)]
        elif section.name == b".eh_frame":
            # Only here is a function tied to its table of what it catches.
            for (_, _, function), (_, _, table) in pairwise(self._targets(section)):
                if function.is_function and table.content is not None and not (table.is_function or table.binding):
                    function.references.append((-1, 0, table))
        elif index in self._nodes:
            for at, offset, target in self._targets(section):
                node, inside = self._at(index, at)
                node.references.append((inside, offset, target))


def read_object(path: Path) -> Object:
    return _read(path, stamp([path]))


@lru_cache(32)
def _read(path: Path, _state: str) -> Object:
    return Object(path)
