from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkout import LISTS, write_checkout
from support.miniature import write_tree

from torchsmith.export.quoting import cmake_text
from torchsmith.project.profiles import built_in_profiles, find_profile
from torchsmith.project.settings import find_project
from torchsmith.source.building import ninja
from torchsmith.source.building.compiler_cache import choose_sharing
from torchsmith.source.building.configure import refuse_long_paths
from torchsmith.source.building.fallbacks import find_fallbacks
from torchsmith.source.building.tree import Choices, Request, find_tree
from torchsmith.source.checkout.compilers import refuse_below_floor
from torchsmith.source.checkout.dependencies import refuse_missing, supply_for
from torchsmith.source.checkout.describe import find_checkout, options_in
from torchsmith.source.checkout.options import checked, from_environment
from torchsmith.source.checkout.setup import UPSTREAM, origin_of
from torchsmith.system import memory
from torchsmith.system.cmake_code import Call, calls_in
from torchsmith.system.errors import TorchsmithError
from torchsmith.system.pace import Pace
from torchsmith.system.report import Reporter
from torchsmith.system.target import Target

TEXTS = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), max_size=12)
GAPS = st.sampled_from([" ", "\r\n\t", " # a (comment\n", ' #[[ another "one\n) ]] '])
CALLS = st.builds(Call, st.from_regex(r"[a-z_]{1,8}", fullmatch=True), st.lists(TEXTS, max_size=4).map(tuple))


@pytest.fixture
def checkout(tmp_path):
    return find_checkout(write_checkout(tmp_path / "pytorch") / "c10")


@given(st.lists(CALLS, max_size=4), GAPS)
def test_calls_are_read_back_as_they_were_written(calls, gap):
    text = gap.join(f"{call.name.upper()} ({gap.join(map(cmake_text, call.arguments))}{gap})" for call in calls)
    assert list(calls_in(text)) == calls


@given(st.lists(st.sampled_from([*'()"#\\[]= \n', "option", "set", "CACHE", "BOOL", "if", "DEFINED", "USE_X"])))
def test_broken_code_gives_only_options_with_usable_names(pieces):
    assert all(name.isidentifier() for name in options_in(calls_in("".join(pieces))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_checkout_is_read_however_its_files_were_saved(tmp_path, encoding):
    files = {
        "CMakeLists.txt": LISTS.replace("\n", "\r\n").encode(encoding),
        "version.txt": "2.9.0\r\n".encode(encoding),
    }
    checkout = find_checkout(write_checkout(tmp_path, files))
    assert (checkout.version, checkout.floors) == ("2.9.0", {"cmake": (3, 18), "gcc": (9, 3), "python": (3, 9)})
    assert checkout.options["USE_CUDNN"].needs == "USE_CUDA"
    assert checkout.options["BLAS"].choices == ("Eigen", "MKL", "OpenBLAS")


@pytest.mark.parametrize(
    ("files", "entry", "kind"),
    [
        ({}, "setup.py", "distribution tree"),
        ({"pyproject.toml": "[project]\n", ".gitmodules": " path = a\n"}, "pip", "release tarball"),
        (
            {"pyproject.toml": 'build-backend = "scikit_build_core.build"', ".gitmodules": "path=a", ".git": ""},
            "scikit-build-core",
            "git checkout",
        ),
    ],
)
def test_the_entry_and_the_kind_come_from_the_files(tmp_path, files, entry, kind):
    checkout = find_checkout(write_checkout(tmp_path, files))
    assert (checkout.entry, checkout.kind) == (entry, kind)


def test_a_tool_below_its_floor_is_refused(checkout):
    refuse_below_floor(checkout, "gcc", "9.3", "")
    with pytest.raises(TorchsmithError, match=r"needs gcc 9\.3 or later, not 9\.2\.1"):
        refuse_below_floor(checkout, "gcc", "9.2.1", "")


def test_options_get_cmakes_spelling(checkout, monkeypatch, tmp_path):
    write_tree(tmp_path, {"ops.yaml": ""})
    assert checked({"USE_GLOG": "yes", "BLAS": "mkl", "SELECTED_OP_LIST": "ops.yaml"}, checkout) == {
        "USE_GLOG": "ON",
        "BLAS": "MKL",
        "SELECTED_OP_LIST": (tmp_path / "ops.yaml").as_posix(),
    }
    monkeypatch.setenv("USE_CUDA", "0")
    monkeypatch.setenv("BUILD_NUMBER", "7")
    assert from_environment(checkout) == {"USE_CUDA": "OFF"}


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("USE_CUDAA", "1", "Did you mean USE_CUDA"),
        ("USE_FFMPEG", "1", "Caffe2"),
        ("USE_GLOG", "maybe", "on or off"),
        ("BLAS", "Best", "Eigen, MKL, OpenBLAS"),
        ("DEBUG", "1", "--profile debug"),
        ("SELECTED_OP_LIST", "absent.yaml", "no file"),
    ],
)
def test_a_wrong_option_is_refused_with_the_next_step(checkout, name, value, said):
    with pytest.raises(TorchsmithError) as refusal:
        checked({name: value}, checkout)
    assert said in f"{refusal.value} {refusal.value.next_step}"


