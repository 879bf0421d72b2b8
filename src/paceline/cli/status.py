"""`paceline status`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.errors import ProtocolError, RunFailed, UsageError

if TYPE_CHECKING:
    from paceline.net.call import HeadCall


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "status",
        help="show a running job",
        description="Show the progress, workers and machines of a run that was started with "
        "--listen, by torchrun or srun, or with --ray and a secret.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="its HOST:PORT, or its folder")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> int:
    from rich.console import Console  # none of these is needed for --help

    from paceline.net.head_server_messages import StatusReply
    from paceline.net.messages import Inquiry
    from paceline.report.progress import Progress
    from paceline.report.terminal import panel

    where = _address_of(options.run)
    with _call(where) as call:
        try:
            glance = call.ask(Inquiry())
        except OSError:
            glance = None
    if not isinstance(glance, StatusReply):
        raise RunFailed(f"{where} has the secret, but does not answer as a head does")
    console, progress = Console(highlight=False, markup=False), Progress()
    for status in glance.statuses:
        progress.add(status)
    if progress.latest and progress.latest.strategy:
        codec = progress.latest.codec
        console.print(f"strategy {progress.latest.strategy}{f', codec {codec}' if codec else ''}")
        console.print(panel(progress, console.width, height=None))
    else:
        console.print("starting")
    for name, processes in glance.machines.items():
        comma = "; " if "," in "".join(processes) else ", "  # as in "worker 0, process 1"
        console.print(f"{name}: {comma.join(processes) or 'idle'}")
    if glance.waiting:
        console.print(f"waiting for {glance.waiting}")
    return 0


def _call(where: str) -> "HeadCall":
    from paceline.net.addresses import parse_endpoint
    from paceline.net.call import HeadCall
    from paceline.net.handshake import FIRST_CONTACT
    from paceline.net.secret import secret_for_head_at, secret_for_ray

    endpoint = parse_endpoint(where)
    try:
        return HeadCall(endpoint, secret_for_head_at(endpoint[0]), FIRST_CONTACT)
    except ProtocolError:
        if not (secret := secret_for_ray()):
            raise
    return HeadCall(endpoint, secret, FIRST_CONTACT)


def _address_of(run: str) -> str:
    from paceline.launcher.folder import ADDRESS
    from paceline.report.events import SETTINGS

    if not (folder := Path(run).expanduser()).is_dir():
        if ":" not in run:
            raise UsageError(f"{run} is neither a run's folder nor HOST:PORT.")
        return run
    try:
        return (folder / ADDRESS).read_text(errors="replace").strip()
    except OSError:
        if not (folder / SETTINGS).exists():
            raise UsageError(f"{folder} holds no run. Name the folder of --out.") from None
        raise UsageError(
            f"no run in {folder} is listening: it has ended, or was started without --listen. "
            f"`paceline report {run}` shows what it has logged."
        ) from None
