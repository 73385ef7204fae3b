"""The cache of compiled headers. Of several processes that need an entry, one builds it and the others wait."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from torchsmith.accelerate.headers.formats import CompiledHeaders
from torchsmith.accelerate.headers.prelude import Declined
from torchsmith.accelerate.prebuilt import UnusableCode, add_code
from torchsmith.system.cache import hold, keep_within_limit
from torchsmith.system.files import draft_of, write_if_changed
from torchsmith.system.home import load_record, locked, save_record
from torchsmith.system.process import capture, join_args
from torchsmith.system.report import Reporter
from torchsmith.toolchain.bundled import lld_for
from torchsmith.toolchain.choice import Toolchain

_LONG_AGO = 1_000_000_000
_NOT_THE_HEADERS_FAULT = re.compile(r"No space left|quota|out of memory|Killed|Interrupt|Terminated|signal|C10(60|85)")


class _Result(msgspec.Struct, frozen=True):
    """Written last, so an entry without one is never used."""

    size: int
    error: str


def first_that_builds(formats: Sequence[CompiledHeaders], toolchain: Toolchain, reporter: Reporter) -> CompiledHeaders:
    error = ""
    for headers in formats:
        if not (error := build_once(headers, toolchain, reporter)):
            return headers
    raise Declined(f"{formats[0].plan.setup.umbrella} does not compile by itself with these flags ({error})")


def build_once(headers: CompiledHeaders, toolchain: Toolchain, reporter: Reporter) -> str:
    """The compiler's error, if they cannot be built."""
    hold(headers.folder)
    if not (result := _finished(headers)):
        with locked(headers.folder, f"another compile that prepares {headers.plan.setup.umbrella}", reporter):
            result = _finished(headers) or _build(headers, toolchain, reporter)
        keep_within_limit(reporter, has_grown=True)
    return result.error


def is_ready(headers: CompiledHeaders) -> bool:
    if was_tried(headers):
        hold(headers.folder)
    result = _finished(headers)
    return bool(result and not result.error)


def was_tried(headers: CompiledHeaders) -> bool:
    return _finished(headers) is not None


def discard(headers: CompiledHeaders) -> None:
    _result_file(headers).unlink(missing_ok=True)


def add_prebuilt_code(unit: Path, headers: CompiledHeaders) -> bool:
    """False if these headers have none."""
    if not (headers.code_store and (lld := lld_for(headers.plan.setup.compiler))):
        return False
    try:
        add_code(unit, headers.code_store, lld)
    except UnusableCode as error:
        discard(headers)
        raise Declined(f"the prebuilt code cannot be used, and will be made again ({error})") from None
    return True


def _result_file(headers: CompiledHeaders) -> Path:
    return headers.folder / "result.json"


def _finished(headers: CompiledHeaders) -> _Result | None:
    result = load_record(_result_file(headers), _Result)
    if result is None or result.error:
        return result
    needed = (headers.product, *headers.texts, *headers.linked_files, *filter(None, [headers.code_store]))
    is_whole = all(path.is_file() for path in needed)
    is_whole = is_whole and all(path.read_bytes() == os.fsencode(text) for path, text in headers.texts.items())
    return result if is_whole and headers.product.stat().st_size == result.size else None


def _build(headers: CompiledHeaders, toolchain: Toolchain, reporter: Reporter) -> _Result:
    discard(headers)
    for abandoned in headers.folder.glob(".*"):
        abandoned.unlink()
    for path, text in headers.texts.items():
        write_if_changed(path, os.fsencode(text))
    _backdate(headers.texts)
    draft = draft_of(headers.product)
    try:
        subject = f"{'the code of ' if headers.code_store else ''}{headers.plan.setup.umbrella}"
        with reporter.step(f"Compiling {subject}, once for all of your programs"):
            for argv in headers.build_commands(draft, toolchain):
                reporter.detail(join_args(argv))
                if (outcome := capture(argv)).status:
                    return _failed(headers, outcome.text + outcome.messages, outcome.status)
        _backdate(headers.linked_files)
        result = _Result(draft.replace(headers.product).stat().st_size, "")
    except UnusableCode as problem:
        result = _Result(0, str(problem))
    finally:
        draft.unlink(missing_ok=True)
    save_record(_result_file(headers), result)
    return result


def _backdate(paths: Iterable[Path]) -> None:
    """They appear while a unit's command runs. Ninja would take that for an edit, and compile the unit again."""
    for path in paths:
        os.utime(path, (_LONG_AGO, _LONG_AGO))


def _failed(headers: CompiledHeaders, messages: str, status: int) -> _Result:
    """An error in the headers is remembered, so that no later compile waits for it. A full disk or a kill is not."""
    error = re.search(r"error(?: C\d+)?: (.*)", messages.replace(".draft", ""))
    result = _Result(0, error[1].strip() if error else f"the compiler ended with status {status}")
    if error and not _NOT_THE_HEADERS_FAULT.search(messages):
        save_record(_result_file(headers), result)
    return result
