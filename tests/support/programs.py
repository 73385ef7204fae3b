"""For tests whose flags or SDK need compiled headers of their own, where the smallest umbrella is the quickest."""


def sum_of_ones(count):
    includes = "#include <ATen/core/Tensor.h>\n#include <ATen/ops/ones.h>\n#include <iostream>\n"
    return f"{includes}int main() {{ std::cout << at::ones({{{count}}}).sum().item<int>(); }}\n"
