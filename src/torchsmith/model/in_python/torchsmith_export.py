"""What `torchsmith model export` runs in the user's Python, which may be as old as 3.8 and has no torchsmith.

Its argument is a folder with request.json. It writes the model there, with the example's tensors and result.json.
The names of these modules keep them apart from the user's.
"""

from __future__ import annotations

import codecs
import difflib
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torchsmith_capture import Flat, State, load, save_package, save_torchscript
from torchsmith_values import Refusal, bytes_of, copied, difference, leaves, resized, tensors_in, tolerance_for

_RETURN = "Return a module and its example inputs, as in `return model, (torch.randn(1, 3, 224, 224),)`."
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
_MOST_LINES = 12
_FIXES = {
    r"Constraints violated|marked .{1,80} as dynamic": "The model fixes or limits that size. Change --dynamic to suit.",
    r"data.dependent": "Use torch.where or torch.cond there, or write a .pt from torch.jit.script(module).",
    r"InvalidCxxCompiler|No working C\+\+ compiler": "AOTInductor needs a C++ compiler. Install g++, or set CXX.",
    r"Python\.h: No such file": "AOTInductor needs Python's headers. On Debian, run `apt-get install python3-dev`.",
    r"^ModuleNotFoundError": "Install it for this Python, or name another with --python.",
    r"Could not export Python function call": "TorchScript cannot hold a torch.autograd.Function. Write a .pt2.",
}


@contextmanager
def doing(what: str, next_step: str) -> Iterator[None]:
    """An error becomes a Refusal that names the last line of the user's."""
    try:
        yield
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(_NOT_THE_USERS)
        ]
        frames = [one for one in frames if not one.filename.endswith("contextlib.py")]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        message = f"{type(error).__name__}: {error}".strip()
        fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, message)), next_step)
        shown = "\n    ".join([line for line in message.splitlines() if line.strip()][:_MOST_LINES])
        raise Refusal(f"{what} failed{place}:\n    {shown}", f"{fix} -v shows the traceback.") from error


def function_in(file: Path, name: str) -> Any:
    sys.path[:1], sys.argv[:] = [str(file.parent), str(Path.cwd())], [str(file)]
    # A script that is called as a package which it imports must not hide that.
    spec = importlib.util.spec_from_file_location("torchsmith_user" if file.stem in sys.modules else file.stem, file)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    source = file.read_bytes()
    is_wide = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with doing(f"loading {file.name}", "Fix that error."):
        exec(
            compile(source.decode("utf-16") if is_wide else source, str(file), "exec", dont_inherit=True), vars(module)
        )
    found = getattr(module, name, None)
    if found is None:
        own = [key for key, one in vars(module).items() if inspect.isfunction(one) and one.__module__ == spec.name]
        near = difflib.get_close_matches(name, own) or own
        raise Refusal(f"{file.name} has no function {name}", f"It has {', '.join(near)}." if near else _RETURN)
    if not callable(found) or isinstance(found, torch.nn.Module) or inspect.isclass(found):
        what = "a class" if inspect.isclass(found) else kind_of(found)
        raise Refusal(f"{name} in {file.name} is {what}, and not a function", f"Write a function. {_RETURN}")
    return found


def kind_of(value: object) -> str:
    name = type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


def flat_module_of(made: Any, name: str) -> Flat:
    if not (isinstance(made, (tuple, list)) and len(made) in (2, 3)):
        alone = " alone" if isinstance(made, torch.nn.Module) else ""
        raise Refusal(f"{name}() returned {kind_of(made)}{alone}", _RETURN)
    module, given = made[:2]
    if not isinstance(module, torch.nn.Module):
        is_checkpoint = isinstance(module, Mapping)
        fix = "That looks like a checkpoint. Build the module, call load_state_dict on it, and return the module."
        raise Refusal(f"{name}() returned {kind_of(module)} in place of a module", fix if is_checkpoint else _RETURN)
    # What torch.compile returns can be neither traced nor exported.
    module = getattr(module, "_orig_mod", module)
    if len(made) == 3 and not isinstance(made[2], Mapping):
        raise Refusal(
            f"{name}() returned {kind_of(made[2])} in place of keyword inputs", "Put all inputs into a tuple."
        )
    if len(made) == 2 and isinstance(given, Mapping):
        return Flat(module, (), dict(given))
    args = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    return Flat(module, args, dict(made[2]) if len(made) == 3 else {})


