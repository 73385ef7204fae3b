"""The files of a checkout that git shows as changed."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from torchsmith.source.checkout import Checkout
from torchsmith.source.submodules import ask_git
from torchsmith.system.errors import UsageError
from torchsmith.system.files import absolute

# Distributions strip the .gitignore that lists these.
_MADE_BY_A_BUILD = re.compile(r"__pycache__/|_cache/|/generated/|/version\.(h|py)$|^tools/shared/_utils_internal\.py$")


def changed_files(checkout: Checkout, bases: Iterable[str] = ()) -> list[str] | None:
    """Since the first of `bases` that git knows, or else the last commit, with new files. None without git."""
    root = checkout.root
    if not (checkout.is_git and shutil.which("git") and ask_git(root, "rev-parse", "--verify", "HEAD")):
        return None
    base = next(name for name in [*bases, "HEAD"] if ask_git(root, "rev-parse", "--verify", f"{name}^{{commit}}"))
    edited = ask_git(root, "diff", "-z", "--name-only", "--no-renames", "--ignore-submodules=untracked", base, "--")
    new = ask_git(root, "ls-files", "-z", "--others", "--exclude-standard")
    names = [name for name in new.split("\0") if (root / ".gitignore").is_file() or not _MADE_BY_A_BUILD.search(name)]
    return sorted(set(filter(None, [*edited.split("\0"), *names])))


def file_in(root: Path | None, typed: str | Path) -> Path:
    """A path that the user typed, from the current folder or from the checkout's."""
    if path := next(filter(Path.is_file, [absolute(typed), *([root / typed] if root else [])]), None):
        return path.parent.resolve() / path.name
    from difflib import get_close_matches

    beside = ((root or Path()) / typed).parent
    near = get_close_matches(Path(typed).name, [one.name for one in beside.glob("*")], 3)
    raise UsageError(f"{typed} is no file", f"Did you mean {' or '.join(near)}?" if near else "Check the path.")
