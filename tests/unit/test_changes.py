"""The one definition of a changed file."""

import os
import sys

import pytest

from torchsmith.system.changes import BELOW, changed_matches, search
from torchsmith.system.files import stamp


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_stamp_sees_a_replacement_of_the_same_size_and_time(tmp_path):
    path, first, second = (tmp_path / name for name in ("a.h", "first", "second"))
    for file in (first, second):
        file.write_text(file.name[0])
        os.utime(file, (1000, 1000))
    stamps = [stamp([path])]
    path.symlink_to(first)
    stamps.append(stamp([path]))
    assert path.read_text() == "f"
    assert stamp([path]) == stamps[-1]
    second.replace(first)
    assert stamp([path]) not in stamps


def test_a_new_folder_is_a_change_only_once_it_has_a_match(tmp_path):
    os.utime(tmp_path, (1000, 1000))
    searches = {str(tmp_path): search(str(tmp_path), frozenset(), ("*.cpp", BELOW))}
    (inner := tmp_path / "runs/1").mkdir(parents=True)
    (inner / "model.pt").touch()
    assert changed_matches(searches) == []
    (inner / "new.cpp").touch()
    assert changed_matches(searches) == [str(inner / "new.cpp")]
