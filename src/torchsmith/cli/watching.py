"""`run --watch`."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from torchsmith.app import jobs
from torchsmith.app.running import program_commands, runner_for
from torchsmith.app.setup import BuildOptions
from torchsmith.app.watching import looks_for_a_save, watched_for
from torchsmith.cli.aftermath import explaining, ready_to_start
from torchsmith.cli.cache import follow_up
from torchsmith.cli.console import Console
from torchsmith.system.errors import BuildFailedError, TorchsmithError
from torchsmith.system.process import Command

_SECONDS_TO_END = 2


def run_on_each_save(
    paths: Sequence[Path], options: BuildOptions, console: Console, program: str | None, arguments: Sequence[str]
) -> NoReturn:
    folder: Path | None = None
    ignored: Sequence[str | Path] = ()
    while True:
        since, command, failure = time.time_ns(), None, None
        try:
            with explaining(console):
                built = jobs.build(paths, options, console, program=program, to_run=True)
            command = _command_for(built, options, arguments)
            folder, recipe, compiler = built.plan.folder, built.setup.recipe, built.setup.toolchain.compiler
            ignored = [*recipe.include_dirs, *(path.resolve() for path in recipe.include_dirs), *compiler.include_dirs]
            follow_up(console)
        except BuildFailedError as error:
            console.error(error)
            folder, failure = error.build_folder, error.output
        except TorchsmithError as error:
            # At the start it is the command that is wrong, and no save will mend that.
            if folder is None:
                raise
            console.error(error)
            failure = b""
        with _running(command) as child:
            saved = _wait(looks_for_a_save(watched_for(paths, folder, ignored, failure), since), child, console)
        console.note(f"{Path(saved).name} changed")


def _command_for(built: jobs.Built, options: BuildOptions, arguments: Sequence[str]) -> Command:
    command = program_commands(built.programs.values(), arguments, built.setup, options)[0]
    is_here = not runner_for(built.setup, options)
    return (is_here and ready_to_start(command, built.setup.toolchain.compiler)) or command


def _wait(looks: Iterator[str | None], child: "subprocess.Popen[bytes] | None", console: Console) -> str:
    is_told = False
    while not (saved := next(looks)):
        if not is_told and (child is None or child.poll() is not None):
            ending = f"the program ended with status {child.returncode}; " if child else ""
            console.note(f"{ending}waiting for a save, or Ctrl-C")
            is_told = True
    return saved


@contextmanager
def _running(command: Command | None) -> Iterator["subprocess.Popen[bytes] | None"]:
    if command is None:
        yield None
        return
    with subprocess.Popen(command.argv, env={**os.environ, **command.environment}) as child:
        try:
            yield child
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_END)
            child.kill()
