"""The forms that compiled headers take: a module for Clang, and a precompiled header for GCC and for cl."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec

from torchsmith.accelerate.command import Argument
from torchsmith.accelerate.flags import code_flags, has_debug_information
from torchsmith.accelerate.plan import Plan
from torchsmith.accelerate.prelude import UMBRELLAS
from torchsmith.accelerate.ready_code import CODE_FLAGS, store_code
from torchsmith.system.files import digest
from torchsmith.system.home import cache_folder
from torchsmith.toolchain.choice import Toolchain

MODULE_NAME = "torchsmith_headers"
LEARNED_NAME = f"{MODULE_NAME}_learned"


class CompiledHeaders(msgspec.Struct, frozen=True):
    """One entry of the cache. Each form says how it is made and used."""

    plan: Plan
    folder: Path

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan, cache_folder("headers") / digest(cls.__name__, plan.setup.key, plan.survey.files_stamp))

    @property
    def label(self) -> str:
        return "precompiled header"

    @property
    def product(self) -> Path:
        raise NotImplementedError

    @property
    def texts(self) -> dict[Path, str]:
        """The small files that it is made from."""
        raise NotImplementedError

    def build_commands(self, draft: Path, toolchain: Toolchain) -> list[list[str]]:
        raise NotImplementedError

    @property
    def use_flags(self) -> list[str]:
        """They go before the unit's own flags."""
        raise NotImplementedError

    @property
    def linked_files(self) -> list[Path]:
        """What an object that was compiled with it still needs when it is linked."""
        return []

    @property
    def code_stores(self) -> list[Path]:
        """The code that an object which was compiled with it lacks."""
        return []

    def finish(self) -> None:
        """What comes after its commands."""

    @property
    def _compile(self) -> list[str]:
        return [*self.plan.setup.compiler.argv, *self.plan.setup.flags, "-c"]


class Module(CompiledHeaders, frozen=True):
    code_flags: tuple[str, ...] | None = None
    """With these, the headers' inline functions are compiled along, and a unit's compile leaves them out."""

    @property
    def label(self) -> str:
        return "module" if self.code_flags is None else "module with its code"

    @property
    def without_code(self) -> "Module":
        return Module.of(self.plan)

    @property
    def product(self) -> Path:
        return self.folder / "headers.pcm"

    @property
    def texts(self) -> dict[Path, str]:
        # A plain #include of a listed header becomes an import, at the place where the unit wrote it.
        quoted = (path.replace("\\", "\\\\").replace('"', '\\"') for path in self._umbrella_files)
        headers = "".join(f'  header "{path}"\n' for path in quoted)
        return {self._map: f"module {MODULE_NAME} [system] {{\n{headers}  export *\n}}\n"}

    def build_commands(self, draft: Path, toolchain: Toolchain) -> list[list[str]]:
        return [self._emit(draft, f"-fmodule-name={MODULE_NAME}"), *self.code_commands(draft)]

    def _emit(self, draft: Path, *module_flags: str) -> list[str]:
        is_cl = self.plan.setup.compiler.speaks_msvc
        files = [f"/Tp{self._map}", f"/Fo{draft}"] if is_cl else ["-x", "c++", str(self._map), "-o", str(draft)]
        with_code = [] if self.code_flags is None else [*CODE_FLAGS, "-Xclang", "-fmodules-codegen"]
        return [*self._compile, *self._module_flags(*module_flags), *with_code, "-Xclang", "-emit-module", *files]

    def code_commands(self, module: Path) -> list[list[str]]:
        if self.code_flags is None:
            return []
        files = ["-x", "pcm", str(module), "-o", str(self.folder / "code.o")]
        return [[*self._compile, *self.code_flags, *CODE_FLAGS, "-w", *files]]

    @property
    def code_stores(self) -> list[Path]:
        return [] if self.code_flags is None else [self.folder / "code"]

    def finish(self) -> None:
        if self.code_flags is not None:
            store_code(self.folder / "code.o", self.folder / "code")

    @property
    def import_flags(self) -> list[str]:
        return [f"-fmodule-map-file={self._map}", f"-fmodule-file={MODULE_NAME}={self.product}"]

    @property
    def use_flags(self) -> list[str]:
        flags = self._module_flags(*self.import_flags)
        force = "/FI" if self.plan.setup.compiler.speaks_msvc else "-include"
        return [*flags, *self.plan.setup.macros, force, self._umbrella_files[0]] if self.plan.load_first else flags

    def _module_flags(self, *more: str) -> list[str]:
        # Apple's Clang ignores the first flag in C++ without the second.
        flags = ["-fmodules", "-fcxx-modules", "-fno-implicit-modules", "-fno-implicit-module-maps", *more]
        return [f"/clang:{flag}" for flag in flags] if self.plan.setup.compiler.speaks_msvc else flags

    @property
    def _map(self) -> Path:
        return self.folder / "module.modulemap"

    @property
    def _umbrella_files(self) -> list[str]:
        """The umbrella, and then the smaller ones that it includes."""
        endings = (str(Path("/", name)) for name in UMBRELLAS[UMBRELLAS.index(self.plan.setup.umbrella) :])
        return list(filter(None, map(self.plan.survey.file_ending_in, endings)))


