// Fits a line to a custom dataset, read in batches by a data loader. The argument is the number of epochs.
#include <torch/torch.h>

#include <iostream>
#include <string>

class NoisyLine : public torch::data::Dataset<NoisyLine> {
 public:
  explicit NoisyLine(int64_t count) : inputs_(torch::randn({count, 1})) {
    targets_ = 3 * inputs_ - 1 + 0.01 * torch::randn({count, 1});
  }

  torch::data::Example<> get(size_t index) override { return {inputs_[index], targets_[index]}; }

  torch::optional<size_t> size() const override { return inputs_.size(0); }

 private:
  torch::Tensor inputs_;
  torch::Tensor targets_;
};

int main(int argc, char** argv) {
  torch::manual_seed(0);
  int epochs = argc > 1 ? std::stoi(argv[1]) : 10;
  auto loader = torch::data::make_data_loader(NoisyLine(256).map(torch::data::transforms::Stack<>()),
                                              torch::data::DataLoaderOptions(32).workers(2));
  torch::nn::Linear line(1, 1);
  torch::optim::SGD optimizer(line->parameters(), 0.1);
  for (int epoch = 0; epoch < epochs; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      torch::mse_loss(line(batch.data), batch.target).backward();
      optimizer.step();
    }
  }
  std::cout.precision(2);
  std::cout << "slope " << line->weight.item<double>() << ", offset " << line->bias.item<double>() << "\n";
}
