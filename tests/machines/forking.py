"""As `live.warm`, for commands that run at once. Each leaves its id and its status in files."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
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


def with_a_spare(main):
    """Fork servers are forked from a copy of this process that is made before it has threads.

    A fork of the launcher itself could inherit a lock that a thread holds in OpenSSL.
    """

    def serve(orders, fork):
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while fds := socket.recv_fds(orders, 1, 1)[1]:
            orders.send(b"%d" % fork(fds[0], {}, True).pid)
            os.close(fds[0])
        os._exit(0)

    def run(arguments):
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            ours.close()
            serve(theirs, processes.start_fork_server)
        theirs.close()

        def start_fork_server(fd, environment, preload):
            socket.send_fds(ours, [b"+"], [fd])
            return psutil.Process(int(ours.recv(16)))

        processes.start_fork_server = start_fork_server
        return main(arguments)

    return run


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
        cli.main = with_a_spare(cli.main)
        warm._launch(arguments, folder, environment)
    leave(folder, "pid", pid)
    leave(folder, "status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    warm.preload("cryptography.x509")

    from benchmarks import network
    from paceline import cli
    from paceline.cli import machines
    from paceline.launcher import processes

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            look_after(*json.loads(line))
