"""`bundle --slim` on a substitute for PyTorch. test_lab.py runs it on the real source."""

import json
import sys

import pytest
from support.commands import need
from support.miniature import write_package, write_tree
from support.selective import write_selective_checkout

from torchsmith.binary.library import read_binary
from torchsmith.diagnose.files import BUNDLE_MANIFEST

MAIN = """\
#include <torch/torch.h>
#include <cstdio>
static int early = at::call("aten::negate", 1);
static bool is_labelled = at::label("autograd::engine::evaluate_function: NegBackward0") && at::label("caf\\xe9");
int main(int count, char** names) try {
  for (int index = 1; index < count; ++index) printf("%d ", at::call(names[index], 3));
  printf("%d\\n", early);
} catch (const std::exception& error) {
  fprintf(stderr, "%s\\n", error.what());
  return 1;
}
"""
PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(app CXX)
find_package(Torch REQUIRED)
add_library(part KIND part.cpp)
target_link_libraries(part PUBLIC ${TORCH_LIBRARIES})
add_executable(app main.cpp)
target_link_libraries(app part)
set_target_properties(app PROPERTIES VERSION 1.2)
add_custom_command(TARGET app PRE_LINK COMMAND ${CMAKE_CXX_COMPILER} -xc++ -c /dev/null -o stamp.o)
add_custom_command(TARGET app POST_BUILD COMMAND ${CMAKE_COMMAND} -E true)
"""


@pytest.fixture
def slim(builder, folder, generator_python):
    """Bundles into dist, with the checkout beside the program."""
    need("ccache")
    write_selective_checkout(folder / "pytorch")
    (folder / "main.cpp").write_text(MAIN)

    def bundle(*arguments, target=(), **how):
        if not (folder / "pytorch/build-torchsmith").exists():
            tree = ("-C", "pytorch", "--profile=slim", "--python", generator_python, *target)
            builder.torchsmith("source", "build", *tree, "--configure-only")
        return builder.torchsmith("bundle", "--slim", "pytorch", "-o", "dist", *target, *arguments, **how)

    return bundle


def kernels_in(program):
    data = program.read_bytes()
    return {name for name in ("twice", "negate", "square", "fourfold") if f"kernel of {name}".encode() in data}


def test_one_executable_has_the_operators_that_ran_and_names_any_other(slim, builder, folder):
    result = slim("main.cpp", "--json", "--", "aten::fourfold")
    report, program = json.loads(result.stdout), folder / "dist/main"
    assert report["slim"]["operators"] == ["aten::fourfold", "aten::negate", "aten::twice"]
    assert [one["path"] for one in report["files"] if one["role"] != "licence"] == ["main"]
    assert kernels_in(program) == {"fourfold", "negate", "twice"}
    assert b"the lazy backend" not in program.read_bytes() and b"nativert" not in program.read_bytes()
    terms = "".join(path.read_text() for path in (folder / "dist/licenses").iterdir())
    assert "The terms of the checkout" in terms and "The terms of the helper" in terms
    assert builder(program, "aten::fourfold", "aten::twice").stdout == "12 6 -1\n"
    refusal = builder(program, "aten::square", status=1).stderr
    assert "aten::square was left out" in refusal and "--operator aten::square" in refusal
    assert "2.9.0" not in builder.torchsmith("sdk", "list").stdout

    again = slim("main.cpp", "--operator", "aten::square")
    assert "nothing to build" in again.stderr
    assert kernels_in(program) == {"negate", "square"}
    assert builder(program, "aten::square").stdout == "9 -1\n"

    kernels = folder / "pytorch/aten/src/ATen/native/kernels.cpp"
    kernels.write_text(kernels.read_text().replace("-x)", "-x - 1)"))
    slim("main.cpp")
    assert builder(program).stdout == "-2\n"
    (folder / "main").write_text("An earlier build")
    assert "would take the place of the bundle's main" in slim("main.cpp", "--include=main", status=2).stderr
    assert "has no operator aten::sqaure" in slim("main.cpp", "--operator=aten::sqaure", status=2).stderr


def test_a_project_is_slim_unless_a_shared_library_needs_libtorch(slim, builder, folder):
    main = MAIN.replace("int main", "int part();\nint main").replace('n", early', 'n", part()')
    part = '#include <torch/torch.h>\nint part() { return at::call("aten::square", 5); }\n'
    write_tree(
        folder / "app", {"main.cpp": main, "part.cpp": part, "CMakeLists.txt": PROJECT.replace("KIND", "STATIC")}
    )
    slim("app")
    assert builder(folder / "dist/app").stdout == "25\n"
    assert not (folder / "dist/lib").exists()
    (folder / "app/CMakeLists.txt").write_text(PROJECT.replace("KIND", "SHARED"))
    assert "libpart.so needs libtorch as a shared library" in slim("app", status=2).stderr
    assert builder(folder / "dist/app").stdout == "25\n"


def test_the_program_finds_its_own_libraries_and_those_that_it_opens(slim, builder, folder):
    lists = PROJECT.replace("KIND", "SHARED").replace("target_link_libraries(part PUBLIC ${TORCH_LIBRARIES})\n", "")
    lists += "set_target_properties(app PROPERTIES BUILD_RPATH_USE_ORIGIN ON)\n"
    lists += "set_target_properties(part PROPERTIES LIBRARY_OUTPUT_DIRECTORY own)\n"
    main = '#include <dlfcn.h>\nint part();\nint main() { return part() || !dlopen("libplugin.so", RTLD_NOW); }\n'
    write_tree(folder / "app", {"main.cpp": main, "part.cpp": "int part() { return 0; }", "CMakeLists.txt": lists})
    (folder / "plug, ins").mkdir()
    builder("gcc", "-shared", "-xc", "/dev/null", "-o", "plug, ins/libplugin.so")
    slim("app", "--include", "plug, ins")
    assert (folder / "dist/lib/libpart.so").is_file()
    builder(folder / "dist/app")


def test_the_users_flags_for_the_link(slim, builder, folder):
    assert "cannot read what GCC's -flto writes" in slim("main.cpp", "--compiler=g++", "-flto", status=1).stderr
    slim("main.cpp", "-fuse-ld=bfd", "--", "aten::square")
    assert kernels_in(folder / "dist/main") == {"negate", "square"}


def test_a_header_that_libtorch_does_not_include_is_not_stale(slim, builder, folder):
    (folder / "main.cpp").write_text(
        '#include <torch/script.h>\n#include <cstdio>\nint main() { printf("%d", ANSWER); }'
    )
    slim("main.cpp")
    (folder / "pytorch/torch/script.h").write_text("#define ANSWER 2\n")
    slim("main.cpp")
    assert builder(folder / "dist/main").stdout == "2"


def test_libtorchs_libraries_are_found_through_its_folders_and_glibc_stays_shared(slim, builder, folder):
    lists, kernels = folder / "pytorch/CMakeLists.txt", folder / "pytorch/aten/src/ATen/native/kernels.cpp"
    more = "find_library(PART resolv)\ntarget_link_libraries(torch_cpu PRIVATE ${PART} -lextra)\n"
    lists.write_text(lists.read_text() + more + "target_link_directories(torch_cpu PRIVATE third_party)\n")
    builder("ar", "rc", "pytorch/third_party/libextra.a")
    uses = 'extern "C" unsigned ns_get16(const char*);\nstatic unsigned number = ns_get16("ab");\n'
    kernels.write_text(kernels.read_text() + uses)
    slim("main.cpp")
    assert "libresolv.so.2" in read_binary(folder / "dist/main").needed


def test_a_package_finds_libtorch_in_the_program(slim, builder, folder):
    write_tree(
        folder, {"empty.c": "", "model.c": "int aoti_torch_square(int); int run() { return aoti_torch_square(7); }"}
    )
    builder("gcc", "-shared", "empty.c", "-o", "libtorch_cpu.so")
    builder("gcc", "-shared", "-fPIC", "model.c", "-Wl,--no-as-needed", "-L.", "-ltorch_cpu", "-o", "model.so")
    (folder / "libtorch_cpu.so").unlink()
    write_package(folder / "model.pt2", {"model.so": (folder / "model.so").read_bytes()})
    opens = "#include <dlfcn.h>\n#include <cstdio>\nint main(int count, char** names) {\n  if (count < 2) return 0;\n"
    opens += '  printf("%d\\n", ((int (*)())dlsym(dlopen(names[1], RTLD_NOW), "run"))());\n}\n'
    (folder / "main.cpp").write_text(opens)
    slim("main.cpp", "--include", "model.pt2")
    assert builder(folder / "dist/main", folder / "model.so").stdout == "49\n"
    assert b"aoti_torch_square" not in (folder / "dist/lib/libtorch_cpu.so").read_bytes()
    assert "an empty library from --slim" in (folder / "dist" / BUNDLE_MANIFEST).read_text()


@pytest.mark.parametrize(
    ("board", "compiler", "target"),
    [
        ("zynqmp", "aarch64-linux-gnu-g++", "linux-aarch64"),
        pytest.param("zynq7000", "arm-linux-gnueabihf-g++", "linux-armv7", marks=pytest.mark.lab),
    ],
)
def test_a_boards_program_is_traced_and_tried_in_qemu(slim, builder, folder, conda_mirror, board, compiler, target):
    need(compiler, "qemu-aarch64")
    builder.environment["TORCHSMITH_CONDA_MIRROR"] = conda_mirror.url
    result = slim("main.cpp", "--", "aten::square", target=("--target", board))
    assert "9 -1\n" in result.stderr and "in qemu-" in result.stderr
    assert str(read_binary(folder / "dist/main").target) == target
    assert kernels_in(folder / "dist/main") == {"negate", "square"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.cpp"], "missing.cpp does not exist"),
        (["missing.cpp", "--dry-run"], "missing.cpp does not exist"),
        ([sys.executable], "is linked already"),
        (["main.cpp", "--sdk", "2.13.0"], "takes no --sdk"),
        (["main.cpp", "--target", "windows-x86_64"], "builds on Linux and for Linux"),
        (["main.cpp", "--operator", "add.Tensor"], "a name such as aten::softmax"),
        (["main.cpp", "--slim", "."], "checkout"),
    ],
)
def test_bad_input_is_refused_before_the_long_build(builder, folder, arguments, message):
    write_selective_checkout(folder / "pytorch")
    (folder / "main.cpp").write_text(MAIN)
    result = builder.torchsmith("bundle", "--slim", "pytorch", "-o", "dist", *arguments, status=None)
    assert message in result.stderr
    assert not (folder / "dist").exists() and not (folder / "pytorch/build-torchsmith/slim").exists()


def test_a_checkout_whose_autograd_selects_nothing_keeps_all_gradients(slim, builder, folder):
    generator = folder / "pytorch/tools/setup_helpers/generate_code.py"
    text = generator.read_text().replace('parser.add_argument("--operators_yaml_path")\n', "")
    generator.write_text(text.replace("parse_known_args()[0]", "parse_args()"))
    slim("main.cpp")
    assert kernels_in(folder / "dist/main") == {"negate"}


def test_a_checkout_without_the_selective_build_is_refused_before_the_long_build(builder, folder):
    write_selective_checkout(folder / "pytorch")
    write_tree(folder, {"main.cpp": MAIN, "pytorch/torchgen/gen.py": ""})
    result = builder.torchsmith("bundle", "--slim", "pytorch", "-o", "dist", "main.cpp", status=1)
    assert "gen.py has no option --op_selection_yaml_path" in result.stderr
    assert not (folder / "pytorch/build-torchsmith/slim").exists()
