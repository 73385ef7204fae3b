"""Where a file is cut into its preamble and the rest."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchsmith.accelerate.headers.preamble import preamble_size, split_source
from torchsmith.accelerate.headers.prelude import Declined


@pytest.mark.parametrize(
    "marked",
    [
        "#define ONLY\n#include <a>\n|\n#define LATER\nint x;\n#include <b>\n",
        "/* Licence\n#include <no>\n*/\n  # include <a> // why\n|// About x\nint x;\n",
        "#ifndef PER_OPERATOR\n#include <a>\n#else\n#include <b>\n#endif\n|namespace at {}\n",
        "#include <a>\n|#if MKL\n#include <b>\nint x;\n#endif\n",
        "#include <a> /* one\ntwo */\n|int x;\n",
        '#define OPEN "/*"\n#include <a>\n|int x; /* */\n#include <b>\n',
        "#include <a> // \\\nint hidden;\n|int x;\n",
        "#include <a>\n|#define F \\ \r\n#include <b>\nint x;\n",
        "#include <a>\n|#pragma pack(1)\n#include <b>\n",
        "#include <a>\n|#define LOG(x) x\n#include <b>\n",
        "#include <a>\n|#line 7\n#include <b>\n",
        "\ufeff#include <a>\r\n|int x;\r\n",
        "|int x;\n#include <a>\n",
        "|#include <a>",
    ],
)
def test_the_preamble_ends_with_the_last_include_above_any_code(marked):
    assert preamble_size(marked.replace("|", "").encode()) == marked.encode().index(b"|")


PIECES = ["#include <a>", "#if A", "#endif", "#define B", "\n", "\r\n", "\\", "/*", "*/", "//", '"', " ", "x"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join).map(str.encode))
def test_any_text_is_cut_between_two_lines_and_keeps_its_numbers(text):
    if preamble_size(text):
        preamble, rest = split_source(text, Path("/a.cpp"))
        marker, _, rest = rest.partition(b"\n")
        assert preamble + rest == text and int(marker.split()[1]) == preamble.count(b"\n") + 1
        assert preamble.endswith(b"\n") and not preamble[:-1].rstrip(b" \r").endswith(b"\\")


def test_a_header_beside_the_file_is_still_the_one_that_is_found(tmp_path):
    (tmp_path / "own.h").touch()
    preamble = split_source(b'#include "own.h"\n#include "other.h"\nint x;\n', tmp_path / "a.cpp").preamble
    assert preamble.decode() == f'#include "{tmp_path / "own.h"}"\n#include "other.h"\n'
    for line in ('#include "own.h"', '#if __has_include("own.h")', "#include NAME"):
        with pytest.raises(Declined, match="folder"):
            split_source(f"#include <a>\nint x;\n{line}\n".encode(), tmp_path / "a.cpp")
