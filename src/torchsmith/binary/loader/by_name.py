"""Libraries that no import table names, because another opens them by name while the program runs."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchsmith.binary.loader.model import Loaded, LoadMap


class _Opens(NamedTuple):
    """Names are those of `short_name`."""

    opener: str
    opened: str
    needed: str = ""
    """The one without which the opener cannot do its work."""
    suffix: str = ""
    """Of the opener, where the row is for one platform."""


_TABLE = (
    _Opens(r"torch_cpu", r"mkl_(core|intel_thread)", suffix=".dll"),
    _Opens(r"mkl_rt", r"mkl_(core|sequential|(intel|gnu)_thread|(intel|gf)_lp64)", "mkl_core"),
    _Opens(r"mkl_core", r"mkl_(def|mc3?|avx\w*|vml_\w+)", "mkl_def"),
    _Opens(
        r"torch_cuda(_cu|_cpp)?",
        r"caffe2_nvrtc|torch_cuda_linalg|nvrtc|nvjitlink|cu(solver|sparse|fft|rand|pti|blas|blaslt)|cudnn|zlibwapi",
        "caffe2_nvrtc",
    ),
    _Opens(r"nvrtc", r"nvrtc-builtins", "nvrtc-builtins"),
    _Opens(r"cudnn", r"cudnn_\w+|zlibwapi|nvrtc", "cudnn_ops"),
    _Opens(r"nvshmem_host", r"nvshmem_(bootstrap_uid|transport_ib\w+)"),
    _Opens(r"cupti", r"nvperf_(host|target)"),
    _Opens(r"nvinfer\w*", r"nvinfer_builder_resource\w*"),
)
_LIBRARY_NAME = re.compile(r"(?:lib)?(.+?)(?:-[0-9a-f]{8})?(?:(?:64)?_\d+)*(?:\.\d+)?\.(?:so(?:\.\d+)*|dll|dylib)")


def short_name(file_name: str) -> str:
    """nvrtc for libnvrtc.so.13, libnvrtc-d833c4f3.so.11.2 and nvrtc64_130_0.dll. Empty for what is no library."""
    found = _LIBRARY_NAME.fullmatch(file_name.lower())
    return found[1] if found else ""


def opened_by(opener: Path, folders: Iterable[Path]) -> list[Path]:
    """Each library comes from the first of `folders` that has it."""
    own = short_name(opener.name)
    rows = [row for row in _TABLE if re.fullmatch(row.opener, own) and opener.name.lower().endswith(row.suffix)]
    opened: dict[str, list[Path]] = {}
    for folder in filter(os.path.isdir, folders) if rows else ():
        for path in sorted(folder.iterdir()):
            name = short_name(path.name)
            if name != own and any(re.fullmatch(row.opened, name) for row in rows) and path.is_file():
                group = opened.setdefault(name, [])
                group += [path] if not group or group[0].parent == folder else []
    return [path for group in opened.values() for path in group]


def absent_companions(loaded: LoadMap) -> Iterator[tuple[Loaded, str]]:
    """Each file whose indispensable companion lies in none of the folders that the program loads from."""
    for one in loaded.files:
        for row in _TABLE:
            if row.needed and re.fullmatch(row.opener, short_name(one.path.name)):
                folders = {*(file.path.parent for file in loaded.files), *map(Path, loaded.surroundings.library_path)}
                names = (path.name for folder in filter(os.path.isdir, folders) for path in folder.iterdir())
                # Before cuDNN 8 there is one library.
                if not any(short_name(name).startswith(row.needed) for name in names) and not re.search(
                    r"[._]7\b", one.name
                ):
                    yield one, row.needed
