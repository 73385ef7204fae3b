"""Where each build of libtorch is published, and under what name."""

import os
from urllib.parse import quote

import msgspec

from torchsmith.sdk.spec import SdkSpec, version_key
from torchsmith.system.target import Target
from torchsmith.system.text import without_secrets

PYTORCH_SERVER = "https://download.pytorch.org"

# A wheel on PyPI does not name its device, and a wrong guess costs gigabytes. Each row holds from its release on.
_UNTAGGED_DEVICE: dict[str, dict[tuple[int, ...], str]] = {
    "linux-x86_64": {
        (0,): "cu102",
        (1, 13): "cu117",
        (2, 1): "cu121",
        (2, 5): "cu124",
        (2, 7): "cu126",
        (2, 8): "cu128",
        (2, 11): "cu130",
        (2, 15): "cu132",
    },
    "linux-aarch64": {(0,): "cpu", (2, 11): "cu130", (2, 15): "cu132"},
}


class WheelSource(msgspec.Struct, frozen=True):
    requirement: str
    index_url: str | None
    """None for whatever the user's pip is set to."""

    def __str__(self) -> str:
        return f"{self.requirement} from {without_secrets(self.index_url or 'the index that pip is set to')}"


class ZipSource(msgspec.Struct, frozen=True):
    url: str

    def __str__(self) -> str:
        return without_secrets(self.url)


Source = WheelSource | ZipSource


def server() -> str:
    return os.environ.get("TORCHSMITH_MIRROR", "").rstrip("/") or PYTORCH_SERVER


def pytorch_index(*, nightly: bool, device: str = "") -> str:
    return "/".join(filter(None, [server(), "whl", "nightly" if nightly else "", device]))


def untagged_device(version: str, target: Target) -> str:
    """The device of a wheel whose version has no `+` part."""
    rows = _UNTAGGED_DEVICE.get(str(target), {(0,): "cpu"})
    return rows[max(since for since in rows if since <= version_key(version))]


def sources_for(spec: SdkSpec, target: Target) -> list[Source]:
    """The places to try for one exact build, in order: the user's pip, PyTorch's wheels, PyTorch's zips."""
    zips: list[Source] = [ZipSource(url) for url in _zip_urls(spec, target)]
    if spec.variant:
        return zips
    requirements = [] if target.system == "macos" else [f"torch=={spec.version}+{spec.device}"]
    if untagged_device(spec.version, target) == spec.device:
        # Three signs leave out 2.13.0+cu130 and the like, which two would accept.
        requirements.append(f"torch==={spec.version}")
    indexes = (None, pytorch_index(nightly=".dev" in spec.version, device=spec.device))
    return [*(WheelSource(requirement, index) for index in indexes for requirement in requirements), *zips]


def _zip_urls(spec: SdkSpec, target: Target) -> list[str]:
    release = version_key(spec.version)[:2]
    folder = f"{server()}/libtorch/{'nightly/' if '.dev' in spec.version else ''}{spec.device}"
    if spec.variant == "debug" and target.system != "windows":
        return []
    if target.system == "macos":
        arch = "arm64" if target.arch == "aarch64" else target.arch
        names = [f"libtorch-macos-{arch}-{spec.version}"] if release >= (2, 2) else []
        names += [f"libtorch-macos-{spec.version}"] if release < (2, 2) and arch == "x86_64" else []
        return [f"{folder}/{name}.zip" for name in names if spec.device == "cpu"]
    if target.system == "windows":
        stem = f"libtorch-win{'-arm64' if target.arch == 'aarch64' else ''}-shared-with-deps"
        stem += "-debug" if spec.variant == "debug" else ""
    elif target.arch == "x86_64":
        # From 2.8 on there is one ABI, the new one, and it goes by the name that the old one had.
        is_named = release == (2, 7) or (release < (2, 7) and spec.variant == "cxx11")
        stem = "libtorch-cxx11-abi-shared-with-deps" if is_named else "libtorch-shared-with-deps"
    else:
        return []
    urls = [f"{folder}/{stem}-{quote(f'{spec.version}+{spec.device}')}.zip"]
    # Up to 1.7, the default CUDA build has no tag.
    return [*urls, f"{folder}/{stem}-{spec.version}.zip"] if release <= (1, 7) and spec.device != "cpu" else urls
