"""What passes between the modules of an `nn.Sequential` keeps its class."""

import dataclasses
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import pytest
import torch
from parallel import pipeline_group
from parallel.test_pipeline import Do
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from paceline.errors import UsageError
from paceline.parallel import values

group, mails = pipeline_group.group, pipeline_group.mails


class Two(namedtuple("Two", "a b")):
    def total(self):
        return self.a + self.b


@dataclasses.dataclass(frozen=True, slots=True)
class Slots:
    a: torch.Tensor


class Output(OrderedDict):
    """As Hugging Face's ModelOutput, it has each item as an attribute too."""

    def __init__(self, *, hidden):
        super().__init__(hidden=hidden)
        self.hidden = hidden


class Forgetful(dict):
    """So that the reader must look for each class, as another process does."""

    def __setitem__(self, key, value):
        pass


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: Two(x, x.sin()), lambda v: v.total()),
        (lambda x: Slots(x), lambda v: v.a),
        (lambda x: SimpleNamespace(a=[x, 3]), lambda v: v.a[0] * v.a[1]),
        (lambda x: Output(hidden=x), lambda v: v["hidden"].mul_(2) + v.hidden),
        (lambda x: x.sort(1), lambda v: v.values * v.indices),
        (lambda x: (x, x.shape), lambda v: v[0] * v[1][1:].numel()),
        (lambda x: pack_sequence(x.unbind()), lambda v: torch.stack(unpack_sequence(v))),
        (lambda x: torch.distributions.Normal(x, 1), None),
    ],
)
def test_between_stages_and_to_the_loss(group, monkeypatch, pack, unpack):
    monkeypatch.setattr(values, "_CLASSES", Forgetful())
    read = Do(lambda v, a: a(unpack(v)), nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), Do(pack), read, Do(pack))
    x, y = torch.randn(2, 4, 4)
    if not unpack:
        with pytest.raises(UsageError, match=r"stage 0 hands on.* is a Normal"):
            group("cut=2", model, x).start().run(x, y)
        return
    split = group("cut=2,on=0/1", model, x).start()
    split.run(x, y, lambda out, y: mse_loss(unpack(out), y))
    mse_loss(unpack(model(x)), y).backward()
    split.assert_gradients(model)
