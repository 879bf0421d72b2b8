"""Whenever the coordinator dies, every message and every event arrives once."""

import errno
import random

import pytest
from core.checks import check_run_state, random_deaths
from core.harness import Cluster, Scenario, run
from core.test_policies import ROWS, SPLIT, rows

from paceline.coordinator import messages as m
from paceline.coordinator.coordinator import Coordinator
from paceline.coordinator.outbox import Outbox
from paceline.recovery.journal import records
from paceline.recovery.journal.files import JournalFiles
from paceline.recovery.journal.journaled import Deposed, Journaled
from paceline.recovery.journal.line import Numbered, NumberedChannel, Receipt

SETTINGS = m.Settings("sync", {}, "local")


class Memory:
    def __init__(self, data=None):
        self.data, self.full = data, False

    def read(self):
        return self.data

    def append(self, data):
        self.replace(self.data + data)

    def replace(self, data):
        if self.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        self.data = data

    def discard(self):
        self.data = None

    def fenced(self):
        return False


class Mortal:
    """Stands in for the core, and dies before, in or after the writing of some inputs."""

    def __init__(self, fresh, seed):
        self.out = Outbox()
        self.deaths = set()
        self._fresh, self._rng = fresh, random.Random(seed)
        self._lines, self._events, self._disk = {}, 0, Memory()
        self._succeed(0.0)

    def __getattr__(self, name):
        return getattr(self.journal.core, name)

    def lose(self, address, reason, now):
        self.receive(address, m.Gone(address, reason), now)

    def receive(self, sender, message, now):
        if sender not in self._lines:
            self._lines[sender] = NumberedChannel()
            self._resume(sender, now)
        line = self._lines[sender]
        numbered = line.post(message)
        for _ in range(self._rng.randint(1, 2)):
            self.journal.hear(sender, 0, numbered, now)
        if self._rng.random() < 0.2:
            self.journal.hear(sender, 0, Receipt(line.received), now)
        before, deliveries = self._disk.data, self.journal.commit()
        if self._rng.random() > 0.1:
            self._deliver(deliveries)
            self._report(now)
            return
        self.deaths.add(when := self._rng.choice(["before", "torn", "after"]))
        after = self._disk.data
        if when == "after":
            self._deliver(deliveries[: self._rng.randint(0, len(deliveries))])
        elif when == "torn" and after.startswith(before):
            self._disk.data = after[: self._rng.randrange(len(before), len(after))]
        else:
            self._disk.data = before
        self._succeed(now)

    def _succeed(self, now):
        self.journal = Journaled(self._disk, self._fresh(), most_inputs=25)
        self.journal.begin(2, now)
        for address in self._rng.sample(list(self._lines), len(self._lines)):
            self._resume(address, now)
        self._report(now)

    def _resume(self, address, now):
        claim, *backlog = self._lines[address].reconnect(address, 0)
        assert self.journal.reconnect(claim, now)
        for numbered in backlog:
            self.journal.hear(address, 0, numbered, now)
        self._deliver(self.journal.commit())

    def _deliver(self, deliveries):
        for address, _, said in deliveries:
            line = self._lines[address]
            if isinstance(said, Receipt):
                line.confirm(said.count)
            elif message := line.take(said):
                self.out.send(address, message)
                assert line.take(said) is None

    def _report(self, now):
        self.journal.confirm_events(self._events, now)
        self._deliver(self.journal.commit())
        events = self.journal.take_events()
        self.out.events += events
        self._events += len(events)


def run_mortal(seed, **options):
    scenario = Scenario(**options)
    cluster = Cluster(scenario, seed)
    cluster.coordinator = Mortal(lambda: Cluster(scenario, seed).coordinator, seed)
    return cluster.run()


@rows(ROWS)
def test_every_strategy_outlives_its_coordinators(row):
    cluster = run_mortal(1, **row, deaths=random_deaths(3, latest=22), prefetch=2)
    assert cluster.coordinator.deaths
    check_run_state(cluster)
    versions = [event["version"] for event in cluster.recorded("update")]
    assert versions == list(range(1, len(cluster.log) + 1))
    assert [len(cluster.recorded(kind)) for kind in ("start", "epoch", "end")] == [1, 2, 1]


@rows(SPLIT)
def test_sync_is_one_worker_whenever_the_coordinator_dies(row):
    cluster = run_mortal(2, **row)
    assert cluster.coordinator.deaths == {"before", "torn", "after"}
    assert cluster.log == run(workers=1, lone=True).log


def fresh():
    return Coordinator(2, 0, 10)


def join(journal, address, life=0):
    line = NumberedChannel()
    hello = line.post(m.Hello(address, {}, SETTINGS, m.Site("a"), life=life))
    assert journal.reconnect(line.reconnect(address, life)[0], 0.0)
    journal.hear(address, life, hello, 0.0)
    return line


