"""How a bundle is made and put in place, on small programs that torchsmith did not build."""

import os
import shutil
from pathlib import Path

import pytest
from support.bundles import loaded_from_outside, manifest_of, names_in, run_bare
from support.commands import WITH_PRIVATE_MOUNTS, need, need_private_mounts, snapshot
from support.miniature import write_tree

SOURCES = {
    "inner.c": "int inner(void) { return 40; }\n",
    "outer.c": "int inner(void);\nstatic int hidden_sum(int x) { return x + 2; }\n"
    "int outer(void) { return hidden_sum(inner()); }\n",
    "main.c": "#include <stdio.h>\nint outer(void);\nint main(int count, char** words) {\n"
    '  printf("%d\\n", outer());\n  return count - 1;\n}\n',
}


def build(shell, *flags, compiler="gcc", named="-louter"):
    write_tree(shell.folder, {**SOURCES, "libs/.keep": ""})
    shell(compiler, "-g", "-shared", "-fPIC", "inner.c", "-o", "libs/libinner.so")
    shell(compiler, "-g", "-shared", "-fPIC", "outer.c", "-Llibs", "-linner", "-o", "libs/libouter.so")
    shell(compiler, "-g", "main.c", "-Llibs", named, "-Wl,-rpath-link,libs", *flags, "-o", "app")


@pytest.fixture
def built(cold):
    build(cold, f"-Wl,-rpath,{cold.folder / 'libs'}", "-Wl,--disable-new-dtags")
    return cold


@pytest.mark.parametrize(
    "flags",
    [[], ["-no-pie"], ["-fuse-ld=gold"], ["-fuse-ld=mold"], ["-B/usr/lib/llvm-19/bin", "-fuse-ld=lld"], ["-s"]],
    ids=" ".join,
)
def test_a_program_with_no_rpath_gets_one(cold, folder, flags):
    need("mold", "/usr/lib/llvm-19/bin/ld.lld")
    build(cold, *flags)
    assert "Name its folder with -L" in cold.torchsmith("bundle", "app", "-o", "dist", status=1).stderr
    cold.torchsmith("bundle", "app", "-Llibs", "-o", "dist")
    shutil.rmtree(folder / "libs")
    assert run_bare(folder / "dist/app") == "42\n"
    assert loaded_from_outside(folder / "dist/app") == {"libc"}
    for path in [folder / "dist/app", *folder.glob("dist/lib/*")]:
        listing = cold("readelf", "--all", path)
        assert (listing.stderr, ".symtab" in listing.stdout, ".debug_" in listing.stdout) == ("", False, False)


def test_a_library_that_was_linked_by_its_full_path(cold, folder):
    build(cold, named=folder / "libs/libouter.so")
    cold.torchsmith("bundle", "app", "-Llibs", "-o", "dist")
    shutil.rmtree(folder / "libs")
    assert run_bare(folder / "dist/app") == "42\n"


def test_a_static_program_needs_nothing(cold, folder):
    write_tree(folder, SOURCES)
    cold("gcc", "-static", "main.c", "outer.c", "inner.c", "-o", "app")
    assert "needs nothing but its system" in cold.torchsmith("bundle", "app", "-o", "dist", "--verify").stdout
    assert (folder / "dist/app").stat().st_size < (folder / "app").stat().st_size


def test_a_32_bit_arm_program_is_started_in_qemu(cold):
    need("arm-linux-gnueabihf-gcc", "qemu-arm")
    build(cold, compiler="arm-linux-gnueabihf-gcc")
    messages = cold.torchsmith("bundle", "app", "-Llibs", "-o", "dist", "--verify").stderr
    assert "42\n" in messages
    assert "in qemu-arm" in messages


