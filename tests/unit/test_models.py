"""A model's stored example, the options of `model export` and `model run`, and `new --model`."""

import math
import struct
import zipfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.miniature import elf, write_npy, write_package, write_tree, write_zip

from torchsmith.binary.elf import PF_X, PT_GNU_STACK
from torchsmith.binary.elf_tables import Segment, Tables
from torchsmith.model.example import Example, Tensor, add_example, has_example, read_example, read_tensor
from torchsmith.model.exporting import Dynamic, parse_dynamic, parse_function
from torchsmith.model.facts import read_facts
from torchsmith.model.inputs import read_npy, write_inputs
from torchsmith.model.running import Difference, Latency, Measurement
from torchsmith.model.stack import clear_executable_stack
from torchsmith.ops.new import NewProject, plan_new
from torchsmith.system.errors import DamagedFileError, TorchsmithError, UsageError

SCRIPT = {
    "m/data.pkl": b"\x80\x02c__torch__\nNet\nq\0)\x81",
    "m/constants.pkl": "",
    "m/code/__torch__.py": "class Inner(Module):\n  def forward(self: __torch__.Inner) -> int:\n    return 1\n"
    "class Net(Module):\n  def forward(self: __torch__.Net,\n    x: Tensor,\n    n: int=2) -> Tensor:\n"
    "    return torch.relu(x)\n",
}
IDS, SCORE = Tensor("ids", "int16", (1, 3), dynamic=("batch", "")), Tensor("score", "float32", ())
EXAMPLE = Example((IDS, Tensor("x", "uint8", (2,))), (SCORE,), compared="every", torch="2.13.0+cpu")
DATA = {"input0": struct.pack("<3h", 7, 8, 9), "input1": b"ab", "output0": bytes(4)}


def exported(example=EXAMPLE, data=DATA, name="my modèl.pt"):
    add_example(path := write_zip(Path(name), SCRIPT), example, data)
    return path


@pytest.mark.parametrize(("members", "folder"), [(SCRIPT, "m/torchsmith"), ({"version": "0"}, "torchsmith")])
def test_the_example_is_appended_in_the_archives_own_folder(members, folder):
    path = write_zip(Path("model"), members)
    with zipfile.ZipFile(path) as archive:
        before = path.read_bytes()[: archive.start_dir]
    assert not has_example(path)
    add_example(path, EXAMPLE, DATA)
    assert has_example(path) and read_example(path) == EXAMPLE and read_tensor(path, "input1") == b"ab"
    assert path.read_bytes().startswith(before) and f"{folder}/input0".encode() in path.read_bytes()


def test_an_example_that_is_incomplete_or_too_new_is_refused():
    with pytest.raises(DamagedFileError, match="the stored score is not whole"):
        read_example(exported(data={**DATA, "output0": b"1"}))
    with pytest.raises(TorchsmithError, match="newer torchsmith"):
        read_example(exported(msgspec.structs.replace(EXAMPLE, format=2)))


@given(st.integers(0, 2000), st.binary(max_size=4))
def test_a_damaged_model_is_read_or_refused(at, junk):
    whole = (path := exported()).read_bytes()
    at %= len(whole)
    path.write_bytes(whole[:at] + junk + whole[at + len(junk) :] if junk else whole[:at])
    try:
        assert read_facts(path).format == "torchscript"
    except TorchsmithError as error:
        assert path.name in error.cause and error.next_step


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"m/data.pkl": "cos\nsystem\n"}, "a checkpoint from torch.save"),
        ({"m/archive_format": "pt2"}, "a .pt2 archive from torch.export"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"", "truncated"),
    ],
)
def test_what_is_no_model_is_named(content, words):
    path = Path("model.pt")
    path.write_bytes(content) if isinstance(content, bytes) else write_zip(path, content)
    assert not has_example(path)
    with pytest.raises(TorchsmithError, match=words):
        read_facts(path)


def test_a_model_from_elsewhere_shows_its_signature_and_device():
    facts = read_facts(write_zip(Path("a.pt"), {**SCRIPT, "m/data.pkl": SCRIPT["m/data.pkl"] + b"X\6\0\0\0cuda:0"}))
    assert (facts.forward, facts.operators) == ("forward(x: Tensor, n: int=2) -> Tensor", ("aten::relu",))
    assert (facts.example, facts.needs.device) == (None, "cuda")


def test_a_package_stops_asking_for_an_executable_stack():
    tables = Tables(library := elf())
    # The table of segments moves to the end, to have room for one more.
    tables.header.segments_at, tables.header.segment_count = len(library), len(tables.segments) + 1
    table = tables.packed([*tables.segments, Segment(PT_GNU_STACK, 6 | PF_X, 0, 0, 0, 0, 0, 16)])
    path = write_package(Path("a.pt2"), {"a.so": library[:16] + tables.packed([tables.header]) + library[64:] + table})
    assert read_facts(path).needs.executable_stack
    size = path.stat().st_size
    clear_executable_stack(path)
    assert not read_facts(path).needs.executable_stack and path.stat().st_size == size


