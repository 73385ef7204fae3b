"""The commands that compile the edited files as the SDK's build did, against the SDK's own headers."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.build.loose.commands import Commands
from torchsmith.build.setup import BuildOptions, Setup
from torchsmith.recipe.gnu import compile_flags
from torchsmith.source.checkout.describe import Checkout
from torchsmith.source.overlay.macros import BuildFacts, kernel_flags
from torchsmith.system.files import digest
from torchsmith.toolchain.compiler import Compiler

_VENDORED = (
    *("fmt/include", "FP16/include", "FXdiv/include", "pthreadpool/include", "cpuinfo/include", "eigen", "pocketfft"),
    *("ideep/include", "ideep/mkl-dnn/include", "XNNPACK/include", "fbgemm/include", "flatbuffers/include"),
    *("kineto/libkineto/include", "nlohmann/include", "miniz-*"),
)
_DECLARATIONS = Path(__file__).with_name("declarations")
# An error message holds its place in the source, and moving a function does not change what it does.
_NO_PLACES = {"__LINE__": "0", "__builtin_LINE()": "0", "__FILE__": '""', "__func__": '""'}


class Unit(msgspec.Struct, frozen=True):
    source: Path
    name: str
    """As the user knows the file."""
    compiler: Compiler
    flags: tuple[str, ...]
    folder: Path
    earlier: Path | None = None
    """A file that is compiled in the place of `source`."""
    has_places: bool = True
    headers: str = ""
    """The format of the compiled headers that its object comes from, if any."""

    @property
    def is_for_comparing(self) -> bool:
        """It is no part of the overlay, and has no output if it does not compile."""
        return bool(self.earlier) or not self.has_places

    @property
    def title(self) -> str:
        return f"the SDK's version of {self.name}" if self.earlier else self.name

    @property
    def macros(self) -> dict[str, str]:
        return {} if self.has_places else _NO_PLACES

    @property
    def command(self) -> tuple[str, ...]:
        """Without acceleration."""
        more = ["-w", *(f"-D{name}={value}" for name, value in self.macros.items())] if self.is_for_comparing else []
        if self.earlier:
            more += [f"-iquote{self.source.parent}", f"-fmacro-prefix-map={self.earlier.parent}={self.source.parent}"]
        return (*self.compiler.argv, *self.flags, *more, "-c", str(self.earlier or self.source))

    @property
    def output(self) -> Path:
        return self.folder / f"{self.source.stem}-{digest(self.command, self.headers)}.o"


def plan_units(
    files: dict[str, Path],
    checkout: Checkout | None,
    setup: Setup,
    options: BuildOptions,
    facts: BuildFacts,
    sets: Sequence[str],
    folder: Path,
) -> list[Unit]:
    compiler, own = setup.toolchain.compiler, Commands(setup, options, None)
    flags = [*compile_flags(setup.recipe), *facts.flags, "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
    # For objects.py.
    flags += ["-ffunction-sections", "-fdata-sections"]
    flags += [*_include_flags(checkout, setup), *own.code_flags, *own.preprocessor_flags]
    # For witness.c. The headers' own functions would only slow it down.
    folders = [*map(str, setup.recipe.include_dirs), *compiler.include_dirs]
    headers = (path.replace(",", r"\,") for path in dict.fromkeys([*folders, *map(os.path.realpath, folders)]))
    watched = ["-finstrument-functions", f"-finstrument-functions-exclude-file-list={','.join(headers)}"]
    if compiler.family == "clang":
        # Clang's OpenMP would bring a second runtime into the process.
        flags, watched = [flag for flag in flags if flag != "-fopenmp"], ["-finstrument-functions-after-inlining"]
    units = []
    for name, source in files.items():
        library = "C10" if name.startswith("c10/") else "CAFFE2"
        for for_set in kernel_flags(source, sets, checkout.root if checkout else None):
            units.append(
                Unit(source, name, compiler, (*flags, *watched, f"-D{library}_BUILD_MAIN_LIB", *for_set), folder)
            )
    return units


def _include_flags(checkout: Checkout | None, setup: Setup) -> list[str]:
    """After the SDK's, so the checkout supplies only what was not installed. Vendored ones go before the system's."""
    sdk = setup.recipe.sdk
    # conda keeps some headers with the Python package.
    vendored = sorted(sdk.root.glob("lib/python3*/site-packages/torch/include"))[:1]
    if checkout is None:
        return [f"-isystem{folder}" for folder in vendored]
    root = checkout.root
    vendored += [
        folder for parent in ("third_party", "debian") for name in _VENDORED for folder in root.glob(f"{parent}/{name}")
    ]
    own = [root / "aten/src", root, root / "aten/src/ATen/native/quantized/cpu/qnnpack/include"]
    return [*(f"-isystem{folder}" for folder in [*own, *vendored]), f"-idirafter{_DECLARATIONS}"]
