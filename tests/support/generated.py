"""Seeded programs that mix torch's operations, modules and containers in ways that no example does."""

import random

_UNARY = ["relu()", "tanh()", "abs().sqrt()", "softmax(1)", "flip({0})", "clamp(-0.5, 0.5)", "cumsum(1)", "t().t()"]
_LAYERS = [
    *("nn::Linear(4, 4)", "nn::ReLU()", "nn::GELU()", "nn::Dropout(0.2)", "nn::BatchNorm1d(4)", "nn::Softplus()"),
    *("nn::LayerNorm(nn::LayerNormOptions({4}))", "nn::PReLU()", "nn::Functional(torch::sigmoid)"),
]
_LOSSES = ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"]
_OPTIMISERS = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"]
_TYPES = ["float", "double", "int64_t", "at::Half", "at::BFloat16"]
_BEFORE = ["", "#include <fstream>\n", '#include <string>\nstruct Early { std::string name = "early"; };\n']


def _statement(draw):
    pick, number = draw.choice, draw.randint(1, 3)
    layers = ", ".join(["nn::Linear(4, 4)", *draw.sample(_LAYERS, 3)])
    kind = pick(_TYPES)
    return pick(
        [
            f"x = x.{pick(_UNARY)}.{pick(_UNARY)} * {number};",
            # C++ leaves the order of these draws to the compiler.
            f"x = torch::{pick(['add', 'sub', 'maximum'])}(torch::randn({{4, 4}}) + x, torch::rand({{4, 4}}));",
            f"x = x + x.index({{torch::indexing::Slice(), {number}}}).view({{4, 1}});",
            f"""nn::Sequential net({layers});
    torch::optim::{pick(_OPTIMISERS)} optimiser(net->parameters(), 0.0{number});
    nn::functional::{pick(_LOSSES)}(net->forward(x), torch::ones_like(x)).backward();
    optimiser.step();
    x = std::dynamic_pointer_cast<nn::SequentialImpl>(net->clone())->forward(x).detach();""",
            f"""auto typed = (x * 8).to(c10::CppTypeToScalarType<{kind}>::value);
    auto cells = typed.accessor<{kind}, 2>();
    for (int row = 1; row < 4; ++row) cells[row][{number}] = cells[row - 1][0] * cells[row][1] / {number} + 1;
    x = typed.to(torch::kFloat).tanh();""",
            f"""c10::Dict<std::string, c10::List<int64_t>> dict;
    dict.insert("k{number}", c10::List<int64_t>({{{number}, 7}}));
    std::cout << c10::IValue(c10::ivalue::Tuple::create(dict, {number}.5, "text")) << "\\n";""",
            f"""try {{ x.size({number + 2}); c10::IValue({number}).toTensor(); }}
    catch (const c10::Error& error) {{ std::cout << error.msg() << "\\n"; }}""",
            f"""try {{ c10::IValue({number}.5).toInt(); }}
    catch (const c10::Error& error) {{ std::cout << error.msg() << "\\n"; }}""",
            """std::stringstream saved;
    torch::save(std::vector{x, x * 2}, saved);
    std::vector<torch::Tensor> loaded;
    torch::load(loaded, saved);
    x = torch::stack(loaded).mean(0);""",
            f"""using namespace torch::data;
    auto loader = make_data_loader(datasets::TensorDataset(x).map(transforms::Stack<TensorExample>()), 1);
    for (auto& batch : *loader) x[{number}] += batch.data[0];""",
            "std::cout << x.dtype().name() << (x.dtype().id() == caffe2::TypeMeta::Id<float>()) << x.options();",
        ]
    )


def generated_program(seed, length=12):
    draw = random.Random(seed)
    steps = "".join(f"  {{\n    {_statement(draw)}\n  }}\n  show(x);\n" for _ in range(length))
    return f"""\
{draw.choice(_BEFORE)}#include <torch/torch.h>
#include <iostream>
namespace nn = torch::nn;
void show(const torch::Tensor& x) {{ std::cout << std::hexfloat << x.sum().item<double>() << "\\n"; }}
int main() {{
  torch::set_num_threads(1);
  torch::manual_seed({seed});
  auto x = torch::randn({{4, 4}});
{steps}}}
"""
