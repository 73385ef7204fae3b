"""Whether the code in a .pt2 package loads and runs where its program does."""

import re
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.binary.loader.model import Surroundings
from torchsmith.binary.loader.system import GPU_DRIVER
from torchsmith.binary.model import Binary
from torchsmith.binary.versions import newest_tag, numbers_of
from torchsmith.diagnose.advice import Advice
from torchsmith.diagnose.files.aoti import Package
from torchsmith.diagnose.finding import Finding, Kind
from torchsmith.diagnose.program import Program, SymbolTables
from torchsmith.diagnose.registry import PROGRAM_RULES, apply
from torchsmith.diagnose.rules.link.platforms import WRONG_PLATFORM_SDK, cpu_flags_here
from torchsmith.diagnose.rules.load.coexisting import DLOPEN_REFUSED, unfit_for_late_opening
from torchsmith.diagnose.rules.load.search import DLL_NOT_FOUND, SO_NOT_FOUND, symbols_unresolved
from torchsmith.diagnose.rules.run.cuda import GPU_ARCH_DRIVER
from torchsmith.diagnose.sdks import TORCH_LIBRARY, KnownSdks
from torchsmith.sdk.companions import is_from_nvidia
from torchsmith.sdk.describe import loaded_file
from torchsmith.sdk.gpu import find_gpus
from torchsmith.system.target import host_target
from torchsmith.system.text import dotted, listed

MODEL_CPU_FEATURES = Kind(
    "model-cpu-features",
    sign="`Illegal instruction` or status 132, as a .pt2 package runs",
    cause="AOTInductor compiles for the processor of the machine that exports the model.",
    proof="The instruction sets that the package records, against those of this processor or of the board's.",
)

_EXPORT_THERE = "Export the model again on a machine like the target, with the torch release that the program uses."
_LACKED_BY = {
    r"cortex-a(3\d|5\d|7\d)(ae|c)?|neoverse-n1": "sve",
    r"x86-64(-v2)?|nehalem|westmere|(sandy|ivy)bridge|(silver|gold|tre)mont.*": "avx|amx",
    r"x86-64-v3|haswell|broadwell|skylake|alderlake|znver[123]": "avx512|amx",
}
_OPENMP = re.compile(r"(?i)lib[gi]?omp.*")
_ORIGIN = re.compile(r"\$ORIGIN|\$\{ORIGIN\}|@(loader|executable)_path")
_NO_EXECUTABLE_STACK = (2, 41)


def faults_of(
    package: Package, library: Binary, host: Program | None, place: Surroundings, sdks: KnownSdks, tables: SymbolTables
) -> Iterator[Finding]:
    """`host` is the program that will open the library, and `place` is where that runs."""
    if (wanted := place.target or (host and host.root.target)) and wanted != library.target:
        summary = f"{package.path.name} is for {library.target}, and the target is {wanted}"
        evidence = [package.shown(f"{library.path} is for {library.target}")]
        yield WRONG_PLATFORM_SDK.found(summary, evidence, _EXPORT_THERE, proven=True)
        return
    if place.system_root is None:
        # The exporter's folders will not be there.
        library = msgspec.structs.replace(library, search_path=tuple(filter(_ORIGIN.match, library.search_path)))
    place = _opened_by(host, library, place) if host else place
    skipped = [unfit_for_late_opening]
    if not (host and host.torch_files):
        # libtorch opens the library, so the loader never searches for that.
        if (sdk := sdks.named or sdks.configured) and sdk.target == library.target:
            files = {path.name: path for path in map(loaded_file, sdk.libraries.values())}
            place = msgspec.structs.replace(
                place,
                already_loaded={**place.already_loaded, **files},
                last_resort=(*place.last_resort, *sdk.runtime_dirs),
            )
        else:
            library = msgspec.structs.replace(library, needed=tuple(filterfalse(_comes_with_torch, library.needed)))
            skipped.append(symbols_unresolved)
    program = Program(library, place, sdks, Advice(for_msvc=library.target.system == "windows"), tables)
    program.opener = host.root.path if host else None
    own = [one.path.name for one in program.map.files if one.path not in place.already_loaded.values()]
    for finding in apply([rule for rule in PROGRAM_RULES if rule not in skipped], program):
        # The faults of what was loaded before are the program's own.
        if any(name in line for name in own for line in (finding.summary, *finding.evidence)):
            yield _of_package(finding, package, program, host)
    yield from _stack_refused(package, program, host)
    is_here = place.system_root == Path("/") and library.target == host_target()
    yield from _unfit_for_cpu(package, place.cpu, is_here=is_here)
    yield from _unfit_for_gpus(package) if is_here else ()


