"""On Debian's PyTorch 2.6.0."""

import json
import re
import shutil

import pytest
from support.commands import need
from support.daemons import distccd, redis, wait_until

DEVICE_TEST = "c10/test/core/Device_test.cpp"


def test_c10_builds_on_two_workers_of_which_one_dies_and_its_test_passes(builder, checkout):
    need("distcc", "distccd")
    assert builder.torchsmith("source", "setup", "pytorch").stdout == f"{checkout}\n"
    log = checkout / "build-torchsmith/minimal/torchsmith/distcc.log"
    with distccd() as lasting, distccd() as dying:
        workers = ("--workers", f"{lasting.address}/1", f"{dying.address}/1")
        build = builder.start("torchsmith", "source", "build", "c10", "-j1", "--json", *workers, cwd=checkout)
        done_there = f"on {dying.address}/1 completed ok"
        wait_until(lambda: build.poll() is not None or (log.exists() and log.read_text().count(done_there) >= 3))
        dying.kill()
        stdout, stderr = build.communicate()
    assert build.returncode == 0, stderr
    report = json.loads(stdout)
    assert report["checkout"] == {"root": str(checkout), "version": "2.6.0", "kind": "distribution tree"}
    compiled = report["built"]["tally"]["by_worker"]
    assert compiled[lasting.address] > compiled[dying.address] >= 3
    assert report["fallbacks"] == []

    result = builder.torchsmith("source", "test", DEVICE_TEST, "--filter", "DeviceTest.*", cwd=checkout)
    assert "[  PASSED  ]" in result.stdout and "configuring" not in result.stderr
    assert not (checkout / "build-torchsmith/minimal/aten/src/ATen/Functions.h").exists()
    assert "nothing to build" in builder.torchsmith("source", "build", "c10", cwd=checkout).stderr

    # Here, since a second build of c10 would take as long again.
    report = builder.json("source", "build", "c10", "--debug-info", "c10/core/Device.cpp", cwd=checkout)
    assert (report["built"]["steps"], report["configured_because"]) == (2, None)
    stop = ("--debug", "-x", "break parse_type", "-x", "run")
    assert re.search(
        r"at .*c10/core/Device.cpp:\d+", builder.torchsmith("source", "test", DEVICE_TEST, *stop, cwd=checkout).stdout
    )


def test_the_device_test_cross_builds_with_the_new_abi(builder, checkout, debian_for, conda_mirror, generator_python):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    builder.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    options = ("--profile=minimal", "--target=zynqmp", "--sysroot", debian_for("arm64"), "--python", generator_python)
    assert "[  PASSED  ]" in builder.torchsmith("source", "test", DEVICE_TEST, *options, cwd=checkout).stdout
    tree = checkout / "build-torchsmith/minimal-zynqmp"
    assert "AArch64" in builder("readelf", "--file-header", tree / "bin/c10_Device_test").stdout
    assert "c10::Device::str[abi:cxx11]()" in builder("nm", "--dynamic", "--demangle", tree / "lib/libc10.so").stdout
    assert "-D__NEON__" in (tree / "build.ninja").read_text()


@pytest.mark.long
def test_a_checkout_in_another_folder_takes_all_of_c10_from_redis(builder, pytorch, tmp_path, generator_python):
    need("redis-server")
    with redis() as server:
        for name in ("first", "a second one"):
            options = ("-C", shutil.copytree(pytorch, tmp_path / name, symlinks=True), "--python", generator_python)
            own_cache = {"CCACHE_DIR": tmp_path / f"ccache of {name}"}
            report = builder.json(
                "source", "build", "c10", *options, f"--cache=redis://{server.address}", env=own_cache
            )
    assert report["built"]["tally"]["cached"] == report["built"]["steps"] - 1 > 80


def test_doctor_finds_what_would_fail_an_hour_in(builder, pytorch):
    report = builder.json("doctor", pytorch, status=None)
    assert "needs cmake 3.18, cuda 11.0, gcc 9.3, python 3.9" in report["facts"]["Checkout"]
    (finding,) = [one for one in report["findings"] if one["id"].startswith("src-") and one["id"] != "src-oom"]
    assert finding["id"] == "src-system-library" and "cpuinfo is too old" in finding["summary"]
    assert not (pytorch / "build-torchsmith").exists()


def test_options_are_those_of_this_version(builder, pytorch):
    options = builder.json("source", "options", "-C", pytorch)["options"]
    assert {"USE_GLOG", "USE_GFLAGS", "BUILD_SHARED_LIBS", "SELECTED_OP_LIST"} <= options.keys()
    assert (options["USE_DISTRIBUTED"]["default"], options["USE_DISTRIBUTED"]["is_switch"]) == ("ON", True)
    assert "OpenBLAS" in options["BLAS"]["choices"]
    for wrong, advice in {"USE_OPENCV": "belonged to Caffe2", "USE_DISTRIBUTE": "mean USE_DISTRIBUTED"}.items():
        assert advice in builder.torchsmith("source", "build", "-C", pytorch, "--set", f"{wrong}=1", status=2).stderr


def test_a_python_test_of_the_code_generator_needs_no_build(builder, pytorch, generator_python):
    command = ("source", "test", pytorch / "tools/test/test_utils.py", "--python", generator_python)
    assert "\nOK" in builder.torchsmith(*command, env={"PYTHONDONTWRITEBYTECODE": 1}).stderr
    assert "no test of" in builder.torchsmith(*command, "--filter", "absent", status=1).stderr
    assert not (pytorch / "build-torchsmith").exists()
