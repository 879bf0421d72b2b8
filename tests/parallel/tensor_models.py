"""Models that use a dense layer's output in every way that a shard could get wrong."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDE = 11  # three shards of it are uneven


class Between(nn.Module):
    """`middle` gets the model and the first layer's output. The trial sees `in_trial`, if given."""

    def __init__(self, middle, in_trial=None, bias=True):
        super().__init__()
        self.up, self.down = nn.Linear(5, WIDE, bias=bias), nn.Linear(WIDE, 7, bias=bias)
        self.gain = nn.Parameter(torch.randn(WIDE))
        self.table = nn.Parameter(torch.randn(6, WIDE))
        self.middle, self.in_trial = middle, in_trial

    def forward(self, x):
        return self.down((self.in_trial or self.middle)(self, self.up(x))).relu_()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.roll(1, -1)


def through_a_view(model, h):
    h[:, 2:7].mul_(3)
    return h.relu_()


def through_an_alias(model, h):
    alias = h.detach()
    h.sum()
    alias.mul_(2)
    return h


ELEMENTWISE = {
    "relu": lambda m, h: h.relu(),
    "in place": lambda m, h: F.leaky_relu_(h.mul_(2)),
    "activations": lambda m, h: F.gelu(h) + F.silu(h) * F.elu(h) - F.hardswish(h) + F.relu6(h),
    "dropout": lambda m, h: F.dropout(F.dropout(h, 0.3).tanh(), 0.3),
    "dropout as on CUDA": lambda m, h: torch.native_dropout(h, 0.4, True)[0],
    "noise": lambda m, h: h + torch.randn_like(h),
    "parameters": lambda m, h: h * m.gain * m.gain[:1] + m.table,
    "where": lambda m, h: torch.where(h > 0, h, h.float().double() ** 2),
}
MIXING = {
    "softmax": lambda m, h: h.softmax(-1),
    "layer norm": lambda m, h: F.layer_norm(h.relu(), [WIDE], m.gain),
    "views": lambda m, h: h.t().reshape(-1, WIDE).flip(-1),
    "a write to a view": through_a_view,
    "a write to an alias": through_an_alias,
    "a write to another": lambda m, h: m.table.clone().add_(h),
    "numbers": lambda m, h: h * h.max().item() + h.detach().numpy().sum() + h.tolist()[0][-1],
    "a function": lambda m, h: Reversed.apply(h),
    "recomputed": lambda m, h: checkpoint(lambda t: t.cumsum(-1).sin(), h, use_reentrant=False),
}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(5, 8), nn.Linear(5, 8), nn.Linear(8, 7)

    def forward(self, x):
        return self.down(input=F.silu(self.gate(x)) * self.up(x))


class Repeated(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(5, 7), reentrant
        self.block = nn.Sequential(nn.Linear(7, 7), nn.Dropout(0.2), nn.Tanh(), nn.Linear(7, 7))

    def forward(self, x):
        h = self.block[0](self.first(x))
        return checkpoint(self.block, self.block(h), use_reentrant=self.reentrant)


@dataclass
class Outputs:
    logits: torch.Tensor
    others: dict


class Forces(nn.Module):
    """It differentiates itself, and has outputs that the loss ignores."""

    def __init__(self):
        super().__init__()
        self.energy, self.head = mlp(5, 8, 7, activation=nn.Tanh), mlp(5, 9, 7)

    def forward(self, x):
        y = self.energy(x.requires_grad_())
        (force,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return Outputs(y + self.head(force), {"best": y.argmax(-1), "unused": y * 2})


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.layer = nn.TransformerEncoderLayer(8, 2, 13, 0.1, batch_first=True)
        self.head.weight = self.tokens.weight

    def forward(self, x):
        return self.head(self.layer(self.tokens((x.abs() * 2).long() % 7)).mean(1))


def mlp(*widths, activation=nn.ReLU):
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), activation())][:-1])


def frozen(model, name):
    model.get_submodule(name).requires_grad_(False)
    return model


class AlexNet(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 5, 3, padding=1), nn.ReLU(inplace=True)),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(2)
        self.classifier = nn.Sequential(
            *(nn.Dropout(dropout), nn.Linear(20, 13), nn.ReLU(inplace=True)),
            *(nn.Dropout(dropout), nn.Linear(13, WIDE), nn.ReLU(inplace=True), nn.Linear(WIDE, 7)),
        )

    def forward(self, x):
        return self.classifier(torch.flatten(self.avgpool(self.features(x)), 1))


class Pooled(nn.Module):
    """`rest` gets the model and the pooled features."""

    def __init__(self, rest):
        super().__init__()
        self.conv, self.excite, self.head = nn.Conv2d(3, 8, 3), nn.Linear(8, 8), mlp(8, 9, 7)
        self.gain, self.rest = nn.Parameter(torch.zeros(())), rest

    def forward(self, x):
        return self.rest(self, self.conv(x).tanh().mean((2, 3)))
