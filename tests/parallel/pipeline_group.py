"""A pipeline with a thread for each process."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import pytest
import torch
from exchange.meshes import connect, meshes
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from paceline.api.splitting import runner_for
from paceline.parallel.base import Station
from paceline.parallel.mail import Mail
from paceline.parallel.splits import as_split
from paceline.parallel.task import PieceTask


class Shares:
    def __init__(self, model, holdings, position):
        named = model.named_parameters()
        self.tensors = {n: p for n, p in named if n in holdings and position in holdings[n].members}
        self.optimizer = sgd(model)

    def settings(self):
        return self.optimizer.param_groups[0]["lr"]

    def step(self, gradients, lr):
        step(self.optimizer, {self.tensors[name]: g for name, g in gradients.items()}, lr)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)


def step(optimizer, gradients, lr):
    group = optimizer.param_groups[0]
    present, group["lr"] = group["lr"], lr
    for weight, gradient in gradients.items():
        weight.grad = gradient
    optimizer.step()
    optimizer.zero_grad()
    group["lr"] = present


def together(job, size, *columns):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(job, range(size), *columns))


@pytest.fixture(scope="module")
def mails():
    with ExitStack() as stack:
        yield cache(lambda size: [*map(Mail, connect(stack.enter_context(meshes(size))))])


@pytest.fixture
def group(mails):
    class Group:
        def __init__(self, spec, model, x, **settings):
            split = as_split(f"pipeline:{spec}")
            self.stations = [
                Station(copy.deepcopy(model), torch.device("cpu"), mail, **settings)
                for mail in mails(split.stages)
            ]
            self.runners = [runner_for(split, station) for station in self.stations]
            self.first = PieceTask(model, x, None, None)

        def start(self):
            self.arrangement = self.each(lambda runner, task: runner.arrange(task), self.first)[0]
            holdings = self.arrangement.holdings
            self.shares = [Shares(s.model, holdings, n) for n, s in enumerate(self.stations)]
            for runner, shares in zip(self.runners, self.shares, strict=True):
                runner.adopt(self.arrangement, shares)
            return self

        def each(self, call, task=None):
            def job(n, runner):
                try:
                    return call(runner, None if n else task)
                except Exception as error:
                    if len(self.stations) > 1:
                        mails.cache_clear()
                        for station in self.stations:
                            station.mail.fail(error)
                    raise

            return together(job, len(self.runners), self.runners)

        def run(self, x, y, loss_fn=mse_loss, **more):
            task = PieceTask(self.stations[0].model, x, y, loss_fn, **more)
            self.each(lambda runner, task: runner.run(task) or task or runner.linger(), task)
            assert (
                not any(station.mail._boxes for station in self.stations) or self.runners[0].steps
            )
            return task.loss

        def assert_gradients(self, model, **tolerance):
            for name, parameter in model.named_parameters():
                found = [own.tensors[name].grad for own in self.shares if name in own.tensors]
                found = [gradient for gradient in found if gradient is not None]
                assert_close(sum(found) if found else None, parameter.grad, **tolerance)

    return Group
