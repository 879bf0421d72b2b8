"""Codecs through real servers."""

from functools import partial

import pytest
import torch
from live import replaying
from live.faults import fired
from live.launching import launch
from live.test_server_strategies import train
from sim.simulating import machines, simulate

from paceline.comm.server.client import ServerExchange

EVEN = "sync:via=server,balance=false"


@pytest.mark.parametrize(
    ("strategy", "workers", "codec", "name", "servers"),
    [
        (EVEN, 2, "top-k:ratio=0.2", "scheduled", 2),
        (EVEN, 2, "dgc:ratio=0.1,warmup=6,values=fp16", "scheduled", 1),
        (EVEN, 2, "1bit", "sparse", 2),
        ("diloco:steps=3", 1, "top-k:ratio=0.3", "scheduled", 1),
        ("diloco:steps=3", 1, "quantize", "scheduled", 1),
        ("downpour:fetch=3,push=2", 1, "top-k:ratio=0.3", "normed", 2),
    ],
)
def test_a_live_run_is_the_simulated_one(tmp_path, strategy, workers, codec, name, servers):
    flags = ["--strategy", strategy, "--compress", codec, "--servers", servers]
    live = launch(tmp_path, train, workers, *flags, name=name, victim=None).finished()
    function = partial(replaying.train, name)
    virtual = simulate(tmp_path, function, machines(workers), strategy, compress=codec).finished()
    assert len(live.results) == workers
    for result in live.results.values():
        torch.testing.assert_close(result["model"], virtual.result["model"], rtol=1e-6, atol=1e-8)


def counting():
    """Returns what the kernel was given and gave, up to the last contribution."""
    submit, counts = ServerExchange.submit, []

    def counted(self, contribution):
        submit(self, contribution)
        (server,) = self._lines.all
        counts[:] = server.connection.queued, server.connection.received

    ServerExchange.submit = counted
    replaying.train("wide")
    return counts


@pytest.mark.parametrize("codec", ["none", "top-k:ratio=0.001"])
def test_the_log_has_the_bytes_of_the_socket(tmp_path, codec):
    flags = ["--strategy", EVEN, "--compress", codec]
    run = launch(tmp_path, counting, 2, *flags, hosts="bc").finished()
    own = [c for u in run.events("update") for c in u["contributions"] if c["worker"] == 1]
    logged = [sum(c[field] for c in own) for field in ("sent", "received")]
    assert logged == run.results[1]
    model = sum(p.nbytes for p in replaying.build("wide").model.parameters())
    assert own[-1]["sent"] > model if codec == "none" else own[-1]["sent"] < model / 200
    assert own[-1]["received"] > model if codec == "none" else own[-1]["received"] < model / 50


def test_async_goes_on_through_a_death(tmp_path):
    flags = ["--strategy", "async:lr_scale=1", "--compress", "top-k:ratio=0.3", "--servers", 2]
    run = launch(tmp_path, train, 3, *flags, name="learnable", victim=1).finished()
    first, second = run.events("epoch")
    assert fired(run.folder) == [1] and first["samples"] == second["samples"] == 600
    assert second["metrics"]["loss"] < first["metrics"]["loss"]
    torch.testing.assert_close(run.results[0]["model"], run.results[2]["model"], rtol=0, atol=0)


def on_a_link_of(bytes_per_second):
    ServerExchange._sound = lambda self: bytes_per_second
    replaying.train("crowded")


@pytest.mark.parametrize(("speed", "said"), [(1e15, 1), (1e-3, 0)])
def test_the_run_says_when_a_codec_does_not_pay(tmp_path, speed, said):
    flags = ["--strategy", "async", "--compress", "top-k:ratio=0.01"]
    run = launch(tmp_path, on_a_link_of, 1, *flags, bytes_per_second=speed).finished()
    assert run.stderr.count("would be faster without it") == said
