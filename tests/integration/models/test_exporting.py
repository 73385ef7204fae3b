"""`model export` and `model show`, with the real torch."""

import zipfile

import pytest
from support.miniature import write_tree

long = pytest.mark.long
LOADS_IN_PYTHON = """\
import sys, torch, torch._inductor
path = sys.argv[1]
model = torch.jit.load(path) if path.endswith(".pt") else torch._inductor.aoti_load_package(path)
print(list(model(torch.ones(2, 4)).shape))
"""


def export(shell, function, *options, name="model.pt", status=0):
    return shell.torchsmith("model", "export", f"nets.py:{function}", "-o", name, *options, status=status).stderr


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_the_signature_is_flat_and_named(shell, exported, suffix):
    shown = shell.json("model", "show", exported(f"mixed{suffix}"))
    assert [(one["name"], one["dtype"], one["dynamic"]) for one in shown["inputs"] + shown["outputs"]] == [
        ("x", "float32", ["batch", ""]),
        ("ids", "int64", ["batch", "length"]),
        ("mask", "bool", ["batch", "length"]),
        ("extras.half", "float16", []),
        ("extras.brain", "bfloat16", []),
        ("hidden", "float32", ["", "batch"]),
        ("parts.0", "int64", ["batch", "length"]),
        ("parts.1.0", "bool", ["batch", ""]),
        ("parts.1.1", "float16", []),
        ("extremes", "bfloat16", []),
    ]
    assert (shown["torch"], shown["compared"]) == ("2.13.0+cpu", "every")
    assert ("aten::embedding" if suffix == ".pt" else "addmm_out") in shown["operators"]
    assert not shown["needs"]["executable_stack"]
    assert shell.json("check", shown["path"], "--glibc", "2.41")["findings"] == []
    with zipfile.ZipFile(shown["path"]) as archive:
        assert archive.testzip() is None
        # The exporter had one thread, and the package must not be held to that.
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".cpp"))
        assert suffix == ".pt" or (b"omp parallel" in code and b"num_threads(" not in code)


@long
@pytest.mark.parametrize("name", ["linear.pt", "linear.pt2"])
def test_python_still_loads_the_file(shell, exported, python_with_torch, name):
    assert shell(python_with_torch / "bin/python", "-c", LOADS_IN_PYTHON, exported(name)).stdout == "[2, 2]\n"


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        ("lineer", [], "nets.py has no function lineer\n  It has linear"),
        ("alone", [], "alone() returned a Linear alone"),
        ("value_branch", [], "reads a value that depends on the inputs"),
        ("size_branch", ["--dynamic=n=0"], "differs from Python by 4 with n = 8"),
        pytest.param("value_count", [], "wrong for other values", marks=long),
        pytest.param("Counter", [], "Counter in nets.py is a class", marks=long),
        pytest.param("checkpoint", [], "call load_state_dict", marks=long),
        pytest.param("wrong_shape", [], "shapes cannot be multiplied (1x3 and 4x2)", marks=long),
        pytest.param("no_tensor", [], "the output output1 is an object", marks=long),
        pytest.param("raises", [], "No module named 'no_such_package'\n  Install it", marks=long),
        pytest.param("exits", [], "SystemExit: 3", marks=long),
        pytest.param("linear", ["--dynamic=n=1"], "the module itself fails with n = 1 or 3", marks=long),
        pytest.param("linear", ["--dynamic=n=y.0"], "The inputs are input.", marks=long),
        pytest.param(
            "mixed", ["--dynamic=n=0"], "n is 1 in one place of the example, and 2 in extras.half", marks=long
        ),
    ],
)
def test_a_failed_export_is_explained_and_leaves_the_earlier_file(shell, folder, exported, function, options, words):
    (folder / "model.pt").write_bytes(before := exported("linear.pt").read_bytes())
    assert words in export(shell, function, *options, status=1)
    assert {path.name for path in folder.iterdir()} == {"nets.py", "model.pt"}
    assert (folder / "model.pt").read_bytes() == before


def test_what_could_not_work_is_refused_before_python_runs(shell, folder, activate):
    write_tree(folder, {"weights.pt": b"PK\5\6" + bytes(18)})
    assert "weights.pt exists, and is not a model" in export(shell, "linear", name="weights.pt", status=1)
    said = shell.torchsmith("model", "export", "weights.pt", "-o", "model.pt2", status=2).stderr
    assert "takes the Python code that makes a model" in said
    assert "Export a .pt" in export(shell, "linear", "--target", "rpi4", name="model.pt2", status=2)
    (packages,) = activate(with_torch=False).glob("lib/python3*/site-packages")
    assert "has no torch" in export(shell, "linear", status=1)
    write_tree(packages, {"torch/__init__.py": "raise SystemExit", "torch/version.py": "__version__ = '2.99.0+cpu'\n"})
    assert "cannot load the packages of a newer release" in export(shell, "linear", name="model.pt2", status=1)


@long
def test_a_trace_that_reads_a_size_is_limited_to_the_sizes_that_were_checked(shell, folder):
    write_tree(folder, {"nets.py": (folder / "nets.py").read_text().replace("> 5", "> 50").encode("utf-16")})
    assert "n is limited to the sizes that were checked" in export(shell, "size_branch", "--dynamic=n=0")
    assert "n is at most 8" in shell.torchsmith("model", "run", "model.pt", "--input=60x4", status=2).stderr
    assert "with n = 64" in export(shell, "size_branch", "--dynamic=n=0:1..64", status=1)


@long
def test_torch_export_refuses_a_branch_and_finds_a_limit(shell):
    assert "torch.where or torch.cond" in export(shell, "value_branch", name="model.pt2", status=1)
    assert "write a .pt" in export(shell, "scripted", name="model.pt2", status=1)
    export(shell, "size_branch", "--dynamic=n=0", name="model.pt2")
    assert shell.json("model", "show", "model.pt2")["dimensions"] == [{"name": "n", "min": 1, "max": 5}]


@long
@pytest.mark.parametrize(
    ("name", "compared", "is_within"),
    [
        ("scripted.pt", "every", True),
        ("named.pt", "every", True),
        ("counter.pt", "first", True),
        ("counter.pt2", "first", True),
        ("noisy.pt", "none", None),
    ],
)
def test_other_kinds_of_module(shell, exported, name, compared, is_within):
    assert shell.json("model", "show", exported(name))["compared"] == compared
    assert shell.json("model", "run", exported(name), "--runs=3")["within_tolerance"] is is_within
