"""A substitute for PyTorch with a dispatcher, both generators and four operators, which `bundle --slim` builds quickly.

Each kernel holds a text with its name, so a test can see which of them a program has.
"""

from support.miniature import write_tree

_LISTS = """\
cmake_minimum_required(VERSION 3.18)
project(Torch CXX C)
option(USE_PRECOMPILED_HEADERS "Precompile" OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
include_directories(include)
set(aten ${CMAKE_BINARY_DIR}/aten/src/ATen)
set(autograd ${CMAKE_SOURCE_DIR}/torch/csrc/autograd/generated)
add_custom_command(OUTPUT ${aten}/Functions.cpp ${aten}/RegisterCPU.cpp ${aten}/RegisterFunctionalization_0.cpp
  COMMAND ${Python_EXECUTABLE} -m torchgen.gen --install_dir ${aten} --generate sources
  DEPENDS torchgen/gen.py WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
add_custom_command(OUTPUT ${autograd}/VariableType_0.cpp
  COMMAND ${Python_EXECUTABLE} tools/setup_helpers/generate_code.py WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
add_library(c10 SHARED c10/dispatcher.cpp)
add_library(helper STATIC third_party/helper/helper.cpp)
add_library(torch_cpu SHARED aten/src/ATen/native/kernels.cpp torch/csrc/lazy/lazy.cpp ${aten}/RegisterCPU.cpp
  ${aten}/Functions.cpp ${aten}/RegisterFunctionalization_0.cpp ${autograd}/VariableType_0.cpp
  torch/nativert/kernels/Kernels.cpp)
target_link_libraries(torch_cpu PUBLIC c10 PRIVATE helper)
add_library(torch SHARED torch/csrc/stub.c)
target_link_libraries(torch torch_cpu)
install(TARGETS c10 torch_cpu torch DESTINATION lib)
install(DIRECTORY include share DESTINATION .)
install(FILES torch/script.h DESTINATION include/torch)
"""
_HEADER = """\
#pragma once
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <string>
namespace torch::jit { using Stack = int; }
namespace c10 {
struct Error : std::runtime_error { Error(std::string text); };
template <class... Parts> std::string str(const Parts&... parts) { return (std::string() + ... + parts); }
#define TORCH_CHECK_NOT_IMPLEMENTED(holds, ...) if (!(holds)) throw c10::Error(c10::str(__VA_ARGS__))
enum class DispatchKey { Undefined, CPU, QuantizedCPU, SparseCPU, SparseCsrCPU, NestedTensorCPU };
struct DispatchKeySet {};
struct RegistrationHandleRAII {};
struct OperatorHandle {
  std::string name;
  const OperatorHandle& operator_name() const { return *this; }
};
struct KernelFunction {
  void (*boxed)(const OperatorHandle&, DispatchKeySet, torch::jit::Stack*);
  template <auto function> static KernelFunction makeFromBoxedFunction() { return {function}; }
};
struct Dispatcher {
  static Dispatcher& singleton();
  RegistrationHandleRAII registerFallback(DispatchKey, KernelFunction, std::string);
  bool impl(const char* name, int (*kernel)(int));
};
}
namespace at {
int call(const char* name, int value);
bool label(const char* text);
struct ObserverContext {};
struct RecordFunction {
  const char* text;
  const char* name() const { return text; }
};
enum class RecordScope { FUNCTION };
using CallbackHandle = int;
struct RecordFunctionCallback {
  std::unique_ptr<ObserverContext> (*enter)(const RecordFunction&);
  explicit RecordFunctionCallback(decltype(enter) function) : enter(function) {}
  RecordFunctionCallback scopes(std::initializer_list<RecordScope>) { return *this; }
};
CallbackHandle addGlobalCallback(RecordFunctionCallback);
void removeCallback(CallbackHandle);
}
"""
_DISPATCHER = """\
#include <ATen/ATen.h>
#include <map>
static auto& kernels() { static std::map<std::string, int (*)(int)> all; return all; }
static c10::KernelFunction fallback;
static decltype(at::RecordFunctionCallback::enter) observer;
namespace c10 {
Error::Error(std::string text) : runtime_error(text) {}
Dispatcher& Dispatcher::singleton() { static Dispatcher one; return one; }
RegistrationHandleRAII Dispatcher::registerFallback(DispatchKey, KernelFunction kernel, std::string) {
  fallback = kernel;
  return {};
}
bool Dispatcher::impl(const char* name, int (*kernel)(int)) { return kernels()[name] = kernel; }
}
at::CallbackHandle at::addGlobalCallback(RecordFunctionCallback callback) { observer = callback.enter; return 1; }
void at::removeCallback(CallbackHandle) { observer = nullptr; }
bool at::label(const char* text) { return !observer || !observer({text}); }
int at::call(const char* name, int value) {
  if (observer) observer({name});
  if (!kernels().count(name)) fallback.boxed({name}, {}, nullptr);
  return kernels()[name](value);
}
"""
_KERNELS = """\
#include <ATen/ATen.h>
int helper(int value);
#define KERNEL(name, result) int name(int x) { static volatile char s[] = "kernel of " #name; s[0]; return result; }
KERNEL(twice, helper(x) * 2)
KERNEL(negate, -x)
KERNEL(square, x * x)
KERNEL(fourfold, at::call("aten::twice", at::call("aten::twice", x)))
extern "C" int aoti_torch_square(int x) { return square(x); }
"""
_GENERATOR = """\
import argparse, json, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--install_dir", type=pathlib.Path)
parser.add_argument("--op_selection_yaml_path", type=pathlib.Path)
given = parser.parse_known_args()[0]
names = ["twice", "negate", "square", "fourfold"]
if given.op_selection_yaml_path:
    chosen = json.loads(given.op_selection_yaml_path.read_text())["operators"]
    names = [name for name in names if f"aten::{name}" in chosen]
line = 'int NAME(int); static bool has_NAME = c10::Dispatcher::singleton().impl("aten::NAME", NAME);'
given.install_dir.mkdir(parents=True, exist_ok=True)
lines = ["#include <ATen/ATen.h>", *(line.replace("NAME", name) for name in names)]
(given.install_dir / "Functions.cpp").write_text("")
(given.install_dir / "RegisterCPU.cpp").write_text("\\n".join(lines))
(given.install_dir / "RegisterFunctionalization_0.cpp").write_text("#error a slim build does not compile this")
"""
_AUTOGRAD_GENERATOR = """\
import argparse, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--install_dir", type=pathlib.Path, default="torch/csrc")
parser.add_argument("--operators_yaml_path")
(folder := parser.parse_known_args()[0].install_dir / "autograd/generated").mkdir(parents=True, exist_ok=True)
(folder / "VariableType_0.cpp").write_text("")
"""


