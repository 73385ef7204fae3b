"""Finds a declaration of the program's that could change what a library's own code means.

Compiled headers hold templates that were instantiated before the program's first line was read. That is the same
program unless it adds an overload or a specialisation which those instantiations would have picked. One that needs a
type of the program's own cannot be picked, since the headers know no such type.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec

from torchsmith.accelerate.headers.declarations import Declaration, declarations_in, qualifiers_of, tokens_in
from torchsmith.accelerate.headers.preprocessed import Segment
from torchsmith.accelerate.headers.scan import HeaderScan
from torchsmith.system.files import digest, sha256_of_bytes
from torchsmith.system.home import remembered

_CLASS_KEYS = ("struct", "class", "union", "enum")
# The C++ standard lets its library look up no other names in the namespaces of a call's arguments.
_CUSTOMISATION_POINTS = {
    *("operator", "swap", "iter_swap", "iter_move", "begin", "end", "rbegin", "rend", "size"),
    *("make_error_code", "make_error_condition", "from_stream"),
}


class OwnNames(msgspec.Struct):
    """What the code outside the libraries has declared so far."""

    types: set[str] = set()
    global_types: set[str] = set()
    templates: set[str] = set()
    aliases_of_global_types: set[str] = set()
    reachable_if_global: set[str] = set()
    """Functions in its own namespaces, which a using-declaration may bring to global scope."""


def outside_libraries(segments: Iterable[Segment], scan: HeaderScan, libraries: tuple[str, ...]) -> list[Segment]:
    """The text that is neither torch's nor the standard library's. `libraries` has what their paths begin with."""
    held = set(scan.files)
    files = (one for one in segments if one.is_file and one.has_code and one.path not in held)
    return [one for one in files if not one.path.startswith(libraries)]


def split_off_system_headers(segments: Sequence[Segment]) -> tuple[bytes, bytes]:
    """Their text, which seldom changes, and the rest. One that is included inside braces stays in its place."""
    system, own, depth = [], [], 0
    for segment in segments:
        if segment.is_system and depth == 0:
            system.append(segment.code)
        else:
            own.append(code := segment.code)
            depth += code.count(b"{") - code.count(b"}")
    return b"\n".join(system), b"\n".join(own)


def reaching_declaration(segments: Sequence[Segment], scan: HeaderScan) -> str:
    """The name of the first one in these segments, or an empty string."""
    system, own = split_off_system_headers(segments)

    def judge(text: bytes, names: OwnNames) -> tuple[str, OwnNames]:
        return next(Reader(text.decode(errors="replace"), scan, names).reaching(), ""), names

    found, names = "", OwnNames()
    if system:
        key = digest(sha256_of_bytes(system), scan.files_stamp)
        found, names = remembered("overloads", key, tuple[str, OwnNames], lambda: judge(system, OwnNames()))
    return found or judge(own, names)[0]


def library_prefixes(torch: tuple[str, ...], include_dirs: Sequence[str]) -> tuple[str, ...]:
    """Of torch's headers, the C++ standard library's, and the compiler's own."""
    own = (Path(one) for one in include_dirs if "c++" in Path(one).parts or Path(one, "stdatomic.h").is_file())
    return (*torch, *(str(folder / "_")[:-1] for folder in own))


