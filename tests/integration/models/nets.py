"""Modules for `torchsmith model export`. This file runs in a Python that has torch."""

import collections

import torch
from torch import nn

print("nets.py prints")


class Mixed(nn.Module):
    """All that a real model may do to its inputs and outputs. It is left in training mode."""

    def __init__(self):
        super().__init__()
        self.embedding, self.linear, self.dropout = nn.Embedding(10, 4), nn.Linear(4, 4), nn.Dropout()

    def forward(self, x, ids, *, mask, extras, scale):
        x.mul_(2)
        hidden = self.dropout(self.linear(x) + self.embedding(ids).sum(1)) * scale
        return {
            "hidden": hidden.t(),
            "nothing": None,
            "parts": [ids.masked_fill(~mask, -1) + 2**60, (hidden > 0, extras["half"] * 2)],
            "extremes": torch.log(extras["brain"] - 1),
        }


def mixed():
    torch.manual_seed(0)
    extras = {"half": torch.ones(2, dtype=torch.float16), "brain": torch.tensor([0, 1, 2], dtype=torch.bfloat16)}
    args = (torch.randn(4, 1).t(), torch.tensor([[1, 2, 9]]))
    return Mixed(), args, {"mask": torch.tensor([[True, False, True]]), "extras": extras, "scale": 3}


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 2).eval(), torch.ones(2, 4)


def of(forward, *inputs):
    return type("Net", (nn.Module,), {"forward": forward})().eval(), inputs or (torch.ones(2, 4),)


def size_branch():
    return of(lambda self, x: x * 2 if x.shape[0] > 5 else x + 5)


def value_branch():
    return of(lambda self, x: x * 2 if x.sum() > 0 else x - 1)


def value_count():
    return of(lambda self, x: x * len(x[x > 0]))


class Branching(nn.Module):
    def forward(self, x):
        return {"y": x * 2 if bool(x.sum() > 0) else x - 1}


def scripted():
    return torch.jit.script(Branching()), torch.ones(2)


def named():
    return of(lambda self, x: collections.namedtuple("Pair", "real complex")(x + 1, torch.fft.fft(x).conj()))


def noisy():
    return of(lambda self, x: x + torch.randn_like(x))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        self.count.add_(1)
        return x + self.count


def counter():
    return Counter(), torch.ones(2)


def alone():
    return nn.Linear(4, 2)


def checkpoint():
    return nn.Linear(4, 2).state_dict(), torch.ones(4)


def wrong_shape():
    return nn.Linear(4, 2), torch.ones(3)


def no_tensor():
    return of(lambda self, x: (x, object()))


def raises():
    import no_such_package  # noqa: F401


def exits():
    raise SystemExit(3)
