// Linked into a program by `torchsmith bundle --slim`. It lists each operator that runs in a file beside the program.
#include <ATen/record_function.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <mutex>
#include <set>
#include <string>

namespace {

int list_file = -1;

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  // These are never freed, since a static object's destructor may still call an operator.
  static auto* mutex = new std::mutex;
  static auto* seen = new std::set<std::string>;
  const std::lock_guard<std::mutex> lock(*mutex);
  if (seen->insert(call.name()).second) dprintf(list_file, "%s\n", call.name());
  return nullptr;
}

at::RecordFunctionCallback callback() {
  const auto path = std::filesystem::read_symlink("/proc/self/exe").concat(".operators");
  list_file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  return at::RecordFunctionCallback(enter);
}

#include "registration.h"

}  // namespace
