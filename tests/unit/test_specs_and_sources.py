import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.values import LINUX, WINDOWS

from torchsmith.sdk import spec as specs
from torchsmith.sdk.available import Offer, best_offer
from torchsmith.sdk.gpu import Gpu
from torchsmith.sdk.sources import WheelSource, ZipSource, sources_for
from torchsmith.sdk.spec import SdkSpec, parse_spec, version_key
from torchsmith.system.errors import NotOfferedError, UsageError
from torchsmith.system.target import parse_target
from torchsmith.system.text import without_secrets

OFFERS = [
    Offer(version, device, "pytorch")
    for version, devices in {"2.15.0": "cu132 cpu", "2.14.1": "cu130 cu126 cpu", "2.7.1": "cu128 cu118 cpu"}.items()
    for device in devices.split()
]
versions = st.from_regex(r"[0-9]{1,2}\.[0-9]{1,2}(\.[0-9])?|latest|nightly", fullmatch=True)
devices = st.sampled_from(["cpu", "cuda", "auto", "cu92", "cu130", "rocm6.4", "rocm6.2.4", "xpu"])


@given(st.builds(SdkSpec, versions, devices, st.sampled_from(["", "zip", "cxx11", "debug"])))
def test_a_spec_survives_being_written(spec):
    assert parse_spec(str(spec)) == spec


@given(st.text("0123456789.+cpuda/\\ ", max_size=16))
def test_any_text_is_a_spec_or_a_path_or_refused(text):
    try:
        spec = parse_spec(text)
    except UsageError as error:
        assert text in error.cause
    else:
        assert spec is None or text.startswith(spec.version)


def test_a_version_alone_means_the_cpu():
    assert parse_spec("2.14.1") == SdkSpec("2.14.1", "cpu")
    with pytest.raises(UsageError, match="disagree"):
        parse_spec("2.14.1+cpu", "cuda")


def test_versions_sort_by_number_with_nightlies_first():
    ordered = ["2.9.1", "2.13.0.dev20260101", "2.13.0", "2.13.1"]
    assert [version_key(version) for version in ordered] == sorted(set(map(version_key, ordered)))


@pytest.mark.parametrize(
    ("target", "version"), [("linux-x86_64", "2.5.1"), ("linux-x86_64", "2.13.0"), ("linux-aarch64", "2.11.0")]
)
def test_a_cpu_wish_never_asks_for_a_wheel_that_may_be_cuda(target, version):
    wheels = [one for one in sources_for(SdkSpec(version), parse_target(target)) if isinstance(one, WheelSource)]
    assert [one.requirement for one in wheels] == [f"torch=={version}+cpu"] * 2
    assert [one.index_url for one in wheels] == [None, "https://download.pytorch.org/whl/cpu"]


@pytest.mark.parametrize(
    ("spec", "target", "path"),
    [
        ("1.5.0+cu102.zip", "windows-x86_64", "cu102/libtorch-win-shared-with-deps-1.5.0.zip"),
        ("2.5.1+cpu.zip", "linux-x86_64", "cpu/libtorch-shared-with-deps-2.5.1%2Bcpu.zip"),
        ("2.5.1+cpu.cxx11", "linux-x86_64", "cpu/libtorch-cxx11-abi-shared-with-deps-2.5.1%2Bcpu.zip"),
        ("2.7.1+cpu.zip", "linux-x86_64", "cpu/libtorch-cxx11-abi-shared-with-deps-2.7.1%2Bcpu.zip"),
        ("2.8.0+cu128.cxx11", "linux-x86_64", "cu128/libtorch-shared-with-deps-2.8.0%2Bcu128.zip"),
        ("2.9.1+cpu.debug", "windows-x86_64", "cpu/libtorch-win-shared-with-deps-debug-2.9.1%2Bcpu.zip"),
        ("2.13.0+cpu.zip", "windows-arm64", "cpu/libtorch-win-arm64-shared-with-deps-2.13.0%2Bcpu.zip"),
        ("2.13.0+cpu.zip", "macos-arm64", "cpu/libtorch-macos-arm64-2.13.0.zip"),
    ],
)
def test_zips_have_the_names_of_their_time(spec, target, path):
    last = sources_for(parse_spec(spec), parse_target(target))[-1]
    assert last == ZipSource(f"https://download.pytorch.org/libtorch/{path}")


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        ([], "2.15.0+cpu"),
        ([Gpu((9, 0), 580)], "2.15.0+cu132"),
        ([Gpu((9, 0), 550)], "2.14.1+cu126"),
        ([Gpu((6, 1), 580)], "2.14.1+cu126"),
        ([Gpu((12, 0), 570)], "2.7.1+cu128"),
        ([Gpu((8, 6), 580), Gpu((3, 7), 580)], "2.7.1+cu118"),
    ],
)
def test_auto_picks_the_newest_build_that_the_driver_and_every_gpu_can_run(monkeypatch, gpus, chosen):
    monkeypatch.setattr(specs, "find_gpus", lambda: gpus)
    assert str(best_offer(SdkSpec("latest", "auto"), OFFERS, LINUX)) == chosen


def test_an_unknown_version_lists_near_ones():
    with pytest.raises(NotOfferedError) as caught:
        best_offer(SdkSpec("2.8"), OFFERS, WINDOWS)
    assert caught.value.next_step.startswith("The nearest are 2.7.1+cpu, 2.14.1+cpu")


@pytest.mark.parametrize(
    ("name", "hint"), [("linux-x64", None), ("windows-x86", "Choose"), ("macos-arm46", "macos-arm64")]
)
def test_target_names(name, hint):
    if hint is None:
        assert parse_target(name) == LINUX
    else:
        with pytest.raises(UsageError) as caught:
            parse_target(name)
        assert hint in caught.value.next_step


@given(st.from_regex(r"[a-z][a-z0-9 @/?#:%]{0,12}", fullmatch=True).filter(lambda password: "://" not in password))
def test_no_part_of_a_password_is_left(password):
    text = f"tried https://my name:{password}@example.org/a.zip and http://you:{password}@example.com:81/b.zip (404)"
    assert without_secrets(text) == "tried https://example.org/a.zip and http://example.com:81/b.zip (404)"


def test_credentials_never_reach_a_message():
    assert without_secrets("at https://me:p@ss@example.org/a.zip?token=1 now") == "at https://example.org/a.zip now"
    assert without_secrets("https://me:a/b?c@example.org/a.zip") == "https://example.org/a.zip"
    assert without_secrets(address := "https://example.org:8080/torch@2/a.zip") == address
