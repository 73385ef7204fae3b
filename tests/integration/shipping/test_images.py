"""Container images, mostly of small programs on a library that only has libtorch's name."""

import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from support.bundles import SQUARE, SQUARED, names_in
from support.commands import need, need_private_mounts, snapshot
from support.images import inspected, layers_of, run_image, unpacked
from support.miniature import pe, write_package, write_tree, write_zip

SOURCES = {
    "blas.c": "int blas(void) { return 30; }\n",
    "torch.c": "int blas(void);\nint torch(void) { return blas() + 10; }\n",
    "own.c": "int own(void) { return 2; }\n",
    "main.c": """\
#include <stdio.h>
int torch(void), own(void);
int main(int count, char** words) {
  FILE* model = fopen(words[1], "r");
  return !model || printf("%d %c\\n", torch() + own(), fgetc(model)) < 0;
}
""",
    "model.pt": "weights",
    "libs/.keep": "",
}
# Each line needs something that no import table names.
DEMANDING = """\
#include <cstdlib>
#include <iostream>
#include <pthread.h>
#include <pwd.h>
#include <unistd.h>
int main() {
  char folder[] = "/tmp/XXXXXX";
  pthread_t thread;
  pthread_create(&thread, nullptr, [](void*) -> void* { pthread_exit(nullptr); }, nullptr);
  try { throw pthread_join(thread, nullptr); } catch (int status) { std::cout << status << ' '; }
  std::cout << getpwuid(getuid())->pw_name << ' ' << bool(mkdtemp(folder)) << ' ' << access("/bin/sh", F_OK) << '\\n';
}
"""
BUNDLE = ("bundle", "app", "-Llibs", "--include", "model.pt", "-o", "app.oci.tar")


@pytest.fixture(autouse=True)
def _with_parts(shell, conda_mirror):
    shell.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url


def build(shell, *flags, compiler="gcc", own="own"):
    write_tree(shell.folder, SOURCES)
    for source, name, *links in (("blas.c", "blas"), ("torch.c", "torch_cpu", "-lblas"), ("own.c", own)):
        shell(compiler, "-shared", "-fPIC", source, "-Llibs", *links, "-o", f"libs/lib{name}.so")
    shell(compiler, "main.c", "-Llibs", "-ltorch_cpu", f"-l{own}", "-Wl,-rpath-link,libs", *flags, "-o", "app")


def flags_for(shell, *system):
    """For Debian's GCC to link with an older glibc."""
    flags = shell.json("flags", *system)["libs"]
    return [flag for flag in flags if flag.startswith(("--sysroot", "-B", "-L"))]


def files_of_layer(folder, digest):
    blob = f"blobs/sha256/{digest.partition(':')[2]}"
    with tarfile.open(folder / "app.oci.tar") as outer, tarfile.open(fileobj=outer.extractfile(blob)) as layer:
        return {entry.name: entry for entry in layer}


def test_an_image_runs_on_nothing_but_its_own_files(shell, folder):
    build(shell)
    report = shell.json(*BUNDLE)
    assert (report["findings"], report["requires"]["glibc"], report["requires"]["cpu"]) == ([], None, "x86-64-v2")
    assert {"libc.so.6", "ld-linux-x86-64.so.2"} < names_in(report, "system")
    assert run_image(shell, "app.oci.tar", "model.pt") == "42 w\n"
    root = unpacked(shell, "app.oci.tar", "docker-archive")
    assert {(root / "app" / entry["path"]).stat().st_size == entry["size"] for entry in report["files"]} == {True}
    assert "GNU LESSER GENERAL PUBLIC LICENSE" in next(root.glob("app/licenses/sysroot*")).read_text()
    tags = json.loads(shell("skopeo", "list-tags", "docker-archive:app.oci.tar").stdout)["Tags"]
    assert (tags, inspected(shell, "app.oci.tar:latest")["Architecture"]) == (["app:latest"], "amd64")
    assert shell.json("check", root / "app", "--sysroot", root)["findings"] == []


@pytest.mark.parametrize("glibc", ["2.28", None])
def test_glibc_finds_what_it_opens_by_name(shell, folder, glibc):
    need_private_mounts()
    write_tree(folder, {"main.cpp": DEMANDING})
    shell("g++", "main.cpp", "-pthread", *(flags_for(shell, "--glibc", glibc) if glibc else ()), "-o", "app")
    said = shell.torchsmith("bundle", "app", "-o", "a.oci.tar", "--verify").stderr
    assert "0 nonroot 1 -1\n" in said and "in the image's own root" in said
    assert run_image(shell, "a.oci.tar") == "0 nonroot 1 -1\n"


