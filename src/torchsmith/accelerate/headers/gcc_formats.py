"""GCC's two header formats: a precompiled outline with prebuilt code, and a precompiled header with every body."""

import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from pathlib import Path

from torchsmith.accelerate.flags import has_debug_information
from torchsmith.accelerate.headers.formats import CompiledHeaders
from torchsmith.accelerate.headers.overloads import library_prefixes
from torchsmith.accelerate.headers.preprocessed import split_segments
from torchsmith.accelerate.prebuilt import SECTION_FLAGS, store_code
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.command import parse_command_line

_CODE = "code"
# Bytes pass through this encoding unchanged.
_BYTES = "latin-1"


class GccHeader(CompiledHeaders, frozen=True):
    @property
    def product(self) -> Path:
        return self.folder / "headers.h.gch"

    @property
    def texts(self) -> dict[Path, str]:
        return {
            # GCC reads this only if it cannot use the .gch file beside it.
            self.folder / "headers.h": "#error the precompiled header is unusable\n",
            self._umbrella: self.plan.setup.text,
            # ccache reads this in place of hundreds of megabytes.
            self.folder / "headers.h.gch.sum": self.folder.name,
        }

    def build_commands(self, draft: Path, toolchain: Toolchain) -> Iterator[list[str]]:
        yield [*self._compile, "-w", "-x", "c++-header", str(self._umbrella), "-o", str(draft)]

    @property
    def use_flags(self) -> list[str]:
        # With -pipe the assembler runs beside the compiler.
        return [*self.plan.setup.macros, "-include", str(self.folder / "headers.h"), "-Winvalid-pch", "-pipe"]

    @property
    def flags_as_text(self) -> list[str]:
        """To read what was precompiled, for a compile that GCC would refuse the precompiled header."""
        return [*self.plan.setup.macros, "-include", str(self._umbrella)]

    @property
    def _umbrella(self) -> Path:
        return self.folder / "umbrella.h"


class Outline(GccHeader, frozen=True):
    """The same compiler, with the same flags, makes the code of the missing bodies from the real headers."""

    @property
    def label(self) -> str:
        return "outline with prebuilt code"

    @property
    def code_store(self) -> Path:
        return self.folder / _CODE

    @property
    def flags_as_text(self) -> list[str]:
        files = ["-imacros", str(self.folder / "once.h"), "-include", str(self.folder / "source.h")]
        return [*self.plan.setup.macros, *files]

    def build_commands(self, draft: Path, toolchain: Toolchain) -> Iterator[list[str]]:
        setup = self.plan.setup
        # An optimised program inlines the standard library as it would without acceleration.
        libraries = library_prefixes(self.plan.torch, () if setup.is_optimised else setup.compiler.include_dirs)
        with_lines = has_debug_information(parse_command_line(setup.dialect).flags)
        return outline_commands(
            self._compile, self._umbrella, draft, libraries, is_optimised=setup.is_optimised, with_lines=with_lines
        )


def outline_commands(
    compile_only: Sequence[str],
    umbrella: Path,
    draft: Path,
    libraries: tuple[str, ...],
    *,
    is_optimised: bool,
    with_lines: bool,
) -> Iterator[list[str]]:
    """They precompile the outline of `umbrella` as `draft`, and store the prebuilt code beside `umbrella`."""
    from torchsmith.accelerate.headers.outline import outline_of

    folder = umbrella.parent
    text, changes, macros, counted = (folder / name for name in ("text", "changes", "macros", "counted.h"))
    counted.write_text(f'#include "{umbrella.name}"\n__COUNTER__\n')
    for output, options in {text: [], changes: ["-dD"], macros: ["-dM"]}.items():
        yield [*compile_only, "-w", "-E", *options, "-x", "c++", str(counted), "-o", str(output)]
    whole, count = text.read_text(_BYTES).rstrip().rsplit("\n", 1)
    places = _places_of_macros(changes.read_bytes(), umbrella)
    outline, once = folder / "outline.h", folder / "once.h"
    outlined = outline_of(whole, libraries, is_optimised=is_optimised)
    counter = "#if __COUNTER__\n#endif\n" * int(count)
    outline.write_text(f"{outlined}\n{_definitions(places, macros.read_text(_BYTES))}{counter}", _BYTES)
    once.write_text(_included_once(umbrella, list(places)))
    # Only an included file can be marked as a system header.
    (source := folder / "source.h").write_text(f'#include "{outline.name}"\n')
    yield [*compile_only, "-imacros", str(once), "-w", "-x", "c++-header", str(source), "-o", str(draft)]
    code = folder / "code.o"
    keeping = ["-fkeep-inline-functions", "-fmerge-constants", *SECTION_FLAGS]
    keeping += ["-gdwarf-4", "-g1"] if with_lines else []
    yield [*compile_only, *keeping, "-w", "-x", "c++", str(umbrella), "-o", str(code)]
    store_code(code, folder / _CODE)
    for path in (text, changes, macros):
        path.unlink()


def _places_of_macros(preprocessed: bytes, umbrella: Path) -> dict[str, str]:
    """For each macro that the headers define or undefine, a line marker for the last place that defines it."""
    places: dict[str, str] = {}
    # What GCC reads before the umbrella, it also reads before a precompiled header.
    for segment in dropwhile(lambda one: Path(one.path).name != umbrella.name, split_segments(preprocessed)):
        name = segment.path.encode(errors="surrogateescape").decode(_BYTES)
        quoted = name.replace("\\", "\\\\").replace('"', '\\"')
        for number, line in enumerate(segment.text.split(b"\n"), segment.line):
            found = re.match(rb"#(define|undef) (\w+)", line)
            if found and (found[1] == b"define" or found[2].decode() not in places):
                places[found[2].decode()] = f'# {number} "{quoted}" 3\n'
    return places


def _definitions(places: dict[str, str], macro_dump: str) -> str:
    """They follow the outline, whose text has been expanded already."""
    lines = {found[1]: found[0] for found in re.finditer(r"^#define (\w+).*\n", macro_dump, re.MULTILINE)}
    return "".join(f"#undef {name}\n{place}{lines.get(name, '')}" for name, place in places.items())


def _included_once(umbrella: Path, macros: list[str]) -> str:
    """For -imacros. It leaves nothing behind but GCC's record of the files with `#pragma once`."""
    pushes = "".join(f'#pragma push_macro("{name}")\n' for name in macros)
    pops = "".join(f'#pragma pop_macro("{name}")\n' for name in reversed(macros))
    return f'{pushes}#include "{umbrella.name}"\n{pops}'
