import pytest
from support.commands import need
from support.debian import unpack_source, unpack_system


@pytest.fixture(scope="session")
def pytorch(once, shared):
    """Debian's 2.6.0, as `apt-get source` unpacks it. Tests build in a copy."""
    need("ccache", "protoc", "flatc", "/usr/include/onnx", "/usr/src/googletest")
    return once("pytorch", lambda folder: unpack_source(shared, folder, "pytorch", "trixie")) / "tree"


@pytest.fixture(scope="session")
def debian_for(once, shared):
    return lambda name: once(f"debian-{name}", lambda folder: unpack_system(shared, folder, name)) / "tree"
