"""`source build`: configure where something has drifted, then build."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from torchsmith.build.runner import BuildPlan, ninja_command
from torchsmith.source.building.compiler_cache import Sharing, Tally, choose_sharing, shared, tally
from torchsmith.source.building.configure import build_host_tool, configure, configure_command, files_of
from torchsmith.source.building.cuda import find_toolkit
from torchsmith.source.building.debug_files import choose_debug_files
from torchsmith.source.building.drift import Drift, find_drift
from torchsmith.source.building.editable import install_editable, refuse_other_build, targets_before_install
from torchsmith.source.building.generated import keeping_edits
from torchsmith.source.building.ninja import choose_jobs, run_ninja
from torchsmith.source.building.plan import Plan, make_plan
from torchsmith.source.building.tree import Fallback, Record, Request, Tree, find_tree
from torchsmith.source.building.verify import AUTOGRAD_SOURCE
from torchsmith.source.checkout.dependencies import functions_cpuinfo_lacks, how_to_get
from torchsmith.source.checkout.describe import own_folder
from torchsmith.source.checkout.downloads import SIX_FOLDER, clone_nccl, copy_six, lacks_nccl
from torchsmith.source.checkout.python_env import python_for_code_generation
from torchsmith.system.cmake_code import is_on
from torchsmith.system.errors import TorchsmithError, UsageError, suggest
from torchsmith.system.files import digest, read_if_present, write_if_changed
from torchsmith.system.home import load_record, locked, save_record, stamp
from torchsmith.system.pace import spoken_duration
from torchsmith.system.report import Reporter

_DEVICES = ("USE_CUDA", "USE_ROCM", "USE_XPU")
_SHAPING_AUTOGRAD = ("SELECTED_OP_LIST", "USE_PER_OPERATOR_HEADERS", "BUILD_LITE_INTERPRETER")
_LARGEST_LOG = 64 << 20


class Built(msgspec.Struct, frozen=True):
    targets: tuple[str, ...]
    steps: int
    seconds: float
    jobs: int
    tally: Tally


def _usual_targets(tree: Tree, record: Record | None) -> tuple[str, ...]:
    """The profile's, or else all that an install needs."""
    installed = record.installed_targets if record else ("torch",)
    return tree.profile.targets or (("install",) if tree.profile.python else installed)


def _needs_nccl(plan: Plan) -> bool:
    return plan.is_on("USE_CUDA") and plan.target.system == "linux" and lacks_nccl(plan.tree.checkout, plan.variables)


def _let_a_second_pass(manifest: Path) -> None:
    """CMake's install takes a file for up to date if its time is within a second of the installed one's."""
    if manifest.is_file():
        time.sleep(min(1.1, max(0, manifest.stat().st_mtime + 1.1 - time.time())))


