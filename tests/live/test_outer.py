"""Outer steps by allreduce, against the same plain PyTorch as those through servers."""

import json

import pytest
import torch
from live import local_models, replaying
from live.faults import Fault, fired
from live.launching import address, launch
from live.test_resume import interrupt, resume, shaped
from live.test_windows import pretend_to_be_far
from sim.simulating import UNEVEN
from sim.test_codecs import trained

import paceline
from paceline.worker import placement


def train(name, faults=(), far=False):
    """`faults` lists a rank, a position, and which arrival there is the fatal one."""
    if far:  # so that its inner steps are granted ahead
        pretend_to_be_far()
    mine = [
        Fault(position, count, "kill")
        for rank, position, count in faults
        if rank == address() and not placement.current.life
    ]
    return replaying.train(name, lambda place, run: [fault.reached(place) for fault in mine])


def log_of(run):
    log = [*map(json.loads, (run.folder / "run" / "events.jsonl").read_text().splitlines())]
    assert [event["exchange"] for event in log if event["event"] == "start"] == ["allreduce"]
    return log


@pytest.mark.parametrize(
    ("strategy", "name", "hosts", "far", "faults"),
    [
        ("diloco:steps=2,via=allreduce", "normed", "aaa", False, [(0, "summing", 2)]),
        ("diloco:steps=2,algorithm=ring", "adamw", "bbcd", True, [(2, "on the wire", 2)]),
        (
            "local-sgd:steps=3,balance=false,via=allreduce",
            "sparse",
            "ab",
            True,
            [(0, "backward", 2)],
        ),
    ],
)
def test_the_log_explains_the_weights_after_a_death(tmp_path, strategy, name, hosts, far, faults):
    flags = (len(hosts), "--strategy", strategy)
    run = launch(tmp_path, train, *flags, hosts=hosts, name=name, faults=faults, far=far).finished()
    assert fired(tmp_path) == [rank for rank, *_ in faults]
    first, *others = results = list(run.results.values())
    for other in others:
        torch.testing.assert_close(other["model"], first["model"], rtol=0, atol=0)
    local_models.assert_explained(name, log_of(run), results, exact=True)


def test_a_joiner_takes_over_the_outer_momentum(tmp_path):
    flags = ("--strategy", "diloco:steps=2,balance=false,via=allreduce")
    flags += ("--max-restarts", 1, "--min-workers", 3)
    faults = [(1, "before the update", 2)]
    run = launch(tmp_path, train, 3, *flags, hosts="aab", name="adamw", faults=faults).finished()
    assert fired(tmp_path) == [1] and len(run.events("joined")) == 1 and len(run.results) == 3
    local_models.assert_explained("adamw", log_of(run), list(run.results.values()), exact=True)


def spoils_a_last_step():
    """Worker 1's second batch ends its first round, so it pushes with a lease that was no good."""
    batches = []

    def at(place, run):
        batches.append(place)
        if address() == 1 and len(batches) == 2:
            run._worker.context.replica.parameters[0].grad.fill_(torch.nan)

    return replaying.train("scheduled", at)


def test_payloads_carry_a_round_whose_last_gradient_was_not_finite(tmp_path):
    flags = ("--strategy", "diloco:steps=2,balance=false,via=allreduce")
    run = launch(tmp_path, spoils_a_last_step, 2, *flags, "--compress", "top-k:ratio=1").finished()
    assert [event["worker"] for event in run.events("non-finite")] == [1]
    expected = replaying.floats(local_models.Rounds("scheduled", log_of(run)).case.model)
    assert len(run.results) == 2
    for result in run.results.values():  # a payload has float32
        torch.testing.assert_close(result["model"], expected, rtol=0, atol=1e-6)


def breaks():
    pretend_to_be_far()
    case = replaying.build("learnable")
    with paceline.join(case.model, case.optimizers) as run:
        for _ in run.epochs(replaying.EPOCHS):
            for number, batch in enumerate(run.batches(case.loader)):
                if (address(), number) == (1, 4):  # in its second round, after an inner step
                    break
                run.step(run.backward(*batch, loss_fn=torch.nn.functional.cross_entropy))
    return replaying.floats(case.model)


def test_a_break_drops_the_inner_steps_that_were_not_pushed(tmp_path):
    flags = ("--strategy", "diloco:steps=3,balance=false,via=allreduce")
    run = launch(tmp_path, breaks, 3, *flags, hosts="bbc").finished()
    assert all(0 < event["samples"] < 600 for event in run.events("epoch"))
    log = [event for event in log_of(run) if event["event"] != "epoch"]  # which are not whole
    expected = replaying.floats(local_models.Rounds("learnable", log).case.model)
    torch.testing.assert_close(run.results, dict.fromkeys(range(3), expected), **replaying.CLOSE)


class LowRankRounds(local_models.Rounds):
    """PowerSGD of rank 1 on the mean pseudo-gradient, with error feedback."""

    def __init__(self, name, log):
        self.errors, self.qs = {}, {}
        super().__init__(name, log)

    def compress(self, parameters):
        for index, parameter in enumerate(parameters):
            if parameter.dim() == 2:
                seeded = torch.Generator().manual_seed(index)
                first = torch.randn(1, parameter.shape[1], generator=seeded, dtype=torch.float64)
                whole = parameter.grad + self.errors.get(index, 0)
                p = whole @ self.qs.get(index, first[0])
                self.qs[index] = whole.T @ (p := p / p.norm())
                parameter.grad = torch.outer(p, self.qs[index])
                self.errors[index] = whole - parameter.grad


def test_powersgd_compresses_the_pseudo_gradients_live_and_simulated(tmp_path):
    strategy, codec = "diloco:steps=2,balance=false", "powersgd:rank=1"
    flags = ("--strategy", strategy, "--compress", codec)
    run = launch(tmp_path, train, 3, *flags, hosts="abc", name="normed", far=True).finished()
    replaying.assert_explained("normed", log_of(run), run.results.values(), True, LowRankRounds)
    (folder := tmp_path / "simulated").mkdir()
    run = trained(folder, "normed", UNEVEN, strategy, codec)
    replaying.assert_explained("normed", run.log, [run.result], True, LowRankRounds)


def test_a_checkpoint_takes_the_outer_momentum_from_servers_to_workers_and_back(tmp_path):
    def flags(via):
        return 1, "--seed", 1, "--strategy", f"diloco:steps=2,via={via}"

    (calm := tmp_path / "calm").mkdir()
    expected = launch(calm, shaped, *flags("server"), shape="epochs").finished()
    interrupt(tmp_path, shaped, *flags("server"), after=5, shape="epochs")
    resume(tmp_path, shaped, *flags("allreduce"), shape="epochs", epochs=3).finished()
    resumed = resume(tmp_path, shaped, *flags("server"), shape="epochs").finished()
    assert [event["steps"] for event in resumed.events("resumed")] == [5, 15]
    torch.testing.assert_close(resumed.results, expected.results, rtol=1e-12, atol=1e-14)
