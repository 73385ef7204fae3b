"""`check`: will these files work? Nothing is run."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

import torchsmith.diagnose.rules  # noqa: F401 (registers them)
from torchsmith.binary.coff import read_directives
from torchsmith.binary.library import LOADABLE_FORMATS, format_of, read_binary, unread_form_of
from torchsmith.binary.loader.model import LoadMap, Surroundings, surroundings_here
from torchsmith.binary.model import Binary
from torchsmith.diagnose import projects
from torchsmith.diagnose.advice import Advice
from torchsmith.diagnose.files import BUNDLE_MANIFEST, aoti
from torchsmith.diagnose.files import model as models
from torchsmith.diagnose.files.cmake_cache import CACHE_FILE, read_cache
from torchsmith.diagnose.finding import Finding, root_cause_first
from torchsmith.diagnose.program import Program, SymbolTables
from torchsmith.diagnose.registry import PROGRAM_RULES, apply
from torchsmith.diagnose.rules.link.runtimes import runtime_clash
from torchsmith.diagnose.rules.load.compiled_models import faults_of
from torchsmith.diagnose.rules.load.search import DAMAGED_FILE
from torchsmith.diagnose.rules.run.models import baked_device, unfit_for, unloadable
from torchsmith.diagnose.rules.source.checkout import drift_of, generated_file, host_values_in, stale_tree
from torchsmith.diagnose.sdks import KnownSdks
from torchsmith.sdk.model import Sdk
from torchsmith.system.errors import DamagedFileError, TorchsmithError
from torchsmith.system.files import absolute
from torchsmith.system.target import Target, host_target
from torchsmith.system.text import counted, listed

_SOURCE_SUFFIXES = (".h", ".hpp", ".cpp", ".cu", ".cuh", ".pyi", ".py")
_BINARY_SUFFIXES = (".so", ".dll", ".exe", ".dylib", ".lib", ".a", ".o", ".obj", ".pyd")


class Checked(msgspec.Struct, frozen=True):
    path: Path
    title: str
    findings: tuple[Finding, ...] = ()
    loads: LoadMap | None = None


class Checker:
    def __init__(self, sdk: Sdk | None, surroundings: Callable[[Target], Surroundings] = surroundings_here) -> None:
        """`surroundings` says where a program for each target starts."""
        self.sdks = KnownSdks(sdk)
        self.surroundings = surroundings
        self._tables = SymbolTables()
        self._programs: list[Program] = []
        self._coff_files: list[Path] = []

    def check(self, paths: Sequence[Path]) -> tuple[list[Checked], list[Finding]]:
        """Files that are named together are taken to be used together. Also returns all findings."""
        files = [file for path in paths for file in _files_of(path)]
        # Models come last, since a program or a library beside them may bring their operators.
        checked = {path: self._check(path) for path in sorted(files, key=lambda path: format_of(path) is None)}
        sdk = self._chosen_sdk
        clash = runtime_clash(
            self._coff_files, sdk if sdk and sdk.target.system == "windows" else None, Advice(for_msvc=True)
        )
        findings = [*(finding for one in checked.values() for finding in one.findings), *filter(None, [clash])]
        return [checked[path] for path in files], sorted(
            dict.fromkeys(findings), key=lambda one: one.severity != "error"
        )

    @property
    def _chosen_sdk(self) -> Sdk | None:
        return self.sdks.named or self.sdks.configured

    def _check(self, path: Path) -> Checked:
        is_named_as_binary = path.suffix in _BINARY_SUFFIXES or re.search(r"\.so(\.\d+)+$", path.name)
        if format_of(path) or is_named_as_binary:
            try:
                if title := unread_form_of(path):
                    return Checked(path, f"{title}, so nothing was checked")
                return self._check_binary(read_binary(absolute(path)))
            except DamagedFileError as error:
                return _damaged(path, error)
        if path.suffix == ".vcxproj":
            return Checked(path, "a Visual Studio project", tuple(projects.check_vcxproj(path, self.sdks.named)))
        if path.suffix == ".json":
            usual = next(iter(self.sdks.for_target(host_target())), None)
            return Checked(
                path, "a compilation database", tuple(projects.check_compile_commands(path, self.sdks.named, usual))
            )
        if path.name == CACHE_FILE:
            cache = read_cache(absolute(path).parent)
            drift = drift_of(cache)
            found = [
                stale_tree(cache, drift, proven=True) if drift else None,
                host_values_in(cache),
            ]
            return Checked(path, "a CMake build folder", tuple(filter(None, found)))
        if path.suffix in _SOURCE_SUFFIXES:
            generated = generated_file(absolute(path))
            return Checked(path, "a generated file" if generated else "a source file", tuple(filter(None, [generated])))
        return self._check_model(models.read_model(path))

    def _check_binary(self, binary: Binary) -> Checked:
        title = f"{'an' if binary.kind == 'object' else 'a'} {binary.kind} for {binary.target}"
        if binary.kind == "object":
            title = f"a static or import library for {binary.target}" if format_of(binary.path) == "archive" else title
            if binary.target.system == "windows":
                self._coff_files.append(binary.path)
                asked = read_directives(binary.path)
                runtimes = sorted(asked.insisted_runtimes or asked.default_runtimes)
                title += f", built with {listed(f'/{flag}' for flag in runtimes)}" if runtimes else ""
            sdk = self._chosen_sdk
            return Checked(binary.path, title, tuple(projects.check_object(binary, sdk)) if sdk else ())
        surroundings = self.surroundings(binary.target)
        program = Program(
            binary, surroundings, self.sdks, Advice(for_msvc=binary.target.system == "windows"), self._tables
        )
        self._programs.append(program)
        title += f", on libtorch {program.sdk.label}" if program.sdk else ""
        return Checked(binary.path, title, tuple(root_cause_first(apply(PROGRAM_RULES, program))), program.map)

    def _check_model(self, model: models.Model) -> Checked:
        if model.form == "other" and model.path.suffix not in models.SUFFIXES:
            return Checked(model.path, "no binary, project or model, so nothing was checked")
        if model.form == "compiled":
            return self._check_package(model.path)
        if model.form != "torchscript":
            return Checked(model.path, models.TITLES[model.form], (unloadable(model),))
        title = f"{models.TITLES[model.form]} that calls {counted(len(model.operators), 'operator')}"
        findings = [baked_device(model)] if model.devices else []
        if not self.sdks.named and any(program.embeds_torch for program in self._programs):
            return Checked(model.path, f"{title}, for a program that has libtorch inside it", tuple(findings))
        loaded = (program.sdk for program in self._programs)
        sdk = (
            self.sdks.named or next(filter(None, loaded), None) or next(iter(self.sdks.for_target(host_target())), None)
        )
        if sdk is None:
            return Checked(model.path, f"{title}. Name an SDK with --sdk to have them looked up", tuple(findings))
        others = [one.path for program in self._programs for one in program.map.files if one not in program.torch_files]
        findings += unfit_for(model, sdk, self.sdks.for_target(sdk.target), others)
        return Checked(model.path, f"{title}, checked against libtorch {sdk.label}", tuple(root_cause_first(findings)))

    def _check_package(self, path: Path) -> Checked:
        programs = [one for one in self._programs if one.root.kind == "program"]
        hosts = [one for one in programs if one.uses_torch] or programs
        findings: list[Finding] = []
        try:
            with aoti.unpacked(path, hosts[0].root.target.arch if hosts else "") as package:
                for library in package.libraries:
                    host = min(hosts, key=lambda one: one.root.target != library.target, default=None)
                    place = self.surroundings(library.target)
                    findings += faults_of(package, library, host, place, self.sdks, self._tables)
        except DamagedFileError as error:
            return _damaged(path, error)
        targets = sorted({str(one.target) for one in package.libraries})
        needs = [*targets, *package.cpu_features, *map(str, package.gpu_code)]
        title = models.TITLES["compiled"] + (f", for {', '.join(needs)}" if targets else ", with no compiled library")
        return Checked(path, title, tuple(root_cause_first(findings)))


def _damaged(path: Path, error: DamagedFileError) -> Checked:
    finding = DAMAGED_FILE.found(f"{path.name} cannot be read", [error.cause], error.next_step, proven=True)
    return Checked(path, "a damaged file", (finding,))


def _files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        cause = f"{path} is not a regular file" if path.exists() else f"{path} does not exist"
        raise TorchsmithError(cause, "Name a program, a library, an object, a project file or a model.")
    known = (CACHE_FILE, "compile_commands.json")
    inside = [
        file for folder in (path, path / "bin", path / "build") for file in sorted(folder.glob("*")) if file.is_file()
    ]
    files = [
        file
        for file in inside
        if file.name in known or file.suffix == ".vcxproj" or _is_model(file) or _is_program(file)
    ]
    if (path / BUNDLE_MANIFEST).is_file():
        # An included file keeps its folder.
        deeper = (file for file in sorted(path.rglob("*.pt2")) if file.is_file() and file not in files)
        files += [file for file in deeper if models.read_model(file).form not in ("exported", "other")]
    if not files:
        raise TorchsmithError(f"{path} holds no program, project file or model", "Name the files to check.")
    return files


def _is_model(path: Path) -> bool:
    """TypeScript and Python's path files have such suffixes too, and an ONNX file is for another runtime."""
    return path.suffix in models.SUFFIXES and models.read_model(path).form != "other"


def _is_program(path: Path) -> bool:
    return format_of(path) in LOADABLE_FORMATS and path.suffix in ("", ".exe")
