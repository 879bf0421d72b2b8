"""A real Slurm of two nodes, in a network namespace whose only device is loopback."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from engines import script
from engines.conftest import PATIENCE, clean_environment

NODES = ("10.77.0.1", "10.77.0.2")  # as addresses, since nothing there resolves names
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=10.77.0.1 NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=2
NodeName=10.77.0.2 NodeHostname={host} NodeAddr=127.0.0.1 Port=6822 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def stop(daemon):
    family = [*psutil.Process(daemon.pid).children(recursive=True), psutil.Process(daemon.pid)]
    for process in family:
        process.kill()
    daemon.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The words that run a command there, and its variables."""
    tools = ("slurmctld", "slurmd", "srun", "sbatch", "scancel", "ip")
    if os.geteuid() or not all(map(shutil.which, tools)):
        pytest.skip("needs root and Slurm: apt-get install slurmctld slurmd slurm-client iproute2")
    folder, name = tmp_path_factory.mktemp("slurm"), f"paceline-slurm-{os.getpid()}"
    host = os.uname().nodename.partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which starts without any
    inside = ["ip", "netns", "exec", name]
    environment = clean_environment() | {"SLURM_CONF": str(folder / "slurm.conf")}
    with ExitStack() as stack:
        subprocess.run(["ip", "netns", "add", name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        for node in NODES:
            subprocess.run(["ip", "-n", name, "address", "add", node, "dev", "lo"], check=True)
        for command in [["slurmctld", "-D"], *(["slurmd", "-D", "-N", node] for node in NODES)]:
            stack.callback(stop, subprocess.Popen([*inside, *command], env=environment))
        yield inside, environment


@pytest.fixture
def slurm(cluster, job):
    inside, environment = cluster
    job.environment["PACELINE_SECRET"] = "known to both of the nodes"

    def start(*words, **orders):
        command = [*inside, *words, sys.executable, script.__file__, json.dumps(orders)]
        with (job.folder / "slurm.txt").open("a") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            variables = environment | job.environment
            return subprocess.Popen(command, cwd=job.folder, env=variables, **options)

    return start


def test_the_others_finish_when_a_task_is_killed(job, slurm):
    srun = slurm("srun", "--nodes=2", "--ntasks=3", "--kill-on-bad-exit=0", kill=[2])

    assert srun.wait(PATIENCE) == 137, job.output
    assert not job.alive()
    job.assert_trained_as_plain(0, 1)
    assert [event["worker"] for event in job.events("lost")] == [2]


@pytest.mark.parametrize("far", [[1], [2, 3]], ids=["whole", "split"])
def test_a_node_that_slows_the_run_waits_and_srun_sees_no_failure(job, slurm, far):
    job.environment["PACELINE_PARALLEL"] = "tensor" * (len(far) > 1)
    tasks = f"--ntasks-per-node={len(far)}"
    srun = slurm("srun", "--nodes=2", tasks, "--kill-on-bad-exit=1", far=far)
    job.train_without(*far)
    (job.folder / "returned").touch()

    assert srun.wait(PATIENCE) == 0, job.output
    assert not job.alive()
    job.assert_trained_as_plain(0)
    assert "worker 1 waits, since it costs more time" in job.output
    assert "Traceback" not in job.output and not job.events("joined")
