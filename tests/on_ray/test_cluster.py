"""Runs on a real Ray cluster, whose head takes no work. Each test adds the nodes that it needs."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from integrations import running
from machines import train
from machines.conftest import PATIENCE, until
from safetensors.torch import load_file

from benchmarks import ray_nodes

SEED = 5
pytestmark = pytest.mark.timeout(400)  # every actor imports torch, which a busy machine is slow at


@pytest.fixture(scope="session")
def head():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    if not ray_nodes.possible():
        pytest.skip("Ray is started only without a network, which needs root and iproute2")
    with ray_nodes.cluster(cpus=0) as cluster:
        yield cluster


class Run:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.project = folder / "project"
        self.out = self.project / "runs" / "this [1]"
        (self.project / "runs" / "earlier").mkdir(parents=True)
        (self.project / "runs" / "earlier" / "events.jsonl").touch()
        shutil.copy(train.__file__, self.project / "shipped.py")
        shutil.copy(Path(__file__).with_name("script.py"), self.project)
        self.process = None

    def start(self, flags, **variables):
        command = [sys.executable, "-m", "paceline", "run", *flags.split(), "--seed", SEED]
        command += ["--out", self.out, self.project / "script.py", self.folder / "enough"]
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                self.cluster.on_the_head(command, self.project),
                env=self.cluster.environment | variables,
                stdout=out,
                stderr=err,
            )

    @property
    def err(self):
        return (self.folder / "err").read_text()

    def until(self, condition):
        until(lambda: self.process.poll() is not None or condition(), lambda: self.err)
        assert condition(), self.err

    def says(self, pattern, times=1):
        self.until(lambda: len(re.findall(pattern, self.err)) >= times)

    def events(self, kind):
        with suppress(FileNotFoundError):
            lines = (self.out / "events.jsonl").read_text().split("\n")[:-1]
            return [event for event in map(json.loads, lines) if event["event"] == kind]
        return []

    def goes_on(self):
        before = len(self.events("epoch"))
        self.until(lambda: len(self.events("epoch")) >= before + 2)

    def facts(self, role):
        """What each such process has said of itself, as the head's logs have it."""
        texts = [log.read_text() for log in self.out.glob(f"logs/{role}-*.log")]
        return [json.loads(line) for text in texts for line in re.findall(r"(?m)^\{.*", text)]

    def hosts(self, role):
        return sorted(facts["host"] for facts in self.facts(role))

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for launcher in psutil.Process(self.process.pid).children():
                launcher.kill()
        self.process.wait()

    def leftovers(self):
        """All that run in the project or in a shipped copy of it: actors and orphans too."""
        places = (str(self.project), self.cluster.environment["HOME"] + "/ray/")
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd().startswith(places):
                    found.append(process)
        return found


@pytest.fixture
def run(head, tmp_path):
    yield (run := Run(head, tmp_path))
    if run.process and run.process.poll() is None:
        run.kill()
    for name in list(head.nodes):
        head.remove(name)


def test_a_node_is_lost_and_another_comes(run):
    run.cluster.add("a", cpus=2)
    run.cluster.add("b", cpus=2)
    (run.project / "secret").write_text("that the user has set")
    flags = f"--ray {run.cluster.address} -n 1:3 --strategy sync:via=server --replicas 2"
    run.start(flags, PACELINE_SECRET_FILE="secret")
    run.says("worker 1 has joined")
    run.goes_on()
    assert run.hosts("server") == run.hosts("worker") == ["a", "b"]
    status = [sys.executable, "-m", "paceline", "status", run.out]
    shown = subprocess.check_output(
        run.cluster.on_the_head(status, run.project),
        env=run.cluster.environment | {"PACELINE_SECRET_FILE": "secret"},
        text=True,
    )
    assert "samples/s" in shown and "worker 1" in shown

    run.cluster.remove("b")
    run.until(lambda: run.events("lost") and run.events("server-lost"))
    run.cluster.add("c", cpus=2)
    run.goes_on()
    run.until(lambda: run.events("server-joined") and len(run.events("joined")) == 2)
    run.goes_on()
    (run.folder / "enough").touch()
    assert run.process.wait(PATIENCE) == 0, run.err

    expected = train.plain(SEED, run.events("end")[-1]["steps"])
    weights = load_file(run.out / "model.safetensors")
    torch.testing.assert_close(weights, expected, rtol=1e-8, atol=1e-10)
    assert run.hosts("server") == run.hosts("worker") == ["a", "b", "c"]
    assert not run.events("resumed")
    for facts in run.facts("*"):
        assert [name for name in facts["files"] if name != "runs"] == ["script.py", "shipped.py"]
    assert (run.folder / "out").read_text().endswith("that was enough\n")
    assert "samples/s" in run.err
    until(lambda: not run.leftovers(), run.leftovers)


