"""A resumed run shuffles as one that was never interrupted, whichever loaders have generators."""

import pytest
import torch
import torch._dynamo  # or every launch would import it
from torch.utils.data import DataLoader

import paceline
from paceline.worker.data.order import Shufflers, draw

DATA = torch.arange(12.0).reshape(12, 1)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def shuffled(generator, batch=6):
    return DataLoader(DATA, batch, shuffle=True, generator=generator)


def lasting(*seeds):
    loaders = [shuffled(seeded(seed)) for seed in seeds]
    return lambda epoch: loaders


def by_epoch(*seeds):
    loaders = lasting(*seeds)(0)
    return lambda epoch: [loaders[epoch % len(loaders)]]


def lasting_generators(*seeds):
    generators = [seeded(seed) for seed in seeds]
    return lambda epoch: map(shuffled, generators)


def one_generator():
    first = shuffled(seeded(1))
    return lambda epoch: [first, first, shuffled(first.generator, 4)]


SCRIPTS = {
    "two": lambda: lasting(1, 2),
    "three of one seed": lambda: lasting(1, 1, 1),
    "by epoch": lambda: by_epoch(1, 2, 3),
    "by epoch, of one seed": lambda: by_epoch(1, 1),
    "new loaders": lambda: lasting_generators(1, 2),
    "one generator": one_generator,
    "new seeds": lambda: lambda epoch: lasting(epoch, 10 + epoch)(0),
    "the same seed anew": lambda: lambda epoch: lasting(1)(0),
    "two of the same seed anew": lambda: lambda epoch: lasting(1, 1)(0),
}


def passes(script, resumed=(0, -1), state=None):
    """By epoch and loop, the order that was drawn and what a checkpoint would hold."""
    loaders, shufflers, found = SCRIPTS[script](), Shufflers(), {}
    for epoch in range(resumed[0], 5):
        for loop, loader in enumerate(loaders(epoch)):
            shufflers.meet(loader)
            if (epoch, loop) == resumed:
                shufflers.restore(state, shared=True)
            elif (epoch, loop) > resumed:
                order = draw(loader, 1)[0].state()["indices"].tolist()
                found[epoch, loop] = order, shufflers.state()
    return found


@pytest.mark.parametrize("script", SCRIPTS)
def test_from_any_pass_and_again_from_the_next(script):
    whole = passes(script)
    for place, (_, state) in whole.items():
        for _ in range(2):
            rest = passes(script, place, state)
            assert {at: rest[at][0] for at in rest} == {at: whole[at][0] for at in rest}, place
            if rest:
                place, (_, state) = next(iter(rest.items()))


def test_loaders_that_have_gone_do_not_pile_up():
    shufflers = Shufflers()
    for seed in range(100):
        shufflers.meet(shuffled(seeded(seed)))
    assert len(shufflers.state()) < 20


@pytest.mark.parametrize("script", ["two", "the same seed anew", "two of the same seed anew"])
def test_a_resumed_launch_equals_the_plain_loop(script, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def train(epochs):
        model, loaders, seen = torch.nn.Linear(1, 1), SCRIPTS[script](), []
        with paceline.join(model, torch.optim.SGD(model.parameters(), lr=0.01)) as run:
            for epoch in run.epochs(epochs):
                for loader in loaders(epoch):
                    for x in run.batches(loader):
                        if run.is_main:  # not on a spare batch
                            seen.append(x)
                        (loss := model(x).mean()).backward()
                        run.step(loss)
        return torch.cat(seen).flatten().tolist()

    first = paceline.launch(lambda: train(2), workers=1, out=tmp_path / "run")
    rest = paceline.launch(lambda: train(4), workers=1, out=tmp_path / "run", resume=True)
    loaders = SCRIPTS[script]()
    plain = [x for epoch in range(4) for loader in loaders(epoch) for x in loader]
    assert [*first, *rest] == torch.cat(plain).flatten().tolist()
