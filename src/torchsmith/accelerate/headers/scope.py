"""What an umbrella header declares at global scope, where a program's own names can meet it."""

import re
from collections.abc import Sequence

import msgspec

from torchsmith.accelerate.headers.preprocessed import Segment

NOT_CODE = re.compile(rb"""^#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)'""", re.MULTILINE)
_LINKAGE = re.compile(rb'extern\s*"C(?:\+\+)?"\s*\{')
_INNERMOST_BRACES = re.compile(rb"\{[^{}]*\}")
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
_FUNCTION = re.compile(r"\b(\w+)\s*\(")
_USED = re.compile(r"\busing\s+[\w:]*::(\w+)")
_FROM_STD = re.compile(r"\busing\s+std::(\w+)")
_CALL = re.compile(r"(?:(\.|->|[\w>]::)\s*|\b)([A-Za-z_]\w*)\s*(?=\()")


class GlobalScope(msgspec.Struct, frozen=True):
    namespaces: frozenset[str]
    inner_namespaces: frozenset[str]
    types: frozenset[str]
    """Classes and enumerations, and other names for them. These lead argument-dependent lookup to global scope."""
    functions: frozenset[str]
    overloads: dict[str, list[str]]
    """What a file adds to the functions of C, as <stdlib.h> adds std::abs. torch's own overloads need torch's types."""


def unqualified_calls(text: str) -> set[str]:
    """A declaration looks the same, and counts too."""
    return {name for before, name in _CALL.findall(text) if not before}


def global_scope_of(segments: Sequence[Segment]) -> GlobalScope:
    marked = b"".join(b"@%d@%s\n" % (number, segment.text) for number, segment in enumerate(segments))
    code = NOT_CODE.sub(b"", _LINKAGE.sub(b"{\0{\1", marked.replace(b"@#", b"@\n#")))
    namespaces = b" ".join(re.findall(rb"\bnamespace\s+([\w:]+)[^;{=]*\{", code)).decode()
    code = code.replace(b"{\0{\1", b"\2")
    # The block of an extern "C" has lost its opening brace. It is at global scope, so its closing one pairs with none.
    count = 1
    while count:
        code, count = _INNERMOST_BRACES.subn(b" ", code)
    text = code.decode(errors="replace")
    overloads: dict[str, set[str]] = {}
    pieces = re.split(r"@(\d+)@", text)
    for number, piece in zip(pieces[1::2], pieces[2::2], strict=True):
        overloads.setdefault(segments[int(number)].path, set()).update(_FROM_STD.findall(piece))
    return GlobalScope(
        namespaces=frozenset(re.findall(r"\bnamespace\s+(\w+)\b(?!\s*=)", text)),
        inner_namespaces=frozenset(_IDENTIFIER.findall(namespaces)),
        types=frozenset(_types_in(text)),
        functions=frozenset([*_FUNCTION.findall(text), *_USED.findall(text)]),
        overloads={path: sorted(names) for path, names in overloads.items() if names},
    )


def _types_in(text: str) -> set[str]:
    types = set(re.findall(r"\b(?:struct|class|union|enum)\s+(?:class\s+)?(\w+)", text))
    for typedef in re.findall(r"\btypedef\b([^;(]*)[;(]", text):
        spellings = _IDENTIFIER.findall(typedef)
        if not types.isdisjoint(spellings) or not {"struct", "class", "union", "enum"}.isdisjoint(spellings):
            types.update(
                spelling for spelling in spellings[-2:] if spelling not in ("struct", "class", "union", "enum", "const")
            )
    return types - {"__attribute__"}
