import os
import subprocess
import sys
import threading
import weakref
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from exchange import gloo_groups
from exchange.gloo_groups import PROMPTLY, connect, start
from torch.distributed import FileStore

from paceline.comm.allreduce import executor as executor_module
from paceline.comm.allreduce.executor import AllreduceFailed, Executor, default_algorithm
from paceline.comm.allreduce.schedules import SCHEDULES
from paceline.errors import UsageError

ALGORITHMS = [*SCHEDULES, "native", None]
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


class Watched:
    """A real group that records which calls have been posted to it."""

    def __init__(self, group):
        self.group = group
        self.calls = set()
        self.posted = threading.Event()

    def __getattr__(self, name):
        attribute = getattr(self.group, name)
        if name not in ("send", "recv", "allreduce"):
            return attribute

        def post(*args):
            work = attribute(*args)
            self.calls.add(name)
            self.posted.set()
            return work

        return post


class Coalescing(Watched):
    """Gloo behind NCCL's batching calls. It checks the batches' contents, and nothing of CUDA."""

    supports_coalescing = True

    def _start_coalescing(self):
        self.batch = []

    def send(self, *args):
        self.batch.append(self.group.send(*args))

    def recv(self, *args):
        self.batch.append(self.group.recv(*args))

    def _end_coalescing(self):
        for work in self.batch:
            work.wait()
        return SimpleNamespace(wait=lambda timeout=None: True)


@pytest.fixture
def form():
    """Forms groups, and afterwards destroys all ranks at once: each idles for a while per peer."""
    ranks = []

    def form(size, **options):
        ranks.extend(gloo_groups.form(size, **options))
        return ranks[-size:]

    def destroy_one():
        ranks.pop()

    yield form
    for future in [start(destroy_one) for _ in range(len(ranks))]:
        future.result(PROMPTLY)


def summed(executors, inputs):
    outputs = inputs.clone()
    futures = [start(e.allreduce, row) for e, row in zip(executors, outputs, strict=True)]
    for future in futures:
        future.result(PROMPTLY)
    return outputs


def assert_exact(executors, length):
    random = torch.Generator().manual_seed(length)
    inputs = torch.randint(2**50, (len(executors), length), generator=random)
    assert torch.equal(summed(executors, inputs), inputs.sum(0).expand_as(inputs))


def assert_fails_promptly(future):
    assert isinstance(future.exception(PROMPTLY), AllreduceFailed)