def test_a_worker_gives_up_its_room_for_a_lost_server(run):
    run.cluster.add("a", cpus=1)
    run.cluster.add("b", cpus=1)
    flags = "-n 1:2 --strategy sync:via=server --servers 2 --checkpoint-every 4steps"
    run.start(f"--ray {run.cluster.address} {flags}")
    run.says("waiting for Ray to start 1 worker")
    run.cluster.add("c", cpus=2)
    run.until(lambda: run.events("checkpoint") and len(run.facts("worker")) == 2)
    run.goes_on()

    run.cluster.remove("b")
    run.says("no room for a server, so the actor of a worker on c gives up its own")
    run.until(lambda: run.hosts("server").count("c"))
    run.goes_on()
    (run.folder / "enough").touch()
    assert run.process.wait(PATIENCE) == 0, run.err
    assert run.err.count("gives up its own") == 1 and run.events("resumed")
    expected = train.plain(SEED, run.events("end")[-1]["steps"])
    weights = load_file(run.out / "model.safetensors")
    torch.testing.assert_close(weights, expected, rtol=1e-8, atol=1e-10)


def test_it_waits_for_room_and_nothing_outlives_it(run):
    run.cluster.add("a", cpus=3, gpus=1)
    run.start("--ray auto -n 2")
    run.says("waiting for Ray to start 2 workers with 1 CPU and 1 GPU each, and it has started 1")
    run.says("The cluster has 3 CPUs and 1 GPU, with 2 CPUs free")
    assert not run.events("pass")
    run.cluster.add("b", cpus=1, gpus=1)
    run.goes_on()
    assert sorted((f["host"], f["gpus"]) for f in run.facts("worker")) == [("a", "0"), ("b", "0")]

    assert sum(process.name() == "sleep" for process in run.leftovers()) == 2
    run.kill()
    until(lambda: not run.leftovers(), run.leftovers)


def test_a_wrong_address_is_refused(run):
    run.start("--ray 127.0.0.1:1")
    assert run.process.wait(PATIENCE) == 2
    assert "nothing answers at 127.0.0.1:1: Connection refused" in run.err
    assert not run.out.exists()


def test_a_group_on_two_nodes_loses_one(run):
    run.cluster.add("a", cpus=1)
    run.cluster.add("b", cpus=1)
    run.start(f"--ray {run.cluster.address} -n 2 --parallel pipeline --checkpoint-every 8steps")
    run.until(lambda: run.events("checkpoint"))
    assert run.hosts("worker") == ["a", "b"]

    run.cluster.remove("b")
    run.cluster.add("c", cpus=1)
    run.until(lambda: len(run.events("start")) == 2)
    run.goes_on()
    (run.folder / "enough").touch()
    assert run.process.wait(PATIENCE) == 0, run.err

    expected = train.plain(SEED, run.events("end")[-1]["steps"])
    weights = load_file(run.out / "model.safetensors")
    torch.testing.assert_close(weights, expected, rtol=1e-8, atol=1e-10)


UNEDITED = {
    "sft": "import sft\nsft.main(save_strategy='epoch')",
    "lit": "import lit, torch\ntorch.save(lit.main()['weights'], 'weights.pt')",
}


@pytest.mark.parametrize("name", UNEDITED)
def test_an_unedited_framework_script_trains_one_model_and_its_files_come_home(run, name):
    pytest.importorskip("accelerate")
    run.cluster.add("a", cpus=1)
    run.cluster.add("b", cpus=1)
    for module in ("tiny", name):
        shutil.copy(running.SCRIPTS / f"{module}.py", run.project)
    (run.project / "script.py").write_text(f"import torch\ntorch.manual_seed(0)\n{UNEDITED[name]}")
    run.start(f"--ray {run.cluster.address} -n 2 --strategy sync:balance=false")
    assert run.process.wait(3 * PATIENCE) == 0, run.err

    assert {each["worker"] for each in run.events("update")[-1]["contributions"]} == {0, 1}
    expected = running.alone(name)["weights"]
    if name == "sft":
        saved = load_file(run.project / "out" / "checkpoint-12" / "adapter_model.safetensors")
        expected = {k.replace(".default", ""): v for k, v in expected.items() if "lora_" in k}
    else:
        saved = torch.load(run.project / "weights.pt")
    running.assert_same(saved, expected)
