"""Runs the exporter in the user's Python, and finishes the file that it wrote."""

import json
import keyword
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.build.python import Interpreter
from torchsmith.diagnose.files.model import SUFFIXES
from torchsmith.model.example import ITEM_BYTES, Example, add_example
from torchsmith.model.stack import clear_executable_stack
from torchsmith.system.errors import BuildFailedError, TorchsmithError, UsageError
from torchsmith.system.files import absolute, read_if_present
from torchsmith.system.process import Command, join_args, started
from torchsmith.system.report import Reporter

_EXPORTER = Path(__file__).parent / "in_python" / "torchsmith_export.py"
_DYNAMIC = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.+?)(?::([0-9]{1,12})?\.\.([0-9]{1,12})?)?")
_PLACE = re.compile(r"(?:(.+)\.)?([0-9]{1,3})")
_KEPT_OUTPUT_BYTES = 1 << 20
# The linker's, about a flag that is then cleared.
_STACK_WARNING = re.compile(rb"missing \.note\.GNU-stack section|ld: NOTE: This behaviour is deprecated")


class Function(msgspec.Struct, frozen=True):
    file: Path
    name: str


class Dynamic(msgspec.Struct, frozen=True):
    """A size that may vary."""

    name: str
    places: tuple[tuple[str, int], ...]
    """Each an input's name, or nothing for all inputs, and a dimension."""
    min: int = 1
    max: int | None = None


class _Result(msgspec.Struct):
    example: Example | None = None
    notes: list[str] = []
    cause: str = ""
    next_step: str = ""


def parse_function(text: str) -> Function:
    file, _, name = text.rpartition(":")
    path = Path(file if file and name.isidentifier() else text)
    if path.suffix in SUFFIXES:
        raise UsageError(
            f"{path} is a saved file, and `model export` takes the Python code that makes a model",
            "Write a function that builds the module, loads its weights, and returns it with example inputs."
            " Then name that, as in model.py:make.",
        )
    if path.suffix != ".py" or path == Path(text):
        raise UsageError(f"{text} names no function of a Python file", "Write FILE.py:FUNCTION, as in model.py:make.")
    if not os.path.isfile(path):
        raise TorchsmithError(f"{path} does not exist", "Check the path.")
    return Function(absolute(path), name)


def parse_dynamic(texts: Sequence[str]) -> tuple[Dynamic, ...]:
    parsed: dict[str, Dynamic] = {}
    for text in texts:
        found = _DYNAMIC.fullmatch(text)
        places = [_PLACE.fullmatch(place) for place in found[2].split(",")] if found else []
        if not found or not all(places) or keyword.iskeyword(found[1]):
            raise UsageError(
                f"--dynamic cannot read {text}",
                "Write NAME=[INPUT.]DIMENSION,...[:MIN..MAX], as in batch=0 or length=ids.1,mask.1:1..512.",
            )
        name, low, high = found[1], int(found[3] or 1), int(found[4]) if found[4] else None
        if low < 1 or (high is not None and high <= low):
            raise UsageError(f"the range of {text} is not valid", "Start it at 1 or more, and end it above its start.")
        if name in parsed:
            raise UsageError(f"--dynamic has {name} twice", "List all of its places at once, with commas between.")
        parsed[name] = Dynamic(name, tuple((one[1] or "", int(one[2])) for one in places if one), low, high)
    return tuple(parsed.values())


def torch_version_of(python: Interpreter) -> str:
    text = "".join(read_if_present(folder / "version.py") for folder in python.torch_dirs)
    if found := re.search(r"""(?m)^__version__\b[^=\n]*= *['"]([^'"]+)""", text):
        return found[1]
    raise TorchsmithError(
        f"{python.executable} has no torch",
        f"Activate the environment that has your model, name its Python with --python, or run"
        f" `{join_args([str(python.executable), '-m', 'pip', 'install', 'torch'])}`.",
    )


def export_to(
    model: Path,
    function: Function,
    python: Interpreter,
    dynamic: Sequence[Dynamic],
    tolerance: float | None,
    reporter: Reporter,
) -> None:
    """`model` is a .pt or .pt2 in an empty folder."""
    folder = model.parent
    request = {
        "file": str(function.file),
        "function": function.name,
        "model": model.name,
        "dynamic": msgspec.to_builtins(dynamic),
        "tolerance": tolerance,
        "dtypes": list(ITEM_BYTES),
        "verbose": reporter.verbose,
    }
    (folder / "request.json").write_text(json.dumps(request), encoding="utf-8")
    # PYTHONSAFEPATH would keep the exporter from its own modules.
    variables = {"PYTHONSAFEPATH": ""}
    if (python.prefix / "conda-meta").is_dir():
        # conda-forge's AOTInductor finds its headers so, and the environment may not be the active one.
        variables["CONDA_PREFIX"] = str(python.prefix)
    command = Command(
        (str(python.executable), "-u", "-Wignore:Failed to initialize NumPy", str(_EXPORTER), str(folder)), variables
    )
    output = b""
    with reporter.step(f"Exporting {function.file.name}:{function.name}"), started(command) as child:
        while child.stdout and (data := child.stdout.readline(1 << 16)):
            reporter.relay(b"" if _STACK_WARNING.search(data) else data)
            output = (output + data)[-_KEPT_OUTPUT_BYTES:]
    if not (folder / "result.json").is_file():
        cause = f"{python.executable} ended with status {child.returncode} before the export was done"
        raise BuildFailedError(cause).of(command.argv, output)
    # json lets through the lone surrogates of a path that is no UTF-8.
    result = msgspec.convert(json.loads((folder / "result.json").read_bytes()), _Result)
    if result.example is None:
        raise TorchsmithError(result.cause, result.next_step)
    for note in result.notes:
        reporter.note(note)
    clear_executable_stack(model)
    add_example(model, result.example, {name: (folder / name).read_bytes() for name in result.example.members})
