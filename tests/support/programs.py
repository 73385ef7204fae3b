EXAMPLES = {
    "train": "correct 64 of 64\n",
    "tensors": "slope 3, gradient 6\n",
    "infer": "sum 6\n",
    "dataset": "slope 3, offset -1\n",
}
"""What each prints."""


def sum_of_ones(count):
    """For tests whose flags or SDK need compiled headers of their own, where the smallest umbrella is quickest."""
    includes = "#include <ATen/core/Tensor.h>\n#include <ATen/ops/ones.h>\n#include <iostream>\n"
    return f"{includes}int main() {{ std::cout << at::ones({{{count}}}).sum().item<int>(); }}\n"


RESNET_18 = """\
import timm
import torch

def make():
    torch.manual_seed(0)
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(1, 3, 224, 224)
"""
