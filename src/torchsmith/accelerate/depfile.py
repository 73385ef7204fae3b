"""Makes a depfile name the headers that a unit depends on, and not the cache that stood in for them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

_WORD = re.compile(rb"(?:\\[ #]|[^\s\\]|\\(?!\r?\n))+")


def escape(path: str) -> bytes:
    return re.sub(rb"([ #])", rb"\\\1", os.fsencode(path)).replace(b"$", b"$$")


def rewritten(text: bytes, cache_folder: Path, headers: Sequence[str], *, phony_targets: bool) -> bytes:
    """Make stops at a prerequisite that is gone, and the cache may be deleted at any time."""
    rule = re.split(rb"(?<!\\)(?<!\\\r)\n", text, maxsplit=1)[0]
    words = _WORD.findall(rule)
    split = next((index + 1 for index, word in enumerate(words) if word.endswith(b":")), 0)
    # By its name alone, a digest: compilers spell the path to it in different ways.
    own = (word for word in words[split:] if os.fsencode(cache_folder.name) not in word)
    needed = list(dict.fromkeys([*own, *map(escape, headers)]))
    phony = b"".join(b"\n" + word + b":\n" for word in needed[1:]) if phony_targets else b""
    return b" ".join(words[:split]) + b" " + b" \\\n  ".join(needed) + b"\n" + phony