class Reader:
    def __init__(self, text: str, scan: HeaderScan, names: OwnNames) -> None:
        self.text, self.scan, self.scope, self.names = text, scan, scan.scope, names
        self.declarations = list(declarations_in(text))
        for declaration in self.declarations:
            self._note_names(declaration)

    def reaching(self) -> Iterator[str]:
        for declaration in self.declarations:
            if not declaration.is_in_class and (name := self._reaching_name(declaration)):
                yield "an operator" if name == "operator" else name

    def all_spellings(self, declaration: Declaration) -> list[str]:
        """With those in brackets."""
        return tokens_in(self.text, declaration.tokens[0].start, declaration.tokens[-1].end)

    def parameter_spellings(self, function: Declaration) -> list[str]:
        parameters = function.tokens[function.parameters]
        return tokens_in(self.text, parameters.start, parameters.end)

    def is_foreign_operator(self, declaration: Declaration) -> bool:
        """One outside any class, for types that are not the program's own."""
        is_free = declaration.kind == "function" and not declaration.is_in_class and not declaration.is_qualified
        return (
            is_free
            and declaration.name == "operator"
            and not self.needs_own_type(self.parameter_spellings(declaration))
        )

    def needs_own_type(self, spellings: Sequence[str]) -> bool:
        root = ""
        for previous, spelling in pairwise(["", *spellings]):
            if spelling != "::" and previous != "::":
                root = spelling
            if spelling in self.names.types and root not in self.scope.namespaces:
                is_unmistakable = (
                    spelling in self.names.global_types or root != spelling or not self.scan.reads([spelling])
                )
                if is_unmistakable:
                    return True
        return False

    def _note_names(self, declaration: Declaration) -> None:
        if not declaration.tokens:
            return
        spellings, names = declaration.spellings[declaration.first :], self.names
        is_primary = declaration.spellings[:2] == ["template", "<"] and not _is_specialisation(declaration)
        if is_primary and declaration.kind != "other":
            names.templates |= set() if self._is_in_a_library(declaration) else {declaration.name}
        defined = ""
        if declaration.kind == "class" and (is_primary or not declaration.first):
            # A library's class may be declared again, but not defined.
            defined = declaration.name if declaration.body or not self._is_in_a_library(declaration) else ""
        elif spellings[:1] == ["enum"]:
            defined = next((spelling for spelling in spellings if spelling not in _CLASS_KEYS), "")
        elif alias := _alias_name(spellings):
            meaning = [spelling for spelling in self.all_spellings(declaration) if spelling != alias]
            if self.needs_own_type(meaning) or "{" in spellings:
                defined = alias
            elif self._may_name_a_global_type(meaning):
                names.aliases_of_global_types.add(alias)
        if defined.isidentifier():
            names.types.add(defined)
            is_global = all(scope.kind != "class" for scope in declaration.scopes) and not declaration.namespace
            names.global_types |= {defined} if is_global else set()

    def _is_in_a_library(self, declaration: Declaration) -> bool:
        names = [scope.name for scope in declaration.scopes if scope.kind == "namespace"]
        if declaration.kind != "other":
            names += qualifiers_of(declaration)[:1]
        return bool(names) and names[0] in self.scope.namespaces and self.scope.inner_namespaces.issuperset(names)

    def _reaching_name(self, declaration: Declaration) -> str:
        spellings = declaration.spellings
        # A handler of a function-try-block looks like a function.
        if not spellings or spellings[:2] == ["extern", "template"] or spellings[0] == "catch":
            return ""
        if spellings[0] == "template" and spellings[1:2] != ["<"]:
            # Clang leaves out of an explicit instantiation the functions that prebuilt code has.
            is_own = self.names.templates.intersection(spellings) or self.needs_own_type(
                self.all_spellings(declaration)
            )
            return "" if is_own else "an explicit instantiation"
        is_in_a_library = self._is_in_a_library(declaration)
        if declaration.kind == "other":
            return self._reaching_other(declaration, is_in_a_library=is_in_a_library)
        name = declaration.name
        if _is_specialisation(declaration):
            is_librarys = is_in_a_library or not self.names.templates.intersection(spellings)
            return name if is_librarys and not self.needs_own_type(self.all_spellings(declaration)) else ""
        if self._completes_the_preamble(declaration, is_in_a_library=is_in_a_library):
            return name
        if declaration.kind == "class" or any(scope.name == '"C"' for scope in declaration.scopes):
            return ""
        if spellings[:2] == ["extern", '"C"'] or not self.scan.reads([name]):
            return ""
        parameters = self.parameter_spellings(declaration)
        if self.needs_own_type([*qualifiers_of(declaration), ",", *parameters]):
            return ""
        if is_in_a_library:
            return "" if self._is_found_by_no_lookup(declaration) else name
        if declaration.is_qualified or not self._takes_global_types(declaration, parameters):
            return ""
        self.names.reachable_if_global.add(name)
        # A namespace without a name is no place of argument-dependent lookup, but an inline one is.
        is_global = all(scope.is_inline for scope in declaration.scopes if scope.kind == "namespace")
        return name if is_global else ""

    def _completes_the_preamble(self, declaration: Declaration, *, is_in_a_library: bool) -> bool:
        """A class that prebuilt code knew only by name, or a second body for an inline function."""
        if not (self.scan.preamble and declaration.body):
            return False
        if declaration.kind == "class":
            return is_in_a_library and bool(self.scan.reads([declaration.name]))
        return not declaration.is_template and self.scan.preamble.may_define(declaration, self.text)

    def _is_found_by_no_lookup(self, function: Declaration) -> bool:
        """PyTorch's own files define what its headers declare. Prebuilt code calls such a function by its symbol."""
        is_made_on_demand = function.first or not {"inline", "constexpr"}.isdisjoint(function.spellings)
        if not self.scan.preamble or is_made_on_demand:
            return False
        is_looked_up = function.name in self.scan.preamble.calls or function.name in _CUSTOMISATION_POINTS
        return function.is_qualified or not is_looked_up

    def _reaching_other(self, declaration: Declaration, *, is_in_a_library: bool) -> str:
        """A using-declaration, or the specialisation of a variable template."""
        spellings = declaration.spellings[declaration.first :]
        if spellings[:1] == ["using"] and "=" not in spellings and "namespace" not in spellings:
            name = "operator" if "operator" in spellings else spellings[-1]
            if is_in_a_library and self.scan.reads([name]) and name not in self.names.types:
                return name if not self.scope.namespaces.intersection(spellings) else ""
            return name if not declaration.namespace and name in self.names.reachable_if_global else ""
        declarator = spellings[: spellings.index("=")] if "=" in spellings else spellings
        is_specialisation = declaration.first and "using" not in spellings and declarator[-1:] == [">"]
        is_librarys = is_in_a_library or self.scope.namespaces.intersection(declarator)
        if is_specialisation and is_librarys and not self.needs_own_type(declarator):
            return declarator[declarator.index("<") - 1] if "<" in declarator else "a template"
        return ""

    def _takes_global_types(self, function: Declaration, parameters: Sequence[str]) -> bool:
        """Whether it fits an argument such as a timespec, which leads a library's call to global scope."""
        if self._may_name_a_global_type(parameters):
            return True
        if function.name not in _CUSTOMISATION_POINTS:
            return False
        head = function.spellings[: function.first]
        any_type = {
            "auto",
            *(spelling for before, spelling in pairwise(head) if before in ("class", "typename", "...")),
        }
        depth = 0
        for spelling in parameters:
            depth += (spelling == "<") - (spelling == ">")
            if not depth and spelling in any_type:
                return True
        return False

    def _may_name_a_global_type(self, spellings: Sequence[str]) -> bool:
        types = {"decltype", "__typeof__", *self.names.aliases_of_global_types}
        return not (types.isdisjoint(spellings) and self.scope.types.isdisjoint(spellings))


def _alias_name(spellings: Sequence[str]) -> str:
    if spellings[:1] == ["using"] and spellings[2:3] == ["="]:
        return spellings[1]
    return spellings[-1] if "typedef" in spellings[:2] else ""


def _is_specialisation(declaration: Declaration) -> bool:
    if declaration.kind == "other":
        return False
    spellings, index = declaration.spellings, declaration.name_index
    is_partial = declaration.kind == "class" and index >= 0 and spellings[index + 1 : index + 2] == ["<"]
    return bool(declaration.first) and (spellings[:3] == ["template", "<", ">"] or is_partial)
