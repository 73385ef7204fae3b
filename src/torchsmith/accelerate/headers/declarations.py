"""Finds the declarations at namespace and class scope in the preprocessor's output.

No macro or comment is left there, so brackets pair up, and they say where each declaration and each body ends.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_LITERAL = r"""R"(?P<delimiter>[^ ()\\\n]*)\((?s:.*?)\)(?P=delimiter)"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_NUMBER = r"\b\d(?:'?[\w.])*"
_TOKEN = re.compile(rf"#.*|(?:u8|[uUL])?(?:{_LITERAL})|{_NUMBER}|[\w$]+|::|->|\.\.\.|&&|\|\||[=!<]=|\S")
_BRACKET = re.compile(rf"""[()\[\]{{}}]|\d'\w(?:'?\w)*(?!')|{_LITERAL}""")
_BEFORE_OTHER_PARENTHESES = {
    *("__attribute__", "__attribute", "__declspec", "alignas", "decltype", "__decltype", "typeof", "__typeof__"),
    *("__typeof", "explicit", "requires", "sizeof", "static_assert", "noexcept", "asm", "__asm", "__asm__"),
}
_CLASS_KEYS = ("class", "struct", "union")
_CONTINUES_AN_EXPRESSION = {*",>).&|({=?:+-*/", "&&", "||", "==", "!=", "..."}


class Token(NamedTuple):
    text: str
    """All that lies in a pair of brackets is one token, whose text is the opening bracket."""
    start: int
    end: int


class Scope(NamedTuple):
    kind: Literal["namespace", "class", "linkage"]
    name: str
    """Empty for one without a name."""
    is_template: bool = False
    is_inline: bool = False


class Declaration(NamedTuple):
    kind: Literal["function", "class", "other"]
    scopes: tuple[Scope, ...]
    tokens: list[Token]
    """Up to its body or its semicolon."""
    first: int
    """The index of the first token after `template <...>`."""
    parameters: int
    """Of a function: the index of its parameter list."""
    body: Token | None

    @property
    def spellings(self) -> list[str]:
        return [token.text for token in self.tokens]

    @property
    def is_template(self) -> bool:
        """An explicit specialisation is none."""
        return self.has_template_parameters or any(scope.is_template for scope in self.scopes)

    @property
    def has_template_parameters(self) -> bool:
        return self.first > 0 and self.spellings[: self.first] != ["template", "<", ">"]

    @property
    def namespace(self) -> str:
        return "::".join(scope.name for scope in self.scopes if scope.kind == "namespace")

    @property
    def is_in_class(self) -> bool:
        return bool(self.scopes) and self.scopes[-1].kind == "class"

    @property
    def name_index(self) -> int:
        """Where the unqualified name of a function or a class begins."""
        spellings = self.spellings
        if self.kind == "class":
            return _class_name_index(spellings, self.first)
        if "operator" in spellings[: self.parameters]:
            return spellings.index("operator")
        index = _before_template_arguments(spellings, self.parameters - 1)
        return index - (spellings[index - 1] == "~")

    @property
    def name(self) -> str:
        """Every operator is named `operator`. A class without a name has an empty one."""
        return self.tokens[index].text if (index := self.name_index) >= 0 else ""

    @property
    def is_qualified(self) -> bool:
        return self.name_index > 0 and self.tokens[self.name_index - 1].text == "::"


def tokens_in(text: str, start: int, end: int) -> list[str]:
    return [spelling for found in _TOKEN.finditer(text, start, end) if (spelling := found[0])[0] != "#"]


def declarations_in(text: str) -> Iterator[Declaration]:
    """A class comes before its members. Text that does not compile gives declarations that mean nothing."""
    scopes: list[tuple[Scope, ...]] = [()]
    tokens: list[Token] = []
    at = 0
    while found := _TOKEN.search(text, at):
        spelling, start, at = found[0], found.start(), found.end()
        if spelling[0] == "#":
            continue
        if spelling in "([":
            tokens.append(Token(spelling, start, at := _closing(text, at)))
        elif spelling == ":" and len(tokens) == 1 and tokens[0].text in ("public", "protected", "private"):
            tokens = []
        elif spelling == "}":
            scopes, tokens = scopes[:-1] or [()], []
        elif spelling == ";":
            if tokens:
                yield _classified(scopes[-1], tokens)
            tokens = []
        elif spelling != "{":
            tokens.append(Token(spelling, start, at))
        elif opened := _namespaces_opened_by([token.text for token in tokens]):
            scopes, tokens = [*scopes, (*scopes[-1], *opened)], []
        else:
            declaration = _classified(scopes[-1], tokens)
            braces = Token(spelling, start, _closing(text, at))
            if _is_part_of_an_expression(declaration, text, braces):
                tokens.append(braces)
                at = braces.end
                continue
            yield declaration._replace(body=braces)
            tokens = []
            if declaration.kind == "class":
                scopes.append((*scopes[-1], Scope("class", declaration.name, declaration.has_template_parameters)))
            else:
                at = braces.end


