"""Which header formats can serve a compile, the fastest first."""

from collections.abc import Sequence

from torchsmith.accelerate.flags import code_flags, has_debug_information, unusual_flag
from torchsmith.accelerate.headers.formats import ClHeader, CompiledHeaders, Module
from torchsmith.accelerate.headers.gcc_formats import GccHeader, Outline
from torchsmith.accelerate.headers.plan import Plan
from torchsmith.system.files import digest
from torchsmith.toolchain.bundled import is_bundled_clang, lld_for
from torchsmith.toolchain.command import Argument, CommandLine
from torchsmith.toolchain.compiler import Compiler


def can_write_elsewhere(command: CommandLine) -> bool:
    """Whether the object can be made under another name. A flag such as --coverage names further files after it."""
    output = command.output
    is_ordinary = str(output) != "-" and not output.is_symlink() and (output.is_file() or not output.exists())
    return is_ordinary and not unusual_flag(command.flags)


def has_prebuilt_code(compiler: Compiler) -> bool:
    """It is cut out of a 64-bit ELF object."""
    return compiler.target.arch in ("x86_64", "aarch64") and lld_for(compiler) is not None


def background_formats(plan: Plan, flags: Sequence[Argument], *, can_add_code: bool) -> list[CompiledHeaders]:
    """No build waits for these."""
    compiler = plan.setup.compiler
    takes_code = can_add_code and not plan.fuses_arithmetic and has_prebuilt_code(compiler)
    if compiler.family == "gcc":
        return [*([Outline.of(plan)] if takes_code else []), GccHeader.of(plan)]
    # A module alone is fast enough to leave a debugger all of torch's inline code.
    if not takes_code or not is_bundled_clang(compiler) or has_debug_information(flags):
        return []
    folder, for_code = Module.of(plan).folder, code_flags(flags)
    return [Module(plan, folder.with_name(digest(folder.name, for_code)), for_code)]


def foreground_formats(plan: Plan) -> list[CompiledHeaders]:
    """These cost about one compile without acceleration, so a build makes them when it needs them."""
    for_cl = [ClHeader.of(plan)] if plan.load_first else []
    formats: dict[str, list[CompiledHeaders]] = {"gcc": [], "clang": [Module.of(plan)], "msvc": [*for_cl]}
    return formats.get(plan.setup.compiler.family, [Module.of(plan), *for_cl])
