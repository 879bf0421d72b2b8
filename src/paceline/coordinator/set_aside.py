"""Acts on `link_costs` and `grace`: decides whether the workers that they name may leave now.

It also has what is said of any worker that leaves.

One that is set aside leaves as a lost one does and is started again. The coordinator holds back its
welcome until it is to be tried again. If the script steps by itself the worker leaves in a pause,
>>>>>>> b653197 (Cut the benchmarks and the architecture to a quarter of their length)
"""

from collections.abc import Callable

from paceline.coordinator.limits import OUT_OF_MEMORY
from paceline.coordinator.link_costs import SET_ASIDE, LinkCosts, Verdict
from paceline.coordinator.messages import Dismiss, Obstacle, names_of
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.run_state import RunState
from paceline.coordinator.team import LATE, Team
from paceline.coordinator.training import Training

_OBSTACLES: dict[Obstacle, str] = {
    "rank 0": (
        "a script under torchrun or srun may count on its rank 0. Make the fastest machine the "
        "job's first node, or start the script with `paceline run`"
    ),
    "process group": (
        "the script has a process group of torch's, which no process can leave and enter again. "
        "paceline needs none, so remove init_process_group"
    ),
    "memory": (
        "the GPUs of the others may not have the memory for larger pieces. Pass micro_batch= to "
        "join, which keeps pieces small"
    ),
}


def weigh_links(run_state: RunState) -> list[int]:
    """While a pass trains. Returns the workers that are to leave now."""
    costs, team, settings = run_state.link_costs, run_state.team, run_state.founder.settings
    if not run_state.policy.balances or costs.postponed:
        return []
    slow = costs.too_slow() if run_state.route.spmd else None
    for verdict in filter(None, [slow, costs.verdict(settings.exchange == "server")]):
        if verdict.obstacle:
            _explain(verdict, verdict.obstacle, run_state)
        elif any(team.live[worker].attends for worker in verdict.workers if worker == team.main):
            times = _times(verdict, run_state)
            run_state.out.remark(f"{times}. The main worker is needed until this loop ends")
            costs.postponed, costs.until_pause = verdict, False
            break
        elif run_state.route.spmd:  # a loss in the loop's body would move rows to another batch
            costs.postponed, costs.until_pause = verdict, True
            break
        else:
            return set_aside(verdict, run_state)
    return []


def set_aside(verdict: Verdict, run_state: RunState) -> list[int]:
    """Returns the workers that are to leave."""
    team, out, settings = run_state.team, run_state.out, run_state.founder.settings
    workers = [worker for worker in verdict.workers if worker in team.live]
    if len(workers) == len(team.live):  # the others have been lost meanwhile
        run_state.link_costs.postponed = None
        return []
    seconds = run_state.link_costs.set_aside(verdict, out.now)
    out.remark(
        f"{_times(verdict, run_state)}. {_advice(verdict, run_state)}"
        f"--strategy {settings.strategy}:balance=false keeps every worker. The next try is in "
        f"{seconds:.0f} s"
    )
    if team.main in workers:
        out.remark("the main worker's role, and so what the script writes, moves")
    if len(workers) == len(team.live) - 1 and not run_state.pause_control.saving.enabled:
        out.remark("only one worker has the weights meanwhile. --out would save them")
    return workers


def drop_late(
    run_state: RunState,
    training: Training,
    silence: Callable[[int], float],
    lose: Callable[[int, str], None],
) -> None:
    """At each tick."""
    policy, window, live = run_state.policy, training.window, run_state.team.live
    if training.over or not (policy.drops_late and policy.balances):
        return
    late = run_state.grace.late(silence, bool(window and not (window.ending or training.holders)))
    kept = live.keys() - late.keys()
    # If most seem late, the fault is more likely in the head's own link.
    enough = len(kept) >= max(len(late), run_state.pause_control.least)
    if late and enough and not run_state.link_costs.obstacle(kept):
        for worker, reason in late.items():
            lose(worker, reason)
            if rest := run_state.grace.drop(worker, reason):
                run_state.link_costs.aside[worker] = run_state.out.now + rest


def see_off(
    worker: int, reason: str, team: Team, costs: LinkCosts, out: Outbox, steps: int
) -> None:
    """Tell a worker that has left the team, and the user, whether it comes back."""
    dismissal = f"worker {worker} was dropped from the run: {reason}"
    if reason == SET_ASIDE:
        dismissal, fate = f"it waits, since {reason}", f"waits, since {reason}"
    elif reason.startswith(OUT_OF_MEMORY):
        fate = f"is started again, since {reason}"
    else:
        fate = "is left behind until it wakes" if team.is_late(worker) else "is lost"
        fate += f" ({reason}); {len(team.live)} go on"
        costs.reconsider()
    out.send(worker, Dismiss(dismissal, reason.startswith((SET_ASIDE, OUT_OF_MEMORY, LATE))))
    if reason != SET_ASIDE:
        team.limits.lose(worker, reason, out.now, steps)
    if team.live:
        out.remark(f"worker {worker} {fate}")


def keep_all(run_state: RunState) -> None:
    """A pass over local data begins. Nobody else has a worker's, so those that wait must return."""
    run_state.policy.balances, run_state.link_costs.postponed = False, None
    run_state.pause_control.needed = set(run_state.link_costs.aside)
    run_state.link_costs.reconsider()


def _explain(verdict: Verdict, obstacle: Obstacle, run_state: RunState) -> None:
    if obstacle not in run_state.link_costs.explained:
        run_state.link_costs.explained.add(obstacle)
        cost = "waiting for it" if verdict.slow else "the link"
        run_state.out.remark(
            f"{_times(verdict, run_state)}, so {cost} costs more time than the work brings. "
            f"{_advice(verdict, run_state)}Nobody is set aside, because {_OBSTACLES[obstacle]}"
        )


def _advice(verdict: Verdict, run_state: RunState) -> str:
    """A sentence on what would make use of those workers, if anything is sure to."""
    settings = run_state.founder.settings
    if verdict.slow:  # every strategy that does not wait for it learns less than sync
        return ""
    if settings.only_sync or settings.strategy == "auto":
        way = "A larger batch"
    else:
        way = "--strategy auto" + " without a codec" * bool(settings.codec)
    return f"{way} would make use of such a link. "


def _times(verdict: Verdict, run_state: RunState) -> str:
    names, seconds, without = names_of(verdict.workers), verdict.seconds, verdict.without
    if not run_state.policy.cuts:
        return f"training takes {seconds / without:.2f} times as long with {names} as without"
    return f"a step takes {seconds:.2g} s with {names}, and would take {without:.2g} s without"
