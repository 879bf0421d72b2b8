"""How many rows each worker can compute at once, as learnt from its running out of memory.

An exception in the loop's body ends the script's loop, so such a worker is started again, with a
lower *limit*. Where the body runs once a piece, the worker cuts its shares to that. Where it runs
once a batch, the shares themselves are cut, here, and the run waits for the worker's return.
"""

import math
from collections.abc import Collection, Container, Mapping

from msgspec import Struct
from msgspec.structs import replace

from paceline.coordinator.messages import Caution, InPieces, Raised, Shortage, Welcome
from paceline.coordinator.outbox import Outbox
from paceline.errors import MemoryShort, RunFailed

OUT_OF_MEMORY = "it ran out of memory"

_KILLED = "was killed by signal 9"  # which is all that shows of the kernel's OOM killer
_PATIENCE = 20  # timeouts, for which a run waits for a worker whose memory it needs
_SMALLER_SAMPLES = (
    "Use shorter or smaller samples, activation checkpointing or a lower precision, or split the "
    "model among more processes with --parallel"
)
_ACCUMULATE = (
    "Make the loader's batch smaller and accumulate gradients over more of them, as with the "
    "Trainer's gradient_accumulation_steps or Lightning's accumulate_grad_batches"
)
SMALLER_SHARES = (
    f"{_ACCUMULATE}. Or add workers. Or call run.step(loss) in place of optimizer.step(), under "
    "which a share is cut into pieces that fit"
)


class Limit(Struct, frozen=True):
    """Checkpoints store it, so fields can only be added."""

    rows: int  # that the worker is given
    failed: int  # the fewest with which it has run out. It gets more than `rows` if it must
    memory: int  # bytes of its device
    in_pieces: InPieces = "no"


class _Absence(Struct, array_like=True):
    seconds: float  # when it began
    steps: int
    returns: bool  # the launcher is sure to start that worker again
    killed: bool = False  # perhaps for its memory


