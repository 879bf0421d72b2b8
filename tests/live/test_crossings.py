"""The way of a sum follows what the links are measured at, and all workers take the same."""

import itertools
from pathlib import Path

import pytest
from live import cases, test_coded
from live.launching import address, launch
from live.test_interleavings import around
from own_loop import test_losses

from paceline.comm.allreduce.generation import AllreduceGroup
from paceline.comm.communicator import Communicator
from paceline.comm.group import GroupExchange


def on_changing_links(form):
    """Each worker's link is slow now and then, and at other times than the others'."""
    calls = itertools.count(address())
    GroupExchange.crossing_bytes = lambda _: 1 if next(calls) % 5 == 0 else 10**9
    around(AllreduceGroup, "pack", lambda *_: Path(f"way-header-{address()}").touch())
    around(Communicator, "_sum", lambda *each: Path(f"way-{each[-1]}-{address()}").touch())
    if form == "own loop":
        return test_losses.train(16)
    return (test_coded if form == "powersgd" else cases).train("momentum")


@pytest.mark.parametrize("form", ["run.step", "own loop", "powersgd"])
def test_workers_that_measure_differently_change_their_way_together(tmp_path, form):
    flags = ["--strategy", "sync:balance=false"]
    flags += ["--compress", "powersgd:rank=2"] * (form == "powersgd")
    run = launch(tmp_path, on_changing_links, 3, *flags, hosts="abc", form=form).finished()
    for way in ("direct" if form == "powersgd" else "header", "scatter"):
        assert len(list(tmp_path.glob(f"way-{way}-*"))) == 3
    if form == "own loop":
        test_losses.assert_explained(run, 16)
    elif form == "powersgd":
        test_coded.assert_explained(run, "momentum", test_coded.Power(2), 1e-7)
    else:
        cases.assert_matches_plain(run.results, "momentum")
