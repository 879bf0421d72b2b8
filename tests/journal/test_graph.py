"""A run whose coordinator is again and again replaced by its snapshot is the same run."""

import random
from collections import Counter, OrderedDict, defaultdict, deque

import msgspec
import pytest
from core.checks import chances, check_run_state, random_deaths
from core.harness import Cluster, Scenario
from core.test_policies import ROWS, SCALER, rows

from paceline.coordinator.messages import Span
from paceline.coordinator.quasi_newton import LineSearchResult
from paceline.coordinator.team import Member, Team
from paceline.recovery.journal import graph


class Copied(Cluster):
    copies = 0

    def _empty_outbox(self):
        if len(self.decisions) % 7 == 0:
            data = graph.encode(self.coordinator)
            self.coordinator = graph.decode(data)
            self.copies += 1
        super()._empty_outbox()


@rows(ROWS)
def test_a_snapshot_carries_on_like_the_original(row):
    scenario = Scenario(**row, deaths=random_deaths(1, latest=22), prefetch=2)
    plain, copied = Cluster(scenario, 1).run(), Copied(scenario, 1).run()
    assert copied.copies > 3
    check_run_state(copied)
    assert copied.events == plain.events and copied.log == plain.log


def test_the_loss_scale_and_suspect_spans_are_kept():
    for scaler in (SCALER, None):
        scenario = Scenario(scaler=scaler, exit_status=chances(nan=0.1, skip=0.1))
        assert Copied(scenario, 0).run().events == Cluster(scenario, 0).run().events


def test_containers_keep_their_types_sharing_and_cycles():
    team, draws = Team(2), random.Random(5)
    draws.gauss()
    shared = [
        Span(1, 2, 3),
        (4.5, b"6"),
        frozenset({7}),
        range(8),
        LineSearchResult(1),
        float("inf"),
    ]
    kinds = [deque([1], 3), Counter(a=2), OrderedDict(b=1), defaultdict(list, c=[1]), {(1, 2)}]
    team.extra = [team, team.elect, shared, shared, kinds, draws]
    copy = graph.decode(graph.encode(team))
    itself, method, first, second, containers, generator = copy.extra
    assert itself is copy and method.__self__ is copy and first is second
    assert copy.live[1] is copy.members[1] and copy.live[1] == Member()
    assert repr([first, containers]) == repr([shared, kinds])
    assert generator.gauss() == draws.gauss() and generator.random() == draws.random()


@pytest.mark.parametrize("value", [lambda: 0, iter([]), Scenario(), [].append, Team])
def test_what_is_not_the_cores_data_is_refused(value):
    with pytest.raises(TypeError, match="cannot be journaled"):
        graph.encode([value])


@pytest.mark.parametrize(
    "node",
    [
        ["object", "fractions:Fraction", [], []],
        ["object", "paceline.coordinator.ledger:deque", [], []],
        ["object", "paceline.coordinator.absent:Team", [], []],
        ["object", "paceline.coordinator.messages:name_of", [], []],
        ["record", "paceline.coordinator.team:Team", []],
        ["method", ["list", []], "append"],
        ["mapping", "print", []],
        ["again", 0],
        ["list", 3],
        {"a": 1},
        [],
    ],
    ids=str,
)
def test_a_file_can_name_only_the_cores_classes(node):
    with pytest.raises(ValueError, match="not a snapshot"):
        graph.decode(msgspec.msgpack.encode(node))
