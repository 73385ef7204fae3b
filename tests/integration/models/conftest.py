import shutil
from pathlib import Path

import pytest
from support.commands import Shell

NETS = Path(__file__).parent / "nets.py"
# Two threads that wait for each other take many times as long on a busy machine.
# And Inductor need not compile a probe for each instruction set that this processor names.
QUICK = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
SIZES = ("--dynamic=batch=x.0,ids.0,mask.0", "--dynamic=length=ids.1,mask.1:1..8")


@pytest.fixture(autouse=True)
def nets(shell, folder, python_with_torch, cache):
    shutil.copy(NETS, folder)
    shell.environment |= {"VIRTUAL_ENV": str(python_with_torch), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    # Otherwise the torch of that environment would be the SDK, with compiled headers of its own.
    shell.environment |= {"LIBTORCH": "2.13.0", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def exported(tmp_path_factory, python_with_torch, cache, cpu_sdk):
    """Gives the file that a function of nets.py makes. Each is exported once."""
    folder = tmp_path_factory.mktemp("exported")
    shell = Shell(folder, TORCHSMITH_HOME=cache / "home", TORCHINDUCTOR_CACHE_DIR=cache / "inductor", **QUICK)

    def get(name):
        if not (folder / name).exists():
            function = Path(name).stem
            options = ("--python", python_with_torch / "bin/python", *(SIZES if function == "mixed" else ()))
            shell.json("model", "export", f"{NETS}:{function}", "-o", name, *options)
        return folder / name

    return get
