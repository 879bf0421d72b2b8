"""A group of real processes runs each case's runner once, beside the unsplit model.

Prints a line of JSON for each case and process.
"""

import copy
import json
import os
import sys
import tempfile
import traceback
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from exchange.meshes import communicator_of
from parallel.tensor_models import (
    ELEMENTWISE,
    MIXING,
    AlexNet,
    Attending,
    Between,
    Forces,
    Gated,
    Pooled,
    Repeated,
    frozen,
    mlp,
)
from torch import nn
from torch.nn.functional import cross_entropy

from paceline.api.splitting import runner_for
from paceline.errors import UsageError
from paceline.net.mesh import Mesh
from paceline.net.secret import new_secret
from paceline.parallel.base import Station
from paceline.parallel.mail import Mail
from paceline.parallel.splits import as_split
from paceline.parallel.task import PieceTask
from paceline.state.absent import release

SIZE = 3
ROWS, IMAGES = (6, 5), (7, 3, 6, 6)
TENSOR, HYBRID = f"tensor:size={SIZE}", f"hybrid:size={SIZE}"
relu = ELEMENTWISE["relu"]


def plain_sequence(*widths):
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), *mlp(32, *widths))


EQUAL = {
    **{name: (partial(Between, f), TENSOR, ROWS) for name, f in (ELEMENTWISE | MIXING).items()},
    **{f"{n}, unforeseen": (partial(Between, f, relu), TENSOR, ROWS) for n, f in MIXING.items()},
    "no bias": (partial(Between, relu, bias=False), TENSOR, ROWS),
    "frozen column": (lambda: frozen(Between(relu), "up"), TENSOR, ROWS),
    "frozen row": (lambda: frozen(Between(relu), "down"), TENSOR, ROWS),
    "reversed plan": (partial(Between, relu), f"{TENSOR},columns=down,rows=u*", ROWS),
    "only columns": (partial(Between, relu), f"{TENSOR},columns=up/down", ROWS),
    "narrow": (partial(mlp, 5, 2, 4, 1, 9, 7), TENSOR, ROWS),
    "narrow by name": (partial(mlp, 5, 2, 9, 7), f"{TENSOR},columns=*", ROWS),
    "one layer": (partial(nn.Linear, 5, 7), TENSOR, (1, 5)),
    "gated": (Gated, TENSOR, ROWS),
    "called again": (partial(Repeated, False), TENSOR, ROWS),
    "called again, reentrant": (partial(Repeated, True), TENSOR, ROWS),
    "second derivative": (Forces, TENSOR, ROWS),
    "attention, tied": (Attending, TENSOR, ROWS),
    "alexnet": (AlexNet, HYBRID, IMAGES),
    "a piece of 4": (AlexNet, HYBRID, (4, *IMAGES[1:])),
    "a piece of 1": (AlexNet, HYBRID, (1, *IMAGES[1:])),
    "frozen trunk": (lambda: frozen(AlexNet(), "features"), HYBRID, IMAGES),
    "channels last": (lambda: AlexNet().to(memory_format=torch.channels_last), HYBRID, IMAGES),
    "sequential": (partial(plain_sequence, 9, 7), HYBRID, IMAGES),
    "narrow boundary": (partial(plain_sequence, 2, 7), HYBRID, IMAGES),
    "dense in the trunk": (
        partial(Pooled, lambda m, h: m.head(h * m.excite(h).sigmoid()) + m.gain),
        HYBRID,
        IMAGES,
    ),
}


def loss_fn(output, y):
    return cross_entropy(getattr(output, "logits", output), y)


