"""Real source and real libraries from Debian, through an apt of its own. Nothing is installed on this machine."""

import os
import tarfile

from support.commands import need
from support.miniature import write_tree

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
MIRROR = "http://deb.debian.org/debian"
# What PyTorch 2.6.0 takes from the system with the `minimal` profile.
LIBRARIES = (
    *("libbenchmark-dev", "libblas-dev", "libcpp-httplib-dev", "libcpuinfo-dev", "libeigen3-dev", "libflatbuffers-dev"),
    *("libfmt-dev", "libfp16-dev", "libfxdiv-dev", "liblapack-dev", "libonnx-dev", "libprotobuf-dev", "libpsimd-dev"),
    *("libpthreadpool-dev", "libsleef-dev", "nlohmann-json3-dev", "pybind11-dev", "googletest"),
)


def _apt(shell, folder, kind, suite, *options):
    need("apt-get", KEYRING)
    files = {"sources.list": f"{kind} [signed-by={KEYRING}] {MIRROR} {suite} main", "status": ""}
    write_tree(folder, files | {f"{name}/.keep": "" for name in ("lists/partial", "parts", "archives/partial")})
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "parts", "State::Lists": "lists", "Cache": "."}
    places["State::status"] = "status"
    apt = ("apt-get", "--yes", *(f"-oDir::{name}={folder / path}" for name, path in places.items()), *options)
    shell(*apt, "update")
    return apt


def unpack_source(shell, folder, package, suite):
    """Into `folder`/tree, with Debian's patches."""
    need("dpkg-source")
    shell(*_apt(shell, folder, "deb-src", suite), "source", "--download-only", package, cwd=folder)
    shell("dpkg-source", "--extract", next(folder.glob("*.dsc")), "tree", cwd=folder)


def unpack_original(shell, folder, package, suite):
    """Into `folder`/tree, as its authors released it."""
    apt = _apt(shell, folder, "deb-src", suite)
    # It fails where a mirror has lost Debian's own part.
    shell(*apt, "source", "--download-only", "--tar-only", package, cwd=folder, status=None)
    with tarfile.open(next(folder.glob("*.orig.tar.*[gx]z"))) as archive:
        archive.extractall(folder / "unpacked", filter="data")
    next((folder / "unpacked").iterdir()).rename(folder / "tree")


def unpack_system(shell, folder, architecture):
    """Into `folder`/tree: Debian 12 for another processor, with PyTorch's libraries."""
    options = (f"-oAPT::Architecture={architecture}", f"-oAPT::Architectures={architecture}", "--no-install-recommends")
    apt = _apt(shell, folder, "deb", "bookworm", *options)
    shell(*apt, "install", "--download-only", "libc6-dev", *LIBRARIES)
    root = folder / "tree"
    for package in (folder / "archives").glob("*.deb"):
        shell("dpkg-deb", "--extract", package, root)
    for link in [path for path in root.rglob("*") if path.is_symlink() and path.readlink().is_absolute()]:
        inside = os.path.relpath(root / link.readlink().relative_to("/"), link.parent)
        link.unlink()
        link.symlink_to(inside)
