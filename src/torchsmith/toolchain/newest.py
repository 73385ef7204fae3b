"""Debian names LLVM's tools by their release, as in lldb-19."""

import os
import re
from pathlib import Path


def newest_on_path(name: str) -> str | None:
    paths = (path for folder in os.get_exec_path() for path in Path(folder).glob("*-[0-9][0-9]"))
    fitting = [path for path in paths if re.fullmatch(rf"{re.escape(name)}-\d+", path.name)]
    return str(max(fitting, key=lambda path: path.name)) if fitting else None
