"""One worker's part in one generation of the group: until the pass ends or a peer is lost.

To make and map a host's memory takes as long as several steps. So a group whose pass has ended
*rests*, and the next one takes its memory over, with the weights and optimizer state in place.
"""

from collections.abc import Callable, Container
from concurrent.futures import Future
from functools import lru_cache, partial
from time import perf_counter

import torch
from torch import Tensor

from paceline.comm.allreduce.buffers import load_buffers
from paceline.comm.allreduce.flat import FlatOptimizer, Recorder, flat_steppers, slot_count
from paceline.comm.allreduce.host import Flag, Host, Number, mark
from paceline.comm.allreduce.reducer import Bucket, Reducer, make_buckets
from paceline.comm.base import TrainContext, step_whole
from paceline.comm.communicator import Communicator, add_in_order
from paceline.comm.nccl import Nccl
from paceline.coordinator.rounds import Apply, Offer, Reduce, Regroup, Roster
from paceline.net.link import Link
from paceline.optim.elementwise import Stepper
from paceline.state.devices import PageLocks, is_gpu, moved
from paceline.state.layout import Block, bytes_of, return_freed_memory
from paceline.state.optimizers import scale_, scale_all_


class AllreduceGroup:
    """Raises `SharingError` from the constructor or from `form`.

    Args:
        gone: gives the members that are lost, from what has arrived on the link.
        rested: the last pass's group. This one takes it over or dissolves it.
    """

    def __init__(
        self,
        context: TrainContext,
        link: Link,
        rank: int,
        regroup: Regroup,
        gone: Callable[[], Container[int]],
        rested: "AllreduceGroup | None" = None,
    ) -> None:
        self._lost = gone
        self.regroup = regroup
        self._context = context
        self._link = link
        self._layout = context.replica.layout
        # A flat optimizer would move frozen parameters to shared memory, and make state for them.
        whole = regroup.spmd or context.replica.mostly_dormant
        self._steppers: list[Stepper] | None = None
        self._last_flat = last = rested._flat if rested else None
        if rested and last and last.has_the_state and not whole:
            self._steppers = rested._steppers
        else:
            context.remote_state.end()
            self._steppers = None if whole else flat_steppers(context)
        members = next(host for host in regroup.hosts if rank in host)
        slots = slot_count(context, self._steppers) if self._steppers else None
        in_place = regroup.spmd and len(members) == 1  # it has the gradients in `.grad` too
        self._inherited = bool(rested and rested._can_pass_on(members, slots, in_place))
        if rested and self._inherited:
            self.host: Host = rested.host
            self.host.renew()
        else:
            if rested:
                rested.dissolve(in_step=True)
            self._last_flat, self.host = None, Host(rank, members, self._layout, slots, in_place)
        self._resting = self._on_gpu = False
        # A worker that is alone has nothing to sum. Like a flat host, it needs no attempt.
        self._lone = regroup.hosts == [[rank]]
        flat = bool(self._steppers) or self._lone
        self.offer = Offer(regroup.generation, self.host.handle, flat, lasting=True)
        self._locks = PageLocks()
        self.reducer: Reducer | None = None
        self._flat: FlatOptimizer | None = None
        self._confirmed = False
        self._buckets: tuple[list[int], list[Bucket]] = ([], [])
        self.has_nccl = regroup.nccl or bool(regroup.gpus)
        self._make_buckets = lru_cache(8)(partial(make_buckets, self._layout, nccl=self.has_nccl))
        self._early: int | None = None  # the attempt that waits for this worker's gradients
        self._produced: set[int] = set()
        self._ready = 0  # buckets

    @property
    def broken(self) -> bool:
        """Whether a peer went missing in the middle of an update."""
        return bool(self._flat and self._flat.salvaged)

    @property
    def confirms(self) -> bool:
        """Whether the workers must tell each other that they have the sum. Of two that are apart,
        neither has to catch up with the other after a loss, which saves a crossing."""
        return [len(host) for host in self.regroup.hosts] != [1, 1] or self.regroup.nccl

    @property
    def overlapping(self) -> bool:
        return self._early is not None

    def form(self, roster: Roster) -> None:
        context, host, several = self._context, self.host, len(self.regroup.hosts) > 1
        host.meet(roster.segments, roster.flat)
        last, self._last_flat = self._last_flat, None
        if last and not roster.flat:
            context.replica.unhouse()
            context.remote_state.end()
        devices = context.replica.devices
        gpu = next(filter(is_gpu, devices), None)
        on_nccl = self.regroup.nccl or host.rank in self.regroup.gpus
        stays_on_gpu = gpu and len(devices) == 1 and (on_nccl or self._lone)
        if self._lone and self.regroup.spmd:  # its gradients stay where they are
            return
        if stays_on_gpu:
            self._on_gpu = True
            zeros = partial(torch.zeros, self._layout.size, dtype=torch.uint8, device=gpu)
            host.mine.gradients = Block(self._layout, zeros())
            if several:
                host.mine.total = (
                    host.mine.gradients if host.in_place else Block(self._layout, zeros())
                )
        if roster.flat and self._steppers:
            self._flat = FlatOptimizer(context, host, self._steppers, last)
            carried = last and last.has_the_state
            if not carried:  # until `confirm`: the leader may die before it has shared its own
                context.remote_state.watch()
            if host.leads or carried:
                self.confirm()
        host.reserve_gradients(with_total=several or not roster.flat)
        if gpu and not stays_on_gpu:
            for block in {host.mine.gradients, host.leader.total}:
                self._locks.lock(block.memory)
        if not self.regroup.spmd:
            hook_all = several and context.overlap
            context.gradients.rehome(host.mine.gradients, hook_all, used=self._inherited)

    def confirm(self) -> None:
        """The host's copy of the optimizer's state is known to be whole, so drop this one's."""
        if self._flat and not self._confirmed:
            self._confirmed = True
            self._context.remote_state.lend(self._flat.export)
            return_freed_memory()

    def reclaim_state(self) -> None:
        """After a copy of the optimizer's state may have been fetched, as in a pause."""
        if self._flat:
            self._context.remote_state.lend(self._flat.export)
        else:
            self._context.remote_state.end()

    def start_reducer(
        self, communicator: Communicator, algorithm: str | None, nccl: Nccl | None
    ) -> None:
        if len(self.regroup.hosts) > 1 or not (self._flat or self._lone):
            self.reducer = Reducer(
                self.host, communicator, algorithm, nccl if self.regroup.gpus else None
            )

    def rest(self) -> None:
        """The pass has ended, and no member will write to this worker's memory again."""
        self._resting = True
        self._stop()
        if not (self._flat and self._flat.has_the_state):
            self._context.remote_state.end()
            self._context.remote_state.watch()

    def dissolve(self, in_step: bool) -> None:
        """Take everything back into private memory.

        Args:
            in_step: this worker has applied every update that the others have been sent. Only then
                is it known which of its memory they have finished reading.
        """
        host, alone = self.host, len(self.host.members) == 1
        unread = (in_step or self._resting) and not self.broken
        self._stop()
        return_freed_memory()
        if unread:  # only a flat update ends with a barrier, after which nobody reads the total
            host.release("total" if self._flat or alone else "gradients", "weights")
        vacated = self._context.replica.unhouse(self._flat.salvaged if self._flat else None)
        if unread and vacated and not self._resting:  # or the script may hold a former `.data`
            host.release("weights", "undo")
        self._context.remote_state.end()
        if alone:
            host.release("undo", "end")

    def weigh(self, unit: float, weight: float) -> None:
        self.host.mine.numbers[Number.UNIT] = unit
        self.host.mine.numbers[Number.WEIGHT] = weight

    def buckets(self, indices: list[int]) -> list[Bucket]:
        if self._buckets[0] != indices:
            self._buckets = indices, self._make_buckets(tuple(indices))
        return self._buckets[1]

    def size_of(self, indices: list[int]) -> int:
        return sum([bucket.stop - bucket.start for bucket in self.buckets(indices)])

    def reduce(self, attempt: Reduce) -> Future[None]:
        assert self.reducer
        future = self.reducer.start(attempt, self.buckets(attempt.indices))
        self._early = self.reducer.serial if self.host.rank in attempt.workers else None
        self._produced, self._ready = set(), 0
        if not attempt.early:
            self.all_produced()
        return future

    def pack(self, attempt: Reduce) -> bytes:
        """The term of a worker that is alone in its host, as the reducer would make it."""
        mine, terms = self.host.mine, []
        for bucket in self.buckets(attempt.indices):
            factor = mine.numbers[Number.WEIGHT if bucket.of_buffers else Number.UNIT]
            values = mine.gradients.flat(bucket.start, bucket.stop, bucket.dtype)
            terms.append(bytes_of(values * (factor / attempt.divisor)))
        return b"".join(terms)

    def sum_packed(self, attempt: Reduce, packed: list[bytes]) -> None:
        """Leave in scratch what an allreduce of those terms would."""
        start, total = 0, self.host.mine.total
        for bucket in self.buckets(attempt.indices):
            stop = start + bucket.stop - bucket.start
            views = [memoryview(bytearray(each[start:stop])) for each in packed if each]
            whole = total.flat(bucket.start, bucket.stop, bucket.dtype)
            bytes_of(whole)[:] = views[0]
            add_in_order(whole, views, 0)
            start = stop

    def produced(self, index: int, gradient: Tensor) -> None:
        self._produced.add(index)
        buckets, ready = self._buckets[1], self._ready
        while ready < len(buckets) and buckets[ready].indices <= self._produced:
            ready += 1
        if ready > self._ready and self._early is not None:
            self._ready = ready
            self._post_ready(mark(self._early, ready))

    def all_produced(self) -> None:
        if self._early is not None:
            self._post_ready(mark(self._early))
            self._early = None

    def apply(self, update: Apply, led: bool, record: Recorder | None = None) -> list[int]:
        """Returns the buffers that have changed. `record` is called after them, before the step."""
        context, host = self._context, self.host
        if self._flat and not led and len(host.members) > 1:
            # The step writes to the others' weights. If this worker has been dropped without
            # knowing it, they may have agreed to do without this update.
            self._barrier(Flag.DECIDED, mark(update.version))
        weight = sum([term.weight for term in update.terms]) or 1.0
        if update.divisor is None:
            blocks = [host.workspaces[term.worker].gradients for term in update.terms]
            factors = [term.factor for term in update.terms]
            weights = [term.weight for term in update.terms]
        else:
            blocks, factors = [host.leader.total], [update.divisor / weight]
            weights = [update.divisor]

        buffers = load_buffers(context.replica, update, blocks[0].tensors)
        for index in buffers:
            if index in update.exact:
                continue
            committed, behind = context.replica.committed[index], update.partial.get(index, weight)
            scale_(committed, weights[0] / behind)
            for block, own in zip(blocks[1:], weights[1:], strict=True):
                committed.add_(block.tensors[index], alpha=own / behind)

        if self._flat:
            start = perf_counter()
            self._flat.apply(update, list(zip(blocks, factors, strict=True)), self._barrier, record)
            context.clocks.computing += perf_counter() - start
            context.replica.mirror()
            # A copy that the script has fetched is now old.
            context.remote_state.lend(self._flat.export)
        else:
            parameters = update.touched[: len(update.touched) - len(buffers)]
            self._step_whole(parameters, sum(factors), record)
        return buffers

    def _step_whole(self, indices: list[int], factor: float, record: Recorder | None) -> None:
        context, host = self._context, self.host
        total = (host.mine.gradients if self._lone else host.leader.total).tensors
        in_place = len(host.members) == 1 and context.optimizers.stock
        devices = [context.replica.parameters[index].device for index in indices]
        gradients = dict(zip(indices, moved([total[i] for i in indices], devices), strict=True))
        mine = []
        for index, gradient in gradients.items():
            if in_place or gradient is not total[index]:
                mine.append(gradient)
            else:
                gradients[index] = gradient * factor
        scale_all_(mine, factor)
        if record:
            record({"means": gradients})
        step_whole(context, gradients)

    def _stop(self) -> None:
        if self.reducer:
            self.reducer.stop()
        self._context.gradients.rehome(None)
        self._locks.release()

    def _can_pass_on(self, members: list[int], slots: int | None, in_place: bool) -> bool:
        at_home = not self._flat or self._context.replica.at_home
        return at_home and not self._on_gpu and self.host.fits(members, slots, in_place)

    def _post_ready(self, value: int) -> None:
        assert self.reducer
        self.reducer.follow()
        self.host.post(Flag.READY, value, wake_self=True)

    def _barrier(self, flag: Flag, value: int) -> list[int]:
        self.host.post(flag, value)
        return self.host.wait(flag, value, self.host.members, self._gone, also=self._link.fd)

    def _gone(self) -> Container[int]:
        self._link.pump()
        return self._lost()
