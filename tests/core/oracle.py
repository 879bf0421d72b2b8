"""What must hold, judged by what the model processes have computed, applied and written."""

import math
from collections import Counter
from dataclasses import dataclass

import msgspec
from core.tensors import combine
from core.workers import LOCAL_BATCH

from paceline.coordinator.link_costs import SET_ASIDE
from paceline.coordinator.messages import Contribution
from paceline.coordinator.pauses import PREEMPTED, Cursor

_SPOILERS = ("nan", "skip", "half", "break")


@dataclass
class Checkpoint:
    stored: bytes  # the cursor, as JSON
    common: dict
    log: list
    epochs: list  # that had been reported

    @property
    def cursor(self):
        return msgspec.json.decode(self.stored, type=Cursor)


class Oracle:
    def __init__(self):
        self.log = []  # each update as it was first applied, anywhere
        self.checkpoint = None
        self.result = None  # the log that the main worker has saved
        self._epochs = []
        self._strategies = []  # of the attempts
        self._read_out = set()  # local data, by pass and rank
        self._losses = Counter()  # of workers, by the pass that they were in

    def rewind(self):
        checkpoint = self.checkpoint
        self.log = list(checkpoint.log) if checkpoint else []
        self._epochs = list(checkpoint.epochs) if checkpoint else []
        self._strategies = self._strategies if checkpoint else []
        self._read_out, self.result = set(), None
        return self.log

    def attend(self, cluster):
        self._cluster, self._scenario = cluster, cluster.scenario
        self._policy = cluster.strategy._policy()
        self._strategies.append(cluster.strategy)
        self._counted = {sample for update in self.log for sample in update}
        self._states, self._logs = {}, {}  # as each pass began
        self._mains = []
        self._confirmed = Counter()  # updates, by worker
        self._verdicts = []
        self._last_save = None
        self._live = self._scenario.workers
        self._aside = set()  # workers that still count as present
        self._held = False  # a pass has begun with too few workers

    @property
    def passes(self):
        return len(self._states)

    def stepped(self, worker, update, gradient):
        (term,) = update.terms
        self.applied(worker, update.version, combine([(term.factor * update.scale, gradient)]))

    def confirmed(self, worker, version):
        """The worker's updates up to this one can no longer be undone."""
        for index in range(self._confirmed[worker], version):
            self.applied(worker, index + 1, worker.log[index])
        self._confirmed[worker] = max(version, self._confirmed[worker])

    def applied(self, process, version, update):
        if version <= len(self.log):
            assert update == self.log[version - 1], f"{process.name} has another update {version}"
            return
        assert version == len(self.log) + 1, f"update {len(self.log) + 1} has been left out"
        twice = self._counted & update.keys()
        assert not twice, f"update {version} counts {sorted(twice)} again"
        self._counted.update(update)
        self.log.append(update)
        policy, strategy = self._policy, self._cluster.strategy
        fresh = strategy.name in ("sync", "backup", "lbfgs", "local-sgd", "diloco")
        bound = 0 if fresh else getattr(strategy, "max_staleness", None)
        sizes = Counter(sample[:2] for sample in update)
        # With more than eight workers, adaptive's factor depends on what it has seen.
        known = strategy.name != "adaptive" or self._scenario.workers <= 8
        for sample, coefficient in update.items():
            staleness = version - 1 - sample.read
            assert bound is None or staleness <= bound, f"{sample} is {staleness} updates stale"
            share = len(update) if policy.averaged else sizes[sample[:2]]
            factor = policy.factor(Contribution(0, 1, 1.0, 1.0, [], {}), staleness)
            assert not known or math.isclose(coefficient, factor / share, abs_tol=1e-8), (
                f"{sample} has the weight {coefficient} in update {version}"
            )

    def released(self, server, worker, lead):
        strategy = self._cluster.strategy
        if strategy.name == "ssp" and not self._scenario.local:
            assert lead <= strategy.bound, f"worker {worker} leads by {lead} on {server.name}"

    def exhausted(self, worker):
        self._read_out.add((worker.number, worker.address))

    def began(self, worker):
        """A pass, or the exit."""
        state = self._states.setdefault(worker.number, dict(worker.state))
        assert worker.state == state, f"{worker.name} has {worker.state}, and others {state}"
        log = self._logs.setdefault(worker.number, self.log[: len(worker.log)])
        assert worker.log == log, f"{worker.name} begins a pass with another model"

    def rested(self, worker):
        """No script edits its state within a pass here, so it is still as the pass began."""
        state = self._states.get(worker.number - 1, worker.state)
        assert worker.state == state, f"{worker.name} ends a pass with {worker.state}, not {state}"

    def closed(self, worker, grant):
        assert len(worker.log) == grant.version, f"{worker.name} is not at {grant.version}"
        self._require_whole(worker, worker.log)

    def invited(self, worker, cursor, early):
        assert worker.state == self._states[worker.number], f"{worker.name} joins with other state"
        if not (early or self.excused(worker)):
            assert cursor.version == len(self.log), f"{worker.name} joins at another version"
        if worker.log is not None:
            self._require_whole(worker, worker.log)

    def named_main(self, worker, main):
        was_main = worker in self._mains
        assert main == worker.address or not was_main, f"{worker.name} is no longer main"
        if main == worker.address:
            self._mains += [] if was_main else [worker]
            # One that is set aside at a barrier learns of that before it runs any more code.
            acting = [each for each in self._mains if not each.at_barrier]
            sound = [each.name for each in acting if not self.excused(each)]
            assert len(sound) <= 1, f"{sound} are main at once"

    def dismissed(self, process, reason):
        if reason and reason.endswith(SET_ASIDE):
            self._cluster.note("set aside", f"{process.name} is set aside")
            process.outage = math.inf
        if reason and not self.excused(process):
            self._verdicts.append((process, reason))
        if reason and reason.endswith(f"the run: {PREEMPTED}"):
            assert not process.unsaved, f"{process.name} is sent off before a checkpoint"
        if reason is None and process.address >= 0 and process in self._cluster.members.values():
            working = process.stretch and not (process.leaving or process.hollow)
            assert not working, f"{process.name} is sent off too soon"

    def recorded(self, event):
        match event["event"]:
            case "epoch":
                assert event["epoch"] == len(self._epochs), f"{event} is out of turn"
                self._epochs.append(event)
            case "lost" if event["reason"] == SET_ASIDE:
                self._aside.add(event["worker"])
            case "joined" if event["worker"] in self._aside:
                self._aside.remove(event["worker"])
            case "lost":
                self._losses[len(self._epochs)] += 1
                self._live -= 1
                if 0 < self._live < self._scenario.min_workers:
                    self._cluster.fired["too few workers"] += 1
            case "joined":
                self._live, self._held = self._live + 1, False
            case "pass":
                self._held = self._live < self._scenario.min_workers
            case "update":
                assert not self._held, f"a pass is trained by {self._live} workers"
            case "saved":
                self._seal(event)
                self._last_save = event
            case "unsaved":
                self._last_save = event

    def ended(self, outcome):
        cluster, failure = self._cluster, outcome.failure
        fired = cluster.fired
        for process, reason in self._verdicts:
            # If the last worker's loss ends the run, its next life may be told so in its place.
            last = failure and failure.endswith(reason.partition(": ")[2] or reason)
            justified = reason == failure or self.excused(process) or (last and process.nth)
            assert justified, f"{process.name} had done no wrong: {reason}"
        if failure is None:
            self._require_finished()
        elif failure == cluster.halted:
            self._require_last_checkpoint()
        elif failure.startswith("no worker is left"):
            founders = [cluster.processes[rank, 0] for rank in range(self._scenario.workers)]
            sound = [each.name for each in founders if not self.excused(each)]
            assert not sound, f"{failure}, but nothing has happened to {sound}"
        elif "and its shard with it" in failure:
            assert self._shard_lost() or cluster.disrupted, f"{failure} It has a replica"
        elif "but not each other" in failure:
            assert fired["broken link"] >= 3, failure
        elif "journal lacks" in failure:
            assert fired["full journal"] and fired["succession"], failure
        else:
            assert ("raised" in failure and fired["raise"]) or "non-finite" in failure, failure

    def finished(self, fired, run):
        """After the last attempt. `fired` counts the faults of all, and `run` is the harness's."""
        scenario, epochs = self._scenario, self._epochs
        assert len(epochs) == scenario.passes * scenario.epochs, "an epoch was never reported"
        counts = Counter(self._epoch_of(sample) for sample in self._counted)
        spoiled = any(fired[exit_status] for exit_status in _SPOILERS)
        for event in epochs:
            counted, dropped = counts[event["epoch"]], sum(event["dropped"].values())
            assert event["samples"] == counted, f"{counted} samples were applied in {event}"
            if scenario.local:
                self._check_local(event, dropped, fired)
            else:
                assert counted + dropped == sum(scenario.sizes), f"samples are missing in {event}"
                assert spoiled or not dropped, f"samples were dropped for no cause in {event}"
        if not (spoiled or scenario.local) and all(s.name == "sync" for s in self._strategies):
            split = self._strategies[0].split
            if all(strategy.split == split for strategy in self._strategies):
                assert self.log == self._undisturbed(split, run), "sync has computed something else"

    def _require_finished(self):
        assert self.result == self.log, "no main worker has saved the whole model"
        final = self._states[self._scenario.passes]
        for each in self._cluster.processes.values():
            if self.excused(each):
                continue
            if each.address < 0 and each.serving:
                assert each.log == self.log, f"{each.name} ends with another log"
                assert each.state.items() <= final.items(), f"{each.name} ends with other state"
            waited = self.passes - (self.passes if each.calling is None else each.calling)
            assert waited < 3 or self._cluster.fired["succession"], f"{each.name} is never let in"

    def _undisturbed(self, split, run):
        scenario = self._scenario
        shape = {"workers": 1, "lone": True} if split else {"workers": scenario.workers}
        data = {name: getattr(scenario, name) for name in ("sizes", "passes", "epochs")}
        return run(strategy=f"sync:split={split}", **shape, **data).log

    def _check_local(self, event, dropped, fired):
        """Of local data that was read to its end, only a lost worker's last batch goes untold."""
        if "epoch ended early" in event["dropped"] or fired["break"]:
            return
        number, scenario = event["epoch"], self._scenario
        missing = sum(
            (number, (rank, batch), position) not in self._counted
            for rank in [rank for each, rank in self._read_out if each == number]
            for batch in range(scenario.local_batches(rank))
            for position in range(LOCAL_BATCH)
        )
        untold = LOCAL_BATCH * self._losses[number]
        assert missing <= dropped + untold, f"{missing} local samples are missing in {event}"

    def _seal(self, event):
        cluster, scenario = self._cluster, self._scenario
        sections = {name: cluster.fetch(stored) for name, stored in event["files"].items()}
        needed = ["common", *(f"shard {shard}" for shard in range(scenario.servers))]
        assert sections.keys() >= set(needed), f"a checkpoint has only {sorted(sections)}"
        common = sections["common"]
        checkpoint = Checkpoint(msgspec.json.encode(event["cursor"]), common, common["log"], [])
        cursor = checkpoint.cursor
        number, log = cursor.place[0], self.log[: cursor.version]
        for name in needed:
            assert sections[name]["log"] == log, f"{name} is not at version {cursor.version}"
            assert sections[name]["state"].items() <= self._states[number].items(), f"{name} is old"
        steps = sum(len({sample[1] for sample in update}) for update in log)
        assert cursor.steps == steps, f"{steps} batches are in the checkpoint of {cursor}"
        applied = [sample[1] for update in log for sample in update if sample[0] == number]
        if scenario.local:
            assert all(batch < cursor.taken[rank] for rank, batch in applied), cursor
            for name, section in sections.items():
                if name.startswith("worker"):
                    taken = cursor.taken.get(int(name.split()[1]), 0)
                    assert section["taken"] == taken, f"{name} has read {section}, not {cursor}"
        else:
            dropped = sum(sum(each["dropped"].values()) for each in cursor.tally["epochs"])
            settled = sum((scenario.sizes * scenario.epochs)[: cursor.batches])
            exact = len(applied) + dropped == settled and max(applied, default=-1) < cursor.batches
            assert exact, f"{len(applied)} samples of its pass are in the checkpoint of {cursor}"
        checkpoint.epochs = self._epochs[: cursor.epoch + cursor.tally["recorded"]]
        self.checkpoint = checkpoint
        cluster.fired["checkpoint"] += 1

    def _require_last_checkpoint(self):
        """A halt loses nothing, unless the disk fails it."""
        last = self._last_save
        if self._scenario.saves and len(self.log) > len(self._start_log()):
            assert last, "the run was halted without a checkpoint"
            if last["event"] == "saved" or not last["reason"]:
                assert self.checkpoint.log == self.log, "the run was halted with updates unsaved"

    def _start_log(self):
        return self._cluster.checkpoint.log if self._cluster.checkpoint else []

    def _require_whole(self, worker, log):
        """One that may have been dropped can be behind the others, but never differ from them."""
        expected = self.log[: len(log)] if self.excused(worker) else self.log
        assert log == expected, f"{worker.name} has {len(log)} of {len(self.log)} updates"

    def excused(self, process):
        """Whether it may rightly have been dropped."""
        cluster = self._cluster
        lapse = cluster.fired["full journal"] and cluster.fired["succession"]
        return process.blamed or cluster.disrupted or lapse or self._shard_lost()

    def _shard_lost(self):
        """Whether every replica of some shard has come to harm."""
        servers = [each for each in self._cluster.processes.values() if each.address < 0]
        shards = {each.shard for each in servers if each.serving and not each.blamed}
        return len(shards) < self._cluster.shard_count and any(each.blamed for each in servers)

    def _epoch_of(self, sample):
        scenario, (number, batch, _) = self._scenario, sample
        return number * scenario.epochs + (0 if scenario.local else batch // len(scenario.sizes))
