"""What format 1 stores that its fixture, a run under `sync`, does not. See `live.stored`."""

from types import SimpleNamespace

import pytest
import torch
from live.stored import keys_in
from optim.test_rule_states import Shards
from torch.utils.data import ConcatDataset, DataLoader, Subset

from paceline.codecs import as_codec
from paceline.comm.coded.factors import SufficientFactors
from paceline.coordinator import training
from paceline.coordinator.loss_scale import LossScale
from paceline.recovery.checkpoint.files import section_of
from paceline.state.optimizers import Optimizers
from paceline.state.replica import Replica
from paceline.strategies import BUILT_IN, as_strategy
from paceline.worker.data.order import Shufflers, dataset_traits
from paceline.worker.resume import kept, schedulers

POLICIES = {
    "smooth-switch": {"t": 7, "carry": 0.5},
    "adaptive": {"k": 2.5, "seen": 9, "length": 0.5, "long": 1, "drift": 0.25, "block": 3},
    "lbfgs": {"loss": "0.5", "samples": 50, "refusals": 1},
    **{name: {"scheduled": 7} for name in ("local-sgd", "diloco", "easgd", "gossip")},
}
RULES = {
    "diloco": {"outer_momentum"},
    "adaptive": {"open_block", "last_block"},
    "dc-asgd:adaptive=true": {"squares_by_worker"},
    "lbfgs:history=3": {"history/step", "history/gradient_change", "gradient", "trial_step"},
}
ENCODERS = {
    "fixed:bits=4": {"seed"},
    "quantize:bits=2": {"residual"},
    "1bit:block=24,split=best": {"residual"},
    "threshold:values=bf16,theta=1.5": {"residual"},
    "top-k:values=int8,ratio=0.2": {"residual"},
    "strom:theta=1.5": {"residual"},
    "dgc:values=sign,ratio=0.05": {"residual", "velocity"},
}


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_the_state_of_a_policy(name):
    policy = as_strategy(name)._resolved(0.1)._policy()
    policy.restore(dict(POLICIES.get(name, {})))
    assert policy.state() == POLICIES.get(name, {})


@pytest.mark.parametrize("spec", RULES)
def test_the_state_of_a_rule(spec):
    shards = Shards(spec, 1)
    for step in range(7):
        shards.update(step)
    assert keys_in(shards.states()) == RULES[spec]


@pytest.mark.parametrize("spec", ENCODERS)
def test_the_state_of_an_encoder_and_the_spec_by_which_it_is_known(spec):
    codec, gradient = as_codec(spec), torch.ones(48)
    encoder = codec._encoder(gradient, 0)
    if codec._takes_momentum:
        encoder.restore({"residual": gradient, "velocity": gradient})
    assert (str(codec), keys_in(encoder.state())) == (spec, ENCODERS[spec])


def test_the_state_of_the_factors_codec():
    model = torch.nn.Linear(2, 2)
    replica = Replica(model, torch.optim.SGD(model.parameters(), 0.1).param_groups)
    context = SimpleNamespace(replica=replica, gradients=None)
    method = SufficientFactors(context, 0, print)
    state = torch.Generator().manual_seed(7).get_state()
    method.restore_own({"probe_generator": state})
    torch.testing.assert_close(method.own_state(), {"probe_generator": state})


def test_the_reasons_for_which_a_tally_counts_dropped_samples():
    assert training.NON_FINITE == "non-finite gradient"
    assert training.OVERFLOW == "loss scale overflow"
    assert training.SKIPPED == "left without run.step"
    assert training.ENDED == "epoch ended early"
    assert training.LOST == "worker lost with its local data"
    assert training.TOO_STALE == "too stale"


def test_the_loss_scale():
    scale = LossScale(torch.amp.GradScaler("cpu", growth_interval=8).state_dict())
    scale.restore([512.0, 7])
    scale.updated()
    assert scale.state() == [1024.0, 0]


def test_the_names_of_sections():
    assert [section_of(address) for address in (0, 2, -1, -3)] == [
        "worker-0",
        "worker-2",
        "server-0",
        "server-2",
    ]


def test_how_a_dataset_and_its_loader_are_known():
    dataset = ConcatDataset([Subset(range(9), [4, 1, 7]), range(2)])
    assert dataset_traits(dataset) == {
        "the dataset's length": "5",
        "Subset indices": "c57ab750562394f17b6fe4a1",
    }
    (shufflers := Shufflers()).meet(DataLoader(dataset, 2))
    assert list(shufflers.state()) == ["3 batches of 5"]
    shufflers.meet(DataLoader(dataset, 2, generator=torch.Generator()))
    assert list(shufflers.state()) == ["3 batches of 5 #2", "3 batches of 5"]


def test_how_a_loose_scheduler_is_known():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    states = schedulers.loose_states(Optimizers(optimizer, None), [])
    assert states == {"StepLR of optimizer 0": scheduler.state_dict()}


def test_what_stands_for_a_large_tensor_in_an_epochs_opening():
    large = torch.zeros(2000)
    assert kept.complete({"mean": "<a large tensor>"}, {"mean": large})["mean"] is large
