from paceline.coordinator.team import Team


def team_of(*away):
    team = Team(len(away))
    team.away = dict(enumerate(away))
    team.choose_first_main()
    return team


def test_the_main_worker_and_its_successors_are_on_the_head_while_any_is():
    team, mains = team_of(True, False, True, False), []
    while team.live:
        mains.append(team.elect())
        team.lose(mains[-1], "killed")
    assert mains == [1, 3, 0, 2]


def test_a_joiner_on_the_head_takes_precedence_only_if_it_had_trained_by_the_loss():
    team = team_of(True, True, True)
    team.admit(3)
    team.lose(0, "killed")
    team.live[3].samples += 1
    assert team.state_source() == 1
    team.lose(1, "killed")
    assert team.elect() == 3
