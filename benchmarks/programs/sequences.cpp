// Trains a network of many module types on token sequences, with its own example type and its own way to batch them.
#include <torch/torch.h>

#include <algorithm>
#include <iostream>
#include <sstream>
#include <vector>

struct Sentence {
  std::vector<int64_t> tokens;
  int64_t label;
};

class Sentences : public torch::data::Dataset<Sentences, Sentence> {
 public:
  Sentence get(size_t index) override {
    int64_t label = index % 2;
    return {std::vector<int64_t>(3 + index % 4, 1 + label), label};
  }

  std::optional<size_t> size() const override { return 64; }
};

torch::data::Example<> padded(const std::vector<Sentence>& batch) {
  std::vector<torch::Tensor> rows;
  std::vector<int64_t> labels;
  std::transform(batch.begin(), batch.end(), std::back_inserter(rows), [](auto& one) { return torch::tensor(one.tokens); });
  for (const auto& sentence : batch) labels.push_back(sentence.label);
  return {torch::nn::utils::rnn::pad_sequence(rows, /*batch_first=*/true), torch::tensor(labels)};
}

struct TaggerImpl : torch::nn::Module {
  TaggerImpl() {
    register_module("embed", embed);
    register_module("conv", conv);
    register_module("lstm", lstm);
    register_module("head", head);
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    auto x = conv(embed(tokens).transpose(1, 2)).transpose(1, 2);
    return head->forward(std::get<0>(lstm(x)).mean(1));
  }

  torch::nn::Embedding embed{3, 8};
  torch::nn::Conv1d conv{torch::nn::Conv1dOptions(8, 8, 3).padding(1)};
  torch::nn::LSTM lstm{torch::nn::LSTMOptions(8, 8).batch_first(true)};
  torch::nn::Sequential head{torch::nn::LayerNorm(torch::nn::LayerNormOptions({8})), torch::nn::GELU(),
                             torch::nn::Dropout(0.1), torch::nn::Linear(8, 2)};
};
TORCH_MODULE(Tagger);

int main() {
  torch::manual_seed(0);
  auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(Sentences(), 16);

  Tagger tagger;
  torch::optim::AdamW optimizer(tagger->parameters(), 0.02);
  for (int epoch = 0; epoch < 5; ++epoch) {
    for (auto& sentences : *loader) {
      auto batch = padded(sentences);
      optimizer.zero_grad();
      torch::nn::functional::cross_entropy(tagger(batch.data), batch.target).backward();
      optimizer.step();
    }
  }

  std::stringstream checkpoint;
  torch::save(tagger, checkpoint);
  Tagger restored;
  torch::load(restored, checkpoint);
  restored->eval();
  int64_t correct = 0;
  for (auto& sentences : *loader) {
    auto batch = padded(sentences);
    correct += restored(batch.data).argmax(1).eq(batch.target).sum().item<int64_t>();
  }
  std::cout << "correct " << correct << " of 64, edit " << 0 << "\n";
}
