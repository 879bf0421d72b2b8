"""Checkpoints, joins and results of split models, in which each process has only its part."""

import importlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from integrations.running import events
from live import cases
from live.interrupting import cut_power, launcher, once
from live.launching import address, launch
from live.test_resume import FIXTURE, interrupt, resume
from parallel import splitting
from parallel.splitting import assert_same, mlp
from safetensors.torch import load_file, save_file

import paceline
from benchmarks import large_model
from paceline.comm.catchup import arrival
from paceline.errors import RunFailed
from paceline.parallel.exchange.member import GroupMember
from paceline.recovery.checkpoint import sections
from paceline.state import saving, tensor_files

TWO, THREE = "pipeline:cut=even", "pipeline:cut=even,stages=3"


class Halving(torch.optim.AdamW):
    """Its `state_dict` is not its state."""

    def state_dict(self):
        saved = super().state_dict()
        state = {
            key: {"halves": {k: v / 2 for k, v in s.items()}} for key, s in saved["state"].items()
        }
        return saved | {"state": state}

    def load_state_dict(self, saved):
        state = {
            key: {k: 2 * v for k, v in s["halves"].items()} for key, s in saved["state"].items()
        }
        super().load_state_dict(saved | {"state": state})


def halving():
    this = mlp()
    this.optimizer = Halving(this.model.parameters(), lr=0.01, eps=1e-6)
    return this


def partly_frozen():
    this = mlp()
    this.model[0].requires_grad_(False)
    this.model[6].weight.requires_grad_(False)
    this.optimizer = torch.optim.AdamW(this.model[2:].parameters(), lr=0.01, eps=1e-6)
    return this


def train(problem="mlp", after=None, deferred=False, keeps=False, within=None, own_steps=False):
    """A `deferred` model is on the meta device, and reads the ordinary one's weights."""
    this, weights = splitting.built(f"parallel.test_parts:{problem}"), None
    if deferred:
        save_file(this.model.state_dict(), weights := f"{os.getpid()}.safetensors")
        for each in this.model.parameters():
            meta = torch.nn.Parameter(each.to("meta"), each.requires_grad)
            torch.utils.swap_tensors(each, meta)
    options = {"clip_norm": this.clip_norm, "weights": weights}
    options["keep"] = {"layer": this.model[0], "other": this.model[6]} if keeps else {}
    with paceline.join(this.model, optimizer := this.optimizer, **options) as run:
        for _ in run.epochs(this.epochs):
            if Path("resumed").exists() and problem == "partly_frozen":  # which is then undone
                this.model[0].weight.data.mul_(0.5)
            for x, y in run.batches(this.loader):
                if after:
                    cut_power(run, after)
                if within:
                    globals()[within](run)
                if own_steps:
                    optimizer.zero_grad()
                loss = run.backward(x, y, loss_fn=F.cross_entropy)
                optimizer.step() if own_steps else run.step(loss)
    return this.outcome({})


def assert_plain(run, problem=mlp):
    expected = splitting.plain(problem)
    for result in run.finished().results.values():
        assert_same(result, expected)
    assert_same(expected | {"model": load_file(run.folder / "run/model.safetensors")}, expected)


def flags(split):
    if split == "two groups":
        return 4, "--parallel", TWO
    return {"none": 1, THREE: 3}.get(split, 2), "--parallel", split


