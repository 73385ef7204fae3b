"""Compiles the units of an overlay, unless their objects are up to date."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from torchsmith.accelerate.dependencies import prerequisites
from torchsmith.accelerate.headers.prelude import Declined
from torchsmith.source.overlay.accelerated import AcceleratedUnit, Failed, Preambles
from torchsmith.source.overlay.limits import OR_FULL_BUILD, Refused
from torchsmith.source.overlay.units import Unit
from torchsmith.system.errors import BuildFailedError
from torchsmith.system.files import digest, sha256_of, sha256_of_bytes
from torchsmith.system.home import load_record, save_record, stamp
from torchsmith.system.memory import usable_cores
from torchsmith.system.process import capture, join_args
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import Toolchain

_BACKENDS = {
    "ideep|dnnl": "oneDNN",
    "arm_compute": "the Arm Compute Library",
    "mkl": "MKL",
    "fbgemm": "FBGEMM",
    "xnnpack": "XNNPACK",
    "qnnp": "QNNPACK",
    "nnpack": "NNPACK",
    "mimalloc": "mimalloc",
}


class _Compiled(msgspec.Struct, frozen=True):
    inputs: list[str]
    state: str
    declined: str = ""


class Compiles:
    def __init__(self, toolchain: Toolchain, jobs: int | None, reporter: Reporter) -> None:
        self._jobs, self._reporter = jobs or usable_cores(), reporter
        self._is_accelerated = toolchain.accelerate and toolchain.compiler.family == "gcc"
        self._preambles = Preambles(toolchain)
        self._said: set[bytes] = set()
        self.included: set[str] = set()
        """Every file that the overlay includes."""
        self.has_accelerated = False

    def stop_accelerating(self) -> None:
        self._is_accelerated = False

    def run(self, units: Sequence[Unit], title: str = "Compiling") -> dict[Unit, Unit]:
        """Gives each unit as it was compiled. Only that one's output exists."""
        fast = list(map(self._with_headers, units))
        compiled = {}
        with self._reporter.step(title) as advance, ThreadPoolExecutor(self._jobs) as threads:
            for unit, (done, inputs) in zip(units, threads.map(self._compile, units, fast), strict=True):
                compiled[unit] = done
                self.included.update(() if unit.is_for_comparing else inputs)
                advance(len(compiled), len(units))
        return compiled

    def _with_headers(self, unit: Unit) -> list[AcceleratedUnit]:
        try:
            return self._preambles.ready_for(unit) if self._is_accelerated else []
        except Declined as reason:
            self._reporter.detail(f"{unit.title} is compiled without acceleration: {reason}")
            return []

    def _compile(self, unit: Unit, choices: list[AcceleratedUnit]) -> tuple[Unit, list[str]]:
        for fast in choices:
            try:
                record = self._accelerated(fast)
            except Failed as failure:
                self._reporter.detail(f"{unit.title} is compiled without acceleration: {failure}")
                break
            if not record.declined:
                self._reporter.detail(f"{unit.title} uses its preamble's {fast.headers.label}")
                self.has_accelerated = True
                return fast.unit, record.inputs
            self._reporter.detail(f"{unit.title} cannot use an outline: {record.declined}")
            self._preambles.queue_every_body(fast)
        return unit, self._unaccelerated(unit)

    def _accelerated(self, fast: AcceleratedUnit) -> _Compiled:
        text = digest(sha256_of_bytes(fast.rest), fast.headers.folder.name)
        if last := _up_to_date(fast.unit, text):
            return last
        try:
            inputs, warnings = fast.compile(self._reporter)
        except Declined as reason:
            return _remember(fast.unit, text, [], str(reason))
        self._relay(warnings)
        return _remember(fast.unit, text, inputs)

    def _unaccelerated(self, unit: Unit) -> list[str]:
        # From before the compile, so that a file which is saved meanwhile is compiled again.
        text = sha256_of(unit.earlier or unit.source)
        if last := _up_to_date(unit, text):
            return last.inputs
        depfile = unit.output.with_suffix(".d")
        argv = (*unit.command, "-MD", "-MT", "object", "-MF", str(depfile), "-o", str(unit.output))
        self._reporter.detail(join_args(argv))
        outcome = capture(argv, {"LC_ALL": "C"})
        if outcome.status and unit.is_for_comparing:
            unit.output.unlink(missing_ok=True)
            self._reporter.detail(outcome.messages)
            return []
        if outcome.status:
            _refuse_missing_header(unit, outcome.messages)
            self._reporter.relay(outcome.stderr)
            raise BuildFailedError(f"{unit.name} does not compile").of(argv)
        self._relay(outcome.stderr)
        return _remember(unit, text, prerequisites(depfile)).inputs

    def _relay(self, warnings: bytes) -> None:
        """A file may be compiled several times."""
        if warnings not in self._said:
            self._said.add(warnings)
            self._reporter.relay(warnings)


def _up_to_date(unit: Unit, text: str) -> _Compiled | None:
    path = unit.output.with_suffix(".json")
    if (last := load_record(path, _Compiled)) and last.state == digest(text, stamp([*last.inputs, unit.output])):
        return last
    path.unlink(missing_ok=True)
    return None


def _remember(unit: Unit, text: str, inputs: list[str], declined: str = "") -> _Compiled:
    record = _Compiled(inputs, digest(text, stamp([*inputs, unit.output])), declined)
    save_record(unit.output.with_suffix(".json"), record)
    return record


def _refuse_missing_header(unit: Unit, messages: str) -> None:
    missing = re.search(r"fatal error: '?([^\s:']+)'?(?:: No such file| file not found)", messages)
    is_only_declared = not any("fbgemm/include" in arg for arg in unit.flags)
    if not missing and not (is_only_declared and re.search(r"error: .*'fbgemm'", messages)):
        return
    header = missing[1] if missing else "fbgemm/Fbgemm.h"
    if any((folder / "templates" / Path(header).name).is_file() for folder in unit.source.parents):
        raise Refused(f"{unit.name} includes {header}, which the build generates and the SDK does not have")
    if header == "Python.h":
        raise Refused(f"{unit.name} is part of the Python binding, whose functions an overlay cannot reach")
    if backend := next((title for pattern, title in _BACKENDS.items() if re.search(pattern, header)), None):
        raise Refused(
            f"{unit.name} would lose {backend}: the SDK uses it, and neither it nor the checkout has {header}",
            f"Name a folder that has it with -I. {OR_FULL_BUILD}",
        )
