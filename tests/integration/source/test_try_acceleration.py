"""`source try` with a file's precompiled preamble gives what it gives without."""

import re
import shutil

import pytest
from support.commands import need
from support.miniature import write_tree
from support.overlay import EDITED, HEADER, MOVED, REFUSED, SHOWN, SOUND, SOURCE

OUTLINE, EVERY_BODY = "uses its preamble's outline with prebuilt code", "uses its preamble's precompiled header"
OWN = "aten/src/ATen/Own.cpp"
INLINE = """\
#pragma once
#include <iostream>
#include <string>
#define API __attribute__((visibility("default")))
namespace at {
struct Tag {};
template <class T> int rank(T) { return 1; }
template <class T> int rank_of(T value) { return rank(value); }
inline int ranked() { return rank_of(Tag{}); }
inline int length(const char* text) { return std::string(text).size(); }
}
"""


def own_file(result, above="", first="#include <ATen/Inline.h>\n"):
    return f"{first}namespace at {{\n{above}\nAPI int shown(int) {{ return {result}; }}\n}}\n"


@pytest.fixture
def prepared(cold, folder, small_sdk, commit_all):
    """Tries a new file over the small SDK, whose header it sets, and finishes the background task."""

    def attempt(text, *options, status=0):
        write_tree(folder / "tree", {OWN: text})
        words = ("source", "try", OWN, "--sdk", folder / "sdk", "--compiler=g++", "-v", *options)
        return cold.torchsmith(*words, "--", folder / "sdk/main", cwd=folder / "tree", status=status)

    def prepare(text, *options, header=INLINE, files=()):
        shutil.copytree(small_sdk("g++", 62), folder, dirs_exist_ok=True)
        commit_all(write_tree(folder, {"sdk/include/ATen/Inline.h": header, **dict(files)}) / "tree")
        assert "not compiled yet" in attempt(text, *options).stderr
        cold.torchsmith("cache", "finish")
        return attempt

    return prepare


def shown(result):
    return int(result.stdout.split()[0])


@pytest.fixture
def outlined(tried, cold, folder, commit_all):
    """Like `tried`. The header is one of the SDK's here, so that its inline functions are prebuilt."""

    def installed(text):
        # A file that defines a template of the header's gets no outline.
        return re.sub(
            r"(?m)^template.* scaled.*\n", "", text.replace('"Edited.h"', "<ATen/Edited.h>\n#include <cstdint>")
        )

    def prepare(*options, **how):
        def attempt(*texts, files=(), status=0):
            source = SOURCE
            for old, new in zip(texts[::2], texts[1::2], strict=True):
                assert old in source
                source = source.replace(old, new)
            files = {name: installed(text) for name, text in dict(files).items()}
            result = tried(SOURCE, installed(source), options=["-v", *options], files=files, status=status, **how)
            (folder / "tree" / MOVED).unlink(missing_ok=True)
            return result

        tried(*SHOWN, options=options, **how)
        write_tree(folder, {"sdk/include/ATen/Edited.h": HEADER, f"tree/{EDITED}": installed(SOURCE)})
        cold("git", "tag", "v2.9.0", cwd=commit_all(folder / "tree"))
        assert OUTLINE not in attempt(*SHOWN).stderr
        cold.torchsmith("cache", "finish")
        return attempt

    return prepare


def test_every_edit_gets_the_same_verdict_with_an_outline(outlined):
    attempt = outlined()
    for texts, reason in (case for name, case in REFUSED.items() if name != "instantiation"):
        said = attempt(*texts, status=1).stderr
        assert OUTLINE in said and re.search(reason, said), said
    for name, (texts, files) in SOUND.items():
        result = attempt(*SHOWN, *texts, files=files)
        assert result.stdout == "211 227" and OUTLINE in result.stderr
        assert (" -MD " in result.stderr) == (name == "new overload"), result.stderr
    assert "its own copy of at::calls" in attempt("+ 100", "+ calls", status=1).stderr
    # The two versions then have different preambles, and only the earlier one's is compiled.
    more = ("namespace at {", "#include <cstdio>\nnamespace at {")
    assert attempt(*SHOWN, *more).stdout == "211 227"
    assert re.search(REFUSED["its text"][1], attempt(*REFUSED["its text"][0], *more, status=1).stderr)


def test_it_serves_a_cross_compiler(outlined):
    need("aarch64-linux-gnu-g++")
    attempt = outlined("--target=linux-aarch64", compiler="aarch64-linux-gnu-g++", machine=183)
    said = attempt(*SHOWN, *SOUND["new lines"][0]).stderr
    assert OUTLINE in said and " -MD " not in said
    assert re.search(REFUSED["its static callee"][1], attempt(*REFUSED["its static callee"][0], status=1).stderr)


def test_the_first_try_starts_the_background_task(tried, cold):
    cold.environment["TORCHSMITH_FOLLOW_UP"] = "1"
    assert "in the background" not in tried(*SHOWN, options=["--no-accelerate"]).stderr
    result = tried(*SHOWN)
    cold.torchsmith("cache", "stop")
    assert result.stdout == "211 227" and "prepares faster rebuilds in the background" in result.stderr


def test_an_edit_takes_effect_and_only_the_edited_file_is_compiled(prepared):
    attempt = prepared(own_file(1))
    result = attempt(own_file('length("four") * 100 + __LINE__'))
    assert shown(result) == 404 and OUTLINE in result.stderr
    assert " -c " not in attempt(own_file('length("four") * 100 + __LINE__')).stderr
    assert OUTLINE not in attempt(own_file(2), "--no-accelerate").stderr


