"""What is built: single files, and a project of many."""

import re
from dataclasses import dataclass
from pathlib import Path

_PROGRAMS = Path(__file__).parent / "programs"
_EXPECTED = {
    "tensors": "slope 3, gradient 6",
    "infer": "sum 6",
    "train": "correct 64 of 64",
    "loader": "correct 128 of 128",
    "sequences": "correct 64 of 64",
    "loops": "kinds 65536, steps 200000",
}
SMALL_PROGRAMS = ("tensors", "infer", "train")
LOADER_PROGRAMS = ("loader", "sequences")

# The project's files take turns among these, so that it uses a spread of torch's templates.
_LAYERS = (
    ("torch::nn::Linear layer{8, 8};", "torch::gelu(layer(x))"),
    ("torch::nn::Conv1d layer{torch::nn::Conv1dOptions(1, 1, 3).padding(1)};", "layer(x.unsqueeze(1)).squeeze(1)"),
    ("torch::nn::LayerNorm layer{torch::nn::LayerNormOptions({8})};", "layer(x)"),
    ("torch::nn::GRUCell layer{8, 8};", "layer(x)"),
    ("torch::nn::Sequential layer{torch::nn::Linear(8, 8), torch::nn::ReLU()};", "layer->forward(x)"),
)
_STAGE = """\
#include "stages.h"

namespace {{
struct Stage : torch::nn::Module {{
  Stage() {{ register_module("layer", layer); }}
  torch::Tensor forward(const torch::Tensor& x) {{ return x + {expression}; }}
  {member}
}};
}}  // namespace

torch::Tensor stage_{index}(const torch::Tensor& x, std::ostream& log) {{
  {note}return std::make_shared<Stage>()->forward(x);
}}
"""
_MAIN = """\
#include "stages.h"

#include <iostream>
#include <sstream>

int main() {{
  std::ostringstream log;
  auto x = torch::ones({{4, 8}});
{calls}  std::cout << "finite " << x.isfinite().sum().item<int64_t>() << log.str() << "\\n";
}}
"""


@dataclass(frozen=True)
class Subject:
    name: str
    files: dict[str, str]
    edited: str
    """The file that holds the number that each edit raises and the program prints."""
    expected: str

    @property
    def header(self) -> str:
        return "torch/torch.h" if any("<torch/torch.h>" in text for text in self.files.values()) else "torch/script.h"

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_text(text)

    def edit(self, folder: Path, number: int) -> None:
        text, count = re.subn(r'(edit " << )\d+', rf"\g<1>{number}", self.files[self.edited])
        assert count == 1
        (folder / self.edited).write_text(text)


def program(name: str) -> Subject:
    return Subject(name, {"main.cpp": (_PROGRAMS / f"{name}.cpp").read_text()}, "main.cpp", _EXPECTED[name])


def programs() -> list[Subject]:
    return [program(name) for name in (*SMALL_PROGRAMS, *LOADER_PROGRAMS)]


def empty_like(subject: Subject) -> Subject:
    text = f'#include <{subject.header}>\n#include <iostream>\nint main() {{ std::cout << "empty, edit " << 0; }}\n'
    return Subject("an empty program", {"main.cpp": text}, "main.cpp", "empty")


def project(file_count: int) -> Subject:
    """The edit is in a Sequential stage, the costliest kind."""
    stages = range(file_count - 1)
    edited = min(len(_LAYERS), len(stages)) - 1
    declarations = "".join(f"torch::Tensor stage_{i}(const torch::Tensor& x, std::ostream& log);\n" for i in stages)
    files = {
        "stages.h": f"#pragma once\n\n#include <torch/torch.h>\n\n{declarations}",
        "main.cpp": _MAIN.format(calls="".join(f"  x = stage_{index}(x, log);\n" for index in stages)),
    }
    for index in stages:
        member, expression = _LAYERS[index % len(_LAYERS)]
        note = 'log << ", edit " << 0;\n  ' if index == edited else ""
        files[f"stage_{index}.cpp"] = _STAGE.format(index=index, member=member, expression=expression, note=note)
    return Subject(f"project of {file_count} files", files, f"stage_{edited}.cpp", "finite 32")
