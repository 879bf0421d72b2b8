"""A run as a live panel at the foot of a terminal, with the script's output scrolling above."""

import io
import sys
import textwrap
from typing import IO, Self, cast

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from paceline.coordinator.status import Status
from paceline.report.progress import Progress, WorkerRow, duration
from paceline.report.view import View, mute

_WIDE = 72  # columns, from which the panel has room for each worker's machine and process


class _Terminal(io.TextIOBase):
    """Standard error. If its terminal is closed, the launcher has yet to write a checkpoint."""

    encoding = property(lambda self: sys.stderr.encoding)  # type: ignore[assignment]

    def write(self, text: str) -> int:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            mute(sys.stderr)
        return len(text)

    def isatty(self) -> bool:
        return sys.stderr.isatty()


def best_view() -> View:
    console = Console(file=cast(IO[str], _Terminal()), highlight=False)
    return TerminalView(console) if console.is_interactive and sys.stderr.isatty() else View()


class TerminalView(View):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._live = Live(
            Text("starting", "dim"),
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def output(self, text: str, is_error: bool) -> None:
        if is_error or sys.stdout.isatty():
            self._console.print(Text.from_ansi(text), soft_wrap=True)
        else:
            super().output(text, is_error)

    def finish(self, failure: str | None, folder: str | None) -> None:
        status = self._progress.latest
        self._live.transient = not (status and status.steps)
        self._live.stop()
        super().finish(failure, folder)

    def _list_processes(self, status: Status) -> None:
        """The panel has them."""

    def _show(self, status: Status) -> None:
        shown = panel(self._progress, self._console.width, self._console.height)
        self._live.update(Group(Text(), shown), refresh=True)


def panel(progress: Progress, width: int, height: int | None) -> Group:
    """Without a height, it has every worker."""
    status = progress.latest
    assert status
    times = duration(progress.seconds)
    if progress.eta is not None:
        times += f"  ETA {duration(progress.eta)}"
    bar = Table.grid(padding=(0, 2))
    fraction = progress.fraction
    length = max(5, min(40, width - len(times) - len("  100%  ")))
    bar.add_row(
        ProgressBar(None if fraction is None else 1.0, fraction or 0.0, width=length),
        "" if fraction is None else f"{fraction:.0%}",
        times,
    )
    # Lines are broken here: rich would wrap them on an update, but not on the script's output.
    facts = [Text(line) for line in _fill(progress.facts(), width)]
    waiting = textwrap.wrap(f"waiting for {status.waiting}", width) if status.waiting else []
    rows = progress.workers()
    room = len(rows) if height is None else max(3, min(16, height - 8 - len(facts) - len(waiting)))
    remarks = [Text(line, "yellow") for line in waiting]
    return Group(bar, *facts, _table(rows, room, width), *remarks)


def _table(rows: list[WorkerRow], room: int, width: int) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    tokens = any(row.token_rate for row in rows)
    for heading in ("worker", "share", "tokens/s" if tokens else "samples/s", "waiting"):
        table.add_column(heading, justify="right", no_wrap=True, min_width=len(heading))
    names = max([len(row.process[0]) for row in rows if row.process], default=0)
    located = bool(names) and width >= _WIDE
    if located:
        names = max(len("machine"), min(names, (width - 45) // 2))
        table.add_column("machine", no_wrap=True, width=names)
        table.add_column("pid", justify="right", no_wrap=True, width=7)
    table.add_column(no_wrap=True, max_width=max(10, width - 36 - (names + 11) * located))
    # If not all fit, those with something to say come first, and then the slowest.
    shown = sorted(rows, key=lambda row: (not row.state, row.rate))[:room]
    for row in sorted(shown, key=lambda row: row.rank):
        machine, pid = row.process or ("", "")
        table.add_row(
            str(row.rank),
            "" if row.share is None else f"{row.share:.0%}",
            f"{row.token_rate if tokens else row.rate:,.0f}",
            "" if row.waiting is None else f"{row.waiting:.0%}",
            *[Text(machine), Text(str(pid))] * located,
            Text(row.state, "red" if row.state.startswith("lost") else "dim"),
        )
    if len(rows) > room:
        table.add_row(*[""] * (len(table.columns) - 1), Text(f"and {len(rows) - room} more", "dim"))
    return table


def _fill(phrases: list[str], width: int) -> list[str]:
    """As few lines as will hold the phrases without breaking one."""
    lines: list[str] = []
    for phrase in phrases:
        if lines and len(lines[-1]) + 2 + len(phrase) <= width:
            lines[-1] += f"  {phrase}"
        else:
            lines.append(phrase)
    return lines