def qualifiers_of(declaration: Declaration) -> list[str]:
    """The names before the declared one: std and hash for `std::hash<int>::operator()`."""
    spellings, names, depth = declaration.spellings, [], 0
    index = declaration.name_index - 1
    while index > declaration.first and (depth or "::" in spellings[index : index + 2] or spellings[index + 1] == "<"):
        depth += (spellings[index] == ">") - (spellings[index] == "<")
        names += [spellings[index]] if not depth and spellings[index].isidentifier() else []
        index -= 1
    return names[::-1]


def _closing(text: str, at: int) -> int:
    depth = 1
    for found in _BRACKET.finditer(text, at):
        spelling = found[0]
        depth += 1 if spelling in "([{" else -1 if spelling in ")]}" else 0
        if not depth:
            return found.end()
    return len(text)


def _namespaces_opened_by(spellings: list[str]) -> list[Scope]:
    if spellings[:1] == ["extern"] and len(spellings) == 2:
        return [Scope("linkage", spellings[1])]
    if "namespace" not in spellings[:2]:
        return []
    names = [
        spelling
        for spelling in spellings
        if spelling.isidentifier() and spelling not in ("inline", "namespace", "__attribute__")
    ]
    return [Scope("namespace", name, is_inline="inline" in spellings) for name in names or [""]]


def _classified(scopes: tuple[Scope, ...], tokens: list[Token]) -> Declaration:
    spellings = [token.text for token in tokens]
    first = depth = 0
    is_class = False
    for index, spelling in enumerate(spellings):
        previous = spellings[index - 1] if index else ""
        if spelling == "operator" and not depth:
            # The first parentheses after `operator` may be its name.
            if "(" in spellings[index + 2 :]:
                return Declaration("function", scopes, tokens, first, spellings.index("(", index + 2), None)
        elif spelling == "<" and previous.isidentifier():
            depth += 1
        elif spelling == ">" and depth:
            depth -= 1
            if not depth and spellings[first:index][:2] in (["template", "<"], ["__extension__", "template"]):
                first = index + 1
        elif depth:
            continue
        elif spelling in ("=", "enum", "using", "typedef") or (spelling == ":" and not is_class):
            return Declaration("other", scopes, tokens, first, 0, None)
        elif spelling == ":":
            break
        elif (
            spelling == "("
            and previous not in _BEFORE_OTHER_PARENTHESES
            and (previous.isidentifier() or previous == ">")
        ):
            return Declaration("function", scopes, tokens, first, index, None)
        elif spelling in _CLASS_KEYS:
            is_class = True
    # An unpaired < was a comparison, and only the parameters of a template have such.
    first = first or int("template" in spellings)
    return Declaration("class" if is_class else "other", scopes, tokens, first, 0, None)


def _is_part_of_an_expression(declaration: Declaration, text: str, braces: Token) -> bool:
    """As the braces of `int size{0};` are, of a member's initialiser, or of a requires-expression."""
    last = [token.text for token in declaration.tokens[-3:]]
    last = last[:-1] if last[-1:] == ["("] else last
    if last[-1:] == ["requires"] and last[-2:-1] in (["requires"], ["&&"], ["||"], ["!"]):
        return True
    if declaration.kind == "class":
        return False
    if declaration.kind == "other" and (
        not declaration.first or "=" in declaration.spellings[declaration.first :][-3:]
    ):
        return True
    following = next((found[0] for found in _TOKEN.finditer(text, braces.end) if found[0][0] != "#"), "")
    return following in _CONTINUES_AN_EXPRESSION


def _before_template_arguments(spellings: list[str], index: int) -> int:
    depth = 0
    while index > 0 and (depth or spellings[index] == ">"):
        depth += (spellings[index] == ">") - (spellings[index] == "<")
        index -= 1
    return index


def _class_name_index(spellings: list[str], first: int) -> int:
    end = spellings.index(":", first) if ":" in spellings[first:] else len(spellings)
    index = _before_template_arguments(spellings, end - 1 - (spellings[end - 1] == "final"))
    return index if spellings[index].isidentifier() and spellings[index] not in _CLASS_KEYS else -1
