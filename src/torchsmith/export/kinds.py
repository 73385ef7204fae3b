"""How a file of each exported format is known again, so that only such a file is replaced."""

from torchsmith.system.outputs import text_kind

# A response file can hold no comment. It is one line that starts with a flag or a library, and names libtorch's files.
_FLAGS = r"""['"]?(?:[-/\\]|[A-Za-z]:)(?=.*(?:torch[/\\]+csrc[/\\]+api|c10\b)).*\n?\Z"""

KINDS = {
    "shell": text_kind("a response file", _FLAGS),
    "json": text_kind("a JSON file of flags", r'(?s)\{\s*"schema": \d+,\s*"sdk": .*"kept_libraries": '),
    "pkg-config": text_kind("a pkg-config file", r"Name: torch\nDescription: libtorch \S+, written by torchsmith"),
    "qmake": text_kind("a qmake file", r"# libtorch \S+, written by torchsmith"),
    "msbuild": text_kind("a property sheet", r"<\?xml .*\n<!-- Written by torchsmith for libtorch"),
    "cmake": text_kind("a CMake file", r"# Written by torchsmith for libtorch"),
}
