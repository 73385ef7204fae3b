"""The example that is stored in a model's zip file: its inputs, and the outputs that Python got for them.

`torchsmith/example.json` describes them, and `input0`, `output0` and so on beside it hold their bytes, little-endian
and contiguous. cpp/stored_example.h reads the same members.
"""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from torchsmith.system.archive import shows_damage
from torchsmith.system.errors import DamagedFileError, TorchsmithError
from torchsmith.system.files import MAX_TEXT_BYTES

EXAMPLE_FORMAT = 1
ITEM_BYTES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
    "bool": 1,
    "complex64": 8,
    "complex128": 16,
}
_FOLDER, _FACTS = "torchsmith", "example.json"
_AGAIN = "Copy or export it again."


class Tensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    """In the example."""
    device: str = "cpu"
    dynamic: tuple[str, ...] = ()
    """For each dimension: empty if its size is fixed, or else its name. An output has ? for another that varies."""
    tolerance: float = 0
    """For an output: the largest absolute difference from Python that passes."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        names = (*self.dynamic, *[""] * len(self.shape))
        sizes = ", ".join(name or str(size) for size, name in zip(self.shape, names, strict=False))
        return f"{self.dtype}[{sizes}]" + ("" if self.device == "cpu" else f" on {self.device}")


class Dimension(msgspec.Struct, frozen=True):
    name: str
    min: int = 1
    max: int | None = None

    def __str__(self) -> str:
        return f"{self.name} is " + (f"{self.min} or more" if self.max is None else f"{self.min} to {self.max}")


class Example(msgspec.Struct, frozen=True):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    dimensions: tuple[Dimension, ...] = ()
    compared: Literal["every", "first", "none"] = "none"
    """Which calls give Python's outputs: only the first if the model has state, and none if it is random."""
    torch: str = ""
    """The version that exported it."""
    format: int = EXAMPLE_FORMAT

    @property
    def members(self) -> dict[str, Tensor]:
        kinds = {"input": self.inputs, "output": self.outputs}
        return {f"{kind}{index}": one for kind, tensors in kinds.items() for index, one in enumerate(tensors)}


class _Format(msgspec.Struct):
    format: int


def has_example(path: Path) -> bool:
    """Whether any file is a model from `model export`."""
    return path.is_file() and zipfile.is_zipfile(path) and read_example(path) is not None


def read_example(path: Path) -> Example | None:
    """None for a model from elsewhere."""
    with _opened(path) as (archive, members):
        if _FACTS not in members:
            return None
        with archive.open(members[_FACTS]) as stream:
            text = stream.read(MAX_TEXT_BYTES)
        if msgspec.json.decode(text, type=_Format).format > EXAMPLE_FORMAT:
            raise TorchsmithError(f"{path} was exported by a newer torchsmith", "Upgrade torchsmith.")
        example = msgspec.json.decode(text, type=Example)
        for name, tensor in example.members.items():
            if tensor.dtype not in ITEM_BYTES or name not in members or members[name].file_size != tensor.size:
                raise ValueError(f"the stored {tensor.name} is not whole")
        return example


def read_tensor(path: Path, member: str) -> bytes:
    with _opened(path) as (archive, members):
        return archive.read(members[member])


def add_example(path: Path, example: Example, data: Mapping[str, bytes]) -> None:
    """Appends to the archive, or starts one. Each member that is there keeps its place, and so its alignment."""
    with zipfile.ZipFile(path, "a") as archive:
        # libtorch wants all members in one folder, if the first lies in one.
        top = "".join(next(iter(archive.namelist()), "").partition("/")[:2])
        folder = f"{top if top.endswith('/') else ''}{_FOLDER}"
        for name, content in {_FACTS: msgspec.json.encode(example), **data}.items():
            # With no time in it, the same export gives the same bytes.
            archive.writestr(zipfile.ZipInfo(f"{folder}/{name}"), content)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    try:
        with zipfile.ZipFile(path) as archive:
            named = ((re.fullmatch(rf"([^/]*/)?{_FOLDER}/([^/]+)", one.filename), one) for one in archive.infolist())
            yield archive, {found[2]: one for found, one in named if found}
    except Exception as error:
        if not shows_damage(error):
            raise
        raise DamagedFileError(f"{path} is damaged ({error})", _AGAIN) from None
