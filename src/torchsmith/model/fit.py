"""Whether an SDK can load a model. The rules are those of `check`, and one about the release that exported it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torchsmith.binary.loader.model import Surroundings
from torchsmith.diagnose.check import Checker
from torchsmith.diagnose.finding import Finding
from torchsmith.diagnose.rules.run.models import MODEL_DEVICE_BAKED
from torchsmith.sdk.model import Sdk
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.target import Target
from torchsmith.system.text import numbers_in

_FIRST_WITH_PACKAGES = (2, 6)


def release_of(version: str) -> tuple[int, ...]:
    return numbers_in(version)[:2]


def check_package_release(torch: str, libtorch: str, whose: str) -> None:
    """A package calls a C interface that only grows, so a later libtorch loads it and an earlier one may not."""
    for title, version in ((whose, torch), ("the SDK", libtorch)):
        if release_of(version) < _FIRST_WITH_PACKAGES:
            raise TorchsmithError(
                f"a .pt2 package needs torch 2.6 or newer, and {title} has {version}",
                "Use a newer one, or export a .pt.",
            )
    if release_of(torch) > release_of(libtorch):
        raise TorchsmithError(
            f"{whose} has torch {torch}, and libtorch {libtorch} cannot load the packages of a newer release",
            f"Pass --sdk {torch.partition('+')[0]}, or export with torch {libtorch}.",
        )


def check_device(device: str, sdk: Sdk, name: object) -> None:
    # ROCm's devices are called cuda too.
    if device != "mps" and device not in [{"rocm": "cuda"}.get(one, one) for one in sdk.devices]:
        raise TorchsmithError(
            f"{name} runs on {device}, and libtorch {sdk.label} has no such device",
            f"Pass --device {device}, or export the module and its inputs on the CPU.",
        )


def findings_for(model: Path, sdk: Sdk, surroundings: Callable[[Target], Surroundings]) -> Sequence[Finding]:
    """The module is never moved here, so a device in its code does no harm."""
    findings = Checker(sdk, surroundings).check([model])[1]
    return [one for one in findings if one.id != MODEL_DEVICE_BAKED.id]
