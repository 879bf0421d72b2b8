"""Runs a function as a job's script. It cannot travel, so the launcher is a fork of its caller.

    caller -> launcher -> fork server -> workers and servers

The launcher holds the caller's memory as it was at the call, for every process that is started
later. It also has a main thread of its own, and so takes signals as the command does.

It is forked on a new thread, because a fork of one that has used OpenMP waits for ever for the
pool.
"""

import gc
import mmap
import os
import select
import signal
import sys
import threading
import time
import traceback
from codecs import getincrementaldecoder
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, NoReturn, TextIO

import msgspec
import torch

from paceline import linux
from paceline.errors import PacelineError, RunFailed, UsageError
from paceline.launcher import fork_server, local, machine, script
from paceline.launcher.signals import ENDINGS
from paceline.report.terminal import best_view
from paceline.state import tree
from paceline.torch_internals import tree_map_only
from paceline.worker import placement
from paceline.worker.job import Job

_TURN = 0.05  # seconds

_replaced: list[object] = []  # the caller's streams, which would close once nothing held them


class _LaunchFailure(msgspec.Struct):
    failure: str
    refused: bool = False


def run(job: Job, function: Callable[[], object]) -> Any:
    """Returns what `function` has returned on the main worker."""
    with ExitStack() as stack:
        result, verdict = (stack.enter_context(_nameless_file()) for _ in range(2))
        outlets = [_Outlet(stream, stack) for stream in (sys.stdout, sys.stderr)]
        life = partial(_be_launcher, job, function, outlets, result, verdict)
        launcher = _Launcher(life, outlets)
        launcher.run()
        if launcher.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if launcher.signal:
            signal.raise_signal(launcher.signal)  # it was only put off
        if _size(verdict):
            ending = _read(verdict, _LaunchFailure)
            raise (UsageError if ending.refused else RunFailed)(ending.failure)
        if launcher.status:
            raise RunFailed(
                f"the launcher ended with status {launcher.status}, and the run with it"
            )
        if not _size(result):
            raise RunFailed("training finished, but the function exited and returned nothing")
        return tree.decode(_read(result, list[bytes]))


# In the caller


class _Outlet:
    """Where the launcher writes, so that it reaches one of the caller's streams.

    A terminal is written to directly. Any other stream may be an object, as in a notebook.
    """

    def __init__(self, stream: TextIO | None, stack: ExitStack) -> None:
        self._stream = stream
        self._decode = getincrementaldecoder("utf-8")("replace").decode
        self.inlet: int | None = None
        with suppress(AttributeError, OSError, ValueError):
            if stream:
                stream.flush()  # or a fork might repeat what it holds
            if stream and os.isatty(stream.fileno()) and stream.isatty():
                self.fd = os.dup(stream.fileno())
                stack.callback(os.close, self.fd)
                return
        self.inlet, self.fd = os.pipe()
        stack.callback(os.close, self.inlet)
        stack.callback(os.close, self.fd)

    def pass_on(self) -> None:
        assert self.inlet is not None
        text = self._decode(os.read(self.inlet, 1 << 16))
        with suppress(OSError, ValueError):  # nobody reads it, which is no reason to lose the run
            if self._stream:
                self._stream.write(text)
                self._stream.flush()


