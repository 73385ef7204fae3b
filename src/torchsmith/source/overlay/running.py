"""Runs the user's command with the overlay in it, and reads what the overlay recorded."""

import os
import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from torchsmith.binary.library import elf_definitions, format_of, read_binary
from torchsmith.binary.names import demangled
from torchsmith.diagnose.sdks import sdk_around
from torchsmith.launch.crash_handler import loads_of
from torchsmith.sdk.model import Sdk
from torchsmith.source.overlay.units import Unit
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import absolute
from torchsmith.system.process import Command, capture, find_program
from torchsmith.system.target import host_target

_TOO_EARLY = 1 << 63
_FIND_TORCH = """\
import importlib.util, sys
sys.path = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec("torch")
print(sys.executable, spec and spec.origin or "", sep="\\n")
"""


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?", Path(program).name))


def identify(program: str) -> tuple[str, Sdk | None]:
    """The real program, and the SDK that it uses. A shim such as pyenv's would load libtorch in each of its shells."""
    path = find_program(program)
    if path and is_python(program):
        python, _, module = capture([path, "-c", _FIND_TORCH]).text.strip().partition("\n")
        if not module:
            raise TorchsmithError(f"{program} cannot import torch", "Name the Python of an environment that has it.")
        library = Path(module).with_name("lib") / "libtorch_cpu.so"
        return python, (sdk_around(library.resolve()) if library.exists() else None) or sdk_around(Path(python))
    if path and format_of(Path(path)) == "elf" and read_binary(Path(path)).target == host_target():
        loads = loads_of(absolute(path))
        loaded = loads.named(r"libtorch_cpu\.so.*") if loads else []
        return path, sdk_around(loaded[0].path.resolve()) if loaded else None
    return program, None


def program_in(sdk: Sdk, program: str) -> str:
    """Some wheels ship PyTorch's own test programs."""
    own = [str(sdk.root / folder / program) for folder in ("bin", "test")]
    if found := next(filter(None, map(find_program, [program, *own])), None):
        return str(absolute(found))
    advice = f"Write it as ./{program}." if os.path.isfile(program) else f"Neither PATH nor {sdk.root / 'bin'} has it."
    if program.startswith("test_") and not os.path.isfile(program):
        advice += " A wheel's test programs are all in a pip install of it, so give that environment to --sdk."
    raise UsageError(f"{program} is not a program", advice)


def with_overlay(command: Command, runner: Sequence[str], preloads: Sequence[Path], witness: Path) -> Command:
    """LD_PRELOAD takes a space for the end of a path, so the folders go by the other variable."""
    overlay = preloads[-1]
    added = {"LD_PRELOAD": [*map(str, preloads[:-1]), overlay.name], "LD_LIBRARY_PATH": [str(overlay.parent)]}
    environment = {**command.environment, "TORCHSMITH_WITNESS": str(witness)}
    if runner:
        guest = (arg for name, values in added.items() for arg in ("-E", f"{name}={':'.join(values)}"))
        return Command((*runner, *guest, *command.argv), environment)
    for name, values in added.items():
        environment[name] = ":".join(filter(None, [*values, os.environ.get(name)]))
    return Command(command.argv, environment)


class Witnessed(msgspec.Struct, frozen=True):
    """By file, in the order of their first calls."""

    ran: dict[str, list[str]]
    ran_early: dict[str, list[str]]
    """Called as the SDK started, before the file's own globals were constructed."""


def read_witness(witness: Path, overlay: Path, units: Sequence[Unit]) -> Witnessed | None:
    """None if the overlay was never loaded."""
    data = witness.read_bytes()
    if not (records := [record for (record,) in struct.iter_unpack("<Q", data[: len(data) // 8 * 8])]):
        return None
    names = {one.address: one.name for one in elf_definitions(overlay) if one.is_function}
    own: dict[str, set[str]] = {unit.name: set() for unit in units}
    for unit in units:
        # A weak function comes from a header, and anybody may have called it.
        own[unit.name] |= {one.name for one in elf_definitions(unit.output) if not one.is_weak}

    def by_file(chosen: Iterable[int]) -> dict[str, list[str]]:
        called = list(dict.fromkeys(names.get(record & ~_TOO_EARLY, "") for record in chosen if record))
        return {file: [demangled(name) for name in called if name and name in own[file]] for file in own}

    return Witnessed(by_file(records), by_file(record for record in records if record & _TOO_EARLY))
