"""Gets wheels through pip, which knows the user's mirrors, proxies, certificates and credentials."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from torchsmith.system.download import without_secrets
from torchsmith.system.errors import DamagedFileError, NotOfferedError, TorchsmithError, UnreachableError
from torchsmith.system.process import Command, capture, started
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target

# C++ gets the same files from the wheel for any Python, but no one Python has wheels of every release.
PYTHON_VERSIONS = ("3.11", "3.14", "3.8")

_PIP = (sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", "--no-color", "--retries=1")
# These would stop pip, or change its output, in a way that the user meant for installs only.
_ENVIRONMENT = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_QUIET": "0", "PIP_VERBOSE": "0", "PYTHONUTF8": "1"}
_NO_ANSWER = re.compile(r"Retrying \(Retry|Could not fetch URL|connection broken|failed to connect|timed out", re.I)


def platform_tags(target: Target) -> list[str]:
    if target.system == "windows":
        return ["win_arm64" if target.arch == "aarch64" else "win_amd64"]
    if target.system == "macos":
        # pip counts down from this release by itself.
        return [f"macosx_30_0_{'arm64' if target.arch == 'aarch64' else target.arch}"]
    generations = [f"manylinux_2_{glibc}" for glibc in range(39, 4, -1)]
    return [f"{generation}_{target.arch}" for generation in (*generations, "manylinux2014", "linux")]


def _options(platforms: Sequence[str], python_version: str, index_url: str | None) -> list[str]:
    options = ["--only-binary=:all:", f"--python-version={python_version}", *(f"--platform={p}" for p in platforms)]
    return [*options, f"--index-url={index_url}"] if index_url else options


def list_versions(target: Target, python_version: str, index_url: str | None) -> list[str]:
    options = _options(platform_tags(target), python_version, index_url)
    outcome = capture([*_PIP, "index", "versions", "torch", "--json", "--pre", *options], _ENVIRONMENT)
    if outcome.status == 0:
        return list(json.loads(outcome.text)["versions"])
    if isinstance(failure := _failure("torch", outcome.messages), NotOfferedError):
        return []
    raise failure


def download_wheels(
    requirements: Sequence[str],
    folder: Path,
    reporter: Reporter,
    *,
    platforms: Sequence[str],
    python_version: str,
    index_url: str | None,
    with_dependencies: bool = False,
) -> list[Path]:
    """`folder` must be empty. pip resumes a dropped download by itself."""
    argv = (
        *(*_PIP, "download", "--progress-bar=raw", f"--dest={folder}"),
        *(() if with_dependencies else ("--no-deps",)),
        *_options(platforms, python_version, index_url),
        *requirements,
    )
    wanted = requirements[0] if len(requirements) == 1 else "NVIDIA's libraries"
    output: list[str] = []
    with reporter.step(f"Downloading {wanted}") as advance, started(Command(argv, _ENVIRONMENT)) as pip:
        for line in (raw.decode(errors="replace") for raw in pip.stdout or ()):
            if progress := re.match(r"Progress (\d+) of (\d+)", line):
                advance(int(progress[1]), int(progress[2]) or None)
            else:
                output.append(line)
    if pip.returncode:
        raise _failure(wanted, "".join(output))
    return sorted(folder.glob("*.whl"))


def _failure(wanted: str, output: str) -> TorchsmithError:
    if "DO NOT MATCH THE HASHES" in output or re.search(r"Wheel .* is invalid", output):
        return DamagedFileError(
            f"the wheel that pip got for {wanted} is damaged, or has another hash than its index gives",
            "Run the command again. If it fails again, tell whoever runs the index.",
        )
    if _NO_ANSWER.search(output):
        return UnreachableError("no answer from the index", "Check the network and pip's proxy settings.")
    # pip words it the second way when the user has a constraint on torch.
    if "No matching distribution" in output or "no matching distributions available" in output:
        return NotOfferedError("not there")
    last_words = without_secrets("\n  ".join(output.strip().splitlines()[-12:]))
    return TorchsmithError(f"pip could not get {wanted}:\n  {last_words}", "`pip config list` shows pip's settings.")
