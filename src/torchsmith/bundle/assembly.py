"""Turns a bundle's contents into a checked folder or archive."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.binary.loader.model import Surroundings
from torchsmith.bundle import image
from torchsmith.bundle.archives import BUNDLE_ARCHIVE, Member, is_image, is_packed, write_archive
from torchsmith.bundle.contents import Contents, Item
from torchsmith.bundle.copies import Copy, copy_of
from torchsmith.bundle.image_system import FOLDER
from torchsmith.bundle.manifest import Entry, Manifest, requirements_of
from torchsmith.bundle.origins import Origin, origin_of
from torchsmith.bundle.placing import place_folder, scratch_for, write_folder
from torchsmith.diagnose.check import Checker
from torchsmith.diagnose.files import BUNDLE_MANIFEST
from torchsmith.diagnose.finding import Finding
from torchsmith.diagnose.sdks import TORCH_LIBRARY
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.files import remove_tree, sha256_of_bytes
from torchsmith.system.outputs import drafted_output
from torchsmith.system.report import Reporter
from torchsmith.system.text import listed

MANIFEST_SCHEMA = 1


class UnsoundError(TorchsmithError):
    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__("the program would not start, so the bundle was not written")
        self.findings = findings


class Assembled(msgspec.Struct, frozen=True):
    manifest: Manifest
    copies: tuple[Copy, ...]
    members: tuple[Member, ...]
    """The manifest first."""


def assemble(contents: Contents, cpu: str | None, reporter: Reporter, linked: Sequence[Path] = ()) -> Assembled:
    """`linked` has the libraries whose code is inside the program, for their licences."""
    with reporter.step("Stripping the libraries"):
        copies = [copy_of(item, contents) for item in contents.items]
    origins = {item.path: _origin_of(item) for item in contents.items if item.role not in ("program", "included")}
    entries = [_entry(copy, origins.get(copy.item.path), is_slim=bool(linked)) for copy in copies]
    members = [copy.member for copy in copies]
    packages = {origin.name: origin for origin in (*origins.values(), *map(origin_of, linked)) if origin}
    # The program, or an included file, may have the usual name.
    folder = "third-party-licenses" if any(one.path.lower() == "licenses" for one in members) else "licenses"
    for name, origin in sorted(packages.items()):
        path = f"{folder}/{re.sub(r'[^A-Za-z0-9.+_-]', '_', name)}.txt"
        if (text := origin.licence_text) and all(path != one.path for one in members):
            entries.append(Entry(path, "licence", _title(origin), len(text), sha256_of_bytes(text)))
            members.append(Member(path, text))
    if bare := [name for name, origin in packages.items() if not origin.licences]:
        reporter.note(f"no licence text came with {listed(bare)}; add it with --include")
    program, target = contents.items[0], str(contents.binaries[0].target)
    manifest = Manifest(MANIFEST_SCHEMA, program.path, target, requirements_of(contents, cpu), tuple(entries))
    return Assembled(manifest, tuple(copies), (Member(BUNDLE_MANIFEST, manifest.encoded()), *members))


def _origin_of(item: Item) -> Origin | None:
    return origin_of(item.source) or (Origin("the sysroot", "folder") if item.role == "system" else None)


def _title(origin: Origin) -> str:
    return f"{origin.name} ({origin.kind})"


def _entry(copy: Copy, origin: Origin | None, *, is_slim: bool) -> Entry:
    item = copy.item
    is_empty = is_slim and TORCH_LIBRARY.fullmatch(item.source.name)
    library = "an empty library from --slim" if is_empty else "a library of your own"
    own = {"program": "the program", "included": "--include"}.get(item.role, library)
    return Entry(item.path, item.role, _title(origin) if origin else own, copy.size, copy.sha256, item.link)


def deliver(
    bundle: Assembled,
    output: Path,
    surroundings: Surroundings,
    verify: Callable[[Path], None] | None,
    reporter: Reporter,
) -> list[Finding]:
    """Returns the check's warnings. `verify` gets the program's path in the draft."""
    if is_image(output):
        return _deliver_image(bundle, output, surroundings, verify, reporter)
    manifest, top = bundle.manifest, PurePosixPath(bundle.manifest.program).name.removesuffix(".exe")
    with _scratch(output) as scratch:
        with reporter.step("Checking the bundle"):
            write_folder(bundle.members, draft := scratch / top)
            findings = _check(bundle, draft, draft, output, surroundings)
        if verify:
            verify(draft / manifest.program)
        if is_packed(output):
            members = (member._replace(path=f"{top}/{member.path}") for member in bundle.members)
            with reporter.step(f"Packing {output.name}"):
                _pack(members, output, scratch / f"{top}.archive")
            return findings
        if verify:
            # The program may have written beside itself, or changed its model.
            remove_tree(draft)
            write_folder(bundle.members, draft := scratch / f"{top}.unused")
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        place_folder(draft, [entry.path for entry in manifest.files], output.resolve())
    return findings


def _deliver_image(
    bundle: Assembled,
    output: Path,
    surroundings: Surroundings,
    verify: Callable[[Path], None] | None,
    reporter: Reporter,
) -> list[Finding]:
    items = [copy.item for copy in bundle.copies]
    layers = image.layers_of(items, bundle.members)
    with _scratch(output) as scratch:
        root, expected = scratch / "root", surroundings.expected
        with reporter.step("Checking the image"):
            write_folder((member for layer in layers.values() for member in layer), root)
            if os.name == "nt" and items[0].binary:
                # The loader lies behind a link, which Windows does not make.
                expected += (PurePosixPath(items[0].binary.interpreter).name,)
            inside = Surroundings(root, expected=expected, cpu=surroundings.cpu)
            findings = _check(bundle, root / image.APP, root, output, inside)
        if verify:
            verify(root / image.APP / bundle.manifest.program)
        remove_tree(root)
        with reporter.step(f"Packing {output.name}"):
            name = image.name_of(output)
            members = image.archive_members(layers, bundle.manifest, bundle.copies, name, scratch, reporter)
            _pack(members, output, scratch / "archive")
    if left := bundle.manifest.requires.libraries:
        reporter.note(f"the image lacks {listed(left)}, which must be mounted or added in /{FOLDER}")
    reporter.note(f"`podman load` and `docker load` will call the image {name}")
    return findings


@contextmanager
def _scratch(output: Path) -> Iterator[Path]:
    (scratch := scratch_for(output)).mkdir()
    try:
        yield scratch
    except OSError as error:
        # A failed write names no file, and a failed copy one in the draft.
        raise OSError(error.errno, error.strerror, str(output)) if error.errno == errno.ENOSPC else error from None
    finally:
        remove_tree(scratch)


def _pack(members: Iterable[Member], output: Path, draft: Path) -> None:
    output.resolve().parent.mkdir(parents=True, exist_ok=True)
    with drafted_output(output, BUNDLE_ARCHIVE, draft) as stream:
        write_archive(members, stream, as_zip=output.suffix.lower() == ".zip", name=output.name)


def _check(bundle: Assembled, draft: Path, top: Path, output: Path, surroundings: Surroundings) -> list[Finding]:
    """`draft` has the program, and `top` is what will be `output`."""
    items = [copy.item for copy in bundle.copies]
    programs = [draft / item.path for item in items if item.binary and item.role in ("program", "included")]
    files = [*programs, *(draft / item.path for item in items if item.package)]
    findings = [_as_placed(one, top, output) for one in Checker(None, lambda _: surroundings).check(files)[1]]
    if any(finding.severity == "error" for finding in findings):
        raise UnsoundError(findings)
    return findings


def _as_placed(finding: Finding, draft: Path, output: Path) -> Finding:
    """The draft will be gone by the time that the user reads of it."""

    def placed(text: str) -> str:
        return text.replace(str(draft), str(output))

    evidence = tuple(map(placed, finding.evidence))
    return msgspec.structs.replace(finding, summary=placed(finding.summary), evidence=evidence, fix=placed(finding.fix))
