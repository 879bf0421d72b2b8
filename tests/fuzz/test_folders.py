"""What is found on a disk: checkpoints and run folders."""

import json
import os
import struct

import pytest
from checkpoint.sealing import add, signed
from report import folders
from state.trees import random_tree

from paceline.errors import Damaged, UsageError
from paceline.recovery.checkpoint import sections
from paceline.recovery.checkpoint.checkpoint_dir import CheckpointDir
from paceline.recovery.checkpoint.manifest import open_checkpoint
from paceline.report.page import plots  # noqa: F401  so that no round pays for its import
from paceline.report.page.document import write_report
from paceline.report.records import read_run

from .fuzzing import bounds, fuzz, mutate_bytes, mutate_encoded, mutate_text, put
from .test_wire import NODES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def dumps(value):
    return json.dumps(value).encode()


def mutate_json(rng, value, atoms=()):
    if rng.random() < 0.2:
        return mutate_text(rng, json.dumps(value)).encode()
    return mutate_encoded(rng, value, dumps, atoms)


def test_manifests(tmp_path):
    checkpoint_dir = CheckpointDir(tmp_path)
    path = add(checkpoint_dir, 1)
    manifest = json.loads((path / "checkpoint.json").read_bytes())
    del manifest["checksum"]
    for decoy in (tmp_path / "a.json", path / "a.json"):
        decoy.write_bytes((path / "model.json").read_bytes())
    parts = ["..", ".", "/", "\\", "\0", "\n", str(tmp_path), "a.json", "a.json", "a" * 300]

    def make(rng):
        if rng.random() < 0.2:
            name = rng.choice(["", "/"]).join(rng.choices(parts, k=rng.randint(1, 3)))
            return signed(dumps(manifest | {"files": {name: manifest["files"]["model.json"]}}))
        return signed(mutate_json(rng, manifest))  # or nothing would get past the checksum

    def read(text):
        put(path / "checkpoint.json", text)
        found = checkpoint_dir.newest(lambda _: None)
        assert found.files == open_checkpoint(path).files
        assert type(found.steps) is int and found.steps >= 0 and type(found.record) is dict
        assert all((path / name).resolve().parent == path.resolve() for name in found.files)

    fuzz(2000, make, read, UsageError)


def test_sections(tmp_path):
    dtypes = [
        "BOOL",
        "U8",
        "F4",
        "F6_E2M3",
        "F8_E8M0",
        "BF16",
        "U32",
        "C64",
        [0, 2**62],
        [2**63, 0],
    ]

    def make(rng):
        frozen = sections.freeze(random_tree(rng, rng.randrange(3)), "state")
        text, image = frozen.json, bytes(frozen.safetensors)
        match rng.randrange(5):
            case 0:
                image = mutate_bytes(rng, image)
            case 1 | 2:
                end = 8 + struct.unpack_from("<Q", image)[0]
                header = mutate_json(rng, json.loads(image[8:end]), dtypes)
                image = struct.pack("<Q", len(header)) + header + image[end:]
            case _:
                text = mutate_json(rng, json.loads(text), NODES)
        return text, image

    def read(given):
        put(tmp_path / "section.json", given[0])
        put(tmp_path / "section.safetensors", given[1])
        sections.read(tmp_path, "section")

    fuzz(1500, make, read, Damaged)


@pytest.mark.parametrize("name", ["settings.json", "events.jsonl"])
def test_a_vast_file_of_a_run_is_not_read(tmp_path, name):
    run = folders.write_run(tmp_path / "run", [])
    os.truncate(run / name, 1 << 36)
    with pytest.raises(UsageError, match=str(64 << 20)), bounds():
        read_run(run)


@pytest.mark.parametrize(("depth", "rounds"), [("records", 1500), ("page", 6), ("page", 200)])
def test_run_folders(tmp_path, depth, rounds):
    events = [
        *folders.steady((0.1, 0.5, 0.9)),
        folders.event("discarded", 2.5, reason="too stale", **folders.piece(1, 2, 2.5)),
        folders.event("lost", 2.6, worker=1, reason="killed"),
        folders.event("joined", 2.7, worker=2),
        folders.event("resumed", 2.8, steps=2),
    ]
    cluster = {"workers": [{"name": "a", "join": 0}, {"name": "b", "join": 1.5}]}
    run = folders.write_run(
        tmp_path / "run", events, exchange="allreduce", duration=9.0, cluster=cluster
    )
    settings = json.loads((run / "settings.json").read_bytes())
    lines = (run / "events.jsonl").read_bytes().splitlines(keepends=True)

    def make(rng):
        if rng.random() < 0.25:
            return mutate_json(rng, settings), None, None
        at = rng.randrange(len(lines))
        return dumps(settings), at, mutate_json(rng, json.loads(lines[at])) + b"\n"

    def read(given):
        text, at, line = given
        put(run / "settings.json", text)
        log = (line if number == at else old for number, old in enumerate(lines))
        put(run / "events.jsonl", b"".join(log))
        if depth == "page":
            (tmp_path / "report.html").unlink(missing_ok=True)
            write_report([run], tmp_path / "report.html")
        else:
            read_run(run)

    fuzz(rounds, make, read, UsageError)
