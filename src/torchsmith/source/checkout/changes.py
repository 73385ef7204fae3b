"""The files of a checkout that git shows as changed."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from torchsmith.source.checkout.describe import Checkout
from torchsmith.source.checkout.submodules import ask_git
from torchsmith.system.errors import UsageError
from torchsmith.system.files import absolute
from torchsmith.system.process import find_program

_LONGEST_OWN_HISTORY = 500
# Distributions strip the .gitignore that lists these.
_MADE_BY_A_BUILD = re.compile(r"__pycache__/|_cache/|/generated/|/version\.(h|py)$|^tools/shared/_utils_internal\.py$")


def first_known(checkout: Checkout, names: Iterable[str]) -> str | None:
    """The first of those commits that git has."""
    if not (checkout.is_git and find_program("git")):
        return None
    return next((name for name in names if ask_git(checkout.root, "rev-parse", "--verify", f"{name}^{{commit}}")), None)


def imported_commit(checkout: Checkout) -> str | None:
    """The first one, where the history starts from a tarball or a shallow clone."""
    if not first_known(checkout, ["HEAD"]):
        return None
    commits = ask_git(
        checkout.root, "rev-list", "--first-parent", f"--max-count={_LONGEST_OWN_HISTORY}", "HEAD"
    ).split()
    return commits[-1] if len(commits) < _LONGEST_OWN_HISTORY else None


def changed_files(checkout: Checkout, base: str = "HEAD") -> list[str] | None:
    """Since that commit, with new files. None without git."""
    root = checkout.root
    if not first_known(checkout, [base]):
        return None
    diff = ("diff", "-z", "--name-only", "--no-renames", "--ignore-submodules=untracked", base, "--")
    edited = ask_git(root, *diff, must_answer=True)
    new = ask_git(root, "ls-files", "-z", "--others", "--exclude-standard")
    names = [name for name in new.split("\0") if (root / ".gitignore").is_file() or not _MADE_BY_A_BUILD.search(name)]
    return sorted(set(filter(None, [*edited.split("\0"), *names])))


def file_in(root: Path | None, typed: str | Path) -> Path:
    """A path that the user typed, from the current folder or from the checkout's."""
    if path := next(filter(Path.is_file, [absolute(typed), *([root / typed] if root else [])]), None):
        return path.parent.resolve() / path.name
    if any(map(os.path.isdir, [typed, *([root / typed] if root else [])])):
        raise UsageError(f"{typed} is a folder", f"Name its files, as in {Path(typed, '*')}")
    from difflib import get_close_matches

    beside = ((root or Path()) / typed).parent
    near = get_close_matches(Path(typed).name, [one.name for one in beside.glob("*")], 3)
    raise UsageError(f"{typed} is not a file", f"Did you mean {' or '.join(near)}?" if near else "Check the path.")
