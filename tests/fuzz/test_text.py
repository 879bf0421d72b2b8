"""What people write: the specs of strategies and codecs, and cluster files."""

import re
from pathlib import Path
from random import Random

import msgspec
import pytest

from paceline.cluster.description import Cluster
from paceline.cluster.file import read_cluster
from paceline.codecs import CODECS, as_codec
from paceline.coordinator import spec
from paceline.errors import UsageError
from paceline.strategies import STRATEGIES, as_strategy

from .fuzzing import NUMBERS, bounds, fuzz, mutate_bytes, mutate_text, put


@pytest.mark.parametrize(
    ("family", "parse"), [(STRATEGIES, as_strategy), (CODECS, as_codec)], ids=["strategy", "codec"]
)
def test_specs(family, parse):
    options = {name: spec.describe(kind) for name, kind in family.items()}
    words = [*family, *":,=", "false", "\udcff"]

    def option(rng, default, meaning):
        choices = re.findall(r"[\w-]+", meaning.rpartition("(")[2]) if "(" in meaning else []
        key, _, value = default.partition("=")
        return f"{key}={rng.choice([value, rng.choice(choices or [2]), rng.choice(NUMBERS)])}"

    def make(rng):
        name = rng.choice(list(family))
        chosen = [option(rng, *each) for each in options[name] if rng.random() < 0.4]
        text = f"{name}:{','.join(chosen)}"
        return mutate_text(rng, text, words) if rng.random() < 0.6 else text

    def read(text):
        settings = parse(text)
        try:
            assert parse(str(settings)) == settings
        except UsageError as error:
            pytest.fail(f"its own spelling is refused: {error}")
        msgspec.msgpack.encode(settings)  # as it goes to the coordinator

    fuzz(1500, make, read, UsageError)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("#" * (4 << 20), id="a large file"),
        pytest.param("a." * 10**6 + "a = 1", id="a key of many parts"),
        pytest.param('"\\"" . ' * 10**5 + "a = 1", id="quoted parts"),
        pytest.param("count = 0x" + "f" * 10**6, id="a long number"),
        pytest.param(f'join = "{"1" * 10**6}"'.replace("1111", "1 11"), id="a long time"),
        pytest.param(f'count = 10_000\nname = "{"a " * 10**6}"', id="a long name"),
        pytest.param("join =" + " " * 10**6 + "?", id="a long mistake"),
    ],
)
def test_a_cluster_file_that_would_be_costly_is_refused(tmp_path, line):
    (tmp_path / "cluster.toml").write_text(f"[workers]\n{line}\n")
    with pytest.raises(UsageError), bounds():
        read_cluster(tmp_path / "cluster.toml")


def test_cluster_files(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    samples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    words = [*re.findall(r"`([^`\n]+)`", manual), "1979-05-27", "07:32:00", "[[1]]", "{}", '"""']
    path = tmp_path / "cluster.toml"

    def make(rng):
        text = rng.choice(["", "format = 1\n"]) + rng.choice(samples)
        if rng.random() < 0.15:
            return mutate_bytes(rng, text.encode(rng.choice(["utf-8", "utf-16", "utf-32"])))
        if rng.random() < 0.5:
            value = rng.choice(list(re.finditer(r'(?<== )("[^"]*"|[\d.]+|[\[{].*)', text)))
            other = rng.choice([mutate_text(rng, "1"), rng.choice(words)])
            other = rng.choice(["%s", '"%s"', "[%s]"]) % other
            return (text[: value.start()] + other + text[value.end() :]).encode()
        return mutate_text(rng, text, words).encode()

    def read(data):
        put(path, data)
        cluster = read_cluster(path)
        assert msgspec.json.decode(msgspec.json.encode(cluster), type=Cluster) == cluster
        for worker in cluster.workers[-2:]:
            assert not worker.delay or worker.delay.draw(Random(0)) >= 0

    fuzz(2500, make, read, UsageError)