def test_what_patchelf_left_behind_is_cut_out(cold, folder):
    names = [f"function_with_a_long_name_{index:0200}" for index in range(2000)]
    build(cold)
    write_tree(folder, {"inner.c": SOURCES["inner.c"] + "".join(f"int {name};\n" for name in names)})
    cold("gcc", "-shared", "-fPIC", "inner.c", "-o", "libs/libinner.so")
    cold("strip", "libs/libinner.so", "-o", "stripped.so")
    for rpath in ("$ORIGIN", "$ORIGIN:$ORIGIN/further"):
        cold("patchelf", "--set-rpath", rpath, "libs/libinner.so")
    cold.torchsmith("bundle", "app", "-Llibs", "-o", "dist")
    assert run_bare(folder / "dist/app") == "42\n"
    assert (folder / "dist/lib/libinner.so").stat().st_size < 1.1 * (folder / "stripped.so").stat().st_size
    assert cold("readelf", "--all", "dist/lib/libinner.so").stderr == ""


def test_ld_library_path_cannot_shadow_the_bundles_libraries(built, folder):
    # As the libraries of torch's wheel are linked.
    built("gcc", "-shared", "-fPIC", "outer.c", "-Llibs", "-linner", "-Wl,-rpath,$ORIGIN", "-o", "libs/libouter.so")
    built.torchsmith("bundle", "app", "-o", "dist")
    write_tree(folder, {"inner.c": "int inner(void) { return 0; }"})
    built("gcc", "-shared", "-fPIC", "inner.c", "-o", "libs/libinner.so")
    assert built("dist/app", env={"LD_LIBRARY_PATH": folder / "libs"}).stdout == "42\n"


def test_a_debugger_finds_the_symbols_that_were_kept_apart(built, folder):
    need("gdb")
    built.torchsmith("bundle", "app", "-o", "dist", "--debug-symbols", "symbols")
    session = ("gdb", "--batch", "--nx", "-ex", "info line hidden_sum", "dist/lib/libouter.so")
    assert "outer.c" not in built(*session, status=None).stdout
    shutil.copytree(folder / "symbols", folder / "dist", dirs_exist_ok=True)
    assert 'Line 2 of "outer.c"' in built(*session).stdout


def test_an_included_plugin_brings_its_libraries_and_an_excluded_one_stays_out(built, folder):
    opener = "#include <dlfcn.h>\nint main(int count, char** words) { return !dlopen(words[1], RTLD_NOW); }"
    write_tree(folder, {"plain.c": opener, "data/.git/config": "", "data/a.txt": "a"})
    built("gcc", "plain.c", "-o", "plain")
    manifest = built.json("bundle", "plain", "--include", "libs/libouter.so", "--include", "data", "-o", "one")
    assert (names_in(manifest, "included"), names_in(manifest, "library")) == (
        {"libouter.so", "a.txt"},
        {"libinner.so"},
    )
    manifest = built.json("bundle", "app", "--exclude", "libin*", "-o", "two")
    assert (names_in(manifest, "library"), manifest["requires"]["libraries"]) == ({"libouter.so"}, ["libinner.so"])
    shutil.rmtree(folder / "libs")
    run_bare(folder / "one/plain", folder / "one/libs/libouter.so")
    run_bare(folder / "one/plain", "libouter.so")


@pytest.mark.parametrize(
    ("name", "unpack"),
    [("a.tar.gz", ["tar", "xf"]), ("a.tar.zst", ["tar", "--zstd", "-xf"]), ("a.zip", ["unzip", "-q"])],
)
def test_an_archive_unpacks_and_runs_and_two_runs_give_the_same_bytes(built, folder, tmp_path, name, unpack):
    need(unpack[0], "zstd")
    write_tree(folder, {"modèle 1.pt": "weights"})
    command = ("bundle", "app", "--include", "modèle 1.pt", "-o", name)
    built.torchsmith(*command)
    first = (folder / name).read_bytes()
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    built.torchsmith(*command, env={"TORCHSMITH_HOME": tmp_path / "other", "TZ": "Asia/Tokyo"}, umask=0o077)
    assert (folder / name).read_bytes() == first
    (there := folder / "there").mkdir()
    built(*unpack, folder / name, cwd=there, env={"LC_ALL": "C.UTF-8"})
    assert run_bare(there / "app/app") == "42\n"
    assert names_in(manifest_of(there / "app"), "included") == {"modèle 1.pt"}


