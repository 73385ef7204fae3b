"""One copy of libtorch, as its own files describe it."""

from pathlib import Path

import msgspec

from torchsmith.system.target import Target


class Sdk(msgspec.Struct, frozen=True):
    root: Path
    layout: str
    """wheel, editable, zip, conda, debian or install-tree."""
    version: str
    device: str
    """PyTorch's own tag: cpu, cu130, rocm6.4 or xpu. Only `cu13` where the files give no minor version."""
    target: Target
    cxx_standard: int
    cxx11_abi: bool | None
    """None where the C++ library is not GCC's, and the question does not arise."""
    debug: bool
    """Built for Microsoft's debug runtime."""
    mangles_like_clang_18: bool
    include_dirs: tuple[Path, ...]
    nvidia_include_dirs: tuple[Path, ...]
    """The headers of the NVIDIA wheels beside it, which torch's CUDA headers include."""
    defines: tuple[str, ...]
    msvc_options: tuple[str, ...]
    """What its CMake package adds for cl beyond /EHsc and /bigobj."""
    anchors: tuple[str, ...]
    library_dir: Path
    libraries: dict[str, Path]
    """torch's own libraries by short name, each as the file that a linker takes."""
    outside_libraries: tuple[str, ...]
    """What torch's headers call into, such as glog in Debian's build."""
    own_cxx_runtime: Path | None
    """A libstdc++ that comes with the SDK, as in conda, and may be newer than the compiler's."""
    runtime_dirs: tuple[Path, ...]
    stock_package_dir: Path | None
    fingerprint: str
    """Changes when the SDK is replaced in the same place."""

    @property
    def label(self) -> str:
        return f"{self.version}+{self.device}"

    @property
    def cuda_major(self) -> int | None:
        cuda = cuda_version_of(self.device)
        return cuda[0] if cuda else None

    @property
    def devices(self) -> tuple[str, ...]:
        backends = {"torch_cuda": "cuda", "torch_hip": "rocm", "torch_xpu": "xpu"}
        return ("cpu", *(device for library, device in backends.items() if library in self.libraries))


def cuda_version_of(device: str) -> tuple[int, int] | None:
    """cu130 is CUDA 13.0 and cu92 is 9.2. Where the tag has no minor version, as in cu13, it counts as 0."""
    digits = device.removeprefix("cu")
    if not device.startswith("cu") or not digits.isdigit():
        return None
    if digits.startswith("1") and len(digits) <= 2:
        return int(digits), 0
    return int(digits[:-1] or digits), int(digits[-1])