def write_selective_checkout(folder):
    headers = ("ATen/record_function.h", "ATen/core/dispatch/Dispatcher.h", "torch/csrc/api/include/torch/torch.h")
    headers += ("torch/library.h", "torch/csrc/autograd/function.h", "torch/csrc/jit/api/module.h")
    headers += ("torch/csrc/jit/ir/ir.h",)
    names = "".join(f"_(aten, {name})\n" for name in ("twice", "negate", "square", "fourfold"))
    return write_tree(
        folder,
        {
            "CMakeLists.txt": _LISTS,
            "LICENSE": "The terms of the checkout\n",
            "version.txt": "2.9.0a0\n",
            "setup.py": "python_min_version = (3, 9, 0)\n",
            "include/ATen/ATen.h": _HEADER,
            "include/ATen/core/aten_interned_strings.h": names,
            **{f"include/{name}": "#include <ATen/ATen.h>\n" for name in headers},
            "share/cmake/Torch/TorchConfig.cmake": "set_target_properties(torch PROPERTIES CXX_STANDARD 17)\n",
            "aten/src/ATen/ATen.h": "",
            "aten/src/ATen/native/kernels.cpp": _KERNELS,
            "c10/dispatcher.cpp": _DISPATCHER,
            "torch/csrc/stub.c": "",
            "torch/script.h": "#define ANSWER 1\n",
            "torch/csrc/lazy/lazy.cpp": '#include <cstdlib>\nstatic char* unset = getenv("the lazy backend");\n',
            "torch/nativert/kernels/Kernels.cpp": '#include <cstdlib>\nstatic char* unset = getenv("nativert");\n',
            "torchgen/gen.py": _GENERATOR,
            "tools/setup_helpers/generate_code.py": _AUTOGRAD_GENERATOR,
            "third_party/helper/helper.cpp": "int helper(int value) { return value; }\n",
            "third_party/helper/COPYING": "The terms of the helper\n",
            **{f"third_party/{name}/README": "" for name in ("eigen", "benchmark", "googletest")},
        },
    )
