"""The files of a checkout that git shows as changed."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from torchsmith.source.checkout import Checkout
from torchsmith.source.submodules import ask_git
from torchsmith.system.errors import UsageError
from torchsmith.system.files import absolute


def changed_files(checkout: Checkout, bases: Iterable[str] = ()) -> list[str] | None:
    """Since the first of `bases` that git knows, or else the last commit, with new files. None without git."""
    root = checkout.root
    if not (checkout.is_git and shutil.which("git") and ask_git(root, "rev-parse", "--verify", "HEAD")):
        return None
    base = next(name for name in [*bases, "HEAD"] if ask_git(root, "rev-parse", "--verify", f"{name}^{{commit}}"))
    edited = ask_git(root, "diff", "-z", "--name-only", "--no-renames", "--ignore-submodules=untracked", base, "--")
    new = ask_git(root, "ls-files", "-z", "--others", "--exclude-standard")
    return sorted(set(filter(None, f"{edited}\0{new}".split("\0"))))


def file_in(root: Path | None, typed: str | Path) -> Path:
    """A path that the user typed, from the current folder or from the checkout's."""
    if path := next(filter(Path.is_file, [absolute(typed), *([root / typed] if root else [])]), None):
        return path.parent.resolve() / path.name
    from difflib import get_close_matches

    beside = ((root or Path()) / typed).parent
    near = get_close_matches(Path(typed).name, [one.name for one in beside.glob("*")], 3)
    raise UsageError(f"{typed} is no file", f"Did you mean {' or '.join(near)}?" if near else "Check the path.")
