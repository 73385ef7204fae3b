"""The archives of bundles, and the names of images."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchsmith.bundle.archives import Member, holds_a_bundle, write_archive
from torchsmith.bundle.image import name_of


@given(st.text(st.characters(exclude_characters="/\\"), max_size=30))
def test_any_file_gives_an_image_a_name_that_docker_takes(stem):
    assert re.fullmatch(r"[a-z0-9]+([._-][a-z0-9]+)*", name_of(Path(f"{stem}.oci.tar")))


def test_an_image_is_called_as_its_file():
    assert [name_of(Path(name)) for name in ("app.oci.tar", "My App_v1.2.OCI.tar")] == ["app", "my-app_v1.2"]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar.zst", "a.oci.tar", "a.zip"])
def test_only_an_archive_that_starts_with_a_manifest_is_a_bundle(tmp_path, name):
    path, answers = tmp_path / name, []
    for first in ("notes.txt", "app/torchsmith-bundle.json"):
        with path.open("wb") as stream:
            write_archive([Member(first, b"{}")], stream, as_zip=name.endswith(".zip"), name=name)
        answers.append(holds_a_bundle(path))
    path.write_bytes(path.read_bytes()[:20])
    assert [*answers, holds_a_bundle(path)] == [False, True, False]
