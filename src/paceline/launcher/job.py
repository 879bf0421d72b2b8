"""The processes of a job: what each is told when it starts, and how many make a group."""

from msgspec import Struct

from paceline.coordinator.limits import Limit
from paceline.coordinator.messages import Ending, name_of
from paceline.net.addresses import Endpoint
from paceline.net.secret import Secret
from paceline.recovery.journal.line import Succession
from paceline.report.view import View
from paceline.worker.job import Job, describe_script
from paceline.worker.resume.remote_store import RemoteStore


def misfit(job: Job, size: int) -> str | None:
    """Why the job's processes cannot make groups of that size, if they cannot."""
    counts = {"--min-workers": job.min_workers} if job.min_workers > 1 or not job.workers else {}
    if job.resizable:
        return None
    if job.engine:
        counts = {"the number of tasks": job.founders} | (counts if job.min_workers > 1 else {})
    elif job.cluster:
        counts["the number of workers in the cluster file"] = len(job.cluster.workers)
        counts["the number of the cluster file's workers without join"] = job.founders
    else:
        counts["-n"] = job.founders
    reasons = (indivisible(what, count, size) for what, count in counts.items())
    return next(filter(None, reasons), None)


def indivisible(what: str, count: int, size: int) -> str | None:
    if not (rest := count % size):
        return None
    near = " or ".join(str(n) for n in (count - rest, count - rest + size) if n)
    return (
        f"under this split a worker is a group of {size} processes, and {what}, which counts "
        f"processes, is {count}. Make it {near}."
    )


class ProcessSpec(Struct, frozen=True):
    """One process of a job. With no address, it is a coordinator that runs no script."""

    address: int | None
    job: Job
    servers: int
    coordinator: Endpoint
    secret: Secret
    environment: dict[str, str]
    life: int = 0  # how many processes have had this address before
    checkpoint: str | None = None  # that the run goes on from
    finished_before: Ending | None = None  # how an earlier launch of this script has ended there
    launcher: int = 0  # its process
    succession: Succession | None = None
    post: int = 0  # tells apart coordinators that run at once
    remote_store: RemoteStore | None = None  # for those on other machines
    size: int = 1  # the processes of a worker, once a script has said
    limits: dict[int, Limit] = {}  # that earlier attempts have found

    @property
    def title(self) -> str:
        """For the user. It may change while the process runs, as `name` does not."""
        if self.size == 1 or self.address is None or self.address < 0:
            return self.name
        return f"{name_of(self.address // self.size)}, process {self.address % self.size}"

    @property
    def name(self) -> str:
        if self.address is not None:
            return name_of(self.address)
        return f"coordinator {self.post}" if self.job.etcd else "coordinator"


class ExitStatus(Struct, frozen=True):
    """A process has started or, if there is a status, ended. A negative one is a signal."""

    name: str
    pid: int
    status: int | None


class Edits:
    """Each process reads the script when it starts, so one that starts late may run another.

    This sees only the script's own file, and not what that imports.
    """

    def __init__(self, program: str, is_module: bool, view: View) -> None:
        self._program = program
        self._is_module = is_module
        self._view = view
        self._known = self._digest()

    def remark(self, name: str) -> None:
        """Before the process `name` starts on this machine. Each edit is told once."""
        if (digest := self._digest()) != self._known:
            self._known = digest
            self._view.note(
                f"warning: {self._program} has been edited since the run began. From {name} on, "
                "processes that start run the new text, and any others keep to the old"
            )

    def _digest(self) -> str | None:
        return describe_script(self._program, self._is_module, []).digest
