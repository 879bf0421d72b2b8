"""What is made of a process's variables, before anything is started."""

import argparse
import os
from types import SimpleNamespace

import pytest
import torch
from engines import script
from engines.test_srun import variables as srun

import paceline
from paceline.cli import main, run
from paceline.errors import RunFailed, UsageError
from paceline.launcher import engines
from paceline.launcher.engines import head, slurm, torchrun, variables
from paceline.launcher.engines.plan import plan_for

TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "RANK": "3",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "4",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "10.77.0.1",
    "MASTER_PORT": "29500",
}
SBATCH = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
ORIGIN = SimpleNamespace(script=lambda: ("train.py", False, []), path=os.path.abspath)


def plan(environment):
    return plan_for(engines.find_task(environment), ORIGIN, environment)


def join_with(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return paceline.join(*script.build()[:2])


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("a,b", "a"),
        ("gpu[007-012,020],x", "gpu007"),
        ("gpu[3,5]", "gpu3"),
        ("rack[1-2]n[07-09].ib,login", "rack1n07.ib"),
        ("login,gpu[1-2]", "login"),
    ],
)
def test_the_first_of_a_list_of_nodes(nodes, first):
    assert slurm.first_node(nodes) == first


@pytest.mark.parametrize(("value", "encrypt"), [("", False), ("1", False), ("0", True)])
def test_an_engines_network_is_trusted_unless_the_user_says_otherwise(value, encrypt):
    assert plan(TORCHRUN | {"PACELINE_TRUST_NETWORK": value}).encrypt == encrypt


def test_torchrun_wins_over_the_srun_that_has_started_it():
    task = engines.find_task(srun(1, 2) | TORCHRUN)
    assert (task.engine, task.rank, task.size, task.local_rank) == ("torchrun", 3, 4, 1)


@pytest.mark.parametrize(
    ("more", "listen", "head_server"),
    [
        ({}, "0.0.0.0", ("10.77.0.1", 22500)),
        ({"MASTER_ADDR": "fd00::1"}, "::", ("fd00::1", 22500)),
        ({"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1", ("127.0.0.1", 22500)),
        ({"PACELINE_LISTEN": "0.0.0.0:7000"}, "0.0.0.0", ("10.77.0.1", 7000)),
        ({"PACELINE_LISTEN": "10.77.1.1:7000"}, "10.77.1.1", ("10.77.1.1", 7000)),
    ],
)
def test_where_the_head_server_is(more, listen, head_server):
    made = plan(TORCHRUN | more)
    assert (made.job.listen, made.head_server) == (listen, head_server)


def test_neighbouring_jobs_and_steps_have_ports_of_their_own():
    steps = [{"SLURM_JOB_ID": str(j), "SLURM_STEP_ID": str(s)} for j in range(99) for s in range(9)]
    assert len({engines.find_task(srun(0, 2, **step)).port for step in steps}) == len(steps)


def test_every_flag_of_run_has_its_variable_or_no_meaning_here():
    commands = argparse.ArgumentParser().add_subparsers()
    run.register(commands)
    flags = {flag for flag in commands.choices["run"]._option_string_actions if flag[1] == "-"}
    the_engines = {"--help", "--workers", "--cluster", "--stagger", "--join", "--ray"}
    assert {
        flag for flag in flags - the_engines if not flag.startswith(("--cpus", "--gpus"))
    } == set(variables.FLAGS)


def test_variables_make_the_job(tmp_path):
    given = {
        "PACELINE_OUT": str(tmp_path),
        "PACELINE_COMPRESS": "top-k:ratio=0.01",
        "PACELINE_CHECKPOINT_EVERY": "50steps",
        "PACELINE_TIMEOUT": "2min",
        "PACELINE_RESUME": "1",
        "PACELINE_SERVERS": "",
    }
    job = plan(TORCHRUN | given).job
    assert (job.founders, job.out, job.compress) == (4, str(tmp_path), "top-k:ratio=0.01")
    assert (job.checkpoint_steps, job.timeout, job.resume, job.servers) == (50, 120, True, 1)


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ({"PACELINE_SERVERS": "many"}, "PACELINE_SERVERS: 'many' is not a whole number"),
        ({"PACELINE_RESUME": "maybe"}, "PACELINE_RESUME is 'maybe'"),
        ({"PACELINE_RESUME": "1"}, "needs the run's folder. Name it with PACELINE_OUT."),
        ({"PACELINE_STRATEGY": "sink"}, "sink"),
        ({"PACELINE_LISTEN": "7000"}, "PACELINE_LISTEN: '7000' is not HOST:PORT"),
        ({"PACELINE_LISTEN": "0.0.0.0:0"}, "other than 0"),
        ({"PACELINE_LISTEN": "localhost:7000"}, "other machines cannot reach"),
        ({"RANK": "4"}, "RANK is '4', but must be a whole number from 0 to 3"),
        ({"MASTER_PORT": ""}, "but not MASTER_PORT"),
    ],
)
def test_bad_variables_are_refused_by_name(more, phrase):
    with pytest.raises(UsageError, match=phrase):
        plan(TORCHRUN | more)


