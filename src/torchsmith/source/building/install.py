"""`source install`: a built tree becomes an SDK that needs neither the tree nor this machine's libraries."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from torchsmith.binary.library import read_binary
from torchsmith.binary.loader.model import Loaded, Surroundings, surroundings_here
from torchsmith.binary.loader.walk import load_map
from torchsmith.binary.rewrite.elf import relink
from torchsmith.build.runner import run_tool
from torchsmith.bundle.archives import LIBTORCH_ZIP, Member, write_archive
from torchsmith.bundle.origins import origin_of
from torchsmith.bundle.policy import stays_out
from torchsmith.sdk import store
from torchsmith.sdk.describe import read_sdk
from torchsmith.sdk.layout import require_layout
from torchsmith.sdk.unpack import LICENCE_NAME
from torchsmith.source.building.builder import configured
from torchsmith.source.building.cuda import find_toolkit
from torchsmith.source.building.plan import Plan
from torchsmith.source.building.tree import Request
from torchsmith.system.errors import BuildFailedError, TorchsmithError, UsageError
from torchsmith.system.files import absolute, remove_tree, sha256_of, sha256_of_bytes
from torchsmith.system.home import locked
from torchsmith.system.outputs import check_output, drafted_output, is_stream
from torchsmith.system.process import Command, capture, find_program, join_args
from torchsmith.system.report import Reporter
from torchsmith.toolchain.bundled import build_tool


def install_libtorch(request: Request, archive: Path | None, reporter: Reporter) -> tuple[Plan, Path, list[str]]:
    """Returns the plan that was built, where it went, and the libraries that were added from outside the tree."""
    archive = archive and absolute(archive)
    if archive and not is_stream(archive):
        if archive.suffix.lower() != ".zip" or archive.is_dir() or not archive.parent.is_dir():
            raise UsageError(f"--zip cannot write {archive}", "Name a .zip file in a folder that exists.")
        check_output(archive, LIBTORCH_ZIP)
    with configured(request, reporter, lambda plan: _refuse_unfit(plan, archive)) as builder:
        plan = builder.plan
        builder.build(builder.record.installed_targets)
        staged, added = stage_sdk(plan, reporter)
        path = _write_zip(staged, archive, reporter) if archive else _move_into_store(plan, staged, reporter)
        remove_tree(staged)
    if plan.tree.profile.optimise == "none":
        reporter.note("this build is not optimised. Add --release for an optimised build")
    reporter.note(f"use it as in: {join_args(['torchsmith', 'run', 'main.cpp', '--sdk', str(path)])}")
    return plan, path, added


def stage_sdk(plan: Plan, reporter: Reporter) -> tuple[Path, list[str]]:
    """Makes an SDK inside the built tree. Also returns the libraries that were added from outside."""
    staged = _stage(plan, reporter)
    added = _add_libraries(plan, staged)
    _add_papers(plan, staged)
    return staged, added


def _refuse_unfit(plan: Plan, archive: Path | None) -> None:
    if plan.tree.profile.python:
        raise UsageError(
            f"the profile {plan.tree.profile_name} installs into its Python environment as it builds",
            f"Run `torchsmith source build`, and use `--sdk {plan.python}`. For a libtorch, use --profile libtorch.",
        )
    if archive is None and plan.variables.get("BUILD_SHARED_LIBS") == "OFF":
        raise UsageError("the store takes no static libtorch, which torchsmith cannot link", "Write it with --zip.")


def _stage(plan: Plan, reporter: Reporter) -> Path:
    """Into the configured prefix, since some of the tree's rules would not follow another."""
    prefix = plan.tree.install_prefix
    remove_tree(prefix)
    command = Command((str(build_tool("cmake")), "--install", str(plan.tree.folder)), {"DESTDIR": ""})
    run_tool(command, "Installing", BuildFailedError("CMake could not install the tree"), reporter)
    if not (prefix / "include").is_dir():
        raise TorchsmithError(f"CMake installed nothing in {prefix}", "Remove the option -D CMAKE_INSTALL_PREFIX.")
    return prefix