@pytest.mark.parametrize(
    ("before", "later", "options"),
    [
        ("tensor", THREE, {"deferred": True}),
        (THREE, TWO, {"deferred": True, "own_steps": True}),
        (THREE, "tensor", {"problem": "partly_frozen"}),
        ("tensor", "none", {}),
        ("none", TWO, {"deferred": True, "problem": "partly_frozen"}),
        (TWO, THREE, {"problem": "halving"}),
        (TWO, TWO, {"keeps": True}),
        (TWO, "two groups", {"deferred": True, "problem": "partly_frozen"}),
    ],
)
def test_parts_resume_on_any_split(tmp_path, before, later, options):
    interrupt(tmp_path, train, *flags(before), after=6, **options)
    problem = globals()[options.get("problem", "mlp")]
    if before != "none" and not options.get("problem"):
        (checkpoint,) = (tmp_path / "run/checkpoints").glob("0*")
        parts = [load_file(path) for path in sorted(checkpoint.glob("part-*.safetensors"))]
        assert len(parts) == flags(before)[0] and not load_file(checkpoint / "model.safetensors")
        for name, parameter in problem().model.named_parameters():
            for key in f"model/{name}", f"state/{name}/exp_avg":
                assert sum(part[key].numel() for part in parts if key in part) == parameter.numel()
        assert all(sum(each.numel() for each in part.values()) > 300 for part in parts)
    run = resume(tmp_path, train, *flags(later), **options)
    assert run.events("resumed")[0]["steps"] == 6
    assert_plain(run, problem)


def leaving_at_once(**options):
    enter = paceline.Run.__enter__
    paceline.Run.__enter__ = lambda run: run._worker.recovery.give_notice() or enter(run)
    return train(**options)


def test_a_checkpoint_before_the_model_is_placed_has_all_of_the_one_before(tmp_path):
    interrupt(tmp_path, train, *flags("tensor"), after=6, deferred=True)
    resume(tmp_path, leaving_at_once, *flags(THREE), deferred=True).failed_with("SIGTERM")
    newest = max((tmp_path / "run/checkpoints").glob("0*"))
    assert newest.name == "000002-step-6" and len(list(newest.glob("part-*.json"))) == 1
    assert_plain(resume(tmp_path, train, *flags("none")))


def train_the_fixtures_case():
    def train(run):  # the checkpoint has this function's name
        for epoch in run.epochs(cases.EPOCHS):
            for x, y in run.batches(case.loader):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
            case.between(epoch, run.is_main)

    case = cases.build("adamw")
    with paceline.join(case.model, case.optimizers, **case.options) as run:
        train(run)
    return case.outcome()


def test_a_run_folder_of_format_1_is_resumed_under_a_split(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "run")
    run = resume(tmp_path, train_the_fixtures_case, *flags(TWO)).finished()
    assert "resuming at step 6" in run.stderr
    expected = {key: cases.plain("adamw")[key] for key in run.results[0]}
    torch.testing.assert_close(run.results[0], expected, rtol=1e-8, atol=1e-10)


def count_gathers(run):
    if once(f"counting-{address()}"):
        gather = GroupMember.gather_weights

        def counted(self):
            with open("gathers", "a") as file:
                file.write("x")
            gather(self)

        GroupMember.gather_weights = counted


def test_a_checkpoint_gathers_no_weights(tmp_path):
    split = 2, "--parallel", f"{TWO},micro_batches=1", "--checkpoint-every", "1steps"
    run = launch(tmp_path, train, *split, problem="partly_frozen", within="count_gathers")
    assert_plain(run, partly_frozen)
    assert len(run.events("checkpoint")) >= 8 and Path(tmp_path, "gathers").read_text() == "xx"


def with_a_full_disk():
    write = tensor_files.write

    def failing(file, header, leaves):
        if address() == 1 and once("full"):
            raise OSError(28, "No space left on device")
        write(file, header, leaves)

    tensor_files.write = failing
    return train()


def test_a_follower_that_cannot_write_costs_only_that_checkpoint(tmp_path):
    run = launch(tmp_path, with_a_full_disk, *flags(TWO), "--checkpoint-every", "3steps")
    assert_plain(run)
    assert "could not be written (No space left on device); there is none so far" in run.stderr
    assert run.events("checkpoint")[0]["steps"] == 6


