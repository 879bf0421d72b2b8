"""`paceline run --listen` and `paceline run --join`."""

import argparse
import os
import shlex
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from paceline.errors import UsageError
from paceline.launcher.agent import lend
from paceline.launcher.checkpoint_copy import CheckpointCopy
from paceline.launcher.head_server import HeadServer, Hosting
from paceline.launcher.local import launch
from paceline.launcher.options import make_job, script_of, workers_of
from paceline.launcher.signals import Signals
from paceline.net.addresses import format_endpoint, is_loopback, parse_endpoint
from paceline.net.secret import is_set, own_secret_file, read_secret, secret_for_head_at
from paceline.report.terminal import best_view
from paceline.report.view import View, counted

_JOINERS_OWN = {"join", "workers", "out", "m", "command"}
_VARIABLES = ("PACELINE_SECRET", "PACELINE_SECRET_FILE", "PACELINE_TLS")


def head(options: argparse.Namespace) -> int:
    if options.cluster is not None:
        raise UsageError("--cluster paces the workers of one machine. Leave out it or --listen.")
    host, port = parse_endpoint(options.listen, default_host="0.0.0.0")
    job = replace(make_job(options, *script_of(options, "run")), listen=host)
    secret = replace(read_secret(host, own=True), encrypt=not job.trust_network)
    view = best_view()

    def invite(head_server: HeadServer) -> None:
        where = format_endpoint(head_server.endpoint)
        words = ["paceline", "run", "--join", where, "-n", str(job.workers or 1)]
        words += [*["-m"] * job.is_module, job.program, *job.arguments]
        if is_loopback(head_server.endpoint[0]):
            view.note(f"only this machine can reach {where}. To add workers, run:")
        else:
            names = [name for name in _VARIABLES if os.environ.get(name)]
            if not is_set():
                view.note(f"no secret is set, so the run has the one in {own_secret_file()}")
                names.append("a copy of that file, named in PACELINE_SECRET_FILE")
            needed = " and ".join(names)
            view.note(f"to add a machine at any time, give it the script and {needed}, and run:")
        view.output(f"  {shlex.join(words)}", is_error=True)
        if job.awaited:
            view.note(f"training begins when others have brought {counted(job.awaited, 'worker')}")

    return launch(job, view, Hosting(secret, port, listening=invite))


def join(options: argparse.Namespace, defaults: argparse.Namespace) -> int:
    for name, value in vars(options).items():
        if name not in _JOINERS_OWN and value != vars(defaults).get(name, value):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(
                f"{flag} is for the head. With --join, give only -n, --out and the script."
            )
    if not (workers := workers_of(options)):
        raise UsageError("-n 0 would bring no worker.")
    endpoint = parse_endpoint(options.join)
    script, secret, view = script_of(options, "run"), secret_for_head_at(endpoint[0]), View()
    with ExitStack() as stack:
        signals = Signals(stack)
        out = None if options.out is None else Path(options.out).expanduser().absolute()
        copy = stack.enter_context(closing(CheckpointCopy(out, endpoint, view.note)))
        end = lend(
            endpoint,
            secret,
            workers,
            script=script,
            view=view,
            leave=lambda: signals.reason,
            hurry=lambda: signals.insistent,
            returns=True,
            copy=copy,
        )
    view.note(f"error: {end.reason}" if end.reason else "the run has finished")
    return 128 + signals.number if signals.number else end.status
