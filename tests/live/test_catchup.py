"""Under allreduce a joiner catches up while the others train, or else takes the whole state.

Worker 1 dies, and its next life is held with the catch-up source's copy in hand until step
`RELEASE`, which is in the next epoch. The others go on from there once it has knocked.
"""

import itertools
import math
import os
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from live import cases
from live.interrupting import assert_ends_as_plain, die, once, said, wait_for
from live.launching import address, launch
from live.test_coded import EVEN, Dense, log_of, replay
from live.test_coordinator import leader
from torch import nn

from paceline.comm.catchup import replay as replays
from paceline.comm.catchup import source
from paceline.comm.catchup.client import CatchupClient
from paceline.comm.catchup.replay import Replay
from paceline.coordinator.catchup import CatchupRequest
from paceline.coordinator.messages import Parts
from paceline.coordinator.pauses import JoinRequest
from paceline.net.link import Link
from paceline.worker import placement
from paceline.worker.resume.recovery import Recovery
from paceline.worker.resume.worker_sections import WorkerSections

ENROL, COPIED, RELEASE = 3, 6, 10  # an epoch has 8 steps


def normed(make_optimizer, dtype=torch.float32):
    """Batch norm, weights that are not contiguous, a schedule of two settings, and clipping."""
    layers = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 37, 2, bias=False), nn.BatchNorm2d(37)]
    layers += [nn.Flatten(), nn.Tanh(), nn.Linear(37, 40), nn.Tanh(), nn.Linear(40, 3)]
    model = nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=25)
    return cases.Case(
        model,
        [optimizer],
        cases.shuffled(cases.points(128)),
        lambda model, batch: cases.classification_loss(model, (batch[0].to(dtype), batch[1])),
        options={"batch_scheduler": schedule, "clip_norm": 0.3},
    )


def edited():
    case = normed(torch.optim.AdamW)
    case.between = lambda epoch, is_main: is_main and case.model[5].bias.data.add_(1e-3)
    return case


def longer(name):
    case = cases.build(name)
    case.loader = cases.shuffled(cases.points(128))
    return case


def overflowing():
    """Large enough to overlap. Its loss scale grows, and worker 0 overflows while it is a catch-up
    source."""
    case, scaler = cases.build("wide_sgd"), torch.amp.GradScaler("cpu", 64.0, growth_interval=2)
    pieces = itertools.count()

    def loss(model, batch):
        spoilt = next(pieces) == RELEASE and address() == 0
        return scaler.scale(cases.classification_loss(model, batch)) * (math.inf if spoilt else 1)

    case.loss, case.options = loss, {"scaler": scaler}
    return case


CASES = {
    "overflowing": overflowing,
    **{f"longer_{name}": partial(longer, name) for name in ("adamw", "branches", "lars")},
    "longer_own": partial(longer, "own_optimizer"),
    "normed_sgd": lambda: normed(lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)),
    "normed_adamw": lambda: normed(torch.optim.AdamW),
    "normed_double": lambda: normed(torch.optim.AdamW, torch.float64),
    "normed_edited": edited,
}


def after(owner, name, action):
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (method(*arguments), action(*arguments))[0])


def note(name, line=""):
    with Path(name).open("a") as file:
        file.write(f"{line}\n")


def sent(link, message):
    if isinstance(message, CatchupRequest | JoinRequest):
        note(type(message).__name__)
    if isinstance(message, Parts) and "run" in message.parts:
        note("briefings", "whole" if "model" in message.parts else "digest")


