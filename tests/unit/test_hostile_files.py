"""What once crashed a reader, and files that are too deep or too large."""

from pathlib import Path

import pytest
from support.readers import read
from support.windows import VCXPROJ

from torchsmith.diagnose import sdks

CRASHES = sorted((Path(__file__).parents[1] / "crashes").iterdir())


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    monkeypatch.setattr(sdks, "discover_sdks", lambda _: [])


@pytest.mark.parametrize("path", CRASHES, ids=lambda path: path.name)
def test_a_crash_stays_mended(tmp_path, path):
    assert all(read(path.name.partition("-")[0], path.read_bytes(), tmp_path / "in"))


@pytest.mark.parametrize(
    "text",
    [
        "[" * 50_000 + "]" * 50_000,
        '{"a":' * 50_000 + "1" + "}" * 50_000,
        "a = " + "[" * 50_000 + "]" * 50_000,
        VCXPROJ.replace("<Import ", "<ImportGroup>" * 5000 + "</ImportGroup>" * 5000 + "<Import "),
    ],
    ids=["list", "object", "toml", "xml"],
)
def test_deep_nesting_is_an_error_and_no_crash(tmp_path, text):
    assert len(read("project", text.encode(), tmp_path / "in")) >= 4


def test_a_file_past_the_limit_is_refused_by_its_size(tmp_path):
    causes = read("project", b" " * (17 << 20), tmp_path / "in")
    assert sum("larger than 16 MB" in cause for cause in causes) >= 5
