"""The user's Python and its torch, which `build --python` builds a module for. torch is never imported."""

import os
import re
from pathlib import Path

import msgspec

from torchsmith.binary.raw import mapped
from torchsmith.sdk.describe import describe
from torchsmith.sdk.layout import Layout, find_layout
from torchsmith.sdk.model import Sdk
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import absolute, read_if_present
from torchsmith.system.process import capture, find_program, join_args

# It runs in the user's folder, where a json.py or a torch folder must not count. Old Pythons can run it too.
_PROBE = """\
import sys
sys.path[:] = filter(None, sys.path)
import importlib.machinery, importlib.util, json, site, sysconfig
torch = importlib.util.find_spec("torch")
print()
print(json.dumps({
    "executable": sys.executable,
    "version": sysconfig.get_python_version(),
    "prefix": sys.prefix,
    "base_prefix": sys.base_exec_prefix,
    "include_dirs": [sysconfig.get_path("include"), sysconfig.get_path("platinclude")],
    "suffixes": importlib.machinery.EXTENSION_SUFFIXES,
    "search_path": sys.path + [site.getusersitepackages()],
    "torch_dirs": list(torch.submodule_search_locations or ()) if torch and torch.origin else [],
}))
"""
_BINDINGS = ("libtorch_python.so", "libtorch_python.dylib", "torch_python.lib")
_PYBIND11_KEY = re.compile(rb"__pybind11_(?:internals|module_local)_v\d+(_[a-z]+)(_lib[a-z]+)?(\w*?)__")
_ACTIVATE = "activate the environment that has your torch"


class Interpreter(msgspec.Struct, frozen=True):
    """What it says of itself."""

    executable: Path
    version: str
    prefix: Path
    base_prefix: Path
    include_dirs: tuple[Path, ...]
    suffixes: tuple[str, ...]
    """The endings of the modules that it imports, its own first."""
    search_path: tuple[Path, ...]
    torch_dirs: tuple[Path, ...]


class Python(msgspec.Struct, frozen=True):
    program: Path
    """As it was found. It may be a script that starts the interpreter, as pyenv's shims are."""
    interpreter: Interpreter
    sdk: Sdk
    bindings: Path
    """libtorch_python."""
    abi_defines: tuple[str, ...]
    nvcc_defines: tuple[str, ...]

    def deciding_files(self) -> list[Path] | None:
        """While these stay the same, so do its facts. None behind a shim, which may start another Python each time."""
        own = self.interpreter
        if self.program.resolve() != own.executable.resolve():
            return None
        on_path = [absolute(folder) / name for folder in os.get_exec_path() for name in ("python3", "python")]
        added = [path for folder in own.search_path for path in folder.glob("*.pth")]
        of_torch = [self.bindings, *own.torch_dirs, *map(_build_helper, own.torch_dirs)]
        return [self.program, own.prefix / "pyvenv.cfg", *on_path, *own.search_path, *added, *of_torch]


def users_python() -> Python:
    program = _find_interpreter()
    return describe_python(program, _ask(program))


def users_interpreter(named: Path | None) -> Interpreter:
    """For running it, which needs no headers."""
    return _ask(named or _find_interpreter())


def _find_interpreter() -> Path:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            places = (absolute(prefix) / name for name in ("bin/python", "Scripts/python.exe", "python.exe"))
            if found := next(filter(os.path.isfile, places), None):
                return found
            raise TorchsmithError(
                f"{variable} names {prefix}, which has no Python", f"Unset {variable}, or {_ACTIVATE}."
            )
    # On Windows, python3 is usually a link to the Microsoft Store.
    for name in ("python", "python3") if os.name == "nt" else ("python3", "python"):
        if on_path := find_program(name):
            return absolute(on_path)
    raise TorchsmithError("this needs a Python, and PATH has no python3", f"Install one, or {_ACTIVATE}.")


def _ask(program: Path) -> Interpreter:
    try:
        outcome = capture([program, "-c", _PROBE])
    except OSError as error:
        problem = error.strerror or ""
    else:
        # A sitecustomize.py may have printed something first.
        answer = outcome.stdout.strip().rpartition(b"\n")[2]
        try:
            return msgspec.json.decode(answer, type=Interpreter, dec_hook=lambda _, text: absolute(text))
        except msgspec.DecodeError:
            problem = outcome.messages.strip().rpartition("\n")[2]
    raise TorchsmithError(
        f"{program} does not answer as Python 3 does" + (f": {problem}" if problem else ""),
        f"Repair it, or {_ACTIVATE}.",
    )


def describe_python(program: Path, interpreter: Interpreter) -> Python:
    name = interpreter.executable
    install = join_args([str(name), "-m", "pip", "install"])
    if not interpreter.torch_dirs:
        raise TorchsmithError(
            f"--python builds against the torch of {name}, which has none",
            f"Run `{install} torch`, or {_ACTIVATE}.",
        )
    layout = _layout_of(interpreter)
    folders = [layout.library_dir, *(folder / "lib" for folder in interpreter.torch_dirs)] if layout else []
    bindings = next((path for folder in folders for file in _BINDINGS if (path := folder / file).is_file()), None)
    if not layout or not bindings:
        raise TorchsmithError(
            f"the torch in {interpreter.torch_dirs[0]} lacks {'libtorch_python' if layout else 'its C++ headers'}",
            f"Run `{install} --force-reinstall torch`. For Debian's torch, run `apt-get install libtorch-dev`.",
        )
    if not (interpreter.include_dirs[0] / "Python.h").is_file():
        raise TorchsmithError(
            f"{name} was installed without its headers: {interpreter.include_dirs[0]} has no Python.h",
            f"Install them. On Debian and Ubuntu, run `apt-get install python{interpreter.version}-dev`.",
        )
    helper = "".join(read_if_present(_build_helper(folder)) for folder in interpreter.torch_dirs)
    sdk = describe(layout)
    passes_abi = "_PYBIND11_" in helper and sdk.target.system != "windows"
    for_nvcc = re.search(r"^COMMON_NVCC_FLAGS = \[(.*?)\]", helper, re.MULTILINE | re.DOTALL)
    nvcc_defines = tuple(re.findall(r"""["']-D(\w+)["']""", for_nvcc[1])) if for_nvcc else ()
    return Python(program, interpreter, sdk, bindings, _pybind11_abi(bindings) if passes_abi else (), nvcc_defines)


def _layout_of(interpreter: Interpreter) -> Layout | None:
    """An editable install keeps its headers and libraries apart from its .py files."""
    editable = (one for one in interpreter.search_path if any(one.glob("torch-*.dist-info/direct_url.json")))
    return next(filter(None, map(find_layout, [*interpreter.torch_dirs, *editable])), None)


def _build_helper(torch_dir: Path) -> Path:
    return torch_dir / "utils" / "cpp_extension.py"


def _pybind11_abi(bindings: Path) -> tuple[str, ...]:
    """pybind11 shares types only among modules with the same key, and before version 3 that named the compiler.

    cpp_extension takes the key's parts from `torch._C`. Here they come from the key itself, a string in the library.
    """
    with mapped(bindings) as data:
        parts = found.groups(b"") if (found := _PYBIND11_KEY.search(data)) else ()
    names = ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
    return tuple(f'PYBIND11_{name}="{part.decode()}"' for name, part in zip(names, parts, strict=False))
