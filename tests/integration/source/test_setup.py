"""With real git. Small repositories stand in for PyTorch's and its submodules', which no registry has."""

import shutil

import pytest
from support.checkout import write_checkout
from support.commands import need
from support.miniature import write_tree

CPUINFO = "third_party/cpuinfo"


@pytest.fixture
def git(builder, tmp_path):
    need("git")
    settings = '[user]\nname = t\nemail = t@example.invalid\n[protocol "file"]\nallow = always\n'
    settings += f'[url "{(tmp_path / "upstream").as_uri()}"]\ninsteadOf = https://github.com/pytorch/pytorch.git\n'
    builder.environment["GIT_CONFIG_GLOBAL"] = str(write_tree(tmp_path, {"gitconfig": settings}) / "gitconfig")
    builder.environment["GIT_ALLOW_PROTOCOL"] = "file"
    return lambda folder, *arguments: builder("git", "-C", folder, *arguments).stdout.strip()


@pytest.fixture
def upstream(git, tmp_path):
    """v2.9.0 and main record different commits of cpuinfo, which has a submodule too."""

    def commit(folder):
        git(folder, "add", ".")
        git(folder, "commit", "--message=Work")

    clog = write_tree(tmp_path / "clog", {"clog.h": ""})
    cpuinfo = write_tree(tmp_path / "cpuinfo", dict.fromkeys(["CMakeLists.txt", "a.c", "b.c", "c.c"], "old\n"))
    root = write_checkout(tmp_path / "upstream")
    for repository, inner, path in [(clog, None, ""), (cpuinfo, clog, "deps/clog"), (root, cpuinfo, CPUINFO)]:
        git(repository, "init", "--initial-branch=main")
        if inner:
            git(repository, "submodule", "add", inner.as_uri(), path)
        commit(repository)
    git(root, "tag", "v2.9.0")
    commit(write_tree(cpuinfo, {"a.c": "new\n"}))
    git(root / CPUINFO, "pull")
    commit(root)
    return root


@pytest.fixture
def setup(builder, upstream, generator_python):
    return lambda *words, **how: builder.torchsmith("source", "setup", *words, "--python", generator_python, **how)


@pytest.fixture
def clone(setup, git, upstream, folder):
    """At the tag, with the whole history."""
    setup(upstream.as_uri(), "--ref", "v2.9.0", "--full-history")
    return folder / "pytorch"


def test_a_tag_is_cloned_with_its_submodules_and_a_second_run_keeps_it(setup, git, folder):
    assert "git -c" in setup("2.9.0", "--dry-run").stdout and not any(folder.iterdir())
    root = folder / "pytorch"
    assert setup("2.9.0").stdout == f"{root}\n"
    assert (root / CPUINFO / "a.c").read_text() == "old\n" and (root / CPUINFO / "deps/clog/clog.h").exists()
    assert git(root, "rev-parse", "--is-shallow-repository") == "true" and git(root, "status", "--porcelain") == ""
    write_tree(root, {"c10/one.cpp": "mine"})
    setup("v2.9.0")
    assert "is not at main" in setup("main", status=1).stderr
    assert (root / "c10/one.cpp").read_text() == "mine"


def test_a_failed_clone_leaves_nothing(setup, folder):
    assert "v9.9.9" in setup("v9.9.9", status=1).stderr
    assert not any(folder.iterdir())


def test_half_empty_submodules_are_found_and_repaired(setup, builder, clone, git):
    module, store = clone / CPUINFO, clone / ".git/modules" / CPUINFO

    def lose_files():
        for path in [*module.glob("*.*"), module / "deps"]:
            if path.name != ".git":
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    damages = [
        lose_files,
        lambda: (lose_files(), (store / "index").unlink()),
        lambda: (lose_files(), shutil.rmtree(store)),
        lambda: shutil.rmtree(module),
        lambda: (module / "deps/clog/clog.h").unlink(),
    ]
    for damage in damages:
        damage()
        assert "Run `torchsmith source setup`" in builder.torchsmith("source", "build", "-C", clone, status=1).stderr
        setup(clone)
        assert git(clone, "status", "--porcelain") == "" and (module / "deps/clog/clog.h").exists()
    lose_files()
    assert "source setup" in builder.torchsmith("doctor", clone, status=1).stdout


def test_a_submodule_follows_the_checkout_unless_it_holds_the_users_work(setup, clone, git):
    module = clone / CPUINFO
    git(clone, "checkout", "origin/main")
    write_tree(module, {"b.c": "mine\n"})
    (module / "c.c").unlink()
    assert "has edits, so it stays" in setup(clone).stderr
    assert (module / "b.c").read_text() == "mine\n" and not (module / "c.c").exists()
    git(module, "stash")
    setup(clone)
    assert (module / "a.c").read_text() == "new\n"

    git(module, "commit", "--allow-empty", "--message=Mine")
    assert "was moved by hand" in setup(clone).stderr
    assert git(module, "log", "-1", "--format=%s") == "Mine"


def test_nightly_leaves_a_checkout_with_edits_as_it_is(builder, git, pytorch, folder):
    """The real script gets as far as its own check. What follows needs PyTorch's server."""
    root = write_checkout(folder, {"tools/nightly.py": (pytorch / "tools/nightly.py").read_bytes()})
    assert "needs git" in builder.torchsmith("source", "setup", "--nightly", status=1).stderr
    for arguments in (["init"], ["add", "."], ["commit", "--message=Start"]):
        git(root, *arguments)
    write_tree(root, {"c10/one.cpp": "mine"})
    assert "clean working tree" in builder.torchsmith("source", "setup", "--nightly", status=1).stderr
    assert (root / "c10/one.cpp").read_text() == "mine"
