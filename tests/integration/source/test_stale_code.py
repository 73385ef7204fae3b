"""`source try` with edits whose old version the SDK would keep. The SDK is a small one, built from the checkout."""

import os
import re
import shutil

import pytest
from support.commands import need
from support.miniature import sdk_files, under, write_tree, write_wheel
from support.overlay import EDITED, HEADER, MOVED, OTHER, REFUSED, SHOWN, SOUND, SOURCE, SPARE
from support.server import serving


@pytest.mark.parametrize("edit", REFUSED)
def test_an_edit_whose_old_version_would_stay_in_use_is_refused(tried, edit):
    texts, reason = REFUSED[edit]
    refusal = tried(*texts, status=1).stderr
    assert re.search(reason, refusal) and EDITED in refusal and "torchsmith source build" in refusal


@pytest.mark.parametrize("edit", SOUND)
def test_a_sound_edit_gives_the_new_result(tried, edit):
    texts, files = SOUND[edit]
    result = tried(*SHOWN, *texts, files=files)
    assert result.stdout == "211 227" and "still use the old" not in result.stderr


def test_a_variable_of_which_each_version_has_a_copy_is_refused_if_the_new_code_uses_it(tried):
    refusal = r"at::shown of .* its own copy of at::calls, .* the old copy through at::counted"
    assert re.search(refusal, tried("+ 100", "+ calls", status=1).stderr)
    renamed = {MOVED: SOURCE.replace("+ 100", "+ calls")}
    assert re.search(refusal, tried(SOURCE, "", files=renamed, status=1).stderr)


def test_such_a_variable_does_not_matter_to_a_run_that_never_uses_it(tried):
    uncalled = (SPARE, SPARE.replace("return x", "return calls"))
    assert tried(*SHOWN, *uncalled).stdout == "211 227"
    assert "its own copy of at::calls" in tried(*SHOWN, *uncalled, runs=False, status=1).stderr


@pytest.mark.parametrize(
    "how",
    [
        {"options": ["--release"]},
        {"options": ["--compiler", "g++ -O2"]},
        {"options": ["--compiler", "clang++-19"]},
        {"options": ["--target=linux-aarch64"], "compiler": "aarch64-linux-gnu-g++", "machine": 183},
    ],
    ids=["optimised", "optimising compiler", "clang", "aarch64"],
)
def test_other_compilers_and_flags_give_the_same_verdicts(tried, how):
    need("clang++-19")
    assert "still use" not in tried(*SHOWN, *SOUND["new lines"][0], "helper", "aide", "+ 10;", "+ 11;", **how).stderr
    for texts, reason in map(REFUSED.get, ["registration", "its static callee", "called through a pointer"]):
        assert re.search(reason, tried(*texts, **how, status=1).stderr)
    assert "its own copy of at::calls" in tried("+ 100", "+ calls", **how, status=1).stderr


@pytest.mark.parametrize("compiler", ["clang++-19", "g++"])
def test_an_exported_function_that_clang_has_inlined_in_the_sdk_is_not_replaced_in_part(tried, compiler):
    how = {"compiler": "clang++-19", "options": ["--compiler", compiler]}
    assert re.search(r"changes at::hidden\(int\),", tried(*SHOWN, **how, status=1).stderr)
    assert tried("int x) { return x; }", "int x) { return -x; }", **how).stdout == "111 127"


def test_a_stripped_sdk_takes_only_edits_to_what_it_exports(tried, cold, folder):
    tried(*SHOWN)
    cold("strip", folder / "sdk/lib/libtorch_cpu.so")
    assert tried(*SHOWN, *SOUND["new lines"][0]).stdout == "211 227"
    assert re.search(r"stripped, .* its own at::hidden\(int\)", tried("return 2;", "return 3;", status=1).stderr)


def test_an_edit_that_cannot_be_compared_with_the_sdks_version_is_refused(tried, cold, folder, commit_all):
    tried(*SHOWN)
    tree = folder / "tree"
    commit_all(write_tree(tree, {EDITED: f"{SOURCE}#error\n"}))
    cold("git", "tag", "v2.9.0", cwd=tree)
    assert f"the SDK's version of {EDITED} does not compile" in tried(SPARE, "", status=1).stderr

    blob = cold("git", "rev-parse", f"HEAD:{EDITED}", cwd=tree).stdout.strip()
    (tree / ".git/objects" / blob[:2] / blob[2:]).unlink()
    assert "`git diff` failed" in tried(SPARE, "", status=1).stderr
    # git then knows the file without reading it.
    os.utime(tree / EDITED, (1e9, 1e9))
    cold("git", "commit", "--quiet", "--all", "--message=Edit", cwd=tree)
    refusal = cold.torchsmith("source", "try", "--sdk", folder / "sdk", "--compiler=g++", cwd=tree, status=1).stderr
    assert f"git cannot read the SDK's version of {EDITED}" in refusal

    with serving(folder) as server:
        cold.environment |= {"NO_PROXY": "127.0.0.1"}
        cold("git", "remote", "add", "origin", server.url, cwd=tree)
        cold("git", "config", "remote.origin.promisor", "true", cwd=tree)
        for named in ([EDITED], []):
            tried(SPARE, "", options=[*named, "--offline"], status=1)
        assert server.requests == []
        tried(SPARE, "", options=[EDITED], status=1)
        assert server.requests
        cold("git", "remote", "remove", "origin", cwd=tree)

    cold("git", "tag", "--delete", "v2.9.0", cwd=tree)
    (tree / ".git/shallow").write_text(cold("git", "rev-parse", "HEAD", cwd=tree).stdout)
    assert "`git fetch origin tag v2.9.0`" in tried(SPARE, "", status=1).stderr

    shutil.rmtree(tree / ".git")
    assert f"nothing shows what you removed from {EDITED}" in tried(SPARE, "", options=[EDITED], status=1).stderr


