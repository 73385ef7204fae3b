"""Reads the manual's pages as a person who follows them would."""

import re
from typing import NamedTuple

from support.commands import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.rglob("*.md"))]


class Block(NamedTuple):
    file: str | None
    """The name that the sentence above it ends with."""
    language: str
    text: str


def blocks_of(page):
    pattern = r"(?ms)(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```$"
    return [Block(*found.groups()) for found in re.finditer(pattern, page.read_text(encoding="utf-8"))]


def follow(guide, shell):
    """Saves its files, and runs its commands in one shell. A text block must be in the output of those above it.

    Returns the standard output of each block of commands.
    """
    script, shown = ["set -e"], []
    for block in blocks_of(DOCS / "guides" / guide):
        if block.language == "sh":
            script.append("echo '=== next'")
            script += (re.sub(r"(.*)# fails$", r"if \1; then exit 1; fi", line) for line in block.text.splitlines())
            shown.append("")
        elif block.language == "text":
            shown[-1] = block.text.strip()
        else:
            script.append(f"cat > {block.file} <<'END'\n{block.text}END")
    outputs = shell("bash", "-c", "\n".join(script)).stdout.split("=== next\n")[1:]
    assert any(shown)
    for promised, output in zip(shown, outputs, strict=True):
        assert re.search(".*".join(map(re.escape, re.split(r" ?\.\.\. ?", promised))), output), output
    return outputs
