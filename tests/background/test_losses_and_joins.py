"""Workers that average in the background outlast deaths, joins and resumes, with one model."""

from pathlib import Path

import pytest
import torch
from background.training import BATCHES, EPOCHS, ROWS, one_model, samples_of, train
from live.faults import POSITIONS, Fault, fired
from live.interrupting import checkpoints, cut_power, die, wait_for
from live.launching import address, launch
from live.test_coordinator import Blow, struck

from paceline.comm.background.transfers import FragmentQueue, GroupLinks
from paceline.comm.background.weights import CommonWeights
from paceline.comm.communicator import Communicator

POSITIONS |= {
    "sending": (GroupLinks, "start", False),
    "sent": (GroupLinks, "start", True),
    "merging": (CommonWeights, "merge", False),
    "the last exchange": (CommonWeights, "all_changes", False),
    "ending": (CommonWeights, "end", False),
    "restarting": (FragmentQueue, "restart", True),
}


def dying(faults, **options):
    for rank, position, count in faults:
        if rank == address():
            Fault(position, count, "kill")
    return train(**options)


def assert_nothing_is_lost(run):
    assert one_model(run)["loss"] < 1.3 * train()["loss"]
    assert samples_of(run) == ROWS * BATCHES * EPOCHS
    sizes = [sum(each["samples"] for each in u["contributions"]) for u in run.events("update")]
    assert max(sizes) <= 2 * ROWS  # lost rows do not all join one batch


@pytest.mark.parametrize(
    ("faults", "options"),
    [
        ([(0, "sending", 6)], {}),
        ([(1, "sent", 7)], {"form": "run"}),
        ([(2, "merging", 5)], {"stream": True}),
        ([(0, "merging", 12)], {"stream": True}),
        ([(0, "before the header", 5)], {}),
        ([(1, "after the header", 5)], {}),
        ([(1, "before the header", 2)], {"form": "run"}),
        ([(2, "the last exchange", 1)], {}),
        ([(0, "ending", 1)], {}),
        ([(0, "sent", 4), (1, "restarting", 1)], {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("strategy", ["delayed", "streaming-diloco:steps=4,delay=3"])
def test_deaths(tmp_path, strategy, faults, options):
    flags = "--strategy", strategy
    run = launch(tmp_path, dying, 3, *flags, hosts="aba", faults=faults, **options)
    assert fired(tmp_path) == [rank for rank, _, _ in faults]
    assert_nothing_is_lost(run)


def served():
    """Also gives the members to which it has sent fragments or means, by generation."""
    send, receivers = Communicator._send, {}

    def noting(self, member, *rest):
        if self._scope[1] == 2:
            receivers.setdefault(self._scope[0], set()).add(member)
        return send(self, member, *rest)

    Communicator._send = noting
    return dying([(0, "sent", 7)]) | {"receivers": [*map(sorted, receivers.values())]}


def test_fragments_go_to_the_server_alone_and_another_takes_its_place(tmp_path):
    run = launch(tmp_path, served, 4, "--strategy", "streaming-diloco:via=server", hosts="abcd")
    assert fired(tmp_path) == [0]
    assert_nothing_is_lost(run)
    first, *later = run.results[1]["receivers"]
    assert first == [0] and {tuple(each) for each in later} == {(1, 2)}
    assert all(each == [0] for rank in (2, 3) for each in run.results[rank]["receivers"])


def telling_only_one():
    """Worker 2 sends its slice of the fourth mean to worker 0 alone, and dies once that has it."""
    send, merge, catch_up = Communicator._send, FragmentQueue._merge, FragmentQueue.catch_up

    def withholding(self, member, operation, part, views):
        withheld = (self._scope[1], operation, part, member) == (2, 3, 1, 1)
        return send(self, member, operation + 1000 * withheld, part, views)

    def merging(self, means):
        merge(self, means)
        if self.merged == 4:
            Path(f"merged-{address()}").touch()
            if address() == 2:
                wait_for(Path("merged-0").exists)
                Fault("now", 1, "kill").reached("now")

    def catching_up(self, given):
        before = self.merged
        catch_up(self, given)
        if self.merged > before:
            Path(f"caught-up-{address()}").touch()

    FragmentQueue._merge, FragmentQueue.catch_up = merging, catching_up
    if address() == 2:
        Communicator._send = withholding
    return train()


def test_a_mean_that_only_one_survivor_has_is_handed_to_the_other(tmp_path):
    run = launch(tmp_path, telling_only_one, 3, "--strategy", "delayed", hosts="abc")
    assert fired(tmp_path) == [2] and (tmp_path / "caught-up-1").exists()
    assert_nothing_is_lost(run)


def losing_the_coordinator():
    if address() == 0:
        Blow("sending", 7, "kill")
    return train()


def test_the_coordinator_is_killed(tmp_path):
    flags = "--strategy", "streaming-diloco:steps=4", "--max-restarts", 1
    run = launch(tmp_path, losing_the_coordinator, 3, *flags, hosts="abc")
    assert struck(run) == [1] and run.events("succession") and not run.events("lost")
    assert_nothing_is_lost(run)


def returning():
    return train(at=lambda run: die(run, 1, 5))


def test_a_joiner_takes_the_outer_momentum(tmp_path):
    """With any other, its common weights would differ at the end."""
    flags = "--strategy", "streaming-diloco:steps=4,delay=1", "--max-restarts", 1
    run = launch(tmp_path, returning, 3, *flags, "--min-workers", 3, hosts="abc")
    assert len(run.results) == 3 and run.events("joined")
    assert_nothing_is_lost(run)


def until_power_cut():
    return train(adam=None, at=lambda run: cut_power(run, 9))


def test_a_resume_goes_on_as_after_any_checkpoint(tmp_path):
    """Each worker has its own residual again, and all have the outer momentum."""
    flags = "--strategy", "streaming-diloco:steps=4,balance=false", "--checkpoint-every", "9steps"
    for name in ("whole", "cut"):
        (tmp_path / name).mkdir()
    (tmp_path / "whole" / "resumed").touch()
    whole = one_model(launch(tmp_path / "whole", until_power_cut, 3, *flags))
    launch(tmp_path / "cut", until_power_cut, 3, *flags)
    assert (tmp_path / "cut" / "fired-power").exists() and checkpoints(tmp_path / "cut")[-1] == 9
    (tmp_path / "cut" / "resumed").touch()
    resumed = one_model(launch(tmp_path / "cut", until_power_cut, 3, *flags, "--resume"))
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
