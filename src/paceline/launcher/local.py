"""Runs a job on this machine, again from a checkpoint if need be, and says how it has ended."""

import signal
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from paceline.errors import UsageError
from paceline.launcher import machine, script
from paceline.launcher.attempt import Attempt
from paceline.launcher.checkpoints import Checkpoints
from paceline.launcher.folder import RunFolder
from paceline.launcher.head_server import HeadServer, Hosting
from paceline.launcher.job import Edits
from paceline.launcher.launch_state import Launch
from paceline.launcher.processes import Restarts
from paceline.launcher.resizing import Resizing
from paceline.launcher.signals import Signals
from paceline.net.addresses import format_endpoint
from paceline.recovery.journal.etcd import Etcd
from paceline.report.view import View
from paceline.worker.job import Job


def launch(job: Job, view: View, hosting: Hosting | None = None) -> int:
    """Returns the exit status: 0 only if training finished and the script then ended well.

    With `hosting` it is a head, to which other machines add workers and servers at any time. It
    needs that if the job has `awaited` founders, or `servers_elsewhere`.
    """
    if job.etcd:
        Etcd(job.etcd, "/paceline").require()
    with machine.many_open_files(), ExitStack() as stack:
        edits = Edits(job.program, job.is_module, view)
        restarts = Restarts(job.max_restarts, view)
        this = Launch(job, view, Signals(stack), restarts, edits, Resizing(job))
        if job.out:
            this.folder = folder = RunFolder(Path(job.out), job)
            stack.callback(lambda: folder.close(this.trained))
            this.job = job = replace(job, out=str(folder.handle))
            this.checkpoints = Checkpoints(folder, view)
            if job.resume and not _resume(this, folder, this.checkpoints):
                return _conclude(this, None)
        if hosting:
            this.head_server = HeadServer(job, hosting, view)
            stack.callback(this.head_server.close)
        if this.folder:
            this.folder.advertise(
                format_endpoint(this.head_server.endpoint) if this.head_server else None
            )
        stack.enter_context(view)
        if this.head_server:
            this.head_server.hosting.listening(this.head_server)
        if hosting and not (hosting.secret.encrypted or job.trust_network):
            way = "PACELINE_TRUST_NETWORK=0" if job.engine else "PACELINE_TLS"
            view.note(f"links are not encrypted, like the cluster's own. To encrypt, set {way}")
        if cluster := job.cluster:
            shared = ", but do not share the server's link" if cluster.server.bandwidth else ""
            view.note(f"this run is paced: workers sleep to match the cluster file{shared}")
        elif not (hosting or machine.gpus()):
            view.cores = machine.cores()
        failure = _train(this)
        if failure and job.saves and this.checkpoints and this.checkpoints.newest:
            once = ", once the cause below is removed," if UsageError.__name__ in failure else ""
            view.note(
                f"--resume goes on{once} from the checkpoint of step {this.checkpoints.steps:,}"
            )
        view.finish(failure, str(this.folder.path) if this.folder and this.trained else None)
        return _conclude(this, failure)


def _conclude(this: Launch, failure: str | None) -> int:
    status = 128 + this.signals.number if this.signals.number else int(failure is not None)
    if this.head_server:
        preempted = bool(failure) and this.signals.number == signal.SIGTERM and this.job.saves
        reason = failure and f"the run has ended at the head: {failure}"
        this.head_server.conclude(status, reason, preempted)
    return status


def _resume(this: Launch, folder: RunFolder, checkpoints: Checkpoints) -> bool:
    """False if nothing is left to do."""
    # Only the script can tell whether it wants more, and the same text may read other settings.
    ending = folder.ending if folder.same_script else None
    loops = ending.get("loops") if ending else None
    if script.stand_in or loops not in ("stopped", "left"):  # a function is called again
        checkpoints.find()
    if ending and not script.stand_in and checkpoints.newest:
        if checkpoints.steps == ending.get("steps"):
            this.finished_at[checkpoints.newest] = loops or "complete"
        elif loops is None:  # the log does not say whether the script had stopped the run
            checkpoints.forget()
    if ending and not checkpoints.newest and not (loops == "open" and this.job.saves):
        way = ". To go on from its last checkpoint, change the script or its arguments"
        this.view.note(f"the run in {folder.path} has finished already{way * (loops == 'left')}")
        return False
    if not folder.same_script and checkpoints.newest:
        this.view.note(
            "the script or its arguments have changed. The optimizer's settings, such as the "
            "learning rate, are still the checkpoint's"
        )
    elif not folder.same_script and folder.has_model:
        raise UsageError(
            f"{folder.path} holds the model of another script, or of other arguments, and no "
            "checkpoint to go on from. Choose another --out."
        )
    _go_back(this, folder, checkpoints)
    return True


def _go_back(this: Launch, folder: RunFolder, checkpoints: Checkpoints) -> None:
    if checkpoints.newest:
        this.view.note(
            folder.shown(f"resuming at step {checkpoints.steps:,}, from {checkpoints.newest}")
        )
    else:
        this.view.note(f"there is no checkpoint in {folder.path}, so the run starts afresh")
    folder.resume(checkpoints.steps)


def _train(this: Launch) -> str | None:
    """Returns why it failed, if it did."""
    job = this.job
    planned_deaths = job.cluster and any(each.die is not None for each in job.cluster.workers)
    while True:
        this.tend_folder()
        if job.saves and this.checkpoints:
            this.checkpoints.prepare()
        with ExitStack() as stack:
            outcome = (attempt := Attempt(this, stack)).run()
        possible = job.saves or (this.head_server and not this.trained)
        if job.engine:  # only that can start the workers again
            fix = ". Use a smaller batch, or `paceline run`, which would go on with that limit"
            return outcome.failure and outcome.failure + fix * outcome.memory_short
        if not outcome.failure or this.signals.number or planned_deaths:
            return outcome.failure
        if attempt.resized:
            this.job = this.resizing.resize(job, attempt.resized)
            this.view.note(outcome.failure)
        elif outcome.memory_short and outcome.recoverable:
            this.view.note(f"{outcome.failure}. The run is started again")
        elif this.resizing.shrunk and not (attempt.advanced or attempt.cut_off):
            this.job = this.resizing.resize(job, this.resizing.give_up())
            this.view.note(f"the run waits for a machine, as it fails on fewer: {outcome.failure}")
        elif outcome.recoverable and possible:
            if attempt.cut_off or this.restarts.left:
                this.view.note(outcome.failure)
            if not (attempt.cut_off or this.restarts.take("the run")):
                return outcome.failure
        else:
            return outcome.failure
        if this.folder and this.checkpoints:
            this.tend_folder()
            this.checkpoints.find()
            _go_back(this, this.folder, this.checkpoints)
