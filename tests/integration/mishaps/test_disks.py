"""Full and read-only disks. Each is a real file system, mounted in a namespace that ends with the command."""

import shutil

import pytest
from support.commands import WITH_PRIVATE_MOUNTS, need_private_mounts, snapshot
from support.miniature import write_tree

# Runs the command on a disk with little room, and again after the disk has grown.
FULL_THEN_NOT = """
mount -t tmpfs -o size=64m none "$DISK" && cp -a "$CONTENTS/." "$DISK" || exit 90
used=$(df --output=used -k "$DISK" | tail -1)
mount -o "remount,size=$((used + ROOM + 4))k" "$DISK" && head -c 4096 /dev/zero > "$DISK/ballast" || exit 90
"$@" && exit 91
rm "$DISK/ballast"; cp -a "$DISK" "$AFTER"
mount -o remount,size=64m "$DISK" && "$@" 2> /dev/null
"""
READ_ONLY = 'mount --bind "$DISK" "$DISK" && mount -o remount,bind,ro "$DISK" && exec "$@"'


@pytest.fixture(autouse=True)
def tools():
    need_private_mounts()


def failures_on_a_full_disk(user, disk, *argv, rooms=(0, 4, 16, 40)):
    """For each amount of room in kilobytes that is too little: the messages, and the files as they were left."""
    contents, after = user.folder.parent / "contents", user.folder.parent / "after"
    disk.mkdir(exist_ok=True)
    shutil.copytree(disk, contents, symlinks=True)
    failures = []
    for room in rooms:
        shutil.rmtree(after, ignore_errors=True)
        variables = {"DISK": disk, "CONTENTS": contents, "AFTER": after, "ROOM": room}
        script = (*WITH_PRIVATE_MOUNTS, "sh", "-c", f'cd "$PWD"; {FULL_THEN_NOT}', "sh")
        child = user.start(*script, "torchsmith", *argv, env=variables)
        output, errors = child.communicate()
        if child.returncode != 91:
            assert child.returncode == 0, f"with {room} kB, the second try failed too:\n{output}{errors}"
            assert "No space left on device" in errors, errors
            assert "Traceback" not in errors
            assert ".draft" not in errors
            failures.append((errors, {path.relative_to(after): data for path, data in snapshot(after).items()}))
    assert failures
    return failures


def test_an_install_on_a_full_disk(user, tiny_zip):
    for errors, files in failures_on_a_full_disk(user, user.home, "sdk", "install", tiny_zip):
        assert "set TORCHSMITH_HOME" in errors
        assert not [path for path in files if path.suffix == ".so"]


def test_a_build_on_a_full_disk(user):
    for errors, _ in failures_on_a_full_disk(user, user.home, "run", "main.cpp", rooms=(0, 16, 32, 48, 64, 96)):
        assert "set TORCHSMITH_HOME" in errors


@pytest.mark.parametrize("output", ["out/dist", "out/dist.zip"])
def test_a_bundle_on_a_full_disk_leaves_the_earlier_one(user, folder, output):
    user.torchsmith("build", "main.cpp", "-o", "app")
    user.torchsmith("bundle", "app", "-o", output)
    before = {path.relative_to(folder / "out"): data for path, data in snapshot(folder / "out").items()}
    for errors, files in failures_on_a_full_disk(
        user, folder / "out", "bundle", "app", "--include=main.cpp", "-o", output
    ):
        assert files == before
        assert "TORCHSMITH_HOME" not in errors


def test_an_ide_merge_on_a_full_disk_cuts_no_file_short(user, folder):
    settings = b'{\n  // mine\n  "editor.tabSize": 3\n}\n'
    write_tree(folder, {".vscode/settings.json": settings})
    ((errors, files),) = failures_on_a_full_disk(user, folder / ".vscode", "ide", "vscode", rooms=[0])
    assert list(files.values()) == [settings]
    assert ".json: No space left" in errors


def test_a_read_only_home_still_answers_questions_and_names_itself_for_the_rest(user, tiny_zip):
    def on_it(*argv, **how):
        script = (*WITH_PRIVATE_MOUNTS, "sh", "-c", READ_ONLY, "sh")
        return user(*script, "torchsmith", *argv, env={"DISK": user.home}, **how)

    user.torchsmith("build", "main.cpp", "-o", "app")
    write_tree(user.folder, {"other.cpp": "int main() {}", "log.txt": "undefined reference to `at::half()'"})
    for question in (["sdk", "show"], ["sdk", "list"], ["flags"], ["check", "app"], ["cache", "info"]):
        assert on_it(*question).stdout
    assert "missing-link-lib" in on_it("explain", "log.txt", status=1).stdout
    assert "cannot be written to" in on_it("doctor", status=1).stdout
    for work in (["sdk", "install", tiny_zip], ["run", "other.cpp"], ["bundle", "app", "-o", "dist"]):
        assert "Set TORCHSMITH_HOME to a folder that you can write to" in on_it(*work, status=1).stderr
