"""The DLLs that must lie beside a Windows program. Windows has no rpath."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchsmith.binary.closure import closure_of
from torchsmith.recipe.model import Recipe
from torchsmith.sdk.describe import loaded_file

# No import table names these. Once the DLL on the left is needed, it opens those on the right by name.
_OPENED_BY_NAME = {
    r"torch_cpu": r"mkl_\w+(\.\d+)?",
    r"torch_cuda\w*": r"caffe2_nvrtc|nvrtc.*|nvjitlink.*|cu(solver|sparse|fft|rand|pti|blas).*|cudnn.*|zlibwapi",
    r"cudnn\w*": r"cudnn.*|zlibwapi",
    r"nvinfer\w*": r"nvinfer_builder_resource.*",
}


def dlls_for(programs: Sequence[Path], folders: Sequence[Path]) -> list[Path]:
    """What `programs` import from `folders`, directly or not, and what those DLLs open later."""
    files = closure_of(programs, folders).files
    patterns = [
        opened
        for opener, opened in _OPENED_BY_NAME.items()
        if any(re.fullmatch(opener, path.stem, re.IGNORECASE) for path in files)
    ]
    candidates = (path for folder in folders for path in sorted(folder.glob("*.dll")))
    later = [path for path in candidates if any(re.fullmatch(one, path.stem, re.IGNORECASE) for one in patterns)]
    files = closure_of([*programs, *later], folders).files if later else files
    first_of_name = {path.name.lower(): path for path in reversed(files) if path not in programs}
    return sorted(first_of_name.values())


def dlls_for_any_program(recipe: Recipe) -> list[Path]:
    """For a build that torchsmith does not see: all that the Recipe's libraries could need."""
    own = [loaded_file(path) for path in recipe.sdk.libraries.values()]
    for extra in recipe.extras:
        stems = "|".join(re.escape(library.stem) for library in extra.libraries)
        own += [dll for dll in extra.runtime_dir.glob("*.dll") if re.fullmatch(rf"({stems})(64_\d+)?", dll.stem)]
    return sorted({*own, *dlls_for(own, recipe.runtime_dirs)})
