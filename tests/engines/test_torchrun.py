"""The real torchrun, on one machine and on two.

Its store listens on every interface, whatever address it is given, so each has a namespace.
"""

import shutil

import pytest

from benchmarks import network


@pytest.fixture(autouse=True)
def confined(job):
    if not (network.possible() and shutil.which("tc")):
        pytest.skip("needs root and network namespaces: apt-get install iproute2")
    job.environment["PACELINE_SECRET"] = "known to all of the nodes"


@pytest.fixture
def host():
    with network.namespaces(1) as (name,):
        yield name


@pytest.fixture
def hosts():
    with network.two_hosts("1gbit") as names:
        yield names


def test_survivors_write_a_checkpoint_and_the_restart_resumes_from_it(job, host):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    torchrun = job.start("torchrun", *flags, namespace=host, kill=[0], endless=True)

    assert torchrun.wait() == 0, job.output
    assert not job.alive()
    job.assert_trained_as_plain(0, 1)
    (resumed,) = job.events("resumed")
    assert resumed["steps"] == job.events("checkpoint")[0]["steps"] >= 4
    assert job.output.count("paceline: 2 workers, strategy sync") == 2
    assert job.output.count("paceline: finished in") == 1
    assert "warning" not in job.output
    assert job.output.count("paceline: links are not encrypted") == 2


def test_one_node_trains_on_while_the_other_restarts_its_worker(job, hosts):
    flags = ["--nnodes=2", "--max-restarts=1", f"--master-addr={network.ADDRESSES[0]}"]
    job.environment["PACELINE_TRUST_NETWORK"] = "0"
    nodes = [
        job.start("torchrun", *flags, f"--node-rank={n}", namespace=name, kill=[1], endless=True)
        for n, name in enumerate(hosts)
    ]

    assert [node.wait() for node in nodes] == [0, 0], job.output
    assert not job.alive()
    job.assert_trained_as_plain(0, 1)
    assert [event["worker"] for event in job.events("lost") + job.events("joined")] == [1, 1]
    assert not job.events("resumed")
    assert nodes[0].output.count("hello from") == 1 and nodes[1].output.count("hello from 1") == 2
    assert "paceline: " not in nodes[1].output and "not encrypted" not in job.output


@pytest.mark.parametrize("far", [[1], [2, 3]], ids=["whole", "split"])
def test_a_node_that_slows_the_run_waits_and_its_torchrun_sees_no_failure(job, hosts, far):
    flags = ["--nnodes=2", "--max-restarts=0", f"--master-addr={network.ADDRESSES[0]}"]
    flags.append(f"--nproc-per-node={len(far)}")
    job.environment["PACELINE_PARALLEL"] = "tensor" * (len(far) > 1)
    nodes = [
        job.start("torchrun", *flags, f"--node-rank={n}", namespace=name, far=far)
        for n, name in enumerate(hosts)
    ]
    job.train_without(*far)
    (job.folder / "returned").touch()

    assert [node.wait() for node in nodes] == [0, 0], job.output
    assert not job.alive()
    job.assert_trained_as_plain(0)
    assert "worker 1 waits, since it costs more time" in nodes[0].output
    assert "Traceback" not in job.output and not job.events("joined")


def test_rank_0_moves_to_a_node_without_the_folder(job, host):
    """The node that is left has had no failure of its own to count."""
    flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=moving"]
    flags += ["--rdzv-endpoint=127.0.0.1:29400"]

    def node(address, is_host, out):
        settings = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1"
        own = [f"--local-addr={address}", f"--rdzv-conf={settings}"]
        variables = {"PACELINE_OUT": out, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return job.start(
            "torchrun", *flags, *own, namespace=host, environment=variables, endless=True
        )

    old = node("127.0.0.2", 1, "run")
    job.until(lambda: job.events("epoch"))
    new = node("127.0.0.1", 0, "elsewhere")  # ranks go by address
    job.until(lambda: "hello from 1" in old.output)
    (job.folder / "returned").touch()

    assert [old.wait(), new.wait()] == [0, 0], job.output
    assert job.events("checkpoint") and "hello from 0" in new.output
    assert old.output.count("TRAINING STARTS AGAIN FROM STEP 0") == 1


def test_rank_0_that_runs_out_of_memory_is_told_the_micro_batch(job, host):
    job.environment["PACELINE_STRATEGY"] = "sync:balance=false"
    flags = ["--nproc-per-node=2", "--max-restarts=0", "--local-addr=127.0.0.1"]

    assert job.start("torchrun", *flags, namespace=host, short=[0]).wait() != 0
    assert "It had 8 samples, so pass micro_batch=4 to join" in job.output
