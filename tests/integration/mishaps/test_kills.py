"""A kill at any moment leaves the old state or the new, and the same command then finishes the work."""

import json
import shutil
from itertools import count

import pytest
from support.bundles import run_bare
from support.commands import snapshot
from support.killing import killer
from support.miniature import write_tree


def sweep(user, argv, state, *, is_one_step=True):
    """`state` reads what the user would see. Without `is_one_step`, each file by itself is old or new."""
    start, base = user.folder.parent / "start", user.folder.parent
    user.home.mkdir(exist_ok=True)
    for folder in (user.folder, user.home):
        shutil.copytree(folder, start / folder.name, symlinks=True)

    def go_back():
        for folder in (user.folder, user.home):
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree(start / folder.name, folder, symlinks=True, dirs_exist_ok=True)

    with killer(user) as run:
        old = state()
        assert run(0, *argv)
        new = state()
        assert new != old
        for moment in count(1):
            go_back()
            if run(moment, *argv):
                break
            left = state()
            if is_one_step:
                assert left in (old, new), moment
            else:
                assert all(left.get(path) in (old.get(path), new.get(path)) for path in {*left, *old}), moment
            assert run(0, *argv)
            assert state() == new, moment
            assert not [*user.folder.rglob("*.draft"), *base.glob("*/sdks/.work/*/*")], moment
    assert moment > 5


def visible(folder):
    """Without drafts, and without what a name that starts with a dot hides in the store."""

    def is_hidden(path):
        return any(part.endswith((".draft", ".work")) for part in path.parts) or path.match(".*.lock")

    return {path: data for path, data in snapshot(folder).items() if not is_hidden(path)}


def test_an_install(user, tiny_zip):
    def store():
        return {path: data for path, data in visible(user.home / "sdks").items() if path.parent.name != "sdks"}

    sweep(user, ["torchsmith", "sdk", "install", tiny_zip], store)


def test_a_lock_file_that_gains_a_target(user, folder, tiny_zip):
    other = (
        f'[[sdk]]\ntarget = "rpi4"\nasked = "a"\nversion = "1"\ndevice = "cpu"\narchive = "a"\nsha256 = "{"0" * 64}"\n'
    )
    user.torchsmith("sdk", "install", tiny_zip)
    write_tree(folder, {"torchsmith.toml": f"sdk = '{tiny_zip}'", "torchsmith.lock": f"format = 1\n{other}"})
    sweep(user, ["torchsmith", "sdk", "install"], lambda: visible(folder))
    assert "rpi4" in (folder / "torchsmith.lock").read_text()


def test_an_ide_merge(user, folder):
    write_tree(folder, {".vscode/settings.json": '{\n  // mine\n  "editor.tabSize": 3,\n}\n'})
    user.torchsmith("flags")
    sweep(user, ["torchsmith", "ide", "vscode"], lambda: visible(folder), is_one_step=False)
    assert "// mine" in (folder / ".vscode/settings.json").read_text()


@pytest.mark.parametrize("output", ["dist", "dist.tar.gz"])
def test_a_bundle_over_an_earlier_one(user, folder, output):
    write_tree(folder, {"old.txt": "old", "new.txt": "new"})
    user.torchsmith("build", "main.cpp", "-o", "app")
    user.torchsmith("bundle", "app", "--include", "old.txt", "-o", output)
    if output == "dist":
        write_tree(folder, {"dist/mine.txt": "the user's"})
    shutil.rmtree(user.home)
    sweep(user, ["torchsmith", "bundle", "app", "--include", "new.txt", "-o", output], lambda: visible(folder))
    if output == "dist":
        assert (run_bare(folder / "dist/app"), (folder / "dist/mine.txt").exists()) == ("42", True)


def test_a_module_build(user, folder):
    """The compiler writes the object, so the state is what the next compile makes of the cache."""
    flags = json.loads(user.torchsmith("flags", "--json").stdout)["libs"]
    user.environment["TORCHSMITH_CXX"] = "bundled"
    with killer(user) as run:
        for moment in count(1):
            shutil.rmtree(user.home)
            if run(moment, "torchsmith-c++", "-c", "main.cpp", "-o", "killed.o"):
                break
            assert run(0, "torchsmith-c++", "-c", "main.cpp", "-o", "next.o")
            assert len(list(user.home.glob("cache-*/headers/*/headers.pcm"))) == 1, moment
            user("g++", "next.o", *flags, "-o", "app")
            assert run_bare(folder / "app") == "42", moment
    assert moment > 10
