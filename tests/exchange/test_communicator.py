"""Collectives on real links, against sums that torch makes in one process."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import pytest
import torch
import trustme
from exchange.gloo_as_nccl import Coalescing
from exchange.meshes import PROMPTLY, communicator_of, connect, meshes
from torch.distributed import HashStore
from transport.links import tls_file

from paceline.comm import communicator as module
from paceline.comm.communicator import Communicator, algorithm_for
from paceline.comm.nccl import Nccl, Rendezvous
from paceline.comm.schedules import SCHEDULES
from paceline.linux import TcpInfo
from paceline.net import arena
from paceline.net import mesh as mesh_module
from paceline.net.addresses import listen
from paceline.net.mesh import PERMANENT
from paceline.net.peer_state import LinkFailed, Meter
from paceline.net.secret import new_secret

ALGORITHMS = [*SCHEDULES, "direct", "scatter", "star", None]
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def results(futures):
    return [future.result(PROMPTLY) for future in list(futures)]


def summed(group, inputs, algorithm=None):
    outputs = inputs.clone()
    results(each.all_reduce(row, algorithm) for each, row in zip(group, outputs, strict=True))
    return outputs


def assert_exact(group, length, algorithm=None):
    random = torch.Generator().manual_seed(length)
    inputs = torch.randint(2**50, (len(group), length), generator=random)
    assert torch.equal(summed(group, inputs, algorithm), inputs.sum(0).expand_as(inputs))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 8, 13])
def test_integer_sums_are_exact(size, monkeypatch):
    monkeypatch.setattr(module, "_SEGMENT_BYTES", 256)
    with meshes(size) as members:
        group = connect(members, root=size // 2)
        for algorithm in ALGORITHMS:
            for length in (0, size // 2, 101):
                assert_exact(group, length, algorithm)


@pytest.mark.parametrize("sealed", [False, True])
def test_vectors_that_are_larger_than_the_sockets_buffers(sealed, tmp_path, monkeypatch):
    if sealed:
        monkeypatch.setenv("PACELINE_TLS", tls_file(tmp_path / "tls.pem", trustme.CA()))
    with meshes(3, new_secret()) as members:
        group = connect(members)
        for algorithm in ("direct", "scatter", "ring"):
            assert_exact(group, 1_500_001, algorithm)


@every_algorithm
def test_floats_have_the_same_bits_on_every_member(algorithm):
    inputs = torch.randn(6, 7_001, generator=torch.Generator().manual_seed(0))
    with meshes(6) as members:
        group = connect(members)
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
            outputs = summed(group, inputs.to(dtype), algorithm)
            bits = outputs.view(torch.uint8)
            assert torch.equal(bits, bits[0].expand_as(bits))
            exact = inputs.to(dtype).double().sum(0)
            assert (outputs[0] - exact).abs().max() < 32 * torch.finfo(dtype).eps


def test_the_other_collectives_can_all_be_in_flight_at_once():
    pieces = [[torch.full((to + 1,), 10.0**by) for to in range(3)] for by in range(3)]
    vectors = [torch.full((5,), float(n)) for n in range(3)]
    with meshes(3) as members:
        calls = []
        for n, each in enumerate(connect(members)):
            scattered, spread = each.reduce_scatter(pieces[n]), each.broadcast(vectors[n], 2)
            sent = [each.send((n + 1) % 3, [b"from", bytes([n, turn])]) for turn in range(2)]
            received = [each.recv((n - 1) % 3) for _ in range(2)]
            calls.append([each.all_gather(b"x" * n), *received, scattered, spread, *sent])
        for n, (gathered, first, second, *_) in enumerate(map(results, calls)):
            assert list(map(bytes, gathered)) == [b"", b"x", b"xx"]
            assert [bytes(views[1]) for views in (first, second)] == [
                bytes([(n - 1) % 3, turn]) for turn in range(2)
            ]
            assert pieces[n][n].tolist() == [111.0] * (n + 1)
            assert vectors[n].tolist() == [2.0] * 5


@pytest.mark.parametrize(
    ("algorithm", "copies"), [("direct", [3] * 4), ("scatter", [1.5] * 4), ("star", [1, 3, 1, 1])]
)
def test_the_bytes_that_each_member_sends(algorithm, copies):
    with meshes(4) as members:
        group = connect(members, root=1)
        assert_exact(group, 1000, algorithm)
        assert [each.sent / 8000 for each in group] == copies


def test_short_vectors_take_one_crossing_and_long_ones_the_fewest_bytes():
    cases = [(40e3, 4), (4e6, 2), (1e9, 2), (4e6, 4), (40e3, 4, True), (4e5, 4, True)]
    expected = ["direct", "direct", "scatter", "scatter", "direct", "star"]
    assert [algorithm_for(*case) for case in cases] == expected


def test_the_measured_link_decides_what_is_short():
    slow_and_near, fast_and_far = 4_000, 12_500_000
    assert algorithm_for(40e3, 4, crossing=slow_and_near) == "scatter"
    assert algorithm_for(4e6, 4, crossing=fast_and_far) == "direct"
    assert algorithm_for(1e8, 4, crossing=10**10) == "scatter"  # it would take too much memory


def test_the_meter_times_only_bytes_that_are_on_their_way():
    meter = Meter()
    for second in range(9):
        assert bool(meter.rate) == (second >= 5)
        meter.read("a", 100, False, second)  # a header alone
        meter.read("a", 16_000, True, second + 0.1)
        meter.read("b", 10_000, True, second + 0.11)
        meter.read("a", 10_000, False, second + 0.12)
        meter.read("b", 10_000, False, second + (0.9 if second == 3 else 0.13))
    assert meter.rate == pytest.approx(1e6)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@every_algorithm
def test_the_callers_autograd_mode_does_not_matter(mode, algorithm):
    with meshes(2) as members, mode():
        flats = [torch.ones(5, requires_grad=torch.is_grad_enabled()) for _ in members]
        results(c.all_reduce(f, algorithm) for c, f in zip(connect(members), flats, strict=True))
    assert [flat.tolist() for flat in flats] == [[2.0] * 5] * 2


def links_of(mesh):
    return {link for peer in list(mesh._peers.values()) for link in peer.links}


def test_a_call_needs_one_end_only_and_neither_ends_with_a_group_nor_ends_one():
    with meshes(3) as (caller, *members):
        refused = Communicator(caller, [None, caller.call(members[0].endpoint)], PERMANENT)
        assert isinstance(refused.recv(1).exception(PROMPTLY), LinkFailed)
        members[0].on_call = (calls := SimpleQueue()).put
        connect(members)
        near = Communicator(caller, [None, peer := caller.call(members[0].endpoint)], PERMANENT)
        near.send(1, [b"before"])
        far = Communicator(members[0], [calls.get(timeout=PROMPTLY), None], PERMANENT)
        group = connect(members, generation=2, redial=True)
        near.send(1, [b"after"]).result(PROMPTLY)
        caller.hang_up(peer)
        assert [bytes(far.recv(0).result(PROMPTLY)[0]) for _ in range(2)] == [b"before", b"after"]
        assert isinstance(far.recv(0).exception(PROMPTLY), LinkFailed)
        gathered = [each.all_gather(bytes([each.position])) for each in group]
        assert [b"".join(each.result(PROMPTLY)) for each in gathered] == [b"\0\1"] * 2


def test_a_member_that_goes_away_fails_the_others_who_then_go_on_over_the_same_links():
    with meshes(4) as members:
        *group, _ = connect(members)
        futures = [each.all_reduce(torch.ones(50)) for each in group]
        members[-1].close()
        assert all(isinstance(future.exception(PROMPTLY), LinkFailed) for future in futures)
        before = [links_of(mesh) for mesh in members[:-1]]
        assert_exact(connect(members[:-1], generation=2), 50)
        assert [links_of(mesh) for mesh in members[:-1]] == before


def test_links_are_made_anew_on_request():
    with meshes(3) as members:
        assert_exact(connect(members), 5)
        before = {link for mesh in members for link in links_of(mesh)}
        assert_exact(connect(members, generation=2, redial=True), 5)
        assert not before & {link for mesh in members for link in links_of(mesh)}


def test_links_are_added_while_buffers_hold_a_far_link_back(monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(mesh_module, "tcp_info", lambda _: TcpInfo(0.1, *[next(calls)] * 2))
    with meshes(2) as members:
        group = connect(members)
        for _ in range(100):
            assert_exact(group, 1_000_000)
            if len(links_of(members[0])) >= 4:
                break
        assert_exact(group, 1_000_000)
        assert sum(link.connection.received > 0 for link in links_of(members[0])) >= 4


@every_algorithm
def test_another_thread_can_abort_the_wait_for_a_silent_member_for_good(algorithm):
    with meshes(3) as members:
        waiting = connect(members)[0]
        future = waiting.all_reduce(torch.ones(50), algorithm)
        assert not future.done()
        threading.Thread(target=waiting.abort).start()
        assert isinstance(future.exception(PROMPTLY), LinkFailed)
        assert isinstance(waiting.all_gather(b"").exception(PROMPTLY), LinkFailed)


def test_a_member_that_never_answers_is_named():
    with meshes(1, timeout=0.1) as (mesh,), listen() as frozen:
        alone = communicator_of(mesh, [mesh.endpoint, frozen.getsockname()])
        assert list(alone.connected().result(PROMPTLY)) == [1]


def bytes_on_sockets(mesh):
    return sum(link.connection.queued for peer in mesh._peers.values() for link in peer.links)


@every_algorithm
def test_members_on_one_host_sum_through_shared_memory(algorithm):
    with meshes(3, one_host=True) as members:
        group = connect(members)
        assert_exact(group, 300_000, algorithm)  # which offers the memory
        before = sum(map(bytes_on_sockets, members))
        assert_exact(group, 300_001, algorithm)
        assert sum(map(bytes_on_sockets, members)) - before < 300_000


def test_a_message_in_shared_memory_lasts_while_it_is_held_and_then_makes_room(monkeypatch):
    monkeypatch.setattr(arena, "_SIZE", 1 << 20)
    with meshes(2, one_host=True) as members:
        sender, receiver = connect(members)

        def passed(value):
            before = bytes_on_sockets(members[0])
            sender.send(1, [b"abc", bytes([value]) * 300_000])
            return receiver.recv(0).result(PROMPTLY)[1], bytes_on_sockets(members[0]) - before < 999

        held = [passed(value) for value in range(6)]
        assert [shared for _, shared in held] == [False, True, True, True, False, False]
        del held[2]
        gc.collect()
        held.append(passed(6))
        assert held[-1][1]
        assert [set(view) for view, _ in held] == [{0}, {1}, {3}, {4}, {5}, {6}]


def test_the_nccl_back_end_with_gloo_standing_in():
    store, inputs = HashStore(), torch.randint(2**50, (3, 101))
    forms = [partial(Coalescing, store, n, 3) for n in range(3)]
    ends = [Nccl(Rendezvous(print), form, PROMPTLY, torch.device("cpu")) for form in forms]
    results(end.connected for end in ends)
    with ThreadPoolExecutor(3) as pool:
        for algorithm in (None, *SCHEDULES):
            outputs = inputs.clone()
            list(pool.map(lambda e, row, a=algorithm: e.all_reduce(row, a).result(), ends, outputs))
            assert torch.equal(outputs, inputs.sum(0).expand_as(inputs))
    ends[0].abort()
    assert ends[0]._group.aborted.wait(PROMPTLY)
    with pytest.raises(LinkFailed, match="given up"):
        ends[0].all_reduce(inputs[0], None)
