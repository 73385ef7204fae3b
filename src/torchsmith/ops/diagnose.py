"""`explain`, `check` and `doctor`."""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import msgspec

from torchsmith.binary.loader.model import LoadMap, Surroundings, surroundings_here
from torchsmith.diagnose.doctor.report import masked
from torchsmith.diagnose.finding import Finding, FirstError
from torchsmith.diagnose.packages.verdict import CheckedPackage
from torchsmith.ops.documents import Document
from torchsmith.project.choice import SdkRequest, choose_sdk
from torchsmith.sdk.model import Sdk
from torchsmith.sdk.obtain import Policy
from torchsmith.source.building.tree import Request
from torchsmith.source.checkout.describe import checkout_around
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.process import Command, watch
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target

if TYPE_CHECKING:
    from torchsmith.build.setup import BuildOptions
    from torchsmith.diagnose.check import Checked
    from torchsmith.diagnose.doctor.checks import Section


class _Findings(Document):
    findings: list[Finding]


class Explain(_Findings):
    first_error: FirstError | None


class Load(msgspec.Struct):
    name: str
    path: Path | None
    needed_by: Path
    reason: str


class CheckedFile(msgspec.Struct):
    path: Path
    type: str
    loads: list[Load]

    @classmethod
    def of(cls, checked: "Checked") -> "CheckedFile":
        return cls(checked.path, checked.title, _loads_in(checked.loads) if checked.loads else [])


class Check(_Findings):
    files: list[CheckedFile]
    packages: list[CheckedPackage]


class Doctor(_Findings):
    facts: dict[str, list[str]]


def _loads_in(loads: LoadMap) -> list[Load]:
    found = [Load(one.name, one.path, one.importer, one.reason) for one in loads.files[1:] if one.importer]
    missing = [Load(one.name, None, one.importer, "missing") for one in loads.missing]
    return [*found, *missing, *(Load(one.name, None, one.importer, "assumed") for one in loads.assumed)]


def _named_sdk(request: SdkRequest, policy: Policy, reporter: Reporter) -> Sdk | None:
    return choose_sdk(request, None, reporter, policy=policy).sdk if request.sdk else None


def explain_failure(
    log: str | None, argv: tuple[str, ...], echo: IO[bytes], request: SdkRequest, reporter: Reporter, *, offline: bool
) -> tuple[Explain, int | None]:
    """Reads a log, or runs `argv` with its standard output passed on to `echo`, and then returns its status too."""

    from torchsmith.diagnose.attempt import Attempt
    from torchsmith.diagnose.explain import examine

    sdk = _named_sdk(request, Policy(offline), reporter)
    if argv:
        with tempfile.TemporaryFile() as output:
            status = watch(Command(argv), output, echo, sys.stderr.buffer)
            found = examine(output, Attempt(command=argv, status=status, sdk=sdk, may_experiment=status != 0), reporter)
            return Explain(found.findings, found.first_error), status
    path = None if not log or log == "-" else Path(log)
    if path and not path.exists():
        raise TorchsmithError(
            f"{log} does not exist", "Name a log file. A command goes after --, as in `torchsmith explain -- make`."
        )
    with path.open("rb") if path else nullcontext(sys.stdin.buffer) as stream:
        found = examine(stream, Attempt(sdk=sdk), reporter)
    return Explain(found.findings, found.first_error), None


def check(
    named: Sequence[Path], python: Path | None, options: "BuildOptions", reporter: Reporter
) -> tuple[list["Checked"], list[CheckedPackage], list[Finding]]:
    """With nothing named, every package of the Python environment is checked. The findings are those of the files."""
    from torchsmith.diagnose.check import Checker
    from torchsmith.diagnose.packages.check import check_packages
    from torchsmith.diagnose.packages.environment import Environment

    sdk, surroundings = _named_sdk(options.sdk, options.policy, reporter), partial(surroundings_of, options)
    packages = [one for one in named if _is_package(one)]
    checked, findings = Checker(sdk, surroundings).check([one for one in named if one not in packages])
    if named and not packages:
        return checked, [], findings
    return checked, check_packages(packages, Environment(python), sdk, surroundings, reporter), findings


def surroundings_of(options: "BuildOptions", own: Target) -> Surroundings:
    """Where a file that was made for `own` is to load."""
    if not (options.sdk.target or options.glibc or options.sysroot):
        return surroundings_here(own)
    from torchsmith.build.floor import surroundings_for

    cpu = options.sdk.board.cpu if options.sdk.board else None
    return surroundings_for(options.for_target(options.sdk.target or own).system_request, cpu)


def _is_package(named: Path) -> bool:
    if named.suffix == ".whl":
        return named.is_file()
    return len(named.parts) == 1 and not os.path.lexists(named)


def doctor(
    folder: Path, request: SdkRequest, compiler: str | None, profile: str | None, target: str | None
) -> tuple[list["Section"], list[Finding]]:
    """The findings of all sections come errors first. `profile` and `target` are for a PyTorch checkout."""
    from torchsmith.diagnose.doctor import checks

    if not folder.is_dir():
        raise TorchsmithError(f"{folder} is no folder", "Name a project's folder. For a file, use `torchsmith check`.")
    examiner = checks.Doctor(folder, request, compiler)
    sections = examiner.examine()
    if checkout_around(folder):
        from torchsmith.source.building.readiness import Readiness

        readiness = Readiness(Request(folder, profile, target), examiner.toolchain)
        sections.append(checks.run_alone("Checkout", readiness.examine))
    findings = [one for section in sections for one in section.findings]
    return sections, sorted(findings, key=lambda one: ("error", "warning", "note").index(one.severity))


def masked_document(sections: Sequence["Section"], findings: Sequence[Finding], *, with_home: bool) -> Doctor:

    mask = partial(masked, with_home=with_home)
    masked_findings = [
        msgspec.structs.replace(
            one, summary=mask(one.summary), evidence=tuple(map(mask, one.evidence)), fix=mask(one.fix)
        )
        for one in findings
    ]
    return Doctor(masked_findings, {section.name: list(map(mask, section.facts)) for section in sections})
