"""Parts of a target's system that this machine lacks: an older glibc, C++ runtimes, zlib. conda-forge has them."""

import os
import re
import shutil
from functools import cache
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.system.errors import DamagedFileError, TorchsmithError, WouldInstall
from torchsmith.system.files import digest, draft_of, remove_drafts_of, remove_tree, sha256_of
from torchsmith.system.home import home, locked, parts_folder
from torchsmith.system.report import Reporter

CONDA_FORGE = "https://conda.anaconda.org/conda-forge"
LICENCES = "licenses"

_SYSROOT_PREFIX = re.compile(r"^\w+-conda-linux-gnu/sysroot/")
# Locales alone are nine tenths of a sysroot.
_UNUSED = re.compile(r"(usr/)?(lib64/(locale|gconv)|s?bin|libexec|share)/|Library/|info/")


@cache
def packages_of_parts() -> dict[str, dict[str, str]]:
    return msgspec.toml.decode(Path(__file__).with_name("parts.toml").read_bytes(), type=dict[str, dict[str, str]])


def glibc_versions(arch: str) -> list[tuple[int, ...]]:
    names = (re.fullmatch(rf"glibc-2\.(\d+)-{arch}", name) for name in packages_of_parts())
    return sorted((2, int(found[1])) for found in names if found)


def packages_in(folder: Path) -> list[str]:
    """The names of those that an installed part came from."""
    return [PurePosixPath(path).stem for path in packages_of_parts().get(folder.name.rpartition("-")[0], ())]


class Parts(msgspec.Struct, frozen=True):
    reporter: Reporter
    offline: bool = False
    dry_run: bool = False

    def sysroot(self, glibc: tuple[int, ...], arch: str) -> Path:
        """The newest that is no newer than `glibc`."""
        offered = glibc_versions(arch)
        if not (fitting := [version for version in offered if version <= glibc]):
            oldest = f"The oldest is 2.{offered[0][1]}. " if offered else ""
            raise TorchsmithError(
                f"there is no prebuilt sysroot for glibc 2.{glibc[1]} on {arch}",
                f"{oldest}Name a copy of the board's own files with --sysroot.",
            )
        return self.get(f"glibc-2.{fitting[-1][1]}", arch)

    def sysroot_to_ship(self, glibc: tuple[int, ...], arch: str) -> Path:
        """With glibc's licence texts. 0.1.0 left those out, and builds may still name the folder that it made."""
        root = self.get(part := f"glibc-2.{glibc[1]}", arch)
        return root if (root / LICENCES / "glibc").is_dir() else self.get(part, arch, edition="with licences")

    def get(self, part: str, arch: str, *, edition: str = "") -> Path:
        name = f"{part}-{arch}"
        if (packages := packages_of_parts().get(name)) is None:
            raise TorchsmithError(f"there is no prebuilt {part} for {arch}", "Pass the board's own SDK as --compiler.")
        folder = parts_folder() / f"{name}-{digest(packages, *filter(None, [edition]))[:8]}"
        if folder.is_dir():
            return folder
        server = os.environ.get("TORCHSMITH_CONDA_MIRROR", "").rstrip("/") or CONDA_FORGE
        if self.dry_run:
            raise WouldInstall(name, list(packages))
        if self.offline:
            raise TorchsmithError(
                f"the store lacks {name}, and --offline forbids a download", "Run once without --offline."
            )
        with locked(folder, f"another torchsmith that installs {name}", self.reporter):
            if not folder.is_dir():
                self._install({f"{server}/{path}": sha256 for path, sha256 in packages.items()}, folder)
                self.reporter.note(f"installed {name} from conda-forge")
        return folder

    def _install(self, packages: dict[str, str], folder: Path) -> None:
        from torchsmith.system.download import download

        remove_drafts_of(folder)
        draft = draft_of(folder)
        try:
            for url, sha256 in packages.items():
                archive = home() / "downloads" / folder.name / url.rpartition("/")[2]
                if not archive.is_file():
                    download(url, archive, self.reporter)
                if sha256_of(archive) != sha256:
                    archive.unlink()
                    raise DamagedFileError(
                        f"{archive.name} does not have the SHA-256 {sha256}",
                        "Try again, or check TORCHSMITH_CONDA_MIRROR.",
                    )
                with self.reporter.step(f"Unpacking {archive.name}"):
                    _unpack(archive, draft)
            draft.rename(folder)
            shutil.rmtree(archive.parent)
        finally:
            remove_tree(draft)


def _unpack(archive: Path, destination: Path) -> None:
    """A .conda file is a zip of two tar files. Its hash is known, so its entries are trusted."""
    import tarfile
    import zipfile

    import zstandard

    links: dict[Path, str] = {}
    with zipfile.ZipFile(archive) as outer:
        for inner in (name for name in outer.namelist() if name.endswith(".tar.zst")):
            stream = zstandard.ZstdDecompressor().stream_reader(outer.open(inner))
            with stream, tarfile.open(fileobj=stream, mode="r|") as members:
                for member in members:
                    name = _SYSROOT_PREFIX.sub("", member.name)
                    name = re.sub(r"^(info|(usr/)?share)/licenses/", f"{LICENCES}/", name)
                    if member.isdir() or _UNUSED.match(name):
                        continue
                    (path := destination / name).parent.mkdir(parents=True, exist_ok=True)
                    if member.issym():
                        links[path] = member.linkname
                    elif content := members.extractfile(member):
                        path.write_bytes(content.read())
                        path.chmod(member.mode & 0o755)
    for path, leads_to in links.items():
        if os.name != "nt":
            path.symlink_to(leads_to)
        elif (path.parent / leads_to).is_file():
            # Windows keeps links for administrators.
            shutil.copy(path.parent / leads_to, path)
