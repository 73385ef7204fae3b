"""What a preamble's headers define and call, and so which declarations after them an outline would not notice."""

import re
from collections.abc import Sequence

import msgspec

from torchsmith.accelerate.headers.declarations import Declaration, declarations_in, qualifiers_of, tokens_in
from torchsmith.accelerate.headers.preprocessed import Segment
from torchsmith.accelerate.headers.scope import NOT_CODE, unqualified_calls

_PRAGMA_FOR_CODE = re.compile(
    rb"^#pragma (pack|STDC|scalar_storage_order|GCC (target|optimize|visibility|(push|pop)_options)).*", re.MULTILINE
)
_ANY_NUMBER = "?"


class PreambleScan(msgspec.Struct, frozen=True):
    calls: frozenset[str]
    """The names that may be looked up in the namespaces of a call's arguments."""
    definitions: frozenset[str]
    """Each function with a body, by its class or namespace, its name and its number of parameters."""
    lasting_pragma: str
    """One that would apply to the code after the headers. A precompiled header does not keep it."""

    def may_define(self, function: Declaration, text: str) -> bool:
        """An outline lacks the body, so the compiler would take a second one."""
        name, count = _signature(function, text)
        if count == _ANY_NUMBER:
            return any(one.startswith(name) for one in self.definitions)
        return not self.definitions.isdisjoint([name + count, name + _ANY_NUMBER])


def scan_preamble(segments: Sequence[Segment]) -> PreambleScan:
    text = b"\n".join(segment.code for segment in segments).decode(errors="replace")
    functions = [one for one in declarations_in(text) if one.kind == "function" and one.name_index >= 0]
    # A declaration looks like a call, so its name is left out.
    pieces, at = [], 0
    for name in (one.tokens[one.name_index] for one in functions):
        pieces.append(text[at : name.start])
        at = name.end
    code = NOT_CODE.sub(b"", "@".join([*pieces, text[at:]]).encode()).decode()
    definitions = ("".join(_signature(one, text)) for one in functions if one.body and not one.is_template)
    return PreambleScan(frozenset(unqualified_calls(code)), frozenset(definitions), _lasting_pragma(segments))


def _signature(function: Declaration, text: str) -> tuple[str, str]:
    """Without the types, which two declarations may spell in different ways."""
    named = (scope.name for scope in function.scopes if scope.kind != "linkage" and not scope.is_inline)
    owner = ["", *named, *qualifiers_of(function)][-1]
    parameters = function.tokens[function.parameters]
    spellings = tokens_in(text, parameters.start + 1, parameters.end - 1)
    count, depth = int(spellings not in ([], ["void"])), 0
    for spelling in spellings:
        depth += (spelling in "<([{") - (spelling in ">)]}")
        count += spelling == "," and not depth
    # A default argument may have a < that is no bracket.
    return f"{owner}::{function.name}/", _ANY_NUMBER if depth else str(count)


def _lasting_pragma(segments: Sequence[Segment]) -> str:
    pushed: list[bytes] = []
    for pragma in (found[0] for segment in segments for found in _PRAGMA_FOR_CODE.finditer(segment.text)):
        if b"push" in pragma:
            pushed.append(pragma)
        elif b"pop" in pragma:
            del pushed[-1:]
        elif not pushed:
            return pragma.decode(errors="replace")
    return pushed[0].decode(errors="replace") if pushed else ""
