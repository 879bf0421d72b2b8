"""Runs the script in one process of a trial: shortens its epochs, records each batch, and dies on
cue. Nothing of this is in a real run, so it wraps the worker's methods from outside."""

import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from paceline.api import joining
from paceline.api.run import Run
from paceline.check import records
from paceline.check.alike import Alike
from paceline.check.overlay import Overlay
from paceline.check.patching import wrap
from paceline.check.records import Change, FileWrite, Kind, Moment, Orders, ScriptFacts
from paceline.coordinator.messages import Plan, Span
from paceline.integrations import front_end
from paceline.launcher import script
from paceline.parallel.splits import as_split
from paceline.state import randomness, tree
from paceline.state.devices import current_gpu
from paceline.state.optimizers import Optimizers
from paceline.strategies import Sync
from paceline.torch_internals import disable_current_modes
from paceline.worker import placement
from paceline.worker.data import order as orders
from paceline.worker.data.rows import parse
from paceline.worker.data.streams import Reader
from paceline.worker.job import Job
from paceline.worker.loops import Loops
from paceline.worker.passes import Pass
from paceline.worker.spmd.passes import SpmdPass
from paceline.worker.variables.stack import script_frames
from paceline.worker.worker import Worker

_PATIENCE = 2.0  # seconds for which a stopped script may go on asking for batches
_LIBRARIES = ("transformers", "torchvision", "sklearn", "scipy", "pandas")


