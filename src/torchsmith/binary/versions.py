"""ELF's version tags, such as GLIBC_2.28 and GLIBCXX_3.4.22."""

import re
from collections.abc import Iterable, Iterator

from torchsmith.binary.loader.model import Loaded, LoadMap


def numbers_of(tag: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", tag.rpartition("_")[2]))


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
