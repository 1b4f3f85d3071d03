"""Models as people write them. Each maps (batch, 4, 6) to (batch, 3), unless it takes tokens."""

import random

import torch
from torch import nn
from torch.nn.utils import parametrizations


class Wrapped(nn.Module):
    """`head(features(self, x))`, with the layers given by name."""

    def __init__(self, features, width, **layers):
        super().__init__()
        self.features = features
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.features(self, x))


def dense(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(24, 5), nn.Tanh(), *middle, nn.Tanh(), nn.Linear(5, 3))


def tied():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight
    return dense(first, nn.Tanh(), second)


def reused():
    layer = nn.Linear(5, 5)
    return dense(layer, nn.Tanh(), layer)


def recurrent(kind, **options):
    layer = kind(6, 4, batch_first=True, **options)
    return Wrapped(lambda m, x: m.rnn(x)[0][:, -1], 8 if options.get("bidirectional") else 4, rnn=layer)


def branching(m, x):
    x = x.mean(1)
    for _ in range(1 if x[0, 0].item() > 0 else 2):
        x = m.layer(x).tanh()
    return x


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


def counting(m, x):
    m.calls += 1
    return x.mean(1) * m.calls


class Closing(nn.Module):
    """Its lambda closes over `self`, and its head is registered first."""

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(5, 3), nn.Linear(6, 5)
        self.features = lambda x: self.body(x.mean(1)).tanh()

    def forward(self, x):
        return self.head(self.features(x))


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.kept = nn.Linear(6, 5), nn.Linear(5, 3), {}
        self.body.register_forward_hook(lambda layer, inputs, output: self.kept.update(features=output))

    def forward(self, x):
        self.body(x.mean(1))
        return self.head(self.kept["features"].tanh())


TRACEABLE = {
    "tied": tied,
    "reused module": reused,
    "frozen": lambda: dense(nn.Linear(5, 5).requires_grad_(False)),
    "unused": lambda: Wrapped(lambda m, x: m.used(x.mean(1)), 5, spare=nn.Linear(5, 5), used=nn.Linear(6, 5)),
    "in-place": lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), dense(nn.Linear(5, 5), nn.ELU(inplace=True))),
    "weight norm": lambda: dense(parametrizations.weight_norm(nn.Linear(5, 5))),
    "spectral norm": lambda: dense(parametrizations.spectral_norm(nn.Linear(5, 5))).eval(),
    "orthogonal": lambda: dense(parametrizations.orthogonal(nn.Linear(5, 5), orthogonal_map="cayley")),
    "1-D convolution": lambda: Wrapped(lambda m, x: m.conv(x).tanh().mean(2), 5, conv=nn.Conv1d(4, 5, 3)),
    "grouped convolution": lambda: Wrapped(
        lambda m, x: m.conv(x.view(-1, 4, 2, 3)).tanh().mean((2, 3)), 6, conv=nn.Conv2d(4, 6, 2, groups=2)
    ),
    "RNN": lambda: recurrent(nn.RNN),
    "GRU": lambda: recurrent(nn.GRU, bidirectional=True),
    "LSTM": lambda: recurrent(nn.LSTM, num_layers=2),
    "attention": lambda: Wrapped(
        lambda m, x: m.block(x).tanh().mean(1), 6, block=nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True)
    ),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 4), dense()),
    "custom function": lambda: Wrapped(lambda m, x: Square.apply(m.layer(x.mean(1))), 5, layer=nn.Linear(6, 5)),
}

DATA_DEPENDENT = {
    "control flow": lambda: Wrapped(branching, 6, layer=nn.Linear(6, 6)),
    "shapes": lambda: Wrapped(lambda m, x: m.layer(x.mean(1) + x[x > 0].mean()), 6, layer=nn.Linear(6, 6)),
}

STATEFUL = {
    "Python's random": lambda: Wrapped(lambda m, x: x.mean(1) * random.random(), 6),
    "a hook": Hooked,
    "a counter": lambda: Wrapped(counting, 6, calls=0),
}
