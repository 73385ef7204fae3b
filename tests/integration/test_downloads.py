"""Installs from a server on loopback, which plays both the user's own index and PyTorch's."""

import hashlib
import os
import shutil
import socket
import zipfile
from pathlib import Path

import pytest
from support.miniature import elf, wheel_files, write_tree, write_wheel, write_zip, zip_files
from support.server import serving

from torchsmith.system import download
from torchsmith.system.errors import UnreachableError
from torchsmith.system.report import Reporter

ZIP = "libtorch/cpu/libtorch-shared-with-deps-2.13.0%2Bcpu.zip"


@pytest.fixture
def server(tmp_path, cold):
    with serving(tmp_path / "served") as server:
        cold.environment = {name: value for name, value in cold.environment.items() if not name.startswith("PIP_")}
        cold.environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "NO_PROXY": "127.0.0.1"}
        cold.environment |= {"PIP_INDEX_URL": f"{server.url}/own", "TORCHSMITH_MIRROR": server.url}
        yield server


def publish(server, version, tag="cpu", *, indexes=("whl", "whl/{tag}"), tagged=True, requires=(), **facts):
    for index in indexes:
        folder = server.folder / index.format(tag=tag) / "torch"
        files = wheel_files(version, tag, **facts)
        wheel = write_wheel(folder, "torch", f"{version}+{tag}" if tagged else version, files, requires)
    return wheel


def publish_zip(server, files=None):
    return write_zip(server.folder / ZIP.replace("%2B", "+"), files or zip_files())


def downloads(server):
    return [path for path, _ in server.requests if path.endswith((".whl", ".zip"))]


def stored(shell):
    return [f"{one['version']}+{one['device']}" for one in shell.json("sdk", "list")["sdks"] if one["place"] == "store"]


def test_the_users_own_index_comes_first(cold, server):
    publish(server, "2.13.0", indexes=["own", "whl/cpu"])
    cold.torchsmith("sdk", "install")
    assert [path.split("/")[1] for path in downloads(server)] == ["own"]


def test_a_cuda_wheel_is_never_taken_for_the_cpu(cold, server):
    publish(server, "2.13.0", "cu130", indexes=["own"], tagged=False, cuda="13.0")
    assert "2.13.0+cu130" in cold.torchsmith("sdk", "install", "2.13.0", status=1).stderr
    publish(server, "2.13.0")
    assert cold.json("sdk", "install", "2.13.0")["device"] == "cpu"
    assert not [path for path in downloads(server) if path.startswith("/own")]


@pytest.mark.long
def test_latest_nightly_and_the_list_of_what_can_be_had(cold, server):
    publish(server, "2.9.1")
    publish(server, "2.14.1")
    publish(server, "2.15.0", "cu132", cuda="13.2")
    publish(server, "2.16.0.dev20261201", indexes=["whl/nightly", "whl/nightly/cpu"])
    offered = [f"{one['version']}+{one['device']}" for one in cold.json("sdk", "list", "--available")["sdks"]]
    assert offered == ["2.15.0+cu132", "2.14.1+cpu", "2.9.1+cpu"]
    assert cold.json("sdk", "install", "latest")["version"] == "2.14.1"
    assert cold.json("sdk", "install", "nightly")["version"] == "2.16.0.dev20261201"
    assert "The nearest are 2.9.1+cpu, 2.14.1+cpu" in cold.torchsmith("sdk", "install", "2.9.7", status=1).stderr
    publish(server, "2.15.0")
    assert cold.json("flags", "--sdk", "latest", "--offline")["sdk"]["version"] == "2.14.1"
    assert cold.json("sdk", "install", "latest")["version"] == "2.15.0"
    cold.torchsmith("sdk", "remove", "nightly")
    assert stored(cold) == ["2.15.0+cpu", "2.14.1+cpu"]


def test_device_auto_asks_the_driver(cold, server, tmp_path):
    for tag, cuda in (("cu126", "12.6"), ("cu130", "13.0")):
        publish(server, "2.14.1", tag, cuda=cuda)
    write_tree(tmp_path / "bin", {"nvidia-smi": "#!/bin/sh\necho '8.6, 550.54.15'\n"})
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    path = f"{tmp_path / 'bin'}:{cold.environment['PATH']}"
    assert cold.json("sdk", "install", "2.14.1", "--device", "auto", env={"PATH": path})["device"] == "cu126"


