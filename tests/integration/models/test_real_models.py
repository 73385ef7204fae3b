"""Published models, and the oldest torch that makes packages. The weights come from huggingface.co."""

import re
import shutil

import pytest
from support.miniature import write_tree
from support.programs import RESNET_18

pytestmark = pytest.mark.long

SOURCES = {
    "resnet18.py": RESNET_18,
    "minilm.py": """\
from transformers import AutoModel, AutoTokenizer

def make():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A model goes from Python to a small program.", "It is short."]
    inputs = AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name), inputs
""",
}
SIZES = {"resnet18": ["--dynamic=batch=0"], "minilm": ["--dynamic=batch=0", "--dynamic=length=1:1..512"]}


@pytest.fixture(scope="session")
def python_with_models(once, conda_create):
    """timm imports torchvision, whose wheel on PyPI needs the CUDA build of torch."""
    packages = ("python=3.11", "pytorch-cpu=2.13", "timm", "transformers")
    return once("conda-models", lambda folder: conda_create(folder, *packages)) / "bin/python"


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
@pytest.mark.parametrize("name", SIZES)
def test_from_python_to_a_verified_bundle_in_three_commands(shell, folder, python_with_models, name, suffix):
    write_tree(folder, SOURCES)
    model = name + suffix
    shell.torchsmith("model", "export", f"{name}.py:make", "-o", model, "--python", python_with_models, *SIZES[name])
    shell.torchsmith("new", "app", "--template", "infer", "--model", model)
    said = shell.torchsmith("bundle", "app", "--include", model, "-o", "dist", "--verify", "--", model).stderr
    differences = re.findall(r"(\w+) differs from Python by at most (\S+),", said)
    print(model, differences)
    assert differences and all(float(number) <= 1e-4 for _, number in differences)
    shutil.rmtree(folder / "dist")


@pytest.mark.parametrize("model", ["mixed.pt", "mixed.pt2"])
def test_torch_2_6_exports_for_its_own_libtorch_and_for_a_newer_one(shell, conda_2_6, model):
    options = ("--python", conda_2_6 / "bin/python", "--dynamic=batch=x.0,ids.0,mask.0")
    needs = shell.json("model", "export", "nets.py:mixed", "-o", model, *options)["needs"]
    assert not needs["executable_stack"] and bool(needs["cpu_features"]) == model.endswith(".pt2")
    for sdk in (conda_2_6, "2.13.0"):
        assert shell.json("model", "run", model, "--runs=1", "--sdk", sdk)["within_tolerance"]
