"""Whatever happens to its catch-up source, a joiner that has enrolled gets an answer."""

from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator.catchup import Catchup, CatchupRequest, CatchupSources, ServeCatchup
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import Apply, GradientReady
from paceline.recovery.journal import graph

PLACE = ("127.0.0.1", 1)


def asked():
    catchup_sources = CatchupSources(out := Outbox())
    catchup_sources.enrol(2, 1, CatchupRequest("f"))
    catchup_sources.assign(0)
    assert out.take_messages() == [(0, ServeCatchup(2, 1, "f"))]
    return graph.decode(graph.encode([catchup_sources, out]))  # as a successor would find it


def test_another_is_asked_if_the_first_is_lost_before_it_answers():
    catchup_sources, out = asked()
    catchup_sources.lose(0)
    catchup_sources.assign(1)
    catchup_sources.hear(1, Catchup(2, 1, PLACE))
    assert out.take_messages() == [(1, ServeCatchup(2, 1, "f")), (2, Catchup(2, 1, PLACE))]
    catchup_sources.lose(1)
    ((joiner, word),) = out.take_messages()
    assert (joiner, word.endpoint, word.trouble) == (2, None, "its catch-up source was lost")


def test_an_answer_for_an_earlier_life_is_not_passed_on():
    catchup_sources, out = asked()
    catchup_sources.forget(2)
    catchup_sources.enrol(2, 2, CatchupRequest("f"))
    catchup_sources.assign(0)
    catchup_sources.hear(0, Catchup(2, 1, PLACE))
    assert out.take_messages() == [(0, ServeCatchup(2, 2, "f"))]


def test_no_update_is_made_while_a_catchup_source_without_a_lease_copies():
    """Its host's other workers would step the memory that it reads."""
    script = Script("sync").join()
    for worker in (0, 1):
        script.say(worker, m.Arrive("pass", {}, plan=m.Plan(None, 0, [0])))
    script.form()
    script.say(2, m.Hello(2, {}, script.settings, script.sites[2]))
    script.say(2, CatchupRequest("f"))
    script.say(0, GradientReady(m.Contribution(0, 0, 0.0, 1.0, [], {}, exhausted=True), {}, False))
    for _ in range(2):
        script.say(1, GradientReady(m.Contribution(1, 4, 4.0, 1.0, [0], {}), {}, False))
    assert script.got(0, ServeCatchup) and len(script.got(1, Apply)) == 1
    script.say(0, Catchup(2, 0, PLACE))
    assert len(script.got(1, Apply)) == 2