def test_a_blas_that_was_not_found_is_a_fallback(checkout):
    (fallback,) = find_fallbacks({"BLAS": "MKL"}, {"BLAS_INFO": "open"}, checkout.options, "MKL could not be found")
    assert (fallback.asked, fallback.chosen) == ("MKL", "open")
    assert not list(find_fallbacks({"BLAS": "OpenBLAS"}, {"BLAS_INFO": "open"}, checkout.options, ""))


def test_a_library_comes_from_the_tree_or_the_system_or_is_named_as_missing(tmp_path):
    lists = f'{LISTS}option(USE_SYSTEM_SLEEF "" OFF)\noption(USE_KINETO "" ON)\nset(a sleef fmt cpuinfo)\n'
    checkout = find_checkout(write_checkout(tmp_path / "tree", {"CMakeLists.txt": lists, "third_party/fmt/a": ""}))
    supply = supply_for(checkout, {}, {}, [write_tree(tmp_path / "include", {"sleef.h": ""})])
    assert supply.options == {"USE_SYSTEM_SLEEF": "ON", "USE_KINETO": "OFF"}
    with pytest.raises(TorchsmithError, match="has cpuinfo") as refusal:
        refuse_missing(supply, Target("linux", "armv7"))
    assert "libcpuinfo-dev:armhf" in refusal.value.next_step
    assert "kineto" in supply_for(checkout, {}, {"USE_KINETO"}, []).missing


def test_profiles_inherit_and_each_has_its_tree(checkout):
    assert set(built_in_profiles()) == {"minimal", "libtorch", "python", "cuda", "debug", "asan", "embedded", "slim"}
    write_tree(
        checkout.root, {"torchsmith.toml": '[profiles.a]\nlike = "asan"\npch = true\n[profiles.b]\nlike = "b"\n'}
    )
    own = find_project(checkout.root).settings.profiles
    mine = find_profile("a", own)
    assert mine.pch and mine.debug_info and "address" in mine.sanitize and not mine.where_known["USE_CUDA"]
    with pytest.raises(TorchsmithError, match="like itself"):
        find_profile("b", own)
    requests = [Request(checkout.root, **how) for how in ({}, {"release": True}, {"target": "kria"}, {"profile": "a"})]
    assert [find_tree(one).folder.name for one in requests] == ["minimal", "minimal-release", "embedded-kria", "a"]
    with pytest.raises(TorchsmithError, match="is no build tree"):
        find_tree(Request(checkout.root, folder=checkout.root / "c10"))


def test_a_tree_keeps_choices_until_they_are_taken_back():
    kept = Choices(options={"A": "ON", "B": "ON"}, pch=True, glibc="2.28")
    newer = Choices(options={"A": ""}, pch=False, sysroot=Path("root"))
    assert kept.updated(newer) == Choices(options={"B": "ON"}, pch=False, sysroot=Path("root"))


@pytest.mark.parametrize(
    ("limit", "quota", "with_cuda", "jobs"),
    [("max", "max", False, 16), (9 << 30, "max", False, 4), (9 << 30, "max", True, 2), ("max", 250000, False, 3)],
)
def test_the_job_count_follows_the_cgroup(tmp_path, monkeypatch, limit, quota, with_cuda, jobs):
    group = write_tree(tmp_path, {"memory.max": f"{limit}\n", "cpu.max": f"{quota} 100000\n", "memory.stat": "anon 9"})
    monkeypatch.setattr(memory, "_own_groups", lambda: [group])
    monkeypatch.setattr(memory, "_CGROUPS", group)
    monkeypatch.setattr(memory, "usable_memory", lambda: 64 << 30)
    read = memory._number_in
    monkeypatch.setattr(memory, "_number_in", lambda path, text: None if "meminfo" in path.name else read(path, text))
    monkeypatch.setattr(memory.sys, "platform", "linux")
    monkeypatch.setattr(memory.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert ninja.choose_jobs(None, Reporter(), with_cuda=with_cuda) == jobs


def test_the_time_left_ignores_a_burst_of_cached_steps():
    pace = Pace()
    assert pace.seconds_left(0, 0, 1000) is None
    guesses = [pace.seconds_left(second, 500 + second, 1000) for second in range(1, 101)]
    assert guesses[-1] == pytest.approx(400)


@pytest.mark.parametrize("worker", ["-oProxyCommand=x", "host/0", "a;b", "host:port"])
def test_a_bad_worker_is_refused(worker):
    with pytest.raises(TorchsmithError, match="is no worker"):
        choose_sharing(Request(workers=(worker,)))


def test_what_setup_is_given_names_a_tag_a_fork_or_a_folder(tmp_path):
    tag = origin_of("2.13.0", None, None, full_history=False)
    assert (tag.url, tag.ref, tag.is_shallow, tag.folder) == (UPSTREAM, "v2.13.0", True, tmp_path / "pytorch")
    assert not origin_of("git@example.invalid:me/pytorch.git", "my-work", None, full_history=False).is_shallow
    assert origin_of(str(tmp_path), None, None, full_history=False).url is None
    for what, ref in [("pytroch", None), ("ext::sh -c x", None), (None, "--upload-pack=x")]:
        with pytest.raises(TorchsmithError, match="is no"):
            origin_of(what, ref, None, full_history=False)


def test_a_tree_too_deep_for_windows_is_refused():
    source = ["aten/src/ATen/native/" + "x" * 70 + ".cpp"]
    refuse_long_paths(Path("C:/b"), source)
    with pytest.raises(TorchsmithError, match="260 characters"):
        refuse_long_paths(Path("C:/" + "deep/" * 25), source)