class Case:
    """Does the group's part by hand."""

    def __init__(self, mail, build, spec, shape, autocast=None):
        torch.manual_seed(0)
        self.mail, self.model = mail, build()
        self.x, self.y = torch.randn(shape), torch.randint(7, shape[:1])
        if autocast:
            self.model, self.x = self.model.float(), self.x.float()
        self.unsplit = copy.deepcopy(self.model)
        self.station = Station(self.model, torch.device("cpu"), mail, autocast_type=autocast)
        self.runner = runner_for(as_split(spec), self.station)
        self.runner.arrange(self.task())
        self.arrangement = runner_for(as_split(spec), self.station).arrange(self.task(lead=True))
        self.held = dict(self.model.named_parameters())
        for name, parameter in self.held.items():
            if self.arrangement.holdings[name].dim is not None:
                shard = self.part(name, parameter.detach()).clone()
                self.held[name] = nn.Parameter(shard, parameter.requires_grad)
                release(parameter)
        self.runner.adopt(self.arrangement, SimpleNamespace(tensors=self.held))
        self.model.in_trial = self.unsplit.in_trial = None

    def task(self, lead=False, loss=loss_fn):
        return (
            PieceTask(self.model, self.x, self.y, loss) if lead or not self.mail.position else None
        )

    def part(self, name, whole):
        holding = self.arrangement.holdings[name]
        if holding.dim is None:
            return whole
        return whole.split(holding.sizes, holding.dim)[self.mail.position]

    def run(self, loss=loss_fn):
        torch.manual_seed(1)
        self.runner.run(self.task(loss=loss))
        assert not any("forward" in vars(module) for module in self.model.modules())

    def compare(self, **tolerance):
        """Gives what the processes traded."""
        trades, trade = [], self.runner._team.trade
        self.runner._team.trade = lambda what, pieces: trades.append(what) or trade(what, pieces)
        self.run()
        torch.manual_seed(1)
        with self.station.autocast():
            output = self.unsplit(self.x.clone())
        loss_fn(output, self.y).backward()
        for name, parameter in self.unsplit.named_parameters():
            gradient = self.held[name].grad
            if parameter.grad is None:
                assert gradient is None, name
                continue
            assert type(gradient) is torch.Tensor, name
            tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-12}
            torch.testing.assert_close(gradient, self.part(name, parameter.grad), **tolerance)
        return trades


def equal(mail, case):
    return Case(mail, *case).compare()


def under_autocast(mail):
    return Case(mail, Gated, TENSOR, ROWS, torch.bfloat16).compare(rtol=0.05, atol=0.003)


def a_later_fast_path(mail):
    """In this state the encoder layer would read its weights itself."""
    case = Case(mail, Attending, TENSOR, ROWS)
    for model in case.model, case.unsplit:
        model.eval().requires_grad_(False).head.bias.requires_grad_()
    for name, shard in case.held.items():
        shard.requires_grad_(name == "head.bias")
    return case.compare()


def masks(mail):
    """Of equal samples: those of the trunk's dropout, and those of the head's."""
    case, seen = Case(mail, partial(AlexNet, 0.5), HYBRID, IMAGES), []
    for dropout in case.model.classifier[0], case.model.classifier[3]:
        dropout.register_forward_pre_hook(lambda _, args: args[0] * 0 + 1)
        dropout.register_forward_hook(lambda *call: seen.append(call[2].tolist()))
    case.run()
    return seen


def refusal(case, **arguments):
    try:
        case.run(**arguments)
    except UsageError as error:
        return str(error)


def a_new_path(mail):
    case = Case(mail, partial(Pooled, lambda m, h: m.head(h)), HYBRID, IMAGES)
    case.model.rest = lambda m, h: m.head(h) + h.mean()
    return refusal(case)


def a_private_stream(mail):
    case = Case(mail, *EQUAL["relu"])
    own = torch.Generator().manual_seed(mail.position)
    case.model.register_forward_pre_hook(lambda _, args: args[0] + torch.randn(5, generator=own))
    return refusal(case)


def a_hook_in_one_process(mail):
    """The last case, since it leaves letters behind."""
    case = Case(mail, *EQUAL["relu"])
    if mail.position == 0:
        case.model.up.register_forward_hook(lambda *call: call[2].tolist() and None)
    return refusal(case)


def work(position, path, secret):
    store, mesh = dist.FileStore(path, SIZE), Mesh("127.0.0.1", secret, 60)
    store.set(str(position), json.dumps(mesh.endpoint))
    mail = Mail(communicator_of(mesh, [tuple(json.loads(store.get(str(n)))) for n in range(SIZE)]))
    jobs = {name: partial(equal, case=case) for name, case in EQUAL.items()}
    jobs |= {f.__name__: f for f in (under_autocast, a_later_fast_path, masks)}
    jobs |= {f.__name__: f for f in (a_new_path, a_private_stream, a_hook_in_one_process)}
    for name, job in jobs.items():
        try:
            line = json.dumps([name, position, job(mail)])
        except BaseException:
            print(f"{name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            os._exit(1)
        os.write(1, f"{line}\n".encode())
    assert not dist.is_initialized()
    mail.close()


if __name__ == "__main__":
    import paceline.parallel.tensor.hybrid  # noqa: F401  once, and not in each process

    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            work, (f"{folder}/store", new_secret()), SIZE, start_method="fork"
        )
