"""conda-forge's packages, got with micromamba and then offered to torchsmith on loopback."""

import shutil

from support.commands import need
from torchsmith.toolchain.parts import CONDA_FORGE, packages_of_parts


def download_parts(shell, folder, *names):
    """Lays them out in `folder` as on conda-forge's server."""
    need("micromamba")
    paths = {path for name in names for path in packages_of_parts()[name]}
    scratch = folder / "scratch"
    for number, path in enumerate(sorted(paths)):
        create = ("micromamba", "create", "--yes", "--quiet", "--download-only", f"--prefix={scratch / str(number)}")
        shell(*create, f"{CONDA_FORGE}/{path}", env={"CONDA_PKGS_DIRS": scratch / "packages"})
        (folder / path).parent.mkdir(exist_ok=True)
        next(scratch.rglob(path.partition("/")[2])).rename(folder / path)
        shutil.rmtree(scratch)
