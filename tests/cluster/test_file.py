import re
from pathlib import Path

import pytest

from paceline.cluster.description import Cluster, Delay, Machine, NetworkLink
from paceline.cluster.file import read_cluster
from paceline.cluster.table import GROUP_KEYS
from paceline.errors import UsageError

MANUAL = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "lab.toml").write_bytes(text.encode(encoding))
        return read_cluster(tmp_path / "lab.toml")

    return read


def test_the_examples_in_the_manual(read):
    full, named, stalling = map(read, EXAMPLES)
    assert (len(full.workers), full.founders, full.server) == (16, 12, NetworkLink(125e6, 0.001))
    assert [worker.die for worker in full.workers[:3]] == [60, 120, None]
    assert full.workers[-1] == Machine(
        "home-3", 0.1, 0.5, Delay.normal(0, 0.25), NetworkLink(12.5e6, 0.025), join=20
    )
    assert named.workers[2:] == (Machine("fast-2"), Machine("slow", speed=0.25))
    assert [worker.delay for worker in stalling.workers] == [Delay.pareto(1, 2.5, 0.05)] * 8


def test_the_manual_lists_every_key():
    assert [key for key in GROUP_KEYS if f"| `{key}` |" not in MANUAL] == []


@pytest.mark.parametrize(
    "text",
    [
        "[workers]\ncount = 2",
        "[[workers]]\n[[workers]]",
        "workers = [{ count = 2.0 }]",
        "format = 1\n[server]\n[workers.worker]\ncount = 2",
        '[workers]\ncount = 2\ncompute = "Measured"\nbandwidth = "unlimited"\ndie = "never"',
        "[workers]\ncount = 2\ndelay = 0\njoin = []",
    ],
)
def test_ways_to_write_two_plain_workers(read, text):
    assert read(text) == Cluster.equal(2)


def test_founders_come_first_and_joiners_in_order_of_joining(read):
    cluster = read("""
        [[workers]]
        name = "a"
        count = 3
        join = ["30s", "10s"]
        die = ["never", "1 min"]
        [[workers]]
        name = "b"
        join = 10
        [[workers]]
        count = 2
        die = 5
    """)
    assert [(worker.name, worker.join, worker.die) for worker in cluster.workers] == [
        ("a-2", 0, None),
        ("worker-1", 0, 5),
        ("worker-2", 0, 5),
        ("a-1", 10, 60),
        ("b", 10, None),
        ("a-0", 30, None),
    ]


@pytest.mark.parametrize(
    ("text", "delay"),
    [
        ('"50ms"', Delay.constant(0.05)),
        ('{ distribution = "constant", time = 2, probability = 0.1 }', Delay.constant(2, 0.1)),
        ('{ distribution = "Normal", sd = 2, mean = 1 }', Delay.normal(1, 2)),
        ('{ distribution = "exponential", mean = "1 min" }', Delay.exponential(60)),
        ('{ distribution = "uniform", low = 0, high = "1s" }', Delay.uniform(0, 1)),
        ('{ distribution = "lognormal", median = "1s", sigma = 2 }', Delay.lognormal(1, 2)),
        ('{ distribution = "pareto", scale = "1s", shape = 2 }', Delay.pareto(1, 2)),
    ],
)
def test_delays(read, text, delay):
    assert read(f"[workers]\ndelay = {text}").workers == (Machine("worker-0", delay=delay),)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(read, encoding, newline):
    text = '[workers]\nname = "Zürich"\nlatency = "250µs"\n'.replace("\n", newline)
    assert read(text, encoding).workers == (Machine("Zürich", link=NetworkLink(None, 250e-6)),)


def test_the_most_workers(read):
    assert read("[workers]\ncount = 10_000").founders == 10_000


