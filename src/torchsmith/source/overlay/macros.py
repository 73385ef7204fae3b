"""How an SDK's own files were compiled, as far as its binaries show that."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchsmith.binary.elf import Elf
from torchsmith.binary.raw import mapped
from torchsmith.sdk.model import Sdk
from torchsmith.source.overlay.limits import Refused
from torchsmith.system.files import digest, read_if_present
from torchsmith.system.home import remembered, stamp
from torchsmith.system.target import host_target

# For each instruction set: what /proc/cpuinfo must list, and the compiler's flags.
INSTRUCTION_SETS = {
    "DEFAULT": ("", ""),
    "AVX2": ("avx2 fma", "-mavx2 -mfma -mf16c"),
    "AVX512": ("avx512vl avx512bw avx512dq fma", "-mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma"),
    "SVE256": ("sve", "-march=armv8.2-a+sve -msve-vector-bits=256 -DCPU_CAPABILITY_SVE"),
}
CHOICE_OF_KERNELS = "ATEN_CPU_CAPABILITY"

_ON_EVERY_LINUX = (
    *("HAVE_MALLOC_USABLE_SIZE=1", "HAVE_MMAP=1", "HAVE_SHM_OPEN=1", "HAVE_SHM_UNLINK=1", "_FILE_OFFSET_BITS=64"),
    *("FMT_HEADER_ONLY=1", "ONNX_ML=1", "USE_EXTERNAL_MZCRC"),
)
# Macros that CMake sets for one target, each with a part of a name that only such a build has.
_SHOWN_BY_A_NAME = {
    "BLAS_HAS_SBGEMM": b"\0sbgemm_\0",
    "BUILD_ONEDNN_GRAPH": b"LlgaKernel",
    "HAVE_SVE_CPU_DEFINITION": b"6SVE256E\0",
    "HAVE_ARM_BF16_CPU_DEFINITION": b"6SVE256E\0",
}
# With these, the SDK's other code may hold copies of an exported function.
_AGAINST_REPLACING = re.compile(r"-flto(=\S+)?|-fno-semantic-interposition")
# A checkout says in this file how kernels are compiled. The tables here serve for files outside of one.
_KERNEL_SCRIPT = "cmake/Codegen.cmake"
_KERNEL_FOLDERS = ("ATen/native/cpu", "ATen/native/quantized/cpu/kernels")
_SHAPING_CODE = re.compile(r"-D(?!_FORTIFY|_GLIBCXX_USE)\S+|-fno-(?:math-errno|trapping-math)|-faligned-new")


class BuildFacts(msgspec.Struct, frozen=True):
    flags: tuple[str, ...]
    instruction_sets: tuple[str, ...]
    inlines_exports: bool
    """Unlike GCC, Clang inlines an exported function into the others of its file."""


def facts_of(sdk: Sdk) -> BuildFacts:
    key = digest(sdk.root, sdk.fingerprint, stamp([__file__]))
    return remembered("build-facts", key, BuildFacts, lambda: _read(sdk))


def _read(sdk: Sdk) -> BuildFacts:
    with mapped(sdk.libraries["torch_cpu"]) as data:
        elf = Elf(data)
        names = elf.symbol_names()
        # The text that torch.__config__.show() prints as CXX_FLAGS.
        at = data.find(b"-fvisibility-inlines-hidden")
        recorded = data[data.rfind(b"\0", 0, at) + 1 : data.find(b"\0", at)].decode(errors="replace") if at >= 0 else ""
        has_choice = data.find(CHOICE_OF_KERNELS.encode()) >= 0
        # Version.cpp has the second text, which stripping leaves.
        comments = (elf.content_of(one) for one in elf.sections if elf.name_of(one) == ".comment")
        is_by_clang = any(b"clang version" in text for text in comments) or data.find(b"  - clang \0") >= 0
        own_functions = {one.name for one in elf.definitions(dynamic=True) if one.is_function}
        if own_functions.isdisjoint(elf.relocated_names()):
            raise Refused(f"the SDK in {sdk.root} was linked with -Bsymbolic, so it would never call an overlay")
    if not recorded:
        raise Refused(f"the SDK in {sdk.root} does not record its compiler's flags")
    for flag in filter(_AGAINST_REPLACING.fullmatch, recorded.split()):
        raise Refused(
            f"the SDK in {sdk.root} was compiled with {flag}, so it may have inlined what an overlay replaces"
        )
    include = sdk.include_dirs[0]
    sets = tuple(name for name in INSTRUCTION_SETS if f"{len(name)}{name}E\0".encode() in names) or ("DEFAULT",)
    if len(sets) > 1 and not has_choice:
        raise Refused(f"the SDK in {sdk.root} does not read {CHOICE_OF_KERNELS}, by which torchsmith selects kernels")
    defines = [*_ON_EVERY_LINUX, *(f"HAVE_{name}_CPU_DEFINITION" for name in sets[1:])]
    defines += [macro for macro, sign in _SHOWN_BY_A_NAME.items() if sign in names]
    defines += ["AT_PER_OPERATOR_HEADERS"] if (include / "ATen" / "ops").is_dir() else []
    defines += ["USE_CUDA"] if "cuda" in sdk.devices else []
    config = read_if_present(include / "ATen" / "Config.h")
    defines += ["TH_BLAS_MKL"] if "#define AT_MKL_ENABLED() 1" in config else []
    flags = [*filter(_SHAPING_CODE.fullmatch, recorded.split()), *(f"-D{define}" for define in defines)]
    flags += ["-fopenmp"] if "#define AT_PARALLEL_OPENMP 1" in config else []
    return BuildFacts(tuple(flags), sets, is_by_clang and "-fsemantic-interposition" not in recorded.split())


def kernel_flags(source: Path, sets: Sequence[str], root: Path | None) -> list[list[str]]:
    """For each time that the build compiles a file: once for most, and once for each instruction set for a kernel."""
    script = read_if_present(root / _KERNEL_SCRIPT) if root else ""
    listing = re.search(r"file\(GLOB \w*cpu_kernel_cpp_in\b([^)]*)\)", script)
    folders = re.findall(r"\b(ATen/[\w/]+)/\*\.cpp", listing[1]) if listing else []
    if script and not folders:
        raise Refused(
            f"{_KERNEL_SCRIPT} does not list the kernels' folders in cpu_kernel_cpp_in, as torchsmith expects"
        )
    if not any(source.match(f"{folder}/*") for folder in folders or _KERNEL_FOLDERS):
        return [[]]
    return [[f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}", *_flags_of(name, script)] for name in sets]


def _flags_of(name: str, script: str) -> list[str]:
    if not script:
        return INSTRUCTION_SETS[name][1].split()
    parts = re.split(r'APPEND CPU_CAPABILITY_NAMES "(\w+)"', script)
    code = dict(zip(parts[1::2], parts[2::2], strict=True)).get(name, "")
    # The branches for MSVC, for Clang and for special options come first.
    if not (branches := re.findall(r'APPEND CPU_CAPABILITY_FLAGS "([^"]*)"', code)):
        raise Refused(f"{_KERNEL_SCRIPT} does not give {name}'s flags in CPU_CAPABILITY_FLAGS, as torchsmith expects")
    return [flag for flag in branches[-1].split() if flag.startswith(("-m", "-D"))]


def selectable_sets(sdk: Sdk, facts: BuildFacts) -> tuple[list[str], dict[str, str]]:
    """Those whose kernels will be chosen, and the environment that holds libtorch to them."""
    features = set(read_if_present(Path("/proc/cpuinfo")).split()) if sdk.target == host_target() else set()
    usable = [name for name in facts.instruction_sets if features.issuperset(INSTRUCTION_SETS[name][0].split())]
    named = os.environ.get(CHOICE_OF_KERNELS, "").upper()
    if named in facts.instruction_sets and named not in usable and sdk.target == host_target():
        raise Refused(f"this processor lacks {named}", f"Unset {CHOICE_OF_KERNELS}.")
    named = named if named in facts.instruction_sets else usable[-1]
    # Without a kernel for AVX-512, libtorch takes the one for AVX2. It takes SVE only at a width of 256 bits.
    fallback = {"AVX512": ["AVX2"], "SVE256": ["DEFAULT"]}.get(named, [])
    return [*fallback, named], {CHOICE_OF_KERNELS: named.lower()}
