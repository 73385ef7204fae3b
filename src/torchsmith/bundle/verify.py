"""Starts a bundle's program as a stranger's machine would: from an empty folder, with none of the user's variables."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torchsmith.binary.library import read_binary
from torchsmith.binary.loader.system import VC_RUNTIME
from torchsmith.bundle import image
from torchsmith.bundle.image_system import FOLDER
from torchsmith.bundle.manifest import Requirements
from torchsmith.system.errors import BuildFailedError, TorchsmithError
from torchsmith.system.process import capture, find_program
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target, host_target
from torchsmith.toolchain.system import emulator_for

_KEPT_VARIABLES = ("HOME", "LANG", "LC_ALL", "TMPDIR", "TEMP", "TMP", "SYSTEMROOT", "USERPROFILE", "WINEPREFIX")
_KEPT_OUTPUT_BYTES = 1 << 20
_SYSTEM_LIBRARIES = f"$ORIGIN/../{FOLDER}"
# $0 is the image's root. The mounts exist only for this process.
_ENTER = (
    'for name in dev proc sys; do mount --rbind "/$name" "$0/$name" || exit; done; '
    f'exec unshare --map-user={image.USER} --map-group={image.USER} "$@"'
)


def runner_of(target: Target, emulator: Callable[[], Sequence[str]]) -> Sequence[str]:
    host = host_target()
    if target == host:
        return ()
    if host.system == "linux" and target.system == "linux":
        return emulator()
    suits_wine = target == Target("windows", host.arch)
    if suits_wine and (wine := find_program("wine") or find_program("wine64")):
        return (wine,)
    raise TorchsmithError(
        f"--verify cannot start a program for {target} here",
        "Install Wine, or leave out --verify." if suits_wine else "Leave out --verify: the bundle is still checked.",
    )


def verify(runner: Sequence[str], program: Path, arguments: Sequence[str], reporter: Reporter) -> None:
    folder = program.parent
    args = [_with_full_path(arg, program) for arg in arguments]
    environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    environment["PATH"] = str(Path(environment["SYSTEMROOT"], "System32")) if os.name == "nt" else os.defpath
    if runner and program.suffix.lower() == ".exe":
        environment |= _for_wine(folder)
    with tempfile.TemporaryDirectory(prefix="torchsmith-", ignore_cleanup_errors=True) as empty:
        _start((*runner, str(program), *args), program.name, Path(empty), "an empty folder", environment, reporter)


def verify_image(
    program: Path, arguments: Sequence[str], requires: Requirements, cpu: str | None, reporter: Reporter
) -> None:
    """`program` lies in the unpacked image. It runs on the image's own glibc, and if possible in its root."""
    root, binary, environment = program.parents[1], read_binary(program), image.variables_of(requires)
    enter = ("unshare", "--map-root-user", "--mount", "sh", "-c", _ENTER, str(root))
    if runner := runner_of(binary.target, lambda: emulator_for(binary.target, root, cpu)):
        how = f"on the image's own glibc, in {Path(runner[0]).name}"
        argv = (*runner, "-E", f"LD_LIBRARY_PATH={_SYSTEM_LIBRARIES}", str(program))
    # What the image leaves out, such as a GPU's driver, is found only outside its root.
    elif not (requires.libraries or requires.nvidia_driver) and _succeeds((*enter, "--root=/", "true")):
        how, argv = (
            "in the image's own root",
            (*enter, f"--root={root}", f"--wd=/{image.APP}", f"/{image.APP}/{program.name}"),
        )
        # A container engine supplies these.
        for name in ("etc/hosts", "etc/resolv.conf"):
            with suppress(OSError):
                shutil.copyfile(f"/{name}", root / name)
    else:
        loader = (str(root / FOLDER / Path(binary.interpreter).name), "--library-path", _SYSTEM_LIBRARIES)
        how, argv = "on the image's own glibc", (*(loader if binary.interpreter else ()), str(program))
    _start((*argv, *arguments), program.name, program.parent, f"the image's /{image.APP}", environment, reporter)
    reporter.note(f"{program.name} ran {how}")


def _succeeds(argv: Sequence[str]) -> bool:
    return bool(find_program(argv[0])) and capture(argv).status == 0


def _start(
    argv: Sequence[str], name: str, folder: Path, where: str, environment: Mapping[str, str], reporter: Reporter
) -> None:
    output = b""
    with subprocess.Popen(argv, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdout
        try:
            while data := os.read(child.stdout.fileno(), 1 << 16):
                reporter.relay(data)
                output = (output + data)[-_KEPT_OUTPUT_BYTES:]
        except BaseException:
            child.terminate()
            raise
    if child.returncode:
        raise BuildFailedError(
            f"{name} ended with status {child.returncode}, so the bundle was not written",
            f"It starts in {where}. Its arguments go after --, and its files come along with --include.",
        ).of(tuple(argv), output)


def _with_full_path(arg: str, program: Path) -> str:
    """For an argument that names a file of the bundle. The program's own name is more likely a command: train train."""
    option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
    path = program.parent / value
    is_file = value.strip("./") and not Path(value).anchor and path != program and os.path.exists(path)
    return f"{option}{equals}{path}" if is_file else arg


def _for_wine(folder: Path) -> dict[str, str]:
    """Wine prefers its own VC runtime to the bundle's, and its debugger would turn a crash into status 0."""
    runtime = ",".join(path.stem for path in sorted(folder.iterdir()) if VC_RUNTIME.fullmatch(path.name))
    overrides = "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d" + (f";{runtime}=n" if runtime else "")
    # Intel's OpenMP asks for what Wine lacks, unless its affinity is off.
    return {"WINEDLLOVERRIDES": overrides, "WINEDEBUG": "-all,err+module", "KMP_AFFINITY": "disabled"}
