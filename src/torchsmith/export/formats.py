"""A Recipe as shell words, JSON, a pkg-config file or a qmake include."""

import re

from torchsmith.export.quoting import refuse, shell_words
from torchsmith.recipe import gnu
from torchsmith.recipe.model import Recipe


def shell(recipe: Recipe, *, cflags: bool, libs: bool) -> str:
    words = [*(gnu.compile_flags(recipe) if cflags else ()), *(gnu.link_flags(recipe) if libs else ())]
    return shell_words(words) + "\n"


def as_json(recipe: Recipe) -> dict[str, object]:
    return {
        "sdk": {"version": recipe.sdk.version, "device": recipe.sdk.device, "root": recipe.sdk.root},
        "target": str(recipe.target),
        "cflags": gnu.compile_flags(recipe),
        "libs": gnu.link_flags(recipe),
        "cxx_standard": recipe.cxx_standard,
        "include_dirs": recipe.include_dirs,
        "defines": recipe.defines,
        "kept_libraries": recipe.kept_libraries,
        "libraries": recipe.libraries,
        "system_libraries": recipe.system_libraries,
        "runtime_dirs": recipe.runtime_dirs,
    }


def pkg_config(recipe: Recipe) -> str:
    def field(words: list[str]) -> str:
        return " ".join(re.sub(r"""([\\\s'"#])""", r"\\\1", refuse(word, r"\$", "pkg-config")) for word in words)

    return (
        f"Name: torch\nDescription: libtorch {recipe.sdk.label}, written by torchsmith\nVersion: {recipe.sdk.version}\n"
        f"Cflags: {field(gnu.compile_flags(recipe))}\nLibs: {field(gnu.link_flags(recipe))}\n"
    )


def qmake(recipe: Recipe) -> str:
    def values(words: list[str]) -> str:
        return " ".join(f'"{refuse(word, _NOT_IN_QMAKE, "qmake")}"' for word in words)

    # qmake puts its own -std last, so the standard must go through CONFIG. It quotes LIBS for the shell, but no flags.
    standard = {14: "c++14", 17: "c++1z", 20: "c++2a"}.get(recipe.cxx_standard, "c++2b")
    flags = values(gnu.compile_flags(recipe)[1:])
    return (
        f"# libtorch {recipe.sdk.label}, written by torchsmith\n"
        f"CONFIG += {standard}\n"
        f"TORCH_CXXFLAGS = {flags}\n"
        "for(flag, TORCH_CXXFLAGS): QMAKE_CXXFLAGS += $$shell_quote($$flag)\n"
        f"LIBS += {values(gnu.link_flags(recipe))}\n"
    )


_NOT_IN_QMAKE = r"""[$#"'\\]"""
