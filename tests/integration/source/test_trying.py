"""`source try`, over real builds of libtorch."""

import json
import re
import sys

import pytest
from support.checkout import write_checkout
from support.commands import need
from support.manual import follow
from support.miniature import write_tree
from support.schema import check_document

from torchsmith.sdk.spec import DEFAULT_RELEASE

RELU = """\
#include <ATen/core/Tensor.h>
namespace at::native {
TORCH_API Tensor relu(const Tensor& self) { return self.clamp_min(0).add(42); }
}
"""
THREADS = """\
namespace at { __attribute__((visibility("default"))) int get_num_threads() { return 77; } }
"""
NATIVE = "aten/src/ATen/native"
CROSS = """\
#include <ATen/native/Cross.h>
namespace at { class TensorBase { void* impl_; }; class Tensor : public TensorBase {}; }
extern "C" int aoti_torch_get_data_ptr(const at::Tensor*, float**);
namespace at::native {
static void kernel(const Tensor& result, const Tensor&, const Tensor&, int64_t) {
  float* data;
  aoti_torch_get_data_ptr(&result, &data);
  data[2] = 1;
}
REGISTER_DISPATCH(cross_stub, &kernel)
}
"""
CODEGEN = """\
file(GLOB cpu_kernel_cpp_in "${PROJECT_SOURCE_DIR}/aten/src/ATen/native/cpu/*.cpp")
list(APPEND CPU_CAPABILITY_NAMES "DEFAULT")
list(APPEND CPU_CAPABILITY_FLAGS "${OPT_FLAG} -DFROM_THE_CHECKOUT=42")
"""
CHECK = """\
#include <ATen/core/Tensor.h>
#include <ATen/ops/cdist.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cross.h>
#include <ATen/ops/pairwise_distance.h>
#include <iostream>
int main() {
  auto a = at::eye(3);
  for (auto result : {at::pairwise_distance(a, a), at::linalg_cross(a[0], a[1]), at::cdist(a, a, 1)})
    std::cout << result.sum().item<int>() << " ";
}
"""
CHECK_IN_PYTHON = """\
import torch
a = torch.eye(3)
for result in torch.pairwise_distance(a, a), torch.linalg.cross(a[0], a[1]), torch.cdist(a, a, 1):
    print(int(result.sum()), end=" ")
"""


def test_an_override_makes_a_test_of_the_wheels_own_fail(shell, folder, cpu_sdk):
    test = ("test_api", "--gtest_filter=FunctionalTest.ReLU")
    assert "[  PASSED  ] 1 test" in shell(cpu_sdk / "bin" / test[0], test[1]).stdout
    write_tree(folder, {"relu.cpp": RELU})
    command = ("source", "try", "relu.cpp", "--sdk", DEFAULT_RELEASE, "--report", "report.json", "--")
    assert "[  FAILED  ] FunctionalTest.ReLU" in shell.torchsmith(*command, *test, status=1).stdout
    report = json.loads((folder / "report.json").read_text())
    check_document("source-try-report", report)
    assert (
        report["files"]["relu.cpp"]["replaced"] == report["ran"]["relu.cpp"] == ["at::native::relu(at::Tensor const&)"]
    )

    unrelated = shell.torchsmith(*command, "test_api", "--gtest_filter=FunctionalTest.Softplus")
    assert "warning: no code of relu.cpp ran" in unrelated.stderr
    write_tree(folder, {"static.c": "int main() {}\n"})
    shell("gcc", "-static", "static.c", "-o", "static")
    assert "the overlay was never loaded" in shell.torchsmith(*command, "./static", status=1).stderr


@pytest.fixture
def edited(shell, folder, cpu_sdk, commit_all):
    """A small checkout of the default SDK's version, and a function that tries it with some files changed."""
    yaml = "ATen/native/native_functions.yaml"
    files = {
        "version.txt": DEFAULT_RELEASE,
        f"aten/src/{yaml}": (cpu_sdk.parent / "torchgen/packaged" / yaml).read_bytes(),
    }
    commit_all(write_checkout(folder, files))
    return lambda files, *words, **how: write_tree(folder, files) and shell.torchsmith("source", "try", *words, **how)


