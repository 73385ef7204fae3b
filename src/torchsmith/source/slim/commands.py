"""Reads single commands out of a Ninja build, so that they can run again with other arguments."""

from collections.abc import Mapping
from itertools import groupby, pairwise, takewhile
from pathlib import Path

from torchsmith.system.process import split_args
from torchsmith.toolchain.command import CommandLine, parse_command_line


def chained(shell_command: str) -> list[list[str]]:
    """CMake joins the commands of a step with &&."""
    return [list(args) for is_joint, args in groupby(split_args(shell_command), "&&".__eq__) if not is_joint]


def compiler_command(commands: Mapping[str, str], output: str) -> tuple[list[str], CommandLine]:
    """The compiler with its launchers, and its arguments. A project may run commands of its own in the same step."""
    name = Path(output).name
    args = next(args for args in chained(commands[output]) if ("-o", name) in pairwise(Path(arg).name for arg in args))
    tool = list(takewhile(lambda arg: not arg.startswith("-") and not arg.endswith(".o"), args))
    return tool, parse_command_line(args[len(tool) :])