class Recorder:
    def __init__(self, job: Job, orders: Orders, folder: Path, scratch: Path) -> None:
        place = placement.current
        assert isinstance(place, placement.Placement)
        self._job, self._orders, self._folder = job, orders, folder / "records"
        self._life = place.life
        self._facts = ScriptFacts(place.address)
        self._overlay = Overlay(folder, scratch, self._note_write)
        self._alike = Alike(self._note_change)
        self._stack = open(folder / f"stack-{os.getpid()}", "w")  # noqa: SIM115
        self._place: list[int] = []  # of the pass
        self._moment: Moment | None = None  # of the piece in hand
        self._names: dict[Tensor, str] = {}
        self._paths: set[str] = set()
        self._stopped_at = math.inf
        self._library_settings = _library_settings()

    def run(self) -> None:
        self._overlay.install()
        if self._orders.alike:
            self._alike.install()
        torch.compiler.set_stance("force_eager")  # each process of each trial would compile anew
        if multiprocessing.get_all_start_methods()[0] != "fork":  # or loaders lack all of this
            multiprocessing.set_start_method("fork", force=True)
        wrap(joining, "join", self._join)
        wrap(sys.modules["paceline"], "launch", self._launch)
        wrap(orders, "draw", self._draw_order)
        wrap(Reader, "read", self._read)
        wrap(Loops, "local", self._local)
        wrap(Loops, "_begin", self._begin_loop)
        wrap(Loops, "_meet", self._meet)
        wrap(Pass, "pieces", self._pieces)
        wrap(Worker, "step_optimizer", self._own_step)
        wrap(Optimizers, "step", self._update)
        wrap(torch.autograd, "backward", self._backward)
        if self._orders.alone:
            placement.current, placement.seek = None, lambda: None
            wrap(front_end, "has_run_to_join", lambda _: not self._facts.joined)
        self._report()
        self._watch()
        try:
            with patch.object(script, "stand_in", None):  # which is this method
                script.run_script(self._job)
        except SystemExit as exit:
            if exit.code:
                raise
        self._facts.ended = True
        self._report()

    def _launch(self, original: Any, function: Callable[[], object], **flags: Any) -> None:
        self._note_change("launch")
        function()
        raise SystemExit(0)

    def _join(self, original: Any, *args: Any, **options: Any) -> Run:
        facts, model = self._facts, args[0] if args else options.get("model")
        models = model if isinstance(model, list | tuple) else [model]
        modules = [m for each in models if isinstance(each, nn.Module) for m in each.modules()]
        self._alike.syncs_batch_norm = any(isinstance(m, nn.SyncBatchNorm) for m in modules)
        if self._orders.alone:
            facts.parallel = str(split) if (split := as_split(options.get("parallel"))) else None
            options["strategy"] = None
            if _library_settings() == self._library_settings:
                facts.libraries = [n for n in sys.modules if n.partition(".")[0] in _LIBRARIES]
        with self._alike.rows():  # the followers of a split do all their work in there
            run: Run = original(*args, **options)
        worker = run._worker
        context, replica = worker.context, worker.context.replica
        self._names = dict(zip(replica.parameters, replica.named(), strict=False))
        facts.joined, facts.inexact = True, _inexact(worker)
        if self._orders.alone:  # the order of samples is then drawn as under a launcher
            worker.session.part_streams()
            context.optimizers.streams = worker.session.streams
        noise = torch.Generator().manual_seed(0)
        for each in self._names if self._orders.nudge else ():
            normal = torch.randn(each.shape, generator=noise, dtype=torch.float64, device="cpu")
            each.data.copy_(each.data * (1 + self._orders.nudge * normal.to(each.device)))
        self._report()
        self._watch()
        return run

    def _draw_order(self, original: Any, loader: Any, epochs: int) -> tuple[orders.Order, Any]:
        """An epoch keeps its first batches and its last, which may be short."""
        most = self._orders.batches
        enough = math.ceil(self._orders.steps / max(1, min(most, len(loader))))
        order, seeds = original(loader, min(epochs, enough))
        whole = [range(*ends) for ends in pairwise([0, *order.epoch_ends])]
        kept = [[*each[:-1][: most - 1], *each[-1:]] for each in whole]
        self._facts.shortened |= any(len(each) > most for each in whole)
        batches = [order.indices(Span(n, 0, order.sizes[n])) for n in chain(*kept)]
        ends = [*accumulate(map(len, kept))]
        return orders.Order([*chain(*batches)], [*map(len, batches)], ends), seeds

    def _read(self, original: Any, reader: Reader) -> Any:
        if reader.position >= self._orders.batches:
            reader.ended = self._facts.shortened = True
        return original(reader)

    def _local(self, original: Any, loops: Loops, batches: Any, *args: Any) -> Any:
        self._facts.local, self._facts.inexact = True, "each worker has data of its own"
        return original(loops, lambda rank: islice(batches(rank), self._orders.batches), *args)

    def _begin_loop(self, original: Any, *args: Any) -> Any:
        if time.monotonic() > self._stopped_at + _PATIENCE:  # as in `while step < 100_000`
            raise SystemExit(0)
        return original(*args)

    def _meet(self, original: Any, loops: Loops, plan: Plan, *args: Any) -> Any:
        self._place = plan.place
        return original(loops, plan, *args)

    def _pieces(self, original: Any, this: Pass) -> Iterator[Any]:
        worker, facts = this._worker, self._facts
        try:
            with closing(original(this)) as pieces:
                for batch in pieces:
                    self._die_if_due(worker)
                    with disable_current_modes():  # paceline may be recording the body
                        moment = self._moment = self._observe(this, batch)
                    if self._orders.alike:
                        on_gpu = bool(current_gpu())
                        seed = randomness.seed_all if on_gpu else randomness.seed_cpu
                        seed(randomness.derive(*moment.place))
                        this._reports.note_streams()
                        this._reports._origins = {}  # or the workers' equal draws would be refused
                    try:
                        with self._alike.rows(), self._noting_types():
                            yield batch
                    finally:
                        self._moment = None
                        records.write(self._folder, moment)
                        self._watch()
                    del batch
            self._die_if_due(worker)
            records.write(self._folder, self._state(worker, -1))
        except GeneratorExit:
            facts.left_early = True
            raise
        finally:
            facts.requeues = worker.form != "run" and isinstance(this, SpmdPass)
            if worker.steps >= self._orders.steps:
                worker.session.stopped = facts.stopped = True
                self._stopped_at = time.monotonic()
            self._report()

    def _die_if_due(self, worker: Worker) -> None:
        """One worker does, and not the main one."""
        at = self._orders.kill_at
        if at is not None and worker.steps >= at and not (worker.session.is_main or self._life):
            with suppress(FileExistsError):
                (self._folder.parent / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    def _observe(self, this: Pass, batch: Any) -> Moment:
        if this._worker.per_worker and not this._worker.single_rows:  # a framework weighs those
            self._facts.inexact = "per_worker=True asks for a loss over each worker's own rows"
        if not self._facts.inexact:
            this.show_committed()  # a split model is not whole otherwise
        moment = self._state(this._worker, this.batch or 0)
        moment.rows = this._size
        for node in parse(batch).walk():
            if isinstance(value := node.value, Tensor) and value.shape[:1] == (moment.rows,):
                with suppress(RuntimeError):  # as for a nested tensor
                    values = value.detach().double()
                    sums = float(values.sum()), float(values.abs().sum())
                    moment.data[node.name] = [*value.shape[1:]], *sums
        return moment

    def _state(self, worker: Worker, batch: int) -> Moment:
        replica = worker.context.replica
        named = replica.named()
        others = {name: named.pop(name) for name in replica.fixed}
        buffers = {name: named.pop(name) for name in [*named][replica.buffers.start :]}
        # Batch norm counts a worker's pieces there, and uses that only without a momentum.
        buffers = {n: t for n, t in buffers.items() if not n.endswith("num_batches_tracked")}
        for key, each in worker.keep.items():
            if isinstance(each, nn.Module):
                tensors = chain(each.named_parameters(), each.named_buffers())
                others |= {f"keep[{key!r}].{name}": tensor for name, tensor in tensors}
        groups: dict[Kind, Mapping[str, Tensor]] = {"weight": named, "buffer": buffers}
        groups["other"] = others
        return Moment(
            (*self._place, batch),
            worker.steps,
            worker.session.rank,
            worker.session.is_main,
            {kind: {n: records.sketch(t) for n, t in groups[kind].items()} for kind in groups},
            _rates(worker),
            [name for name, module in replica.model.named_modules() if not module.training],
        )

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._moment and not self._moment.draws:
            self._moment.draws = tree.digest(randomness.capture())
        original(*args, **kwargs)

    def _own_step(self, original: Any, worker: Worker, number: int, step: Any) -> Any:
        parameters = [worker.context.replica.parameters[i] for i in worker.indices_of(number)]
        self._note_gradients("gradient", {each: each.grad for each in parameters})
        if self._moment:  # the body may have set them
            self._moment.rates = _rates(worker)
        return original(worker, number, step)

    def _update(self, original: Any, optimizers: Optimizers, gradients: Any) -> None:
        """Where a host's workers each step a part of the model, these are not its parameters."""
        if not (self._job.parallel or self._facts.parallel) or self._orders.alone:
            self._note_gradients("update's gradient", gradients)
        original(optimizers, gradients)

    def _note_gradients(self, kind: Kind, gradients: Mapping[Any, Tensor | None]) -> None:
        for parameter, gradient in gradients.items():
            if self._moment and gradient is not None and (name := self._names.get(parameter)):
                with disable_current_modes():
                    sketch = records.sketch(gradient)
                self._moment.tensors.setdefault(kind, {}).setdefault(name, sketch)

    def _noting_types(self) -> Any:
        """Under autocast only the layers' outputs show how coarse the arithmetic is."""

        def note(module: nn.Module, inputs: object, output: object) -> None:
            for each in (output, *module.parameters(recurse=False)):
                if isinstance(each, Tensor) and each.is_floating_point():
                    tf32 = each.is_cuda and each.dtype == torch.float32
                    epsilon = torch.finfo(torch.float16 if tf32 else each.dtype).eps
                    self._facts.epsilon = max(self._facts.epsilon, epsilon)

        if not self._orders.alone:
            return nullcontext()
        return nn.modules.module.register_module_forward_hook(note)

    def _note_change(self, change: Change) -> None:
        if change not in self._facts.changes:
            self._facts.changes.add(change)
            self._report()  # this may be a loader's process

    def _note_write(self, path: str) -> None:
        if path not in self._paths:
            self._paths.add(path)
            files = ((each.f_code.co_filename, each.f_lineno) for each in script_frames())
            lines = (f"{Path(file).name}:{n}" for file, n in files if "-packages/" not in file)
            records.write(self._folder, FileWrite(path, self._facts.rank, next(lines, "")))

    def _report(self) -> None:
        records.write(self._folder, self._facts)

    def _watch(self) -> None:
        """If the trial is given up for want of progress, the stack is there by then."""
        faulthandler.dump_traceback_later(0.9 * self._orders.timeout, file=self._stack)


def _library_settings() -> dict[str, str]:
    """Those that are read at the import, so that a script sets them before it."""
    prefixes = ("HF_", "TRANSFORMERS_", "CUDA_", "USE_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def _rates(worker: Worker) -> list[float]:
    return [float(group.get("lr") or 0) for group in worker.context.optimizers.groups]


def _inexact(worker: Worker) -> str:
    strategy = worker.context.strategy
    exact = isinstance(strategy, Sync) and strategy.split and not worker.context.codec
    if exact and "pipedream" not in worker.setting:
        return ""
    return f"{worker.setting} is not meant to give the weights of one process"
