"""Carries out the background tasks that compiles have queued. As a module, it is the process that does so."""

import os
import sys
from contextlib import chdir, suppress
from pathlib import Path

from torchsmith.accelerate.background import Worker, waiting_tasks, worker_file
from torchsmith.accelerate.headers.choice import background_formats, foreground_formats
from torchsmith.accelerate.headers.compiled import build_once
from torchsmith.accelerate.headers.plan import plan_unit
from torchsmith.accelerate.headers.preamble import plan_preamble
from torchsmith.accelerate.headers.prelude import Declined
from torchsmith.accelerate.headers.preprocessed import forget_folders
from torchsmith.accelerate.tasks import Task
from torchsmith.system.cache import release
from torchsmith.system.home import load_record, locked, save_record
from torchsmith.system.interrupts import raise_on_interrupts
from torchsmith.system.report import Reporter


def run_tasks(reporter: Reporter, *, is_in_background: bool = False) -> None:
    def announce(activity: str) -> None:
        save_record(worker_file(), Worker(os.getpid(), activity, is_in_background))

    with locked(worker_file(), "the work in the background", reporter):
        announce("starting")
        while paths := waiting_tasks():
            task = load_record(paths[0], Task)
            # First, so that a task which ends this process is not tried for ever.
            paths[0].unlink(missing_ok=True)
            if task:
                announce(f"compiling torch's headers for {Path(task.unit.source).name}")
                # The file may be half edited. The next build then queues the task again.
                with suppress(OSError, Declined), chdir(task.folder if task.folder.is_dir() else paths[0].parent):
                    _run(task, reporter)
                release()


def _run(task: Task, reporter: Reporter) -> None:
    os.environ.update(task.variables)
    forget_folders()
    compiler, unit = task.toolchain.compiler, task.unit
    if unit.preamble:
        plan = plan_preamble(compiler, unit.flags, unit.preamble, reporter)
    else:
        plan = plan_unit(compiler, unit, reporter)
    formats = background_formats(plan, unit.flags, can_add_code=task.can_add_code)
    for headers in [*formats, *foreground_formats(plan)]:
        if not build_once(headers, task.toolchain, reporter):
            return


def yield_to_everything() -> None:
    """With Linux's autogroups a session competes as a whole, and a process's own priority counts only inside it."""
    os.setsid()
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text("19")


if __name__ == "__main__":
    yield_to_everything()
    raise_on_interrupts()
    run_tasks(Reporter(), is_in_background=True)
