"""The compiler cache, its remote storage, and distcc's workers."""

import os
import re
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from torchsmith.source.building.launcher import write_launcher
from torchsmith.source.building.tree import Request, Tree
from torchsmith.source.checkout.compilers import version_text
from torchsmith.source.checkout.describe import version_numbers
from torchsmith.system.errors import TorchsmithError, UsageError
from torchsmith.system.files import digest, read_if_present
from torchsmith.system.process import capture, find_program
from torchsmith.system.report import Reporter
from torchsmith.toolchain.choice import Toolchain
from torchsmith.toolchain.cross import INNER_LAUNCHER

_WORKER = re.compile(r"(?P<host>(?:[\w.-]*@)?(?:\w[\w.-]*|\[[\da-fA-F:]+\])(?::\d{1,5})?)(?:/(?P<slots>[1-9]\d{0,2}))?")
_SLOTS_OF_A_WORKER = 4
_ENTRY_FORMAT = 2
"""Goes up when ccache's entries from an earlier torchsmith must not be used."""
# The feature and the variable for each kind of URL.
_SCCACHE_STORAGE = {
    "redis": ("Redis", "SCCACHE_REDIS"),
    **dict.fromkeys(["http", "https"], ("WebDAV", "SCCACHE_WEBDAV_ENDPOINT")),
}


class Sharing(msgspec.Struct, frozen=True):
    cache_tool: str
    """The path of ccache or sccache, or empty."""
    url: str
    workers: dict[str, int]
    """How many compiles each takes at once."""

    @property
    def tool_name(self) -> str:
        return Path(self.cache_tool).stem


def cache_tool() -> str:
    """CMake's own variable chooses between the two."""
    named = os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", "")
    names = [named] if Path(named).stem in ("ccache", "sccache") else ["ccache", "sccache"]
    return next(filter(None, map(find_program, names)), "")


def launcher_for(tree: Tree) -> list[Path]:
    if os.name != "nt":
        return [tree.own / "launch"]
    return [Path(tool)] if (tool := cache_tool()) else []


def choose_sharing(request: Request) -> Sharing:
    sharing = Sharing(cache_tool(), request.cache or "", _workers(request.workers))
    if sharing.url:
        _check_url(sharing)
    if sharing.workers and not find_program("distcc"):
        raise TorchsmithError("--workers needs distcc, which is not on PATH", "Run `apt-get install distcc`.")
    if sharing.workers and sharing.tool_name == "sccache":
        raise UsageError("sccache cannot pass compiles on to distcc", "Use ccache, or leave out --workers.")
    return sharing


def _workers(texts: Sequence[str]) -> dict[str, int]:
    workers = {}
    for text in " ".join(texts).replace(",", " ").split():
        # distcc would take that port for the command to run there.
        if re.search(r"@.*:\d+(/|$)", text):
            raise UsageError(f"the worker {text} has both a user and a port", "Give SSH's port in ~/.ssh/config.")
        if not (found := _WORKER.fullmatch(text)):
            raise UsageError(
                f"{text} is no worker", "Write HOST, HOST:PORT or, for SSH, USER@HOST. /8 adds a job count."
            )
        workers[found["host"]] = int(found["slots"] or _SLOTS_OF_A_WORKER)
    return workers


def _check_url(sharing: Sharing) -> None:
    if not sharing.cache_tool:
        raise TorchsmithError("--cache needs ccache or sccache, and PATH has neither", "Run `apt-get install ccache`.")
    if sharing.tool_name == "sccache":
        # One that was built without a kind of storage ignores its variable.
        features = re.findall(r"(\w+): +true", capture([sharing.cache_tool, "--help"]).text)
        schemes = [scheme for scheme, (feature, _) in _SCCACHE_STORAGE.items() if feature in features]
        if not schemes:
            raise TorchsmithError("this sccache was built without Redis and WebDAV", "Use ccache, or another sccache.")
    else:
        text = version_text(sharing.cache_tool)
        if version_numbers(text) < (4, 7):
            raise TorchsmithError("--cache needs ccache 4.7 or later", "Upgrade ccache, or use sccache.")
        schemes = re.findall(r"(\S+)-storage", text)
    # The URL may hold a password, so no message repeats it.
    if not re.fullmatch(rf"(?:{'|'.join(map(re.escape, schemes))})://\S+", sharing.url):
        starts = ", ".join(f"{scheme}://" for scheme in schemes)
        raise UsageError(f"this {sharing.tool_name} cannot use that --cache", f"Give a URL that starts with {starts}.")


