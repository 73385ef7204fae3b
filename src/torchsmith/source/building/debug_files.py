"""--debug-info: a few files get -g -O0 from the launcher script. Ninja's commands stay, so nothing else is rebuilt."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.source.building.tree import Tree
from torchsmith.source.checkout.changes import file_in
from torchsmith.system.errors import UsageError
from torchsmith.system.home import load_record, save_record
from torchsmith.system.report import Reporter

_RECORD = "debug-files.json"


class _Compile(msgspec.Struct):
    file: str
    output: str = ""


def debug_files(tree: Tree) -> dict[str, list[str]]:
    """Each with its objects."""
    return load_record(tree.own / _RECORD, dict[str, list[str]]) or {}


def choose_debug_files(tree: Tree, typed: Sequence[Path], reporter: Reporter, *, undo: bool) -> None:
    """They are added to the earlier ones, unless `undo` drops those."""
    if os.name == "nt":
        raise UsageError("--debug-info does not work on Windows", "Use -g, which has a tree of its own.")
    before = debug_files(tree)
    compiles = load_record(tree.folder / "compile_commands.json", list[_Compile]) if typed else None
    chosen = {} if undo else dict(before)
    for path in (file_in(tree.checkout.root, one) for one in typed):
        name = Path(os.path.relpath(path, tree.checkout.root)).as_posix()
        # A CPU kernel is compiled through one generated file for each instruction set.
        generated = f"{tree.folder / name}."
        objects = [one.output for one in compiles or () if one.file == str(path) or one.file.startswith(generated)]
        if not objects:
            raise UsageError(
                f"this tree does not compile {name}",
                "Name a source file. For a header, name a source file that includes it.",
            )
        chosen[name] = [os.path.relpath(tree.folder / one, tree.folder) for one in objects]
    for name in before.keys() ^ chosen.keys():
        for output in (before | chosen)[name]:
            (tree.folder / output).unlink(missing_ok=True)
    save_record(tree.own / _RECORD, chosen)
    reporter.note(
        f"with -g -O0 until --no-debug-info: {', '.join(chosen)}" if chosen else "no file has -g -O0 any more"
    )


def launcher_cases(tree: Tree) -> str:
    objects = [output for outputs in debug_files(tree).values() for output in outputs]
    return "".join(
        f'  *{shlex.quote(f" -o {output} ")}*) set -- "$@" -g -O0 -Wno-error=return-type ;;\n' for output in objects
    )
