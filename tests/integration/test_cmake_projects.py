import json
import platform
import re
import shutil
from pathlib import Path

import pytest
from support.acceleration import fast_compiles
from support.commands import need, snapshot
from support.miniature import write_tree
from support.programs import sum_of_ones

from torchsmith.toolchain.bundled import build_tool

# As PyTorch's tutorial had it for years, with a path from its author's machine.
TUTORIAL = """\
cmake_minimum_required(VERSION 3.0 FATAL_ERROR)
project(example)
set(Torch_DIR /home/someone/libtorch/share/cmake/Torch)
set(CMAKE_CXX_STANDARD 14)
find_package(Torch REQUIRED)
set(CMAKE_CXX_FLAGS "${CMAKE_CXX_FLAGS} ${TORCH_CXX_FLAGS}")
add_executable(example main.cpp)
target_link_libraries(example "${TORCH_LIBRARIES}")
"""
MAIN = "#include <torch/torch.h>\nint main() { std::cout << torch::ones({4}).sum().item<int>(); }\n"


def project(folder, more="", main=MAIN, **files):
    named = {name.replace("_cpp", ".cpp"): text for name, text in files.items()}
    return write_tree(folder, {"CMakeLists.txt": TUTORIAL + more, "main.cpp": main, **named})


def test_the_tutorials_project_runs_unchanged_and_quietly(shell, folder):
    before = snapshot(project(folder))
    result = shell.torchsmith("run")
    assert (result.stdout, len(result.stderr.splitlines())) == ("4", 1)
    built = shell.json("build")
    (entry,) = json.loads(Path(built["compile_commands"]).read_text())
    assert entry["command"].split()[0] == shutil.which("c++")
    assert "-std=gnu++20" in entry["command"]
    assert snapshot(folder) == before
    shell.torchsmith("clean")
    assert not Path(built["build_dir"]).exists()


def test_each_configuration_has_its_folder_and_defines_reach_cmake(shell, folder):
    main = "#include <cstdio>\nint main() { std::printf(TEXT); }"
    project(folder, 'target_compile_definitions(example PRIVATE "TEXT=\\"${WORD}-${CMAKE_BUILD_TYPE}\\"")\n', main)
    configurations = [["-DWORD=a b"], ["-D", "WORD=c", "--release"], ["-g"]]
    assert [shell.torchsmith("run", *one).stdout for one in configurations] == ["a b-", "c-Release", "-Debug"]
    assert len({shell.json("build", *one)["build_dir"] for one in configurations}) == 3
    assert "Building" not in shell.torchsmith("run", *configurations[0], "-v").stderr
    # A folder named with -o forgets the variables of its last configuration.
    for options, printed in ((["-DWORD=x"], "x-"), ([], "-")):
        assert shell(shell.json("build", "-o", "out", *options)["programs"]["example"]).stdout == printed
    assert "not a build folder" in shell.torchsmith("build", "-o", ".", status=1).stderr


def test_no_choice_is_lost_to_a_shared_output_folder_a_variable_or_the_users_own_hooks(shell, folder):
    main = "#include <c10/macros/Macros.h>\nint main() { return A + B; }"
    project(folder, 'set_property(TARGET example PROPERTY RUNTIME_OUTPUT_DIRECTORY "${CMAKE_SOURCE_DIR}/bin")\n', main)
    for a in (1, 2, 1):
        shell.torchsmith("run", env={"CXXFLAGS": f"-DA={a} -DB=0"}, status=a)
    write_tree(folder, {"mine.cmake": "add_compile_definitions(B=4)"})
    options = ("-DCMAKE_PROJECT_TOP_LEVEL_INCLUDES=mine.cmake", "-DCMAKE_CXX_FLAGS=-DA=1", "-Wshadow")
    command = Path(shell.json("build", *options)["compile_commands"]).read_text()
    assert all(word in command for word in ("-DA=1", "-DB=4", "-Wshadow", "2.13.0+cpu"))


