"""Each tests/logs/ID.log holds logs of one kind. A line `=== WORDS` starts one, and the finding must hold the words."""

import io
import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import REPOSITORY

from torchsmith.diagnose import reference, sdks
from torchsmith.diagnose.case import Attempt
from torchsmith.diagnose.explain import explain
from torchsmith.diagnose.finding import KINDS
from torchsmith.diagnose.log import excerpt
from torchsmith.diagnose.rules import nvidia

FOLDER = REPOSITORY / "tests/logs"
ALL = [
    (path.stem, words.strip(), text)
    for path in sorted(FOLDER.glob("*.log"))
    for words, text in re.findall(r"^===(.*)\n((?:(?!===).*\n)+)", path.read_text(encoding="utf-8"), re.MULTILINE)
]
LOGS = [log for log in ALL if log[0] != "unrelated"]
FOUND_IN_FILES_ALONE = {
    *("src-generated-edit", "symbol-missing", "symbol-not-exported", "damaged-file"),
    *("tool-missing", "setting-broken", "disk-full"),
}


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def cut_by_a_console(text):
    lines = [*text.splitlines(), *(f"{number} targets " + "were built " * 20 for number in range(2))]
    return "\n".join(line[at : at + 120] for line in lines for at in range(0, len(line) or 1, 120)).encode()


NOISES = {
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "colour": each_line(lambda line: re.sub(r"error|warning|undefined", "\x1b[01;31m\x1b[K\\g<0>\x1b[m\x1b[K", line)),
    "ci": each_line(lambda line: f"2026-01-02T03:04:05.6789012Z {line}"),
    "msbuild": each_line(lambda line: f"  12>{line}"),
    "docker": each_line(lambda line: f"#7 12.34 {line}"),
    "console": cut_by_a_console,
}


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    monkeypatch.setattr(sdks, "discover_sdks", lambda _: [])
    monkeypatch.setattr(nvidia, "find_nvidia", lambda *_: [])


def findings_in(data):
    return explain(io.BytesIO(data), Attempt())


@pytest.mark.parametrize(("kind", "words", "text"), LOGS, ids=[log[0] for log in LOGS])
def test_a_log_alone_gives_one_likely_finding_however_it_was_saved(kind, words, text):
    [finding] = findings_in(text.encode())
    assert (finding.id, finding.confidence) == (kind, "likely")
    assert words in " ".join([finding.summary, finding.fix])
    assert not re.search(r"KMP_DUPLICATE_LIB_OK|export LD_LIBRARY_PATH|https?:", finding.fix)
    for name, noise in NOISES.items():
        assert [(one.id, one.fix) for one in findings_in(noise(text))] == [(kind, finding.fix)], name


@pytest.mark.parametrize(("kind", "words", "text"), LOGS, ids=[log[0] for log in LOGS])
def test_a_failure_is_found_in_the_middle_of_a_long_log(kind, words, text, monkeypatch):
    monkeypatch.setattr(excerpt, "CHUNK_BYTES", 1 << 15)
    filler = "".join(f"[{number}/9000] Building CXX object part{number}.o\n" for number in range(1500))
    assert [one.id for one in findings_in((filler + text + filler).encode())] == [kind]


@pytest.mark.parametrize("text", [text for kind, _, text in ALL if kind == "unrelated"])
def test_other_failures_get_no_finding(text):
    assert findings_in(text.encode()) == []


def test_eighty_errors_with_one_cause_are_one_finding():
    text = "".join(f"main.cpp:(.text+0x{n}): undefined reference to `at::_ops::op{n}::call()'\n" for n in range(80))
    [finding] = findings_in(text.encode())
    assert finding.summary.startswith("80 undefined symbols")


def test_the_fix_is_in_the_words_of_the_build_system():
    error = "/opt/libtorch/include/ATen/ATen.h:4:2: error: #error C++17 or later compatible compiler is required\n"
    endings = {
        "make[2]: *** [CMakeFiles/demo.dir/build.make:76: CMakeFiles/demo.dir/main.cpp.o] Error 1": "TARGET demo",
        "make: *** [Makefile:4: main.o] Error 1": "CXXFLAGS",
        "FAILED: demo.p/main.cpp.o": "cpp_std=c++17",
    }
    for ending, words in endings.items():
        assert words in findings_in(f"{error}{ending}\n".encode())[0].fix


def test_a_message_that_an_editor_wrapped_at_spaces_is_read():
    text = "terminate called after throwing 'c10::Error' what(): PyTorch is not linked with support for cuda devices"
    assert findings_in(textwrap.fill(text, 30).encode())[0].id == "cuda-lib-dropped"


def test_every_kind_has_a_log_and_an_entry_in_the_reference():
    assert set(KINDS) - FOUND_IN_FILES_ALONE == {kind for kind, _, _ in LOGS}
    assert all(consequence in KINDS for kind in KINDS.values() for consequence in kind.explains)
    assert (REPOSITORY / "docs/findings.md").read_text(encoding="utf-8") == reference.page()


@given(st.lists(st.one_of(st.sampled_from([text for _, _, text in ALL]), st.text(max_size=40)), max_size=6), st.data())
def test_pieces_of_logs_never_raise(pieces, data):
    cut = [piece[: data.draw(st.integers(0, len(piece)))] if index % 2 else piece for index, piece in enumerate(pieces)]
    assert all(one.id in KINDS and one.fix for one in findings_in("".join(cut).encode()))


@given(st.binary(max_size=200))
def test_bytes_that_are_no_log_get_no_finding(data):
    assert findings_in(data) == []