def test_a_file_of_ones_own_may_not_redefine_what_the_sdk_keeps_to_itself(tried):
    own = f'#include "{EDITED[:-3]}h"\n'
    own += "namespace at { int helper(int) { return 5; } int shown(int x) { return helper(x); } }"
    assert tried(files={"own.cpp": own}, options=["own.cpp"]).stdout == "5 22"
    refusal = tried(files={"own.cpp": own.replace("helper", "hidden")}, options=["own.cpp"], status=1).stderr
    assert "own.cpp defines at::hidden(int), which the SDK does not export" in refusal


def test_an_sdk_that_may_have_inlined_its_exported_functions_is_refused(tried, cold, folder):
    tried(*SHOWN)
    write_tree(folder / "tree", {"other.cpp": OTHER.replace("-O2", "-flto=auto")})
    cold("g++", "-shared", "-fPIC", "-Iaten/src/ATen", "other.cpp", "-o../sdk/lib/libtorch_cpu.so", cwd=folder / "tree")
    assert "was compiled with -flto=auto" in tried(*SHOWN, status=1).stderr


def test_a_named_file_may_not_include_an_edited_header(tried):
    header = {f"{EDITED[:-3]}h": f"{HEADER}int more();\n"}
    assert "Edited.h is a header" in tried(*SHOWN, files=header, options=[EDITED], status=1).stderr


def test_on_main_it_takes_the_nightly_that_the_checkout_is_based_on(cold, folder, small_sdk, commit_all):
    """Like upstream's, the branch `nightly` has a history of its own, and its subjects name the commits of main."""
    shutil.copytree(small_sdk("g++", 62), folder, dirs_exist_ok=True)
    upstream, clone = folder / "tree", folder / "clone"

    def git(*words, cwd=upstream):
        return cold("git", *words, cwd=cwd).stdout.strip()

    commits, nightlies = [], []
    for day, name in enumerate(["c10/old.h", "c10/base.h", "c10/later.h", "c10/last.h"], 1):
        commits.append(
            commit_all(write_tree(upstream, {"version.txt": "2.15.0a0", name: ""})) and git("rev-parse", "HEAD")
        )
        if name != "c10/later.h":
            subject = f"2026-12-0{day} nightly release ({commits[-1]})"
            nightlies.append(git("commit-tree", *(f"-p{one}" for one in nightlies[-1:]), "-m", subject, "HEAD^{tree}"))
    git("branch", "--move", "main")
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "--single-branch", upstream.as_uri(), clone)

    version = "2.15.0.dev20261202"
    files = sdk_files(version) | {f"lib/{path.name}": path.read_bytes() for path in folder.glob("sdk/lib/*")}
    files["version.py"] = f"__version__ = '{version}+cpu'\ngit_version = '{nightlies[1]}'\n"
    write_wheel(folder / "server/whl/nightly/cpu/torch", "torch", f"{version}+cpu", under("torch", files))
    git("checkout", "-b", "work", commits[2], cwd=clone)
    write_tree(clone, {EDITED: SOURCE.replace(*SHOWN)})
    with serving(folder / "server") as server:
        cold.environment = {name: value for name, value in cold.environment.items() if not name.startswith("PIP_")}
        cold.environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1", "NO_PROXY": "127.0.0.1"}
        cold.environment |= {"PIP_INDEX_URL": f"{server.url}/own", "TORCHSMITH_MIRROR": server.url}

        def attempt(status):
            return cold.torchsmith("source", "try", "--compiler=g++", "--", "main.cpp", cwd=clone, status=status)

        write_tree(clone, {".git/shallow": f"{commits[2]}\n"})
        assert "`DATE nightly release (COMMIT)`" in attempt(1).stderr
        git("branch", "nightly", nightlies[-1])
        assert f"The last nightly was built from {commits[3]}" in attempt(1).stderr
        (clone / ".git/shallow").unlink()
        refusal = attempt(1).stderr
        assert "c10/later.h is a header" in refusal, refusal
        git(*re.search(r"`git (rebase .*?)`", refusal)[1].split(), cwd=clone)
        assert attempt(0).stdout == "211 227"
    assert git("branch", "--all", "--list", "*nightly", cwd=clone) == ""