def test_run_builds_only_the_chosen_program_and_sees_new_ones(shell, folder):
    project(
        folder,
        "add_executable(broken broken.cpp)\n",
        broken_cpp="nonsense",
        tool_cpp="int main(int n, char**) { return n; }",
    )
    assert shell.torchsmith("run").stdout == "4"
    project(folder, "add_executable(tool tool.cpp)\n")
    shell.torchsmith("run", "--bin", "tool", "--", "a", "b", status=3)
    assert "Did you mean tool?" in shell.torchsmith("run", "--bin", "tol", status=2).stderr


@pytest.mark.long
def test_the_package_checks_the_version_and_the_stock_one_can_be_had(shell, folder):
    project(folder, "find_package(Torch 2.1 REQUIRED)\nfind_package(Torch 2.13.0 EXACT REQUIRED)\n")
    assert "kineto" not in shell.torchsmith("build").stderr
    project(folder, "find_package(Torch 2.99 REQUIRED)\n")
    assert '"2.99"' in shell.torchsmith("build", status=1).stderr
    project(folder, "set_property(TARGET example PROPERTY CXX_STANDARD 20)\n", sum_of_ones(4))
    result = shell.torchsmith("run", "--stock-package", "--compiler=bundled", "-v")
    assert "kineto" in result.stderr
    assert (result.stdout, fast_compiles(result)) == ("4", 1)


def test_a_project_with_its_own_launcher_and_precompiled_header_keeps_the_fast_path(shell, folder, tmp_path):
    need("ccache")
    more = "set_property(TARGET example PROPERTY CXX_COMPILER_LAUNCHER ccache)\n"
    project(folder, more + "target_precompile_headers(example PRIVATE <vector>)\n")
    result = shell.torchsmith("run", "-v", env={"CCACHE_DIR": tmp_path / "ccache"})
    assert (result.stdout, fast_compiles(result)) == ("4", 1)
    assert re.search(r"ccache \S*c\+\+", result.stderr)


def test_code_that_only_gcc_accepts_still_builds(shell, folder):
    main = "#include <ATen/core/Tensor.h>\nint main() { return __builtin_has_attribute(main, cold) + 3; }"
    project(folder, main=main)
    assert fast_compiles(shell.torchsmith("run", "-v", status=3)) == 1


def test_a_shared_library_and_its_program_share_each_static_of_the_headers(shell, folder):
    address = "#include <torch/torch.h>\nconst void* {}() {{ return c10::getTypePtr<c10::List<int64_t>>().get(); }}\n"
    main = address.format("here") + "const void* there();\nint main() { return here() == there() ? 0 : 1; }"
    more = "add_library(part SHARED part.cpp)\ntarget_link_libraries(part torch)\ntarget_link_libraries(example part)\n"
    project(folder, more, main, part_cpp=address.format("there"))
    assert fast_compiles(shell.torchsmith("run", "-v", "--compiler=bundled")) == 2


def test_a_project_that_also_links_opencv(shell, folder):
    # Debian has the headers and the CMake package in different packages.
    package = f"/usr/lib/{platform.machine()}-linux-gnu/cmake/opencv4/OpenCVConfig.cmake"
    need("/usr/include/opencv4/opencv2/imgcodecs.hpp", package)
    main = """\
#include <opencv2/core.hpp>
#include <opencv2/imgcodecs.hpp>
#include <torch/torch.h>
int main() {
  cv::imwrite("grey.png", cv::Mat(2, 3, CV_8U, cv::Scalar(7)));
  cv::Mat image = cv::imread(std::string("grey.png"), cv::IMREAD_GRAYSCALE);
  std::cout << torch::from_blob(image.data, {2, 3}, torch::kByte).sum().item<int>();
}
"""
    more = "find_package(OpenCV REQUIRED COMPONENTS core imgcodecs)\ntarget_link_libraries(example ${OpenCV_LIBS})\n"
    project(folder, more, main)
    result = shell.torchsmith("run", "-v")
    assert (result.stdout, fast_compiles(result)) == ("42", 1)


