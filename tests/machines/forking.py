"""As `live.warm`, for commands that run at once. Each leaves its id and its status in files."""

import json
import os
import signal
import sys
from pathlib import Path

from live import warm
from msgspec.structs import replace


def leave(folder, name, value):
    Path(folder, "draft").write_text(str(value))
    Path(folder, "draft").rename(Path(folder, name))


def lend(address, workers, servers):
    """An agent as an engine runs it."""
    from paceline.launcher.agent import lend
    from paceline.net.addresses import parse_endpoint
    from paceline.net.secret import read_secret

    endpoint = parse_endpoint(address)
    secret, drained = read_secret(endpoint[0]), Path("drained")
    room = int(workers), int(servers)
    return lend(endpoint, secret, *room, leave=lambda: drained.exists() and "drained").status


def look_after(arguments, folder, environment):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        os.chdir(folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if namespace := environment.get("NAMESPACE"):
            network.enter(namespace)
        if arguments[0] == "lend":
            cli.main = lambda arguments: lend(*arguments[1:])
        if "SERVERS_ELSEWHERE" in environment:  # only an engine can ask for that
            make_job = machines.make_job
            machines.make_job = lambda *given: replace(make_job(*given), servers_elsewhere=True)
        warm._launch(arguments, folder, environment)
    leave(folder, "pid", pid)
    leave(folder, "status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401

    import paceline.api.joining  # noqa: F401
    from benchmarks import network
    from paceline import cli
    from paceline.cli import machines

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            look_after(*json.loads(line))