@pytest.mark.parametrize("size", range(1, 18))
def test_integer_sums_are_exact(form, size):
    groups = form(size)
    for algorithm in ALGORITHMS:
        executors = [Executor(group, algorithm) for group in groups]
        for length in (0, size // 2, 101):
            assert_exact(executors, length)


@pytest.mark.parametrize("size", [2, 3, 7])
@pytest.mark.parametrize("algorithm", SCHEDULES)
def test_vectors_of_many_more_segments_than_the_scratch_holds(form, algorithm, size, monkeypatch):
    monkeypatch.setattr(executor_module, "_SEGMENT_BYTES", 64)
    assert_exact([Executor(group, algorithm) for group in form(size)], 1201)


def test_vectors_of_many_full_segments(form):
    groups = form(3)
    for algorithm in ALGORITHMS:
        assert_exact([Executor(group, algorithm) for group in groups], 700_001)


@every_algorithm
def test_floats_have_the_same_bits_on_every_rank(form, algorithm):
    executors = [Executor(group, algorithm) for group in form(6)]
    inputs = torch.randn(6, 70_001, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        outputs = summed(executors, inputs.to(dtype))
        bits = outputs.view(torch.uint8)
        assert torch.equal(bits, bits[0].expand_as(bits))
        exact = inputs.to(dtype).double().sum(0)
        assert (outputs[0] - exact).abs().max() < 32 * torch.finfo(dtype).eps


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_the_callers_autograd_mode_does_not_matter(form, mode):
    def run(group):
        with mode():
            flat = torch.ones(5, requires_grad=torch.is_grad_enabled())
            Executor(group).allreduce(flat)
            return flat.tolist()

    groups = form(2)
    futures = [start(run, group) for group in groups]
    assert [future.result(PROMPTLY) for future in futures] == [[2.0] * 5] * 2


def test_the_default_takes_few_steps_for_short_vectors_and_few_bytes_for_long_ones():
    choices = [default_algorithm(nbytes, 7) for nbytes in (4_000, 1_000_000, 16_000_000)]
    assert choices == ["butterfly", "binary-blocks", "native"]


def test_one_executor_changes_algorithm_from_tensor_to_tensor(form, monkeypatch):
    choices = {(8 * length, 3): name for length, name in enumerate([*SCHEDULES, "native"], 20)}
    monkeypatch.setattr(executor_module, "default_algorithm", lambda *key: choices[key])
    groups = [Watched(group) for group in form(3)]
    executors = [Executor(group, None) for group in groups]
    for (nbytes, _), name in 2 * list(choices.items()):
        groups[0].calls.clear()
        assert_exact(executors, nbytes // 8)
        assert groups[0].calls == ({"allreduce"} if name == "native" else {"send", "recv"})


@every_algorithm
def test_a_backend_that_coalesces_gets_batches_only_when_a_schedule_is_named(form, algorithm):
    groups = [Coalescing(group) for group in form(7)]
    executors = [Executor(group, algorithm) for group in groups]
    for length in (0, 3, 101):
        assert_exact(executors, length)
    assert ("batch" in vars(groups[0])) == (algorithm in SCHEDULES)


@every_algorithm
def test_a_peer_that_goes_away_fails_all_the_others(algorithm):
    *survivors, victim = gloo_groups.form(5)
    groups = [Watched(group) for group in survivors]
    futures = [start(Executor(group, algorithm).allreduce, torch.ones(50)) for group in groups]
    assert all(group.posted.wait(PROMPTLY) for group in groups)
    del victim
    for future in futures:
        assert_fails_promptly(future)


@every_algorithm
def test_abort_ends_the_wait_for_a_silent_peer_for_good(form, algorithm):
    groups = [Watched(group) for group in form(3)]
    executors = [Executor(group, algorithm) for group in groups[:2]]
    futures = [start(executor.allreduce, torch.ones(50)) for executor in executors]
    assert all(group.posted.wait(PROMPTLY) for group in groups[:2])
    assert not any(future.done() for future in futures)
    for executor, future in zip(executors, futures, strict=True):
        executor.abort()
        assert_fails_promptly(future)
        executor.abort()
        with pytest.raises(AllreduceFailed, match="form a new one"):
            executor.allreduce(torch.ones(50))


@pytest.mark.parametrize("algorithm", ["ring", "native"])
@pytest.mark.parametrize("devices", [1, 2])
def test_abort_reaches_a_waiting_peer(form, algorithm, devices):
    groups = [Watched(group) for group in form(2, devices=devices)]
    future = start(Executor(groups[0], algorithm).allreduce, torch.ones(50))
    assert groups[0].posted.wait(PROMPTLY)
    Executor(groups[1], algorithm).abort()
    assert_fails_promptly(future)


def test_without_abort_the_groups_timeout_ends_the_wait(form):
    group, _silent = form(2)
    group.set_timeout(timedelta(milliseconds=50))
    error = start(Executor(group, "native").allreduce, torch.ones(50)).exception(PROMPTLY)
    assert isinstance(error, AllreduceFailed)
    assert "Timed out" in str(error)


def test_abort_ends_a_wait_for_a_message_that_is_half_sent(tmp_path):
    # Gloo wakes such a wait neither when the connection is closed nor when the peer dies.
    path = str(tmp_path / "store")
    with subprocess.Popen([sys.executable, gloo_groups.__file__, path]) as peer:
        try:
            group = Watched(connect(FileStore(path, 2), 0, 2))
            group.group.recv([torch.zeros(1)], 1, gloo_groups.READY_TAG).wait()
            assert os.WIFSTOPPED(os.waitpid(peer.pid, os.WUNTRACED)[1])
            group.allreduce = lambda tensors: group.send(tensors, 1, gloo_groups.DATA_TAG)

            executor = Executor(group, "native")
            flat = torch.empty(gloo_groups.BEYOND_SOCKET_BUFFERS, dtype=torch.uint8)
            future = start(executor.allreduce, flat)
            assert group.posted.wait(PROMPTLY)
            executor.abort()
            assert_fails_promptly(future)
        finally:
            peer.kill()


def test_dropping_an_executor_frees_its_group_and_its_thread(form):
    groups = [Watched(group) for group in form(2)]
    before = set(threading.enumerate())
    executors = [Executor(group) for group in groups]
    threads = set(threading.enumerate()) - before
    other = start(executors[1].allreduce, torch.ones(3))
    executors[0].allreduce(torch.ones(3))
    other.result(PROMPTLY)
    group = weakref.ref(groups[0])
    del groups, executors
    assert group() is None
    for thread in threads:
        thread.join(PROMPTLY)
    assert [thread.is_alive() for thread in threads] == [False, False]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(2, 2), r"shape \(2, 2\)"),
        (torch.ones(4)[::2], r"strides \(2,\)"),
        (torch.ones(4, device="meta"), "cannot send from meta"),
    ],
)
def test_an_unsuitable_tensor_is_refused_and_the_group_lives_on(form, tensor, message):
    executors = [Executor(group) for group in form(2)]
    with pytest.raises(UsageError, match=message):
        executors[0].allreduce(tensor)
    assert_exact(executors, 3)


def test_an_unknown_algorithm_is_named_with_the_choices(form):
    with pytest.raises(UsageError, match=r"'tree'; choose from ring, .*, native"):
        Executor(form(1)[0], "tree")
