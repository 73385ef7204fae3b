// loop MODEL SIDE RUNS: the loop that one would write without `model run`. It prints the median of the seconds.
#include <torch/script.h>

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <chrono>
#include <iostream>

template <class Call>
void time_calls(int runs, Call call) {
  for (int count = 0; count < 3; ++count) call();
  std::vector<double> seconds;
  for (int count = 0; count < runs; ++count) {
    auto start = std::chrono::steady_clock::now();
    call();
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(seconds.begin(), seconds.end());
  std::cout << seconds[(runs - 1) / 2] << "\n";
}

int main(int, char** argv) {
  std::string path = argv[1];
  int side = std::stoi(argv[2]), runs = std::stoi(argv[3]);
  auto input = torch::rand({1, 3, side, side});
  if (path.back() == '2') {
    torch::inductor::AOTIModelPackageLoader package(path);
    c10::InferenceMode inference;
    time_calls(runs, [&] { package.run({input}); });
  } else {
    auto module = torch::jit::load(path);
    c10::InferenceMode inference;
    time_calls(runs, [&] { module.forward({input}); });
  }
}
