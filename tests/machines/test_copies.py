"""A run outlives the head's machine and its disk, through another machine's copy."""

import shutil
import signal
from pathlib import Path

import pytest
from machines.conftest import until


def newest(folder):
    """It does not look inside them, since an old one may be removed meanwhile."""
    places = ("copy", "paceline/checkpoints/*")
    found = (path for each in places for path in folder.glob(f"{each}/checkpoints/[0-9]*-step-*"))
    return max(found, default=None)


@pytest.mark.parametrize("flags", ["", "--out copy"])
def test_a_run_goes_on_from_a_copy_when_the_heads_disk_is_lost(world, flags):
    split = "--parallel pipeline:cut=even,micro_batches=2"
    head = world.head(f"-n 1 --min-workers 2 --checkpoint-every 4steps {split}")
    agent = world.join("b", head, flags=flags)
    first = until(lambda: newest(agent.folder))
    until(lambda: newest(agent.folder) not in (first, None) or not flags)
    head.signal(signal.SIGKILL)
    head.finish()
    shutil.rmtree(world.run)
    said = agent.says(r"(/\S+) has a copy of the checkpoint of step \d+")
    agent.signal(signal.SIGINT)
    agent.finish()

    world.run = Path(said[1])
    assert world.run == agent.folder / "copy" if flags else world.run.is_relative_to(agent.folder)
    head = world.start("head", f"run --listen 127.0.0.1:0 -n 1 --out {world.run} --resume train.py")
    world.ends_as_plain(head)
    assert world.events("resumed")[0]["steps"] >= (8 if flags else 4)


def test_a_copy_that_nobody_has_asked_for_goes_when_the_run_ends(world):
    head = world.head("-n 1 --checkpoint-every 4steps")
    agent = world.join("b", head)
    until(lambda: newest(agent.folder))
    refused = world.join("c", head, flags=f"--out {world.run}")
    assert refused.finish() == 2 and "is in use by another run" in refused.err
    world.ends_as_plain(head, agent)
    assert not newest(agent.folder)