class Limits:
    def __init__(self) -> None:
        self.known: dict[int, Limit] = {}
        self.batch = 0  # rows that the workers must hold all at once, if they must
        self._inherited: set[int] = set()  # from a checkpoint, perhaps of other machines
        self._memory: dict[int, int] = {}
        self._absent: dict[int, _Absence] = {}
        self._failed: tuple[int, int] = -1, 0  # a batch of this pass, and the rows that may fit
        self._timeout = 0.0

    def begin(
        self, inherited: Mapping[int, Limit], own: Mapping[int, Limit], timeout: float
    ) -> None:
        """`own` are from an earlier attempt of this launch."""
        self.known, self._inherited = {**inherited, **own}, inherited.keys() - own.keys()
        self._timeout = timeout

    @property
    def own(self) -> dict[int, Limit]:
        """Those that this launch has found."""
        return {w: limit for w, limit in self.known.items() if w not in self._inherited}

    def meet(self, worker: int, memory: int) -> None:
        """A limit does not hold on a larger device."""
        self._memory[worker] = memory
        if worker in self.known and memory > self.known[worker].memory:
            del self.known[worker]

    def rows_of(self, worker: int) -> int | None:
        return self.known[worker].rows if worker in self.known else None

    def tell(self, worker: int, welcome: Welcome) -> Welcome:
        in_pieces = any(limit.in_pieces == "yes" for limit in self.known.values())
        return replace(welcome, limit=self.rows_of(worker), in_pieces=in_pieces)

    def judge(
        self, worker: int, raised: Raised, last: bool, enlarged: Container[int | None], out: Outbox
    ) -> str:
        """Why a worker with a shortage leaves. Raises `MemoryShort` if the run must go back.

        `enlarged` has the batches that a lost worker's rows have joined.
        """
        shortage = raised.shortage
        assert shortage
        reason = self.lower(worker, shortage, raised.error, raised.batch)
        out.record("limit", worker=worker, failed=shortage.rows, rows=self.rows_of(worker))
        obstacles = {
            "had already shared a gradient of its batch": shortage.late,
            "is the last": last,
            "had a batch with a lost worker's rows": raised.batch in enlarged,  # it may never fit
        }
        for why, applies in obstacles.items():
            if applies:
                raise MemoryShort(f"worker {worker} {why}, and {reason}")
        return reason

    def lower(self, worker: int, shortage: Shortage, error: str, batch: int | None) -> str:
        """Returns why the worker leaves. Raises `RunFailed` if there is no lower limit."""
        failed, held = shortage.rows, shortage.held
        if failed == 1:
            fix = _SMALLER_SAMPLES if shortage.unit == "sample" else _ACCUMULATE
            raise RunFailed(
                f"worker {worker} ran out of memory with a single {shortage.unit}, which cannot be "
                f"cut. {fix}. The error was {error}"
            )
        if worker in self.own and failed >= self.known[worker].failed:  # or it might never end
            raise RunFailed(f"worker {worker} ran out of memory again, despite its limit: {error}")
        rows = held if failed <= 2 * held < 2 * failed else math.ceil(failed / 2)
        rows = min(rows, self.rows_of(worker) or rows)
        self.known[worker] = Limit(rows, failed, self._memory.get(worker, 0), shortage.in_pieces)
        self._inherited.discard(worker)
        self._failed = -1 if batch is None else batch, rows
        return f"{OUT_OF_MEMORY} with {failed} samples. Its limit is now {rows}"

    def lose(self, worker: int, reason: str, now: float, steps: int) -> None:
        self._absent[worker] = _Absence(now, steps, reason.startswith(OUT_OF_MEMORY))
        self.learn_cause(worker, reason)

    def learn_cause(self, worker: int, reason: str) -> None:
        """The launcher may say how a process has ended only after its connection has closed."""
        if _KILLED in reason and worker in self._absent:
            self._absent[worker].killed = True

    def admit(self, worker: int) -> None:
        self._absent.pop(worker, None)

    def open_pass(self) -> None:
        self._failed = -1, 0

    def caution(self) -> Caution | None:
        """For the survivors, as long as a worker is missing."""
        if not self._absent:
            return None
        absences = self._absent.values()
        short = self.known or any(each.killed for each in absences)
        since = None if short else max(each.steps for each in absences)
        return Caution(since, *self._failed)

    def awaited(self, live: Collection[int], now: float) -> list[int]:
        """The lost workers without which the others might run out of memory, or surely would."""
        if not (self.known and self.batch and self._absent):
            return []
        if sum([self.rows_of(worker) or 0 for worker in live]) >= self.batch:
            return []
        hopeless = self._most(live) < self.batch
        return [
            worker
            for worker, absence in self._absent.items()
            if (absence.returns or hopeless) and now < absence.seconds + _PATIENCE * self._timeout
        ]

    def caps(self, live: Collection[int], size: int) -> dict[int, int]:
        """The most rows of such a batch for each worker. Raises `RunFailed` if they are too few."""
        if self._most(live) < size and self._inherited:
            self.known, self._inherited = self.own, set()
        if (most := self._most(live)) < size:
            text = f"a batch of {size} samples does not fit in memory: the workers together hold"
            if "maybe" in {limit.in_pieces for limit in self.known.values()}:
                self.known = {w: replace(each, in_pieces="yes") for w, each in self.known.items()}
                raise MemoryShort(f"{text} at most {most}, unless the script calls run.step")
            raise RunFailed(
                f"{text} at most {most}, and each must compute its whole share at once. "
                f"{SMALLER_SHARES}."
            )
        caps = {worker: self.rows_of(worker) or size for worker in live}
        if (lacking := size - sum(caps.values())) > 0:
            part = lacking / (most - sum(caps.values()))
            for worker, rows in caps.items():
                caps[worker] += math.ceil(part * (self.known[worker].failed - 1 - rows))
        return caps

    def _most(self, live: Collection[int]) -> float:
        return sum([self.known[w].failed - 1 if w in self.known else math.inf for w in live])
