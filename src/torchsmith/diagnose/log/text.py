"""A log's messages, apart from its command lines."""

import re
from collections.abc import Iterator
from functools import cache
from typing import IO

from torchsmith.diagnose.log.calls import COMMAND_LINE
from torchsmith.diagnose.log.excerpt import LONGEST_LINE, read_excerpt

_LONGEST_MESSAGE = 1 << 13
_MOST_COMMANDS = 20
_IS_MESSAGE = re.compile(r"\b(?:error|warning|note)(?::| [A-Z]+\d)|\bLNK\d{4}\b")


class Log:
    def __init__(self, stream: IO[bytes]) -> None:
        messages: list[str] = []
        failed: list[str] = []
        others: list[str] = []
        previous = ""
        for line in read_excerpt(stream).split("\n"):
            if len(line) < LONGEST_LINE and COMMAND_LINE.search(line) and not _IS_MESSAGE.search(line):
                (failed if previous.startswith("FAILED:") else others).append(line)
            elif line.strip() or previous.strip():
                # One of each run of empty lines. A pattern that skips white space would read the run from each line.
                messages.append(line[:_LONGEST_MESSAGE])
            previous = line
        self.text = "\n".join(messages)
        self.folded = " ".join(self.text.lower().split())
        self.commands = [*failed, *reversed(others)][:_MOST_COMMANDS]
        """The likeliest to have failed first: those that Ninja names, then the latest."""

    def search(self, *patterns: str) -> re.Match[str] | None:
        return next((found for pattern in patterns for found in self.matches(pattern)), None)

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        """In any case of letters. A space in `pattern` stands for any white space, since many tools wrap their text."""
        return _compiled(pattern).finditer(self.text) if _leading_words(pattern) in self.folded else iter(())

    def mentions(self, pattern: str) -> bool:
        """Commands count too."""
        return any(_compiled(pattern).search(text) for text in (self.text, *self.commands))


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", r"\s+"), re.IGNORECASE | re.MULTILINE)


def _leading_words(pattern: str) -> str:
    """What every match starts with. To look for that is far quicker than to compile and run the pattern."""
    outside_groups = pattern
    while (shorter := re.sub(r"\\.|\[[^]]*\]|\([^()\\\[]*\)", "", outside_groups)) != outside_groups:
        outside_groups = shorter
    found = re.match(r"[\w :#'=/-]*(?![?*{])", pattern)
    return found[0].lower() if found and "|" not in outside_groups else ""


def line_of(found: re.Match[str]) -> str:
    """The whole lines that a match touches."""
    text = found.string
    end = text.find("\n", found.end() - 1)
    return text[text.rfind("\n", 0, found.start()) + 1 : end if end >= 0 else None].strip()
