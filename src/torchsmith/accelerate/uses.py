"""Turns the name of a compiled function into a C++ expression that makes a compiler instantiate it again.

A wrong guess costs nothing: an expression that does not compile is dropped, and one that picks another overload only
instantiates that one.
"""

import re
from collections.abc import Set

from torchsmith.binary.names import BRACKET_OPERATOR

HELPERS = "template <class T> T&& value();\ntemplate <class T> void destroy() { value<T&>().~T(); }\n"

_ABI_TAG = re.compile(r"\[abi:\w+\]")
_HIDDEN_OPERATOR = re.compile(r"@(\w+)@")
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_PUNCTUATION = re.compile(r"::|[<>(), ]")
# Lambdas and unnamed types have other characters in their names, and no spelling.
_SPELLABLE = re.compile(r"[\w :<>(),&*~=+\-!%^|/\[\].]+", re.ASCII)
_LONGEST_NAME = 20_000


def use_of(demangled: str, known_names: Set[str]) -> str | None:
    """None for a function that needs a name from outside `known_names`, as one for a type of the user's does."""
    text = _ABI_TAG.sub("", demangled)
    if len(text) > _LONGEST_NAME or not _SPELLABLE.fullmatch(text) or re.search(r"/[/*]", text):
        return None
    if not known_names >= set(_NAME.findall(text)):
        return None
    text = BRACKET_OPERATOR.sub(lambda found: f"operator@{found[1].encode().hex()}@", text)
    head, *lists = _split(text, "(")
    if len(lists) != 1:
        return None
    parameters, _, qualifiers = lists[0].rpartition(")")
    arguments = ", ".join(f"value<{kind.strip()}>()" for kind in _split(parameters, ",") if kind)
    *scopes, name = _split(_split(head, " ")[-1].lstrip("*&"), "::")
    scope, innermost = "::".join(scopes), scopes[-1] if scopes else ""
    if name.startswith("~"):
        use = f"destroy<{scope}>()"
    elif name.partition("<")[0] == innermost.partition("<")[0]:
        use = f"::new {scope}({arguments})"
    elif "<" in scope or innermost.lstrip("_")[:1].isupper():
        use = f"value<{scope}{qualifiers if '&' in qualifiers else qualifiers + '&'}>().{name}({arguments})"
    else:
        use = f"{scope}::{name}({arguments})"
    return _HIDDEN_OPERATOR.sub(lambda found: bytes.fromhex(found[1]).decode(), use)


def _split(text: str, separator: str) -> list[str]:
    """At each separator that is inside no brackets."""
    parts, start, depth = [], 0, 0
    for found in _PUNCTUATION.finditer(text):
        if depth == 0 and found[0] == separator:
            parts.append(text[start : found.start()])
            start = found.end()
        depth += (found[0] in "<(") - (found[0] in ">)")
    return [*parts, text[start:]]
