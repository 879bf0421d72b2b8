"""Whatever happens to its tutor, a joiner that has enrolled gets an answer."""

from core.script import Script

from paceline.coordinator import messages as m
from paceline.coordinator.outbox import Outbox
from paceline.coordinator.rounds import Apply, Handover
from paceline.coordinator.tutoring import Enrol, Teach, Tutoring, Tutors
from paceline.recovery.journal import graph

PLACE = ("127.0.0.1", 1)


def asked():
    tutors = Tutors(out := Outbox())
    tutors.enrol(2, 1, Enrol("f"))
    tutors.assign(0)
    assert out.take_messages() == [(0, Teach(2, 1, "f"))]
    return graph.decode(graph.encode([tutors, out]))  # as a successor would find it


def test_another_is_asked_if_the_first_is_lost_before_it_answers():
    tutors, out = asked()
    tutors.lose(0)
    tutors.assign(1)
    tutors.hear(1, Tutoring(2, 1, PLACE))
    assert out.take_messages() == [(1, Teach(2, 1, "f")), (2, Tutoring(2, 1, PLACE))]
    tutors.lose(1)
    ((joiner, word),) = out.take_messages()
    assert (joiner, word.endpoint, word.trouble) == (2, None, "its tutor was lost")


def test_an_answer_for_an_earlier_life_is_not_passed_on():
    tutors, out = asked()
    tutors.forget(2)
    tutors.enrol(2, 2, Enrol("f"))
    tutors.assign(0)
    tutors.hear(0, Tutoring(2, 1, PLACE))
    assert out.take_messages() == [(0, Teach(2, 2, "f"))]


def test_no_update_is_made_while_a_tutor_without_a_lease_copies():
    """Its host's other workers would step the memory that it reads."""
    script = Script("sync").join()
    for worker in (0, 1):
        script.say(worker, m.Arrive("pass", {}, plan=m.Plan(None, 0, [0])))
    script.form()
    script.say(2, m.Hello(2, {}, script.settings, script.sites[2]))
    script.say(2, Enrol("f"))
    script.say(0, Handover(m.Contribution(0, 0, 0.0, 1.0, [], {}, exhausted=True), {}, False))
    for _ in range(2):
        script.say(1, Handover(m.Contribution(1, 4, 4.0, 1.0, [0], {}), {}, False))
    assert script.got(0, Teach) and len(script.got(1, Apply)) == 1
    script.say(0, Tutoring(2, 0, PLACE))
    assert len(script.got(1, Apply)) == 2
