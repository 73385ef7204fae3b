"""The parts of each kind of archive that a C++ program needs."""

import re
from pathlib import PurePosixPath

_PYTHON_OR_TEST_LIBRARY = re.compile(r"(lib)?(torch_python|\w+_test|aoti_custom_ops|backend_with_compiler)\..*")
_LICENCE_DEPTH = 3


def is_sdk_file(path: PurePosixPath) -> bool:
    top, *below = path.parts
    if top.endswith(".dist-info"):
        return _is_licence_or_metadata(path)
    if top == "torch.libs" or path.parts[:2] == ("torchgen", "packaged"):
        return path.suffix != ".py"
    # A zip that a user made may have no folder around its contents.
    parts = below if top in ("torch", "libtorch") else path.parts
    if len(parts) == 1:
        return parts[0] in ("version.py", "build-version", "build-hash")
    if parts and parts[0] in ("lib", "lib64", "bin", ".dylibs"):
        return not _PYTHON_OR_TEST_LIBRARY.fullmatch(path.name) and (parts[0] != "bin" or path.suffix == ".dll")
    return bool(parts) and parts[0] in ("include", "share")


def is_nvidia_file(path: PurePosixPath) -> bool:
    if path.parts[0].endswith(".dist-info"):
        return _is_licence_or_metadata(path)
    return path.parts[0] == "nvidia" and path.suffix not in (".py", ".a", ".bc")


def _is_licence_or_metadata(path: PurePosixPath) -> bool:
    # Third parties' licences lie deep enough to pass Windows' limit on paths.
    return len(path.parts) <= _LICENCE_DEPTH and path.name.upper().startswith(("METADATA", "LICENSE", "NOTICE"))