def _opened_by(host: Program, library: Binary, place: Surroundings) -> Surroundings:
    loaded = {name: one.path for one in host.map.files[1:] for name in (one.name, one.binary.own_name) if name}
    folders = [host.root.path.parent] if host.system == "windows" else []
    # An RPATH serves all that is loaded later, unless either file has a RUNPATH.
    for opener in [host.root, *(one.binary for one in host.map.named(r"(lib)?torch_cpu\..*"))]:
        if not (opener.has_runpath or library.has_runpath):
            origin = str(opener.path.resolve().parent).replace("\\", r"\\")
            folders += [Path(_ORIGIN.sub(origin, text)) for text in opener.search_path]
    return msgspec.structs.replace(place, already_loaded=loaded, last_resort=tuple(folders))


def _comes_with_torch(needed: str) -> bool:
    name = PurePosixPath(needed).name
    return is_from_nvidia(name) or any(pattern.fullmatch(name) for pattern in (TORCH_LIBRARY, _OPENMP, GPU_DRIVER))


def _of_package(finding: Finding, package: Package, program: Program, host: Program | None) -> Finding:
    """The library's name is a hash, and its user cannot link it again."""
    fix, severity = _EXPORT_THERE, finding.severity
    if finding.id in (SO_NOT_FOUND.id, DLL_NOT_FOUND.id):
        names = [one.name for one in program.map.missing]
        fix = f"Link the program to {listed(names)}, so that the loader has it when the package is opened."
        if is_torchs := any(map(TORCH_LIBRARY.fullmatch, names)):
            fix = f"Link the program to {listed(names)}, from a libtorch for the model's device."
        elif any(map(GPU_DRIVER.fullmatch, names)):
            fix = finding.fix
        # A bundle lists all that it leaves to the target.
        is_known = program.map.surroundings.system_root or program.map.surroundings.expected
        severity = "error" if is_torchs or (host and is_known) else severity
    elif program.name not in finding.summary and program.name not in finding.fix and not program.unresolved:
        fix = package.shown(finding.fix)
    return msgspec.structs.replace(
        finding,
        severity=severity,
        summary=re.sub(rf"(?<!\S){re.escape(program.name)}", lambda _: package.path.name, finding.summary),
        evidence=tuple(map(package.shown, finding.evidence)),
        fix=fix,
    )


def _stack_refused(package: Package, program: Program, host: Program | None) -> Iterator[Finding]:
    """Most packages ask for an executable stack, so this is said only of a system that is known to refuse it."""
    defined = (tag for one in program.map.files for tag in one.binary.versions_defined)
    glibc = program.map.surroundings.glibc or numbers_of(newest_tag(defined, "GLIBC_"))
    is_granted = host and host.root.has_executable_stack
    if program.root.has_executable_stack and glibc >= _NO_EXECUTABLE_STACK and not is_granted:
        yield DLOPEN_REFUSED.found(
            f"{package.path.name} asks for an executable stack, which glibc {dotted(glibc)} refuses to it",
            [package.shown(f"{program.root.path} has that flag")],
            "Link the program with `-Wl,-z,execstack`.",
            proven=True,
            severity="error" if host else "warning",
        )


def _unfit_for_cpu(package: Package, cpu: str, *, is_here: bool) -> Iterator[Finding]:
    lacking = []
    if cpu:
        patterns = [lacked for name, lacked in _LACKED_BY.items() if re.fullmatch(name, cpu)]
        lacking = [name for name in package.cpu_features if any(re.match(one, name) for one in patterns)]
    elif is_here and (flags := cpu_flags_here()):
        lacking = [name for name in package.cpu_features if {"avx512": "avx512vl"}.get(name, name) not in flags]
    if lacking:
        summary = f"{package.path.name} was compiled for {listed(lacking)}, which {cpu or 'this processor'} lacks"
        evidence = [f"its metadata names {listed(package.cpu_features)}"]
        yield MODEL_CPU_FEATURES.found(summary, evidence, _EXPORT_THERE, proven=True)


def _unfit_for_gpus(package: Package) -> Iterator[Finding]:
    capabilities = sorted({gpu.capability for gpu in find_gpus()}) if package.gpu_code else []
    if capabilities and not any(code.runs_on(one) for code in package.gpu_code for one in capabilities):
        yield GPU_ARCH_DRIVER.found(
            f"{package.path.name} has no code for this machine's GPU of compute capability {dotted(capabilities[0])}",
            [f"it has {listed(package.gpu_code, 12)}"],
            _EXPORT_THERE,
            proven=True,
        )