def test_only_the_layer_of_what_changed_gets_another_digest(shell, folder):
    build(shell)
    shell.torchsmith(*BUNDLE)
    first = layers_of(shell, "app.oci.tar")
    assert list(first) == ["system", "libtorch", "libraries", "included files", "program"]
    held = {title: files_of_layer(folder, digest) for title, digest in first.items()}
    assert set(held["libtorch"]) == {"app", "app/lib", "app/lib/libtorch_cpu.so", "app/lib/libblas.so"}
    assert (held["system"]["tmp"].mode, held["program"]["app"].mode, held["libraries"]["app/lib"].mode) == (
        *(0o1777, 0o1777, 0o755),
    )
    for change, changed in (
        (lambda: build(shell, "-O2", "-Wl,--no-as-needed", "-lm", "-lblas"), {"program"}),
        (lambda: write_tree(folder, {"model.pt": "trained"}), {"program", "included files"}),
        (lambda: build(shell, own="other"), {"program", "libraries"}),
    ):
        change()
        shell.torchsmith(*BUNDLE)
        assert {title for title, digest in layers_of(shell, "app.oci.tar").items() if digest != first[title]} == changed


def test_the_bytes_repeat_in_a_pipe_and_after_damage_to_the_cache(shell, folder):
    build(shell)
    write_tree(folder, {"blas.c": f"int blas(void) {{ return 30; }}\nchar mark[] = {json.dumps(str(folder))};\n"})
    shell("gcc", "-shared", "-fPIC", "blas.c", "-o", "libs/libblas.so")
    shell.torchsmith(*BUNDLE)
    first, torchs = (folder / "app.oci.tar").read_bytes(), layers_of(shell, "app.oci.tar")["libtorch"]
    records = Path(shell.environment["TORCHSMITH_HOME"]).glob("cache-*/layers/*/layer.json")
    (kept,) = (path.with_name("layer.tar.gz") for path in records if torchs[7:] in path.read_text())
    kept.write_bytes(b"damage")
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    (folder / "app.oci.tar").unlink()
    os.mkfifo(folder / "app.oci.tar")
    with shell.start("cp", "app.oci.tar", "piped"):
        shell.torchsmith(*BUNDLE, env={"TZ": "Asia/Tokyo"}, umask=0o077)
    assert (folder / "piped").read_bytes() == first


@pytest.mark.parametrize(
    ("compiler", "qemu", "platform"),
    [
        ("aarch64-linux-gnu-gcc", "qemu-aarch64", ("arm64", None)),
        ("arm-linux-gnueabihf-gcc", "qemu-arm", ("arm", "v7")),
    ],
)
def test_an_image_for_a_board(shell, board_sdk, compiler, qemu, platform):
    need(compiler, qemu)
    build(shell, *(flags_for(shell, "--target=zynqmp") if qemu == "qemu-aarch64" else ()), compiler=compiler)
    assert "42 w\n" in shell.torchsmith(*BUNDLE, "--verify", "--", "model.pt").stderr
    config, root = inspected(shell, "app.oci.tar", "--config"), unpacked(shell, "app.oci.tar")
    assert (config["architecture"], config.get("variant")) == platform
    assert shell(qemu, "-L", root, "app", "model.pt", cwd=root / "app").stdout == "42 w\n"


def test_a_sysroot_gives_its_glibc_and_the_libraries_that_it_has(shell, folder):
    build(shell)
    (system := folder / "board/lib/x86_64-linux-gnu").mkdir(parents=True)
    for name in ("libc.so.6", "ld-linux-x86-64.so.2", "libgcc_s.so.1"):
        shutil.copy(f"/lib/x86_64-linux-gnu/{name}", system)
    (folder / "libs/libown.so").rename(system / "libown.so")
    result = shell.torchsmith(*BUNDLE, "--sysroot", "board", "--offline", "--debug-symbols", "symbols")
    assert "no licence text came with the sysroot" in result.stderr
    assert not (folder / "usr").exists()
    assert run_image(shell, "app.oci.tar", "model.pt") == "42 w\n"
    (system / "ld-linux-x86-64.so.2").unlink()
    assert "needs ld-linux-x86-64.so.2" in shell.torchsmith(*BUNDLE, "--sysroot", "board", status=1).stderr


def test_a_package_decides_the_glibc_too(shell, folder):
    write_tree(folder, {"main.c": "int main() {}", "model.c": "#include <dlfcn.h>\nvoid* model = dlopen;"})
    shell("gcc", "main.c", *flags_for(shell, "--glibc=2.28"), "-o", "app")
    shell("gcc", "-shared", "-fPIC", "model.c", "-o", "model.so")
    write_package(folder / "model.pt2", {"a.so": (folder / "model.so").read_bytes()})
    command = ("bundle", "app", "-o", "app.oci.tar")
    for options, version in (((), "2.28"), (("--include", "model.pt2"), "2.34")):
        origins = {Path(entry["path"]).name: entry["origin"] for entry in shell.json(*command, *options)["files"]}
        assert version in origins["libc.so.6"]
    said = shell.torchsmith(*command, "--include", "model.pt2", "--glibc=2.28", status=1).stderr
    assert "model.pt2 needs glibc 2.34" in said


