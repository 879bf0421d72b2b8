"""Pipelines over links and within memory, with a thread for each process."""

import resource
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace
from parallel import pipeline_group
from torch import nn
from torch.nn.functional import mse_loss

from paceline.cluster.description import Machine, NetworkLink
from paceline.errors import UsageError
from paceline.net.shared import LOCAL_WORKERS
from paceline.parallel.pipeline import resources, rounding, survey
from paceline.parallel.placement.costs import Device, MemoryPool
from paceline.parallel.splits import as_split
from paceline.state.free_memory import OWN, free_memory

group, mails = pipeline_group.group, pipeline_group.mails
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def lines(count, width=4):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("bits", "bound"), [(16, 0.005), (8, 0.02)])
def test_rounding_saves_its_bytes_both_ways_and_the_gradients_are_near(group, bits, bound):
    model, x, y = lines(2, 256), torch.randn(64, 256), torch.randn(64, 256)
    split = group(f"cut=1,bits={bits},micro_batches=2", model, x).start()
    wire = split.stations[0].mail._communicator
    sent, received = wire.sent, wire.received
    split.run(x, y)
    assert wire.received - received == pytest.approx(x.numel() * bits / 8, rel=0.04)
    assert wire.sent - sent - x.nbytes == pytest.approx(x.numel() * bits / 8, rel=0.06)
    mse_loss(model(x), y).backward()
    held = split.shares[0].tensors | split.shares[1].tensors
    assert all(0 < error(held[name].grad, p.grad) < bound for name, p in model.named_parameters())


def test_values_without_a_gradient_travel_exactly_and_rounded_ones_keep_their_strides(group):
    class First(nn.Linear):
        def forward(self, x):
            return super().forward(x).T, x

    class Second(nn.Linear):
        def forward(self, pair):
            seen.append(pair[1])
            return super().forward(pair[0].T.view(-1).view(-1, 64))

    seen, x = [], torch.randn(16, 64)
    model = nn.Sequential(First(64, 64), Second(64, 64))
    loss = group("cut=1,bits=8,micro_batches=1", model, x).start().run(x, x)
    assert torch.equal(seen[0], x)
    assert 0 < error(loss, mse_loss(model(x), x).detach()) < 0.01


def there_and_back(tensor, bits, gradient=False):
    sent = rounding.encode(tensor, bits, gradient)
    return sent if torch.is_tensor(sent) else rounding.decode(sent, CPU)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [16, 8])
def test_rounding_keeps_type_and_shape_and_hides_neither_overflows_nor_masked_values(dtype, bits):
    values = torch.randn(3, 7, 101).to(dtype)
    found = there_and_back(values, bits)
    assert (found.dtype, found.shape) == (dtype, values.shape)
    assert error(found.double(), values.double()) < {16: 0.002, 8: 0.007}[bits]
    for bad in (torch.nan, torch.inf, -torch.inf):
        (spoiled := values.clone())[1, 2, 3] = bad
        assert there_and_back(spoiled, bits, gradient=True) is spoiled
    for far in (-1e4, torch.finfo(dtype).min):
        (masked := values.clone())[..., ::2] = far
        found = there_and_back(masked, bits)
        torch.testing.assert_close(found, masked, rtol=2**-8, atol=0)


@pytest.fixture
def timed_by_rows(monkeypatch):
    """Each layer takes 3 ms a row. It gives the rows of each profile."""
    rows, real = [], survey.profile

    def profile(graph, values, pace, halved):
        rows.append(len(values[0]))
        measured, seconds = real(graph, values), len(values[0]) / 1000
        timed = (replace(x, forward=seconds, backward=2 * seconds) for x in measured.layers)
        return replace(measured, layers=tuple(timed))

    monkeypatch.setattr(survey, "profile", profile)
    monkeypatch.setattr(survey, "_chores", lambda station: (0, 0))
    return rows


@pytest.mark.parametrize(
    ("spec", "normed", "chosen"),
    [
        ("on=1/0,behind=0", False, "micro_batches=16,cut=1,ahead=4/0,behind=0"),
        ("cut=1", False, "micro_batches=16,cut=1,ahead=4/0,behind=5"),
        ("cut=1,behind=0", True, "cut=1,ahead=2/0,behind=0"),
        ("cut=1,micro_batches=4", False, "micro_batches=4,cut=1,ahead=1/0,behind=2"),
        ("cut=1,ahead=0", False, "cut=1,ahead=0"),
    ],
)
def test_far_stages_choose_what_the_user_has_not_and_say_so(
    group, timed_by_rows, spec, normed, chosen
):
    model, x = lines(2), torch.randn(32, 4)
    if normed:
        model[1].norm = nn.BatchNorm1d(4)
    machines = [Machine(name, link=NetworkLink(latency=0.0025)) for name in "ab"]
    split = group(spec, model, x, machines=machines).start()
    assert split.arrangement.summary == f"pipeline:{chosen}"
    split.run(x, x)
    order = "".join(action.kind[0] for action in split.stations[1].actions)
    pinned = as_split(split.arrangement.summary)
    assert order.index("b") == 2 + pinned._ahead[0]
    assert order.count("f") == (pinned.micro_batches or 8)
    mse_loss(model(x), x).backward()
    split.assert_gradients(model)


