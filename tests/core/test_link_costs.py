"""Which machines are set aside, in runs whose steps follow a formula."""

import pytest

from paceline.coordinator.ledger import Lease
from paceline.coordinator.link_costs import LinkCosts
from paceline.coordinator.log import Log
from paceline.coordinator.messages import FLUSH, Contribution
from paceline.coordinator.team import Team

BATCH = 60


def run(
    round_trips,
    exchange,
    fixed=0.0,
    room=0.0,
    steps=200,
    hiccup_at=None,
    short=(),
    speeds=(1, 1, 1),
    first_batch=BATCH,
    epoch=50,
    inner=0,
    pinned=(),
    balanced_at=None,
    pauses_at=(),
    patient=False,
    result=lambda costs, verdict, step: (verdict.workers, step),
):
    """A batch is 0.6 s of work, and a piece costs `fixed` more. Gives the verdict and its step.

    An `epoch` is so many steps. With `inner`, a step is a round of so many batches for each worker.
    If the verdict's workers have to stay to the end, it gives the reason in the place of the step.
    """
    team, now = Team(len(round_trips)), 0.0
    team.hosts = {worker: str(worker) for worker in team.live}
    team.pinned = dict(pinned)
    costs = LinkCosts(team)
    costs.patient = patient
    for step in range(steps):
        batch = first_batch if step < epoch else BATCH
        if not step % epoch:
            now += 60  # in the script
            samples = epoch * batch * (inner * len(team.live) or 1)
            costs.opened(0 if inner else batch, samples)
        takers = [0] if step in short else costs.takers() or team.live
        size = 2 if step in short else batch if inner else batch // len(takers)
        made = [
            Contribution(w, size, size, 1.0, [], {}, busy=fixed + size / 100 / speeds[w])
            for w in [*takers] * (inner or 1)
        ]
        for each in made if balanced_at and step >= balanced_at else ():
            each.samples = round(batch * speeds[each.worker] / sum(speeds[w] for w in takers))
            each.busy = each.samples / 100 / speeds[each.worker]
        for each in made:
            each.round_trip, each.room = round_trips[each.worker], room
        update = [Log(True).enter(Lease(c.worker, FLUSH, step, now), c, now) for c in made]
        now += max(c.busy for c in made) * (inner or 1) + exchange + 100 * (step == hiccup_at)
        now += 3 * (step in pauses_at)
        costs.observe(now, update)
        if (verdict := costs.verdict()) and not verdict.obstacle:
            return result(costs, verdict, step)
    return (verdict.workers, verdict.obstacle) if verdict else ([], None)


@pytest.mark.parametrize(
    ("round_trips", "exchange", "options", "expected"),
    [
        ((0, 0.08), 0.2, {}, []),  # 0.5 s together, and 0.6 alone
        ((0, 0.08), 0.4, {}, [1]),
        # Even shares take 0.65 s, and those that follow the speeds 0.31.
        ((0, 0.04, 0.04), 0.05, {"speeds": (1, 1, 1 / 3), "balanced_at": 15}, []),
        ((0, 0.08), 0.2, {"hiccup_at": 5}, []),
        # Workers that average in the background pause a few times after a death.
        ((0, 0.08), 0.1, {"pauses_at": (4, 8, 9)}, [1]),
        ((0, 0.08), 0.1, {"pauses_at": (4, 8, 9), "patient": True}, []),
        ((0, 0.08), 0.4, {"patient": True}, [1]),
        ((0, 0), 5.0, {}, []),  # no link is to blame
        ((0, 0.001, 0.2), 0.4, {}, [2]),
        ((0, 0.2, 0.2), 0.6, {}, [1, 2]),
        ((0, 0.08), 5.0, {"room": 60}, [1]),
        # Doubling a piece's 1.3 s gives 2.6, but the whole batch takes only 1.6.
        ((0, 0.08), 0.5, {"fixed": 1.0}, [1]),
        ((0, 0.08), 0.2, {"fixed": 0.5}, []),
        (
            (0, 0.08),
            0.2,
            {"fixed": 0.5, "short": (11, 12)},
            [],
        ),  # an epoch's last batch is no trial
        ((0, 0.08), 0.4, {"speeds": (1, 5)}, [0]),
        # The first epoch's steps take 4.5 s, and 7 alone. The later, smaller ones need a trial.
        ((0, 0.08), 0.5, {"fixed": 1.0, "first_batch": 600}, [1]),
        ((0, 0.08), 0.2, {"epoch": 2}, [1]),  # five round trips add 0.2 s to each of two steps
        ((0, 0.08), 0.2, {"epoch": 1}, [1]),
        ((0, 0.08), 2.0, {"inner": 4}, []),  # a round takes 4.4 s together, and 4.8 alone
        ((0, 0.08), 3.0, {"inner": 4}, [1]),
        ((0, 0.08), 3.0, {"inner": 4, "epoch": 1, "room": 1}, [1]),  # no piece would grow
    ],
)
def test_a_machine_is_set_aside_only_if_the_run_is_faster_without(
    round_trips, exchange, options, expected
):
    workers, step = run(round_trips, exchange, **options)
    assert workers == expected and not isinstance(step, str)


