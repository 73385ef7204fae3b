"""Writes the script that goes before each compile of a tree."""

import os
import re
import shlex
import sys
from pathlib import Path

from torchsmith.accelerate.headers.choice import has_prebuilt_code
from torchsmith.accelerate.headers.overloads import library_prefixes
from torchsmith.project.profiles import Profile
from torchsmith.source.building import outline
from torchsmith.source.building.debug_files import launcher_cases
from torchsmith.source.building.tree import Tree
from torchsmith.system.files import write_if_changed
from torchsmith.system.home import save_record
from torchsmith.toolchain.bundled import lld_for
from torchsmith.toolchain.compiler import Compiler

OUTLINE = "--outline"
"""The script's first argument. It is part of Ninja's commands, since an outline and its users must change together."""


def takes_outlines(profile: Profile, compiler: Compiler) -> bool:
    # Prebuilt code has the lines that a sanitizer's report needs, but no variables for a debugger.
    is_for_a_debugger = profile.debug_info and not profile.sanitize
    is_unoptimised = profile.optimise not in ("speed", "size")
    is_gcc = compiler.family == "gcc" and os.name != "nt"
    return is_gcc and is_unoptimised and not is_for_a_debugger and has_prebuilt_code(compiler)


def write_launcher(tree: Tree, compiler: Compiler, cache_tool: str) -> None:
    record = tree.own / "outline.json"
    if takes_outlines(tree.profile, compiler) and (lld := lld_for(compiler)):
        own = tuple(f"{folder.resolve()}/" for folder in (tree.checkout.root, tree.folder))
        libraries = library_prefixes(own, compiler.include_dirs)
        save_record(record, outline.Tools((cache_tool,) if cache_tool else (), lld, libraries))
    parts = {
        "@LAUNCHER@": shlex.quote(cache_tool),
        "@OUTLINE@": shlex.join([sys.executable, "-P", "-m", outline.__name__, str(record)]),
        "@DEBUG_FILES@": launcher_cases(tree),
    }
    script = re.sub("|".join(parts), lambda found: parts[found[0]], Path(__file__).with_name("launch.sh").read_text())
    write_if_changed(tree.own / "launch", script, executable=True)
