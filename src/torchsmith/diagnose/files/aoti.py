"""The native code in a .pt2 package from AOTInductor. Nothing is unpickled or run."""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import msgspec

from torchsmith.binary.fatbin import GpuCode, gpu_code_in
from torchsmith.binary.library import read_binary
from torchsmith.binary.model import Binary
from torchsmith.binary.raw import mapped
from torchsmith.diagnose.files.model import TITLES, is_compiled, read_model
from torchsmith.system.archive import shows_damage, unpack
from torchsmith.system.errors import DamagedFileError
from torchsmith.system.report import Reporter

_LIBRARY = re.compile(r"\.(so(\.\d+)*|pyd|dll|dylib)$")
_KERNELS, _METADATA = (".cubin", ".fatbin"), "metadata.json"
# torch stores its members without compression, so only a package that was zipped again grows at all.
_MOST_GROWTH, _HARMLESS_BYTES = 100, 64 << 20
_NO_FEATURE = ("invalid_vec_isa", "asimd", "neon")
_AGAIN = "Copy or export it again."


class Package(msgspec.Struct, frozen=True):
    path: Path
    folder: Path
    """Where its libraries lie while it is unpacked."""
    libraries: tuple[Binary, ...]
    cpu_features: tuple[str, ...]
    """As /proc/cpuinfo names them, except that avx512 stands for the F, VL, BW and DQ sets."""
    gpu_code: tuple[GpuCode, ...]

    def shown(self, text: str) -> str:
        """With the package's path in place of the temporary folder."""
        return text.replace(str(self.folder), str(self.path))


class _Metadata(msgspec.Struct, rename=lambda name: f"AOTI_{name.upper()}"):
    device_key: str = ""
    cpu_isa: str = ""
    native_isa: str = ""
    """From `model export`, since torch leaves `cpu_isa` out where it does not vectorise by itself."""
    compute_capability: str = ""


def is_package(path: Path) -> bool:
    """Under any name. A .pt2 file that is no archive is an error."""
    if path.suffix == ".pt2":
        if (form := read_model(path).form) in ("truncated", "pointer", "page"):
            raise DamagedFileError(f"{path} is {TITLES[form]}", "Run `git lfs pull`." if form == "pointer" else _AGAIN)
        return form == "compiled"
    with path.open("rb") as stream:
        if stream.read(2) != b"PK":
            return False
    try:
        with zipfile.ZipFile(path) as archive:
            return is_compiled(archive)
    except Exception as error:
        if not shows_damage(error):
            raise
        return False


@contextmanager
def unpacked(path: Path, arch: str = "") -> Iterator[Package]:
    """Only what tells of its code is written. `arch` picks a part of a universal binary."""
    with zipfile.ZipFile(path) as archive:
        size = sum(one.file_size for one in archive.infolist() if _is_wanted(PurePosixPath(one.filename)))
    if size > max(_HARMLESS_BYTES, _MOST_GROWTH * path.stat().st_size):
        cause = f"{path} unpacks to more than {_MOST_GROWTH} times its size"
        raise DamagedFileError(cause, "A genuine package never does this. Check where the file came from.")
    with tempfile.TemporaryDirectory(prefix="torchsmith-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        try:
            unpack(path, folder, _is_wanted, Reporter())
            package = _read(path, folder, arch)
        except DamagedFileError as error:
            raise DamagedFileError(error.cause.replace(str(folder), str(path)), _AGAIN) from None
        yield package


def _is_wanted(member: PurePosixPath) -> bool:
    name = member.name.rstrip("\\")
    is_code = _LIBRARY.search(name) or name.endswith((*_KERNELS, _METADATA))
    return bool(is_code) and "aotinductor" in str(member)


def _read(path: Path, folder: Path, arch: str) -> Package:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    libraries = tuple(read_binary(file, arch) for file in files if _LIBRARY.search(file.name))
    facts = [_metadata(file) for file in files if file.name.endswith(_METADATA)]
    features = {name for one in facts for name in f"{one.cpu_isa} {one.native_isa}".lower().split()}.difference(
        _NO_FEATURE
    )
    code = {one for file in files if file.suffix == ".cubin" for one in _code_of_cubin(file)}
    if not facts or any(one.device_key.startswith("cuda") for one in facts):
        code.update(*(gpu_code_in(file) for file in files if file.suffix == ".fatbin" or _LIBRARY.search(file.name)))
        # Kernels that were linked into the library show only here.
        numbers = (one.compute_capability for one in facts if one.device_key.startswith("cuda"))
        code |= {GpuCode(False, int(number)) for number in numbers if re.fullmatch("[0-9]{2,3}", number)}
    features = {"sve" if re.fullmatch(r"sve\d{3}", name) else name for name in features}
    return Package(path, folder, libraries, tuple(sorted(features)), tuple(sorted(code)))


def _metadata(file: Path) -> _Metadata:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Metadata)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedFileError(f"{file} is damaged ({error})", _AGAIN) from None


def _code_of_cubin(file: Path) -> list[GpuCode]:
    with mapped(file) as data:
        # The architecture is in the ELF header's flags. Version 8 of CUDA's ABI moved it to their second byte.
        return [GpuCode(False, data[49 if data[8] >= 8 else 48])] if data[:4] == b"\x7fELF" else []
