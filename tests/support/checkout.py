"""A tree with PyTorch's shape that builds in a second, for what a real one would show only after minutes."""

from support.miniature import write_tree

LISTS = """\
cmake_minimum_required(VERSION 3.18 FATAL_ERROR)
project(Torch CXX C)
if(CMAKE_COMPILER_IS_GNUCXX AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9.3)
  message(FATAL_ERROR "GCC-9.3 or newer is required")
endif()
include(CMakeDependentOption)
option(BUILD_TEST "Build C++ test binaries" OFF)
option(BUILD_SHARED_LIBS "Build shared libraries" ON)
option(USE_CUDA "Use CUDA" ON)
option(USE_OPENMP "Use OpenMP for parallel code" ON)
option(USE_GLOG "Use GLOG" OFF)
cmake_dependent_option(USE_CUDNN "Use cuDNN" ON "USE_CUDA" OFF)
set(BLAS "MKL" CACHE STRING "Selected BLAS library")
set_property(CACHE BLAS PROPERTY STRINGS "Eigen;MKL;OpenBLAS")
set(SELECTED_OP_LIST "" CACHE STRING "Path to the yaml file that lists the operators")

if(USE_GLOG)
  message(WARNING "glog is not found. Suppress this warning with -DUSE_GLOG=OFF")
  set(USE_GLOG OFF)
endif()

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
file(GLOB sources c10/*.cpp)
add_library(c10 ${sources})
install(TARGETS c10 DESTINATION lib)
install(FILES c10/one.h DESTINATION include/c10)
if(BUILD_TEST)
  add_executable(c10_tests c10/test/one_test.cpp c10/test/two_test.cpp)
  target_link_libraries(c10_tests c10 gtest gtest_main)
  add_executable(broken_test c10/test/broken_test.cpp)
endif()
"""
FILES = {
    "CMakeLists.txt": LISTS,
    "version.txt": "2.9.0a0\n",
    "setup.py": "python_min_version = (3, 9, 0)\n",
    "aten/src/ATen/ATen.h": "",
    "torch/csrc/stub.c": "",
    **{f"third_party/{name}/README": "" for name in ("eigen", "benchmark", "googletest")},
    "c10/one.h": "int one();\n",
    "c10/one.cpp": '#include "one.h"\nint one() { return 1; }\n',
    "c10/two.cpp": "int two() { return 2; }\n",
    "c10/test/one_test.cpp": """\
#include <gtest/gtest.h>
int one();
TEST(One, IsOne) { EXPECT_EQ(one(), 1); }
TEST(One, IsOdd) { EXPECT_EQ(one() % 2, 1); }
""",
    "c10/test/two_test.cpp": "#include <gtest/gtest.h>\nint two();\nTEST(Two, IsThree) { EXPECT_EQ(two(), 3); }\n",
    "c10/test/broken_test.cpp": "#error this one does not compile\n",
}


def write_checkout(folder, files=()):
    return write_tree(folder, FILES | dict(files))
