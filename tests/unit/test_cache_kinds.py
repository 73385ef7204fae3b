"""Every kind of cache entry counts towards the limit, and none goes while something needs it."""

import os

from support.commands import snapshot
from support.miniature import write_tree

from torchsmith.system import cache
from torchsmith.system.files import draft_of
from torchsmith.system.home import cache_folder, locked
from torchsmith.system.report import Reporter


def test_kinds_that_the_cache_has_never_heard_of_count_and_go():
    names = ["new-records/a.json", "new-folders/b/deep/data", "builds/project/debug/app", "hashes/.c.json.1234.draft"]
    names.append("index.json")
    root = write_tree(cache_folder(""), dict.fromkeys(names, bytes(1000)))
    for name in names:
        os.utime(root / name, (1e9, 1e9))
    assert sorted((entry.kind, entry.size) for entry in cache.list_entries()) == [
        (kind, 1000) for kind in ("builds", "new-folders", "records", "records", "records")
    ]
    cache.prune(2500)
    # Reading a file would count as using it.
    assert sum(path.is_file() for path in root.rglob("*")) == 2
    cache.prune(0)
    assert not snapshot(root)


def test_what_build_files_name_is_counted_and_kept_but_a_large_tool_goes():
    named = ["tools/1234/clang++", "stubs/ccache-guard.h", "stubs/torch/torch.h"]
    root = write_tree(cache_folder(""), {**dict.fromkeys(named, "text"), "tools/py-spy/bin/py-spy": bytes(2 << 20)})
    dropped, kept = cache.prune(0)
    assert ([entry.path.name for entry in dropped], sum(entry.size for entry in kept)) == (["py-spy"], 12)
    assert set(snapshot(root)) == {root / name for name in named}


def test_a_locked_entry_and_a_draft_that_is_being_written_stay():
    worker, draft = cache_folder("queue") / "worker", draft_of(cache_folder("responses") / "rsp")
    with locked(worker, "", Reporter()):
        write_tree(cache_folder(""), {worker: "text", draft: "text"})
        assert cache.prune(0)[0] == []
    assert [entry.path for entry in cache.prune(0)[0]] == [worker]