class _Launcher:
    def __init__(self, life: Callable[[], int], outlets: list[_Outlet]) -> None:
        self.signal: int | None = None  # the first that the caller has had
        self.status: int | None = None
        self._life = life
        self._outlets = {outlet.inlet: outlet for outlet in outlets if outlet.inlet is not None}
        self._poll = select.poll()
        for inlet in self._outlets:
            self._poll.register(inlet, select.POLLIN)
        self._pid: Future[int] = Future()
        self._over = threading.Event()

    def run(self) -> None:
        thread = threading.Thread(target=self._bear, name="paceline-launch", daemon=True)
        with self._signals_passed_on():
            try:
                thread.start()
                while self.status is None:
                    try:
                        self._relay(_TURN)
                        self._reap(os.WNOHANG)
                    except KeyboardInterrupt:
                        self._pass_on(signal.SIGINT)
            finally:
                try:
                    if self.status is None and thread.ident:  # a handler of the caller's has raised
                        os.kill(self._pid.result(), signal.SIGKILL)
                        self._reap(0)
                finally:
                    self._over.set()
        thread.join()
        while self._relay(0):
            pass

    def _bear(self) -> None:
        """Fork from a new thread, and stay, for the launcher dies with this thread.

        OpenMP's pool belongs to the thread that has used it, and a fork of that one would wait
        for ever for the pool's threads. Nor has this one an event loop, or torch's modes.
        """
        caller = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)  # until the caller's handlers are gone
        try:
            pid = os.fork()
        except Exception as error:
            self._pid.set_exception(RunFailed(f"the launcher could not be forked: {error}"))
            return
        if pid == 0:
            _live(partial(self._leave, caller))
        self._pid.set_result(pid)
        self._over.wait()

    def _leave(self, caller: int) -> int:
        fork_server.die_with(caller)
        return self._life()

    def _relay(self, seconds: float) -> bool:
        ready = self._poll.poll(1000 * seconds)
        for inlet, _ in ready:
            self._outlets[inlet].pass_on()
        return bool(ready)

    def _reap(self, options: int) -> None:
        try:
            pid, status = os.waitpid(self._pid.result(), options)
        except ChildProcessError:  # the caller ignores SIGCHLD, or reaps every child
            self.status = 0
        else:
            self.status = os.waitstatus_to_exitcode(status) if pid else None

    def _pass_on(self, number: int, frame: object = None) -> None:
        self.signal = self.signal or number
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid.result(), number)

    @contextmanager
    def _signals_passed_on(self) -> Iterator[None]:
        """Those that would end the caller at once, and leave no time for a checkpoint."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in ENDINGS:
                    if signal.getsignal(number) == signal.SIG_DFL:
                        stack.callback(signal.signal, number, signal.signal(number, self._pass_on))
            yield


def _nameless_file() -> BinaryIO:
    return open(linux.memory_file("paceline"), "r+b")


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _read(file: BinaryIO, kind: Any) -> Any:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return msgspec.msgpack.decode(data, type=kind)


def _write(file: BinaryIO, value: object) -> None:
    file.write(msgspec.msgpack.encode(value))
    file.flush()


# In the forks


def _live(life: Callable[[], int | None]) -> NoReturn:
    """A fork must neither return into the caller's code, nor clean up what is the caller's."""
    status = 1
    try:
        gc.freeze()
        status = life() or 0
    except SystemExit as exit:
        if isinstance(exit.code, int | None):
            status = exit.code or 0
        else:
            print(exit.code, file=sys.stderr)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(status)


def _be_launcher(
    job: Job,
    function: Callable[[], object],
    outlets: list[_Outlet],
    result: BinaryIO,
    verdict: BinaryIO,
) -> int:
    os.setsid()  # Ctrl-C comes through the caller, and only once
    _open_streams(outlets)
    _forget_handlers()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    script.stand_in = script.FunctionScript(
        function,
        partial(_deliver, result, verdict),
        partial(_fork_fork_server, linux.descriptors()),
    )
    view = best_view()
    try:
        _require_gpus_usable()
        status = local.launch(job, view)
    except PacelineError as error:
        _write(verdict, _LaunchFailure(str(error), isinstance(error, UsageError)))
        return 2
    if view.failure and not _size(verdict):
        _write(verdict, _LaunchFailure(view.failure))
    elif not view.finished:
        text = (
            f"the run in {job.out} has finished already, and has no checkpoint from which to "
            f"call the function again. Its weights are in {job.model_file}."
        )
        _write(verdict, _LaunchFailure(text, refused=True))
    return status


def _open_streams(outlets: list[_Outlet]) -> None:
    _replaced.extend([sys.stdin, sys.stdout, sys.stderr])
    for target, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *(o.fd for o in outlets)]):
        os.dup2(fd, target)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )


def _forget_handlers() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _require_gpus_usable() -> None:
    """Much starts CUDA and leaves no trace in torch, so a fork has to try."""
    if not (torch.version.cuda and machine.gpus()):
        return

    def attempt() -> int:
        try:
            torch.ones(1, device="cuda", requires_grad=True).sum().backward()
        except Exception as error:
            print(f"paceline: {error}", file=sys.stderr)
            return 1
        return 0

    if (pid := os.fork()) == 0:
        _live(attempt)
    if os.waitpid(pid, 0)[1]:
        raise UsageError(
            "the workers are forks of this process, and a fork of it cannot use the GPU. That is "
            "so once it has used CUDA, called torch.cuda.is_available() or run backward(). Restart "
            "it and do those only inside the function, or use a script and paceline run."
        )


class _ForkServer:
    """As much of `subprocess.Popen` as the launcher needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._ended = False

    def kill(self) -> None:
        if not self._ended:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not (self._ended or os.waitpid(self.pid, os.WNOHANG)[0]):
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(_TURN / 10)
        self._ended = True


def _fork_fork_server(
    callers: set[int], fd: int, environment: dict[str, str], preload: bool
) -> _ForkServer:
    """Of the open files it keeps the caller's, which the function may need."""

    def life() -> None:
        os.setsid()
        _forget_handlers()
        for other in linux.descriptors() - callers - {fd}:
            os.close(other)
        os.environ.update(environment)
        if threads := environment.get("OMP_NUM_THREADS"):  # it has been read already
            torch.set_num_threads(int(threads))
        fork_server.serve(fd, preload)

    if (pid := os.fork()) == 0:
        _live(life)
    return _ForkServer(pid)


def _deliver(result: BinaryIO, verdict: BinaryIO, value: object) -> None:
    place = placement.current
    if not (isinstance(place, placement.Placement) and place.is_main()):
        return
    # To refuse a model would be to throw its training away.
    value = tree_map_only(torch.nn.Module, lambda module: module.state_dict(), value)
    try:
        blob = tree.encode(value, "the result")
    except UsageError as error:
        _write(verdict, _LaunchFailure(f"training finished, but {error}", refused=True))
    else:
        _write(result, blob)