class Builder:
    """A configured tree, which no other torchsmith is building in."""

    def __init__(self, plan: Plan, request: Request, sharing: Sharing, reporter: Reporter) -> None:
        self.plan, self.tree, self.sharing, self.reporter = plan, plan.tree, sharing, reporter
        self.jobs = choose_jobs(request.jobs, reporter, with_cuda=plan.is_on("USE_CUDA"))
        record = None if request.fresh else load_record(self.tree.record_file, Record)
        self.drift = find_drift(plan, record, fresh=request.fresh)
        self._prepare(request)
        if self.drift or record is None:
            record = self._configure(self.drift or Drift("", is_fresh=True))
        self.record = record
        if request.debug_files or request.undo_debug_files:
            choose_debug_files(self.tree, request.debug_files, reporter, undo=request.undo_debug_files)
        for fallback in record.fallbacks:
            if fallback.option in _DEVICES and is_on(fallback.asked):
                # The next command tries again, since the cure lies outside the tree.
                self.tree.record_file.unlink()
                raise TorchsmithError(_described(fallback), f"The cause is in {self.tree.own / 'configure.log'}")

    def _prepare(self, request: Request) -> None:
        tree, plan = self.tree, self.plan
        if for_package := bool(tree.profile.python):
            refuse_other_build(plan)
        named, offline = plan.choices.python, request.offline
        python_for_code_generation(tree.checkout, named, self.reporter, offline=offline, for_package=for_package)
        save_record(tree.choices_file, plan.choices)
        if plan.variables.get(SIX_FOLDER) == (tree.own / "six").as_posix():
            copy_six(plan.python, tree.own / "six")
        if _needs_nccl(plan):
            clone_nccl(tree.checkout, find_toolkit().version, self.reporter, offline=offline)
        if tree.log.is_file() and tree.log.stat().st_size > _LARGEST_LOG:
            tree.log.replace(tree.log.with_suffix(".old.log"))
        for tool in plan.host_tools:
            build_host_tool(tool, self.jobs, tree.log, self.reporter)

    def _configure(self, drift: Drift) -> Record:
        self.reporter.note(f"configuring, since {drift.reason}")
        for name, library in self.plan.supply.dropped.items():
            advice = f" {how_to_get([library], self.plan.target)}" if library.debian else ""
            self.reporter.note(f"{library.feature} is off, since neither the tree nor the system has {name}.{advice}")
        record = configure(self.plan, drift, self.reporter)
        for fallback in record.fallbacks:
            if fallback.option not in _DEVICES:
                self.reporter.note(f"warning: {_described(fallback)}")
        return record

    def targets_for(self, names: Sequence[str]) -> tuple[str, ...]:
        """A path is left to Ninja."""
        known = {*self.record.targets, "all", "install", "clean"}
        for name in (chosen := tuple(names) or self.tree.profile.targets):
            if name.startswith("-") or (name not in known and "/" not in name):
                advice = suggest(name, known)
                advice = advice if len(advice) < 200 else "The main ones are c10, torch_cpu and torch."
                raise UsageError(f"this tree has no target {name}", advice)
        return chosen or _usual_targets(self.tree, self.record)

    def build(self, names: Sequence[str] = ()) -> Built:
        targets, start = self.targets_for(names), time.monotonic()
        is_first = not names and not (self.tree.folder / "lib" / "libtorch_cpu.so").exists()
        if is_first and (absent := functions_cpuinfo_lacks(self.tree.checkout, self.plan.supply, self.plan.target)):
            self.reporter.note(f"warning: the system's cpuinfo lacks {absent[0]}, so torch_cpu is likely to fail")
        self._claim_generated_sources()
        with self._compiling() as (jobs, environment):
            arguments = self.record.ninja_arguments(targets_before_install(self.tree, targets))
            _let_a_second_pass(self.tree.folder / "install_manifest.txt")
            steps = run_ninja(self.tree.folder, arguments, jobs, environment, self.tree.log, self.reporter)
            if "install" in targets and self.tree.profile.python:
                install_editable(self.plan, self.jobs, environment, self.reporter)
        built = Built(targets, steps, round(time.monotonic() - start, 2), jobs, tally(self.sharing, self.tree))
        self._report(built)
        return built

    def run_ninja_in(self, folder: Path) -> None:
        """For a Ninja file of torchsmith's own that uses the tree's commands."""
        with self._compiling() as (jobs, environment):
            run_ninja(folder, (), jobs, environment, self.tree.log, self.reporter)

    @contextmanager
    def _compiling(self) -> Iterator[tuple[int, dict[str, str]]]:
        with shared(self.sharing, self.tree, self.plan.toolchain, self.jobs, self.reporter) as environment:
            yield self.jobs + sum(self.sharing.workers.values()), self.plan.tool_environment | environment

    def _claim_generated_sources(self) -> None:
        """Autograd's code is generated among the sources, so a tree with other operators may have written it last."""
        root, values = self.tree.checkout.root, [self.plan.variables.get(name, "") for name in _SHAPING_AUTOGRAD]
        owner, shape = own_folder(root) / "autograd-shape", digest(values, stamp(values[:1]))
        if read_if_present(owner) not in ("", shape):
            (root / AUTOGRAD_SOURCE).unlink(missing_ok=True)
        write_if_changed(owner, shape)

    def _report(self, built: Built) -> None:
        if not built.steps:
            self.reporter.note("nothing to build")
            return
        counts = built.tally
        parts = [f"{built.steps} {'steps' if built.steps > 1 else 'step'} in {spoken_duration(built.seconds)}"]
        parts += [f"{counts.cached} from the cache"] if counts.cached else []
        parts += [f"{count} on {host}" for host, count in counts.by_worker.items()]
        self.reporter.note(f"built: {', '.join(parts)}")
        if counts.cache_errors:
            self.reporter.note(f"warning: the remote cache failed {counts.cache_errors} times, which slowed the build")


def _described(fallback: Fallback) -> str:
    reason = f": {fallback.reason}" if fallback.reason else ""
    return f"{fallback.option}={fallback.asked} was asked for, and CMake chose {fallback.chosen}{reason}"


def _planned(request: Request, reporter: Reporter) -> tuple[Plan, Sharing]:
    tree, sharing = find_tree(request), choose_sharing(request)
    plan = make_plan(tree, request, reporter)
    if sharing.workers and plan.is_on("USE_PRECOMPILED_HEADERS"):
        raise UsageError("distcc cannot send a precompiled header to --workers", "Pass --no-pch, or leave them out.")
    tools = [plan.toolchain.compiler.label, plan.linker, sharing.tool_name or "no compiler cache"]
    where = f" for {request.target}" if request.target else ""
    reporter.note(f"PyTorch {tree.checkout.version}, {tree.profile_name}{where}, {', '.join(filter(None, tools))}")
    return plan, sharing


@contextmanager
def configured(
    request: Request, reporter: Reporter, check: Callable[[Plan], None] = lambda _: None
) -> Iterator[Builder]:
    """`check` may refuse the plan before any time is spent on it."""
    plan, sharing = _planned(request, reporter)
    check(plan)
    # For the whole checkout, since all of its trees generate code among its sources.
    with (
        locked(own_folder(plan.tree.checkout.root) / "checkout", "another build in this checkout", reporter),
        keeping_edits(plan.tree, reporter),
    ):
        yield Builder(plan, request, sharing, reporter)


def would_build(request: Request, targets: Sequence[str], reporter: Reporter) -> BuildPlan:
    """What `configured` and `Builder.build` would do."""
    plan, sharing = _planned(request, reporter)
    tree = plan.tree
    record = None if request.fresh else load_record(tree.record_file, Record)
    jobs = choose_jobs(request.jobs, reporter, with_cuda=plan.is_on("USE_CUDA")) + sum(sharing.workers.values())
    targets = targets_before_install(tree, targets or _usual_targets(tree, record))
    ninja = ninja_command(tree.folder, jobs, {}, record.ninja_arguments(targets) if record else targets)
    for tool in plan.host_tools:
        reporter.note(f"would build {tool.name} for this machine, from {tool.source}")
    if _needs_nccl(plan):
        reporter.note("would clone NCCL into third_party")
    if drift := find_drift(plan, record, fresh=request.fresh):
        reporter.note(f"would configure, since {drift.reason}")
        return BuildPlan(tree.folder, files_of(plan), (configure_command(plan, drift), ninja))
    return BuildPlan(tree.folder, {}, (ninja,))
