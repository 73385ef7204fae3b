"""Starts a project from a template. Each is a plain CMake project that builds without torchsmith too."""

import keyword
import os
import re
import sys
from pathlib import Path

import msgspec

from torchsmith.project.choice import already_here
from torchsmith.project.lock import LOCK_FILE
from torchsmith.project.pinning import lock_new_project, pin_for
from torchsmith.project.settings import SETTINGS_FILE, SETTINGS_FORMAT, TargetSettings, find_project
from torchsmith.sdk.spec import check_device
from torchsmith.system.errors import TorchsmithError, UsageError, WouldInstall, suggest
from torchsmith.system.files import absolute, write_if_changed
from torchsmith.system.report import Reporter
from torchsmith.system.target import host_target
from torchsmith.system.text import without_credentials
from torchsmith.toolchain.boards import built_in_boards

_TEMPLATES = Path(__file__).parent / "templates"
# CMake keeps these target names for itself, and the others are torch's or the templates' own.
_TAKEN = re.compile(r"(?i)all|clean|help|install|package|tests?|torch\w*|c10\w*|aten|prims?|\d.*|")
# A package of such a name would hide one that torch imports.
_TORCH_IMPORTS = ("cuda", "numpy", "nvidia", "triton")
_NAME = "PROJECT_NAME_"


def template_names() -> list[str]:
    return [path.name for path in _TEMPLATES.iterdir() if path.is_dir()]


class NewProject(msgspec.Struct, frozen=True):
    folder: Path
    template: str
    sdk: str | None = None
    device: str | None = None
    model: Path | None = None

    @property
    def wanted_device(self) -> str | None:
        if self.device:
            return check_device(self.device)
        return "cuda" if self.template == "cuda" and not self.sdk else None


def plan_new(request: NewProject) -> dict[Path, str]:
    folder, template = request.folder, request.template
    if template not in (names := template_names()):
        raise UsageError(f"unknown template {template}", suggest(template, names))
    name, pin = _project_name(folder, template), pin_for(request.sdk, request.wanted_device)
    texts, pin = _for_model(request, request.model, pin) if request.model else (_texts_of(template), pin)
    files = {folder / inner.replace(_NAME, name): text.replace(_NAME, name) for inner, text in texts.items()}
    files[folder / SETTINGS_FILE] = _settings_text(request, pin)
    if taken := [str(path) for path in [*files, folder / LOCK_FILE] if os.path.lexists(path)]:
        raise TorchsmithError(f"this would overwrite {', '.join(taken)}", "Name a new folder.")
    return files


def _texts_of(template: str) -> dict[str, str]:
    root = _TEMPLATES / template
    sources = (path for path in sorted(root.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(root)): path.read_text(encoding="utf-8") for path in sources}


def _for_model(request: NewProject, model: Path, pin: TargetSettings) -> tuple[dict[str, str], TargetSettings]:
    """Unless the user chose, the project gets an SDK that can load the model."""
    from torchsmith.model.facts import read_facts
    from torchsmith.model.fit import release_of
    from torchsmith.model.template import example_to_test, project_files

    if request.template != "infer":
        raise UsageError("--model is for the infer template", "Add --template infer.")
    facts = read_facts(model)
    torch = example_to_test(facts).torch.partition("+")[0]
    if facts.needs.device == "cuda" and not (request.sdk or pin.device):
        pin = pin_for(None, "cuda")
    is_older = pin.sdk and re.fullmatch(r"[\d.]+", pin.sdk) and release_of(pin.sdk) < release_of(torch)
    if is_older and not request.sdk and re.fullmatch(r"[\d.]+", torch):
        pin = msgspec.structs.replace(pin, sdk=torch)
    return project_files(facts, request.folder), pin


def _project_name(folder: Path, template: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", absolute(folder).name).strip("_")
    is_package = (_TEMPLATES / template / "pyproject.toml").is_file()
    is_pythons = is_package and (keyword.iskeyword(name) or name in sys.stdlib_module_names or name in _TORCH_IMPORTS)
    return f"my_{name or template}" if is_pythons or _TAKEN.fullmatch(name) else name


def _settings_text(request: NewProject, pin: TargetSettings) -> str:
    import tomlkit

    choices = {"format": SETTINGS_FORMAT, "sdk": pin.sdk, "device": pin.device}
    text = tomlkit.dumps({key: value for key, value in choices.items() if value})
    if request.template != "cuda":
        text += 'compiler = "bundled"  # the bundled Clang on Linux, the usual compiler on Windows and macOS\n'
    if pin.sdk and not request.sdk:
        # The project's SDK would otherwise hold for the boards too.
        text += "\n# The boards keep the release that their processors can run.\n"
        text += "".join(f'targets.{name}.sdk = "{one.sdk}"\n' for name, one in built_in_boards().items() if one.sdk)
    return text


def write_new(request: NewProject, reporter: Reporter, *, offline: bool) -> list[Path]:
    """Returns what was written, which includes the lock file if the SDK could be had."""
    files = plan_new(request)
    for path, text in files.items():
        write_if_changed(path, text)
    project = find_project(request.folder)
    assert project
    if request.sdk and without_credentials(request.sdk) != request.sdk:
        reporter.note(f"{SETTINGS_FILE} stores the SDK's address without the login. Other machines need it in ~/.netrc")
    if re.search(r"://[^#]*\?", request.sdk or os.environ.get("LIBTORCH", "")):
        reporter.note(
            f"{SETTINGS_FILE} stores the SDK's address without its query, which may hold a token. Add it there if it"
            " holds none. Otherwise, other machines first need `torchsmith sdk install` with the whole address"
        )
    if not project.settings.sdk:
        reporter.note(
            f"{SETTINGS_FILE} names no SDK, because other machines cannot download the libtorch that is in use here."
            " To build with --locked, first set `sdk` in that file"
        )
    try:
        lock_new_project(project, request.sdk, offline=offline, reporter=reporter)
    except WouldInstall as missing:
        reporter.note(f"the first build will download {missing.wanted}, and write {LOCK_FILE}")
    except TorchsmithError as error:
        _leave_unlocked(request, error, reporter)
    return [path for path in [*files, request.folder / LOCK_FILE] if path.exists()]


def _leave_unlocked(request: NewProject, error: TorchsmithError, reporter: Reporter) -> None:
    """A pin that cannot be downloaded must not keep the project from building on the torch that is here."""
    if not request.sdk and already_here(host_target(), request.wanted_device, Reporter()):
        unpinned = _settings_text(request, TargetSettings(device=request.wanted_device))
        write_if_changed(request.folder / SETTINGS_FILE, unpinned)
        reporter.note(f"{SETTINGS_FILE} names no SDK, so that builds use the one that is here: {error.cause}")
    else:
        reporter.note(f"{LOCK_FILE} is left to the first build: {error.cause}")
