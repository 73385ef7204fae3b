"""The tensors in what a module takes and returns. Like torchsmith_export.py, this runs in the user's Python."""

from __future__ import annotations

import ctypes
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

_USUAL_TOLERANCE = 1e-4
# As a part of an output's largest value. Rounding alone differs by this much, when sums are made in another order.
_ROUNDING = {torch.bfloat16: 4e-2, torch.float16: 1e-2, torch.float32: 4e-6}


class Refusal(Exception):
    """Its arguments are the cause and the next step."""


def mapped(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """Rebuilds `value`, with `change` applied to all that is no container. Names are as in `boxes.0`."""

    def inner(key: object, item: Any) -> Any:
        return mapped(item, change, f"{name}.{key}" if name else str(key))

    if isinstance(value, Mapping):
        items = {key: inner(key, item) for key, item in value.items()}
        return type(value)(**items) if dataclasses.is_dataclass(value) else items
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, value._fields, value))
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(inner(*pair) for pair in enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return dataclasses.replace(value, **{key: inner(key, getattr(value, key)) for key in fields})
    return change(name, value)


def leaves(value: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    mapped(value, note)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, since a package is compiled for the strides of its example."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def resized(tensor: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """Repeats or drops its rows, so that token ids and masks stay valid."""
    for dim, size in sizes.items():
        tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return copied(tensor)


def bytes_of(tensor: torch.Tensor) -> bytes:
    """numpy may be absent, and has no bfloat16."""
    plain = copied(tensor).cpu()
    size = plain.numel() * plain.element_size()
    return bytes((ctypes.c_char * size).from_address(plain.data_ptr())) if size else b""


def tolerance_for(output: torch.Tensor, dtypes: set[torch.dtype]) -> float:
    """`dtypes` are those that the model computes with."""
    if not (output.is_floating_point() or output.is_complex()):
        return 0
    finite = output[output.isfinite()].abs()
    rounding = max(_ROUNDING.get(dtype, 0) for dtype in {*dtypes, output.dtype})
    return max(_USUAL_TOLERANCE, float(f"{rounding * finite.max().item():.2g}") if finite.numel() else 0)


def difference(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """Infinite for another shape or type, and for a NaN or an infinity on one side only."""
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return math.inf
    differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
    if not differs.any():
        return 0
    wide = torch.complex128 if got.is_complex() else torch.float64
    largest = float((got[differs].cpu().to(wide) - wanted[differs].cpu().to(wide)).abs().max())
    # A double cannot tell large integers apart.
    return (largest or 1) if math.isfinite(largest) else math.inf
