"""Libraries that no import table names, because another opens them by name while the program runs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchsmith.binary.loader.model import Loaded, LoadMap


class _Opens(NamedTuple):
    """Names are those of `short_name`."""

    opener: str
    opened: str
    needed: str = ""
    """The one without which the opener cannot do its work."""


_TABLE = (
    _Opens(r"torch_cpu", r"mkl_\w+"),
    _Opens(r"mkl_(core|rt)", r"mkl_\w+", "mkl_def"),
    _Opens(
        r"torch_cuda(_cu|_cpp)?",
        r"caffe2_nvrtc|torch_cuda_linalg|nvrtc|nvjitlink|cu(solver|sparse|fft|rand|pti|blas|blaslt)|cudnn|zlibwapi",
        "caffe2_nvrtc",
    ),
    _Opens(r"nvrtc", r"nvrtc-builtins", "nvrtc-builtins"),
    _Opens(r"cudnn", r"cudnn_\w+|zlibwapi|nvrtc", "cudnn_ops"),
    _Opens(r"nvshmem_host", r"nvshmem_(bootstrap|transport)_\w+"),
    _Opens(r"nvinfer\w*", r"nvinfer_builder_resource\w*"),
)
_LIBRARY_NAME = re.compile(r"(?:lib)?(.+?)(?:-[0-9a-f]{8})?(?:(?:64)?_\d+)*(?:\.\d+)?\.(?:so(?:\.\d+)*|dll|dylib)")


def short_name(file_name: str) -> str:
    """nvrtc for libnvrtc.so.13, libnvrtc-d833c4f3.so.11.2 and nvrtc64_130_0.dll. Empty for what is no library."""
    found = _LIBRARY_NAME.fullmatch(file_name.lower())
    return found[1] if found else ""


def opens(opener: Path, candidate: Path) -> bool:
    own, other = short_name(opener.name), short_name(candidate.name)
    return own != other and any(re.fullmatch(row.opener, own) and re.fullmatch(row.opened, other) for row in _TABLE)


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