def rejoins(name, fault):
    catchup_clients = 2 if fault == "crowded" else 1

    def all_have(mark):
        return Path(mark).exists() and len(lines(Path(), mark)) >= catchup_clients

    def hold(*_):
        note("copied", os.getpid())
        if fault == "frozen catch-up client":
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_for(Path("released").exists)

    def at(place, run):
        if place != "forward" or placement.current.life:
            return
        die(run, 1, 1)
        if catchup_clients == 2:
            die(run, 2, 1)
        if fault == "crowded" and run.steps == COPIED + 1 and address() == 0 and once("head"):
            os.kill(leader()[1], signal.SIGKILL)
        if fault == "dead catch-up source":
            die(run, 0, RELEASE - 1)
        if run.steps == ENROL:
            wait_for(partial(all_have, "CatchupRequest"))
        if run.steps == COPIED and fault != "no room for a copy":
            wait_for(partial(all_have, "copied"))
            if fault == "stalled catch-up client":
                source.LITTLE = 0
        if run.steps == RELEASE and fault != "frozen catch-up client":
            note("released")
            wait_for(partial(all_have, "JoinRequest"))
        if run.steps == RELEASE + 2 and fault == "frozen catch-up client" and address() == 0:
            os.kill(int(Path("copied").read_text()), signal.SIGKILL)
            wait_for(lambda: said("worker 1 could not join"))

    vars(cases).update(CASES)
    source.LITTLE = 1 << 30  # or the run would wait for a catch-up client that waits for it
    if fault == "mute catch-up source":
        hear, study = source.Course._hear, CatchupClient._study
        source.Course._hear = lambda course, taken, wants_more: hear(
            course, taken, wants_more and not taken
        )
        CatchupClient._study = lambda client: vars(client).update(_timeout=0.2) or study(client)
    if fault == "catch-up source dies when asked" and address() == 0:
        WorkerSections.briefing = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    if fault == "no room for a copy":
        replays.has_room = lambda nbytes, device: False
    if fault == "hung catch-up client" and placement.current.life:
        Recovery.begin_epoch = lambda _: threading.Event().wait()
    after(Link, "send", sent)
    after(Replay, "load", hold)
    after(Replay, "apply", lambda *_: note("replayed"))
    result = cases.train(name, at)
    return result


def rejoined(folder, codec, workers, name, fault=None, hosts=None):
    flags = ("--compress", codec) * bool(codec) + (*EVEN, "--max-restarts", 1)
    flags += ("--timeout", 3) * (fault in ("stalled catch-up client", "hung catch-up client"))
    run = launch(folder, rejoins, workers, *flags, hosts=hosts, name=name, fault=fault).finished()
    assert [(e["samples"], e["dropped"]) for e in run.events("epoch")] == [(128, {})] * 3
    first, *others = [[r[key] for key in ("model", "state", "lr")] for r in run.results.values()]
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    return run


def lines(folder, name):
    return (folder / name).read_text().splitlines()


@pytest.mark.parametrize(
    ("codec", "workers", "name"),
    [
        ("top-k:ratio=0.1", 3, "normed_adamw"),
        ("top-k:ratio=1", 4, "normed_sgd"),  # payloads so large that they are summed
        ("dgc", 2, "normed_sgd"),
        ("fp16", 4, "normed_adamw"),  # in slices
        ("quantize", 4, "normed_adamw"),
        ("powersgd:rank=2", 3, "normed_sgd"),
        ("factors", 3, "normed_double"),
    ],
)
def test_a_joiner_replays_what_is_committed_meanwhile(tmp_path, monkeypatch, codec, workers, name):
    run = rejoined(tmp_path, codec, workers, name)
    assert len(run.results) == workers
    assert lines(tmp_path, "briefings") == ["digest"] and "whole state" not in run.stderr
    assert len(lines(tmp_path, "replayed")) > RELEASE - COPIED  # one at least after its knock
    assert 1 in [lease["worker"] for lease in run.events("update")[-1]["contributions"]]
    if codec == "factors":
        monkeypatch.setattr(cases, name, CASES[name], raising=False)
        expected = replay(name, log_of(run), Dense())
        # Not the buffers: those who redid the lost lease ran batch norm twice in that round.
        for key, _ in CASES[name]().model.named_parameters():
            ours = run.results[1]["model"][key]
            torch.testing.assert_close(ours, expected[key], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "hosts"),
    [
        ("longer_branches", "aaa"),  # each steps a part, in many chunks, and not every tensor
        ("normed_sgd", "aab"),
        ("longer_adamw", "ab"),  # the catch-up source is alone meanwhile
        ("longer_lars", "aaa"),  # each steps the whole
        ("longer_own", "ab"),
        ("normed_double", "abc"),
    ],
)
def test_so_does_one_without_a_codec(tmp_path, monkeypatch, name, hosts):
    run = rejoined(tmp_path, None, len(hosts), name, hosts=hosts)
    assert len(run.results) == len(hosts)
    assert lines(tmp_path, "briefings") == ["digest"] and "whole state" not in run.stderr
    assert len(lines(tmp_path, "replayed")) > RELEASE - COPIED
    if name.startswith("longer"):  # batch norm sees other pieces than in one process
        monkeypatch.setattr(cases, name, CASES[name], raising=False)
        assert_ends_as_plain(run.results, name)


