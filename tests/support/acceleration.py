"""How torchsmith says that it compiled a file."""

import re

from support.miniature import write_tree

MODULE, MODULE_WITH_CODE = "module", "module with prebuilt code"
HEADER, OUTLINE = "precompiled header", "outline with prebuilt code"
FASTEST = {"bundled": MODULE_WITH_CODE, "g++": OUTLINE}


def fast_compiles(result):
    """How many commands of a verbose build load compiled headers."""
    text = result.stdout + result.stderr
    return len(re.findall(r"(-fmodule-file=|-include '?[^\n]*/headers\.h\b).* -c ", text))


def build(shell, text, *options, name="main.cpp"):
    """Builds `app`, and gives the format of the headers. It is empty for a file that was compiled without any."""
    write_tree(shell.folder, {name: text})
    steps = shell.json("build", name, "-o", "app", "--timings", *options)["timings"]["steps"]
    return next(step["how"] for step in steps if step["name"] == f"Compiling {name}")


def build_finished(shell, text, *options, name="main.cpp"):
    """As `build`, but again after the background tasks if the first build left any."""
    how = build(shell, text, *options, name=name)
    if not shell.json("cache", "info")["follow_up"]["waiting"]:
        return how
    shell.torchsmith("cache", "finish")
    return build(shell, f"{text}\n", *options, name=name)