@pytest.mark.parametrize(
    ("behind", "expected"), [(0, "0123455"), (2, "012031425345"), (9, "012340512345")]
)
def test_the_last_stage_answers_for_a_micro_batch_before_it_finishes_it(group, behind, expected):
    model, x = lines(3), torch.randn(12, 4)
    split = group(f"stages=3,cut=1/2,micro_batches=6,ahead=1,behind={behind}", model, x).start()
    split.run(x, x)
    passes = [a.micro_batch for a in split.stations[0].actions if a.kind == "backward"]
    assert "".join(map(str, passes)) == expected
    mse_loss(model(x), x).backward()
    split.assert_gradients(model)


def test_links_are_measured_between_machines_only(group, monkeypatch):
    """The clock moves only with the probes, as a link of that latency and bandwidth would."""
    hosts, rates, own = "abbac", {"a": 2**20, "b": 2**24, "c": 2**22}, threading.local()
    split = group("stages=5", lines(5), torch.randn(4, 4))

    def measure(runner, _):
        mail, own.now = runner._station.mail, 0.0
        own.host = hosts[mail.position]

        def post(peer, label, value):
            if torch.is_tensor(value):
                relayed = "a" not in (own.host, hosts[peer])
                own.now += 0.04 * (1 + relayed) + len(value) / rates[own.host]
            type(mail).post(mail, peer, label, value)

        monkeypatch.setattr(mail, "post", post)
        return resources.measure(runner._station)

    monkeypatch.setattr(resources, "host_identity", lambda: own.host)
    monkeypatch.setattr(resources, "time", SimpleNamespace(perf_counter=lambda: own.now))
    devices = split.each(measure)[0]
    assert [device.link.bandwidth for device in devices] == [rates[host] for host in hosts]
    assert devices[0].latencies == (None, 0.02, 0.02, None, 0.02)
    assert devices[2].latencies == (0.02, None, None, 0.02, 0.04)


def test_a_model_that_cannot_fit_is_refused_before_any_layer_runs(
    group, monkeypatch, timed_by_rows
):
    """Two processes hold 2 x 320 bytes, which count as free, and need four times 320."""
    monkeypatch.setattr(resources, "free_memory", lambda device: {"machine": 1000})
    monkeypatch.setenv(LOCAL_WORKERS, "4")  # so another group has half of that
    with pytest.raises(UsageError, match=r"need 1\.25 KiB and share 1\.11 KiB, which is 140 B too"):
        group("stages=2", lines(4), torch.randn(4, 4)).start()
    with pytest.warns(UserWarning, match="may not fit: under this cut.* 140 B too little"):
        group("cut=even", lines(4), torch.randn(4, 4)).start()
    assert not timed_by_rows


def test_frozen_weights_need_no_room_for_gradients(group, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda device: {OWN: 200})
    with pytest.raises(UsageError, match="does not fit"):
        group("stages=2", lines(4, 16), torch.randn(4, 16)).start()
    (model := lines(4, 16).requires_grad_(False))[3].bias.requires_grad_()
    assert "cut=" in group("stages=2", model, torch.randn(4, 16)).start().arrangement.summary


def test_each_process_has_the_least_of_its_limits_unless_a_cluster_file_states_one():
    reports = [({"a": 100, OWN: 30}, 5), ({"a": 90, OWN: 500}, 5), ({"b": 70}, 0), ({"a": 1}, 0)]
    found = resources.with_memory([Device()] * 3 + [Device(memory=7)], reports)
    assert [device.memory for device in found] == [35, 100, 70, 7]
    assert [device.pools for device in found] == [(MemoryPool(100, (0, 1)),)] * 2 + [()] * 2


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix", "none"),
    [
        ("0::/job/step", "", "memory.max", "memory.current", "", "max"),
        (
            "4:memory:/job/step",
            "memory/",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
            2**63,
        ),
    ],
)
def test_the_caps_of_all_cgroups_above_count_and_cached_files_are_free(
    tmp_path, line, folder, limit, usage, prefix, none
):
    files = {"proc/meminfo": "MemTotal: 90 kB\nMemAvailable:   50 kB\n"}
    files |= {"proc/sys/kernel/random/boot_id": "m\n", "proc/self/cgroup": f"3:cpu:/x\n{line}\n"}
    for level, cap in (("job", 9000), ("job/step", none)):
        where = f"sys/fs/cgroup/{folder}{level}"
        stat = f"anon 5\n{prefix}active_file 100\n{prefix}inactive_file 200\n"
        files |= {f"{where}/{limit}": cap, f"{where}/{usage}": 4000, f"{where}/memory.stat": stat}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert sorted(free_memory(CPU, tmp_path).values()) == [5300, 50 * 1024]
    assert free_memory(CPU, tmp_path / "nothing") == {}


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_resource_limit_counts_less_what_is_in_use(kind):
    before, cap = resource.getrlimit(kind), 1 << 44
    if before[0] != resource.RLIM_INFINITY:
        pytest.skip("this process already has a limit")
    resource.setrlimit(kind, (cap, before[1]))
    try:
        found, used = free_memory(CPU)[OWN], psutil.Process().memory_info()
    finally:
        resource.setrlimit(kind, before)
    expected = used.vms if kind == resource.RLIMIT_AS else used.data
    assert cap - found == pytest.approx(expected, rel=0.2)
