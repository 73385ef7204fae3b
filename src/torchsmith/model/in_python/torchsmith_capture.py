"""Turns a module into a TorchScript file or an AOTInductor package. This runs in the user's Python."""

from __future__ import annotations

import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torchsmith_values import Refusal, copied, leaves, mapped, tensors_in

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_READS_A_VALUE = {"__bool__", "__float__", "__int__", "__index__", "__array__", "item", "tolist", "numpy", "is_nonzero"}
_READS_A_VALUE |= {"equal", "allclose", "__contains__"}


class Flat(torch.nn.Module):
    """Takes the example's tensors in a row, and returns a tuple of tensors, which is all that C++ has to handle."""

    def __init__(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.arguments = model, (args, kwargs)

    def unflattened(self, *inputs: torch.Tensor) -> Any:
        rest = iter(inputs)
        args, kwargs = mapped(self.arguments, lambda _, leaf: next(rest) if isinstance(leaf, torch.Tensor) else leaf)
        return self.model(*args, **kwargs)

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = tensors_in(self.unflattened(*inputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class State:
    """A module's buffers as they were, since each call may change them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._places = [(one, name, old) for one in module.modules() for name, old in one.named_buffers(recurse=False)]
        self._values = [old.clone() for _, _, old in self._places]

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        is_changed = False
        for (owner, name, old), value in zip(self._places, self._values):
            now = getattr(owner, name)
            if now.shape != value.shape or bool(((now != value) & ((now == now) | (value == value))).any()):
                is_changed = True
                setattr(owner, name, old.copy_(value))
        return is_changed


class _ValueReads(torch.overrides.TorchFunctionMode):
    """Finds the lines at which Python reads a number that came from the inputs' values."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if any(hasattr(one, "from_inputs") for one in tensors_in((args, kwargs))):
            if name in _READS_A_VALUE:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
                    frame = frame.f_back
                self.lines.add(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            if not re.fullmatch(r"new_\w+|\w+_like", name):
                for one in tensors_in(args[0] if name == "__setitem__" else result):
                    one.from_inputs = True
        return result


def _is_like_flat(flat: Flat, inputs: Sequence[torch.Tensor]) -> bool:
    """Then the module is saved with its own argument names and methods."""
    args, kwargs = flat.arguments
    if kwargs or not all(isinstance(one, torch.Tensor) for one in args):
        return False
    output = flat.unflattened(*map(copied, inputs))
    items = output if type(output) is tuple and len(output) > 1 else [output]
    return isinstance(flat.model, torch.jit.ScriptModule) or all(isinstance(one, torch.Tensor) for one in items)


@contextmanager
def _tracer_warnings() -> Iterator[list[str]]:
    """Gives the lines at which the tracer froze a Python value."""
    lines: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", category=torch.jit.TracerWarning)
        yield lines
    # torch's own layers only check their arguments so, and a tensor that is made from numbers is a constant anyway.
    frozen = (one for one in caught if "registered as constants" not in str(one.message))
    lines += dict.fromkeys(
        f"{one.filename}:{one.lineno}" for one in frozen if not one.filename.startswith(_TORCH_FOLDER)
    )


def save_torchscript(flat: Flat, inputs: Sequence[torch.Tensor], state: State, path: str) -> list[str]:
    """Returns the lines at which the trace may have frozen a size."""
    module = flat.model if _is_like_flat(flat, inputs) else flat
    lines: list[str] = []
    if not isinstance(module, torch.jit.ScriptModule):
        with _tracer_warnings() as lines:
            module = torch.jit.trace(module, tuple(map(copied, inputs)), check_trace=False)
    if lines:
        marked = list(map(copied, inputs))
        for one in marked:
            one.from_inputs = True
        with _ValueReads() as reads:
            flat.unflattened(*marked)
        for line in filter(reads.lines.__contains__, lines):
            raise Refusal(
                f"{line} reads a value that depends on the inputs, and a trace would keep the example's for ever",
                "Use torch.where there, or return torch.jit.script(module). If the line only checks the inputs,"
                " return torch.jit.trace(module, inputs).",
            )
    state.restore()
    torch.jit.save(module, path)
    return lines


def save_package(
    flat: Flat,
    inputs: Sequence[torch.Tensor],
    state: State,
    path: str,
    dynamic: Sequence[dict[int, str]],
    ranges: dict[str, list[Any]],
) -> None:
    """`dynamic` names the dimensions of each input. `ranges` become narrower where torch finds that they must."""
    from torch._inductor import aoti_compile_and_package

    if any(isinstance(one, torch.jit.ScriptModule) for one in flat.modules()):
        raise Refusal(
            "torch.export cannot read a module that is TorchScript already", "Return the plain module, or write a .pt."
        )
    takes_names = all(
        one.kind != one.VAR_POSITIONAL for one in inspect.signature(flat.model.forward).parameters.values()
    )
    module = flat.model if takes_names and _is_like_flat(flat, inputs) else flat
    state.restore()
    while True:
        # torch reasons about sizes of 2 and more, and takes its result to hold for 1.
        dims = {
            name: torch.export.Dim(name, min=low if low > 1 else None, max=high) for name, (low, high) in ranges.items()
        }
        shapes = tuple({dim: dims[name] for dim, name in one.items()} or None for one in dynamic)
        try:
            program = torch.export.export(
                module,
                tuple(map(copied, inputs)),
                dynamic_shapes=None if not dims else (shapes,) if module is flat else shapes,
                strict=False,
            )
            break
        except Exception as error:
            if not _narrow(ranges, str(error)):
                raise
    aoti_compile_and_package(program, package_path=path, inductor_configs=_settings_for_shipping())


def _settings_for_shipping() -> dict[str, Any]:
    from torch._inductor import config

    # It compiles with -march=native, and does not always record that, which `check` and `bundle` go by.
    capability = torch.backends.cpu.get_cpu_capability()
    is_native = capability.startswith("AVX") and getattr(config.cpp, "march", None) is None
    metadata = {**config.aot_inductor.metadata, **({"AOTI_NATIVE_ISA": capability} if is_native else {})}
    # Otherwise the package would always start as many threads as this process has.
    return {"aot_inductor.metadata": metadata, "cpp.dynamic_threads": config.cpp.threads < 1}


def _narrow(ranges: dict[str, list[Any]], message: str) -> bool:
    """Follows torch's suggested fixes, as far as they only limit a size."""
    before = repr(ranges)
    for name, limits in re.findall(r"(?m)^\s*(\w+) = Dim\('\1'((?:, m(?:in|ax)=\d+)+)\)", message):
        if name in ranges:
            low, high = ranges[name]
            found = {key: int(number) for key, number in re.findall(r"(min|max)=(\d+)", limits)}
            ranges[name] = [max(low, found.get("min", low)), min(filter(None, [high, found.get("max")]), default=None)]
    return repr(ranges) != before


def load(path: str) -> Any:
    """A function from a row of tensors to another, as C++ will call it."""
    if path.endswith(".pt2"):
        return torch._inductor.aoti_load_package(path).loader.run
    module = torch.jit.load(path)
    return lambda inputs: [torch.as_tensor(leaf) for _, leaf in leaves(module(*inputs)) if leaf is not None]
