"""What an SDK's libraries need that its archive does not hold, and the NVIDIA wheels that supply it."""

import re
from pathlib import Path

from torchsmith.binary.closure import closure_of
from torchsmith.binary.loader.system import DEBUG_RUNTIME, is_usually_there
from torchsmith.sdk.describe import loaded_file
from torchsmith.sdk.model import Sdk, cuda_version_of
from torchsmith.system.files import read_text
from torchsmith.system.target import host_target

# Library name: (its wheel's name, whether that still ends in -cuNN from CUDA 13 on)
_NVIDIA_WHEELS = {
    "cublas": ("cublas", False),
    "cublasLt": ("cublas", False),
    "cudart": ("cuda-runtime", False),
    "cudnn": ("cudnn", True),
    "cufft": ("cufft", False),
    "cufile": ("cufile", False),
    "cupti": ("cuda-cupti", False),
    "curand": ("curand", False),
    "cusolver": ("cusolver", False),
    "cusparse": ("cusparse", False),
    "cusparseLt": ("cusparselt", True),
    "nccl": ("nccl", True),
    "nvJitLink": ("nvjitlink", False),
    "nvToolsExt": ("nvtx", False),
    "nvrtc": ("cuda-nvrtc", False),
    "nvshmem_host": ("nvshmem", True),
}
# These wheels carry CUDA's own version number; the others have theirs.
_VERSIONED_AS_CUDA = {"cublas", "cuda-runtime", "cuda-cupti", "cuda-nvrtc", "nvjitlink", "nvtx"}


def missing_libraries(sdk: Sdk) -> dict[str, Path]:
    """Each name that is neither in the SDK nor part of every system, with the library that needs it."""
    outside = closure_of(map(loaded_file, sdk.libraries.values()), sdk.runtime_dirs).outside
    return {
        name: importer
        for name, importer in outside.items()
        if not (is_usually_there(sdk.target.system, name) or DEBUG_RUNTIME.fullmatch(name))
    }


def is_from_nvidia(library: str) -> bool:
    return _short_name(library) in _NVIDIA_WHEELS


def nvidia_requirements(sdk: Sdk, missing: list[str]) -> list[str]:
    """The releases that a wheel pins, or else those that go with the SDK's CUDA version."""
    pinned, by_name = _pinned_by_wheel(sdk), sorted({_requirement(one, sdk) for one in missing if is_from_nvidia(one)})
    # pip tests the markers inside cuda-toolkit against this machine, and so would leave libraries out.
    return pinned if pinned and host_target().system == "linux" else [*pinned, *by_name]


def _short_name(library: str) -> str:
    return library.removeprefix("lib").partition(".so")[0]


def _pinned_by_wheel(sdk: Sdk) -> list[str]:
    from packaging.requirements import Requirement

    machine = {"platform_system": "Linux", "sys_platform": "linux", "platform_machine": sdk.target.arch, "extra": ""}
    metadata = "".join(map(read_text, sdk.root.parent.glob("torch-*.dist-info/METADATA")))
    lines = re.findall(r"^Requires-Dist: *((?:nvidia[-_]|cuda-toolkit).*?)\s*$", metadata, re.MULTILINE)
    # pip would test the markers against this machine, not the target.
    return [line.partition(";")[0] for line in lines if not (m := Requirement(line).marker) or m.evaluate(machine)]


def _requirement(library: str, sdk: Sdk) -> str:
    major, minor = cuda_version_of(sdk.device) or (0, 0)
    wheel, keeps_suffix = _NVIDIA_WHEELS[_short_name(library)]
    name = f"nvidia-{wheel}-cu{major}" if keeps_suffix or major < 13 else f"nvidia-{wheel}"
    if wheel in _VERSIONED_AS_CUDA:
        return f"{name}>={major}.{minor},<{major + 1}"
    soname_version = library.partition(".so.")[2].partition(".")[0]
    return f"{name}=={soname_version}.*" if soname_version.isdigit() and wheel != "cufile" else name