def started(storage):
    """Two workers that have been welcomed, and the journal's bytes from before that."""
    journal = Journaled(storage, fresh())
    lines = [join(journal, 0)]
    journal.commit()
    earlier = storage.read()
    lines.append(join(journal, 1))
    for address, _, numbered in journal.commit():
        assert isinstance(lines[address].take(numbered), m.Welcome)
    return journal, lines, earlier


def test_a_journal_that_is_cut_or_damaged_anywhere_gives_a_prefix_or_is_refused():
    journal, *_ = started(disk := Memory())
    for second in range(3):
        journal.tick(second)
        journal.commit()
    _, inputs = records.read(disk.data)
    lengths = set()
    for at in range(len(disk.data)):
        flipped = disk.data[:at] + bytes([disk.data[at] ^ 1]) + disk.data[at + 1 :]
        for data in (disk.data[:at], flipped, disk.data[:at] + bytes(40)):
            try:
                _, found = records.read(data)
            except ValueError:
                continue
            assert found == inputs[: len(found)]
            lengths.add(len(found))
    assert lengths >= {0, 2, 3, 4}


def test_a_journal_of_another_version_fails_the_run_by_name():
    journal = Journaled(Memory(b"paceline journal 1, version 0\n"), fresh())
    assert "not a journal of paceline" in journal.core.outcome.failure


def test_a_process_that_knows_more_than_the_journal_fails_the_run():
    _, lines, earlier = started(Memory())
    successor = Journaled(Memory(earlier), fresh())
    join(successor, 1, life=1)  # the core speaks again, and its count catches up
    assert not successor.reconnect(lines[0].reconnect(0, 0)[0], 1.0)
    failure = successor.core.outcome.failure
    assert "lacks what worker 0 has already been told" in failure
    assert (0, 0, m.Dismiss(failure)) in successor.commit()


def test_a_launcher_that_knows_more_than_the_journal_still_gets_the_end():
    *_, earlier = started(Memory())
    successor = Journaled(Memory(earlier), fresh())
    successor.confirm_events(7, 1.0)
    successor.commit()
    (end,) = successor.take_events()
    assert "lacks what the launcher" in end["reason"]


def test_an_earlier_life_is_dismissed_and_never_heard():
    journal, lines, _ = started(Memory())
    join(journal, 1, life=1)
    assert not any(
        isinstance(said, Numbered) and b"Dismiss" in said.data and life
        for _, life, said in journal.commit()
    )
    journal.hear(1, 0, lines[1].post(m.Raised("stale", True, None)), 1.0)
    journal.shut(1, 0, "its connection closed", 1.0)
    assert not journal.reconnect(lines[1].reconnect(1, 0)[0], 1.0)
    ((_, life, dismissal),) = journal.commit()
    assert life == 0 and "has been replaced" in dismissal.reason
    assert journal.core.outcome is None


def test_a_full_disk_is_reported_once_and_the_journal_returns_with_the_room():
    journal = Journaled(disk := Memory(), fresh(), most_inputs=4)
    join(journal, 0)
    journal.confirm_events(0, 0.0)
    journal.commit()
    for disk.full in [True] * 9 + [False] * 4:
        journal.tick(1.0)
        journal.commit()
        assert not (disk.full and disk.data)
    (remark,) = journal.take_events()
    assert "No space left" in remark["text"]
    successor = Journaled(disk, fresh())
    join(successor, 1)
    assert successor.core.status().strategy


def test_a_deposed_coordinator_sends_nothing_and_spoils_nothing(tmp_path):
    first = Journaled(files := JournalFiles(tmp_path), fresh(), most_inputs=3)
    join(first, 0)
    first.commit()
    second = Journaled(successor := JournalFiles(tmp_path), fresh())
    second.commit()
    for _ in range(4):  # it appends, and makes a snapshot
        first.end("deposed", 1.0)
        with pytest.raises(Deposed):
            first.commit()
    third = Journaled(last := JournalFiles(tmp_path), fresh())
    assert [each.term for each in (files, successor, last)] == [1, 2, 3]
    join(third, 1)
    assert third.core.outcome is None and third.core.status().strategy
    third.commit()
    assert [path.name for path in tmp_path.glob("inputs-*")] == ["inputs-3"]


def test_what_is_replayed_does_not_grow_with_the_run():
    journal, lines, _ = started(disk := Memory())
    for step in range(12_000):
        journal.hear(0, 0, Receipt(lines[0].received), step / 1000)
        if step % 100 == 0:
            journal.commit()
    assert len(records.read(disk.data)[1]) < 5000


def test_a_successor_that_finds_no_journal_ends_the_run_as_recoverable():
    outcome = Journaled(Memory(), Coordinator(1, 0, 10), served=True).core.outcome
    assert outcome.recoverable and "journal cannot be read" in outcome.failure