@pytest.mark.long
def test_a_lock_gives_another_machine_the_same_archives_or_an_error(cold, server, folder, tmp_path):
    requires = ['nvidia-cudnn-cu13==9.1; platform_system == "Linux"', "sympy"]
    publish(server, "2.14.1", "cu130", cuda="13.0", needs=["libcudnn.so.9"], requires=requires)
    cudnn = {"nvidia/cudnn/lib/libcudnn.so.9": elf()}
    write_wheel(server.folder / "own/nvidia-cudnn-cu13", "nvidia-cudnn-cu13", "9.1", cudnn)
    write_tree(folder, {"torchsmith.toml": 'sdk = "latest+cuda"\n'})
    assert cold.json("sdk", "install")["runtime_dirs"][1].endswith("nvidia/cudnn/lib")
    lock = (folder / "torchsmith.lock").read_text()
    assert "nvidia_cudnn_cu13-9.1" in lock
    assert server.url not in lock

    publish(server, "2.15.0", "cu132", cuda="13.2")
    assert cold.json("sdk", "install", "--locked", env={"TORCHSMITH_HOME": tmp_path / "second"})["version"] == "2.14.1"
    write_wheel(server.folder / "own/nvidia-cudnn-cu13", "nvidia-cudnn-cu13", "9.1", {**cudnn, "nvidia/more": ""})
    errors = cold.torchsmith("sdk", "install", "--locked", env={"TORCHSMITH_HOME": tmp_path / "third"}, status=1).stderr
    assert "nvidia_cudnn_cu13-9.1-cp311-cp311-manylinux_2_28_x86_64.whl has the SHA-256" in errors
    assert (folder / "torchsmith.lock").read_text() == lock
    assert cold.json("sdk", "install", "--update")["version"] == "2.15.0"
    assert "2.15.0" in (folder / "torchsmith.lock").read_text()


@pytest.mark.parametrize(
    ("spec", "target", "name", "facts"),
    [
        ("1.5.0", "linux-x86_64", "libtorch-shared-with-deps-1.5.0+cpu", {"cxx11": False, "standard": 14}),
        ("2.5.1+cpu.cxx11", "linux-x86_64", "libtorch-cxx11-abi-shared-with-deps-2.5.1+cpu", {}),
        ("2.9.1+cpu.debug", "windows-x86_64", "libtorch-win-shared-with-deps-debug-2.9.1+cpu", {"debug": True}),
    ],
)
def test_zips_of_each_kind(cold, server, spec, target, name, facts):
    write_zip(server.folder / f"libtorch/cpu/{name}.zip", zip_files(spec[:5], system=target.split("-")[0], **facts))
    shown = cold.json("sdk", "install", spec, "--target", target)
    assert (shown["layout"], shown["version"], shown["target"]) == ("zip", spec[:5], target)
    assert (shown["debug"], shown["cxx11_abi"] is False) == ("debug" in facts, "cxx11" in facts)


@pytest.mark.long
def test_a_zip_cut_from_the_real_wheel_builds_a_program(cold, server, folder, cpu_sdk):
    path = server.folder / "libtorch.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("libtorch/build-version", "2.13.0+cpu\n")
        for file in cpu_sdk.glob("*/**/*"):
            archive.write(file, Path("libtorch", file.relative_to(cpu_sdk)))
    write_tree(
        folder, {"main.cpp": '#include <c10/core/Device.h>\nint main() { return c10::Device("cuda:3").index(); }'}
    )
    cold.torchsmith("run", "main.cpp", "--sdk", f"{server.url}/libtorch.zip", status=3)
    cold.torchsmith("run", "main.cpp", "--sdk", f"{server.url}/libtorch.zip", "--offline", status=3)
    assert downloads(server) == ["/libtorch.zip"]
    path.unlink()
    shutil.rmtree(cold.environment["TORCHSMITH_HOME"])


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_dropped_download_goes_on(cold, server, honours_ranges):
    sha256 = hashlib.sha256(publish_zip(server).read_bytes()).hexdigest()
    server.cut_after, server.honours_ranges = [1000, 500], honours_ranges
    cold.torchsmith("sdk", "install", "2.13.0+cpu.zip", "--sha256", sha256)
    assert [asked for _, asked in server.requests] == [None, "bytes=1000-", f"bytes={1500 if honours_ranges else 500}-"]


def test_a_stalled_download_goes_on_and_one_that_never_moves_is_an_error(server, folder, monkeypatch):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.3)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    whole = publish_zip(server).read_bytes()
    server.cut_after, server.stalls = [1000, 500, 0, 0, 0], True
    with pytest.raises(UnreachableError, match="timed out"):
        download.download(f"{server.url}/{ZIP}", folder / "a.zip", Reporter())
    assert not (folder / "a.zip").exists()
    download.download(f"{server.url}/{ZIP}", folder / "a.zip", Reporter())
    assert ((folder / "a.zip").read_bytes(), server.requests[-1][1]) == (whole, "bytes=1500-")


def test_an_index_that_refuses_is_not_said_to_lack_the_build(cold, server):
    server.status = 401
    errors = cold.torchsmith("sdk", "install", "2.13.0", status=1).stderr
    assert "the index answered 401" in errors
    assert "no index offers" not in errors