@pytest.mark.parametrize(
    ("name", "fault", "briefings", "cause"),
    [
        ("normed_edited", None, ["digest", "whole"], "did not lead to the run's weights"),
        ("normed_adamw", "dead catch-up source", ["whole"], "its catch-up source was lost"),
        (
            "normed_sgd",
            "catch-up source dies when asked",
            ["digest", "whole"],
            "its catch-up source was lost",
        ),
        ("normed_sgd", "no room for a copy", ["whole"], "too little memory is free"),
        ("normed_sgd", "mute catch-up source", ["whole"], "its catch-up source was silent"),
        (
            "normed_adamw",
            "stalled catch-up client",
            ["whole"],
            "taken nothing from its catch-up source for 3 s",
        ),
    ],
)
def test_in_any_trouble_it_takes_the_whole_state(tmp_path, name, fault, briefings, cause):
    codec = None if name == "normed_adamw" else "top-k:ratio=0.1"
    run = rejoined(tmp_path, codec, 3, name, fault)
    assert sorted(run.results) == ([1, 2] if cause == "its catch-up source was lost" else [0, 1, 2])
    assert lines(tmp_path, "briefings") == briefings
    assert "worker 1 takes the whole state while the others wait" in run.stderr
    assert cause in run.stderr


def test_the_catchup_source_trains_on_while_its_catchup_client_freezes_and_dies(tmp_path):
    run = rejoined(tmp_path, "top-k:ratio=0.1", 3, "normed_sgd", "frozen catch-up client")
    assert sorted(run.results) == [0, 2] and not (tmp_path / "briefings").exists()
    assert "silent" not in run.stderr


def test_a_catchup_client_that_hangs_in_the_pause_is_turned_away(tmp_path, monkeypatch):
    run = rejoined(tmp_path, None, 3, "longer_adamw", "hung catch-up client")
    assert sorted(run.results) == [0, 2] and lines(tmp_path, "briefings") == ["digest"]
    assert "worker 1 could not join: the others waited" in run.stderr
    monkeypatch.setattr(cases, "longer_adamw", CASES["longer_adamw"], raising=False)
    assert_ends_as_plain(run.results, "longer_adamw")


@pytest.mark.parametrize(("codec", "name"), [("none", "longer_adamw"), ("fixed", "overflowing")])
def test_two_catchup_clients_outlast_checkpoints_and_a_coordinator(
    tmp_path, monkeypatch, codec, name
):
    flags = ("--compress", codec, *EVEN, "--max-restarts", 3, "--checkpoint-every", "2steps")
    run = launch(tmp_path, rejoins, 4, *flags, name=name, fault="crowded").finished()
    assert len(run.results) == 4 and len(run.events("succession")) == 1
    assert lines(tmp_path, "briefings") == ["digest"] * 2 and "whole state" not in run.stderr
    if name == "overflowing":
        dropped = [event["dropped"] for event in run.events("epoch")]
        assert dropped == [{}, {"loss scale overflow": 16}, {}]
        first, *others = [result["model"] for result in run.results.values()]
        torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    else:
        monkeypatch.setattr(cases, name, CASES[name], raising=False)
        assert_ends_as_plain(run.results, name)
