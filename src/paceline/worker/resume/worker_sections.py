"""What a worker gives of its state: its sections of a checkpoint, and a joiner's briefing."""

import copy
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from paceline.comm.base import TrainContext
from paceline.comm.catchup import replay
from paceline.coordinator import messages as m
from paceline.coordinator.pauses import Brief
from paceline.errors import RunFailed
from paceline.recovery.checkpoint.files import section_of
from paceline.recovery.checkpoint.parts import section_of_part
from paceline.state import randomness, tree
from paceline.state.frozen import without
from paceline.state.schedulers import loose
from paceline.worker.checks.data_check import DataCheck
from paceline.worker.data.order import Order, Shufflers
from paceline.worker.parts import SharedParts
from paceline.worker.resume import kept, schedulers, snapshots
from paceline.worker.resume.base_model import BaseModel
from paceline.worker.resume.places import Places
from paceline.worker.resume.snapshots import Tree

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

_SEARCH_EVERY = 10.0  # seconds. A search for schedulers goes through all of Python's objects


_REPLAYED = ("keep", "schedulers")  # of a pass's end, for the epoch's code that runs again


class PassEnd:
    """The small state with which the latest pass ended, before the script's own code changed it.

    Only the script knows that a pass is its last, when it breaks or has a loop of its own. The
    exact checkpoint for a longer run is the one after that pass's last batch. It can still be
    written at the end of the block, from this and from the weights, if the script has left those
    alone.
    """

    def __init__(self, context: TrainContext, parts: SharedParts) -> None:
        self.state: dict[str, Any] = {}  # keys of a checkpoint's section "run". "keep" is outlined
        self._context = context
        self._parts = parts
        self._large = ""
        self._schedulers: dict[str, list[weakref.ref[Any]]] = {}
        self._searched_at = -_SEARCH_EVERY

    def note(self, others: dict[str, Any]) -> None:
        if time.monotonic() - self._searched_at >= _SEARCH_EVERY:
            self._schedulers, self._searched_at = self._search(), time.monotonic()
        alive = {
            name: [each for reference in references if (each := reference())]
            for name, references in self._schedulers.items()
        }
        states = kept.states_of(self._parts.keep)
        settings = snapshots.settings_of(self._context) | {
            "schedulers": schedulers.states_of(alive)
        }
        self.state = copy.deepcopy(settings) | others | {"keep": kept.outline(states)}
        self.state["modes"], self._large = self._parts.modes(), tree.digest(kept.large(states))

    def recoverable(self) -> bool:
        """Whether all that `state` lacks is still as it was."""
        return (
            "modes" in self.state
            and not {"model", "optimizer"} & set(self._parts.edited())
            and self._large == tree.digest(kept.large(kept.states_of(self._parts.keep)))
            and self._schedulers == self._search()
        )

    def _search(self) -> dict[str, list[weakref.ref[Any]]]:
        found = loose(self._context.optimizers, self._parts.keep.values())
        return {name: [weakref.ref(each) for each in alike] for name, alike in found.items()}


