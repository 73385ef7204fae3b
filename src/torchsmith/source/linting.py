"""`source lint`: the checkout's own linters, through its lintrunner, on the files that have changed."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.app.environments import activated, install_into
from torchsmith.app.runner import run_tool
from torchsmith.source.changes import changed_files, file_in
from torchsmith.source.checkout import Checkout, find_checkout, own_folder
from torchsmith.source.submodules import ask_git
from torchsmith.source.tree import Request
from torchsmith.system.errors import BuildFailedError, TorchsmithError, UsageError, suggest
from torchsmith.system.files import digest, read_if_present, read_text, write_if_changed
from torchsmith.system.process import Command, call
from torchsmith.system.report import Reporter

_TIDY = "CLANGTIDY"
_HOOK_MARK = "# Written by `torchsmith source lint --install-hook`."
_EARLIER_HOOK = "pre-commit.before-torchsmith"


class Linter(msgspec.Struct, frozen=True):
    code: str
    include_patterns: list[str]
    exclude_patterns: list[str] = []
    init_command: list[str] = []

    def takes(self, name: str) -> bool:
        def any_of(patterns: list[str]) -> bool:
            return any(matches_glob(pattern, name) for pattern in patterns)

        return any_of(self.include_patterns) and not any_of(self.exclude_patterns)


class _Configuration(msgspec.Struct):
    linter: list[Linter]


class Wish(msgspec.Struct, frozen=True):
    files: tuple[Path, ...] = ()
    since: str | None = None
    staged: bool = False
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    fix: bool = False


def matches_glob(pattern: str, name: str) -> bool:
    """As lintrunner has it: only ** crosses folders."""
    meanings = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "[!": "[^", "[": "[", "]": "]", "-": "-"}
    parts = re.findall(r"\*\*/?|\[!|.", pattern, re.DOTALL)
    try:
        return bool(re.fullmatch("".join(meanings.get(part) or re.escape(part) for part in parts), name, re.DOTALL))
    except re.error:
        return False


def linters_of(checkout: Checkout) -> dict[str, Linter]:
    if not (path := checkout.root / ".lintrunner.toml").is_file():
        raise TorchsmithError(f"{checkout.root} has no .lintrunner.toml", "PyTorch has one from 1.12 on.")
    try:
        return {one.code: one for one in msgspec.toml.decode(read_text(path), type=_Configuration).linter}
    except msgspec.DecodeError as error:
        raise TorchsmithError(f"{path} cannot be read: {error}", "Mend it.") from None


def _files_for(checkout: Checkout, wish: Wish) -> list[str]:
    root = checkout.root
    if wish.since and not ask_git(root, "rev-parse", "--verify", "--end-of-options", f"{wish.since}^{{commit}}"):
        raise UsageError(f"git does not know {wish.since}", "Give --since a branch or a commit.")
    if wish.files:
        paths = [file_in(root, typed) for typed in wish.files]
        if outside := [path for path in paths if not path.is_relative_to(root)]:
            raise UsageError(f"{outside[0]} is outside of {root}", "Name files of the checkout.")
        return [path.relative_to(root).as_posix() for path in paths]
    if wish.staged:
        names: list[str] | None = ask_git(root, "diff", "-z", "--name-only", "--cached").split("\0")
    else:
        names = changed_files(checkout, [_base_of(checkout, wish)])
    if names is None:
        raise UsageError(f"{root} has no git history that shows what has changed", "Name the files.")
    return [name for name in names if (root / name).is_file()]


def _base_of(checkout: Checkout, wish: Wish) -> str:
    return (wish.since and ask_git(checkout.root, "merge-base", "HEAD", wish.since)) or "HEAD"


def lint(request: Request, wish: Wish, reporter: Reporter) -> bool:
    """Whether all is well."""
    checkout = find_checkout(request.checkout)
    linters, names = linters_of(checkout), _files_for(checkout, wish)
    for code in {*wish.only, *wish.skip} - linters.keys():
        raise UsageError(f"this checkout has no linter {code}", suggest(code, linters))
    wanted = [one for code, one in linters.items() if code in (wish.only or linters) and code not in wish.skip]
    wanted = [one for one in wanted if any(map(one.takes, names))]
    if request.dry_run or not wanted:
        reporter.note(f"would run {', '.join(one.code for one in wanted)}" if wanted else "nothing to lint")
        return True
    others = [one for one in wanted if one.code != _TIDY]
    is_clean = _run_lintrunner(checkout, others, names, wish, request.offline, reporter) if others else True
    if len(others) < len(wanted):
        from torchsmith.source.tidy import run_clang_tidy

        sources = list(filter(linters[_TIDY].takes, names))
        is_clean &= run_clang_tidy(request, sources, _base_of(checkout, wish), reporter, fix=wish.fix)
    return is_clean


def _run_lintrunner(
    checkout: Checkout, linters: Sequence[Linter], names: list[str], wish: Wish, offline: bool, reporter: Reporter
) -> bool:
    folder = own_folder(checkout.root) / "lint-env"
    # Several linters import these, and leave it to others to install them.
    python = install_into(folder, ["lintrunner", "pip", "setuptools", "pyyaml", "uv"], reporter, offline=offline)
    lintrunner, environment = (str(python.with_name("lintrunner")), f"--data-path={folder / 'data'}"), activated(python)
    codes = []
    for linter in linters:
        done = folder / f"ready-{digest(linter.init_command)}"
        try:
            if linter.init_command and not done.exists():
                if offline:
                    raise BuildFailedError("--offline forbids its download")
                command = Command((*lintrunner, f"--take={linter.code}", "init"), environment, checkout.root)
                run_tool(
                    command, f"Installing {linter.code}", BuildFailedError("it could not be installed"), Reporter()
                )
                done.touch()
            codes.append(linter.code)
        except BuildFailedError as error:
            reporter.detail(error.output.decode(errors="replace"))
            reporter.note(f"{linter.code} did not run, since {error.cause}. -v says more, and --skip leaves it out")
    write_if_changed(listing := folder / "files.txt", "".join(f"{checkout.root / name}\n" for name in names))
    argv = (*lintrunner, f"--take={','.join(codes)}", f"--paths-from={listing}", *(["--apply-patches"] * wish.fix))
    return bool(codes) and not call(Command(argv, environment, checkout.root)) and len(codes) == len(linters)


def install_hook(checkout: Checkout, reporter: Reporter, *, dry_run: bool) -> None:
    if not (folder := checkout.is_git and ask_git(checkout.root, "rev-parse", "--git-path", "hooks")):
        raise TorchsmithError(f"{checkout.root} is no git checkout", "A hook needs one.")
    hook = checkout.root / folder / "pre-commit"
    earlier, is_foreign = hook.with_name(_EARLIER_HOOK), hook.is_symlink() or hook.exists()
    is_foreign &= _HOOK_MARK not in read_if_present(hook)
    if is_foreign and (earlier.exists() or earlier.is_symlink()):
        raise TorchsmithError(
            f"{hook} and {earlier.name} are both there", "Merge the second into the first, and delete it."
        )
    if is_foreign:
        reporter.note(f"the hook that is there runs first, as {earlier.name}")
    reporter.note(f"{'would write' if dry_run else 'wrote'} {hook}")
    if dry_run:
        return
    if is_foreign:
        hook.rename(earlier)
    lines = ["#!/bin/sh", _HOOK_MARK, f'earlier="$(dirname "$0")/{_EARLIER_HOOK}"']
    lines.append('if [ -x "$earlier" ]; then "$earlier" "$@" || exit; fi')
    # clang-tidy may need a minute, and a configured tree.
    lines.append(f"exec {shlex.quote(sys.executable)} -P -m torchsmith source lint --staged --skip {_TIDY}")
    write_if_changed(hook, "\n".join([*lines, ""]), executable=True)
