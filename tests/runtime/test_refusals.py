"""What would train wrongly is refused, with the fix named. One worker refuses as many would."""

import copy

import pytest
import torch
from live.test_loop import learn, problem
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import paceline


def refused(phrase):
    return pytest.raises(paceline.UsageError, match=phrase)


@pytest.mark.parametrize(
    ("misstep", "fix"),
    [
        (lambda s: s["optimizer"].step(), "Keep one of the two"),
        (lambda s: type(s["optimizer"])(s["optimizer"].param_groups).step(), "was not given"),
        (lambda s: s["schedule"].step(), "Remove that call"),
        (lambda s: s["optimizer"].param_groups[0].update(lr=9), r"\(lr\).*batch_scheduler="),
        (lambda s: s["optimizer"].add_param_group({"params": torch.ones(1)}), "requires_grad"),
        (lambda s: s["run"].step(0.0) or s["run"].step(0.0), "called twice"),
        (lambda s: s["run"].step(torch.ones(3)), "one number"),
        (lambda s: s["run"].step(1.0, note="fine"), "note must be one number"),
        (lambda s: s["run"].every(0), "at least 1"),
    ],
)
def test_in_the_loop(misstep, fix):
    model, optimizer, loader = problem()
    schedule = lr_scheduler.StepLR(optimizer, 1)
    before = model[0].weight.clone()
    with refused(fix), paceline.join(model, optimizer, batch_scheduler=schedule) as run:
        for batch in run.batches(loader):
            misstep({"optimizer": optimizer, "schedule": schedule, "run": run})
            learn(run, batch)
    assert torch.equal(model[0].weight, before)
    optimizer.step()  # it is the script's again


def test_another_optimizer_is_refused_once_its_tensors_outlast_a_piece():
    model, optimizer, loader = problem()
    other = problem()[1]
    with refused(r"was not given \(SGD\).*as a list"), paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            other.step()
            learn(run, batch)
    assert run._worker.steps == 1


def test_one_for_a_temporary_tensor_or_under_every_is_allowed():
    model, optimizer, loader = problem()
    probe = torch.zeros(1, requires_grad=True)
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            noise = torch.zeros(1, requires_grad=True)
            for _ in range(2):
                torch.optim.Adam([noise]).step()
            learn(run, batch)
            if run.every(1):
                probe.grad = torch.ones(1)
                torch.optim.SGD([probe], lr=1).step()
    assert probe.item() == -len(loader)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (lambda o: {"batch_scheduler": lr_scheduler.ReduceLROnPlateau(o)}, "between epochs"),
        (lambda o: {"batch_scheduler": lr_scheduler.StepLR(problem()[1], 1)}, "was not given"),
        (lambda o: {"batch_scheduler": 0.1}, "no step"),
        (lambda o: {"strategy": "asinc"}, "Did you mean 'async'"),
        (lambda o: {"strategy": paceline.Async}, "Pass a string"),
        (lambda o: {"clip_norm": 0}, "above 0"),
        (lambda o: {"micro_batch": 2.5}, "whole number"),
        (lambda o: {"scaler": True}, "GradScaler"),
        (lambda o: {"evaluate": {}}, "function"),
        (lambda o: {"keep": [o]}, "dict of names"),
        (lambda o: {"keep": {"best": 0.5}}, "Put it in a dict"),
        (lambda o: {"keep": {"best": {"f": print}}}, r"keep\['best'\]\['f'\]"),
    ],
)
def test_arguments_of_join(options, fix):
    model, optimizer, _ = problem()
    with refused(fix):
        paceline.join(model, optimizer, **options(optimizer))


def test_models_and_optimizers():
    model, optimizer, _ = problem()
    with refused("first argument"):
        paceline.join(optimizer, model)
    with refused("none of the model's parameters"):
        paceline.join(problem()[0], optimizer)
    with refused("two optimizers"):
        paceline.join(model, [optimizer, torch.optim.Adam(model.parameters())])
    with refused("max_iter=1"):
        paceline.join(model, torch.optim.LBFGS(model.parameters()))
    lazy = nn.LazyLinear(3)
    with refused("Run one batch"):
        paceline.join(lazy, torch.optim.SGD(lazy.parameters()))


def test_a_model_wrapped_in_ddp(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, optimizer, _ = problem()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with refused("Pass the plain model"):
            paceline.join(nn.parallel.DistributedDataParallel(model), optimizer)
    finally:
        torch.distributed.destroy_process_group()


def batched(data):
    return BatchSampler(DistributedSampler(data, 2, 0), 4, drop_last=False)


class Wrapping:
    def __init__(self, samplers):
        self.parts = {"all": samplers}

    def __iter__(self):
        return iter(self.parts["all"][0])

    def __len__(self):
        return len(self.parts["all"][0])


class OwnIteration(DataLoader):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("loader", "fix"),
    [
        (lambda data: DataLoader(data, sampler=DistributedSampler(data, 2, 0)), "shuffle=True"),
        (lambda data: DataLoader(data, None, sampler=batched(data)), "shuffle=True"),
        (lambda data: DataLoader(data, batch_sampler=Wrapping([batched(data)])), "shuffle=True"),
        (lambda data: OwnIteration(data, sampler=DistributedSampler(data, 2, 0)), "shuffle=True"),
        (lambda data: enumerate(DataLoader(data, batch_sampler=batched(data))), "shuffle=True"),
        (lambda data: data, "in a DataLoader"),
        (lambda data: lambda: iter(data), "Call a generator function"),
    ],
)
def test_loaders(loader, fix):
    model, optimizer, plain = problem()
    with refused(fix), paceline.join(model, optimizer) as run:
        run.batches(loader(plain.dataset))


def test_calls_in_the_wrong_place():
    model, optimizer, loader = problem()
    run = paceline.join(model, optimizer)
    with run, refused("belongs in a loop"):
        run.step(0.0)
    with refused("the run has ended"):
        run.batches(loader)
    with refused("entered once"), run:
        pass


@pytest.mark.parametrize("misstep", ["unscale_", "step", "forgetting to scale"])
def test_a_scaler_that_the_script_drives_or_ignores(misstep):
    model, optimizer, loader = problem()
    scaler = torch.amp.GradScaler("cpu")
    with refused("scale"), paceline.join(model, optimizer, scaler=scaler) as run:
        for x, _ in run.batches(loader):
            model(x).mean().backward()
            if misstep != "forgetting to scale":
                getattr(scaler, misstep)(optimizer)
            run.step(0.0)


def test_another_optimizer_may_step_between_epochs_and_in_a_wrapped_step():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model, optimizer, loader = problem()
    probe = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    with paceline.join(model, Wrapper(optimizer)) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                learn(run, batch)
                if run.steps == 7:
                    break
            probe.step()
    assert run.steps == 7


def test_interleaved_loops():
    model, optimizer, loader = problem()
    with refused("one after the other"), paceline.join(model, optimizer) as run:
        for batch, _ in zip(run.batches(loader), run.batches(loader), strict=False):
            learn(run, batch)


def test_an_iterator_for_several_epochs():
    model, optimizer, loader = problem()
    with paceline.join(model, optimizer) as run, refused("function from rank"):
        run.batches(iter(loader), local=True, epochs=2)


def test_a_view_of_a_module_cannot_be_kept():
    model, average = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(paceline.UsageError, match="Pass the module itself"):
        paceline.join(model, optimizer, keep={"average": average.state_dict()})
    with paceline.join(model, optimizer, keep={"best": copy.deepcopy(model.state_dict())}) as run:
        assert run.is_main
