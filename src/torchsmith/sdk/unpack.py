"""The parts of each kind of archive that a C++ program needs."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from torchsmith.system.windows import unlimited

_PYTHON_OR_TEST_LIBRARY = re.compile(r"(lib)?(torch_python|\w+_test|aoti_custom_ops|backend_with_compiler)\..*")
LICENCE_NAME = re.compile(r"(?i)(.+[-_])?(licen[cs]e|notice|copying|copyright|eula)s?([-_.](?!h$|py$|pyc$).*)?")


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
    # `source try` can run it.
    if tuple(parts) == ("bin", "test_api"):
        return True
    if parts and parts[0] in ("lib", "lib64", "bin", ".dylibs"):
        return not _PYTHON_OR_TEST_LIBRARY.fullmatch(path.name) and (parts[0] != "bin" or path.suffix == ".dll")
    return bool(parts) and parts[0] in ("include", "share")


def is_nvidia_file(path: PurePosixPath) -> bool:
    if path.parts[0].endswith(".dist-info"):
        return _is_licence_or_metadata(path)
    return path.parts[0] == "nvidia" and path.suffix not in (".py", ".a", ".bc")


def _is_licence_or_metadata(path: PurePosixPath) -> bool:
    """RECORD says which wheel a library came in, and so which licence it has."""
    return path.name in ("METADATA", "RECORD") or "licenses" in path.parts or bool(LICENCE_NAME.fullmatch(path.name))


def join_deep_licences(folder: Path) -> None:
    """Third parties' licences lie deep enough to pass Windows' limit on paths, so each folder becomes one file."""
    for deep in filter(Path.is_dir, list(unlimited(folder).glob("*.dist-info/licenses/*"))):
        texts = joined_texts(deep.parent, filter(Path.is_file, deep.rglob("*")))
        deep.with_name(f"{deep.name}.txt").write_bytes(texts)
        shutil.rmtree(deep)


def joined_texts(base: Path, files: Iterable[Path]) -> bytes:
    """Each under its path below `base`."""
    titled = {(path.relative_to(base).as_posix() if path.is_relative_to(base) else path.name): path for path in files}
    return b"\n".join(b"==== %s ====\n\n%s" % (os.fsencode(name), titled[name].read_bytes()) for name in sorted(titled))