BAD_GROUPS = [
    ("bandwith = 1", "[workers] has an unknown key 'bandwith'. Did you mean 'bandwidth'?"),
    ('dealy = { distribution = "normal" }', "unknown key 'dealy'. Did you mean 'delay'?"),
    ("name = 5", "name in [workers] is 5, but must be text"),
    ('name = " "', "name in [workers] is ' ', but must be text"),
    ('count = "2"', "count in [workers] is '2', but must be a whole number, without quotes"),
    *[
        (f"count = {value}", f"count in [workers] is {value}, but must be a whole number of 1")
        for value in ("0", "-1", "1.5", "true", "nan", "inf")
    ],
    ("count = 1_000_000_000_000", "1,000,000,000,000 workers, but the limit is 10,000"),
    *[
        (f"speed = {value}", f"speed in [workers] is {value}, but must be a finite number above")
        for value in ("0", "-1", "true", "nan", "inf", "[1]")
    ],
    ('speed = "2x"', "is '2x', but must be a number, without quotes or a unit"),
    ('compute = "0ms"', "is '0ms', but must be \"measured\" or a time above 0"),
    ('compute = "measure"', "is 'measure', but must be \"measured\" or a time"),
    ("compute = nan", "compute in [workers] is nan, but must be finite"),
    ('latency = "-1ms"', "latency in [workers] is '-1ms', but cannot be negative"),
    ("latency = true", "latency in [workers] is true, which is not a time"),
    ("bandwidth = 100", "bandwidth in [workers] is 100, which could be bits or bytes"),
    ("join = 20\ndie = 10", "would die at 10 s, but joins at 20 s"),
    ("die = 0", "would die at 0 s, but joins at 0 s"),
    ("die = [1, 2]", "die in [workers] lists 2 times, but count is 1"),
    ('count = 2\ndie = [1, "soon"]', "item 2 of die in [workers] is 'soon'"),
    ('join = "never"', "join in [workers] is 'never', which is not a time"),
    ("join = 5", "no worker is there at the start: the first joins at 5 s"),
    ("delay = [1]", "delay in [workers] is [1], which is not a time"),
]
BAD_DELAYS = [
    ("mean = 1", "the delay of [workers] has no distribution"),
    ('distrib = "normal"', "unknown key 'distrib'. Did you mean 'distribution'?"),
    ('distribution = "norml"', "unknown distribution 'norml'. Did you mean 'normal'?"),
    ("distribution = 1", "unknown distribution '1'"),
    ('distribution = "normal", mean = 0, std = 1', "unknown key 'std'. Did you mean 'sd'?"),
    ('distribution = "normal", mean = 0', "has no sd. Write, for example, delay = {"),
    ('distribution = "normal", mean = 0, sd = -1', "sd in the delay of [workers] is -1"),
    ('distribution = "uniform", low = 2, high = 1', "is 1, but must be at least low"),
    ('distribution = "lognormal", median = 0, sigma = 1', "is 0, but must be a time above 0"),
    ('distribution = "lognormal", median = 1, sigma = "1s"', "without quotes or a unit"),
    ('distribution = "pareto", scale = 1, shape = 0', "is 0, but must be a finite number above"),
    ('distribution = "constant", time = 1, probability = 5', "is 5, but must be between 0 and 1"),
]
BAD_FILES = [
    ("", "there are no workers"),
    ("workers = []", "there are no workers"),
    ("workers = 4", "workers in the top level is 4, but must be tables"),
    ("[[worker]]", "the top level has an unknown key 'worker'. Did you mean 'workers'?"),
    ("count = 4", "'count' is at the top level. Move it under [[workers]]"),
    ("format = 2\n[racks]", "format 2, but this paceline reads format 1"),
    ("format = 0\n[workers]", "format in the top level is 0"),
    ("[workers]\n[[server]]", "must be one table, written [server]"),
    ("[workers]\n[server]\nlatncy = 1", "[server] has an unknown key 'latncy'. Did you mean"),
    ('[[workers]]\n[[workers]]\nname = "b"\nx = 1', "[[workers]] table 2 ('b') has an unknown"),
    ("[workers.lab]\ncont = 1", "[workers.lab] has an unknown key 'cont'. Did you mean 'count'?"),
    ("[workers]\nspeed = 2\n[workers.lab]", "both named groups and the key 'speed'"),
    ('[[workers]]\nname = "a"\n' * 2, "2 workers would be called 'a'"),
    ("[workers.a]\ncount = 10_000\n[workers.b]", "10,001 workers"),
    ("[workers]\nlatency = 25ms\ncount = 2", "line 2, 'latency = 25ms', is not valid TOML"),
    ("[workers]\nlatency = 25 ms", "go in quotes"),
    ("[workers]\r\n\r\ndie = [1,\r\n", "line 3, 'die = [1,', is not valid TOML"),
    ("[workers]\ncount =\N{NO-BREAK SPACE}2", "Replace its no-break space"),
    ("[workers]\n[workers]\n", "Start each of several groups with [[workers]]"),
    *[(f"[workers]\n{text}", message) for text, message in BAD_GROUPS],
    *[(f"[workers]\ndelay = {{ {text} }}", message) for text, message in BAD_DELAYS],
]


@pytest.mark.parametrize(("text", "message"), BAD_FILES)
def test_a_refusal_names_the_file_and_the_cause(read, text, message):
    with pytest.raises(UsageError, match=r"lab\.toml: .*" + re.escape(message)):
        read(text)


def test_files_that_cannot_be_read(read, tmp_path):
    with pytest.raises(UsageError, match=r"there is no cluster file .*absent\.toml"):
        read_cluster(tmp_path / "absent.toml")
    with pytest.raises(UsageError, match="is a folder"):
        read_cluster(str(tmp_path))
    with pytest.raises(UsageError, match="line 2 is not UTF-8"):
        read('[workers]\nlatency = "250µs"', "cp1252")
    with pytest.raises(UsageError, match=r"cannot read the cluster file .*: Not a directory"):
        read_cluster(tmp_path / "lab.toml" / "inside.toml")
