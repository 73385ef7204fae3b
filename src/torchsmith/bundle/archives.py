"""Writes a bundle as an archive. No time, owner or order of this machine gets in, so the bytes repeat."""

import gzip
import io
import os
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, cast

from torchsmith.diagnose.files import BUNDLE_MANIFEST
from torchsmith.system.archive import shows_damage
from torchsmith.system.outputs import OutputKind, is_stream

IMAGE_SUFFIX = ".oci.tar"
TIME = datetime(1980, 1, 1, tzinfo=UTC)
"""The earliest that a zip file can say."""

_ZSTD_SUFFIXES = (".tar.zst", ".tzst")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_GZIP_LEVEL, _ZSTD_LEVEL = 6, 9


class Member(NamedTuple):
    path: str
    content: Path | bytes = b""
    mode: int = 0o644
    link: str = ""

    @property
    def is_folder(self) -> bool:
        return self.path.endswith("/")


def is_image(output: Path) -> bool:
    return output.name.lower().endswith(IMAGE_SUFFIX)


def is_packed(output: Path) -> bool:
    """Whether a bundle goes there as an archive. A device or a pipe can take nothing else."""
    return output.name.lower().endswith((".tar.gz", ".tgz", ".zip", *_ZSTD_SUFFIXES, IMAGE_SUFFIX)) or is_stream(output)


def write_archive(members: Iterable[Member], stream: BinaryIO, *, as_zip: bool, name: str = "") -> None:
    """A tar file's `name` says how it is compressed."""
    if as_zip:
        with zipfile.ZipFile(stream, "w") as archive:
            for member in members:
                _add_to_zip(archive, member)
    elif name.lower().endswith(IMAGE_SUFFIX):
        write_tar(members, stream)
    else:
        with (_zstd_packed if name.lower().endswith(_ZSTD_SUFFIXES) else gzipped)(stream) as packed:
            write_tar(members, packed)


@contextmanager
def gzipped(stream: BinaryIO) -> Iterator[BinaryIO]:
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0) as packed:
        yield cast(BinaryIO, packed)


@contextmanager
def _zstd_packed(stream: BinaryIO) -> Iterator[BinaryIO]:
    import zstandard

    # Any number of worker threads gives the same bytes, but none gives others.
    compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True, threads=min(os.cpu_count() or 1, 8))
    with compressor.stream_writer(stream, closefd=False) as packed:
        yield packed


def write_tar(members: Iterable[Member], stream: BinaryIO, form: int = tarfile.GNU_FORMAT) -> None:
    with tarfile.open(fileobj=stream, mode="w|", format=form, encoding="utf-8") as tar:
        for member in members:
            add_to_tar(tar, member, int(TIME.timestamp()))


def add_to_tar(archive: tarfile.TarFile, member: Member, time: int) -> None:
    entry = tarfile.TarInfo(member.path)
    entry.mode, entry.mtime = member.mode, time
    if member.link or member.is_folder:
        entry.type, entry.linkname = tarfile.SYMTYPE if member.link else tarfile.DIRTYPE, member.link
        archive.addfile(entry)
        return
    with _opened(member) as content:
        entry.size = content.seek(0, io.SEEK_END)
        content.seek(0)
        archive.addfile(entry, content)


def _add_to_zip(archive: zipfile.ZipFile, member: Member) -> None:
    entry = zipfile.ZipInfo(member.path)
    # As if made on Unix, which is when unzip heeds the mode.
    entry.create_system, entry.compress_type = 3, zipfile.ZIP_DEFLATED
    entry.external_attr = (stat.S_IFLNK | 0o777 if member.link else stat.S_IFREG | member.mode) << 16
    with io.BytesIO(member.link.encode()) if member.link else _opened(member) as content:
        entry.file_size = content.seek(0, io.SEEK_END)
        content.seek(0)
        with archive.open(entry, "w") as stream:
            shutil.copyfileobj(content, stream, 1 << 20)


def _opened(member: Member) -> io.BufferedIOBase:
    return member.content.open("rb") if isinstance(member.content, Path) else io.BytesIO(member.content)


def holds_a_bundle(path: Path) -> bool:
    """The manifest is the first member, so nothing large is read."""
    try:
        with path.open("rb") as stream:
            names = _first_name(stream)
    except Exception as error:
        if not shows_damage(error):
            raise
        return False
    return any(PurePosixPath(name).name == BUNDLE_MANIFEST for name in names)


def _first_name(stream: BinaryIO) -> list[str]:
    """The start tells the format. A tar file may end as a zip file does, if it holds a model that does not compress."""
    start = stream.read(len(_ZSTD_MAGIC))
    stream.seek(0)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(stream) as archive:
            return archive.namelist()[:1]
    if start == _ZSTD_MAGIC:
        import zstandard

        stream = zstandard.ZstdDecompressor().stream_reader(stream)
    with tarfile.open(fileobj=stream, mode="r|*") as tar:
        return [first.name for first in [tar.next()] if first]


def holds_a_source_build(path: Path) -> bool:
    """PyTorch's own zips have the same names, but real times."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.getinfo("libtorch/build-version").date_time == zipfile.ZipInfo().date_time
    except Exception as error:
        if not shows_damage(error):
            raise
        return False


BUNDLE_ARCHIVE = OutputKind("a bundle", holds_a_bundle)
LIBTORCH_ZIP = OutputKind("a libtorch zip", holds_a_source_build)
