// Trains a small convolutional network to tell horizontal from vertical stripes.
#include <torch/torch.h>

#include <iostream>

struct NetImpl : torch::nn::Module {
  NetImpl() {
    register_module("conv", conv);
    register_module("norm", norm);
    register_module("head", head);
  }

  torch::Tensor forward(torch::Tensor x) {
    x = torch::relu(norm(conv(x)));
    return head->forward(torch::max_pool2d(x, 2).flatten(1));
  }

  torch::nn::Conv2d conv{torch::nn::Conv2dOptions(1, 4, 3)};
  torch::nn::BatchNorm2d norm{4};
  torch::nn::Sequential head{torch::nn::Linear(36, 16), torch::nn::ReLU(), torch::nn::Linear(16, 2)};
};
TORCH_MODULE(Net);

int main() {
  torch::manual_seed(0);
  auto labels = torch::arange(64) % 2;
  auto stripes = (torch::arange(8) % 2).to(torch::kFloat).expand({8, 8});
  auto images = torch::stack({stripes, stripes.t()}).index({labels}).unsqueeze(1) + 0.1 * torch::randn({64, 1, 8, 8});

  Net net;
  torch::optim::Adam optimizer(net->parameters(), 0.02);
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    torch::nn::functional::cross_entropy(net(images), labels).backward();
    optimizer.step();
  }
  std::cout << "correct " << net(images).argmax(1).eq(labels).sum().item<int64_t>() << " of 64\n";
}