class WorkerSections:
    def __init__(
        self,
        worker: "Worker",
        parts: SharedParts,
        exchange: m.ExchangeName,
        places: Places,
        shufflers: Shufflers,
        data: DataCheck,
        base_model: BaseModel,
    ) -> None:
        self.served = exchange == "server"
        self.own_optimizer = worker.context.strategy._own_optimizer or exchange == "shared"
        self.hollow = False  # its weights have yet to come from the servers
        self.of_pass: Tree = {}  # what holds for the whole of the present pass
        self.order: Order | None = None  # of that pass, in which lost rows may move
        self.opening: Tree | None = None  # how the latest epoch of `run.epochs` began
        self.pass_end = PassEnd(worker.context, parts)
        self._worker, self._context, self._session = worker, worker.context, worker.session
        self._parts, self._places, self._shufflers, self._data = parts, places, shufflers, data
        self._base_model = base_model
        self._remarked = False
        self._held = worker.exchange.held

    def of_state_source_at_exit(self) -> dict[str, Any]:
        """As they were when the last pass ended."""
        present, then = self.of_state_source(), dict(self.pass_end.state)
        then["keep"] = kept.complete(then["keep"], kept.states_of(self._parts.keep))
        return present | {"run": present["run"] | then}

    def briefing(self, brief: Brief, light: bool) -> Iterator[tuple[str, object]]:
        """A `light` one is small: the joiner gets the weights elsewhere, and no optimizer state."""
        replica, held = self._context.replica, self._held
        lacking = replica.frozen.lacking(replica.named(), brief.frozen)
        self._base_model.doubt(brief.frozen)
        # An outer step's joiner starts its inner optimizer afresh, as it does through servers.
        with_optimizers = not (light or brief.by_catchup or self._context.outer)
        yield "run", self._common() | held.outline(with_optimizers, for_joiner=True)
        if brief.by_catchup:
            yield "digest", replay.digest(lacking, held.dump_optimizers())
        # Fixed parameters are on no server and in no shared memory, and others may be left out.
        elif not light or lacking.keys() & replica.frozen.parameters:
            yield "model", without(lacking, held.in_parts)
        for number, part in enumerate(held.parts(lacking)):
            yield section_of_part(number), part

    def of_state_source(self) -> dict[str, Any]:
        if self.hollow:
            raise RunFailed("no worker has the model at present")
        run = self._common() | self._held.outline(self.own_optimizer or not self.served)
        tensors = without(self._context.replica.named(), self._held.in_parts)
        twins = [kind for kind, state in run["schedulers"].items() if state is None]
        if twins and not self._remarked:
            self._remarked = True
            text = f"checkpoints cannot tell the script's schedulers apart ({twins[0]})"
            self._session.channel.send(m.Remark(f"{text}. Pass them to join in keep=."))
        run["base_model"] = record = self._base_model.record()
        model = without(tensors, record["digests"])
        return {"model": model, "run": run} | self.of_worker(state_source=True)

    def of_worker(self, state_source: bool = False) -> dict[str, object]:
        worker, rank = self._worker, self._session.rank
        own = {
            "stream": randomness.capture(),
            "local_start": self.of_pass.get("local_start"),
            "exchange": worker.exchange.own_state(),
            "local_steps": worker.local.state(rank) if worker.local else {},
        }
        if self.own_optimizer and not state_source:
            own["optimizers"] = self._held.dump_optimizers()
        return {section_of(rank): own}

    def variables(self) -> Tree:
        return self._worker.script.variables.state(steps_itself=self._worker.form != "run")

    def _common(self) -> Tree:
        context, keep = self._context, self._parts.keep
        assert self._session.streams
        return snapshots.settings_of(context) | {
            "base_model": self._base_model.state(),
            "fit": snapshots.describe(context, keep),
            "keep": kept.states_of(keep),
            "opening": self.opening,
            "pass_end": self.of_pass["closing"]
            and {key: each for key, each in self.pass_end.state.items() if key in _REPLAYED},
            "loops": {"starts": self._places.starts, "site": self._places.site},
            "schedulers": schedulers.loose_states(context.optimizers, keep.values()),
            "stream": self._session.streams.run,
            "data": self.of_pass["data"],
            "order": self.order.state() if self.order else self.of_pass["order"],
            "script": self._worker.script.state() if self._worker.form != "run" else None,
            "variables": self.variables(),
            "position": self.of_pass["position"]() if "position" in self.of_pass else None,
            "seed": self.of_pass["seed"],
            "samples": self._data.records,
            "modes": self._parts.modes(),
            "shufflers": self._shufflers.state(between_epochs=self.of_pass["closing"]),
            "codec": self.codec,
            "rule": context.outer.state() if context.outer else {},
            "exchange": self._worker.exchange.common_state(),
            "metrics": self._worker.metrics.shown or self._worker.metrics.earlier,
        }

    @property
    def codec(self) -> str | None:
        return str(self._context.codec) if self._context.codec else None
