"""Which compiler a command uses, and why."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import absolute
from torchsmith.system.report import Reporter
from torchsmith.toolchain.bundled import stand_in_for
from torchsmith.toolchain.compiler import INSTALL_A_COMPILER, Compiler, describe_compiler

WRAPPER_NAME = "torchsmith-c++"
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_USUAL_NAMES = ("c++", "g++", "clang++")


class Toolchain(msgspec.Struct, frozen=True):
    compiler: Compiler
    """Links, and compiles whatever takes the plain path."""
    launcher: tuple[str, ...] = ()
    """ccache or the like, which goes in front of each compile."""
    stand_in: Compiler | None = None
    """The bundled Clang, where it may compile in place of GCC."""
    accelerate: bool = True
    is_named: bool = False

    @property
    def label(self) -> str:
        if self.stand_in:
            return f"bundled {self.stand_in.label} with {self.compiler.label}'s libraries"
        return self.compiler.label


def choose_toolchain(named: dict[str, str | None], reporter: Reporter, *, accelerate: bool) -> Toolchain:
    """`named` maps each option or setting that can name a compiler to its value, the strongest first."""
    variables = {variable: os.environ.get(variable) for variable in ("TORCHSMITH_CXX", "CXX")}
    for origin, text in {**named, **variables}.items():
        # `make CXX=torchsmith-c++` hands that variable down to the wrapper itself.
        if text and WRAPPER_NAME not in text:
            reporter.detail(f"compiler: {text}, named by {origin}")
            return toolchain_of(_words_of(text), accelerate=accelerate, is_named=True)
    for name in _USUAL_NAMES:
        if shutil.which(name):
            toolchain = toolchain_of([name], accelerate=accelerate, is_named=False)
            reporter.detail(f"compiler: none is named, and {toolchain.compiler.argv[0]} is the first on PATH")
            if toolchain.stand_in:
                reporter.detail("compiler: the bundled Clang stands in for it, since GCC has no header modules")
            return toolchain
    raise TorchsmithError("no C++ compiler or standard library was found on PATH", INSTALL_A_COMPILER)


def toolchain_of(words: Sequence[str], *, accelerate: bool, is_named: bool) -> Toolchain:
    """`words` is a compiler, perhaps with a launcher before it and flags after it. A named one is obeyed."""
    launcher = [_on_path(word) for word in words[:-1] if is_launcher(word)]
    program, *flags = words[len(launcher) :]
    path = _on_path(program)
    # Distributions put links named g++ that lead to ccache at the front of PATH.
    if is_launcher(real := str(Path(path).resolve())):
        launcher, path = launcher or [real], _behind_launcher(Path(program).name)
    compiler = describe_compiler([path, *flags])
    stand_in = stand_in_for(compiler) if accelerate and not is_named else None
    return Toolchain(compiler, tuple(launcher), stand_in, accelerate, is_named)


def is_launcher(program: str) -> bool:
    return Path(program).stem in _LAUNCHERS


def _words_of(text: str) -> list[str]:
    if shutil.which(text):
        return [text]
    try:
        return shlex.split(text) or [text]
    except ValueError:
        return [text]


def _on_path(program: str) -> str:
    if found := shutil.which(program):
        return str(absolute(found))
    raise TorchsmithError(
        f"the compiler {program} was not found", "Give its full path, or check --compiler, CXX and torchsmith.toml."
    )


def _behind_launcher(name: str) -> str:
    for folder in os.get_exec_path():
        if (found := shutil.which(name, path=folder)) and not is_launcher(str(Path(found).resolve())):
            return str(absolute(found))
    raise TorchsmithError(f"PATH has no {name} behind its link to a compiler cache", INSTALL_A_COMPILER)