@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_next_command_resumes_unless_the_file_has_changed(cold, server, is_replaced):
    publish_zip(server)
    server.cut_after = [1000, 0, 0, 0]
    assert "goes on where it stopped" in cold.torchsmith("sdk", "install", f"{server.url}/{ZIP}", status=1).stderr
    assert stored(cold) == []
    if is_replaced:
        publish_zip(server, {"libtorch/include/first.h": "", **zip_files()})
    cold.torchsmith("sdk", "install", f"{server.url}/{ZIP}")
    assert server.requests[-1][1] == "bytes=1000-"
    assert stored(cold) == ["2.13.0+cpu"]


def test_bad_downloads_are_named_and_leave_the_store_as_it_was(cold, server):
    whole = publish_zip(server).read_bytes()
    secret = f"{server.url}/{ZIP}".replace("://", "://me:hunter2@")
    assert (
        f"but {'0' * 64} was expected"
        in cold.torchsmith("sdk", "install", f"{secret}#sha256={'0' * 64}", status=1).stderr
    )
    publish_zip(server).write_bytes(whole[:-300])
    assert "is truncated" in cold.torchsmith("sdk", "install", "2.13.0+cpu.zip", status=1).stderr
    publish_zip(server, zip_files("2.1.0"))
    assert "holds libtorch 2.1.0+cpu" in cold.torchsmith("sdk", "install", "2.13.0+cpu.zip", status=1).stderr
    wheel = publish(server, "2.13.0", indexes=["own"])
    wheel.write_bytes(wheel.read_bytes()[:-300])
    assert "is damaged" in cold.torchsmith("sdk", "install", status=1).stderr
    errors = cold.torchsmith("sdk", "install", f"{secret}.gone", status=1).stderr
    assert "answered 404" in errors
    assert "hunter2" not in errors
    assert stored(cold) == []


def test_a_lock_never_pins_a_private_build_and_follows_the_hash_in_a_url(cold, server, folder):
    cold.torchsmith("sdk", "install", write_zip(folder / "private.zip", {**zip_files(), "libtorch/include/a.h": ""}))
    publish(server, "2.13.0")
    write_tree(folder, {"torchsmith.toml": 'sdk = "2.13.0"'})
    cold.torchsmith("sdk", "install")
    assert ".whl" in (folder / "torchsmith.lock").read_text()
    for version in ("2.1.0", "2.2.0"):
        sha256 = hashlib.sha256(publish_zip(server, zip_files(version)).read_bytes()).hexdigest()
        write_tree(folder, {"torchsmith.toml": f'sdk = "{server.url}/{ZIP}?token=hunter2#sha256={sha256}"'})
        cold.torchsmith("sdk", "install", "--locked", status=1)
        assert cold.json("sdk", "install")["version"] == version
        assert "hunter2" not in (folder / "torchsmith.lock").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["http://[bad"], "could not download"),
        (["~libtorch"], "neither a file nor a version"),
        (["a.zip", "--device", "cuda"], "is a cpu build"),
        (["a.zip", "--target", "macos-arm64"], "not for macos-arm64"),
    ],
)
def test_a_wrong_wish_is_named(cold, server, folder, arguments, cause):
    write_zip(folder / "a.zip", zip_files())
    assert cause in cold.torchsmith("sdk", "install", *arguments, status=1).stderr


def test_rivals_share_one_download(cold, server):
    publish_zip(server)
    rivals = [cold.start("torchsmith", "sdk", "install", "2.13.0+cpu.zip") for _ in range(4)]
    assert len({rival.communicate()[0] for rival in rivals}) == 1
    assert [rival.returncode for rival in rivals] == [0] * 4
    assert len(downloads(server)) == 1


def test_no_network_and_an_empty_store_give_one_error(cold, server, folder):
    write_tree(folder, {"main.cpp": "int main() {}"})
    # Bound but not listening, so connections are refused.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        errors = cold.torchsmith(
            "run", "main.cpp", env={"PIP_INDEX_URL": url, "TORCHSMITH_MIRROR": url}, status=1
        ).stderr
    assert errors.count("error:") == 1
    assert "could not get libtorch 2.13.0+cpu" in errors
    assert "--sdk FILE" in errors


def test_offline_and_dry_run_ask_no_server(cold, server):
    cold.torchsmith("sdk", "install", "--offline", status=1)
    assert "try torch==2.13.0+cpu from" in cold.torchsmith("sdk", "install", "--dry-run").stdout
    assert "is not installed" in cold.torchsmith("sdk", "show", "latest", status=1).stderr
    write_tree(cold.folder, {"main.cpp": "int main() {}"})
    assert "offline" in cold("torchsmith-c++", "main.cpp", env={"TORCHSMITH_OFFLINE": 1}, status=1).stderr
    assert server.requests == []
