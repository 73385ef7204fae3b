"""`source ci`: the checkout's own filter, which limits a pull request's CI by deleting the other workflows."""

from fnmatch import fnmatch
from pathlib import Path

from torchsmith.source.changes import changed_files
from torchsmith.source.checkout import Checkout
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.process import Command

_SCRIPT, _WORKFLOWS = "tools/testing/explicit_ci_jobs.py", ".github/workflows"


def workflows_to_delete(checkout: Checkout, pattern: str) -> list[str]:
    """Refuses what git could not bring back."""
    root, changed = checkout.root, changed_files(checkout)
    if changed is None or not (root / _SCRIPT).is_file() or not (root / _WORKFLOWS).is_dir():
        raise TorchsmithError(f"{root} lacks git, {_SCRIPT} or {_WORKFLOWS}", "Use a clone of PyTorch or of your fork.")
    names = sorted(path.name for path in (root / _WORKFLOWS).iterdir())
    doomed = [f"{_WORKFLOWS}/{name}" for name in names if not fnmatch(name, pattern)]
    if len(doomed) == len(names):
        raise TorchsmithError(f"no workflow matches {pattern}", f"It is a pattern for the names in {_WORKFLOWS}: pull*")
    if unsaved := [name for name in doomed if name in changed]:
        raise TorchsmithError(f"{unsaved[0]} has changes that would be lost", "Commit or stash them first.")
    return doomed


def filter_command(checkout: Checkout, pattern: str, python: Path, *, commit: bool) -> Command:
    argv = (str(python), str(checkout.root / _SCRIPT), f"--filter-gha={pattern}", *(["--make-commit"] * commit))
    return Command(argv, folder=checkout.root)
