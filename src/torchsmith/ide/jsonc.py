"""Merges values into JSON with comments and trailing commas, by editing the text, so that all else stays as it is."""

import json
import re
from typing import Any

import msgspec

from torchsmith.ide.document import Document

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_SEPARATORS = re.compile(r"[\s,:]*")
_REST_OF_LINE = re.compile(r"(?:[ \t,]|/\*.*?\*/)*(?://[^\r\n]*)?")
_IDENTITY_KEYS = ("name", "label", "id")
_DECODER = json.JSONDecoder()

Json = Any


class Default(msgspec.Struct, frozen=True):
    """A value that is added where its key is absent, but never replaces the user's."""

    value: Json


class _Edit(msgspec.Struct, frozen=True):
    start: int
    end: int
    text: str


class _Child(msgspec.Struct, frozen=True):
    key: str | None
    value: Json
    line_start: int
    """Where its key begins, or its value if it has none."""
    start: int
    end: int


def _strict(text: str) -> str:
    """Plain JSON with every character at its old place."""

    def blank(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"[^\r\n]", " ", found[0])

    return _TRAILING_COMMA.sub(blank, _COMMENT.sub(blank, text))


def parse(document: Document) -> dict[str, Json]:
    strict = _strict(document.text)
    try:
        value = json.loads(strict) if strict.strip() else {}
    except json.JSONDecodeError as error:
        raise document.unreadable(error.lineno, error.msg) from None
    except RecursionError:
        raise document.unreadable(1, "it is nested too deeply") from None
    if not isinstance(value, dict):
        raise document.unreadable(1, "expected an object, which begins with {")
    return value


def merged(document: Document, wanted: dict[str, Json]) -> str:
    """Objects merge by key, and lists of named objects by name. A list inside Default gains what it lacks."""
    parse(document)
    text = document.text
    if not _strict(text).strip():
        text += f"{document.newline if text.strip() and not text.endswith(chr(10)) else ''}{{}}{document.newline}"
    indent = re.search(r'^([ \t]+)"', _strict(text), re.MULTILINE)
    merger = _Merger(document, text, _strict(text), indent[1] if indent else "  ")
    start = merger.strict.index("{")
    edits = merger.edits_for(
        _Child(None, json.loads(merger.strict), start, start, merger.strict.rindex("}") + 1), wanted
    )
    # From the end, so that positions hold. Of two edits at one place, the earlier must end up first.
    for edit in sorted(reversed(edits), key=lambda edit: edit.start, reverse=True):  # noqa: C414
        text = text[: edit.start] + edit.text + text[edit.end :]
    return text


class _Merger(msgspec.Struct, frozen=True):
    document: Document
    text: str
    strict: str
    unit: str

    def edits_for(self, node: _Child, wanted: Json) -> list[_Edit]:
        if isinstance(wanted, Default):
            if isinstance(wanted.value, list) and isinstance(node.value, list):
                return self._append(node, [(None, item) for item in wanted.value if item not in node.value])
            return []
        is_named_list = isinstance(wanted, list) and bool(wanted) and all(map(_identity, wanted))
        if not isinstance(wanted, dict) and not is_named_list:
            return [] if node.value == wanted else [_Edit(node.start, node.end, self._dump(wanted, self._indent(node)))]
        if not isinstance(node.value, type(wanted)):
            kind = "a list" if is_named_list else "an object"
            raise self.document.unreadable(self.text.count("\n", 0, node.start) + 1, f"expected {kind} here")
        present = {_identity(child.value) if is_named_list else child.key: child for child in self._children(node)}
        items = {_identity(item): item for item in wanted} if is_named_list else wanted
        edits = [edit for key, item in items.items() if key in present for edit in self.edits_for(present[key], item)]
        absent = [(None if is_named_list else key, item) for key, item in items.items() if key not in present]
        return [*edits, *self._append(node, absent)]

    def _children(self, node: _Child) -> list[_Child]:
        children, position = [], self._skip(node.start + 1)
        while position < node.end - 1:
            key, start = None, position
            if isinstance(node.value, dict):
                key, after_key = _DECODER.raw_decode(self.strict, position)
                start = self._skip(after_key)
            value, end = _DECODER.raw_decode(self.strict, start)
            children.append(_Child(key, value, position, start, end))
            position = self._skip(end)
        return children

    def _skip(self, position: int) -> int:
        return _end_of(_SEPARATORS, self.strict, position)

    def _indent(self, node: _Child) -> str:
        line = self.text[self.text.rfind("\n", 0, node.line_start) + 1 :]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _dump(self, value: Json, indent: str) -> str:
        text = json.dumps(value, indent=self.unit, ensure_ascii=False, default=lambda default: default.value)
        return text.replace("\n", self.document.newline + indent)

    def _append(self, node: _Child, items: list[tuple[str | None, Json]]) -> list[_Edit]:
        """After the last child and any comment on its line."""
        if not items:
            return []
        children, outer, newline = self._children(node), self._indent(node), self.document.newline
        is_one_line = "\n" not in self.text[node.start : node.end]
        indent = self._indent(children[-1]) if children and not is_one_line else outer + self.unit
        lines = (f"{'' if key is None else json.dumps(key) + ': '}{self._dump(value, indent)}" for key, value in items)
        added = ",".join(newline + indent + line for line in lines)
        last_end = children[-1].end if children else node.start + 1
        has_comma = "," in _COMMENT.sub("", self.text[last_end : node.end])
        # A comma that stands on a later line must end up before the new items too.
        at = _end_of(_REST_OF_LINE, self.text, last_end)
        if has_comma and "," not in _COMMENT.sub("", self.text[last_end:at]):
            at, is_one_line = node.end - 1, True
        added += ("," if has_comma else "") + (newline + outer if is_one_line else "")
        comma = [_Edit(last_end, last_end, ",")] if children and not has_comma else []
        return [*comma, _Edit(at, at, added)]


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position


def _identity(item: Json) -> str | None:
    names = (item[key] for key in _IDENTITY_KEYS if isinstance(item, dict) and isinstance(item.get(key), str))
    return next(names, None)
