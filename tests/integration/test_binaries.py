"""The readers against LLVM's, the loader model against ld.so, and `check` on programs that are known to work."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest
from support.commands import REPOSITORY, need
from support.faults import THREADS, links
from support.miniature import write_tree
from support.windows import LLVM

from torchsmith.binary.index import SymbolIndex
from torchsmith.binary.library import exported_names, read_binary, read_symbols
from torchsmith.binary.loader.model import surroundings_here
from torchsmith.binary.loader.walk import load_map
from torchsmith.system.errors import DamagedFileError

LIBRARIES = ("liba.so", "libb.so", "libc2.so")
FOLDERS = ("one", "two", "three", "four")
C10_OF = {
    "linux-x86_64": "libc10.so",
    "linux-aarch64": "libc10.so",
    "windows-x86_64": "c10.dll",
    "macos-arm64": "libc10.dylib",
}


@pytest.fixture(params=C10_OF)
def c10(request, installed):
    need(LLVM / "llvm-readobj")
    release = "2.9.1" if request.param == "linux-aarch64" else "2.13.0"
    return installed(release, "--target", request.param) / "lib" / C10_OF[request.param]


def llvm(shell, tool, *arguments):
    return shell(LLVM / f"llvm-{tool}", *arguments).stdout


def test_the_readers_agree_with_llvm_readobj(shell, c10):
    binary, symbols = read_binary(c10), read_symbols(c10)
    needed = llvm(shell, "readobj", "--needed-libs", c10).partition("[")[2].rpartition("]")[0].split()
    assert {*binary.needed, *binary.optional} == set(needed) - {binary.own_name}
    if c10.suffix == ".dll":
        defined = re.findall(r"^  Name: (.+)", llvm(shell, "readobj", "--coff-exports", c10), re.MULTILINE)
        wanted = re.findall(r"Symbol: (\S+) \(", llvm(shell, "readobj", "--coff-imports", c10))
        assert exported_names(c10.with_suffix(".lib")) >= set(defined)
    elif c10.suffix == ".so":
        listing = llvm(shell, "readobj", "--dyn-syms", c10)
        rows = re.findall(r"Name: ([^@\s]+).*?Binding: (\w+).*?Section: (\S+)", listing.partition("}")[2], re.DOTALL)
        defined = [name for name, binding, section in rows if binding != "Local" and section != "Undefined"]
        wanted = [name for name, binding, section in rows if binding == "Global" and section == "Undefined"]
        tags = re.findall(r"Name: ((?:GLIBC|GLIBCXX|CXXABI|GCC)_[\d.]+)$", llvm(shell, "readobj", "-V", c10), re.M)
        assert {tag for own in binary.versions_needed.values() for tag in own} == set(tags)
    else:
        rows = re.findall(r"Name: _?(\S+) .*\n\s+Extern\n\s+Type: (\w+)", llvm(shell, "readobj", "--syms", c10))
        defined = [name for name, kind in rows if kind != "Undef"]
        wanted = [name for name, kind in rows if kind == "Undef"]
    assert len(defined) > 500
    assert {name for name in symbols.defined if not name.startswith("#")} == set(defined)
    assert {one.name for one in symbols.wanted if not one.name.startswith("#")} == set(wanted)


def test_the_index_finds_a_symbol_in_each_spelling(shell, c10, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHSMITH_HOME", str(tmp_path))
    index = SymbolIndex([c10])
    [export] = index.look_up("c10::DeviceTypeName(?)").overloads
    for spelling in (export.mangled, export.text, export.mangled.lower(), export.text.lower()):
        assert index.look_up(spelling).exact == (export,)


def test_a_cut_or_corrupt_binary_is_read_or_refused_and_never_crashes(c10, tmp_path):
    whole, dice, path = c10.read_bytes(), random.Random(5), tmp_path / "copy"
    for length in (0, 3, 40, 100, 700, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(DamagedFileError):
            read_binary(path)
    refused = 0
    for _ in range(150):
        damaged = bytearray(whole)
        for _ in range(12):
            damaged[dice.choice([dice.randrange(4, 1500), -dice.randrange(1, 2500)])] = dice.choice([0, 255, 127])
        path.write_bytes(damaged)
        try:
            read_binary(path), read_symbols(path)
        except DamagedFileError:
            refused += 1
    assert refused


def test_the_loader_model_agrees_with_ld_so(shell, folder):
    """The program needs a, a needs b and b needs c. Each seed scatters copies, and gives each file a search path."""
    write_tree(folder, {"empty.c": "", "main.c": "int main() {}"})
    needs = ["-L.", "-Wl,--no-as-needed,-rpath-link,."]
    for name, needed in zip(reversed(LIBRARIES), ([], ["-lc2"], ["-lb"]), strict=True):
        shell("gcc", "-shared", "empty.c", "-o", name, *needs, *needed)
    shell("gcc", "main.c", "-o", "main", *needs, "-la")
    outcomes = set()
    for seed in range(60):
        dice, root = random.Random(seed), folder / str(seed)
        copies = [(name, root / place) for name in LIBRARIES for place in dice.sample(FOLDERS, dice.randint(1, 3))]
        for name, place in [*copies, ("main", root / "bin")]:
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, place)
            spellings = ["$ORIGIN/../{}", "${{ORIGIN}}/../{}", f"{root}/{{}}"]
            if path := ":".join(dice.choice(spellings).format(one) for one in dice.sample(FOLDERS, dice.randint(0, 3))):
                shell("patchelf", *dice.choice([[], ["--force-rpath"]]), "--set-rpath", path, place / name)
        variables = {"LD_LIBRARY_PATH": ":".join(str(root / one) for one in dice.sample(FOLDERS, dice.randint(0, 2)))}
        traced = shell(root / "bin/main", env={**variables, "LD_TRACE_LOADED_OBJECTS": 1}).stdout
        real = dict(re.findall(r"(\S+) => (.+?)(?: \(0x|$)", traced, re.MULTILINE))
        binary = read_binary(root / "bin/main")
        loads = load_map(binary, surroundings_here(binary.target, variables))
        model = {one.name: one.path.resolve() for one in loads.files[2:]} | {one.name: None for one in loads.missing}
        assert model == {name: None if path == "not found" else Path(path).resolve() for name, path in real.items()}
        outcomes |= {one.reason.split()[0] for one in loads.files[2:]} | {"missing" for _ in loads.missing}
    assert outcomes == {"RPATH", "RUNPATH", "LD_LIBRARY_PATH", "ld.so.cache", "missing"}


def errors_in(shell, *paths, **how):
    findings = shell.json("check", *paths, status=None, **how)["findings"]
    return [one for one in findings if one["severity"] == "error"]


@pytest.mark.long
def test_the_systems_programs_are_sound(shell):
    assert errors_in(shell, *filter(os.path.isfile, Path("/usr/bin").iterdir())) == []


def test_the_wheels_own_programs_and_libraries_are_sound(shell, python_with_torch):
    torch = next(python_with_torch.glob("lib/*/site-packages/torch"))
    libraries = [*torch.glob("lib/*.so"), *torch.glob("*.so")]
    assert errors_in(shell, torch / "bin/test_api", torch / "bin/test_jit", *libraries) == []
    assert errors_in(shell, *torch.glob("test/*"), env={"LD_LIBRARY_PATH": torch / "lib"}) == []


def test_the_examples_and_programs_on_each_sdk_are_sound(shell, folder, conda_sdk, cuda_sdk, debian_sdk):
    write_tree(folder, {"main.cpp": THREADS})
    builds = [(path,) for path in sorted(REPOSITORY.glob("examples/*.cpp"))]
    builds += [("main.cpp", "--sdk", sdk) for sdk in (conda_sdk, cuda_sdk, debian_sdk)]
    programs = [shell.torchsmith("build", *arguments).stdout.strip() for arguments in builds]
    assert shell.json("check", *programs)["findings"] == []


def test_check_draws_the_closure_and_runs_nothing(shell, folder, cpu_sdk):
    trap = '#include <stdio.h>\nstatic auto trap = fopen("sprung", "w");\n'
    write_tree(folder, {"main.cpp": trap + THREADS})
    shell("g++", "main.cpp", *links(cpu_sdk))
    tree = shell.torchsmith("check", "--tree", "a.out").stdout
    assert f"libtorch_cpu.so => {cpu_sdk}/lib/libtorch_cpu.so (RUNPATH of a.out)" in tree
    assert not (folder / "sprung").exists()
