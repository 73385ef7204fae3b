// Classifies points of a custom dataset, which a data loader normalises and batches on two threads.
#include <torch/torch.h>

#include <iostream>

class Blobs : public torch::data::Dataset<Blobs> {
 public:
  explicit Blobs(int64_t count) : labels_(torch::arange(count) % 2) {
    points_ = 4 * labels_.view({-1, 1, 1, 1}) + 0.1 * torch::randn({count, 1, 2, 2});
  }

  torch::data::Example<> get(size_t index) override { return {points_[index], labels_[index]}; }

  std::optional<size_t> size() const override { return points_.size(0); }

 private:
  torch::Tensor labels_;
  torch::Tensor points_;
};

struct Classifier : torch::nn::Module {
  torch::Tensor forward(torch::Tensor x) {
    return torch::log_softmax(output(drop(torch::relu(hidden(x.flatten(1))))), 1);
  }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(4, 8));
  torch::nn::Dropout drop = register_module("drop", torch::nn::Dropout(0.1));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(8, 2));
};

int main() {
  torch::manual_seed(0);
  auto dataset = Blobs(128).map(torch::data::transforms::Normalize<>(2, 2)).map(torch::data::transforms::Stack<>());
  auto loader = torch::data::make_data_loader(dataset, torch::data::DataLoaderOptions(16).workers(2));

  Classifier model;
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
  for (int epoch = 0; epoch < 5; ++epoch) {
    for (auto& batch : *loader) {
      optimizer.zero_grad();
      torch::nll_loss(model.forward(batch.data), batch.target).backward();
      optimizer.step();
    }
  }

  model.eval();
  int64_t correct = 0;
  for (auto& batch : *loader) correct += model.forward(batch.data).argmax(1).eq(batch.target).sum().item<int64_t>();
  std::cout << "correct " << correct << " of 128, edit " << 0 << "\n";
}
