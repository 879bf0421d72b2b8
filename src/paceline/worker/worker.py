"""What a worker keeps from one pass to the next."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from paceline.comm.background.exchange import BackgroundExchange
from paceline.comm.base import Exchange, TrainContext
from paceline.coordinator.limits import SMALLER_SHARES
from paceline.coordinator.messages import Contribution, InPieces, Remark, Shortage
from paceline.errors import UsageError
from paceline.worker.checks.guards import Guards
from paceline.worker.cutting.turns import Cutting
from paceline.worker.evaluation import Evaluator
from paceline.worker.halves import local_steps_for
from paceline.worker.local_steps import LocalSteps
from paceline.worker.memory import RowLimit
from paceline.worker.metrics import Metrics
from paceline.worker.readouts import TokenCounter
from paceline.worker.session import Session
from paceline.worker.split_check import SplitCheck
from paceline.worker.spmd.body_start import BodyStart
from paceline.worker.spmd.hooks import Summand
from paceline.worker.spmd.notes import Form
from paceline.worker.spmd.script_state import ScriptState

if TYPE_CHECKING:
    from paceline.worker.resume.recovery import Recovery


@dataclass
class Worker:
    context: TrainContext
    session: Session
    exchange: Exchange
    guards: Guards
    scaler: Any
    micro_batch: int | None = None
    memory: RowLimit = field(default_factory=RowLimit)
    evaluator: Evaluator | None = None
    pace: Callable[[Contribution], None] | None = None  # sets the time that a lease took
    on_lease: Callable[[], None] | None = None
    on_exit: Callable[[], None] | None = None
    timeout: float | None = None  # under a launcher
    steps: int = 0
    metrics: Metrics = field(default_factory=Metrics)
    tokens: TokenCounter = field(default_factory=TokenCounter)
    recovery: "Recovery | None" = None
    sizes: set[int] = field(default_factory=set)  # of the pieces that it has computed
    attends: bool = False  # the loop body has asked which worker is main
    workers: int = 1  # that are in the run
    form: Form = "unknown"
    must_meet: bool = False  # in the body, as for collectives: `run.step` cannot deal out pieces
    keep: Mapping[str, Any] = field(default_factory=dict)
    counters: list[object] = field(default_factory=list)  # a framework's, which a redo sets back
    no_sync: bool = False  # the script is inside `run.no_sync()`
    single_rows: bool = False  # a share may have one, since no layer sees the rows together
    summand: Summand | None = None  # what a front end says of the next backward pass
    setting: str = ""  # the strategy with its codec and its split, for error messages
    per_worker: bool = False  # the loop in hand wants a loss over each worker's own rows
    split_check: SplitCheck | None = None
    cutting: Cutting = field(init=False)
    local: LocalSteps | None = field(init=False)
    script: ScriptState = field(init=False)
    body_start: BodyStart = field(init=False)
    _why_form: str = field(init=False, default="")

    def __post_init__(self) -> None:
        self.local = local_steps_for(self.context)
        self.script = ScriptState(self.context.replica)
        self.body_start = BodyStart(self.context.replica)
        self.cutting = Cutting(self.context.replica, self._remark)
        owners = [
            n for n, each in enumerate(self.context.optimizers.members) for _ in each.param_groups
        ]
        self._indices: dict[int | None, list[int]] = defaultdict(list)
        for entry in self.context.replica.layout.entries:
            for number in () if entry.group is None else (None, owners[entry.group]):
                self._indices[number].append(entry.index)

    @property
    def takes_pieces(self) -> bool:
        """Whether a lease can be cut. Under `sync` only a script with `run.step` gets leases."""
        return self.form == "run" or (self.form == "unknown" and self.context.strategy._cuts)

    @property
    def most_rows(self) -> int | None:
        """In a piece."""
        limit = self.memory.limit if self.takes_pieces else None
        return min(filter(None, [self.micro_batch, limit]), default=None)

    @property
    def runs_every_batch(self) -> bool:
        """Whether the body is to run once for each batch, where the strategy allows that."""
        return self.form != "run" or (self.must_meet and not self.micro_batch)

    def choose_form(self, form: Form, why: str = "") -> None:
        """Raises `UsageError` if the script has shown the other form. `why` it must be "run"."""
        if self.form == "unknown":
            self.form, self._why_form = form, why
            self.must_meet |= form == "run" and isinstance(self.exchange, BackgroundExchange)
        elif form not in (self.form, "unknown"):
            raise UsageError(
                f"the script steps its own optimizer or scaler, but {why or self._why_form}."
                if why or self._why_form
                else "the script calls run.step, and also steps its optimizer or its scaler. Keep "
                "one of the two: run.step(loss) takes the place of optimizer.step(), zero_grad() "
                "and the scaler's unscale_, step and update."
            )

    def guess_form(self, run_step: bool, own_steps: bool) -> None:
        """From the calls that the code of a loop has."""
        self.memory.may_have_run_step = run_step
        if run_step and not own_steps:
            self.choose_form("run")
        elif self.memory.in_pieces and (run_step or not own_steps):
            self.choose_form("run", f"a batch does not fit in memory that way. {SMALLER_SHARES}")

    def shortage(self, late: bool = False) -> Shortage | None:
        """The script has run out of memory on the rows in hand."""
        memory = self.memory
        if not (memory.in_hand and memory.guarded) or memory.pinned:
            return None
        unsure = self.form == "unknown" and memory.may_have_run_step
        cuts: InPieces = "maybe" if unsure else "yes" if self.form == "run" else "no"
        return Shortage(
            memory.in_hand, memory.held, memory.unit, late, "no" if self.must_meet else cuts
        )

    def _remark(self, text: str) -> None:
        if self.session.is_main:
            self.session.channel.send(Remark(text))

    def indices_of(self, optimizer: int | None) -> list[int]:
        """Its parameters, or those of all."""
        return self._indices[optimizer]

    def step_optimizer(self, number: int, step: Callable[[], Any]) -> Any:
        """The script's own call, once `.grad` is the whole batch's."""
        context = self.context
        if self.script.note_step(number) and context.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(context.replica.parameters, context.clip_norm)
        guard = self.guards.steps  # its `lifted` would be a noticeable part of a very small step
        body, guard.body = guard.body, None
        try:
            with context.optimizers.stepping():
                return step()
        finally:
            guard.body = body
