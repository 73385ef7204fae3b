"""The symbols that keep torch_cuda.dll imported. Microsoft's linker drops a DLL that no symbol comes from."""

import re
from collections.abc import Mapping
from pathlib import Path

from torchsmith.binary.coff import archive_symbols

_BACKENDS = ("torch_cuda", "torch_cuda_cpp", "torch_cuda_cu", "torch_hip", "torch_xpu")
USUAL_ANCHOR = "?warp_size@cuda@at@@YAHXZ"
_USUAL = (
    USUAL_ANCHOR,
    "?_torch_cuda_cu_linker_symbol_op_cuda@native@at@@YA?AVTensor@2@AEBV32@@Z",
    "?searchsorted_cuda@native@at@@YA?AVTensor@2@AEBV32@0_N1@Z",
)
# torch.lib exports this one too, so the linker could take it from there.
_PLACEHOLDER = "?ignore_this_library_placeholder@@YAHXZ"


def find_anchors(libraries: Mapping[str, Path], cmake_targets: str) -> tuple[str, ...]:
    """One symbol for each backend that its import library really has: the SDK's own choice, a usual one, or any."""
    preferred = [*re.findall(r'[-/]INCLUDE:([^\s;"]+)', cmake_targets), *_USUAL]
    anchors = []
    for path in (libraries[name] for name in _BACKENDS if name in libraries and libraries[name].suffix == ".lib"):
        exported = {symbol for symbol in archive_symbols(path) if symbol.startswith("?") and symbol != _PLACEHOLDER}
        # A split build's torch_cuda is an empty shell, and its two halves hold the anchors.
        if exported:
            anchors.append(next((symbol for symbol in preferred if symbol in exported), min(exported)))
    return tuple(anchors)