GOOGLETEST = """\
#include <gtest/gtest.h>
#include <torch/torch.h>
TEST(Tensors, Add) { EXPECT_EQ((torch::ones({}) + 1).item<int>(), 2); std::ofstream("add-ran"); }
TEST(Tensors, Broken) { FAIL(); }
"""


@pytest.mark.parametrize(
    "registration",
    [
        "enable_testing()\nadd_test(NAME whole COMMAND checks)\nadd_test(NAME smoke COMMAND example)\n",
        "enable_testing()\ninclude(GoogleTest)\ngtest_discover_tests(checks DISCOVERY_TIMEOUT 60)\n",
        "",
    ],
)
def test_filter_picks_googletest_cases_however_they_are_registered(shell, folder, registration):
    need("/usr/include/gtest/gtest.h")
    more = "find_package(GTest REQUIRED)\nadd_executable(checks checks.cpp)\n"
    more += "target_link_libraries(checks ${TORCH_LIBRARIES} GTest::gtest_main)\n"
    project(folder, more + registration, checks_cpp="#include <fstream>\n" + GOOGLETEST)
    assert fast_compiles(shell.torchsmith("test", "-o", "out", "--filter", "Tensors.Add", "-v")) == 2
    assert list(folder.rglob("add-ran"))
    shell.torchsmith("test", "-o", "out", "--filter", "Tensors.*-*.Broken")
    shell.torchsmith("test", "-o", "out", "--filter=-*.Broken")
    assert "Tensors.Broken" in shell.torchsmith("test", "-o", "out", status=1).stdout
    assert (
        "Did you mean Tensors.Add" in shell.torchsmith("test", "-o", "out", "--filter", "Tensor.Add", status=1).stderr
    )


def test_the_wrapper_serves_as_the_launcher_of_the_users_own_cmake(finishing, folder, cpu_sdk):
    need("make")
    shell = finishing
    write_tree(folder, {"CMakeLists.txt": TUTORIAL.replace("STANDARD 14", "STANDARD 20"), "main.cpp": sum_of_ones(4)})
    options = ("-DCMAKE_POLICY_VERSION_MINIMUM=3.5", "-DCMAKE_CXX_COMPILER_LAUNCHER=torchsmith-c++")
    shell(build_tool("cmake"), "-Bbuild", f"-DCMAKE_PREFIX_PATH={cpu_sdk}", *options)
    shell(build_tool("cmake"), "--build", "build")
    shell.torchsmith("cache", "finish")
    assert (
        fast_compiles(shell(build_tool("cmake"), "--build", "build", "--clean-first", env={"TORCHSMITH_VERBOSE": 1}))
        == 1
    )
    assert shell(folder / "build/example").stdout == "4"


def test_a_project_that_sets_cmakes_own_variables_keeps_the_sdk_and_the_users_options(shell, folder):
    lists = """\
cmake_minimum_required(VERSION 3.24)
set(CMAKE_PROJECT_TOP_LEVEL_INCLUDES provider.cmake)
project(example CXX)
set(CMAKE_CXX_FLAGS "-Wall")
find_package(Torch REQUIRED)
find_library(C10 c10 PATHS "${Torch_DIR}/../../../lib" NO_DEFAULT_PATH REQUIRED)
add_executable(example main.cpp)
"""
    main = '#include "size.h"\nint main() { return (new int[1]{})[SIZE]; }'
    files = {"CMakeLists.txt": lists, "provider.cmake": "", "main.cpp": main, "my headers/size.h": "#define SIZE 1"}
    write_tree(folder, files)
    result = shell.torchsmith("run", "--sanitize=address,undefined", "-I", "my headers", status=1)
    assert "heap-buffer-overflow" in result.stderr
