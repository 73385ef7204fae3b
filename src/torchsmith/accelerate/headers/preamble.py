"""Compiled headers for one file's own preamble: the directives above its first line of code. They are for GCC.

PyTorch's own files each include another set of small headers, so no umbrella fits them. The file is cut in two, and the
rest is compiled after the preamble. That is the same text wherever the cut is, so a bad cut only fails to compile.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchsmith.accelerate.flags import dialect, opaque_flag
from torchsmith.accelerate.headers.plan import Plan, folders_from_variables, include_dirs_of, torch_for
from torchsmith.accelerate.headers.prelude import Declined
from torchsmith.accelerate.headers.preprocessed import QUOTED_INCLUDE, includes_in
from torchsmith.accelerate.headers.scan import HeaderSetup, scan_of
from torchsmith.system.files import digest
from torchsmith.system.report import Reporter
from torchsmith.toolchain.command import Argument, args_of
from torchsmith.toolchain.compiler import Compiler

_JOINED, _BLOCK = rb"\\[ \t\r]*+\n", rb"/\*.*?\*/"
_COMMENT = rb"//(?:%s|[^\n])*+" % _JOINED
_DIRECTIVE = rb'#[ \t]*+(?P<name>\w*+)(?:%s|%s|%s|"(?:[^"\\\n]|\\.)*+"|[^\n])*+' % (_JOINED, _BLOCK, _COMMENT)
_LINE_WITHOUT_CODE = re.compile(
    rb"(?:\A\xef\xbb\xbf)?(?:[ \t\f\r]|%s)*+(?:%s|%s)?\n" % (_BLOCK, _DIRECTIVE, _COMMENT), re.DOTALL
)
# A precompiled header does not keep what a pragma sets, and a #line would change the numbers of the rest.
_IN_A_PREAMBLE = {
    None,
    b"include",
    b"define",
    b"undef",
    b"if",
    b"ifdef",
    b"ifndef",
    b"elif",
    b"else",
    b"endif",
    b"error",
}
_MACRO_WITH_PARAMETERS = re.compile(rb"define[ \t]+\w+\(")
_COMPUTED_INCLUDE = re.compile(rb"^[ \t]*#[ \t]*include[ \t]+\w|__has_include\s*\(\s*\w", re.MULTILINE)
_QUOTED_TEST = re.compile(rb'__has_include\s*\(\s*"([^"\n]+)"')


class Parts(NamedTuple):
    """Each means the same in any folder."""

    preamble: bytes
    rest: bytes


def preamble_size(text: bytes) -> int:
    """It ends with its last #include, or with the #endif after that, so an edit to a macro below keeps it."""
    size = depth = at = 0
    has_more = False
    while (line := _LINE_WITHOUT_CODE.match(text, at)) and line["name"] in _IN_A_PREAMBLE:
        # Warnings about what it expands to would be lost.
        if line["name"] and _MACRO_WITH_PARAMETERS.match(text, line.start("name")):
            break
        name, at = line["name"] or b"", line.end()
        depth += name.startswith(b"if") - (name == b"endif")
        has_more |= name == b"include"
        if has_more and not depth:
            size, has_more = at, False
    return size


def split_source(text: bytes, source: Path) -> Parts:
    """Messages and __FILE__ give the rest the name and the lines that it has in `source`."""

    def in_full(found: re.Match[bytes]) -> bytes:
        beside = source.parent / os.fsdecode(found[1])
        return b'#include "%s"' % os.fsencode(beside) if os.path.isfile(beside) else found[0]

    size = preamble_size(text)
    preamble, rest = text[:size], text[size:]
    if not preamble:
        raise Declined("it does not start with an #include")
    # There, such a line may be part of a raw string, so it must not be changed.
    if QUOTED_INCLUDE.sub(in_full, rest) != rest:
        raise Declined("it includes a file of its own folder below its first line of code")
    tested = (source.parent / os.fsdecode(name) for name in _QUOTED_TEST.findall(text))
    if _COMPUTED_INCLUDE.search(text) or any(map(os.path.isfile, tested)):
        raise Declined("it has an #include or a __has_include that may depend on its folder")
    name = b"".join(b"\\%03o" % byte for byte in os.fsencode(source))
    return Parts(
        QUOTED_INCLUDE.sub(in_full, preamble), b'#line %d "%s"\n%s' % (len(preamble.splitlines()) + 1, name, rest)
    )


def plan_preamble(
    compiler: Compiler, flags: Sequence[Argument], preamble: bytes, reporter: Reporter, *, may_wait: bool = True
) -> Plan:
    forced = (flag.option for flag in flags if flag.option in ("-include", "-imacros"))
    if flag := opaque_flag(flags) or next(forced, None):
        raise Declined(f"{flag} changes how headers are read")
    torch = torch_for(compiler, flags)
    setup = HeaderSetup(
        compiler,
        tuple(sorted(includes_in(preamble, Path("/")))),
        dialect(flags, compiler),
        tuple(include_dirs_of(flags, compiler)),
        tuple(args_of([flag for flag in flags if flag.option in ("-D", "-U")])),
        digest(folders_from_variables()),
        preamble,
    )
    scan = scan_of(setup, torch, reporter, recheck=True, may_wait=may_wait)
    if scan.errors:
        raise Declined("its preamble cannot be compiled by itself")
    if scan.preamble and scan.preamble.lasting_pragma:
        raise Declined(f"its headers leave `{scan.preamble.lasting_pragma}` in effect")
    return Plan(setup, scan, torch)
