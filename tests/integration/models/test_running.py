"""`model run`, and the project that `new --model` starts, on the real SDK."""

import math
import shutil
import struct
import zipfile

import pytest
from support.miniature import write_npy, write_zip

long = pytest.mark.long


def changed(source, path, **members):
    """A copy in which each named member of the example is changed by a function. None drops the example."""
    with zipfile.ZipFile(source) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if members or "/torchsmith/" not in name}
    for name, change in members.items():
        files[f"model/torchsmith/{name}"] = change(files[f"model/torchsmith/{name}"])
    return write_zip(path, files)


def first_number(letter, change):
    size = struct.calcsize(letter)
    return lambda data: struct.pack(letter, change(*struct.unpack(letter, data[:size]))) + data[size:]


def run(shell, model, *options, status=0):
    return shell.json("model", "run", model, "--runs=3", *options, status=status)


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_model_gives_pythons_outputs(shell, exported, suffix):
    result = run(shell, exported(f"mixed{suffix}"))
    assert result["within_tolerance"] and result["largest_difference"] < 1e-5
    # A NaN and an infinity on both sides are no difference.
    assert result["outputs"][-1]["first_values"] == [None, None, 0]
    latency = result["latency"]
    assert latency["runs"] == 3 and 0 < latency["p50"] <= latency["p90"] <= latency["p99"]
    assert result["peak_memory_bytes"] > 20e6


def test_each_kind_of_difference_fails(shell, folder, exported):
    source = exported("mixed.pt")
    off = changed(source, folder / "off.pt", output0=first_number("<f", lambda number: number + 0.5))
    assert run(shell, off, status=1)["largest_difference"] == pytest.approx(0.5, abs=1e-5)
    assert run(shell, off, "--tolerance=0.6")["within_tolerance"]
    odd = changed(
        source,
        folder / "odd.pt",
        output0=first_number("<f", lambda _: math.nan),
        output1=first_number("<q", lambda number: number + 1),
        output3=first_number("<e", lambda _: math.inf),
        output4=first_number("<H", lambda _: 0),
    )
    result = run(shell, odd, "--tolerance=0.6", status=1)
    assert (result["largest_difference"], result["within_tolerance"]) == (None, False)
    assert [one["difference"]["largest"] for one in result["outputs"]] == [None, 1, 0, None, None]


def test_other_inputs_are_checked_before_a_package_reads_them(shell, folder, exported):
    model = exported("mixed.pt2")
    write_npy(folder / "my ids.npy", "<i8", (2, 2), struct.pack("<4q", 1, 2, 3, 4))
    result = run(shell, model, "--input=2x4", "--input=mask=2x2", "--input=ids=my ids.npy")
    assert ([one["shape"] for one in result["outputs"][:2]], result["within_tolerance"]) == ([[4, 2], [2, 2]], None)
    for given, words in {
        "1x3": "the input x is float32[1, 3], and the model takes float32[batch, 4]",
        "2x4": "the input ids is int64[1, 3], and the model takes int64[batch, length], where batch is already 2",
        "ids=1x9": "where length is at most 8",
    }.items():
        assert words in shell.torchsmith("model", "run", model, f"--input={given}", status=2).stderr


def test_a_model_from_elsewhere_runs_on_the_inputs_that_are_given(shell, folder, exported):
    changed(exported("linear.pt"), folder / "other.pt")
    said = shell.torchsmith("model", "run", "other.pt", status=2).stderr
    assert "no example inputs for its forward(input: Tensor) -> Tensor" in said
    assert (
        "float32[5, 2], starts with" in shell.torchsmith("model", "run", "other.pt", "--input=5x4", "--runs=1").stdout
    )
    assert "(5x3 and 4x2)" in shell.torchsmith("model", "run", "other.pt", "--input=5x3", status=1).stderr


@long
def test_a_package_from_elsewhere_checks_its_own_inputs(shell, folder, exported):
    changed(exported("linear.pt2"), folder / "other.pt2")
    assert run(shell, "other.pt2", "--input=2x4")["outputs"][0]["shape"] == [2, 2]
    assert "unmatched dim value" in shell.torchsmith("model", "run", "other.pt2", "--input=2x3", status=1).stderr


def test_a_model_that_the_sdk_cannot_run_is_refused_before_any_build(cross_shell, folder, exported):
    said = cross_shell.torchsmith("model", "run", exported("mixed.pt2"), "--target", "zynqmp", status=1).stderr
    assert "mixed.pt2 is for linux-x86_64, and the target is linux-aarch64" in said
    on_gpu = {"example.json": lambda text: text.replace(b'"cpu"', b'"cuda:0"')}
    changed(exported("linear.pt"), folder / "gpu.pt", **on_gpu)
    assert "Pass --device cuda" in cross_shell.torchsmith("model", "run", "gpu.pt", status=1).stderr


@long
def test_a_model_runs_in_qemu(cross_shell, exported):
    result = run(cross_shell, exported("mixed.pt"), "--target", "zynqmp")
    assert (result["target"], result["emulated"], result["within_tolerance"]) == ("linux-aarch64", True, True)


@long
def test_a_model_runs_over_ssh(shell, folder, exported, board, tmp_path):
    shutil.copy(exported("linear.pt"), folder / "my modèl.pt")
    assert run(shell, "my modèl.pt", "--on", board)["within_tolerance"]
    assert (
        "takes float32[2, 4]"
        in shell.torchsmith("model", "run", "my modèl.pt", "--input=3", "--on", board, status=2).stderr
    )
    assert list((tmp_path / "board").glob(".torchsmith/*/my modèl.pt"))
    shell.torchsmith("new", "app", "--template", "infer", "--model", "my modèl.pt")
    shell.torchsmith("test", "app", "--release", "--on", board, "--include", "my modèl.pt")


def test_a_project_is_tested_and_bundled_against_python(shell, folder, exported):
    shutil.copy(exported("mixed.pt2"), model := folder / "my $model.pt2")
    shell.torchsmith("new", "app", "--template", "infer", "--model", model.name)
    bundle = ("bundle", "app", "--include", model.name, "--verify", "-o")
    assert "hidden differs from Python by at most" in shell.torchsmith(*bundle, "dist", "--", model.name).stderr
    changed(model, model, output0=first_number("<f", lambda number: number + 2))
    assert "past the tolerance" in shell.torchsmith(*bundle, "wrong", "--", model.name, status=1).stderr
    assert not (folder / "wrong").exists()


@long
def test_the_project_builds_without_torchsmith(shell, folder, exported, cpu_sdk):
    shutil.copy(exported("mixed.pt"), model := folder / "my $model.pt")
    shell.torchsmith("new", "app", "--template", "infer", "--model", model.name)
    shell("cmake", "-Sapp", "-Bbuild", "-GNinja", f"-DCMAKE_PREFIX_PATH={cpu_sdk}")
    shell("cmake", "--build", "build", "--target", "app_test")
    assert "matches_python" in shell("ctest", "--test-dir", "build").stdout
    changed(model, model, output0=first_number("<f", lambda number: number + 2))
    shell("ctest", "--test-dir", "build", status=8)
