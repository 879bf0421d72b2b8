"""Codecs in the simulator: against plain PyTorch, their bytes and times, and what is refused."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from live import replaying
from live.replaying import CLOSE, EPOCHS, floats
from live.test_loop import learn, problem
from sim.simulating import CHANGING, UNEVEN, machines, simulate

import paceline
from paceline.cluster.description import NetworkLink

EVEN = "sync:balance=false"


def trained(tmp_path, name, cluster, strategy, compress):
    function = partial(replaying.train, name)
    return simulate(tmp_path, function, cluster, strategy, compress=compress)


def test_top_k_is_error_feedback_on_each_worker(tmp_path):
    run = trained(tmp_path, "sgd", machines(2), EVEN, "top-k:ratio=0.5").finished()
    assert run.lines[0].endswith(f"2 workers, strategy {EVEN}, codec top-k:ratio=0.5")
    case, residuals = replaying.build("sgd"), defaultdict(float)
    parameters = list(case.model.parameters())
    batches = [batch for _ in range(EPOCHS) for batch in case.loader]
    for (x, y), update in zip(batches, run.events("update"), strict=True):
        step = [torch.zeros_like(p) for p in parameters]
        for record in update["contributions"]:
            _, start, stop = record["span"]
            loss = case.loss(case.model, (x[start:stop], y[start:stop]))
            for i, gradient in enumerate(torch.autograd.grad(loss, parameters)):
                key = record["worker"], i
                total = (gradient * (stop - start) / len(y) + residuals[key]).flatten()
                kept = total.abs().topk(-(-len(total) // 2)).indices
                sent = torch.zeros_like(total).index_put_((kept,), total[kept].float().double())
                residuals[key] = (total - sent).view_as(gradient)
                step[i] += sent.view_as(gradient)
        for p, change in zip(parameters, step, strict=True):
            p.data -= 0.1 * change
    torch.testing.assert_close(run.result["model"], floats(case.model), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        (EVEN, "scheduled"),
        ("sync:via=server", "normed"),
        ("async:look_ahead=true", "scheduled"),
        ("softsync", "sparse"),
        ("downpour:fetch=2,push=3", "normed"),
    ],
)
def test_a_codec_that_keeps_everything_changes_nothing(tmp_path, strategy, name):
    """But for the float32 in which values travel."""
    free = machines(1).workers + machines(2, compute=1.7).workers
    cluster = type(UNEVEN)(free)
    coded, plain = (
        trained(tmp_path, name, cluster, strategy, codec).finished().result
        for codec in ("top-k:ratio=1", None)
    )
    torch.testing.assert_close(coded, plain, rtol=1e-4, atol=1e-5)


def test_dgc_that_sends_and_masks_everything_is_plain_sgd(tmp_path):
    """Masking clears the momentum of whatever is sent."""
    coded = trained(tmp_path, "normed", machines(2), EVEN, "dgc:ratio=1,warmup=0,mask=true")
    plain = trained(tmp_path, "normed_without_momentum", machines(2), EVEN, None)
    torch.testing.assert_close(coded.finished().result, plain.result, rtol=1e-4, atol=1e-5)


def test_dgc_that_sends_everything_is_sgd_with_momentum(tmp_path):
    """Every batch has rows for both workers. One without a share leaves its velocity as it is."""

    def train():
        model, optimizer, loader = problem(count=64)
        with paceline.join(model, optimizer) as run:
            for batch in run.batches(loader, epochs=3):
                learn(run, batch)
        return model.state_dict()

    coded, plain = (
        simulate(tmp_path, train, machines(2), EVEN, compress=codec).finished().result
        for codec in ("dgc:ratio=1", None)
    )
    torch.testing.assert_close(coded, plain, rtol=1e-4, atol=1e-5)


def test_powersgd_does_not_depend_on_the_number_of_workers(tmp_path):
    one, three, dense = (
        trained(tmp_path, "scheduled", machines(n), EVEN, codec).finished().result["model"]
        for n, codec in ((1, "powersgd:rank=1"), (3, "powersgd:rank=1"), (3, None))
    )
    torch.testing.assert_close(one, three, **CLOSE)
    assert not torch.allclose(one["0.weight"], dense["0.weight"], atol=1e-4)


@pytest.mark.parametrize("strategy", [EVEN, "sync:via=server,balance=false", "async"])
def test_both_directions_are_compressed_and_a_slow_link_shows_it(tmp_path, strategy):
    cluster = machines(2, compute=0.01, link=NetworkLink(1e6))
    coded, plain = (
        trained(tmp_path, "wide", cluster, strategy, codec).finished()
        for codec in ("top-k:ratio=0.01", None)
    )
    for field in ("sent", "received"):
        few, many = (sum(c[field] for c in run.contributions()) for run in (coded, plain))
        assert 0 < few < many / 20
    assert coded.seconds < plain.seconds / 3


@pytest.mark.parametrize(
    "strategy", ["sync", "sync:via=server", "ssp:lr_scale=1", "smooth-switch:step=5,lr_scale=1"]
)
@pytest.mark.parametrize("codec", ["1bit", "dgc:ratio=0.2,warmup=4", "fixed:bits=8", "quantize"])
def test_deaths_and_joins_cost_no_sample(tmp_path, strategy, codec):
    run = trained(tmp_path, "normed", CHANGING, strategy, codec).finished()
    first, second = run.events("epoch")
    assert run.events("lost") and first["samples"] == second["samples"] == 94
    assert second["metrics"]["loss"] < first["metrics"]["loss"]


@pytest.mark.parametrize(
    ("strategy", "codec", "name", "complaint"),
    [
        ("backup", "top-k", "sgd", "thrown away"),
        ("async:max_staleness=2", "1bit", "sgd", "thrown away"),
        ("adaptive", "fp16", "sgd", "exact values"),
        ("lbfgs", "fp16", "sgd", "true gradients"),
        ("gossip", "fp16", "sgd", "weights whole"),
        ("easgd", "fp16", "sgd", "gain exactly"),
        ("hogwild", "fp16", "sgd", "nothing travels"),
        ("async", "powersgd", "sgd", "an allreduce of its own"),
        ("async:look_ahead=true", "dgc", "scheduled", "keeps on the workers"),
        ("sync:overlap=true", "top-k", "sgd", "only a final, finite gradient"),
        ("sync:overlap=true", "factors", "sgd", "against the final gradient"),
        ("sync", "dgc", "adagrad", "needs torch.optim.SGD"),
    ],
)
def test_what_is_unsound_is_refused(tmp_path, strategy, codec, name, complaint):
    trained(tmp_path, name, machines(2), strategy, codec).failed_with(complaint)


def test_factors_change_the_bytes_and_nothing_else(tmp_path):
    coded, plain = (trained(tmp_path, "wide", machines(2), EVEN, c) for c in ("factors", None))
    torch.testing.assert_close(coded.finished().result, plain.result, rtol=0, atol=0)
    assert 0 < coded.contributions()[0]["sent"] < plain.contributions()[0]["sent"] / 10


@pytest.mark.parametrize("strategy", ["local-sgd:steps=3", "diloco:steps=2"])
@pytest.mark.parametrize("codec", ["top-k:ratio=1", "threshold:theta=0"])
def test_a_round_is_answered_in_full_however_sparse_the_codec(tmp_path, strategy, codec):
    coded, plain = (
        trained(tmp_path, "scheduled", machines(2), strategy, each).finished().result["model"]
        for each in (codec, None)
    )
    torch.testing.assert_close(coded, plain, rtol=0, atol=2e-3)
