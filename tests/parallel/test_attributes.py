"""What a split model's modules keep in attributes reaches all processes, or is refused."""

import enum
import logging
import random
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parallel.splitting import Problem, check, mlp, points
from torch import nn

from paceline.errors import UsageError
from paceline.parallel.base import Station
from paceline.parallel.exchange.attributes import Attributes
from paceline.parallel.graph import Splitter
from paceline.parallel.traced import tracer
from paceline.state import tree
from paceline.state.replica import Replica

Pair = namedtuple("Pair", "first second")
LARGE = 1 << 18  # elements


class Kind(enum.Enum):
    SOFT, HARD = 1.0, 1.5


@dataclass
class Config:
    gain: float = 1.0
    kind: Kind = Kind.SOFT
    inner: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(shifts=[0.0]))
    log: logging.Logger = field(default_factory=logging.getLogger)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    def value(self):
        return self.count / 50


class Reading(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.chosen, self.recent = config, {1}, deque([0.0], maxlen=2)
        self.activation, self.schedule = torch.tanh, Slotted().value
        self.long, self.table = [0.0] * 5000, np.zeros(LARGE)
        self.bonus, self.history = 0.1, deque(maxlen=9)

    def forward(self, x):
        config = self.config
        x = self.activation(x) * config.gain * config.kind.value + config.inner.shifts[-1]
        x = x + sum(self.chosen) / 9 + sum(self.recent) + self.schedule() + self.long[-1]
        return x + float(self.table[7]) + getattr(self, "bonus", 0.0)


class Writing(nn.Module):
    """Its hidden state is large, and has a gradient."""

    def __init__(self):
        super().__init__()
        self.hidden, self.seen, self.meter = None, deque(maxlen=3), Slotted()
        self.bank = torch.zeros(LARGE, dtype=torch.float64)

    def forward(self, x):
        x = x + sum(self.seen) + self.meter.value() + self.bank[0]
        x = x if self.hidden is None else x + self.hidden.detach()[0]
        self.hidden = x.mean().expand(LARGE) * 0.5
        self.seen.append(x.mean().item() / 9)
        self.meter.count += 1
        self.bank += 0.01
        return x


def edit(layers, epoch):
    config = layers[0].config
    config.gain, config.kind = config.gain * 0.9, list(Kind)[epoch % 2 - 1]
    config.inner.shifts.append(0.1 * epoch)
    for layer in layers:
        layer.chosen ^= {2, epoch}
        layer.recent.append(0.05 * (epoch + 1))
        layer.activation = partial(F.leaky_relu, negative_slope=0.3) if epoch else F.gelu
        layer.schedule.__self__.count += 3
        layer.long[-1] += 0.1
        layer.table[7] -= 0.1
        layer.unread = lambda: None
        vars(layer).pop("bonus", None)


def chained():
    config, rest = Config(), mlp().model
    model = nn.Sequential(Reading(config), rest[0], Writing(), *rest[1:], Reading(config)).double()
    writing, bank = model[2], model[2].bank

    def between(epoch):
        edit([model[0], model[-1]], epoch)
        model[-1].config.gain += float(bank[0]) + writing.seen[-1] + writing.meter.value()
        writing.hidden, writing.meter.count = None if epoch else writing.hidden.detach() * 2, 0
        writing.seen.clear()
        bank.zero_()

    def each_step():
        if writing.meter.count == 2:
            writing.hidden = writing.hidden.detach() + 1

    return Problem(model, points(48), epochs=3, between=between, each_step=each_step)


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Reading(config := Config()), *mlp().model, Reading(config)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def traced():
    """A history that changes at every step costs one trace, since nothing reads it."""
    model, export, traces = Traced().double(), tracer.export, []
    ends = [model.blocks[0], model.blocks[-1]]

    def each_step():
        ends[0].history.append(len(ends[0].history))
        assert len(traces) <= 3

    def within(run):
        tracer.export = lambda *arguments: traces.append(1) or export(*arguments)

    between = partial(edit, ends)
    return Problem(model, points(48), between=between, each_step=each_step, within=within)


@pytest.mark.parametrize(
    ("build", "parallel", "processes"),
    [
        (chained, "pipeline:stages=3,cut=3/6,micro_batches=1", 3),
        (chained, "tensor", 2),
        (traced, "pipeline:cut=even,micro_batches=2", 2),
    ],
)
def test_edits_and_writes_of_every_kind_give_the_plain_result(tmp_path, build, parallel, processes):
    check(tmp_path, build, parallel, processes)


class Processes:
    """Two copies of a model, whose messages are encoded as they would be between processes."""

    def __init__(self, prepare=lambda model: None):
        self.box, self.models, self.ends = [], [], []
        for position in range(2):
            model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
            outside = prepare(model)
            groups = [{"params": [*model.parameters(), *([] if outside is None else [outside])]}]
            mail = SimpleNamespace(position=position, peers=[1 - position])
            mail.post = lambda peer, label, value: self.box.append(sent(value))
            mail.take = lambda peer, label: self.box.pop()
            self.models.append(model)
            self.ends.append(Attributes(Station(model, None, mail), Replica(model, groups), True))
        self.ends[0].fetch = partial(self.gather, False)
        self.own, self.other = self.models[0][0], self.models[1][0]
        for _ in range(3):
            self.step()

    def step(self, forward=lambda: None):
        self.edits = sent(self.ends[0].edits())
        self.ends[1].imitate(self.edits)
        forward()
        self.writes = [sent(end.writes()) for end in self.ends]
        self.ends[0].merge(self.writes)

    def gather(self, whole=True):
        if wanted := self.ends[0].wanted(whole):
            for end in reversed(self.ends):
                end.gather(*sent(wanted))


def sent(value):
    return tree.decode(tree.encode(value))


def cyclic():
    node = SimpleNamespace(tag=frozenset({1, (2, 3)}))
    node.parts = [node]
    return node


@pytest.mark.parametrize(
    "value",
    [
        OrderedDict(b=[1], a={2}),
        defaultdict(list, a=[1]),
        Pair(deque([1], 4), torch.Size([2])),
        [torch.float16, torch.device("cpu"), b"x", range(3), np.float16(2), nn.ReLU, F.relu],
        Config(log=None),
    ],
)
def test_a_new_value_arrives_with_its_class(value):
    group = Processes()
    group.own.value = value
    group.step()
    assert group.other.value == value and repr(group.other.value) == repr(value)
    group.step()
    assert not group.edits and not any(group.writes)


def test_cycles_generators_and_references_to_the_model_arrive():
    group = Processes()
    streams = [torch.Generator(), np.random.default_rng(1), random.Random(2)]
    group.own.value = [cyclic(), group.models[0][1], group.own.weight, *streams]
    group.step()
    streams[0].manual_seed(5), streams[1].random(), streams[2].random()
    group.step()
    node, module, weight, *copies = group.other.value
    assert node.parts[0] is node and node.tag == {1, (2, 3)}
    assert module is group.models[1][1] and weight is group.other.weight
    assert copies[0].initial_seed() == 5
    assert [each.random() for each in copies[1:]] == [each.random() for each in streams[1:]]


def test_a_large_write_travels_only_when_the_script_reads_it():
    group = Processes()
    group.step(lambda: setattr(group.other, "hidden", torch.ones(2 * LARGE)))
    assert len(repr(group.writes)) < 500 and "hidden" not in vars(group.own)
    assert group.own.hidden.sum() == 2 * LARGE


def late(layer):
    layer.value = lambda: None


def attached(layer):
    layer.value = layer.weight * 2


def lengthened(layer):
    layer.value.append(1)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (late, "lambda .* made after join.* Make it before"),
        (attached, "gradient would be lost"),
        (lengthened, "over 4,096 items.* between epochs"),
    ],
)
def test_what_cannot_travel_is_refused_where_it_is_read(change, phrase):
    group = Processes(lambda model: setattr(model[0], "value", [0] * 5000))
    change(group.own)
    group.step()
    with pytest.raises(UsageError, match=rf"attribute 0\.value, which .*{phrase}"):
        _ = group.other.value
    group.own.value = 3
    group.step()
    assert group.other.value == 3