RANK_0, ALL = {0: "rank 0"}, dict.fromkeys((0, 1), "process group")


@pytest.mark.parametrize(
    ("exchange", "options", "expected"),
    [
        (5.0, {"room": 59}, ([1], "memory")),  # the batch would not fit on one GPU
        (5.0, {"pinned": ALL}, ([1], "process group")),
        (0.2, {"pinned": ALL, "room": 59}, ([], None)),  # the link pays, so there is nothing to say
        (0.2, {"pinned": RANK_0, "speeds": (1, 5)}, ([0], "rank 0")),  # 0.5 s, and 0.12 without
        (5.0, {"pinned": RANK_0, "speeds": (1, 5)}, ([1], 4)),  # the second best is still a gain
        (5.0, {"pinned": {1: "rank 0"}}, ([0], 4)),  # rank 0 has died once, and is no longer main
    ],
)
def test_a_machine_that_has_to_stay_is_named_unless_the_others_can_go(exchange, options, expected):
    assert run((0, 0.08), exchange, **options) == expected


def test_a_hopeless_link_is_judged_in_a_few_steps():
    assert run((0, 0.2), 10.0) == ([1], 4)


def run_without_rounds(near, far, bound, epoch, fetch):
    """Two workers whose leases take so many seconds, and whose gradients are updates one by one."""
    team, now = Team(2), 0.0
    team.hosts = {0: "near", 1: "far"}
    costs = LinkCosts(team)
    for _ in range(2000 // epoch):
        costs.opened(0, epoch * BATCH)
        leases, free = [[], []], [now, now]
        for _ in range(epoch):
            if len(leases[0]) > len(leases[1]) + bound and free[0] <= free[1]:
                free[0] = free[1] + 1e-9
            worker = free.index(min(free))
            leases[worker].append((free[worker] + (near, far)[worker], free[worker], worker))
            free[worker] = leases[worker][-1][0]
        for now, granted, worker in sorted(leases[0] + leases[1]):
            made = Contribution(worker, BATCH, BATCH, 1.0, [], {}, busy=0.01)
            made.round_trip = 0.001 * worker
            costs.observe(
                now, [Log(False).enter(Lease(worker, FLUSH, 0, granted), made, now)], True
            )
            if verdict := costs.verdict(served=True):
                return verdict.workers
        costs.ended(0, now)
        costs.ended(1, now + fetch)
    return []


@pytest.mark.parametrize(
    ("near", "far", "bound", "epoch", "fetch", "expected"),
    [
        (0.1, 0.5, 1000, 200, 0.2, []),  # nobody waits, so a slow link still adds a fifth
        (0.1, 0.5, 1, 200, 0.2, [1]),  # the near worker is held to the far one's pace
        (0.1, 0.15, 1, 200, 0.0, []),  # though the computing takes only 0.01 s of that
        (0.1, 3.0, 1000, 10, 0.0, [1]),  # each epoch waits for the far worker's only batch
        (0.1, 0.15, 1000, 10, 1.0, [1]),  # or for it to fetch the epoch's weights
    ],
)
def test_the_same_under_strategies_without_rounds(near, far, bound, epoch, fetch, expected):
    assert run_without_rounds(near, far, bound, epoch, fetch) == expected
