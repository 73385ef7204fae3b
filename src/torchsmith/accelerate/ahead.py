"""One compile's use of what follow-up work has made ready, and its wishes for more."""

from pathlib import Path
from typing import Self

import msgspec

from torchsmith.accelerate import blame
from torchsmith.accelerate.command import CommandLine
from torchsmith.accelerate.compiled import discard, is_ready, was_tried
from torchsmith.accelerate.flags import gcc_only_flag
from torchsmith.accelerate.forms import Learned, Module, best_module
from torchsmith.accelerate.learned import Lesson, extends_a_library, forget, has_much_to_learn, lesson_for
from torchsmith.accelerate.plan import Plan
from torchsmith.accelerate.ready_code import UnusableCode, add_code
from torchsmith.accelerate.wishes import wish_for
from torchsmith.binary.rewrite.objects import read_symbols
from torchsmith.system.process import Outcome
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.compiler import Compiler


def can_use_work_ahead(command: CommandLine, stand_in: Compiler) -> bool:
    """Only the bundled Clang's objects for 64 bits, in ordinary files, are known well enough."""
    output = command.output
    is_ordinary = str(output) != "-" and not output.is_symlink() and (output.is_file() or not output.exists())
    return is_ordinary and stand_in.target.arch in ("x86_64", "aarch64") and not gcc_only_flag(command.flags)


class Ahead(msgspec.Struct, frozen=True):
    command: CommandLine
    toolchain: Toolchain
    best: Module
    modules: list[Module]
    """Those that are ready, the fastest first."""
    lesson: Lesson
    may_learn: bool

    @classmethod
    def of(cls, plan: Plan, command: CommandLine, toolchain: Toolchain, *, is_project: bool) -> Self:
        best = best_module(plan, command.flags)
        # A lesson would make ccache miss. Without a dependency file, the user's own headers are not known.
        can_learn = not toolchain.launcher and command.depfile is not None
        modules, lesson, learned = [best] if is_ready(best) else [], Lesson(), None
        if modules and can_learn:
            lesson, learned = lesson_for(best, command.sources[0])
        # Of a project's many units, those that are compiled again are the ones that somebody works on.
        may_learn = can_learn and (not is_project or command.output.exists())
        return cls(command, toolchain, best, [*filter(None, [learned]), *modules], lesson, may_learn)

    def complete(self, module: Module, outcome: Outcome, draft: Path) -> str:
        """Makes the object from its draft. Returns the reason if the unit must be compiled in another way."""
        problem = self._doubt(module, outcome)
        if not problem and outcome.status == 0:
            symbols = read_symbols(draft.read_bytes())
            try:
                add_code(
                    draft, symbols, module.code_stores, Path(module.plan.setup.compiler.argv[0]).with_name("ld.lld")
                )
                draft.replace(self.command.output)
            except UnusableCode as error:
                problem = f"the code that was compiled ahead cannot be used ({error})"
            if self.may_learn and has_much_to_learn(symbols, self.lesson):
                self.wish()
        if problem and isinstance(module, Learned):
            forget(module, self.command.sources[0])
            self.wish()
        elif problem:
            discard(module)
        return problem

    def _doubt(self, module: Module, outcome: Outcome) -> str:
        is_failed, depfile = outcome.status != 0, self.command.depfile
        if is_failed and module != module.without_code and blame.shows_damage(outcome):
            return "the compiler could not use what was made ahead"
        if not isinstance(module, Learned):
            return ""
        if is_failed and (clash := blame.clash_in(outcome)):
            return f"it clashes with its learned templates ({clash})"
        if depfile and depfile.is_file() and extends_a_library(self.command, depfile, module):
            return "it adds to a library's namespace, which can change what that library's templates mean"
        return ""

    def wish(self) -> None:
        if self.may_learn or (self.best.code_stores and not was_tried(self.best)):
            source = self.command.sources[0] if self.may_learn else None
            wish_for(self.toolchain, self.command.words, self.best.folder, source)
