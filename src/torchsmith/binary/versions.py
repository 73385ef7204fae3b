"""ELF's version tags, such as GLIBC_2.28 and GLIBCXX_3.4.22."""

import re
from collections.abc import Iterable, Iterator

from torchsmith.binary.loader.model import Loaded, LoadMap
from torchsmith.binary.model import Binary
from torchsmith.system.text import numbers_in


def numbers_of(tag: str) -> tuple[int, ...]:
    return numbers_in(tag.rpartition("_")[2])


def newest_tag(tags: Iterable[str], prefix: str) -> str:
    """Empty where no tag is `prefix` and a number."""
    return max((tag for tag in tags if re.fullmatch(rf"{prefix}[\d.]+", tag)), key=numbers_of, default="")


def unmet_versions(loads: LoadMap) -> Iterator[tuple[Loaded, Loaded, str]]:
    """Each importer, the library that it gets, and a version that this lacks. One with no versions at all passes."""
    for importer in loads.files:
        for name, tags in importer.binary.versions_needed.items():
            provider = loads.providers.get((importer.path, name))
            if provider and provider.binary.versions_defined:
                yield from ((importer, provider, tag) for tag in tags if tag not in provider.binary.versions_defined)


def glibc_needed(binaries: Iterable[Binary]) -> tuple[int, ...]:
    return numbers_of(newest_tag(tags_needed(binaries), "GLIBC_"))


def tags_needed(binaries: Iterable[Binary]) -> set[str]:
    return {tag for binary in binaries for tags in binary.versions_needed.values() for tag in tags}


def above_floor(loads: LoadMap) -> Iterator[tuple[Loaded, str]]:
    """Each file that needs a newer glibc than a system has of which only that number is known."""
    root = loads.surroundings.system_root
    for loaded in loads.files if loads.surroundings.glibc else ():
        # Red Hat's 2.34 took symbols of 2.35 into its loader, and its libc.so.6 needs them.
        is_glibcs_own = root and loaded.path.is_relative_to(root) and "GLIBC_PRIVATE" in tags_needed([loaded.binary])
        if glibc_needed([loaded.binary]) > loads.surroundings.glibc and not is_glibcs_own:
            yield loaded, newest_tag(tags_needed([loaded.binary]), "GLIBC_")
