import socket
import subprocess

import pytest

from torchsmith.sdk import gpu


@pytest.fixture(autouse=True)
def sealed(monkeypatch, tmp_path):
    """A unit test has its own home and folder, starts no process and opens no connection."""

    def refuse(*arguments, **_):
        raise AssertionError(f"a unit test reached outside: {arguments}")

    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("TORCHSMITH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    monkeypatch.chdir(tmp_path)
    gpu.find_gpus.cache_clear()
