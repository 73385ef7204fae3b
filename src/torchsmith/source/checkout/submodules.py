"""Brings submodules to the commits that a checkout records, and never overwrites a file or leaves a commit behind.

git's usual command succeeds on a half-empty one and changes nothing. With --force it would discard edits.
"""

import re
from collections.abc import Callable
from pathlib import Path

from torchsmith.project.gitmodules import has_files
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.process import capture
from torchsmith.system.report import Reporter

RunGit = Callable[..., None]
"""Takes a folder and the arguments of a git command that changes something there."""

_GITLINK = "160000"
_PARALLEL_CLONES = 8
_FILES_IN_A_COMMAND = 150


def ask_git(folder: Path, *arguments: str, must_answer: bool = False) -> str:
    """Empty if git fails, unless it must answer."""
    answer = capture(["git", "-C", folder, *arguments], {"GIT_OPTIONAL_LOCKS": "0"})
    if answer.status and must_answer:
        raise TorchsmithError(
            f"`git {arguments[0]}` failed in {folder}: {answer.messages.strip()}",
            "A partial clone downloads files as it needs them, so run the command once with the network.",
        )
    return "" if answer.status else answer.stdout.decode(errors="surrogateescape").strip("\n\0")


def _listed(folder: Path, *options: str) -> list[str]:
    return list(filter(None, ask_git(folder, "ls-files", "-z", *options).split("\0")))


def _recorded_commits(folder: Path) -> dict[str, str]:
    if not (folder / ".gitmodules").is_file():
        return {}
    settings = ask_git(folder, "config", "-z", "--file", ".gitmodules", "--get-regexp", r"\.path$").split("\0")
    known = {setting.partition("\n")[2] for setting in settings}
    entries = (line.partition("\t") for line in _listed(folder, "--stage") if line.startswith(_GITLINK))
    return {path: state.split()[1] for state, _, path in entries if path in known}


class Submodules:
    def __init__(self, root: Path, git: RunGit, reporter: Reporter, *, dry_run: bool) -> None:
        self.root, self.git, self.reporter, self.dry_run = root, git, reporter, dry_run
        self.depth = ["--depth", "1"] if ask_git(root, "rev-parse", "--is-shallow-repository") == "true" else []

    def update(self, parent: Path) -> None:
        if not (recorded := _recorded_commits(parent)):
            return
        behind = [path for path, commit in recorded.items() if self._needs_update(parent / path, commit)]
        self.git(parent, "submodule", "--quiet", "sync")
        if behind:
            options = ["--init", "--checkout", f"--jobs={_PARALLEL_CLONES}", *self.depth]
            self.git(parent, "submodule", "--quiet", "update", *options, "--", *behind)
        for folder in (parent / path for path in recorded):
            if _head_of(folder):
                self.update(folder)

    def _say(self, folder: Path, text: str) -> None:
        self.reporter.note(f"{folder.relative_to(self.root).as_posix()} {text}")

    def _needs_update(self, folder: Path, commit: str) -> bool:
        if not (head := _head_of(folder)):
            if has_files(folder):
                self._say(folder, "has files that git does not know, so it stays as it is")
                return False
            if (folder / ".git").is_file() and not self.dry_run:
                # It points to a repository that is gone, and would stop the clone.
                (folder / ".git").unlink()
            return True
        self._refill(folder)
        if head == commit:
            return False
        if ask_git(folder, "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=all"):
            self._say(folder, f"has edits, so it stays at {head[:10]} and not {commit[:10]}")
        elif not _was_moved_by_git(folder):
            self._say(folder, f"was moved by hand, so it stays at {head[:10]} and not {commit[:10]}")
        else:
            self.reporter.detail(f"{folder} moves from {head} to {commit}")
            return True
        return False

    def _refill(self, folder: Path) -> None:
        """A few deleted files are an edit, and stay deleted."""
        tracked, deleted = _listed(folder), _listed(folder, "--deleted")
        if not tracked and ask_git(folder, "ls-tree", "HEAD"):
            self.git(folder, "read-tree", "HEAD")
        elif not deleted or (2 * len(deleted) < len(tracked) and "CMakeLists.txt" not in deleted):
            return
        self._say(folder, "was half empty, and gets its files back")
        absent = _listed(folder, "--deleted")
        for start in range(0, len(absent), _FILES_IN_A_COMMAND):
            self.git(folder, "checkout-index", "--index", "--", *absent[start : start + _FILES_IN_A_COMMAND])


def _head_of(folder: Path) -> str:
    """Without its own .git, git would answer for the repository around it."""
    return ask_git(folder, "rev-parse", "--verify", "--quiet", "HEAD") if (folder / ".git").exists() else ""


def _was_moved_by_git(folder: Path) -> bool:
    """`git submodule update` checks out by the full hash. A person commits, or names a branch or a tag."""
    last = ask_git(folder, "reflog", "-1", "--format=%gs")
    return bool(re.fullmatch(r"|clone: .*|checkout: moving from \S+ to [0-9a-f]{40,}", last))
