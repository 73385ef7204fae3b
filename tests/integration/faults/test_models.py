"""Models that real PyTorch wrote, in a real program."""

import shutil
import zipfile

import pytest
from support.faults import assert_sound, checked, explained, links
from support.miniature import write_tree

LOADER = """\
#include <torch/script.h>
int main(int, char** words) {
  auto device = torch::Device(words[2] ? words[2] : "cpu");
  torch::jit::load(words[1]).forward({torch::ones({2, 2}, device)});
}
"""
EXPORT = """\
import torch
library = torch.library.Library("shapes", "DEF")
library.define("twice(Tensor x) -> Tensor")
class Plain(torch.nn.Module):
    def forward(self, x): return x + torch.ones(2, 2, device=x.device)
class Custom(torch.nn.Module):
    def forward(self, x): return torch.ops.shapes.twice(x)
class Recent(torch.nn.Module):
    def forward(self, x): return torch.rms_norm(x, [2])
for name, module in {"plain": Plain(), "custom": Custom(), "recent": Recent()}.items():
    torch.jit.script(module).save(f"{name}.pt")
torch.jit.trace(Plain(), torch.ones(2, 2)).save("traced.pt")
torch.save(torch.nn.Linear(2, 2).state_dict(), "checkpoint.pt")
torch.save({}, "legacy.pt", _use_new_zipfile_serialization=False)
torch.export.save(torch.export.export(Plain(), (torch.ones(2, 2),)), "exported.pt2")
"""
OPERATOR = """\
#include <torch/script.h>
TORCH_LIBRARY(shapes, library) { library.def("twice", [](const at::Tensor& x) { return x * 2; }); }
"""


@pytest.fixture(scope="session")
def made(once, shared, python_with_torch, cpu_sdk):
    def fill(folder):
        write_tree(folder, {"export.py": EXPORT, "load.cpp": LOADER, "shapes.cpp": OPERATOR})
        shared(python_with_torch / "bin/python", "export.py", cwd=folder)
        compiler = ("torchsmith-c++", "-fPIC")
        variables = {"cwd": folder, "env": {"LIBTORCH": cpu_sdk}}
        shared(*compiler, "-c", "load.cpp", **variables)
        # Linking in the same command adds -pthread, which needs compiled headers of its own.
        shared(*compiler, "-c", "shapes.cpp", **variables)
        shared(*compiler, "-shared", "shapes.o", "-o", "libshapes.so", **variables)
        shared("g++", "load.o", "-o", "load", *links(cpu_sdk), cwd=folder)

    return once("models", fill)


@pytest.fixture(autouse=True)
def models(made, folder):
    shutil.copytree(made, folder, dirs_exist_ok=True)


def test_file_path_cwd(shell, folder):
    (folder / "build").mkdir()
    found = explained(shell, "file-path-cwd", "../load", "plain.pt", cwd=folder / "build")
    shell("../load", *found.typed(), cwd=folder / "build")


def test_model_not_torchscript(shell, folder):
    assert "torch.jit.script" in explained(shell, "model-not-torchscript", "./load", "checkpoint.pt").quoted[0]
    shell("./load", "plain.pt")
    assert_sound(shell, "plain.pt")


def test_each_kind_of_model_file_is_told_apart(shell, folder):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    write_tree(folder, {"half.pt": (folder / "plain.pt").read_bytes()[:700], "pointer.pt": pointer, "empty.pt": ""})
    kinds = {"checkpoint.pt": "checkpoint", "legacy.pt": "checkpoint", "exported.pt2": "torch.export"}
    kinds |= {"half.pt": "truncated", "empty.pt": "truncated", "pointer.pt": "Git LFS", "plain.pt": "TorchScript"}
    report = shell.json("check", *kinds, status=1)
    assert all(words in one["type"] for words, one in zip(kinds.values(), report["files"], strict=True))
    assert [one["id"] for one in report["findings"]] == ["model-not-torchscript"] * 6


def test_a_pickle_is_never_loaded(shell, folder):
    with zipfile.ZipFile(folder / "trap.pt", "w") as archive:
        archive.writestr("trap/data.pkl", b"cos\nmkdir\n(S'sprung'\ntR.")
    checked(shell, "model-not-torchscript", "trap.pt")
    assert not (folder / "sprung").exists()


def test_custom_ops_unregistered(shell, cpu_sdk):
    assert "shapes::twice" in checked(shell, "custom-ops-unregistered", "custom.pt", "load").text
    found = explained(shell, "custom-ops-unregistered", "./load", "custom.pt")
    shell("g++", "load.o", "-o", "load", *links(cpu_sdk), *found.typed())
    shell("./load", "custom.pt")
    assert_sound(shell, "custom.pt", "load")


@pytest.mark.long
def test_model_newer_than_runtime(shell, folder, debian_sdk):
    write_tree(
        folder,
        {
            "old.cpp": "#include <torch/csrc/jit/serialization/import.h>\nint main(int,"
            " char** words) { torch::jit::load(words[1]); }\n"
        },
    )
    shell("g++", "old.cpp", "-o", "old", "-ltorch_cpu", "-lc10")
    assert "aten::rms_norm" in checked(shell, "model-newer-than-runtime", "recent.pt", "--sdk", debian_sdk).text
    found = explained(shell, "model-newer-than-runtime", "./old", "recent.pt")
    assert_sound(shell, "recent.pt", *found.typed())
    shell.torchsmith("run", "load.cpp", *found.typed(), "--", "recent.pt")


def test_model_device_baked(shell):
    """The device `meta` takes the place of a GPU."""
    found = explained(shell, "model-device-baked", "./load", "traced.pt", "meta")
    assert found.quoted[0] == "torch.jit.script"
    shell("./load", "plain.pt", "meta")


def test_a_cpu_sdk_is_told_from_a_dropped_backend(shell):
    explained(shell, "cpu-only-sdk", "./load", "plain.pt", "cuda")


def test_run_explains_an_exception_under_the_programs_own_output(shell):
    output = shell.torchsmith("run", "load.cpp", "--", "checkpoint.pt", status=-6).stderr
    assert output.index("what():") < output.index("error[model-not-torchscript, proven]")
    quiet = shell.torchsmith("run", "load.cpp", "--", "checkpoint.pt", status=-6, env={"TORCHSMITH_EXPLAIN": 0})
    assert "proven" not in quiet.stderr