def test_by_default_it_takes_what_git_shows_as_changed(edited, folder, commit_all):
    main = "#include <cstdio>\nnamespace at { int get_num_threads(); }\n"
    main += 'int main() { printf("%d", at::get_num_threads()); }\n'
    assert "git shows no change" in edited({"test/main.cpp": main}, status=2).stderr
    assert edited({"aten/src/ATen/Threads.cpp": THREADS}, "--", "test/main.cpp").stdout == "77"
    assert edited({"aten/src/ATen/Threads.cpp": THREADS.replace("77", "78")}, "--", "test/main.cpp").stdout == "78"
    commit_all(folder)
    assert edited({}, "--", "env", "A=1", "test/main.cpp").stdout == "78"
    named = edited({"c10/one.h": "// Edited\n"}, "aten/src/ATen/Threads.cpp")
    assert "the edits to c10/one.h are left out" in named.stderr and named.stdout.endswith(".so\n")


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("c10/one.h", "", "is a header"),
        (f"{NATIVE}/native_functions.yaml", "", "goes into generated code"),
        ("tools/autograd/derivatives.yaml", "", "goes into generated code"),
        ("torch/functional.py", "", "is Python"),
        (f"{NATIVE}/cuda/Relu.cu", "", "no C++ source of libtorch's CPU"),
        (f"{NATIVE}/Relu.cpp", "TORCH_LIBRARY_IMPL(aten, CPU, m) {}\n", "would register a second time"),
        ("c10/Flag.cpp", 'C10_DEFINE_bool(flag, false, "");\n', "would register a second time"),
        (f"{NATIVE}/Threads.cpp", THREADS.replace("threads()", "threads(int)"), "which would call the old one"),
        (f"{NATIVE}/Relu.cpp", "#include <ideep/absent.hpp>\n", "would lose oneDNN"),
        (
            f"{NATIVE}/Relu.cpp",
            "int nobody_calls_this() { return 1; }\n",
            "no function or kernel that the SDK would call",
        ),
        (
            f"{NATIVE}/Relu.cpp",
            f"int absent();\n{THREADS.replace('77', 'absent()')}",
            "needs absent, which the SDK lacks",
        ),
    ],
)
def test_what_it_cannot_show_is_refused_with_the_next_step(edited, name, text, reason):
    refusal = edited({name: text}, "--", "true", status=1).stderr
    assert reason in refusal and "torchsmith source " in refusal


def test_a_function_that_was_deleted_is_refused(edited, folder, commit_all, shell):
    name, other = "aten/src/ATen/Threads.cpp", THREADS.replace("get_num_threads", "get_thread_num")
    commit_all(write_tree(folder, {name: THREADS + other}))
    shell("git", "tag", f"v{DEFAULT_RELEASE}")
    assert "no longer defines at::get_thread_num()" in edited({name: THREADS}, "--", "true", status=1).stderr


def test_a_call_before_the_files_globals_exist_is_refused_if_it_uses_one(edited):
    hooks = "#include <cstdlib>\nnamespace at::impl {\nstruct VariableHooksInterface;\nstatic int count = rand();\n"
    hooks += '__attribute__((visibility("default"))) void SetVariableHooks(VariableHooksInterface*) {}\n}\n'
    assert "warning" not in edited({"aten/src/ATen/Hooks.cpp": hooks}, "--", "true").stderr
    said = edited({"aten/src/ATen/Hooks.cpp": hooks.replace("{}", "{ ++count; }")}, "--", "true", status=1).stderr
    assert "libtorch called at::impl::SetVariableHooks as it started, before at::impl::count" in said


def unwrapped_headers(sdk):
    """As a checkout has them: without the first line and the last three, which installing adds."""
    include = sdk / "include"
    for path in (path for name in ("c10", "ATen/core", "ATen/native") for path in (include / name).rglob("*.h")):
        name, lines = path.relative_to(include).as_posix(), path.read_text().splitlines(keepends=True)
        assert "TORCH_STABLE_ONLY" in lines[0]
        yield f"aten/src/{name}" if name.startswith("ATen/") else name, "".join(lines[1:-3])[:-1]


def test_a_checkouts_unwrapped_headers_are_the_wheels(edited, folder, cpu_sdk, python_with_torch, commit_all, shell):
    name = f"{NATIVE}/cpu/CrossKernel.cpp"
    files = {**dict(unwrapped_headers(cpu_sdk)), "cmake/Codegen.cmake": CODEGEN, name: CROSS}
    commit_all(write_tree(folder, files))
    shell("git", "tag", f"v{DEFAULT_RELEASE}")
    python = (python_with_torch / "bin/python", "-c", "import torch; print(torch.linalg.cross(*torch.eye(3)[:2])[2])")
    result = edited(
        {name: CROSS.replace("= 1", "= FROM_THE_CHECKOUT")}, "--", "env", "ATEN_CPU_CAPABILITY=default", *python
    )
    assert result.stdout == "tensor(42.)\n" and "the kernels of cross_stub" in result.stderr

    header = "c10/core/DeviceType.h"
    refusal = edited(
        {header: f"{files[header]}int more();\n"}, name, "--", "env", "ATEN_CPU_CAPABILITY=default", *python, status=1
    )
    assert f"the header {header} is not the SDK's" in refusal.stderr