def test_several_machines_need_a_secret(monkeypatch):
    monkeypatch.setattr(
        "paceline.launcher.engines.task.Origin.script", lambda self: ORIGIN.script()
    )
    # Nothing may be dialled.
    monkeypatch.setattr("paceline.launcher.engines.enlisting.enlist", None)
    for name in ("PACELINE_SECRET", "PACELINE_SECRET_FILE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UsageError, match=r"needs a secret.*PACELINE_SECRET_FILE"):
        join_with(monkeypatch, TORCHRUN)


@pytest.mark.parametrize(
    "environment",
    [
        {"RANK": "0", "WORLD_SIZE": "2"},
        {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
        srun(0, 1, PMI_RANK="1", PMI_SIZE="2"),
    ],
)
def test_processes_of_another_launcher_do_not_each_train_alone(monkeypatch, environment):
    with pytest.raises(UsageError, match="each would train alone"):
        join_with(monkeypatch, environment)


@pytest.mark.parametrize(
    ("environment", "remark"),
    [
        (SBATCH, "one worker, in a Slurm job of 4 tasks"),
        (SBATCH | srun(0, 4, SLURM_STEP_ID="4294967290"), "start it with srun"),
        ({"PACELINE_OUT": "runs/a"}, "no effect: PACELINE_OUT"),
        ({"RANK": "2"}, ""),
        (srun(0, 1), ""),
    ],
)
def test_one_plain_worker(monkeypatch, capfd, environment, remark):
    with join_with(monkeypatch, environment) as run:
        assert run.is_main
    said = capfd.readouterr().err
    assert remark in said and bool(remark) == bool(said)


def test_the_prompt_of_an_interactive_step_is_no_task(monkeypatch):
    environment = srun(0, 4, SLURM_PTY_PORT="4000", SLURM_TASK_PID="1")
    monkeypatch.setattr(os, "isatty", lambda fd: True)
    assert engines.find_task(environment) is None
    assert engines.find_task(environment | {"SLURM_TASK_PID": str(os.getpid())}).size == 4


def test_a_launched_process_ignores_the_variables(tmp_path):
    from live.launching import launch

    variables = srun(1, 2) | TORCHRUN | {"PACELINE_STRATEGY": "async"}
    launched = launch(tmp_path, train, 2, environment=variables).finished()
    assert launched.results == {0: 0, 1: 1} and launched.events("start")[0]["strategy"] == "sync"


def train():
    with paceline.join(*script.build()[:2]) as run:
        return run.rank


def test_the_head_gives_up_on_a_rank_that_never_comes(monkeypatch):
    watch = head._TaskWatch(plan(TORCHRUN), os.getppid())
    machines = [SimpleNamespace(offer=SimpleNamespace(address=rank)) for rank in (0, 1, 3)]
    head_server = SimpleNamespace(machines=machines, wanted_workers=1)
    watch.turn(head_server)
    later = head.time.monotonic() + 601
    monkeypatch.setattr(head, "time", SimpleNamespace(monotonic=lambda: later))
    with pytest.raises(RunFailed, match=r"^worker 2 did not reach paceline.join in 600 s"):
        watch.turn(head_server)


def test_the_head_waits_only_so_long_with_too_few_workers(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(head, "time", clock)
    watch = head._TaskWatch(plan(TORCHRUN | {"PACELINE_MIN_WORKERS": "3"}), os.getppid())

    def turn(now, workers):
        clock.monotonic = lambda: now
        machines = [SimpleNamespace(offer=SimpleNamespace(address=r)) for r in range(workers)]
        watch.turn(SimpleNamespace(machines=machines, wanted_workers=0))

    for now, workers in [(0, 4), (1000, 3), (1599, 2), (1600, 3), (2199, 2)]:
        turn(now, workers)
    with pytest.raises(RunFailed, match="fewer than 3 workers for 600 s"):
        turn(2201, 2)


@pytest.mark.parametrize(
    ("environment", "remark"),
    [
        (TORCHRUN, "one of 4 tasks of torchrun, and each launches a run of its own"),
        (srun(1, 2), "one of 2 tasks of srun"),
        (srun(0, 1), ""),
        (SBATCH, ""),
        ({"RANK": "0", "WORLD_SIZE": "2"}, ""),
    ],
)
def test_a_launcher_in_each_task_is_remarked_on(monkeypatch, capsys, environment, remark):
    monkeypatch.setattr("paceline.launcher.local.launch", lambda job, view: 0)
    monkeypatch.setattr("paceline.launcher.forked.run", lambda job, function: None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for start in (lambda: main(["run", script.__file__]), lambda: paceline.launch(train)):
        assert not start()
        said = capsys.readouterr().err
        assert remark in said and bool(remark) == bool(said)


def test_a_torchrun_knows_that_it_has_been_in_a_run_without_counting_a_restart(tmp_path):
    environment = {"TORCHELASTIC_ERROR_FILE": f"{tmp_path}/attempt_0/0/error.json"}
    assert [torchrun.returns(environment) for _ in range(2)] == [False, True]
    assert not torchrun.returns({"TORCHELASTIC_ERROR_FILE": ""})
    assert torchrun.returns({"TORCHELASTIC_RESTART_COUNT": "1"})


def test_the_local_rank_chooses_the_gpu_once_cuda_starts(monkeypatch):
    queued, chosen = [], []
    cuda = {
        "_lazy_call": queued.append,
        "is_initialized": bool,
        "device_count": lambda: 4,
        "set_device": chosen.append,
    }
    for name, stand_in in cuda.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(engines.placement, "seek", None)
    for name, value in srun(6, 8).items():
        monkeypatch.setenv(name, value)
    engines.prepare()
    assert not chosen
    queued.pop()()
    assert chosen == [2]


def test_a_loaders_process_that_imports_the_script_again_takes_no_place_in_the_run(monkeypatch):
    monkeypatch.setattr(engines.placement, "seek", None)
    engines.prepare()
    for name in ("PMI_RANK", "PMI_SIZE"):  # for which a process that seeks a run is refused
        monkeypatch.setenv(name, "2")
    script = "def main(): return seek()\nplace = main()"
    exec(script, names := {"__name__": "__mp_main__", "seek": engines.placement.seek})
    assert names["place"] is None
    with pytest.raises(UsageError, match="PMI_RANK"):
        exec(script, names | {"__name__": "__main__"})
