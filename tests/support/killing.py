"""Kills a command at each moment at which it changes a file.

As a program it is a server that forks each command from one Python, since there are hundreds of such moments.
"""

import json
import os
import pkgutil
import signal
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points

_CHANGES = {
    *("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.chmod"),
    *("subprocess.Popen", "ctypes.dlsym"),
}


@contextmanager
def killer(shell):
    """Gives `run(moment, *argv)`, which says whether the command lived to its end."""

    def run(moment, *argv):
        print(json.dumps([moment, list(map(str, argv))]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        assert status in (0, -signal.SIGKILL), f"{argv} ended with {status}"
        return status == 0

    with shell.start(sys.executable, "-P", __file__, stderr=None) as server:
        yield run


def _die(*_):
    os.killpg(0, signal.SIGKILL)


def _die_at(moment):
    def count(event, arguments):
        nonlocal moment
        is_opening = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
        if event == "os.mkdir" and os.path.isdir(arguments[0]):
            return
        if is_opening or event in _CHANGES:
            moment -= 1
            if moment == 0:
                # Just after the call, when the file is there and empty.
                sys.setprofile(lambda _, kind, __: kind == "c_return" and _die()) if is_opening else _die()

    sys.addaudithook(count)


def _serve():
    package = import_module("torchsmith")
    for module in pkgutil.walk_packages(package.__path__, "torchsmith."):
        if not module.name.endswith(("__main__", "_printers")):
            import_module(module.name)
    commands = {one.name: one.load() for one in entry_points(group="console_scripts") if "torchsmith" in one.name}
    for line in sys.stdin:
        moment, sys.argv = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.setsid()
        os.dup2(2, 1)
        _die_at(moment)
        try:
            commands[sys.argv[0]]()
        except SystemExit as end:
            os._exit(end.code or 0)


if __name__ == "__main__":
    _serve()
