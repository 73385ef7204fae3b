"""Takes out of a text what must not be in a public bug report."""

import os
import re
from pathlib import Path
from typing import Any

_SECRET_VARIABLE = re.compile(r"(?i)token|secret|passw|credential|api_?key|access_?key|private_?key|auth")
_SHORTEST_SECRET = 6


def masked_values(value: Any, *, with_home: bool) -> Any:
    """Of each text in a JSON document."""
    if isinstance(value, dict):
        return {key: masked_values(inner, with_home=with_home) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [masked_values(inner, with_home=with_home) for inner in value]
    return masked(value, with_home=with_home)


def masked(text: str, *, with_home: bool) -> str:
    secrets = [
        value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    # A password may hold an @ or a / of its own.
    text = re.sub(r"(?<=://)\S*@", "***@", text)
    text = re.sub(r"(://\S*?\?)\S+", r"\1***", text)
    home = Path.home()
    for spelling in {str(home), home.as_posix(), str(home.resolve())} if with_home and len(home.parts) > 1 else ():
        text = re.sub(rf"(?i){re.escape(spelling)}(?![\w-])", "~", text)
    return text
