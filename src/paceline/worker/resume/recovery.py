"""A launched worker's part in pauses, and how it takes over a run that has begun without it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from paceline.comm.allreduce.worker import AllreduceExchange
from paceline.comm.catchup.arrival import Arrival
from paceline.comm.coded.worker import CodedExchange
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import (
    Brief,
    Cursor,
    JoinRequest,
    Notice,
    Save,
    Saved,
    SaveSoon,
)
from paceline.coordinator.tally import metrics_in
from paceline.net.call import HeadCall
from paceline.net.peers import dial_peer, host_towards
from paceline.recovery.checkpoint.manifest import cursor_of
from paceline.state import randomness
from paceline.state.frozen import without
from paceline.state.reserve import Reserve
from paceline.state.stored import loaded
from paceline.worker.checks.data_check import DataCheck
from paceline.worker.data.order import Order, Shufflers, generators_of
from paceline.worker.parts import SharedParts
from paceline.worker.placement import Placement
from paceline.worker.resume import kept, schedulers, snapshots
from paceline.worker.resume.base_model import BaseModel
from paceline.worker.resume.places import CLOSING, Places
from paceline.worker.resume.protocol import PauseProtocol
from paceline.worker.resume.scores import Scores
from paceline.worker.resume.snapshots import Snapshot, Tree, with_parts
from paceline.worker.resume.worker_sections import WorkerSections
from paceline.worker.resume.writer import Writer

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

_THRIFT = 30  # times as long is trained as is spent on sending keep=, after a first second
_DATASET = ("data", "the dataset's length", "Subset indices")


class Recovery(PauseProtocol):
    def __init__(
        self,
        worker: "Worker",
        parts: SharedParts,
        place: Placement,
        exchange: m.ExchangeName,
        late: m.Welcome | None,
    ) -> None:
        """`late` is the welcome of a worker that joins a running job."""
        super().__init__(worker.session, worker.exchange, exchange)
        self.places = Places()
        self.shufflers = Shufflers()
        self.data = DataCheck(worker.session)
        self.workers = place.workers
        self.finished_before = place.finished_before  # at the checkpoint that it resumes from
        self.cursor: Cursor | None = None  # where this worker has yet to get to
        tell = worker.session.channel.send
        self.writer = Writer(place, place.checkpoint_dir, tell) if place.checkpoint_dir else None
        self.remote_store = place.remote_store
        self._worker = worker
        self._context = context = worker.context
        self.base_model = BaseModel(context.replica, worker.session.built_alike, not place.inherits)
        self._state = WorkerSections(
            worker, parts, exchange, self.places, self.shufflers, self.data, self.base_model
        )
        self._scores = Scores(parts.keep)
        self._new_best = False  # which the coordinator has yet to get
        self._hand_off_from = perf_counter() - _THRIFT
        self._built = [parameter.requires_grad for parameter in context.replica.parameters]
        self._held, self._place = worker.exchange.held, place
        self._late = late
        self._launcher = place.launcher
        self._snapshot: Snapshot | None = None
        self._reserve: Reserve | None = None  # of the frozen parameters that the snapshot lacks
        if place.checkpoint and not late:
            with place.open_checkpoint() as folder:
                self._resume(folder, place)
        self._scores.note()

    @property
    def behind(self) -> bool:
        return bool(self._late or self.cursor)

    @property
    def joining(self) -> bool:
        return self._late is not None

    @property
    def missed(self) -> bool:
        return self.joining and not self.cursor

    def is_spent(self, epochs: int) -> bool:
        """Whether the pass to be taken over has ended a loop of so many over a shared dataset."""
        if not (self._snapshot and self.cursor and (order := self._snapshot.run["order"])):
            return False
        begun = self.cursor.place[-1] + len(order["epoch_ends"])
        return begun == epochs and self.cursor.batches == len(order["sizes"])

    def find_run(self) -> list[int] | None:
        """The place that the script must skip to. A joiner waits here for a pause."""
        if self._late and not self.cursor:
            with self._session.watchdog.during("waiting"):
                arrival, place = Arrival(), self._place
                with arrival.listening(host_towards(place.coordinator, place.secret), place.secret):
                    self._take(*self._request_to_join(arrival))
                if not self._state.hollow:
                    self._worker.exchange.connect(self._late, fresh=True)
            self._state.hollow = self._state.served
        return self.cursor.place if self.cursor else None

    def begin_epoch(self) -> None:
        """The code at the top of an epoch gets what it had the first time, as far as is known."""
        if self._snapshot:
            opening = self._preview(self._snapshot)
            assert self._session.streams
            self._session.streams.inherit(opening["stream"])
            assert self.cursor
            self._worker.steps = (
                self.cursor.steps if self._state.of_pass["closing"] else opening["steps"]
            )
        else:
            self._state.opening = {
                "keep": kept.outline(kept.states_of(self._parts.keep)),
                "stream": randomness.capture(),
                "steps": self._worker.steps,
            }
        self.data.begin_epoch()

    def take_over(self, traits: dict[str, str]) -> Order | None:
        """The script has reached the pass. Returns its order, unless the data is local."""
        assert self._snapshot and self.cursor and self._session.streams
        run, exchange = self._snapshot.run, self._worker.exchange
        closing = self._state.of_pass["closing"]
        if not (self._late or closing):
            saved, present = ({k: t[k] for k in _DATASET if k in t} for t in (run["data"], traits))
            snapshots.require_fit(saved, present)
        schedulers.require_takers(
            self._context.optimizers, self._parts.keep.values(), run["schedulers"]
        )
        self._parts.set_modes(run.get("modes", {}))
        self._worker.script.variables.restore(run.get("variables", {}))
        self._load(self._snapshot)
        self._drop_reserve()
        if script := run.get("script"):
            self._worker.script.restore(script)
        self._scores.note()
        self.data.records = run.get("samples", {})
        self._session.streams.inherit(run["stream"])
        self._worker.steps = self.cursor.steps
        self.shufflers.restore(run["shufflers"], shared=bool(run["order"]))
        if run["codec"] == self._state.codec:
            exchange.restore_common(loaded(run["exchange"]))
        own = self._own_state()
        exchange.restore_own(loaded(own.get("exchange", {})))
        if self._worker.local:
            self._worker.local.restore(self._session.rank, loaded(own.get("local_steps", {})))
        self._parts.settle()
        return Order(**run["order"]) if run["order"] else None

    @property
    def position(self) -> Tree | None:
        """In the stream of the pass that is to be taken over, if it has one."""
        return self._snapshot.run.get("position") if self._snapshot else None

    def begin_stream(self, position: Callable[[], Tree]) -> None:
        self._state.of_pass["position"] = position

    def seed_of(self, place: list[int]) -> int:
        """That of the pass which has met or been taken over. It is the same on every worker."""
        assert self._session.streams
        saved = self._snapshot.run.get("seed") if self._snapshot else None
        return randomness.seed_of(self._session.streams.run, *place) if saved is None else saved

    def save_new_scores(self) -> None:
        """Before a pass."""
        if self._scores.changed() and self._session.is_main:
            self._session.channel.send(SaveSoon(score=True))

    def opened(self, traits: dict[str, str], order: Order | None, place: list[int]) -> None:
        """A pass begins, or is taken over."""
        seed = self.seed_of(place)
        self._state.of_pass, self._state.order = (
            {"data": traits, "order": None, "seed": seed},
            order,
        )
        self._state.of_pass["closing"] = place[-2] == CLOSING
        self._new_best = False
        if not self._state.of_pass["closing"]:
            self._state.pass_end.state = {}
        # The script may have seeded every worker alike, as it does for each epoch of one process.
        on_cpu = all(parameter.is_cpu for parameter in self._context.replica.parameters)
        own = randomness.derive(seed, "worker", self._session.rank)
        (randomness.seed_cpu if on_cpu else randomness.seed_all)(own)
        self._scores.note()
        if self._parts.drift:
            self._parts.drift.note_agreement()

    def report(self, contribution: m.Contribution, compares: bool) -> None:
        """Before a contribution leaves. It is one that `compares` weights now and then."""
        if compares and self._parts.drift and self._held.whole:
            contribution.weights = self._parts.drift.marks()
        if contribution.samples:
            room = contribution.samples * self._worker.exchange.headroom(compares)
            # More work then means more pieces, and none larger.
            contribution.room = math.inf if room >= (self._worker.micro_batch or math.inf) else room
        if self._parts.keep and self._session.is_main and self._scores.best_changed():
            self._session.channel.send(SaveSoon(score=True))
            self._worker.exchange.hurry()
            self._new_best = True
        if self._new_best and (start := perf_counter()) >= self._hand_off_from:
            self.hand_off(aging=self._worker.form == "script")
            self._hand_off_from += _THRIFT * (perf_counter() - start)
            self._new_best = False

    def closed(self) -> None:
        """A pass has run to its end, and the script's code has yet to run."""
        assert self._session.streams
        if self.writer and not self._state.of_pass["closing"]:
            state = {"stream": self._session.streams.run, "shufflers": self.shufflers.state()}
            self._state.pass_end.note(state | {"variables": self._state.variables()})

    def can_save_end(self) -> bool:
        """Whether the checkpoint after the last batch can be written now, at the exit."""
        over = self._session.stopped or self._state.of_pass.get("closing")
        return not over and self._state.pass_end.recoverable()

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Around the body of a skipped loop, which may train what has since been frozen."""
        parameters = zip(self._context.replica.parameters, self._built, strict=True)
        frozen = [each for each, built in parameters if built and not each.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
            if self.replaying and self._snapshot and (end := self._snapshot.run["pass_end"]):
                keep = self._parts.keep
                kept.restore(keep, kept.complete(end["keep"], self._snapshot.run["keep"]))
                schedulers.load_loose_states(
                    self._context.optimizers, keep.values(), loaded(end["schedulers"])
                )

    @property
    def replaying(self) -> bool:
        """Whether the script is in the last epoch of a loop that the run has closed."""
        return bool(self.cursor and self.places.around == self.cursor.place[:-2]) and bool(
            self._state.of_pass["closing"]
        )

    def samples_of_last_epoch(self) -> dict[str, Any]:
        """The data's records, but for those that may depend on what the replay lacks of keep=."""
        assert self._snapshot
        run = self._snapshot.run
        whole = not kept.large(run["keep"])
        return {key: each for key, each in run["samples"].items() if whole or not each["varies"]}

    def begin_local(self, loader: object) -> None:
        """The worker's own loader is about to shuffle, as it did if this pass has begun before."""
        generators = generators_of(loader)
        if self._snapshot and (start := self._snapshot.own.get("local_start")):
            randomness.restore(start["stream"])
            for generator, state in zip(generators, start["generators"], strict=False):
                generator.set_state(state)
        states = [generator.get_state() for generator in generators]
        self._state.of_pass["local_start"] = {"stream": randomness.capture(), "generators": states}

    def caught_up(self) -> None:
        if self._snapshot and self.cursor:
            if own := self._snapshot.own:
                randomness.restore(own["stream"])
            else:  # or it would draw what its rank drew when the run began
                randomness.reseed(self.cursor.version)
        self.cursor = self._snapshot = self._late = None

    def attend(self) -> bool:
        self._state.hollow = False
        if remark := self._context.optimizers.attributes.remark():
            self._session.channel.send(m.Remark(remark, once=True))
        self._held.gather_for(partial(kept.states_of, self._parts.keep))
        return super().attend()

    def give_notice(self) -> None:
        self._launcher.send(Notice())
        super().give_notice()

    def _request_to_join(self, arrival: Arrival) -> tuple[Cursor, Snapshot]:
        exchange, frozen = self._worker.exchange, self._context.replica.frozen
        frozen.digests()
        join_request = self._join_request(frozen.summary())
        if isinstance(exchange, AllreduceExchange | CodedExchange) and not self._context.outer:
            outcome = exchange.catchup_client().catch_up(join_request.frozen, arrival)
            if not isinstance(outcome, JoinRequest):
                cursor, run, (model, optimizers) = outcome
                return cursor, Snapshot(run | {"optimizers": optimizers}, model)
            frozen.digests()  # the replay may have changed some
            join_request = JoinRequest(frozen.summary(), trouble=outcome.trouble)
        cursor, parts = self._await_invite(join_request, arrival)
        return cursor, Snapshot(*with_parts(parts["run"], parts.get("model"), parts.__getitem__))

    def _briefing(self, brief: Brief, light: bool) -> Iterable[tuple[str, object]]:
        return self._state.briefing(brief, light)

    def _call_joiner(self, brief: Brief) -> HeadCall:
        assert brief.endpoint
        return HeadCall(brief.endpoint, self._place.secret, self._place.job.timeout, dial_peer)

    def _save(self, save: Save, at_exit: bool = False) -> None:
        def save_parts(sections: Tree) -> Callable[[], list[Saved]]:
            return self._held.save(save.token, sections["run"]["base_model"]["digests"])

        state = self._state
        whole = state.of_state_source_at_exit if at_exit else state.of_state_source
        with self._session.watchdog.during("script"):  # or a dead mount could hold the run for ever
            if self.writer and save.state_source == self._session.rank:
                self.writer.start(save.token, whole, save_parts)
            elif self.writer:
                self.writer.start(save.token, state.of_worker)

    def _miss(self, trouble: str) -> None:
        self.cursor = None
        super()._miss(trouble)

    def _take(self, cursor: Cursor, snapshot: Snapshot) -> None:
        self.cursor, self._snapshot = cursor, snapshot
        self.base_model.inherit(snapshot.run["base_model"])
        self._drop_reserve()
        frozen = self._context.replica.frozen
        self._reserve = Reserve(frozen, without(frozen.latest, snapshot.model or {}))
        self._worker.script.variables.expect(snapshot.run.get("variables", {}))
        self._state.opening, loops = snapshot.run["opening"], snapshot.run["loops"]
        self.places.starts, self.places.site = list(loops["starts"]), loops["site"]
        self._worker.metrics.shown = metrics_in(cursor.tally) or snapshot.run["metrics"]
        self._state.of_pass = {key: snapshot.run.get(key) for key in ("data", "order", "seed")}
        self._state.of_pass["closing"] = cursor.place[-2] == CLOSING
        self._state.pass_end.state = (
            snapshot.run.get("pass_end") or {}
        )  # for the next such checkpoint
        if not self._state.own_optimizer:
            snapshot.own.pop("optimizers", None)

    def _drop_reserve(self) -> None:
        reserve, self._reserve = self._reserve, None
        if reserve:
            reserve.close()

    def _own_state(self) -> Tree:
        """What belongs to a strategy or a codec is of no use under another."""
        assert self._snapshot and self.cursor
        own = dict(self._snapshot.own)
        if self._snapshot.run["codec"] != self._state.codec:
            own.pop("exchange", None)
        if self.cursor.strategy != self._context.strategy.name:
            own.clear()
        return own

    def _load(self, snapshot: Snapshot) -> None:
        context, run = self._context, snapshot.run
        schedulers.load_loose_states(
            context.optimizers, self._parts.keep.values(), loaded(run["schedulers"])
        )
        kept.restore(self._parts.keep, run["keep"])
        if self._reserve:
            self._reserve.restore()
        snapshots.load_training_state(context, snapshot, self._held.deferred)
        self._held.expect(part["optimizers"] for part in snapshot.optimizer_parts)
        self._worker.guards.note_settings()

    def _preview(self, snapshot: Snapshot) -> Tree:
        """Load it for code that runs again. Returns how the epoch began."""
        opening: Tree = loaded(snapshot.run["opening"])
        latest = snapshot.run["keep"]
        snapshot = replace(snapshot)
        snapshot.run["keep"] = kept.complete(opening["keep"], latest)
        if self._state.of_pass["closing"]:  # the last epoch's code would step them once too often
            snapshot.run["schedulers"] = {}
        self._load(snapshot)
        self._scores.show_best(latest)
        return opening

    def _resume(self, checkpoint: Path, place: Placement) -> None:
        """A script that counts its own epochs must count them again, so it gets only the model
        and the best scores."""
        snapshot, cursor = Snapshot.read(checkpoint, place.address), cursor_of(checkpoint)
        snapshots.require_fit(
            snapshot.run["fit"], snapshots.describe(self._context, self._parts.keep)
        )
        unfrozen = self.base_model.require(snapshot.run["base_model"])
        snapshot.model = {**(snapshot.model or {}), **unfrozen}
        remarks = snapshots.left_behind(snapshot, cursor, self._context, place.workers)
        for remark in remarks if self._session.is_main else ():
            self._session.channel.send(m.Remark(remark))
        self._take(cursor, snapshot)
        if len(cursor.place) > 2:
            self._preview(snapshot)
        else:
            self._context.replica.load(snapshot.model)
            self._scores.show_best(snapshot.run["keep"])