def saving_when_stopped():
    this = splitting.built(splitting.name_of(mlp))
    try:
        with paceline.join(this.model, this.optimizer) as run:
            for x, y in run.batches(this.loader, epochs=10**4):
                run.step(run.backward(x, y, loss_fn=F.cross_entropy))
                if run.steps == 2:
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    os.kill(launcher().pid, signal.SIGTERM)
    except RunFailed:
        torch.save(this.model.state_dict(), "rescued.pt")


def test_an_ordinary_model_is_whole_after_the_run_was_stopped(tmp_path):
    launch(tmp_path, saving_when_stopped, *flags(TWO))
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("0*")
    saved = (
        sections.read(checkpoint, "part-0")["model"] | sections.read(checkpoint, "part-1")["model"]
    )
    torch.testing.assert_close(dict(torch.load(tmp_path / "rescued.pt")), saved, rtol=0, atol=0)


def lose_the_second_group(run):
    if run.rank == 1 and run.steps >= 2 and once("death"):
        os.kill(os.getpid(), signal.SIGKILL)


def joining(fault, **options):
    add, arrival._MESSAGE = arrival.Arrival.add, 1  # so that even this model needs a call

    def dying(self, slices):
        if "part-3" in slices.parts and once("joiner"):
            os.kill(os.getpid(), signal.SIGKILL)
        add(self, slices)

    arrival.Arrival.add = dying if fault else add
    return train(within="lose_the_second_group", **options)


@pytest.mark.parametrize(("split", "fault"), [(TWO, True), ("tensor", False)])
def test_a_group_gets_its_parts_straight_from_another(tmp_path, split, fault):
    more = "--parallel", split, "--max-restarts", 2, "--min-workers", 4
    more += "--strategy", "sync:balance=false"  # so that the second group has a piece in each batch
    run = launch(tmp_path, joining, 4, *more, fault=fault, deferred=True, problem="partly_frozen")
    assert_plain(run, partly_frozen)
    assert list(run.results) == [0, 2] and len(run.events("joined")) == 1
    assert (tmp_path / "fired-joiner").exists() == fault


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_decoder_is_killed_on_four_processes_resumes_on_five_and_loads(
    tmp_path, monkeypatch, kind
):
    """It has the shape of `benchmarks.large_model`."""
    sizes = {"hidden_size": 16, "intermediate_size": 44, "vocab_size": 64, "num_hidden_layers": 5}
    large_model.save_base(tmp_path, torch.float64, **sizes)
    monkeypatch.setattr(saving, "_SHARD", 40_000)
    importlib.import_module("peft")  # once, for all the forks

    def launch_on(stages):
        options = {"out": tmp_path / "run", "resume": True, "max_restarts": 0}
        options |= {"parallel": f"pipeline:stages={stages}", "checkpoint_every": "4steps"}
        paceline.launch(lambda: large_model.train(tmp_path, kind), workers=stages, **options)

    with pytest.raises(RunFailed, match="no worker"):
        launch_on(4)
    assert (tmp_path / "killed").exists()
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("0*")
    stored = [key for path in checkpoint.glob("part-*.safetensors") for key in load_file(path)]
    assert stored and all(("lora_" in key) == (kind == "lora") for key in stored)
    launch_on(5)
    assert events(tmp_path, "resumed")[0]["steps"] == large_model.EVERY

    loaded, expected = large_model.load(tmp_path / "run"), large_model.plain(tmp_path, kind)
    logits = [large_model.logits_of(each) for each in (loaded, expected)]
    torch.testing.assert_close(*logits, rtol=1e-8, atol=1e-10)
    assert not torch.allclose(logits[0], large_model.logits_of(large_model.load(tmp_path / "base")))
    if kind == "full":
        torch.testing.assert_close(
            loaded.state_dict(), expected.state_dict(), rtol=1e-8, atol=1e-10
        )
        index = json.loads((tmp_path / "run/model.safetensors.index.json").read_text())
        shards = {path.name for path in (tmp_path / "run").glob("*.safetensors")}
        assert set(index["weight_map"].values()) == shards and len(shards) > 2
