"""State that goes from a file into place, without a second copy of it."""

import errno
import os
import tracemalloc
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from paceline.comm.catchup.arrival import Arrival, send_ahead
from paceline.coordinator.pauses import Invite
from paceline.errors import Damaged, RunFailed
from paceline.net.call import HeadCall
from paceline.net.peers import dial_peer
from paceline.net.secret import new_secret
from paceline.recovery.checkpoint import sections
from paceline.state import stored, tree
from paceline.state.optimizers import Optimizers
from paceline.state.stored import Stored
from paceline.worker.resume import kept
from paceline.worker.resume.scores import Scores

TARGETS = {
    "plain": torch.empty_like,
    "transposed": lambda x: torch.empty(x.shape[::-1]).permute(2, 1, 0),
    "narrow": lambda x: torch.empty(3, 50, 9).narrow(2, 1, 7),
    "double": lambda x: torch.empty(x.shape, dtype=torch.float64),
    "parameter": lambda x: nn.Parameter(torch.empty_like(x)),
}


@pytest.mark.parametrize("chunk", [16, 100, 2000, 1 << 20])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_tensor_of_the_librarys_file_reaches_any_target(tmp_path, monkeypatch, kind, chunk):
    monkeypatch.setattr(stored, "CHUNK", chunk)
    x = torch.randn(3, 50, 7)
    save_file({"first": torch.ones(5), "x": x}, path := tmp_path / "a.safetensors")
    found = stored.in_safetensors(path)
    path.unlink()
    for source in (found["x"], tree.spooled(x)):
        source.copy_to(target := TARGETS[kind](x))
        assert torch.equal(target, x.to(target.dtype))


def test_a_file_that_is_cut_short_later_is_named(tmp_path):
    save_file({"x": torch.ones(100)}, path := tmp_path / "a.safetensors")
    found = stored.in_safetensors(path)
    os.truncate(path, 200)
    with pytest.raises(Damaged, match=r"a\.safetensors has been cut short"):
        found["x"].load()


def test_a_full_disk_leaves_the_state_in_memory(monkeypatch):
    def full(*_):
        refused.append(True)
        raise OSError(errno.ENOSPC, "No space left on device")

    refused, x = [], torch.randn(5000)
    monkeypatch.setattr(os, "pwrite", full)
    assert torch.equal(tree.spooled(x).load(), x) and refused


def test_a_joiners_state_is_never_whole_in_memory():
    """Both ends are in this process. An earlier sender is lost half-way."""
    state = {"a": torch.randn(16 << 20), "b": [torch.randn(16 << 20), 3]}
    arrival, secret = Arrival(), new_secret()

    def call():
        return HeadCall(arrival.endpoint, secret, 60, dial_peer)

    def lost():
        yield "run", torch.randn(4 << 20)
        raise ConnectionError("it has died")

    with arrival.listening("127.0.0.1", secret):
        with pytest.raises(RunFailed, match="could not be sent to this worker: it has died"):
            arrival.parts(Invite(None, send_ahead(lost(), call)))
        tracemalloc.start()
        try:
            parts = arrival.parts(Invite(None, send_ahead([("run", state), ("more", 5)], call)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 16 * stored.CHUNK
    torch.testing.assert_close(stored.loaded(parts), {"run": state, "more": 5}, rtol=0, atol=0)


def stepped():
    model = nn.Linear(70, 70)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 70)).sum().backward()
    optimizer.step()
    return model, Optimizers(optimizer, None)


def test_an_optimizers_old_state_is_freed_before_the_new_is_read(monkeypatch):
    (_, source), (model, target) = stepped(), stepped()
    old, alive, load = (
        weakref.ref(target.members[0].state[model.weight]["exp_avg"]),
        [],
        Stored.load,
    )
    monkeypatch.setattr(Stored, "load", lambda *a: alive.append(old() is not None) or load(*a))
    target.load(tree.spooled(source.dump()))
    assert alive and not any(alive)
    torch.testing.assert_close(target.dump()[0]["state"], source.dump()[0]["state"])


def test_a_kept_module_and_a_kept_dict_are_filled_in_place(monkeypatch):
    source, target = ({"net": nn.BatchNorm1d(3), "sums": {"x": torch.randn(4)}} for _ in range(2))
    source["net"](torch.randn(5, 3))
    saved = tree.spooled(kept.states_of(source))
    monkeypatch.setattr(Stored, "load", None)
    kept.restore(target, saved)
    torch.testing.assert_close(kept.states_of(target), kept.states_of(source))


class Average:
    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def test_kept_tensors_that_left_a_gpu_are_made_on_one(tmp_path, monkeypatch):
    """The meta device stands in for it."""
    states = {"average": {"shadow": [torch.ones(3)]}, "made": {"later": torch.ones(2), "n": 1}}
    frozen = sections.freeze(states, "run")
    marked = sections.FrozenSection(frozen.json.replace(b"false", b"true"), frozen.safetensors)
    sections.write(marked, tmp_path, "run")
    empty = torch.empty

    def on_meta(*shape, device, **options):
        return empty(*shape, device="meta" if "cuda" in str(device) else device, **options)

    monkeypatch.setattr(torch, "empty", on_meta)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    keep = {"average": Average(), "made": {}}
    kept.restore(keep, sections.read(tmp_path, "run", lazy=True))
    assert keep["average"].shadow[0].is_meta and keep["made"]["later"].is_meta


def test_a_best_score_leaves_the_lists_beside_it_alone():
    keep = {"log": {"best": 0.1, "losses": [3.0, 2.0]}}
    Scores(keep).show_best({"log": {"best": 0.9, "losses": []}})
    assert keep == {"log": {"best": 0.9, "losses": [3.0, 2.0]}}
