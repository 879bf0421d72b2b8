"""Acts on a verdict of `link_costs`: decides whether its workers may leave now, and says why."""

from paceline.coordinator.link_costs import Verdict
from paceline.coordinator.messages import names_of
from paceline.coordinator.run_state import RunState


def weigh_links(run_state: RunState) -> list[int]:
    """While a pass trains. Returns the workers that are to leave now."""
    costs, team, settings = run_state.link_costs, run_state.team, run_state.founder.settings
    if not run_state.policy.balances or costs.postponed:
        return []
    verdict = costs.too_slow() if run_state.route.spmd else None
    anchored = settings.exchange == "server" or team.state_source() in team.pinned
    if not (verdict := verdict or costs.verdict(settings.exchange == "server", anchored)):
        return []
    times = _times(verdict, run_state)
    if not team.pinned.isdisjoint(verdict.workers):
        run_state.out.remark(f"{times}. It would be faster if it were started without them")
        run_state.policy.balances = False
    elif any(team.live[worker].attends for worker in verdict.workers if worker == team.main):
        run_state.out.remark(f"{times}. The main worker is needed until this loop ends")
        costs.postponed = verdict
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
    ways = "" if settings.codec else "--compress or "
    ways += "a larger steps=" if "steps" in settings.options else "--strategy local-sgd"
    use = f"{ways[0].upper()}{ways[1:]} would make use of such a link"
    use = "--strategy async would make use of so slow a worker" if verdict.slow else use
    out.remark(
        f"{_times(verdict, run_state)}. {use}, "
        f"and --strategy {settings.strategy}:balance=false keeps every worker. The next try is in "
        f"{seconds:.0f} s"
    )
    if team.main in workers:
        out.remark("the main worker's role, and so what the script writes, moves")
    if len(workers) == len(team.live) - 1 and not run_state.pause_control.saving.enabled:
        out.remark("only one worker has the weights meanwhile. --out would save them")
    return workers


def keep_all(run_state: RunState) -> None:
    """A pass over local data begins. Nobody else has a worker's, so those that wait must return."""
    run_state.policy.balances, run_state.link_costs.postponed = False, None
    run_state.pause_control.needed = set(run_state.link_costs.aside)
    run_state.link_costs.reconsider()


def _times(verdict: Verdict, run_state: RunState) -> str:
    names, seconds, without = names_of(verdict.workers), verdict.seconds, verdict.without
    if not run_state.policy.cuts:
        return f"training takes {seconds / without:.2f} times as long with {names} as without"
    return f"a step takes {seconds:.2g} s with {names}, and would take {without:.2g} s without"