def test_a_trained_tensor_outside_the_model_is_refused():
    def prepare(model):
        model[0].heat = torch.ones((), requires_grad=True)
        return model[0].heat

    with pytest.raises(UsageError, match=r"0\.heat, which holds a trained tensor"):
        _ = Processes(prepare).other.heat


@pytest.mark.parametrize("make", [lambda: np.zeros(LARGE), lambda: [0] * 5000])
def test_an_edit_that_was_missed_is_refused_when_the_model_is_whole(make):
    group = Processes(lambda model: setattr(model[0], "value", make()))
    group.own.value[9] = 1
    group.step(lambda: group.other.value)
    with pytest.raises(UsageError, match=r"changed the attribute 0\.value during an epoch"):
        group.gather()


def test_a_loss_may_not_read_what_another_process_writes():
    group = Processes()
    group.step(lambda: setattr(group.other, "penalty", 1.5))
    assert group.own.penalty == 1.5
    with pytest.raises(UsageError, match=r"loss_fn= reads .* 0\.penalty"), group.ends[0].in_loss():
        _ = group.own.penalty


def test_layers_may_not_talk_through_an_object():
    def prepare(model):
        model[0].notes, model[1].context = (notes := SimpleNamespace()), {"notes": notes}

    group = Processes(prepare)
    with pytest.raises(UsageError, match=r"0\.notes and the attribute 1\.context share"):
        group.step(lambda: setattr(group.other.notes, "mask", 1))


def test_a_trace_refuses_a_forward_that_changes_an_object():
    class Counting(Traced):
        def forward(self, x):
            self.blocks[0].config.inner.shifts[0] += 1
            return super().forward(x)

    with pytest.raises(UsageError, match=r"changes the attribute blocks\.0\.config"):
        Splitter(model := Counting()).graph((torch.zeros(4, 8),), {})
    assert model.blocks[0].config.inner.shifts == [0]
