import os

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from paceline.errors import UsageError
from paceline.state import frozen as frozen_module
from paceline.state import reserve as reserve_module
from paceline.state.frozen import Frozen, checksum, digest_of
from paceline.state.reserve import Reserve

EDITS = {
    "data": lambda p: p.data.mul_(2),
    "view": lambda p: p.data[1, 2].zero_(),
    "foreach": lambda p: torch._foreach_add_([p.data], 1),
    "out": lambda p: torch.ones(p.shape, out=p.data),
    "rebound": lambda p: setattr(p, "data", p.data + 1),
}


def modes():
    return torch._C._len_torch_dispatch_stack()


@pytest.fixture
def frozen(monkeypatch):
    monkeypatch.setattr(reserve_module, "LARGE", 0)
    return Frozen({name: nn.Parameter(torch.randn(4, 4), False) for name in "ab"})


def test_the_digest_that_checkpoints_store():
    tensor = torch.arange(6.0).view(2, 3)
    assert (
        digest_of(tensor)
        == digest_of(tensor.T.contiguous().T)
        == "6c699b209a2eebc538592a79ec59d9da"
    )
    assert len({digest_of(each) for each in (tensor, tensor.view(3, 2), tensor.double())}) == 3


def test_a_summary_tells_equal_tensors_of_other_names_apart(frozen):
    a, b = frozen.parameters.values()
    other = Frozen({"a": a, "b": a, "c": b})
    other.digests()
    assert list(frozen.lacking({"a": 0, "b": 1, "trained": 2}, other.summary())) == ["b", "trained"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
def test_a_checksum_sees_any_one_element_a_sign_and_a_swap(dtype, monkeypatch):
    monkeypatch.setattr(frozen_module, "_ROWS", 2)
    tensor = (torch.arange(97 * 211 + 1) % 101 + 1).to(dtype)[1:].view(97, 211)
    others = [tensor.neg(), tensor.flip(0), tensor.flip(1), tensor.roll(1024)]
    for place in 0, 5000, tensor.numel() - 1:
        others.append(tensor.clone())
        others[-1].view(-1)[place] = 0
    assert checksum(tensor) == checksum(tensor.clone())
    assert len(set(map(checksum, [tensor, *others]))) == 8


@pytest.mark.gpu
def test_a_tensor_leaves_its_gpu_only_when_it_has_changed(monkeypatch):
    parameter, fetched = nn.Parameter(torch.randn(3000, 3001, device="cuda"), False), []
    monkeypatch.setattr(frozen_module, "digest_of", lambda t: fetched.append(0) or digest_of(t))
    frozen = Frozen({"a": parameter})
    assert frozen.digests() == frozen.digests() == {"a": digest_of(parameter.data.cpu())}
    assert len(fetched) == 1 and not frozen.changed
    parameter.data[17, 4] += 1
    assert frozen.digests() == {"a": digest_of(parameter.data.cpu())} and frozen.changed == {"a"}


@pytest.mark.parametrize("edit", EDITS)
def test_a_reserve_copies_only_what_is_written_to(frozen, edit, monkeypatch):
    (a, b), copied, copy = frozen.parameters.values(), [], reserve_module._copy
    monkeypatch.setattr(reserve_module, "_copy", lambda t: copied.append(t.data_ptr()) or copy(t))
    before, address = a.clone(), a.data_ptr()
    reserve = Reserve(frozen, frozen.digests())
    for _ in range(2):
        (a @ b).sum()
        EDITS[edit](a)
        assert not a.equal(before)
        reserve.restore()
        assert a.equal(before)
    reserve.close()
    assert copied == [address] * (edit != "rebound") and not modes()


def test_a_write_that_torch_does_not_see_is_refused(frozen):
    reserve = Reserve(frozen, frozen.digests())
    frozen.parameters["b"].data.numpy()[0] = 1
    with pytest.raises(UsageError, match="changed the frozen b"):
        reserve.restore()
    del reserve


def test_a_reserve_stays_out_of_other_modes_and_of_forks(frozen):
    with FlopCounterMode(display=False):
        reserve = Reserve(frozen, frozen.digests())
    if not (pid := os.fork()):
        os._exit(modes())
    assert (modes(), os.waitpid(pid, 0)[1]) == (1, 0)
    with FlopCounterMode(display=False) as counter:
        del reserve
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 16 and not modes()


def test_a_compiled_function_runs_during_a_reserve(frozen):
    graphs, a = [], frozen.parameters["a"]
    double = torch.compile(
        lambda x: x * 2, backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    reserve = Reserve(frozen, frozen.digests())
    assert double(a).equal(a + a)
    reserve.close()
    assert double(a).equal(a + a) and graphs