def _outside_libraries(plan: Plan, own: list[Path]) -> Iterator[Loaded]:
    """Read from the build tree, whose files still know where each library was linked from."""
    cross, system = plan.cross, plan.target.system
    surroundings = surroundings_here(plan.target)
    if cross:
        surroundings = Surroundings(library_path=tuple(map(str, cross.library_dirs)))
    sysroot = cross.system.root if cross and cross.system.is_whole else None
    for folder in ("lib", "bin"):
        for built in filter(Path.is_file, (plan.tree.folder / folder / path.name for path in own)):
            loads = load_map(read_binary(built), surroundings).files[1:]
            yield from (one for one in loads if not stays_out(system, one.name, one.path, sysroot))


def _add_libraries(plan: Plan, staged: Path) -> list[str]:
    """As a shared-with-deps zip has them. On macOS they stay where their install names say."""
    pattern = {"linux": "*.so*", "windows": "*.dll"}.get(plan.target.system)
    folder = staged / "lib"
    own = sorted(folder.glob(pattern)) if pattern else []
    added = {one.name: one.path for one in _outside_libraries(plan, own) if not (folder / one.name).exists()}
    for name, path in added.items():
        shutil.copyfile(path, folder / Path(name).name)
        if (origin := origin_of(path)) and origin.licences:
            (staged / "share" / "licenses").mkdir(parents=True, exist_ok=True)
            (staged / "share" / "licenses" / f"{origin.name}.txt").write_bytes(origin.licence_text)
    for path in folder.glob("*.so*") if plan.target.system == "linux" else ():
        if not path.is_symlink():
            relink(path, ["$ORIGIN"], may_inherit=False)
    return sorted(added)


def _add_papers(plan: Plan, staged: Path) -> None:
    checkout, device = plan.tree.checkout, "cpu"
    if plan.is_on("USE_CUDA"):
        device = "cu" + "".join(find_toolkit().version.split(".")[:2])
    (staged / "build-version").write_text(f"{checkout.version}+{device}\n")
    if checkout.is_git and find_program("git"):
        (staged / "build-hash").write_text(capture(["git", "-C", checkout.root, "rev-parse", "HEAD"]).text)
    (licences := staged / "share" / "licenses" / "pytorch").mkdir(parents=True, exist_ok=True)
    for path in filter(Path.is_file, (checkout.root / name for name in ("LICENSE", "NOTICE"))):
        shutil.copyfile(path, licences / path.name)
    for path in checkout.root.glob("third_party/*/*"):
        if LICENCE_NAME.fullmatch(path.name) and path.is_file():
            (licences.parent / path.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(path, licences.parent / path.parent.name / path.name)


def _files_in(staged: Path) -> dict[str, Path]:
    return {path.relative_to(staged).as_posix(): path for path in sorted(staged.rglob("*")) if path.is_file()}


def _write_zip(staged: Path, archive: Path, reporter: Reporter) -> Path:
    members = [
        Member(f"libtorch/{name}", path, path.stat().st_mode & 0o755, str(path.readlink()) if path.is_symlink() else "")
        for name, path in _files_in(staged).items()
    ]
    with reporter.step(f"Writing {archive.name}"), drafted_output(archive, LIBTORCH_ZIP) as stream:
        write_archive(members, stream, as_zip=True)
    return archive


def _move_into_store(plan: Plan, staged: Path, reporter: Reporter) -> Path:
    """Its contents name it, so the same build is stored once, and an SDK that is in use never changes."""
    listing = "".join(f"{sha256_of(path)} {name}\n" for name, path in _files_in(staged).items())
    identity = store.Archive(plan.tree.folder.name, sha256_of_bytes(listing.encode(errors="surrogateescape")))
    draft = store.store_folder() / ".work" / identity.sha256
    with locked(draft, "another torchsmith", reporter):
        if (stored := store.find_by_hash(identity.sha256)) is None:
            remove_tree(draft)
            draft.mkdir()
            shutil.move(staged, draft / "libtorch")
            receipt = store.Receipt(store.STORE_FORMAT, identity, (), from_source=True)
            stored = store.add(draft, read_sdk(require_layout(draft)), receipt)
    reporter.note(f"installed libtorch {stored.sdk.label} for {stored.sdk.target}")
    return stored.sdk.root
