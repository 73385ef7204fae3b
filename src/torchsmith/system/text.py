"""Small things that are done to text in every layer."""

import re
from collections.abc import Iterable, Sequence

# A password may hold an @, a / or a space of its own. A path may hold an @ too, but then no colon comes before it.
# An address that was taken for a path has lost one of its slashes.
_CREDENTIALS = re.compile(
    r"(?:(?<=://)|(?<=http:[/\\])|(?<=https:[/\\]))(?:[^/\n:]*:(?!\d+(?:/|$))(?:(?!://).)*|[^/\s]*)@", re.MULTILINE
)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[object], most: int = 4) -> str:
    texts: Sequence[str] = list(dict.fromkeys(map(str, names)))
    if len(texts) > most:
        texts = [*texts[: most - 1], f"{len(texts) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


def numbers_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def without_credentials(text: str) -> str:
    """Shows that each URL has a user name or a password, and not which."""
    return _CREDENTIALS.sub("***@", text)


def without_secrets(text: str) -> str:
    """Drops the user name, the password and the query, where signed links keep their token, from each URL."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", _CREDENTIALS.sub("", text))
