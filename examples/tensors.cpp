// Solves a small least-squares problem and checks a gradient.
#include <torch/torch.h>

#include <iostream>

int main() {
  auto x = torch::linspace(0, 1, 16, torch::kDouble);
  auto design = torch::stack({torch::ones_like(x), x}, 1);
  auto y = 2 + 3 * x;
  auto weights = torch::linalg_solve(design.t().mm(design), design.t().mv(y));

  auto point = torch::tensor({3.0}, torch::requires_grad());
  point.pow(2).sum().backward();
  std::cout << "slope " << weights[1].item<double>() << ", gradient " << point.grad().item<double>() << "\n";
}
