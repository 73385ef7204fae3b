"""PyTorch's selective build: its generators write the kernels' registrations again, for the chosen operators alone.

CMake's SELECTED_OP_LIST is not used. It is made for the mobile build, so it drops autograd and the operators' schemas.
"""

import json
import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from torchsmith.build.tracking.ninja_files import read_commands
from torchsmith.export.quoting import ninja_path, ninja_value
from torchsmith.source.building.builder import Builder
from torchsmith.source.checkout.assumptions import Assumption
from torchsmith.source.slim.commands import chained, compiler_command
from torchsmith.system.files import read_if_present, write_if_changed
from torchsmith.toolchain.command import args_of

# The dispatcher does not report the first of these. Which of the others run depends on a tensor's shape and strides.
_ALWAYS = """
    size is_leaf output_nr _version is_complex
    _local_scalar_dense _reshape_alias _to_copy _unsafe_view add add_ addmm alias as_strided as_strided_ bmm cat clone
    contiguous copy_ detach dot empty empty_like empty_strided expand fill_ item mm mul mv narrow permute reshape
    resize_ resolve_conj resolve_neg select slice squeeze squeeze_ t to transpose unsqueeze view zero_ zeros
"""
_OWN_SOURCES = [Path(__file__).with_name(name) for name in ("left_out.cpp", "idle_threads.cpp")]
_SELECTS_KERNELS, _SELECTS_GRADIENTS = "--op_selection_yaml_path", "--operators_yaml_path"
_RULES = """\
rule generate
  command = $args
  description = Selecting operators
  restat = 1
rule compile
  command = $args -MD -MF $out.d -c $in -o $out
  description = Compiling $out
  depfile = $out.d
  deps = gcc
"""


def check_generators(root: Path) -> None:
    has_option = _SELECTS_KERNELS in read_if_present(root / "torchgen" / "gen.py")
    Assumption.SELECTIVE_BUILD.check(has_option, f"torchgen/gen.py has no option {_SELECTS_KERNELS}")


def compile_registrations(builder: Builder, operators: Collection[str]) -> tuple[dict[str, Path], list[Path]]:
    """Returns the replacement for each of the tree's objects that has one, and torchsmith's own objects."""
    tree, commands = builder.tree, read_commands(builder.tree.folder)
    folder, selection = tree.folder / "slim", tree.folder / "slim" / "operators.yaml"
    write_if_changed(selection, _selection({*operators, *(f"aten::{name}" for name in _ALWAYS.split())}))
    compiles = _selective_compiles(commands, read_if_present(tree.own / "selective.txt").splitlines())
    aten = {source: Path("aten", source.name) for source in compiles if source.name.startswith("Register")}
    autograd = {source: Path("autograd/generated", source.name) for source in compiles if source not in aten}
    # Unlike those files in the tree, this generated one is optimised and uses the precompiled header.
    usual = next((output for output in commands if output.endswith("/aten/src/ATen/Functions.cpp.o")), "")
    Assumption.SELECTIVE_BUILD.check(aten and autograd and usual, "torch_cpu has no such files")
    tool, command = compiler_command(commands, usual)
    compiler = shlex.join([*tool, *args_of(command.flags)])

    def generating(sources: Mapping[Path, Path], marks: set[str], *options: str | Path) -> str:
        found = (args for text in commands.values() if " -c " not in text for args in chained(text))
        args = next((args for args in found if marks <= set(map(os.path.basename, args))), [])
        Assumption.SELECTIVE_BUILD.check(args, f"the build does not run {max(marks, key=len)}")
        args = [*(arg for arg in args if "lazy_ts_backend" not in arg), *map(str, options)]
        step = f"cd {shlex.quote(str(tree.checkout.root))} && {shlex.join(args)}"
        outputs, inputs = (" ".join(map(ninja_path, paths)) for paths in (sources.values(), [selection, *sources]))
        return f"build {outputs}: generate {inputs}\n  args = {ninja_value(step)}\n"

    def compiling(source: Path) -> str:
        inputs = f"{ninja_path(source)} | {ninja_path(Path(usual))}"
        return f"build {source.stem}.o: compile {inputs}\n  args = {ninja_value(compiler)}\n"

    places = ("--install_dir", folder / "aten", "--output-dependencies", folder / "aten" / "sources.cmake")
    kernels = (_SELECTS_KERNELS, selection, "--force_schema_registration", *places)
    edges = [generating(aten, {"torchgen.gen", "sources"}, *kernels)]
    if _SELECTS_GRADIENTS in read_if_present(tree.checkout.root / "tools/setup_helpers/generate_code.py"):
        gradients = (_SELECTS_GRADIENTS, selection, "--install_dir", folder, "--subset", "libtorch")
        edges.append(generating(autograd, {"generate_code.py"}, *gradients))
    else:
        # Every operator then keeps its gradient, which only makes the program larger.
        autograd = {source: source for source in autograd}
    edges += map(compiling, [*aten.values(), *autograd.values(), *_OWN_SOURCES])
    write_if_changed(folder / "build.ninja", "".join([_RULES, *edges]))
    builder.run_ninja_in(folder)
    replacements = {old: folder / f"{source.stem}.o" for source, old in compiles.items()}
    return replacements, [folder / f"{source.stem}.o" for source in _OWN_SOURCES]


def _selection(operators: Collection[str]) -> str:
    """JSON is YAML too."""
    entry = dict.fromkeys(["is_root_operator", "is_used_for_training", "include_all_overloads"], True)
    selection = {"include_all_non_op_selectives": True, "operators": dict.fromkeys(sorted(operators), entry)}
    return json.dumps(selection, indent=1)


def _selective_compiles(commands: Mapping[str, str], sources: Collection[str]) -> dict[Path, str]:
    """Each of these sources that the tree compiles, with its object."""
    names = {f"{os.path.basename(source)}.o": Path(source) for source in sources}  # noqa: PTH119
    return {names[name]: output for output in commands if (name := output.rpartition("/")[2]) in names}
