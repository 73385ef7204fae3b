"""The NVIDIA GPUs of this machine, and the CUDA builds of libtorch that they can run."""

import re
from functools import cache

import msgspec

from torchsmith.system.process import capture, find_program

# These must be known before a download, so they cannot be read from the SDK. Each row holds from its CUDA version on.
_OLDEST_DRIVER = {(0, 0): 440, (11, 0): 450, (12, 0): 525, (13, 0): 580}
_CAPABILITIES = {
    (0, 0): ((3, 7), (7, 5)),
    (11, 1): ((3, 7), (8, 9)),
    (11, 8): ((3, 7), (9, 0)),
    (12, 0): ((5, 0), (9, 0)),
    (12, 8): ((7, 5), (12, 9)),
}


class Gpu(msgspec.Struct, frozen=True):
    capability: tuple[int, int]
    driver: int


@cache
def find_gpus() -> tuple[Gpu, ...]:
    tool = find_program("nvidia-smi")
    if tool is None:
        return ()
    listing = capture([tool, "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]).text
    rows = re.findall(r"^(\d+)\.(\d+), *(\d+)", listing, re.MULTILINE)
    return tuple(Gpu((int(major), int(minor)), int(driver)) for major, minor, driver in rows)


def oldest_driver(cuda: tuple[int, int]) -> int:
    return _OLDEST_DRIVER[max(since for since in _OLDEST_DRIVER if since <= cuda)]


def runs_on(cuda: tuple[int, int], gpu: Gpu) -> bool:
    oldest, newest = _CAPABILITIES[max(since for since in _CAPABILITIES if since <= cuda)]
    return gpu.driver >= oldest_driver(cuda) and oldest <= gpu.capability <= newest
