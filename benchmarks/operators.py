"""Runs PyTorch's own samples for each operator, forward and backward. It needs a Python that has torch.

With a file that is absent, it records the results there. Otherwise it names each operator whose result differs.
"""

import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SAMPLES_OF_EACH = 3
# These return memory as they find it.
UNDEFINED = ("empty", "resize", "jiterator")


def results_of(operator) -> list:
    torch.manual_seed(0)
    dtype = torch.float32 if operator.supports_dtype(torch.float32, "cpu") else torch.int64
    with_gradient = operator.supports_autograd and dtype.is_floating_point
    results = []
    try:
        samples = operator.sample_inputs("cpu", dtype, requires_grad=with_gradient)
        for sample in itertools.islice(samples, SAMPLES_OF_EACH):
            outputs = tree_leaves(operator(sample.input, *sample.args, **sample.kwargs))
            tensors = [one.to_dense() for one in outputs if isinstance(one, torch.Tensor)]
            results += tensors
            if losses := [one.sum().real for one in tensors if one.requires_grad]:
                inputs = [one for one in tree_leaves([sample.input, sample.args]) if getattr(one, "requires_grad", 0)]
                results += [one for one in torch.autograd.grad(losses, inputs, allow_unused=True) if one is not None]
    except Exception as error:
        results.append(torch.tensor(list(type(error).__name__.encode())))
    return [torch.empty(one.shape, dtype=one.dtype).copy_(one.detach().to_dense()) for one in results]


def differ(one: list, other: list) -> bool:
    try:
        # Without optimisation, the compiler rounds in other places.
        torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-4, equal_nan=True)
    except AssertionError:
        return True
    return False


warnings.simplefilter("ignore")
operators = [one for one in op_db if not any(word in one.name for word in UNDEFINED)]
now = {f"{one.name}.{one.variant_test_name}": results_of(one) for one in operators}
if (record := Path(sys.argv[1])).exists():
    before = torch.load(record, weights_only=False)
    print("different:", [name for name in now if differ(now[name], before[name])])
else:
    torch.save(now, record)
    print(len(now))
