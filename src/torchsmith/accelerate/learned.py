"""The libraries' templates that one unit instantiated, kept ready in a second, small module.

That module is made of library names alone. It holds no line of the user's, so no edit can make it stale.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from torchsmith.accelerate.command import CommandLine, words_of
from torchsmith.accelerate.dependencies import prerequisites
from torchsmith.accelerate.flags import stand_in_flags
from torchsmith.accelerate.forms import LEARNED_NAME, Learned, Module
from torchsmith.accelerate.prelude import TORCH_FOLDERS
from torchsmith.accelerate.preprocessed import read_source, real_folder
from torchsmith.accelerate.ready_code import called_by, left_to_the_linker, name_key
from torchsmith.binary.rewrite.objects import FUNCTION, WEAK, Symbol, read_symbols
from torchsmith.system.cache import drop, hold, release
from torchsmith.system.files import absolute, digest, stamp, write_if_changed
from torchsmith.system.home import cache_folder, load_record, save_record
from torchsmith.system.process import capture

NEW_FUNCTIONS_WORTH_A_LESSON = 50
_ROUNDS = 5
# With a specialisation or an overload of the user's, a library's template could mean something else in this unit.
_EXTENDS_A_LIBRARY = re.compile(
    rb"\bnamespace\s+(?:std|at|c10|torch|caffe2|ska\w*|__\w+)\b[^;{=]*\{"
    rb"|\btemplate\s*<\s*>[^;{]*::"
    rb"|\btemplate\s*<[^;{]*>\s*(?:struct|class|(?:inline\s+)?constexpr\s+\w+)\s+\w*\s*::"
)


class Lesson(msgspec.Struct, frozen=True):
    entry: str = ""
    """The module's folder in the cache. Empty if there was nothing to learn."""
    seen: list[int] = []
    """The keys of the functions that the unit had then."""


def _lesson_file(base: Module, source: str) -> Path:
    return cache_folder("lessons") / f"{digest(absolute(source), base.folder.name, stamp([base.product]))}.json"


def lesson_for(base: Module, source: str) -> tuple[Lesson, Learned | None]:
    lesson = load_record(_lesson_file(base, source), Lesson) or Lesson()
    if not lesson.entry:
        return lesson, None
    learned = Learned.over(base, lesson.entry)
    if learned.folder.is_dir():
        hold(learned.folder)
    return (lesson, learned) if learned.product.is_file() else (Lesson(), None)


def forget(learned: Learned, source: str) -> None:
    _lesson_file(learned.base, source).unlink(missing_ok=True)


def has_much_to_learn(symbols: Iterable[Symbol], lesson: Lesson) -> bool:
    return len(set(map(name_key, _instantiated(symbols))).difference(lesson.seen)) > NEW_FUNCTIONS_WORTH_A_LESSON


def _instantiated(symbols: Iterable[Symbol]) -> list[bytes]:
    return [one.name for one in symbols if one.binding == WEAK and one.type == FUNCTION and one.section]


def extends_a_library(command: CommandLine, depfile: Path, base: Module) -> bool:
    """Whether a file of the user's adds to the namespaces of torch or the standard library."""
    setup = base.plan.setup
    folders = [*setup.compiler.include_dirs, *command.values("-isystem"), str(cache_folder(""))]
    folders += [str(Path(folder, name)) for _, folder in setup.include_dirs for name in TORCH_FOLDERS]
    libraries = tuple(real_folder(folder) + os.sep for folder in folders)
    others = (path for path in prerequisites(depfile) if not path.startswith(libraries) or "/../" in path)
    own = (path for path in others if not (real_folder(path.rpartition("/")[0]) + os.sep).startswith(libraries))
    return any(_EXTENDS_A_LIBRARY.search(read_source(path)) for path in {*command.sources, *own})


def learn(command: CommandLine, base: Module) -> None:
    from torchsmith.accelerate.uses import use_of
    from torchsmith.binary.names import demangled

    if not (before := _trial(command, base)):
        return
    names, survey = _instantiated(before.symbols), base.plan.survey
    known = set() if before.extends_a_library else {*survey.torch_words.split(), *survey.other_words.split()}
    uses = list(dict.fromkeys(filter(None, (use_of(demangled(os.fsdecode(name)), known) for name in names))))
    # With the base's name in it, the folder is left out of dependency files as the base's own is.
    learned = Learned.over(base, f"{base.folder.name}-{os.urandom(8).hex()}")
    after = _trial(command, learned) if uses and _make(learned, uses) else None
    is_proved = after is not None and not _lost_functions(before, after, base)
    record = _lesson_file(base, command.sources[0])
    earlier = load_record(record, Lesson)
    if is_proved or stamp([command.sources[0]]) == before.stamp:
        save_record(record, Lesson(learned.folder.name if is_proved else "", list(map(name_key, names))))
        if earlier and earlier.entry:
            drop(Learned.over(base, earlier.entry).folder)
    release(learned.folder)
    if not is_proved:
        drop(learned.folder)


class _Trial(msgspec.Struct, frozen=True):
    stamp: str
    """Of the source. A lesson that failed because the user saved it meanwhile is not held against it."""
    symbols: list[Symbol]
    lacking: set[int]
    extends_a_library: bool


def _trial(command: CommandLine, module: Module) -> _Trial | None:
    """Compiles the unit without the optimiser, which would inline most functions out of sight."""
    import tempfile

    source = command.sources[0]
    with tempfile.TemporaryDirectory(prefix="torchsmith-") as folder:
        output, depfile, source_stamp = Path(folder, "unit.o"), Path(folder, "unit.d"), stamp([source])
        flags = [*stand_in_flags(command.flags), *module.use_flags, *words_of(command.flags), "-w", "-g0"]
        files = ["-MD", "-MF", str(depfile), "-c", "-x", "c++", source, "-o", str(output)]
        if capture([*module.plan.setup.compiler.argv, *flags, "-Xclang", "-disable-llvm-passes", *files]).status:
            return None
        symbols = read_symbols(output.read_bytes())
        lacking = left_to_the_linker(symbols, module.code_stores)
        return _Trial(source_stamp, symbols, lacking, extends_a_library(command, depfile, module))


def _lost_functions(before: _Trial, after: _Trial, base: Module) -> set[int]:
    """A function that neither the unit nor the modules define would only show as a link error."""
    # Optimised code calls more of a library directly than a trial does, as the headers' own code shows.
    in_libraries = called_by(base.code_stores) - {name_key(symbol.name) for symbol in before.symbols}
    return after.lacking - before.lacking - in_libraries


def _make(learned: Learned, uses: Sequence[str]) -> bool:
    """The compiler says which of the uses it refuses, a private member for one, and gets the others again."""
    from torchsmith.accelerate.uses import HELPERS

    hold(learned.folder)
    start = f"#include <{learned.plan.setup.umbrella}>\nnamespace {LEARNED_NAME} {{\n{HELPERS}#line 1\n"
    for path, text in learned.texts.items():
        write_if_changed(path, text)
    for _ in range(_ROUNDS):
        lines = "".join(f"inline void use_{number}() {{ {use}; }}\n" for number, use in enumerate(uses))
        write_if_changed(learned.header, f"{start}{lines}}}\n")
        outcome = capture(learned.emit_command)
        if outcome.status == 0:
            failed = any(capture(argv).status for argv in learned.code_commands(learned.product))
            if not failed:
                learned.finish()
            return not failed
        refused = set(map(int, re.findall(rf"/{learned.header.name}:(\d+):", outcome.messages)))
        uses = [use for number, use in enumerate(uses, 1) if number not in refused]
        if not refused:
            break
    return False