class Learned(Module, frozen=True, kw_only=True):
    """One unit's instantiations, on top of the module of the headers."""

    base: Module

    @classmethod
    def over(cls, base: Module, entry: str) -> Self:
        return cls(base.plan, cache_folder("learned") / entry, base.code_flags, base=base)

    @property
    def label(self) -> str:
        return f"{self.base.label}, and learned templates"

    @property
    def header(self) -> Path:
        return self.folder / "uses.h"

    @property
    def texts(self) -> dict[Path, str]:
        # Without the export, Clang marks each template as instantiated but cannot see its definition.
        return {self._map: f'module {LEARNED_NAME} [system] {{ header "{self.header.name}" export * }}\n'}

    @property
    def emit_command(self) -> list[str]:
        all_errors = ["-w", "-ferror-limit=0", "-fno-spell-checking", "-fno-caret-diagnostics"]
        return [*self._emit(self.product, f"-fmodule-name={LEARNED_NAME}", *self.base.import_flags), *all_errors]

    @property
    def code_stores(self) -> list[Path]:
        return [*self.base.code_stores, *super().code_stores]

    @property
    def use_flags(self) -> list[str]:
        # It is loaded but never imported, so the unit sees none of its names.
        return [*self.base.use_flags, f"-fmodule-file={self.product}"]


class GccHeader(CompiledHeaders, frozen=True):
    @property
    def product(self) -> Path:
        return self.folder / "headers.h.gch"

    @property
    def texts(self) -> dict[Path, str]:
        # ccache reads the .sum file in place of hundreds of megabytes.
        header = {self.folder / "headers.h": f"#include <{self.plan.setup.umbrella}>\n"}
        return {**header, self.folder / "headers.h.gch.sum": self.folder.name}

    def build_commands(self, draft: Path, toolchain: Toolchain) -> list[list[str]]:
        return [[*self._compile, "-x", "c++-header", str(self.folder / "headers.h"), "-o", str(draft)]]

    @property
    def use_flags(self) -> list[str]:
        return [*self.plan.setup.macros, "-include", str(self.folder / "headers.h"), "-Werror=invalid-pch"]


class ClHeader(CompiledHeaders, frozen=True):
    """cl also makes an object that each program must link. A directive in each unit tells the linker."""

    @property
    def product(self) -> Path:
        return self.folder / "headers.pch"

    @property
    def linked_files(self) -> list[Path]:
        return [self.folder / "headers.lib"]

    @property
    def texts(self) -> dict[Path, str]:
        # The mark makes cl read the path as UTF-8 in any code page.
        directive = f'\ufeff#pragma comment(lib, "{self.linked_files[0].as_posix()}")\n'
        header = {self.folder / "headers.h": f"#include <{self.plan.setup.umbrella}>\n"}
        return {**header, self.folder / "empty.cpp": "\n", self.folder / "link.h": directive}

    def build_commands(self, draft: Path, toolchain: Toolchain) -> list[list[str]]:
        header, code = self.folder / "headers.h", self.folder / "headers.obj"
        files = [f"/Yc{header}", f"/FI{header}", f"/Fp{draft}", f"/Fo{code}", f"/Tp{self.folder / 'empty.cpp'}"]
        archive = [toolchain.companion("lib"), "/nologo", f"/OUT:{self.linked_files[0]}", str(code)]
        return [[*self._compile, "/nologo", "/external:W0", *files], archive]

    @property
    def use_flags(self) -> list[str]:
        header = self.folder / "headers.h"
        files = [f"/Yu{header}", f"/Fp{self.product}", f"/FI{header}", f"/FI{self.folder / 'link.h'}"]
        # Macros that the header never reads may differ, and cl would warn about each.
        quiet = (
            ["/wd4005", "/wd4605", "/wd4651"] if self.plan.setup.compiler.family == "msvc" else ["-Wno-clang-cl-pch"]
        )
        return [*self.plan.setup.macros, *files, *quiet]


def best_module(plan: Plan, flags: Sequence[Argument]) -> Module:
    """For the bundled Clang. Code that is compiled ahead has no debug information, so -g does without."""
    plain = Module.of(plan)
    if has_debug_information(flags):
        return plain
    return Module(plan, plain.folder.with_name(digest(plain.folder.name, code_flags(flags))), code_flags(flags))


def forms_for(plan: Plan) -> list[type[CompiledHeaders]]:
    """The best first."""
    forms: dict[str, list[type[CompiledHeaders]]] = {"gcc": [GccHeader], "clang": [Module], "msvc": [ClHeader]}
    return forms.get(plan.setup.compiler.family) or [Module, *([ClHeader] if plan.load_first else [])]