def test_a_pipe_gets_the_archive(built, folder):
    os.mkfifo(folder / "pipe")
    with built.start("sh", "-c", "mkdir there && tar xz -C there < pipe") as reader:
        assert built.torchsmith("bundle", "app", "-o", "pipe").stdout == ""
    assert (reader.returncode, (folder / "pipe").is_fifo(), run_bare(folder / "there/app/app")) == (0, True, "42\n")


def test_an_earlier_bundle_is_updated_and_keeps_what_was_added_to_it(built, folder):
    write_tree(folder, {"old/a.pt": "a"})
    built.torchsmith("bundle", "app", "--include", "old", "-o", "dist")
    write_tree(folder, {"dist/results.csv": "mine"})
    built.torchsmith("bundle", "app", "-o", "dist")
    assert not (folder / "dist/old").exists()
    write_tree(folder, {"results.csv": "other"})
    assert "no part of" in built.torchsmith("bundle", "app", "--include", "results.csv", "-o", "dist", status=1).stderr
    assert (folder / "dist/results.csv").read_text() == "mine"


def test_a_file_that_changed_since_it_was_bundled_is_neither_replaced_nor_removed(built, folder):
    command = ("bundle", "app", "--include", "model.pt", "-o", "dist")
    for weights in ("first", "second"):
        write_tree(folder, {"model.pt": weights})
        built.torchsmith(*command)
        assert (folder / "dist/model.pt").read_text() == weights
    before = snapshot(write_tree(folder / "dist", {"model.pt": "trained"}))
    assert "model.pt has changed since it was bundled" in built.torchsmith(*command, status=1).stderr
    assert snapshot(folder / "dist") == before
    assert names_in(built.json("bundle", "app", "-o", "dist"), "included") == set()
    assert ((folder / "dist/model.pt").read_text(), run_bare(folder / "dist/app")) == ("trained", "42\n")


def test_an_update_does_not_write_through_a_link_to_the_users_data(built, folder):
    write_tree(folder, {"models/a.pt": "sample", "trained/a.pt": "mine"})
    command = ("bundle", "app", "--include", "models", "-o", "dist")
    built.torchsmith(*command)
    shutil.rmtree(folder / "dist/models")
    (folder / "dist/models").symlink_to("../trained")
    assert "no part of" in built.torchsmith(*command, status=1).stderr
    assert (folder / "trained/a.pt").read_text() == "mine"


@pytest.mark.parametrize("around_it", ["rw", "ro"])
def test_a_mounted_volume_is_filled_from_within(built, folder, around_it):
    need_private_mounts()
    (folder / "volume/.bundle.1234.draft").mkdir(parents=True)
    before = set(folder.iterdir())
    script = f"""
        mount --bind "$1" "$1" && mount --bind "$1/volume" "$1/volume" && mount -o remount,bind,{around_it} "$1" &&
        cd "$1/volume" && torchsmith bundle ../app -o .
    """
    built(*WITH_PRIVATE_MOUNTS, "sh", "-c", script, "sh", folder)
    assert set(folder.iterdir()) == before
    assert run_bare(folder / "volume/app") == "42\n"


def test_an_included_folder_brings_no_earlier_output(built, folder):
    write_tree(folder, {"data/10.00\N{NARROW NO-BREAK SPACE}AM.png": "a"})
    (folder / "data/out").mkdir()
    (folder / "dist").symlink_to("data/out")
    command = ("bundle", "app", "--include", "data", "-o", "dist", "--debug-symbols", "data/symbols")
    assert built.json(*command) == built.json(*command)


def test_what_the_program_writes_while_it_is_verified_is_not_shipped(cold, folder):
    writer = """\
#include <stdio.h>
#include <string.h>
int main(int count, char** words) {
  return strcmp(words[1], "train") || fputs("changed", fopen(strchr(words[2], '=') + 1, "r+")) < 0;
}
"""
    write_tree(folder, {"train.c": writer, "a.pt": "weights"})
    cold("gcc", "train.c", "-o", "train")
    cold.torchsmith("bundle", "train", "--include", "a.pt", "-o", "dist", "--verify", "--", "train", "--model=a.pt")
    assert (folder / "dist/a.pt").read_text() == "weights"


