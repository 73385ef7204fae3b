"""What a model takes, returns, calls and needs, from its file alone. Nothing is unpickled or run."""

import re
import zipfile
from pathlib import Path
from typing import Literal

import msgspec

from torchsmith.binary.library import read_symbols
from torchsmith.binary.versions import newest_tag, tags_needed
from torchsmith.diagnose.files import aoti
from torchsmith.diagnose.files.model import MOST_CODE_BYTES, TITLES, Model, read_model
from torchsmith.diagnose.rules.run.models import unloadable
from torchsmith.model.example import Example, read_example
from torchsmith.system.archive import shows_damage
from torchsmith.system.errors import DamagedFileError, TorchsmithError

_SHIM = re.compile(r"_?aoti_torch_(?:cpu|cuda|xpu|mps)_(\w+)")
_CALLED_BY_NAME = re.compile(rb'"target": *"(\w+::\w+)')
_TOP_CLASS = re.compile(rb"\x80\x02c([\w.]+)\n(\w+)\n")
_STORAGE_DEVICE = re.compile(rb"X[\x04-\x08]\0\0\0((?:cuda|xpu|mps):\d+)")


class Needs(msgspec.Struct, frozen=True):
    """Each version is the oldest that will do. Only a package has native code, and so the fields after `device`."""

    device: str
    target: str | None = None
    glibc: str | None = None
    libstdcxx: str | None = None
    libraries: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    gpu_architectures: tuple[str, ...] = ()
    executable_stack: bool = False


class Facts(msgspec.Struct, frozen=True):
    path: Path
    format: Literal["torchscript", "aotinductor"]
    example: Example | None
    forward: str | None
    """As TorchScript declares it."""
    operators: tuple[str, ...]
    """For a package, those that it leaves to libtorch. The rest is compiled into it."""
    needs: Needs

    @property
    def title(self) -> str:
        return TITLES["compiled" if self.format == "aotinductor" else "torchscript"]


def loadable_model(path: Path) -> Model:
    if not path.is_file():
        cause = f"{path} is not a file" if path.exists() else f"{path} does not exist"
        raise TorchsmithError(cause, "Name a .pt or .pt2 file. `torchsmith model export` writes one.")
    model = read_model(path)
    if model.form in ("torchscript", "compiled"):
        return model
    fix = unloadable(model).fix
    if model.form in ("checkpoint", "exported", "other"):
        fix = (
            "Write a function that builds the module, loads its weights, and returns it with example inputs."
            " Then run `torchsmith model export FILE.py:FUNCTION -o model.pt2`."
        )
    raise TorchsmithError(f"{path} is {TITLES[model.form]}, which libtorch cannot run", fix)


def read_facts(path: Path) -> Facts:
    model = loadable_model(path)
    example = read_example(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if model.form == "compiled":
                return _of_package(path, archive, example)
            return _of_torchscript(model, archive, example)
    except Exception as error:
        if not shows_damage(error):
            raise
        raise DamagedFileError(f"{path} is damaged ({error})", "Copy or export it again.") from None


def _start_of(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as stream:
        return stream.read(MOST_CODE_BYTES)


def _device_of(example: Example | None, others: list[str]) -> str:
    stored = [one.device for one in example.members.values()] if example else []
    return next((one.partition(":")[0] for one in [*stored, *others] if one != "cpu"), "cpu")


def _of_torchscript(model: Model, archive: zipfile.ZipFile, example: Example | None) -> Facts:
    names = {name.partition("/")[2]: name for name in archive.namelist()}
    pickle = _start_of(archive, names["data.pkl"])
    forward = None
    # The pickle begins with the name of the module's class.
    if (top := _TOP_CLASS.match(pickle)) and (name := names.get(f"code/{top[1].decode().replace('.', '/')}.py")):
        body = _start_of(archive, name).partition(b"class %b(" % top[2])[2].partition(b"\nclass ")[0]
        if declared := body.partition(b"def forward(self")[2].partition(b":\n")[0].decode(errors="replace"):
            forward = "forward(" + re.sub(r"^[^,)]*,? ?", "", " ".join(declared.split()))
    devices = [*(one.decode() for one in _STORAGE_DEVICE.findall(pickle)), *model.devices]
    return Facts(model.path, "torchscript", example, forward, model.operators, Needs(_device_of(example, devices)))


def _of_package(path: Path, archive: zipfile.ZipFile, example: Example | None) -> Facts:
    lists = (_start_of(archive, name) for name in archive.namelist() if name.endswith(".json"))
    operators = {name.decode() for text in lists for name in _CALLED_BY_NAME.findall(text)}
    with aoti.unpacked(path) as package:
        libraries, tags = package.libraries, tags_needed(package.libraries)
        calls = (_SHIM.fullmatch(one.name) for library in libraries for one in read_symbols(library.path).wanted)
        operators.update(call[1] for call in calls if call)
    needs = Needs(
        _device_of(example, ["cuda"] if package.gpu_code else []),
        str(libraries[0].target) if libraries else None,
        newest_tag(tags, "GLIBC_").removeprefix("GLIBC_") or None,
        newest_tag(tags, "GLIBCXX_") or None,
        tuple(sorted({name for library in libraries for name in library.needed})),
        package.cpu_features,
        tuple(map(str, package.gpu_code)),
        any(library.has_executable_stack for library in libraries),
    )
    return Facts(path, "aotinductor", example, None, tuple(sorted(operators)), needs)
