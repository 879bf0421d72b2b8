"""Runs the `paceline` command in a fork of a process that has already imported torch.

That saves each test four seconds. It differs from a real launch in that the fork server is forked
and not executed, and its children skip the interpreter's clean-up. `cold=True` gives the real
thing.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil

_LIMIT = 120  # seconds
_PRELOADED = (
    "torch._dynamo",
    "paceline.api.joining",
    "paceline.cli",
    "paceline.launcher.local",
    "paceline.report.terminal",
)


def _environment():
    tests = Path(__file__).parent.parent
    paths = filter(None, [str(tests), str(tests.parent), os.environ.get("PYTHONPATH")])
    # A warm process ends by `os._exit`, which flushes nothing.
    variables = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


@functools.cache
def _template():
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=_environment(),
    )
    atexit.register(end_template, process)
    return process


def end_template(process):
    """Its input may never end, since a fork of the tests, such as a loader's, has that pipe too."""
    with process:
        process.kill()


def run(arguments, folder, environment, cold):
    """Returns the exit status. The output is in the files `stdout` and `stderr` of the folder."""
    if cold:
        command = [sys.executable, "-m", "paceline", *arguments]
        with open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as err:
            options = {"env": _environment() | environment, "timeout": _LIMIT}
            return subprocess.run(command, stdout=out, stderr=err, **options).returncode
    template = _template()
    template.stdin.write(json.dumps([arguments, str(folder), environment]).encode() + b"\n")
    launcher = int(template.stdout.readline())
    try:
        select.select([template.stdout], [], [], _LIMIT)
    finally:
        if not select.select([template.stdout], [], [], 0)[0]:
            os.kill(launcher, signal.SIGTERM)
        status = int(template.stdout.readline())
    return status


def _move_to(namespace, host):
    """The command has no flag for where the coordinator listens."""
    from benchmarks import network
    from paceline.launcher import attempt
    from paceline.net.addresses import listen

    if namespace:
        network.enter(namespace)
    attempt.listen = lambda _: listen(host)


def _launch(arguments, folder, environment):
    from paceline import cli
    from paceline.launcher import fork_server, processes

    def fork_fork_server(fd, environment, preload):
        if pid := os.fork():
            return psutil.Process(pid)
        os.setsid()
        os.closerange(3, fd)
        os.closerange(fd + 1, 1024)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        sys.argv = ["fork_server", str(fd), "preload"]
        try:
            fork_server.main()
        except SystemExit as exit:
            os._exit(exit.code or 0)
        finally:
            os._exit(0 if sys.exception() is None else 1)

    os.environ.update(environment)
    os.chdir(environment.get("TEST_FOLDER", "."))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    if "TEST_NAMESPACE" in environment:
        _move_to(*environment["TEST_NAMESPACE"].split())
    elif "TEST_LISTEN" in environment:
        _move_to(None, environment["TEST_LISTEN"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for fd, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), fd)
    if arguments[0] != "check":  # which forks its own
        processes.start_fork_server = fork_fork_server
    os._exit(cli.main(arguments))


def preload(*modules):
    """Import what each launch, or each of its processes, would otherwise import for itself."""
    gc.disable()
    for module in (*_PRELOADED, *modules):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    preload("pytest", "numba")
    # Or each process of a run with a codec would take longer over this than over its training.
    sys.modules["numba"].core.registry.cpu_target.target_context.refresh()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            _launch(*json.loads(line))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
