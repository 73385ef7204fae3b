"""Fulfils the wishes that compiles have left. As a module, it is the process that does so in the background."""

import os
from contextlib import chdir, suppress
from pathlib import Path

from torchsmith.accelerate.command import CommandLine, parse_command_line
from torchsmith.accelerate.compiled import build_once, is_ready
from torchsmith.accelerate.forms import best_module
from torchsmith.accelerate.learned import learn
from torchsmith.accelerate.plan import plan_unit
from torchsmith.accelerate.prelude import Declined
from torchsmith.accelerate.preprocessed import forget_folders
from torchsmith.accelerate.ready_code import UnusableCode
from torchsmith.accelerate.wishes import Wish, Worker, waiting_wishes, worker_file
from torchsmith.system.cache import release
from torchsmith.system.home import load_record, locked, save_record
from torchsmith.system.interrupts import raise_on_interrupts
from torchsmith.system.report import Reporter

MOST_LESSONS = 8
"""An edit to a header rebuilds many units, and nobody is working on them all."""


def fulfil_wishes(reporter: Reporter, *, is_in_background: bool = False) -> None:
    def announce(task: str) -> None:
        save_record(worker_file(), Worker(os.getpid(), task, is_in_background))

    with locked(worker_file(), "the work in the background", reporter):
        announce("starting")
        while paths := waiting_wishes():
            lessons = 0
            for path in paths:
                wish = load_record(path, Wish)
                # First, so that a wish which ends this process is not tried for ever.
                path.unlink(missing_ok=True)
                if wish:
                    lessons += wish.wants_lesson
                    command = parse_command_line(wish.words)
                    announce(f"preparing for {Path(command.sources[0]).name}")
                    # Its folder may be gone, or the file half edited. The next build then wishes again.
                    with suppress(OSError, Declined, UnusableCode), chdir(wish.folder):
                        _fulfil(wish, command, reporter, with_lesson=wish.wants_lesson and lessons <= MOST_LESSONS)
                    release()


def _fulfil(wish: Wish, command: CommandLine, reporter: Reporter, *, with_lesson: bool) -> None:
    os.environ.update(wish.variables)
    forget_folders()
    if wish.toolchain.stand_in is None:
        return
    plan = plan_unit(wish.toolchain.stand_in, command.flags, command.sources[0], reporter)
    best = best_module(plan, command.flags)
    base = best.without_code if build_once(best, wish.toolchain, reporter) else best
    if with_lesson and is_ready(base):
        with reporter.step(f"Learning the templates of {Path(command.sources[0]).name}"):
            learn(command, base)


if __name__ == "__main__":
    os.setsid()
    raise_on_interrupts()
    fulfil_wishes(Reporter(), is_in_background=True)
