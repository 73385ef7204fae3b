"""Redis and distcc, on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Daemon:
    def __init__(self, command_for_port):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        argv = list(map(str, command_for_port(self.port)))
        self.process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, start_new_session=True)
        wait_until(lambda: answers(self.port), 30)

    def kill(self):
        """With its children, as a power cut would."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextmanager
def _running(command_for_port):
    daemon = Daemon(command_for_port)
    try:
        yield daemon
    finally:
        daemon.kill()


def redis():
    return _running(lambda port: ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])


def distccd():
    flags = ["--daemon", "--no-detach", "--listen=127.0.0.1", "--allow=127.0.0.1/32", "--jobs=2", "--nice=0"]
    return _running(lambda port: ["distccd", *flags, f"--port={port}"])
