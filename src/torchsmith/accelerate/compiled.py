"""The cache of compiled headers: a module for Clang, a precompiled header for GCC."""

import re
from pathlib import Path

import msgspec

from torchsmith.accelerate.plan import Plan
from torchsmith.accelerate.prelude import UMBRELLAS, Declined
from torchsmith.system.files import digest, draft_of, write_if_changed
from torchsmith.system.home import cache_folder, load_record, locked, save_record
from torchsmith.system.process import capture, join_words
from torchsmith.system.report import Reporter

MODULE_NAME = "torchsmith_headers"
_MODULE_FLAGS = ("-fmodules", "-fno-implicit-modules", "-fno-implicit-module-maps")
_NOT_THE_HEADERS_FAULT = re.compile("No space left|quota|out of memory|Killed|Interrupt|Terminated|signal")


class _Result(msgspec.Struct, frozen=True):
    """Written last, so an entry without one is never used."""

    size: int
    error: str


class CompiledHeaders(msgspec.Struct, frozen=True):
    plan: Plan
    folder: Path

    @property
    def is_module(self) -> bool:
        return self.plan.setup.compiler.family == "clang"

    @property
    def description(self) -> Path:
        """The small text file that is compiled."""
        return self.folder / ("module.modulemap" if self.is_module else "headers.h")

    @property
    def product(self) -> Path:
        return self.folder / ("headers.pcm" if self.is_module else "headers.h.gch")

    @property
    def use_flags(self) -> list[str]:
        """They go before the unit's own flags."""
        setup = self.plan.setup
        if not self.is_module:
            return [*setup.macros, "-include", str(self.description), "-Werror=invalid-pch"]
        flags = [*_MODULE_FLAGS, f"-fmodule-map-file={self.description}", f"-fmodule-file={MODULE_NAME}={self.product}"]
        return [*flags, *setup.macros, "-include", _umbrella_files(self.plan)[0]] if self.plan.load_first else flags

    def discard(self) -> None:
        (self.folder / "result.json").unlink(missing_ok=True)


def compiled_headers(plan: Plan, reporter: Reporter) -> CompiledHeaders:
    """Builds them unless they are there. Of several processes that need them, one builds and the others wait."""
    headers = CompiledHeaders(plan, cache_folder("headers") / digest(plan.setup.key, plan.survey.files_stamp))
    if not (result := _finished(headers)):
        with locked(headers.folder, f"another compile that prepares {plan.setup.umbrella}", reporter):
            result = _finished(headers) or _build(headers, reporter)
    if result.error:
        raise Declined(f"{plan.setup.umbrella} does not compile by itself with these flags ({result.error})")
    return headers


def _finished(headers: CompiledHeaders) -> _Result | None:
    result = load_record(headers.folder / "result.json", _Result)
    if result is None or result.error:
        return result
    is_whole = headers.description.is_file() and headers.product.is_file()
    return result if is_whole and headers.product.stat().st_size == result.size else None


def _build(headers: CompiledHeaders, reporter: Reporter) -> _Result:
    setup = headers.plan.setup
    headers.discard()
    for abandoned in headers.folder.glob(".*"):
        abandoned.unlink()
    if headers.is_module:
        write_if_changed(headers.description, _module_map(headers.plan))
        action = [*_MODULE_FLAGS, f"-fmodule-name={MODULE_NAME}", "-Xclang", "-emit-module", "-x", "c++"]
    else:
        write_if_changed(headers.description, f"#include <{setup.umbrella}>\n")
        action = ["-x", "c++-header"]
    draft = draft_of(headers.product)
    argv = [*setup.compiler.argv, *setup.flags, *action, "-c", str(headers.description), "-o", str(draft)]
    reporter.detail(join_words(argv))
    try:
        with reporter.step(f"Compiling {setup.umbrella}, once for all of your programs"):
            outcome = capture(argv)
        if outcome.status == 0:
            result = _Result(draft.replace(headers.product).stat().st_size, "")
            # ccache reads this in place of hundreds of megabytes.
            write_if_changed(headers.product.with_name(f"{headers.product.name}.sum"), headers.folder.name)
        elif (error := re.search(r"error: (.*)", outcome.messages)) and not _NOT_THE_HEADERS_FAULT.search(
            outcome.messages
        ):
            result = _Result(0, error[1])
        else:
            # Not remembered, so that the next compile tries again.
            return _Result(0, error[1] if error else f"the compiler ended with status {outcome.status}")
    finally:
        draft.unlink(missing_ok=True)
    save_record(headers.folder / "result.json", result)
    return result


def _umbrella_files(plan: Plan) -> list[str]:
    """The umbrella, and then the smaller ones that it includes."""
    endings = (str(Path("/", name)) for name in UMBRELLAS[UMBRELLAS.index(plan.setup.umbrella) :])
    files = plan.survey.files
    return [path for ending in endings for path in [next((f for f in files if f.endswith(ending)), None)] if path]


def _module_map(plan: Plan) -> str:
    """A plain #include of a listed header becomes an import, at the place where the unit wrote it."""
    quoted = (path.replace("\\", "\\\\").replace('"', '\\"') for path in _umbrella_files(plan))
    headers = "".join(f'  header "{path}"\n' for path in quoted)
    return f"module {MODULE_NAME} [system] {{\n{headers}  export *\n}}\n"
