"""Starts a project from a template. Each is a plain CMake project that builds without torchsmith too."""

import os
import re
from pathlib import Path

from torchsmith.project.settings import SETTINGS_FILE, SETTINGS_FORMAT
from torchsmith.sdk.obtain import parse_reference
from torchsmith.sdk.spec import check_device
from torchsmith.system.errors import TorchsmithError, UsageError, suggest
from torchsmith.system.files import absolute

_TEMPLATES = Path(__file__).parent / "templates"
# CMake keeps these target names for itself, and the others are torch's or the templates' own.
_TAKEN = re.compile(r"(?i)all|clean|help|install|package|tests?|torch\w*|c10\w*|aten|prims?|\d.*|")


def template_names() -> list[str]:
    return [path.name for path in _TEMPLATES.iterdir() if path.is_dir()]


def plan_new(folder: Path, template: str, sdk: str | None, device: str | None) -> dict[Path, str]:
    import tomlkit

    if template not in (names := template_names()):
        raise UsageError(f"unknown template {template}", suggest(template, names))
    name = re.sub(r"[^A-Za-z0-9]+", "_", absolute(folder).name).strip("_")
    name = f"my_{name or template}" if _TAKEN.fullmatch(name) else name
    sources = (path for path in sorted((_TEMPLATES / template).rglob("*")) if "__pycache__" not in path.parts)
    files = {
        folder / path.relative_to(_TEMPLATES / template): path.read_text(encoding="utf-8").replace(
            "PROJECT_NAME_", name
        )
        for path in sources
        if path.is_file()
    }
    if sdk and isinstance(reference := parse_reference(sdk, device), Path):
        # In the file, a relative path would start at the new folder.
        sdk = reference.as_posix()
    device = check_device(device) if device else ("cuda" if template == "cuda" and not sdk else None)
    choices = {"format": SETTINGS_FORMAT, "sdk": sdk, "device": device}
    files[folder / SETTINGS_FILE] = tomlkit.dumps({key: value for key, value in choices.items() if value})
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise TorchsmithError(f"this would overwrite {', '.join(taken)}", "Name a new folder.")
    return files