@contextmanager
def shared(
    sharing: Sharing, tree: Tree, toolchain: Toolchain, jobs: int, reporter: Reporter
) -> Iterator[dict[str, str]]:
    """The environment for a build in which this machine runs `jobs` compiles."""
    launcher = sharing.cache_tool
    environment: dict[str, str] = {}
    (distcc_log := tree.own / "distcc.log").unlink(missing_ok=True)
    (tree.own / "ccache.log").unlink(missing_ok=True)
    if sharing.tool_name == "ccache":
        environment |= _for_ccache(sharing, tree, toolchain)
    if sharing.workers:
        hosts = [f"{host}/{slots}" for host, slots in sharing.workers.items()]
        # localslots holds for the compiles that come back from a dead worker.
        listed = " ".join([f"--localslots={jobs}", *hosts, f"localhost/{jobs}"])
        environment |= {"DISTCC_HOSTS": listed, "DISTCC_FALLBACK": "1", "DISTCC_DIR": str(tree.own)}
        environment |= {"DISTCC_LOG": str(distcc_log), "DISTCC_VERBOSE": "1"}
        if _is_script(toolchain):
            environment[INNER_LAUNCHER] = "distcc"
        else:
            launcher, environment["CCACHE_PREFIX"] = launcher or "distcc", "distcc"
    write_launcher(tree, toolchain.compiler, launcher)
    if sharing.tool_name == "sccache":
        with _sccache_server(sharing, reporter) as own:
            yield environment | own
    else:
        yield environment


def _is_script(toolchain: Toolchain) -> bool:
    with Path(toolchain.compiler.argv[0]).open("rb") as stream:
        return toolchain.system is not None and stream.read(2) == b"#!"


def _for_ccache(sharing: Sharing, tree: Tree, toolchain: Toolchain) -> dict[str, str]:
    program = toolchain.compiler.argv[0]
    version = toolchain.compiler.label if toolchain.compiler.speaks_msvc else version_text(program)
    script = read_if_present(Path(program)) if _is_script(toolchain) else ""
    environment = {
        # Paths below it become relative, so that a checkout in another folder finds the same entries.
        "CCACHE_BASEDIR": str(tree.checkout.root),
        # By default ccache goes by the compiler's time, which differs on each machine.
        "CCACHE_COMPILERCHECK": f"string:{digest(version, script, _ENTRY_FORMAT)}",
        "CCACHE_SLOPPINESS": "pch_defines,time_macros",
    }
    environment = {name: os.environ.get(name, value) for name, value in environment.items()}
    # Depend mode saves preprocessing each file twice. But it leaves a path that a dependency file escapes as it is, so
    # the next checkout would watch this one's headers.
    environment["CCACHE_NODEPEND" if re.search(r"[\s#$]", str(tree.checkout.root)) else "CCACHE_DEPEND"] = "1"
    remote = {"CCACHE_REMOTE_STORAGE": sharing.url, "CCACHE_RESHARE": "1"} if sharing.url else {}
    return {**environment, **remote, "CCACHE_STATSLOG": str(tree.own / "ccache.log")}


@contextmanager
def _sccache_server(sharing: Sharing, reporter: Reporter) -> Iterator[dict[str, str]]:
    """sccache reads its storage only as its server starts, so a build with --cache has its own."""
    environment = {"SCCACHE_IGNORE_SERVER_IO_ERROR": "1"}
    if not sharing.url:
        yield environment
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        environment["SCCACHE_SERVER_PORT"] = str(probe.getsockname()[1])
    storage = {_SCCACHE_STORAGE[sharing.url.partition(":")[0]][1]: sharing.url}
    # A server whose Redis is down would go on trying after the build has ended.
    if _is_dead_redis(sharing.url) or capture([sharing.cache_tool, "--start-server"], environment | storage).status:
        reporter.note("sccache cannot reach the --cache, so the build goes on without it")
    try:
        yield environment
    finally:
        capture([sharing.cache_tool, "--stop-server"], environment)


def _is_dead_redis(url: str) -> bool:
    try:
        if (parts := urlsplit(url)).scheme == "redis":
            socket.create_connection((parts.hostname, parts.port or 6379), timeout=3).close()
    except (OSError, ValueError):
        return True
    return False


class Tally(msgspec.Struct, frozen=True):
    """Where the compiles of one build came from. sccache keeps no such count for a build."""

    cached: int
    cached_remotely: int
    cache_errors: int
    by_worker: dict[str, int]


def tally(sharing: Sharing, tree: Tree) -> Tally:
    results = Counter(_lines_of(tree.own / "ccache.log"))
    # distcc has no other record of where a file was compiled.
    done = (
        re.search(r"compile .* on (\S+?)(?:/\d+)? completed ok", line) for line in _lines_of(tree.own / "distcc.log")
    )
    hosts = Counter(found[1] for found in done if found)
    (tree.own / "distcc.log").unlink(missing_ok=True)
    return Tally(
        cached=results["direct_cache_hit"] + results["preprocessed_cache_hit"],
        cached_remotely=results["remote_storage_hit"],
        cache_errors=results["remote_storage_error"] + results["remote_storage_timeout"],
        by_worker={host: hosts[host] for host in sharing.workers},
    )


def _lines_of(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.is_file() else []
