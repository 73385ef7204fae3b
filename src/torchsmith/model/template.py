"""The files of `new --template infer --model MODEL`."""

import os
import re
from pathlib import Path

from torchsmith.export.quoting import cmake_text
from torchsmith.model.example import Example
from torchsmith.model.facts import Facts
from torchsmith.model.running import CPP_FOLDER, RUNNER_SOURCES
from torchsmith.system.errors import TorchsmithError

_PROJECT = Path(__file__).parent / "project"


def example_to_test(facts: Facts) -> Example:
    if not facts.example:
        raise TorchsmithError(
            f"{facts.path} has no example inputs and outputs, so a test has nothing to compare",
            "Export it with `torchsmith model export`, or leave out --model.",
        )
    if facts.example.compared == "none":
        raise TorchsmithError(
            f"{facts.path} gives other outputs on each call, so a test has nothing to compare",
            "Make its random numbers an input and export it again, or leave out --model.",
        )
    return facts.example


def project_files(facts: Facts, folder: Path) -> dict[str, str]:
    """The project names the model where it lies, so that its test follows a new export."""
    example = example_to_test(facts)
    lines = [f"input {one.name}: {one}" for one in example.inputs]
    lines += [f"output {one.name}: {one}" for one in example.outputs]
    values = {
        "MODEL_PATH_": cmake_text(_seen_from(folder, facts.path)),
        # A backslash or a line break would end the comment elsewhere.
        "MODEL_SIGNATURE_": "\n".join("    //   " + re.sub(r"[^ -\[\]-~]", "?", line) for line in lines),
    }
    sources = sorted({*_PROJECT.iterdir(), *CPP_FOLDER.iterdir()}.difference(RUNNER_SOURCES))
    pattern = re.compile("|".join(values))
    return {one.name: pattern.sub(lambda found: values[found[0]], one.read_text(encoding="utf-8")) for one in sources}


def _seen_from(folder: Path, model: Path) -> str:
    place = model.parent.resolve() / model.name
    try:
        return Path(os.path.relpath(place, folder.resolve())).as_posix()
    except ValueError:
        # On another drive.
        return place.as_posix()
