// The program behind `torchsmith model run`. model/running.py starts it, and reads the one line of JSON that it prints.
//
//   runner MODEL INPUTS WARM_UP RUNS THREADS TOLERANCE
//
// INPUTS is the model again, or a file that has only an example. A negative number asks for the default.

// As one file, so that torch's headers are parsed once.
#include "model.cpp"

#include <ATen/Parallel.h>

#include <chrono>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <utility>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#include <psapi.h>
#else
#include <sys/resource.h>
#endif

namespace {

using Clock = std::chrono::steady_clock;

// Without a number of runs, they go on for this long.
constexpr double kSeconds = 2;
constexpr size_t kFewestRuns = 3, kMostRuns = 100000;
constexpr int64_t kValuesShown = 6;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

uint64_t peak_memory() {
#ifdef _WIN32
  PROCESS_MEMORY_COUNTERS counters{};
  K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
  return counters.PeakWorkingSetSize;
#else
  // On Linux, getrusage also counts the process that started this one.
  std::ifstream status("/proc/self/status");
  uint64_t kilobytes = 0;
  for (std::string word; status >> word;)
    if (word == "VmHWM:" && status >> kilobytes) return kilobytes * 1024;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return usage.ru_maxrss;
#else
  return uint64_t{1024} * usage.ru_maxrss;
#endif
#endif
}

// A GPU's work ends after the call has returned. A copy from it waits for that.
void wait_for(const Tensors& outputs) {
  for (const auto& output : outputs)
    if (!output.is_cpu()) return static_cast<void>(at::empty({1}, output.options()).cpu());
}

bool are_changed(const Tensors& inputs, const Tensors& originals) {
  for (size_t index = 0; index < inputs.size(); ++index)
    if (!difference("", inputs[index], originals[index], 0).is_within_tolerance()) return true;
  return false;
}

template <class Items, class Write>
void write_list(std::ostream& out, const Items& items, Write write) {
  const char* separator = "";
  out << "[";
  for (const auto& item : items) out << std::exchange(separator, ","), write(item);
  out << "]";
}

void write_number(std::ostream& out, double number) { std::isfinite(number) ? out << number : out << "null"; }

void write_output(std::ostream& out, const at::Tensor& output) {
  out << R"({"dtype":")" << name_of(output.scalar_type()) << R"(","shape":)";
  write_list(out, output.sizes(), [&](int64_t size) { out << size; });
  Numbers numbers(output);
  std::vector<double> first;
  for (int64_t index = 0; index < std::min(numbers.size(), kValuesShown); ++index) first.push_back(numbers[index]);
  out << R"(,"first_values":)";
  write_list(out, first, [&](double number) { write_number(out, number); });
  out << "}";
}

void run(char** argv) {
  long warm_up = std::atol(argv[3]), runs = std::atol(argv[4]);
  if (std::atoi(argv[5]) > 0) at::set_num_threads(std::atoi(argv[5]));
  double tolerance = std::atof(argv[6]);

  auto start = Clock::now();
  const Model model(argv[1]);
  double load_seconds = seconds_since(start);
  const Example example = std::strcmp(argv[1], argv[2]) ? Example(argv[2]) : model.example;
  Tensors inputs = example.inputs(), outputs;
  bool changes_inputs = false;
  auto call = [&] {
    if (changes_inputs) inputs = example.inputs();
    auto began = Clock::now();
    outputs.clear();
    outputs = model(inputs);
    wait_for(outputs);
    return seconds_since(began);
  };

  double first_seconds = call();
  std::vector<std::vector<Difference>> comparisons;
  if (example.compared() != "none") comparisons.push_back(example.compare(outputs, tolerance));
  std::ostringstream out;
  out << std::setprecision(17) << R"({"outputs":)";
  write_list(out, outputs, [&](const at::Tensor& output) { write_output(out, output); });
  changes_inputs = are_changed(inputs, example.inputs());

  for (long count = 0; count < warm_up; ++count) call();
  std::vector<double> times;
  start = Clock::now();
  auto is_done = [&] {
    if (runs >= 0) return times.size() >= static_cast<size_t>(runs);
    return times.size() >= kMostRuns || (times.size() >= kFewestRuns && seconds_since(start) >= kSeconds);
  };
  while (!is_done()) times.push_back(call());
  if (example.compared() == "every") comparisons.push_back(example.compare(outputs, tolerance));

  out << R"(,"comparisons":)";
  write_list(out, comparisons, [&](const std::vector<Difference>& differences) {
    write_list(out, differences, [&](const Difference& one) {
      out << R"({"tolerance":)" << one.tolerance << R"(,"mismatch":")" << one.mismatch << R"(","largest":)";
      write_number(out, one.largest);
      out << "}";
    });
  });
  out << R"(,"peak_memory_bytes":)" << peak_memory() << R"(,"threads":)" << at::get_num_threads();
  out << std::setprecision(6) << R"(,"load_seconds":)" << load_seconds << R"(,"first_seconds":)" << first_seconds;
  out << R"(,"seconds":)";
  write_list(out, times, [&](double seconds) { out << seconds; });
  std::cout << "\ntorchsmith-result " << out.str() << "}" << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 7) throw std::runtime_error("`torchsmith model run` starts this program");
    // A package from elsewhere has no stored signature, but a recent one can check its inputs itself.
    static char request[] = "AOTI_RUNTIME_CHECK_INPUTS=1";
    if (!stored::Archive(argv[1]).has("example.json")) putenv(request);
    run(argv);
  } catch (const InputError& error) {
    std::cout << "\ntorchsmith-refused " << error.what() << std::endl;
    return 2;
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << std::endl;
    return 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    return 1;
  }
}
