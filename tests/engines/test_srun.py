"""Tasks that have been given srun's variables. test_slurm.py has the real thing."""

import os
import signal
import socket

import pytest
from engines.conftest import free_port


def variables(rank, size, **more):
    return {
        "SLURM_JOB_ID": "41",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
    } | more


@pytest.fixture
def srun(job):
    job.environment["PACELINE_LISTEN"] = f"127.0.0.1:{free_port()}"

    def start(size=2, ranks=None, environment=(), **orders):
        return [
            job.start(environment=variables(rank, size, **dict(environment)), **orders)
            for rank in ranks or range(size)
        ]

    return start


def statuses(tasks):
    return [task.wait() for task in tasks]


def test_the_head_runs_a_server_and_refuses_the_folder_to_another_step(job, srun):
    job.environment |= {"PACELINE_STRATEGY": "sync:via=server", "PACELINE_TIMEOUT": "45s"}
    tasks = srun()
    assert statuses(tasks) == [0, 0], job.output
    assert not job.alive()
    job.assert_trained_as_plain(0, 1)
    assert job.events("start")[0]["exchange"] == "server"
    assert tasks[1].output == "hello from 1\n"

    again = srun(environment={"SLURM_STEP_ID": "1"})
    assert statuses(again) == [1, 1]
    assert job.output.count("already holds a run") == 1
    assert "Add PACELINE_RESUME=1 to go on" in again[0].output
    assert "rank 0 could not begin the run" in again[1].output
    assert not job.alive()


def test_a_run_without_a_block_ends_with_the_script(job, srun):
    assert statuses(srun(own_loop=True)) == [0, 0], job.output
    job.assert_trained_as_plain(0, 1)
    assert not job.events("lost") and job.events("end")[0]["finished"]


def test_an_exit_in_its_loop_does_not_pass_for_the_end(job, srun):
    statuses(srun(own_loop=True, exits=True))
    job.until(lambda: not job.alive())
    assert not job.events("end")[0]["finished"]


def test_the_others_outlive_rank_0_which_joins_again(job, srun):
    first, other = srun(kill=[0], endless=True)
    assert first.wait() == -signal.SIGKILL
    (again,) = srun(ranks=[0], endless=True)

    assert statuses([again, other]) == [0, 0], job.output
    job.until(lambda: not job.alive())
    job.assert_trained_as_plain(0, 1)
    assert [event["worker"] for event in job.events("joined")] == [0]


def test_tasks_make_groups_that_fall_and_come_back_whole(job, srun):
    job.environment["PACELINE_PARALLEL"] = "tensor"
    tasks = srun(4, kill=[1], endless=True)
    assert statuses(tasks[2:]) == [-signal.SIGKILL, 1], job.output
    (job.folder / "stop").touch()
    again = srun(4, ranks=[2, 3], endless=True)

    assert statuses([*tasks[:2], *again]) == [0] * 4, job.output
    job.until(lambda: not job.alive())
    job.assert_trained_as_plain(0, 1)
    assert [event["worker"] for event in job.events("lost") + job.events("joined")] == [1, 1]


def test_a_group_that_is_set_aside_comes_back_when_another_is_lost(job, srun):
    job.environment["PACELINE_PARALLEL"] = "tensor"
    tasks = srun(6, far=[4, 5])
    job.train_without(4, 5)
    assert "A larger batch would make use of such a link" in job.output
    os.kill(tasks[3].pid, signal.SIGKILL)
    job.until(lambda: job.events("joined"))
    (job.folder / "returned").touch()

    assert statuses(tasks) == [0, 0, 1, -signal.SIGKILL, 0, 0], job.output
    job.until(lambda: not job.alive())
    job.assert_trained_as_plain(0)
    assert job.events("joined")[0]["worker"] == 2 and "Traceback" not in job.output


def test_a_group_that_is_half_way_back_at_the_end_reports_no_failure(job, srun):
    job.environment["PACELINE_PARALLEL"] = "tensor"
    tasks = srun(4, far=[2, 3], late=[3])
    job.train_without(2, 3)
    job.until(lambda: "worker 1 is waiting for" in job.output)
    (job.folder / "returned").touch()
    assert statuses(tasks[:3]) == [0] * 3, job.output
    (job.folder / "over").touch()
    assert tasks[3].wait() == 0, job.output
    job.assert_trained_as_plain(0)


def test_tasks_with_a_process_group_stay_and_are_told_why(job, srun):
    job.environment["GLOO_SOCKET_IFNAME"] = "lo"
    tasks = srun(far=[1], grouped=True)
    job.until(lambda: "so the link costs more time than the work brings" in job.output)
    (job.folder / "returned").touch()

    assert statuses(tasks) == [0, 0], job.output
    job.assert_trained_as_plain(0, 1)
    assert "PACELINE_STRATEGY auto would make use" in job.output
    assert job.output.count("remove init_process_group") == 1 and not job.events("lost")


def test_a_requeued_job_resumes_by_itself(job, srun):
    tasks = srun(endless=True)
    job.until(lambda: len(job.events("epoch")) >= 2)
    for task in tasks:
        os.kill(task.pid, signal.SIGTERM)
    # Once the checkpoint is written, the head's own SIGTERM may overtake a task's exit.
    assert set(statuses(tasks)) <= {1, -signal.SIGTERM}
    job.until(lambda: not job.alive())  # and a rank 0 that is killed does not wait for its head
    assert "Traceback" not in job.output

    (job.folder / "stop").touch()
    tasks = srun(environment={"SLURM_RESTART_COUNT": "1", "SLURM_STEP_ID": "1"}, endless=True)
    assert statuses(tasks) == [0, 0], job.output
    job.assert_trained_as_plain(0, 1)
    assert job.events("resumed")[0]["steps"] >= 8
    assert "warning" not in job.output


def test_a_requeued_job_that_finds_no_checkpoint_says_so(job, srun):
    assert statuses(srun(environment={"SLURM_RESTART_COUNT": "1"})) == [0, 0], job.output
    assert job.output.count("TRAINING STARTS AGAIN FROM STEP 0: rank 0 has found no check") == 1


def test_the_head_ends_when_all_tasks_are_killed(job, srun):
    assert statuses(srun(kill=[0, 1])) == [-signal.SIGKILL] * 2
    job.until(lambda: not job.alive())
    assert "no worker is left" in job.output


def test_an_unseeded_split_is_refused_by_name(job, srun):
    assert statuses(srun(split=True)) == [1, 1]
    assert "differ in Subset indices" in job.output and not job.alive()


def test_a_seed_makes_splits_alike_and_a_traceback_is_shown_once(job, srun):
    tasks = srun(environment={"PACELINE_SEED": "5"}, split=True, raises=[1])
    assert statuses(tasks) == [0, 1], job.output
    assert job.output.count("Traceback") == tasks[1].output.count("Traceback") == 1


def test_nobody_waits_for_ever_for_rank_0(job, srun):
    job.environment["PACELINE_TIMEOUT"] = "1s"
    assert statuses(srun(ranks=[1], patience=1)) == [1]
    assert "rank 0 has begun no run" in job.output


def test_a_port_in_use_names_the_variable(job, srun):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        job.environment["PACELINE_LISTEN"] = f"127.0.0.1:{taken.getsockname()[1]}"
        assert statuses(srun(ranks=[0])) == [1]
    assert "the port is in use. Name another HOST:PORT in PACELINE_LISTEN" in job.output