def test_a_program_keeps_the_name_of_its_link_and_only_licence_texts_come_along(built, folder):
    write_tree(folder, {"libs/COPYING.LESSER": "terms", "libs/license.key": "secret"})
    (folder / "licenses").symlink_to("app")
    built.torchsmith("bundle", "licenses", "-o", "dist")
    assert run_bare(folder / "dist/licenses") == "42\n"
    text = (folder / "dist/third-party-licenses/libs.txt").read_text()
    assert ("terms" in text, "secret" in text) == (True, False)


def test_what_was_appended_to_a_program_stays_at_its_end(cold, folder):
    build(cold)
    with (folder / "app").open("ab") as stream:
        stream.write(b"payload")
    cold.torchsmith("bundle", "app", "-Llibs", "-o", "dist")
    assert (folder / "dist/app").read_bytes().endswith(b"payload")
    assert run_bare(folder / "dist/app") == "42\n"


def test_all_of_glibc_stays_out_and_a_private_loader_is_named(cold, folder):
    loader = folder / "ld.so"
    loader.symlink_to(next(Path("/").glob("lib*/ld-linux*")))
    build(cold, "-Wl,--no-as-needed", "-l:libBrokenLocale.so.1", f"-Wl,--dynamic-linker={loader}")
    assert f"only where its loader, {loader}" in cold.torchsmith("bundle", "app", "-Llibs", "-o", "dist").stderr
    assert names_in(manifest_of(folder / "dist"), "library") == {"libinner.so", "libouter.so"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["app", "-o", "libs"], 1, "is not a bundle"),
        (["app", "-o", "main.c"], 1, "is not a bundle"),
        (["app", "-o", "notes.zip"], 1, "is not a bundle"),
        (["app", "-o", "main.c/dist"], 1, "a file has the name of"),
        (["app", "-o", "dist", "--debug-symbols", "main.c"], 2, "takes a folder"),
        (["app", "-o", "a.zip", "--debug-symbols", "a.zip"], 2, "takes a folder"),
        (["app", "-o", "dist", "--debug-symbols", "."], 1, "holds no debug symbols"),
        (["app", "-o", "a.tar.xz"], 2, "Use .tar.gz, .tar.zst or .zip"),
        (["app", "-o", "a.oci.tar.gz"], 2, "or .oci.tar for a container image"),
        (["app", "-o", "dist", "--include", "absent.pt"], 1, "absent.pt does not exist"),
        (["app", "-o", "dist", "--target", "rpi4"], 1, "not for linux-aarch64"),
        (["app", "-o", "dist", "--glibc", "2.17"], 1, "GLIBC_2.34"),
        (["app", "-o", "new/dist", "--verify", "--", "fail"], 1, "ended with status 1, so the bundle was not written"),
        (["app", "-o", "dist", "--", "word"], 2, "are for --verify"),
        (["libs/libouter.so", "-o", "dist"], 2, "is a library"),
        (["cut", "-o", "dist"], 1, "cut"),
        (["app", "-o", "dist", "--dry-run"], 0, "would write dist"),
    ],
)
def test_a_refusal_or_a_dry_run_leaves_the_folder_as_it_was(built, folder, arguments, status, message):
    write_tree(folder, {"notes.zip": "mine", "app.debug": "mine", "cut": (folder / "app").read_bytes()[:300]})
    before = snapshot(folder), sorted(folder.iterdir())
    assert message in built.torchsmith("bundle", *arguments, status=status).stderr
    assert (snapshot(folder), sorted(folder.iterdir())) == before


def test_a_library_that_lacks_a_symbol_stops_the_bundle(built, folder):
    write_tree(folder, {"inner.c": "int other;"})
    built("gcc", "-shared", "-fPIC", "inner.c", "-o", "libs/libouter.so")
    messages = built.torchsmith("bundle", "app", "-o", "dist", status=1).stderr
    assert "undefined: outer" in messages
    assert "would not start" in messages
    assert not (folder / "dist").exists()