@pytest.mark.parametrize("option", ["--release", "-g", "--sanitize=undefined", "--compiler=g++ -O2"])
def test_a_build_for_speed_or_for_a_debugger_keeps_every_body(prepared, option):
    result = prepared(own_file(1), option)(own_file('length("four")'), option)
    assert shown(result) == 4 and EVERY_BODY in result.stderr


def test_messages_name_the_file_itself_however_it_was_saved(prepared, folder):
    def saved(text):
        return b"\xef\xbb\xbf// Caf\xe9\r\n" + text.replace("\n", "\r\n").encode()

    attempt = prepared(saved(own_file(1)))
    said = attempt(saved(own_file(1, "#warning look"))).stderr
    assert OUTLINE in said and f"{folder / 'tree' / OWN}:4:2: warning: #warning look" in said
    said = attempt(saved(own_file("absent")), status=1).stderr
    assert f"{OWN}:5:29: error:" in said and "does not compile" in said


def test_an_include_that_is_removed_is_missed(prepared):
    attempt = prepared(own_file(1, first="#include <ATen/Inline.h>\n#include <set>\n"))
    assert "does not compile" in attempt(own_file("std::set<int>().size()"), status=1).stderr


def test_a_changed_header_is_read_again(prepared, folder, cold):
    first = '#include <ATen/Inline.h>\n#include "Beside.h"\n'
    beside = {"tree/aten/src/ATen/Beside.h": "inline int beside() { return 10; }\n"}
    attempt = prepared(text := own_file("ranked() + beside()", first=first), files=beside)
    assert shown(result := attempt(text)) == 11 and OUTLINE in result.stderr
    write_tree(folder, {"sdk/include/ATen/Inline.h": INLINE.replace("return 1", "return 2")})
    assert shown(attempt(text)) == 12
    cold.torchsmith("cache", "finish")
    assert shown(result := attempt(text)) == 12 and OUTLINE in result.stderr
    write_tree(folder, {"tree/aten/src/ATen/Beside.h": "inline int beside() { return 20; }\n"})
    assert "Beside.h is a header" in attempt(text, status=1).stderr


def test_a_header_of_the_checkout_must_still_be_the_sdks(prepared, folder):
    attempt = prepared(own_file(1), files={"tree/aten/src/ATen/Inline.h": INLINE})
    # As in a conda environment.
    (folder / "sdk/include/ATen").rename(folder / "elsewhere")
    (folder / "sdk/include/ATen").symlink_to(folder / "elsewhere")
    write_tree(folder, {"tree/aten/src/ATen/Inline.h": f"{INLINE}int more();\n"})
    assert "the header aten/src/ATen/Inline.h is not the SDK's" in attempt(own_file(1), status=1).stderr


NEEDS_EVERY_BODY = {
    "an overload": ("", "int rank(Tag) { return 7; }", "ranked()"),
    "a static variable": ("static int calls; inline int next() { return ++calls; }", "", "(calls = 6, next())"),
    "a static function": (
        "static int late(); inline int early() { return late(); }",
        "int late() { return 7; }",
        "early()",
    ),
    "a template": (
        "template <class T> T late(); inline int early() { return at::late<int>(); }",
        "template <class T> T late() { return 7; }",
        "early()",
    ),
    "a class": (
        "struct Impl; template <class T> void end(T* p) { delete p; } inline void drop(Impl* p) { end(p); }",
        "int ended; struct Impl { ~Impl() { ended = 7; } };",
        "(drop(new Impl), ended)",
    ),
    "start-up code": (
        "inline int runs; __attribute__((constructor)) static void start() { runs += 7; }",
        "",
        "runs",
    ),
}


@pytest.mark.parametrize("case", NEEDS_EVERY_BODY)
def test_a_file_that_prebuilt_code_would_change_gets_a_header_with_every_body(prepared, cold, case):
    declared, above, call = NEEDS_EVERY_BODY[case]
    attempt = prepared(text := own_file(call, above), header=f"{INLINE}namespace at {{ {declared} }}\n")
    assert shown(result := attempt(text)) == 7 and "cannot use an outline" in result.stderr
    cold.torchsmith("cache", "finish")
    assert shown(result := attempt(text)) == 7 and EVERY_BODY in result.stderr


def test_a_second_body_for_an_inline_function_is_an_error(prepared):
    members = (
        "struct S { int in(int, int = 1 << 2) { return 1; } int out(); int own(); }; inline int S::out() { return 1; }"
    )
    attempt = prepared(own_file(1), header=f"{INLINE}namespace at {{ {members} }}\n")
    for second in ("int length(char const*)", "int S::in(int, int)", "int S::out(void)"):
        assert "error: redefinition of" in attempt(own_file(1, f"{second} {{ return 2; }}"), status=1).stderr
    assert OUTLINE in attempt(own_file(1, "int S::own() { return 2; } int ranked(int) { return 2; }")).stderr


@pytest.mark.parametrize("pragma", ["pack(1)", "pack(push, 1)"])
def test_a_pragma_that_a_header_leaves_in_effect_applies(prepared, pragma):
    text = own_file("sizeof(Packed)", "struct Packed { char a; int b; };")
    result = prepared(text, header=f"{INLINE}#pragma {pragma}\n")(text)
    assert shown(result) == 5 and f"its headers leave `#pragma {pragma}` in effect" in result.stderr


@pytest.mark.parametrize("damaged", ["headers.h.gch", "code"])
def test_a_damaged_cache_is_made_again(prepared, cold, tmp_path, damaged):
    attempt = prepared(own_file(1))
    (path,) = tmp_path.glob(f"*/cache-*/headers/*/{damaged}")
    path.write_bytes(bytes(path.stat().st_size))
    for _ in range(2):
        assert shown(attempt(own_file('length("four")'))) == 4
    cold.torchsmith("cache", "finish")
    assert OUTLINE in attempt(own_file('length("four")')).stderr