class Export:
    def __init__(self, flat: Flat, request: dict[str, Any]) -> None:
        self.flat, self.request = flat, request
        self.notes: list[str] = []
        if any(getattr(one, "training", False) for one in flat.model.modules()):
            self.notes.append("the module was in training mode, and is exported after eval()")
        flat.eval()
        self.state = State(flat)
        self.inputs = self._named_inputs()
        self.ranges: dict[str, list[Any]] = {one["name"]: [one["min"], one["max"]] for one in request["dynamic"]}
        self.sizes: dict[str, int] = {}
        """Of each dynamic dimension, in the example."""
        self.dynamic: dict[str, dict[int, str]] = {name: {} for name in self.inputs}
        for wanted in request["dynamic"]:
            for name, dim in wanted["places"]:
                self._make_dynamic(wanted["name"], name, dim)

    def _named_inputs(self) -> dict[str, torch.Tensor]:
        (args, kwargs), forward = self.flat.arguments, self.flat.model.forward
        if hasattr(forward, "schema"):
            names = [one.name for one in forward.schema.arguments[1:]]
        else:
            names = [key for key, one in inspect.signature(forward).parameters.items() if one.kind < one.VAR_POSITIONAL]
        names += [f"input{index}" for index in range(len(names), len(args))]
        found = [pair for part in (dict(zip(names, args)), kwargs) for pair in leaves(part)]
        if not any(isinstance(leaf, torch.Tensor) for _, leaf in found):
            raise Refusal("the example inputs have no tensor", _RETURN)
        if fixed := [name for name, leaf in found if leaf is not None and not isinstance(leaf, torch.Tensor)]:
            self.notes.append(f"only tensors are inputs, so the model keeps the example's {', '.join(fixed)}")
        return {name: self._storable(f"input {name}", leaf) for name, leaf in found if isinstance(leaf, torch.Tensor)}

    def _storable(self, title: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise Refusal(
                f"the {title} is {kind_of(value)}, and an exported model returns only tensors",
                "Wrap the module in one that leaves it out. For a cache from transformers, pass use_cache=False.",
            )
        if str(value.dtype)[len("torch.") :] not in self.request["dtypes"] or value.layout != torch.strided:
            raise Refusal(f"the {title} is a {value.layout} tensor of {value.dtype}", "Convert it inside the module.")
        return copied(value)

    def _make_dynamic(self, title: str, wanted: str, dim: int) -> None:
        if wanted and wanted not in self.inputs:
            raise Refusal(f"--dynamic names {wanted}, which is no input", f"The inputs are {', '.join(self.inputs)}.")
        names = [name for name, one in self.inputs.items() if wanted in ("", name) and one.dim() > dim]
        if not names:
            raise Refusal(f"{wanted or 'no input'} has {'no' if wanted else 'a'} dimension {dim}", "They count from 0.")
        for name in names:
            size, (low, high) = self.inputs[name].shape[dim], self.ranges[title]
            if self.dynamic[name].setdefault(dim, title) != title:
                raise Refusal(f"--dynamic gives dimension {dim} of {name} two names", "Leave one out.")
            if self.sizes.setdefault(title, size) != size:
                cause = f"{title} is {self.sizes[title]} in one place of the example, and {size} in {name}"
                raise Refusal(cause, f"Name the inputs that share it, as in --dynamic {title}={names[0]}.{dim}.")
            if not low <= size <= (high or size):
                raise Refusal(f"the example has {title} = {size}, which is outside its range", "Change one of them.")

    def inputs_at(self, sizes: Mapping[str, int]) -> list[torch.Tensor]:
        wanted = {**self.sizes, **sizes}
        return [
            resized(one, {dim: wanted[title] for dim, title in self.dynamic[name].items()})
            for name, one in self.inputs.items()
        ]

    def in_python(self, sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        self.state.restore()
        found = [pair for pair in leaves(self.flat.unflattened(*self.inputs_at(sizes))) if pair[1] is not None]
        names = [f"output{name}" if not name or name[0].isdigit() else name for name, _ in found]
        return {name: self._storable(f"output {name}", leaf) for name, (_, leaf) in zip(names, found)}

    def tolerance_for(self, output: torch.Tensor) -> float:
        if self.request["tolerance"] is not None:
            return float(self.request["tolerance"])
        return tolerance_for(output, {one.dtype for one in [*self.flat.parameters(), *self.inputs.values()]})

    def run(self, folder: Path) -> dict[str, Any]:
        with doing("running the module on its example inputs", "Give it inputs of the types and shapes that it takes."):
            outputs = self.in_python({})
            compared = "first" if self.state.restore() else "every"
            again = self.in_python({})
        if not outputs:
            raise Refusal("the module returns no tensor", "Return its result from forward().")
        if any(difference(again[name], one) > self.tolerance_for(one) for name, one in outputs.items()):
            compared = "none"
            self.notes.append("the module gives other outputs on each call, so they cannot be compared with Python's")
        path = str(folder / self.request["model"])
        self._save(path)
        varying = self._check(path, outputs, compare=compared != "none")
        return {
            "example": {
                "inputs": [
                    self._stored(folder / f"input{index}", name, one, self.dynamic[name])
                    for index, (name, one) in enumerate(self.inputs.items())
                ],
                "outputs": [
                    {
                        **self._stored(folder / f"output{index}", name, one, varying[name]),
                        "tolerance": self.tolerance_for(one),
                    }
                    for index, (name, one) in enumerate(outputs.items())
                ],
                "dimensions": [{"name": name, "min": low, "max": high} for name, (low, high) in self.ranges.items()],
                "compared": compared,
                "torch": str(torch.__version__),
            },
            "notes": self.notes,
        }

    def _save(self, path: str) -> None:
        # At a size of 1, torch would fix the dimension, and squeeze() or broadcasting would act otherwise.
        inputs = self.inputs_at({name: max(size, 2) for name, size in self.sizes.items()})
        if path.endswith(".pt2"):
            asked = {name: list(limits) for name, limits in self.ranges.items()}
            with doing("torch.export or AOTInductor", "Change the module there, or try a .pt."):
                save_package(self.flat, inputs, self.state, path, list(self.dynamic.values()), self.ranges)
            narrowed = [name for name in asked if asked[name] != self.ranges[name]]
            self.notes += [f"torch.export found that the model limits the size of {name}" for name in narrowed]
            return
        with doing("tracing", "Change the module there, or try a .pt2."):
            frozen = save_torchscript(self.flat, inputs, self.state, path)
        if frozen:
            self._check_other_values(path, frozen[0])
        for name, limits in self.ranges.items():
            if frozen and limits[1] is None:
                # A branch on a size shows at one end of the range, so the range must have ends.
                limits[1] = max(self._other_sizes(name))
                self.notes.append(
                    f"{frozen[0]} reads a size, which a trace may freeze, so {name} is limited to the sizes that were"
                    f" checked. For more, add a range such as :1..{8 * limits[1]} to its --dynamic"
                )

    def _check_other_values(self, path: str, line: str) -> None:
        """A size can depend on the inputs' values too, as that of x[x > 0] does."""

        def outputs_of(function: Any) -> list[torch.Tensor]:
            torch.manual_seed(0)
            return tensors_in(function([-one if one.is_floating_point() else one for one in self.inputs_at({})]))

        self.state.restore()
        try:
            wanted = list(map(copied, outputs_of(lambda inputs: self.flat(*inputs))))
        except Exception:
            return
        with suppress(RuntimeError, torch.jit.Error):
            got = outputs_of(load(path))
            if len(got) == len(wanted) and all(difference(a, b) <= self.tolerance_for(b) for a, b in zip(got, wanted)):
                return
        raise Refusal(
            f"the trace is wrong for other values than the example's. It froze what {line} reads",
            "Return torch.jit.script(module), or keep that value in a tensor.",
        )

    def _other_sizes(self, name: str) -> list[int]:
        size, (low, high) = self.sizes[name], self.ranges[name]
        ends = [low, high] if self.request["model"].endswith(".pt") and high else [low]
        wanted = {*ends, size - 1, size + 1, 2 * size, 4 * size}
        return sorted(one for one in wanted if one != size and low <= one <= (high or one))

    def _check(self, path: str, outputs: dict[str, torch.Tensor], *, compare: bool) -> dict[str, dict[int, str]]:
        """Runs the saved file on the example and at other sizes. Returns which sizes of each output vary."""
        with doing("loading the exported model", "Try the other format."):
            exported = load(path)
        has_state = self.state.restore()
        varying: dict[str, dict[int, str]] = {name: {} for name in outputs}

        def check(sizes: dict[str, int], wanted: dict[str, torch.Tensor]) -> None:
            where = "".join(f" with {name} = {size}" for name, size in sizes.items()) or " on the example"
            fix = "If that is only rounding, raise --tolerance."
            if sizes:
                fix = (
                    "The export has frozen a size or a branch. Narrow the range of --dynamic, or try the other format."
                )
            with doing(f"running the exported model{where}", fix if sizes else "Try the other format."):
                got = tensors_in((load(path) if has_state else exported)(self.inputs_at(sizes)))
            if [one.shape for one in got] != [one.shape for one in wanted.values()] and (compare or sizes):
                raise Refusal(f"the exported model's outputs have other shapes than Python's{where}", fix)
            for one, (name, other) in zip(got, wanted.items()) if compare else ():
                if (found := difference(one, other)) > (tolerance := self.tolerance_for(other)):
                    raise Refusal(
                        f"the exported {name} differs from Python by {found:.3g}{where}, past {tolerance:g}", fix
                    )

        check({}, outputs)
        for title in self.ranges:
            results = {size: self._if_it_runs({title: size}) for size in self._other_sizes(title)}
            if not any(results.values()):
                cause = f"the module itself fails with {title} = {' or '.join(map(str, results))}"
                raise Refusal(cause, "Leave that dimension out of --dynamic.")
            for size, wanted in results.items():
                if wanted:
                    check({title: size}, wanted)
                for name in wanted.keys() & outputs.keys():
                    for dim, (old, new) in enumerate(zip(outputs[name].shape, wanted[name].shape)):
                        if old != new:
                            follows = (old, new) == (self.sizes[title], size) and varying[name].get(dim, title) == title
                            varying[name][dim] = title if follows else "?"
        return varying

    def _if_it_runs(self, sizes: dict[str, int]) -> dict[str, torch.Tensor]:
        """A module may take only some sizes, such as multiples of 32."""
        try:
            return self.in_python(sizes)
        except Exception:
            return {}

    def _stored(self, file: Path, name: str, tensor: torch.Tensor, dynamic: dict[int, str]) -> dict[str, Any]:
        file.write_bytes(bytes_of(tensor))
        return {
            "name": name,
            "dtype": str(tensor.dtype)[len("torch.") :],
            "shape": list(tensor.shape),
            "device": str(tensor.device),
            "dynamic": [dynamic.get(dim, "") for dim in range(tensor.dim())] if dynamic else [],
        }


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text(encoding="utf-8"))
    name = request["function"]
    try:
        function = function_in(Path(request["file"]), name)
        with doing(f"{name}()", "Fix that error."):
            made = function()
        # From here on they would be about this file's calls, or torch's own.
        for category in () if request["verbose"] else (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        with torch.no_grad(), doing("the export", "Try the other format."):
            result = Export(flat_module_of(made, name), request).run(folder)
    except Refusal as refusal:
        if request["verbose"] and (error := refusal.__cause__):
            traceback.print_exception(type(error), error, error.__traceback__)
        result = {"cause": refusal.args[0], "next_step": refusal.args[1]}
    (folder / "result.json").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
