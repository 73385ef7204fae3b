// Spends its time in its own code and in the headers' inline code, so its speed shows the compiler's work.
#include <torch/torch.h>

#include <algorithm>
#include <iostream>
#include <unordered_map>
#include <vector>

int main() {
  torch::set_num_threads(1);
  auto grid = torch::zeros({256, 256});
  auto next = torch::zeros_like(grid);
  grid[128][128] = 1000;
  for (int step = 0; step < 4000; ++step) {
    auto from = grid.accessor<float, 2>();
    auto to = next.accessor<float, 2>();
    for (int64_t row = 1; row < 255; ++row) {
      for (int64_t column = 1; column < 255; ++column) {
        auto around = from[row - 1][column] + from[row + 1][column] + from[row][column - 1] + from[row][column + 1];
        to[row][column] = 1e-3f + around / 4;
      }
    }
    std::swap(grid, next);
  }

  std::vector<int64_t> tokens(3'000'000);
  uint64_t state = 1;
  for (auto& token : tokens) token = (state = state * 6364136223846793005 + 1) >> 48;
  std::unordered_map<int64_t, int64_t> counts;
  for (auto token : tokens) ++counts[token];
  std::sort(tokens.begin(), tokens.end());

  auto total = torch::zeros({});
  for (int step = 0; step < 200'000; ++step) total += grid.index({step % 256, 128}).gt(-1);
  std::cout << "kinds " << counts.size() << ", steps " << total.item<int64_t>() << ", edit " << 0 << "\n";
}