@pytest.mark.parametrize("flags", [["-static"], ["-Wl,--dynamic-linker=/opt/glibc/lib/ld-linux-x86-64.so.2"]], ids=str)
def test_a_program_with_no_loader_or_one_in_another_place(shell, folder, flags):
    write_tree(folder, SOURCES)
    shell("gcc", "main.c", "torch.c", "blas.c", "own.c", *flags, "-o", "app")
    shell.torchsmith(*BUNDLE, "--verify", "--", "model.pt")
    assert run_image(shell, "app.oci.tar", "model.pt") == "42 w\n"


def test_a_desktops_library_comes_along_and_the_gpus_driver_does_not(shell, folder):
    build(shell, own="udev")
    assert "libudev.so" in names_in(shell.json(*BUNDLE), "library")
    build(shell, own="cuda")
    result = shell.torchsmith(*BUNDLE, "--exclude", "libblas*")
    assert "the image lacks libblas.so and libcuda.so" in result.stderr
    assert not list(unpacked(shell, "app.oci.tar").rglob("libcuda*"))
    shell("gcc", "-shared", "-fPIC", "own.c", "-Wl,-soname,libcudart.so.13", "-o", "libs/libcudart.so.13")
    shell("gcc", "main.c", "torch.c", "blas.c", "libs/libcudart.so.13", "-o", "app")
    assert "42 w\n" in shell.torchsmith(*BUNDLE, "--verify", "--", "model.pt").stderr
    assert "NVIDIA_VISIBLE_DEVICES=all" in inspected(shell, "app.oci.tar")["Env"]


def test_without_user_namespaces_it_is_still_verified_on_its_own_glibc(shell, folder):
    version = "#include <gnu/libc-version.h>\n#include <stdio.h>\nint main() { puts(gnu_get_libc_version()); }"
    write_tree(folder, {"main.c": version, "bin/unshare": "#!/bin/sh\nexit 1\n"})
    (folder / "bin/unshare").chmod(0o755)
    shell("gcc", "main.c", "-o", "app")
    path = {"PATH": f"{folder / 'bin'}:{shell.environment['PATH']}"}
    said = shell.torchsmith("bundle", "app", "-o", "app.oci.tar", "--verify", env=path).stderr
    assert "2.34\n" in said and "on the image's own glibc" in said


@pytest.mark.parametrize("name", ["a.oci.tar", "a.tar.zst", "a.tar.gz"])
def test_an_archive_that_ends_with_a_model_is_replaced(shell, folder, name):
    build(shell)
    write_zip(folder / "weights.pt", {"data": random.Random(1).randbytes(300_000)})
    for _ in range(2):
        shell.torchsmith("bundle", "app", "-Llibs", "--include", "weights.pt", "-o", name)
    assert "nothing was checked" in shell.torchsmith("check", name).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["app", "-o", "other.oci.tar"], 1, "is not a bundle"),
        (["app", "-o", "other.tar.zst"], 1, "is not a bundle"),
        (["app.exe", "-o", "a.oci.tar"], 2, "this one is for windows-x86_64"),
        (["main.c", "--target", "macos-arm64", "-o", "a.oci.tar"], 2, "this one is for macos-arm64"),
        (["app", "-o", "a.oci.tar", "--glibc", "2.28"], 1, "app needs glibc 2.34"),
        (["app", "-o", "a.oci.tar", "--include", ".wh.app"], 2, "marks a deleted file"),
        (["app", "-o", "a.oci.tar", "--verify", "--", "model.pt"], 1, "It starts in the image's /app"),
        (["app", "-o", "a.oci.tar", "--dry-run"], 0, "would write a.oci.tar"),
    ],
)
def test_a_refusal_or_a_dry_run_writes_nothing(shell, folder, arguments, status, message):
    need("umoci", "zstd")
    build(shell)
    program = bytearray(pe())
    program[program.index(b"PE\0\0") + 23] &= ~0x20
    write_tree(folder, {"app.exe": bytes(program), ".wh.app": ""})
    shell("sh", "-ec", "umoci init --layout other; tar cf other.oci.tar -C other .; tar caf other.tar.zst other")
    before = snapshot(folder), sorted(folder.iterdir())
    assert message in shell.torchsmith("bundle", "-Llibs", *arguments, status=status).stderr
    assert (snapshot(folder), sorted(folder.iterdir())) == before


@pytest.mark.long
def test_the_real_sdk(shell, folder):
    digests = []
    for source in (SQUARE.replace("print_square(1)", "print_square(1); print_square(1)"), SQUARE):
        write_tree(folder, {"main.cpp": source})
        assert SQUARED in shell.torchsmith("bundle", "main.cpp", "-o", "app.oci.tar", "--verify").stderr
        digests.append(layers_of(shell, "app.oci.tar"))
    assert {title for title in digests[0] if digests[0][title] != digests[1][title]} == {"program"}
    assert list(digests[0]) == ["system", "libtorch", "program"]
    assert run_image(shell, "app.oci.tar") == SQUARED
    shutil.rmtree(folder)
