"""One cluster file, live and simulated. A busy machine only adds time, so bounds are from below."""

import json
from collections import defaultdict

import torch
from live import cases, launching, warm
from live.test_loop import CLOSE, learn, problem
from sim.simulating import machines, simulate

import paceline
from paceline.cluster.file import read_cluster


def paced(folder, function, cluster, *flags):
    (folder / "cluster.toml").write_text(cluster)
    order = json.dumps(["live.test_paced", function.__name__, str(folder), None, {}])
    command = ["run", "--cluster", str(folder / "cluster.toml"), "--out", str(folder / "run")]
    status = warm.run([*command, *flags, launching.__file__, order], folder, {}, False)
    return launching.Launched(status, "", (folder / "stderr").read_text(), folder).finished()


def train():
    model, optimizer, loader = problem(count=16 * 12)
    with paceline.join(model, optimizer) as run:
        for batch in run.batches(loader):
            learn(run, batch)


def by_worker(run):
    found = defaultdict(list)
    for update in run.events("update"):
        for contribution in update["contributions"]:
            found[contribution["worker"]].append(contribution)
    return found


def test_a_seed_gives_the_delays_of_the_simulation(tmp_path):
    cluster = """
        server = { latency = "2ms" }
        [workers]
        count = 2
        compute = "10ms"
        speed = 0.5
        delay = { distribution = "uniform", low = 0, high = "100ms" }
        latency = "3ms"
        bandwidth = "1 MB/s"
    """
    live = by_worker(paced(tmp_path, train, cluster, "--seed", "7", "--strategy", "ssp:bound=0"))
    described = read_cluster(tmp_path / "cluster.toml")
    simulated = by_worker(simulate(tmp_path, train, described, "ssp:bound=0", seed=7))
    pairs = [pair for rank in (0, 1) for pair in zip(live[rank], simulated[rank], strict=True)]
    for real, virtual in pairs:
        assert real["busy"] >= virtual["busy"] > 0.02
        link = 0.01 + (real["sent"] + real["received"]) / 1e6
        assert real["arrived"] - real["granted"] >= virtual["busy"] + link - 1e-5


def until_alone():
    model, optimizer, loader = problem(count=16 * 5)
    with paceline.join(model, optimizer, strategy="sync:balance=false") as run:
        for batch in run.batches(loader, epochs=2000):
            if run.workers == 1:
                break
            learn(run, batch)


def test_a_worker_dies_no_sooner_than_its_time(tmp_path):
    cluster = 'workers = [{ compute = "20ms" }, { compute = "20ms", die = "300ms" }]'
    run = paced(tmp_path, until_alone, cluster)
    ((lost,), (began,)) = run.events("lost"), run.events("pass")
    assert lost["worker"] == 1 and lost["time"] - began["time"] >= 0.3


def until_joined():
    model, optimizer, loader = problem(count=16 * 5)
    with paceline.join(model, optimizer, strategy="sync:balance=false") as run:
        for batch in run.batches(loader, epochs=2000):
            if len(batch[0]) < 16:
                break
            learn(run, batch)


def test_a_new_worker_joins_no_sooner_than_its_time(tmp_path):
    cluster = 'workers = [{ compute = "20ms" }, { compute = "20ms", join = "300ms" }]'
    run = paced(tmp_path, until_joined, cluster)
    ((joined,), (began,)) = run.events("joined"), run.events("pass")
    assert joined["worker"] == 1 and joined["time"] - began["time"] >= 0.3


def unseeded():
    case = cases.momentum()
    with paceline.join(case.model, case.optimizers, **case.options) as run:
        for _ in run.epochs(cases.EPOCHS):
            for batch in run.batches(case.loader):
                learn(run, batch)
    return case.outcome()


def test_sync_gives_the_same_model_live_and_simulated(tmp_path):
    live = paced(tmp_path, unseeded, "workers = { count = 2 }", "--seed", "3")
    simulated = simulate(tmp_path, unseeded, machines(5), seed=3)
    torch.testing.assert_close(live.results[0], simulated.result, **CLOSE)
