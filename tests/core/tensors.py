"""What stands in for a model. A gradient maps each sample to its coefficient, so an update shows
exactly what went into it, and a model is the list of its updates."""

from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import torch

from paceline.comm.base import TrainContext
from paceline.state import tree
from paceline.state.layout import Layout

UNIT = 2.0  # workers stage half of the summed gradient, so that a forgotten factor shows
WIDTH = 1024
"""The length of a shard's one tensor. As weights, it has its version at both ends. As a gradient,
it has one element between those, whose position names an entry of `Cluster.pushes`."""

_RANDOM = tree.encode(None)


class Sample(tuple):
    """The number of its pass, its batch, and its position in that."""

    read = 0  # the updates in the weights that its gradient was computed on


def loss_of(sample):
    number, batch, position = sample
    return 100 * number + (batch if isinstance(batch, int) else sum(batch)) + position


def tensors_of(sample):
    """Every sample touches tensor 0, and a few touch tensor 1."""
    return (0, 1) if sample[2] == 9 and sample[1] % 3 == 1 else (0,)


def combine(scaled):
    """The sum of (factor, gradient) pairs, rounded so that the order of the sum does not show."""
    total = defaultdict(float)
    for factor, gradient in scaled:
        for sample, value in gradient.items():
            total[sample] += factor * value
    return {sample: round(value, 9) for sample, value in total.items()}


class Inert(SimpleNamespace):
    """It has the attributes that it is given, and any other is a method that does nothing."""

    def __getattr__(self, name):
        return lambda *arguments, **keywords: None


class Parts:
    """In the place of `SharedParts`. Each part is a short text, which is its own digest."""

    drift = None
    keep = True

    def __init__(self, state):
        self._state = state
        self._edited = set()

    def edit(self, names, value):
        self._state |= dict.fromkeys(names, value)
        self._edited |= set(names) - {"keep"}  # which is compared by its digest alone

    def settle(self):
        self._edited.clear()

    def edited(self):
        return sorted(self._edited)

    def digests(self):
        return dict(self._state)

    initial_digests = digests

    def frozen(self):
        return ""

    def encode(self, name, shared=""):
        return _RANDOM if name == "random" else [self._state[name].encode()]

    def load(self, parts):
        self._state |= {name: parts[name][0].decode() for name in self._state if name in parts}


class Weights:
    """A tensor for each shard, in a real `TrainContext`. `step` stands for the optimizer."""

    def __init__(self, cluster, step=None):
        shards = cluster.shard_count
        self.tensors = tensors = [torch.zeros(WIDTH, dtype=torch.float64) for _ in range(shards)]
        self._arrays = [tensor.numpy() for tensor in tensors]
        replica = Inert(layout=_layout(shards), parameters=tensors, committed=tensors, devices=())
        replica.live, replica.buffers = tensors.__getitem__, range(99, 99)
        replica.as_built = set
        optimizers = Inert(stock=True, members=[], groups=[], own_keys=set(), steps=0, dump=list)
        optimizers.step = step
        clip_norm = 1e9 if cluster.scenario.clip else None  # norms are summed, but none is cut
        gradients = Inert(held={}, amended=False)
        self.context = TrainContext(
            replica, optimizers, gradients, Inert(), clip_norm, False, cluster.strategy
        )

    @property
    def versions(self):
        return {array[end] for array in self._arrays for end in (0, -1)}

    def set(self, version):
        for array in self._arrays:
            array[0] = array[-1] = version


@cache
def _layout(shards):
    return Layout([(str(n), torch.zeros(WIDTH, dtype=torch.float64), 0) for n in range(shards)])
