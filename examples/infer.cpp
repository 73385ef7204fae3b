// Saves a TorchScript module, loads it again and runs it.
#include <iostream>
#include <sstream>
#include <vector>

#include <torch/script.h>

int main() {
  torch::jit::Module source("Scale");
  source.register_parameter("gain", torch::full({3}, 2.0), /*is_buffer=*/false);
  source.define("def forward(self, x):\n  return (x * self.gain).sum()\n");
  std::stringstream archive;
  source.save(archive);

  auto model = torch::jit::load(archive);
  std::vector<torch::jit::IValue> inputs{torch::ones({3})};
  std::cout << "sum " << model.forward(inputs).toTensor().item<float>() << "\n";
}
