"""The inputs that `model run --input` names: a shape to fill, or a file from numpy.save."""

import math
import random
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from torchsmith.model.example import ITEM_BYTES, Example, Tensor, add_example, read_tensor
from torchsmith.system.errors import DamagedFileError, TorchsmithError, UsageError, suggest
from torchsmith.system.text import counted, listed

MOST_INPUT_BYTES = 2 << 30
_SHAPE = re.compile(r"((?:[0-9]{1,12}[x,])*[0-9]{1,12})?(?::(\w+))?")
_NPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_PATTERN_LENGTH = 1009


def write_inputs(path: Path, texts: Sequence[str], model: Path, stored: Example | None, device: str) -> Example:
    """Writes them as an example without outputs. An input that is not named keeps the stored value."""
    known = stored.inputs if stored else ()
    names, given = [one.name for one in known], dict[int, str]()
    for position, text in enumerate(texts):
        name, equals, value = text.partition("=")
        if not equals or Path(text).is_file():
            index, value = position, text
        elif name in names:
            index = names.index(name)
        else:
            fix = suggest(name, names) if names else "It stores no names, so give its inputs in their order."
            raise UsageError(f"{model} has no input {name}", fix)
        if known and index >= len(known):
            raise UsageError(
                f"{model} takes only {counted(len(known), 'input')}: {listed(names)}", "Leave out the rest."
            )
        if index in given:
            raise UsageError(f"--input gives {names[index]} twice", "Leave one out.")
        given[index] = value
    tensors, data = [], {}
    for index in range(len(known) or len(texts)):
        like = known[index] if known else Tensor(f"input{index}", "float32", (), device)
        example = read_tensor(model, f"input{index}") if known else b""
        tensor, data[f"input{index}"] = _made(given[index], like, example) if index in given else (like, example)
        tensors.append(Tensor(tensor.name, tensor.dtype, tensor.shape, tensor.device))
    add_example(path, made := Example(tuple(tensors)), data)
    return made


def _made(text: str, like: Tensor, example: bytes) -> tuple[Tensor, bytes]:
    if text.endswith(".npy"):
        return read_npy(Path(text), like)
    if not text or not (found := _SHAPE.fullmatch(text)):
        raise UsageError(
            f"--input cannot read {text}", "Give a shape such as 8x3x224x224 or 1x16:int64, or a .npy file."
        )
    if (dtype := found[2] or like.dtype) not in ITEM_BYTES:
        raise UsageError(f"unknown type {dtype}", suggest(dtype, ITEM_BYTES))
    tensor = Tensor(like.name, dtype, tuple(map(int, re.findall(r"\d+", found[1] or ""))), like.device)
    _check_size(tensor, text)
    # The example's values are valid as token ids or masks, where random ones may not be.
    pattern = example if example and dtype == like.dtype else _pattern_of(dtype)
    return tensor, (pattern * math.ceil(tensor.size / len(pattern)))[: tensor.size]


def _check_size(tensor: Tensor, origin: object) -> None:
    if tensor.size > MOST_INPUT_BYTES:
        raise UsageError(f"the input {origin} has more than {MOST_INPUT_BYTES >> 30} GB", "Give a smaller one.")


def _pattern_of(dtype: str) -> bytes:
    """Real numbers from 0 to 1, the same in each run. Whole numbers are 1, which is valid as an index and as a mask."""
    if "float" not in dtype and "complex" not in dtype:
        return (1).to_bytes(ITEM_BYTES[dtype], "little")
    numbers, letter = random.Random(0), {"float16": "e", "float64": "d", "complex128": "d"}.get(dtype, "f")
    # A bfloat16 is the upper half of a float32.
    return b"".join(struct.pack(f"<{letter}", numbers.random())[-ITEM_BYTES[dtype] :] for _ in range(_PATTERN_LENGTH))


def read_npy(path: Path, like: Tensor) -> tuple[Tensor, bytes]:
    """Its header is a Python literal, which is searched and never evaluated."""
    if not path.is_file():
        raise TorchsmithError(f"{path} does not exist", "Check the path.")
    damaged = DamagedFileError(f"{path} is truncated, or is no .npy file", "Write it with numpy.save.")
    with path.open("rb") as stream:
        start = stream.read(8)
        if len(start) < 8 or not start.startswith(b"\x93NUMPY"):
            raise damaged
        header = stream.read(min(1 << 16, int.from_bytes(stream.read(2 if start[6] == 1 else 4), "little")))
        shape = re.search(rb"'shape': *\(((?:[0-9]{1,12}(?:, *|(?=\))))*)\)", header)
        if not shape or not header.endswith(b"\n"):
            raise damaged
        kind = re.search(rb"'descr': *'[<|]([bfiuc])([0-9]{1,2})'", header)
        dtype = "" if not kind else "bool" if kind[1] == b"b" else f"{_NPY_KINDS[kind[1].decode()]}{int(kind[2]) * 8}"
        if dtype not in ITEM_BYTES or not re.search(rb"'fortran_order': *False", header):
            raise UsageError(
                f"{path} holds no plain numbers in C order",
                f"Save numpy.ascontiguousarray(array, dtype='{like.dtype}') instead.",
            )
        tensor = Tensor(like.name, dtype, tuple(map(int, re.findall(rb"\d+", shape[1]))), like.device)
        _check_size(tensor, path)
        if len(data := stream.read(tensor.size)) != tensor.size:
            raise damaged
    return tensor, data
