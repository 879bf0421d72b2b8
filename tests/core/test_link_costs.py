"""Which machines are set aside, in runs whose steps follow a formula."""

import pytest

from paceline.coordinator.link_costs import LinkCosts
from paceline.coordinator.messages import Contribution
from paceline.coordinator.team import Team

BATCH = 60


def run(
    round_trips, exchange, fixed=0.0, room=0.0, steps=80, hiccup_at=None, short=(), speeds=(1, 1, 1)
):
    """A batch is 0.6 s of work, and a piece costs `fixed` more. Gives the verdict and its step."""
    team, now = Team(len(round_trips)), 0.0
    team.hosts = {worker: str(worker) for worker in team.live}
    costs = LinkCosts(team)
    for step in range(steps):
        takers = [0] if step in short else costs.takers() or team.live
        size = 2 if step in short else BATCH // len(takers)
        made = [
            Contribution(w, size, size, 1.0, [], {}, busy=fixed + size / 100 / speeds[w])
            for w in takers
        ]
        for each in made:
            each.round_trip, each.room = round_trips[each.worker], room
        now += max(each.busy for each in made) + exchange + 100 * (step == hiccup_at)
        costs.observe(now, made)
        if verdict := costs.verdict():
            return verdict.workers, step
    return [], None


@pytest.mark.parametrize(
    ("round_trips", "exchange", "options", "expected"),
    [
        ((0, 0.08), 0.2, {}, []),  # 0.5 s together, and 0.6 alone
        ((0, 0.08), 0.4, {}, [1]),
        ((0, 0.08), 0.2, {"hiccup_at": 5}, []),
        ((0, 0), 5.0, {}, []),  # no link is to blame
        ((0, 0.001, 0.2), 0.4, {}, [2]),
        ((0, 0.2, 0.2), 0.6, {}, [1, 2]),
        ((0, 0.08), 5.0, {"room": 59}, []),  # the batch would not fit on one GPU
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
    ],
)
def test_a_machine_is_set_aside_only_if_the_run_is_faster_without(
    round_trips, exchange, options, expected
):
    assert run(round_trips, exchange, **options)[0] == expected


def test_a_hopeless_link_is_judged_in_a_few_steps():
    assert run((0, 0.2), 10.0) == ([1], 4)
