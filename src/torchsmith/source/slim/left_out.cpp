// Linked into a slim program. The dispatcher calls this for an operator that has no kernel.
#include <ATen/core/dispatch/Dispatcher.h>

namespace {

void left_out(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack*) {
  const std::string& name = op.operator_name().name;
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, "The operator ", name, " was left out of this program, since it did not run while `torchsmith bundle "
      "--slim` tried the program. Bundle it again with arguments after -- that make it run, or with --operator ", name);
}

const bool is_registered = [] {
  // An operator that takes no tensor, such as aten::rand, is looked up under Undefined.
  for (auto key : {c10::DispatchKey::Undefined, c10::DispatchKey::CPU, c10::DispatchKey::QuantizedCPU,
                   c10::DispatchKey::SparseCPU, c10::DispatchKey::SparseCsrCPU, c10::DispatchKey::NestedTensorCPU}) {
    auto kernel = c10::KernelFunction::makeFromBoxedFunction<&left_out>();
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerFallback(key, kernel, "torchsmith"));
  }
  return true;
}();

}  // namespace
