"""Compiles a unit after its own precompiled preamble, which a background task makes after the first try."""

import msgspec

from torchsmith.accelerate import blame
from torchsmith.accelerate.flags import has_debug_information, optimises, unusual_flag
from torchsmith.accelerate.headers import plan
from torchsmith.accelerate.headers.choice import background_formats
from torchsmith.accelerate.headers.compiled import add_prebuilt_code, discard, is_ready, was_tried
from torchsmith.accelerate.headers.formats import CompiledHeaders
from torchsmith.accelerate.headers.gcc_formats import GccHeader
from torchsmith.accelerate.headers.overloads import library_prefixes, outside_libraries, reaching_declaration
from torchsmith.accelerate.headers.preamble import plan_preamble, split_source
from torchsmith.accelerate.headers.prelude import Declined, NotReady
from torchsmith.accelerate.headers.preprocessed import in_real_folder, preprocess
from torchsmith.accelerate.tasks import queue_task
from torchsmith.binary.names import demangled
from torchsmith.source.overlay.objects import Object, reached_from, read_object
from torchsmith.source.overlay.units import Unit
from torchsmith.system.files import digest, write_if_changed
from torchsmith.system.process import capture, join_args
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.command import parse_command_line

# The start-up code of <iostream>, which any number of files may run, and what the compiler itself calls.
_HARMLESS_TWICE = (
    "_ZStL8__ioinit",
    "_ZNSt8ios_base4Init",
    "_GLOBAL_OFFSET_TABLE_",
    "_Unwind_",
    "__cxa_atexit",
    "__dso_handle",
    "__cyg_profile",
    "__stack_chk",
    "__gxx_personality",
)


class Failed(Exception):
    """The compiler then decides without acceleration whether the source is at fault."""


class AcceleratedUnit(msgspec.Struct, frozen=True):
    unit: Unit
    headers: CompiledHeaders
    rest: bytes
    """Its text after the preamble."""

    def compile(self, reporter: Reporter) -> tuple[list[str], bytes]:
        """The files that it read, and the warnings. Raises Declined if it needs a header with every body."""
        unit, headers = self.unit, self.headers
        # Under its own name, which the compiler puts into a symbol.
        copy = unit.output.with_suffix("") / unit.source.name
        write_if_changed(copy, self.rest)
        flags = [*headers.use_flags, *unit.flags, f"-fmacro-prefix-map={copy.parent}={unit.source.parent}"]
        flags += ["-w"] if unit.is_for_comparing else []
        segments, errors = preprocess(unit.compiler, ["-fpch-preprocess", *flags], str(copy), with_macros=False)
        scan, libraries = headers.plan.scan, library_prefixes(headers.plan.torch, unit.compiler.include_dirs)
        # A precompiled header with every body instantiates its templates at the end of the file, as always.
        if headers.code_store and (name := reaching_declaration(outside_libraries(segments, scan, libraries), scan)):
            raise Declined(f"it declares {name}, which may change what the code of its headers means")
        argv = [*unit.compiler.argv, *flags, "-c", str(copy), "-o", str(unit.output)]
        reporter.detail(join_args(argv))
        outcome = capture(argv, {"LC_ALL": "C"})
        if errors or outcome.status or blame.lacks_a_body(outcome):
            reporter.detail(outcome.messages)
            if blame.shows_damage(outcome):
                discard(headers)
            raise Failed("it does not compile after its precompiled preamble")
        try:
            has_code = add_prebuilt_code(unit.output, headers)
        except Declined as reason:
            raise Failed(str(reason)) from None
        if has_code and (name := _not_shared(read_object(unit.output))):
            raise Declined(f"it and the prebuilt code would not share {demangled(name)}")
        own = {in_real_folder(str(path)) for path in (copy, unit.source)}
        late = (one.path for one in segments if one.is_file and one.path not in own)
        return list(dict.fromkeys([*scan.files, *late])), outcome.stderr


def _not_shared(version: Object) -> str:
    """Prebuilt code is another translation unit. It has its own static variables, and runs start-up code again."""
    start = reached_from(one for one in version.initialisers if one.is_prebuilt)
    names = [one.name for one in start if one.is_variable or one.content is None]
    names += (one.name for one in version.nodes if one.is_prebuilt and one.is_variable)
    # Nor can it call a static function that a header declares and the unit defines.
    names += version.defined.keys() & version.undefined
    return min((name for name in names if not name.startswith(_HARMLESS_TWICE)), default="")


class Preambles:
    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self._plans: dict[tuple[tuple[str, ...], bytes], plan.Plan] = {}

    def ready_for(self, unit: Unit) -> list[AcceleratedUnit]:
        """The fastest first. If there is none, it raises Declined, and queues a task where one would help."""
        preamble, rest = split_source((unit.earlier or unit.source).read_bytes(), unit.source)
        flags, key = parse_command_line(unit.flags).flags, (unit.flags, preamble)
        given = [*parse_command_line(unit.compiler.argv[1:]).flags, *flags]
        others = [flag for flag in given if not flag.option.startswith("-finstrument-functions")]
        # With -g, a debugger must find the variables of torch's inline code.
        can_add_code = not (optimises(unit.command) or has_debug_information(given) or unusual_flag(others))
        try:
            if key not in self._plans:
                self._plans[key] = plan_preamble(unit.compiler, flags, preamble, Reporter(), may_wait=False)
            formats = background_formats(self._plans[key], flags, can_add_code=can_add_code)
            if not (ready := list(filter(is_ready, formats))) and not all(map(was_tried, formats)):
                raise NotReady("its preamble is not compiled yet")
        except NotReady:
            self._queue(unit, preamble, can_add_code=can_add_code)
            raise
        if not ready:
            raise Declined("its preamble does not compile by itself")
        # With -D, they would need compiled headers of their own.
        text = "".join(f"#define {name} {value}\n" for name, value in unit.macros.items()).encode() + rest
        return [AcceleratedUnit(msgspec.structs.replace(unit, headers=one.label), one, text) for one in ready]

    def queue_every_body(self, fast: AcceleratedUnit) -> None:
        """For a unit that cannot use its outline."""
        if not was_tried(GccHeader.of(fast.headers.plan)):
            self._queue(fast.unit, fast.headers.plan.setup.preamble, can_add_code=False)

    def _queue(self, unit: Unit, preamble: bytes, *, can_add_code: bool) -> None:
        # A later preamble of the same file takes the place of one that is still waiting.
        name = digest(unit.source, unit.flags, bool(unit.earlier))
        task = plan.Unit(parse_command_line(unit.flags).flags, str(unit.source), [], {}, preamble)
        queue_task(self._toolchain, task, name, can_add_code=can_add_code)