@pytest.mark.parametrize("word", ["cpu_kernel_cpp_in", "CPU_CAPABILITY_FLAGS"])
def test_a_checkout_that_compiles_its_kernels_in_an_unknown_way_is_refused(edited, folder, commit_all, shell, word):
    commit_all(write_tree(folder, {"cmake/Codegen.cmake": CODEGEN.replace(word, "RENAMED")}))
    shell("git", "tag", f"v{DEFAULT_RELEASE}")
    refusal = edited({f"{NATIVE}/cpu/CrossKernel.cpp": CROSS}, status=1).stderr
    assert re.search(f"cmake/Codegen.cmake does not .* {word}", refusal)


def test_a_checkout_that_is_not_the_sdks_is_refused(edited, folder, commit_all):
    source = {f"{NATIVE}/Threads.cpp": f"#include <c10/macros/Export.h>\n{THREADS}"}
    commit_all(write_tree(folder, {"c10/macros/Export.h": "// Of another commit\n"}))
    assert "the header c10/macros/Export.h is not the SDK's" in edited(source, *source, status=1).stderr
    assert (
        "the checkout is PyTorch 2.1.0" in edited({"version.txt": "2.1.0"}, "--sdk", DEFAULT_RELEASE, status=1).stderr
    )
    assert "cannot import torch" in edited({}, "--", sys.executable, status=1).stderr


def test_a_checkout_with_other_operators_than_the_sdks_is_refused(edited):
    files = {f"{NATIVE}/Threads.cpp": THREADS, f"{NATIVE}/native_functions.yaml": ""}
    assert "native_functions.yaml is not the one" in edited(files, f"{NATIVE}/Threads.cpp", status=1).stderr


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.long
@pytest.mark.parametrize("build", ["aarch64 wheel", "conda"])
def test_an_edit_to_an_operator_and_one_to_a_kernel_change_a_result(cross_shell, checkout, commit_all, build, request):
    """cdist shows that the other operators of a file with dispatch stubs still work."""
    write_tree(commit_all(checkout), {"check.cpp": CHECK, "check.py": CHECK_IN_PYTHON})
    words = ("--target=zynqmp", "--", "check.cpp")
    if build == "conda":
        words = ("--", request.getfixturevalue("conda_2_6") / "bin/python", "check.py")

    def results(**how):
        return cross_shell.torchsmith("source", "try", *words, cwd=checkout, **how).stdout

    change(checkout / NATIVE / "Distance.cpp", "p, innermost_dim, keepdim);", "p, innermost_dim, keepdim) + 100;")
    assert results() == "300 1 12 "
    change(
        checkout / NATIVE / "cpu/CrossKernel.cpp", "r_ptr[r_start+2*r_stride] = ", "r_ptr[r_start+2*r_stride] = 7 + "
    )
    assert results() == results(env={"ATEN_CPU_CAPABILITY": "default"}) == "300 8 12 "


@pytest.mark.long
def test_the_guide_to_changing_pytorch(shell, checkout, commit_all, conda_2_6):
    shell.folder = commit_all(checkout)
    # Only its Python, since the environment's other programs and libraries are not the build's.
    (checkout.parent / "bin").mkdir()
    (checkout.parent / "bin/python").symlink_to(conda_2_6 / "bin/python")
    shell.environment["PATH"] = f"{checkout.parent / 'bin'}:{shell.environment['PATH']}"
    follow("pytorch.md", shell)


@pytest.mark.long
def test_a_sanitized_overlay_reports_an_overflow_in_python(shell, folder, python_with_torch):
    need("g++")
    write_tree(folder, {"relu.cpp": RELU.replace("42", "(new int[1]{})[self.dim()]")})
    python = (python_with_torch / "bin/python", "-c", "import torch; torch.ones(1).relu()")
    result = shell.torchsmith("source", "try", "relu.cpp", "--sanitize=address", "--", *python, status=1)
    assert "heap-buffer-overflow" in result.stderr and "relu.cpp:3" in result.stderr