def test_dynamic_sizes_are_parsed():
    assert parse_dynamic(["batch=0", "n=boxes.0.1,mask.2:2..64", "m=1:..9"]) == (
        Dynamic("batch", (("", 0),)),
        Dynamic("n", (("boxes.0", 1), ("mask", 2)), 2, 64),
        Dynamic("m", (("", 1),), 1, 9),
    )
    for wrong in (["0"], ["n="], ["n=x"], ["n=0:4..4"], ["n=0:0..4"], ["if=0"], ["n=0", "n=1"]):
        with pytest.raises(UsageError):
            parse_dynamic(wrong)


@given(st.text("nx_019=.,:-", max_size=12))
def test_any_dynamic_size_is_parsed_or_refused(text):
    try:
        (found,) = parse_dynamic([f"n={text}"])
    except UsageError:
        return
    assert found.places and 1 <= found.min < (found.max or math.inf)


def test_a_function_is_named_after_the_last_colon():
    file = write_tree(Path.cwd(), {"my nét.py": ""}) / "my nét.py"
    assert msgspec.structs.astuple(parse_function(f"{file}:make")) == (file, "make")
    for text, words in {str(file): "names no function", "a.pth:make": "is a saved file", "b.py:f": "not exist"}.items():
        with pytest.raises(TorchsmithError, match=words):
            parse_function(text)


def test_a_shape_is_filled_with_the_examples_values():
    inputs = write_inputs(path := Path("inputs"), ["ids=2x2"], exported(), EXAMPLE, "cpu").inputs
    assert list(map(str, inputs)) == ["int16[2, 2]", "uint8[2]"]
    assert (read_tensor(path, "input0"), read_tensor(path, "input1")) == (struct.pack("<4h", 7, 8, 9, 7), b"ab")
    write_inputs(path := Path("other"), ["2000", "2:int32", ":bfloat16"], Path("a.pt"), None, "cpu")
    assert all(0 <= number < 1 for number in struct.unpack("<2000f", read_tensor(path, "input0")))
    assert read_tensor(path, "input1") == struct.pack("<2i", 1, 1)
    assert 0 < struct.unpack("<f", bytes(2) + read_tensor(path, "input2"))[0] < 1


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["idz=1"], "has no input idz"),
        (["1", "2", "3"], "takes only 2 inputs"),
        (["1", "ids=2"], "gives ids twice"),
        (["1x"], "cannot read 1x"),
        (["1:float"], "unknown type float"),
        (["99999x99999"], "more than 2 GB"),
        (["absent.npy"], "does not exist"),
    ],
)
def test_a_wrong_input_is_refused(texts, words):
    with pytest.raises(TorchsmithError, match=words):
        write_inputs(Path("inputs"), texts, exported(), EXAMPLE, "cpu")


@given(st.lists(st.integers(0, 3), max_size=3).map(tuple), st.sampled_from(["<f4", "|b1", "<c16", "|u1"]), st.data())
def test_a_npy_file_is_read_whole_or_not_at_all(shape, kind, data):
    content = b"\1" * math.prod(shape) * int(kind[2:])
    tensor, read = read_npy(path := write_npy(Path("a.npy"), kind, shape, content), IDS)
    assert (tensor.shape, tensor.size, read) == (shape, len(content), content)
    path.write_bytes(path.read_bytes()[: data.draw(st.integers(0, path.stat().st_size - 1))])
    with pytest.raises(TorchsmithError):
        read_npy(path, IDS)


@pytest.mark.parametrize(("kind", "order"), [("|O", "False"), (">f4", "False"), ("<f4", "True")])
def test_a_npy_file_with_a_pickle_or_another_layout_is_refused(kind, order):
    with pytest.raises(UsageError, match="no plain numbers"):
        read_npy(write_npy(Path("a.npy"), kind, (1,), bytes(8), order), IDS)


def test_the_worse_of_the_first_and_the_last_call_counts():
    def measured(*largest):
        return Measurement((), tuple((Difference(one, 0.5, ""),) for one in largest), 0, 7, (), 0, 1)

    results = [measured(0, 0.5), measured(0.6, 0), measured(0, None), measured()]
    assert [one.largest_difference for one in results] == [0.5, 0.6, math.inf, None]
    assert [one.is_within_tolerance for one in results] == [True, False, False, None]
    assert (results[0].latency.p99, Latency.of(range(200, 0, -1))) == (7, Latency(200, 1, 100, 180, 198, 200))


def test_a_new_project_names_the_model_and_an_sdk_that_can_load_it():
    model = exported(msgspec.structs.replace(EXAMPLE, torch="2.99.1+cpu"))
    files = {path.name: text for path, text in plan_new(NewProject(Path("app"), "infer", model=model)).items()}
    assert 'set(MODEL "../my modèl.pt"' in files["CMakeLists.txt"] and 'sdk = "2.99.1"' in files["torchsmith.toml"]
    assert "input ids: int16[batch, 3]" in files["main.cpp"] and "runner.cpp" not in files


def test_a_new_project_needs_outputs_to_compare():
    with pytest.raises(UsageError, match="for the infer template"):
        plan_new(NewProject(Path("app"), "train", model=exported()))
    for model in (write_zip(Path("a.pt"), SCRIPT), exported(msgspec.structs.replace(EXAMPLE, compared="none"))):
        with pytest.raises(TorchsmithError, match="nothing to compare"):
            plan_new(NewProject(Path("app"), "infer", model=model))
