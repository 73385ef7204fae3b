"""The DLLs that must lie beside a Windows program. Windows has no rpath."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchsmith.binary.closure import closure_of
from torchsmith.binary.loader.by_name import opened_by
from torchsmith.binary.loader.system import VC_RUNTIME
from torchsmith.recipe.model import Recipe
from torchsmith.sdk.describe import loaded_file


def dlls_for(programs: Sequence[Path], folders: Sequence[Path]) -> list[Path]:
    """What `programs` import from `folders`, directly or not, and what those DLLs open later."""
    files = closure_of(programs, folders).files
    while later := [path for opener in files for path in opened_by(opener, folders) if path not in files]:
        files = closure_of(dict.fromkeys([*files, *later]), folders).files
    first_of_name = {path.name.lower(): path for path in reversed(files) if path not in programs}
    # A conda environment's copy may be older than the compiler, and would hide the system's.
    return sorted(path for name, path in first_of_name.items() if not VC_RUNTIME.fullmatch(name))


def dlls_for_any_program(recipe: Recipe) -> list[Path]:
    """For a build that torchsmith does not see: all that the Recipe's libraries could need."""
    own = [loaded_file(path) for path in recipe.sdk.libraries.values()]
    for extra in recipe.extras:
        stems = "|".join(re.escape(library.stem) for library in extra.libraries)
        own += [dll for dll in extra.runtime_dir.glob("*.dll") if re.fullmatch(rf"({stems})(64_\d+)?", dll.stem)]
    return sorted({*own, *dlls_for(own, recipe.runtime_dirs)})
